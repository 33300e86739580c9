"""Sends the metrics with the official SDK and exporters, as the OTEL_* variables say."""

from __future__ import annotations

import math
import threading
import time
import uuid
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import (
    ConsoleMetricExporter,
    InMemoryMetricReader,
    MetricExporter,
    MetricExportResult,
)
from opentelemetry.sdk.resources import Resource

from otel_steptime.diagnostics import OwnThread, background_work, guard, ignoring, warn
from otel_steptime.otel_variables import otlp_variable
from otel_steptime.settings import variable
from otel_steptime.sinks import exporter_quirks, otlp

_WHAT = "the export of metrics"


class MetricExport:
    """The SDK's periodic reader would run in each forked worker too, and can hold up an exit."""

    def __init__(self, service: str, endpoint: str | None) -> None:
        self._exporter = exporter = _exporter(endpoint)
        exporter_quirks.keep_off_global_random()
        self._reader = InMemoryMetricReader(*exporter_quirks.preferences(exporter))
        resource = Resource.create({"service.name": service})
        self.provider = MeterProvider(
            [self._reader],
            Resource({"service.instance.id": str(uuid.uuid4())}).merge(resource),
            exemplar_filter=AlwaysOffExemplarFilter(),
            shutdown_on_exit=False,
        )
        self._every_s = float(variable("OTEL_METRIC_EXPORT_INTERVAL") or 60_000) / 1000
        self._ending = threading.Event()
        self._ending_since = math.inf
        self._thread = OwnThread("metrics", self._work)
        self._thread.start()

    def _work(self) -> None:
        while True:
            last = self._ending.wait(min(self._every_s, 86_400))
            with guard(_WHAT), background_work(), exporter_quirks.logging_to([]):
                self._send()
                if last:
                    self._exporter.shutdown()
            if last:
                return

    def _send(self) -> None:
        if (data := self._reader.get_metrics_data()) is None:
            return
        result = MetricExportResult.FAILURE
        with ignoring(OSError):  # its text may quote the address
            result = self._exporter.export(data)
        if result is MetricExportResult.FAILURE and not self._ending.is_set():
            problem = "metrics cannot be sent: the collector is down, or takes only traces."
            warn(f"{problem} The job goes on.", key=_WHAT)

    def hurry(self) -> None:
        self._ending_since = min(self._ending_since, time.monotonic())
        self._ending.set()

    def close(self, patience_s: float, deadline: float) -> None:
        """Its time has been running since `hurry`, beside that of the spans."""
        self._thread.join(max(0, min(self._ending_since + patience_s, deadline) - time.monotonic()))


def _exporter(endpoint: str | None) -> MetricExporter:
    if (variable("OTEL_METRICS_EXPORTER") or "").lower() == "console":
        return ConsoleMetricExporter()
    options: dict[str, Any] = {"timeout": otlp.timeout_s("METRICS")}
    if (otlp_variable("PROTOCOL", "METRICS")[1] or "").lower() == "grpc":
        otlp.claim_grpc()
        from opentelemetry.exporter.otlp.proto.grpc import metric_exporter as over_grpc

        return over_grpc.OTLPMetricExporter(endpoint, **options)
    from opentelemetry.exporter.otlp.proto.http import metric_exporter as over_http

    if endpoint:
        parts = urlsplit(endpoint)
        path = parts.path.rstrip("/").removesuffix("/v1/traces") + "/v1/metrics"
        endpoint = parts._replace(path=path).geturl()
    return over_http.OTLPMetricExporter(endpoint, **options)
