"""Finds the steps of a script that marks none, in the facts that PyTorch's hooks recorded.

`find_roles` is pure. It looks ahead, and stops at the first fact that it cannot judge yet.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

from otel_steptime.auto import lookahead
from otel_steptime.auto.facts import Fact, Kind
from otel_steptime.auto.roles import NO_ROLE, TRAINS, Memory, Role, Use
from otel_steptime.auto.samples import take_samples
from otel_steptime.record.tape import Outcome

_REMEMBERED = 16
_NO_EVIDENCE = "nothing: the step had no batch, and no input that shows its size"
_ROLLS_OUT = Role(loop="rollout")
_FETCH, _FORWARD, _BACKWARD, _UPDATE = Kind.FETCH, Kind.FORWARD, Kind.BACKWARD, Kind.UPDATE


def find_roles(
    facts: Sequence[Fact], memory: Memory, *, hurry: bool = False, force: bool = False
) -> tuple[list[Role], Memory]:
    """The roles of the first facts. `hurry` ends a first step early, and `force` judges all."""
    judge, roles = _Judge(facts, copy.copy(memory), hurry, force), []
    for at, fact in enumerate(facts):
        role: Role | None
        if fact.kind is _FORWARD or fact.kind is _BACKWARD:
            role = judge.work(at, fact)
        elif fact.kind is _UPDATE:
            role = judge.update(at, fact)
        elif fact.kind is _FETCH:
            role = judge.fetch(at, fact)
        else:
            role = judge.counted(fact) if fact.kind is Kind.COUNTED else judge.ending(fact)
        if role is None:
            break
        roles.append(role)
    return roles, judge.memory


class RoleFinder:
    """Keeps the latest answer of `find_roles`, since a steady loop asks the same at each fold.

    So the caller must change neither what it has passed nor what it gets.
    """

    def __init__(self) -> None:
        self._latest: tuple[object, tuple[list[Role], Memory]] = None, ([], Memory())

    def find(
        self, facts: Sequence[Fact], memory: Memory, *, hurry: bool, force: bool
    ) -> tuple[list[Role], Memory]:
        question = facts, memory, hurry, force
        if question != self._latest[0]:
            self._latest = question, find_roles(facts, memory, hurry=hurry, force=force)
        return self._latest[1]


class _Judge:
    """A method that cannot tell yet returns None, and leaves the memory as it was."""

    def __init__(self, facts: Sequence[Fact], memory: Memory, hurry: bool, force: bool) -> None:
        self.facts, self.memory, self.hurry, self.force = facts, memory, hurry, force
        self._uses: dict[int, tuple[Use, int]] = {}  # by pass: its use, and up to which fact

    def fetch(self, at: int, fact: Fact) -> Role | None:
        memory, found = self.memory, self._uses.get(fact.pass_id)
        if found is None or at >= found[1]:
            if (found := lookahead.use_of(self.facts, at, memory, self.force)) is None:
                return None
            if found[0] is Use.TRAIN and fact.first and not (memory.optimizers or memory.by_hand):
                if (peeks := lookahead.is_a_peek(self.facts, at, self.force or self.hurry)) is None:
                    return None
                found = (Use.NOTHING, at) if peeks else found
            self._uses[fact.pass_id] = found
        use = found[0]
        if use in (Use.EVAL, Use.EVAL_WITH_GRADIENTS):
            return self._eval_fetch(at, fact, use)
        if use is not Use.TRAIN:
            return Role(self._end_eval(), pause=use is Use.OWN_STEP)
        # What the script does between two passes is no step.
        between = fact.first and not memory.open_passes
        if between and not memory.working:
            memory.restart_due, memory.unused_batches, memory.backward_facts = True, (), ()
        if fact.pass_id not in memory.passes:
            memory.passes = (*memory.passes[-_REMEMBERED:], fact.pass_id)
            memory.loaders = (*memory.loaders[-_REMEMBERED:], fact.source)
        memory.fetched, memory.eval_ahead = True, ()
        memory.open_passes |= {fact.pass_id}
        memory.unused_batches += (fact,)
        role = self._train()
        return role._replace(resumes=True) if between and memory.working else role

    def _eval_fetch(self, at: int, fact: Fact, use: Use) -> Role | None:
        memory, last = self.memory, self.memory.eval_batch
        same_pass = last is not None and last.pass_id == fact.pass_id
        if last is not None and same_pass and last.first and not memory.eval_ran:
            if (ahead := lookahead.reads_ahead(self.facts, at, last.size, self.force)) is None:
                return None
            if ahead:
                memory.eval_ahead += (fact,)
                return NO_ROLE
        ran_before = same_pass and memory.eval_ran
        used, *waiting = (*memory.eval_ahead, fact) if same_pass else (fact,)
        ends_eval = self._end_eval()
        memory.eval_batch, memory.eval_use, memory.eval_ahead = fact, use, tuple(waiting)
        memory.eval_ran, memory.eval_ran_before = False, ran_before
        memory.restart_due = not memory.begun
        return Role(ends_eval, loop="eval", samples=used.size, origin=used.origin)

    def work(self, at: int, fact: Fact) -> Role | None:
        memory = self.memory
        learning = fact.kind is _BACKWARD or fact.gradients
        if memory.eval_batch is not None and (not learning or memory.eval_use is not Use.EVAL):
            return self._eval_work(at, memory.eval_batch)
        if not learning:
            return self._without_gradients(at, fact)
        if fact.kind is _FORWARD:
            memory.working |= memory.fetched or bool(memory.optimizers)
            return self._train()
        ends: bool | None = False
        if not (memory.optimizers or memory.stepped):
            ends = lookahead.ends_step_by_hand(self.facts, at, memory, self.hurry, self.force)
            if ends is None:
                return None
        memory.working = True
        memory.backward_facts += () if memory.stepped else (fact,)
        return self._end_step(at) if ends else self._train()

    def _eval_work(self, at: int, batch: Fact) -> Role | None:
        """Where the script leaves a pass and holds on to it, no later fact ends the last step."""
        if (following := self._following(at)) is None:
            return None
        memory = self.memory
        memory.eval_ran = True
        if following.kind in (_FORWARD, _BACKWARD):
            goes_on = not following.gradients or memory.eval_use is not Use.EVAL
        else:
            goes_on = following.pass_id == batch.pass_id or following.kind in lookahead.BREAKS
        if goes_on or following.kind in (Kind.PASS_ENDED, Kind.SAVE):
            return NO_ROLE
        memory.eval_batch = None
        return Role(last_of_eval=True)

    def _without_gradients(self, at: int, fact: Fact) -> Role | None:
        """In every step it is a teacher's. Now and then, it is validation or a rollout."""
        memory, caller = self.memory, (fact.source, fact.training)
        kind = memory.loaderless_loop
        if not fact.source and kind is None:  # a module with no weights tells nothing
            return NO_ROLE
        occasional: bool | None = caller not in memory.regulars
        if occasional and fact.source and caller not in memory.callers and not memory.eval_ahead:
            force = self.force or (self.hurry and not (memory.begun or memory.optimizers))
            if (occasional := lookahead.is_occasional(self.facts, at, memory, force)) is None:
                return None
        if not occasional:
            memory.callers |= {caller}
            memory.regulars |= {caller}
            return self._train()
        if kind is None:
            validates = memory.eval_ahead or not fact.training
            trains = not validates and lookahead.ever_trains(self.facts, at, memory)
            kind = "rollout" if trains else "eval"
        following = self._following(at) if kind == "eval" else fact
        if following is None:
            return None
        if caller not in memory.callers:  # `|=` copies the set, so it is done only when needed
            memory.callers |= {caller}
        memory.restart_due = not memory.begun
        if kind == "rollout":
            memory.loaderless_loop = kind
            return _ROLLS_OUT
        last = following.kind is not _FORWARD or following.gradients
        # A model that joins after the first step, as one loaded for the test set, takes over.
        follows = fact.source in memory.followers or not (memory.leader_repeated and fact.source)
        if memory.loaderless_loop is not None and fact.source != memory.leader and follows:
            memory.followers |= {fact.source}
            memory.loaderless_loop = None if last else kind
            return Role(last_of_eval=last)
        memory.leader_repeated = memory.loaderless_loop is not None and fact.source == memory.leader
        memory.followers = memory.followers if memory.leader_repeated else frozenset()
        ends_eval, used = self._end_eval(), (*memory.eval_ahead, fact)[0]
        memory.loaderless_loop, memory.leader = None if last else kind, fact.source
        memory.eval_ahead = memory.eval_ahead[1:]
        return Role(ends_eval, False, kind, used.size, origin=used.origin, last_of_eval=last)

    def update(self, at: int, fact: Fact) -> Role | None:
        memory = self.memory
        # Steps are counted at one optimizer's update, which need not be the last of each.
        awaits = memory.awaited and not fact.markers and memory.awaited.isdisjoint(memory.stepped)
        trails = lookahead.trails_a_marker(self.facts, at, memory, self.force) if awaits else False
        if trails is None:
            return None
        if fact.markers or trails:
            ends: bool | None = bool(fact.markers)
        else:
            ends = lookahead.ends_step(self.facts, at, memory, self.hurry)
            if ends is None and not self.force:
                return None
            if ends is not False and self._may_be_split() and self._following(at) is None:
                return None
        memory.by_hand = False
        memory.stepped |= {fact.source}
        if ends is False:
            return self._train()
        forget = len(memory.optimizers) > _REMEMBERED
        memory.optimizers = memory.stepped if forget else memory.optimizers | memory.stepped
        memory.awaited = fact.markers
        return self._end_step(at)

    def counted(self, fact: Fact) -> Role:
        self._reset_train()
        self.memory.unused_batches, self.memory.awaited = (), fact.markers
        return Role(loop="train", ends_train=True)

    def ending(self, fact: Fact) -> Role:
        memory = self.memory
        if fact.kind is Kind.SAVE:
            return NO_ROLE
        if fact.kind is Kind.OWN_STEP:
            return Role(self._end_eval())
        if fact.kind in lookahead.BREAKS:
            outcome = Outcome.DONE if memory.loaderless_loop else Outcome.INTERRUPTED
            self._reset_train()
            memory.unused_batches = ()
            return Role(self._end_eval(outcome), drops_train=True)
        memory.open_passes -= {fact.pass_id}
        batch = memory.eval_batch
        if batch is None or batch.pass_id != fact.pass_id:
            return Role(ends_pass_of="train" if fact.pass_id in memory.passes else None)
        if batch.first and not (memory.eval_ran or fact.ran_out):
            return NO_ROLE  # `next(iter(loader))`, whose batch is still to be used
        # A loop that breaks at its top has fetched one batch more than it used.
        unused = memory.eval_ran_before and not memory.eval_ran
        outcome = Outcome.DISCARDED if unused else Outcome.DONE
        memory.eval_ahead = memory.eval_ahead if fact.ran_out else ()
        return Role(self._end_eval(outcome), ends_pass_of="eval")

    def _following(self, at: int) -> Fact | None:
        if at + 1 < len(self.facts):
            return self.facts[at + 1]
        return Fact(Kind.END) if self.force else None

    def _may_be_split(self) -> bool:
        batches, inputs = (
            self.memory.unused_batches,
            sum(each.size or 0 for each in self.memory.backward_facts),
        )
        return bool(batches) and 0 < inputs < (batches[0].size or 0)

    def _train(self) -> Role:
        """What came before a step's first fact, around validation or a rollout, is no step."""
        memory = self.memory
        memory.begun = True
        if not (memory.restart_due or memory.loaderless_loop or memory.eval_batch):
            return TRAINS
        drops, memory.restart_due = memory.restart_due, False
        return Role(self._end_eval(), drops, "train")

    def _end_step(self, at: int) -> Role:
        following = self.facts[at + 1].kind if at + 1 < len(self.facts) else None
        samples, origin = take_samples(self.memory, more_follows=following is _FORWARD)
        if origin:
            self.memory.has_samples = True
        elif self.memory.has_samples:  # or this step would count as one with none
            origin = _NO_EVIDENCE
        before = self._train()
        self._reset_train()
        return Role(before.ends_eval, before.drops_train, "train", samples, True, origin=origin)

    def _end_eval(self, outcome: Outcome = Outcome.DONE) -> Outcome | None:
        memory = self.memory
        was_open = memory.eval_batch or memory.loaderless_loop
        memory.eval_batch = memory.loaderless_loop = None
        return outcome if was_open else None

    def _reset_train(self) -> None:
        memory = self.memory
        memory.callers_before, memory.backward_facts = memory.callers, ()
        memory.begun = memory.restart_due = memory.fetched = memory.working = False
        memory.stepped = memory.open_passes = frozenset()
        memory.callers = memory.regulars = frozenset()
