"""Tokens without their padding, from the batch to the report."""

import json
import random

import pytest
import torch
from pytest import approx

from mfu_meter import Meter, attach
from mfu_meter.cli import main
from tests.support.device import read_through_the_card
from tests.support.programs import scrape, value

OPTIONS = {"peak_flops": 1e12, "flops_per_step": 1e9}


def padded(*lengths, longest=None):
    mask = (torch.arange(longest or max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.ones_like(mask), "attention_mask": mask}


def run(clock, batches, seconds=1, **options):
    with Meter(**OPTIONS, **options) as meter:
        for batch in batches:
            with meter.step(batch):
                clock.sleep(seconds)
    return meter.snapshot()


@pytest.mark.parametrize(("steps", "seconds", "within"), [(30, 0.001, 0), (500, 0.1, 0), (3000, 0.001, 0.03)])
@pytest.mark.parametrize("rows", [1, 8])
def test_lengths_that_vary(clock, steps, seconds, within, rows):
    draw = random.Random(1)
    lengths = [[draw.randint(1, 64) for _ in range(rows)] for _ in range(steps)]
    batches = (padded(*each, longest=64 if rows == 1 else None) for each in lengths)
    assert run(clock, batches, seconds).unpadded_tokens == approx(sum(map(sum, lengths)), rel=within)


def test_a_period_in_the_lengths_does_not_hide(clock):
    batches = [padded(length, longest=64) for length in (8, 64)] * 1500
    assert run(clock, batches, 0.001).unpadded_tokens == approx(1500 * 72, rel=0.03)


IDS, MASK = padded(3, 5).values()


@pytest.mark.parametrize(
    ("batch", "unpadded"),
    [
        ({"attention_mask": MASK.bool(), "input_ids": IDS}, 8),
        ({"input_ids": IDS, "attention_mask": MASK.float()}, 8),
        ({"input_ids": IDS, "attention_mask": (MASK - 1) * 1e4}, 8),
        ({"input_ids": IDS, "attention_mask": MASK * 2}, 8),  # which numbers packed documents
        ({"input_ids": IDS, "attention_mask": MASK, "decoder_attention_mask": MASK * 0}, 8),
        ({"src": IDS, "src_key_padding_mask": MASK == 0}, 8),
        ([padded(3, 5), padded(1, 2)], 11),
        ({"input_ids": IDS.view(1, 10), "position_ids": torch.arange(5).repeat(1, 2)}, 10),
        ({"input_ids": IDS, "attention_mask": MASK, "completion_mask": MASK * 0}, 8),
        ({"prompt_ids": IDS, "prompt_mask": MASK, "completion_ids": IDS, "completion_mask": MASK * 0}, 8),
        ({"input_ids": IDS, "completion_mask": MASK}, None),  # which masks the loss
        ({"input_ids": IDS[:1], "position_ids": IDS[:1], "attention_mask": torch.ones(1, 1, 5, 5)}, None),
        ({"input_ids": IDS}, None),
        ({"input_ids": IDS, "attention_mask": torch.ones(2, 1, 5, 5)}, None),
        ({"input_values": torch.ones(2, 5), "attention_mask": MASK}, None),
    ],
)
def test_each_kind_of_mask(clock, batch, unpadded):
    assert run(clock, [batch]).unpadded_tokens == unpadded


def test_a_collator_that_leaves_the_mask_out_where_nothing_is_padded(clock):
    assert run(clock, [{"input_ids": IDS}, padded(3, 5)] * 20).unpadded_tokens == 20 * (10 + 8)


@pytest.mark.parametrize("given", [8, 10])
def test_tokens_that_the_user_gives_lose_their_padding_once(given):
    with Meter(**OPTIONS) as meter, meter.step(padded(3, 5), tokens=given):
        pass
    assert (meter.snapshot().tokens, meter.snapshot().unpadded_tokens) == (given, 8)


class Model(torch.nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return (super().forward(input_ids) @ self.weight.T).sum()


def test_both_batches_of_a_step_lose_their_own_padding():
    optimizer = torch.optim.SGD((model := Model(4, 4)).parameters())
    with attach(model, optimizer, peak_flops=1e12) as meter:
        batches = iter(torch.utils.data.DataLoader([padded(1, 5), padded(4, 5)] * 3, batch_size=None))
        for _ in range(3):
            (model(**next(batches)) + model(**next(batches))).backward()
            optimizer.step()
    assert (meter.snapshot().tokens, meter.snapshot().unpadded_tokens) == (3 * 20, 3 * (6 + 9))


def test_under_attach_and_in_prometheus():
    optimizer = torch.optim.SGD((model := Model(4, 4)).parameters())
    with attach(model, optimizer, peak_flops=1e12, port=0, batch_replicas=2) as meter:
        for length in (1, 2, 3):
            model(**padded(length, 5)).backward()
            optimizer.step()
        assert value(scrape(meter.port), "unpadded_tokens_total") == (6 + 7 + 8) / 2


def test_a_mask_on_a_device_is_read_once_the_device_has_got_to_it(card_clock, monkeypatch):
    read_through_the_card(monkeypatch)
    meter = Meter(**OPTIONS)
    card_clock.launch(5)
    for length in (1, 3):
        with meter.step(padded(length, 5)):
            pass
    assert meter.snapshot().unpadded_tokens is None
    torch.cuda.synchronize(), card_clock.sleep(1)
    assert meter.snapshot().unpadded_tokens == 6 + 8


def test_padding_that_varies_marks_masked_attention(clock, warnings):
    assert run(clock, [padded(3, 5)] * 2, attention="masked").flops_exact
    assert not run(clock, [padded(3, 5), padded(4, 5)], attention="masked").flops_exact
    assert "padding or packing differs" in warnings()[0]


def test_cost_and_compare_credit_packing_in_full(clock, capsys):
    """Packed steps hold the same 10 tokens and take 0.8 s. So they are 25% quicker, and 108% without padding."""
    run(clock, [padded(1, 5)] * 10, run_dir="padded", price_per_hour=3600)
    run(clock, [{"input_ids": IDS}] * 10, 0.8, run_dir="packed", price_per_hour=3600)
    main(["report", "padded", "--json"])
    data = json.loads(capsys.readouterr().out)
    assert (data["tokens"], data["unpadded_tokens"], data["unpadded_tokens_per_second"]) == (100, 60, 6)
    assert data["cost_per_million_tokens"] == approx(1e6 * 10 / 60)
    main(["report", "padded"]), main(["compare", "padded", "packed"])
    text = " ".join(capsys.readouterr().out.split())
    assert "10 tokens/s (6 without padding)" in text and "per million tokens without padding" in text
    assert "unpadded tokens/s 6 12.5 +108.3%" in text and "without padding changed by +108.3%" in text
    assert "B showed no masks, so it is taken to have no padding" in text


def test_sequence_shards_add_their_tokens_up_and_count_their_samples_once(clock):
    figures = run(clock, [padded(3, 5)], sequence_shards=4, batch_replicas=2)
    assert (figures.samples, figures.tokens, figures.unpadded_tokens) == (2 / 8, 10 / 2, 8 / 2)
