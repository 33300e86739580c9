"""The two kinds of place that spans go to: an exporter, or the user's own provider."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter

from otel_steptime import attributes as names
from otel_steptime.sinks import exporter_quirks
from otel_steptime.sinks.spans import Parcel, SpanMaker
from otel_steptime.stats.totals import Identity

_NO_ANSWER = "it does not take them fast enough"


def default_service_name() -> str:
    """From the standard variables, else the script's name."""
    named = OTELResourceDetector().detect().attributes.get("service.name")
    path = Path(sys.argv[0] if sys.argv else "")
    script = path.parent.name if path.stem == "__main__" else path.stem
    script = "notebook" if script == "ipykernel_launcher" else script
    return str(named or (script if script[:1].isalnum() else "python"))


class ExporterDestination:
    def __init__(
        self, exporter: SpanExporter, name: str, epoch_ns: int, identity: Callable[[], Identity]
    ) -> None:
        self.name = name
        self._exporter = exporter
        self._epoch_ns = epoch_ns
        self._identity = identity
        self._collector = _Collector()
        self._reasons: list[str] = []
        self._environment = Resource.create()  # now: it uses a thread pool, which exit forbids
        self._renew()
        exporter_quirks.keep_off_global_random()

    def _renew(self) -> None:
        self._made_for = identity = self._identity()
        ours = {
            "service.name": identity.service,
            "process.pid": os.getpid(),
            names.RUN_ID: identity.run_id,
            names.RANK: identity.rank,
            names.LOCAL_RANK: identity.local_rank,
            names.WORLD_SIZE: identity.world_size,
        }
        resource = Resource({"host.name": identity.host or ""}).merge(self._environment)
        resource = resource.merge(Resource({k: v for k, v in ours.items() if v is not None}))
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(self._collector)
        self._maker = SpanMaker(provider, self._epoch_ns, self._identity)

    def send(self, parcels: list[Parcel]) -> tuple[int, int]:
        if self._made_for != self._identity():  # the process group has come up since
            self._renew()
        spans = self._collector.spans = []
        for parcel in parcels:
            self._maker.make(parcel)
        unsampled = sum(parcel.size for parcel in parcels) - len(spans)
        del self._reasons[1:]  # the first since the last success is the one to tell
        taken = not spans or exporter_quirks.export_quietly(self._exporter, spans, self._reasons)
        if taken:
            self._reasons.clear()
        self._collector.spans = []
        sent = len(spans) * taken
        if not taken:  # the exporter's caught exceptions hold these in cycles, for a long time
            spans.clear()
            parcels.clear()
        return sent, unsampled

    def trouble(self) -> str:
        return next(iter(self._reasons[:1]), _NO_ANSWER)

    def close(self) -> None:
        self._exporter.shutdown()


class ProviderDestination:
    name = "the tracer provider"

    def __init__(
        self, provider: TracerProvider, epoch_ns: int, identity: Callable[[], Identity]
    ) -> None:
        self._provider = provider
        self._maker = SpanMaker(provider, epoch_ns, identity)
        exporter_quirks.keep_off_global_random()

    def send(self, parcels: list[Parcel]) -> tuple[int, int]:
        sampled = sum(self._maker.make(parcel) for parcel in parcels)
        return sampled, sum(parcel.size for parcel in parcels) - sampled

    def trouble(self) -> str:
        return _NO_ANSWER

    def close(self) -> None:
        self._provider.force_flush()  # it is the user's to shut down


class _Collector(SpanProcessor):
    def __init__(self) -> None:
        self.spans: list[ReadableSpan] = []

    def on_end(self, span: ReadableSpan) -> None:
        if span.context is not None and span.context.trace_flags.sampled:
            self.spans.append(span)
