"""The one reference to the current run's recorder."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from otel_steptime.diagnostics import is_on

if TYPE_CHECKING:
    from otel_steptime.timing.recorder import Recorder


def disabled_by_environment() -> bool:
    # OpenTelemetry's specification allows no other word for true.
    sdk_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    return sdk_disabled or is_on("STEPTIME_DISABLED")


recorder: Recorder | None = None
disabled = disabled_by_environment()

# Starts a run for a section that finds none, if it may. `lifecycle` sets it.
start: Callable[[], Recorder | None] = lambda: None  # noqa: E731


def get() -> Recorder | None:
    return recorder or start()
