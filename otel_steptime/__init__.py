"""Tells you where your training time goes, as a summary and as OpenTelemetry spans."""

from importlib import import_module as _import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from otel_steptime.integrations.auto import instrument as instrument
    from otel_steptime.integrations.compile_log import compile_backend as compile_backend
    from otel_steptime.integrations.cost_model import fastest as fastest
    from otel_steptime.integrations.timers import MultiTimer as MultiTimer
    from otel_steptime.integrations.timers import Timer as Timer
    from otel_steptime.lifecycle import Run as Run
    from otel_steptime.lifecycle import setup as setup
    from otel_steptime.lifecycle import shutdown as shutdown
    from otel_steptime.lifecycle import step_info as step_info
    from otel_steptime.lifecycle import summary as summary
    from otel_steptime.live.hooks import Hook as Hook
    from otel_steptime.live.hooks import StepFigures as StepFigures
    from otel_steptime.summary.model import Summary as Summary
    from otel_steptime.summary.processor import SummaryProcessor as SummaryProcessor
    from otel_steptime.timing.loops import fetches as fetches
    from otel_steptime.timing.loops import mark_step as mark_step
    from otel_steptime.timing.loops import steps as steps
    from otel_steptime.timing.section import section as section
    from otel_steptime.timing.step import count as count
    from otel_steptime.timing.step import step as step
del TYPE_CHECKING

# A name is imported at its first use, so that a library which only may time pays nothing.
_HOMES = {
    "Hook": "live.hooks",
    "MultiTimer": "integrations.timers",
    "Run": "lifecycle",
    "StepFigures": "live.hooks",
    "Summary": "summary.model",
    "SummaryProcessor": "summary.processor",
    "Timer": "integrations.timers",
    "compile_backend": "integrations.compile_log",
    "count": "timing.step",
    "fastest": "integrations.cost_model",
    "fetches": "timing.loops",
    "instrument": "integrations.auto",
    "mark_step": "timing.loops",
    "section": "timing.section",
    "setup": "lifecycle",
    "shutdown": "lifecycle",
    "step": "timing.step",
    "step_info": "lifecycle",
    "steps": "timing.loops",
    "summary": "lifecycle",
}
__all__ = list(_HOMES)

# `summary` is a function, and also a subpackage. Python binds a subpackage's name only at its
# first import, so get that over with.
_import(f"{__name__}.summary")
del globals()["summary"]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _import(f"{__name__}.lifecycle")  # which lets the first section start a run
    value = globals()[name] = getattr(_import(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
