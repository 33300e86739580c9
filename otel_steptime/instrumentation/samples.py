"""Counts the samples of an inferred step: those that its model learnt from, each once."""

from __future__ import annotations

import itertools
from collections import deque
from typing import NamedTuple, TypeGuard

from otel_steptime.instrumentation.pieces import BackwardPass, CutCause, LoaderPass, Piece
from otel_steptime.record.batch_size import NO_SIZE, SampleCount

_FROM_A_SPLIT_BATCH = "the model's input, since each batch is split"
_REUSED = "the model's input, since one loader's batches are used again"
_UNKNOWN: SampleCount = None, "nothing: the step had no batch, and no input that shows its size"
_ADVERSARIAL: SampleCount = (
    None,
    "nothing: one of several optimizers has several backward passes, which may be an accumulation, "
    "or real and generated samples",
)
_MAX_READ_AHEAD = 64
# Once this many steps in a row have followed a rule, steps whose calls we do not see follow it too.
_STEPS_TO_TRUST = 5
_AS_FETCHED = "just what it has fetched"  # the rule of a step that learns from all its batches


class _FetchedBatch(NamedTuple):
    size: int | None
    origin: str
    source: LoaderPass | None


class SampleCounter:
    """Counts each training step's samples, from its loader's batches and its model's inputs.

    The loader's sizes are the better evidence, and the model's inputs tell which batches were used.
    A step whose model calls were not all seen follows the rule of the latest steps whose calls
    were: it counts just what it fetched, or else the same size for each backward pass.
    """

    def __init__(self) -> None:
        self.skipped = 0  # how many batches the latest step fetched first and never used
        self._unused: list[_FetchedBatch] = []  # read ahead, or the rest of a split batch
        self._joins_loaders = False  # a step has learnt from several loaders' batches together
        self._has_counted = False
        self._optimizers: set[int] = set()  # the first ones that stepped with no loader
        # The rule of each of the latest steps whose calls were seen: `_AS_FETCHED`, the size for
        # each backward pass, or None where the step followed neither.
        self._rules: deque[SampleCount | str | None] = deque([None], maxlen=_STEPS_TO_TRUST)

    @property
    def needs_calls(self) -> bool:
        """Whether the next step's samples can be known only from its model's inputs."""
        rules = self._rules
        return rules[-1] is None or rules.count(rules[-1]) < _STEPS_TO_TRUST

    def forget_unused(self) -> None:
        """Drop the batches that were read ahead and never used, as when a new epoch begins."""
        self._unused = []

    def count(self, pieces: list[Piece]) -> SampleCount:
        """Return the samples of the training step that these pieces make up."""
        self.skipped = 0
        rule = self._rules[-1]
        if len(pieces) == 1 and not self._unused and _learnt_just_its_batch(pieces[0]):
            size = pieces[0].batch or NO_SIZE
            self._rules.append(_AS_FETCHED)
        elif pieces[-1].sees_all_calls:
            size = self._count_from_calls(pieces)
        elif len(pieces) == 1 and pieces[0].batch and rule is _AS_FETCHED:
            return pieces[0].batch  # the usual step with a loader
        elif (
            len(pieces) == 1 and pieces[0].backwards == 1 and _is_size(rule) and not pieces[0].batch
        ):
            return rule  # and the usual step with none
        else:
            size = self._count_by_rule(pieces)
        self._has_counted |= bool(size[1])
        return size if size[1] or not (self._has_counted or pieces[0].first_call) else _UNKNOWN

    def _count_by_rule(self, pieces: list[Piece]) -> SampleCount:
        """Count an unsampled step of several batches or backward passes, as in an accumulation."""
        rule, batches = self._rules[-1], [piece.batch for piece in pieces if piece.batch]
        if batches:
            return _sum_of(batches)
        if isinstance(rule, tuple):
            return _sum_of([rule] * sum(each.backwards for each in _until_first_update(pieces)))
        return NO_SIZE

    def _count_from_calls(self, pieces: list[Piece]) -> SampleCount:
        """Count a step whose model calls were all seen, and record the rule that it followed.

        With no loader, as with a replay buffer, the model's inputs give the count.
        """
        fetched = [_FetchedBatch(*piece.batch, piece.source) for piece in pieces if piece.batch]
        batches, self._unused = [*self._unused, *fetched], []
        learning = _until_first_update(pieces)
        learnt = _distinct([inputs for piece in learning for inputs in piece.inputs])
        if not batches or not all(batch.origin for batch in batches):
            sizes = [each.size for each in learnt]
            if len(self._optimizers) < 2:
                self._optimizers.update(*(piece.updates for piece in pieces))
            if len(sizes) > 1 and len(self._optimizers) > 1:
                sizes = [_ADVERSARIAL] * len(sizes)
            is_even = len(set(sizes)) == 1 and len(sizes) == sum(x.backwards for x in learning)
            if is_even and not batches:
                self._rules.append(sizes[0])
            else:
                self._rules.append(None if sizes else NO_SIZE)
            return _sum_of(sizes)
        size = self._match_batches_to_inputs(
            batches, len(fetched), learnt, more_follows=pieces[-1].next.cause is CutCause.COMPUTE
        )
        is_plain = all(piece.backwards for piece in pieces if piece.batch) and batches == fetched
        as_fetched = is_plain and size == _sum_of([batch[:2] for batch in batches])
        self._rules.append(_AS_FETCHED if as_fetched else None)
        return size

    def _match_batches_to_inputs(
        self,
        batches: list[_FetchedBatch],
        fetches: int,
        learnt: list[BackwardPass],
        more_follows: bool,
    ) -> SampleCount:
        """Work out which fetched batches the model's inputs account for, and return their samples.

        Usually it is all of them. The other cases are tried in this order: a second loader that is
        cycled from memory; a prefetcher, whose extra batches are kept for later steps; batches that
        were skipped, as on resuming; and one batch that is split over several steps. `more_follows`
        says that the next step begins without a fetch. Where the inputs tell nothing, the step has
        used as many batches as it had `fetches`.
        """
        if unclear := next((batch for batch in batches if batch.size is None), None):
            return None, unclear.origin
        totals = list(itertools.accumulate(batch.size or 0 for batch in batches))
        given, first = sum(each.total or 0 for each in learnt), batches[0]
        is_one_pass = len({batch.source for batch in batches}) == 1
        if not is_one_pass:
            self._joins_loaders = totals[-1] == given
        elif self._joins_loaders and given > totals[-1]:  # as with `itertools.cycle`
            return given, _REUSED
        # The inputs count only where each is a plain batch, and not one of several views of it.
        if not given or any(each.size[0] != each.total for each in learnt):
            used = fetches or len(batches)
            self._unused = batches[used:]
            return totals[used - 1], first.origin
        if given == totals[-1]:
            return given, first.origin
        is_new_pass = not is_one_pass and not (first.source and first.source.trains)
        if is_one_pass and given in totals and len(batches) <= _MAX_READ_AHEAD:  # or skipped
            self._unused = batches[totals.index(given) + 1 :]
            return given, first.origin
        if (is_one_pass or is_new_pass) and totals[-1] - given in totals:
            self.skipped = totals.index(totals[-1] - given) + 1
            return given, first.origin
        if is_one_pass and given < totals[0] and more_follows:
            self._unused = [
                _FetchedBatch(totals[0] - given, _FROM_A_SPLIT_BATCH, first.source),
                *batches[1:],
            ]
            return given, _FROM_A_SPLIT_BATCH
        return totals[-1], first.origin


def _learnt_just_its_batch(piece: Piece) -> bool:
    """Whether the piece had one backward pass, on exactly the batch that it fetched."""
    batch, inputs = piece.batch, piece.inputs
    return bool(batch and batch[0] and len(inputs) == 1 and inputs[0].total == batch[0])


def _is_size(rule: SampleCount | str | None) -> TypeGuard[SampleCount]:
    return isinstance(rule, tuple) and bool(rule[1])


def _until_first_update(pieces: list[Piece]) -> list[Piece]:
    """Return the pieces up to the first update. A GAN's second optimizer reuses the samples."""
    return pieces[: next((at for at, each in enumerate(pieces) if each.updates), len(pieces)) + 1]


def _distinct(learnt: list[BackwardPass]) -> list[BackwardPass]:
    """Drop the backward passes that add no samples.

    Those repeat an input, as in sharpness-aware minimization, or begin with another model.
    """
    return learnt[:1] + [
        x for x in learnt[1:] if x.model is learnt[0].model and not x.repeats_input
    ]


def _sum_of(sizes: list[SampleCount]) -> SampleCount:
    """Add up sample counts. If one is unknown, so is the sum."""
    unclear = next((size for size in sizes if size[0] is None), None)
    if unclear or not sizes:
        return unclear or NO_SIZE
    return sum(size[0] or 0 for size in sizes), sizes[0][1]
