"""Steps are inferred with lookahead, and exist while they run."""

import random
import signal

import pytest
import torch
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from torch.utils.data import DataLoader

import otel_steptime as st
from otel_steptime.auto.facts import Fact, Kind
from otel_steptime.auto.inference import RoleFinder, find_roles
from otel_steptime.auto.roles import Memory
from tests.support import eventually, finish, launch, loop, script


def random_facts(rng):
    """Epochs of a GAN with accumulation, and validation of a random style in between."""
    passes = iter(range(10, 10_000))
    for _ in range(4):
        own = {"source": 1, "pass_id": next(passes)}
        for index in range(6):
            yield Fact(Kind.FETCH, size=4, first=not index, origin="the loader", **own)
            yield from (Fact(Kind.FORWARD), Fact(Kind.BACKWARD))
            if index % 2:
                yield from (Fact(Kind.UPDATE, source=key) for key in (1, 2))
            if index % 2 and rng.random() < 0.4:
                held_out, gradients = {"source": 2, "pass_id": next(passes)}, rng.random() < 0.5
                for batch in range(3):
                    yield Fact(Kind.FETCH, gradients, 2, first=not batch, **held_out)
                    yield Fact(Kind.FORWARD, gradients)
                yield Fact(Kind.PASS_ENDED, ran_out=rng.random() < 0.5, **held_out)
        yield Fact(Kind.PASS_ENDED, ran_out=True, **own)
    yield Fact(Kind.END)


@pytest.mark.parametrize("seed", range(10))
def test_roles_are_the_same_however_the_facts_are_cut_into_batches(seed):
    rng, untouched = random.Random(seed), Memory()
    facts = list(random_facts(rng))
    whole, _ = find_roles(facts, untouched)
    assert untouched == Memory() and len(whole) == len(facts)
    assert sum(role.ends_train for role in whole) == 12
    assert sum(role.samples or 0 for role in whole if role.loop == "train") == 96
    roles, memory, seen = [], Memory(), 0
    while seen < len(facts):
        seen += rng.randrange(1, 5)
        more, memory = find_roles(facts[len(roles) : seen], memory)
        roles += more
    assert roles == whole


def test_a_kept_answer_serves_only_the_same_facts_and_memory():
    def steps(size):
        fetch = Fact(Kind.FETCH, size=size, origin="the loader")
        return [fetch, Fact(Kind.FORWARD), Fact(Kind.BACKWARD), Fact(Kind.UPDATE, source=1)] * 8

    finder, memory, answers = RoleFinder(), Memory(), []
    for facts in [steps(4)] * 4 + [steps(2), steps(2)[:-1], steps(2)[:-1], steps(4)]:
        expected = find_roles(facts, memory)
        answers.append(finder.find(list(facts), memory, hurry=False, force=False))
        assert answers[-1] == expected
        memory = expected[1]
    assert answers[3] is answers[2]


@pytest.fixture
def train(start):
    def train(each_step, **settings):
        run, net = start(**settings), torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        with st.instrument():
            for index, batch in enumerate(DataLoader(torch.ones(12, 2), 4)):
                net(batch).sum().backward()
                run.clock.advance(1)
                each_step(run, index)
                optimizer.step()
        st.shutdown()
        return [span for span in run.spans if span.name == "train"]

    return train


def test_other_libraries_spans_and_attributes_go_to_the_running_step(train):
    tracer, queries = TracerProvider().get_tracer("library"), []

    def each_step(run, index):
        trace.get_current_span().set_attribute("index", index)
        with tracer.start_as_current_span("query") as query:
            queries.append(query)

    steps = train(each_step)
    assert [step.attributes["index"] for step in steps] == [0, 1, 2]
    assert [(q.parent.trace_id, q.parent.span_id) for q in queries] == [
        (step.context.trace_id, step.context.span_id) for step in steps
    ]


def test_a_section_knows_the_trace_of_its_inferred_step(train):
    contexts = []

    def each_step(run, index):
        with st.section("log") as section:
            contexts.append(section.get_span_context())

    assert [step.context.trace_id for step in train(each_step)] == [c.trace_id for c in contexts]


@pytest.mark.parametrize("stuck_in", [0, 2])
def test_the_hang_watch_sees_an_inferred_step(train, capsys, stuck_in):
    def each_step(run, index):
        if index == stuck_in:
            with st.section("all_reduce"):
                run.clock.advance(60)
                eventually(lambda: any(span.name == "stall" for span in run.spans))

    train(each_step, stall_after=30)
    err = capsys.readouterr().err
    assert f"step {stuck_in} of train has been open for 61.00 s" in err
    assert "train/all_reduce" in err


def test_a_hook_gets_each_step_before_the_next_one_trains(train):
    delivered, known = [], []

    class Hook(st.Hook):
        def after_step(self, step):
            delivered.append(step.number)

    train(lambda run, index: known.append(list(delivered)), hooks=[Hook()])
    assert known == [[], [0], [0, 1]] and delivered == [0, 1, 2]


def test_a_teacher_on_a_loader_of_its_own_is_part_of_training(run):
    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with st.instrument():
        labelled = iter(DataLoader(torch.ones(6, 2), 2))
        for unlabelled in DataLoader(torch.ones(12, 2), 4):
            with torch.no_grad():
                net(unlabelled)
            net(torch.cat([next(labelled), unlabelled])).sum().backward()
            run.clock.advance(1)
            optimizer.step()
    assert list(st.summary().to_dict()["loops"]) == ["train"]
    assert (loop()["steps"], loop()["throughput"]["samples"]["mean"]) == (3, 6)


def test_sigterm_names_the_inferred_step(tmp_path):
    code = """
        import time, torch, otel_steptime as st
        st.instrument()
        class Net(torch.nn.Linear):
            def forward(self, x):
                if number == 2:
                    print("ready", flush=True)
                    while True: time.sleep(0.01)
                return super().forward(x)
        net = Net(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for number in range(3):
            net(torch.ones(4, 2)).sum().backward()
            optimizer.step()
    """
    job = launch(script(tmp_path, code))
    job.stdout.readline()
    job.terminate()
    assert "SIGTERM in train/forward, step 2" in finish(job, -signal.SIGTERM)[1]
