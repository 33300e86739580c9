"""`instrument()`: times a PyTorch, Lightning or Transformers script that marks nothing."""

from __future__ import annotations

import importlib
from typing import Any

from otel_steptime import lifecycle
from otel_steptime.diagnostics import guard
from otel_steptime.integrations.inference.steps import InferredSteps
from otel_steptime.integrations.patches import Patches
from otel_steptime.integrations.probes import probes
from otel_steptime.timing import current

_TRAINERS = {
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "transformers.trainer": "transformers",
}


class Instrumentation:
    """What `instrument()` returns. As a context manager, it undoes itself."""

    def __init__(self) -> None:
        self._driver = InferredSteps()
        self._patches = Patches()

    def _install(self) -> None:
        probes.push(self._driver)
        lifecycle.before_end.append(self._before_end)
        for module, integration in _TRAINERS.items():
            self._patches.when_imported(
                module,
                lambda found, name=integration: self._add_callback(found.Trainer, name),  # type: ignore[misc]
            )

    def _add_callback(self, trainer_class: type, integration: str) -> None:
        def with_callback(original: Any) -> Any:
            def init(trainer: Any, *args: Any, **kwargs: Any) -> None:
                original(trainer, *args, **kwargs)
                with guard("adding the trainer's callback"):
                    importlib.import_module(f"{__package__}.{integration}").add_callback(trainer)

            return init

        self._patches.wrap(trainer_class, "__init__", with_callback)

    def _before_end(self) -> str | None:
        """Why no step was found, if none was."""
        recorder = current.recorder
        self._driver.close()
        if recorder and any(name != "eval" and loop.begun for name, loop in recorder.loops.items()):
            return None
        seen = self._driver.seen
        if "backward" in seen:
            why = "backward ran, but no torch.optim optimizer stepped"
        elif seen & {"forward", "data"}:
            why = "no backward pass ran and no optimizer stepped"
        else:
            why = "the script used no DataLoader, module or optimizer on its main thread"
        return (
            f"No training step was found: {why}. Wrap the loop in st.steps(loader), or call "
            "st.mark_step() where a step ends."
        )

    def undo(self) -> None:
        global _active
        if _active is self:
            _active = None
            lifecycle.before_end.remove(self._before_end)
            probes.remove(self._driver)
            self._patches.undo()

    def __enter__(self) -> Instrumentation:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.undo()


_active: Instrumentation | None = None


def instrument() -> Instrumentation:
    """Find the steps and their phases with no change to the loop, until `.undo()`."""
    global _active
    if current.disabled_by_environment():
        return Instrumentation()
    if _active is None:
        _active = Instrumentation()
        _active._install()
    return _active


class Instrumentor:
    """The entry point for `opentelemetry-instrument`."""

    def instrument(self, **options: object) -> None:
        instrument()

    def uninstrument(self, **options: object) -> None:
        instrument().undo()
