"""A section whose caller wants its duration at once, and will wait for the device to get it."""

from __future__ import annotations

import time
from typing import TypeVar

from otel_steptime.timing.device_timer import apply_times
from otel_steptime.timing.section import Section

S = TypeVar("S", bound="Stopwatch")


class Stopwatch(Section):
    _unrecorded_ns = 0

    def run(self: S) -> S:
        self._unrecorded_ns = time.perf_counter_ns()
        return self.begin()

    def read(self) -> float:
        """End it, and return its seconds. With no run, they are the host's."""
        if not self.is_recording():
            return (time.perf_counter_ns() - self._unrecorded_ns) / 1e9
        self.finish()
        timer = self._recorder.device_timer
        if timer is not None and (ended := self.noted().ended) is not None:
            if ended.event is not None:
                timer.device.synchronize()
                timer.poll()
            with self._recorder.settled():
                apply_times(self, self.noted())
        return self.duration_ns / 1e9


class NamedTimer(Stopwatch):
    """It never becomes the current section, so several may overlap."""

    _becomes_current = False

    def _running_inside(self) -> None:
        return None
