"""The `Device` interface on `torch.cuda`. Nothing here runs before the job initializes CUDA."""

from __future__ import annotations

import time
from collections.abc import Callable
from sys import modules
from typing import Any

from otel_steptime import torch_state

_POLL_S = 0.0005


class CudaDevice:
    """It uses `torch.Event` and `torch.accelerator`, which cost half of `torch.cuda`'s own."""

    def __init__(self, index: int | None = None) -> None:
        self._wanted = index
        self._index: int | None = None

    in_use = staticmethod(torch_state.cuda_initialized)

    def capturing(self) -> Any:
        return modules["torch.cuda"].is_current_stream_capturing()

    def stream(self, *, choose: bool) -> Any:
        if choose:
            self._index = self._choose()
        if self._index is None:
            return None
        return modules["torch.accelerator"].current_stream(self._index)

    def _choose(self) -> int | None:
        cuda = modules["torch.cuda"]
        preferred: int = cuda.current_device() if self._wanted is None else self._wanted
        if preferred == self._index:
            return preferred
        used = [i for i in range(cuda.device_count()) if torch_state.has_cuda_context(i)]
        if preferred in used:
            return preferred
        return used[0] if len(used) == 1 and self._wanted is None else self._index

    def record(self, stream: Any, event: Any) -> Any:
        if event is None:
            event = modules["torch"].Event("cuda", enable_timing=True)
        event.record(stream)
        return event

    def finished(self, event: Any) -> Any:
        return event.query()

    def wait(self, event: Any, seconds: float) -> None:
        _poll(event, seconds)

    def elapsed_ms(self, start: Any, end: Any) -> Any:
        return start.elapsed_time(end)

    def synchronize(self) -> None:
        modules["torch.cuda"].synchronize(self._index)


def _poll(event: Any, seconds: float) -> bool:
    # Event.synchronize() has no timeout, and would hang with a hung collective.
    deadline = time.monotonic() + seconds
    while not event.query():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_S)
    return True


class CudaDownload:
    """Copies a one-element tensor to the host behind the queued kernels, with no stall."""

    def __init__(self, tensor: Any, deliver: Callable[[object], None]) -> None:
        cuda = modules["torch.cuda"]
        self._deliver = deliver
        self._event = None
        if not cuda.is_current_stream_capturing():  # a captured value does not exist yet
            self._copy = tensor.detach().to("cpu", non_blocking=True)
            self._event = cuda.Event()
            self._event.record(cuda.current_stream(tensor.device))

    def poll(self, wait_s: float = 0.0) -> bool:
        """Deliver the value if it has arrived, and say whether it has."""
        if self._event is not None:
            capturing = modules["torch.cuda"].is_current_stream_capturing()
            if capturing or not _poll(self._event, wait_s):
                return False
            self._event = None
            self._deliver(self._copy.item())
        return True

    def give_up(self) -> None:
        if self._event is not None:
            self._event = None
            self._deliver(None)
