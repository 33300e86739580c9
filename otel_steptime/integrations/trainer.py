"""How a trainer's callback begins and ends steps. The phases time what is inside them."""

from __future__ import annotations

from typing import Any

from otel_steptime.integrations.phases import Watcher, phases
from otel_steptime.patches import Patches
from otel_steptime.process import process
from otel_steptime.record import values
from otel_steptime.record.batch_size import Size
from otel_steptime.record.step import OpenEndedStep
from otel_steptime.record.tape import Edge, Outcome
from otel_steptime.run import current_engine


class Loop:
    """Steps that follow one another, each begun on the chance that there is one."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._step = OpenEndedStep(name)
        self._has_batch = False

    @property
    def running(self) -> bool:
        return self._step.is_recording()

    def begin(self, number: int | None = None, at: Edge | None = None) -> None:
        """Begin a step, unless one is running."""
        if not self.running:
            self._step, self._has_batch = OpenEndedStep(self._name, number), False
            self._step.__enter__()
            if at is not None:
                self._step.begin_at(at)

    def add_batch(self, size: Size, tokens: tuple[Any, str] | None = None) -> None:
        if self.running:
            self._has_batch = True
            self._step.noted().add_batch(*size)
            if tokens:
                values.add_input_tokens(self._step.noted(), 0, True, *tokens)

    def restart(self, at: Edge | None = None) -> None:
        """What the trainer has done since the last step was no step, unless it has a batch."""
        if self.running and not self._has_batch:
            self.end()
            self.begin(at=at)

    def next_step(self) -> None:
        if self.running:
            self._step.finish()
        self.begin()

    def end(self, error: BaseException | None = None) -> None:
        """The running step was none, unless `error` says that it failed."""
        if self.running:
            self._step.finish(error, Outcome.DONE if error else Outcome.INTERRUPTED)


class TrainerSteps(Watcher):
    def __init__(self) -> None:
        self.train, self.eval = Loop("train"), Loop("eval")
        self.patches = Patches()

    def start(self) -> None:
        self.stop()
        if process.recorder or process.start():
            phases().push(self)
            self.metrics()

    def stop(self, error: BaseException | None = None) -> None:
        if self in phases().watchers:
            phases().leave(error)
            self.eval.end(error)
            self.train.end(error)
        phases().remove(self)
        self.patches.undo()

    @staticmethod
    def metrics() -> dict[str, float]:
        """Training's averages since the last call, for the trainer's logger."""
        engine = current_engine()
        info = engine.step_info("train", reader="trainer") if engine else {}
        return {f"steptime/{key}": value for key, value in info.items() if key != "step"}


def missing_extra(name: str) -> ImportError:
    return ImportError(
        f"otel_steptime.integrations.{name} needs {name}: pip install 'otel-steptime[{name}]'"
    )
