"""What a launcher's variables say about this process."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from otel_steptime.settings import variable


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1


# The innermost launcher first: torchrun often runs under srun.
_LAUNCHERS = (
    ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"),
)
_LAUNCH_NAMES = (
    ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"),
    ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_CLUSTER_NAME", "SLURM_RESTART_COUNT"),
)


def number(name: str) -> int | None:
    value = variable(name) or ""
    return int(value) if value.isdecimal() else None


def detect() -> Launch:
    for names in _LAUNCHERS:
        rank, local_rank, size = map(number, names)
        if rank is None or size is None or rank >= size:
            continue
        if names[0] == "SLURM_PROCID" and rank == 0 and not variable("SLURM_STEP_ID"):
            continue  # the batch script itself, which is one process whatever --ntasks says
        return Launch(rank, local_rank or 0, size)
    return Launch()


def ranks_on_this_host() -> int:
    """Those that share its cores. Slurm gives each task cores of its own."""
    return number("LOCAL_WORLD_SIZE") or number("OMPI_COMM_WORLD_LOCAL_SIZE") or 1


def attempt() -> int:
    return number("TORCHELASTIC_RESTART_COUNT") or 0


def run_id(ordinal: int) -> str | None:
    """An id that all ranks derive alike, where Slurm or MPI names this very launch."""
    if variable("RANK") and variable("TORCHELASTIC_RUN_ID"):
        return None  # one Slurm step may launch torchrun many times
    for names in _LAUNCH_NAMES:
        values = [variable(name) for name in names]
        if all(values[:2]) if names[0].startswith("SLURM") else any(values[:2]):
            everything = [variable(name) for group in _LAUNCH_NAMES for name in group]
            return hashlib.blake2b(repr((everything, ordinal)).encode(), digest_size=6).hexdigest()
    return None
