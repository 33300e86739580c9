"""The rule for a layer that takes far more time than its size or its neighbours explain."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from otel_steptime._util.units import own_line
from otel_steptime.aggregate.totals import Finding, LayerTime, LoopTotals, Totals
from otel_steptime.report.rules import LEAST_GAIN_NS, each_loop, phase_ns, saved_in_each_step

_LARGE = 0.3
_LARGE_TABLE = 0.15  # less, since the optimizer then goes over the whole table too
_SLOWER = 6  # than the model's other products
_SLOW_BACKWARD = 6
_LEAST_CALL_NS = 1e6  # a shorter call is mostly the same overhead for any layer
_ONE_KERNEL = re.compile(r"Linear|Conv\dd|LSTM|GRU|RNN")
_CHEAP = re.compile(r"Norm|Pool|Dropout|ReLU|GELU|SiLU|ELU|Tanh|Sigmoid|Pad|Upsample|Unfold|Fold")


class _Verdict(NamedTuple):
    evidence: str
    advice: str
    saved_ns: float  # per step


@each_loop
def hot_layer(loop: LoopTotals, totals: Totals) -> Iterator[Finding]:
    layers = [layer for layer in totals.layers if layer.loop == loop.name]
    if totals.identity.world_size > 1 and any(
        p.path[-1] == "communication" and p.path[0] == "forward" for p in loop.parts
    ):
        return  # a sharded layer's time has its wait for the other ranks in it
    for layer in layers:
        least = _LARGE_TABLE if layer.table_rows else _LARGE
        is_large = layer.own_ns >= max(least * loop.step.mean, layer.calls * _LEAST_CALL_NS)
        verdict = (
            _judge(layer, layers, loop)
            if is_large and layer.own_ns * loop.steps > LEAST_GAIN_NS
            else None
        )
        if verdict:
            share = min(1.0, layer.own_ns / loop.step.mean)
            called = f", called at {own_line(layer.file, layer.line or 0)}" if layer.file else ""
            yield Finding.of(
                "hot_layer",
                f"{share:.0%} of a step is the layer `{layer.name}` ({layer.type}{called}).",
                verdict.evidence,
                verdict.advice,
                loop=loop.name,
                saves_share=saved_in_each_step(verdict.saved_ns, loop, totals),
                facts={"layer": layer.name, "file": layer.file, "line": layer.line, "share": share},
            )


def _judge(layer: LayerTime, layers: list[LayerTime], loop: LoopTotals) -> _Verdict | None:
    """Say why a layer's time is too much, or return None if its size explains it."""
    if layer.table_rows > 10 * layer.rows_used and layer.backward_ns > 3 * layer.forward_ns:
        return _Verdict(
            f"Its gradient has all {layer.table_rows:,} rows, and a step uses "
            f"{layer.rows_used:,} at most.",
            "Try sparse=True, with an optimizer that takes it, such as SparseAdam. Rows that a "
            "step does not use then get no momentum or weight decay.",
            layer.backward_ns + phase_ns(loop, "optimizer"),  # which updates every row too
        )
    times = layer.backward_ns / max(1, layer.forward_ns)
    is_one_kernel = layer.table_rows or _ONE_KERNEL.fullmatch(layer.type)
    if times > _SLOW_BACKWARD and layer.own_ns > 0.9 * layer.ns and not is_one_kernel:
        return _Verdict(
            f"Its backward pass takes {times:,.0f} times as long as forward. Twice is usual.",
            "Look for indexing or slicing in a loop, each of which makes a whole gradient.",
            layer.backward_ns - 2 * layer.forward_ns,
        )
    others = [each for each in layers if each.products and each is not layer and each.own_ns]
    others_ns = sum(each.own_ns for each in others)
    if layer.products and others:
        expected_ns = layer.products * others_ns / sum(each.products for each in others)
        if layer.own_ns > _SLOWER * expected_ns:
            return _Verdict(
                f"For its size it is {layer.own_ns / expected_ns:,.0f} times as slow as the other "
                "layers.",
                "Its groups, dilation, data type or memory format may lack a fast kernel.",
                layer.own_ns - expected_ns,
            )
    if _CHEAP.search(layer.type) and layer.own_ns > others_ns > 0:
        return _Verdict(
            "That is more than all the linear and convolution layers take together.",
            "Try another memory format, or apply it to a smaller tensor.",
            layer.own_ns - others_ns / 4,
        )
    return None
