"""Checks for work that PyTorch has a faster kernel for: a fused one, or another layout or dtype."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from otel_steptime._util import torch_state
from otel_steptime._util.model_parts import weights_of, weights_updated_by
from otel_steptime._util.switches import SOURCE_PATTERNS, can_be_fused, suits_channels_last
from otel_steptime.aggregate.totals import Finding
from otel_steptime.monitors.checks import Check, CheckedJob
from otel_steptime.report.user_terms import quoted

_LEAST_STEP_NS = 5e6  # a shorter step is mostly the overhead of its calls, whatever the kernels
_MOST = 0.4  # of a step
_FIRST_WITH_TF32 = 8  # the compute capability of Ampere


class UnfusedOptimizer(Check):
    cause, experiment = "unfused_optimizer", "fused_optimizer"
    source_pattern = SOURCE_PATTERNS["fused_optimizer"]
    _name: str | None = None
    _tensors = 0

    def see_optimizer(self, optimizer: Any) -> None:
        if can_be_fused(optimizer):
            self._name = type(optimizer).__name__
            self._tensors = len(weights_updated_by(optimizer))

    def findings(self, job: CheckedJob) -> Iterator[Finding]:
        if self._name is None:
            return
        spent_ns = job.time_in("optimizer")
        # On a GPU the default already handles many tensors at once. SGD has less to fuse.
        saved = 0.6 if self._name.startswith("Adam") and not job.is_on_gpu else 0.35
        yield from self.with_gain(
            job,
            saved * spent_ns,
            f"The optimizer takes {job.share_of_step(spent_ns):.0%} of a step, and is not fused.",
            f"{self._name} goes over its {self._tensors:,} tensors several times.",
            f"Use {quoted('fused_optimizer', job.totals, self._name)}.",
        )


class ChannelsFirst(Check):
    cause, experiment = "channels_first", "channels_last"
    _LAYERS = re.compile(r"Conv(Transpose)?2d|BatchNorm2d|Pool2d")
    _channels_first = _others = 0  # the numbers in the inputs of convolutions

    def see_layer(self, layer: Any, args: tuple[Any, ...], frame: FrameType) -> None:
        is_convolution = isinstance(layer, sys.modules["torch.nn"].Conv2d)
        if is_convolution and args and torch_state.is_plain_tensor(args[0]):
            if suits_channels_last(args[0]):
                self._channels_first += args[0].numel()
            else:
                self._others += args[0].numel()

    def findings(self, job: CheckedJob) -> Iterator[Finding]:
        spent_ns = sum(each.own_ns for each in job.totals.layers if self._LAYERS.search(each.type))
        share = job.share_of_step(spent_ns)
        if self._channels_first > self._others and share >= _MOST and spent_ns > _LEAST_STEP_NS:
            yield self.tip(
                job,
                "The convolutions may be faster in the channels_last memory format.",
                f"With their norms and pools they take {share:.0%} of a step, in the default one.",
                f"Try {quoted('channels_last', job.totals)}. Where `.view()` then fails, use "
                "`.reshape()`.",
            )


class UnfusedAttention(Check):
    """A softmax over the product of two batches of matrices is attention, written out by hand."""

    cause = "unfused_attention"
    _LEAST_KEYS, _MAX_HOPS = 128, 8
    _HOST_NS_PER_SCORE = 4  # to write, normalize and read it, forward and backward
    _scores = _keys = 0

    def see_graph(self, nodes: list[Any]) -> None:
        shapes = [
            torch_state.output_shape(node)
            for node in nodes
            if node.name() == "SoftmaxBackward0" and self._follows_a_product(node)
        ]
        shapes = [each for each in shapes if len(each) > 2 and min(each[-2:]) >= self._LEAST_KEYS]
        if shapes:
            self._scores, self._keys = sum(map(math.prod, shapes)), max(x[-1] for x in shapes)

    def _follows_a_product(self, node: Any) -> bool:
        for _ in range(self._MAX_HOPS):
            node = next((each for each, _ in node.next_functions if each is not None), None)
            if node is None or node.name() in ("BmmBackward0", "BaddbmmBackward0"):
                return node is not None
        return False

    def findings(self, job: CheckedJob) -> Iterator[Finding]:
        matters = job.is_on_gpu or job.share_of_step(self._scores * self._HOST_NS_PER_SCORE) >= 0.1
        if self._scores and matters:
            advice = "Use `F.scaled_dot_product_attention`, or `need_weights=False`."
            if "transformers" in sys.modules:
                advice = f'{advice} In Transformers, load it with `attn_implementation="sdpa"`.'
            yield self.tip(
                job,
                "Attention is computed by separate matrix products and a softmax.",
                f"That stores all its scores, over {self._keys:,} keys.",
                f"{advice} That does not return the attention weights.",
            )


class PackedSequenceOnCpu(Check):
    cause, source_pattern = "packed_sequence", r"pack_(padded_)?sequence\("
    _kind: str | None = None

    def see_layer(self, layer: Any, args: tuple[Any, ...], frame: FrameType) -> None:
        nn = sys.modules["torch.nn"]
        is_packed = args and isinstance(args[0], nn.utils.rnn.PackedSequence)
        if is_packed and isinstance(layer, nn.RNNBase) and args[0].data.is_cpu:
            self._kind = None if layer.bidirectional else type(layer).__name__

    def findings(self, job: CheckedJob) -> Iterator[Finding]:
        layers = [each for each in job.totals.layers if each.type == self._kind]
        yield from self.with_gain(
            job,
            sum(each.backward_ns - 3 * each.forward_ns for each in layers),
            f"The {self._kind} is given a packed sequence, whose backward pass is slow on a CPU.",
            f"It takes {job.share_of_step(sum(each.ns for each in layers)):.0%} of a step.",
            "Give it the padded batch, and read each sequence's output at its true length.",
        )


class WideOutputLayer(Check):
    """A language model's last layer scores every class at every position, needed or not."""

    cause = "wide_output"
    _LEAST_CLASSES = 4096
    _classes = _products = 0

    def see_layer(self, layer: Any, args: tuple[Any, ...], frame: FrameType) -> None:
        is_linear = type(layer) is sys.modules["torch.nn"].Linear
        if is_linear and args and torch_state.is_plain_tensor(args[0]) and args[0].ndim == 3:
            is_wide = layer.out_features >= max(self._LEAST_CLASSES, 10 * layer.in_features)
            if is_wide:
                self._classes = layer.out_features
                self._products = args[0].numel() * layer.out_features

    def findings(self, job: CheckedJob) -> Iterator[Finding]:
        wide = [x for x in job.totals.layers if self._products and x.products >= self._products / 2]
        share = job.share_of_step(max((each.own_ns for each in wide), default=0))
        if share >= _MOST:
            yield self.tip(
                job,
                f"The output layer takes {share:.0%} of a step.",
                f"It scores {self._classes:,} classes at every position.",
                "If the loss ignores many positions, as with masked tokens, prompts or padding, "
                "select the others before this layer.",
            )


class DoublePrecision(Check):
    cause = "float64"
    source_pattern = r"\.double\(\)|set_default_(dtype|tensor_type)\(|64-true"
    _dtype = ""

    def see_model(self, model: Any, args: tuple[Any, ...]) -> None:
        weights = [each for each in weights_of(model).values() if each.requires_grad]
        if weights:
            self._dtype = str(max(weights, key=lambda each: each.numel()).dtype)

    def findings(self, job: CheckedJob) -> Iterator[Finding]:
        model_ns = job.time_in("forward") + job.time_in("backward")
        if self._dtype == "torch.float64" and model_ns > _LEAST_STEP_NS:
            yield from self.with_gain(
                job,
                0.4 * model_ns,
                "The model's weights are float64.",
                "That takes about twice as long as float32 on a CPU, and far longer on most GPUs.",
                "Use float32 for the model and its inputs, unless the problem needs the precision.",
            )


class GpuDefault(Check):
    """The base of the checks for a flag that is off by default, and often helps on a GPU."""

    _uses_float32 = _has_convolutions = _shapes_vary = False
    _shape: object = None

    def see_model(self, model: Any, args: tuple[Any, ...]) -> None:
        torch, weights = sys.modules["torch"], weights_of(model).values()
        weight = next((each for each in weights if each.is_cuda and each.requires_grad), None)
        if weight is not None:
            is_new_enough = torch.cuda.get_device_capability(weight.device)[0] >= _FIRST_WITH_TF32
            is_float32 = weight.dtype is torch.float32 and not torch.is_autocast_enabled("cuda")
            self._uses_float32 = is_new_enough and is_float32
            self._has_convolutions |= any(each.ndim > 2 for each in weights)
            shape = [each.shape for each in args if torch_state.is_plain_tensor(each)]
            self._shapes_vary |= self._shape not in (None, shape)
            self._shape = shape

    @staticmethod
    def _is_bound_by_the_model(job: CheckedJob) -> bool:
        model_ns = job.time_in("forward") + job.time_in("backward")
        is_starved = sum(part.starved_ns for part in job.loop.parts) > job.loop.step.total / 2
        return job.share_of_step(model_ns) >= _MOST and model_ns > _LEAST_STEP_NS and not is_starved


class Float32OnTensorCores(GpuDefault):
    cause, experiment = "float32", "bf16"

    def findings(self, job: CheckedJob) -> Iterator[Finding]:
        if self._uses_float32 and self._is_bound_by_the_model(job):
            advice = f"Try {quoted('bf16', job.totals, 'cuda')}"
            flags = (
                "torch.backends.cuda.matmul.fp32_precision",
                "torch.backends.cuda.matmul.allow_tf32",
            )
            if not {"tf32", "True"} & set(map(job.flag, flags)):
                advice += f", or {quoted('tf32', job.totals)}"
            yield self.tip(
                job,
                "The model runs in float32, on a GPU that is much faster with 16 bits.",
                "Autocast is off.",
                f"{advice}. The results are less precise, so compare the losses.",
            )


class NoCudnnBenchmark(GpuDefault):
    cause = experiment = "cudnn_benchmark"

    def findings(self, job: CheckedJob) -> Iterator[Finding]:
        flags = [
            job.flag(f"torch.backends.cudnn.{name}") for name in ("benchmark", "deterministic")
        ]
        applies = self._has_convolutions and not self._shapes_vary and flags == ["False", "False"]
        if applies and self._is_bound_by_the_model(job):
            yield self.tip(
                job,
                "cuDNN picks its convolution kernels without timing them.",
                "The input had the same shape in the steps that we profiled.",
                f"Try {quoted('cudnn_benchmark', job.totals)}, unless the shapes vary later.",
            )
