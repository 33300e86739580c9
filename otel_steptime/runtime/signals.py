"""Lets the run report before SIGTERM or SIGHUP kills the process, and changes nothing else.

A handler set with `signal.signal` would be seen by the job, and would wait for a native call to
return. One that writes to a pipe breaks where the job closes descriptors. So the handler is a C
function that only stores its argument, the signal's number: `pthread_setconcurrency`, a hint that
Linux and macOS ignore. It is safe on any thread, and a thread of ours looks at the number often.
We step in only where the signal would kill the process. A job's own handler is left alone.
"""

from __future__ import annotations

import ctypes
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from otel_steptime.base import torch_state
from otel_steptime.base.diagnostics import guard, hide_our_frame
from otel_steptime.base.patches import Patches
from otel_steptime.base.worker import Worker

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_LOOK_EVERY_S = 0.2  # each look costs the job 0.1 ms
_MAIN_THREAD_TRIES = 20  # 10 ms apart
_MARGIN_S = 0.25
_NO_SIGNAL = 1000

_libc = ctypes.PyDLL(None)
_store_number: Any = getattr(_libc, "pthread_setconcurrency", None)
_stored_number: Any = getattr(_libc, "pthread_getconcurrency", None)
_HANDLER = ctypes.cast(_store_number, ctypes.c_void_p).value
_int, _pointer, _api = ctypes.c_int, ctypes.c_void_p, ctypes.pythonapi
_PendingCall = ctypes.CFUNCTYPE(_int, _pointer)
_get_handler = ctypes.PYFUNCTYPE(_pointer, _int)(("PyOS_getsig", _api))  # None is the default
_set_handler = ctypes.PYFUNCTYPE(_pointer, _int, _pointer)(("PyOS_setsig", _api))
_call_on_main_thread = ctypes.PYFUNCTYPE(_int, _PendingCall, _pointer)(("Py_AddPendingCall", _api))


def can_watch() -> bool:
    """False where the C library stores nothing, as musl: our handler would swallow the signal."""
    if _store_number is None or _stored_number is None:
        return False
    before = _stored_number()
    _store_number(_NO_SIGNAL)
    stores: bool = _stored_number() == _NO_SIGNAL
    _store_number(before)
    return stores


class SignalWatch:
    """One a process. `report` ends the run, and `busy` says when it must not interrupt."""

    def __init__(self, report: Callable[[], None], busy: Callable[[], bool]) -> None:
        self._report = report
        self._busy = busy
        self._limit_s: float | None = None
        self._deadline: float | None = None
        self._watching = False
        self._patches: Patches | None = None
        self._taken = threading.Event()
        self._pending_call = _PendingCall(self.report_if_signalled)
        _store_number(0)

    @property
    def received(self) -> signal.Signals | None:
        number = _stored_number()
        return signal.Signals(number) if number in _SIGNALS else None

    def deadline(self) -> float | None:
        """Once a signal has come: when the process dies."""
        if self._deadline is None and self.received:
            self._deadline = time.monotonic() + (self._limit_s or 0)
        return self._deadline

    def arm(self, limit_s: float) -> None:
        self._start_watching()
        self._limit_s = max(limit_s, 1.0)
        self.rearm()

    def rearm(self) -> None:
        """Step in where nobody handles a signal now, as after a job has removed its handler."""
        if self._limit_s is None:
            return
        for number in _SIGNALS:
            if _get_handler(number) is None:
                _set_handler(number, _HANDLER)
        if self._patches is None and (place := torch_state.place_of_worker_check()):
            self._patches = Patches()
            self._patches.wrap(*place, self._dying_first)

    def _dying_first(self, check_workers: Callable[[], None]) -> Callable[[], None]:
        """A signal to the group kills the workers too. Their error must not reach the job, whose
        clean-up might begin to overwrite a checkpoint just before the process dies.
        """

        def check() -> None:
            if self.received:
                self.report_if_signalled()
                return
            try:
                check_workers()
            except BaseException as error:
                hide_our_frame(error)
                raise

        return check

    def step_aside(self) -> None:
        for number in _SIGNALS:
            if _get_handler(number) == _HANDLER:
                _set_handler(number, None)

    def disarm(self) -> None:
        """If a signal has come meanwhile, the process dies of it here."""
        self._limit_s = None
        self.step_aside()
        if number := self.received:
            chained = _set_handler(number, None)  # one that passed it on, as faulthandler's may
            mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.raise_signal(number)
            # Still here: the first process of a container ignores it, as it would without us.
            _store_number(0)
            self._deadline = None
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            _set_handler(number, chained)
        patches, self._patches = self._patches, None
        if patches:
            patches.undo()

    def after_fork(self) -> None:
        """In a forked child, where the thread is gone."""
        self._limit_s = self._deadline = None
        self._watching, self._taken = False, threading.Event()
        if any(_get_handler(n) and signal.getsignal(n) == signal.SIG_DFL for n in _SIGNALS):
            self._start_watching()  # that native handler may pass the signal on to ours
        else:
            _store_number(0)

    def _start_watching(self) -> None:
        if not self._watching:
            Worker("signals", self._look, _LOOK_EVERY_S)
            self._watching = True

    def _look(self) -> None:
        if (deadline := self.deadline()) is None:
            return
        # The main thread is best: the job stops there, and the device can be read.
        for _ in range(_MAIN_THREAD_TRIES):
            _call_on_main_thread(self._pending_call, None)
            if self._taken.wait(0.01):
                break
        else:
            with guard("reporting after a signal"):
                Worker("report", self._finish).close()
        time.sleep(max(0.0, deadline + _MARGIN_S - time.monotonic()))
        self._taken.clear()
        self.disarm()

    def report_if_signalled(self, _: object = None) -> int:
        try:
            on_main = threading.current_thread() is threading.main_thread()
            if on_main and self.deadline() is not None and not self._busy():
                with _handlers_muted():
                    self._taken.set()
                    self._finish()
        except BaseException:  # a handler was quicker than the muting. The watch asks again
            if not self.received:
                raise
        return 0

    def _finish(self) -> None:
        try:
            self._report()
        finally:
            self.disarm()


@contextmanager
def _handlers_muted() -> Iterator[None]:
    """Without us the process would be dead by now. PyTorch's handler raises as workers die."""
    handlers = {n: found for n in signal.valid_signals() if callable(found := signal.getsignal(n))}
    for number in handlers:
        signal.signal(number, lambda *_: None)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
