"""Queues whole traces, and sends them to one destination in the background.

The SDK's batch processor would drop single spans from a trace without counting them, and can hold
up an exit for 30 s.
"""

from __future__ import annotations

import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from otel_steptime._util.diagnostics import guard, warn
from otel_steptime._util.tasks import Scheduler, Task
from otel_steptime.aggregate.totals import ExportCounts
from otel_steptime.export.delivery import Delivery
from otel_steptime.export.destinations import Destination
from otel_steptime.export.pending_trace import Batching, PendingTrace

_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 15.0
_QUIET_OUTAGE_S = 10.0  # A shorter outage is not worth a warning.
_jitter = random.SystemRandom()  # Jitter keeps many ranks from all retrying at once.


@dataclass
class _TraceBatch:
    """Holds the spans of traces that are sent together. It is kept and retried during an outage."""

    delivery: Delivery
    size: int  # The number of spans, without those that the sampler has left out.
    in_counts: bool
    refused_before: int  # How many spans the queue had refused when this batch was first tried.
    began_at: float
    pause_s: float = _FIRST_PAUSE_S


class ExportQueue:
    """Holds a bounded number of spans for one destination, and counts what becomes of each."""

    def __init__(self, destination: Destination, batching: Batching) -> None:
        self.destination = destination
        self._batching = batching
        self._queue: deque[PendingTrace] = deque()
        self._final: ExportCounts | None = None  # The counts as `close` has frozen them.
        self._last_success = 0.0
        self._not_before = 0.0  # The earliest time for a retry that the collector allows.
        self._failed_at = 0.0  # The time of the latest failed attempt.
        self._pause_s = 0.0  # How long to wait after that attempt.
        self._trouble = ""  # The latest reason for a loss or a retry.
        # Each count of spans has one writer: the aggregator for the first two, and our task for
        # the rest.
        self._queued = self._refused = 0
        self._taken = self._sent = self._failed = self._unsampled = 0
        self._batch: _TraceBatch | None = None  # The batch that is being sent.
        self._last_offered: PendingTrace | None = None
        if destination.is_local:
            self._task = Task(self._work, batching.delay_s, blocks=True)
        else:
            self._task = Task(self._work, batching.delay_s, scheduler=Scheduler())

    def _has_room(self, pending_trace: PendingTrace) -> bool:
        """Return whether the trace fits. Failures get extra room, as one may be the job's last."""
        room = self._batching.queue_spans * (1.25 if pending_trace.trace.always_export else 1)
        return not self._queue or self._queued - self._taken + pending_trace.size <= room

    @property
    def is_crowded(self) -> bool:
        return self._queued - self._taken > self._batching.queue_spans / 2

    def offer(self, pending_trace: PendingTrace, *, is_promised: bool) -> bool:
        """Queue the trace, or count its spans as dropped. Return whether this call queued it.

        A promised trace is queued even if it does not fit. Repeating an offer does nothing.
        """
        if pending_trace is self._last_offered:
            return False
        size = pending_trace.size if pending_trace.in_counts else 0
        is_accepted = is_promised or self._has_room(pending_trace)
        self._last_offered = pending_trace
        if not is_accepted:
            self._refused += size
            return False
        self._queued += size
        self._queue.append(pending_trace)
        waiting = self._queued - self._taken
        self._task.is_behind = waiting > self._batching.queue_spans / 4
        if waiting >= self._batching.batch_spans or not pending_trace.in_counts:
            self._task.wake()
        return True

    def _work(self) -> None:
        """Send the traces that are queued now, unless a retry has to wait.

        Traces that arrive meanwhile wait for the next round, since a request costs as much as 30
        spans.
        """
        task = self._task
        due = len(self._queue)
        while self._final is None and self.destination.is_ready():
            if self._batch is None:
                if not self._queue or (due <= 0 and not task.is_hurried):
                    break
                due -= self._take_batch()
            elif (wait_s := self._wait_s()) <= 0:
                self._send(self._batch)
            elif task.last_round:
                time.sleep(min(wait_s, _FIRST_PAUSE_S))
            else:
                break
        task.every_s = _FIRST_PAUSE_S if self._batch else self._batching.delay_s
        if task.last_round:
            with guard(f"closing the export to {self.destination.name}"):
                self.destination.close()

    def _take_batch(self) -> int:
        """Make the next batch from the oldest traces, and return how many traces it took."""
        pending_traces = [self._queue.popleft()]
        in_counts = pending_traces[0].in_counts
        size = pending_traces[0].size
        while self._queue and self._queue[0].in_counts == in_counts:
            if size + self._queue[0].size > self._batching.batch_spans:
                break
            pending_traces.append(self._queue.popleft())
            size += pending_traces[-1].size
        if in_counts:
            self._taken += size
        with guard(f"the export to {self.destination.name}"):
            delivery, unsampled = self.destination.prepare(pending_traces)
            if in_counts:
                self._unsampled += unsampled
            now = time.monotonic()
            self._batch = _TraceBatch(delivery, size - unsampled, in_counts, self._refused, now)
            if unsampled == size:
                self._last_success = now
        if self._batch is None and in_counts:
            self._failed += size
        return len(pending_traces)

    def _wait_s(self) -> float:
        """Return how long to wait before the next attempt. It is due if this is not positive."""
        pause_s = min(self._pause_s, _FIRST_PAUSE_S / 2) if self._task.is_hurried else self._pause_s
        return max(self._failed_at + pause_s, self._not_before) - time.monotonic()

    def _send(self, batch: _TraceBatch) -> None:
        """Try the batch once. In an outage it is given up if newer traces are being refused."""

        def on_sent(spans: int) -> None:
            if batch.in_counts:
                self._sent += spans
            self._last_success = time.monotonic()

        result = None
        with guard(f"the export to {self.destination.name}"):
            result = batch.delivery.attempt(on_sent)
        self._trouble = result.reason if result else batch.delivery.loss
        must_make_room = self._refused > batch.refused_before and not self._task.is_hurried
        if result is None or must_make_room:
            lost = batch.size - batch.delivery.sent
            self._batch = None
            if batch.in_counts:
                self._failed += lost
            if lost and self._final is None:  # Otherwise `close` has warned already.
                self._warn()
        if result is not None:
            self._plan_retry(batch, result.retry_after_s)

    def _plan_retry(self, batch: _TraceBatch, asked_s: float) -> None:
        """Back off exponentially, and for at least the `asked_s` that the collector asked for."""
        now = time.monotonic()
        self._not_before = now + asked_s
        self._failed_at = now
        self._pause_s = batch.pause_s * _jitter.uniform(0.5, 1)
        batch.pause_s = min(2 * batch.pause_s, _LONGEST_PAUSE_S)
        if not asked_s and now - batch.began_at > _QUIET_OUTAGE_S and self._final is None:
            self._warn("cannot be sent", "They are kept for as long as there is room")

    def _warn(
        self, what: str = "are being lost on the way", outlook: str = "The job goes on"
    ) -> None:
        name = self.destination.name
        trouble = self._trouble or "it does not take them fast enough"
        warn(
            f"spans {what} to {name}: {trouble}. {outlook}, and the summary is complete.",
            key=f"the export to {name}",
        )

    def hurry(self) -> None:
        """Send what is queued now, because the run is ending. The exit timeout starts here."""
        if not self._task.is_hurried:
            self._last_success = time.monotonic()
            self._task.hurry()

    def drain(self, until: float) -> None:
        """Send what is queued now, and wait for it until `time.monotonic()` reaches `until`."""
        while (self._queue or self._batch or self._task.began_at) and time.monotonic() < until:
            self._task.is_behind = True
            if self._queue:
                self._task.wake()
            if self._task.wait(time.monotonic() + 0.005):
                return

    def begin_closing(self) -> None:
        """Tell the task to send what is left and then close the destination. Does not wait."""
        self.hurry()
        self._task.close()

    def close(self, patience_s: float, deadline: Callable[[], float]) -> None:
        """Wait for the task to end, and count the spans that are still unsent as dropped.

        The wait lasts as long as each batch is accepted within `patience_s` of the one before, but
        never past `deadline()`.
        """
        began = time.monotonic()
        while not self._task.wait(0):
            waiting_since = self._last_success
            if self._queued == self._sent + self._failed + self._unsampled:
                waiting_since = max(waiting_since, began)  # Only the exporter's shutdown is left.
            until = min(waiting_since + patience_s, deadline())
            if until <= max(time.monotonic(), self._not_before):
                break
            self._task.wait(min(until, time.monotonic() + 0.1))
        sent = self._sent
        dropped = self._queued + self._refused - sent - self._unsampled
        self._final = ExportCounts(sent, dropped, 0, 0, self.destination.name)
        if dropped:
            self._warn()

    def count(self, ended: int) -> ExportCounts:
        """Count how many of `ended` spans were sent, dropped, are pending or were not traced."""
        counts = self._final
        if counts is None:
            sent, failed = self._sent, self._failed  # The task may change them meanwhile.
            pending = self._queued - sent - failed - self._unsampled
            counts = ExportCounts(sent, failed + self._refused, 0, pending, self.destination.name)
        traced = counts.sent + counts.dropped + counts.pending
        return replace(counts, not_traced=max(0, ended - traced))
