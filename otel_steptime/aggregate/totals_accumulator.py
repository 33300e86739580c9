"""Adds aggregated batches to a process's totals. Every section is counted here, exactly once."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import TypeVar

from otel_steptime import attributes
from otel_steptime._util.units import size
from otel_steptime.aggregate.aggregator import RunExtent
from otel_steptime.aggregate.batch import FinishedSection, SectionCalls, SpanBatch, StepColumns
from otel_steptime.aggregate.distribution import Distribution
from otel_steptime.aggregate.goodput_accumulator import GoodputAccumulator
from otel_steptime.aggregate.loop_accumulator import LoopAccumulator
from otel_steptime.aggregate.path_tree import PathNode
from otel_steptime.aggregate.savepoint import Savepoint
from otel_steptime.aggregate.slowest_steps import Receipts, stated_receipt
from otel_steptime.aggregate.totals import CompileTotals, FastestChoice, SectionTotals, Totals
from otel_steptime.record.readings import PEAK_MEMORY
from otel_steptime.record.span_record import Outcome

T = TypeVar("T")
_MAX_LISTED = 64
_MAX_NOTES = 3
_STEPS_TO_GENERALIZE = 2  # torch.compile compiles once more for shapes that vary, as it should
_SETTLE_EVERY = 4096  # calls
_SETTLED_AT_ONCE = 1500  # values, so that no step waits long for it
_WORTH_SETTLING = 256  # fewer values take no more room than their buckets would


class TotalsAccumulator:
    """Keeps a process's running totals by section and by loop, and copies them on request."""

    def __init__(self, warmup_steps: int, receipts: Receipts = stated_receipt) -> None:
        self.loops: dict[str, LoopAccumulator] = {}
        self.calls = 0
        self.goodput = GoodputAccumulator()
        self.savepoint = Savepoint([])  # that of the latest batch
        self._warmup_steps = warmup_steps
        self._receipts = receipts  # tells which steps were exported
        self._settle_at = _SETTLE_EVERY
        self._unsettled: list[Distribution] = []
        self._rows: dict[PathNode, SectionTotals] = {}
        self._fallbacks: Counter[str] = Counter()
        self._compiles = CompileTotals()
        self._choices: list[FastestChoice] = []
        self._notes: dict[object, str] = {}
        self._peak_bytes = 0

    def on_batch(self, batch: SpanBatch) -> None:
        """Add the whole batch, or none of it if a signal handler raises meanwhile."""
        self.savepoint = Savepoint(self._parts_changed_by(batch))
        with self.savepoint:
            for calls in batch.calls:
                self._add_calls(calls)
            for section in batch.sections:
                self._add_section(section)
            for steps in batch.steps:
                self._add_steps(steps)
        for steps in batch.steps:
            self.loops[steps.loop].keep_examples(steps)
        self._settle_some()

    def _parts_changed_by(self, batch: SpanBatch) -> list[object]:
        parts = [self, self.loops, self._fallbacks, self._compiles, *self.goodput.mutable_parts()]
        nodes = {calls.node for calls in batch.calls}
        for section in batch.sections:
            nodes.add(section.node)
            if section.overlap_ns:
                nodes.add(section.node.parent or section.node)
        for node in nodes:
            row = self._row(node)
            parts += row, row.times.pending
        for name in self.loops.keys() & {steps.loop for steps in batch.steps}:
            parts += self.loops[name].mutable_parts([x for x in batch.steps if x.loop == name])
        return parts

    def _add_calls(self, calls: SectionCalls) -> None:
        row = self._row(calls.node)
        row.estimated_ns += calls.estimated_ns
        if not calls.is_call:
            row.uncounted_ns += sum(calls.durations_ns)
            return
        self.calls += len(calls.durations_ns)
        row.times.pending += calls.durations_ns
        row.paused |= calls.pause
        if calls.node.overhead_kind:
            self.goodput.add_overhead(calls)
        if calls.host_ns is not None:
            row.device_ns += calls.device_ns
            row.starved_ns += calls.starved_ns
            row.host_ns = (row.host_ns or 0) + calls.host_ns

    def _add_section(self, section: FinishedSection) -> None:
        node, device, extras = section.node, section.device, section.extras
        calls = SectionCalls(node, [section.duration_ns], bool(section.pause), section.start_ns)
        calls.is_call = section.outcome is not Outcome.DISCARDED
        if device is not None and device.device_ns is not None:
            calls.device_ns, calls.host_ns = device.device_ns, device.host_ns or 0
            calls.starved_ns = device.device_ns if device.starved else 0
        self._add_calls(calls)
        if section.overlap_ns:
            self._row(node.parent or node).overlap_ns += section.overlap_ns
        if calls.is_call:
            row = self._rows[node]
            row.overlap_ns += section.spill_ns
            row.errors += extras.failed
            if device is not None and device.fallback:
                self._fallbacks[device.fallback] += 1
            if extras.attributes:
                self._read_attributes(section, extras.attributes)

    def _add_steps(self, steps: StepColumns) -> None:
        if steps.loop not in self.loops:
            self.loops[steps.loop] = LoopAccumulator(steps, self._receipts)
        self.loops[steps.loop].add(steps)
        self.goodput.add_steps(steps)
        self._peak_bytes = max(self._peak_bytes, steps.work[-1].readings.get(PEAK_MEMORY, 0))

    def _settle_some(self) -> None:
        """Sort some pending durations into buckets.

        All distributions fall due together, and the work is spread over the next few batches.
        """
        if self.calls >= self._settle_at:
            for times in self._unsettled:
                times.settle()
            self._settle_at = self.calls + _SETTLE_EVERY
            every = [row.times for row in self._rows.values()]
            for loop in self.loops.values():
                every += loop.distributions()
            self._unsettled = [times for times in every if len(times.pending) >= _WORTH_SETTLING]
        room = _SETTLED_AT_ONCE
        while self._unsettled and room > 0:
            times = self._unsettled.pop()
            room -= len(times.pending)
            times.settle()

    def _row(self, node: PathNode) -> SectionTotals:
        return self._rows.get(node) or self._rows.setdefault(
            node, SectionTotals(node.path, node.category)
        )

    def _read_attributes(self, section: FinishedSection, values: dict[str, object]) -> None:
        """Pick up compilations, out-of-memory errors and `fastest` decisions from a section."""
        if isinstance(operators := values.get(attributes.OPERATORS), int):
            self._add_compile(section, operators, values)
        if isinstance(held := values.get(attributes.OUT_OF_MEMORY), int):
            step, place = section.step, "/".join(section.node.path)
            what = f"Step {step.number} of {step.loop}" if step else "The job"
            if len(self._notes) < _MAX_NOTES:  # the innermost section comes first
                note = f"{what} ran out of GPU memory in {place}, with {size(held)} held."
                self._notes.setdefault(step, note)
        keys = attributes.DECISION, attributes.BASELINE_NS, attributes.CANDIDATE_NS
        match [values.get(key) for key in keys]:
            case [str(decision), int(baseline), int(candidate)] if len(self._choices) < _MAX_LISTED:
                name = str(values.get(attributes.CHOICE, section.node.name))
                self._choices.append(FastestChoice(name, decision, baseline / 1e9, candidate / 1e9))

    def _add_compile(
        self, section: FinishedSection, operators: int, values: dict[str, object]
    ) -> None:
        """Count a compiled graph, and note whether it was late or a recompilation."""
        compiles, step = self._compiles, section.step
        compiles.graphs += 1
        compiles.operators += operators
        compiles.total_ns += section.duration_ns
        reason = _typed(values, attributes.COMPILE_REASON, str)
        if step is None:
            return
        is_late = step.ordinal >= self._warmup_steps
        is_repeat = bool(reason) and step.ordinal >= _STEPS_TO_GENERALIZE
        if (is_late or is_repeat) and not (compiles.late and compiles.reason):
            compiles.reason = reason
            compiles.file = _typed(values, attributes.COMPILE_FILE, str)
            compiles.line = _typed(values, attributes.COMPILE_LINE, int)
        if is_late:
            compiles.late += 1
            compiles.late_ns += section.duration_ns
            compiles.late_steps = [*compiles.late_steps, (step.loop, step.number)][:_MAX_LISTED]
        elif is_repeat:
            compiles.repeats += 1
            compiles.repeats_ns += section.duration_ns

    def totals(self, extent: RunExtent) -> Totals:
        """Return a copy of the totals, which later sections do not change."""
        for node in extent.unfinished:
            self._row(node)
        rows = []
        for node, row in sorted(self._rows.items(), key=lambda item: item[0].order):
            uncounted_ns = row.uncounted_ns + extent.unfinished.get(node, 0)
            rows.append(dataclasses.replace(row, times=row.times.copy(), uncounted_ns=uncounted_ns))
        return Totals(
            timing="host" if all(row.host_ns is None for row in rows) else "device",
            wall_ns=extent.wall_ns,
            outside_ns=extent.outside_ns,
            rows=rows,
            loops=[loop.totals() for loop in sorted(self.loops.values(), key=lambda x: x.order)],
            fallbacks=dict(self._fallbacks),
            compiles=dataclasses.replace(self._compiles),
            choices=list(self._choices),
            notes=list(self._notes.values()),
            peak_memory_bytes=self._peak_bytes or None,
        )


def _typed(values: dict[str, object], key: str, kind: type[T]) -> T | None:
    return value if isinstance(value := values.get(key), kind) else None
