"""Each check on how PyTorch is used finds its mistake, and leaves the mended job in peace."""

import time
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import otel_steptime as st
from otel_steptime.report.text import render
from tests.support import findings

both_ways = pytest.mark.parametrize("is_mended", [False, True], ids=["mistake", "mended"])


@pytest.fixture
def run(start):
    run = start(detail="auto", warmup_steps=10)
    with st.instrument():
        yield run


class Timed(nn.Module):
    """Takes 20 ms forward and 40 ms backward on the fake clock."""

    def __init__(self, clock, body, forward=lambda body, batch: body(batch)):
        super().__init__()
        self.clock, self.body, self.call = clock, body, forward

    def forward(self, batch):
        self.clock.advance(0.02)
        output = self.call(self.body, batch)
        if output.requires_grad:
            output.register_hook(lambda _: self.clock.advance(0.04))
        return output


def train(model, batch, optimizer=None, steps=30):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(steps):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def finding_on(cause):
    return next((each for each in findings() if each.get("cause") == cause), None)


@both_ways
def test_an_optimizer_that_is_not_fused(run, is_mended):
    model = Timed(run.clock, nn.Linear(2, 2))
    optimizer = torch.optim.AdamW(model.parameters(), fused=is_mended)
    optimizer.register_step_post_hook(lambda *_: run.clock.advance(0.06))
    train(model, torch.ones(4, 2), optimizer)
    finding = finding_on("unfused_optimizer")
    assert (finding is None) == is_mended
    if finding:
        assert (finding["kind"], finding["experiment"]) == ("mistake", "fused_optimizer")
        assert "`AdamW(..., fused=True)`" in finding["advice"]
        assert finding["message"] == " ".join(finding[x] for x in ("title", "evidence", "advice"))


@both_ways
def test_weights_in_float64(run, is_mended):
    dtype = torch.float32 if is_mended else torch.float64
    train(Timed(run.clock, nn.Linear(2, 2, dtype=dtype)), torch.ones(4, 2, dtype=dtype))
    assert (finding_on("float64") is None) == is_mended


@both_ways
def test_gradients_that_nothing_uses(run, is_mended):
    model = Timed(
        run.clock, nn.Sequential(nn.Linear(2, 200), nn.Linear(200, 200), nn.Linear(200, 1))
    )
    model.body[:2].requires_grad_(not is_mended)
    train(model, torch.ones(4, 2), torch.optim.SGD(model.body[2].parameters(), 1e-4))
    assert (finding_on("unused_gradients") is None) == is_mended


@both_ways
def test_recomputation_with_memory_to_spare(start, is_mended):
    def forward(body, batch):
        return body(batch) if is_mended else checkpoint(body, batch, use_reentrant=False)

    start(clock=None, detail="auto", warmup_steps=10, exporter=None)  # memory needs a real clock
    with st.instrument():
        train(
            Timed(SimpleNamespace(advance=time.sleep), nn.Linear(2, 2), forward), torch.ones(4, 2)
        )
    assert (finding_on("recomputation") is None) == is_mended


@both_ways
def test_attention_that_is_written_out(run, is_mended):
    def forward(body, batch):
        x = body(batch)
        return F.scaled_dot_product_attention(x, x, x) if is_mended else (x @ x.mT).softmax(-1) @ x

    train(Timed(run.clock, nn.Linear(8, 8), forward), torch.ones(4, 2, 512, 8), steps=16)
    assert (finding_on("unfused_attention") is None) == is_mended


@both_ways
def test_a_validation_that_builds_graphs(run, is_mended):
    model = Timed(run.clock, nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    batches, held_out = (DataLoader(torch.ones(80, 2), 4) for _ in range(2))
    for _ in range(3):
        for batch in batches:
            model.train()(batch).sum().backward()
            optimizer.step()
        with torch.set_grad_enabled(not is_mended):
            for batch in held_out:
                model.eval()(batch)
    assert (finding_on("validation_graphs") is None) == is_mended


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_start_in_each_short_epoch(start, persistent):
    start(clock=None, warmup_steps=2, exporter=None)
    loader = DataLoader(range(4), num_workers=2, persistent_workers=persistent)
    for _ in range(6):
        list(st.steps(loader))
    advice = [each["advice"] for each in findings() if each["experiment"] == "persistent_workers"]
    assert ["set_epoch" in each for each in advice] == ([] if persistent else [True])


def test_a_measured_wait_for_restarting_workers_keeps_its_gain(start):
    start(clock=None, warmup_steps=2, exporter=None)
    loader = DataLoader(range(20), num_workers=2, worker_init_fn=lambda _: time.sleep(0.2))
    for _ in range(5):
        list(st.steps(loader))
    (finding,) = (each for each in findings() if each["experiment"] == "persistent_workers")
    assert finding["saves_share"] > 0


def test_operators_are_profiled_with_their_layers_and_the_weights_stay_the_same(start):
    def weights_after_training(detail):
        torch.manual_seed(0)
        start(clock=None, detail=detail, warmup_steps=3, exporter=None)
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        with st.instrument():
            train(model, torch.ones(4, 8), steps=12)
        st.shutdown()
        return model[0].weight

    plain = weights_after_training("auto")
    assert st.summary().to_dict()["operators"] == []
    assert torch.equal(weights_after_training("operators"), plain)
    rows = st.summary().to_dict()["operators"]
    tanh = {row["name"]: (row["layer"], row["calls"]) for row in rows if "tanh" in row["name"]}
    assert tanh == {"aten::tanh": ("1", 1), "aten::tanh_backward": ("1", 1)}
    assert sum(row["share"] for row in rows) == approx(0.5, abs=0.5)
    assert "Operators" in render(st.summary())


@both_ways
def test_a_packed_sequence_on_a_cpu(run, is_mended):
    def forward(body, batch):
        packed = nn.utils.rnn.pack_padded_sequence(batch, [5, 4, 3, 2])
        return body(batch if is_mended else packed)[1][0]

    class SlowLSTM(nn.LSTM):
        def forward(self, batch):
            output, (hidden, cell) = super().forward(batch)
            hidden = hidden.clone()
            hidden.grad_fn.register_hook(lambda *_: run.clock.advance(0.5))
            return output, (hidden, cell)

    train(Timed(run.clock, SlowLSTM(3, 3), forward), torch.ones(5, 4, 3))
    assert ("packed_sequence" in [each.get("cause") for each in findings()]) != is_mended


@both_ways
def test_an_output_layer_that_scores_every_position(run, is_mended):
    head = nn.Linear(4, 4096)
    head.register_forward_hook(lambda *_: run.clock.advance(0.2))
    model = Timed(run.clock, head, lambda body, batch: body(batch[:, 0] if is_mended else batch))
    train(model, torch.ones(2, 8, 4))
    assert ("wide_output" in [each.get("cause") for each in findings()]) != is_mended
