"""Tells you where your training time goes, as a summary and as OpenTelemetry spans."""

from __future__ import annotations

from importlib import import_module as _import
from typing import TYPE_CHECKING as _TYPE_CHECKING

from otel_steptime import lifecycle as _lifecycle

# `summary` is also a subpackage. `lifecycle` has imported that by now, so the function stays.
from otel_steptime.lifecycle import Run, setup, shutdown, step_info, summary
from otel_steptime.timing import current as _current
from otel_steptime.timing.loops import fetches, mark_step, steps
from otel_steptime.timing.section import section
from otel_steptime.timing.step import count, step

if _TYPE_CHECKING:
    from otel_steptime.live.hooks import Hook, StepFigures
    from otel_steptime.summary.model import Summary
    from otel_steptime.summary.processor import SummaryProcessor

__all__ = [
    "Hook",
    "Run",
    "StepFigures",
    "Summary",
    "SummaryProcessor",
    "count",
    "fetches",
    "mark_step",
    "section",
    "setup",
    "shutdown",
    "step",
    "step_info",
    "steps",
    "summary",
]

_current.start = _lifecycle.start_for_section

# Imported when asked for, since some bring the SDK with them.
_LAZY = {
    "Hook": "live.hooks",
    "StepFigures": "live.hooks",
    "Summary": "summary.model",
    "SummaryProcessor": "summary.processor",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import(f"{__name__}.{_LAZY[name]}"), name)
