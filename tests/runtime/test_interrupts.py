"""An exception from the job's signal handler reaches the job, wherever it lands."""

import contextlib
import ctypes
import functools
import gc
import itertools
import signal
import sys
import weakref

import pytest
import torch
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from torch.utils.data import DataLoader

import otel_steptime as st
from otel_steptime import testing
from otel_steptime.aggregate import loop_accumulator, totals_accumulator
from otel_steptime.record.active import active
from otel_steptime.report.summary import summarize
from tests.support import loop, python, rows, spend

raise_later = functools.partial(ctypes.pythonapi.PyErr_SetInterruptEx, int(signal.SIGUSR1))


class Preempted(TimeoutError):  # noqa: N818
    pass


@contextlib.contextmanager
def handled_by(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def preempt(*_):
    raise Preempted


class Late:
    """`Late() @ None` leaves a signal pending, with no chance to handle it before the next call."""

    __matmul__ = staticmethod(functools.partial(next, iter(raise_later, None)))


def at_every_point(job, around=contextlib.nullcontext):
    """Runs `job` again and again, with a signal one call later each time. Returns how often."""
    late = Late()
    for point in itertools.count():
        points = itertools.count()

        def profile(frame, event, argument, points=points, point=point):
            ours = frame.f_globals["__name__"].startswith("otel_steptime")
            lands = event in ("call", "c_return") and ours and not in_a_finalizer(frame)
            if lands and next(points) == point:
                sys.setprofile(None)
                late @ None

        gc.disable()
        try:
            with around(), handled_by(preempt):
                sys.setprofile(profile)
                job()
                sys.setprofile(None)
        except Preempted as error:
            assert around is contextlib.nullcontext or not active.recorder.open, point
            raised = weakref.ref(error)
        else:
            assert next(points) <= point, f"the exception at point {point} was swallowed"
            return point
        finally:
            gc.enable()
        # In a cycle it would keep the job's frames, and so its loader's workers and its tensors.
        assert raised() is None, f"the exception at point {point} is still held"


def in_a_finalizer(frame):
    """Python itself drops what is raised in one, and in a generator that it is closing."""
    while frame and frame.f_code.co_name not in ("__del__", "<genexpr>", "open_steps", "ancestors"):
        frame = frame.f_back
    return frame is not None


def by_hand():
    with st.step(samples=torch.tensor(4), attributes={"a": 1}), st.section("forward"):
        pass


def in_a_loop():
    for _ in st.steps([torch.ones(2)] * 2, tokens=len):
        with st.section("forward"):
            pass


@pytest.mark.parametrize("job", [by_hand, in_a_loop])
@pytest.mark.parametrize("settings", [{}, {"hooks": [st.Hook()]}], ids=["batched", "each step"])
def test_no_step_stays_open_beyond_its_parent(start, job, settings):
    start(**settings)
    for _ in range(210):  # past the first steps' extra work
        job()
    assert at_every_point(job, around=lambda: st.section("epoch")) > 30
    st.shutdown()
    paths = {path.removeprefix("epoch/") for path in rows()}
    assert paths <= {"epoch", "train", "train/data", "train/forward"}


def test_the_instrumentation_goes_on(run):
    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def train(steps=1):
        for batch in DataLoader(torch.ones(steps, 2)):
            net(batch).sum().backward()
            optimizer.step()

    with st.instrument():
        train(210)
        assert at_every_point(lambda: (train(), st.step_info())) > 100
        train(2)
        before = loop()["steps"], rows()["train/forward"]["count"]
        train(5)
        assert (loop()["steps"], rows()["train/forward"]["count"]) == tuple(n + 5 for n in before)


def test_the_loader_is_left_as_it_was(run):
    kinds, loader = torch.utils.data.dataloader._DatasetKind, DataLoader(torch.ones(1, 2))
    create = kinds.create_fetcher

    def one_epoch():
        assert loader.worker_init_fn is None and kinds.create_fetcher is create
        for _ in st.steps(loader):
            pass

    assert at_every_point(one_epoch, around=lambda: st.section("epoch")) > 30


def test_an_interrupted_aggregation_loses_its_own_batch_at_most(start):
    start(exporter=None)
    rounds = itertools.count()

    def job():
        with uninterrupted():
            for _ in range(5):
                with st.section("a"):
                    pass
            next(rounds)
        st.step_info()

    interruptions = at_every_point(job)
    counted = rows()["a"]["count"]
    assert 0 <= 5 * next(rounds) - counted <= 5 * interruptions
    job()
    assert rows()["a"]["count"] == counted + 5
    assert "a few steps may be left out" in " ".join(st.summary().run.notes)


@contextlib.contextmanager
def uninterrupted():
    """No signal of `at_every_point` lands in here."""
    profile = sys.getprofile()
    sys.setprofile(None)
    yield
    sys.setprofile(profile)


def test_work_that_is_done_once_or_rarely_may_be_interrupted_too(monkeypatch):
    # Make even this short job sort its durations into buckets.
    monkeypatch.setattr(totals_accumulator, "_SETTLE_EVERY", 4)

    def train(clock, steps):
        for _ in st.steps(range(steps), tokens=5):
            spend(clock, "forward", 1)
            spend(clock, "checkpoint", 2, pause=True)

    def job():
        with contextlib.ExitStack() as stack:
            with uninterrupted():
                run = stack.enter_context(testing.capture(warmup_steps=1, exporter=None))
                monkeypatch.setattr(active.recorder, "between_steps", lambda *_: None)
                train(run.clock, 3)
            try:
                st.step_info()  # the run's first aggregation
            finally:
                with uninterrupted():
                    train(run.clock, 3)
                    forward, steps = rows()["train/forward"], loop()["steps"]
                    stack.close()
                assert 3 <= forward["count"] <= 6 and 3 <= steps <= 6
                assert (forward["total_s"], forward["p50_s"]) == (forward["count"], 1)

    assert at_every_point(job) > 300


@pytest.mark.parametrize("steps_before", [1, 4], ids=["in the warm-up", "later"])
def test_an_interrupted_batch_is_counted_whole_or_not_at_all(monkeypatch, steps_before):
    # Make even this short job sort its durations into buckets, and merge its history.
    monkeypatch.setattr(totals_accumulator, "_SETTLE_EVERY", 4)
    monkeypatch.setattr(totals_accumulator, "_WORTH_SETTLING", 1)
    monkeypatch.setattr(loop_accumulator, "MAX_BUCKETS", 4)
    outcomes = []

    def train(clock, steps):
        for _ in st.steps(DataLoader(range(steps)), tokens=5):
            spend(clock, "forward", 1)
            spend(clock, "backward", 3)
            spend(clock, "checkpoint", 2, pause=True)

    def figures():
        totals = active.recorder.owner.processor.totals(0, 0)
        for each in totals.loops:
            each.slowest, each.sample = [], []  # these are examples, and add up to nothing
        summary = summarize(totals).to_dict()
        rows = [(row["path"], row["count"], row["total_s"]) for row in summary["sections"]]
        return [row for row in rows if row[1]], summary["loops"]

    def job():
        with contextlib.ExitStack() as stack:
            with uninterrupted():
                run = stack.enter_context(testing.capture(warmup_steps=2, exporter=None))
                monkeypatch.setattr(active.recorder, "between_steps", lambda *_: None)
                train(run.clock, steps_before)
                st.step_info()
                before = figures()
                train(run.clock, 4)
            try:
                active.recorder.owner.aggregate()
            finally:
                with uninterrupted():
                    assert not active.recorder.owner.reader._lock._is_owned()
                    info = st.step_info() if active.recorder.owner.reader.lost_records else {}
                    outcomes.append((before, figures(), info.get("tokens_per_s", 1.25)))
                    stack.close()

    assert at_every_point(job) > 300
    none, whole, _ = outcomes[-1]
    assert whole[1]["train"]["steps"] == steps_before + 4
    assert all(after in (none, whole) and rate == 1.25 for _, after, rate in outcomes)


def test_a_second_signal_may_interrupt_the_roll_back(monkeypatch):
    def train(clock, steps):
        for _ in st.steps(range(steps), tokens=5):
            spend(clock, "forward", 1)

    def first_signal(*_):
        sys.setprofile(second_signal.pop())
        raise KeyboardInterrupt

    def job():
        with contextlib.ExitStack() as stack:
            second_signal.append(sys.getprofile())
            with uninterrupted():
                run = stack.enter_context(testing.capture(exporter=None))
                monkeypatch.setattr(active.recorder, "between_steps", lambda *_: None)
                train(run.clock, 2)
                before = rows(), loop()
                train(run.clock, 3)
                patch = stack.enter_context(monkeypatch.context())
                patch.setattr(loop_accumulator.LoopAccumulator, "_add_times", first_signal)
            try:
                sys.setprofile(None)
                with contextlib.suppress(KeyboardInterrupt):
                    active.recorder.owner.aggregate()
            finally:
                with uninterrupted():
                    assert loop() == before[1]
                    assert rows()["train/forward"]["count"] == before[0]["train/forward"]["count"]
                    stack.close()

    second_signal = []
    assert at_every_point(job) > 30


def test_an_interrupted_aggregation_exports_only_what_it_has_counted(monkeypatch):
    def job():
        with contextlib.ExitStack() as stack:
            with uninterrupted():
                provider, second = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
                provider.add_span_processor(SimpleSpanProcessor(second))
                run = stack.enter_context(testing.capture(tracer_provider=provider))
                monkeypatch.setattr(active.recorder, "between_steps", lambda *_: None)
                for _ in st.steps(range(3)):
                    spend(run.clock, "forward", 1)
            try:
                active.recorder.owner.aggregate()
            finally:
                with uninterrupted():
                    stack.close()
                summary = run.summary().to_dict()
                counted = sum(row["count"] for row in summary["sections"])
                export = summary["export"]
                assert export["sent"] + export["not_traced"] == counted
                assert export["sent"] == len(run.spans) == len(second.get_finished_spans())
                traces = {f"{span.context.trace_id:032x}" for span in run.spans}
                for each in summary["loops"].values():
                    assert {step["trace_id"] for step in each["slowest"]} <= {None, *traces}

    assert at_every_point(job) > 300


def test_a_signal_that_is_pending_at_the_end_of_a_section(run):
    late = Late()
    with handled_by(preempt), pytest.raises(Preempted), st.step(), st.section("forward"):
        late @ None
    assert trace.get_current_span() is trace.INVALID_SPAN and loop()["steps"] == 1


def test_a_signal_that_comes_during_a_garbage_collection(start):
    start(clock=None)
    while gc.collect():  # other tests' garbage has finalizers, in which Python drops an exception
        pass
    cycle = type("Cycle", (), {"__del__": raise_later})()
    cycle.itself = cycle
    with handled_by(preempt), pytest.raises(Preempted):
        del cycle
        gc.collect()
        gc.collect()


def forgets_its_arguments(number, frame):
    del number, frame
    raise Preempted


def removes_itself(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise Preempted


@pytest.mark.parametrize(
    "handler", [preempt, forgets_its_arguments, functools.partial(preempt, 1), removes_itself]
)
def test_it_is_told_from_a_hooks_own_error(start, handler):
    class Signalled(st.Hook):
        def after_step(self, step):
            signal.raise_signal(signal.SIGUSR1)

    run = start(hooks=[Signalled()])
    with handled_by(handler), pytest.raises(Preempted), st.step():
        spend(run.clock, "forward", 1)
    assert loop()["steps"] == 1


def test_a_hooks_error_is_no_signal_though_it_shares_code_with_a_handler(start, warnings_):
    def save(*_):
        raise OSError("the disk is full")

    class Saves(st.Hook):
        def after_step(self, step):
            st.section("log")(save)()

    for handler in (save, st.section("checkpoint")(print)):
        start(hooks=[Saves()])
        with handled_by(handler):
            list(st.steps(range(3)))
        assert loop()["steps"] == 3
    assert ["the disk is full" in each for each in warnings_()] == [True, True]


@pytest.mark.jobs
def test_real_timer_signals_in_a_tight_loop():
    code = """if True:
        import signal, otel_steptime as st
        from opentelemetry import trace
        def handler(*_):
            raise TimeoutError
        st.setup(print_summary=False, handle_signals=False)
        signal.signal(signal.SIGALRM, handler)
        for round in range(300):
            try:
                with st.section("epoch"):
                    signal.setitimer(signal.ITIMER_REAL, 0.001 + round * 1e-5)
                    for _ in range(10**6):
                        with st.step(), st.section("forward"):
                            pass
                raise SystemExit("swallowed")
            except TimeoutError:
                assert trace.get_current_span() is trace.INVALID_SPAN
        print([row["path"][1:] for row in st.summary().to_dict()["sections"]])
    """
    assert python("-c", code) == ("[[], ['train'], ['train', 'forward']]\n", "")
