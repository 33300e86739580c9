"""The verdicts of `steptime try`, on simulated trials."""

import math
import random

import pytest

from otel_steptime.cli.try_messages import Result
from otel_steptime.cli.try_search import Arm, Search


class SimulatedRunner:
    """Each process is steadily a little faster or slower than its twin, and takes 6 s."""

    def __init__(self, seed, speedup, spread):
        self.random, self.speedup, self.spread, self.now = random.Random(seed), speedup, spread, 0

    def run(self, command, plan, limit_s):
        self.now += 6
        step_s = 0.01 * math.exp(self.random.gauss(0, self.spread))
        step_s /= self.speedup if command == ["changed"] else 1
        return Result(200, 200 * step_s, 0.1, 0, {"steps": 1}, ["1.0"] * 10, ran_out=False)


def verdicts(monkeypatch, speedup, spread):
    for seed in range(100):
        runner = SimulatedRunner(seed, speedup, spread)
        monkeypatch.setattr("time.monotonic", lambda runner=runner: runner.now)
        search = Search(runner, ["usual"], 180, lambda _: None)
        search.run(None, ["changed"])
        assert runner.now <= 180
        yield search.verdict_of(search.singles[0])


@pytest.mark.parametrize("spread", [0.01, 0.05, 0.1])
def test_a_command_against_itself_is_rarely_called_faster_or_slower(monkeypatch, spread):
    assert list(verdicts(monkeypatch, 1, spread)).count("no_clear_change") >= 95


@pytest.mark.parametrize("spread", [0.01, 0.05])
def test_a_gain_of_15_percent_is_found(monkeypatch, spread):
    assert list(verdicts(monkeypatch, 1.15, spread)).count("faster") >= 95


@pytest.mark.parametrize(("together", "best"), [(1.6, ("bf16",)), (1.7, ("threads", "bf16"))])
def test_a_change_that_adds_nothing_is_left_out_of_the_best(together, best):
    def trials(speedup):
        return [Result(200, 2 / speedup, 0.1, 0, {"steps": 1}, ["1.0"] * 10, ran_out=False)] * 5

    search = Search(None, ["usual"], 180, lambda _: None)
    search.baseline.results = trials(1)
    search.singles = [Arm(("bf16",), [], results=trials(1.5))]
    search.combinations = [Arm(("threads", "bf16"), [], results=trials(together))]
    assert search.best().names == best
