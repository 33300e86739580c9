"""Counts the Python calls in a step, with its share of the fold. Unlike a time, that is exact.

A limit is a little above today's count. Raise one only with `make bench`'s figures at hand.
"""

import sys

import pytest
import torch
from torch.utils.data import DataLoader

import otel_steptime as st
from otel_steptime.testing import FakeClock, SimulatedDevice
from tests.support import loop

STEPS = 640


def calls_in_a_step(train):
    """Of the package's own functions, once the first steps' extra work is over."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        name = frame.f_globals.get("__name__", "")
        calls += event == "call" and name.startswith("otel_steptime") and "testing" not in name

    train(300)
    sys.setprofile(count)
    try:
        train(STEPS)
    finally:
        sys.setprofile(None)
    assert loop()["steps"] == 300 + STEPS
    return calls / STEPS


@pytest.mark.parametrize(("timing", "limit"), [("host", 116), ("events", 171)])
def test_a_step_of_five_sections(start, timing, limit):
    clock = FakeClock()
    start(clock=clock, device=SimulatedDevice(clock), timing=timing, trace_every=32)

    def train(steps):
        for _ in range(steps):
            with st.step(samples=32):
                for name in "abcde":
                    with st.section(name):
                        clock.advance(0.002)

    assert calls_in_a_step(train) < limit


def test_an_instrumented_step(start):
    start(trace_every=32)
    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def train(steps):
        for batch in DataLoader(torch.ones(steps, 2)):
            net(batch).sum().backward()
            optimizer.step()

    with st.instrument():
        assert calls_in_a_step(train) < 262
