"""Finds the steps of a script that marks none.

A training step ends when every optimizer has stepped, and the next begins there. A loader whose
batches meet no backward pass is the loop "eval". Until a new loader has shown which it is, its
phases are noted as bare boundaries, and become sections afterwards.
"""

from __future__ import annotations

import gc
import sys
import weakref
from typing import Any

from otel_steptime.integrations.driver import Driver, Loop, Phase, is_ours
from otel_steptime.timing import values
from otel_steptime.timing.device import Boundary
from otel_steptime.timing.recorder import Recorder
from otel_steptime.timing.section import Section
from otel_steptime.timing.step import Step, open_steps

_PHASES = ("data", "forward", "backward", "optimizer")
_MAX_UNDECIDED = 1000
_MAX_FORWARDS = 8  # more for one backward pass is a rollout, where no input is the batch


class _Noted(Phase):
    def __init__(self, recorder: Recorder, name: str, at: Boundary | None) -> None:
        self.name = name
        self.began = at or recorder.begin_boundary()
        self.ended: Boundary | None = None
        self._recorder = recorder

    def end(self, error: BaseException | None = None, at: Boundary | None = None) -> None:
        if not isinstance(error, StopIteration):
            self.ended = self._recorder.end_boundary(self.began)


class InferredSteps(Driver):
    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.steps = 0
        self._recorder: Recorder | None = None
        self._train, self._eval = Loop("train"), Loop("eval")
        self._loops: weakref.WeakKeyDictionary[Any, Loop] = weakref.WeakKeyDictionary()
        self._eval_loader: weakref.ref[Any] | None = None
        self._script_has_steps = False
        self._undecided: list[_Noted] = []
        self._new_loaders: weakref.WeakSet[Any] = weakref.WeakSet()
        self._new_samples: int | None = None
        self._optimizers: set[int] | None = None
        self._stepped: set[int] = set()
        self._samples: int | None = None  # of this step's batches
        self._fetched = False
        self._input_size: int | None = None  # with no loader: of the first forward's input
        self._forwards = 0  # since the last backward pass
        self._due = False  # the step is over, but one of the script's sections is still open
        self._ended_in: tuple[Section | None, int] = (None, 0)

    def begin(self, recorder: Recorder, name: str, subject: Any, at: Boundary | None) -> Phase:
        self.seen.add(name)
        if self._script_has_steps:
            return Phase(name, at)
        if name == "data":
            self._before_fetch(subject, at)
        elif name in ("backward", "optimizer"):
            self._decide(self._train)
            self._eval.complete()
            self._train.open()
            batched = self._input_size is not None and self._forwards <= _MAX_FORWARDS
            if batched and not (self._fetched or self._stepped):
                self._samples = (self._samples or 0) + (self._input_size or 0)
            self._input_size, self._forwards = None, 0
        elif name == "forward":
            self._before_forward(subject)
        elif name == "checkpoint":
            self._decide(None)
        if self._new_loaders:
            self._undecided.append(_Noted(recorder, name, at))
            return self._undecided[-1]
        return Phase(name, at)

    def attach(self, recorder: Recorder) -> None:
        if recorder is not self._recorder:
            self.close()
            self._recorder, self._script_has_steps = recorder, False
            self._undecided, self._new_loaders = [], weakref.WeakSet()
            recorder.observe((*recorder.observers, self))
            self._script_has_steps = any(not is_ours(step) for step in open_steps(recorder))

    def _before_fetch(self, loader: Any, at: Boundary | None) -> None:
        ran = any(noted.name == "forward" for noted in self._undecided)
        if ran or loader in self._new_loaders:
            self._decide(None)
        loop = self._loops.get(loader)
        if loop is self._train and not _grad_enabled():
            loop = self._eval  # the training set, measured
        if loop is self._train and self._new_loaders:
            self._decide(loop)
        self._eval.complete()
        if loop is None:
            self._new_loaders.add(loader)
            return
        if loop is self._train and self._stepped:
            self._end_step()  # some optimizer sat this batch out
        elif loop is self._eval:
            self._eval_loader = weakref.ref(loader)
        loop.open(at)

    def _before_forward(self, inputs: Any) -> None:
        learning = _grad_enabled()
        if len(self._undecided) >= _MAX_UNDECIDED:
            self._decide(self._train if learning else self._eval)
        if not self._new_loaders and not self._eval.step:
            if learning or not self.steps:
                self._train.open()
            if learning:
                self._forwards += 1
                if self._forwards == 1 and inputs and getattr(inputs[0], "ndim", 2) > 1:
                    self._input_size = values.batch_size(inputs)

    def _decide(self, loop: Loop | None) -> None:
        """Replay the undecided phases. With no `loop`, no backward pass has come for them."""
        if not self._new_loaders and not self._undecided:
            return
        noted = [each for each in self._undecided if each.ended]
        loaders, samples = list(self._new_loaders), self._new_samples
        self._undecided, self._new_loaders, self._new_samples = [], weakref.WeakSet(), None
        if loop is None and any(each.name == "forward" for each in noted):
            loop = self._eval
        if loop is not None and noted:
            self._loops.update(dict.fromkeys(loaders, loop))
            if loop is self._train and self._stepped:
                self._end_step(noted[0].began)
            loop.open(noted[0].began)
            self._add_samples(loop, samples)
            if loop is self._eval and loaders:
                self._eval_loader = weakref.ref(loaders[0])
        for each in noted:
            Phase(each.name, each.began).end(at=each.ended)

    def fetched(self, loader: Any, batch: Any) -> None:
        if self._script_has_steps:
            return
        size = values.batch_size(batch)
        if loader in self._new_loaders:
            self._new_samples = (self._new_samples or 0) + size if size else self._new_samples
        else:
            self._add_samples(self._eval if self._eval.step else self._train, size)

    def _add_samples(self, loop: Loop, size: int | None) -> None:
        if loop is self._train:
            self._fetched = True
            self._samples = self._samples if size is None else (self._samples or 0) + size
        elif loop.step:
            loop.step.confirmed = True
            loop.step.guess_samples(size)

    def loader_ended(self, loader: Any) -> None:
        if loader in self._new_loaders:
            if any(each.name == "forward" for each in self._undecided):
                self._decide(
                    self._eval if self._undecided[-1].name == "data" else self._by_context()
                )
            elif self._undecided and self._undecided[-1].ended is None:
                self._decide(None)
        if self._eval.step and self._eval_loader and self._eval_loader() is loader:
            self._end_eval()

    def _end_eval(self) -> None:
        if self._eval.step and self._eval.step.confirmed:
            self._eval.complete()
        self._eval.drop()

    def _by_context(self) -> Loop:
        """The best guess for a new loader, where there is no time to wait for a backward pass."""
        known = [
            getattr(each, "dataset", None) for each, to in self._loops.items() if to is self._train
        ]
        fresh = all(
            getattr(new, "dataset", None) is not old for new in self._new_loaders for old in known
        )
        return self._eval if not _grad_enabled() or (known and fresh) else self._train

    def stepped(self, optimizer: Any) -> None:
        if self._script_has_steps or self._recorder is None:
            return
        if self._optimizers is None:
            self._optimizers = _all_optimizers()
        key = _key(optimizer)
        if key in self._stepped and not self._fetched:
            self._optimizers = set(self._stepped)  # the others are not in use
        self._stepped.add(key)
        if self._due and (step := self._train.step):
            step.cut_short(
                whole=True
            )  # that section holds the whole loop: the steps belong inside it
            self._train.open()
        if self._optimizers <= self._stepped:
            self._end_step()

    def _end_step(self, at: Boundary | None = None) -> None:
        assert self._recorder is not None
        self._train.open()
        step = self._train.step
        self._due = step is not self._recorder.innermost()
        if self._due or step is None:
            return
        step.guess_samples(self._samples)
        self.steps += 1
        self._stepped, self._samples, self._fetched = set(), None, False
        around = step.enclosing()
        self._ended_in = (around, self._ended_in[1] + 1 if around is self._ended_in[0] else 1)
        self._train.complete(at)
        self._train.open(at)

    def entering(self, section: Section) -> None:
        if is_ours(section) or self._script_has_steps:
            return
        if isinstance(section, Step):
            self._decide(None)
            self._drop_steps()
            self._script_has_steps = True
        elif self._undecided and self._undecided[-1].ended:
            self._decide(self._by_context())
        elif section.name in _PHASES and not self._eval.step and not self._undecided:
            self._train.open()

    def left(self, section: Section) -> None:
        if is_ours(section) or self._script_has_steps:
            return
        if self._due:
            self._end_step()
        elif self._ended_in == (section, 1):  # it was part of a step, not around the loop
            self._train.open()

    def _drop_steps(self) -> None:
        self._end_eval()
        if self._stepped:
            self._end_step()
        self._train.drop()

    def close(self) -> None:
        recorder = self._recorder
        if recorder is not None:
            self._decide(None)
            self._drop_steps()
            recorder.observe(tuple(each for each in recorder.observers if each is not self))
            self._recorder = None


def _grad_enabled() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())


def _key(optimizer: Any) -> int:
    """The same for an optimizer and for whatever wraps it."""
    try:
        return id(optimizer.param_groups[0]["params"][0])
    except Exception:  # a wrapper that is not set up yet
        return 0


def _all_optimizers() -> set[int]:
    # One look, in the first step. A GAN's second optimizer gives no other sign before it steps.
    base = sys.modules["torch"].optim.Optimizer
    found = gc.get_objects()
    kinds = {kind for kind in set(map(type, found)) if base in kind.__mro__}
    return {_key(each) for each in found if type(each) in kinds} - {0}
