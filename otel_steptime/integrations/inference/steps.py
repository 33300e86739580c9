"""Hands each phase to training or to validation, and makes room for the script's own calls.

A loader whose batches lead to no optimizer step is validation. Until a loader has shown which it
is, its phases wait, and become sections afterwards.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from otel_steptime.integrations.driver import Driver, Phase, is_ours
from otel_steptime.integrations.inference.sorter import Sorter, Verdict
from otel_steptime.integrations.inference.training import Training
from otel_steptime.integrations.inference.undecided import grad_enabled
from otel_steptime.integrations.inference.validation import Validation
from otel_steptime.timing import values
from otel_steptime.timing.device import Boundary
from otel_steptime.timing.recorder import Recorder
from otel_steptime.timing.section import Section
from otel_steptime.timing.step import Step, open_steps

_VALIDATION = ("eval", "val", "valid", "validation", "test")


class InferredSteps(Driver):
    _train: Training  # from the first phase of a run

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self._recorder: Recorder | None = None
        self._thread = threading.get_ident()
        self._sorter = Sorter()
        self._eval = Validation(self._sorter.left)
        self._own_step: Step | None = None  # the script's, which ours give way to
        self._trains_on_gradient_fetches = False  # in the script's own section "data"

    @property
    def _inferring(self) -> bool:
        watched = self._recorder is not None and threading.get_ident() == self._thread
        return watched and self._own_step is None

    def attach(self, recorder: Recorder, name: str) -> None:
        if recorder is not self._recorder:
            self.close()
            self._recorder, self._train = recorder, Training(recorder, self._sorter.step_ended)
            recorder.observe((*recorder.observers, self))
            own = [step for step in open_steps(recorder) if not is_ours(step)]
            self._own_step = own[-1] if own else None
        self._thread = threading.get_ident()
        self.seen.add(name)
        self._sorter.see(name)
        if name in ("forward", "backward"):
            self._eval.batch_used = True
            self._train.working |= grad_enabled() and self._in_training()

    def _in_training(self) -> bool:
        return not (self._sorter.waiting.phases or self._eval.step)

    def begin(self, recorder: Recorder, name: str, subject: Any, at: Boundary | None) -> Phase:
        if not self._inferring:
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

    def _before_fetch(self, loader: Any, at: Boundary | None) -> bool:
        """Returns whether this fetch is training's for sure."""
        sorter = self._sorter
        self._test_guess()
        self._decide(sorter.at_fetch(loader))
        self._eval.before_fetch()
        if training := sorter.is_training(loader):
            self._train.open_for_batch(at, restarted=loader in sorter.left)
        sorter.left.discard(loader)
        return training

    def _before_forward(self, inputs: Any) -> None:
        learning = grad_enabled()
        if verdict := self._sorter.at_forward():
            self._decide(verdict)
            if learning:
                self._eval.end()
        if self._in_training():
            if learning:
                self._train.forward(inputs)
            elif not self._sorter.has_trained:
                self._train.open()

    def _before_learning(self) -> None:
        self._decide("train")
        mistaken = self._sorter.guessed_wrong(learning=True)
        self._eval.end(mistaken=mistaken)
        self._train.learn(whole=not mistaken)

    def _test_guess(self) -> None:
        if self._sorter.guessed_wrong(learning=False):
            self._train.abandon()  # that batch was validation

    def _decide(self, verdict: Verdict | None) -> None:
        """Make the waiting phases sections of a loop, or of neither."""
        if verdict is None or not self._sorter.waiting.phases:
            return
        waiting = self._sorter.take(verdict)
        if verdict == "eval":
            self._eval.replay(waiting)
            return
        happened = [each for each in waiting.phases if each.happened]
        if verdict == "train" and happened:
            self._train.open_for_batch(happened[0].began)
            self._train.working |= waiting.used
        for each in happened:
            each.replay()
            if verdict == "train" and each.name == "data" and not each.running:
                self._train.add_samples(each.samples)

    def fetched(self, loader: Any, batch: Any) -> None:
        if not self._inferring:
            return
        size = values.batch_size(batch)
        if waiting := self._sorter.waiting.phases:
            waiting[-1].samples = size
        elif self._eval.step:
            self._eval.add_samples(loader, size)
        else:
            self._train.add_samples(size)

    def loader_ended(self, loader: Any) -> None:
        if not self._inferring:
            return
        self._train.pass_ended |= self._sorter.is_training(loader)
        if self._eval.batch_used:
            self._test_guess()
        self._decide(self._sorter.at_end_of(loader))
        if self._eval.loader is loader:
            self._eval.end()

    def stepped(self, optimizer: Any) -> None:
        if self._inferring:
            self._train.stepped(optimizer)

    def interrupted(self) -> None:
        if self._inferring:
            self._sorter.take("neither")
            self._eval.drop()
            self._train.abandon()

    def entering(self, section: Section) -> None:
        if is_ours(section) or not self._inferring:
            return
        if isinstance(section, Step):
            self._give_way_to(section)
        elif section.name in ("backward", "optimizer"):  # ours then never begin
            self._before_learning()
        elif self._sorter.waiting.phases:
            self._decide(self._sorter.guess())
        elif section.name == "data":
            self._before_own_fetch()
        elif section.name == "forward" and not self._eval.step:
            self._train.open()

    def _give_way_to(self, step: Step) -> None:
        """For good, unless the script marks only its validation."""
        its_fetch = len(self._sorter.waiting.phases) == 1
        self._decide("neither" if its_fetch else self._sorter.without_optimizer())
        self._eval.end()
        if step.name not in _VALIDATION:
            self._train.close()
        self._own_step = step

    def _before_own_fetch(self) -> None:
        """The script's section begins before any loader is known: only gradients can tell."""
        self._eval.before_fetch()
        if grad_enabled() or not self._trains_on_gradient_fetches:
            self._trains_on_gradient_fetches = grad_enabled()
            self._train.open_for_batch()
        else:
            self._eval.open()

    def left(self, section: Section) -> None:
        if section is self._own_step and section.name in _VALIDATION:
            self._own_step = None
        elif self._inferring and not is_ours(section):
            self._train.left(section)

    def counting(self, counts: Mapping[str, Any]) -> bool:
        waiting = self._sorter.waiting.phases if self._inferring else []
        if waiting:
            waiting[-1].counts.append(counts)
        return bool(waiting)

    def close(self) -> None:
        recorder = self._recorder
        if recorder is not None:
            self._decide(self._sorter.without_optimizer())
            self._eval.end()
            self._train.close()
            recorder.observe(tuple(each for each in recorder.observers if each is not self))
            self._recorder = None
