"""Splits a loop's totals by trial, for a sweep that trains several models in one process."""

from __future__ import annotations

import itertools

from otel_steptime.aggregate.totals import LoopTotals, TrialTotals

_MAX_TRIALS = 1000  # later ones count as part of the last


class TrialAccumulator:
    """Remembers the loop's totals at the start of each trial. A trial's are the difference."""

    def __init__(self, first_step: int) -> None:
        self.starts = [TrialTotals(first_step, 0, 0, 0, {})]

    def begin(self, first_step: int, loop: LoopTotals) -> None:
        if loop.steps and len(self.starts) < _MAX_TRIALS:
            self.starts.append(_so_far(first_step, loop))

    def trials(self, loop: LoopTotals) -> list[TrialTotals]:
        """Return each trial's totals, or an empty list if there was only one trial."""
        if len(self.starts) == 1:
            return []
        return [
            TrialTotals(
                start.first_step,
                end.steps - start.steps,
                end.steady_steps - start.steady_steps,
                end.steady_ns - start.steady_ns,
                {unit: n - start.steady_work.get(unit, 0) for unit, n in end.steady_work.items()},
            )
            for start, end in itertools.pairwise([*self.starts, _so_far(0, loop)])
        ]


def _so_far(first_step: int, loop: LoopTotals) -> TrialTotals:
    loop.step.settle()
    known = {name: unit for name, unit in loop.units.items() if not unit.steady_unknown_ns}
    work = {name: unit.steady_work for name, unit in known.items()}
    return TrialTotals(first_step, loop.steps, loop.step.count, loop.step.total, work)
