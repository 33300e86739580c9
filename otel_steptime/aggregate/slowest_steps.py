"""Keeps a loop's slowest steps, each with its sections, its readings and its timeline."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from otel_steptime.aggregate.batch import StepColumns, Trace
from otel_steptime.aggregate.totals import SlowStep, TimelineEntry
from otel_steptime.record.readings import rounded
from otel_steptime.record.span_record import Outcome

FLOOR_NS = 25e6  # a smaller delay may be scheduling noise on a busy machine
_KEPT_IN_FULL, _KEPT_IN_BRIEF = 12, 256
_MAX_GROUPS = 8
_MAX_SECTIONS = 48


@dataclass
class ExportReceipt:
    """Tells what became of a step's trace. It is filled in after the step has been counted."""

    trace_id: str | None = None  # set when the trace is queued for export
    is_dropped: bool = False  # set later, if OpenTelemetry's sampler drops the trace

    @property
    def exported_id(self) -> str | None:
        return None if self.is_dropped else self.trace_id


Receipts = Callable[[StepColumns, int], ExportReceipt]


def stated_receipt(steps: StepColumns, at: int) -> ExportReceipt:
    """Return the trace id that a step's span came with, if it was read from a span."""
    stated = steps.work[at].stated
    return ExportReceipt(stated.trace_id if stated else None)


def costly_steps(steps: StepColumns) -> list[int]:
    """Return the indices of the slow steps that lost more than a busy machine would explain."""
    return [at for at in steps.slow if steps.time_ns[at] - (steps.expected_ns[at] or 0) > FLOOR_NS]


class _KeptStep(NamedTuple):
    """One of a loop's very slowest steps."""

    step: SlowStep
    receipt: ExportReceipt
    is_costly: bool


class SlowestSteps:
    """Keeps the very slowest steps in full, and many more slow ones without a timeline."""

    def __init__(self, receipts: Receipts) -> None:
        self._receipts = receipts
        # Grouped by their number of sections, so that checkpoints cannot crowd out the rest.
        self._slowest: dict[int, deque[_KeptStep]] = defaultdict(deque)
        self._slow: list[tuple[int, int, SlowStep, ExportReceipt]] = []  # a heap, by the time lost

    def offer(self, steps: StepColumns) -> None:
        """Keep the slowest of these steps, in a group for their number of sections."""
        kept = self._slowest[min(len(steps.parts), _MAX_GROUPS)]
        least_ns = kept[0].step.time_ns if len(kept) >= _KEPT_IN_FULL else -1
        if not steps.slow and max(steps.time_ns) <= least_ns:
            return
        all_costly = costly_steps(steps)
        longer = [at for at, time_ns in enumerate(steps.time_ns) if time_ns > least_ns]
        for at in sorted({*longer, *all_costly}):
            time_ns, costly = steps.time_ns[at], at in all_costly
            if len(kept) < _KEPT_IN_FULL or time_ns > kept[0].step.time_ns:
                faster = sum([other.step.time_ns < time_ns for other in kept])
                new = _KeptStep(_slow_step(steps, at), self._receipts(steps, at), costly)
                kept.insert(faster, new)
                if len(kept) > _KEPT_IN_FULL:
                    step, receipt, was_costly = kept.popleft()
                    if was_costly:
                        self._keep_slow(step, receipt)
            elif costly:
                self._keep_slow(_slow_step(steps, at), self._receipts(steps, at))

    def _keep_slow(self, step: SlowStep, receipt: ExportReceipt) -> None:
        """Keep a slow step in brief. Many such steps reveal a schedule, and the total time lost."""
        step.timeline = []
        step.parts = sorted(step.parts, key=lambda part: -part[1])[:_MAX_SECTIONS]
        push = heapq.heappush if len(self._slow) < _KEPT_IN_BRIEF else heapq.heappushpop
        push(self._slow, (step.time_ns - (step.expected_ns or 0), id(step), step, receipt))

    def steps(self) -> list[SlowStep]:
        """Return copies of the kept steps, slowest first."""
        kept = [(each.step, each.receipt) for each in itertools.chain(*self._slowest.values())]
        kept += [(step, receipt) for _, _, step, receipt in self._slow]
        steps = [dataclasses.replace(step, trace_id=receipt.exported_id) for step, receipt in kept]
        return sorted(steps, key=lambda step: (-step.time_ns, step.number))


def readings_with_workers(steps: StepColumns, first: int, last: int) -> dict[str, float]:
    """Return the readings of the steps `[first:last]`, with those of their loader's workers."""
    readings = steps.exact_readings(first, last)
    core_wait_ns = disk_bytes = 0
    for work in steps.work[first:last]:
        for batch in work.batches:
            core_wait_ns += batch.core_wait_ns
            disk_bytes += batch.disk_bytes
    if core_wait_ns:
        readings["worker_core_wait_ns"] = core_wait_ns
    if disk_bytes:
        readings["worker_disk_bytes"] = disk_bytes
    return readings


def _slow_step(steps: StepColumns, at: int) -> SlowStep:
    depth, time_ns = len(steps.node.path), steps.time_ns[at]
    readings = rounded(readings_with_workers(steps, at, at + 1))
    return SlowStep(
        number=steps.ids[at].number,
        time_ns=time_ns,
        gc_ns=min(readings.get("gc_ns", 0), time_ns),
        parts=[(node.path[depth:], times[at]) for node, times in steps.parts.items()],
        timeline=_timeline(steps.trace(at), depth, steps.start_ns[at], steps.duration_ns[at]),
        readings=readings,
        expected_ns=steps.expected_ns[at],
        watched=steps.sampled,
    )


def _timeline(trace: Trace, depth: int, start_ns: int, duration_ns: int) -> list[TimelineEntry]:
    """Return a step's longest sections. Consecutive short ones are joined, to leave no gaps."""
    inside = [each for each in trace.inside if each.outcome is not Outcome.DISCARDED]
    inside.sort(key=lambda each: (each.start_ns, len(each.node.path)))
    short_ns = duration_ns / _MAX_SECTIONS if len(inside) > _MAX_SECTIONS else 0
    entries: list[TimelineEntry] = []
    # For each parent, the entry of its latest short sections and their number.
    runs: dict[object, tuple[TimelineEntry, int]] = {}
    for each in inside:
        entry = TimelineEntry(each.node.path[depth:], each.start_ns - start_ns, each.duration_ns)
        run, count = runs.pop(each.parent_key, (entry, 0))
        if each.duration_ns < short_ns:
            runs[each.parent_key] = run, count + 1
            if count:
                run.path = (*run.path[:-1], f"{count + 1:,} short sections")
                run.duration_ns = entry.start_ns + entry.duration_ns - run.start_ns
                continue
        entries.append(entry)
    longest = sorted(entries, key=lambda entry: -entry.duration_ns)[:_MAX_SECTIONS]
    return sorted(longest, key=lambda entry: (entry.start_ns, len(entry.path)))
