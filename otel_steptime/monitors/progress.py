"""Averages the latest steps, for `step_info()`, `log_every` and trainers' loggers."""

from __future__ import annotations

from collections import defaultdict, deque
from contextlib import suppress

from otel_steptime._util import console
from otel_steptime._util.masking import printable
from otel_steptime._util.units import clock_time, duration, rate
from otel_steptime.aggregate.batch import SpanBatch, StepColumns
from otel_steptime.aggregate.monitor import Monitor, RunContext
from otel_steptime.aggregate.savepoint import Savepoint


class StepInfo(dict[str, float]):
    """A flat dict for a logger, and a log line as `str()`. Empty where no step has finished."""

    def to_dict(self) -> dict[str, float]:
        return dict(self)

    def __str__(self) -> str:
        if not self:
            return "no finished step"
        parts = [f"step {self['step']}"]
        if "data_s" in self:
            parts.append(f"data {duration(self['data_s'])}")
        parts.append(f"step {duration(self['step_s'])}")
        units = [key.removesuffix("_per_s") for key in self if key.endswith("_per_s")]
        parts += [f"{rate(self[f'{unit}_per_s'])} {unit}/s" for unit in units[:-1] or units]
        if "left_s" in self:
            parts.append(f"{clock_time(self['left_s'])} left")
        return " | ".join(parts)


class Window:
    """Adds up consecutive steps of one loop, to give their mean times and their throughput."""

    def __init__(self) -> None:
        self.steps = 0
        self._time_ns = 0
        self._data_ns: int | None = None
        self._work: dict[str, float] = {}
        self._unknown_ns: dict[str, int] = {}  # by unit: the time of steps with no count of it
        self._number = 0  # that of the latest step
        self.last_number: int | None = None  # where the loop will end, if that is known

    def add(self, steps: StepColumns) -> None:
        with Savepoint([self, self._work, self._unknown_ns]):
            self._add(steps)

    def _add(self, steps: StepColumns) -> None:
        time_ns = sum(steps.time_ns)
        self.steps += len(steps.ids)
        self._time_ns += time_ns
        self._number, self.last_number = steps.ids[-1].number, steps.work[-1].last_number
        if steps.data_ns is not None:
            self._data_ns = (self._data_ns or 0) + sum(steps.data_ns)
        for unit, amounts in steps.counts.items():
            self._work[unit] = self._work.get(unit, 0) + sum(amounts)
        for unit in steps.work[0].uncounted:
            self._unknown_ns[unit] = self._unknown_ns.get(unit, 0) + time_ns

    def info(self, *, time_left: bool = False) -> StepInfo:
        if not self.steps:
            return StepInfo()
        done = self._number + 1
        step_s = self._time_ns / self.steps / 1e9
        info = StepInfo(step=done, step_s=step_s)
        if self._data_ns is not None:
            info["data_s"] = self._data_ns / self.steps / 1e9
        for unit, work in {**self._work, "steps": self.steps}.items():
            if time_ns := self._time_ns - self._unknown_ns.get(unit, 0):
                info[f"{unit}_per_s"] = work * 1e9 / time_ns
        if time_left and self.last_number is not None and self.last_number >= done:
            info["left_s"] = (self.last_number - done) * step_s
        return info


class ProgressMonitor(Monitor):
    """Keeps a separate `Window` on each loop for every reader, so that none resets another's."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._lines: deque[str] = deque()
        self._readers: dict[str, defaultdict[str, Window]] = {"user": defaultdict(Window)}
        self._logged: defaultdict[str, Window] = defaultdict(Window)

    def start(self) -> None:
        self.run.recorder.aggregate_each_step |= bool(self.run.settings.log_every)

    def on_batch(self, batch: SpanBatch) -> None:
        for steps in batch.steps:
            if steps.completed:
                for windows in self._readers.values():
                    windows[steps.loop].add(steps)
                if every := self.run.settings.log_every:
                    self._log(steps, every)

    def _log(self, steps: StepColumns, every: int) -> None:
        loop = steps.loop
        for step in steps.each():
            self._logged[loop].add(step)
            if (step.ids[0].number + 1) % every == 0:
                info = self._logged.pop(loop).info(time_left=True)
                self._lines.append(f"{info}" if loop == "train" else f"{loop} {info}")

    def between_steps(self) -> None:
        with suppress(IndexError):  # another thread's loop may take a line first
            while self._lines:
                line = self._lines.popleft()
                if self.run.identity().rank == 0:
                    console.print_text(printable(line))

    begin_flush = between_steps

    def since_last(self, loop: str | None, reader: str) -> StepInfo:
        """Return the averages of a loop's steps since this reader last asked."""
        windows = self._readers.setdefault(reader, defaultdict(Window))
        return windows.pop(loop or "", Window()).info()
