"""What we ask PyTorch about itself, without ever importing it.

The only private names of PyTorch that the package uses are here, and each has a test.
"""

from __future__ import annotations

from sys import modules
from typing import Any


def compiling() -> bool:
    """True in code that torch.compile is tracing, and in no other thread."""
    try:
        compiler = modules.get("torch.compiler")
        return compiler is not None and compiler.is_dynamo_compiling()
    except AttributeError:  # another thread is halfway through importing torch
        return False


def profiling() -> bool:
    # Private: nothing public tells, and an unconditional record_function costs as much as
    # several sections. PyTorch's own compiled code reads this flag.
    return getattr(modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False)


def cuda_initialized() -> bool:
    try:
        cuda = modules.get("torch.cuda")
        return cuda is not None and cuda.is_initialized()
    except AttributeError:
        return False


def has_cuda_context(index: int) -> bool:
    # Private: every public way to ask about a device creates a context on it.
    return bool(modules["torch"]._C._cuda_hasPrimaryContext(index))


def process_group_store() -> Any:
    """The key-value store behind the job's process group, or None while there is no group."""
    distributed = modules.get("torch.distributed")
    if not getattr(distributed, "is_initialized", bool)():
        return None
    # Private: the store that init_process_group made has no public getter in torch 2.6.
    return modules["torch.distributed.distributed_c10d"]._get_default_store()


def in_dataloader_worker() -> bool:
    get_worker_info = getattr(modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info is not None and get_worker_info() is not None


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(modules.get("torch"), "Tensor", ()))
