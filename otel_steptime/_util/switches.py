"""Where PyTorch's speed switches apply. The findings and `steptime try` both ask here."""

from __future__ import annotations

import sys
from typing import Any

from otel_steptime._util.model_parts import weights_updated_by

# For each experiment: what the user's line looks like that would have to change.
SOURCE_PATTERNS = {
    "fused_optimizer": r"\b(AdamW?|SGD|Adagrad)\(",
    "no_recomputation": (
        r"gradient_checkpointing(_enable\(|\s*=\s*True)|\bcheckpoint(_sequential)?\("
    ),
    "no_anomaly_mode": r"detect_anomaly\s*(\((?!False)|=\s*True)",
    "no_tracemalloc": r"tracemalloc\.start",
    "threads": r"set_num_threads\(",
}
_LEAST_CHANNELS = 8  # with fewer, channels_last does not fill a vector register


def can_be_fused(optimizer: Any) -> bool:
    """Whether it is one of PyTorch's own optimizers, and `fused=True` would work and is not set."""
    optim = sys.modules["torch.optim"]
    groups = optimizer.param_groups
    is_plain_sgd = type(optimizer) is optim.SGD and not groups[0]["momentum"]
    if type(optimizer) not in (optim.Adam, optim.AdamW, optim.SGD) or is_plain_sgd:
        return False
    if any(group.get("fused") or group.get("differentiable") for group in groups):
        return False
    weights = weights_updated_by(optimizer)
    return all(
        type(weight) is sys.modules["torch.nn"].Parameter
        and weight.is_floating_point()
        and (weight.is_cpu or weight.is_cuda)
        and (weight.grad is None or not weight.grad.is_sparse)
        for weight in weights
    )


def suits_channels_last(images: Any) -> bool:
    """Whether a convolution's input is in the default memory format, and has enough channels."""
    if images.ndim != 4 or images.shape[1] < _LEAST_CHANNELS:
        return False
    return not images.is_contiguous(memory_format=sys.modules["torch"].channels_last)
