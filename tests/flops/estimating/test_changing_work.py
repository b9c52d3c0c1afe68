"""Totals stay right when shapes, trainable layers or the step itself change, and counting stays rare."""

import random
from itertools import pairwise

import pytest
import torch
from torch import nn

from mfu_meter import Meter
from mfu_meter.flops.estimating import cost_model, estimator
from tests.support import lin, zoo
from tests.support.counting import make_counts_dear


def run(model, batches, step):
    """The meter's figures, and the FLOPs that it booked for each step."""
    totals = [0]
    with Meter(model) as meter:
        for index, batch in enumerate(batches):
            with meter.step(batch):
                step(index, batch)
            totals.append(meter.snapshot().model_flops or 0)
    return meter.snapshot(), [after - before for before, after in pairwise(totals)]


def train(model):
    return lambda index, batch: zoo.mean_square(model(batch)).backward()


class Attend(nn.Module):
    def __init__(self, longest=None):
        super().__init__()
        self.embedding, self.longest = nn.Embedding(zoo.VOCAB, 4), longest
        self.project = nn.Linear(4, 64, bias=False)

    def forward(self, ids):
        x = self.embedding(ids[:, : self.longest])
        return self.project(x).sum() + (x @ x.mT).sum()

    @staticmethod
    def flops(rows, length):
        return 3 * 2 * rows * length * 4 * (64 + length)


@pytest.fixture(autouse=True, params=["free", "dear"])
def counts(request, clock, monkeypatch):
    """No time passes, so no count is earned by running long."""
    if request.param == "dear":
        make_counts_dear(monkeypatch)
    return request.param


def test_batches_of_two_sizes_in_turn():
    layer = lin.layer()
    figures, booked = run(layer, [lin.rows(8), lin.rows(32)] * 5, train(layer))
    assert booked == [196_608, 786_432] * 5
    assert figures.counted_steps <= 3 and figures.flops_exact


@pytest.mark.slow
@pytest.mark.parametrize("order", ["shuffled", "ascending", "descending"])
def test_dynamic_padding_with_short_last_batches(order):
    lengths = random.Random(0).choices(range(8, 400), k=600)
    lengths = lengths if order == "shuffled" else sorted(lengths, reverse=order == "descending")
    shapes = [(1 if index % 200 == 199 else 3, length) for index, length in enumerate(lengths)]
    model = Attend()
    figures, _ = run(model, [zoo.ids(*shape) for shape in shapes], train(model))
    assert figures.model_flops == pytest.approx(sum(Attend.flops(*shape) for shape in shapes), rel=0.005)
    assert figures.counted_steps <= 50
    assert figures.flops_exact or (order != "shuffled" and figures.flops_error < 0.05)


def test_a_token_budget_varies_rows_and_length_together():
    shapes = [(1000 // length, length) for length in random.Random(1).choices(range(16, 250), k=400)]
    model = Attend()
    figures, _ = run(model, [zoo.ids(*shape) for shape in shapes], train(model))
    assert figures.model_flops == pytest.approx(sum(Attend.flops(*shape) for shape in shapes), rel=0.005)
    assert figures.counted_steps <= 50


def test_a_source_and_a_target_of_their_own_lengths():
    draw, model = random.Random(2), Attend()
    shapes = [(draw.randrange(8, 120), draw.randrange(4, 60)) for _ in range(400)]

    def step(index, batch):
        source, target = (model.embedding(ids) for ids in batch)
        (model(batch[0]) + (target @ source.mT).sum()).backward()

    figures, _ = run(model, [(zoo.ids(2, s), zoo.ids(2, t)) for s, t in shapes], step)
    expected = sum(Attend.flops(2, s) + 3 * 2 * 2 * s * t * 4 for s, t in shapes)
    assert figures.model_flops == pytest.approx(expected, rel=0.005)
    assert figures.counted_steps <= 50


def test_a_model_that_truncates_is_not_extrapolated():
    lengths = [*range(10, 20), *random.Random(3).choices(range(10, 200), k=300)]
    model = Attend(longest=64)
    figures, _ = run(model, [zoo.ids(2, length) for length in lengths], train(model))
    assert figures.model_flops == pytest.approx(sum(Attend.flops(2, min(n, 64)) for n in lengths), rel=0.005)
    assert figures.counted_steps <= 50


def test_an_unrolled_rnn_has_a_path_for_each_length():
    cell, lengths = nn.Linear(4, 4, bias=False), random.Random(4).choices(range(2, 60), k=200)

    def step(index, x):
        state = x[0]
        for position in x:
            state = cell(state + position)
        state.sum().backward()

    figures, booked = run(cell, [torch.ones(n, 2, 4, requires_grad=True) for n in lengths], step)
    assert booked == [3 * 2 * n * 2 * 4 * 4 for n in lengths]
    assert figures.counted_steps <= 50 and figures.flops_exact


@pytest.mark.parametrize("square", [True, False])
def test_images_of_many_sizes(square, counts):
    model = nn.Sequential(*(nn.Conv2d(2, 2, 3, stride=2, padding=1) for _ in range(3)))
    draw = random.Random(5)
    sizes = [(n, n if square else draw.randrange(32, 160)) for n in draw.choices(range(32, 160), k=300)]
    figures, _ = run(model, [torch.ones(1, 2, *size, requires_grad=True) for size in sizes], train(model))
    positions = sum(-(-height // by) * -(-width // by) for height, width in sizes for by in (2, 4, 8))
    assert figures.model_flops == pytest.approx(3 * 2 * positions * 2 * 2 * 9, rel=0.02)
    assert figures.counted_steps <= 50 and figures.flops_exact == (counts == "free")


def test_labels_of_any_shape_do_not_matter():
    layer, draw = lin.layer(), random.Random(6)
    batches = [(lin.rows(), [torch.ones(draw.randrange(9), 4) for _ in range(8)]) for _ in range(100)]
    figures, booked = run(layer, batches, lambda index, batch: layer(batch[0]).sum().backward())
    assert booked == [lin.LIN] * 100
    assert figures.counted_steps <= 30 and figures.flops_exact


@pytest.mark.parametrize("input_needs_gradient", [False, True])
def test_unfreezing_and_freezing_again(input_needs_gradient):
    model, x = nn.Sequential(lin.layer(), lin.layer()), lin.rows().requires_grad_(input_needs_gradient)

    def step(index, x):
        model(x).sum().backward()
        model[0].requires_grad_(149 <= index < 299)

    model[0].requires_grad_(False)
    _, booked = run(model, [x] * 450, step)
    frozen, thawed = (5, 6) if input_needs_gradient else (3, 5)
    assert set(booked[:149]) == set(booked[360:]) == {frozen * lin.FORWARD}
    assert set(booked[210:299]) == {thawed * lin.FORWARD}


def assert_close(figures, expected, warnings):
    assert figures.model_flops == pytest.approx(expected, rel=0.001 if figures.flops_exact else 0.05)
    assert figures.flops_error is not None and len(warnings()) <= 1


@pytest.mark.parametrize("seed", range(3))
def test_layer_drop(seed, warnings):
    layers, draw, kept = nn.ModuleList(lin.layer() for _ in range(8)), random.Random(seed), []

    def step(index, x):
        for layer in layers:
            if draw.random() < 0.7:
                x = layer(x)
                kept.append(layer)
        x.sum().backward()

    figures, _ = run(layers, [lin.rows()] * 300, step)
    assert_close(figures, len(kept) * lin.LIN, warnings)


@pytest.mark.parametrize(("period", "offset"), [(2, 1), (5, 0), (5, 4), (16, 15), (50, 49)])
def test_a_penalty_now_and_then(period, offset, warnings):
    layer = lin.layer()

    def step(index, x):
        loss = layer(x).sum()
        if index % period == offset:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()

    figures, booked = run(layer, [lin.rows()] * 400, step)
    penalty = 2 * lin.FORWARD  # the slope, and the weight's gradient through it
    assert_close(figures, 400 * lin.LIN + 400 // period * penalty, warnings)
    assert booked[200:] == [lin.LIN + penalty * (index % period == offset) for index in range(200, 400)]


@pytest.mark.parametrize("period", [2, 4, 5])
def test_work_that_leaves_no_trace(period, warnings):
    layer = lin.layer()

    def step(index, x):
        layer(x).sum().backward()
        if index % period == 0:
            with torch.no_grad():
                layer(layer(x))

    figures, _ = run(layer, [lin.rows()] * 600, step)
    assert_close(figures, 600 * lin.LIN + 600 // period * 2 * lin.FORWARD, warnings)


def test_a_counted_step_takes_the_same_path_as_the_others():
    # Under a dispatch mode that it can see, matmul squeezes a batch of one, and so makes other autograd nodes.
    shared = torch.ones(1, 64, 64)
    x = torch.ones(2, 8, 64, requires_grad=True)
    figures, booked = run(None, [x] * 30, lambda index, x: (x @ shared).sum().backward())
    assert booked == [2 * 2 * lin.FORWARD] * 30
    assert figures.counted_steps <= 6 and figures.flops_exact


def test_counting_draws_from_none_of_the_users_generators():
    import numpy

    def states():
        return random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    layer, batches = lin.layer(), [lin.rows(rows) for rows in range(1, 100)]
    before = states()
    figures, _ = run(layer, batches, lambda index, x: (layer(x) if index % 3 else x).sum().backward())
    assert figures.counted_steps and states() == before


def test_memory_is_bounded(monkeypatch, clock):
    monkeypatch.setattr(estimator, "_MOST_CACHED", 32)
    monkeypatch.setattr(cost_model, "_MOST_COUNTS", 8)
    layer = lin.layer()
    with Meter(layer) as meter:
        for rows in range(1, 200):
            with meter.step(x := lin.rows(rows)):
                layer(x).sum().backward()
                clock.sleep(1)
    kept = meter._core.recorder.estimator
    assert kept.counts > 8 and len(kept.cache) <= 32 and len(kept.model._counts) <= 8


@pytest.mark.parametrize("seed", range(6))
def test_a_head_on_the_labelled_rows_of_a_few_lengths(seed, warnings):
    draw, head, rows = random.Random(seed), lin.layer(), []

    def step(index, x):
        rows.append(draw.randint(1, len(x)))
        head(x[torch.arange(len(x)) < rows[-1]]).sum().backward()

    figures, _ = run(head, [lin.rows(draw.choice([16, 32, 48, 64])) for _ in range(120)], step)
    assert_close(figures, sum(rows) * lin.LIN / 8, warnings)


def test_work_that_grows_and_then_settles(warnings):
    layer, kept = lin.layer(), [min(96, 32 + index // 2) for index in range(600)]
    figures, _ = run(layer, [lin.rows(96)] * 600, lambda index, x: layer(x[: kept[index]]).sum().backward())
    assert_close(figures, sum(kept) * lin.LIN / 8, warnings)


def test_32_ranks_with_dynamic_padding_are_slowed_on_the_same_steps(monkeypatch):
    def slowed_steps(rank):
        draw, model, slowed = random.Random(rank), Attend(), set()
        with Meter(model) as meter:
            meter._core.recorder.records.is_alone = False
            for index in range(150):
                with meter.step(ids := zoo.ids(2, int(draw.lognormvariate(4, 0.4)))):
                    model(ids).backward()
                if meter._core.recorder.estimators.counted_steps > len(slowed):
                    slowed.add(index)
        return slowed

    make_counts_dear(monkeypatch)
    ranks = [slowed_steps(rank) for rank in range(32)]
    assert len(ranks[0]) >= 5 and len(set().union(*ranks)) <= 2 * min(map(len, ranks))


def test_a_short_run_has_an_mfu_however_much_there_is_to_check(clock):
    with Meter(layer := lin.layer(), peak_flops=10 * lin.LIN) as meter:
        for _ in range(7):
            with meter.step(x := lin.rows()):
                layer(x[x[:, 0] < 100]).sum().backward()  # a shape that depends on data
                clock.sleep(1)
    assert meter.snapshot().mfu == pytest.approx(0.1)
