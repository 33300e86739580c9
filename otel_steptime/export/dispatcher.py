"""Picks the traces to export, and puts each in every destination's export queue."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable
from typing import Any

from opentelemetry.trace import SpanContext

from otel_steptime import attributes as names
from otel_steptime.aggregate.batch import FinishedSection, SpanBatch, StepColumns, Trace
from otel_steptime.aggregate.child_totals import MAX_TRACE_SPANS
from otel_steptime.aggregate.slowest_steps import ExportReceipt, costly_steps
from otel_steptime.aggregate.totals import ExportCounts, Identity
from otel_steptime.export import summed_spans
from otel_steptime.export.export_queue import ExportQueue
from otel_steptime.export.ids import Ids
from otel_steptime.export.parents import LentParents, jobs_own_parent
from otel_steptime.export.pending_trace import PendingTrace, context_of
from otel_steptime.export.trace_sampler import TraceSampler
from otel_steptime.record.recorder import Recorder
from otel_steptime.record.span_record import Outcome, SpanRecord, StepId

_REMEMBERED = 4096
_DISCARDED = Outcome.DISCARDED


class TraceDispatcher:
    """Receives each batch of records from the aggregator, and queues the traces worth exporting.

    It also gives running sections their span ids, so that the job's own spans can be their
    children.
    """

    def __init__(
        self, identity: Identity, every: int | str, ranks: Any, recorder: Recorder
    ) -> None:
        self.epoch_ns = recorder.epoch_ns
        self._clock = recorder.clock
        self._summed_spans = 0  # The number of spans of workers, lines and layers.
        self.identity = identity
        self.export_queues: list[ExportQueue] = []
        self._every = every if isinstance(every, int) else None
        self._ranks: Container[int] = ranks  # The ranks that export routine traces.
        self._ids = Ids()
        self._lent = LentParents(self._ids)
        self._samplers: dict[Hashable, TraceSampler] = {}
        # These map a trace's key to its id. A running trace is promised once the job's own spans
        # refer to it, and must then be sent. Sent traces are kept for sections that end late.
        self._promised: dict[Hashable, int] = {}
        self._sent: dict[Hashable, int] = {}
        self._receipts: dict[StepId, ExportReceipt] = {}  # For the current batch's steps.

    def add_queue(self, export_queue: ExportQueue) -> None:
        # The list is replaced, because another thread may be iterating over it.
        self.export_queues = [*self.export_queues, export_queue]

    def on_batch(self, batch: SpanBatch) -> None:
        for steps in batch.steps:
            made = [each for work in steps.work for each in work.batches if each.worker is not None]
            self._summed_spans += sum(map(summed_spans.count, made))
            if self.export_queues:
                self._dispatch_steps(steps)
        if self.export_queues:
            for trace in batch.traces:
                self._dispatch_section(trace)
        self._receipts.clear()
        self.send_lent()

    def send_lent(self, *, everything: bool = False) -> None:
        """Send the sections that are parents of the job's spans but that no trace has carried."""
        for pending_trace in self._lent.overdue(self._clock(), everything=everything):
            for export_queue in self.export_queues:
                if export_queue.destination.is_beside_the_jobs_spans():
                    export_queue.offer(pending_trace, is_promised=True)

    def _dispatch_steps(self, steps: StepColumns) -> None:
        """Send the routine and promised steps, and the unusual ones that the sampler affords."""
        sampler = self._sampler_for(steps.loop)
        spans = min(steps.spans, MAX_TRACE_SPANS)
        if steps.sampled:
            sampler.observe(steps.expected_ns, spans + _spans_of_workers(steps, 0))
        sampler.earn(sum(steps.time_ns))
        traces_routine = self.identity.rank in self._ranks and (steps.sampled or self._every)
        routine = sampler.routine(steps.ids) if traces_routine else []
        # An unsampled step has no sections to show, and is so short that our own threads can make
        # it slow. So it is exported only if it cost much time.
        unusual: Iterable[int] = steps.slow if steps.sampled else costly_steps(steps)
        if steps.always_export or steps.interrupted:
            unusual = range(len(steps.ids))
        if self.identity.rank in self._ranks:  # Steps with a line profile are exported too.
            unusual = [*unusual, *[at for at, work in enumerate(steps.work) if work.extras]]
        promised = []
        if self._promised:
            promised = [at for at, key in enumerate(steps.ids) if key in self._promised]
        for at in sorted({*routine, *unusual, *promised}):
            key = steps.ids[at]
            promised_id = self._promised.pop(key, None)
            wanted = promised_id or at in routine
            size = spans + _spans_of_workers(steps, at)
            if wanted or (at in unusual and sampler.afford(size, failed=steps.always_export)):
                self._send_step(steps, at, promised_id or self._trace_id(key))

    def _send_step(self, steps: StepColumns, at: int, trace_id: int) -> None:
        key = steps.ids[at]
        worker_spans = self._send_worker_traces(steps, at)
        trace = steps.trace(at)
        if (extras := steps.work[at].extras) and trace.root:
            more = summed_spans.laid_out(trace.root, extras, tops_overlap=True)
            trace = trace._replace(inside=[*trace.inside, *more])
            self._summed_spans += len(more)
        receipt = self.receipt(steps, at)
        pending_trace = self._pending_trace(trace, trace_id)._replace(
            step_attributes=_step_attributes(steps, at), receipt=receipt, worker_spans=worker_spans
        )
        if self._enqueue(pending_trace):
            receipt.trace_id = f"{trace_id:032x}"
            _remember(self._sent, key, trace_id)

    def _dispatch_section(self, trace: Trace) -> None:
        """Decide whether to export a trace that is not a step, and queue it if so."""
        root = trace.root
        promised_id = self._promised.pop(trace.key, None)
        if root is None:  # The section has outlived its trace.
            if trace.key in self._sent:
                self._enqueue(self._pending_trace(trace, self._sent[trace.key]))
        elif root.outcome is _DISCARDED:
            # These sections, such as a checkpoint, came after a loop's last step. They get a trace
            # id of their own, because the discarded root's id belongs to the next step.
            size = sum(each.outcome is not _DISCARDED for each in trace.inside)
            if root.step and size and self._sampler_for(root.step.loop).afford(size):
                self._enqueue(
                    self._pending_trace(trace, self._ids.trace(trace.inside[0].key, None))
                )
        else:
            sampler = self._sampler_for(root.node.name)
            wanted = promised_id or self._is_routine(sampler, trace.key)
            size = min(len(trace.inside) + 1, MAX_TRACE_SPANS)
            slow = sampler.observe_section(root.duration_ns, size)
            sampler.earn(root.duration_ns)
            unusual = slow or trace.always_export or root.outcome is Outcome.INTERRUPTED
            if wanted or (unusual and sampler.afford(size, failed=trace.always_export)):
                trace_id = promised_id or self._trace_id(trace.key)
                if self._enqueue(self._pending_trace(trace, trace_id)):
                    _remember(self._sent, trace.key, trace_id)

    def _pending_trace(self, trace: Trace, trace_id: int) -> PendingTrace:
        """Choose the trace's sections to export, and link its root to the section around it."""
        root = trace.root
        link = None
        sections = [each for each in trace.inside if each.outcome is not _DISCARDED]
        # Outer levels come first, so that no span is kept without its parent.
        sections.sort(key=lambda each: (len(each.node.path), each.start_ns))
        if root is not None and root.outcome is not _DISCARDED:
            sections.insert(0, root)
            if root.parent_key is not None:
                link = context_of(self._trace_id(trace.outer_key), self._ids.span(root.parent_key))
        kept = sections[:MAX_TRACE_SPANS]
        trace = trace._replace(left_out=trace.left_out + len(sections) - len(kept))
        return PendingTrace(trace, trace_id, kept, self._ids, link)

    def _send_worker_traces(self, steps: StepColumns, at: int) -> tuple[SpanContext, ...]:
        """Send a trace for each of the step's batches that a worker made, and return the roots."""
        roots = []
        for index, made in enumerate(steps.work[at].batches):
            if made.worker is not None:
                key = ("batch", steps.ids[at], index)
                sections = summed_spans.sections(made, key, self.epoch_ns)
                trace = Trace(key, sections[0], sections[1:])
                trace_id = self._trace_id(key)
                if self._enqueue(PendingTrace(trace, trace_id, sections, self._ids)):
                    roots.append(context_of(trace_id, self._ids.span(key)))
        return tuple(roots)

    def send_notice(self, notice: FinishedSection) -> None:
        """Send a span that is not a section at once. It is left out of the export counts."""
        trace = Trace(notice.key, notice, ())
        self._enqueue(
            PendingTrace(trace, self._trace_id(notice.key), [notice], self._ids, in_counts=False)
        )

    def _enqueue(self, pending_trace: PendingTrace) -> bool:
        """Offer the trace to every export queue, and return whether any of them had room."""
        is_promised = self._lent.settle(pending_trace)
        try:
            return self._offer_to_all(pending_trace, is_promised)
        except BaseException:  # A signal handler has raised, perhaps between two destinations.
            self._offer_to_all(pending_trace, is_promised)
            raise

    def _offer_to_all(self, pending_trace: PendingTrace, is_promised: bool) -> bool:
        is_queued = False
        for export_queue in self.export_queues:
            is_queued |= export_queue.offer(pending_trace, is_promised=is_promised)
        return is_queued

    def receipt(self, steps: StepColumns, at: int) -> ExportReceipt:
        """Return a receipt that gets the step's trace id if the next `on_batch` exports it."""
        return self._receipts.setdefault(steps.ids[at], ExportReceipt())

    def span_context(self, record: SpanRecord, root: SpanRecord) -> SpanContext:
        """Return the parent that a running section gives to the job's own spans.

        That is the section's own id only if its span will arrive where theirs do. Otherwise they
        get the parent that they would have without us, so that none is orphaned or dropped.
        """
        theirs = jobs_own_parent(root.outer)
        key = root.key
        if key not in self._promised:
            name = root.step.loop if root.step else str(root.name)
            is_lent = self._is_routine(self._sampler_for(name), key) and self._reaches_the_job(root)
            if is_lent and (theirs.trace_flags.sampled or not theirs.is_valid):
                _remember(self._promised, key, self._trace_id(key))
        if (trace_id := self._promised.get(key)) is None:
            return jobs_own_parent(record.outer)
        self._lent.lend(trace_id, record)
        return context_of(trace_id, self._ids.span(record.key))

    def _reaches_the_job(self, root: SpanRecord) -> bool:
        """Return whether this root's trace would arrive where the job's own spans go."""
        return any(
            export_queue.destination.samples(self._trace_id(root.key), str(root.name))
            for export_queue in self.export_queues
            if not export_queue.is_crowded and export_queue.destination.is_beside_the_jobs_spans()
        )

    def link_to(self, step: SpanRecord) -> SpanContext:
        """Return the ids that a running step's span will have if it is exported."""
        return context_of(self._trace_id(step.key), self._ids.span(step.key))

    def _trace_id(self, key: Hashable) -> int:
        return self._ids.trace(key, self.identity.run_id)

    def _sampler_for(self, name: str) -> TraceSampler:
        sampler = self._samplers.get(name)
        return sampler or self._samplers.setdefault(
            name, TraceSampler(self._every, len(self.export_queues))
        )

    def _is_routine(self, sampler: TraceSampler, key: Hashable) -> bool:
        """Return whether the stride picks this trace. Sections are numbered by their calls."""
        step = key if isinstance(key, StepId) else StepId("", sampler.seen, 0, sampler.seen)
        return bool(sampler.routine([step])) and self.identity.rank in self._ranks

    def hurry(self) -> None:
        """Start sending everything that is queued, because the run is ending."""
        for export_queue in self.export_queues:
            export_queue.hurry()

    def stop(self) -> None:
        """Tell each destination's task to send what it has, and end."""
        for export_queue in self.export_queues:
            export_queue.begin_closing()

    def close(self, patience_s: float, deadline: Callable[[], float]) -> None:
        """Stop every export queue, and wait for each as `ExportQueue.close` describes."""
        self.stop()
        for export_queue in self.export_queues:
            export_queue.close(patience_s, deadline)

    def export(self, ended: int) -> ExportCounts:
        """Count the sent, dropped, pending and untraced spans at the first destination.

        `ended` is the number of ended sections. The spans of workers, lines and layers are added to
        it.
        """
        ended += self._summed_spans
        if not self.export_queues:
            return ExportCounts(not_traced=ended)
        return self.export_queues[0].count(ended)


def _spans_of_workers(steps: StepColumns, at: int) -> int:
    return sum(map(summed_spans.count, steps.work[at].batches))


def _step_attributes(steps: StepColumns, at: int) -> dict[str, Any]:
    """Return the attributes of a step's root span. Optional ones are left out if empty or zero."""
    work = steps.work[at]
    end_ns = steps.host_timestamps[2 * at + 1]
    readings = {**steps.readings(at, at + 1), **steps.log.levels_at(end_ns)}
    values = {names.LOOP: steps.loop, names.STEP: steps.ids[at].number, names.WARMUP: steps.warmup}
    if steps.completed:
        values |= {names.COUNT + unit: names.finite(n) for unit, n in work.counts.items()}
    where_they_apply = {
        names.UNCOUNTED: names.join_path(sorted(work.uncounted)),
        names.INTERRUPTED: steps.interrupted,
        names.PAUSED_NS: steps.duration_ns[at] - steps.time_ns[at],
        **{key: readings.get(name) for name, key in names.for_reading.items()},
        names.GC_NS: min(readings.get("gc_ns", 0), steps.time_ns[at]),
        names.SLOW: at in steps.slow and not steps.warmup,
    }
    return values | {key: value for key, value in where_they_apply.items() if value}


def _remember(latest: dict[Hashable, int], key: Hashable, trace_id: int) -> None:
    """Store a trace's id, and forget the oldest ids once there are too many."""
    latest.setdefault(key, trace_id)  # Two threads that ask at once must get the same id.
    if len(latest) > 2 * _REMEMBERED:
        for old in list(latest)[:_REMEMBERED]:
            latest.pop(old, None)
