"""One suite for every device. CI runs it on the stand-in runtime, and `make test-gpu` on a GPU."""

import threading

import pytest
import torch
from pytest import approx

import otel_steptime as st
from tests.support import loop, rows
from tests.support.cuda import RealCuda, Simulated


@pytest.fixture(params=[Simulated, pytest.param(RealCuda, marks=pytest.mark.gpu)])
def gpu(request):
    return request.param()


def forward_then_log(gpu):
    with st.step():
        with st.section("forward"):
            gpu.launch(0.080)
            gpu.host(0.001)
        with st.section("log"):
            gpu.item()


@pytest.mark.parametrize("timing", ["auto", "events", "sync"])
def test_kernels_are_charged_to_the_section_that_queued_them(gpu, start, timing):
    start(timing=timing, **gpu.settings)
    forward_then_log(gpu)
    assert rows()["train/forward"]["total_s"] == approx(0.080, abs=gpu.tolerance)
    assert rows()["train/log"]["total_s"] == approx(0, abs=gpu.tolerance)
    assert st.summary().to_dict()["run"]["timing"] == timing.replace("auto", "events")


def test_the_host_clock_charges_kernels_to_the_line_that_waits(gpu, start):
    start(timing="host", **gpu.settings)
    forward_then_log(gpu)
    assert rows()["train/log"]["total_s"] == approx(0.079, abs=gpu.tolerance)


def test_events_and_sync_agree_within_two_percent(gpu, start):
    means = {}
    for timing in ("events", "sync"):
        start(timing=timing, **gpu.settings)
        for _ in st.steps(range(10)):
            for name, seconds in (("forward", 0.03), ("backward", 0.05)):
                with st.section(name):
                    gpu.launch(seconds)
        means[timing] = [rows()[f"train/{name}"]["mean_s"] for name in ("forward", "backward")]
    assert means["events"] == approx(means["sync"], rel=0.02)
    assert means["events"] == approx([0.03, 0.05], abs=gpu.tolerance)


def test_a_fetch_hidden_behind_queued_work_is_no_wait(gpu, start):
    def loader():
        yield 0
        gpu.host(0.030)
        yield 1

    run = start(timing="events", **gpu.settings)
    for _ in st.steps(loader()):
        with st.section("forward"):
            gpu.launch(0.080)
    st.shutdown()
    assert loop()["data_s"]["max"] == approx(0, abs=gpu.tolerance)
    fetch = [span for span in run.spans if span.name == "data"][1]
    assert fetch.attributes["steptime.host_ns"] == approx(30e6, abs=gpu.tolerance * 1e9)
    assert fetch.attributes["steptime.device_ns"] == fetch.end_time - fetch.start_time
    first, second = (span for span in run.spans if span.name == "forward")
    assert second.start_time >= first.end_time


@pytest.mark.parametrize("timing", ["events", "sync"])
def test_a_section_inside_graph_capture_leaves_the_device_alone(gpu, start, timing):
    start(timing=timing, **gpu.settings)
    forward_then_log(gpu)
    with gpu.graph_capture():
        with st.step(), st.section("captured"):
            gpu.launch(0.01)
        st.summary()
    gpu.item()
    assert st.summary().to_dict()["run"]["host_fallbacks"] == {"graph capture": 2}


def test_sync_covers_other_streams_but_not_other_threads(gpu, start):
    start(timing="sync", **gpu.settings)
    with st.step():
        with gpu.side_stream(), st.section("copy"):
            gpu.launch(0.02)
        worker = threading.Thread(target=st.section("decode")(lambda: None))
        worker.start()
        worker.join()
    assert rows()["train/copy"]["total_s"] == approx(0.02, abs=gpu.tolerance)
    assert st.summary().to_dict()["run"]["host_fallbacks"] == {"another thread": 1}


def test_another_thread_or_stream_falls_back_to_the_host_and_says_so(gpu, start):
    run = start(timing="events", **gpu.settings)
    with st.step():
        with gpu.side_stream(), st.section("copy"):
            gpu.launch(0.02)
        worker = threading.Thread(target=st.section("decode")(lambda: gpu.host(0.01)))
        worker.start()
        worker.join()
    st.shutdown()
    reasons = {span.name: span.attributes.get("steptime.host_fallback") for span in run.spans}
    assert reasons == {"train": None, "copy": "another stream", "decode": "another thread"}


def test_a_loop_on_its_own_stream_is_timed_there(gpu, start):
    start(timing="events", **gpu.settings)
    with st.section("load"):
        gpu.launch(0.001)
    with gpu.side_stream():
        forward_then_log(gpu)
    assert rows()["train/forward"]["total_s"] == approx(0.080, abs=gpu.tolerance)


@pytest.mark.parametrize("timing", ["events", "host"])
def test_a_count_on_the_device_is_read_behind_the_queue(gpu, start, timing):
    if not hasattr(gpu, "tensor"):
        gpu.tensor = torch.tensor
    run = start(timing=timing, **gpu.settings)
    with st.step() as step:
        gpu.launch(0.05)
        st.count(tokens=gpu.tensor(700))
        step.set_attribute("loss", gpu.tensor(2))
    st.shutdown()
    assert run.spans[0].attributes["steptime.count.tokens"] == 700
    assert run.spans[0].attributes["loss"] == 2
    assert run.spans[0].attributes["steptime.host_ns"] < 25e6


def test_a_timer_returns_the_devices_seconds(gpu, start):
    start(timing="events", **gpu.settings)
    gpu.launch(0.05)  # earlier work, which is not the timer's
    timer = st.Timer()
    timer.start()
    gpu.launch(0.08)
    assert timer.stop() == approx(0.08, abs=gpu.tolerance)
