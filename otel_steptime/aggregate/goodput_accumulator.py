"""Tracks how long one attempt at a job has trained, and how much of that is checkpointed."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from operator import attrgetter, sub

from otel_steptime._util.section_names import CHECKPOINT, EVAL
from otel_steptime.aggregate.batch import SectionCalls, StepColumns
from otel_steptime.aggregate.path_tree import PathNode
from otel_steptime.aggregate.totals import Attempt, Milestone
from otel_steptime.record.readings import NO_LOADER

_MAX_MILESTONES = 64
_OVERHEAD_KIND = attrgetter("overhead_kind")
_NEARLY_ALL = 0.9  # of a loop's steps, since its first or last may differ


@dataclass
class _InsideSteps:
    """The time of a section that is named like a checkpoint or validation, but is not paused."""

    loop: PathNode
    steps: int = 0
    time_ns: int = 0


class GoodputAccumulator:
    """Splits an attempt's time into training, checkpoints and validation.

    It keeps a bounded list of milestones, the cumulative times at some step numbers, from which the
    report works out how much a later attempt had to redo.
    """

    def __init__(self) -> None:
        self.first_step_ns: int | None = None
        self.loop: str | None = None  # the first training loop, whose step numbers are the job's
        self.last_step_failed = False  # the latest step failed
        self._overhead = {CHECKPOINT: 0, EVAL: 0}
        self._checkpoints = self._no_loader_ns = 0
        self._inside: dict[PathNode, _InsideSteps] = {}  # overhead that counts in a step's time
        self._steps: Counter[PathNode] = Counter()  # by loop
        self._next_step = self._time_ns = self._data_ns = self._compile_ns = 0
        self._milestones: list[Milestone] = []
        self._stride = self._until_milestone = 1
        self._saved: Milestone | None = None
        self._saved_at_ns: int | None = None

    def mutable_parts(self) -> list[object]:
        """Return everything that `add_overhead` and `add_steps` change, for a `Savepoint`."""
        inside = self._inside
        return [self, self._overhead, self._steps, self._milestones, inside, *inside.values()]

    def add_overhead(self, calls: SectionCalls) -> None:
        """Count calls of a checkpoint or validation section."""
        self._overhead[calls.node.overhead_kind] += sum(calls.durations_ns)
        if calls.node.overhead_kind == CHECKPOINT:
            self._checkpoints += len(calls.durations_ns)
            self._saved, self._saved_at_ns = self._milestone(), calls.last_start_ns

    def add_steps(self, steps: StepColumns) -> None:
        self.last_step_failed = steps.failed
        if self.first_step_ns is None or steps.start_ns[0] < self.first_step_ns:
            self.first_step_ns = steps.start_ns[0]
        if steps.node.in_overhead and NO_LOADER in steps.work[0].readings:
            self._no_loader_ns += sum(steps.duration_ns)
        if steps.node.in_overhead or not steps.completed or steps.is_part_of_a_step:
            return
        if self.loop is None:
            self.loop, self._next_step = steps.loop, steps.ids[0].number
            self._milestones.append(self._milestone())
        times_ns = steps.time_ns
        self._steps[steps.node] += len(times_ns)
        for node in filter(_OVERHEAD_KIND, steps.parts):
            times_ns = list(map(sub, times_ns, steps.parts[node]))
            inside = self._inside.setdefault(node, _InsideSteps(steps.node))
            inside.steps += len(times_ns)
            inside.time_ns += sum(steps.parts[node])
        saved = self._saved_among(steps.start_ns, times_ns)
        self._compile_ns += steps.readings(0, len(times_ns)).get("compile_ns", 0)
        first = 0
        while first < len(times_ns):
            last = min(first + self._until_milestone, saved if first < saved else len(times_ns))
            self._advance(steps, times_ns, first, last)
            if last == saved:
                self._saved = self._milestone()
            first = last

    def _saved_among(self, starts_ns: list[int], times_ns: list[int]) -> int:
        """Return how many of these steps the latest checkpoint has saved.

        A checkpoint inside a step includes that step's update if it comes after most of its work.
        """
        at_ns = self._saved_at_ns
        if at_ns is None or at_ns <= starts_ns[0]:
            return 0
        return sum(
            at_ns - start > time / 2 for start, time in zip(starts_ns, times_ns, strict=True)
        )

    def _advance(self, steps: StepColumns, times_ns: list[int], first: int, last: int) -> None:
        """Count the steps `[first:last]` as training, and add a milestone if one is due."""
        if steps.loop == self.loop:
            self._next_step = steps.ids[last - 1].number + 1
        self._time_ns += sum(times_ns[first:last])
        self._data_ns += sum(steps.data_ns[first:last]) if steps.data_ns else 0
        self._until_milestone -= last - first
        if not self._until_milestone:
            self._milestones.append(self._milestone())
            if len(self._milestones) > _MAX_MILESTONES:
                self._milestones, self._stride = self._milestones[::2], 2 * self._stride
            self._until_milestone = self._stride

    def _milestone(self) -> Milestone:
        return self._next_step, self._time_ns, self._data_ns, self._compile_ns

    def fill_in(self, attempt: Attempt) -> None:
        """Write the overhead times and the milestones into `attempt`."""
        overhead_ns = dict(self._overhead)
        training_ns = 0
        for node, inside in self._inside.items():
            # A section that is in nearly every step is training, whatever its name.
            if inside.steps >= max(2, _NEARLY_ALL * self._steps[inside.loop]):
                overhead_ns[node.overhead_kind] -= inside.time_ns
                training_ns += inside.time_ns
        attempt.eval_ns = max(0, overhead_ns[EVAL])
        attempt.checkpoint_ns = max(0, overhead_ns[CHECKPOINT])
        attempt.no_loader_ns = self._no_loader_ns
        attempt.checkpoints = self._checkpoints
        attempt.saved = self._saved and self._with_share_of(training_ns, self._saved)
        milestones = [*self._milestones, self._milestone()] if self.loop else []
        attempt.milestones = [self._with_share_of(training_ns, each) for each in milestones]

    def _with_share_of(self, more_ns: int, milestone: Milestone) -> Milestone:
        """Return the milestone with its steps' share of `more_ns` added to its time."""
        number, time_ns, data_ns, compile_ns = milestone
        first = self._milestones[0][0] if self._milestones else 0
        share = (number - first) / (self._next_step - first) if self._next_step > first else 1
        return number, time_ns + round(more_ns * min(1, max(0, share))), data_ns, compile_ns
