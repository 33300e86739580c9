"""A bounded queue of whole traces, and the thread that sends them to one destination.

The SDK's batch processor would drop single spans from a trace without counting them, and can hold
up an exit for 30 s.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from otel_steptime.diagnostics import OwnThread, guard, warn
from otel_steptime.stats.totals import Export

if TYPE_CHECKING:
    from otel_steptime.sinks.destinations import Destination
    from otel_steptime.sinks.spans import Parcel


@dataclass(frozen=True)
class Batching:
    queue_spans: int = 8192
    batch_spans: int = 512
    delay_s: float = 5.0


class Outbox:
    def __init__(self, destination: Destination, batching: Batching) -> None:
        self._destination = destination
        self._batching = batching
        self._queue: deque[Parcel] = deque()
        self._wake = threading.Event()
        self._closing = False
        self._final: tuple[int, int, int] | None = None
        self._last_success = 0.0
        # Each count has one writer: the first two the fold, the rest our thread.
        self._put = self._refused = 0
        self._taken = self._sent = self._failed = self._unsampled = 0
        self._thread = OwnThread("export", self._work)
        self._thread.start()  # now, because no thread can be started at exit

    def has_room(self, spans: int) -> bool:
        return not self._queue or self._put - self._taken + spans <= self._batching.queue_spans

    def put(self, parcel: Parcel) -> None:
        self._put += parcel.size * parcel.counted
        self._queue.append(parcel)
        if self._put - self._taken >= self._batching.batch_spans or not parcel.counted:
            self._wake.set()

    def refuse(self, parcel: Parcel) -> None:
        self._refused += parcel.size * parcel.counted

    def _work(self) -> None:
        while True:
            self._wake.wait(self._batching.delay_s)
            self._wake.clear()
            closing = self._closing
            while self._queue and self._final is None:
                self._send_batch()
            if closing:
                with guard(f"closing the export to {self._destination.name}"):
                    self._destination.close()
                return

    def _send_batch(self) -> None:
        parcels = [self._queue.popleft()]
        counted = parcels[0].counted
        size = parcels[0].size
        while counted and self._queue and self._queue[0].counted:
            if size + self._queue[0].size > self._batching.batch_spans:
                break
            parcels.append(self._queue.popleft())
            size += parcels[-1].size
        self._taken += size * counted
        sent = unsampled = 0
        with guard(f"the export to {self._destination.name}"):
            sent, unsampled = self._destination.send(parcels)
            if sent + unsampled < size:
                self._warn()
        if counted:
            self._sent += sent
            self._unsampled += unsampled
            self._failed += size - sent - unsampled
        if sent + unsampled == size:
            self._last_success = time.monotonic()

    def _warn(self) -> None:
        name = self._destination.name
        warn(
            f"spans are being lost on the way to {name}: {self._destination.trouble()}. "
            "The job goes on, and the summary is complete.",
            key=f"the export to {name}",
        )

    def begin_closing(self) -> None:
        self._closing = True
        self._last_success = time.monotonic()
        self._wake.set()

    def close(self, patience_s: float, deadline: Callable[[], float]) -> None:
        """Wait for as long as batches keep being taken, each within `patience_s` of the last."""
        while self._thread.is_alive():
            left = min(self._last_success + patience_s, deadline()) - time.monotonic()
            if left <= 0:
                break
            self._thread.join(min(left, 0.1))
        self._final = (self._sent, self._put + self._refused - self._sent - self._unsampled, 0)
        if self._final[1]:
            self._warn()

    def count(self, ended: int) -> Export:
        sent, failed = self._sent, self._failed
        pending = self._put - sent - failed - self._unsampled
        sent, dropped, pending = self._final or (sent, failed + self._refused, pending)
        not_traced = ended - sent - dropped - pending
        return Export(sent, dropped, not_traced, pending, self._destination.name)
