"""`count_flops`: a probe that counts the operators of a step, now and then."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from contextlib import ExitStack
from threading import get_ident
from typing import Any

from otel_steptime import torch_state
from otel_steptime.diagnostics import guard
from otel_steptime.flops.precision import Precision
from otel_steptime.fold.flops import READINGS, FlopTable
from otel_steptime.imports import own_imports
from otel_steptime.process import process

_GUARD = guard("counting FLOPs")
_MAX_COUNTS = 8
_STRANGERS = 2  # in a row. An epoch's short last batch is not worth a count


class FlopCounter:
    names = READINGS

    def __init__(self, precision: Precision) -> None:
        self.table = FlopTable()
        self.unknown: dict[str, None] = {}  # operators with no formula
        self._precision = precision
        self._flops = self._reads_uncounted = self._elements = 0
        self._counting: ExitStack | None = None
        self._thread = 0
        self._counts = self._updates_left = 0

    def start(self) -> None:
        pass

    def read(self) -> tuple[int, int, int]:
        """A step was counted whole if the second figure has not grown in it."""
        self._reads_uncounted += self._counting is None
        return self._flops, self._reads_uncounted, self._elements

    def stop(self) -> None:
        if self._counting is not None and get_ident() == self._thread:
            counting, self._counting = self._counting, None
            self.table.strangers = 0
            with _GUARD:
                counting.close()

    def see_batch(self, batch: object, depth: int = 0) -> None:
        if torch_state.is_tensor(batch):
            self._elements += batch.numel()  # type: ignore[attr-defined]
        elif isinstance(batch, list | tuple | Mapping) and depth < 3:
            for each in batch.values() if isinstance(batch, Mapping) else batch:
                self.see_batch(each, depth + 1)

    def before_step(self) -> bool:
        """Returns whether to be called again."""
        self._updates_left -= 1
        if self._updates_left == 0:
            self.stop()
            self._flush()
        done = self._counts >= _MAX_COUNTS or self.table.has_own_count
        due = not self._counts or self.table.strangers >= _STRANGERS
        if self._counting is None and due and not done and "torch" in sys.modules:
            # Where a count has failed, a step may have several optimizers, and we saw only one.
            self._updates_left = 1 if self.table.known else 1 + 2 * self._counts
            self._counts += 1
            self._begin()
        elif not self.table.known:
            self._flush()
        return self._counting is not None or not done

    @staticmethod
    def _flush() -> None:
        if process.recorder:
            process.recorder.flush()

    def _begin(self) -> None:
        with own_imports():
            from otel_steptime.flops import formulas, mode

        self._formula, self._thread = formulas.flops_of, get_ident()
        with ExitStack() as counting:
            counting.enter_context(mode.eagerly())
            counting.enter_context(mode.Watching(self._see))
            self._counting = counting.pop_all()

    def _see(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        with _GUARD:
            flops = self._formula(operator, args, kwargs, result)
            if flops is None and len(self.unknown) < 8:
                self.unknown[str(operator.name())] = None
            elif flops and not _is_extra_work():
                self._flops += flops
                self._precision.add(args[1].dtype, flops, convolution="conv" in operator.name())


def _is_extra_work() -> bool:
    """A recomputation, a loader's augmentation, or an optimizer's own matrix products."""
    recomputing = torch_state.in_backward() and sys.modules["torch"].is_grad_enabled()
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if (recomputing and "checkpoint" in module) or module.startswith("torch.utils.data."):
            return True
        if module.startswith("torch.optim.") and frame.f_code.co_name != "wrapper":
            return "lbfgs" not in module  # which runs the model
    return False
