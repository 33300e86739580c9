"""Advice to add workers names the conditions under which the job's data stays the same."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

import otel_steptime as st
from otel_steptime._util.random_generators import has_own_generator
from tests.support import findings, spend

GLOBAL_GENERATOR = np.random.default_rng(0)


class Plain(Dataset):
    def __init__(self, clock=None, **attributes):
        self.clock = clock
        vars(self).update(attributes)

    def __len__(self):
        return 320

    def __getitem__(self, at):
        self.clock.advance(0.1)
        return torch.rand(4) + np.random.rand() + random.random()


class Stream(IterableDataset):
    def __init__(self, clock):
        self.items = Plain(clock)

    def __iter__(self):
        return (self.items[at] for at in range(320))


class UsesGlobal:
    def __call__(self, item):
        return item + GLOBAL_GENERATOR.random()


class UsesClassAttribute(Plain):
    generator = random.Random(0)

    def __getitem__(self, at):
        return self.generator.random()


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (Plain(), False),
        (Plain(kind=Plain, library=np, function=spend, data=torch.ones(1)), False),
        (Subset(Plain(), [0]), False),
        (Plain(generator=torch.Generator()), True),
        (Subset(Plain(generator=np.random.RandomState(0)), [0]), True),
        (Plain(transform=UsesGlobal()), True),
        (UsesClassAttribute(), True),
    ],
)
def test_a_dataset_s_own_generator_is_found(dataset, expected):
    assert has_own_generator(dataset) is expected


@pytest.mark.parametrize(
    ("make_dataset", "conditions"),
    [
        (Plain, []),
        (Stream, ["get_worker_info"]),
        (lambda clock: Plain(clock, generator=torch.Generator()), ["worker_init_fn"]),
    ],
)
def test_the_advice_names_its_conditions(start, monkeypatch, make_dataset, conditions):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    run = start()
    with st.instrument():
        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in DataLoader(make_dataset(run.clock), batch_size=8):
            model(batch).mean().backward()
            spend(run.clock, "work", 0.2)
            optimizer.step()
    fix = findings("data_bound")[0]["advice"]
    assert "num_workers=" in fix
    assert [each for each in ("get_worker_info", "worker_init_fn") if each in fix] == conditions
