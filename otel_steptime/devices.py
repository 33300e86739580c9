"""One run's dealings with the accelerator: timing it, its memory, and what the report says."""

from __future__ import annotations

from otel_steptime import torch_state
from otel_steptime.diagnostics import guard, on_own_thread
from otel_steptime.record.cuda import CudaDevice
from otel_steptime.record.cuda_memory import MemoryProbe
from otel_steptime.record.device import Clock, Device
from otel_steptime.record.device_timer import DeviceTimer
from otel_steptime.record.syncs import SyncFinder
from otel_steptime.settings import Settings
from otel_steptime.stats.totals import Sync, Totals


class Devices:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._timing = settings.timing
        device = settings.device
        self._cuda = None if isinstance(device, str | Device) else CudaDevice(device)
        device = self._cuda or device
        timed = settings.timing != "host" and not isinstance(device, str)
        self.timer = DeviceTimer(device, clock, sync=settings.timing == "sync") if timed else None
        self.memory = MemoryProbe(self._cuda, clock) if self._cuda else None
        self.syncs = SyncFinder(settings.warmup_steps) if settings.find_syncs else None

    def name(self) -> str | None:
        return self._cuda.name if self._cuda else None

    def describe(self, totals: Totals) -> None:
        totals.timing = self.timer.mode if self.timer else "host"
        if self.memory and not on_own_thread():
            with guard("reading the device's memory"):
                self.memory.ask()
        cuda, other = self._cuda, torch_state.other_accelerator()
        if cuda and cuda.index is not None:
            totals.device, totals.device_name = f"cuda:{cuda.index}", cuda.name
            totals.peak_memory_bytes = self.memory.peak_bytes if self.memory else None
            if others := ", ".join(f"cuda:{i}" for i in sorted(cuda.used - {cuda.index})):
                totals.notes.append(
                    f"Only {totals.device} is timed. This process also works on {others}, which is "
                    "not. Choose with device=."
                )
                for part in (part for loop in totals.loops for part in loop.parts):
                    part.starved_ns = 0  # it may be waiting for another device, and not the host
        elif totals.timing == "host":
            totals.device = other or "cpu"
        if other and totals.timing == "host":
            totals.notes.append(
                f"These are the host's times: only CUDA devices can be timed. Work on {other} "
                "shows in whichever section waits for it. The mean step time is right."
            )
        elif self._timing in ("events", "sync") and totals.timing == "host":
            totals.notes.append(
                f"timing={self._timing!r} was asked for, but no section ran while the "
                "job used the CUDA device: these are the host's times."
            )
        elif cuda and cuda.used and cuda.index is None:
            totals.notes.append(
                "The job does not use the device named: these are the host's times."
            )
        if self.syncs and self.syncs.problem is None:
            totals.syncs = [Sync(*found) for found in self.syncs.found()]
        elif self.syncs and totals.finished:
            totals.notes.append(f"find_syncs found nothing, because {self.syncs.problem}.")

    def release(self) -> None:
        """At the run's end. An event left as garbage would abort a forked child that frees it."""
        if not on_own_thread():
            with guard("letting go of the device"):
                if self.timer:
                    self.timer.release()
                if self.syncs:
                    self.syncs.stop()
