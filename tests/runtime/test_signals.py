"""Fatal signals, sent in the ways that schedulers and terminals send them."""

import json
import os
import signal
import time

import pytest

from tests.support import finish, launch, python, script

PROMPT_S = 10


def started(tmp_path, code, **options):
    process = launch(script(tmp_path, code), start_new_session=True, cwd=tmp_path, **options)
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    return process


LOOP = """
    import ctypes, faulthandler, os, signal, threading, time
    import otel_steptime as st
    {before}
    st.setup()
    {after}
    for number in st.steps(range(10**6)):
        time.sleep(0.005)
        if number == 3:
            print("ready", flush=True)
            time.sleep(0.3)  # so that the signal comes inside a step
"""


def looping(tmp_path, before="", after="", **options):
    return started(tmp_path, LOOP.format(before=before, after=after), **options)


def test_a_closed_terminal_keeps_the_report(tmp_path):
    process = looping(tmp_path, "signal.signal(signal.SIGHUP, signal.SIG_DFL)")
    process.send_signal(signal.SIGHUP)
    assert "Stopped by SIGHUP in train" in finish(process, -signal.SIGHUP, PROMPT_S)[1]


def test_a_job_under_nohup_ignores_a_hang_up(tmp_path):
    process = looping(tmp_path, "signal.signal(signal.SIGHUP, signal.SIG_IGN)")
    process.send_signal(signal.SIGHUP)
    time.sleep(0.5)
    process.terminate()
    assert "Stopped by SIGTERM" in finish(process, -signal.SIGTERM, PROMPT_S)[1]


def test_a_signal_that_lands_on_a_native_thread_kills(tmp_path):
    start = "c.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.pause, None)"
    native = f"c = ctypes.CDLL(None); {start}"
    only_that_thread = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])"
    process = looping(tmp_path, native, only_that_thread)
    for sent in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):
        process.send_signal(sent)
    assert "Stopped by SIGTERM" in finish(process, -signal.SIGTERM, PROMPT_S)[1]


def test_closing_every_descriptor_changes_nothing(tmp_path):
    process = looping(tmp_path, after="os.closerange(3, 1024)")
    process.terminate()
    assert "Stopped by SIGTERM" in finish(process, -signal.SIGTERM, PROMPT_S)[1]


def test_a_second_signal_does_not_cost_the_report(tmp_path):
    process = looping(tmp_path)
    for _ in range(5):
        process.terminate()
        time.sleep(0.01)
    assert "Stopped by SIGTERM" in finish(process, -signal.SIGTERM, PROMPT_S)[1]


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_jobs_faulthandler_dumps_and_kills_also_in_a_forked_child(tmp_path, when):
    register = "faulthandler.register(signal.SIGTERM, chain=True)"
    fork = (
        "pid = os.fork(); pid or time.sleep(30); time.sleep(0.2); os.kill(pid, 15); "
        "assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -15"
    )
    before, after = (register, fork) if when == "before" else ("", f"{register}; {fork}")
    process = looping(tmp_path, before, after)
    process.terminate()
    assert finish(process, -signal.SIGTERM, PROMPT_S)[1].count("most recent call first") >= 2


@pytest.mark.jobs
def test_a_job_that_waits_for_the_signal_gets_it(tmp_path, receiver):
    code = """
        import signal, time
        import otel_steptime as st
        st.setup(run_dir="run", stall_after=60)
        with st.section("load"):
            pass
        while not st.summary().to_dict()["export"]["sent"]:  # every thread of ours is running
            time.sleep(0.02)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("ready", flush=True)
        time.sleep(1)
        print(int(signal.sigwait([signal.SIGTERM])))
    """
    process = started(tmp_path, code, env=receiver.env | {"OTEL_BSP_SCHEDULE_DELAY": "20"})
    process.terminate()
    assert finish(process, 0, PROMPT_S)[0] == "15\n"


@pytest.mark.parametrize("waits_in", ["forward", "data"])
@pytest.mark.jobs
def test_a_signal_to_the_group_of_a_job_with_workers_loses_nothing(tmp_path, http, waits_in):
    code = f"""
        import time, torch
        import otel_steptime as st
        def collate(rows):
            time.sleep(0.02 * ({waits_in!r} == "data"))
        st.setup(run_dir="run")
        loader = torch.utils.data.DataLoader(range(10**6), num_workers=2, collate_fn=collate)
        try:
            for number, _ in enumerate(st.steps(loader)):
                with st.section("forward"):
                    time.sleep(0.02 * ({waits_in!r} == "forward"))
                if number == 20:
                    print("ready", flush=True)
        finally:
            print("cleaned up", flush=True)
    """
    process = started(tmp_path, code, env=http.env)
    time.sleep(0.05)
    os.killpg(process.pid, signal.SIGTERM)
    _, err = finish(process, -signal.SIGTERM, PROMPT_S)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert "Loop train" in err and summary["run"]["finished"]
    ended = sum(row["count"] for row in summary["sections"])
    of_workers = [s for s in http.spans if "steptime.worker" in {a.key for a in s.attributes}]
    assert summary["export"]["sent"] == len(http.spans) == ended + len(of_workers) and ended > 60


CLEANS_UP = """
    import multiprocessing, subprocess, threading, time, torch
    import otel_steptime as st
    def train():
        try:
            for number in st.steps(range(10**6)):
                if number == 3:
                    {wait}
        finally:
            open("last.pt", "wb")
    def ready(then):
        print("ready", flush=True)
        return then
    def serve(pipe):
        store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        pipe.send(store.port), time.sleep(60)
    def store_of_a_child():
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=serve, args=(theirs,)).start()
        store = torch.distributed.TCPStore("127.0.0.1", ours.recv())
        time.sleep(1)
        return store
    def loader():
        next(batches := iter(torch.utils.data.DataLoader(range(9), num_workers=1)))
        return batches
    {start}
"""
IN_A_THREAD = "list(st.steps([1])); threading.Thread(target=train).start(); time.sleep(60)"
FOR_A_CHILD = "ready(subprocess.Popen(['sleep', '60'])).wait()"


@pytest.mark.parametrize(
    ("wait", "start", "reports"),
    [
        ("batches = ready(loader()); time.sleep(60)", "train()", True),
        (FOR_A_CHILD, "train()", None),  # that depends on whether the child is dead yet
        ("ready(store_of_a_child()).get('never')", "train()", False),
        (f"time.sleep(1); {FOR_A_CHILD}", IN_A_THREAD, False),
    ],
    ids=["a loader's worker", "a program", "in a native call", "on another thread"],
)
@pytest.mark.jobs
def test_a_job_does_not_clean_up_after_a_child_that_the_same_signal_killed(
    tmp_path, wait, start, reports
):
    (tmp_path / "last.pt").write_text("a good checkpoint")
    process = started(tmp_path, CLEANS_UP.format(wait=wait, start=start))
    os.killpg(process.pid, signal.SIGTERM)
    _, err = finish(process, -signal.SIGTERM, PROMPT_S)
    assert (tmp_path / "last.pt").read_bytes() == b"a good checkpoint"
    assert "Traceback" not in err and reports in (None, "Stopped by SIGTERM" in err)


@pytest.mark.parametrize(
    ("handler", "status"),
    [
        ("before(*arguments) if callable(before) else os._exit(3)", 3),
        ("signal.signal(15, before), time.sleep(1), os._exit(4)", 4),
        ("signal.signal(15, before), os.kill(os.getpid(), 15)", -signal.SIGTERM),
    ],
    ids=["chains", "restores and goes on", "restores and dies"],
)
def test_a_handler_that_replaces_ours_finds_the_default_before_it(tmp_path, handler, status):
    after = f"list(st.steps([1])); before = signal.signal(15, lambda *arguments: ({handler}))"
    process = looping(tmp_path, after=f"{after}; assert before is signal.SIG_DFL")
    process.terminate()
    assert finish(process, status, PROMPT_S) == ("", "")


def test_a_child_that_is_terminated_as_it_is_forked_dies():
    code = """if True:
        import os, time, otel_steptime as st
        for _ in st.steps(range(100)):
            child = os.fork() or time.sleep(60)
            os.kill(child, 15)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -15
    """
    assert finish(launch("-c", code), timeout=30)[1].count("Sections") == 1


def test_a_signal_in_the_middle_of_an_aggregation_keeps_the_report():
    code = """if True:
        import os, threading, otel_steptime as st
        from otel_steptime.aggregate.totals_accumulator import TotalsAccumulator
        on_batch = TotalsAccumulator.on_batch
        def signalled(accumulator, batch):
            if number == 5 and threading.get_ident() == threading.main_thread().ident:
                TotalsAccumulator.on_batch = on_batch
                os.kill(os.getpid(), 15)
            on_batch(accumulator, batch)
        TotalsAccumulator.on_batch, number = signalled, 0
        for number in st.steps(range(9)):
            st.summary()
            print(number, end="", flush=True)
    """
    out, err = python("-c", code, status=-signal.SIGTERM)
    assert out == "01234" and "Stopped by SIGTERM in train, step 5." in err


@pytest.mark.jobs
def test_a_signal_in_compiled_code_keeps_the_report(tmp_path):
    code = """
        import os, time, torch, otel_steptime as st
        @torch.compile(backend="eager")
        def step(x, number):
            x = x + 1
            os.kill(os.getpid(), number)
            return x + 1
        for number in st.steps([0, 0, 15]):
            step(torch.ones(1), number)
    """
    assert "Stopped by SIGTERM" in python(script(tmp_path, code), status=-signal.SIGTERM)[1]


@pytest.mark.jobs
def test_a_worker_that_dies_alone_raises_as_it_does_without_us(tmp_path):
    code = """
        import multiprocessing, time, traceback, torch
        import otel_steptime as st
        st.setup(print_summary=False)
        batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
        try:
            multiprocessing.active_children()[0].kill()
            time.sleep(60)
        except RuntimeError as error:
            print(*(frame.filename for frame in traceback.extract_tb(error.__traceback__)))
    """
    files = python(script(tmp_path, code))[0].split()
    assert files[-1].endswith("signal_handling.py")


def test_the_handlers_are_the_default_again_after_shutdown():
    code = """if True:
        import ctypes, otel_steptime as st
        handler = lambda: bool(ctypes.pythonapi.PyOS_getsig(15))
        with st.setup(print_summary=False):
            list(st.steps([1]))
            print(handler())
        print(handler())
    """
    assert python("-c", code)[0].split() == ["True", "False"]


def test_a_signal_while_stderr_is_caught_in_memory_keeps_the_report(tmp_path):
    """torch.distributed does that to format a traceback, just when torchrun sends its signal."""
    process = looping(tmp_path, "import io, sys", "sys.stderr = io.StringIO()")
    process.terminate()
    assert "Stopped by SIGTERM" in finish(process, -signal.SIGTERM, PROMPT_S)[1]
