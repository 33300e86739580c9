"""Tracks the job's memory, and warns of a leak while there is still time to act."""

from __future__ import annotations

import dataclasses
import time
from bisect import bisect_right
from collections import deque

from otel_steptime._util import budget, console, launcher
from otel_steptime._util.diagnostics import guard, ignoring, prefix
from otel_steptime._util.masking import printable
from otel_steptime._util.tasks import Task
from otel_steptime._util.thread_stats import OpenFile
from otel_steptime.aggregate.batch import SpanBatch
from otel_steptime.aggregate.monitor import Monitor, RunContext
from otel_steptime.aggregate.totals import MemoryReading, MemoryTotals, Totals
from otel_steptime.monitors import memory_usage
from otel_steptime.monitors.accelerator import AcceleratorMonitor
from otel_steptime.monitors.memory_scans import VariableScans
from otel_steptime.report.rule_memory_growth import (
    LEAST_POINTS,
    URGENT_S,
    growths,
    memory_growth,
    message_of,
)

# The gap between two readings is a share of the run's age, within these bounds.
_SHORTEST_S, _LONGEST_S, _PER_AGE = 0.1, 5.0, 1 / 20
_WORKERS_SHORTEST_S = 0.25
_ROOM_EVERY_S, _AMPLE_ROOM_EVERY_S = 4.0, 30.0
_MAX_POINTS, _MAX_WORKERS = 128, 64
_RISE_BYTES = 8 << 20  # memory must rise by this much before the job's variables are scanned
_SURE_AFTER_S, _SOON_S, _NEARLY_FULL = 20, 120, 0.8


class MemoryMonitor(Monitor):
    """Reads the memory in the background, often at first, and keeps a bounded history by step.

    While memory is rising, it also scans the job's variables between steps, to name those that
    grow.
    """

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self.latest: MemoryTotals | None = None
        self._task: Task | None = None
        self._status = OpenFile(memory_usage.STATUS_FILE)
        self._began_ns = run.recorder.clock()
        # Readings whose step is not yet known, each with its time.
        self._unplaced: deque[tuple[int, MemoryReading]] = deque(maxlen=_MAX_POINTS)
        self._history: list[MemoryReading] = []
        self._gap_s = 0.0  # the least time between two points of the history
        self._workers: dict[int, int] = {}  # each DataLoader worker's pid, by its number
        self._loop: str | None = None
        self._steps = self._steps_at_last_check = 0
        self._scans = VariableScans()
        self._next_look = 0.0  # the earliest `time.monotonic()` for another scan
        self._level_at_scan = 0  # bytes in use then, so that a single jump causes only one scan
        self._has_warned = False
        self._limit_bytes = 0
        self._most_bytes = 0  # the limit, less what other jobs use
        self._room_due_s = self._workers_due_s = 0.0
        self._workers_bytes: int | None = None  # at their latest reading
        self._allowance = budget.Allowance(budget.MEMORY_READINGS, run.settings.max_overhead, 0.15)

    @classmethod
    def is_enabled(cls, run: RunContext) -> bool:
        return run.recorder.real_clock

    def start(self) -> None:
        self._task = Task(self._read, _SHORTEST_S)

    def stop(self) -> None:
        if self._task:
            self._task.close()
        self._status.close()

    def _read(self) -> None:
        now_ns = self.run.recorder.clock()
        age_s = (now_ns - self._began_ns) / 1e9
        if self._task is None or self._task.last_round:
            return
        self._task.every_s = min(_LONGEST_S, max(_SHORTEST_S, age_s * _PER_AGE))
        with guard("reading the memory"), ignoring(OSError):
            latest = self._take_reading(now_ns)
            if latest.room_bytes < latest.limit_bytes * (1 - _NEARLY_FULL):
                self._task.every_s = min(self._task.every_s, 1.0)
                self.run.save_soon()  # so that a killed job's report shows it
            self._warn_if_due()

    def _take_reading(self, now_ns: int) -> MemoryTotals:
        age_s = (now_ns - self._began_ns) / 1e9
        host, reserved = memory_usage.own_bytes(self._status)
        workers, theirs = self._read_workers(age_s)
        limit, room = self._limit_and_room(host + (self._workers_bytes or 0), age_s)
        accelerator = self.run.find(AcceleratorMonitor)
        device, device_room = accelerator.memory_in_use() if accelerator else (None, None)
        point = MemoryReading(0, age_s, host, workers, device, reserved, theirs)
        self._unplaced.append((now_ns, point))
        self.latest = MemoryTotals(
            host, self._workers_bytes, limit, room, device_room, self._ranks()
        )
        return self.latest

    def _ranks(self) -> int:
        return launcher.ranks_sharing_memory(self.run.identity().world_size)

    def _read_workers(self, age_s: float) -> tuple[int, int] | tuple[None, None]:
        """Return the workers' used and reserved bytes, if a reading is due.

        This costs up to a thousand times as much as reading the job's own memory, so it is rarer.
        """
        if not self._workers or age_s < self._workers_due_s or self._allowance.wait_s():
            return None, None
        with self._allowance.spending():
            found = memory_usage.workers_bytes([pid for _, pid in sorted(self._workers.items())])
        gap_s = self._allowance.even_gap_s(LEAST_POINTS)  # the readings that a finding needs
        self._workers_due_s = age_s + max(_WORKERS_SHORTEST_S, age_s * _PER_AGE, gap_s)
        self._workers_bytes = found[0]
        return found

    def _limit_and_room(self, used_bytes: int, age_s: float) -> tuple[int, int]:
        """Return the memory limit, and how many bytes are left below it.

        Asking the system costs as much as seven readings, so in between the room follows our use.
        """
        if age_s >= self._room_due_s:
            self._limit_bytes, room = memory_usage.limit_and_room(used_bytes, self._ranks())
            every_s = _AMPLE_ROOM_EVERY_S if room > self._limit_bytes / 2 else _ROOM_EVERY_S
            self._most_bytes = self._ranks() * used_bytes + room
            self._room_due_s = age_s + every_s
        return self._limit_bytes, max(0, self._most_bytes - self._ranks() * used_bytes)

    def _warn_if_due(self) -> None:
        """Print one warning if memory is growing so fast that it will soon run out."""
        if self._has_warned or (memory := self._figures()) is None:
            return
        for growth in growths(memory):
            left_s = growth.time_left_s
            is_sure = self._history[-1].at_s - self._history[0].at_s > _SURE_AFTER_S
            if (
                growth.is_sure
                and not growth.is_filling
                and left_s is not None
                and left_s < (URGENT_S if is_sure else _SOON_S)
            ):
                self._has_warned = True
                console.print_text(f"{prefix()} {printable(message_of(growth))}")
                return

    def on_batch(self, batch: SpanBatch) -> None:
        """Give each reading the number of the step in which it was taken."""
        for steps in batch.steps:
            if steps.node.in_overhead or self._loop not in (None, steps.loop):
                continue
            self._loop = steps.loop
            self._steps = steps.ids[-1].ordinal + 1
            if steps.work[0].begins_trial:  # a larger model is no leak
                self._history = []
                self._gap_s = 0.0
                self._scans = VariableScans()
            if steps.work[-1].batches:
                for work in steps.work[-_MAX_WORKERS:]:
                    for made in work.batches:
                        if made.worker is not None:
                            self._workers[made.worker] = made.loader.pid
            while self._unplaced and self._unplaced[0][0] <= steps.host_timestamps[-1]:
                at_ns, point = self._unplaced.popleft()
                at = min(bisect_right(steps.host_timestamps, at_ns) // 2, len(steps.ids) - 1)
                if not steps.warmup and steps.ids[at].ordinal:  # step 0 gets those of the setup
                    self._keep(dataclasses.replace(point, step=steps.ids[at].ordinal))

    def _keep(self, point: MemoryReading) -> None:
        """Add a reading to the history, and drop every other point whenever that is full."""
        is_soon = self._history and point.at_s - self._history[-1].at_s < self._gap_s
        if is_soon and point.workers_bytes is None:
            return
        self._history = [*self._history, point]
        if len(self._history) > _MAX_POINTS:
            self._history = self._history[::2]
            self._gap_s = (point.at_s - self._history[0].at_s) / len(self._history)

    def between_steps(self) -> None:
        """Scan the job's variables if memory has risen over the later half of the history."""
        history = self._history
        now = time.monotonic()
        # The first steps are aggregated only now and then, and until then their count lags.
        is_current = self._steps > self._steps_at_last_check
        self._steps_at_last_check = self._steps
        if len(history) < 2 or now < self._next_look or not is_current:
            return
        first, last = history[len(history) // 2 - 1], history[-1]
        rises = (
            last.host_bytes - first.host_bytes,
            (last.device_bytes or 0) - (first.device_bytes or 0),
        )
        level = last.host_bytes + (last.device_bytes or 0)
        if max(rises) > _RISE_BYTES and abs(level - self._level_at_scan) > _RISE_BYTES / 32:
            self._next_look = now + max(0.5, last.at_s / 8)
            self._level_at_scan = level
            self._scans.scan(self._steps)

    def _figures(self) -> MemoryTotals | None:
        latest = self.latest
        return latest and dataclasses.replace(
            latest, history=self._history, holders=self._scans.growing
        )

    def on_snapshot(self, totals: Totals) -> None:
        if self.latest is None and totals.device_parts:  # it ran out of memory at once
            with ignoring(OSError):
                self._take_reading(self.run.recorder.clock())
        totals.memory = self._figures()
        if totals.identity.rank:  # only rank 0's history is saved
            totals.findings += memory_growth(totals)
