"""Every monitor of a run, in the order in which they are called."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from otel_steptime._util.diagnostics import guard
from otel_steptime.aggregate.json_data import to_plain_data
from otel_steptime.aggregate.monitor import Monitor, RunContext
from otel_steptime.aggregate.totals import Totals
from otel_steptime.instrumentation.communication import CommunicationMonitor
from otel_steptime.instrumentation.compiles import CompileMonitor
from otel_steptime.instrumentation.parallelism import ParallelismMonitor
from otel_steptime.instrumentation.sampling import SamplingMonitor
from otel_steptime.instrumentation.torch_hooks import WrapperCleanup
from otel_steptime.instrumentation.trials import TrialMonitor
from otel_steptime.monitors.accelerator import AcceleratorMonitor
from otel_steptime.monitors.cores import CoreMonitor
from otel_steptime.monitors.debug_log import DebugLogMonitor
from otel_steptime.monitors.device_memory import DeviceMemoryMonitor
from otel_steptime.monitors.environment import EnvironmentMonitor
from otel_steptime.monitors.garbage_collection import GcMonitor
from otel_steptime.monitors.gpu_health import GpuHealthMonitor
from otel_steptime.monitors.hooks import HookMonitor
from otel_steptime.monitors.lines import LineMonitor
from otel_steptime.monitors.loader_profile import LoaderProfileMonitor
from otel_steptime.monitors.memory import MemoryMonitor
from otel_steptime.monitors.memory_in_validation import ValidationMemoryMonitor
from otel_steptime.monitors.metrics import MetricsMonitor
from otel_steptime.monitors.mfu import MfuMonitor
from otel_steptime.monitors.operators import OperatorMonitor
from otel_steptime.monitors.overhead import OverheadMonitor
from otel_steptime.monitors.progress import ProgressMonitor
from otel_steptime.monitors.recent import RecentStepsMonitor
from otel_steptime.monitors.stall import StallMonitor
from otel_steptime.monitors.streams import SideStreamMonitor
from otel_steptime.monitors.suspension import SuspensionMonitor
from otel_steptime.monitors.system import SystemMonitor
from otel_steptime.monitors.trackers import TrackerMonitor
from otel_steptime.monitors.trainer import TrainerMonitor

MONITORS: list[type[Monitor]] = [
    GcMonitor,
    CompileMonitor,
    SystemMonitor,
    CoreMonitor,
    SuspensionMonitor,
    AcceleratorMonitor,
    DeviceMemoryMonitor,  # after AcceleratorMonitor, whose readings it uses
    SideStreamMonitor,
    EnvironmentMonitor,
    GpuHealthMonitor,
    MemoryMonitor,
    ValidationMemoryMonitor,
    CommunicationMonitor,
    ParallelismMonitor,
    TrialMonitor,
    LineMonitor,
    SamplingMonitor,  # after LineMonitor, which marks the steps that it has slowed down
    WrapperCleanup,
    LoaderProfileMonitor,
    OperatorMonitor,
    TrainerMonitor,
    MfuMonitor,
    OverheadMonitor,
    HookMonitor,
    ProgressMonitor,
    DebugLogMonitor,
    StallMonitor,
    RecentStepsMonitor,
    MetricsMonitor,
    TrackerMonitor,
]


class MonitorSet:
    """A run's monitors. It calls a method only on those that override it, and guards each call."""

    def __init__(self, context: RunContext) -> None:
        self._monitors = context.monitors
        for kind in MONITORS:  # one by one, so that each can find those before it
            if kind.is_enabled(context):
                self._monitors.append(kind(context))
        self._methods: dict[str, list[Callable[..., Any]]] = {}

    def each(self, method: Callable[..., Any]) -> list[Callable[..., Any]]:
        """Return the monitors' own versions of a method of `Monitor`."""
        name = method.__name__
        if name not in self._methods:
            self._methods[name] = [
                functools.partial(_guarded, getattr(each, name), _guard_of(each, name))
                for each in self._monitors
                if getattr(type(each), name) is not method
            ]
        return self._methods[name]

    def call(self, method: Callable[..., Any], *arguments: object) -> None:
        for each in self.each(method):
            each(*arguments)

    def add_to(self, totals: Totals) -> None:
        """Add every monitor's figures and findings to a snapshot."""
        for loop in totals.loops:
            for times in loop.distributions():
                times.settle()  # monitors read their counts and means
        self.call(Monitor.on_snapshot, totals)
        for monitor in self._monitors:
            with _guard_of(monitor, "figures"):
                if (figures := monitor.figures()) is not None:
                    totals.monitors[monitor.name] = to_plain_data(figures)
        for monitor in self._monitors:  # a finding may draw on another monitor's figures
            with _guard_of(monitor, "findings"):
                totals.findings += monitor.findings(totals)


def _guard_of(monitor: Monitor, method: str) -> guard:
    return guard(f"{type(monitor).__name__}.{method}")


def _guarded(method: Callable[..., Any], failure: guard, *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except Exception as error:
        return failure.caught(error)
