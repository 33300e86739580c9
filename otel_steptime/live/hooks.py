"""Calls the user's hooks, on the job's thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from otel_steptime.attributes import join_path
from otel_steptime.diagnostics import guard
from otel_steptime.timing.record import Record, StepFacts

if TYPE_CHECKING:
    from otel_steptime.summary.model import Summary


@dataclass(frozen=True)
class StepFigures:
    """One step's finished figures. Times are seconds, without pauses."""

    loop: str
    number: int
    step_s: float
    data_s: float | None
    counts: Mapping[str, float]
    sections: Mapping[str, float]  # by path inside the step, such as "forward/attention"
    warmup: bool
    failed: bool
    interrupted: bool


class Hook:
    """Override what you need, and pass it to `setup(hooks=[...])`."""

    def begin(self) -> None:
        """The run has begun."""

    def before_data(self, loop: str) -> None:
        """A batch is about to be fetched."""

    def after_data(self, loop: str) -> None:
        """A batch has been fetched."""

    def after_step(self, step: StepFigures) -> None:
        """A step's times are known. On a GPU, that is a step or two after its end."""

    def end(self, summary: Summary) -> None:
        """The run has ended."""


class Hooks:
    def __init__(self, hooks: Sequence[object]) -> None:
        self.hooks = list(hooks)
        self._due: deque[StepFigures] = deque()

    def call(self, method: str, *arguments: object) -> None:
        for hook in self.hooks:
            if function := getattr(hook, method, None):
                with guard(f"the hook {type(hook).__name__}.{method}"):
                    function(*arguments)

    def add_step(self, record: Record, step: StepFacts) -> None:
        depth = len(record.node.path)
        counts = step.counts.items() if step.completed else ()
        self._due.append(
            StepFigures(
                step.loop,
                step.number,
                step.time_ns / 1e9,
                None if step.data_ns is None else step.data_ns / 1e9,
                {unit: amount for unit, amount in counts if unit not in step.uncounted},
                {join_path(node.path[depth:]): ns / 1e9 for node, ns in step.parts.items()},
                bool(step.warmup),
                record.noted().failed,
                step.interrupted,
            )
        )

    def deliver(self) -> None:
        while self._due:
            try:
                figures = self._due.popleft()
            except IndexError:  # another thread's loop took it
                return
            self.call("after_step", figures)
