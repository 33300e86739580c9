"""The `Device` interface on `torch.cuda`. Nothing here runs before the job initializes CUDA."""

from __future__ import annotations

import time
from collections.abc import Callable
from sys import modules
from typing import Any

from otel_steptime import torch_state

_POLL_S = 0.0005


class CudaDevice:
    def __init__(self, index: int | None = None) -> None:
        self._wanted = index
        self._index: int | None = None
        self._stream = self._seen_stream = None

    in_use = staticmethod(torch_state.cuda_initialized)

    def capturing(self) -> bool:
        return bool(modules["torch.cuda"].is_current_stream_capturing())

    def stream(self, *, choose: bool) -> Any:
        if choose:
            self._index = self._choose()
        if self._index is None:
            return None
        # Events need torch.cuda's stream, which takes six times as long to get as this one.
        seen = modules["torch.accelerator"].current_stream(self._index)
        if not seen == self._seen_stream:  # noqa: SIM201 - a stream has no quick `!=`
            self._seen_stream, self._stream = (
                seen,
                modules["torch.cuda"].current_stream(self._index),
            )
        return self._stream

    def _choose(self) -> int | None:
        cuda = modules["torch.cuda"]
        preferred: int = cuda.current_device() if self._wanted is None else self._wanted
        count = cuda.device_count()
        if preferred < count and torch_state.has_cuda_context(preferred):
            return preferred
        if self._wanted is not None:
            return None
        used = [index for index in range(count) if torch_state.has_cuda_context(index)]
        return used[0] if len(used) == 1 else self._index

    def record(self, stream: Any, event: Any) -> Any:
        if event is None:
            event = modules["torch.cuda"].Event(enable_timing=True)
        event.record(stream)
        return event

    def finished(self, event: Any) -> bool:
        return bool(event.query())

    def wait(self, event: Any, seconds: float) -> None:
        _poll(event, seconds)

    def elapsed_ms(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end))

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
        if self._event is not None:
            if modules["torch.cuda"].is_current_stream_capturing() or not _poll(
                self._event, wait_s
            ):
                return False
            self._event = None
            self._deliver(self._copy.item())
        return True

    def give_up(self) -> None:
        if self._event is not None:
            self._event = None
            self._deliver(None)
