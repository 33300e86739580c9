"""The one timing primitive.

An ended section goes on the tape. Every so often `recorder.flush` is called, which is
`TapeReader.flush` in fold/fold.py.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from threading import get_ident
from typing import Any, TypeVar, cast

from opentelemetry.context import Context

from otel_steptime.attributes import OUT_OF_MEMORY
from otel_steptime.diagnostics import guard, warn
from otel_steptime.interrupts import pass_on_interrupt, try_from_entry
from otel_steptime.process import process
from otel_steptime.record import profiler, values
from otel_steptime.record.context import SPAN_KEY, get_context, set_context
from otel_steptime.record.cuda import held_when_full
from otel_steptime.record.decorator import decorate
from otel_steptime.record.recorder import BATCH, Recorder
from otel_steptime.record.span import LazySpan
from otel_steptime.record.tape import Outcome
from otel_steptime.torch_state import compiling, ends_recomputation, profiling

F = TypeVar("F", bound=Callable[..., Any])
S = TypeVar("S", bound="Section")

_ENDING = guard("ending a section")
_MAX_TAPE = 2 * BATCH  # where no step ends, a section has it folded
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
    if process.disabled:
        return DISABLED
    return Section(name, category, attributes, pause)


class Section(LazySpan):
    """A timed block, and OpenTelemetry's current span while it runs."""

    __slots__ = ("_entered", "_recorder")

    _attributes: Mapping[str, Any] | None = None
    _copy_of: Section | None = None  # the section that this one is a copy of
    _ranges: profiler.Ranges | None = None
    _may_stop_twice = False  # something else ended it, so its own stop is no mistake
    becomes_current = True
    reads_before = reads_after = False  # the probes, since a step may begin or end there
    needs_stop = True  # whether it is up to the user to end it

    def __init__(
        self,
        name: str,
        category: str | None = None,
        attributes: Mapping[str, Any] | None = None,
        pause: bool = False,
    ) -> None:
        self.name = name  # `Block.__init__` is written out here, since a call would show
        self.category = category
        self.outer = self.end_ns = self.start_mark = self.end_mark = None
        self.tally = self.finished = None
        self._entered = False
        # A plain section takes the short way at its end. Steps and parents are never plain.
        self.plain = attributes is None and not pause
        if not self.plain:
            self._attributes, self.pause = attributes, bool(pause)

    def __enter__(self: S) -> S:
        if compiling():
            return self
        recorder = process.recorder or process.start()
        if recorder is None:
            if process.batch_timer:
                process.batch_timer.enter(self.name, self)
            return self
        if self._entered:
            return self._enter_copy()
        self._entered = True  # no call since the test above, so no other thread has run
        self._recorder = recorder
        outer, key = get_context(), recorder.key
        parent: Any = outer.get(key)
        if parent is not None and parent.end_ns is not None:
            outer, parent = recorder.live_context(), recorder.innermost()
        self.thread = get_ident()
        if parent is None and self.thread != recorder.first_thread:
            parent = recorder.backward_caller()
        self.parent, self.outer = parent, outer
        self.step = None if parent is None else parent.step
        self.serial = next(recorder.serials)
        context = Context({**outer, SPAN_KEY: self, key: self})
        try:
            if not self.plain or recorder.nvtx or profiling():
                context = self._prepare(recorder, context)
            timer = recorder.device_timer
            if timer is not None and (timer.used or not (self.step or recorder.inferring)):
                self.start_mark = timer.begin(self.step is not None, parent is None)
            set_context(context)
            self.start_ns = recorder.clock()
        except BaseException:  # from the device or a signal handler, and no `__exit__` follows
            self._back_out()
            raise
        recorder.open[self] = True
        return self

    @try_from_entry
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if compiling():
                return
            recorder = process.recorder
            innermost = recorder and get_context().get(recorder.key) is self
            if error is None and innermost and self.end_ns is None:
                set_context(self.outer)  # type: ignore[arg-type]
                self._close(_DONE, None)
            else:
                self._running_copy().finish(error)
        except BaseException:
            self._running_copy().abandon()
            raise

    def _close(self, outcome: Outcome, error: Exception | None) -> None:
        recorder = self._recorder
        now, timer = recorder.clock(), recorder.device_timer
        try:
            del recorder.open[self]  # whoever takes it out of there ends it
        except KeyError:
            return
        self.end_ns = now
        try:
            try:
                if timer is not None and timer.used:
                    self.end_mark = timer.end(self.start_mark, now)
            except Exception as failure:
                pass_on_interrupt(failure)
                if outcome is _DONE and error is None:
                    raise  # a CUDA error is the job's, but must not hide its own exception
            finally:
                if not self.plain or outcome is not _DONE or error is not None:
                    self._conclude(outcome, error)
        finally:
            recorder.tape.append(self)
        if self.plain and len(recorder.tape) < _MAX_TAPE:
            return
        # Reading the device may raise, which must not hide an exception that is on its way.
        if outcome is not _INTERRUPTED and (error is None or not (timer and timer.used)):
            if self.is_step:
                recorder.between_steps(now)
            elif len(recorder.tape) >= _MAX_TAPE:
                recorder.flush()

    def _prepare(self, recorder: Recorder, context: Context) -> Context:
        """What only some sections need before they begin. Returns the context to run in."""
        self.plain = False
        if self._attributes is not None:
            values.set_attributes(self.noted(), self._attributes)
        if (recorder.nvtx or profiling()) and not self.hidden:
            self._ranges = profiler.Ranges(self.name, nvtx=recorder.nvtx)
        if self.pause or self.reads_before:
            self.readings_before = recorder.read_probes()
        return context if self.becomes_current and not self.hidden else self.outer or Context()

    def _conclude(self, outcome: Outcome, error: Exception | None) -> None:
        self.outcome, self.plain = outcome, False
        if self.pause or self.reads_after:
            self.readings_after = self._recorder.read_probes()
        if self._ranges is not None:
            self._ranges.close()
        if error is not None and not ends_recomputation(error):
            with _ENDING:
                self._note_failure(self.noted(), error)
                self.noted().always_export = True
                if (held_bytes := held_when_full(error)) is not None:
                    values.set_attributes(self.noted(), {OUT_OF_MEMORY: held_bytes})
            if step := next((each for each in self.ancestors() if each.is_step), None):
                step.saw_error = True

    def _back_out(self) -> None:
        """It never began."""
        set_context(self.outer or Context())
        self.outer = None
        if self._ranges is not None:
            self._ranges.close()

    def _enter_copy(self: S) -> S:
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
        if process.recorder is not None and running.outer is None:
            running._warn_not_running()
        running.finish()

    def end(self, end_time: int | None = None) -> None:
        """`stop()`, by OpenTelemetry's name for it. The time is always the section's own."""
        self.stop()

    def finish(self, error: BaseException | None = None, outcome: Outcome = _DONE) -> None:
        """End this section, and those inside it that were left running."""
        if self.outer is None:
            if process.batch_timer:
                process.batch_timer.leave(self)
            return
        if error is not None and process.signals:  # it may only be the echo of a fatal signal
            process.signals.report_if_signalled()
        if error is not None and not isinstance(error, Exception):  # Ctrl-C, or an exit
            error, outcome = None, _INTERRUPTED
        inside = self._running_inside()
        if (
            self.end_ns is not None
            and not self._may_stop_twice
            and self._recorder is process.recorder
        ):
            self._warn_not_running()
        try:
            for leftover in inside or ():
                leftover.cut_short()
            self._close(outcome, error)
        finally:
            if inside is not None:
                set_context(self.outer)
        forgotten = [each for each in inside or () if each.needs_stop]
        if forgotten and self.needs_stop and error is None and outcome is not _INTERRUPTED:
            warn(
                f"the section {self.name!r} ended while {forgotten[-1].name!r} was still "
                "running inside it: both end here. Stop the inner one first."
            )

    def abandon(self) -> None:
        """End it as interrupted, however far an earlier attempt to end it has got."""
        self._may_stop_twice = True
        self.finish(outcome=_INTERRUPTED)

    def cut_short(self) -> None:
        """End it from outside, and leave the context and what is inside it alone."""
        self._may_stop_twice = True
        self._close(_INTERRUPTED, None)

    def disown(self) -> None:
        self._may_stop_twice = True
        self.end_ns = self.start_ns

    def _running_inside(self) -> list[Section] | None:
        """This context's running sections inside this one, innermost first.

        None where this section is not in the context: it began in another thread or task, or the
        job has moved on. Its old context must not come back then.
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
        latest = cast("Section | None", self._latest_copy)
        if latest is None or latest.outer is None:
            return self
        section: Any = latest._recorder.innermost()
        while section is not None and self not in (section, section._copy_of):
            section = section.parent
        return section or latest

    def _warn_not_running(self) -> None:
        warn(f"the section {self.name!r} was stopped, but it is not running.")

    def __call__(self, function: F) -> F:
        if not isinstance(self.name, str) or not callable(function):
            raise TypeError('to time a function, name its section: @section("name")')
        return decorate(function, self.copy, _suspend_inside)

    def copy(self: S) -> S:
        """The same section, not yet begun."""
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
        each.cut_short()

    def resume() -> None:
        for each in reversed(suspended):
            (each._copy_of or each).__enter__()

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
