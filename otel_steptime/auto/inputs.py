"""What a model's inputs say of its work: how many samples, and how many tokens."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from otel_steptime.base.model_parts import parts_of, weights_of
from otel_steptime.base.torch_state import is_tensor
from otel_steptime.loaders.batch_size import FIRST_DIMENSION, NO_SIZE, Size, size_of

_MAX_CALLS = 8  # more for one backward pass is a rollout, where no input is the batch
_MAX_KEPT = 1000
_FIRST = "the first dimension of the model's input"
_SECOND = "the second dimension of the model's sequence-first input"
BackwardSizes = tuple[Size, int | None]  # see `CallSizes.take`
_UNCLEAR: Size = None, "nothing: the model's inputs disagree on the batch size"


class Model:
    """What we know of an outermost module."""

    def __init__(self, module: Any, since: int) -> None:
        self.since = since  # how many updates there had been when it first ran
        nn, parts = sys.modules["torch.nn"], parts_of(module)
        self.has_weights = any(weights_of(part, recurse=False) for part in parts)
        self.has_embedding = any(isinstance(part, nn.Embedding) for part in parts)
        self.compiled = any(
            hasattr(type(part), "dynamo_ctx") or "dynamo_ctx" in vars(part) for part in parts
        )
        # Which dimension of its input is the batch. None until a sequence-first layer has shown it.
        self.batch_dimension = None if any(map(is_sequence_first, parts)) else 0

    def learn_layout(self, inputs: Any, layer_batch: int) -> None:
        """Find the input's batch dimension from the batch size that one of its layers saw."""
        tensor = _first_tensor(inputs)
        shape = () if tensor is None else tuple(tensor.shape[:2])
        if shape.count(layer_batch) < 2:
            self.batch_dimension = int(shape[1:] == (layer_batch,))

    def size(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Size:
        tensor_first = bool(args) and is_tensor(args[0])
        is_flat = tensor_first and args[0].ndim < 2
        if not self.has_weights or (is_flat and not self.has_embedding):
            return NO_SIZE  # a loss, whose input may be flattened, or one sample with no batch
        if self.batch_dimension == 0 and len(args) == 1 and not kwargs and tensor_first:
            return NO_SIZE if is_flat else (int(args[0].size(0)), _FIRST)
        if self.batch_dimension != 0 and (tensor := _first_tensor(args or kwargs)) is not None:
            known = self.batch_dimension == 1 or len(set(tensor.shape[:2])) == 1
            return (int(tensor.shape[1]), _SECOND) if known and tensor.ndim > 1 else _UNCLEAR
        amount, origin = size_of((*args, kwargs))
        if amount is None:
            return _UNCLEAR if origin else NO_SIZE
        return amount, _FIRST if origin == FIRST_DIMENSION else origin


def tokens_of_call(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, str] | None:
    first = args[0] if args else None
    return tokens_in(first if isinstance(first, Mapping) else {"input_ids": first, **kwargs})


def tokens_in(batch: Mapping[str, Any]) -> tuple[Any, str] | None:
    """Their number, which may be a tensor on the device, and where it comes from."""
    ids, mask = batch.get("input_ids"), batch.get("attention_mask")
    if mask is not None and is_tensor(mask) and mask.ndim == 2:
        return mask.count_nonzero(), "the attention mask"
    if ids is None:
        # Several texts in a batch, as in `anchor_attention_mask` and `positive_attention_mask`.
        masks = [batch[key] for key in batch if str(key).endswith("_attention_mask")]
        if masks and all(is_tensor(each) and each.ndim == 2 for each in masks):
            return sum(each.count_nonzero() for each in masks), "the attention masks"
        return None
    if not is_tensor(ids) or ids.ndim != 2 or ids.is_floating_point():
        return None
    packed = len(ids) == 1 and batch.get("position_ids") is not None
    return ids.numel(), "the packed positions" if packed else "all token ids, padding included"


def is_sequence_first(module: Any) -> bool:
    nn = sys.modules["torch.nn"]
    return isinstance(module, nn.RNNBase | nn.MultiheadAttention) and not module.batch_first


def _first_tensor(inputs: Any) -> Any:
    values = inputs.values() if isinstance(inputs, Mapping) else inputs
    first = next(iter(values), None)
    return first if is_tensor(first) else None


class CallSizes:
    """The sizes of the calls with gradients since the last backward pass."""

    def __init__(self) -> None:
        self._calls: dict[int, list[Size]] = {}  # by module, in the order of their first calls
        self._in_training: dict[int, bool] = {}  # those that were called in training mode

    def add(self, module_id: int, size: Size, *, training: bool) -> None:
        """Beside a module's calls in training mode, those in eval mode only validate."""
        if training and module_id not in self._in_training:
            self._calls[module_id], self._in_training[module_id] = [], True
        elif not training and module_id in self._in_training:
            return
        sizes = self._calls.setdefault(module_id, [])
        if size[1] and len(sizes) < _MAX_KEPT:
            sizes.append(size)
        elif size[1]:  # a replay buffer is being filled: the latest calls matter
            sizes[_MAX_CALLS + 1 :] = [size]

    def take(self) -> BackwardSizes:
        """The batch that a backward pass learns from, and the sum over its model's calls.

        That is the first model's largest input. Smaller ones chose an action.
        """
        calls, self._calls = [sizes for sizes in self._calls.values() if sizes], {}
        self._in_training = {}
        if not calls:
            return NO_SIZE, None
        if len(calls) == len(calls[0]) == 1:
            return calls[0][0], calls[0][0][0] or 0
        sizes = next((each for each in calls if any(size[0] != 1 for size in each)), calls[0])
        largest = max(sizes, key=lambda size: size[0] or 0)
        total = sum(size[0] or 0 for size in sizes)
        most_calls = 1 if largest[0] == 1 else _MAX_CALLS  # single samples may be a short episode's
        return NO_SIZE if sizes.count(largest) > most_calls else largest, total
