"""Two things that the official OTLP exporters do to a job, and that no public setting turns off.

This is the only place that reaches into OpenTelemetry's modules. Both have a test.
"""

from __future__ import annotations

import logging
import random
import re
import sys
import threading
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_steptime.diagnostics import describe

_PREFIX = "opentelemetry.exporter.otlp."
_LOGGERS = ("proto.http.trace_exporter", "proto.grpc.exporter", "common.http")
_RETRY_TALK = r"^Transient error | encountered while exporting.*|^Failed to export \w+ batch "
_listening = threading.local()


def keep_off_global_random() -> None:
    """They draw their retry jitter from the global `random`, which shifts a seeded job's draws."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_PREFIX) and vars(module).get("random") is random:
            vars(module)["random"] = random.Random()


def export_quietly(
    exporter: SpanExporter, spans: Sequence[ReadableSpan], reasons: list[str]
) -> bool:
    """They log every retry. Those lines go to `reasons` as they come, not to the job's log."""
    for name in _LOGGERS:
        logging.getLogger(_PREFIX + name).addFilter(_divert)
    _listening.reasons = reasons
    try:
        if exporter.export(spans) is SpanExportResult.SUCCESS:
            return True
        reasons.append("the exporter reported a failure")
    except Exception as error:  # older OTLP exporters raise where a connection is refused
        reasons.append(_gist(f"{type(error).__name__}: {describe(error)}"))
    finally:
        _listening.reasons = None
    return False


def _divert(record: logging.LogRecord) -> bool:
    reasons = getattr(_listening, "reasons", None)
    if reasons is not None:
        reasons.append(_gist(record.getMessage()))
    return reasons is None


def _gist(message: str) -> str:
    known = re.search(
        r"Connection refused|certificate verify failed|Failed to resolve|(Read |Connect )timed out",
        message,
    )
    return (known[0] if known else re.sub(_RETRY_TALK, "", message))[:200].rstrip(". ")
