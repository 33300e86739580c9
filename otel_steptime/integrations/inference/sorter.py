"""Tells the batches that train from those that validate.

Each question gets a verdict on the waiting phases, or None while there is too little to go by.
"""

from __future__ import annotations

import weakref
from typing import Any, Literal

from otel_steptime.integrations.inference.undecided import Undecided, grad_enabled

Verdict = Literal["train", "eval", "neither"]

_MANY_FETCHES = 64  # beyond those of a training step: no optimizer is going to come


class Sorter:
    def __init__(self) -> None:
        self.waiting = Undecided()
        self._fed: weakref.WeakKeyDictionary[Any, Verdict] = weakref.WeakKeyDictionary()
        self.left: weakref.WeakSet[Any] = weakref.WeakSet()  # loaders whose last pass is over
        self._guess: tuple[Verdict, Undecided] | None = None  # until what follows has tested it
        self._most_fetches = 0
        self.has_trained = False

    def is_training(self, loader: Any) -> bool:
        """Whether a fetch from it, now, is training's for sure."""
        return self._fed.get(loader) == "train" and grad_enabled()

    def at_fetch(self, loader: Any) -> Verdict | None:
        waiting = self.waiting
        if not waiting.phases:
            return None
        training, again = self.is_training(loader), loader in waiting.loaders
        moved_on = waiting.repeated and (training or not (again or waiting.saw("backward")))
        many = waiting.fetches >= self._most_fetches + _MANY_FETCHES
        broken_off = waiting.fetched_without_gradients and waiting.loaders <= self.left and training
        if waiting.only_measured or broken_off:
            return "eval"
        if waiting.used and (many or moved_on or self._fed_eval()):
            return "eval"
        if again and loader in self.left and not waiting.saw("backward"):
            return "neither"  # that was a look at one batch
        if training:
            return "train"
        return "neither" if not waiting.used and (again or many) else None

    def at_forward(self) -> Verdict | None:
        if self.waiting.full:
            return self.guess()
        # Validation has left off with its iterator held, and training goes on.
        resumed = self.has_trained and grad_enabled() and self.waiting.only_measured
        return "eval" if resumed and self._fed_eval() else None

    def at_backward(self) -> Verdict | None:
        # An adversarial evaluation runs backward too: only an optimizer tells it from training.
        waiting = self.waiting
        unknown = waiting.phases and all(self._fed.get(each) != "train" for each in waiting.loaders)
        return None if self.has_trained and unknown and not waiting.full else "train"

    def at_end_of(self, loader: Any) -> Verdict | None:
        waiting = self.waiting
        self.left.add(loader)
        if loader not in waiting.loaders or waiting.saw("backward"):
            return None
        if waiting.repeated or waiting.phases[-1].ended is None or waiting.only_measured:
            return self.without_optimizer()
        return "eval" if waiting.saw("forward") and self.has_trained else None

    def without_optimizer(self) -> Verdict:
        """No optimizer step has come for the waiting phases, and none will."""
        return "eval" if self.waiting.used else "neither"

    def guess(self) -> Verdict:
        """Where there is no time to wait for more."""
        waiting = self.waiting
        known = {id(_dataset(each)) for each, fed in self._fed.items() if fed == "train"}
        fresh = known and known.isdisjoint(id(_dataset(each)) for each in waiting.loaders)
        suspect = fresh or self._fed_eval() or waiting.fetched_without_gradients
        verdict: Verdict = "eval" if suspect and not waiting.saw("backward") else "train"
        self._guess = verdict, waiting
        return verdict

    def see(self, name: str) -> None:
        if self._guess is not None and name != "data":
            self._guess[1].see(name)

    def guessed_wrong(self, *, learning: bool) -> bool:
        """Test the last guess, now that its batch is `learning`, or is over without that."""
        if self._guess is None:
            return False
        (guessed, waiting), self._guess = self._guess, None
        truth: Verdict = "train" if learning else "eval" if waiting.only_measured else guessed
        if learning or truth == "eval":
            self._remember(waiting, truth)
        return truth != guessed

    def take(self, verdict: Verdict) -> Undecided:
        """Hand over the waiting phases, and remember their loaders by the verdict."""
        waiting, self.waiting = self.waiting, Undecided()
        if verdict != "neither" and self._guess is None:
            self._remember(waiting, verdict)
        return waiting

    def _remember(self, waiting: Undecided, verdict: Verdict) -> None:
        for loader in waiting.loaders:
            if self._fed.get(loader) != "train":  # the training set may be measured too
                self._fed[loader] = verdict

    def step_ended(self, fetches: int) -> None:
        self.has_trained = True
        self._most_fetches = max(self._most_fetches, fetches)

    def _fed_eval(self) -> bool:
        return {self._fed.get(each) for each in self.waiting.loaders} == {"eval"}


def _dataset(loader: Any) -> object:
    return getattr(loader, "dataset", None)
