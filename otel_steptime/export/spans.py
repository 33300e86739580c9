"""Makes SDK spans from ended sections, with their own times and ids."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple

from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.trace import (
    Link,
    NonRecordingSpan,
    Span,
    SpanContext,
    TraceFlags,
    get_current_span,
    set_span_in_context,
)

from otel_steptime import attributes as names
from otel_steptime.export.ids import preset_ids
from otel_steptime.summary.totals import Identity
from otel_steptime.timing.record import Record, StepFacts


class Parcel(NamedTuple):
    """Sections of one trace, parents first. Without a root, they follow a trace already sent."""

    records: list[Record]
    root: Record | None
    left_out: int
    counted: bool = True  # false of a notice, which is no section and goes out at once


def _own_version() -> str | None:
    try:
        return version("otel-steptime")
    except PackageNotFoundError:
        return None


class SpanMaker:
    def __init__(
        self, provider: TracerProvider, epoch_ns: int, identity: Callable[[], Identity]
    ) -> None:
        self._tracer = provider.get_tracer("otel_steptime", _own_version())
        if isinstance(self._tracer, Tracer):
            self._tracer.id_generator = preset_ids  # ours alone: the provider's is untouched
        self._epoch_ns = epoch_ns
        self._identity = identity

    def make(self, parcel: Parcel) -> int:
        """Start and end each span through the tracer. Returns how many the sampler kept."""
        members = set(parcel.records)
        children: defaultdict[Record | None, list[Record]] = defaultdict(list)
        for record in sorted(parcel.records, key=lambda record: record.start_ns):
            parent = _exported_parent(record)
            children[parent if parent in members else None].append(record)
        sampled = 0
        # Depth first, as they ran: a processor on the provider then sees what it would have.
        stack: list[tuple[Record, Span | None, Span | None]] = [
            (record, None, None) for record in reversed(children[None])
        ]
        while stack:
            record, parent_span, span = stack.pop()
            if span is not None:
                span.end(record.start_ns + record.duration_ns + self._epoch_ns)
                continue
            span = self._start(record, parent_span, parcel)
            sampled += span.get_span_context().trace_flags.sampled
            stack.append((record, None, span))
            stack += [(child, span, None) for child in reversed(children[record])]
        return sampled

    def _start(self, record: Record, parent_span: Span | None, parcel: Parcel) -> Span:
        notes, identity = record.noted(), self._identity()
        values = _attributes(record, identity)
        name = notes.name or record.node.name
        links = list(notes.links)
        context = Context()
        around = get_current_span(record.outer or context)
        if record is parcel.root:
            if around.get_span_context().is_valid:
                links.append(Link(around.get_span_context()))
            if parcel.left_out:
                values[names.SPANS_LEFT_OUT] = parcel.left_out
            if identity.world_size > 1:  # Jaeger's rows show only the service and this name
                name += f" (rank {identity.rank})"
        elif parent_span is not None or parcel.root is None:
            context = set_span_in_context(_parent_span(record, around, parent_span), context)
        preset_ids.trace_id, preset_ids.span_id = record.traced().id, notes.span_id
        span = self._tracer.start_span(
            name,
            context,
            attributes=values,
            links=links,
            start_time=record.start_ns + self._epoch_ns,
        )
        if notes.step is not None and not span.is_recording():
            notes.step.trace_id = None  # the sampler has dropped it
        for event in notes.events:
            span.add_event(*event)
        if notes.status is not None:
            span.set_status(notes.status)
        return span


def _exported_parent(record: Record) -> Record:
    parent = record.parent
    while parent.notes is not None and parent.notes.discarded:
        parent = parent.parent
    return parent


def _parent_span(record: Record, around: Span, made: Span | None) -> Span:
    trace_id = record.traced().id
    if not isinstance(around, Record):  # another library's span lies between ours
        foreign = around.get_span_context()
        sampler_agrees = made is None or made.is_recording()
        if foreign.trace_id == trace_id and foreign.trace_flags.sampled and sampler_agrees:
            return NonRecordingSpan(foreign)
    span_id = _exported_parent(record).noted().span_id
    return made or NonRecordingSpan(
        SpanContext(trace_id, span_id, False, TraceFlags(TraceFlags.SAMPLED))
    )


def _attributes(record: Record, identity: Identity) -> dict[str, Any]:
    notes = record.noted()
    values = dict(notes.attributes or {})  # first, since the SDK's limit drops the oldest
    values[names.CATEGORY] = record.node.category
    values[names.PATH] = names.join_path(record.node.path)
    values[names.RUN_ID] = identity.run_id
    values[names.HOST_NS] = record.duration_ns if notes.host_ns is None else notes.host_ns
    if identity.world_size > 1:
        values[names.RANK] = identity.rank
    if notes.device_ns is not None:
        values[names.DEVICE_NS] = notes.device_ns
    if notes.fallback:
        values[names.HOST_FALLBACK] = notes.fallback
    if notes.pause != (notes.step is not None):
        values[names.PAUSE] = notes.pause
    if notes.step is not None:
        values.update(_step_attributes(notes.step))
    return values


def _step_attributes(step: StepFacts) -> dict[str, Any]:
    values = {names.LOOP: step.loop, names.STEP: step.number, names.WARMUP: bool(step.warmup)}
    if step.completed:
        for unit, amount in step.counts.items():
            if unit not in step.uncounted:
                values[names.COUNT + unit] = amount
    where_they_apply = {
        names.UNCOUNTED: names.join_path(sorted(step.uncounted)),
        names.INTERRUPTED: step.interrupted,
        names.PAUSED_NS: step.paused_ns,
        names.GC_NS: step.gc_ns,
        names.SLOW: step.slow,
    }
    return values | {key: value for key, value in where_they_apply.items() if value}
