"""Lines and layers, on a fake clock: each is charged just the time that the job gave it."""

import inspect
import sys
import weakref

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader

import otel_steptime as st
from otel_steptime.cli.main import main
from otel_steptime.monitors import lines_tracer, memory_holders
from otel_steptime.testing import FakeClock, SimulatedDevice
from tests.support import findings, loop


def library(source, name="tools"):
    """Code that counts as installed."""
    namespace = {"__name__": name, "torch": torch}
    exec(compile(inspect.cleandoc(source), f"/env/site-packages/{name}.py", "exec"), namespace)
    return namespace


_TOOLS = library("""
    def work(run, seconds):
        run.clock.advance(seconds)

    class Slow(torch.nn.Linear):
        def __init__(self, run, forward_s, backward_s=0):
            super().__init__(2, 2)
            self.run, self.times = run, (forward_s, backward_s)

        def forward(self, batch):
            return Both.apply(super().forward(batch), self.run, *self.times)

    class Both(torch.autograd.Function):
        def forward(state, batch, run, forward_s, backward_s):
            work(run, forward_s)
            state.later = run, backward_s
            return batch.clone()

        def backward(state, gradient):
            work(*state.later)
            return gradient, None, None, None
""")
work, Slow = _TOOLS["work"], _TOOLS["Slow"]


@pytest.fixture
def run(start):
    run = start(detail="auto", warmup_steps=10)
    with st.instrument():
        yield run


def train(model, each=lambda number: None, steps=30):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for number in range(steps):
        model(torch.ones(4, 2)).sum().backward()
        each(number)
        optimizer.step()


def table(name, key, value):
    return {row[key]: approx(row[value]) for row in st.summary().to_dict()[name] if row[value]}


def test_a_line_has_its_library_calls_and_not_the_users_functions(run):
    def log(number):
        work(run, 0.6)
        work(run, 0.1)

    train(Slow(run, 0.1, 0.2), log)
    assert table("lines", "source", "mean_s") == {
        "work(run, 0.6)": 0.6,
        "model(torch.ones(4, 2)).sum().backward()": 0.3,
        "work(run, 0.1)": 0.1,
    }
    (finding,) = findings()
    line = log.__code__.co_firstlineno + 1
    assert (finding["kind"], finding["file"], finding["line"]) == ("hot_line", __file__, line)
    assert finding["title"] == f"60% of a step is test_lines.py:{line}, `work(run, 0.6)`."
    assert "Without it" not in finding["message"]  # nothing shows that the line is waste
    assert finding["saves_share"] == approx(0.6) and loop()["warmup_steps"] == 10
    assert sys.gettrace() is None


def test_layers_are_grouped_and_a_healthy_job_is_told_of_them(run):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attn, self.mlp = Slow(run, 0.05, 0.1), Slow(run, 0.1, 0.2)

        def forward(self, batch):
            return self.mlp(self.attn(batch))

    model = nn.Sequential()
    model.layers, model.head = nn.Sequential(Block(), Block()), Slow(run, 0.05, 0.05)
    train(model)
    forward, backward = (table("layers", "name", key) for key in ("forward_s", "backward_s"))
    assert (forward["layers.*.mlp"], backward["layers.*.mlp"]) == (0.2, 0.4)
    assert (forward["Sequential"], backward["head"]) == (0.35, 0.05)
    assert table("layers", "name", "calls")["layers.*.attn"] == 2 and findings() == []
    assert "The time is in the model: `layers.*.mlp` 60%, `layers.*.attn` 30%" in str(st.summary())


def test_under_a_trainer_its_function_is_named(run):
    fit = library(
        """
        def flush_logs(run):
            run.clock.advance(0.7)

        def fit(run, model):
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for _ in range(30):
                model(torch.ones(4, 2)).sum().backward()
                optimizer.step()
                flush_logs(run)
        """,
        "trainer",
    )["fit"]
    fit(run, Slow(run, 0.3))
    (finding,) = findings()
    assert "70% of a step is `flush_logs` in site-packages/trainer.py:1" in finding["message"]


def test_a_slowdown_names_the_line_that_grew(run):
    def grow(number):
        work(run, 0.01 * number)
        work(run, 0.2)

    train(Slow(run, 0.1), grow, steps=100)
    assert findings("slowdown")[0]["line"] == grow.__code__.co_firstlineno + 1


def test_the_dataset_is_named_before_workers_are_asked_for(run):
    def collate(_):
        work(run, 0.9)
        return torch.ones(4, 2)

    model = Slow(run, 0.1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in DataLoader(range(30), collate_fn=collate):
        model(batch).sum().backward()
        optimizer.step()
    (finding,) = findings()
    assert (finding["kind"], finding["line"]) == ("data_bound", collate.__code__.co_firstlineno + 1)


def test_a_wait_for_the_device_is_charged_to_the_line_that_launched(start):
    clock = FakeClock()
    gpu = SimulatedDevice(clock)
    start(clock=clock, device=gpu, detail="auto", warmup_steps=10)
    for _ in st.steps(range(30)):
        gpu.launch(0.7)
        gpu.synchronize()
        clock.advance(0.3)
    assert table("lines", "source", "mean_s") == {"gpu.launch(0.7)": 0.7, "clock.advance(0.3)": 0.3}
    assert table("lines", "source", "host_s") == {"clock.advance(0.3)": 0.3}
    assert table("lines", "source", "device_idle_s") == {"clock.advance(0.3)": 0.3}


def test_lines_are_spans_too_and_are_masked_everywhere(start, tmp_path, capsys):
    run = start(detail="auto", warmup_steps=10, run_dir=tmp_path, trace_every=1000)
    with st.instrument():
        train(Slow(run, 0.1), lambda _: work(run, {"password": "<b>hunter2", 1: 0.9}[1]))
    st.shutdown()
    steps = {s.context.trace_id: s.attributes["steptime.step"] for s in run.spans if not s.parent}
    lines = [span for span in run.spans if span.attributes.get("steptime.detail") == "line"]
    assert {steps[span.context.trace_id] for span in lines} == {7, 8, 9}
    assert st.summary().export.sent == len(run.spans)
    for arguments in (["--full"], ["--format", "html"], ["--format", "json"]):
        main(["report", str(tmp_path), *arguments])
        shown = capsys.readouterr().out
        assert "***" in shown and "hunter2" not in shown
    assert not any("hunter2" in file.read_text() for file in tmp_path.glob("*.json*"))
    main(["report", str(tmp_path / "rank-0.spans.jsonl"), "--format", "json"])
    assert '"layers"\n' not in capsys.readouterr().out.replace(",", "")


def test_a_dict_from_locals_stays_as_the_job_took_it(run):
    def in_each_step(number):
        config, later = locals(), 1
        assert "later" not in config and later

    def around_the_loop():
        config, model = locals(), Slow(run, 0.1)
        train(model)
        return config

    train(Slow(run, 0.1), in_each_step)
    assert st.summary().lines
    st.shutdown()
    st.setup(detail="auto", print_summary=False)
    assert "model" not in around_the_loop()
    assert any("Python 3.10" in note for note in st.summary().run.notes) == (
        sys.version_info < (3, 11)
    )


def test_no_lines_are_traced_under_a_debugger(run):
    sys.settrace(debugger := lambda *_: None)
    try:
        train(Slow(run, 0.1))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(None)
    assert st.summary().lines == () and "a debugger" in st.summary().run.notes[0]


@pytest.mark.parametrize("steps", [range(99), range(12), range(7, 12)], ids=str)
def test_a_profiler_does_not_record_our_tracer(run, steps):
    profiler, traced = torch.profiler.profile(), []

    def profile(number):
        if number == steps.start:
            profiler.start()
        elif number == steps.stop:
            profiler.stop()
        traced.append(number in steps and sys.gettrace() is not None)

    train(Slow(run, 0.1), profile)
    if is_throughout := steps.stop > 30:
        profiler.stop()
    summary = st.summary()
    assert not any(traced) and bool(summary.lines) != is_throughout
    assert any("torch.profiler" in note for note in summary.run.notes) == is_throughout


@pytest.mark.parametrize("limit", [300, 500, 700])
def test_a_tracer_that_gives_up_leaves_the_jobs_variables(run, monkeypatch, limit):
    def count(number):
        total = 0
        for each in range(200):
            total += each
        totals.append(total)

    totals = []
    monkeypatch.setattr(lines_tracer, "MAX_EVENTS", limit)
    train(Slow(run, 0.1), count)
    assert totals == [19_900] * 30


def test_a_run_with_no_steps_or_that_failed_is_not_called_healthy(start):
    run = start()
    with st.section("load"):
        run.clock.advance(1)
    run.clock.advance(3)
    text = " ".join(str(st.summary()).split())
    assert (
        "No step was timed" in text
        and "Outside sections is 75% of the run, and unexplained" in text
    )
    with pytest.raises(KeyError):
        for number in st.steps(range(20)):
            with st.section("forward"):
                run.clock.advance(1 if number < 19 else {}[0])
    st.shutdown()
    assert "The run failed" in str(st.summary())


@pytest.mark.parametrize("rows", [100, 100_000])
def test_a_dense_embedding_is_a_hot_layer(run, rows):
    model = nn.ModuleDict({"words": nn.Embedding(rows, 2), "head": Slow(run, 0.1)})
    model.forward = lambda _: model.head(model.words(torch.arange(50)))
    model.words.weight.register_hook(lambda _: work(run, 0.9))
    train(model)
    assert [each["layer"] for each in findings("hot_layer")] == ["words"] * (rows > 100)


def test_the_gain_of_a_sparse_embedding_includes_the_optimizer_s_time(run):
    class SlowSGD(torch.optim.SGD):
        def step(self):
            work(run, 1)

    model = nn.Embedding(100_000, 2)
    model.weight.register_hook(lambda _: work(run, 1))
    optimizer = SlowSGD(model.parameters(), 0.1)
    with st.instrument():
        for _ in range(30):
            work(run, 2)
            model(torch.arange(50)).sum().backward()
            optimizer.step()
    assert findings("hot_layer")[0]["saves_share"] == approx(0.5, abs=0.02)


@pytest.mark.parametrize("backward_s", [0.2, 0.9])
def test_a_backward_pass_that_is_far_too_slow_is_a_hot_layer(run, backward_s):
    train(nn.Sequential(nn.Identity(), Slow(run, 0.1, backward_s)))
    assert [each["layer"] for each in findings("hot_layer")] == ["1"] * (backward_s > 0.2)


def test_a_line_that_grows_slowly_is_seen_by_a_second_profile(run):
    def log(number):
        work(run, 0.02 * (number > 20))

    train(Slow(run, 0.1), log, steps=400)
    assert "work(run, 0.02 * (number > 20))" in table("lines", "source", "mean_s")
    assert loop()["warmup_steps"] == 13


def test_a_loop_over_a_small_module_is_given_its_calls_and_their_backward_pass(run):
    class Draws(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = Slow(run, 0.02), Slow(run, 0.0005, 0.0005)

        def forward(self, batch):
            hidden, total = self.body(batch), 0
            for _ in range(40):
                total = total + self.head(hidden) + (work(run, 0.001) or 0)
            return total

    train(Draws())
    (finding,) = findings()
    assert finding["share"] == approx(0.8) and "It runs 40 times per step" in finding["message"]


def test_the_gain_of_ending_a_steady_rise_is_reckoned_from_its_start(run):
    train(Slow(run, 0.1), lambda number: work(run, 0.01 * number), steps=300)
    true_share = 1 - 0.1 / (0.1 + 0.01 * 149.5)
    assert true_share - 0.15 < findings("slowdown")[0]["saves_share"] < true_share


def test_a_variable_that_the_job_deletes_is_free_after_profiling_and_scanning(run):
    model, references = Slow(run, 0.1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    memory_holders.sizes({})
    for _ in range(15):
        batch = torch.ones(4, 2)
        references.append(weakref.ref(batch))
        model(batch).sum().backward()
        optimizer.step()
        del batch
    alive = [each for each in references if each() is not None]
    assert st.summary().lines and not alive
