"""The phase of a step that is running: data, to_device, forward, backward, optimizer or checkpoint.

Only the outermost is timed. Nothing is decided here: a phase carries a fact, and fold/inference.py
makes steps of those. torch_hooks.py has PyTorch tell us when they begin and end.
"""

from __future__ import annotations

from threading import get_ident
from typing import Any

from otel_steptime import torch_state
from otel_steptime.diagnostics import guard, hide_our_frame
from otel_steptime.integrations.forward import ModuleCalls
from otel_steptime.integrations.torch_hooks import TorchHooks
from otel_steptime.interrupts import try_from_entry
from otel_steptime.patches import Patches
from otel_steptime.process import process
from otel_steptime.record.context import get_context
from otel_steptime.record.recorder import Recorder
from otel_steptime.record.section import Section
from otel_steptime.record.tape import Edge, Fact, Kind, Outcome

_GUARD = guard("the automatic instrumentation")
_CATEGORIES = {"to_device": "transfer", "checkpoint": "io"}
_ENDS_AN_UPDATE = ("data", "forward", "backward")


class Watcher:
    """Whoever has the phases recorded: `instrument()`, or a trainer's callback."""

    def before_phase(self, recorder: Recorder, name: str, began: Edge | None) -> None:
        pass

    def fetched(self, batch: Any, fact: Fact) -> None:
        pass

    def step_aside(self) -> None:
        """Another watcher takes over, or this one ends."""


def _new_phase(name: str, recorder: Recorder, by_hand: bool) -> Section:
    phase = Section(name, _CATEGORIES.get(name), None, name == "checkpoint")
    phase.needs_stop = False
    if name == "data":
        phase.plain, phase.reads_before = False, True
    elif name == "optimizer" or (by_hand and name == "backward"):
        phase.plain, phase.reads_after = False, True
    section: Any = get_context().get(recorder.key)
    while section is not None and not section.is_step:
        if section.name == name and section.end_ns is None:  # the script times this phase itself
            phase.plain, phase.hidden = False, True
        section = section.parent
    return phase


def phases() -> Phases:
    found: Phases = process.phases or Phases()
    process.phases = found
    return found


class Phases:
    def __init__(self) -> None:
        self.watchers: list[Watcher] = []
        self.thread = get_ident()
        self.begun = 0
        self.running: str | None = None
        self.phase: Section | None = None
        self.has_optimizer = False  # one has been seen to step
        self.patches = Patches()
        self.calls = ModuleCalls(self)
        self._fact: Fact | None = None  # the phase's, unless `leave` is given another

    def push(self, watcher: Watcher) -> None:
        if self.watchers:
            self.watchers[-1].step_aside()
            self.calls.time_again()
        else:
            self.has_optimizer = False
            self.patches.when_imported("torch", TorchHooks(self).install)
        self.thread = get_ident()
        self.watchers.append(watcher)

    def remove(self, watcher: Watcher) -> None:
        if watcher in self.watchers:
            self.leave()
            watcher.step_aside()
            self.watchers.remove(watcher)
            if not self.watchers:
                self.patches.undo()

    def enter(self, name: str, fact: Fact | None = None, began: Edge | None = None) -> bool:
        """Begin a phase, unless one is running. If so, `leave` must follow."""
        if not self.watchers or get_ident() != self.thread:
            return False
        if self.running == "optimizer" and self._fact is None and name in _ENDS_AN_UPDATE:
            self.leave()  # its step runs the model, or has raised, and PyTorch has no hook for that
        if self.running and self.still_running(fetching=name == "data"):
            return False
        if (recorder := process.recorder or process.start()) is None:
            return False
        try:
            self.running, self._fact = name, fact
            self.begun += 1
            if name != "optimizer":
                self.calls.pause()
            self.watchers[-1].before_phase(recorder, name, began)
            phase = self.phase = _new_phase(name, recorder, not self.has_optimizer).__enter__()
            if began and (phase.parent is None or phase.parent.start_ns <= began[0]):
                phase.begin_at(began)
        except BaseException as error:
            self.leave(happened=False)
            _GUARD.caught(error)
            return False
        return True

    @try_from_entry
    def leave(
        self, error: BaseException | None = None, fact: Fact | None = None, happened: bool = True
    ) -> None:
        try:
            self._leave(self.phase, error, fact, happened)
        except BaseException:  # a signal handler's
            if self.phase is not None:
                self.phase.abandon()
            self._leave(None, None, None, False)
            raise
        finally:
            self.phase = None

    def _leave(
        self, phase: Section | None, error: BaseException | None, fact: Fact | None, happened: bool
    ) -> None:
        self.running, recorder = None, process.recorder
        self.calls.resume()
        if phase is None or recorder is None or phase.end_ns is not None:
            return
        inferred = recorder.inferring is not None and phase.step is None
        if inferred:
            phase.fact = fact or (None if phase.name == "optimizer" else self._fact)
        if error is None and happened and get_context().get(recorder.key) is phase:
            phase.__exit__(None, None, None)
        else:
            outcome = Outcome.DONE if happened else Outcome.DISCARDED
            phase.finish(None if phase.hidden else error, outcome)
        if inferred and fact is not None and (phase.reads_before or phase.reads_after):
            self._step_may_end(recorder, phase)

    def _step_may_end(self, recorder: Recorder, phase: Section) -> None:
        try:
            if phase.name != "data":
                if (timer := recorder.device_timer) and timer.used:
                    timer.choose(step=True)
                if recorder.step_watchers:
                    recorder.before_step()
            recorder.between_steps(phase.end_ns or 0)
            if recorder.upkeep_each_step:
                recorder.upkeep()
        except Exception as error:
            _GUARD.caught(error)

    def still_running(self, *, fetching: bool = False) -> bool:
        if self.calls.module is not None and get_ident() == self.thread:
            if not self.calls.is_on_stack():
                self.leave(None, Fact(Kind.CTRL_C), happened=False)
            elif fetching:  # this module is a trainer, with the loop in its `forward`
                self._fact = None
                self.leave(happened=False)
        return self.running is not None

    def tell_fetched(self, batch: Any, fact: Fact) -> None:
        if self.calls.backed_off:
            self.calls.backed_off.mode = None
        if self.watchers and fact.kind is Kind.FETCH:
            with _GUARD:
                self.watchers[-1].fetched(batch, fact)

    def timing(self, name: str, original: Any) -> Any:
        fact = Fact(Kind.SAVE) if name == "checkpoint" else None

        def timed(*args: Any, **kwargs: Any) -> Any:
            entered = not torch_state.compiling() and self.enter(name, fact)
            try:
                result = original(*args, **kwargs)
                if entered:
                    self.leave()
            except BaseException as error:
                hide_our_frame(error)
                if entered:
                    self.leave(error)
                raise
            return result

        return timed
