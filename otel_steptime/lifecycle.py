"""The current run of this process: how it starts, and how it ends at exit, a signal or a fork."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import logging
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal

from otel_steptime import diagnostics
from otel_steptime.live.progress import StepInfo
from otel_steptime.settings import (
    Settings,
    checked,
    from_environment,
    make_settings,
    variable,
    variables_as_defaults,
)
from otel_steptime.timing import current, torch_state
from otel_steptime.timing.device import Clock

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

    from otel_steptime.live.hooks import Hook
    from otel_steptime.run import Engine
    from otel_steptime.sigterm import SigtermGuard
    from otel_steptime.summary.model import Summary
    from otel_steptime.timing.recorder import Recorder


class Run:
    """What `setup` returns. As a context manager, it shuts down at the end of its block."""

    def __init__(self, settings: Settings | None, *, alone: bool = False) -> None:
        self._settings = settings  # None once it can no longer begin
        self._alone = alone
        self._engine: Engine | None = None

    @property
    def id(self) -> str | None:
        return self._engine.identity.run_id if self._engine else None

    def summary(self) -> Summary:
        """This run's snapshot, also after another has begun."""
        if self._engine:
            return self._engine.summary()
        from otel_steptime.summary.summarize import summarize
        from otel_steptime.summary.totals import Export, Totals

        return summarize(Totals(export=Export(), finished=True))

    def shutdown(self) -> None:
        self._end()
        diagnostics.raise_deferred()

    def __repr__(self) -> str:
        return f"<steptime run {self.id or 'that is not timed'}>"

    def __enter__(self) -> Run:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._end() if error else self.shutdown()

    def _begin(self) -> None:
        from otel_steptime.run import Engine

        settings, self._settings = self._settings, None
        assert settings is not None
        diagnostics.forget_warnings()
        engine = self._engine = Engine(settings, alone=self._alone, each_second=_rearm)
        _hook_into_process(settings)
        engine.begin()
        current.recorder = engine.recorder
        engine.pipeline.hooks.call("begin")

    def _end(self) -> None:
        self._settings = None
        if self._engine is None:
            return
        try:
            if current.recorder is self._engine.recorder:
                for callback in before_end:
                    with diagnostics.guard("ending the run"):
                        self._engine.notes += filter(None, [callback()])
                current.recorder = None
            self._engine.end(_deadline)
        finally:
            if _sigterm is not None and self is _run:
                _sigterm.disarm()


# Called while the run is still the current one. Each may return a note for the summary.
before_end: list[Callable[[], str | None]] = []

_run: Run | None = None
_lock = threading.RLock()
_sigterm: SigtermGuard | None = None
_hooked_process: int | None = None
_inherited: list[object] = []  # a parent's run: its finalizers must not run in the child


@variables_as_defaults
def setup(
    service_name: str | None = None,
    *,
    endpoint: str | None = None,
    exporter: SpanExporter | None = None,
    tracer_provider: TracerProvider | None = None,
    timing: str = "auto",
    device: Any = None,
    warmup_steps: int = 10,
    trace_every: int | Literal["auto"] = "auto",
    run_dir: str | os.PathLike[str] | None = None,
    print_summary: bool = True,
    clock: Clock | None = None,
    ui_url: str | None = None,
    exit_timeout: float = 2.5,
    handle_signals: bool = True,
    nvtx: bool = False,
    log_every: int | None = None,
    hooks: Iterable[Hook] = (),
    stall_after: float | None = None,
    run_id: str | None = None,
    trace_ranks: int | Iterable[int] | Literal["all"] = 8,
    data_parallel_size: int | None = None,
) -> Run:
    """Start a run, and end the one before. Without it, the first section starts one.

    A plain setting is also a variable, which its argument beats: `run_dir` is STEPTIME_RUN_DIR.
    A wrong setting raises ValueError. docs/settings.md describes each.
    """
    arguments = dict(locals())
    global _run
    current.disabled = current.disabled_by_environment()
    run = Run(None if current.disabled else _prepare(arguments))
    with _lock:
        if _run is not None:
            _run._end()
        _run = run
        if run._settings and _is_timed():
            run._begin()
    return run


def summary() -> Summary:
    """An immutable snapshot of the current run, at any time, also after `shutdown()`."""
    return (_run or Run(None)).summary()


def shutdown() -> None:
    """End open sections, print the summary and flush the spans. It runs at exit by itself."""
    if _run is not None:
        _run.shutdown()


def step_info(name: str | None = None) -> StepInfo:
    """The averages of a loop's steps since the last call. By default, of the main loop."""
    engine = None if torch_state.compiling() else current_engine()
    return engine.step_info(name) if engine else StepInfo()


def current_engine() -> Engine | None:
    return _run._engine if _run else None


def start_for_section() -> Recorder | None:
    """Begin the run that is due, if any. After a shutdown none is, until the next `setup`."""
    global _run
    if current.disabled or (_run and _run._engine and _run._engine.stopped) or not _is_timed():
        return None
    with _lock:
        if _run is None and not current.disabled_by_environment():
            _run = Run(Settings())
            with diagnostics.guard("reading the STEPTIME_* variables"):
                _run = Run(_prepare(from_environment()))
        if _run and _run._settings:
            fallback = dataclasses.replace(_run._settings, otel_variables=False, run_dir=None)
            with diagnostics.guard("setting up the export"):
                _run._begin()
            if _run._engine is None:  # the summary needs neither
                _run = Run(fallback, alone=_run._alone)
                with diagnostics.guard("starting the timer"):
                    _run._begin()
    return current.recorder


def _is_timed() -> bool:
    """False in a DataLoader's worker, and in a spawned child that may yet turn out to be one."""
    main = sys.modules.get("__main__")
    importing_main = sys.modules.get("__mp_main__", main) is not main and _in_main_import()
    return not importing_main and not torch_state.in_dataloader_worker()


def _in_main_import() -> bool:
    # `steptime run` and runpy swap __main__ too, but leave __mp_main__ its old name.
    return bool(sys.modules["__mp_main__"].__name__ == "__mp_main__")


def _prepare(arguments: dict[str, Any]) -> Settings:
    if name := variable("STEPTIME_LOG_LEVEL"):
        levels = {each: each.upper() for each in ("debug", "info", "warning", "error", "critical")}
        allowed = "one of " + ", ".join(levels)
        level = checked("STEPTIME_LOG_LEVEL", name, lambda v: levels[v.lower()], allowed)
        diagnostics.logger.setLevel(level)
        if level in ("DEBUG", "INFO") and not diagnostics.logger.hasHandlers():
            diagnostics.logger.addHandler(logging.StreamHandler())  # the fallback shows warnings
    return make_settings(arguments)


def _hook_into_process(settings: Settings) -> None:
    global _hooked_process, _sigterm
    if _hooked_process is None and hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_parent=_rearm, after_in_child=_in_child)
    atexit.unregister(at_exit)
    atexit.register(at_exit)  # last, so that it runs before a user's provider shuts down
    multiprocessing = sys.modules.get("multiprocessing")
    if _hooked_process != os.getpid() and multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, shutdown, exitpriority=100)  # a forked worker skips atexit
    _hooked_process = os.getpid()
    if settings.handle_signals:
        with diagnostics.guard("watching for SIGTERM"):
            from otel_steptime.sigterm import SigtermGuard

            _sigterm = _sigterm or SigtermGuard(_on_sigterm, _is_counting)
            _sigterm.arm(settings.exit_timeout)


def at_exit() -> None:
    shutdown()
    if type(getattr(sys, "last_value", None)) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        # Python dies of SIGINT after a Ctrl-C only if the last string that it evaluated ended in
        # one, and importing the renderer has evaluated others (namedtuple does).
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _on_sigterm() -> None:
    if _run is not None:
        _run._end()


def _deadline() -> float:
    """Asked again and again, since SIGTERM may come while the run is ending already."""
    return (_sigterm.deadline if _sigterm else None) or math.inf


def _is_counting() -> bool:
    engine = current_engine()
    return engine is not None and (engine.recorder.draining or engine.ending_here)


def _rearm() -> None:
    if _sigterm is not None:
        _sigterm.rearm()


def _before_fork() -> None:
    if _sigterm is not None:
        _sigterm.step_aside()  # or a signal to the newborn child would land in our pipe


def _in_child() -> None:
    """The parent's run is left alone. The child's first section starts one of its own."""
    global _run, _lock
    _lock = threading.RLock()
    current.recorder = None
    if _sigterm is not None:
        _sigterm.forget()
    engine = current_engine()
    if _run is not None and engine is not None:
        _inherited.append(engine)
        engine.disown()
        _run._engine = None  # the child may leave the parent's `with setup():` block
        own = dataclasses.replace(
            engine.settings, exporter=None, tracer_provider=None, hooks=(), run_id=None
        )
        alone = engine.identity.world_size > 1 or torch_state.process_group_store() is not None
        _run = Run(None if engine.stopped else own, alone=alone)


current.start = start_for_section
