"""Does a run's disk writes on a thread of their own, since a network file system can hang."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from otel_steptime.diagnostics import OwnThread, guard, warn

_WHAT = "writing the run folder"


class Writer:
    """Each write outdates the one before, so only the latest waits its turn."""

    def __init__(self) -> None:
        self._next: Callable[[], None] | None = None
        self._busy_since: float | None = None
        self._stopping = False
        self._changed = threading.Condition()
        self.hurried = threading.Event()
        # Now, because no thread can be started at exit.
        OwnThread("folder", self._work, self.hurried).start()

    def submit(self, write: Callable[[], None]) -> None:
        with self._changed:
            self._next = write
            if self._busy_since is None:
                self._busy_since = time.monotonic()
            self._changed.notify_all()

    def flush(self, patience_s: float) -> bool:
        """Wait for the writes. False once one of them has taken `patience_s`."""
        with self._changed:
            while self._busy_since is not None:
                left = self._busy_since + patience_s - time.monotonic()
                if left <= 0:
                    warn(
                        "the run folder's disk does not answer: its files may be out of date.",
                        key=_WHAT,
                    )
                    return False
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
        return True

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._next or self._stopping)
                write, self._next = self._next, None
            if write is None:
                return
            with guard(_WHAT):
                write()
            with self._changed:
                self._busy_since = None if self._next is None else time.monotonic()
                self._changed.notify_all()
