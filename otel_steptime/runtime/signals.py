"""Lets the run report before SIGTERM or SIGHUP kills the process, where that is safe.

Python runs our handler before the main thread's next line, and the handler never returns to the
job. If the main thread is in a native call, a background task notices the signal and reports in its
place. We step in only where the signal would kill the process, and where nothing but the main
thread can run the job's code (`bystanders.py`). Otherwise the process dies at once.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import gc
import io
import os
import signal
import sys
import time
from collections.abc import Callable

from otel_steptime._util.diagnostics import guard
from otel_steptime._util.tasks import Task
from otel_steptime._util.threads import OwnThread, on_main_thread
from otel_steptime.runtime.bystanders import job_is_alone

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_CHECK_EVERY_S = 0.25
_MARGIN_S = 0.25
_ONE_SHOT = 0x80000000  # SA_RESETHAND: as it delivers the signal, Linux restores the default
_libc = ctypes.PyDLL(None)


class _Action(ctypes.Structure):
    """The C library's `struct sigaction` on Linux."""

    _fields_ = (
        ("handler", ctypes.c_void_p),  # None is the default action
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    )


def _exchange_action(number: int, new: _Action | None = None) -> _Action:
    """Set what the process does on that signal, if `new` is given. Returns what it did before."""
    old = _Action()
    _libc.sigaction(int(number), new and ctypes.byref(new), ctypes.byref(old))
    return old


class _Handler(int):
    """A handler whose value is that of SIG_DFL, which is how `signal` then shows it to the job.

    So a library that chains to the handler before its own, or restores it, does as without us.
    """

    handle: Callable[[int], None]

    def __call__(self, number: int, frame: object) -> None:
        self.handle(number)


def can_handle_signals() -> bool:
    """Return true on Linux, except as PID 1, which must go on ignoring unhandled signals."""
    return sys.platform == "linux" and os.getpid() != 1


class SignalWatch:
    """Handles the fatal signals of one process. `report` is the callback that ends the run.

    `defer` is asked first. It returns true if the main thread is in the middle of our own work, and
    that work then calls `finish` before it returns to the job.
    """

    def __init__(self, report: Callable[[], None], defer: Callable[[], bool]) -> None:
        self.received: signal.Signals | None = None
        self.deadline: float | None = None  # once a signal has come: when the process dies
        self._report = report
        self._defer = defer
        self._handler = _Handler(signal.SIG_DFL)
        self._handler.handle = self._handle
        self._task: Task | None = None
        self._limit_s = 0.0
        self._process_id = os.getpid()
        self._is_reporting = False
        self._was_alone = True  # at the latest check

    def start(self, limit_s: float) -> None:
        """Begin to handle signals. After one, the report may take `limit_s`, or at least 1 s."""
        self._limit_s, self._process_id = max(limit_s, 1.0), os.getpid()
        self._task = self._task or Task(self._check, _CHECK_EVERY_S)
        self.step_in()

    def step_in(self) -> None:
        """Handle each signal that nobody handles now, as after a job has restored the default."""
        if self._task is None or self.received or not on_main_thread():
            return
        free = [number for number in _SIGNALS if _exchange_action(number).handler is None]
        if free and job_is_alone():
            for number in free:
                _signal.signal(number, self._handler)  # `signal.signal` would take it for its value
                action = _exchange_action(number)
                action.flags |= _ONE_SHOT
                _exchange_action(number, action)

    def stop(self) -> None:
        """Restore the default actions. If a signal has come meanwhile, the process dies here."""
        if not self._limit_s:  # it has never started
            return
        if number := self.received or self._delivered():
            _die_of(number)
        task, self._task = self._task, None
        if task:
            task.close()
        self._step_aside()

    def after_fork(self) -> None:
        """Stop in a forked child, and die of any signal that came before its first line.

        Python itself forgets such a signal.
        """
        self._task = None
        self.stop()

    def _is_ours(self, number: int) -> bool:
        action = _exchange_action(number)
        return _signal.getsignal(number) is self._handler and bool(action.flags & _ONE_SHOT)

    def _delivered(self) -> signal.Signals | None:
        """Return a signal that has reached the process, even if Python has not handled it yet."""
        for number in _SIGNALS:
            if self._is_ours(number) and _exchange_action(number).handler is None:
                return number
        return None

    def _step_aside(self) -> None:
        """Restore the default action. Unlike `signal.signal`, this works on any thread."""
        for number in filter(self._is_ours, _SIGNALS):
            before = _exchange_action(number, _Action())
            if not before.flags & _ONE_SHOT:  # the job has set its own in this very moment
                _exchange_action(number, before)
            elif before.handler is None:
                _die_of(number)

    def _check(self) -> None:
        """Poll on our thread, since Python runs no handler during the main thread's native call."""
        if self.received or self._task is None:
            return
        if number := self._delivered():
            self._begin_dying(number)
            self._start_thread(self.finish)
        elif any(map(self._is_ours, _SIGNALS)):
            was_alone, self._was_alone = self._was_alone, job_is_alone()
            if not (was_alone or self._was_alone):  # twice, since a new worker has no name yet
                self._step_aside()

    def _handle(self, number: int) -> None:
        """Handle a signal as Python's handler, on the main thread."""
        is_deferred = False
        try:
            _mute_handlers()
            self._begin_dying(signal.Signals(number))
            is_deferred = self._defer()
        finally:
            if not self.received:
                _die_of(number)
            if not is_deferred:
                self.finish()

    def _begin_dying(self, number: signal.Signals) -> None:
        """Set the deadline for the report, or die at once if reporting is not safe."""
        if self.received:
            return
        self.received, self.deadline = number, time.monotonic() + self._limit_s
        gc.disable()  # a finalizer is the job's code too
        if self._task is None or os.getpid() != self._process_id or not job_is_alone():
            _die_of(number)
        self._start_thread(self._die_at_deadline)

    def _start_thread(self, target: Callable[[], None]) -> None:
        try:
            OwnThread(target)
        except RuntimeError:
            _die_of(self.received or signal.SIGTERM)

    def _die_at_deadline(self) -> None:
        time.sleep(self._limit_s + _MARGIN_S)
        _die_of(self.received or signal.SIGTERM)

    def finish(self) -> None:
        """Report, and die of the signal. It never returns."""
        was_reporting, self._is_reporting = self._is_reporting, True
        try:
            if was_reporting:  # another thread is reporting, and will end the process
                time.sleep(self._limit_s + _MARGIN_S)
            else:
                if isinstance(sys.stderr, io.StringIO):  # the job will never pass it on now
                    sys.stderr = sys.__stderr__
                with guard("reporting after a signal"):
                    self._report()
        finally:
            _die_of(self.received or signal.SIGTERM)


def _mute_handlers() -> None:
    """Disable the job's signal handlers, since without us the process would be dead by now.

    One may raise before it is muted, as PyTorch's does when the same signal kills its workers.
    """
    for number in (signal.SIGCHLD, *range(1, signal.NSIG)):
        while callable(handler := _signal.getsignal(number)) and handler is not _ignore:
            with contextlib.suppress(BaseException):
                _signal.signal(number, _ignore)


def _ignore(number: int, frame: object) -> None:
    pass


def _die_of(number: int) -> None:
    _exchange_action(number, _Action())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
