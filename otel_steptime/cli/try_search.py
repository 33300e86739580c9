"""Spends the budget of `steptime try` on trials, in turns, and on whatever is still unclear."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean

from otel_steptime.cli.try_experiments import EXPERIMENTS, Experiment
from otel_steptime.cli.try_messages import Plan, Result, Survey
from otel_steptime.cli.try_statistics import (
    change_in_data,
    compare_losses,
    log_cost,
    seconds_per_step,
    speedup,
)
from otel_steptime.cli.try_trial import (
    TrialError,
    TrialRefusedError,
    TrialRunner,
    TrialTimeoutError,
)
from otel_steptime.report.speedup import FASTER, SLOWER, Speedup

VS = "vs"
_SURVEY_WARMUP, _SURVEY_S = 5, 4.0
_MEASURED_S, _WARMUP_S = 2.0, 0.3  # in each trial
_FOR_SINGLE_CHANGES = 0.65  # of the budget, where there are several. The rest is for combinations
_MATTERS = 0.02  # a smaller speed-up is no clear change, however sure we are of it
_SETTLED = 1.05  # an interval that rules out a larger gain needs no more trials
_BEYOND_CHANCE = 1.1  # what a change with no clear gain of its own must add to a combination
_HOPELESS = 0.65  # two trials with a speed-up below this are enough
_LEAST_TRIALS, _MOST_TRIALS = 3, 12
_ARMS_PER_BASELINE = 3
_SHORT_EPOCH = 8  # batches
_COMPILE_S = 40  # the least time for which a first trial with compiling is begun


@dataclass
class Arm:
    """One way to run the job, and what its trials have shown."""

    names: tuple[str, ...]
    command: list[str]
    experiments: list[Experiment] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    durations_s: list[float] = field(default_factory=list)  # of its trials
    obstacle: str | None = None  # why it does not apply
    failure: str | None = None
    data_change: str | None = None
    is_data_checked: bool = False
    is_out_of_time: bool = False

    @property
    def changes_loading(self) -> bool:
        return self.names == (VS,) or any(each.changes_loading for each in self.experiments)

    @property
    def is_slow_to_start(self) -> bool:
        return any(each.is_slow_to_start for each in self.experiments)


class Search:
    def __init__(
        self, runner: TrialRunner, command: list[str], budget_s: float, tell: Callable[[str], None]
    ) -> None:
        self.baseline = Arm((), command)
        self.singles: list[Arm] = []
        self.combinations: list[Arm] = []
        self.survey = Survey()
        self._runner, self._tell = runner, tell
        self._began, self._budget_s = time.monotonic(), budget_s
        self._plan = Plan([], _SURVEY_WARMUP, 0, seconds=min(_SURVEY_S, budget_s / 20))
        self._usual_s = 0.0  # that a trial takes
        self._baseline_data: Result | None = None

    def run(self, only: list[str] | None, vs: list[str] | None) -> None:
        """Run the trials. Raises `TrialError` if the job does not run as it is."""
        self._survey_the_job()
        self.singles = [Arm((VS,), vs)] if vs else self._arms_for(only)
        arms = [arm for arm in self.singles if not arm.obstacle]
        if not arms:  # the result still gives the baseline, and why nothing applies
            self._run_trial(self.baseline)
        self._settle(arms, _FOR_SINGLE_CHANGES if len(arms) > 1 else 1)
        self.combinations = self._combinations()
        self._settle(self.combinations, 1)
        self._settle(arms, 1)

    # Planning.

    def _survey_the_job(self) -> None:
        self._tell("looking at the job")
        result = self._runner.run(self.baseline.command, self._plan, self._budget_s)
        self.survey = result.survey or Survey()
        step_s = result.seconds / result.steps
        start_s = time.monotonic() - self._began - result.seconds
        warmup = min(20, max(3, math.ceil(_WARMUP_S / step_s)))
        steps = max(5, math.ceil(max(_MEASURED_S, start_s / 4) / step_s))
        if result.epoch_starts > 1:  # measure whole epochs, so that their starts weigh as they do
            length = round(result.steps / result.epoch_starts)
            length = self._steps_in_an_epoch(result, length)
            steps = max(1, round(steps / length)) * length
        self._plan = Plan([], warmup, steps, survey=self.survey)
        if result.ran_out:
            available = result.steps + _SURVEY_WARMUP
            self._plan.warmup = min(warmup, max(2, available // 4))
            self._plan.steps = min(steps, available - self._plan.warmup)
        self._usual_s = start_s + self._plan.steps * step_s

    @staticmethod
    def _steps_in_an_epoch(result: Result, estimate: int) -> int:
        """Return the loader's length, or the estimate if each step takes several batches."""
        batches = result.loader.batches if result.loader else None
        return batches if batches and batches < 1.6 * estimate else max(1, estimate)

    def _arms_for(self, only: list[str] | None) -> list[Arm]:
        """Return an arm for each experiment: advised ones first, and slow starters last."""
        names = [
            name for name in (*self.survey.advised, *EXPERIMENTS) if name in (only or EXPERIMENTS)
        ]
        arms = [self._arm_with(name) for name in dict.fromkeys(names)]
        for arm in arms:
            arm.obstacle = arm.experiments[0].obstacle()
        return sorted(arms, key=lambda arm: arm.is_slow_to_start)

    def _arm_with(self, *names: str) -> Arm:
        ordered = [name for name in EXPERIMENTS if name in names]
        experiments = [EXPERIMENTS[name](self.survey) for name in ordered]
        return Arm(tuple(ordered), self.baseline.command, experiments)

    def _combinations(self) -> list[Arm]:
        """Return arms for the winners together, and with changes that may pay only with them."""
        tried = [arm for arm in self.singles if arm.experiments and self.speedup_of(arm)]
        sound = [arm for arm in tried if self.verdict_of(arm) not in ("changes_results", "failed")]
        winners = [arm.names[0] for arm in sound if self._looks_faster(arm)]
        extras = [arm.names[0] for arm in sound if arm.experiments[0].depends_on_others]
        sets = [winners, *([*winners, name] for name in extras if name not in winners)]
        if sets[1:] and len(extras) > 1:
            sets.append(list({*winners, *extras}))
        unique = dict.fromkeys(frozenset(names) for names in sets if len(names) > 1)
        return [self._arm_with(*names) for names in unique]

    def _looks_faster(self, arm: Arm) -> bool:
        """Whether an arm is worth combining.

        It need not be sure, since the combination is measured.
        """
        gain = self.speedup_of(arm)
        return gain is not None and (gain.estimate > _SETTLED or self.verdict_of(arm) == FASTER)

    # Running.

    def _left_s(self, share: float = 1) -> float:
        return self._began + share * self._budget_s - time.monotonic()

    def _settle(self, arms: list[Arm], share: float) -> None:
        """Run the unclear arms in turns with the baseline, up to this share of the budget."""
        while unclear := [arm for arm in arms if self._is_unclear(arm) and self._fits(arm, share)]:
            for at, arm in enumerate(unclear):
                if not at % _ARMS_PER_BASELINE and self._left_s(
                    share
                ) > self._usual_s + self._time_for(arm):
                    self._run_trial(self.baseline)
                if not self.baseline.results:
                    return
                if self._fits(arm, share):
                    self._run_trial(arm)
                self._check_data(arm)

    def _time_for(self, arm: Arm) -> float:
        if arm.durations_s:  # a second compilation finds its cache
            return min(arm.durations_s[-1], 3 * self._usual_s)
        return self._usual_s + (_COMPILE_S if arm.is_slow_to_start else 0)

    def _fits(self, arm: Arm, share: float) -> bool:
        """Whether there is time for a trial. A first one may use the time kept for combinations."""
        return self._time_for(arm) < self._left_s(share if arm.results else 1)

    def _is_unclear(self, arm: Arm) -> bool:
        if arm.failure or arm.is_out_of_time or len(arm.results) >= _MOST_TRIALS:
            return False
        if (gain := self.speedup_of(arm)) is None:
            return True
        verdict = self.verdict_of(arm)
        if verdict == "changes_results" or (gain.estimate < _HOPELESS and len(arm.results) > 1):
            return False
        if len(arm.results) < _LEAST_TRIALS:  # so few do not show how much processes differ
            return verdict == SLOWER or gain.high >= _SETTLED
        return gain.low <= 1 and gain.high >= _SETTLED

    def _run_trial(self, arm: Arm) -> None:
        began, label = time.monotonic(), " + ".join(arm.names) or "baseline"
        self._tell(f"{label}, trial {len(arm.results) + 1} ({self._left_s():.0f} s left)")
        patience_s = math.inf if arm.is_slow_to_start else 4 * self._usual_s + 20
        limit_s = min(patience_s, self._left_s())
        try:
            arm.results.append(self._runner.run(arm.command, self._plan_for(arm), limit_s))
        except TrialRefusedError:
            raise
        except TrialError as error:
            if isinstance(error, TrialTimeoutError) and limit_s < patience_s:
                arm.is_out_of_time = True
            elif arm is self.baseline:
                raise
            else:
                arm.failure = str(error)
        arm.durations_s.append(time.monotonic() - began)
        if arm is self.baseline:
            self._usual_s = fmean(arm.durations_s)

    def _plan_for(self, arm: Arm) -> Plan:
        return replace(self._plan, experiments=[each.name for each in arm.experiments])

    def _check_data(self, arm: Arm) -> None:
        """Compare two short epochs with the baseline's, if the arm changes the loading and is
        faster.
        """
        gain = self.speedup_of(arm)
        if arm.is_data_checked or not arm.changes_loading or gain is None or gain.estimate < 1:
            return
        if not self.survey.loader:
            arm.is_data_checked = True
            return
        self._baseline_data = self._baseline_data or self._run_short_epochs(self.baseline)
        if self._baseline_data and (result := self._run_short_epochs(arm)):
            arm.data_change, arm.is_data_checked = change_in_data(result, self._baseline_data), True

    def _run_short_epochs(self, arm: Arm) -> Result | None:
        """Run a trial whose epochs are cut short, or just one epoch's start if the script then
        fails.
        """
        self._tell(f"checking the samples of {' + '.join(arm.names) or 'the baseline'}")
        workers = max(each.loader.workers if each.loader else 0 for each in arm.results)
        batches = max(_SHORT_EPOCH, 2 * workers)
        names = [each.name for each in arm.experiments if each.changes_loading]
        for cut_at, steps in ((batches, 4 * batches), (10**9, batches)):
            plan = Plan(names, 1, steps, survey=self.survey, short_epochs=cut_at)
            try:
                return self._runner.run(
                    arm.command, plan, min(self._left_s(), 4 * self._usual_s + 20)
                )
            except TrialError:
                continue
        return None

    # Judging.

    def speedup_of(self, arm: Arm) -> Speedup | None:
        if not (arm.results and self.baseline.results) or arm.failure:
            return None
        arms = [self.baseline, *self.singles, *self.combinations]
        first = self.baseline.results[0]
        costs = {id(each): [log_cost(result, first) for result in each.results] for each in arms}
        return speedup(costs[id(arm)], costs[id(self.baseline)], list(costs.values()))

    def results_of(self, arm: Arm) -> str:
        if arm.data_change:
            return "different"
        if not (arm.results and self.baseline.results):
            return "unknown"
        verdicts = [compare_losses(each, self.baseline.results) for each in arm.results]
        return max(verdicts, key=verdicts.count)

    def verdict_of(self, arm: Arm) -> str:
        if arm.obstacle or arm.failure:
            return "not_applicable" if arm.obstacle else "failed"
        if (gain := self.speedup_of(arm)) is None:
            return "not_tried"
        if self.results_of(arm) == "different":
            return "changes_results"
        verdict = gain.verdict(_MATTERS)
        is_unchecked = arm.changes_loading and not arm.is_data_checked
        return "not_tried" if verdict == FASTER and is_unchecked else verdict

    def best(self) -> Arm | None:
        """Return the fastest arm, or one that is about as fast with fewer changes."""
        faster = [x for x in (*self.singles, *self.combinations) if self.verdict_of(x) == FASTER]
        proven = {arm.names for arm in faster}

        def merit(arm: Arm) -> float:
            gain = self.speedup_of(arm)
            bars = (1 + _MATTERS if (name,) in proven else _BEYOND_CHANCE for name in arm.names)
            return gain.estimate / math.prod(bars) if gain else 0

        return max(faster, key=merit, default=None)

    def steps_to_pay_off(self, arm: Arm) -> int | None:
        """Return the number of steps after which a faster step has made up for a slower start."""
        gain, usual = self.speedup_of(arm), self.baseline.results
        if gain is None or gain.estimate <= 1:
            return None
        extra_s = max(each.warmup_s for each in arm.results) - fmean(x.warmup_s for x in usual)
        saved_s = fmean(map(seconds_per_step, usual)) * (1 - 1 / gain.estimate)
        return max(0, math.ceil(extra_s / saved_s))
