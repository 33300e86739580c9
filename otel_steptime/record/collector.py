"""How long Python's garbage collector holds up the job."""

from __future__ import annotations

import gc
import sys
import threading
import time
from collections import deque
from functools import partial
from itertools import repeat
from threading import get_ident

from otel_steptime.process import process
from otel_steptime.record.device import Clock

_MAX_LOGGED = 16_384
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
    names = ("gc_ns",)

    def __init__(self, clock: Clock) -> None:
        self._total_ns = 0
        self._log: deque[tuple[str, int, int, int]] = deque(maxlen=_MAX_LOGGED)
        self._began: tuple[int, int] | None = None
        self._lock = threading.RLock()

        def logging(phase: str) -> property:
            readings = (iter(read, None) for read in (clock, time.thread_time_ns, get_ident))
            return property(partial(next, map(self._log.append, zip(repeat(phase), *readings))))

        # `callback(phase, info)` logs the moment, and runs no Python code. If it did, a signal that
        # came during the collection would be handled in it, and the handler's exception be lost.
        logger = type("Logger", (), {"start": logging("start"), "stop": logging("stop")})
        self._callback = partial(getattr, logger())

    def read(self) -> tuple[int]:
        if self._log:
            with self._lock:
                while self._log:
                    self._add(*self._log.popleft())
        return (self._total_ns,)

    def start(self) -> None:
        gc.callbacks.append(self._callback)

    def stop(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)

    def _add(self, phase: str, now_ns: int, cpu_ns: int, thread: int) -> None:
        began, self._began = self._began, (now_ns, cpu_ns) if phase == "start" else None
        if phase == "stop" and began is not None:  # else the run began in this collection
            spent = now_ns - began[0]
            # Another thread holds up the job only while it runs: a finalizer there may wait.
            on_main = thread == threading.main_thread().ident
            self._total_ns += spent if on_main else min(spent, cpu_ns - began[1])
