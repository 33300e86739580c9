"""Extends the line tracer with layers, the backward pass and the device's times.

It puts no hook on a module, so compiled code and fused kernels stay as they are.
"""

from __future__ import annotations

import functools
import sys
from bisect import bisect_right
from collections import deque
from types import FrameType
from typing import Any

from otel_steptime._util import torch_state
from otel_steptime._util.diagnostics import guard
from otel_steptime.monitors.lines_locations import CodeLocation, CodeLocator
from otel_steptime.monitors.lines_models import ProfiledModels
from otel_steptime.monitors.lines_tracer import LineTracer, RawCost
from otel_steptime.monitors.mistakes import MistakeDetector
from otel_steptime.record.device_timeline import DeviceTimestamp
from otel_steptime.record.recorder import Recorder

_GUARD = guard("timing the layers")
# Such lines queue nothing on the timed stream, so their time goes to the line that waits for them.
_OFF_THE_TIMED_STREAM = ("graph capture", "another stream")
_MAX_NODES = 30_000
# A fast host launches a kernel in no more time than a line of plain Python takes. So a location's
# first visits in a section all get a device timestamp, and after those only the longer ones do.
_FIRST_VISITS, _LONG_VISIT_NS = 16, 2000


class StepTracer(LineTracer):
    """A `LineTracer` for training steps, which knows about PyTorch.

    It finds the running layer in the frames of `Module._call_impl`. The backward pass has no such
    frames, so it remembers where each autograd node was created, and charges the node's time to
    that layer. On a GPU it records a device timestamp whenever the location changes.
    """

    def __init__(self, locator: CodeLocator, recorder: Recorder, mistakes: MistakeDetector) -> None:
        super().__init__(locator, recorder.clock)
        timer = recorder.device_timer
        self.models = ProfiledModels()
        self.timer = timer if timer and timer.used else None
        self.device_failed = False  # a device timestamp was lost, so the times are incomplete
        self._mistakes = mistakes
        self._stamps: deque[tuple[RawCost, DeviceTimestamp]] = deque()
        self._last_stamp: DeviceTimestamp | None = None
        has_autograd = "torch.autograd" in sys.modules
        self._next_node = torch_state.next_node_number() if has_autograd else None
        # Autograd numbers its nodes in order. Those from `_node_numbers[i]` up to the next entry
        # were created at `_node_makers[i]`.
        self._node_numbers = [self._next_node() if self._next_node else 0]
        self._node_makers: list[CodeLocation] = []
        self._handles: list[Any] = []

    def stop(self, at: FrameType | None = None) -> bool:
        self._remove_hooks()
        return super().stop(at)

    def _charged(self, raw: RawCost, spent_ns: int) -> None:
        """Note the autograd nodes and the kernels that the location being left has produced."""
        number = self._next_node() if self._next_node and self.location.role != "backward" else 0
        if number > self._node_numbers[-1]:
            raw.nodes += number - self._node_numbers[-1]
            self._node_numbers.append(number)
            self._node_makers.append(self.location)
        if self.timer and (raw.visits <= _FIRST_VISITS or spent_ns >= _LONG_VISIT_NS):
            stamp = self.timer.begin()
            if stamp and not stamp.fallback:
                self._stamps.append((raw, stamp))
            elif stamp and stamp.fallback not in _OFF_THE_TIMED_STREAM:
                self.device_failed = True

    def read_device_times(self) -> None:
        """Give each location the device's time since the previous timestamp, as for a section."""
        while self._stamps and self._stamps[0][1].event is None:
            raw, stamp = self._stamps.popleft()
            last = self._last_stamp
            self.device_failed |= bool(stamp.fallback)
            if not stamp.fallback and last is not None and last.timeline is stamp.timeline:
                raw.device_ns += stamp.device_ns - last.device_ns
                raw.idle_ns += stamp.device_ns - last.device_ns if last.idle and stamp.idle else 0
            self._last_stamp = None if stamp.fallback else stamp

    def _entering(self, frame: FrameType, location: CodeLocation) -> CodeLocation:
        """Add the layer to a module's call, and hook the graph as a backward pass begins."""
        name = frame.f_code.co_name
        if name == "_call_impl" and location.role == "forward":
            module = frame.f_locals["self"]
            self.move(location._replace(role="timer"))
            self._mistakes.checks.see_module_call(frame, is_outermost=not location.layer)
            if not location.layer:
                self.models.add(module)
                self._mistakes.see_model(frame.f_locals["args"], frame.f_locals["kwargs"])
            is_known = id(module) in self.models.layers
            return location._replace(layer=id(module)) if is_known else location
        if name == "backward" and not location.direct and not torch_state.compiles_autograd():
            self.move(location._replace(role="timer"))
            self._mistakes.see_backward()
            self._mistakes.checks.see_backward(frame.f_locals.get("tensors"))
            self._hook_the_graph(frame.f_locals.get("tensors"), location)
        if name == "wrapper" and location.role == "optimizer" and self.location.role != "optimizer":
            self.move(location._replace(role="timer"))
            self._mistakes.checks.see_optimizer(frame.f_locals["args"][0])
        return location

    def _leaving(self, frame: FrameType, result: object) -> None:
        if frame.f_code.co_name == "_call_impl" and self.location.role == "forward":
            self.move(self.location._replace(role="timer"))
            self.models.count_work(frame.f_locals["self"], result, self.counts)
        elif frame.f_code.co_name == "backward" and not self.location.direct:
            self.move(self.location._replace(role="timer"))
            self._remove_hooks()

    def _hook_the_graph(self, tensors: Any, around: CodeLocation) -> None:
        """Hook each autograd node, so that its time goes to the layer and line that created it.

        The hooks return nothing, so they change no gradient.
        """
        roots = tensors if isinstance(tensors, list | tuple) else [tensors]
        waiting = [each.grad_fn for each in roots if torch_state.is_tensor(each)]
        seen = set[Any]()
        checks_for_nan = sys.modules["torch"].is_anomaly_enabled()
        end = functools.partial(self._move_from_hook, around)
        while waiting and len(seen) < _MAX_NODES:
            node = waiting.pop()
            # A leaf's node outlives the step, so it gets no hook.
            if node is None or node in seen or not node.next_functions:
                continue
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            at = bisect_right(self._node_numbers, torch_state.node_number(node)) - 1
            maker = self._node_makers[at] if 0 <= at < len(self._node_makers) else CodeLocation()
            location = around._replace(layer=maker.layer, origin=(maker.site, maker.direct))
            if len(seen) == 1:  # DDP waits after the last node, and that time belongs to no layer
                self._handles.append(
                    node.register_prehook(lambda _: torch_state.after_backward(end))
                )
            self._handles.append(
                node.register_prehook(functools.partial(self._move_from_hook, location))
            )
            if checks_for_nan:
                checking = functools.partial(self._move_from_hook, around._replace(role="anomaly"))
                self._handles.append(node.register_hook(checking))

    def _move_from_hook(self, location: CodeLocation, *_: object) -> None:
        if self.running and location != self.location:
            with _GUARD:
                self.move(location)

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()
