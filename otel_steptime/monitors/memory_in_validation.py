"""Notices memory that piles up within one validation.

It is freed when the validation ends, so the history of the training steps shows no leak. Yet it
grows with the validation set, and is a common reason to run out of memory.
"""

from __future__ import annotations

import time
from collections.abc import Iterator

from otel_steptime._util.thread_stats import OpenFile
from otel_steptime.aggregate.batch import SpanBatch
from otel_steptime.aggregate.monitor import Monitor, RunContext
from otel_steptime.aggregate.totals import Finding, Totals
from otel_steptime.monitors import memory_usage
from otel_steptime.monitors.accelerator import AcceleratorMonitor
from otel_steptime.monitors.memory_scans import VariableScans
from otel_steptime.report.rule_memory_growth import PileUp, piles_up_in_validation

_SHORTEST_S = 0.5  # between two readings. The gap also grows with the validation's length
_RISE_BYTES = 32 << 20  # memory must rise by this much before the job's variables are scanned


class _Validation:
    """The validation that is running, with its readings of the memory in each place."""

    def __init__(self, loop: str) -> None:
        self.loop = loop
        self.steps = 0
        self.began_s = self.due_s = time.monotonic()
        self.levels: dict[str, list[int]] = {"host": [], "device": []}
        self.scans = VariableScans()


class ValidationMemoryMonitor(Monitor):
    """Reads the memory between a validation's steps, and looks for the holder once it has risen."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._status = OpenFile(memory_usage.STATUS_FILE)
        self._running: _Validation | None = None
        self._largest: PileUp | None = None

    @classmethod
    def is_enabled(cls, run: RunContext) -> bool:
        return run.recorder.real_clock

    def stop(self) -> None:
        self._status.close()

    def on_batch(self, batch: SpanBatch) -> None:
        for steps in batch.steps:
            if not steps.node.in_overhead:
                self._running = None
                continue
            if self._running is None or self._running.loop != steps.loop:
                self._running = _Validation(steps.loop)
            self._running.steps += len(steps.ids)

    def between_steps(self) -> None:
        now = time.monotonic()
        if (running := self._running) is None or now < running.due_s:
            return
        running.due_s = now + max(_SHORTEST_S, (now - running.began_s) / 4)
        for where, level in self._levels().items():
            running.levels[where].append(level)
        where, levels = max(running.levels.items(), key=lambda each: each[1][-1] - each[1][0])
        if levels[-1] - levels[0] < _RISE_BYTES:
            return
        running.scans.scan(running.steps)
        found = PileUp(running.loop, where, tuple(levels), running.steps, running.scans.growing)
        if found.is_sure and (self._largest is None or found.bytes > self._largest.bytes):
            self._largest = found

    def _levels(self) -> dict[str, int]:
        accelerator = self.run.find(AcceleratorMonitor)
        on_device = accelerator and accelerator.memory_in_use()[0]
        return {"host": memory_usage.own_bytes(self._status)[0], "device": on_device or 0}

    def findings(self, totals: Totals) -> Iterator[Finding]:
        if self._largest:
            yield from piles_up_in_validation(self._largest, totals)
