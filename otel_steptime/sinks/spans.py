"""The export: picks traces, and makes SDK spans of their sections with their own times and ids.

`SpanSink.take` queues a trace in each destination's outbox. That has a thread, which calls
`SpanMaker.make`, collects the spans as the tracer ends them, and gives them to the exporter.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from importlib.metadata import distributions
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
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_steptime import attributes as names
from otel_steptime.diagnostics import guard, warn
from otel_steptime.fold.finished import Batch, FinishedSection, FinishedStep, Trace
from otel_steptime.fold.tally import MAX_TRACE_SPANS
from otel_steptime.record.tape import Block, Outcome, StepId
from otel_steptime.settings import variable
from otel_steptime.sinks import worker_spans
from otel_steptime.sinks.budget import Budget
from otel_steptime.sinks.ids import Ids, preset_ids
from otel_steptime.sinks.outbox import Outbox
from otel_steptime.stats.loops import Receipt
from otel_steptime.stats.totals import Export, Identity

_SAMPLED, _UNSAMPLED = TraceFlags(TraceFlags.SAMPLED), TraceFlags(TraceFlags.DEFAULT)
_MAKING = guard("making a span")
_REMEMBERED = 4096
_DISCARDED = Outcome.DISCARDED


class Parcel(NamedTuple):
    trace: Trace
    trace_id: int
    sections: list[FinishedSection]  # those to export, parents first
    ids: Ids
    link: SpanContext | None = None  # to the section around its root
    slow: bool = False
    receipt: Receipt | None = None
    made_in: tuple[SpanContext, ...] = ()  # the workers' spans for its batches
    counted: bool = True  # false of a notice, which is no section and goes out at once

    @property
    def size(self) -> int:
        return len(self.sections)


class SpanSink:
    def __init__(self, identity: Identity, every: int | str, ranks: Any, epoch_ns: int):
        self._epoch_ns = epoch_ns
        self._worker_spans = 0
        self.identity = identity
        self.outboxes: list[Outbox] = []
        self._every = every if isinstance(every, int) else None
        self._ranks = ranks
        self._ids = Ids()
        self._budgets: dict[Hashable, Budget] = {}
        self._promised: dict[Hashable, tuple[int, bool]] = {}  # a running trace's id and sampling
        self._sent: dict[Hashable, int] = {}  # the latest traces' ids, for sections that come late
        self._receipts: dict[StepId, Receipt] = {}

    def take(self, batch: Batch) -> None:
        if len(self._receipts) > 256:  # the summary has asked for those long ago
            self._receipts = {}
        for step in batch.steps:
            for _, made in step.batches:
                self._worker_spans += worker_spans.count(made)
        for trace in batch.traces if self.outboxes else ():
            self._take(trace)

    def _take(self, trace: Trace) -> None:
        root, step = trace.root, trace.step
        promise = self._promised.pop(trace.key, None)
        if root is None:
            if trace.key in self._sent:
                self._send(trace, self._sent[trace.key])
        elif root.outcome is _DISCARDED:
            # Sections after a loop's last step, such as a save. Its id is the next step's.
            size = sum(each.outcome is not _DISCARDED for each in trace.inside)
            if root.step and size and self._budget(root.step.loop).afford(size):
                self._send(trace, self._ids.trace(trace.inside[0].key, None))
        else:
            budget = self._budget(step.id.loop if step else root.node.name)
            wanted = promise[1] if promise else self._is_routine(budget, trace.key)
            size = min(len(trace.inside) + 1, MAX_TRACE_SPANS)
            size += sum(worker_spans.count(made) for _, made in step.batches) if step else 0
            time_ns = step.time_ns if step else root.duration_ns
            expected_ns = step.expected_ns if step else budget.pace.expect(time_ns)
            slow = budget.observe(time_ns, size, expected_ns)
            unusual = slow or trace.always_export or root.outcome is Outcome.INTERRUPTED
            if wanted or (unusual and budget.afford(size, failed=trace.always_export)):
                trace_id = promise[0] if promise else self._trace_id(trace.key)
                if self._send(trace, trace_id, slow=slow):
                    _remember(self._sent, trace.key, trace_id)

    def _send(self, trace: Trace, trace_id: int, *, slow: bool = False) -> bool:
        """Queue it for each destination, and say whether any had room."""
        root, link = trace.root, None
        sections = [each for each in trace.inside if each.outcome is not _DISCARDED]
        # Outer levels first, so that no span is kept without its parent.
        sections.sort(key=lambda each: (len(each.node.path), each.start_ns))
        if root is not None and root.outcome is not _DISCARDED:
            sections.insert(0, root)
            if root.parent_key is not None:
                link = _context(self._trace_id(trace.outer_key), self._ids.span(root.parent_key))
        receipt = Receipt(f"{trace_id:032x}")
        kept = sections[:MAX_TRACE_SPANS]
        trace = trace._replace(left_out=trace.left_out + len(sections) - len(kept))
        made_in = self._send_batches(trace.step) if trace.step else ()
        taken = self._queue(Parcel(trace, trace_id, kept, self._ids, link, slow, receipt, made_in))
        if taken and trace.step:
            self._receipts[trace.step.id] = receipt
        return taken

    def _send_batches(self, step: FinishedStep) -> tuple[SpanContext, ...]:
        """The traces of the workers that made its batches."""
        roots = []
        for index, (_, made) in enumerate(step.batches):
            if made.worker is not None:
                key = ("batch", step.id, index)
                sections = worker_spans.sections(made, key, self._epoch_ns)
                trace, trace_id = Trace(key, sections[0], sections[1:]), self._trace_id(key)
                if self._queue(Parcel(trace, trace_id, sections, self._ids)):
                    roots.append(_context(trace_id, self._ids.span(key)))
        return tuple(roots)

    def send_notice(self, notice: FinishedSection) -> None:
        """A span that is no section, and so is not counted."""
        trace = Trace(notice.key, notice, ())
        self._queue(Parcel(trace, self._trace_id(notice.key), [notice], self._ids, counted=False))

    def _queue(self, parcel: Parcel) -> bool:
        willing = [outbox for outbox in self.outboxes if outbox.has_room(parcel)]
        for outbox in self.outboxes:
            outbox.put(parcel) if outbox in willing else outbox.refuse(parcel)
        return bool(willing)

    def receipt(self, step: FinishedStep) -> Receipt:
        return self._receipts.get(step.id) or Receipt()

    def span_context(self, block: Block, root: Block) -> SpanContext:
        """Of a block that is still running. What it says of the trace is then kept to."""
        key = root.key
        if key not in self._promised:
            budget = self._budget(root.step.loop if root.step else str(root.name))
            # With nowhere to export to, an unsampled parent would only cost others their spans.
            sampled = not self.outboxes or self._is_routine(budget, key)
            _remember(self._promised, key, (self._trace_id(key), sampled))
        trace_id, sampled = self._promised.get(key) or (self._trace_id(key), False)
        return _context(trace_id, self._ids.span(block.key), sampled)

    def _trace_id(self, key: Hashable) -> int:
        return self._ids.trace(key, self.identity.run_id)

    def _budget(self, name: str) -> Budget:
        budget = self._budgets.get(name)
        return budget or self._budgets.setdefault(name, Budget(self._every, len(self.outboxes)))

    def _is_routine(self, budget: Budget, key: Hashable) -> bool:
        place = (key.ordinal, key.number) if isinstance(key, StepId) else (budget.seen,) * 2
        return budget.is_routine(*place) and self.identity.rank in self._ranks

    def hurry(self) -> None:
        for outbox in self.outboxes:
            outbox.hurry()

    def stop(self) -> None:
        """Tell each destination's thread to send what it has, and end."""
        for outbox in self.outboxes:
            outbox.begin_closing()

    def close(self, patience_s: float, deadline: Callable[[], float]) -> None:
        self.stop()
        for outbox in self.outboxes:
            outbox.close(patience_s, deadline)

    def export(self, ended: int) -> Export:
        """The fate of the `ended` sections' spans, and the workers', at the first destination."""
        ended += self._worker_spans
        return self.outboxes[0].count(ended) if self.outboxes else Export(not_traced=ended)


class SpanMaker:
    def __init__(
        self, provider: TracerProvider, epoch_ns: int, identity: Identity, launcher: Link | None
    ) -> None:
        self._launcher = launcher
        version = next((each.version for each in distributions(name="otel-steptime")), None)
        self._tracer = provider.get_tracer("otel_steptime", version)
        if isinstance(self._tracer, Tracer):
            self._tracer.id_generator = preset_ids  # ours alone: the provider's is untouched
        self._epoch_ns = epoch_ns
        self._identity = identity

    def make(self, parcel: Parcel) -> list[bool]:
        """Start and end each span through the tracer. Returns whether the sampler kept each."""
        members = {section.key for section in parcel.sections}
        # A discarded section has no span, so its children hang from the section around it.
        skipped = {s.key: s.parent_key for s in parcel.trace.inside if s.key not in members}
        children: defaultdict[Hashable, list[FinishedSection]] = defaultdict(list)
        for section in sorted(parcel.sections, key=lambda section: section.start_ns):
            parent = section.parent_key
            while parent in skipped:
                parent = skipped[parent]
            children[parent if parent in members else None].append(section)
        sampled = []
        # Depth first, as they ran: a processor on the provider then sees what it would have.
        stack: list[tuple[FinishedSection, Span | None, Span | None]] = [
            (section, None, None) for section in reversed(children[None])
        ]
        while stack:
            section, parent_span, span = stack.pop()
            if span is not None:
                span.end(section.start_ns + section.duration_ns + self._epoch_ns)
                continue
            with _MAKING:
                span = self._start(section, parent_span, parcel)
                sampled.append(span.get_span_context().trace_flags.sampled)
                stack.append((section, None, span))
            stack += [
                (child, span or parent_span, None) for child in reversed(children[section.key])
            ]
        return sampled

    def _start(self, section: FinishedSection, parent: Span | None, parcel: Parcel) -> Span:
        notes, identity, trace = section.notes, self._identity, parcel.trace
        name, links = notes.name or section.node.name, list(notes.links)
        values = _attributes(section, identity)
        around = get_current_span(section.outer or Context())
        foreign = None if isinstance(around, Block) else around.get_span_context()
        if section is trace.root:
            if link := foreign if foreign and foreign.is_valid else parcel.link:
                links.append(Link(link))
            links += map(Link, parcel.made_in)
            if self._launcher:
                links.append(self._launcher)
            if trace.left_out:
                values[names.SPANS_LEFT_OUT] = trace.left_out
            if trace.step:
                values.update(_step_attributes(trace.step, slow=parcel.slow))
            if identity.world_size > 1:  # Jaeger's rows show only the service and this name
                name += f" (rank {identity.rank})"
        elif parent is None and trace.root is None:  # it follows a trace that was sent already
            parent = NonRecordingSpan(
                _context(parcel.trace_id, parcel.ids.span(section.parent_key))
            )
        between = foreign and foreign.trace_id == parcel.trace_id and foreign.trace_flags.sampled
        if foreign and between and parent and parent.get_span_context().trace_flags.sampled:
            parent = NonRecordingSpan(foreign)  # another library's span lies between ours
        preset_ids.trace_id, preset_ids.span_id = parcel.trace_id, parcel.ids.span(section.key)
        span = self._tracer.start_span(
            name,
            set_span_in_context(parent, Context()) if parent else Context(),
            attributes=values,
            links=links,
            start_time=section.start_ns + self._epoch_ns,
        )
        if section is trace.root and parcel.receipt and not span.is_recording():
            parcel.receipt.trace_id = None  # the sampler has dropped it
        for event in notes.events:
            span.add_event(*event)
        if notes.status is not None:
            span.set_status(notes.status)
        return span


def launcher_link() -> Link | None:
    """To the span of a pipeline that has launched this job, where it says so."""
    keys = ("traceparent", "tracestate")
    carrier = {key: value for key in keys if (value := variable(key.upper()))}
    context = get_current_span(TraceContextTextMapPropagator().extract(carrier)).get_span_context()
    if "traceparent" in carrier and not context.is_valid:
        warn("TRACEPARENT must be a W3C trace context, as 00-<trace>-<span>-01: it is ignored.")
    return Link(context) if context.is_valid else None


def _attributes(section: FinishedSection, identity: Identity) -> dict[str, Any]:
    values = dict(section.notes.attributes or {})  # first, since the SDK's limit drops the oldest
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
    if bool(section.pause) != isinstance(section.key, StepId):
        values[names.PAUSE] = bool(section.pause)
    return values


def _step_attributes(step: FinishedStep, *, slow: bool) -> dict[str, Any]:
    values = {names.LOOP: step.id.loop, names.STEP: step.id.number, names.WARMUP: step.warmup}
    if step.completed:
        values |= {names.COUNT + unit: names.finite(n) for unit, n in step.counts.items()}
    where_they_apply = {
        names.UNCOUNTED: names.join_path(sorted(step.uncounted)),
        names.INTERRUPTED: step.section.outcome is Outcome.INTERRUPTED,
        names.PAUSED_NS: step.paused_ns,
        **{names.for_reading[name]: value for name, value in step.readings.items()},
        names.GC_NS: step.gc_ns,
        names.SLOW: slow and not step.warmup,
    }
    return values | {key: value for key, value in where_they_apply.items() if value}


def _context(trace_id: int, span_id: int, sampled: bool = True) -> SpanContext:
    return SpanContext(trace_id, span_id, False, _SAMPLED if sampled else _UNSAMPLED)


def _remember(latest: dict[Hashable, Any], key: Hashable, value: object) -> None:
    latest.setdefault(key, value)  # two threads that ask at once must get the same answer
    if len(latest) > 2 * _REMEMBERED:
        for old in list(latest)[:_REMEMBERED]:
            latest.pop(old, None)
