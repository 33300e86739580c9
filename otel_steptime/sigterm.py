"""Lets the run report before a SIGTERM kills the process, and changes nothing else about it.

A handler set with `signal.signal` would be seen by the job: Lightning, for one, calls the handler
that it finds, and others install theirs only where there is none. It also waits for a native call
to return. `faulthandler`'s handler is neither seen nor late: it writes to a pipe, which wakes our
thread. We step in only where the signal would kill the process. A job's own handler is left alone.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import select
import signal
import threading
import time
from collections.abc import Callable

from otel_steptime.diagnostics import OwnThread, guard

_MAIN_THREAD_TRIES = 20  # 10 ms apart
_MARGIN_S = 0.3

_PendingCall = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_call_on_main_thread = ctypes.PYFUNCTYPE(ctypes.c_int, _PendingCall, ctypes.c_void_p)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)


class SigtermGuard:
    """One a process. `report` ends the run, and `busy` says when it must not interrupt."""

    def __init__(self, report: Callable[[], None], busy: Callable[[], bool]) -> None:
        self._report = report
        self._busy = busy
        self._limit_s: float | None = None
        self.deadline: float | None = None  # once the signal has come: when the process dies
        self._ours: int | None = None  # the address of the native handler
        self._pipe: tuple[int, int] | None = None
        self._taken = threading.Event()
        self._pending_call = _PendingCall(self._on_main_thread)

    def arm(self, limit_s: float) -> None:
        if not hasattr(faulthandler, "register"):  # Windows has no SIGTERM to speak of
            return
        self._limit_s = max(limit_s, 1.0)
        if self._pipe is None:
            self._pipe = os.pipe()
            os.set_blocking(self._pipe[1], False)
            OwnThread("sigterm", self._watch).start()
        self.rearm()

    def rearm(self) -> None:
        """Step in if nobody handles the signal now, as after a job has removed its handler."""
        if self._limit_s is not None and self._pipe and not _get_handler(signal.SIGTERM):
            if self._ours:
                faulthandler.unregister(signal.SIGTERM)  # or it would think itself installed
            faulthandler.register(signal.SIGTERM, self._pipe[1], all_threads=False)
            self._ours = _get_handler(signal.SIGTERM)

    def step_aside(self) -> None:
        if self._ours and _get_handler(signal.SIGTERM) == self._ours:
            faulthandler.unregister(signal.SIGTERM)

    def disarm(self) -> None:
        """If the signal has come meanwhile, the process dies of it here."""
        self._limit_s = None
        self.step_aside()
        if self._pipe and self._signalled(0):
            os.kill(os.getpid(), signal.SIGTERM)
            # Still here: the first process of a container ignores it, as it would without us.
            self.deadline = None
            os.set_blocking(self._pipe[0], False)
            with contextlib.suppress(BlockingIOError):
                os.read(self._pipe[0], 1 << 16)

    def forget(self) -> None:
        """In a forked child, where the pipe is the parent's and the thread is gone."""
        for descriptor in self._pipe or ():
            os.close(descriptor)
        self._pipe = self._limit_s = self.deadline = None
        self._taken = threading.Event()

    def _signalled(self, timeout_ms: int | None) -> bool:
        assert self._pipe is not None
        poller = select.poll()
        poller.register(self._pipe[0], select.POLLIN)
        return any(event & select.POLLIN for _, event in poller.poll(timeout_ms))

    def _watch(self) -> None:
        while self._signalled(None):
            deadline = self.deadline = time.monotonic() + (self._limit_s or 0)
            self._taken.clear()
            # The main thread is best: the job stops there, and the device can be read.
            for _ in range(_MAIN_THREAD_TRIES):
                _call_on_main_thread(self._pending_call, None)
                if self._taken.wait(0.01):
                    break
            else:
                with guard("reporting after SIGTERM"):
                    OwnThread("report", self._finish).start()
            time.sleep(max(0.0, deadline + _MARGIN_S - time.monotonic()))
            self.disarm()

    def _on_main_thread(self, _: object) -> int:
        if self.deadline is not None and not self._busy():
            self._taken.set()
            self._finish()
        return 0

    def _finish(self) -> None:
        try:
            self._report()
        finally:
            self.disarm()
