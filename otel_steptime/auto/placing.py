"""Makes blocks of the inferred steps, and puts the phases and the script's sections inside them.

A section of the script's is either inside a step, as "forward" is, or around a loop, as "epoch"
is. It is around a loop once it holds two ends of steps, or one and then the end of a pass. What
is in a section is held back until that is known.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, deque
from collections.abc import Iterable

from otel_steptime.auto.facts import Fact, Kind
from otel_steptime.auto.habits import HabitLearner
from otel_steptime.auto.inference import RoleFinder, find_roles
from otel_steptime.auto.phases import Phase
from otel_steptime.auto.roles import NO_ROLE, TRAINS, Memory, Role
from otel_steptime.record.context import SPAN_KEY
from otel_steptime.record.readings import NO_LOADER
from otel_steptime.record.recorder import Recorder
from otel_steptime.record.remarks import InferredStepSpan, Turn
from otel_steptime.record.tape import Block, CountedSteps, Edge, Notes, Outcome, StepId

_MAX_HELD = 20_000
_TURNS = {Turn.OWN_STEP: Fact(Kind.OWN_STEP), Turn.END: Fact(Kind.END)}
_LOOPS = ("eval", "train")  # a step of the first may lie in one of the second, as a rollout may


class StepPlacer:
    def __init__(self, recorder: Recorder, learner: HabitLearner) -> None:
        self._learner = learner
        self._recorder = recorder
        self._finder = RoleFinder()
        self._reset()

    def _reset(self) -> None:
        self._mid_release = False
        self._thread: int | None = None  # that the facts come from, while they do
        self._memory = Memory()
        self._held: deque[Block] = deque()
        self._group: list[Block] = []  # before them: the ended part of a section that is open
        self._unjudged: list[Block] = []  # those of them with a fact and no role yet
        self._roles: dict[Block, Role] = {}
        self._step_ends: dict[Block, Counter[str]] = {}  # of steps, in each open section
        self._open_steps: dict[str, Block] = {}  # each loop's step
        self._last_block: dict[str, Block] = {}  # the loop's step ends with this block
        self._pass_end: Edge | None = None  # unless the step of train has gone on since
        self._is_counting = False  # as of the latest fact that was placed
        self._latest_parent: Block | None = None  # the step that last had a block put in it
        self._out: list[Block] = []

    def release(self, blocks: list[Block], *, hurry: bool) -> list[Block]:
        if self._mid_release:  # a signal handler's exception ended the last call: begin afresh
            self._reset()
            return [block for block in blocks if block.step]
        placed = self._release(blocks, hurry)
        self._mid_release = False
        return placed

    def _release(self, blocks: list[Block], hurry: bool) -> list[Block]:
        facts = [block for block in blocks if block.fact]
        for block in facts:
            if type(block.fact) is Turn:
                block.fact = _TURNS[block.fact]
        if facts and (self._thread is None or facts[-1].fact.kind is not Kind.END):
            self._thread = facts[-1].thread
        if self._thread is None:
            return blocks
        self._mid_release = True
        out = self._out = []
        for block in blocks:
            watched = block.fact or [block, *block.ancestors()][-1].thread == self._thread
            (self._held if watched else out).append(block)
        self._unjudged += facts
        over = bool(facts) and facts[-1].fact is not None and facts[-1].fact.kind is Kind.END
        force = over or len(self._held) + len(self._group) > _MAX_HELD
        self._judge(hurry, force)
        self._place_held(force)
        if over:
            self._thread = None
            self._step_ends.clear()
        return out

    def _judge(self, hurry: bool, force: bool) -> None:
        facts = [block.fact for block in self._unjudged if block.fact]
        roles, self._memory = self._finder.find(facts, self._memory, hurry=hurry, force=force)
        learner = self._learner
        learner.loaders = self._memory.loaders
        learner.steps_as_fetched = self._memory.steps_as_fetched
        for block, role in zip(self._unjudged, roles, strict=False):
            self._roles[block] = role
            if learner.awaits_opener or block.fact.kind is Kind.UPDATE:
                learner.note(block.fact, role)
            for section in block.ancestors() if block.parent else ():
                ends = self._step_ends.setdefault(section, Counter())
                ends["eval"] += role.ends_eval is not None or role.last_of_eval
                ends["train"] += len(block.counted.ends) if block.counted else role.ends_train
                if role.ends_pass_of and ends[role.ends_pass_of]:
                    ends[role.ends_pass_of] += 1
        del self._unjudged[: len(roles)]
        if any(
            role.ends_train or role.ends_eval or role.ends_pass_of or role.last_of_eval
            for role in roles
        ):
            self._held.extendleft(reversed(self._group))  # its section may be around a loop now
            self._group = []

    def _is_around_loop(self, section: Block, loop: str | None = None) -> bool:
        ends = self._step_ends.get(section)
        if section.is_step or not ends:
            return section.tally is not None  # it has had children folded before any fact
        return (ends[loop] if loop else max(ends.values())) >= 2

    def _place_held(self, force: bool) -> None:
        """A group is one block that is not around any loop, and all that is in it."""
        unjudged = self._unjudged[0] if self._unjudged else None
        held = self._held
        while held and held[0] is not unjudged:
            block = held.popleft()
            if self._roles.get(block) is TRAINS and self._joins_the_open_step(block):
                continue
            self._group.append(block)
            if block.parent is None or all(map(self._is_around_loop, block.ancestors())):
                self._place_group()
        if force:
            self._place_group()

    def _joins_the_open_step(self, phase: Block) -> bool:
        """What `_place_group` comes to for most phases, which end nothing and are in nothing."""
        step = self._open_steps.get("train")
        if step is None or len(self._open_steps) > 1 or self._group or phase.parent or step.parent:
            return False
        if phase.start_ns < step.start_ns or (phase.notes and phase.notes.status):
            return False
        del self._roles[phase]
        phase.inferred_step = self._latest_parent = step
        self._pass_end, self._is_counting = None, False
        self._out.append(phase)
        return True

    def _place_group(self) -> None:
        group, self._group = self._group, []
        for block in group:
            if block.fact and (role := self._roles.pop(block)) is not NO_ROLE:
                self._apply_role(block, role)
        for block in group:
            if block.counted:
                if self._last_block.get("train") is block:
                    self._end_counted_steps(block, block.counted)
                continue
            if type(block) is not Phase and not block.hidden and block.step is None:
                self._learner.has_sections |= block.category != "compile"
                in_new_loop = block.parent is not None and "train" not in self._open_steps
                if self._is_counting and in_new_loop and block is group[-1]:
                    self._begin("train", block, _start_of(block))  # no phase will begin it
            self._adopt(block)
            for section in block.ancestors() if block.parent else ():
                self._adopt(section)
            if block.notes is not None and block.notes.always_export and block.notes.failed:
                step = self._open_steps.get("eval") or self._open_steps.get("train")
                if step is not None:
                    step.saw_error |= block.step is None or block.is_step
            if self._step_ends and self._step_ends.pop(block, None) is not None:
                self._close_steps_in(block)
            self._out.append(block)
            if self._last_block and block is self._last_block.get("eval"):
                self._close("eval", _end_of(block), Outcome.DONE)
            if self._last_block and block is self._last_block.get("train"):
                self._close("train", end := _end_of(block), Outcome.DONE)
                self._begin("train", block, end)

    def _end_counted_steps(self, remark: Block, counted: CountedSteps) -> None:
        """The open step comes to stand for them all, unless it has sections of its own."""
        if self._open_steps["train"] is self._latest_parent:
            end_ns, mark, _, size, _ = counted.ends.pop(0)
            self._open_steps["train"].noted().add_batch(*size)
            self._close("train", end := Edge(end_ns, mark), Outcome.DONE)
            self._begin("train", remark, end)
        if counted.ends:
            step, end = self._open_steps["train"], Edge(*counted.ends[-1][:2])
            assert step.step is not None
            later = self._recorder.loops["train"].take_many("train", len(counted.ends) - 1)
            step.counted, counted.ids = counted, [step.step, *later]
            self._close("train", end, Outcome.DONE)
            self._begin("train", remark, end)

    def _close_steps_in(self, section: Block) -> None:
        """End the steps that are open in a section that has ended."""
        for loop in ("rollout", *_LOOPS):
            if loop in self._open_steps and self._open_steps[loop].parent is section:
                outcome = Outcome.DISCARDED if loop == "train" else Outcome.DONE
                self._close(loop, _end_of(section), outcome)

    def _apply_role(self, block: Block, role: Role) -> None:
        loop, self._is_counting = role.loop, bool(block.fact.markers)
        if role.ends_eval:
            self._close_before(block, "eval", role.ends_eval)
            self._close_before(block, "rollout", Outcome.DONE)
        if role.drops_train and "train" not in self._last_block:
            self._close_before(block, "train", Outcome.DISCARDED)
        if loop == "rollout":
            if loop not in self._open_steps and not any(each.pause for each in block.ancestors()):
                self._step_for(block, "train")
                first = self._outermost(block, "train")
                self._begin(loop, first, _start_of(first))
        elif loop:
            step = self._step_for(block, loop)
            if block.counted:
                step.watched = False
            if loop == "eval" and block.fact.kind is Kind.FORWARD:
                step.noted().add_reading(NO_LOADER, 1)
            if role.origin:
                step.noted().add_batch(role.samples, role.origin)
            if role.ends_train:
                self._last_block[loop] = self._outermost(block, loop)
            if role.resumes and self._pass_end:
                self._pause(step, self._pass_end, _start_of(block))
        if role.last_of_eval and "eval" in self._open_steps:
            self._last_block["eval"] = self._outermost(block, "eval")
        if role.ends_pass_of == "train" or loop == "train":
            self._pass_end = None if loop else _end_of(block)
        if role.pause:
            block.pause = True

    def _outermost(self, block: Block, loop: str) -> Block:
        """The outermost section around `block` that is part of a step of the loop."""
        while block.parent is not None and not self._is_around_loop(block.parent, loop):
            block = block.parent
        return block

    def _step_for(self, block: Block, loop: str) -> Block:
        first, step = self._outermost(block, loop), self._open_steps.get(loop)
        if step is None or step.parent is not first.parent:  # the loop is in another section
            self._close_before(block, loop, Outcome.DISCARDED)
            step = self._begin(loop, first, _start_of(first))
        return step

    def _pause(self, step: Block, since: Edge, until: Edge) -> None:
        pause = Block("pause")
        pause.hidden = pause.pause = True
        pause.parent, pause.inferred_step = step.parent, step
        pause.start_ns, pause.start_mark = since
        pause.end_ns, pause.end_mark = until
        self._out.append(pause)

    def _adopt(self, block: Block) -> None:
        """Put a block inside the open step that has the same parent, if it began in that step."""
        step = self._open_steps.get("eval") or self._open_steps.get("rollout")
        if step is None or step is block or step.parent is not block.parent:
            step = self._open_steps.get("train")
        beside = step is not None and step.parent is block.parent
        if step and beside and block.tally is None and block.start_ns >= step.start_ns:
            block.inferred_step = block.inferred_step or step
            self._latest_parent = step

    def _begin(self, loop: str, beside: Block, edge: Edge) -> Block:
        if loop == "rollout":
            step = _new_block(loop, beside)
            step.serial = next(self._recorder.serials)
        else:
            step = _new_step(self._recorder.loops[loop].take(loop), beside)
        self._open_steps[loop] = step
        step.start_ns, step.start_mark = edge
        if loop != "train":
            self._adopt(step)
        return step

    def _close_before(self, block: Block, loop: str, outcome: Outcome) -> None:
        if loop not in self._open_steps:
            return
        first = block
        while first.parent is not None and first.parent is not self._open_steps[loop].parent:
            first = first.parent
        self._close(loop, _start_of(first), outcome)

    def _close(self, loop: str, edge: Edge, outcome: Outcome) -> None:
        """A discarded step stays if it has failed."""
        step = self._open_steps.pop(loop, None)
        self._last_block.pop(loop, None)
        if step is None:
            return
        end_ns, step.end_mark = edge
        step.end_ns = max(end_ns, step.start_ns)
        if outcome is not Outcome.DONE and step.step is not None:
            step.break_off(confirmed=outcome is Outcome.INTERRUPTED)
            if step.outcome is Outcome.DISCARDED:
                self._recorder.loops[loop].give_back(step.step)
        self._out.append(step)

    def unfolded(self) -> Iterable[Block]:
        return (*self._open_steps.values(), *self._group, *self._held)

    def running_step(self) -> Block | None:
        """The step that is running, as far as the facts so far can tell."""
        if self._thread is None:
            return None
        facts = [block.fact for block in self._unjudged if block.fact]
        memory = self._memory
        if not (memory.optimizers or memory.by_hand):  # most likely an optimizer is still to come
            memory = dataclasses.replace(memory, optimizers=frozenset([0]))
        guesses, _ = find_roles(facts, memory, force=True)
        steps = dict(self._open_steps)
        numbers = {loop: self._recorder.loops[loop].next - (loop in steps) for loop in _LOOPS}
        for block, role in (*self._roles.items(), *zip(self._unjudged, guesses, strict=True)):
            if role.ends_eval and steps.pop("eval", None):
                numbers["eval"] += 1
            if role.drops_train:
                steps.pop("train", None)
            numbers["train"] += role.ends_train
            if role.loop and role.loop != "rollout" and (role.ends_train or role.loop not in steps):
                number, numbering = numbers[role.loop], self._recorder.loops[role.loop]
                ordinal = numbering.begun + number - numbering.next
                step = _new_step(StepId(role.loop, number, numbering.restarts, ordinal), block)
                step.start_ns = (block.end_ns or 0) if role.ends_train else block.start_ns
                steps[role.loop] = step
            if role.last_of_eval and block in self._roles:
                numbers["eval"] += steps.pop("eval", None) is not None
        return steps.get("eval") or steps.get("train")

    def running(self) -> list[list[Block]]:
        """The lineage of each block that is running, the latest last."""
        inferred = self.running_step()
        found = [[inferred, *inferred.ancestors()][::-1]] if inferred else []
        return found + [self.lineage(each) for each in list(self._recorder.open) if not each.hidden]

    def lineage(self, block: Block) -> list[Block]:
        """A running block and all that are around it, outermost first."""
        chain = [block, *block.ancestors()][::-1]
        step = self.running_step() if chain[0].thread == self._thread else None
        for depth, each in enumerate(chain if step else ()):
            if step and each.start_ns >= step.start_ns and not self._is_around_loop(each):
                return [*chain[:depth], step, *chain[depth:]]
        return chain


def _new_step(step_id: StepId, beside: Block) -> Block:
    step = _new_block(step_id.loop, beside)
    step.notes, step.step, step.is_step = Notes(), step_id, True
    return step


def _new_block(name: str, beside: Block) -> Block:
    """It pauses the step around it, if there is one."""
    block = Block(name)
    block.step, block.pause = None, True
    block.parent, block.serial, block.thread = beside.parent, beside.serial, beside.thread
    stand_in = beside.outer and beside.outer.get(SPAN_KEY)
    block.outer = stand_in.outer if isinstance(stand_in, InferredStepSpan) else beside.outer
    return block


def _start_of(block: Block) -> Edge:
    return Edge(block.start_ns, block.start_mark)


def _end_of(block: Block) -> Edge:
    return Edge(block.end_ns or 0, block.end_mark)
