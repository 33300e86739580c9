"""Sees PyTorch fetch, copy, run forward and backward, step and save, and tells the driver.

Modules and optimizers have public hooks. The rest has none, and is wrapped. Only the outermost
phase is timed, and the module hook is off inside one: that keeps the cost apart from the depth.
"""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from otel_steptime.diagnostics import guard
from otel_steptime.integrations.batches import Batches
from otel_steptime.integrations.driver import Driver, Phase, inside_named
from otel_steptime.integrations.patches import InstanceOnly, Patches, hide_our_frame
from otel_steptime.timing import current, torch_state
from otel_steptime.timing.device import Boundary

_GUARD = guard("the automatic instrumentation")


class Probes:
    def __init__(self) -> None:
        self.drivers: list[Driver] = []
        self._patches = Patches()
        self._thread = threading.current_thread()
        self._busy: str | None = None
        self._phase: Phase | None = None
        self._switch_module_hook: Callable[[bool], None] = lambda on: None
        self._end_of_forward: Any = None
        self._optimizers = 0  # how deep one optimizer's step is in another's

    def push(self, driver: Driver) -> None:
        self._thread = threading.current_thread()
        if self.drivers:
            self.drivers[-1].close()
        else:
            self._patches.when_imported("torch", self._install)
            self._patches.when_imported("accelerate.data_loader", self._install_accelerate)
        self.drivers.append(driver)

    def remove(self, driver: Driver) -> None:
        if driver in self.drivers:
            self.leave()
            driver.close()
            self.drivers.remove(driver)
            if not self.drivers:
                self._patches.undo()

    def _install(self, torch: Any) -> None:
        patches, eager = self._patches, torch.compiler.disable
        patches.wrap(torch.utils.data.DataLoader, "__iter__", self._iterating)
        patches.wrap(torch, "save", functools.partial(self._timing, "checkpoint"))
        # Compiled code breaks its graph at these two in any case.
        patches.wrap(torch.autograd, "backward", lambda f: eager(self._timing("backward", f)))
        patches.wrap(torch.amp.GradScaler, "step", lambda f: eager(self._timing("optimizer", f)))
        for method in ("to", "cuda"):
            patches.wrap(torch.Tensor, method, functools.partial(self._copying, method == "cuda"))
        patches.wrap(torch.export, "export", self._unwatched)

        hooks = importlib.import_module("torch.optim.optimizer")
        patches.on_undo(hooks.register_optimizer_step_pre_hook(eager(self._before_step)).remove)
        patches.on_undo(hooks.register_optimizer_step_post_hook(eager(self._after_step)).remove)

        begin, end = eager(self._before_forward), eager(self.leave)

        def after(module: Any, inputs: Any, output: Any) -> None:
            if not torch_state.compiling() and threading.current_thread() is self._thread:
                end()

        def before(module: Any, inputs: Any) -> None:
            if not torch_state.compiling():
                begin(torch.nn, module, inputs, after)

        handle = torch.nn.modules.module.register_module_forward_pre_hook(before)
        self._switch_module_hook = torch_state.hook_switch(handle)
        patches.on_undo(handle.remove)
        # It warns that the hook will also fire for the compiled wrapper, which is what we want.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")

    def _install_accelerate(self, module: Any) -> None:
        # These read one batch ahead of the loop, so the loader inside them would tell too early.
        for loader in (module.DataLoaderShard, module.DataLoaderDispatcher):
            self._patches.wrap(loader, "__iter__", self._iterating)

    def enter(self, name: str, subject: Any = None, at: Boundary | None = None) -> bool:
        """Begin a phase, unless one is running. If so, `leave` must follow."""
        if not self.drivers or threading.current_thread() is not self._thread:
            return False
        if self._busy == "optimizer" and name in ("data", "backward") and self._optimizers:
            self._optimizers = 0  # its step has raised, and PyTorch has no hook for that
            self.leave()
        if self._is_busy(fetching=name == "data") or (recorder := current.get()) is None:
            return False
        self._busy = name
        self._switch_module_hook(False)
        with _GUARD:
            self.drivers[-1].attach(recorder, name)
            if not inside_named(name):
                self._phase = self.drivers[-1].begin(recorder, name, subject, at)
        return True

    def _is_busy(self, *, fetching: bool = False) -> bool:
        if self._end_of_forward is not None and threading.current_thread() is self._thread:
            if not _inside_a_module():  # PyTorch calls no hook where Ctrl-C ends one
                self.leave(KeyboardInterrupt())
                self.tell("interrupted")
            elif fetching:  # this module is a trainer, with the loop in its `forward`
                self.leave(StopIteration())
        return self._busy is not None

    def leave(self, error: BaseException | None = None) -> None:
        phase, self._phase, self._busy = self._phase, None, None
        if self._end_of_forward is not None:
            self._end_of_forward.remove()
            self._end_of_forward = None
        self._switch_module_hook(bool(self.drivers))
        if phase is not None:
            phase.end(error)

    def tell(self, event: str, *arguments: Any) -> None:
        if self.drivers and current.recorder and threading.current_thread() is self._thread:
            with _GUARD:
                getattr(self.drivers[-1], event)(*arguments)

    def _timing(self, name: str, original: Any) -> Any:
        def timed(*args: Any, **kwargs: Any) -> Any:
            subject = kwargs.get("optimizer") or (args[1] if len(args) > 1 else None)
            entered = not torch_state.compiling() and self.enter(name, subject)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                hide_our_frame(error)
                if entered:
                    self.leave(error)
                raise
            if entered:
                self.leave()
                if name == "optimizer":  # a step that the scaler skips is a step too
                    self.tell("stepped", subject)
            return result

        return timed

    def _copying(self, always: bool, original: Any) -> Any:
        timed = self._timing("to_device", original)

        def copy(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            idle = not (torch_state.compiling() or self._busy)
            uploads = idle and _uploads(tensor, args, kwargs, always)
            try:
                return (timed if uploads else original)(tensor, *args, **kwargs)
            except BaseException as error:
                hide_our_frame(error)
                raise

        return InstanceOnly(original, copy)

    def _unwatched(self, original: Any) -> Any:
        """For a call that traces a module, and would trace our hook with it."""

        def call(*args: Any, **kwargs: Any) -> Any:
            idle, self._busy = not self._busy, self._busy or "export"
            self._switch_module_hook(False)
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                hide_our_frame(error)
                raise
            finally:
                if idle:
                    self.leave()

        return call

    def _iterating(self, original: Any) -> Any:
        def iterate(loader: Any) -> Any:
            recorder = None if self._is_busy(fetching=True) or not self.drivers else current.get()
            began = recorder.begin_boundary() if recorder else None
            try:
                iterator = original(loader)
            except BaseException as error:
                hide_our_frame(error)
                raise
            if recorder is None or began is None:
                return iterator
            return Batches(self, loader, iterator, (began, recorder.clock()))

        return iterate

    def _before_forward(self, nn: Any, module: Any, inputs: Any, after: Any) -> None:
        if isinstance(module, nn.TransformerEncoderLayer) and not module.training:
            return  # with a hook on it, it would leave its fused kernel
        if self.enter("forward", inputs):
            self._end_of_forward = nn.Module.register_forward_hook(module, after, always_call=True)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self._optimizers:
            self._optimizers += 1
            return None
        if self._is_busy() or threading.current_thread() is not self._thread:
            return None
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._optimizers = int(self.enter("optimizer", optimizer))
            return None

        def timed_closure() -> Any:  # forward and backward run in here, and are not the optimizer
            self._optimizers = 0
            self.leave()
            result = closure()
            self._optimizers = int(self.enter("optimizer", optimizer))
            return result

        if "closure" in kwargs:
            return args, {**kwargs, "closure": timed_closure}
        return (args[0], timed_closure, *args[2:]), kwargs

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._optimizers and threading.current_thread() is self._thread:
            self._optimizers -= 1
            if not self._optimizers:
                self.leave()
                self.tell("stepped", optimizer)


def _inside_a_module() -> bool:
    calls = sys.modules["torch.nn.modules.module"].__file__
    return any(
        frame.f_code.co_filename == calls for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _uploads(tensor: Any, args: Any, kwargs: Any, always: bool) -> bool:
    """Whether this call copies from the host to a device. Moving a model is not a step's copy."""
    target = kwargs.get("device", args[0] if args else None)
    target = getattr(target, "device", target)
    kind = target if isinstance(target, str) else getattr(target, "type", "cpu")
    if not always and type(target) is not int and str(kind).startswith("cpu"):
        return False
    return not type(tensor).__name__.endswith(("Parameter", "Buffer")) and bool(tensor.is_cpu)


probes = Probes()
