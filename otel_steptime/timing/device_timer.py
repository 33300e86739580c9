"""Decides, boundary by boundary, whether the device or the host gives the time."""

from __future__ import annotations

import threading

from otel_steptime.diagnostics import OwnThread
from otel_steptime.timing.device import Boundary, Clock, Device
from otel_steptime.timing.record import Notes, Record
from otel_steptime.timing.timeline import Timeline

MAX_PENDING_EVENTS = 4096
_STARVED_NS = 50_000

OTHER_THREAD = "another thread"
OTHER_STREAM = "another stream"
CAPTURE = "graph capture"
POOL_FULL = "event pool full"
UNFINISHED = "events unfinished"


class DeviceTimer:
    """Times the device from one thread: the first to use it, until a loop runs on another."""

    def __init__(self, device: Device, clock: Clock, *, sync: bool) -> None:
        self.device = device
        self.used = False
        self._clock = clock
        self._sync = sync
        self._owner: threading.Thread | None = None
        self._owner_steps = False
        self._timelines: list[Timeline] = []
        self._timeline: Timeline | None = None

    @property
    def mode(self) -> str:
        return "host" if not self.used else "sync" if self._sync else "events"

    def begin(self, *, outermost: bool, step: bool) -> Boundary:
        """`outermost` is true of a top-level section, and of a step that is in no other."""
        boundary = Boundary(self._clock())
        if not self.device.in_use():
            return boundary
        if not self._claim(step):
            boundary.fallback = OTHER_THREAD
        elif self.device.capturing():
            boundary.fallback = CAPTURE
        elif (stream := self.device.stream(choose=outermost)) is not None:
            self.used = True
            if self._sync:
                self._synchronize(boundary)
            else:
                self._queue_start(boundary, stream, outermost=outermost, step=step)
        return boundary

    def _queue_start(self, boundary: Boundary, stream: object, outermost: bool, step: bool) -> None:
        # A loop moves the timing to its own stream. A mere section does so only before any loop.
        if self._timeline is None or (outermost and (step or not self._owner_steps)):
            self._timeline = self._timeline_of(stream)
        timeline = self._timeline
        if timeline.stream != stream:
            boundary.fallback = OTHER_STREAM
            return
        if len(timeline.pending) >= MAX_PENDING_EVENTS:
            timeline.poll()
        if len(timeline.pending) >= MAX_PENDING_EVENTS:
            boundary.fallback = POOL_FULL
        else:
            boundary.realign = outermost
            timeline.record(boundary)

    def end(self, began: Boundary | None) -> Boundary:
        if began is None or (began.timeline is None and began.fallback is None):
            return self.begin(outermost=False, step=False)  # the device came into use meanwhile
        boundary = Boundary(self._clock(), began.fallback)
        if boundary.fallback:
            return boundary
        if threading.current_thread() is not self._owner:
            boundary.fallback = OTHER_THREAD
        elif self.device.capturing():
            boundary.fallback = CAPTURE
        elif self._sync:
            self._synchronize(boundary)
        else:
            began.timeline.record(boundary)
        return boundary

    def poll(self, wait_s: float = 0.0) -> None:
        """Read the finished events, if this thread may."""
        if not self._timelines or not self._claim(step=False) or self.device.capturing():
            return
        for timeline in self._timelines:
            if wait_s and timeline.pending:
                self.device.wait(timeline.pending[-1].event, wait_s)
            timeline.poll()

    def _claim(self, step: bool) -> bool:
        thread = threading.current_thread()
        if thread is not self._owner:
            if isinstance(thread, OwnThread):
                return False
            if self._owner and self._owner.is_alive() and (self._owner_steps or not step):
                return False
            self._owner, self._owner_steps = thread, False
        self._owner_steps |= step
        return True

    def _timeline_of(self, stream: object) -> Timeline:
        for timeline in self._timelines:
            if timeline.stream == stream:
                return timeline
        self._timelines.append(Timeline(self.device, stream, self._clock))
        return self._timelines[-1]

    def _synchronize(self, boundary: Boundary) -> None:
        self.device.synchronize()
        boundary.device_ns = boundary.time_ns = boundary.resumed_ns = self._clock()
        boundary.lag_ns = boundary.time_ns - boundary.host_ns
        boundary.timeline = self


def is_pending(notes: Notes) -> bool:
    return any(edge is not None and edge.event is not None for edge in (notes.began, notes.ended))


def apply_times(record: Record, notes: Notes) -> None:
    """Give `record` its final times: the device's where its boundaries were read."""
    began, ended = notes.began, notes.ended
    if ended is None:
        return
    if began is not None:
        record.start_ns = began.resumed_ns
    notes.host_ns = ended.host_ns - record.start_ns
    notes.fallback = (
        UNFINISHED if is_pending(notes) else ended.fallback or (began.fallback if began else None)
    )
    if notes.fallback or ended.device_ns is None:
        pass
    elif began is None or began.device_ns is None or began.timeline is not ended.timeline:
        record.end_ns = max(ended.time_ns, record.start_ns)
    else:
        notes.device_ns = ended.device_ns - began.device_ns
        record.start_ns = began.time_ns
        record.end_ns = began.time_ns + notes.device_ns
        slack = max(_STARVED_NS, notes.device_ns // 20)
        notes.device_starved = max(began.lag_ns, ended.lag_ns) < slack
    notes.began = notes.ended = None
