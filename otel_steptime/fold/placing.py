"""Makes blocks of the inferred steps, and puts the phases and the script's sections inside them.

A section of the script's is either inside a step, as "forward" is, or around a loop, as "epoch"
is. It is around a loop once it holds two ends of steps, or one and then the end of a pass. What
is in a section is held back until that is known.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable

from otel_steptime.fold.inference import Memory, Role, find_roles
from otel_steptime.record.context import SPAN_KEY
from otel_steptime.record.recorder import Recorder
from otel_steptime.record.remarks import InferredStepSpan
from otel_steptime.record.tape import Block, Edge, Kind, Outcome, StepId

_MAX_HELD = 20_000
_LOOPS = ("eval", "train")  # a step of the first may lie in one of the second


class StepPlacer:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._thread: int | None = None  # that the facts come from, while they do
        self._memory = Memory()
        self._held: deque[Block] = deque()
        self._group: list[Block] = []  # before them: the ended part of a section that is open
        self._unjudged: list[Block] = []  # those of them with a fact and no role yet
        self._roles: dict[Block, Role] = {}
        self._ends: dict[Block, Counter[str]] = {}  # of steps, in each open section
        self._open: dict[str, Block] = {}  # each loop's step
        self._last_in_step: Block | None = None  # the step of train ends with this block
        self._readings: list[int] | None = None
        self._out: list[Block] = []

    def release(self, blocks: list[Block], *, hurry: bool) -> list[Block]:
        """`blocks` and those held before, as far as their steps are known, with those steps."""
        facts = [block for block in blocks if block.fact]
        if facts and self._thread is None:
            self._thread = facts[0].thread
        if self._thread is None:
            return blocks
        out = self._out = []
        for block in blocks:
            outermost = [block, *block.ancestors()][-1] if block.parent else block
            watched = outermost.thread == self._thread or block.fact
            (self._held if watched else out).append(block)
        self._unjudged += facts
        over = bool(facts) and facts[-1].fact is not None and facts[-1].fact.kind is Kind.END
        force = over or len(self._held) + len(self._group) > _MAX_HELD
        self._judge(hurry, force)
        self._place_held(force)
        if over:
            self._thread = None
            self._ends.clear()
        return out

    def _judge(self, hurry: bool, force: bool) -> None:
        facts = [block.fact for block in self._unjudged if block.fact]
        roles, self._memory = find_roles(facts, self._memory, hurry=hurry, force=force)
        for block, role in zip(self._unjudged, roles, strict=False):
            self._roles[block] = role
            for section in block.ancestors() if block.parent else ():
                ends = self._ends.setdefault(section, Counter())
                ends.update(eval=role.ends_eval is not None, train=role.ends_train)
                if role.ends_pass_of and ends[role.ends_pass_of]:
                    ends[role.ends_pass_of] += 1
        del self._unjudged[: len(roles)]
        if any(role.ends_train or role.ends_eval or role.ends_pass_of for role in roles):
            self._held.extendleft(reversed(self._group))  # its section may be around a loop now
            self._group = []

    def _is_around(self, section: Block, loop: str | None = None) -> bool:
        ends = self._ends.get(section)
        if section.is_step or not ends:
            return section.tally is not None  # it has had children folded before any fact
        return (ends[loop] if loop else max(ends.values())) >= 2

    def _place_held(self, force: bool) -> None:
        """A group is one block that is not around any loop, and all that is in it."""
        unjudged = self._unjudged[0] if self._unjudged else None
        while self._held and self._held[0] is not unjudged:
            self._group.append(block := self._held.popleft())
            if block.parent is None or all(map(self._is_around, block.ancestors())):
                self._place_group()
        if force:
            self._place_group()

    def _place_group(self) -> None:
        group, self._group = self._group, []
        for block in group:
            if block.fact:
                self._play(block, self._roles.pop(block))
        for block in group:
            for each in (block, *block.ancestors()) if block.parent else (block,):
                self._adopt(each)
            if block.notes is not None and block.notes.always_export and block.notes.failed:
                for step in [self._open[loop] for loop in _LOOPS if loop in self._open][:1]:
                    step.saw_error |= block.step is None or block.is_step
            end = Edge(block.end_ns or 0, block.ended, block.readings_after or self._readings)
            if self._ends.pop(block, None) is not None:
                for loop in [loop for loop in _LOOPS if self._home(loop) is block]:
                    self._close(loop, end, Outcome.DONE if loop == "eval" else None)
            self._out.append(block)
            if block is self._last_in_step:
                self._close("train", end, Outcome.DONE)
                self._begin("train", block, end)

    def _play(self, block: Block, role: Role) -> None:
        if role.ends_eval:
            self._close_before(block, "eval", role.ends_eval)
        if role.drops_train and self._last_in_step is None:
            self._close_before(block, "train", None)
        if role.loop:
            first = block
            while first.parent is not None and not self._is_around(first.parent, role.loop):
                first = first.parent
            if role.loop in self._open and self._home(role.loop) is not first.parent:
                self._close_before(block, role.loop, None)  # the loop has moved into a section
            if role.loop not in self._open:
                self._begin(role.loop, first, Edge(first.start_ns, first.began, self._at(block)))
            self._open[role.loop].noted().add_batch(role.samples)
            if role.ends_train:
                self._last_in_step = first
        block.pause |= role.pause
        self._readings = block.readings_after or self._readings

    def _at(self, block: Block) -> list[int] | None:
        return block.readings_before or self._readings

    def _home(self, loop: str) -> object:
        """The section around a loop's open step. Without such a step, something that is none."""
        return self._open[loop].parent if loop in self._open else self

    def _adopt(self, block: Block) -> None:
        if block.inferred_step is None and block.tally is None:
            for loop in _LOOPS:
                step = self._open.get(loop)
                if step is not None and step is not block and step.parent is block.parent:
                    block.inferred_step = step if block.start_ns >= step.start_ns else None
                    block.plain = False
                    return

    def _begin(self, loop: str, beside: Block, edge: Edge) -> None:
        step = self._open[loop] = _new_step(self._recorder.loops[loop].take(loop), beside)
        step.begin_at(edge)
        step.noted()
        if loop == "eval":
            self._adopt(step)

    def _close_before(self, block: Block, loop: str, outcome: Outcome | None) -> None:
        first = block
        while first.parent is not None and first.parent is not self._home(loop):
            first = first.parent
        self._close(loop, Edge(first.start_ns, first.began, self._at(block)), outcome)

    def _close(self, loop: str, edge: Edge, outcome: Outcome | None) -> None:
        """With no `outcome` it was no step, unless it failed."""
        step = self._open.pop(loop, None)
        if step is None or step.step is None:
            return
        step.end_ns, step.ended, step.readings_after = edge
        step.end_ns = max(edge.ns, step.start_ns)
        if outcome in (None, Outcome.INTERRUPTED):
            step.break_off(confirmed=outcome is not None)
        else:
            step.outcome = outcome or step.outcome
        if step.outcome is Outcome.DISCARDED:
            self._recorder.loops[loop].give_back(step.step)
        if loop == "train":
            self._last_in_step = None
        elif "train" in self._open:
            self._open["train"].inner_ended_ns = edge.ns
        self._out.append(step)

    def unfolded(self) -> Iterable[Block]:
        return (*self._open.values(), *self._group, *self._held)

    def running_step(self) -> Block | None:
        """The step that is running, as far as the facts so far can tell."""
        if self._thread is None:
            return None
        facts = [block.fact for block in self._unjudged if block.fact]
        guesses, _ = find_roles(facts, self._memory, force=True)
        steps = dict(self._open)
        numbers = {loop: self._recorder.loops[loop].next - (loop in steps) for loop in _LOOPS}
        for block, role in (*self._roles.items(), *zip(self._unjudged, guesses, strict=True)):
            if role.ends_eval and steps.pop("eval", None):
                numbers["eval"] += 1
            if role.drops_train:
                steps.pop("train", None)
            numbers["train"] += role.ends_train
            if role.loop and (role.ends_train or role.loop not in steps):
                number, numbering = numbers[role.loop], self._recorder.loops[role.loop]
                ordinal = numbering.begun + number - numbering.next
                step = _new_step(StepId(role.loop, number, numbering.restarts, ordinal), block)
                step.start_ns = (block.end_ns or 0) if role.ends_train else block.start_ns
                steps[role.loop] = step
        return steps.get("eval") or steps.get("train")

    def lineage(self, block: Block) -> list[Block]:
        """A running block and all that are around it, outermost first."""
        chain = [block, *block.ancestors()][::-1]
        step = self.running_step() if chain[0].thread == self._thread else None
        for depth, each in enumerate(chain if step else ()):
            if step and each.start_ns >= step.start_ns and not self._is_around(each):
                return [*chain[:depth], step, *chain[depth:]]
        return chain


def _new_step(step_id: StepId, beside: Block) -> Block:
    step = Block(step_id.loop)
    step.plain, step.step, step.is_step, step.pause = False, step_id, True, True
    step.parent, step.serial, step.thread = beside.parent, beside.serial, beside.thread
    stand_in = beside.outer and beside.outer.get(SPAN_KEY)
    step.outer = stand_in.outer if isinstance(stand_in, InferredStepSpan) else beside.outer
    return step
