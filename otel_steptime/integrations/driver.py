"""What turns the phases that the probes see into steps: our own guess, or a trainer's word."""

from __future__ import annotations

from typing import Any

from otel_steptime.timing import current, values
from otel_steptime.timing.device import Boundary
from otel_steptime.timing.recorder import Recorder
from otel_steptime.timing.section import Section
from otel_steptime.timing.step import OpenEndedStep, Step


class Phase:
    """One fetch, copy, forward, backward, optimizer step or save, as a section."""

    def __init__(self, name: str, at: Boundary | None = None) -> None:
        category = {"to_device": "transfer", "checkpoint": "io"}.get(name)
        self._section = _PhaseSection(name, category, pause=name == "checkpoint")
        self._section.begin(at) if at else self._section.__enter__()

    def end(self, error: BaseException | None = None, at: Boundary | None = None) -> None:
        if not self._section.is_recording():
            return
        if isinstance(error, StopIteration):
            self._section.discard()
        else:
            self._section.finish(error, at)


class _PhaseSection(Section):
    def _needs_stop(self) -> bool:
        return False


def is_ours(section: Section) -> bool:
    return isinstance(section, _PhaseSection | _DrivenStep)


class _DrivenStep(OpenEndedStep):
    pass


class Loop:
    """A loop whose steps follow one another, each begun on the chance that there is one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._step: _DrivenStep | None = None

    @property
    def step(self) -> OpenEndedStep | None:
        return self._step if self._step is not None and self._step.is_recording() else None

    def open(self, at: Boundary | None = None, number: int | None = None) -> None:
        if self.step is None:
            self._step = _DrivenStep(self.name, number).begin(at)

    def add_batch(self, batch: object) -> None:
        if self.step:
            self.step.guess_samples(values.batch_size(batch))

    def complete(self, at: Boundary | None = None) -> None:
        if self.step:
            self.step.finish(at=at)

    def drop(self, error: BaseException | None = None) -> None:
        """There was no further step, unless `error` says that it failed."""
        if self.step:
            self.step.finish(error or GeneratorExit())


class Driver:
    """By itself it makes no steps. Each method is called on the job's thread."""

    def attach(self, recorder: Recorder, name: str) -> None:
        """A phase of this run is about to begin, even one that the script times itself."""

    def begin(self, recorder: Recorder, name: str, subject: Any, at: Boundary | None) -> Phase:
        """A phase begins. `subject` is its loader, its inputs or its optimizer."""
        return Phase(name, at)

    def fetched(self, loader: Any, batch: Any) -> None:
        pass

    def loader_ended(self, loader: Any) -> None:
        pass

    def stepped(self, optimizer: Any) -> None:
        pass

    def interrupted(self) -> None:
        """Ctrl-C has ended a forward pass, and the job has gone on, as in a notebook."""

    def close(self) -> None:
        """It is no longer the one that drives."""


def inside_named(name: str) -> bool:
    """Whether the script's own section of this name is open in the current step."""
    section = current.recorder.innermost() if current.recorder else None
    while section is not None and not isinstance(section, Step):
        if section.node.name == name:
            return True
        section = section.enclosing()
    return False
