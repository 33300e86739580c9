"""Memory that grows: the rule on made-up histories, and real jobs that leak or are killed."""

import dataclasses
import itertools
import json
import os
import random
import signal
import sys
import time
import types
import weakref
from collections import deque

import pytest
import torch
from pytest import approx

from otel_steptime._util import cgroup
from otel_steptime.aggregate.totals import GrowingVariable, MemoryReading, MemoryTotals, Totals
from otel_steptime.cli.main import main
from otel_steptime.monitors import memory_holders, memory_usage
from otel_steptime.monitors.memory import MemoryMonitor
from otel_steptime.report.rule_memory_growth import growths, message_of
from otel_steptime.report.summary import summarize
from otel_steptime.runtime.run import current_engine
from tests.support import eventually, finish, launch, python, script

MIB = 2**20


def memory(mib_at, *found):
    rng = random.Random(0)
    sizes = [round((500 + mib_at(step) + rng.random()) * MIB) for step in range(0, 1000, 10)]
    history = [MemoryReading(10 * at, at, size, None, None, size) for at, size in enumerate(sizes)]
    return MemoryTotals(sizes[-1], None, 2**33, 2**32, None, 1, history, list(found))


@pytest.mark.parametrize(
    ("mib_at", "leaks"),
    [
        (lambda step: step, True),
        (lambda step: step + 300 * (step % 100 / 100), True),
        (lambda step: max(0, step - 500), True),
        (lambda step: 0, False),
        (lambda step: min(step, 700), False),
        (lambda step: 400 * (1 - 0.99**step), False),
        (lambda step: step % 300, False),
        (lambda step: 400 * (step > 600), False),
    ],
    ids=["leak", "with a sawtooth", "late", "flat", "cache", "warm-up", "sawtooth", "one jump"],
)
def test_only_a_steady_rise_is_a_leak(mib_at, leaks):
    found = list(growths(memory(mib_at)))
    assert [each.bytes_per_step / MIB for each in found] == [approx(1, 0.05)] * leaks
    assert [each.time_left_s for each in found] == [approx(409.6, 0.05)] * leaks


def read_every_fourth_step(mib):
    history = [
        MemoryReading(4 * at, at, size * MIB, None, None, size * MIB) for at, size in enumerate(mib)
    ]
    return MemoryTotals(history[-1].host_bytes, None, 2**33, 2**32, None, 1, history, [])


@pytest.mark.parametrize("odd_one", range(15))
@pytest.mark.parametrize("off_by_mib", [-2, 2])
def test_a_reading_early_or_late_in_its_step_does_not_move_the_rate(odd_one, off_by_mib):
    mib = [500 + 8 * at + off_by_mib * (at == odd_one) for at in range(15)]
    (growth,) = growths(read_every_fourth_step(mib))
    assert (growth.bytes_per_step, growth.time_left_s) == (2 * MIB, 512)


def test_low_points_that_rise_under_falling_peaks_give_no_negative_rate():
    mib = [9000, 500, 8000, 510, 7000, 520, 6000, 530, 5000, 540]
    assert list(growths(read_every_fourth_step(mib))) == []


def test_a_buffer_that_is_filling_is_no_fault():
    for name, bounded, fills in (
        ("seen", False, False),
        ("seen", True, True),
        ("replay", False, True),
    ):
        holder = GrowingVariable(name, "items", 1, MIB, False, bounded)
        assert [each.is_filling for each in growths(memory(lambda n: n, holder))] == [fills]
    reserved = memory(lambda step: step)
    history = [dataclasses.replace(each, reserved_bytes=2**40) for each in reserved.history]
    assert next(growths(dataclasses.replace(reserved, history=history))).is_filling


def test_holders_are_found_without_running_the_jobs_code_or_keeping_its_objects():
    class Shy(list):
        def __len__(self):
            raise AssertionError

        def __getattribute__(self, name):
            raise AssertionError

    weight, total, log = torch.ones(1, requires_grad=True), 0, {"outputs": Shy()}
    batches, recent = itertools.cycle(iter(lambda: torch.ones(100), None)), deque(maxlen=50)
    snapshots = []
    for _ in range(2):
        for _ in range(10):
            total = total + (weight * 2).sum()
            list.append(log["outputs"], weight * 3), recent.append(next(batches))
        snapshots.append(memory_holders.sizes({}))
    grown = {name: (size[1:], each) for name, size, each in memory_holders.grown(*snapshots, 10)}
    assert grown["total"] == (("graph", 0, False, False), 1)
    assert grown["log['outputs']"] == (("items", 4, True, False), 1)
    assert (grown["batches"][0][1], grown["recent"][0][3]) == (400, True)
    reference = weakref.ref(total)
    del total
    assert reference() is None


def test_a_dict_from_locals_stays_as_the_job_took_it():
    def by_locals(rate=0.1):
        config, later = locals(), [1]
        return config, later, memory_holders.sizes({})

    def by_vars(rate=0.1):
        config, later = vars(), [1]
        return config, later, memory_holders.sizes({})

    assert by_locals()[0] == by_vars()[0] == {"rate": 0.1}


@pytest.mark.parametrize(
    ("group", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": "1000",
                "job/step/memory.max": "max",
                "job/memory.stat": "anon 300\nfile 600",
            },
        ),
        (
            "4:memory:/job",
            {"memory/job/memory.limit_in_bytes": "1000", "memory/job/memory.stat": "total_rss 300"},
        ),
    ],
)
def test_the_limit_of_both_cgroup_versions(tmp_path, monkeypatch, group, files):
    for name, text in {**files, "own": group}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroup, "TOP", tmp_path)
    monkeypatch.setattr(cgroup, "OWN_GROUPS", tmp_path / "own")
    assert memory_usage.limit_and_room(100) == (1000, 700)


@pytest.mark.jobs
def test_a_job_that_leaks_is_warned_once_and_its_report_says_that_it_was_killed(tmp_path, capsys):
    code = """
        import time, torch
        model = torch.nn.Linear(2, 1)
        optimizer, outputs = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(400):
            model(torch.ones(4, 2)).sum().backward(), optimizer.step()
            outputs.append(torch.ones(2**19)), time.sleep(0.03)
        time.sleep(100)
    """
    run = tmp_path / "run"
    arguments = "-m", "otel_steptime", "run", "--run-dir", run, script(tmp_path, code)
    job = launch(*arguments, env={"SLURM_MEM_PER_NODE": "1100"})

    def used():
        found = (run / "summary.json").exists() and json.loads((run / "summary.json").read_text())
        return found["memory"]["host_bytes"] if found and found["memory"] else 0

    try:
        eventually(lambda: used() > 900 * MIB, 90)
    finally:
        os.kill(job.pid, signal.SIGKILL)
    warnings = finish(job, -signal.SIGKILL)[1]
    assert warnings.count("memory grows by 2.0 MiB per step") == 1
    assert warnings.count("memory grows by") == warnings.count("item of 2.0 MiB per step") == 1
    main(["report", str(run)])
    lines = capsys.readouterr().out.splitlines()
    text = " ".join(" ".join(lines).split())
    assert "did not finish" in " ".join(lines[:3]) and "% of its limit of 1.1 GiB" in text
    assert "memory grows by 2.0 MiB per step" in text
    assert "`outputs` has grown by one item of 2.0 MiB per step" in text


@pytest.mark.jobs
def test_workers_that_grow():
    # It has a process of its own, since pytest's may have grown too large to be read often.
    code = """if True:
        import json, time, torch, otel_steptime as st
        class Caching(torch.utils.data.Dataset):
            kept = []
            def __len__(self):
                return 100
            def __getitem__(self, index):
                self.kept.append(torch.ones(2**18))
                return index
        st.setup(print_summary=False, warmup_steps=0)
        for _ in st.steps(torch.utils.data.DataLoader(Caching(), num_workers=1)):
            time.sleep(0.045)
        print(json.dumps(st.summary().to_dict()["findings"]))
    """
    found = json.loads(python("-c", code)[0])
    (finding,) = [each for each in found if each["kind"] == "memory_growth"]
    assert (finding["where"], finding["bytes_per_step"]) == ("workers", approx(MIB, 0.2))


@pytest.mark.parametrize(
    ("costs_s", "read_at"),
    [
        ([0.016] * 10, range(10)),
        ([0.05, 0.004, 0.05] + [0.004] * 7, range(10)),
        ([0.03] * 10, [0, 1, *range(28, 191, 27), 240]),
    ],
    ids=["just affordable", "slow by chance", "costly"],
)
def test_costly_readings_of_workers_are_spread_out(monkeypatch, costs_s, read_at):
    taken, age_s = [], 0
    settings = types.SimpleNamespace(max_overhead=0.01)
    recorder = types.SimpleNamespace(clock=lambda: 0)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: age_s)
        patch.setattr(time, "thread_time", lambda: sum(costs_s[: len(taken)]))
        patch.setattr(memory_usage, "workers_bytes", lambda _: taken.append(age_s) or (1, 1))
        monitor = MemoryMonitor(types.SimpleNamespace(settings=settings, recorder=recorder))
        monitor._workers = {0: 123}
        while len(taken) < 10:
            monitor._read_workers(age_s)
            age_s += 1
    monitor.stop()
    assert taken == approx(list(read_at), abs=1)


@pytest.mark.parametrize(("reserves", "advice"), [(0, "they copy"), (MIB, "cache in the dataset")])
def test_workers_that_grow_without_reserving_more_copy_their_parent(reserves, advice):
    flat = memory(lambda step: 0)
    points = [
        dataclasses.replace(
            each, workers_bytes=each.step * MIB, workers_reserved_bytes=each.step * reserves
        )
        for each in flat.history
    ]
    (growth,) = growths(dataclasses.replace(flat, history=points))
    assert advice in message_of(growth)


def test_a_small_rise_in_a_short_run_is_a_note_and_no_finding():
    small = memory(lambda step: step / 10)
    points = [dataclasses.replace(each, at_s=each.at_s / 10) for each in small.history]
    summary = summarize(Totals(memory=dataclasses.replace(small, history=points)))
    assert summary.findings == () and "Run for a minute" in summary.run.notes[0]


def test_lists_under_any_keys_and_open_figures_are_holders(monkeypatch):
    pyplot = types.SimpleNamespace(get_fignums=lambda: [1, 2, 3])
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", pyplot)
    by_layer = {object(): [torch.ones(size), torch.ones(size)] for size in (1, 3)}  # noqa: F841
    found = memory_holders.sizes({})
    assert found["by_layer[...]"][:3] == (4, "items", 8)
    assert found["matplotlib.pyplot"][:2] == (3, "figures")


def test_variables_are_looked_at_whenever_the_level_has_moved_even_below_a_peak(run, monkeypatch):
    watch, looks = MemoryMonitor(current_engine().context), []
    monkeypatch.setattr(memory_holders, "sizes", lambda roots: looks.append(watch._steps) or {})
    for step, megabytes in enumerate([900, 900, 200, 220], 1):
        watch._history = [
            MemoryReading(0, 0, n << 20, None, None, 0, None) for n in (100, megabytes)
        ]
        watch._steps, watch._next_look = step, 0
        watch.between_steps()
    watch.stop()
    assert looks == [1, 3, 4]


@pytest.mark.jobs
@pytest.mark.parametrize(
    ("keeps", "gradients", "expected"),
    [
        ("y", False, [("tip", "validation_memory")]),
        ("y.mean()", True, [("mistake", "validation_graphs")]),
        ("y.mean().item()", False, []),
    ],
    ids=["outputs", "graphs", "numbers"],
)
def test_memory_that_piles_up_within_a_validation(tmp_path, keeps, gradients, expected):
    code = f"""
        import time, torch
        from torch.utils.data import DataLoader
        model = torch.nn.Sequential(torch.nn.Linear(2, 4096), torch.nn.Tanh())
        optimizer, kept = torch.optim.SGD(model.parameters(), 0.1), []
        for x in DataLoader(torch.ones(160, 2), 4):
            model(x).sum().backward(), optimizer.step()
        with torch.set_grad_enabled({gradients}):
            for x in DataLoader(torch.ones(256 * 200, 2), 256):
                y = model.eval()(x)
                kept.append({keeps}), time.sleep(0.025)
    """
    run = tmp_path / "run"
    finish(launch("-m", "otel_steptime", "run", "--run-dir", run, script(tmp_path, code)))
    found = json.loads((run / "summary.json").read_text())["findings"]
    found = [each for each in found if (each.get("cause") or "").startswith("validation_")]
    assert [(each["kind"], each["cause"]) for each in found] == expected
    assert all("`kept`" in each["evidence"] for each in found)
