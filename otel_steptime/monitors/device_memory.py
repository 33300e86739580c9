"""Works out what fills the GPU's memory, at its peak and at the moment when it runs out.

We size the training state in the first steps, at the two moments when most is held: as the backward
pass begins, and as the update begins. The peak is split like the fuller of the two, and whatever it
has beyond that counts as activations. After those steps, nothing of this runs in a step.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from otel_steptime._util import cuda_state, torch_state
from otel_steptime._util.diagnostics import guard, ignoring
from otel_steptime._util.model_parts import weights_of, weights_updated_by
from otel_steptime._util.patches import Patches
from otel_steptime._util.process import uncaught_error
from otel_steptime._util.stacks import own_work, stack_of, with_causes
from otel_steptime.aggregate.monitor import Monitor, RunContext
from otel_steptime.aggregate.totals import DeviceLine, Finding, Totals
from otel_steptime.instrumentation.phases import phases
from otel_steptime.monitors.accelerator import AcceleratorMonitor
from otel_steptime.monitors.device_memory_lines import AllocationStacks
from otel_steptime.monitors.device_memory_parts import TrainingState
from otel_steptime.record.cuda import allocator_stats
from otel_steptime.record.device_allocator import AllocatorTracker
from otel_steptime.record.recorder import Listener
from otel_steptime.record.span_record import SpanRecord
from otel_steptime.report.rule_out_of_memory import FullDevice, out_of_memory

_GUARD = guard("sizing the device's memory")
_FIRST_STEPS = 3  # the optimizer's state exists only from the second on


class DeviceMemoryMonitor(Monitor, Listener):
    """Adds the parts and lines of the device's memory to the totals, and explains a full device."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        accelerator = run.find(AcceleratorMonitor)
        assert accelerator and accelerator.allocator and run.cuda
        self._allocator: AllocatorTracker = accelerator.allocator
        self._cuda = run.cuda
        self._stacks = AllocationStacks()
        self._patches = Patches()
        self._is_attached = self._has_stopped = False
        self._steps = 0  # that have begun with the GPU in use, up to the last of the first steps
        self._measured: set[str] = set()  # the moments of the running step that were measured
        self._between: TrainingState | None = None  # at the start of the latest of those steps
        self._fullest: TrainingState | None = None
        self._lines: list[DeviceLine] = []
        self._full: FullDevice | None = None  # the latest failed allocation
        self._steps_when_full = 0
        self._optimizers: Any = {}  # a weak dictionary, for a job that is timed by hand
        self._optimizer_hook: Any = None

    @classmethod
    def is_enabled(cls, run: RunContext) -> bool:
        return run.cuda is not None

    def start(self) -> None:
        self.run.recorder.listen_to_steps(self)

    def between_steps(self) -> None:
        if not self._is_attached and self._cuda.in_use():
            self.start()

    def before_step(self) -> bool:
        if not self._cuda.in_use():
            return False
        if not self._is_attached:
            self._attach()
        if self._steps >= _FIRST_STEPS:
            self._end_the_first_steps()
            return False
        self._steps += 1
        self._measured = set()
        self._between = self._measure()
        return True

    def _attach(self) -> None:
        self._is_attached = True
        with ignoring(RuntimeError):  # only PyTorch's own allocator has observers
            cuda_state.on_out_of_memory(functools.partial(_tell, weakref.ref(self)))
        functions = sys.modules["torch._C"]
        self._patches.call_around_each(functions, cuda_state.RESET_PEAK, self._before_peak_reset)
        self._stacks.start()
        self.run.recorder.listen_to_sections(self)
        phases.models.keep_input_sizes()
        if not phases.step_sources:  # else the instrumentation knows the optimizers
            self._optimizers = torch_state.weak_dictionary()
            register = sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook
            hook = self._optimizer_hook = register(self._patches.uncompiled(self._before_update))
            torch_state.hide_from_pickle(torch_state.hook_table(hook), hook.id)
            self._patches.on_undo(hook.remove)

    def _end_the_first_steps(self) -> None:
        self._measured = {"backward", "optimizer"}
        self.run.recorder.stop_listening(self)
        self._stacks.stop()
        if self._optimizer_hook and not torch_state.has_compiled():  # or it would compile again
            self._optimizer_hook.remove()

    def _before_peak_reset(self, *args: Any, **kwargs: Any) -> None:
        with _GUARD:
            self._allocator.read_peak()

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        with _GUARD:
            self._optimizers[optimizer] = None
        self._at_moment("optimizer")

    def began(self, record: SpanRecord) -> None:
        if record.name in ("backward", "optimizer"):
            self._at_moment(record.name)

    @own_work
    def _at_moment(self, name: str) -> None:
        """Measure once in a step, and keep the result if it is the fullest so far."""
        if name in self._measured:
            return
        self._measured.add(name)
        with _GUARD:
            state, fullest = self._measure(), self._fullest
            if state and (
                not fullest or (state.weights, state.held) > (fullest.weights, fullest.held)
            ):
                self._fullest = state
                self._lines = self._largest_lines()

    def _measure(self) -> TrainingState | None:
        if (index := self._cuda.choose()) is None or not (stats := allocator_stats(index)):
            return None
        return TrainingState.measure(
            index, stats.held_bytes, self.weights(), self._all_optimizers()
        )

    def _all_optimizers(self) -> list[Any]:
        return [*self._optimizers, *phases.models.optimizers()]

    def weights(self) -> list[Any]:
        """Return the weights of the models and optimizers that we know. Some may come twice."""
        models = phases.models.outermost_modules()
        weights = [weight for model in models for weight in weights_of(model).values()]
        return weights + [w for each in self._all_optimizers() for w in weights_updated_by(each)]

    def _largest_lines(self) -> list[DeviceLine]:
        return self._stacks.largest_lines(self._cuda.index or 0, phases.models.outermost_modules())

    def _kept_bytes(self) -> int:
        """Return the bytes that the job keeps between steps, apart from the training state."""
        if self._between is None:
            return 0
        # A later reading shows what has leaked since. An older one may lack the optimizer state.
        return self._between._replace(held=max(self._between.held, self._allocator.kept_bytes)).rest

    def on_out_of_memory(self, index: int, requested: int, allowed: int, free: int) -> None:
        """Record what is on the device. The job may yet catch the error, so nothing is said now."""
        if self._has_stopped or index != self._cuda.choose():
            return
        state, stats = self._measure(), allocator_stats(index)
        if state is None or stats is None:
            return
        stack = stack_of(sys._getframe())
        if any(call.module.startswith("torch.optim.") for call in stack) and self._between:
            # The activations are gone by now, so what is left over is the update's own.
            temporary = max(0, state.rest - self._between.rest)
            state = state._replace(optimizer=state.optimizer + temporary)
        own = [call for call in stack if call.is_own]
        lines = self._largest_lines()
        self._full = FullDevice(
            parts=state.parts(self._kept_bytes(), stats.reserved_bytes),
            held=state.held,
            requested=requested,
            allowed=allowed,
            by_others=max(0, self._cuda.properties().total_memory - free - stats.reserved_bytes),
            lines=lines or self._lines,
            lines_are_earlier=not lines,
            place=(own[-1].code.co_filename, own[-1].line) if own else None,
        )
        self._steps_when_full = self._steps_begun()

    def _steps_begun(self) -> int:
        """Return a count that rises with each training step, even before it is aggregated."""
        if phases.step_sources:
            return phases.models.updates
        return sum(loop.begun for loop in self.run.recorder.loops.values())

    def _fatal_error(self, totals: Totals) -> FullDevice | None:
        """Return the latest failed allocation, if it is what ended the run."""
        if self._full is None or not totals.attempt or totals.attempt.state != "failed":
            return None
        if (error := uncaught_error()) is None:  # it left the last step, and the job caught it
            return self._full if self._steps_when_full == self._steps_begun() else None
        kind = sys.modules["torch"].OutOfMemoryError
        return self._full if any(isinstance(each, kind) for each in with_causes(error)) else None

    def on_snapshot(self, totals: Totals) -> None:
        if full := self._fatal_error(totals):
            totals.device_parts, totals.device_lines = full.parts, full.lines
        elif (state := self._fullest or self._between) and self._allocator.peak_bytes:
            at_peak = state._replace(held=max(state.held, self._allocator.peak_bytes))
            reserved = self._allocator.peak_reserved_bytes
            totals.device_parts = at_peak.parts(self._kept_bytes(), reserved)
            totals.device_lines = self._lines

    def findings(self, totals: Totals) -> Iterator[Finding]:
        if full := self._fatal_error(totals):
            yield out_of_memory(full, phases.models.input_growth(), totals)

    def close(self, until: float) -> None:
        self._stacks.stop()

    def stop(self) -> None:
        self._has_stopped = True
        self._stacks.forget()
        self._patches.undo()


def _tell(monitor: weakref.ref[DeviceMemoryMonitor], *sizes: int) -> None:
    """Pass a failed allocation on. The observer outlives the run, so it must not keep it alive."""
    with _GUARD:
        if alive := monitor():
            alive.on_out_of_memory(*sizes)
