"""At debug level, each section logs its time."""

from __future__ import annotations

import logging

from otel_steptime.diagnostics import logger
from otel_steptime.summary.units import duration
from otel_steptime.timing.record import Record


def log_sections(records: list[Record]) -> None:
    for record in records:
        if not (record.notes and record.notes.discarded):
            path = "/".join(record.node.path)
            logger.debug("steptime: %s took %s", path, duration(record.duration_ns / 1e9))


def wanted() -> bool:
    return logger.isEnabledFor(logging.DEBUG)
