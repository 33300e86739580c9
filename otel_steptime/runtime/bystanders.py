"""Whether a job would stand still while we report on its main thread, after a fatal signal.

A scheduler sends its signal to all of a job's processes. If the job could see one of them die, it
might begin its clean-up, and be killed halfway through overwriting a checkpoint. So the only other
threads and child processes that we accept are those that are known to run none of its code.
"""

from __future__ import annotations

import os
import threading
from pathlib import Path

from otel_steptime._util.diagnostics import ignoring
from otel_steptime._util.stacks import Call, job_stacks

# Threads that run none of the job's code, by the module in which they begin.
_PASSIVE_THREADS = (
    *("multiprocessing.queues", "torch.utils.data._utils.pin_memory", "torch._inductor."),
    *("tqdm.", "rich.live", "opentelemetry.", "tensorboard", "wandb.", "mlflow.", "sentry_sdk."),
)
# Such child processes, by a word in their name or command. The first is a DataLoader worker.
_PASSIVE_CHILDREN = (
    *(b"pt_data_worker", b"torch_shm_manager", b"compile_worker", b"wandb-core"),
    *(b"multiprocessing.resource_tracker", b"multiprocessing.forkserver"),
)
# The ids of the passive children at the latest check, which need not be looked up again.
_known_passive: set[str] = set()


def job_is_alone() -> bool:
    """Return false if the job has a thread or child process of its own, or if we cannot tell."""
    stacks = job_stacks()
    stacks.pop(threading.main_thread().ident or 0, None)
    if not all(map(_is_passive_thread, stacks.values())):
        return False
    with ignoring(OSError):
        children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
        _known_passive.intersection_update(children)
        for child in set(children) - _known_passive:
            if not _is_passive_child(child):
                return False
            _known_passive.add(child)
        return True
    return False


def _is_passive_thread(stack: list[Call]) -> bool:
    modules = [call.module for call in stack if call.module != "threading"]
    is_idle_pool = modules == ["concurrent.futures.thread"]  # only the job gives it work
    return is_idle_pool or (bool(modules) and modules[0].startswith(_PASSIVE_THREADS))


def _is_passive_child(process_id: str) -> bool:
    with ignoring(FileNotFoundError, ProcessLookupError):
        texts = (Path("/proc", process_id, name).read_bytes() for name in ("comm", "cmdline"))
        return any(word in text for text in texts for word in _PASSIVE_CHILDREN)
    return True  # it has ended
