"""Finds how many ranks share a batch, as in tensor or pipeline parallelism, to count it once."""

from __future__ import annotations

import math
import re
import sys
from typing import Any

from otel_steptime._util import torch_state
from otel_steptime._util.diagnostics import guard, ignoring
from otel_steptime._util.model_parts import weights_updated_by
from otel_steptime._util.patches import Patches
from otel_steptime.aggregate.monitor import Monitor, RunContext
from otel_steptime.aggregate.totals import OWN_COUNT, Totals
from otel_steptime.instrumentation.communication import CommunicationMonitor
from otel_steptime.record.recorder import Listener

_GUARD = guard("finding the data-parallel size")
# The names that people give to a device mesh's dimensions.
_TENSOR = re.compile(r"e?tp|mp|model|(tensor|model)_?parallel|tensor")
_PIPELINE = re.compile(r"pp|pipe(line)?(_?parallel)?")
_DATA = re.compile(r".*(dp|data|replica|shard|batch|ep|expert).*")
# Groups in which ranks split a sequence, or that a library makes which we do not ask.
_UNCLEAR = re.compile(r"mesh_(cp|sp|context|seq).*|(TENSOR|PIPELINE|CONTEXT).*_GROUP")
_NO_RATE = (
    "Some ranks share their batches, and we cannot tell how many, so the job has no rate. Set "
    "data_parallel_size to the number of different batches in a step."
)
_NO_EVIDENCE = (
    "Nothing shows that the ranks work on different batches, so the job has no rate of samples or "
    "tokens. Set data_parallel_size to the number of different batches in a step."
)
_MAX_REDUCED = 10_000


class ParallelismMonitor(Monitor, Listener):
    """Infers the data-parallel size from meshes, process groups, samplers and frameworks."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._patches = Patches()
        self._hook: Any = None
        self._has_begun = self._has_seen_weights = self._is_unclear = False
        self._tensor = self._pipeline = 1  # the tensor-parallel and pipeline-parallel sizes
        self._stated: int | None = None  # the data-parallel size, if a framework states it
        self._has_own_batches = False  # something shows that the ranks' data differs
        self._reduced: set[int] = set()  # the addresses of what was all-reduced before an update
        self._groups = 0  # how many process groups have been examined
        self._patience = 200  # how many more steps to wait for an optimizer to show its weights

    @classmethod
    def is_enabled(cls, run: RunContext) -> bool:
        return run.settings.data_parallel_size is None

    def on_ranks_known(self) -> None:
        if self._has_begun or self.run.identity().world_size == 1:
            return
        self._has_begun = True
        self.run.recorder.listen_to_steps(self)
        self._patches.when_imported("torch.distributed.pipelining.stage", self._ask_stages)
        self._patches.when_imported("torch.distributed.device_mesh", self._ask_meshes)
        self._patches.when_imported("deepspeed.runtime.engine", self._ask_deepspeed)
        self._patches.when_imported("torch.utils.data.distributed", self._ask_samplers)
        self._patches.when_imported("torch.distributed", self._ask_reductions)

    def before_step(self) -> bool:
        """Hook the optimizers until one has shown its weights. Returns whether to be called again.

        This may run in an optimizer's post-hook, so only the pre-hooks are safe to change.
        """
        module = sys.modules.get("torch.optim.optimizer")
        if self._hook is None and module:
            self._hook = module.register_optimizer_step_pre_hook(
                self._patches.uncompiled(self._inspect_weights)
            )
            self._patches.on_undo(self._hook.remove)
        self._patience -= 1
        goes_on = self._patience > 0 and not self._has_seen_weights
        if self._hook and not goes_on:
            self._hook.remove()
        return goes_on

    def _ask_stages(self, module: Any) -> None:
        def ask(stage: Any) -> None:
            self._pipeline = stage.group_size

        self._patches.call_before(module.PipelineStage, "forward_one_chunk", ask)

    def _ask_meshes(self, module: Any) -> None:
        """Read the names of a device mesh's dimensions from the mesh itself.

        A dimension that spans all ranks gets no process group of its own that would bear its name.
        """

        def ask(mesh: Any) -> None:
            for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=False):
                self._inspect_group(f"mesh_{name}", size)

        self._patches.call_before(module.DeviceMesh, "get_group", ask)

    def _ask_deepspeed(self, module: Any) -> None:
        def ask(engine: Any) -> None:
            self._stated = engine.dp_world_size

        self._patches.call_before(module.DeepSpeedEngine, "_take_model_step", ask)

    def _ask_samplers(self, module: Any) -> None:
        def ask(sampler: Any) -> None:
            self._has_own_batches |= sampler.num_replicas == self.run.identity().world_size

        self._patches.call_before(module.DistributedSampler, "__iter__", ask)

    def _ask_reductions(self, module: Any) -> None:
        """Note which tensors are all-reduced, since a script may average its gradients by hand."""

        def before(tensor: Any, *args: Any, **kwargs: Any) -> None:
            if not self._has_seen_weights and len(self._reduced) < _MAX_REDUCED:
                self._reduced.add(_address_of(tensor))

        self._patches.call_around(module, "all_reduce", before)

    def _inspect_weights(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """Look at the first optimizer's weights for signs of data or tensor parallelism."""
        if self._has_seen_weights:
            return
        self._has_seen_weights = True
        with _GUARD:
            weights = weights_updated_by(optimizer)
            gradients = {_address_of(each.grad) for each in weights} - {0}
            self._has_own_batches |= len(gradients & self._reduced) > len(gradients) / 2
            self._has_own_batches |= any(hasattr(each, "_fsdp_flattened") for each in weights)
            spread = [each for each in weights if hasattr(type(each), "device_mesh")]
            self._has_own_batches |= bool(spread)  # a mesh says which ranks do share theirs
            for mesh in {each.device_mesh for each in spread}:
                placements = [each.placements for each in spread if each.device_mesh == mesh]
                sizes = [
                    self._ranks_sharing_a_batch(mesh, at, placements) for at in range(mesh.ndim)
                ]
                self._tensor = max(self._tensor, math.prod(sizes))

    def _ranks_sharing_a_batch(self, mesh: Any, at: int, placements: list[Any]) -> int:
        """Return how many ranks along the mesh's dimension `at` have the same batch.

        The dimension's name decides. With no name, split weights mean FSDP if the job uses it, and
        else tensor parallelism. A mesh with both is unclear.
        """
        name = mesh.mesh_dim_names[at] if mesh.mesh_dim_names else ""
        is_split = any(not each[at].is_replicate() for each in placements)
        if _DATA.fullmatch(name) or mesh.size(at) == 1:
            return 1
        if _TENSOR.fullmatch(name) or (is_split and not _uses_fsdp()):
            return int(mesh.size(at))
        is_hybrid = all(each[0].is_replicate() for each in placements) and mesh.ndim == 2
        self._is_unclear |= not (_uses_fsdp() and (mesh.ndim == 1 or is_hybrid))
        return 1

    def between_steps(self) -> None:
        if not self._has_begun:
            return
        groups = torch_state.process_groups()
        if len(groups) != self._groups:
            for group in groups:
                self._inspect_group(str(getattr(group, "group_desc", "")), group.size())
            self._groups = len(groups)

    def _inspect_group(self, purpose: str, size: int) -> None:
        """Take the tensor-parallel or pipeline size from a process group's description."""
        self._is_unclear |= size > 1 and _UNCLEAR.fullmatch(purpose) is not None
        if purpose.startswith("mesh_") and _TENSOR.fullmatch(purpose[5:]):
            self._tensor = max(self._tensor, size)
        if purpose.startswith("mesh_") and _PIPELINE.fullmatch(purpose[5:]):
            self._pipeline = max(self._pipeline, size)

    def on_snapshot(self, totals: Totals) -> None:
        world = totals.identity.world_size
        size, rest = divmod(world, self._tensor * self._pipeline)
        if self._stated is None and (self._is_unclear or rest):
            totals.may_share_batches = True
            totals.notes.append(_NO_RATE)
        elif (size := self._stated or size) < world:
            totals.data_parallel_size = size
            totals.notes.append(f"Every {world // size} ranks share a batch, which counts once.")
        elif world > 1 and not self._is_data_parallel():
            totals.is_data_parallel = False
            if any(set(loop.origins.values()) - {OWN_COUNT} for loop in totals.loops):
                totals.notes.append(_NO_EVIDENCE)

    def _is_data_parallel(self) -> bool:
        waits = self.run.find(CommunicationMonitor)
        return bool(self._has_own_batches or self._stated or (waits and waits.has_seen_replicas))

    def stop(self) -> None:
        self._patches.undo()


def _address_of(tensor: Any) -> int:
    with ignoring(RuntimeError):  # a sparse tensor has none
        return int(tensor.data_ptr()) if torch_state.is_plain_tensor(tensor) else 0
    return 0


def _uses_fsdp() -> bool:
    """FSDP2 makes a subclass of this for each kind of module that it shards."""
    base = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return base is not None and any(hasattr(each, "forward") for each in base.__subclasses__())
