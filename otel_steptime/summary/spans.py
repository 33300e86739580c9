"""Makes spans from any source into the records that a run's own sections are."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from otel_steptime import attributes as names
from otel_steptime.timing.record import Record, StepFacts, Trace
from otel_steptime.timing.tree import Node, Tree

MAX_DEPTH = 1000


class SpanData(NamedTuple):
    trace_id: int
    span_id: int
    parent_id: int | None
    name: str
    start_ns: int
    end_ns: int | None
    attributes: Mapping[str, Any]
    failed: bool


class SpanConverter:
    def __init__(self) -> None:
        self._tree = Tree()
        self.root = Record.of(self._tree.root, None, 0)
        self.last_ns: int | None = None
        self._begun: defaultdict[str, int] = defaultdict(int)

    def open(self, span: SpanData, parent: Record | None) -> Record:
        if self.last_ns is None or span.start_ns < self.root.start_ns:
            self.root.start_ns = span.start_ns
        self.last_ns = max(self.last_ns or 0, span.start_ns)
        node = self._node(span, parent)
        above = parent or self.root
        if node.parent is not None and node.parent is not above.node:  # that is in another trace
            above = Record.of(node.parent, self.root, span.start_ns)
        record = Record.of(node, above, span.start_ns)
        loop = span.attributes.get(names.LOOP)
        record.noted().pause = bool(span.attributes.get(names.PAUSE, isinstance(loop, str)))
        if isinstance(loop, str):
            number = _whole(span.attributes.get(names.STEP))
            facts = StepFacts(loop, self._begun[loop] if number is None else number)
            facts.ordinal = self._begun[loop]
            self._begun[loop] += 1
            record.noted().step = facts
            record.trace = Trace(record.node, facts)
        elif parent is not None:
            record.trace = parent.traced()
        return record

    def _node(self, span: SpanData, parent: Record | None) -> Node:
        name = span.name
        node = parent.node if parent else self._tree.root
        path = span.attributes.get(names.PATH)
        if isinstance(path, str):
            *above, name = names.split_path(path)[-MAX_DEPTH:]
            if parent is None:  # a step is a trace of its own, wherever it stands in the tree
                for each in above:
                    node = self._tree.child(node, each)
        category = span.attributes.get(names.CATEGORY)
        plain = self._tree.child(node, name)
        if isinstance(category, str) and category != plain.category:
            return self._tree.child(node, name, category)
        return plain

    def close(self, record: Record, span: SpanData) -> None:
        record.end_ns = max(span.end_ns or 0, record.start_ns)
        self.last_ns = max(self.last_ns or 0, record.end_ns)
        values = span.attributes
        notes = record.noted()
        notes.failed = span.failed
        notes.pause = bool(values.get(names.PAUSE, notes.step is not None))
        notes.host_ns = _whole(values.get(names.HOST_NS))
        notes.device_ns = _whole(values.get(names.DEVICE_NS))
        if names.OPERATORS in values or names.DECISION in values:
            notes.attributes = dict(values)
        if (facts := notes.step) is None:
            return
        facts.trace_id = f"{span.trace_id:032x}"
        facts.interrupted = bool(values.get(names.INTERRUPTED))
        facts.gc_ns = _whole(values.get(names.GC_NS)) or 0
        facts.stated_paused_ns = _whole(values.get(names.PAUSED_NS))
        if isinstance(values.get(names.WARMUP), bool):
            facts.warmup = values[names.WARMUP]
        if isinstance(uncounted := values.get(names.UNCOUNTED), str):
            facts.uncounted = frozenset(names.split_path(uncounted))
        for key, amount in values.items():
            if key.startswith(names.COUNT) and (unit := key[len(names.COUNT) :]) != "steps":
                if isinstance(amount, int | float) and 0 <= amount < math.inf:
                    facts.counts[unit] = amount
                else:
                    facts.uncounted |= {unit}

    def replay(self, spans: Iterable[SpanData]) -> list[Record]:
        """One trace's ended spans, in any order, as records with children before parents."""
        by_id = {span.span_id: span for span in spans}
        children: defaultdict[int | None, list[SpanData]] = defaultdict(list)
        for span in sorted(by_id.values(), key=lambda span: -span.start_ns):
            children[span.parent_id if span.parent_id in by_id else None].append(span)
        ended: list[Record] = []
        stack: list[tuple[Record, SpanData]] = []
        while True:
            waiting = children[stack[-1][1].span_id if stack else None]
            if waiting:
                if len(stack) >= MAX_DEPTH:
                    raise ValueError(f"spans are nested more than {MAX_DEPTH:,} deep")
                span = waiting.pop()
                stack.append((self.open(span, stack[-1][0] if stack else None), span))
            elif stack:
                self.close(*stack[-1])
                ended.append(stack.pop()[0])
            else:
                return ended


def _whole(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and math.isfinite(value) else None
