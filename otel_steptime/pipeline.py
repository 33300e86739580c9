"""Where a run's ended sections go: to the summary, to the live figures and to the export."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from opentelemetry.trace import SpanContext

from otel_steptime.export.tracing import Tracing
from otel_steptime.live import debug_log
from otel_steptime.live.hooks import Hooks
from otel_steptime.live.progress import Progress
from otel_steptime.report import stderr, tables
from otel_steptime.settings import Settings
from otel_steptime.summary.processor import SummaryProcessor
from otel_steptime.summary.totals import Identity
from otel_steptime.timing.record import Record


class Pipeline:
    """The recorder's listener."""

    def __init__(self, settings: Settings, identity: Identity, upkeep: Callable[[], None]) -> None:
        self.accumulator = SummaryProcessor(settings.warmup_steps).accumulator
        self.tracing = Tracing(identity, settings.trace_every, settings.trace_ranks)
        self.progress = Progress(settings.log_every)
        self.hooks = Hooks(settings.hooks)
        self.wants_each_step = bool(settings.hooks or settings.log_every or debug_log.wanted())
        self._upkeep = upkeep

    def take(self, records: list[Record]) -> None:
        finished = self.accumulator.add(records, lone_sections=bool(self.tracing.outboxes))
        if debug_log.wanted():
            debug_log.log_sections(records)
        if self.tracing.outboxes:
            self.tracing.add(finished)
        for root in [root for root, _ in finished if root.notes]:
            notes = root.noted()
            if notes.step is not None and not notes.discarded:
                if notes.step.completed:
                    self.progress.add(notes.step)
                if self.hooks.hooks:
                    self.hooks.add_step(root, notes.step)

    def span_context(self, record: Record) -> SpanContext:
        return self.tracing.span_context(record)

    def between_steps(self) -> None:
        self._upkeep()
        if self.hooks.hooks:
            self.hooks.deliver()
        if self.progress.lines:
            with contextlib.suppress(IndexError):
                while line := self.progress.lines.popleft():
                    if self.tracing.identity.rank == 0:
                        stderr.print_text(tables.printable(line))

    def fetching(self, loop: str, *, done: bool) -> None:
        if self.hooks.hooks:
            self.hooks.call("after_data" if done else "before_data", loop)
