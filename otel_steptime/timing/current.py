"""The one reference to the current run's recorder."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from otel_steptime.diagnostics import is_on

if TYPE_CHECKING:
    from otel_steptime.timing.recorder import Recorder


def disabled_by_environment() -> bool:
    return is_on("STEPTIME_DISABLED") or is_on("OTEL_SDK_DISABLED")


recorder: Recorder | None = None
disabled = disabled_by_environment()

# Starts a run for a section that finds none, if it may. `lifecycle` sets it.
start: Callable[[], Recorder | None] = lambda: None  # noqa: E731


def get() -> Recorder | None:
    return recorder or start()
