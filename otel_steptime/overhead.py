"""Our own cost to the job."""

from __future__ import annotations

from otel_steptime.fold.fold import TapeReader
from otel_steptime.process import process
from otel_steptime.record.recorder import Recorder
from otel_steptime.stats.totals import Totals

# Timing the recording itself would double its cost. It is Python code like the fold's, so it is
# estimated from the fold's time, by these ratios from `make bench`.
_BY_HAND, _INSTRUMENTED = 3.0, 2.0


class Overhead:
    def __init__(self, recorder: Recorder, reader: TapeReader) -> None:
        self._recorder = recorder
        self._reader = reader
        self._background_before_ns = process.background_ns

    def describe(self, totals: Totals) -> None:
        if self._recorder.real_clock:
            recording = _INSTRUMENTED if process.phases and process.phases.watchers else _BY_HAND
            background_ns = process.background_ns - self._background_before_ns
            totals.overhead_ns = round(self._reader.cpu_ns * (1 + recording)) + background_ns
        for name in self._recorder.untimed:
            totals.notes.append(
                "This job's module calls are too small to time one by one, so after the first few "
                f"hundred, {name} is part of Other. Steps and throughput are exact."
            )
            totals.settle()
            for loop in totals.loops:  # a mean over steps that were mostly not timed would mislead
                loop.other.total += sum(p.times.total for p in loop.parts if p.path == (name,))
                loop.parts = [part for part in loop.parts if name not in part.path]
                loop.history = [each.without(name) for each in loop.history]
                for step in loop.slowest:
                    step.parts = [part for part in step.parts if name not in part[0]]
