"""Adds one loop's steps to its totals."""

from __future__ import annotations

import dataclasses
import sys
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from otel_steptime.summary.totals import (
    Block,
    LoopTotals,
    Part,
    Path,
    SlowStep,
    Stretch,
    Unit,
)
from otel_steptime.timing.record import Record, StepFacts
from otel_steptime.timing.tree import Node

MAX_STRETCHES = 256
MAX_UNITS = 64
_SLOWEST_KEPT = 12
_MAX_SHAPES = 8
_MAX_BLOCKS = 48
_FOLD_EVERY = 2048


@dataclass(slots=True)
class _Column:
    """A part of the step, with the times that are not in its sketch yet."""

    part: Part
    order: int
    values: list[int]
    name: str | None  # where it is the step's own child
    is_data: bool  # the section "data"
    in_data: bool  # an outermost section of the category "data"


class LoopAccumulator:
    def __init__(self, first: Record, warmup_steps: int) -> None:
        facts = first.noted().step
        assert facts is not None
        self.order = first.node.order
        self.running_totals = LoopTotals(
            facts.loop, first.node.path, first.start_ns, first.start_ns
        )
        self._warmup_steps = warmup_steps
        self._by_node: dict[Node, _Column] = {}
        self._by_path: dict[Path, _Column] = {}
        self._step: list[int] = []
        self._data: list[int] = []
        self._other: list[int] = []
        self._stretch_steps = 1
        # Apart by the number of their sections, so that checkpoints cannot crowd out the rest.
        self._slowest: dict[int, deque[tuple[SlowStep, StepFacts]]] = defaultdict(deque)

    def add(self, record: Record, facts: StepFacts, spans: Iterable[Record]) -> None:
        totals = self.running_totals
        duration = record.duration_ns
        if facts.stated_paused_ns is not None:
            facts.paused_ns = facts.stated_paused_ns
        time_ns = facts.time_ns = max(0, duration - facts.paused_ns)
        if facts.gc_ns:  # another thread's collection may have begun before the step
            facts.gc_ns = max(0, min(facts.gc_ns, time_ns))
        if facts.warmup is None:
            facts.warmup = totals.steps < self._warmup_steps
        totals.steps += 1
        totals.warmup += facts.warmup
        totals.total_ns += duration
        totals.first_ns = min(totals.first_ns, record.start_ns)
        totals.last_ns = max(totals.last_ns, record.start_ns + duration)
        facts.waiting.clear()  # under sections that outlive the step
        known = self._by_node
        parts = [
            (known.get(node) or self._new_column(node, record.node), spent)
            for node, spent in facts.parts.items()
        ]
        facts.data_ns = self._data_wait(facts, parts)
        if record.noted().failed:
            totals.failed += 1
        elif facts.interrupted:
            totals.interrupted += 1
        else:
            facts.completed = True
            self._count_work(facts, steady=not facts.warmup)
            if not facts.warmup:
                self._add_steady(facts, parts)
                kept = self._slowest[min(len(parts), _MAX_SHAPES)]
                if len(kept) < _SLOWEST_KEPT or time_ns > kept[0][0].time_ns:
                    _keep(kept, _slow_step(record, facts, parts, spans), facts)

    def _new_column(self, node: Node, step: Node) -> _Column:
        path = node.path[len(step.path) :]
        above = list(_between(node, step))
        column = _Column(
            Part(path, node.category),
            node.order,
            [],
            None if above else node.name,
            node.name == "data" and all(each.name != "data" for each in above),
            node.category == "data" and all(each.category != "data" for each in above),
        )
        return self._by_node.setdefault(node, self._by_path.setdefault(path, column))

    def _data_wait(self, facts: StepFacts, parts: list[tuple[_Column, int]]) -> int | None:
        if facts.inner_loops:  # their fetches are not this loop's wait
            parts = [
                part
                for node, part in zip(facts.parts, parts, strict=True)
                if facts.inner_loops.isdisjoint((node, *_between(node, None)))
            ]
        waits = [spent for column, spent in parts if column.is_data]
        waits = waits or [spent for column, spent in parts if column.in_data]
        return sum(waits) if waits else None

    def _count_work(self, facts: StepFacts, *, steady: bool) -> None:
        units = self.running_totals.units
        time_ns = facts.time_ns
        amounts: dict[str, float | None] = {"steps": 1, **facts.counts}
        if facts.uncounted:
            amounts.update(dict.fromkeys(facts.uncounted))
        for name, amount in amounts.items():
            unit = units.get(name)
            if unit is None:
                if len(units) >= MAX_UNITS:
                    continue
                unit = units[name] = Unit()
            unit.steady_steps += steady
            if amount is None:
                unit.unknown_ns += time_ns
                unit.steady_unknown_ns += time_ns * steady
                continue
            unit.work += amount
            if steady:
                unit.steady_work += amount
                unit.steady_squares = min(unit.steady_squares + amount * amount, sys.float_info.max)
                if time_ns:
                    rate = amount * 1e9 / time_ns
                    if unit.min_rate is None or rate < unit.min_rate:
                        unit.min_rate = rate
                    if unit.max_rate is None or rate > unit.max_rate:
                        unit.max_rate = rate

    def _add_steady(self, facts: StepFacts, parts: list[tuple[_Column, int]]) -> None:
        time_ns = facts.time_ns
        stretch = self._stretch(facts.number)
        stretch.steps += 1
        stretch.total_ns += time_ns
        if time_ns > stretch.max_ns:
            stretch.max_ns, stretch.max_step = time_ns, facts.number
        other = time_ns + facts.overlap_ns
        for column, spent in parts:
            column.values.append(spent)
            if (name := column.name) is not None:
                stretch.parts[name] = stretch.parts.get(name, 0) + spent
                other -= spent
        self._step.append(time_ns)
        self._other.append(max(0, other))
        if facts.data_ns is not None:
            self._data.append(facts.data_ns)
        if len(self._step) >= _FOLD_EVERY:
            self._fold()

    def _stretch(self, number: int) -> Stretch:
        history = self.running_totals.history
        if history and history[-1].steps < self._stretch_steps:
            return history[-1]
        if len(history) >= MAX_STRETCHES:
            history[:] = map(_joined, history[::2], history[1::2])
            self._stretch_steps *= 2
        history.append(Stretch(number))
        return history[-1]

    def _fold(self) -> None:
        totals = self.running_totals
        pairs = [(totals.step, self._step), (totals.data, self._data), (totals.other, self._other)]
        pairs += [(column.part.times, column.values) for column in self._by_path.values()]
        for distribution, values in pairs:
            distribution.extend(values)
            values.clear()

    def totals(self) -> LoopTotals:
        self._fold()
        columns = sorted(self._by_path.values(), key=lambda column: column.order)
        slowest = [
            dataclasses.replace(step, trace_id=facts.trace_id)
            for kept in self._slowest.values()
            for step, facts in kept
        ]
        return dataclasses.replace(
            self.running_totals,
            parts=[column.part for column in columns if column.part.times.count],
            slowest=sorted(slowest, key=lambda step: (-step.time_ns, step.number)),
        )


def _between(node: Node, top: Node | None) -> Iterable[Node]:
    above = node.parent
    while above is not None and above is not top:
        yield above
        above = above.parent


def _slow_step(
    record: Record, facts: StepFacts, parts: list[tuple[_Column, int]], spans: Iterable[Record]
) -> SlowStep:
    depth = len(record.node.path)
    longest = sorted(spans, key=lambda span: -span.duration_ns)[:_MAX_BLOCKS]
    return SlowStep(
        facts.number,
        facts.time_ns,
        facts.gc_ns,
        [(column.part.path, spent) for column, spent in parts],
        [
            Block(span.node.path[depth:], span.start_ns - record.start_ns, span.duration_ns)
            for span in sorted(longest, key=lambda span: (span.start_ns, len(span.node.path)))
            if not (span.notes and span.notes.discarded)
        ],
    )


def _keep(kept: deque[tuple[SlowStep, StepFacts]], step: SlowStep, facts: StepFacts) -> None:
    """Keeps `kept` fastest first."""
    kept.insert(sum(other.time_ns < step.time_ns for other, _ in kept), (step, facts))
    if len(kept) > _SLOWEST_KEPT:
        kept.popleft()


def _joined(first: Stretch, second: Stretch) -> Stretch:
    worst = second if second.max_ns > first.max_ns else first
    names = {**first.parts, **second.parts}
    return Stretch(
        first.first_step,
        first.steps + second.steps,
        first.total_ns + second.total_ns,
        worst.max_ns,
        worst.max_step,
        {name: first.parts.get(name, 0) + second.parts.get(name, 0) for name in names},
    )
