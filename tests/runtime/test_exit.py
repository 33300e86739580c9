"""Real processes, real signals and misbehaving collectors."""

import json
import os
import signal
import sys
import time

import pytest
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

import otel_steptime as st
from otel_steptime.aggregate.totals_accumulator import TotalsAccumulator
from tests.support import eventually, finish, launch, loop, python, script, spend

# Far below the 30 s of the plain SDK, and with room for a busy machine above our 3 s.
PROMPT_S = 10

STUCK = """
    import ctypes, os, signal, sys, time
    import otel_steptime as st
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    handled = []
    {before}
    st.setup(**{settings})
    {after}
    for number in st.steps(range(4)):
        with st.section("forward"):
            if number == 2:
                print("ready", flush=True)
                {wait}
    print("finished")
"""
SLEEP = "while not handled: time.sleep(0.01)"
NATIVE = (
    "m = ctypes.create_string_buffer(64); [ctypes.CDLL(None).pthread_mutex_lock(m) for _ in 'ab']"
)


def signalled(tmp_path, sent, status, *, env=None, wait=SLEEP, before="", after="", **settings):
    code = STUCK.format(before=before, after=after, settings=settings, wait=wait)
    process = launch(script(tmp_path, code), env=env)
    assert process.stdout.readline() == "ready\n"
    time.sleep(0.1)
    process.send_signal(sent)
    return finish(process, status, timeout=PROMPT_S)


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_keeps_the_summary_the_spans_and_the_exit_status(tmp_path, receiver, sent):
    out, err = signalled(tmp_path, sent, -sent, env=receiver.env)
    assert out == "" and err.count("Sections") == 1 and "1 interrupted" in err
    assert len(receiver.named("forward")) == len(receiver.named("train")) == 3


@pytest.mark.parametrize("answer", [200, "hang"])
@pytest.mark.jobs
def test_a_job_stuck_in_a_native_call_reports_where_and_dies(tmp_path, receiver, answer):
    receiver.answer = answer
    _, err = signalled(tmp_path, signal.SIGTERM, -signal.SIGTERM, env=receiver.env, wait=NATIVE)
    assert "Stopped by SIGTERM in train/forward, step 2." in err
    assert ("9 lost" in err) == (answer == "hang")


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("action", "status"), [("sys.exit(7)", 7), ("handled.append(print('handled'))", 0)]
)
def test_the_jobs_own_handler_runs_and_decides(tmp_path, when, action, status):
    handler = f"assert signal.signal(signal.SIGTERM, lambda *_: {action}) == signal.SIG_DFL"
    out, err = signalled(tmp_path, signal.SIGTERM, status, **{when: handler})
    assert out == ("" if status else "handled\nfinished\n") and err.count("Sections") == 1


def test_we_step_in_again_once_the_job_removes_its_handler(tmp_path):
    after = "signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))"
    assert "SIGTERM" in signalled(tmp_path, signal.SIGTERM, -signal.SIGTERM, after=after)[1]


def test_signal_handling_can_be_turned_off(tmp_path):
    assert signalled(tmp_path, signal.SIGTERM, -signal.SIGTERM, handle_signals=False) == ("", "")


def test_a_sigterm_just_before_the_end_still_kills():
    code = "import os, otel_steptime as st\nwith st.section('a'): os.kill(os.getpid(), 15)"
    assert python("-c", code, status=-signal.SIGTERM)[1].count("Sections") == 1


@pytest.mark.parametrize("answer", ["refuse", "hang", "trickle", 401, 413, 429, 503])
@pytest.mark.jobs
def test_a_bad_collector_costs_one_warning_and_a_short_wait(tmp_path, receiver, answer):
    receiver.answer = answer
    if answer == "refuse":
        receiver.stop()
    code = """
        import random, time
        import otel_steptime as st
        random.seed(1)
        state = random.getstate()
        st.setup(exit_timeout=0.5)
        for _ in st.steps(range(50)):
            time.sleep(0.004)
        print(flush=True)
        st.shutdown()
        assert random.getstate() == state
    """
    process = launch(script(tmp_path, code), env=receiver.env | {"OTEL_BSP_SCHEDULE_DELAY": "20"})
    process.stdout.readline()
    _, err = finish(process, timeout=PROMPT_S)
    assert err.count("being lost") == 1 and "Transient" not in err and "Traceback" not in err
    assert " 0 spans sent" in err.splitlines()[-1] and "100 lost" in err.splitlines()[-1]


def test_a_slow_but_healthy_collector_gets_time_for_everything(monkeypatch, start, receiver):
    receiver.delay = 0.25
    for name, value in (receiver.env | {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "10"}).items():
        monkeypatch.setenv(name, value)
    start(exporter=None, exit_timeout=2)
    for _ in st.steps(range(60)):
        pass
    st.shutdown()
    assert len(receiver.spans) == 120


def test_the_summary_prints_before_the_flush(start, capsys):
    printed = []

    class Exporter(SpanExporter):
        def export(self, spans):
            return SpanExportResult.SUCCESS

        def shutdown(self):
            printed.append(capsys.readouterr().err)

    spend(start(exporter=Exporter(), print_summary=True).clock, "a", 1)
    st.shutdown()
    assert "Sections" in printed[0]


@pytest.mark.jobs
def test_training_is_bit_identical_with_and_without_us(tmp_path, http):
    http.answer = 503
    code = """
        import hashlib, pickle, random, time
        import numpy as np, torch
        import otel_steptime as st
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        run = st.setup(exit_timeout=0.1)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = torch.utils.data.DataLoader(torch.randn(160, 4), 4, shuffle=True)
        for number, x in enumerate(st.steps(loader)):
            st.summary()  # so that the export begins at once
            if number == 5:
                input()
            with st.section("forward") as section:
                section.get_span_context()
                (model(x).sum() * random.random() * np.random.rand()).backward()
            optimizer.step()
            time.sleep(0.01)
        st.shutdown()
        state = [random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()]
        print(hashlib.sha1(pickle.dumps([state, model[0].weight.tolist()])).hexdigest(), run.id)
    """
    path, jobs = script(tmp_path, code), []
    for name in ("/a", "/b", None):
        env = {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{http.port}{name}",
            "OTEL_BSP_SCHEDULE_DELAY": "10",
        }
        jobs.append(launch(path, env=env if name else {"STEPTIME_DISABLED": "1"}, stdin=-1))
    eventually(lambda: min(map(http.paths.count, ("/a", "/b"))) > 1, 120)  # both have retried
    for job in jobs:
        print(file=job.stdin, flush=True)
    digests, ids = zip(*(finish(job)[0].split() for job in jobs), strict=True)
    assert len(set(digests)) == 1 and len(set(ids)) == 3


def raises(*_):
    raise RuntimeError("ours")


@pytest.mark.parametrize("fault", ["exporter", "hook", "bug", "full disk"])
def test_trouble_never_reaches_the_job_or_hides_its_exception(
    start, monkeypatch, warnings_, tmp_path, fault
):
    settings = {
        "exporter": {"exporter": type("Bad", (SpanExporter,), {"export": raises})()},
        "hook": {"hooks": [type("Bad", (st.Hook,), {"after_step": raises})()]},
        "full disk": {"run_dir": tmp_path, "exporter": None},
    }
    if fault == "bug":
        monkeypatch.setattr(TotalsAccumulator, "on_batch", raises)
    start(**settings.get(fault, {}))
    if fault == "full disk":
        (tmp_path / "rank-0.spans.jsonl").unlink()
        (tmp_path / "rank-0.spans.jsonl").symlink_to("/dev/full")
    with pytest.raises(KeyError):
        for number in st.steps(range(5)):
            with st.section("a"):
                {0: 0, 1: 1, 2: 2}[number]
    st.shutdown()
    assert len(warnings_()) == 1
    assert fault == "bug" or loop()["steps"] == 4


@pytest.mark.jobs
def test_a_disk_that_hangs_holds_up_neither_the_summary_nor_the_exit(tmp_path):
    code = """if True:
        import os, sys, otel_steptime as st
        st.setup(run_dir=sys.argv[1])
        os.mkfifo(sys.argv[1] + "/.summary.json.tmp")  # opening it waits for a reader
        with st.section("a"):
            sys.exit(3)
    """
    _, err = python("-c", code, tmp_path, status=3)
    assert "Sections" in err and err.count("disk does not answer") == 1


def test_a_stuck_background_thread_holds_up_neither_the_summary_nor_the_exit(tmp_path):
    code = """if True:
        import sys, threading, time, otel_steptime as st
        from otel_steptime._util.tasks import Task
        st.setup(run_dir=sys.argv[1])
        stuck = threading.Event()
        Task(lambda: (stuck.set(), time.sleep(1000))).wake()
        with st.section("a"):
            stuck.wait()
            sys.exit(3)
    """
    _, err = python("-c", code, tmp_path, status=3)
    assert "Sections" in err and err.count("background thread is stuck") == 1


@pytest.mark.parametrize("close", ["sys.stderr.close()", "os.close(2)", "sys.stderr = None"])
def test_a_closed_stderr_changes_nothing(close):
    code = f"""if True:
        import os, sys, otel_steptime as st
        st.setup(log_every=1)
        {close}
        for _ in st.steps(range(3), tokens=-1): pass
        st.shutdown()
        sys.exit(3)
    """
    python("-c", code, status=3)


def test_memory_is_flat_in_steps_and_under_one_long_section(start):
    def allocations_after(count):
        for _ in st.steps(range(count // 10)):
            spend(run.clock, "a", 0.001)
        for _ in range(count):
            spend(run.clock, "b", 0.001)
        st.summary()
        return sys.getallocatedblocks()

    run = start(exporter=None)
    with st.section("all"):
        before = allocations_after(50_000)
        assert allocations_after(200_000) - before < 10_000


@pytest.mark.jobs
def test_a_killed_job_leaves_a_folder_that_opens(tmp_path):
    code = "import time, otel_steptime as st\nfor _ in st.steps(range(10**6)): time.sleep(0.01)"
    process = launch("-c", code, env={"STEPTIME_RUN_DIR": str(tmp_path)})
    summary = tmp_path / "summary.json"

    def steps_in(saved):
        return saved["loops"].get("train", {}).get("steps", 0)

    try:
        eventually(lambda: summary.exists() and steps_in(json.loads(summary.read_text())) > 20)
    finally:
        os.kill(process.pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    out, _ = python("-m", "otel_steptime", "report", tmp_path)
    assert "Loop train" in out and "in a snapshot from" in out


@pytest.mark.parametrize("how", [(), ("-m", "otel_steptime", "run")], ids=["python", "run"])
@pytest.mark.jobs
def test_iterators_and_generators_that_the_job_leaves_unfinished_are_silent(tmp_path, how):
    (tmp_path / "job.py").write_text("""if True:
        import torch, otel_steptime as st
        def with_a_section():
            with st.section("open"):
                yield
        @st.section("decorated")
        def decorated():
            yield
        loader = torch.utils.data.DataLoader(range(9))
        torch.optim.SGD([torch.ones(1)]).step()
        kept = [decorated(), loader, with_a_section(), st.steps(loader), st.fetches(loader)]
        kept = [iter(each) for each in kept]
        for each in kept:
            next(each)
    """)
    _, err = python(*how, "job.py", cwd=tmp_path)
    assert "Sections" in err and "Traceback" not in err
