import math
import threading

import pytest
import torch
from pytest import approx

import otel_steptime as st
from otel_steptime.fold import device_times
from otel_steptime.record import device_timer
from tests.support import findings, loop, rows, spend, totals
from tests.support.cuda import FakeCuda, Simulated


@pytest.fixture
def sim(start):
    sim = Simulated()
    sim.run = start(**sim.settings, trace_every=10**9)
    return sim


def launch(gpu, name, seconds):
    with st.section(name):
        gpu.launch(seconds)


@pytest.mark.parametrize("timing", ["auto", "sync"])
@pytest.mark.parametrize("device", [None, "cuda:1", 1, torch.device("cuda", 1)])
def test_a_job_on_cuda_1_is_timed_there_and_cuda_0_gets_no_context(
    monkeypatch, start, timing, device
):
    cuda = FakeCuda(monkeypatch, job_on=1)
    start(timing=timing, device=device, **cuda.settings)
    cuda.launch(0)
    launch(cuda, "forward", 0.08)
    assert totals() == {"forward": 0.08}
    assert not cuda.gpus[0].initialized


def test_a_named_device_that_the_job_never_uses_is_left_alone(monkeypatch, start):
    cuda = FakeCuda(monkeypatch)
    start(timing="events", device="cuda:1", **cuda.settings)
    cuda.launch(0)
    launch(cuda, "forward", 0.08)
    assert not cuda.gpus[1].initialized
    assert "host's times" in st.summary().to_dict()["run"]["notes"][0]


def test_auto_waits_for_the_job_to_initialize_cuda(monkeypatch, start):
    cuda = FakeCuda(monkeypatch)
    start(timing="auto", **cuda.settings)
    with st.section("all"):
        spend(cuda.clock, "load", 1)
        assert not torch.cuda.is_initialized()
        cuda.launch(0)
        launch(cuda, "forward", 0.5)
    assert totals() == {"all": 1.5, "all/load": 1, "all/forward": 0.5}


def test_nvtx_ranges_come_on_request(monkeypatch, start):
    cuda = FakeCuda(monkeypatch)
    cuda.launch(0)
    for nvtx in (False, True):
        start(nvtx=nvtx, **cuda.settings)
        with st.section("outer"), st.section("inner"):
            pass
    assert cuda.ranges == ["outer", "inner", 2, 1]


def test_events_never_stall_the_job(sim):
    for _ in st.steps(range(100)):
        launch(sim, "forward", 0.08)
        st.step_info()
    assert (sim.clock(), sim.gpu.synchronizations) == (0, 0)


def test_pending_events_stay_bounded_when_nobody_reads_the_summary(sim):
    for _ in range(20_000):
        with st.step():
            sim.launch(0.002)
            sim.host(0.001)  # the device falls further behind with each step
    assert sim.gpu.events_made <= device_timer.MAX_PENDING_EVENTS + 3
    sim.item()
    assert loop()["steps"] == 20_000
    assert st.summary().to_dict()["run"]["host_fallbacks"]["event pool full"] > 0


def test_a_hung_device_holds_up_neither_memory_nor_shutdown(sim):
    launch(sim, "all_reduce", math.inf)
    for _ in range(2 * device_times.MAX_WAITING):
        spend(sim.clock, "spin", 0.001)
    assert rows()["spin"]["count"] >= device_times.MAX_WAITING - 1
    st.shutdown()
    assert rows()["spin"]["count"] == 2 * device_times.MAX_WAITING
    assert st.summary().to_dict()["run"]["host_fallbacks"]["events unfinished"] > 0


def test_a_count_that_never_arrives_is_unknown(monkeypatch, start, warnings_):
    cuda = FakeCuda(monkeypatch)
    start(timing="auto", **cuda.settings)
    cuda.launch(math.inf)
    with st.step(tokens=cuda.tensor(5)):
        cuda.host(1)
    st.shutdown()
    assert loop()["throughput"]["tokens"]["mean"] is None
    assert len(warnings_()) == 1


def test_microseconds_survive_days(sim):
    for _ in range(5):
        launch(sim, "short", 0.000123)
        sim.host(86_400.0371)
    assert (rows()["short"]["min_s"], rows()["short"]["max_s"]) == approx((123e-6,) * 2, abs=1e-6)


def test_work_queued_before_the_first_section_inflates_nothing(sim):
    sim.launch(5)
    for _ in range(3):
        with st.step():
            launch(sim, "forward", 0.08)
            sim.item()
    assert loop()["step_s"]["max"] == approx(0.08)
    assert not st.summary().to_dict()["run"]["overlapping"]


def test_a_cuda_error_reaches_the_job_and_the_summary_survives(sim, warnings_):
    launch(sim, "forward", 0.08)
    with pytest.raises(RuntimeError, match="illegal memory access"), st.section("backward"):
        sim.gpu.fail("an illegal memory access")
    st.shutdown()
    assert set(rows()) == {"forward", "backward"}


def test_a_cuda_error_does_not_hide_the_jobs_own(sim, warnings_):
    with pytest.raises(KeyError), st.step():
        sim.gpu.fail("device-side assert")
        raise KeyError
    st.shutdown()
    assert loop()["failed_steps"] == 1


def test_the_simulation_raises_and_rounds_as_cuda_does():
    sim, other = Simulated(), Simulated()
    first = sim.gpu.record("default", None)
    sim.launch(100_000.0001)
    second = sim.gpu.record("default", None)
    with pytest.raises(RuntimeError, match="not ready"):
        sim.gpu.elapsed_ms(first, second)
    sim.item()
    assert sim.gpu.elapsed_ms(first, second) == 100_000_000
    with pytest.raises(RuntimeError, match="invalid resource"):
        sim.gpu.elapsed_ms(first, other.gpu.record("default", None))
    with sim.graph_capture(), pytest.raises(RuntimeError, match="capturing"):
        sim.gpu.finished(first)


@pytest.mark.parametrize("timing", ["events", "sync"])
@pytest.mark.parametrize(("kernel_s", "expected"), [(0.00002, 1), (0.003, 0)])
def test_launch_bound_is_found_only_where_the_device_waits(start, timing, kernel_s, expected):
    sim = Simulated()
    start(timing=timing, **sim.settings)
    for _ in st.steps(range(30)):
        for name in ("forward", "backward"):
            with st.section(name):
                for _ in range(10):
                    sim.host(0.001)
                    sim.launch(kernel_s)
        sim.item()
    assert [f["kind"] for f in findings()] == ["launch_bound"] * expected


def test_a_section_on_a_side_stream_does_not_inflate_its_step(sim):
    for _ in range(3):
        with st.step():
            launch(sim, "forward", 0.08)
            with sim.side_stream():
                spend(sim.clock, "prefetch", 0.03)
    assert totals()["train"] == 0.24 and rows()["train"]["overlapping"]


def test_a_section_that_ends_on_another_thread_or_in_a_capture_falls_back(sim):
    section = st.section("handed over").start()
    thread = threading.Thread(target=section.stop)
    thread.start()
    thread.join()
    section = st.section("into capture").start()
    with sim.graph_capture():
        section.stop()
    fallbacks = st.summary().to_dict()["run"]["host_fallbacks"]
    assert fallbacks == {"another thread": 1, "graph capture": 1}


def test_a_step_waits_for_its_count_even_on_the_hosts_clock(monkeypatch, start):
    cuda = FakeCuda(monkeypatch)
    start(timing="host", **cuda.settings)
    cuda.launch(3)
    with st.step(tokens=cuda.tensor(10)):
        cuda.host(1)
    assert st.step_info() == {} and cuda.clock() == 10**9
    cuda.item()
    assert st.step_info()["tokens_per_s"] == 10


def test_a_fetch_before_cuda_is_initialized_does_not_initialize_it(monkeypatch, start):
    cuda = FakeCuda(monkeypatch)
    start(timing="events", **cuda.settings)
    with st.instrument():
        assert len(list(torch.utils.data.DataLoader(range(3)))) == 3
    assert rows()["data"]["count"] == 3 and not torch.cuda.is_initialized()
