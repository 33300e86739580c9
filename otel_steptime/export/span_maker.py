"""Turns the sections of a pending trace into SDK spans, on the export's thread."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from importlib.metadata import distributions
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.trace import Link, NonRecordingSpan, Span, get_current_span, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_steptime import attributes as names
from otel_steptime._util.diagnostics import guard, warn
from otel_steptime._util.process import variable
from otel_steptime._util.threads import yield_gil
from otel_steptime.aggregate.batch import FinishedSection
from otel_steptime.aggregate.totals import Identity
from otel_steptime.export.ids import preset_ids
from otel_steptime.export.pending_trace import PendingTrace, context_of
from otel_steptime.record.markers import InferredStepSpan
from otel_steptime.record.span_record import SpanRecord, StepId

_MAKING = guard("making a span")


class SpanMaker:
    """Replays ended sections through a tracer, with their original times and ids."""

    def __init__(
        self, provider: TracerProvider, epoch_ns: int, identity: Identity, launcher: Link | None
    ) -> None:
        self._launcher = launcher
        version = next((each.version for each in distributions(name="otel-steptime")), None)
        self._tracer = provider.get_tracer("otel_steptime", version)
        if isinstance(self._tracer, Tracer):
            self._tracer.id_generator = preset_ids  # The provider's own is untouched.
        self._epoch_ns = epoch_ns
        self._identity = identity

    def make(self, pending_trace: PendingTrace) -> list[bool]:
        """Start and end each section's span. Returns, for each span, whether it was sampled."""
        members = {section.key for section in pending_trace.sections}
        # A discarded section has no span, so its children hang from the section around it.
        skipped = {s.key: s.parent_key for s in pending_trace.trace.inside if s.key not in members}
        children: defaultdict[Hashable, list[FinishedSection]] = defaultdict(list)
        for section in sorted(pending_trace.sections, key=lambda section: section.start_ns):
            parent = section.parent_key
            while parent in skipped:
                parent = skipped[parent]
            children[parent if parent in members else None].append(section)
        sampled = []
        # Spans start and end depth first, so the provider's processors see them as they ran. Each
        # entry holds a section, its parent's span, and its own span once only ending it is left.
        stack: list[tuple[FinishedSection, Span | None, Span | None]] = [
            (section, None, None) for section in reversed(children[None])
        ]
        while stack:
            section, parent_span, span = stack.pop()
            if span is not None:
                span.end(section.start_ns + section.duration_ns + self._epoch_ns)
                continue
            yield_gil()
            with _MAKING:
                span = self._start(section, parent_span, pending_trace)
                sampled.append(span.get_span_context().trace_flags.sampled)
                stack.append((section, None, span))
            stack += [
                (child, span or parent_span, None) for child in reversed(children[section.key])
            ]
        return sampled

    def _start(
        self, section: FinishedSection, parent: Span | None, pending_trace: PendingTrace
    ) -> Span:
        """Start a section's span. A root also gets the trace's links and the step's attributes."""
        extras = section.extras
        identity = self._identity
        trace = pending_trace.trace
        name = extras.name or section.node.name
        links = list(extras.links)
        values = _attributes(section, identity)
        around = get_current_span(section.outer or Context())
        if isinstance(around, InferredStepSpan):
            around = get_current_span(around.outer)
        # This is the job's own span, or another library's, that directly encloses the section.
        foreign = None if isinstance(around, SpanRecord) else around.get_span_context()
        if section is trace.root:
            if link := foreign if foreign and foreign.is_valid else pending_trace.link:
                links.append(Link(link))
            links += map(Link, pending_trace.worker_spans)
            if self._launcher:
                links.append(self._launcher)
            if trace.left_out:
                values[names.SPANS_LEFT_OUT] = trace.left_out
            values.update(pending_trace.step_attributes or {})
            if identity.world_size > 1:  # Jaeger's rows show only the service and this name
                name += f" (rank {identity.rank})"
        elif parent is None and trace.root is None:  # it follows a trace that was sent already
            parent = NonRecordingSpan(
                context_of(pending_trace.trace_id, pending_trace.ids.span(section.parent_key))
            )
        between = (
            foreign and foreign.trace_id == pending_trace.trace_id and foreign.trace_flags.sampled
        )
        if foreign and between and parent and parent.get_span_context().trace_flags.sampled:
            parent = NonRecordingSpan(foreign)  # another library's span lies between ours
        preset_ids.use(pending_trace.trace_id, pending_trace.ids.span(section.key))
        span = self._tracer.start_span(
            name,
            set_span_in_context(parent, Context()) if parent else Context(),
            attributes=values,
            links=links,
            start_time=section.start_ns + self._epoch_ns,
        )
        if section is trace.root and pending_trace.receipt and not span.is_recording():
            pending_trace.receipt.is_dropped = True
        for event in extras.events:
            span.add_event(*event)
        if extras.status is not None:
            span.set_status(extras.status)
        return span


def launcher_link() -> Link | None:
    """Return a link to the span that launched this job, if TRACEPARENT names one."""
    keys = ("traceparent", "tracestate")
    carrier = {key: value for key in keys if (value := variable(key.upper()))}
    context = get_current_span(TraceContextTextMapPropagator().extract(carrier)).get_span_context()
    if "traceparent" in carrier and not context.is_valid:
        warn("TRACEPARENT must be a W3C trace context, as 00-<trace>-<span>-01: it is ignored.")
    return Link(context) if context.is_valid else None


def _attributes(section: FinishedSection, identity: Identity) -> dict[str, Any]:
    values = dict(section.extras.attributes or {})  # The SDK's limit drops these before ours.
    device = section.device
    values[names.CATEGORY] = section.node.category
    values[names.PATH] = names.join_path(section.node.path)
    values[names.RUN_ID] = identity.run_id
    values[names.HOST_NS] = device.host_ns if device else section.duration_ns
    if identity.world_size > 1:
        values[names.RANK] = identity.rank
    if device and device.device_ns is not None:
        values[names.DEVICE_NS] = device.device_ns
    if device and device.fallback:
        values[names.HOST_FALLBACK] = device.fallback
    # Readers take a step for a pause and a section for none, so only the exceptions are written.
    if bool(section.pause) != isinstance(section.key, StepId):
        values[names.PAUSE] = bool(section.pause)
    return values
