"""For module calls that are too small to time: notes only their sizes, and changes of mode."""

from __future__ import annotations

import functools
import sys
import weakref
from threading import get_ident
from typing import TYPE_CHECKING, Any

from otel_steptime import torch_state
from otel_steptime.diagnostics import guard
from otel_steptime.integrations.inputs import BackwardSizes, CallSizes, Model
from otel_steptime.process import process
from otel_steptime.record.batch_size import Size
from otel_steptime.record.recorder import Recorder
from otel_steptime.record.remarks import Remark
from otel_steptime.record.tape import Fact, Kind

if TYPE_CHECKING:
    from otel_steptime.integrations.phases import Phases

_GUARD = guard("the automatic instrumentation")
_FORWARD_WITH_GRADIENTS = Fact(Kind.FORWARD)
_MAX_CALLS, _MAX_SHAPES = 1000, 1000
_LEARNING, _ROLLING_OUT = 1, 2


class BackedOffCalls:
    """Only the outermost modules that we know get a hook, so their layers run at full speed."""

    def __init__(self, phases: Phases, models: list[tuple[Any, Model]]) -> None:
        self.mode: int | None = _LEARNING  # of the last call. None after a fetch, or validation
        self._phases = phases
        self._is_grad_enabled = sys.modules["torch"].is_grad_enabled
        self._tensor = sys.modules["torch"].Tensor
        self._calls: list[tuple[int, Size]] = []  # with gradients, since the last backward pass
        models = [
            (module, model) for module, model in models if module is not None and model.has_weights
        ]
        self._modules = [weakref.ref(module) for module, _ in models]
        for module, model in models:
            torch_state.set_forward_pre_hook(module, functools.partial(self._note, model, {}))

    def remove(self) -> None:
        for reference in self._modules:
            if (module := reference()) is not None:
                torch_state.set_forward_pre_hook(module, None)

    def take_sizes(self) -> BackwardSizes | None:
        calls, self._calls = tuple(self._calls), []
        return _sizes_of(calls) if calls else None

    def brief_recorder(self) -> Recorder | None:
        """If a brief note will do now: no phase or section is open, and no device is timed."""
        recorder = process.recorder
        if recorder is None or recorder.inferring != get_ident() or recorder.open:
            return None
        timer = recorder.device_timer
        return None if self._phases.running or (timer and timer.used) else recorder

    def _note(
        self, model: Model, sizes: dict[Any, tuple[int, Size]], module: Any, args: Any
    ) -> None:
        gradients = self._is_grad_enabled()
        if (self.mode == _ROLLING_OUT and not gradients) or torch_state.compiling():
            return
        phases = self._phases
        if phases.running not in (None, "optimizer") or get_ident() != phases.thread:
            return
        try:
            if not gradients:
                self.mode = _ROLLING_OUT if module.training else None
                return self._post(phases.calls.fact_of(module, model, False, args, {}))
            shape = args[0].shape if len(args) == 1 and type(args[0]) is self._tensor else None
            call = sizes.get(shape)
            if call is None:
                call = id(module), model.size(args, {})
                if shape is not None and len(sizes) < _MAX_SHAPES:
                    sizes[shape] = call
            self._calls[_MAX_CALLS:] = [call]
            if self.mode != _LEARNING:
                self.mode = _LEARNING
                self._post(_FORWARD_WITH_GRADIENTS)
        except Exception as error:
            _GUARD.caught(error)

    def _post(self, fact: Fact) -> None:
        if recorder := self.brief_recorder():
            now_ns = recorder.clock()
            recorder.tape.append(("remark", now_ns, now_ns, fact, None))
        elif process.recorder and process.recorder.inferring is not None:
            Remark(fact).post()
        else:
            self._phases.calls.time_again()


@functools.lru_cache(64)
def _sizes_of(calls: tuple[tuple[int, Size], ...]) -> BackwardSizes:
    sizes = CallSizes()
    for call in calls:
        sizes.add(*call)
    return sizes.take()
