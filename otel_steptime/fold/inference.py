"""Finds the steps of a script that marks none, in the facts that PyTorch's hooks recorded.

`find_roles` is pure. It looks ahead, and stops at the first fact that it cannot judge yet.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from otel_steptime.record.tape import Fact, Kind, Outcome

_MAX_FORWARDS = 8  # more for one backward pass is a rollout, where no input is the batch
_MAX_REPEATS = 8  # updates on one batch that may yet be followed by another optimizer's
_REMEMBERED = 16
_LAST = (Kind.END, Kind.CTRL_C)
_NEXT_STEP = (Kind.FETCH, Kind.OWN_STEP, *_LAST)
_WORK = (Kind.FORWARD, Kind.BACKWARD)


class Role(NamedTuple):
    """What one fact does to the loops "train" and "eval", in this order."""

    ends_eval: Outcome | None = None  # the open step of eval ends where the fact begins
    drops_train: bool = False  # the open step of train was none, up to there
    loop: str | None = None  # the fact is work of this loop, which opens a step if it has none
    samples: int | None = None
    ends_train: bool = False  # where the fact ends, and the next step begins
    ends_pass_of: str | None = None
    pause: bool = False


NO_ROLE, _TRAINS = Role(), Role(loop="train")


class Use(enum.Enum):
    """What a batch was fetched for."""

    TRAIN = enum.auto()
    EVAL = enum.auto()
    EVAL_WITH_GRADIENTS = enum.auto()  # a forgotten no_grad, or an adversarial attack
    OWN_STEP = enum.auto()  # a step that the script marks itself
    NOTHING = enum.auto()  # a look at a batch, or `list(loader)`


@dataclass
class Memory:
    """What the facts so far have shown."""

    loaders: tuple[int, ...] = ()  # the latest that trained
    passes: tuple[int, ...] = ()  # and their passes
    optimizers: frozenset[int] = frozenset()
    # The open step of train.
    fetched: bool = False
    open_passes: frozenset[int] = frozenset()  # those that it has a batch from
    working: bool = False
    stepped: frozenset[int] = frozenset()
    forwards: int = 0  # since the last backward pass
    input_size: int | None = None
    # The open step of eval.
    eval_batch: Fact | None = None
    eval_use: Use = Use.EVAL
    eval_ran: bool = False  # a module has run on this batch
    eval_ran_before: bool = False  # and on the batch before it


def find_roles(
    facts: Sequence[Fact], memory: Memory, *, hurry: bool = False, force: bool = False
) -> tuple[list[Role], Memory]:
    """The roles of the first facts. `hurry` ends a first step early, and `force` judges all."""
    memory, roles = copy.copy(memory), []
    judged: dict[int, tuple[Use, int]] = {}  # by pass: its use, and up to which fact
    for at, fact in enumerate(facts):
        role: Role | None
        if fact.kind is Kind.FETCH:
            known = judged.get(fact.pass_id)
            found = known if known and at < known[1] else _use_of(facts, at, memory, force)
            if found is None:
                break
            judged[fact.pass_id] = found
            role = _fetch(fact, found[0], memory)
        elif fact.kind is Kind.UPDATE:
            ends = _ends_step(facts, at, memory, hurry)
            if ends is None and not force:
                break
            role = _update(fact, memory, ends=ends is not False)
        elif fact.kind in _WORK:
            role = _work(fact, memory)
        else:
            role = _ending(fact, memory)
        roles.append(role)
    return roles, memory


def _use_of(facts: Sequence[Fact], at: int, memory: Memory, force: bool) -> tuple[Use, int] | None:
    """A batch trains if an update follows before the script has moved on from its pass."""
    fetch = facts[at]
    if fetch.gradients and fetch.pass_id in memory.passes:
        return Use.TRAIN, at
    known = fetch.source in memory.loaders
    evaluating = memory.eval_batch is not None and memory.eval_batch.pass_id == fetch.pass_id
    measured = graphed = backward = False  # a forward without gradients, one with them, a backward
    repeated = left = spent = False  # `spent`: the pass is over, and its batches have been used
    for index in range(at + 1, len(facts)):
        fact = facts[index]
        quiet = not (graphed or backward) and (measured or not fetch.gradients)
        if fact.kind is Kind.UPDATE:
            return Use.TRAIN, index
        if fact.kind is Kind.OWN_STEP and not (measured or graphed or backward):
            return Use.OWN_STEP, at
        if fact.kind is Kind.FORWARD:
            if spent or (quiet and evaluating and fact.gradients):
                break
            graphed, measured = graphed or fact.gradients, measured or not fact.gradients
        elif fact.kind is Kind.BACKWARD:
            if quiet and evaluating:
                break
            if known or not memory.optimizers:
                return Use.TRAIN, index
            backward, spent = True, False
        elif fact.kind is Kind.PASS_ENDED and fact.pass_id == fetch.pass_id:
            left = True
            spent = not backward and (fact.ran_out or measured or graphed or not fetch.first)
            spent = spent or (repeated and not backward)
            if spent and not graphed:
                break
        elif fact.kind is Kind.FETCH:
            again = fact.pass_id == fetch.pass_id
            back_to_training = fact.source in memory.loaders and not known
            if back_to_training and (repeated or left or quiet):
                break
            if not backward and (left or (quiet and (evaluating or (again and measured)))):
                break
            repeated = repeated or again
        elif fact.kind in _LAST:
            break
    else:
        if not force:
            return None
        index = len(facts)
    if (graphed or backward) and not (left or repeated or evaluating):
        return Use.TRAIN, index  # it was broken off
    if graphed or backward:
        one_look = fetch.first and not (repeated or backward)
        return Use.NOTHING if one_look else Use.EVAL_WITH_GRADIENTS, index
    return Use.EVAL if measured or evaluating or not fetch.gradients else Use.NOTHING, index


def _ends_step(facts: Sequence[Fact], at: int, memory: Memory, hurry: bool) -> bool | None:
    """An update ends its step, unless another optimizer is still to step on the same batch."""
    stepped, repeats = memory.stepped | {facts[at].source}, 0
    for index in range(at + 1, len(facts)):
        fact = facts[index]
        if fact.kind is Kind.UPDATE:
            if fact.source not in stepped:
                return False
            repeats += 1
            if not memory.fetched or repeats >= _MAX_REPEATS:
                return True
        elif fact.kind in _NEXT_STEP:
            return True
    return (stepped >= memory.optimizers if memory.optimizers else hurry) or None


def _fetch(fact: Fact, use: Use, memory: Memory) -> Role:
    same_pass = memory.eval_batch is not None and memory.eval_batch.pass_id == fact.pass_id
    ran_before = same_pass and memory.eval_ran
    ends_eval = _end_eval(memory)
    if use in (Use.EVAL, Use.EVAL_WITH_GRADIENTS):
        memory.eval_batch, memory.eval_use = fact, use
        memory.eval_ran, memory.eval_ran_before = False, ran_before
        return Role(ends_eval, loop="eval", samples=fact.size)
    if use is not Use.TRAIN:
        return Role(ends_eval, pause=use is Use.OWN_STEP)
    # What the script does between two passes is no step.
    restarts = fact.first and not (memory.working or memory.open_passes)
    if fact.pass_id not in memory.passes:
        memory.passes = (*memory.passes[-_REMEMBERED:], fact.pass_id)
        memory.loaders = (*memory.loaders[-_REMEMBERED:], fact.source)
    memory.fetched = True
    memory.open_passes |= {fact.pass_id}
    return Role(ends_eval, restarts, "train", fact.size)


def _work(fact: Fact, memory: Memory) -> Role:
    backward = fact.kind is Kind.BACKWARD
    learning = backward or fact.gradients
    if memory.eval_batch is not None and (not learning or memory.eval_use is not Use.EVAL):
        memory.eval_ran = True
        return NO_ROLE
    if not learning:  # a teacher, which may be the first thing in the first step
        return NO_ROLE if memory.optimizers else _TRAINS
    samples = None
    if backward:
        memory.working, samples = True, _input_samples(memory)
    else:
        memory.working |= memory.fetched or bool(memory.optimizers)
        memory.input_size = memory.input_size if memory.forwards else fact.size
        memory.forwards += 1
    if samples is None and memory.eval_batch is None:
        return _TRAINS
    return Role(_end_eval(memory), False, "train", samples)


def _update(fact: Fact, memory: Memory, *, ends: bool) -> Role:
    role = Role(_end_eval(memory), False, "train", _input_samples(memory), ends)
    memory.stepped |= {fact.source}
    if ends:
        forget = len(memory.optimizers) > _REMEMBERED
        memory.optimizers = memory.stepped if forget else memory.optimizers | memory.stepped
        _reset_train(memory)
    return role


def _ending(fact: Fact, memory: Memory) -> Role:
    if fact.kind is Kind.OWN_STEP:
        return Role(_end_eval(memory))
    if fact.kind in _LAST:
        _reset_train(memory)
        return Role(_end_eval(memory, Outcome.INTERRUPTED), drops_train=True)
    memory.open_passes -= {fact.pass_id}
    batch = memory.eval_batch
    if batch is None or batch.pass_id != fact.pass_id:
        return Role(ends_pass_of="train" if fact.pass_id in memory.passes else None)
    if batch.first and not (memory.eval_ran or fact.ran_out):
        return NO_ROLE  # `next(iter(loader))`, whose batch is still to be used
    # A loop that breaks at its top has fetched one batch more than it used.
    unused = memory.eval_ran_before and not memory.eval_ran
    outcome = Outcome.DISCARDED if unused else Outcome.DONE
    return Role(_end_eval(memory, outcome), ends_pass_of="eval")


def _input_samples(memory: Memory) -> int | None:
    """With no loader, a backward pass has learnt from its first module's input."""
    batched = memory.forwards <= _MAX_FORWARDS and not (memory.fetched or memory.stepped)
    size, memory.input_size, memory.forwards = memory.input_size, None, 0
    return size if batched else None


def _end_eval(memory: Memory, outcome: Outcome = Outcome.DONE) -> Outcome | None:
    batch, memory.eval_batch = memory.eval_batch, None
    return None if batch is None else outcome


def _reset_train(memory: Memory) -> None:
    memory.fetched = memory.working = False
    memory.stepped = memory.open_passes = frozenset()
