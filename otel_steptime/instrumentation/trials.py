"""Finds the trials of a sweep that runs in one process.

A new model with a new optimizer begins a trial, which has its own warm-up.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from otel_steptime._util import torch_state
from otel_steptime._util.model_parts import weights_updated_by
from otel_steptime.aggregate.batch import SpanBatch, StepColumns
from otel_steptime.aggregate.monitor import Monitor, RunContext
from otel_steptime.instrumentation.phases import phases
from otel_steptime.record.active import active

# A trial has at least this many updates, so a loop that makes an optimizer per batch is no sweep.
_LEAST_UPDATES = 12
# For each trial whose first step is not yet aggregated, a moment in that step.
_starts_ns: deque[int] = deque(maxlen=1000)


class NewOptimizers:
    """Decides whether a newly made optimizer begins a trial."""

    def __init__(self) -> None:
        self.is_waiting = False  # an optimizer was made, and no update has come since
        self._known = torch_state.weak_dictionary()  # each with whether it would begin a trial
        self.retired: set[int] = set()  # the ids of earlier trials' optimizers
        self._made_at = self._began_at = phases.models.updates
        self._is_due = False

    def made(self, optimizer: Any) -> None:
        """Record a new optimizer, and whether its first update would begin a trial."""
        if phases.models.updates > self._made_at:  # else it goes with the one before, as in a GAN
            self._is_due = phases.models.updates - self._made_at >= _LEAST_UPDATES
        self.retired.discard(id(optimizer))  # a dead optimizer may have had this id
        self._made_at, self.is_waiting = phases.models.updates, True
        phases.models.own(optimizer, weight_ids_of(optimizer))
        self._known[optimizer] = self._is_due and self._has_new_weights(optimizer)

    def _has_new_weights(self, optimizer: Any) -> bool:
        earlier = [each for each, is_new in self._known.items() if not is_new]
        known = phases.models.weights_in_use().union(*map(weight_ids_of, earlier))
        return known.isdisjoint(weight_ids_of(optimizer))

    def update_by(self, optimizer: Any) -> None:
        """Record an update, which begins a trial if its optimizer is new or belongs to an earlier
        one.
        """
        if self.is_waiting:
            self._first_update(optimizer)
        if id(optimizer) in self.retired:
            self._came_back()

    def _first_update(self, optimizer: Any) -> None:
        if hasattr(optimizer, "param_groups") and self._known.get(optimizer):
            self._begin_trial({id(each) for each, is_new in self._known.items() if not is_new})
        self.is_waiting = self._is_due = False
        for each in list(self._known):
            self._known[each] = False

    def _came_back(self) -> None:
        """Handle an earlier trial's optimizer that steps again, as after a linear probe."""
        if phases.models.updates - self._began_at >= _LEAST_UPDATES:
            self._begin_trial({id(each) for each in self._known} - self.retired)
        else:  # the new one has only joined it, as a discriminator may
            self.retired = set()

    def _begin_trial(self, retired: set[int]) -> None:
        self.retired, self._began_at = retired, phases.models.updates
        if recorder := active.recorder:
            _starts_ns.append(recorder.clock())
            if recorder.sampler:
                recorder.sampler.begin_anew()


def weight_ids_of(optimizer: Any) -> set[int]:
    return set(map(id, weights_updated_by(optimizer)))


class TrialMonitor(Monitor):
    """Marks each trial's first step, and the warm-up steps that follow it."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._warming = 0  # the warm-up steps that the current trial has left
        _starts_ns.clear()

    def adjust_steps(self, steps: StepColumns, batch: SpanBatch) -> None:
        if not (_starts_ns or self._warming) or steps.node.in_overhead:
            return
        for at, end_ns in enumerate(steps.host_timestamps[1::2]):
            if _starts_ns and _starts_ns[0] <= end_ns:
                _starts_ns.popleft()
                steps.own_work(at).begins_trial = True
                self._warming = self.run.settings.warmup_steps
            if self._warming:
                steps.own_work(at).warmup = True
                self._warming -= 1
