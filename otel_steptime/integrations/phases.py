"""Sees PyTorch fetch, copy, run forward and backward, step and save, and records each as a phase.

Modules and optimizers have public hooks. The rest has none, and is wrapped. Only the outermost
phase is timed, and the module hook is off inside one: that keeps the cost apart from the depth.
Nothing is decided here. A phase carries a fact, and fold/inference.py makes steps of those.
"""

from __future__ import annotations

import functools
import importlib
import sys
import traceback
import warnings
from collections.abc import Callable
from threading import get_ident
from typing import Any, cast

from otel_steptime import torch_state
from otel_steptime.diagnostics import guard
from otel_steptime.integrations.batches import Batches, LoaderIds
from otel_steptime.integrations.closures import with_closure_wrapped
from otel_steptime.integrations.patches import InstanceOnly, Patches, hide_our_frame
from otel_steptime.interrupts import pass_on_interrupt, try_from_entry
from otel_steptime.process import process
from otel_steptime.record import values
from otel_steptime.record.context import get_context
from otel_steptime.record.recorder import Recorder
from otel_steptime.record.section import Section
from otel_steptime.record.tape import Edge, Fact, Kind, Outcome

_GUARD = guard("the automatic instrumentation")
_CATEGORIES = {"to_device": "transfer", "checkpoint": "io"}
_ENDS_AN_UPDATE = ("data", "forward", "backward")
_BACKWARD = Fact(Kind.BACKWARD)
_fact = functools.lru_cache(256)(Fact)  # most steps have the same ones


class Watcher:
    """Whoever has the phases recorded: `instrument()`, or a trainer's callback."""

    def before_phase(self, recorder: Recorder, name: str, began: Edge | None) -> None:
        pass

    def fetched(self, batch: Any) -> None:
        pass

    def step_aside(self) -> None:
        """Another watcher takes over, or this one ends."""


def _new_phase(name: str, recorder: Recorder) -> Section:
    phase = Section(name, _CATEGORIES.get(name), None, name == "checkpoint")
    phase.needs_stop = False
    if name in ("data", "optimizer"):  # a step may begin or end here
        phase.plain, phase.reads_probes = False, True
    section: Any = get_context().get(recorder.key)
    while section is not None and not section.is_step:
        if section.name == name and section.end_ns is None:  # the script times this phase itself
            phase.plain, phase.hidden = False, True
        section = section.parent
    return phase


def phases() -> Phases:
    found: Phases = process.phases or Phases()
    process.phases = found
    return found


class Phases:
    def __init__(self) -> None:
        self.watchers: list[Watcher] = []
        self.thread = get_ident()
        self.begun = 0
        self.loader_ids = LoaderIds()
        self._patches = Patches()
        self._busy: str | None = None
        self._phase: Section | None = None
        self._fact: Fact | None = None  # the phase's, unless `leave` is given another
        self._module_hooks: dict[int, Any] = {}  # PyTorch's, which lacks ours inside a phase
        self._module_hook: tuple[int, Any] = (0, None)
        self._module: Any = None  # whose forward pass is the running phase
        self._handling: BaseException | None = None  # what the job was handling as that began
        self._optimizers = 0  # how deep one optimizer's step is in another's
        self._awaiting: Any = None  # the outermost optimizer, until its step has ended

    def push(self, watcher: Watcher) -> None:
        if self.watchers:
            self.watchers[-1].step_aside()
        else:
            self._patches.when_imported("torch", self._install)
            self._patches.when_imported("accelerate.data_loader", self._install_accelerate)
        self.thread = get_ident()
        self.watchers.append(watcher)

    def remove(self, watcher: Watcher) -> None:
        if watcher in self.watchers:
            self.leave()
            watcher.step_aside()
            self.watchers.remove(watcher)
            if not self.watchers:
                self._patches.undo()
                self._module_hooks = {}

    def enter(self, name: str, fact: Fact | None = None, began: Edge | None = None) -> bool:
        """Begin a phase, unless one is running. If so, `leave` must follow."""
        if not self.watchers or get_ident() != self.thread:
            return False
        if self._busy == "optimizer" and self._fact is None and name in _ENDS_AN_UPDATE:
            self.leave()  # its step runs the model, or has raised, and PyTorch has no hook for that
        if self._busy and self._is_busy(fetching=name == "data"):
            return False
        if (recorder := process.recorder or process.start()) is None:
            return False
        try:
            self._busy, self._fact = name, fact
            self.begun += 1
            if name != "optimizer":
                self._optimizers = 0
                self._module_hooks.pop(self._module_hook[0], None)
            self.watchers[-1].before_phase(recorder, name, began)
            phase = self._phase = _new_phase(name, recorder).__enter__()
            if began and (phase.parent is None or phase.parent.start_ns <= began[0]):
                phase.begin_at(began)
        except BaseException as error:
            self.leave(happened=False)
            _GUARD.caught(error)
            return False
        return True

    @try_from_entry
    def leave(
        self, error: BaseException | None = None, fact: Fact | None = None, happened: bool = True
    ) -> None:
        try:
            self._leave(self._phase, error, fact, happened)
        except BaseException:  # a signal handler's
            if self._phase is not None:
                self._phase.abandon()
            self._leave(None, None, None, False)
            raise
        finally:
            self._phase = None

    def _leave(
        self, phase: Section | None, error: BaseException | None, fact: Fact | None, happened: bool
    ) -> None:
        self._busy = None
        if self._module is not None:
            torch_state.set_forward_hook(self._module, None)
            self._module = self._handling = None
        if self.watchers:
            self._module_hooks[self._module_hook[0]] = self._module_hook[1]
        recorder = process.recorder
        if phase is None or recorder is None or phase.end_ns is not None:
            return
        inferred = recorder.inferring is not None and phase.step is None
        if inferred:
            phase.fact = fact or (None if phase.name == "optimizer" else self._fact)
        if error is None and happened and get_context().get(recorder.key) is phase:
            phase.__exit__(None, None, None)
        else:
            outcome = Outcome.DONE if happened else Outcome.DISCARDED
            phase.finish(None if phase.hidden else error, outcome)
        if inferred and fact is not None:  # a step may end at a fetch or an update
            try:
                timer = recorder.device_timer
                if timer and timer.used and phase.name == "optimizer":
                    timer.choose(step=True)
                if recorder.step_watchers and phase.name == "optimizer":
                    recorder.before_step()
                recorder.between_steps(phase.end_ns or 0)
                if recorder.upkeep_each_step:
                    recorder.upkeep()
            except Exception as error:
                _GUARD.caught(error)

    def _is_busy(self, *, fetching: bool = False) -> bool:
        if self._module is not None and get_ident() == self.thread:
            if not _inside_a_module():  # PyTorch calls no hook where Ctrl-C ends one
                self.leave(None, Fact(Kind.CTRL_C), happened=False)
            elif fetching:  # this module is a trainer, with the loop in its `forward`
                self._fact = None
                self.leave(happened=False)
        return self._busy is not None

    def _install(self, torch: Any) -> None:
        patches, eager = self._patches, torch.compiler.disable
        patches.wrap(torch.utils.data.DataLoader, "__iter__", self._iterating)
        patches.wrap(torch, "save", functools.partial(self.timing, "checkpoint"))
        # Compiled code breaks its graph at these two in any case.
        patches.wrap(torch.autograd, "backward", lambda f: eager(self.timing("backward", f)))
        patches.wrap(torch.amp.GradScaler, "step", lambda f: eager(self.timing("optimizer", f)))
        for method in ("to", "cuda"):
            patches.wrap(torch.Tensor, method, functools.partial(self._copying, method == "cuda"))
        patches.wrap(torch.export, "export", self._unwatched)

        hooks = importlib.import_module("torch.optim.optimizer")
        patches.on_undo(hooks.register_optimizer_step_pre_hook(eager(self._before_step)).remove)
        patches.on_undo(hooks.register_optimizer_step_post_hook(eager(self._after_step)).remove)

        begin, end = eager(self._before_forward), eager(self.leave)

        @try_from_entry
        def after(module: Any, inputs: Any, output: Any) -> None:
            try:
                if not torch_state.compiling() and get_ident() == self.thread:
                    # PyTorch calls this while it handles the module's exception, if there is one.
                    error = None if output is not None else sys.exc_info()[1]
                    end(None if error is self._handling else error)
            except BaseException:  # a signal handler's. PyTorch does not call this again
                end()
                raise

        def before(module: Any, inputs: Any) -> None:
            if not torch_state.compiling():
                begin(torch, module, inputs, after)

        handle = torch.nn.modules.module.register_module_forward_pre_hook(before)
        self._module_hooks, self._module_hook = torch_state.hook_table(handle), (handle.id, before)
        patches.on_undo(handle.remove)
        # It warns that the hook will also fire for the compiled wrapper, which is what we want.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        filters, ours = cast(list[Any], warnings.filters), warnings.filters[0]
        patches.on_undo(lambda: ours in filters and filters.remove(ours))  # type: ignore[func-returns-value]

    def _install_accelerate(self, module: Any) -> None:
        # These read one batch ahead of the loop, so the loader inside them would tell too early.
        for loader in (module.DataLoaderShard, module.DataLoaderDispatcher):
            self._patches.wrap(loader, "__iter__", self._iterating)

    def timing(self, name: str, original: Any) -> Any:
        fact = {"backward": _BACKWARD, "optimizer": Fact(Kind.UPDATE)}.get(name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            entered = not torch_state.compiling() and self.enter(name, fact)
            try:
                result = original(*args, **kwargs)
                if entered and name == "optimizer":  # a step that the scaler skips is a step too
                    self.leave(fact=_update(kwargs.get("optimizer") or args[1]))
                elif entered:
                    self.leave()
            except BaseException as error:
                hide_our_frame(error)
                if entered:
                    self.leave(error)
                raise
            return result

        return timed

    def _copying(self, always: bool, original: Any) -> Any:
        timed = self.timing("to_device", original)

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
            self._module_hooks.pop(self._module_hook[0], None)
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
            idle = self.watchers and not self._is_busy(fetching=True)
            recorder = process.recorder or process.start() if idle else None
            began = recorder.edge() if recorder else None
            try:
                iterator = original(loader)
            except BaseException as error:
                hide_our_frame(error)
                raise
            return Batches(self, loader, iterator, began) if began else iterator

        return iterate

    def _before_forward(self, torch: Any, module: Any, inputs: Any, after: Any) -> None:
        if not module.training and isinstance(module, torch.nn.TransformerEncoderLayer):
            return  # with a hook on it, it would leave its fused kernel
        gradients, size = torch.is_grad_enabled(), None
        if gradients and inputs and not _is_vector(inputs[0]):
            size = values.batch_size(inputs)
        if self.enter("forward", _fact(Kind.FORWARD, gradients, size)):
            try:
                self._module, self._handling = module, sys.exc_info()[1]
                torch_state.set_forward_hook(module, after)
            except BaseException as error:
                self.leave(happened=False)
                _GUARD.caught(error)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self._optimizers:
            self._optimizers += 1
            return None
        if (self._busy and self._is_busy()) or get_ident() != self.thread:
            return None
        if len(args) > 1 or kwargs:
            with _GUARD:
                if wrapped := with_closure_wrapped(args, kwargs, self._outside_the_optimizer):
                    self._awaiting = optimizer
                    return wrapped
        self._optimizers, self._awaiting = int(self.enter("optimizer")), optimizer
        return None

    def _outside_the_optimizer(self, closure: Callable[[], Any]) -> Any:
        if self._awaiting is None or get_ident() != self.thread:  # called after its step
            return closure()
        optimizer, self._optimizers = self._awaiting, 0
        self.leave()
        result = closure()
        self._optimizers, self._awaiting = int(self.enter("optimizer")), optimizer
        return result

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if get_ident() != self.thread:
            return
        if not self._optimizers and optimizer is self._awaiting:
            self._optimizers = int(self.enter("optimizer"))  # it has run a backward pass itself
        if self._optimizers:
            self._optimizers -= 1
            if not self._optimizers:
                self._awaiting = None
                self.leave(fact=_update(optimizer))


def _update(optimizer: Any) -> Fact:
    try:  # by its first parameter, which is the same for an optimizer and for whatever wraps it
        return _fact(Kind.UPDATE, source=id(optimizer.param_groups[0]["params"][0]))
    except Exception as error:  # a wrapper that is not set up yet
        pass_on_interrupt(error)
        return Fact(Kind.UPDATE)


def _is_vector(value: Any) -> bool:
    # Asked of the type first: to torch.fx's proxy, any attribute is a node of its graph.
    return hasattr(type(value), "ndim") and value.ndim < 2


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
