"""The profile of one batch gives each library call its true share of the loading."""

import dataclasses
import types

import pytest

from otel_steptime.aggregate.totals import Totals
from otel_steptime.monitors import loader_profile
from otel_steptime.report.loader_work import LOADER_PROFILE, slowest_work


@pytest.mark.parametrize(
    ("short_calls", "usual_ns", "share"),
    [(0, 10**6, "100%"), (0, 10**7, "100%"), (5000, 2 * 10**6, "50%"), (20_000, 5 * 10**6, None)],
    ids=["alone", "other batches are larger", "half", "a fifth"],
)
def test_calls_too_short_to_profile_still_count(monkeypatch, short_calls, usual_ns, share):
    clock = {"ns": 0}
    fake_time = types.SimpleNamespace(perf_counter_ns=lambda: clock["ns"])
    monkeypatch.setattr(loader_profile, "time", fake_time)
    monkeypatch.setattr(loader_profile, "is_own", lambda path: path == __file__)

    def fetch():
        for _ in range(short_calls):
            clock["ns"] += 200
            abs(1)
        clock.update(ns=clock["ns"] + 10**6)

    _, profile = loader_profile.profile_batch(fetch, [0])
    totals = Totals(monitors={LOADER_PROFILE: {"train": dataclasses.asdict(profile)}})
    work = slowest_work("train", totals, usual_ns)
    assert (work and work.evidence) == (share and f"`dict.update` takes {share} of the loading.")
