"""One run's dealings with MFU: counting FLOPs, and finding the peak to set them against."""

from __future__ import annotations

from collections.abc import Callable

from otel_steptime.flops.counter import FlopCounter
from otel_steptime.flops.precision import Precision
from otel_steptime.record.recorder import Recorder
from otel_steptime.settings import Settings
from otel_steptime.stats.peaks import peak_flops
from otel_steptime.stats.totals import Totals


class Mfu:
    def __init__(self, settings: Settings, device_name: Callable[[], str | None]) -> None:
        self._given = settings.peak_flops
        self._device_name = device_name
        self._precision = Precision()
        self.counter = FlopCounter(self._precision) if settings.count_flops else None

    def attach(self, recorder: Recorder, may_look: Callable[[], bool]) -> None:
        """`may_look` says whether the job counts FLOPs itself, and compiles nothing."""
        if self.counter:
            recorder.step_watchers.append(self.counter.before_step)
            recorder.on_batch = self.counter.see_batch
        if self._given is None:
            self._precision.wanted = lambda: (
                bool(peak_flops(self._device_name(), "bf16")) and may_look()
            )
            recorder.step_watchers.append(self._precision.before_step)
            recorder.on_new_model = self._precision.note_autocast

    def peak(self) -> float | None:
        return self._given or peak_flops(self._device_name(), self._precision.name)

    def describe(self, totals: Totals) -> None:
        if self.counter and self.counter.unknown:
            names = ", ".join(self.counter.unknown)
            totals.notes.append(f"The FLOPs are a lower bound: there is no formula for {names}.")
        if not any(x.units["flops"].work for x in totals.loops if "flops" in x.units):
            if self.counter and totals.finished and totals.loops:
                totals.notes.append("count_flops found no matrix product in a whole step.")
            return
        totals.peak_flops, name = self.peak(), self._device_name() or totals.device
        totals.precision = None if self._given else self._precision.name
        if totals.peak_flops is None:
            what = (
                f"{name} in {totals.precision or 'this precision'}"
                if peak_flops(name, "bf16")
                else name
            )
            totals.notes.append(
                f"No MFU, since the peak of {what} is unknown: set peak_flops (--peak-flops)."
            )

    def stop(self) -> None:
        self._precision.stop()
