"""The one timing primitive.

`__enter__` and `__exit__` hold the quick path of a plain section on the host's clock, written out
because each call would show in its cost. Everything else goes through `begin` and `finish`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import TracebackType
from typing import Any, TypeVar, cast

from opentelemetry.context import Context, attach, get_current

from otel_steptime.diagnostics import guard, warn
from otel_steptime.timing import collector, current, profiler, values
from otel_steptime.timing.decorator import decorate
from otel_steptime.timing.device import Boundary
from otel_steptime.timing.record import Notes, Record
from otel_steptime.timing.recorder import BATCH, SPAN_KEY, Recorder
from otel_steptime.timing.span import LazySpan
from otel_steptime.timing.torch_state import compiling, ends_recomputation, profiling

F = TypeVar("F", bound=Callable[..., Any])
S = TypeVar("S", bound="Section")

_ENDING = guard("ending a section")
_OBSERVING = guard("the automatic instrumentation")


def section(
    name: str,
    category: str | None = None,
    *,
    attributes: Mapping[str, Any] | None = None,
    pause: bool = False,
) -> Section:
    """Time a block: as a context manager, as a decorator, or by `.start()` and `.stop()`.

    `category` groups it in the category table. With `pause=True` its time is left out of the
    step around it, as for a checkpoint.
    """
    if compiling():
        return cast(Section, nullcontext())  # the one kind that survives a graph break
    if current.disabled:
        return DISABLED
    return Section(name, category, attributes, pause)


class Section(LazySpan):
    """A timed block, and OpenTelemetry's current span while it runs."""

    __slots__ = ("_attributes", "_category", "_claimed", "_pause", "name")

    _origin: Section | None = None  # the section that this one is a copy of
    _becomes_current = True
    _cut_short = False  # something else ended it, so its own stop is no mistake
    _ranges: profiler.Ranges | None = None

    def __init__(
        self,
        name: str,
        category: str | None = None,
        attributes: Mapping[str, Any] | None = None,
        pause: bool = False,
    ) -> None:
        self.name = name
        self._category = category
        self._attributes = attributes
        self._pause = pause
        self.outer = self.notes = self.busy = self.end_ns = self.trace = None
        self.counted = self._claimed = False

    def __enter__(self: S) -> S:
        if compiling():
            return self
        recorder = current.recorder
        if (
            recorder is None
            or self._pause
            or self._attributes is not None
            or ((needs_more := recorder.needs_more) is not None and needs_more())
            or profiling()
        ):
            return self.begin()
        outer = get_current()
        key = recorder.key
        parent: Any = outer.get(key)
        if self._claimed or (parent is not None and parent.end_ns is not None):
            return self.begin()
        self._claimed = True  # no call since the test above, so no other thread has run
        if parent is None:
            parent = recorder.root
        else:
            self.trace = parent.trace or parent.traced()
        category = self._category
        try:
            self.node = parent.node.children[
                self.name if category is None else (self.name, category)
            ]
        except (KeyError, TypeError):
            self.node = recorder.tree.child(parent.node, self.name, category)
        self.parent = parent
        self._recorder = recorder
        self.outer = outer
        attach(Context({**outer, SPAN_KEY: self, key: self}))
        clock = recorder.clock
        self.start_ns = clock()
        recorder.open[self] = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if compiling():
            return
        outer = self.outer
        if outer is not None and kind is None and self.notes is None:
            recorder = self._recorder
            clock = recorder.clock  # through a local, the call is not looked up as a method
            now = clock()
            if get_current().get(recorder.key) is self and recorder.open.pop(self, False):
                self.end_ns = now
                attach(outer)
                ended = recorder.ended
                ended.append(self)
                if len(ended) >= BATCH:
                    recorder.drain()
                return
        self._running_copy().finish(error)

    def start(self: S) -> S:
        """Begin timing, for code that cannot use `with`."""
        if compiling():
            return self
        if self.is_recording():
            warn(f"the section {self.name!r} was started twice: the second start is ignored.")
        else:
            self.__enter__()
        return self

    def stop(self) -> None:
        if compiling():
            return
        running = self._running_copy()
        if current.recorder is not None and running.outer is None:
            running._warn_not_running()
        running.finish()

    def end(self, end_time: int | None = None) -> None:
        """`stop()`, by OpenTelemetry's name for it. The time is always the section's own."""
        self.stop()

    def __call__(self, function: F) -> F:
        if not isinstance(self.name, str) or not callable(function):
            raise TypeError('to time a function, name its section: @section("name")')
        return decorate(function, self.copy, suspend_inside)

    def copy(self: S) -> S:
        """The same section, not yet begun."""
        return type(self)(*self._arguments())

    def _arguments(self) -> tuple[Any, ...]:
        return self.name, self._category, self._attributes, self._pause

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments()

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name!r}>"

    def enclosing(self) -> Section | None:
        return self.parent if isinstance(self.parent, Section) else None

    def begin(self: S, at: Boundary | None = None) -> S:
        """Begin now, or at a boundary taken earlier. Returns the section that runs."""
        recorder = current.get()
        if recorder is None:
            return self
        if self._claimed:
            again = self.copy()
            again._origin = self
            self._again = again.begin(at)  # only once it runs: other threads look here
            return again
        self._claimed = True
        for observer in recorder.observers:
            with _OBSERVING:
                observer.entering(self)
        notes = self.noted()
        notes.pause = bool(self._pause)
        self._recorder = recorder
        outer = self._place(recorder, notes)
        if self._attributes is not None:
            values.set_attributes(notes, self._attributes)
        if recorder.nvtx or profiling():
            self._ranges = profiler.Ranges(self.node.name, nvtx=recorder.nvtx)
        if at is None and recorder.device_in_use():
            at = self._first_boundary(recorder)
        notes.began = at
        notes.gc_ns = -(recorder.collector.total_ns if at is None else at.gc_ns)
        self.outer = outer
        if self._becomes_current:
            attach(Context({**outer, SPAN_KEY: self, recorder.key: self}))
        self.start_ns = recorder.clock() if at is None else at.resumed_ns
        recorder.open[self] = True
        return self

    def _place(self, recorder: Recorder, notes: Notes) -> Context:
        """Find this section's parent, path and trace. Returns the context that it begins in."""
        outer = recorder.live_context()
        parent: Any = outer.get(recorder.key)
        self.parent = parent or recorder.root
        self.node = recorder.tree.child(self.parent.node, self.name, self._category)
        self.trace = parent.traced() if parent else None
        return outer

    def _first_boundary(self, recorder: Recorder) -> Boundary:
        return recorder.begin_boundary(outermost=self.parent is recorder.root)

    def finish(self, error: BaseException | None = None, at: Boundary | None = None) -> None:
        """End this section, and those inside it that were left running."""
        if self.outer is None:
            return
        recorder = self._recorder
        inside = self._running_inside()
        if self.end_ns is not None and not self._cut_short and recorder is current.recorder:
            self._warn_not_running()
        try:
            for leftover in inside or ():
                leftover.cut_short()
            self._close(recorder, error, at)
        finally:
            if inside is not None:
                attach(self.outer)
        for observer in recorder.observers:
            with _OBSERVING:
                observer.left(self)
        forgotten = inside and [leftover for leftover in inside if leftover._needs_stop()]
        if forgotten and error is None and self._needs_stop():
            warn(
                f"the section {self.name!r} ended while {forgotten[-1].name!r} was still "
                "running inside it: both end here. Stop the inner one first."
            )

    def _running_inside(self) -> list[Section] | None:
        """This context's running sections inside this one, innermost first.

        None where this section is not in the context: it began in another thread or task, or the
        job has moved on. Its old context must not come back then.
        """
        inside: list[Section] = []
        key = self._recorder.key
        section: Any = get_current().get(key)
        while section is not self:
            if section is None:
                return None
            if section.end_ns is None:
                inside.append(section)
            section = section.outer.get(key)
        return inside if self.end_ns is None else None if inside else []

    def _running_copy(self) -> Section:
        latest = cast("Section | None", self._again)
        if latest is None or latest.outer is None:
            return self
        section = latest._recorder.innermost()
        while section is not None and self not in (section, section._origin):
            section = section.enclosing()
        return section or latest

    def _close(self, recorder: Recorder, error: BaseException | None, at: Boundary | None) -> None:
        if not recorder.open.pop(self, False):  # whoever takes it out of `open` ends it
            return
        notes = self.noted()
        try:
            if at is None and recorder.device_in_use():
                at = recorder.end_boundary(notes.began)
        except Exception:
            if error is None:  # a CUDA error is the job's, but must not hide its own exception
                raise
        finally:
            notes.ended = at
            self.end_ns = recorder.clock() if at is None else at.host_ns
            notes.gc_ns += recorder.collector.total_ns if at is None else at.gc_ns
            if self._ranges is not None:
                self._ranges.close()
            with _ENDING:
                self._conclude(notes, error)
                if notes.pause and notes.gc_ns:
                    collector.excuse(self, notes.gc_ns)
            recorder.ended.append(self)
        if error is None:
            self._pass_on(recorder)

    def _conclude(self, notes: Notes, error: BaseException | None) -> None:
        if isinstance(error, Exception) and not ends_recomputation(error):
            self._note_failure(notes, error)
            self.traced().notable = True
            if step := self.enclosing_step:
                step.saw_error = True

    def _pass_on(self, recorder: Recorder) -> None:
        if len(recorder.ended) >= BATCH:
            recorder.drain()

    def cut_short(self, at: Boundary | None = None, *, whole: bool = False) -> None:
        """End it from outside, and leave what is inside running. A `whole` step still counts."""
        self._cut_short = True
        self._close(self._recorder, None if whole else GeneratorExit(), at)

    def disown(self) -> None:
        self._cut_short = True
        self.end_ns = self.start_ns

    def discard(self, error: BaseException | None = None) -> None:
        """End a block that turned out not to happen. It is no call, and not in a step's time."""
        if self.is_recording():
            self.noted().discarded = True
            self.finish(error)

    def _needs_stop(self) -> bool:
        """Whether it is up to the user to end this section."""
        return True

    def _warn_not_running(self) -> None:
        warn(f"the section {self.name!r} was stopped, but it is not running.")


def suspend_inside(section: Record) -> Callable[[], None]:
    """End the sections that a generator has open at a `yield`. The result begins them again."""
    inside = cast(Section, section)._running_inside() if section.outer is not None else None
    plain = [each for each in inside or () if each.noted().step is None]
    for each in plain:
        each.cut_short()

    def resume() -> None:
        for each in reversed(plain):
            (each._origin or each).begin()

    return resume


class _Disabled(Section):
    def __enter__(self) -> _Disabled:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass

    def __call__(self, function: F) -> F:
        return function

    def stop(self) -> None:
        pass


DISABLED = _Disabled("disabled")
