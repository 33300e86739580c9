"""A PyTorch dispatch mode that observes each operator without changing it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# Private, though documented: the public FlopCounterMode decomposes operators, and so changes bits.
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

# Under a dispatch mode, earlier versions run compiled code eagerly or compile it again.
LEAVES_COMPILED_CODE = torch.__version__ >= "2.10"
innermost: Callable[[], object] = _get_current_dispatch_mode


class OperatorMode(TorchDispatchMode):
    """Runs each operator, and then calls `see(operator, args, kwargs, result)`."""

    supports_higher_order_operators = True

    def __init__(self, see: Callable[..., None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._see = see

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kinds = {kind.__name__ for kind in types}
        if "DTensor" in kinds:
            return NotImplemented  # DTensor then runs operators on this rank's shard, which we see
        result = func(*args, **(kwargs or {}))
        # DTensor and the compiler work out shapes on tensors with no data. That is no work.
        if kinds.isdisjoint(("FakeTensor", "FunctionalTensor")) and not _has_no_data(result):
            self._see(func, args, kwargs or {}, result)
        return result


def _has_no_data(result: Any) -> bool:
    first = result[0] if isinstance(result, tuple | list) and result else result
    return isinstance(first, torch.Tensor) and (
        first.is_meta or type(first).__name__ == "FakeTensor"
    )
