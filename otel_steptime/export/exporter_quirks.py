"""Two things that the official OTLP exporters do to a job, and that no public setting turns off.

This is the only place that reaches into OpenTelemetry's modules. Both have a test.
"""

from __future__ import annotations

import logging
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PREFIX = "opentelemetry.exporter.otlp."
_LOGGERS = ("proto.http.trace_exporter", "proto.grpc.exporter", "common.http")
_RETRY_TALK = r"^Transient error | encountered while exporting.*|^Failed to export \w+ batch "
_listening = threading.local()


def keep_off_global_random() -> None:
    """They draw their retry jitter from the global `random`, which shifts a seeded job's draws."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_PREFIX) and vars(module).get("random") is random:
            vars(module)["random"] = random.Random()


@contextmanager
def logs_to(listener: Callable[[str], None]) -> Iterator[None]:
    """They log every retry. Take this thread's lines from the job's log, for one warning."""
    for name in _LOGGERS:
        logging.getLogger(_PREFIX + name).addFilter(_divert)
    _listening.listener = listener
    try:
        yield
    finally:
        _listening.listener = None


def _divert(record: logging.LogRecord) -> bool:
    listener = getattr(_listening, "listener", None)
    if listener is not None:
        listener(gist(record.getMessage()))
    return listener is None


def gist(message: str) -> str:
    known = re.search(
        r"Connection refused|certificate verify failed|Failed to resolve|(Read |Connect )timed out",
        message,
    )
    return (known[0] if known else re.sub(_RETRY_TALK, "", message))[:200].rstrip(". ")
