"""The span processor at the centre of every run: spans go in, and the summary comes out."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from otel_steptime import attributes
from otel_steptime._util.diagnostics import guard
from otel_steptime.aggregate.aggregator import Aggregator
from otel_steptime.aggregate.batch import SpanBatch
from otel_steptime.aggregate.finisher import StepAdjuster, StepFinisher
from otel_steptime.aggregate.slowest_steps import Receipts, stated_receipt
from otel_steptime.aggregate.span_reader import SpanData, SpanReader
from otel_steptime.aggregate.totals import Identity, Totals
from otel_steptime.aggregate.totals_accumulator import TotalsAccumulator
from otel_steptime.record.readings import Readings
from otel_steptime.record.recorder import Recorder
from otel_steptime.record.span_record import SpanRecord
from otel_steptime.report.summary import Summary, of_sampled_steps, summarize

_SPANS, _RECORDS = guard("the summary processor"), guard("counting sections")
_SAMPLED = "This processor saw only the steps that were sampled, and the figures cover those."


@dataclass(frozen=True)
class ProcessorOwner:
    """What a run gives the processor that it owns."""

    recorder: Recorder
    adjusters: Sequence[StepAdjuster]  # they may add to steps before those are counted
    export: Callable[[SpanBatch], None]
    receipts: Receipts  # tells whether a step was exported
    monitors: Sequence[Callable[[SpanBatch], None]]
    snapshot: Callable[[], Totals]  # hands over the waiting records, and adds the monitors' figures


class SummaryProcessor(SpanProcessor):
    """Computes the section hierarchy, the throughput and the category ratios of what it is given.

    It takes SDK spans one by one, from any `TracerProvider` that it is added to. Their categories,
    loops and counts come from their `steptime.*` attributes. Every run also owns one, and gives it
    the run's own span records in batches, which costs far less than an SDK span for each.
    """

    def __init__(self, warmup_steps: int = 10, *, owner: ProcessorOwner | None = None) -> None:
        if not isinstance(warmup_steps, int) or warmup_steps < 0:
            raise ValueError(
                f"warmup_steps must be a whole number, 0 or more, got {warmup_steps!r}"
            )
        self._owner = owner
        if owner is None:
            finisher = StepFinisher(warmup_steps, Readings())
        else:
            finisher = StepFinisher(warmup_steps, owner.recorder.readings, owner.adjusters)
        self._aggregator = Aggregator(finisher)
        receipts = owner.receipts if owner else stated_receipt
        self.accumulator = TotalsAccumulator(warmup_steps, receipts)
        self.spans = SpanReader(self._add_sdk_spans, owner.recorder.epoch_ns if owner else 0)
        self._sdk_spans = 0
        self._identity: Identity | None = None
        self._lock = threading.RLock()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        with _SPANS, self._lock:
            if self._counts_as_a_section(span):
                self.spans.start(span)

    def on_end(self, span: ReadableSpan) -> None:
        with _SPANS, self._lock:
            data = SpanData.of(span)
            if self._identity is None:
                run_id = data.attributes.get(attributes.RUN_ID)
                self._identity = Identity(str(span.resource.attributes.get("service.name")), run_id)
            if self._counts_as_a_section(span):
                self.spans.end(data)

    def _counts_as_a_section(self, span: ReadableSpan) -> bool:
        """Whether to count a span. A run's own spans may come back through the provider."""
        names = span.attributes or {}
        is_counted = self._owner is not None and attributes.RUN_ID in names
        return not is_counted and attributes.of_no_section.isdisjoint(names)

    def _add_sdk_spans(self, records: list[SpanRecord]) -> None:
        self._sdk_spans += len(records)
        self.accumulator.on_batch(self._aggregator.add(records))

    def add_records(self, records: list[SpanRecord]) -> None:
        """Count a batch of the owner's ended records, and pass it to its exporters and monitors."""
        assert self._owner is not None
        with self._lock:
            self.accumulator.savepoint.roll_back()  # if two signals came at once in the last batch
            batch = self._aggregator.add(records)
            if not (batch.calls or batch.sections):
                return
            # Count first, so that an interruption cannot leave an exported step uncounted.
            for consume in (self.accumulator.on_batch, self._owner.export):
                with _RECORDS:
                    consume(batch)
        for monitor in self._owner.monitors:
            monitor(batch)

    @property
    def own_spans(self) -> int:
        """How many of the owner's records it has counted."""
        return self.accumulator.calls - self._sdk_spans

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        with _SPANS, self._lock:
            self.spans.flush()
        return True

    def shutdown(self) -> None:
        self.force_flush()

    def totals(self, began_ns: int, now_ns: int, running: Sequence[SpanRecord] = ()) -> Totals:
        """Return a copy of the totals.

        `running` are the owner's records that it has not been given.
        """
        with self._lock:
            extent = self._aggregator.extent(began_ns, now_ns, [*running, *self.spans.running()])
            return self.accumulator.totals(extent)

    def totals_of_spans(self) -> Totals:
        """Return the totals of a processor with no owner, from its first span to its last."""
        with self._lock:
            totals = self.totals(self.spans.first_ns or 0, self.spans.last_ns)
            totals.finished = not self.spans.started
        totals.identity = self._identity or Identity()
        return totals

    def summary(self) -> Summary:
        """Return a snapshot of the spans that have ended so far."""
        if self._owner is not None:
            return summarize(self._owner.snapshot())
        totals = self.totals_of_spans()
        if not self.spans.steps_missing:
            return summarize(totals)
        totals.notes.append(_SAMPLED)
        return of_sampled_steps(summarize(totals))
