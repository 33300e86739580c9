"""The loop "eval": a step a batch."""

from __future__ import annotations

import weakref
from collections.abc import Container
from typing import Any

from otel_steptime.integrations.driver import Loop
from otel_steptime.integrations.inference.undecided import Undecided


class Validation(Loop):
    def __init__(self, left: Container[Any]) -> None:
        """`left` holds the loaders whose last pass is over."""
        super().__init__("eval")
        self.batch_used = False  # a module has run since the last fetch
        self._left = left
        self._loader: weakref.ref[Any] | None = None
        self._runs_modules = False

    @property
    def loader(self) -> Any:
        return self._loader() if self._loader else None

    def before_fetch(self) -> None:
        self.end()
        self.batch_used = False

    def add_samples(self, loader: Any, size: int | None) -> None:
        self._loader = None if loader is None else weakref.ref(loader)
        if self.step:
            self.step.confirmed = True
            self.step.guess_samples(size)

    def replay(self, waiting: Undecided) -> None:
        """The last step stays open, unless its loader has run out."""
        for each in waiting.phases:
            if each.name == "data":
                self.complete(each.began)
            if each.happened:
                if each.name == "data":
                    self.open(each.began)
                if each.name == "data" and not each.running:
                    self.add_samples(next(iter(waiting.loaders), None), each.samples)
                each.replay()

    def end(self, *, mistaken: bool = False) -> None:
        """End the open step. It is `mistaken` where its batch has turned out to train."""
        if (step := self.step) is None:
            return
        step.confirmed &= not mistaken
        # A loop that breaks at its top has fetched one batch more than it used.
        left = self.loader is None or self.loader in self._left
        unused = left and self._runs_modules and not self.batch_used
        self._runs_modules |= self.batch_used
        self.complete() if step.confirmed and not unused else self.drop()
