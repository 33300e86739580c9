"""Turns the events of one stream into times on the host's clock."""

from __future__ import annotations

from collections import deque
from typing import Any

from otel_steptime.timing.device import Boundary, Clock, Device

# Elapsed time is a 32-bit float of milliseconds: within a second it is good to 0.06 µs.
_ANCHOR_MS = 1000.0


class Timeline:
    """Reads a stream's events in order, and never waits for one.

    Durations come from the device's clock alone. To place them on the host's clock without a
    sync, we keep the offset between the two within what is certain: an event is reached after
    it was queued, and before it is seen finished.
    """

    def __init__(self, device: Device, stream: Any, clock: Clock) -> None:
        self.stream = stream
        self.pending: deque[Boundary] = deque()
        self._device = device
        self._clock = clock
        self._pool: list[Any] = []
        self._anchor: Any = None
        self._anchor_ns = 0
        self._estimate = 0
        self._offset = 0
        self._last_ns = 0

    def record(self, boundary: Boundary) -> None:
        event = self._pool.pop() if self._pool else None
        boundary.event = self._device.record(self.stream, event)
        boundary.timeline = self
        self.pending.append(boundary)

    def poll(self) -> None:
        while self.pending and self._device.finished(self.pending[0].event):
            self._read(self.pending.popleft())

    def _read(self, boundary: Boundary) -> None:
        event = boundary.event
        if self._anchor is None:
            self._anchor, now = event, 0
            self._estimate = self._offset = boundary.host_ns
        else:
            elapsed = self._device.elapsed_ms(self._anchor, event)
            now = self._anchor_ns + round(elapsed * 1e6)
            if elapsed > _ANCHOR_MS:
                event, self._anchor, self._anchor_ns = self._anchor, event, now
            self._pool.append(event)
        self._estimate = min(max(self._estimate, boundary.host_ns - now), self._clock() - now)
        if boundary.realign:  # only between steps, so that children stay inside their parents
            self._offset = max(self._estimate, self._offset - (now - self._last_ns))
        self._last_ns = boundary.device_ns = now
        boundary.time_ns = now + self._offset
        boundary.lag_ns = now + self._estimate - boundary.host_ns
        boundary.event = None
