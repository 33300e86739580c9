import itertools

import pytest
import torch
from pytest import approx

import otel_steptime as st
from tests.support import ROOT, findings, python, rows
from tests.support.cuda import Simulated


def taking(spend, calls, name, seconds):
    times = iter(seconds)

    def function(value=None):
        calls.append(name)
        spend(next(times))
        return value

    return function


@pytest.mark.parametrize(
    ("candidate", "decision", "tried"),
    [
        ([30] + [0.5] * 99, "candidate", 10),
        ([30] + [2] * 99, "baseline", 10),
        ([1, 5] * 50, "baseline", 40),
        ([1, 5] * 5 + [0.5] * 99, "candidate", 20),
    ],
    ids=["faster after its compile", "steadily slower", "noisy", "faster the second time"],
)
def test_fastest_decides_by_its_rules_and_keeps_to_it(tick, candidate, decision, tried):
    calls = []
    baseline = taking(tick, calls, "baseline", [9] * 5 + [1] * 99)
    chosen = st.fastest(baseline, taking(tick, calls, "candidate", candidate))
    for index in range(60):
        assert (chosen.decision is None) == (index < 10 + tried)
        assert chosen(index) == index
    assert calls == ["baseline"] * 10 + ["candidate"] * tried + [decision] * (50 - tried)
    (choice,) = st.summary().to_dict()["choices"]
    assert (chosen.decision, choice["decision"], choice["baseline_s"]) == (decision, decision, 1)
    assert f"chose the {decision}" in str(st.summary())


def test_fastest_compares_device_time_nests_and_stops_waiting_once_decided(start):
    sim, forever = Simulated(), itertools.repeat
    start(**sim.settings)
    slow, quick = (taking(sim.launch, [], "", forever(seconds)) for seconds in (0.2, 0.1))
    inner = st.fastest(slow, quick, trials=2, keep=1)
    outer = st.fastest(inner, slow, name="outer")
    for _ in range(20):
        outer()
    waits = sim.gpu.synchronizations
    outer()
    assert (inner.decision, outer.decision) == ("candidate", "baseline")
    assert (outer.baseline_s, outer.candidate_s) == approx((0.1, 0.2))
    assert sim.gpu.synchronizations == waits


def test_an_exception_passes_through_fastest_and_is_no_timing(run):
    chosen = st.fastest(lambda x: 1 / x, abs, trials=1, keep=1)
    with pytest.raises(ZeroDivisionError):
        chosen(0)
    assert chosen.baseline_s is None and chosen(2) == 0.5


def test_the_graph_log_sees_breaks_and_recompiles(start):
    torch._dynamo.reset()
    run = start(warmup_steps=2, trace_every=1000)

    def function(x):
        x = x.sin().cos()
        torch._dynamo.graph_break()
        return x + 1

    compiled = torch.compile(function, backend=st.compile_backend("eager"), dynamic=False)
    for size in st.steps([2, 2, 2, 3, 3]):
        assert torch.equal(compiled(torch.ones(size)), torch.ones(size).sin().cos() + 1)
    st.shutdown()
    assert st.summary().to_dict()["compiles"] == {"graphs": 4, "operators": 6, "total_s": 0}
    assert rows()["train/compile"]["category"] == "compile"
    assert [(f["step"], f["graphs"]) for f in findings("recompiles")] == [(3, 2)]
    graphs = [s for s in run.spans if s.name == "compile"]
    assert [s.attributes["steptime.compile.operators"] for s in graphs] == [2, 1, 2, 1]


def test_the_graph_log_works_with_inductor_and_its_modes(run):
    torch._dynamo.reset()
    backend = st.compile_backend()
    compiled = torch.compile(lambda x: x.t(), backend=backend, mode="max-autotune-no-cudagraphs")
    assert compiled(torch.ones(2, 3)).shape == (3, 2) and rows()["compile"]["count"] == 1
    with pytest.raises(ValueError, match="inductor"):
        st.compile_backend("induktor")


@pytest.mark.jobs
def test_the_example_chooses_on_a_real_model():
    out, err = python(ROOT / "examples/eager_or_compiled.py", "--backend", "aot_eager")
    assert out.strip() in err.replace("encoder ", "") and "torch.compile: 1 graph" in err


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it recompiles less, or gives no reason")
@pytest.mark.parametrize("counts_calls", [True, False])
def test_a_graph_that_is_compiled_anew_in_each_step_of_the_warmup(start, counts_calls):
    class Counting(torch.nn.Linear):
        calls = 0

        def forward(self, batch):
            self.calls += counts_calls
            return super().forward(batch) * self.calls

    torch._dynamo.reset()
    start(warmup_steps=10)
    model = torch.compile(Counting(2, 2), backend="eager")
    with st.instrument():
        for size in st.steps(range(2, 8)):
            model(torch.ones(2 if counts_calls else size, 2))
    st.shutdown()
    found = [(each["graphs"], "can be a tensor" in each["message"]) for each in findings()]
    assert found == [(4, True)] * counts_calls
