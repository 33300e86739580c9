"""`Trainer(callbacks=[StepTimeCallback()])` for Lightning."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

from otel_steptime.integrations.phases import phases
from otel_steptime.integrations.trainer import Loop, TrainerSteps, missing_extra

try:
    # The same library under its older name, whose Trainer knows only its own Callback.
    if (
        not TYPE_CHECKING
        and "pytorch_lightning" in sys.modules
        and "lightning.pytorch" not in sys.modules
    ):
        from pytorch_lightning import Callback
    else:
        from lightning.pytorch import Callback
except ImportError as error:
    raise missing_extra("lightning") from error

__all__ = ["StepTimeCallback"]


class StepTimeCallback(Callback):
    """Times the loops "train" and "eval", and logs step time and throughput as steptime/*."""

    def __init__(self) -> None:
        self._steps = TrainerSteps()
        self._global_step = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._steps.start()
        # On the class: a spawned worker may be sent the trainer, and a closure cannot be pickled.
        as_checkpoint = functools.partial(phases().timing, "checkpoint")
        self._steps.patches.wrap(type(trainer), "save_checkpoint", as_checkpoint)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._steps.stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._steps.stop(exception)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._global_step = trainer.global_step
        self._steps.train.begin(number=trainer.global_step)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._steps.train.add_batch(batch)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        before, self._global_step = self._global_step, trainer.global_step
        if before == self._global_step:  # still accumulating
            return
        self._steps.train.next_step()
        every = trainer.log_every_n_steps
        if (
            every
            and before // every < self._global_step // every
            and (metrics := self._steps.metrics())
        ):
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=self._global_step - 1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._steps.train.end()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        stages = {
            "sanity_check": trainer.sanity_checking,
            "test": trainer.testing,
            "predict": trainer.predicting,
        }
        self._steps.eval = Loop(next((name for name, on in stages.items() if on), "eval"))
        self._steps.eval.begin()

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._steps.eval.add_batch(batch)
        self._steps.eval.next_step()

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._steps.eval.end()

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end


def add_callback(trainer: Any) -> None:
    if not any(isinstance(each, StepTimeCallback) for each in trainer.callbacks):
        trainer.callbacks.insert(0, StepTimeCallback())
