"""What the Lightning and Transformers callbacks share."""

from __future__ import annotations

from otel_steptime import lifecycle
from otel_steptime.integrations.driver import Driver, Loop
from otel_steptime.integrations.patches import Patches
from otel_steptime.integrations.probes import probes
from otel_steptime.timing import current


class TrainerSteps(Driver):
    """The trainer says where steps end, and the probes time what is inside them."""

    def __init__(self) -> None:
        self.train, self.eval = Loop("train"), Loop("eval")
        self.patches = Patches()

    def start(self) -> None:
        if current.get() is not None:
            probes.push(self)
            self.metrics()

    def stop(self, error: BaseException | None = None) -> None:
        if self in probes.drivers:
            probes.leave(error)
            self.eval.drop(error)
            self.train.drop(error)
        probes.remove(self)
        self.patches.undo()

    @staticmethod
    def advance(loop: Loop) -> None:
        loop.complete()
        loop.open()

    @staticmethod
    def metrics() -> dict[str, float]:
        """Training's averages since the last call, for the trainer's logger."""
        engine = lifecycle.current_engine()
        info = engine.step_info("train", reader="trainer") if engine else {}
        return {f"steptime/{key}": value for key, value in info.items() if key != "step"}


def missing_extra(name: str) -> ImportError:
    return ImportError(
        f"otel_steptime.integrations.{name} needs {name}: pip install 'otel-steptime[{name}]'"
    )
