"""How long Python's garbage collector holds up the job."""

from __future__ import annotations

import gc
import sys
import threading
import time

from otel_steptime.timing.device import Clock
from otel_steptime.timing.record import Record

_MANY_MODULES = 100
_NEARLY_DUE = 4  # young collections: about what our first export brings on
_modules_collected = 0


def collect_if_nearly_due() -> None:
    """Have the full collection that imports have made due run now, and not in a step.

    A steady job may never set it off. Our first export would, for a quarter of a second.
    """
    global _modules_collected
    young, _, old = gc.get_threshold()
    imported = len(sys.modules) - _modules_collected >= _MANY_MODULES
    if imported and gc.isenabled() and young and old and gc.get_count()[2] > old - _NEARLY_DUE:
        _modules_collected = len(sys.modules)
        gc.collect()


class CollectorWatch:
    def __init__(self, clock: Clock) -> None:
        self.total_ns = 0
        self._clock = clock
        self._began: tuple[int, int | None] | None = None

    def start(self) -> None:
        gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            on_main = threading.get_ident() == threading.main_thread().ident
            self._began = self._clock(), None if on_main else time.thread_time_ns()
        elif self._began is not None:  # else the run began in the middle of this collection
            (began_ns, cpu_ns), self._began = self._began, None
            spent = self._clock() - began_ns
            # Another thread holds up the job only while it runs: a finalizer there may wait.
            self.total_ns += spent if cpu_ns is None else min(spent, time.thread_time_ns() - cpu_ns)


def excuse(pause: Record, collected_ns: int) -> None:
    """Take the collections in a pause out of the steps that it pauses."""
    record = pause
    while record.parent is not record:
        record = record.parent
        if (notes := record.notes) is not None:
            if notes.step is not None:
                notes.step.gc_ns -= collected_ns
            if notes.pause:
                return
