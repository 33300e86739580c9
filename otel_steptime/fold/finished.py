"""What the fold gives the sinks. All of it is frozen. Times are nanoseconds."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from opentelemetry.context import Context

from otel_steptime.fold.tree import Node
from otel_steptime.record.tape import LoaderFacts, MadeBatch, Notes, Outcome, StepId

NO_NOTES = Notes()


class DeviceTimes(NamedTuple):
    host_ns: int | None
    device_ns: int | None
    starved: bool = False  # the device had nothing queued at either end
    fallback: str | None = None  # why the host's time stands in for the device's


class FinishedSection(NamedTuple):
    node: Node
    start_ns: int
    duration_ns: int  # of a discarded one, only what its children took
    key: Hashable  # its span's id follows from this
    parent_key: Hashable = None
    outer: Context | None = None
    step: StepId | None = None  # the one that it is, or is in
    device: DeviceTimes | None = None
    outcome: Outcome = Outcome.DONE
    pause: bool = False
    overlap_ns: int = 0  # how long it ran beside a sibling, or after its parent
    spill_ns: int = 0  # how long its children ran outside it
    notes: Notes = NO_NOTES


class FinishedStep(NamedTuple):
    id: StepId
    section: FinishedSection
    inside: Sequence[FinishedSection]  # as many as a trace keeps
    completed: bool  # it neither failed nor was interrupted
    warmup: bool
    time_ns: int  # without pauses, as all that follow
    paused_ns: int
    data_ns: int | None
    other_ns: int  # in none of its sections
    parts: Mapping[Node, int]
    counts: Mapping[str, float]
    uncounted: frozenset[str]  # units whose amount is unknown
    origins: Mapping[str, str]  # of the counts that the script did not give, in words
    readings: Mapping[str, int]  # what each probe grew by, where it did
    expected_ns: int | None  # by recent steps with as much work
    batches: Sequence[tuple[LoaderFacts, MadeBatch]]

    @property
    def gc_ns(self) -> int:
        # Another thread's collection may have begun before the step.
        return max(0, min(self.readings.get("gc_ns", 0), self.time_ns))


class Trace(NamedTuple):
    """A step, or an outermost section. With no `root`, a section that outlived that."""

    key: Hashable
    root: FinishedSection | None
    inside: Sequence[FinishedSection]
    step: FinishedStep | None = None
    left_out: int = 0  # sections that `inside` had no room for
    always_export: bool = False
    outer_key: Hashable = None  # of the trace that its root's parent is in


class Batch(NamedTuple):
    """Go through each once. After an interruption, a sink is given what it had not reached."""

    sections: Iterable[FinishedSection]  # every one, steps too, with children before parents
    steps: Iterable[FinishedStep]
    traces: Iterable[Trace]


class Sink(Protocol):
    def take(self, batch: Batch) -> None:
        """Called under the fold's lock, on any thread. It must not wait for anything."""
