"""Walks a model by calling `nn.Module`'s methods on the class rather than on the model.

A model may have used their names for other things, as in `self.modules = [...]`.
"""

from __future__ import annotations

from sys import modules
from typing import Any

from otel_steptime._util.diagnostics import ignoring


def parts_of(model: Any) -> list[Any]:
    """Return the model itself and every module in it."""
    return [part for _, part in modules["torch.nn"].Module.named_modules(model)]


def children_of(module: Any) -> dict[str, Any]:
    return dict(modules["torch.nn"].Module.named_children(module))


def weights_of(module: Any, *, recurse: bool = True) -> dict[str, Any]:
    return dict(modules["torch.nn"].Module.named_parameters(module, recurse=recurse))


def weights_updated_by(optimizer: Any) -> list[Any]:
    """Return an optimizer's weights, or none for a framework's own kind of optimizer."""
    with ignoring(AttributeError, KeyError, TypeError):
        return [weight for group in optimizer.param_groups for weight in group["params"]]
    return []
