"""At debug level, each section logs its time."""

from __future__ import annotations

import logging

from otel_steptime.diagnostics import logger
from otel_steptime.fold.finished import Batch
from otel_steptime.record.tape import Outcome
from otel_steptime.stats.units import duration


class DebugLog:
    @property
    def wanted(self) -> bool:
        return logger.isEnabledFor(logging.DEBUG)

    def take(self, batch: Batch) -> None:
        for section in batch.sections if self.wanted else ():
            if section.outcome is not Outcome.DISCARDED:
                path = "/".join(section.node.path)
                logger.debug("steptime: %s took %s", path, duration(section.duration_ns / 1e9))
