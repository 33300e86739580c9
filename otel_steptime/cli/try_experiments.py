"""The changes that `steptime try` can apply to a job from outside.

To add one, write a subclass of `Experiment`, and list it at the end of this file.
"""

from __future__ import annotations

import functools
import gc
import inspect
import shutil
import sys
import tracemalloc
from typing import Any

from otel_steptime._util.model_parts import parts_of, weights_of
from otel_steptime._util.patches import Patches
from otel_steptime.cli.try_messages import Survey
from otel_steptime.report.user_terms import code_under

_SOME_WAIT = 0.05  # of a step
_NOT_ON_A_GPU = "the job does not run on a CUDA device"
_NO_LOADER = "the job has no DataLoader"


class Experiment:
    name = ""
    changes_loading = False  # so its samples must be checked
    depends_on_others = False  # so it is also tried on top of the winners
    is_slow_to_start = False
    condition: str | None = None  # for its safety, which a short trial cannot check

    def __init__(self, survey: Survey) -> None:
        self.survey = survey

    def obstacle(self) -> str | None:
        """Say why this does not apply to the job, or return None.

        By default a finding must advise it.
        """
        return None if self.name in self.survey.advised else "the job does not make this mistake"

    def edit(self) -> str:
        """Return the edit by which the user gets the same change."""
        return self._code("")

    def before_script(self, torch: Any, patches: Patches) -> None:
        """Called as soon as the script has imported PyTorch."""

    def after_first_step(self, torch: Any, models: list[Any], owned: set[int]) -> None:
        """`models` are the outermost modules, and `owned` the ids of the optimizers' weights."""

    def _code(self, value: object) -> str:
        survey = self.survey
        return code_under(survey.trainer, survey.trainer_arguments, self.name, value) or ""


def _override_arguments(patches: Patches, owner: Any, name: str, **changes: Any) -> None:
    """Make every call of that function get these arguments."""

    def overriding(original: Any) -> Any:
        signature = inspect.signature(original)

        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            for key, value in changes.items():
                bound.arguments[key] = value(bound.arguments) if callable(value) else value
            return original(*bound.args, **bound.kwargs)

        return call

    patches.wrap(owner, name, overriding)


class Workers(Experiment):
    name, changes_loading = "workers", True

    @property
    def _count(self) -> int:
        """More than one worker would each replay a stream that is not sharded."""
        loader = self.survey.loader
        if loader is None or loader.is_stream:
            return max(1, loader.workers if loader else 0)
        return self.survey.workers_needed or 1

    def obstacle(self) -> str | None:
        if self.survey.loader is None:
            return _NO_LOADER
        if self.survey.data_share < _SOME_WAIT:
            return "the job hardly waits for data"
        return None if self._count > self.survey.loader.workers else "it has enough workers"

    def edit(self) -> str:
        return self._code(self._count)

    def before_script(self, torch: Any, patches: Patches) -> None:
        _override_arguments(
            patches, torch.utils.data.DataLoader, "__init__", num_workers=self._count
        )


class PersistentWorkers(Experiment):
    name, changes_loading = "persistent_workers", True
    condition = "safe only if the dataset is never changed between epochs"

    def obstacle(self) -> str | None:
        loader = self.survey.loader
        if loader is None or not loader.workers:
            return "the job has no loader with workers"
        return "its workers persist already" if loader.persistent else None

    def before_script(self, torch: Any, patches: Patches) -> None:
        _override_arguments(
            patches,
            torch.utils.data.DataLoader,
            "__init__",
            persistent_workers=lambda given: given.get("num_workers", 0) > 0,
        )


class PinMemory(Experiment):
    name = "pin_memory"

    def obstacle(self) -> str | None:
        if self.survey.device != "cuda" or self.survey.loader is None:
            return _NO_LOADER if self.survey.device == "cuda" else _NOT_ON_A_GPU
        return "its batches are pinned already" if self.survey.loader.pinned else None

    def before_script(self, torch: Any, patches: Patches) -> None:
        _override_arguments(patches, torch.utils.data.DataLoader, "__init__", pin_memory=True)


class Threads(Experiment):
    name = "threads"

    def obstacle(self) -> str | None:
        if self.survey.device != "cpu" and self.survey.threads <= self.survey.cores:
            return "the model does not run on the CPU"
        return (
            "it has one thread for each core" if self.survey.threads == self.survey.cores else None
        )

    def edit(self) -> str:
        return self._code(self.survey.cores)

    def after_first_step(self, torch: Any, models: list[Any], owned: set[int]) -> None:
        torch.set_num_threads(self.survey.cores)


class FusedOptimizer(Experiment):
    name = "fused_optimizer"

    def obstacle(self) -> str | None:
        return None if self.survey.optimizer_to_fuse else "it has no optimizer that could be fused"

    def edit(self) -> str:
        return self._code(self.survey.optimizer_to_fuse)

    def before_script(self, torch: Any, patches: Patches) -> None:
        kind = getattr(torch.optim, self.survey.optimizer_to_fuse or "")
        _override_arguments(patches, kind, "__init__", fused=True, foreach=None)


class ChannelsLast(Experiment):
    name = "channels_last"

    def obstacle(self) -> str | None:
        applies = self.survey.is_channels_first
        return None if applies else "it has no 2-D convolutions in the default memory format"

    def after_first_step(self, torch: Any, models: list[Any], owned: set[int]) -> None:
        for model in models:
            model.to(memory_format=torch.channels_last)
        # The optimizer's state must have its weight's layout, as it has after the user's edit.
        for optimizer in (
            x for x in gc.get_objects() if issubclass(type(x), torch.optim.Optimizer)
        ):
            for weight, state in getattr(optimizer, "state", {}).items():
                for key, value in state.items():
                    if torch.is_tensor(value) and value.ndim == 4 and value.shape == weight.shape:
                        state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


class Tf32(Experiment):
    name = "tf32"

    def obstacle(self) -> str | None:
        survey = self.survey
        if survey.device != "cuda" or not survey.has_tensor_cores:
            return "the job does not run on a GPU with TF32"
        flags = (
            survey.flags.get(f"torch.backends.cuda.matmul.{x}")
            for x in ("fp32_precision", "allow_tf32")
        )
        is_on = bool({"tf32", "True"} & set(flags))
        return (
            "its matrix products are not plain float32" if is_on or not survey.is_float32 else None
        )

    def before_script(self, torch: Any, patches: Patches) -> None:
        torch.set_float32_matmul_precision("high")


class CudnnBenchmark(Experiment):
    name = "cudnn_benchmark"

    def obstacle(self) -> str | None:
        if self.survey.device != "cuda" or not self.survey.has_convolutions:
            return "the job has no convolutions on a CUDA device"
        is_on = self.survey.flags.get("torch.backends.cudnn.benchmark") == "True"
        return "it is on already" if is_on else None

    def after_first_step(self, torch: Any, models: list[Any], owned: set[int]) -> None:
        torch.backends.cudnn.benchmark = True


class Bfloat16(Experiment):
    name, depends_on_others = "bf16", True

    def obstacle(self) -> str | None:
        if not self.survey.has_tensor_cores:
            return "this device has no fast bfloat16"
        return None if self.survey.is_float32 else "the model does not run in plain float32"

    def edit(self) -> str:
        return self._code(self.survey.device)

    def after_first_step(self, torch: Any, models: list[Any], owned: set[int]) -> None:
        running: list[Any] = []

        def enter(*_: object) -> None:
            running.append(torch.autocast(self.survey.device, torch.bfloat16))
            running[-1].__enter__()

        def leave(model: Any, args: object, output: Any) -> Any:
            running.pop().__exit__(None, None, None)
            widen = sys.modules["torch.utils._pytree"].tree_map_only
            return widen(
                torch.Tensor, lambda x: x.float() if x.dtype is torch.bfloat16 else x, output
            )

        for model in models:
            model.register_forward_pre_hook(enter)
            model.register_forward_hook(leave, always_call=True)


class Compile(Experiment):
    name, depends_on_others, is_slow_to_start = "compile", True, True

    def obstacle(self) -> str | None:
        if self.survey.is_compiled:
            return "the job compiles already"
        has_compiler = any(map(shutil.which, ("g++", "c++", "gcc", "clang++")))
        return None if has_compiler else "this machine has no C++ compiler"

    def after_first_step(self, torch: Any, models: list[Any], owned: set[int]) -> None:
        for model in models:
            model.compile()


class NoAnomalyMode(Experiment):
    name = "no_anomaly_mode"

    def before_script(self, torch: Any, patches: Patches) -> None:
        turn = torch.set_anomaly_enabled
        patches.wrap(torch, "set_anomaly_enabled", lambda _: lambda *_: turn(False))


class NoTracemalloc(Experiment):
    name = "no_tracemalloc"

    def edit(self) -> str:
        return "take out tracemalloc.start()"

    def after_first_step(self, torch: Any, models: list[Any], owned: set[int]) -> None:
        tracemalloc.stop()


class GcFreeze(Experiment):
    name = "gc_freeze"

    def edit(self) -> str:
        return "gc.freeze(), after the first step"

    def after_first_step(self, torch: Any, models: list[Any], owned: set[int]) -> None:
        gc.freeze()


class FlushDenormal(Experiment):
    name = "flush_denormal"

    def edit(self) -> str:
        return "torch.set_flush_denormal(True)"

    def before_script(self, torch: Any, patches: Patches) -> None:
        torch.set_flush_denormal(True)


class NoRecomputation(Experiment):
    name = "no_recomputation"

    def edit(self) -> str:
        return self._code("") or "turn activation checkpointing off"

    def before_script(self, torch: Any, patches: Patches) -> None:
        patches.when_imported("torch.utils.checkpoint", functools.partial(self._bypass, patches))

    @staticmethod
    def _bypass(patches: Patches, module: Any) -> None:
        own = inspect.signature(module.checkpoint).parameters.keys() | {"preserve_rng_state"}

        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **{key: kwargs[key] for key in kwargs.keys() - own})

        patches.wrap(module, "checkpoint", lambda _: call)

    def after_first_step(self, torch: Any, models: list[Any], owned: set[int]) -> None:
        for part in (part for model in models for part in parts_of(model)):
            if vars(part).get("gradient_checkpointing") is True:  # as Transformers' layers have
                part.gradient_checkpointing = False


class FreezeUnused(Experiment):
    name = "freeze_unused"

    def edit(self) -> str:
        return "requires_grad_(False) on the weights that are in no optimizer"

    def after_first_step(self, torch: Any, models: list[Any], owned: set[int]) -> None:
        for weight in (each for model in models for each in weights_of(model).values()):
            if id(weight) not in owned:
                weight.requires_grad_(False).grad = None


EXPERIMENTS: dict[str, type[Experiment]] = {
    kind.name: kind
    for kind in (
        NoAnomalyMode,
        NoTracemalloc,
        GcFreeze,
        FlushDenormal,
        NoRecomputation,
        FreezeUnused,
        Workers,
        PersistentWorkers,
        PinMemory,
        Threads,
        FusedOptimizer,
        ChannelsLast,
        Tf32,
        CudnnBenchmark,
        Bfloat16,
        Compile,
    )
}
