"""Adds ended sections to the totals. Every section passes through here exactly once."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

from otel_steptime import attributes
from otel_steptime.summary import intervals, split
from otel_steptime.summary.loop import LoopAccumulator
from otel_steptime.summary.totals import Choice, Compiles, Row, Totals, main_loop
from otel_steptime.timing.record import Notes, Record
from otel_steptime.timing.tree import Node

MAX_TRACE_SPANS = 1000
_MAX_KEPT = 2 * MAX_TRACE_SPANS
_FOLD_EVERY = 8192
_MAX_LISTED = 64

# A trace's root with the sections kept from it, or a section that outlived its root with None.
Finished = tuple[Record, "list[Record] | tuple[()] | None"]


class Accumulator:
    def __init__(self, warmup_steps: int) -> None:
        self.ended = 0
        self.loops: dict[str, LoopAccumulator] = {}
        self._warmup_steps = warmup_steps
        self._rows: dict[Node, Row] = {}
        self._times: defaultdict[Node, list[int]] = defaultdict(list)
        self._folded_at = 0
        self._fallbacks: dict[str, int] = {}
        self._compiles = Compiles()
        self._choices: list[Choice] = []

    def add(self, records: list[Record], *, lone_sections: bool = False) -> list[Finished]:
        """Count `records`, children before their parents. Returns the traces that they finish.

        A top-level section with no child is a trace too, which only an export cares about.
        """
        finished: list[Finished] = []
        times, max_edges = self._times, intervals.MAX_EDGES
        for record in records:
            start = record.start_ns
            end: int = record.end_ns  # type: ignore[assignment]
            notes = record.notes
            if notes is not None and notes.discarded:
                end = self._discard(record)
            else:
                times[record.node].append(end - start)

            parent = record.parent
            busy = parent.busy
            if parent.counted:
                self._outlive(record, end)
            elif busy is None:
                parent.busy = [start, end]
            elif start >= busy[-1] and len(busy) < max_edges:
                busy.append(start)
                busy.append(end)
            else:
                self._overlap(parent, busy, start, end)
            record.counted = True

            trace = record.trace
            if trace is None:
                if lone_sections:
                    finished.append((record, ()))
            elif (spans := trace.spans) is None:
                finished.append((record, None))
            elif record.node is trace.node:
                trace.spans = None
                finished.append((record, spans))
            else:
                if (step := trace.step) is None:
                    pass
                elif notes is None and record.busy is None and parent.node is trace.node:
                    step.parts[record.node] = step.parts.get(record.node, 0) + end - start
                else:
                    split.add_section(step, record)
                # The root's own children get room of their own: they are the step's outline.
                kept = len(spans)
                if kept < _MAX_KEPT and (kept < MAX_TRACE_SPANS or parent.node is trace.node):
                    spans.append(record)
                else:
                    trace.ended += 1
            if notes is not None:
                self._add_notes(record, notes, finished)
        self.ended += len(records)
        if self.ended - self._folded_at >= _FOLD_EVERY:
            self._fold()
        return finished

    @property
    def main(self) -> str | None:
        """The main loop's name so far."""
        loop = main_loop([loop.running_totals for loop in self.loops.values()])
        return loop.name if loop else None

    def _row(self, node: Node) -> Row:
        row = self._rows.get(node)
        if row is None:
            row = self._rows[node] = Row(node.path, node.category)
        return row

    def _fold(self) -> None:
        for node, values in self._times.items():
            self._row(node).times.extend(values)
        self._times.clear()
        self._folded_at = self.ended

    def _overlap(self, parent: Record, busy: list[int], start: int, end: int) -> None:
        if len(busy) >= intervals.MAX_EDGES:
            intervals.compact(busy)
        if shared := intervals.insert(busy, start, end):
            self._row(parent.node).overlap_ns += shared
            if parent.notes and parent.notes.step:
                parent.notes.step.overlap_ns += shared

    def _outlive(self, record: Record, end: int) -> None:
        parent = record.parent
        inside_end = max(record.start_ns, min(end, parent.start_ns + parent.duration_ns))
        self._row(parent.node).overlap_ns += end - inside_end
        parent.busy = parent.busy or []
        self._overlap(parent, parent.busy, record.start_ns, inside_end)

    def _discard(self, record: Record) -> int:
        """It is no call. Its row keeps only what its children took, so that the level adds up."""
        self.ended -= 1
        kept = intervals.covered(record.busy)
        if kept:
            self._row(record.node).uncounted_ns += kept
        return record.start_ns + kept

    def _add_notes(self, record: Record, notes: Notes, finished: list[Finished]) -> None:
        step = notes.step
        if step is not None and not notes.discarded:
            loop = self.loops.get(step.loop)
            if loop is None:
                loop = self.loops[step.loop] = LoopAccumulator(record, self._warmup_steps)
            loop.add(record, step, finished[-1][1] or ())
        if outer := record.parent.enclosing_step:
            split.settle(outer, record, notes)
        if notes.discarded:
            return
        if notes.failed:
            self._row(record.node).errors += 1
        if notes.fallback:
            self._fallbacks[notes.fallback] = self._fallbacks.get(notes.fallback, 0) + 1
        if notes.device_ns is not None:
            row = self._row(record.node)
            if record.busy:  # a child timed by the host may lie outside the device's interval
                inside = intervals.insert(
                    record.busy[:], record.start_ns, record.start_ns + record.duration_ns
                )
                row.overlap_ns += intervals.covered(record.busy) - inside
            row.device_ns += notes.device_ns
            row.starved_ns += notes.device_ns * notes.device_starved
            row.host_ns = (row.host_ns or 0) + (notes.host_ns or 0)
        if notes.attributes:
            self._add_attributes(record, notes.attributes)

    def _add_attributes(self, record: Record, values: dict[str, object]) -> None:
        operators = values.get(attributes.OPERATORS)
        if isinstance(operators, int):
            compiles = self._compiles
            compiles.graphs += 1
            compiles.operators += operators
            compiles.total_ns += record.duration_ns
            step = record.enclosing_step
            if step is not None and step.ordinal >= self._warmup_steps:
                compiles.late += 1
                compiles.late_ns += record.duration_ns
                if len(compiles.late_steps) < _MAX_LISTED:
                    compiles.late_steps.append((step.loop, step.number))
        match [
            values.get(key)
            for key in (attributes.DECISION, attributes.BASELINE_NS, attributes.CANDIDATE_NS)
        ]:
            case [str(decision), int(baseline), int(candidate)] if len(self._choices) < _MAX_LISTED:
                name = str(values.get(attributes.CHOICE, record.node.name))
                self._choices.append(Choice(name, decision, baseline / 1e9, candidate / 1e9))

    def totals(self, root: Record, now_ns: int, running: Iterable[Record] = ()) -> Totals:
        """The totals so far. They share their parts with this object: read them at once."""
        self._fold()
        top_level = list(root.busy or ())
        unfinished: dict[Node, int] = defaultdict(int)
        inner: dict[Record, int] = defaultdict(int)
        for record in sorted(running, key=lambda record: -len(record.node.path)):
            if kept := intervals.covered(record.busy) + inner[record]:
                self._row(record.node)
                unfinished[record.node] += kept
                inner[record.parent] += kept
            if record.parent is root:
                intervals.insert(top_level, record.start_ns, max(now_ns, record.start_ns))
        wall_ns = max([now_ns, *top_level[-1:]]) - root.start_ns
        return Totals(
            timing="host" if all(r.host_ns is None for r in self._rows.values()) else "device",
            wall_ns=wall_ns,
            outside_ns=max(0, wall_ns - intervals.covered(top_level)),
            rows=[
                dataclasses.replace(row, uncounted_ns=row.uncounted_ns + unfinished[node])
                for node, row in sorted(self._rows.items(), key=lambda item: item[0].order)
            ],
            loops=[loop.totals() for loop in sorted(self.loops.values(), key=lambda x: x.order)],
            fallbacks=self._fallbacks,
            compiles=self._compiles,
            choices=self._choices,
        )
