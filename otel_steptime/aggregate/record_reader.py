"""Takes a run's ended spans, and aggregates those whose step and device times are known."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from otel_steptime._util.diagnostics import guard
from otel_steptime._util.process import process
from otel_steptime._util.threads import on_main_thread, on_own_thread
from otel_steptime.aggregate.device_times import count_ready
from otel_steptime.record.readings import OUR_DELAY
from otel_steptime.record.recorder import Recorder
from otel_steptime.record.span_record import SpanRecord

_AGGREGATING = guard("counting sections")
_MAY_HAVE_COLLECTED_NS = 20_000_000  # an aggregation takes this long only with a GC run
_NOTICEABLE_NS = 2_000_000


class Placer(Protocol):
    """Puts span records inside inferred steps, where the job marks no steps itself."""

    def release(self, records: list[SpanRecord], *, hurry: bool) -> list[SpanRecord]:
        """Return the new and held records whose steps are known by now, with those steps."""

    def unaggregated(self) -> Iterable[SpanRecord]: ...


class RecordReader:
    """Moves ended spans from the recorder through the placer to `add_records`.

    Any thread may read, one at a time. The callbacks in `before` run ahead of each read.
    """

    def __init__(
        self,
        recorder: Recorder,
        placer: Placer,
        add_records: Callable[[list[SpanRecord]], None],
        before: Sequence[Callable[[], None]],
    ) -> None:
        self.reads = 0
        self.lost_records = False
        self._recorder = recorder
        self._placer = placer
        self._add_records = add_records
        self._before = before
        self._placed: list[SpanRecord] = []
        self._lock = threading.RLock()
        self._reading_thread: int | None = None  # the thread that is inside `_read`
        self._deferred: Callable[[], None] | None = None

    def defer_if_reading(self, callback: Callable[[], None]) -> bool:
        """If this thread was interrupted in an aggregation, return true and call back after it."""
        if self._reading_thread == threading.get_ident():
            self._deferred = callback
        return self._deferred is callback

    def _run_deferred(self) -> None:
        if self._deferred and self._reading_thread != threading.get_ident() and on_main_thread():
            callback, self._deferred = self._deferred, None
            callback()

    def flush(self) -> None:
        """Aggregate what is ready, without waiting for the device or another thread's flush."""
        try:  # it covers `acquire`, since a signal handler may raise as soon as that returns
            if self._lock.acquire(blocking=False):
                self._read()
        finally:
            try:
                self._lock.release()
            except RuntimeError:
                pass  # another thread has the lock
            else:
                self._run_deferred()

    @contextmanager
    def settled(
        self, wait_s: float = 0.0, *, hurry: bool = False, final: bool = False
    ) -> Iterator[None]:
        """Aggregate all that can be, and keep the totals from changing inside the `with` block.

        It waits up to `wait_s` for the device. `hurry` is passed to the placer. With `final`,
        records that the device has still not reached get the host's times.
        """
        try:
            with self._lock:
                if final:
                    with guard("reading the device"):
                        self._read(wait_s)
                self._read(0.0 if final else wait_s, hurry=hurry, give_up=final)
                yield
        finally:
            self._run_deferred()

    def _read(self, wait_s: float = 0.0, *, hurry: bool = False, give_up: bool = False) -> None:
        """Aggregate one batch. An exception from a signal handler loses at most that batch."""
        if self._reading_thread:  # a signal handler or a finalizer has interrupted this very thread
            return
        recorder, began_ns = self._recorder, time.thread_time_ns()
        try:
            self._reading_thread = threading.get_ident()
            self.reads += 1
            if recorder.device_timer is not None and not give_up:
                recorder.device_timer.poll(wait_s)
            recorder.readings.catch_up(recorder.clock())
            for prepare in self._before:
                prepare()
            # Undone below, unless interrupted.
            lost_before, self.lost_records = self.lost_records, True
            with _AGGREGATING:
                self._placed += self._placer.release(self._take_ended_spans(), hurry=hurry)
            count = count_ready(self._placed, wait_s, give_up=give_up)
            ready, self._placed = self._placed[:count], self._placed[count:]
            with _AGGREGATING:
                self._add_records(ready)
            self.lost_records = lost_before
            if not on_own_thread():  # our own threads' time is counted anyway
                self._count_cost(time.thread_time_ns() - began_ns)
        finally:
            self._reading_thread = None

    def _count_cost(self, spent_ns: int) -> None:
        """Book an aggregation as our overhead, and as a delay of the step if it was long."""
        recorder = self._recorder
        if spent_ns > _MAY_HAVE_COLLECTED_NS and recorder.real_clock:
            spent_ns -= self._gc_ns_in_last(spent_ns)
        process.add_own_cost(spent_ns)
        if spent_ns > _NOTICEABLE_NS and recorder.real_clock:
            now_ns = recorder.clock()
            recorder.readings.add(now_ns - spent_ns, now_ns, {OUR_DELAY: spent_ns})

    def _gc_ns_in_last(self, length_ns: int) -> int:
        """Return this thread's time in garbage collections in the last `length_ns`.

        That is not our cost: a collection walks the job's objects, and lands here only by chance.
        """
        now_ns = self._recorder.clock()
        for prepare in self._before:  # one of these records the latest collections
            prepare()
        found = self._recorder.readings.during([now_ns - length_ns, now_ns], threading.get_ident())
        return min(length_ns, round(found.get("gc_ns", 0)))

    def _take_ended_spans(self) -> list[SpanRecord]:
        ended_spans = self._recorder.ended_spans
        records = ended_spans[:]
        del ended_spans[: len(records)]
        for section in list(self._recorder.open):
            if section.parent is not None and section.parent.end_ns is not None:
                section.parent.outlived = True
        return records

    def unaggregated(self) -> list[SpanRecord]:
        """Return the records that are open, or that wait for their step or for the device."""
        return [*self._recorder.open, *self._placer.unaggregated(), *self._placed]
