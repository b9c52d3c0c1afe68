"""A live meter's bytes, ceiling and MBU, against arithmetic."""

import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from mfu_meter import Meter
from tests.support.device import pretend_card

WIDTH, PEAK, BANDWIDTH = 256, 1e12, 1e11
WEIGHT = 4 * WIDTH * WIDTH  # bytes
OPTIONS = {"peak_flops": PEAK, "memory_bandwidth": BANDWIDTH}


def matmul(rows):
    """The FLOPs and bytes of a layer's forward, and equally of its weight's gradient."""
    return 2 * rows * WIDTH * WIDTH, 2 * 4 * rows * WIDTH + WEIGHT


def run(clock, sizes, *, act=False, wrap=lambda model: model, optimizer=None, every=1, **options):
    """Steps of 1 ms. No batch needs a gradient."""
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh() if act else nn.Identity())
    forward, optimizer = wrap(model), optimizer and optimizer(model.parameters(), lr=0)
    with Meter(model, **{**OPTIONS, **options}) as meter:
        for number, size in enumerate(sizes, 1):
            x, gradient = torch.ones(2, size, WIDTH)
            with meter.step(x):
                forward(x).backward(gradient)
                clock.sleep(0.001)
                if optimizer and number % every == 0:
                    optimizer.step()
            model.zero_grad()
    return meter.snapshot()


def test_large_matmuls_alone_could_reach_the_peak(clock):
    figures = run(clock, [1024] * 5)
    _, moved = matmul(1024)
    assert (figures.bytes_moved, figures.ceiling_mfu) == (5 * 2 * moved, approx(1))
    assert figures.mbu == approx(2 * moved / 0.001 / BANDWIDTH)


def test_a_small_batch_is_held_to_reading_its_weights(clock):
    flops, moved = matmul(2)
    assert run(clock, [2] * 5).ceiling_mfu == approx((flops / PEAK) / (moved / BANDWIDTH))


def test_the_longer_time_is_taken_op_by_op_and_mbu_leaves_elementwise_ops_out(clock):
    (flops, moved), tanh = matmul(1024), (2 + 3) * 4 * 1024 * WIDTH
    figures = run(clock, [1024] * 5, act=True)
    assert figures.bytes_moved == 5 * (2 * moved + tanh)
    assert figures.ceiling_mfu == approx(2 * flops / PEAK / (2 * flops / PEAK + tanh / BANDWIDTH))
    assert figures.mbu == approx(2 * moved / 0.001 / BANDWIDTH)


def test_each_sum_of_gradients_reads_two_and_writes_one(clock):
    """The layer runs three times, on inputs that need no gradient."""
    thrice = lambda model: lambda x: model(x) + model(x) + model(x)  # noqa: E731
    sums = 2 * 3 * (4 * 8 * WIDTH) + 2 * 3 * WEIGHT  # two of the outputs, and two of the weight's gradients
    assert run(clock, [8], wrap=thrice).bytes_moved == 3 * 2 * matmul(8)[1] + sums


def test_a_compiled_region_is_taken_as_fused(clock):
    figures = run(clock, [1024] * 5, act=True, wrap=lambda model: torch.compile(model, backend="aot_eager"))
    assert (figures.bytes_moved, figures.ceiling_mfu) == (5 * 2 * matmul(1024)[1], approx(1))


def test_a_compiled_region_with_no_matmul_moves_what_goes_in_and_out(clock):
    chain = torch.compile(lambda x: x.sin().cos().exp(), backend="aot_eager")
    figures = run(clock, [64] * 2, wrap=lambda model: lambda x: chain(model(x)))
    assert figures.bytes_moved == 2 * (2 * matmul(64)[1] + 4 * 4 * 64 * WIDTH)


@pytest.mark.parametrize("every", [1, 4])
def test_an_update_adds_its_bytes_only_to_the_steps_that_have_one(clock, every):
    figures = run(clock, [64] * 12, optimizer=torch.optim.SGD, every=every)
    update = 3 * WEIGHT  # it reads the weight and its gradient, and writes the weight
    assert figures.bytes_moved == 12 * 2 * matmul(64)[1] + 12 // every * update
    assert figures.modules["(outside)"].bytes_moved == update / every
    assert figures.counted_steps == (1 if every == 1 else 2)


def test_making_an_optimizers_state_in_the_first_step_is_left_out(clock):
    first, late = (run(clock, [64] * steps, optimizer=torch.optim.Adam) for steps in (1, 70))
    assert late.counted_steps > 1 and late.bytes_moved == approx(70 * first.bytes_moved, rel=1e-3)


def test_batches_of_sizes_that_were_never_counted(clock):
    sizes = [8, 200, *range(10, 190, 3)]
    figures = run(clock, sizes)
    assert figures.counted_steps < 10
    assert figures.bytes_moved == approx(sum(2 * matmul(size)[1] for size in sizes))


@pytest.mark.parametrize(("attention", "ceiling"), [("full", 12 / 7), ("causal", 6 / 7)])
def test_the_floor_has_the_flops_that_a_causal_kernel_runs(clock, attention, ceiling):
    """Forward and backward count 6 matmuls in full, or 6 halves. The kernels run 7 halves."""
    query, key, value = (torch.ones(1, 1, 512, 64, requires_grad=True) for _ in range(3))
    with Meter(peak_flops=PEAK, memory_bandwidth=1e18, attention=attention) as meter:
        for _ in range(2):
            with meter.step(query):
                scaled_dot_product_attention(query, key, value, is_causal=True).sum().backward()
                clock.sleep(1)
    assert meter.snapshot().ceiling_mfu == approx(ceiling, rel=1e-4)


def test_a_card_has_the_tables_bandwidth(clock, monkeypatch):
    pretend_card(monkeypatch, "NVIDIA H100 80GB HBM3")
    assert run(clock, [64] * 3, memory_bandwidth=None).mbu == approx(2 * matmul(64)[1] / 0.001 / 3.35e12)


def test_without_a_bandwidth_there_are_bytes_and_no_ceiling(clock, monkeypatch):
    pretend_card(monkeypatch, "A card of the future")
    figures = run(clock, [64] * 3, memory_bandwidth=None)
    assert (figures.bytes_moved, figures.ceiling_mfu, figures.mbu) == (3 * 2 * matmul(64)[1], None, None)


def test_given_flops_have_no_bytes(clock):
    figures = run(clock, [64] * 3, flops_per_step=1e9)
    assert figures.mfu and (figures.bytes_moved, figures.ceiling_mfu, figures.mbu) == (None, None, None)


def test_the_ceiling_is_known_from_the_first_step(clock):
    figures = run(clock, [1024])
    assert (figures.mfu, figures.ceiling_mfu) == (None, approx(1))


@pytest.mark.parametrize("key_heads", [8, 2])
def test_on_the_meta_device_attention_is_one_kernel_as_on_a_card(key_heads):
    def saved_bytes():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            attend()
        return max(sizes)

    def attend():
        return scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)

    model = nn.ParameterList(
        torch.empty(1, heads, 8192, 128, dtype=torch.bfloat16, device="meta") for heads in (8, key_heads)
    )
    query, key = model
    with Meter(model, peak_flops=PEAK, memory_bandwidth=1e12) as meter:
        for _ in range(3):
            with meter.step():
                attend().view(8, -1).sum().backward()  # which needs the layout that it has without a meter
    figures = meter.snapshot()
    assert figures.flops_by_precision == {"bf16": 3 * 6 * 2 * 8 * 8192**2 * 128} and figures.flops_exact
    assert figures.ceiling_mfu == approx(12 / 7, rel=0.01)
    assert saved_bytes() == 8 * 8192**2 * 4  # once the meter has closed, the scores are written out again


def test_bytes_stay_whole_through_audits_that_check_only_the_flops(clock):
    figures = run(clock, [64] * 600, optimizer=torch.optim.SGD)
    assert figures.bytes_moved == 600 * (2 * matmul(64)[1] + 3 * WEIGHT)
