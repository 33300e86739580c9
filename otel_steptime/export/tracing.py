"""Gives sections their ids, and picks the traces that are exported."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from opentelemetry.trace import SpanContext, TraceFlags

from otel_steptime.export import ids
from otel_steptime.export.budget import Budget
from otel_steptime.export.outbox import Outbox
from otel_steptime.export.spans import Parcel
from otel_steptime.summary.accumulator import MAX_TRACE_SPANS, Finished
from otel_steptime.summary.totals import Export, Identity
from otel_steptime.timing.record import Record, Trace

_SAMPLED, _UNSAMPLED = TraceFlags(TraceFlags.SAMPLED), TraceFlags(TraceFlags.DEFAULT)


class Tracing:
    def __init__(
        self, identity: Identity, every: int | None, ranks: frozenset[int] | range
    ) -> None:
        self.identity = identity
        self.outboxes: list[Outbox] = []
        self._every = every
        self._ranks = ranks
        self._budgets: dict[object, Budget] = {}
        self._lock = threading.RLock()

    def span_context(self, record: Record) -> SpanContext:
        with self._lock:  # two threads that ask at once must get the same ids
            trace, notes = record.traced(), record.noted()
            if not trace.id:
                step = trace.step
                trace.id = (
                    ids.step_trace_id(self.identity.run_id, step.loop, step.number, step.lap)
                    if step
                    else ids.new_trace_id()
                )
            notes.span_id = notes.span_id or ids.new_span_id()
            # With nowhere to export to, an unsampled parent would only cost others their spans.
            sampled = not self.outboxes or self._is_routine(trace)
        return SpanContext(trace.id, notes.span_id, False, _SAMPLED if sampled else _UNSAMPLED)

    def _budget(self, key: object) -> Budget:
        budget = self._budgets.get(key)
        if budget is None:
            budget = self._budgets[key] = Budget(self._every, len(self.outboxes))
        return budget

    def _is_routine(self, trace: Trace) -> bool:
        if trace.sampled is None:
            step = trace.step
            budget = self._budget(step.loop if step else trace.node)
            place = (step.ordinal, step.number) if step else (budget.seen, budget.seen)
            trace.sampled = self.identity.rank in self._ranks and budget.is_routine(*place)
        return trace.sampled

    def add(self, finished: list[Finished]) -> None:
        for root, spans in finished:
            notes, trace = root.notes, root.traced()
            if notes is not None and notes.discarded:
                if trace.step is not None and spans:
                    self._send_without_step(root, spans, trace, trace.step.loop)
                continue
            if spans is None:  # it outlived its trace's root
                if trace.sent:
                    self.send(Parcel([root], None, 0))
                continue
            step = trace.step
            budget = self._budget(step.loop if step else trace.node)
            wanted = self._is_routine(trace)
            size = min(len(spans) + 1, MAX_TRACE_SPANS)
            unusual = budget.observe(step.time_ns if step else root.duration_ns, size)
            if step is not None:
                step.slow = unusual and not step.warmup
            unusual = unusual or trace.notable or (notes is not None and notes.failed)
            if wanted or (unusual and budget.afford(size)):
                trace.sent = self.send(_parcel(root, spans, trace))
                if trace.sent and step is not None:
                    step.trace_id = f"{trace.id:032x}"

    def _send_without_step(
        self, root: Record, spans: Sequence[Record], trace: Trace, loop: str
    ) -> None:
        """The sections that ran after a loop's last step, such as a final save."""
        records = _parcel(root, spans, trace).records[1:]
        if records and self._budget(loop).afford(len(records)):
            trace.id = ids.new_trace_id()  # the step's own is for the next to take its number
            self.send(Parcel(records, root, 0))

    def send(self, parcel: Parcel) -> bool:
        """Queue it for each destination, and say whether any had room."""
        willing = [outbox for outbox in self.outboxes if outbox.has_room(len(parcel.records))]
        if willing:
            for record in parcel.records:
                self.span_context(record)
            if (around := parcel.records[0].parent).parent is not around:
                self.span_context(around)  # for the link to it
        for outbox in self.outboxes:
            outbox.put(parcel) if outbox in willing else outbox.refuse(parcel)
        return bool(willing)

    def stop(self) -> None:
        """Tell each destination's thread to send what it has, and end."""
        for outbox in self.outboxes:
            outbox.begin_closing()

    def close(self, patience_s: float, deadline: Callable[[], float]) -> None:
        self.stop()
        for outbox in self.outboxes:
            outbox.close(patience_s, deadline)

    def renew_lock(self) -> None:
        self._lock = threading.RLock()

    def export(self, ended: int) -> Export:
        """The fate of the `ended` spans at the first destination."""
        return self.outboxes[0].count(ended) if self.outboxes else Export(not_traced=ended)


def _parcel(root: Record, spans: Sequence[Record], trace: Trace) -> Parcel:
    kept = dict.fromkeys(spans)
    if trace.ended:  # a parent ends after its children, and so may have found no room
        for record in spans:
            while (record := record.parent) is not root and record not in kept and record.counted:
                kept[record] = None
    real = [record for record in kept if not (record.notes and record.notes.discarded)]
    total = len(spans) + trace.ended - (len(kept) - len(real))
    # Outer levels first, so that no span is kept without its parent.
    real.sort(key=lambda record: (len(record.node.path), record.start_ns))
    del real[MAX_TRACE_SPANS - 1 :]
    return Parcel([root, *real], root, total - len(real))
