"""A stretch of inferred steps that are only counted: each leaves its end and its fetches."""

from __future__ import annotations

from otel_steptime.auto.facts import Fact, Kind
from otel_steptime.auto.habits import Habits
from otel_steptime.auto.module_hook import ModuleHook
from otel_steptime.loaders.batch_size import NO_SIZE
from otel_steptime.record.recorder import BATCH, Recorder
from otel_steptime.record.remarks import Remark
from otel_steptime.record.tape import CountedSteps, Edge


class CountedStretch:
    def __init__(
        self, recorder: Recorder, habits: Habits, hook: ModuleHook, began: Edge, until_ns: int
    ) -> None:
        self.habits = habits
        self.steps = self.updates = self._updates_at_end = 0
        self.clock = recorder.clock
        self.fetched, self.waited_ns = NO_SIZE, 0  # since the last step
        self._recorder = recorder
        self._hook = hook
        self._until_ns = until_ns
        self._fact = Fact(Kind.COUNTED, markers=habits.markers)
        self._last_ns, self._last_mark = began
        self._rollout_ns: int | None = None  # when one began, since the last step
        self._remark: Remark | None = None
        self._counted = CountedSteps()
        self._open_sections = 0

    def updated(self, optimizer: int) -> bool:
        """Returns whether the counting goes on."""
        self.updates += 1
        if optimizer not in self.habits.markers:
            is_overdue = self.updates - self._updates_at_end > self.habits.longest_gap
            return optimizer in self.habits.optimizers and not is_overdue
        self._updates_at_end = self.updates
        recorder, timer = self._recorder, self._recorder.device_timer
        mark = timer.begin() if timer and timer.used else None
        now_ns, tape = recorder.clock(), recorder.tape
        end = now_ns, mark, self._rollout_ns, self.fetched, self.waited_ns
        self.fetched, self.waited_ns = NO_SIZE, 0
        is_plain = not recorder.open or len(recorder.open) == self._open_sections
        if is_plain and tape and tape[-1] is self._remark:  # no call from here to the next line
            self._counted.ends.append(end)
        else:
            self._post(CountedSteps([end], self.habits.step_ns))
        self._last_ns, self._last_mark, self._rollout_ns = now_ns, mark, None
        self.steps += 1
        self._hook.switch_on()  # for the next step's first call
        if len(self._counted.ends) >= BATCH:  # they are one block, so the tape never looks full
            recorder.fold_at_ns = now_ns
        recorder.between_steps(now_ns)
        return now_ns < self._until_ns

    def _post(self, counted: CountedSteps) -> None:
        """A new run of ends begins after a fold, or a section of the script's."""
        self._counted, self._open_sections = counted, len(self._recorder.open)
        remark = self._remark = Remark(self._fact).__enter__()
        remark.counted = self._counted
        around = remark.parent
        if around is not None and around.start_ns > self._last_ns:
            remark.start_ns, remark.start_mark = around.start_ns, around.start_mark
        else:
            remark.start_ns, remark.start_mark = self._last_ns, self._last_mark
        remark.close()

    def opens_with(self, module: int, training: bool) -> bool:
        """For a call without gradients, first after a step. Returns whether to go on counting."""
        loop = self.habits.openers.get((module, training))
        if loop == "rollout":
            self._rollout_ns = self._recorder.clock()
        return loop is not None
