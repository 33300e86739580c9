"""Finds the steps of a script that marks none.

A training step ends when every optimizer has stepped, and the next begins there. A loader whose
batches lead to no optimizer step is the loop "eval". Until a loader has shown which it is, its
phases wait, and become sections afterwards.
"""

from __future__ import annotations

import gc
import sys
import weakref
from typing import Any

from otel_steptime.integrations.driver import Driver, Loop, Phase, is_ours
from otel_steptime.integrations.sorter import Sorter, Verdict
from otel_steptime.integrations.undecided import Noted, grad_enabled
from otel_steptime.timing import values
from otel_steptime.timing.device import Boundary
from otel_steptime.timing.recorder import Recorder
from otel_steptime.timing.section import Section
from otel_steptime.timing.step import Step, open_steps

_PHASES = ("data", "forward", "backward", "optimizer")
_MAX_FORWARDS = 8  # more for one backward pass is a rollout, where no input is the batch


class InferredSteps(Driver):
    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.steps = 0
        self._recorder: Recorder | None = None
        self._train, self._eval = Loop("train"), Loop("eval")
        self._sorter = Sorter()
        self._eval_loader: weakref.ref[Any] | None = None
        self._script_has_steps = False
        self._optimizers: set[int] | None = None
        self._stepped: set[int] = set()
        self._samples: int | None = None  # of this step's batches
        self._fetched = 0  # batches, in this step
        self._input_size: int | None = None  # with no loader: of the first forward's input
        self._forwards = 0  # since the last backward pass
        self._due = False  # the step is over, but one of the script's sections is still open
        self._ended_in: tuple[Section | None, int] = (None, 0)

    def begin(self, recorder: Recorder, name: str, subject: Any, at: Boundary | None) -> Phase:
        self.seen.add(name)
        if self._script_has_steps:
            return Phase(name, at)
        sorter, waits = self._sorter, False
        if name == "data":
            waits = not self._before_fetch(subject, at)
        elif name == "forward":
            self._before_forward(subject)
        elif name == "checkpoint":
            self._decide(sorter.without_optimizer())
        elif name == "optimizer" or (name == "backward" and sorter.at_backward()):
            self._before_learning()
        if waits or sorter.waiting.phases:
            return sorter.waiting.note(recorder, name, subject, at)
        return Phase(name, at)

    def attach(self, recorder: Recorder) -> None:
        if recorder is not self._recorder:
            self.close()
            self._recorder = recorder
            recorder.observe((*recorder.observers, self))
            self._script_has_steps = any(not is_ours(step) for step in open_steps(recorder))

    def _before_fetch(self, loader: Any, at: Boundary | None) -> bool:
        """Returns whether this fetch is training's for sure."""
        self._decide(self._sorter.at_fetch(loader))
        self._eval.complete()
        if training := self._sorter.is_training(loader):
            if self._stepped:
                self._end_step()  # some optimizer sat this batch out
            self._train.open(at)
        return training

    def _before_forward(self, inputs: Any) -> None:
        learning = grad_enabled()
        if verdict := self._sorter.at_forward():
            self._decide(verdict)
            if learning:
                self._eval.complete()
        if not self._sorter.waiting.phases and not self._eval.step:
            if learning or not self.steps:
                self._train.open()
            if learning:
                self._forwards += 1
                if self._forwards == 1 and inputs and not _is_vector(inputs[0]):
                    self._input_size = values.batch_size(inputs)

    def _before_learning(self) -> None:
        self._decide("train")
        self._sorter.learning_began()
        self._eval.complete()
        self._train.open()
        batched = self._input_size is not None and self._forwards <= _MAX_FORWARDS
        if batched and not (self._fetched or self._stepped):
            self._samples = (self._samples or 0) + (self._input_size or 0)
        self._input_size, self._forwards = None, 0

    def _decide(self, verdict: Verdict | None) -> None:
        """Make the waiting phases sections of a loop, or of neither."""
        if verdict is None or not self._sorter.waiting.phases:
            return
        waiting = self._sorter.take(verdict)
        happened = [each for each in waiting.phases if each.ended]
        if verdict == "eval":
            self._eval_loader = next(map(weakref.ref, waiting.loaders), None)
            self._replay_eval(waiting.phases)
            return
        if verdict == "train" and happened:
            if self._stepped:
                self._end_step(happened[0].began)
            self._train.open(happened[0].began)
        for each in happened:
            each.replay()
            if verdict == "train" and each.name == "data":
                self._add_samples(self._train, each.samples)

    def _replay_eval(self, phases: list[Noted]) -> None:
        """A step a batch. The last stays open, unless its loader has run out."""
        for each in phases:
            if each.name == "data":
                self._eval.complete(each.began)
            if each.ended:
                if each.name == "data":
                    self._eval.open(each.began)
                    self._add_samples(self._eval, each.samples)
                each.replay()

    def fetched(self, loader: Any, batch: Any) -> None:
        if self._script_has_steps:
            return
        size = values.batch_size(batch)
        if waiting := self._sorter.waiting.phases:
            waiting[-1].samples = size
        else:
            self._add_samples(self._eval if self._eval.step else self._train, size)

    def _add_samples(self, loop: Loop, size: int | None) -> None:
        if loop is self._train:
            self._fetched += 1
            self._samples = self._samples if size is None else (self._samples or 0) + size
        elif loop.step:
            loop.step.confirmed = True
            loop.step.guess_samples(size)

    def loader_ended(self, loader: Any) -> None:
        self._decide(self._sorter.at_end_of(loader))
        if self._eval.step and self._eval_loader and self._eval_loader() is loader:
            self._end_eval()

    def interrupted(self) -> None:
        self._sorter.take("neither")
        self._eval.drop()
        self._train.drop()
        self._stepped, self._samples, self._fetched = set(), None, 0

    def _end_eval(self) -> None:
        if self._eval.step and self._eval.step.confirmed:
            self._eval.complete()
        self._eval.drop()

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
            # That section holds the whole loop: the steps belong inside it.
            step.cut_short(whole=True)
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
        self._sorter.step_ended(self._fetched)
        self._stepped, self._samples, self._fetched = set(), None, 0
        around = step.enclosing()
        self._ended_in = (around, self._ended_in[1] + 1 if around is self._ended_in[0] else 1)
        self._train.complete(at)
        self._train.open(at)

    def entering(self, section: Section) -> None:
        if is_ours(section) or self._script_has_steps:
            return
        if isinstance(section, Step):
            self._decide(self._sorter.without_optimizer())
            self._drop_steps()
            self._script_has_steps = True
        elif (waiting := self._sorter.waiting.phases) and waiting[-1].running:
            pass  # it is inside a phase, such as the dataset's own
        elif section.name in (
            "backward",
            "optimizer",
        ):  # these replace ours, which then never begin
            self._before_learning()
        elif waiting:
            self._decide(self._sorter.guess())
        elif section.name in _PHASES and not self._eval.step:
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
            self._decide(self._sorter.without_optimizer())
            self._drop_steps()
            recorder.observe(tuple(each for each in recorder.observers if each is not self))
            self._recorder = None


def _is_vector(value: Any) -> bool:
    # Asked of the type first: to torch.fx's proxy, any attribute is a node of its graph.
    return hasattr(type(value), "ndim") and value.ndim < 2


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
