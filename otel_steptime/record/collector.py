"""How long Python's garbage collector holds up the job."""

from __future__ import annotations

import gc
import sys
import threading
import time

from otel_steptime.process import process
from otel_steptime.record.device import Clock

_MANY_MODULES = 100
_NEARLY_DUE = 4  # young collections: about what our first export brings on


def collect_if_nearly_due() -> None:
    """Have the full collection that imports have made due run now, and not in a step.

    A steady job may never set it off. Our first export would, for a quarter of a second.
    """
    young, _, old = gc.get_threshold()
    imported = len(sys.modules) - process.modules_at_collection >= _MANY_MODULES
    if imported and gc.isenabled() and young and old and gc.get_count()[2] > old - _NEARLY_DUE:
        process.modules_at_collection = len(sys.modules)
        gc.collect()


class CollectorProbe:
    name = "gc_ns"

    def __init__(self, clock: Clock) -> None:
        self._total_ns = 0
        self._clock = clock
        self._began: tuple[int, int | None] | None = None

    def read(self) -> int:
        return self._total_ns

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
            if cpu_ns is not None:
                spent = min(spent, time.thread_time_ns() - cpu_ns)
            self._total_ns += spent
