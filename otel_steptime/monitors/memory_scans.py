"""Compares successive scans of the job's variables, to name those that grow."""

from __future__ import annotations

from otel_steptime.aggregate.totals import GrowingVariable
from otel_steptime.instrumentation.phases import phases
from otel_steptime.monitors import memory_holders

_MAX_LISTED = 8


class VariableScans:
    def __init__(self) -> None:
        self.growing: list[GrowingVariable] = []  # between the last two scans, the worst first
        self._step = 0
        self._sizes: dict[str, memory_holders.VariableSize] = {}

    def scan(self, step: int) -> None:
        """Measure the job's variables after that many steps. Call this on the job's thread."""
        roots = {type(each).__name__: each for each in phases.models.outermost_modules()}
        for source in phases.step_sources:
            roots.update(source.objects)
        before, steps = self._sizes, step - self._step
        self._sizes, self._step = memory_holders.sizes(roots), step
        if before and steps > 0:
            found = [
                GrowingVariable(name, size.kind, each, *size[2:])
                for name, size, each in memory_holders.grown(before, self._sizes, steps)
            ]
            found.sort(key=lambda each: (not each.keeps_graphs, -each.bytes_per_step))
            self.growing = found[:_MAX_LISTED]
