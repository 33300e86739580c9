"""Sees each operator of a step, and leaves it as it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# Private, though documented: the public FlopCounterMode decomposes operators, and so changes bits.
from torch.utils._python_dispatch import TorchDispatchMode


class Watching(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, see: Callable[..., None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._see = see

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back as the operators on this rank's own shard
        result = func(*args, **(kwargs or {}))
        self._see(func, args, kwargs or {}, result)
        return result


def eagerly() -> Any:
    return torch.compiler.set_stance("force_eager")
