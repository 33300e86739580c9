"""A step: a section that is one turn of a loop, with a number and an amount of work."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any, cast

from opentelemetry.context import Context
from opentelemetry.trace import Status, StatusCode

from otel_steptime.diagnostics import warn
from otel_steptime.timing import current, values
from otel_steptime.timing.device import Boundary
from otel_steptime.timing.record import Notes, StepFacts, Trace
from otel_steptime.timing.recorder import LoopState, Recorder
from otel_steptime.timing.section import DISABLED, Section
from otel_steptime.timing.torch_state import compiling


def step(
    name: str = "train",
    *,
    number: int | None = None,
    attributes: Mapping[str, Any] | None = None,
    pause: bool = True,
    **counts: Any,
) -> Section:
    """Time one step of the loop `name`. Each keyword is a unit of work: `samples=32`.

    A step inside another loop's step is left out of that step's time, unless `pause=False`.
    """
    if compiling():
        return cast(Section, nullcontext())
    if current.disabled:
        return DISABLED
    return Step(name, number, attributes, pause, counts)


def count(**counts: Any) -> None:
    """Add work to the open step. A one-element tensor is read without stalling the device."""
    if compiling() or (recorder := current.get()) is None:
        return
    if any(observer.counting(counts) for observer in recorder.observers):
        return
    for open_step in open_steps(recorder):
        open_step.add_counts(counts)
        return
    warn("count() was called outside any step: it is ignored.")


def open_steps(recorder: Recorder) -> Iterator[Step]:
    """The running steps of this thread or task, innermost first."""
    section = recorder.innermost()
    while section is not None:
        if isinstance(section, Step) and section.end_ns is None:
            yield section
        section = section.enclosing()


class Step(Section):
    __slots__ = ("_counts", "_guessed_samples", "_number", "_state", "facts")

    facts: StepFacts

    def __init__(
        self,
        name: str,
        number: int | None = None,
        attributes: Mapping[str, Any] | None = None,
        pause: bool = True,
        counts: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(name, None, attributes, pause)
        self._number = number
        self._counts = counts
        self._guessed_samples: int | None = None

    def _arguments(self) -> tuple[Any, ...]:
        return self.name, self._number, self._attributes, self._pause, self._counts

    def __enter__(self) -> Step:
        return self if compiling() else self.begin()

    def add_counts(self, counts: Mapping[str, Any]) -> None:
        notes = self.noted()
        for unit, amount in counts.items():
            values.add_count(notes, self.facts, unit, amount)
        if "samples" in counts:
            self._guessed_samples = -1

    def guess_samples(self, size: int | None) -> None:
        """Count a batch's size as samples, unless the job counts this step's samples itself."""
        if size is not None and self._guessed_samples != -1:
            self._guessed_samples = (self._guessed_samples or 0) + size

    def _place(self, recorder: Recorder, notes: Notes) -> Context:
        recorder.listener.between_steps()
        outer = recorder.live_context()
        parent: Any = outer.get(recorder.key)
        nested = 0
        if parent is not None and parent.enclosing_step is not None:
            nested = self._depth_in_own_loop(recorder)  # which may end steps
            outer = recorder.live_context()
            parent = outer.get(recorder.key)
        self.parent = parent or recorder.root
        node = self.node = recorder.tree.child(self.parent.node, self.name)
        self.facts = notes.step = self._take_number(recorder, node.name + " (nested)" * nested)
        self.trace = Trace(node, self.facts)
        if self._counts:
            self.add_counts(self._counts)
        return outer

    def _depth_in_own_loop(self, recorder: Recorder) -> int:
        depth = 0
        for outer in list(open_steps(recorder)):
            if outer.name != self.name:
                continue
            if outer.gives_way_to(self):
                outer.abandon()
            else:
                depth += 1
        if depth:
            warn(
                f"the loop {self.name!r} runs inside a step of its own, and gets a table of its "
                'own. Name the inner loop: steps(loader, "eval").'
            )
        return depth

    def gives_way_to(self, later: Step) -> bool:
        """Whether this open step was left behind, now that `later` begins in the same loop."""
        return False

    def _take_number(self, recorder: Recorder, loop: str) -> StepFacts:
        state = self._state = recorder.loops.get(loop) or recorder.loops.setdefault(
            loop, LoopState()
        )
        number = state.next_number
        if self._number is not None:
            try:
                number = operator.index(self._number)
            except TypeError:
                warn(f"a step's number must be an integer, got {type(self._number).__name__}.")
        if state.begun and number < state.next_number:
            state.lap += 1
        facts = StepFacts(loop, number, state.begun, state.lap)
        state.begun += 1
        state.next_number = number + 1
        return facts

    def _first_boundary(self, recorder: Recorder) -> Boundary:
        return recorder.begin_boundary(outermost=self.parent.enclosing_step is None, step=True)

    def abandon(self) -> None:
        """End a step that the job left without a word, as by `break`."""
        if self.is_recording():
            self._cut_short = True
            self.finish(GeneratorExit())

    def _conclude(self, notes: Notes, error: BaseException | None) -> None:
        facts = self.facts
        facts.gc_ns += notes.gc_ns
        if outer := self.parent.enclosing_step:
            outer.inner_ended_ns = self.end_ns or 0
            outer.saw_error |= isinstance(error, Exception)
        if isinstance(error, Exception):
            self._note_failure(notes, error)
        elif error is not None:
            facts.interrupted = True
            if facts.saw_error:
                notes.failed, notes.discarded = True, False
                notes.status = Status(StatusCode.ERROR, "an exception left one of its sections")
        if self._guessed_samples is not None and self._guessed_samples >= 0:
            facts.counts["samples"] = self._guessed_samples
        if notes.discarded and self._state.next_number == facts.number + 1:
            self._state.next_number -= 1
            self._state.begun -= 1

    def _pass_on(self, recorder: Recorder) -> None:
        # Counting many steps at once is far cheaper, since a step leaves the CPU's caches cold.
        timer = recorder.device_timer
        if recorder.listener.wants_each_step or (timer is not None and timer.used):
            recorder.drain()
            recorder.listener.between_steps()
        else:
            super()._pass_on(recorder)


class OpenEndedStep(Step):
    """A step that begins on the chance that there is one. Unless confirmed, it was none."""

    confirmed = False

    def gives_way_to(self, later: Step) -> bool:
        return not self.confirmed

    def _needs_stop(self) -> bool:
        return False

    def _conclude(self, notes: Notes, error: BaseException | None) -> None:
        if error is not None and not self.confirmed:
            notes.discarded = not isinstance(error, Exception)
        super()._conclude(notes, error)
