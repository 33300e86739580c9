"""The loop "train": a step ends when every optimizer has stepped, and the next begins there."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import Any

from otel_steptime.integrations.driver import Loop
from otel_steptime.timing import values
from otel_steptime.timing.device import Boundary
from otel_steptime.timing.recorder import Recorder
from otel_steptime.timing.section import Section

_MAX_FORWARDS = 8  # more for one backward pass is a rollout, where no input is the batch


class Training(Loop):
    def __init__(self, recorder: Recorder, on_step: Callable[[int], None]) -> None:
        """`on_step` is told how many batches each step fetched."""
        super().__init__("train")
        self.pass_ended = False  # its loader has run out or been left, since it last learnt
        self._recorder = recorder
        self._on_step = on_step
        self._optimizers: set[int] | None = None
        self._input_size: int | None = None  # with no loader: of the first forward's input
        self._forwards = 0  # since the last backward pass
        self._due = False  # the step is over, but one of the script's sections is still open
        self._ended_in: tuple[Section | None, int] = (None, 0)
        self._reset()

    def _reset(self) -> None:
        self.working = False  # this step has run a module with gradients
        self._stepped: set[int] = set()
        self._samples: int | None = None
        self._fetched = 0

    def open_for_batch(self, at: Boundary | None = None, *, restarted: bool = False) -> None:
        if self._stepped:
            self._end_step(at)  # some optimizer sat this batch out
        idle = not self.working and (restarted or not self._fetched)
        if self.pass_ended and idle and self.step is self._recorder.innermost():
            self.abandon()  # what the script does between two passes is no step
        self.pass_ended = False
        self.open(at)

    def add_samples(self, size: int | None) -> None:
        self._fetched += 1
        self._samples = self._samples if size is None else (self._samples or 0) + size

    def forward(self, inputs: Any) -> None:
        """A module runs with gradients."""
        self.open()
        self._forwards += 1
        if self._forwards == 1 and inputs and not _is_vector(inputs[0]):
            self._input_size = values.batch_size(inputs)

    def learn(self, *, whole: bool) -> None:
        """Backward or an optimizer begins. Unless `whole`, the step's beginning was not timed."""
        self.open()
        if self.step and not whole:
            self.step.facts.interrupted = True
        batched = self._input_size is not None and self._forwards <= _MAX_FORWARDS
        if batched and not (self._fetched or self._stepped):
            self._samples = (self._samples or 0) + (self._input_size or 0)
        self._input_size, self._forwards, self.pass_ended = None, 0, False

    def stepped(self, optimizer: Any) -> None:
        if self._optimizers is None:
            self._optimizers = _all_optimizers()
        key = _key(optimizer)
        if key in self._stepped and not self._fetched:
            self._optimizers = set(self._stepped)  # the others are not in use
        self._stepped.add(key)
        if self._due and self.step:
            # That section holds the whole loop: the steps belong inside it.
            self.step.cut_short(whole=True)
            self.open()
        if self._optimizers <= self._stepped:
            self._end_step()

    def left(self, section: Section) -> None:
        """One of the script's own sections has ended."""
        if self._due:
            self._end_step()
        elif self._ended_in == (section, 1):  # it was part of a step, not around the loop
            self.open()

    def _end_step(self, at: Boundary | None = None) -> None:
        self.open()
        step = self.step
        self._due = step is not self._recorder.innermost()
        if self._due or step is None:
            return
        step.guess_samples(self._samples)
        self._on_step(self._fetched)
        self._reset()
        around = step.enclosing()
        self._ended_in = (around, self._ended_in[1] + 1 if around is self._ended_in[0] else 1)
        self.complete(at)
        self.open(at)

    def abandon(self) -> None:
        self.drop()
        self._reset()

    def close(self) -> None:
        if self._stepped:
            self._end_step()
        self.abandon()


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
