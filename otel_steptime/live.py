"""What a run says while it runs, each part only where it was asked for."""

from __future__ import annotations

import time
from collections.abc import Callable

from otel_steptime.diagnostics import guard, signals_blocked
from otel_steptime.fold.finished import Sink
from otel_steptime.settings import Settings, variable
from otel_steptime.sinks.folder import RunFolder
from otel_steptime.sinks.trackers import Trackers
from otel_steptime.stats.totals import Identity


class Live:
    def __init__(
        self,
        settings: Settings,
        identity: Callable[[], Identity],
        folder: RunFolder | None,
        peak_flops: Callable[[], float | None],
    ) -> None:
        self.sinks: list[Sink] = []
        self._identity = identity
        self._patience_s = settings.exit_timeout
        self._ending_since = 0.0
        self._export = self._trackers = None
        provider = settings.meter_provider
        if provider is None and _exports_metrics(settings):
            with guard("setting up the export of metrics"), signals_blocked():
                from otel_steptime.sinks.metric_export import MetricExport

                self._export = MetricExport(identity().service or "", settings.endpoint)
                provider = self._export.provider
        if provider is not None:
            from otel_steptime.sinks.metrics import MetricsSink

            self.sinks.append(MetricsSink(provider, identity, settings.trace_ranks, peak_flops))  # type: ignore[arg-type]
        if settings.log_to and identity().rank == 0:
            names = tuple(settings.log_to)
            clock = settings.clock or time.perf_counter_ns
            self._trackers = Trackers(
                names, lambda: folder.path if folder else None, peak_flops, clock
            )
            self.sinks.append(self._trackers)

    def upkeep(self) -> None:
        if self._trackers and self._identity().rank == 0:
            self._trackers.deliver()

    def hurry(self) -> None:
        """The run is ending: send the last figures, while the report is being printed."""
        self._ending_since = time.monotonic()
        if self._export:
            self._export.hurry()
        if self._trackers:
            self._trackers.hurry()
            self.upkeep()

    def close(self, deadline: float) -> None:
        if self._export:
            self._export.hurry()
            self._export.close(self._patience_s, deadline)
        if self._trackers:
            self._trackers.close(min(self._ending_since + self._patience_s, deadline))


def _exports_metrics(settings: Settings) -> bool:
    asked = (variable("OTEL_METRICS_EXPORTER") or "").lower().split(",")
    return settings.metrics or "otlp" in asked or "console" in asked
