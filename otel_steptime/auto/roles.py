"""What inference says of each fact, and what it remembers between them."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from otel_steptime.auto.facts import Fact
from otel_steptime.record.tape import Outcome


class Role(NamedTuple):
    """What one fact does to the loops "train" and "eval", in this order."""

    ends_eval: Outcome | None = None  # the open step of eval, or rollout, ends where it begins
    drops_train: bool = False  # the open step of train was none, up to there
    loop: str | None = None  # the fact is work of this loop, or "rollout", and opens one if need be
    samples: int | None = None
    ends_train: bool = False  # where the fact ends, and the next step begins
    ends_pass_of: str | None = None
    pause: bool = False
    origin: str = ""  # of the samples, in words
    last_of_eval: bool = False  # the step of eval ends where the fact ends
    resumes: bool = False  # the step of train was paused from the end of the last pass until now


NO_ROLE, TRAINS = Role(), Role(loop="train")


class Use(enum.Enum):
    """What a batch was fetched for."""

    TRAIN = enum.auto()
    EVAL = enum.auto()
    EVAL_WITH_GRADIENTS = enum.auto()  # a forgotten no_grad, or an adversarial attack
    OWN_STEP = enum.auto()  # a step that the script marks itself
    NOTHING = enum.auto()  # a look at a batch, or `list(loader)`


Caller = tuple[int, bool]  # a module that runs without gradients, and whether in training mode
STEPS_FOR_A_HABIT = 5  # what this many steps in a row have done, we expect of the next


@dataclass
class Memory:
    """What the facts so far have shown. Its values are never changed in place."""

    loaders: tuple[int, ...] = ()  # the latest that trained
    passes: tuple[int, ...] = ()  # and their passes
    optimizers: frozenset[int] = frozenset()
    by_hand: bool = False  # the weights are updated with no optimizer
    clears_gradients: bool = False  # and the script has been seen to clear its gradients
    unused_batches: tuple[Fact, ...] = ()  # batches that were fetched to train on, oldest first
    joins_loaders: bool = False  # a step's model has had just what several loaders gave
    steps_as_fetched: int = 0  # in a row, whose samples were just those of their own fetches
    has_samples: bool = False  # a step has had something to count them by
    awaited: frozenset[int] = frozenset()  # after counted steps: one of these ends the next
    callers_before: frozenset[Caller] = frozenset()  # in the last step
    # The open step of train.
    begun: bool = False  # it has had a fact of its own
    restart_due: bool = False  # validation or a rollout came before that
    fetched: bool = False
    open_passes: frozenset[int] = frozenset()  # those that it has a batch from
    working: bool = False
    stepped: frozenset[int] = frozenset()
    backward_facts: tuple[Fact, ...] = ()  # its first optimizer's backward passes
    callers: frozenset[Caller] = frozenset()
    regulars: frozenset[Caller] = frozenset()  # those of them that run in every step
    # The open step of eval, or rollout.
    loaderless_loop: str | None = None  # which of the two, where no loader drives it
    leader: int = 0  # the module whose each call begins a step there
    leader_repeated: bool = False  # it has begun more than one
    followers: frozenset[int] = frozenset()  # the other modules in its steps
    eval_batch: Fact | None = None
    eval_use: Use = Use.EVAL
    eval_ran: bool = False  # a module has run on this batch
    eval_ran_before: bool = False  # and on the batch before it
    eval_ahead: tuple[Fact, ...] = ()  # batches that were read ahead
