"""What the watched steps have shown of a loop, as far as it takes to count the steps alone."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import chain, groupby
from typing import NamedTuple

from otel_steptime.auto.facts import Fact, Kind
from otel_steptime.auto.roles import STEPS_FOR_A_HABIT, Caller, Role

_STEPS_KEPT, _MAX_OPENERS = 64, 64


class Habits(NamedTuple):
    markers: frozenset[int]  # each step has just one update by one of these optimizers
    optimizers: frozenset[int]
    longest_gap: int  # the most updates by the others between two of the markers'
    loaders: frozenset[int]
    openers: Mapping[Caller, str]  # what follows a step that this call follows: train or rollout
    step_ns: int
    uses_its_fetches: bool  # a step's samples are those that it fetches


class HabitLearner:
    def __init__(self) -> None:
        self.awaits_opener = False
        self.has_sections = False  # of the script's, among the inferred steps
        self.loaders: tuple[int, ...] = ()
        self.steps_as_fetched = 0
        self._updates: list[int] = []
        self._steps: deque[list[int]] = deque(maxlen=_STEPS_KEPT)
        self._openers: defaultdict[Caller, set[str | None]] = defaultdict(set)

    def note(self, fact: Fact, role: Role) -> None:
        """Of each update, and of each fact while it `awaits_opener`."""
        if fact.kind is Kind.UPDATE:
            self._updates.append(fact.source)
            del self._updates[_STEPS_KEPT:]
        elif fact.kind is Kind.FORWARD and (fact.gradients or fact.source):
            self.awaits_opener = False
            if not fact.gradients and len(self._openers) < _MAX_OPENERS:
                self._openers[fact.source, fact.training].add(role.loop)
        if role.ends_train:
            self._steps.append(self._updates)
            self._updates, self.awaits_opener = [], True

    def habits(self, step_ns: int) -> Habits | None:
        """None where no optimizer tells one step from the next."""
        steps = [updates for updates in self._steps if updates]
        if len(steps) < STEPS_FOR_A_HABIT:
            return None
        candidates = [{updates[-1] for updates in steps}, *({each} for each in reversed(steps[-1]))]
        for markers in candidates:
            if min(markers) > 0 and all(sum(map(markers.__contains__, s)) == 1 for s in steps):
                updates = list(chain(*steps))
                runs = groupby(updates, markers.__contains__)
                return Habits(
                    markers=frozenset(markers),
                    optimizers=frozenset(updates),
                    longest_gap=max([0, *(len(list(run)) for marks, run in runs if not marks)]),
                    loaders=frozenset(self.loaders),
                    openers=self._known(),
                    step_ns=step_ns,
                    uses_its_fetches=self.steps_as_fetched >= STEPS_FOR_A_HABIT,
                )
        return None

    def _known(self) -> dict[Caller, str]:
        """A rollout with sections in it has to be watched, for them to stand under it."""
        loops = ["train"] if self.has_sections else ["train", "rollout"]
        return {
            key: loop for key, seen in self._openers.items() for loop in loops if seen == {loop}
        }
