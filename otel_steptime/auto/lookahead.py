"""The questions about a fact that only later facts can answer. None means: not yet."""

from __future__ import annotations

from collections.abc import Sequence

from otel_steptime.auto.facts import Fact, Kind
from otel_steptime.auto.roles import Memory, Use

BREAKS = (Kind.END, Kind.CTRL_C, Kind.SET_UP)
_NEXT_STEP = (Kind.FETCH, Kind.OWN_STEP, Kind.COUNTED, *BREAKS)
_MAX_REPEATS = 8  # updates on one batch that may yet be followed by another optimizer's
_MAX_TRAILING = 4 * _MAX_REPEATS  # more updates than any two steps have
_FEW_CALLS, _MANY_CALLS = 8, 32
_MAX_AHEAD = 8  # batches that a prefetcher holds
# With no optimizer in between, these show a hand-written update. Accumulation may clear the
# gradients too, as under ZeRO-2, so the few do only where the figures are wanted now.
_FEW_CLEARINGS, _CLEARINGS = 3, 129


def use_of(facts: Sequence[Fact], at: int, memory: Memory, force: bool) -> tuple[Use, int] | None:
    """A batch trains if an update follows before the script has moved on from its pass."""
    fetch = facts[at]
    if fetch.gradients and fetch.pass_id in memory.passes:
        return Use.TRAIN, at
    trained_before = fetch.source in memory.loaders
    evaluating = memory.eval_batch is not None and memory.eval_batch.pass_id == fetch.pass_id
    no_grad_ran = grad_ran = backward = False  # which kinds of pass have come since the fetch
    refetched = pass_ended = False
    used_up = False  # the loader's pass is over, and its batches have been used
    in_eval_mode = False
    for index in range(at + 1, len(facts)):
        fact = facts[index]
        only_no_grad = not (grad_ran or backward) and (no_grad_ran or not fetch.gradients)
        if fact.kind is Kind.UPDATE:
            return Use.TRAIN, index
        if fact.kind is Kind.OWN_STEP and not (no_grad_ran or grad_ran or backward):
            return Use.OWN_STEP, at
        if fact.kind is Kind.FORWARD:
            if used_up or (only_no_grad and evaluating and fact.gradients):
                break
            in_eval_mode = in_eval_mode or not fact.training
            grad_ran, no_grad_ran = grad_ran or fact.gradients, no_grad_ran or not fact.gradients
        elif fact.kind is Kind.BACKWARD:
            if only_no_grad and evaluating:
                break
            if (
                trained_before
                or not (memory.optimizers or memory.by_hand)
                or (memory.by_hand and grad_ran)
            ):
                return Use.TRAIN, index
            backward, used_up = True, False
        elif fact.kind is Kind.PASS_ENDED and fact.pass_id == fetch.pass_id:
            pass_ended = True
            used_up = not backward and (fact.ran_out or no_grad_ran or grad_ran or not fetch.first)
            used_up = used_up or (refetched and not backward)
            if used_up and not grad_ran:
                break
        elif fact.kind is Kind.FETCH:
            same_pass = fact.pass_id == fetch.pass_id
            back_to_training = fact.source in memory.loaders and not trained_before
            if (back_to_training and (refetched or pass_ended or only_no_grad)) or (
                pass_ended and in_eval_mode
            ):
                break
            if not backward and (
                pass_ended or (only_no_grad and (evaluating or (same_pass and no_grad_ran)))
            ):
                break
            refetched = refetched or same_pass
        elif fact.kind in BREAKS:
            break
    else:
        if not force:
            return None
        index = len(facts)
    if (grad_ran or backward) and not (pass_ended or refetched or evaluating):
        return Use.TRAIN, index  # it was broken off
    if grad_ran or backward:
        one_look = fetch.first and not (refetched or backward)
        return Use.NOTHING if one_look else Use.EVAL_WITH_GRADIENTS, index
    return Use.EVAL if no_grad_ran or evaluating or not fetch.gradients else Use.NOTHING, index


def is_a_peek(facts: Sequence[Fact], at: int, force: bool) -> bool | None:
    """Whether the script took one batch, kept the iterator, and trains from another pass."""
    others, learnt = set[int](), 0
    for index in range(at + 1, len(facts)):
        fact = facts[index]
        if fact.pass_id == facts[at].pass_id or fact.kind in (Kind.OWN_STEP, *BREAKS):
            return False
        if fact.kind is Kind.FETCH:
            if learnt:
                return fact.pass_id in others
            others.add(fact.pass_id)
        elif fact.kind in (Kind.BACKWARD, Kind.UPDATE):
            learnt += 1
            if not others or learnt > _MAX_REPEATS:
                return False
    return False if force else None


def ends_step(facts: Sequence[Fact], at: int, memory: Memory, hurry: bool) -> bool | None:
    """An update ends its step, unless another optimizer is still to step on the same batch."""
    stepped, repeats = memory.stepped | {facts[at].source}, 0
    for index in range(at + 1, len(facts)):
        fact = facts[index]
        if fact.kind is Kind.UPDATE:
            if fact.first and not memory.fetched:
                return True
            if (
                memory.optimizers
                and not memory.fetched
                and fact.source not in memory.optimizers | stepped
            ):
                return _takes_over(facts, index, stepped)
            if fact.source not in stepped:
                return False
            repeats += 1
            if not memory.fetched or repeats >= _MAX_REPEATS:
                return True
        elif fact.kind in _NEXT_STEP:
            return True
    return (stepped >= memory.optimizers if memory.optimizers else hurry) or None


def trails_a_marker(facts: Sequence[Fact], at: int, memory: Memory, force: bool) -> bool | None:
    """After counted steps: whether an update of an `awaited` optimizer is still to end this step.

    The script may have stopped stepping those.
    """
    source, others = facts[at].source, 0
    if source in memory.awaited or source not in memory.optimizers:
        return False
    for index in range(at + 1, len(facts)):
        fact = facts[index]
        if fact.markers or (fact.kind is Kind.UPDATE and fact.source in memory.awaited):
            return True
        others += fact.kind is Kind.UPDATE
        if fact.kind in BREAKS or others >= _MAX_TRAILING:
            return not others
    return not others if force else None


def _takes_over(facts: Sequence[Fact], at: int, earlier: frozenset[int]) -> bool | None:
    """Whether an optimizer that steps for the first time replaces the earlier ones."""
    for fact in facts[at + 1 :]:
        if fact.kind is Kind.UPDATE and (fact.source in earlier or fact.source == facts[at].source):
            return fact.source not in earlier
        if fact.kind in _NEXT_STEP:
            return False
    return None


def is_occasional(facts: Sequence[Fact], at: int, memory: Memory, force: bool) -> bool | None:
    """Whether a module that runs without gradients does so only now and then.

    It is regular if it also runs in the step before, or in the step after.
    """
    caller = facts[at].source, facts[at].training
    calls, learning, marker = 0, False, None  # `marker`: the optimizer whose update ends this step
    for index in range(at, len(facts)):
        fact = facts[index]
        if fact.kind is Kind.FORWARD and not fact.gradients:
            if (fact.source, fact.training) != caller:
                continue
            if marker is not None:
                return False
            calls += 1
            validating = not (learning or fact.training or caller in memory.callers_before)
            if calls > _MANY_CALLS and validating:
                return True
        elif fact.kind in (Kind.BACKWARD, Kind.UPDATE):
            if caller in memory.callers_before:
                return False
            learning = True
            if fact.kind is Kind.UPDATE or memory.by_hand or fact.cleared:
                source = fact.source if fact.kind is Kind.UPDATE else 0
                if marker == source:
                    return True
                marker = source if marker is None else marker
        elif fact.kind in (Kind.OWN_STEP, Kind.COUNTED, *BREAKS):
            break
    else:
        if not force:
            return None
    first_step = not memory.optimizers and not memory.by_hand
    return not (learning and first_step and calls <= _FEW_CALLS)


def ever_trains(facts: Sequence[Fact], at: int, memory: Memory) -> bool:
    learning = (fact.kind in (Kind.BACKWARD, Kind.UPDATE) for fact in facts[at:])
    return bool(memory.optimizers) or memory.by_hand or memory.begun or any(learning)


def ends_step_by_hand(
    facts: Sequence[Fact], at: int, memory: Memory, hurry: bool, force: bool
) -> bool | None:
    """With no optimizer, a backward pass ends its step unless the next adds to its gradients."""
    later, clearings, enough = [], 0, _FEW_CLEARINGS if hurry else _CLEARINGS
    for index in range(at + 1, len(facts)):
        fact = facts[index]
        if fact.kind in (Kind.UPDATE, Kind.OWN_STEP):
            return False
        if fact.kind in BREAKS:
            break
        if fact.kind is Kind.BACKWARD:
            later.append(fact.cleared)
            clearings += fact.cleared
            if memory.by_hand or clearings >= enough:
                break
    else:
        if not force and (memory.clears_gradients or not memory.by_hand):
            return None
    memory.by_hand, memory.clears_gradients = True, memory.clears_gradients or any(later)
    return not (memory.clears_gradients and later) or later[0]


def reads_ahead(facts: Sequence[Fact], at: int, size: int | None, force: bool) -> bool | None:
    """Whether a few fetches in a row are followed by a model's call on one batch of `size`."""
    for fact in facts[at + 1 : at + 1 + _MAX_AHEAD]:
        if fact.kind is not Kind.FETCH:
            return fact.kind is Kind.FORWARD and fact.size in (size, None)
    return False if force or len(facts) > at + _MAX_AHEAD else None
