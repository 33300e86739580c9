"""Phases that wait, as bare boundaries, until it is clear whether they train or validate."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping
from typing import Any

from otel_steptime.integrations.driver import Phase
from otel_steptime.timing.device import Boundary
from otel_steptime.timing.recorder import Recorder
from otel_steptime.timing.step import open_steps

_MAX_PHASES = 1000


def grad_enabled() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())


class Noted(Phase):
    def __init__(self, recorder: Recorder, name: str, at: Boundary | None) -> None:
        self.name = name
        self.began = at or recorder.begin_boundary()
        self.ended: Boundary | None = None  # None for good, where the loader was empty
        self.running = True
        self.samples: int | None = None
        self.counts: list[Mapping[str, Any]] = []  # the script's, during and after it
        self._recorder = recorder
        self._live: Phase | None = None

    @property
    def happened(self) -> bool:
        return self.running or self.ended is not None

    def end(self, error: BaseException | None = None, at: Boundary | None = None) -> None:
        self.running = False
        if self._live is not None:
            self._live.end(error, at)
        elif not isinstance(error, StopIteration):
            self.ended = self._recorder.end_boundary(self.began)

    def replay(self) -> None:
        """Make it a section. One that still runs goes on as such."""
        self._live = Phase(self.name, self.began)
        if not self.running:
            self._live.end(at=self.ended)
        if step := next(open_steps(self._recorder), None):
            for counts in self.counts:
                step.add_counts(counts)


class Undecided:
    def __init__(self) -> None:
        self.phases: list[Noted] = []
        self.loaders: weakref.WeakSet[Any] = weakref.WeakSet()
        self.repeated = False  # one loader was asked twice
        self.fetches = 0
        self._seen: set[tuple[str, bool]] = set()  # a phase's name, and whether gradients were on

    def note(self, recorder: Recorder, name: str, subject: Any, at: Boundary | None) -> Noted:
        if name == "data":
            self.repeated |= subject in self.loaders
            self.loaders.add(subject)
            self.fetches += 1
        self.see(name)
        self.phases.append(Noted(recorder, name, at))
        return self.phases[-1]

    def see(self, name: str) -> None:
        self._seen.add((name, grad_enabled()))

    def saw(self, name: str) -> bool:
        return (name, True) in self._seen or (name, False) in self._seen

    @property
    def used(self) -> bool:
        """Whether the batches were put to use. No hook shows that for a compiled function."""
        return self.saw("forward") or self.saw("backward") or self.fetched_without_gradients

    @property
    def fetched_without_gradients(self) -> bool:
        return ("data", True) not in self._seen

    @property
    def only_measured(self) -> bool:
        """Whether modules ran, and none of them so that it could learn."""
        return self.saw("forward") and not (("forward", True) in self._seen or self.saw("backward"))

    @property
    def full(self) -> bool:
        return len(self.phases) >= _MAX_PHASES
