"""The samples of an inferred step: those that the model learnt from."""

from __future__ import annotations

import itertools

from otel_steptime.auto.roles import STEPS_FOR_A_HABIT, Memory

_FROM_A_SPLIT_BATCH = "the model's input, since each batch is split"
_MAX_READ_AHEAD = 64


def take_samples(memory: Memory, *, more_follows: bool) -> tuple[int | None, str]:
    """At a step's end. `more_follows`: the next step begins with no fetch.

    The loader's sizes are the better evidence. The model's inputs only tell which batches it used.
    """
    batches, learnt, memory.unused_batches = memory.unused_batches, memory.backward_facts, ()
    # It stops rising, so that a steady loop's memory stays the same for `RoleFinder`.
    as_fetched, memory.steps_as_fetched = min(memory.steps_as_fetched + 1, STEPS_FOR_A_HABIT), 0
    if len(batches) == len(learnt) == 1 and learnt[0].size and batches[0].size == learnt[0].total:
        memory.steps_as_fetched = as_fetched
        return batches[0].size, batches[0].origin  # the usual step
    sizes = [fact.size or 0 for fact in learnt]
    inputs = sum(sizes) if all(sizes) else 0
    if not batches or not all(batch.origin for batch in batches):
        origins = [fact.origin for fact in learnt if bool(fact.size) == bool(inputs)]
        return inputs or None, next(filter(None, origins), "")
    if unclear := next((batch for batch in batches if batch.size is None), None):
        return None, unclear.origin
    totals = list(itertools.accumulate(batch.size or 0 for batch in batches))
    calls, first = sum(fact.total or 0 for fact in learnt), batches[0]
    if len({batch.source for batch in batches}) > 1:
        memory.joins_loaders = totals[-1] == calls
    elif memory.joins_loaders and calls > totals[-1]:  # as with `itertools.cycle`
        return calls, "the model's input, since one loader's batches are used again"
    if totals[-1] not in (inputs, calls) and len({batch.pass_id for batch in batches}) == 1:
        if inputs == calls and inputs in totals:  # the rest was read ahead, or else skipped
            memory.unused_batches = batches[totals.index(inputs) + 1 :][-_MAX_READ_AHEAD:]
            return inputs, first.origin
        if 0 < inputs == calls and totals[-1] - inputs in totals:  # the first were skipped
            return inputs, first.origin
        if 0 < inputs < totals[0] and more_follows:
            rest = first._replace(size=totals[0] - inputs, origin=_FROM_A_SPLIT_BATCH)
            memory.unused_batches = (rest, *batches[1:])
            return inputs, _FROM_A_SPLIT_BATCH
    memory.steps_as_fetched = as_fetched
    return totals[-1], first.origin
