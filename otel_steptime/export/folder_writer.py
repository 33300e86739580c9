"""Does a run's disk writes in the background, since a network file system can hang."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from otel_steptime._util.diagnostics import guard, warn
from otel_steptime._util.tasks import Task

_WHAT = "writing the run folder"
Write = Callable[[], None]


class FolderWriter:
    """Runs writes on a background task. A new write replaces a waiting one of the same name."""

    def __init__(self) -> None:
        self._next: dict[str, Callable[[], Write]] = {}
        self._busy = False
        self._writing_since = math.inf
        self._changed = threading.Condition()
        self._task = Task(self._work, blocks=True)
        self.hurry = self._task.hurry
        self.stop = self._task.close

    def submit(self, name: str, prepare: Callable[[], Write]) -> None:
        """Schedule a write. `prepare` builds the text and returns the function that writes it.

        The two are separate so that only the time of writing is blamed on the disk.
        """
        with self._changed:
            self._next[name] = prepare
            self._busy = True
        self._task.wake()

    def flush(self, patience_s: float) -> bool:
        """Wait for all writes.

        Returns False, with a warning, if one waits `patience_s` for the disk or for our thread.
        """
        running_at = time.monotonic()  # when our task was last seen at work
        with self._changed:
            while self._busy:
                now = time.monotonic()
                if self._task.began_at is not None:
                    running_at = now
                if now - self._writing_since > patience_s:
                    return _give_up("the run folder's disk does not answer")
                if now - running_at > patience_s:
                    return _give_up("our background thread is stuck, and cannot save the run")
                self._changed.wait(0.05)
        return True

    def _work(self) -> None:
        while self._next:
            with self._changed:
                prepare = self._next.pop(next(iter(self._next)))
            with guard(_WHAT):
                write = prepare()
                self._writing_since = time.monotonic()
                write()
            with self._changed:
                self._busy = bool(self._next)
                self._writing_since = math.inf
                self._changed.notify_all()


def _give_up(problem: str) -> bool:
    warn(f"{problem}: its files may be out of date.", key=_WHAT)
    return False
