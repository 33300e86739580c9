"""The two kinds of place that spans go to: an exporter, or the user's own provider."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

from otel_steptime import attributes as names
from otel_steptime.sinks import exporter_quirks
from otel_steptime.sinks.spans import Parcel, SpanMaker
from otel_steptime.stats.totals import Identity


def default_service_name() -> str:
    """From the standard variables, else the script's name."""
    named = OTELResourceDetector().detect().attributes.get("service.name")
    path = Path(sys.argv[0] if sys.argv else "")
    script = path.parent.name if path.stem == "__main__" else path.stem
    script = "notebook" if script == "ipykernel_launcher" else script
    return str(named or (script if script[:1].isalnum() else "python"))


class Destination:
    """Makes SDK spans for an exporter, or else through the user's provider."""

    def __init__(
        self, name: str, target: Any, epoch_ns: int, identity: Callable[[], Identity]
    ) -> None:
        self.name = name
        self._target = target
        self._is_provider = hasattr(target, "get_tracer")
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
        provider = self._target if self._is_provider else provider
        self._maker = SpanMaker(provider, self._epoch_ns, identity)

    def send(self, parcels: list[Parcel]) -> tuple[int, int]:
        """Returns how many spans were taken, and how many the sampler left out."""
        if self._made_for != self._identity():  # the process group has come up since
            self._renew()
        spans = self._collector.spans = []
        sampled = sum(self._maker.make(parcel) for parcel in parcels)
        unsampled = sum(parcel.size for parcel in parcels) - sampled
        del self._reasons[1:]  # the first since the last success is the one to tell
        taken = not spans or exporter_quirks.export_quietly(self._target, spans, self._reasons)
        if taken:
            self._reasons.clear()
        self._collector.spans = []
        if not taken:  # the exporter's caught exceptions hold these in cycles, for a long time
            spans.clear()
            parcels.clear()
        return sampled * taken, unsampled

    def trouble(self) -> str:
        return next(iter(self._reasons[:1]), "it does not take them fast enough")

    def close(self) -> None:
        # A provider is the user's to shut down.
        self._target.force_flush() if self._is_provider else self._target.shutdown()


class _Collector(SpanProcessor):
    def __init__(self) -> None:
        self.spans: list[ReadableSpan] = []

    def on_end(self, span: ReadableSpan) -> None:
        if span.context is not None and span.context.trace_flags.sampled:
            self.spans.append(span)
