"""The span processor that computes the summary."""

from __future__ import annotations

import threading

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.trace import StatusCode

from otel_steptime import attributes
from otel_steptime.diagnostics import guard
from otel_steptime.summary.accumulator import Accumulator
from otel_steptime.summary.model import Summary
from otel_steptime.summary.spans import SpanConverter, SpanData
from otel_steptime.summary.summarize import summarize
from otel_steptime.summary.totals import Identity
from otel_steptime.timing.record import Record

_MAX_WAITING = 10_000


class SummaryProcessor(SpanProcessor):
    """Add it to any `TracerProvider`, and ask it for the `summary()` of that provider's spans.

    Categories, loops and counts come from the spans' `steptime.*` attributes. A run hands its
    sections straight to its processor's accumulator, so both ways share their arithmetic.
    """

    def __init__(self, warmup_steps: int = 10) -> None:
        if not isinstance(warmup_steps, int) or warmup_steps < 0:
            raise ValueError(
                f"warmup_steps must be a whole number, 0 or more, got {warmup_steps!r}"
            )
        self.accumulator = Accumulator(warmup_steps)
        self._converter = SpanConverter()
        self._identity: Identity | None = None
        self._lock = threading.RLock()
        self._started: dict[int, _Started] = {}
        self._waiting: dict[int, list[SpanData]] = {}  # by trace: ended, but never seen to start

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        with guard("the summary processor"), self._lock:
            parent = self._started.get(span.parent.span_id) if span.parent else None
            self._started[span.get_span_context().span_id] = _Started(span, parent)

    def on_end(self, span: ReadableSpan) -> None:
        with guard("the summary processor"), self._lock:
            data = _data(span)
            if self._identity is None:
                run_id = data.attributes.get(attributes.RUN_ID)
                self._identity = Identity(str(span.resource.attributes.get("service.name")), run_id)
            started = self._started.pop(data.span_id, None)
            if started is not None:
                record = self._record(started)
                self._converter.close(record, data)
                self.accumulator.add([record])
                return
            waiting = self._waiting.setdefault(data.trace_id, [])
            waiting.append(data)
            if data.parent_id is None or len(waiting) >= _MAX_WAITING:
                self._replay(data.trace_id)
            elif len(self._waiting) >= _MAX_WAITING:
                self._replay(next(iter(self._waiting)))

    def _replay(self, trace_id: int) -> None:
        self.accumulator.add(self._converter.replay(self._waiting.pop(trace_id)))

    def _record(self, started: _Started) -> Record:
        # Made as late as can be, since a span's attributes are often set after its start.
        chain = [started]
        while chain[-1].record is None and chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        record = None
        for each in reversed(chain):
            record = each.record = each.record or self._converter.open(_data(each.span), record)
        assert record is not None
        return record

    def summary(self) -> Summary:
        """A snapshot of the spans that have ended so far."""
        with self._lock:
            converter = self._converter
            running = [each.record for each in self._started.values() if each.record]
            totals = self.accumulator.totals(converter.root, converter.last_ns or 0, running)
            totals.finished = not self._started
            totals.identity = self._identity or Identity()
            return summarize(totals)

    def shutdown(self) -> None:
        self.force_flush()

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        with guard("the summary processor"), self._lock:
            for trace_id in list(self._waiting):
                self._replay(trace_id)
        return True


class _Started:
    __slots__ = ("parent", "record", "span")

    def __init__(self, span: Span, parent: _Started | None) -> None:
        self.span = span
        self.parent = parent
        self.record: Record | None = None


def _data(span: ReadableSpan) -> SpanData:
    context = span.get_span_context()
    assert context is not None
    return SpanData(
        context.trace_id,
        context.span_id,
        span.parent.span_id if span.parent and not span.parent.is_remote else None,
        span.name,
        span.start_time or 0,
        span.end_time,
        span.attributes or {},
        span.status.status_code is StatusCode.ERROR,
    )
