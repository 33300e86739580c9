"""Tells the batches that train from those that validate.

Each question gets a verdict on the waiting phases, or None while there is too little to go by.
"""

from __future__ import annotations

import weakref
from typing import Any, Literal

from otel_steptime.integrations.undecided import Undecided, grad_enabled

Verdict = Literal["train", "eval", "neither"]

_MANY_FETCHES = 64  # beyond those of a training step: no optimizer is going to come


class Sorter:
    def __init__(self) -> None:
        self.waiting = Undecided()
        self._fed: weakref.WeakKeyDictionary[Any, Verdict] = weakref.WeakKeyDictionary()
        self._guessed: weakref.WeakSet[Any] = weakref.WeakSet()  # taken for eval, on no evidence
        self._most_fetches = 0
        self._has_trained = False

    def is_training(self, loader: Any) -> bool:
        """Whether a fetch from it, now, is training's for sure."""
        return self._fed.get(loader) == "train" and grad_enabled()

    def at_fetch(self, loader: Any) -> Verdict | None:
        self._guessed.clear()
        waiting = self.waiting
        if not waiting.phases:
            return None
        training, again = self.is_training(loader), loader in waiting.loaders
        moved_on = waiting.repeated and (training or not (again or waiting.saw("backward")))
        many = waiting.fetches >= self._most_fetches + _MANY_FETCHES
        if waiting.only_measured or (waiting.used and (many or moved_on or self._fed_eval())):
            return "eval"
        if training:
            return "train"
        return "neither" if not waiting.used and (again or many) else None

    def at_forward(self) -> Verdict | None:
        if self.waiting.full:
            return self.guess()
        # Validation has left off with its iterator held, and training goes on.
        resumed = self._has_trained and grad_enabled() and self.waiting.only_measured
        return "eval" if resumed and self._fed_eval() else None

    def at_backward(self) -> Verdict | None:
        # An adversarial evaluation runs backward too: only an optimizer tells it from training.
        waiting = self.waiting
        unknown = waiting.phases and all(self._fed.get(each) != "train" for each in waiting.loaders)
        return None if self._has_trained and unknown and not waiting.full else "train"

    def at_end_of(self, loader: Any) -> Verdict | None:
        waiting = self.waiting
        if loader not in waiting.loaders or waiting.saw("backward"):
            return None
        if waiting.repeated or waiting.phases[-1].ended is None or waiting.only_measured:
            return self.without_optimizer()
        return self.guess() if waiting.saw("forward") else None

    def without_optimizer(self) -> Verdict:
        """No optimizer step has come for the waiting phases, and none will."""
        return "eval" if self.waiting.used else "neither"

    def guess(self) -> Verdict:
        """Where there is no time to wait for more."""
        waiting = self.waiting
        if not grad_enabled() or (self._has_trained and self._fed_eval()):
            return "eval"
        known = {id(_dataset(each)) for each, fed in self._fed.items() if fed == "train"}
        fresh = known and known.isdisjoint(id(_dataset(each)) for each in waiting.loaders)
        if not fresh or waiting.saw("backward"):
            return "train"
        self._guessed |= waiting.loaders
        return "eval"

    def take(self, verdict: Verdict) -> Undecided:
        """Hand over the waiting phases, and remember their loaders by the verdict."""
        waiting, self.waiting = self.waiting, Undecided()
        for loader in waiting.loaders if verdict != "neither" else ():
            if self._fed.get(loader) != "train":  # the training set may be measured too
                self._fed[loader] = verdict
        return waiting

    def learning_began(self) -> None:
        self._fed.update(dict.fromkeys(self._guessed, "train"))

    def step_ended(self, fetches: int) -> None:
        self._has_trained = True
        self._most_fetches = max(self._most_fetches, fetches)

    def _fed_eval(self) -> bool:
        return {self._fed.get(each) for each in self.waiting.loaders} == {"eval"}


def _dataset(loader: Any) -> object:
    return getattr(loader, "dataset", None)
