"""Defines the section, the one timing primitive. It only records: aggregation does the rest."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from threading import get_ident
from typing import Any, TypeVar, cast

from opentelemetry.context import Context

from otel_steptime._util.diagnostics import guard, warn
from otel_steptime._util.interrupts import pass_on_interrupt
from otel_steptime._util.torch_state import compiling, ends_recomputation, profiling
from otel_steptime.attributes import OUT_OF_MEMORY
from otel_steptime.record import values
from otel_steptime.record.active import active
from otel_steptime.record.context import SPAN_KEY, get_context, set_context
from otel_steptime.record.cuda import held_when_full
from otel_steptime.record.decorator import decorate
from otel_steptime.record.lazy_span import LazySpan, is_the_jobs
from otel_steptime.record.profiler_ranges import ProfilerRanges
from otel_steptime.record.recorder import BATCH, Recorder
from otel_steptime.record.span_record import Outcome

F = TypeVar("F", bound=Callable[..., Any])
S = TypeVar("S", bound="Section")

_ENDING = guard("ending a section")
_MAX_ENDED_SPANS = 2 * BATCH  # if no step ends, a section triggers aggregation at this many
_DONE, _INTERRUPTED = Outcome.DONE, Outcome.INTERRUPTED  # an enum's members are slow to look up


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
    if active.disabled:
        return DISABLED
    return Section(name, category, attributes, pause)


class Section(LazySpan):
    """A timed block, and OpenTelemetry's current span while it runs."""

    # What every section reads is in a slot: a class's default takes far longer to find.
    __slots__ = ("_attributes", "_latest_copy", "_ranges", "_recorder", "_was_entered")

    _ranges: ProfilerRanges | None
    _copy_of: Section | None = None  # the section that this one is a copy of
    becomes_current = True  # whether sections that begin inside it are its children
    needs_stop = True  # whether it is up to the user to end it
    # Python closes the job's last generators after it has wiped the names in our modules.
    python_is_exiting = staticmethod(sys.is_finalizing)

    def __init__(
        self,
        name: str,
        category: str | None = None,
        attributes: Mapping[str, Any] | None = None,
        pause: bool = False,
    ) -> None:
        self.name = name  # `SpanRecord.__init__` is inlined here to save a call
        self.category = category
        self.outer = self.end_ns = self._recorder = None  # type: ignore[assignment]
        self._ranges = self._latest_copy = None
        self._was_entered = False
        self._attributes = attributes
        if pause:
            self.pause = True

    def __enter__(self: S) -> S:
        if compiling():
            return self
        recorder: Recorder | None = active.recorder or active.start()
        if recorder is None:
            if active.batch_timer:
                active.batch_timer.enter(self.name, self)
            return self
        # Threads switch only at a call or a jump, so this swap lets exactly one of them in.
        was_entered, self._was_entered = self._was_entered, True
        if was_entered:
            return self._enter_copy()
        self._recorder = recorder
        self.thread = get_ident()
        if self.is_step:
            self._before_start(recorder)
        outer = get_context()
        parent: Any = outer.get(recorder.key)
        if parent is not None and parent.end_ns is not None:
            outer, parent = recorder.live_context(), recorder.innermost()
        if parent is None and self.thread != recorder.first_thread:
            parent = recorder.backward_caller()
        self.parent = parent
        if not self.is_step:
            self.step = None if parent is None else parent.step
        self.serial = next(recorder.serials)
        if self._attributes is not None or recorder.listeners or recorder.nvtx or profiling():
            self._announce(recorder)
        timer = recorder.device_timer
        if timer is not None and (timer.used or not (self.step or recorder.inferring)):
            self.device_start = timer.begin(self.step is not None, parent is None)
        context = Context({**outer, SPAN_KEY: self, recorder.key: self})
        if self.is_automatic and is_the_jobs(span := outer.get(SPAN_KEY)):
            context = Context({**context, SPAN_KEY: span})
        self.outer, self.start_ns = outer, recorder.clock()
        recorder.open[self] = True
        try:
            if self.becomes_current:
                set_context(context)
        except BaseException:  # a signal handler's, and `with` will not call `__exit__`
            self.close(Outcome.DISCARDED)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (kind is GeneratorExit and self.python_is_exiting()) or compiling():
            return
        running = self if self._latest_copy is None else self._running_copy()
        if running.end_ns is not None and error is None:
            running._warn_not_running()
        running.close(_DONE, error)

    def close(self, outcome: Outcome = _DONE, error: BaseException | None = None) -> None:
        """End the section and any that were left running inside it. Every ending comes here."""
        recorder = self._recorder
        forgotten = None
        if self.outer is None:
            if active.batch_timer:
                active.batch_timer.leave(self)
            return
        if error is not None and not isinstance(error, Exception):  # Ctrl-C, or an exit
            error, outcome = None, _INTERRUPTED
        is_current = get_context().get(recorder.key) is self
        if not is_current:
            forgotten = self._close_inside()
        now = recorder.clock()
        timer = recorder.device_timer
        parent = self.parent
        if self.end_ns is not None:  # something else has ended it, as another thread may
            if is_current:
                set_context(self.outer)
            return
        self.end_ns = now
        as_planned = outcome is _DONE and error is None
        if parent is not None and parent.end_ns is not None:
            parent.outlived = True
        try:
            del recorder.open[self]
            if is_current:
                set_context(self.outer)
            if timer is not None and timer.used:
                self.device_end = timer.end(self.device_start, now)
        except Exception as failure:
            pass_on_interrupt(failure)
            if as_planned:
                raise  # a CUDA error is the job's, but must not hide its own exception
        finally:
            if not as_planned or self._ranges is not None or recorder.listeners:
                self._conclude(outcome, error)
            recorder.ended_spans.append(self)
        # Aggregation reads the device, which may raise and must not hide an exception on its way.
        if as_planned or (outcome is not _INTERRUPTED and not (error and timer and timer.used)):
            if self.is_step:
                recorder.between_steps(now)
            elif len(recorder.ended_spans) >= _MAX_ENDED_SPANS:
                recorder.owner.aggregate()
        if forgotten and as_planned and self.needs_stop:
            warn(
                f"the section {self.name!r} ended while {forgotten.name!r} was still "
                "running inside it: both end here. Stop the inner one first."
            )

    def _before_start(self, recorder: Recorder) -> None:
        """Prepare to start. Only a step has anything to do here."""

    def _announce(self, recorder: Recorder) -> None:
        """Do the optional work of a start: attributes, profiler ranges and listeners."""
        if self._attributes is not None:
            values.set_attributes(self.ensure_extras(), self._attributes)
        if (recorder.nvtx or profiling()) and not self.hidden:
            self._ranges = ProfilerRanges(self.name, nvtx=recorder.nvtx)
        for listener in recorder.listeners:
            listener.began(self)

    def _conclude(self, outcome: Outcome, error: Exception | None) -> None:
        """Do the optional work of an end: the outcome, profiler ranges, listeners and errors."""
        self.outcome = outcome
        if self._ranges is not None:
            self._ranges.close()
        for listener in self._recorder.listeners:
            listener.ended(self)
        if error is not None and not ends_recomputation(error):
            with _ENDING:
                self._note_failure(self.ensure_extras(), error)
                self.ensure_extras().always_export = True
                if (held_bytes := held_when_full(error)) is not None:
                    values.set_attributes(self.ensure_extras(), {OUT_OF_MEMORY: held_bytes})
            if step := next((each for each in self.ancestors() if each.is_step), None):
                step.saw_error = True
            self._recorder.note_failure()

    def _close_inside(self) -> Section | None:
        """End the sections still open inside, and return the outermost that the user forgot."""
        inside = self._running_inside()
        if inside is None or self.outer is None:
            return None
        for leftover in inside:
            leftover.close(_INTERRUPTED)
        set_context(self.outer)
        return next((each for each in reversed(inside) if each.needs_stop), None)

    def _enter_copy(self: S) -> S:
        """Enter a copy of a section that has run before, since a record holds only one interval."""
        again = self.copy()
        again._copy_of = self
        self._latest_copy = again.__enter__()  # only once it runs: other threads look here
        return again

    def start(self: S) -> S:
        """Begin timing, for code that cannot use `with`."""
        if self.is_recording():
            warn(f"the section {self.name!r} was started twice: the second start is ignored.")
        else:
            self.__enter__()
        return self

    def stop(self) -> None:
        if compiling():
            return
        running = self._running_copy()
        if running.outer is None or running.end_ns is not None:
            running._warn_not_running()
        running.close()

    def end(self, end_time: int | None = None) -> None:
        """Stop the section, under OpenTelemetry's name for that. `end_time` is ignored."""
        self.stop()

    def _running_inside(self) -> list[Section] | None:
        """List this context's running sections inside this one, innermost first.

        Return None if this section is not in the context: it began in another thread or task, or
        the job has moved on. Its old context must not be restored then.
        """
        inside: list[Section] = []
        section: Any = get_context().get(self._recorder.key)
        while section is not self:
            if section is None:
                return None
            if section.end_ns is None:
                inside.append(section)
            section = section.parent
        return None if inside and self.end_ns is not None else inside

    def _running_copy(self) -> Section:
        """Return the copy of this section that the calling thread or task is to end."""
        latest = cast("Section | None", self._latest_copy)
        if latest is None or latest.outer is None:
            return self
        section: Any = latest._recorder.innermost()
        while section is not None and self not in (section, section._copy_of):
            section = section.parent
        return section or latest

    def _warn_not_running(self) -> None:
        """Warn of a needless stop, unless the section's parent or the run had ended it."""
        in_this_run = active.recorder and self._recorder in (None, active.recorder)
        if in_this_run and self.outcome is _DONE:
            warn(f"the section {self.name!r} was stopped, but it is not running.")

    def __call__(self, function: F) -> F:
        if not isinstance(self.name, str) or not callable(function):
            raise TypeError('to time a function, name its section: @section("name")')
        return decorate(function, self.copy, _suspend_inside)

    def copy(self: S) -> S:
        """Return a section with the same arguments that has not begun."""
        return type(self)(*self._arguments())

    def _arguments(self) -> tuple[Any, ...]:
        return self.name, self.category, self._attributes, self.pause

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments()

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name!r}>"


def _suspend_inside(section: Section) -> Callable[[], None]:
    """End the sections that a generator has open at a `yield`. The result begins them again."""
    inside = section._running_inside() if section.outer is not None else None
    suspended = [each for each in inside or () if not each.is_step]
    for each in suspended:
        each.close(_INTERRUPTED)

    def resume() -> None:
        for each in reversed(suspended):
            (each._copy_of or each).__enter__()

    return resume


class _Disabled(Section):
    """The section that does nothing, which is handed out while timing is disabled."""

    def __enter__(self) -> _Disabled:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass

    def __call__(self, function: F) -> F:
        return function

    def stop(self) -> None:
        pass


DISABLED = _Disabled("disabled")
