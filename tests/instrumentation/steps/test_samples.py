"""A sample counts once, however it is chunked, packed, fetched or evaluated again."""

import pytest
import torch
from torch import nn

from tests.support import findings, loop
from tests.support.scripts import figures, loader, ones


@pytest.mark.parametrize("chunk", [1200, 600, 300, 100])
def test_an_input_that_goes_through_the_model_in_chunks(run, chunk):
    net = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(12):
        torch.cat([net(part) for part in ones(1200).split(chunk)]).mean().backward()
        run.clock.advance(1)
        optimizer.step()
    assert figures() == (12, 1, 1200, 1200)


@pytest.mark.parametrize("fetches", [False, True])
def test_a_closure_that_is_evaluated_again(run, fetches):
    net, data = nn.Linear(2, 1), torch.randn(4, 2)
    optimizer = torch.optim.LBFGS(net.parameters(), lr=0.01, max_iter=5)

    def closure():
        optimizer.zero_grad()
        loss = net(batch).square().mean()
        loss.backward()
        return loss

    for batch in loader(12) if fetches else [data] * 12:  # noqa: B007
        optimizer.step(closure)
        run.clock.advance(1)
    assert figures() == (12, 1, 4, 4)


@pytest.mark.parametrize("fetches", [False, True])
def test_two_backward_passes_over_one_batch_as_in_sharpness_aware_minimization(net, fetches):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for batch in loader(12) if fetches else [ones(4) for _ in range(12)]:
        for _ in range(2):
            optimizer.zero_grad()
            net(batch).sum().backward()
        optimizer.step()
    assert figures() == (12, 2, 2, 2)


def test_a_mask_over_audio_frames_gives_no_tokens_and_no_advice_on_padding(run):
    class Speech(nn.Module):
        def __init__(self):
            super().__init__()
            self.text = nn.Embedding(5, 2)

        def forward(self, input_features, attention_mask, labels):
            run.clock.advance(1)
            return self.text(labels).sum() + input_features.sum()

    net = Speech()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    clip = {
        "input_features": torch.ones(8, 600),
        "attention_mask": (torch.arange(600) < 120).long(),
        "labels": torch.ones(10, dtype=torch.long),
    }
    for batch in torch.utils.data.DataLoader([clip] * 120, 4):
        net(**batch).backward()
        optimizer.step()
    assert figures() == (30, 1, 4, 4)
    assert "tokens" not in loop()["throughput"]
    assert not [each for each in findings() if each.get("cause") == "padding"]


def test_tokens_are_counted_in_each_step_where_lengths_change(slow):
    net = slow(nn.Embedding(5, 2))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for length in range(1, 41):
        net(torch.zeros(2, length, dtype=torch.long)).sum().backward()
        optimizer.step()
    assert figures(unit="tokens")[3] == 80
    steady = range(loop()["warmup_steps"] + 1, 41)
    assert loop()["throughput"]["tokens"]["mean"] == pytest.approx(2 * sum(steady) / len(steady))


def test_skipped_batches_are_not_counted_in_a_later_step(run):
    net = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for index, batch in enumerate(loader(16)):
        if index in (3, 5, 7):
            continue
        views = [batch, batch + 1] if index == 12 else [batch]  # these do not show the batch size
        sum(net(view).mean() for view in views).backward()
        run.clock.advance(1)
        optimizer.step()
    assert figures() == (13, 1, 4, 4)
