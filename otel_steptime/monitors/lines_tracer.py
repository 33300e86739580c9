"""Times each line of the user's own code, including the library calls that the line makes.

A stack sampler cannot do that, since it runs only when the job releases the GIL.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from sys import gettrace
from types import CodeType, FrameType
from typing import Any, NamedTuple

from otel_steptime._util import torch_state
from otel_steptime._util.device import Clock
from otel_steptime._util.diagnostics import guard
from otel_steptime._util.frame_variables import forget_variables, may_hold_its_variables
from otel_steptime._util.stacks import Call, frames_to, stack_of
from otel_steptime.aggregate.totals import Path
from otel_steptime.monitors.lines_locations import CodeKind, CodeLocation, CodeLocator

_GUARD = guard("timing the lines")
MAX_EVENTS = 2_000_000  # tracing this many takes about a second, and then the tracer gives up
_CHECK_EVERY = 1000  # lines between two checks for a tight loop
_TIGHT_NS = 3000  # a loop whose lines take less than this is not worth tracing
_MANY_CALLS = 200  # after this many, a function with such short lines is no longer entered
_POLL_NS = 6_000_000  # how long a job that holds the GIL keeps the polling thread waiting


class RawCost:
    """A `LineCost` as the tracer measures it, with the time that tracing adds still in it."""

    __slots__ = ("device_ns", "events", "hits", "idle_ns", "nodes", "ns", "visits")

    def __init__(self) -> None:
        self.ns = self.events = self.hits = self.device_ns = self.idle_ns = self.nodes = 0
        self.visits = 0  # how often the job has left the location


class TraceCounts:
    """The calls and the arithmetic that a tracer has seen during some interval."""

    __slots__ = ("calls", "products", "rows")

    def __init__(self) -> None:
        self.calls: Counter[tuple[str, str]] = Counter()  # by file and function
        self.products: Counter[Path] = Counter()  # multiply-accumulates, by layer
        self.rows: Counter[Path] = Counter()  # rows looked up, by embedding layer

    def add(self, other: TraceCounts) -> None:
        self.calls.update(other.calls)
        self.products.update(other.products)
        self.rows.update(other.rows)


class _TracedFrame(NamedTuple):
    frame: FrameType
    around: CodeLocation  # the location to go back to when the frame returns


class _LoopExit(NamedTuple):
    at_ns: int  # about when the job left a muted loop
    line: int  # the line at which it was then found


def _visible_tracer() -> Any:
    """Replace `sys.gettrace` while we trace, since jobs call it to detect a debugger."""
    tracer = gettrace()
    is_ours = tracer is getattr or isinstance(getattr(tracer, "__self__", None), LineTracer)
    return None if is_ours else tracer


def other_tracer() -> bool:
    """Whether a debugger or a coverage tool is at work."""
    monitoring = getattr(sys, "monitoring", None)
    tools = (monitoring.DEBUGGER_ID, monitoring.COVERAGE_ID) if monitoring else ()
    return gettrace() is not None or any(monitoring and monitoring.get_tool(n) for n in tools)


def would_disturb(code: CodeType) -> bool:
    """Whether tracing could change a dict from `locals()`, as Python 3.10 does at each line."""
    return sys.version_info < (3, 11) and may_hold_its_variables(code)


class LineTracer:
    """Follows one thread with `sys.settrace`, and charges its time to code locations.

    The job is at one location at a time. At each line, call or return that changes it, `move`
    charges the time that has passed. Library frames are not followed.

    Tracing would slow a tight loop down many times over, so its frame is *muted*: its line events
    are turned off. Another thread calls `poll` to turn them on again once the loop has ended.
    """

    def __init__(self, locator: CodeLocator, clock: Clock) -> None:
        self.running = False
        self.raw_costs: dict[CodeLocation, RawCost] = {}
        self.counts = TraceCounts()  # covers the same time as `raw_costs`
        self.entries: Counter[tuple[str, str]] = Counter()  # all calls, by file and function
        self.events = 0  # calls of the trace functions so far
        self.location = CodeLocation()  # where the job is now
        self.wake_poller: Callable[[], object] | None = None  # has another thread call `poll`
        self._locator = locator
        self._kinds = locator.kinds
        self._clock = clock
        self._raw = RawCost()  # that of the current location
        self._since_ns = 0  # when the job came to that location
        self._events_charged = self._charged_ns = 0  # over all locations
        self._checked_ns = 0  # `_charged_ns` at the last check for a tight loop
        self._lines = 0  # line events so far
        self._stack: list[_TracedFrame] = []
        self._skipped_functions: set[tuple[str, str]] = set()
        self._recent_lines: set[int] = set()  # those run just before a check: the loop's body
        self._muted: FrameType | None = None  # the frame in a tight loop, with line events off
        self._polled_ns = 0
        self._loop_exit: _LoopExit | None = None
        # The two trace functions are bound once, so that they can be compared with `is`.
        self._global, self._local = self._on_call, self._on_event

    def start(self, frame: FrameType | None = None) -> None:
        """Start to trace this thread. With `frame`, the calls that are running there are too."""
        if "torch._dynamo.eval_frame" in sys.modules:  # after a graph break it would compile us
            torch_state.never_compile(self._on_event.__code__)
        location = CodeLocation()
        frames = frames_to(frame)
        for depth, inner in self._locator.locate_stack(stack_of(frame)).items():
            self._stack.append(_TracedFrame(frames[depth], location))
            self._follow(frames[depth])
            self._since_ns = self._clock()
            location = self._entering(frames[depth], inner)
        self._since_ns = self._clock()
        self.running = True
        self.move(location)
        sys.gettrace = _visible_tracer
        sys.settrace(self._global)

    def stop(self, at: FrameType | None = None) -> bool:
        """Stop tracing, and return whether the trace was unbroken until now.

        Called on another thread, it takes effect at the traced thread's next event. `at` is the
        frame whose event is being handled, if there is one.
        """
        is_ours = gettrace() in (self._global, getattr)
        if is_ours:
            sys.settrace(None)
        if self.running:
            self.move(self.location)
        if sys.gettrace is _visible_tracer:
            sys.gettrace = gettrace
        was_running, self.running = self.running, False
        stack, self._stack = self._stack, []
        self._muted = None
        for frame, _ in stack:
            if frame.f_trace is self._local:
                frame.f_trace, frame.f_trace_lines = None, True
            # Python 3.10 copies a frame's variables to a dict at each event, and back after it.
            if sys.version_info < (3, 11) and is_ours and frame is not at:
                forget_variables(frame)
        return was_running and is_ours

    def move(self, location: CodeLocation, now_ns: int | None = None) -> RawCost:
        """Charge the time so far to the current location, go to a new one, and return its cost."""
        raw = self._raw
        spent_ns = max(0, (now_ns or self._clock()) - self._since_ns)
        raw.ns += spent_ns
        raw.visits += 1
        raw.events += self.events - self._events_charged
        self._charged_ns += spent_ns
        self._charged(raw, spent_ns)
        self.location = location
        self._events_charged = self.events
        raw = self.raw_costs.get(location) or self.raw_costs.setdefault(location, RawCost())
        self._raw = raw
        self._since_ns = self._clock()  # the time spent in this method is charged to no line
        return raw

    def _charged(self, raw: RawCost, spent_ns: int) -> None:
        """Called after `move` has charged time to the location that it is leaving."""

    def _entering(self, frame: FrameType, location: CodeLocation) -> CodeLocation:
        """Called as a frame begins to be traced. A subclass may return another location for it."""
        return location

    def _leaving(self, frame: FrameType, result: object) -> None:
        """Called as a traced frame returns."""

    def _follow(self, frame: FrameType) -> None:
        """Ask for a frame's return event, and for its line events too if it is the user's code."""
        frame.f_trace = self._local
        frame.f_trace_lines = self._kinds[frame.f_code.co_filename] is CodeKind.OWN

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        """The global trace function. Return the trace function for a new frame, or None."""
        self.events += 1
        if (
            self._kinds.get(frame.f_code.co_filename) is CodeKind.LIBRARY
            and self.events < MAX_EVENTS
        ):
            return None
        try:
            if not self.running or self.events >= MAX_EVENTS:
                self.stop(frame)
            else:
                began_ns = self._clock()
                local = self._enter(frame, began_ns)
                if local is None:  # as for most of a trainer's calls
                    self._since_ns += self._clock() - began_ns
                return local
        except Exception as error:
            self.stop(frame)
            _GUARD.caught(error)
        return None

    def _enter(self, frame: FrameType, now_ns: int) -> Any:
        """Begin to trace a new frame if it changes the location. Return its trace function."""
        code, around = frame.f_code, self.location
        location = self._locator.locate_call(around, Call.of(frame))
        function = code.co_filename, code.co_name
        is_compiled = torch_state.enters_compiled_code(code)
        if (location is None and not is_compiled) or function in self._skipped_functions:
            return None
        if would_disturb(code):  # its caller's line gets its time
            return None
        if self._loop_exit:
            self._unmute()
            return self._enter(frame, now_ns)
        self.entries[function] += 1
        self.counts.calls[function] += 1
        self._stack.append(_TracedFrame(frame, around))
        location = self._entering(frame, location or around)
        raw = self.move(location, now_ns)
        if location.layer != around.layer:
            raw.hits += 1
        self._follow(frame)
        if is_compiled:
            # Compiled code must not meet a Python trace function. `getattr(frame, "call", None)`
            # is C code that returns None, so new frames go untraced while ours still get events.
            sys.settrace(getattr)
        return self._local

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        """The local trace function, which gets the line and return events of traced frames."""
        now_ns = self._clock()
        if torch_state.compiling() or (gettrace() is getattr and event != "return"):
            return self._local
        self.events += 1
        try:
            # A profiler with `with_stack` would record every call of the tracer's.
            if not self.running or self.events >= MAX_EVENTS or torch_state.profiling():
                self.stop(frame)
                return None
            if self._muted is not None and (self._loop_exit or frame is self._muted):
                self._unmute()
            if event == "line":
                self._on_line(frame, now_ns)
            elif event == "return" and self._stack and self._stack[-1].frame is frame:
                if gettrace() is getattr:
                    sys.settrace(self._global)
                self._leaving(frame, argument)
                self.move(self._stack.pop().around)
                frame.f_trace, frame.f_trace_lines = None, True  # a generator's frame lives on
                return None
        except Exception as error:
            self.stop(frame)
            _GUARD.caught(error)
            return None
        return self._local

    def _on_line(self, frame: FrameType, now_ns: int) -> None:
        """Move to a new line, and now and then check whether the job is in a tight loop."""
        (file, _, function), role, _, layer, _ = self.location
        if not self._stack or self._stack[-1].frame is not frame:
            return
        code, line = frame.f_code, frame.f_lineno or 0
        self.move(
            CodeLocation((code.co_filename, line, code.co_name), role, True, layer), now_ns
        ).hits += 1
        self._lines += 1
        if self._lines % _CHECK_EVERY >= _CHECK_EVERY - 100:
            self._recent_lines.add(line)
        elif not self._lines % _CHECK_EVERY:
            is_tight = self._charged_ns - self._checked_ns < _CHECK_EVERY * _TIGHT_NS
            self._checked_ns = self._charged_ns
            if is_tight and self.entries[file, function] >= _MANY_CALLS:
                self._skipped_functions.add((file, function))  # its caller's line gets its time
            elif is_tight:
                self._muted = frame
                self._polled_ns = self._clock()
                frame.f_trace_lines = False
                if self.wake_poller:
                    self.wake_poller()
            else:
                self._recent_lines.clear()

    def poll(self) -> bool:
        """Check from another thread if the muted loop has ended. Return whether to ask again."""
        frame, now_ns = self._muted, self._clock()
        if frame is None or self._loop_exit:
            return False
        line = frame.f_lineno or 0
        if line not in self._recent_lines:
            self._loop_exit = _LoopExit(min(now_ns, self._polled_ns + _POLL_NS), line)
            frame.f_trace_lines = True
        self._polled_ns = now_ns
        return self._loop_exit is None

    def _unmute(self) -> None:
        """Turn line events back on, and give the time since the loop's end to the line after it."""
        frame, self._muted = self._muted, None
        left, self._loop_exit = self._loop_exit, None
        self._recent_lines = set()
        if frame is None:
            return
        frame.f_trace_lines = True
        if left and self._stack and self._stack[-1].frame is frame:
            file, _, function = self.location.site
            loop = self._raw
            later_ns = self._clock() - max(left.at_ns, self._since_ns)
            raw = self.move(self.location._replace(site=(file, left.line, function)))
            loop.ns -= later_ns
            raw.ns += later_ns
            raw.hits += 1
