"""Windows and masks under each value of `attention`. Expected pairs are closed forms, or are counted one by one."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

from mfu_meter import Meter
from mfu_meter.flops.formulas.pairs import Band, pairs_in
from tests.support.counting import count, differences, state_of, step_of

aten = torch.ops.aten
ROWS, HEADS, LENGTH, WIDTH, WINDOW = 2, 2, 200, 16, 24
PAIR = 2 * 2 * WIDTH  # the forward FLOPs of one head's (query, key) pair; training takes three times that
DOCUMENTS = (50, 20, 130)
DOCUMENT_OF = torch.arange(3).repeat_interleave(torch.tensor(DOCUMENTS))

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def triangle(side):
    return side * (side + 1) // 2


# Each mask's function, the pairs that it lets through in one row, and whether it is causal.
MASKS = {
    "causal": (lambda q, k: k <= q, triangle(LENGTH), True),
    "window": (lambda q, k: (k <= q) & (q - k < WINDOW), LENGTH * WINDOW - triangle(WINDOW - 1), True),
    "packed": (
        lambda q, k: (k <= q) & (DOCUMENT_OF[q] == DOCUMENT_OF[k]),
        sum(map(triangle, DOCUMENTS)),
        True,
    ),
    "padding": (lambda q, k: (k < 150) & (q >= 0), LENGTH * 150, False),
}


def dense(name):
    return MASKS[name][0](torch.arange(LENGTH)[:, None], torch.arange(LENGTH))


def pairs_of(name, attention):
    _, masked, is_causal = MASKS[name]
    return {"full": LENGTH**2, "causal": LENGTH**2 // (1 + is_causal), "masked": masked}[attention]


def operand(grad=True):
    return torch.randn(ROWS, HEADS, LENGTH, WIDTH, requires_grad=grad)


def meta(*shape):
    return torch.empty(*shape, dtype=torch.bfloat16, device="meta", requires_grad=True)


def test_a_band_holds_the_pairs_that_lie_in_it():
    sides = (None, 0, 2, 9)
    for before, after, aligns, queries, keys in itertools.product(sides, sides, (0, 1), (1, 4, 7), (1, 4, 7)):
        offsets = [k - q - (keys - queries) * aligns for q in range(queries) for k in range(keys)]
        inside = [each for each in offsets if before is None or each >= -before]
        inside = [each for each in inside if after is None or each <= after]
        assert pairs_in(Band(before, after, aligns), queries, keys).masked == len(inside)


def flash(q, causal=True, cuts=None, **window):
    return aten._flash_attention_forward(q, q, q, cuts, cuts, 4096, 4096, 0.0, causal, False, **window)[0]


TOLD_A_WINDOW = {
    "flash": lambda q: flash(q, window_size_left=127, window_size_right=0),
    "as transformers calls flash": lambda q: flash(q, window_size_left=127, window_size_right=127),
    "flash, by the window alone": lambda q: flash(q, False, window_size_left=127, window_size_right=0),
}


@pytest.mark.parametrize(
    ("attention", "pairs"),
    [("full", 4096 * 128), ("causal", 4096 * 128 - 128**2 // 2), ("masked", 4096 * 128 - triangle(127))],
)
@pytest.mark.parametrize("kernel", TOLD_A_WINDOW)
def test_a_kernel_that_is_told_a_window_counts_at_most_that(kernel, attention, pairs):
    q = meta(ROWS, 4096, HEADS, WIDTH)
    figures = count(lambda: TOLD_A_WINDOW[kernel](q).sum().backward(), attention=attention)
    assert (figures.model_flops, figures.flops_exact) == (3 * ROWS * HEADS * pairs * PAIR, True)


def test_the_efficient_kernels_window_holds_the_querys_own_key():
    q = meta(1, 4096, 1, WIDTH)
    arguments = (q, q, q, None, None, None, None, None, 0.0, 1, True)
    figures = count(lambda: aten._efficient_attention_forward(*arguments, window_size=128))
    assert figures.model_flops == 4096 * 128 * PAIR


@pytest.mark.parametrize(("left", "right", "keys"), [(10, 20, 31), (-1, -1, 64), (100, 100, 64), (-1, 5, 64)])
def test_a_window_on_both_sides_or_on_none(left, right, keys):
    q = meta(1, 64, 1, WIDTH)
    figures = count(lambda: flash(q, False, window_size_left=left, window_size_right=right))
    assert figures.model_flops == 64 * keys * PAIR


@pytest.mark.parametrize(
    ("attention", "pairs"),
    [("full", 50 * 24 + 20 * 20 + 130 * 24), ("masked", (50 + 130) * 24 - 2 * triangle(23) + triangle(20))],
)
def test_a_window_applies_to_each_packed_document(attention, pairs):
    q, cuts = meta(LENGTH, HEADS, WIDTH), torch.tensor([0, 50, 70, 200], dtype=torch.int32)
    figures = count(lambda: flash(q, cuts=cuts, window_size_left=WINDOW - 1), attention=attention)
    assert figures.model_flops == HEADS * pairs * PAIR


def test_fewer_queries_than_keys_are_aligned_as_each_kernel_does():
    q, k = torch.ones(1, 1, 4, WIDTH), torch.ones(1, 1, 10, WIDTH)
    from_the_start = count(
        lambda: F.scaled_dot_product_attention(q, k, k, is_causal=True), attention="masked"
    )
    q, k = meta(1, 4, 1, WIDTH), meta(1, 10, 1, WIDTH)
    from_the_end = count(
        lambda: aten._flash_attention_forward(q, k, k, None, None, 4, 10, 0.0, True, False),
        attention="masked",
    )
    assert from_the_start.model_flops == (1 + 2 + 3 + 4) * PAIR
    assert from_the_end.model_flops == (7 + 8 + 9 + 10) * PAIR


WAYS = {
    "eager": lambda attend: attend,
    "aot_eager": lambda attend: torch.compile(attend, backend="aot_eager"),
    "checkpoint": lambda attend: lambda *args: checkpoint(attend, *args, use_reentrant=False),
    "reentrant": lambda attend: lambda *args: checkpoint(attend, *args, use_reentrant=True),
}
WAYS["compiled checkpoint"] = lambda attend: WAYS["aot_eager"](WAYS["checkpoint"](attend))


@pytest.mark.parametrize("attention", ["full", "causal", "masked"])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("way", WAYS)
def test_an_explicit_mask(way, mask, attention):
    attend, q = WAYS[way](lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask)), operand()
    figures = count(lambda: attend(q, dense(mask)).sum().backward(), attention=attention)
    expected = 3 * ROWS * HEADS * pairs_of(mask, attention) * PAIR
    assert (figures.model_flops, figures.flops_exact) == (expected, True)


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min, -10_000])
def test_an_additive_mask_that_broadcasts_over_queries(hidden):
    mask, q = torch.randn(ROWS, 1, 1, LENGTH), operand()
    mask[0, ..., 50:] = hidden
    figures = count(lambda: F.scaled_dot_product_attention(q, q, q, mask), attention="masked")
    assert figures.model_flops == HEADS * LENGTH * (50 + LENGTH) * PAIR


def test_a_mask_that_is_read_in_several_chunks(monkeypatch):
    monkeypatch.setattr("mfu_meter.flops.formulas.masks._CHUNK", 7 * LENGTH)
    q = operand()
    for attention in ("causal", "masked"):
        figures = count(lambda: F.scaled_dot_product_attention(q, q, q, dense("packed")), attention=attention)
        assert figures.model_flops == ROWS * HEADS * pairs_of("packed", attention) * PAIR


@pytest.mark.slow
def test_layers_with_their_own_masks_under_inductor():
    def two_layers(q):
        window, packed = dense("window"), dense("packed")
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, q, q, window), q, q, packed)

    attend, q = torch.compile(two_layers), operand()
    figures = count(lambda: attend(q).sum().backward(), attention="masked")
    pairs = MASKS["window"][1] + MASKS["packed"][1]
    assert (figures.model_flops, figures.flops_exact) == (3 * ROWS * HEADS * pairs * PAIR, True)


def math_backend(q, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, q, q, mask, dropout_p=0.1)


def written_out(q, mask):
    scores = (q @ q.mT / 4).masked_fill(~mask, torch.finfo(q.dtype).min)
    return scores.softmax(-1) @ q


@pytest.mark.parametrize("way", ["eager", "checkpoint", "reentrant"])
@pytest.mark.parametrize("attend", [math_backend, written_out])
def test_attention_that_is_written_out(attend, way):
    def two_layers(q):
        return attend(attend(q, dense("window")), dense("padding"))

    q = operand()
    figures = count(lambda: WAYS[way](two_layers)(q).sum().backward(), attention="masked")
    expected = 3 * ROWS * HEADS * (MASKS["window"][1] + MASKS["padding"][1]) * PAIR
    assert (figures.model_flops, figures.flops_exact) == (expected, True)


def one_key_head(q, mask):
    scores = torch.einsum("bhqd,bkd->bhqk", q, q[:, 0]).masked_fill(~mask, -torch.inf)
    return torch.einsum("bhqk,bkd->bhqd", scores.softmax(-1), q[:, 0])


def heads_last(q, mask):
    scores = torch.einsum("bhqd,bhkd->qkbh", q, q).masked_fill(~mask[..., None, None], -torch.inf)
    return torch.einsum("qkbh,bhkd->bhqd", scores.softmax(1), q)


def with_a_sink(q, mask):
    scores = (q @ q.mT).masked_fill(~mask, -torch.inf)
    return F.pad(scores, (0, 1)).softmax(-1)[..., :-1] @ q


def with_relative_positions(q, mask):
    """Each query also meets the vectors of 8 positions, which no mask hides."""
    scores = q @ q.mT + (q @ q[:, :, :8].mT).sum(-1, keepdim=True)
    return scores.masked_fill(~mask, -torch.inf).softmax(-1) @ q


@pytest.mark.parametrize("attend", [one_key_head, heads_last, with_a_sink, with_relative_positions])
def test_other_ways_to_write_attention_out(attend):
    q = operand()
    figures = count(lambda: attend(q, dense("window")).sum().backward(), attention="masked")
    pairs = MASKS["window"][1] + (attend is with_relative_positions) * LENGTH * 8 / 2
    assert (figures.model_flops, figures.flops_exact) == (
        pytest.approx(3 * ROWS * HEADS * pairs * PAIR),
        True,
    )


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_softmax_that_hides_the_results_of_no_known_product_is_owned_up_to(is_masked):
    q, hidden = torch.randn(LENGTH, WIDTH), ~dense("window") & is_masked
    figures = count(lambda: (q @ q.T).masked_fill(hidden, -torch.inf).softmax(-1) @ q, attention="masked")
    assert (figures.model_flops, figures.flops_exact) == (LENGTH**2 * PAIR, not is_masked)


def test_written_out_attention_in_a_compiled_graph_is_counted_in_full_and_says_so(warnings):
    attend, q = WAYS["aot_eager"](written_out), operand()
    figures = count(lambda: attend(q, dense("window")).sum().backward(), attention="masked")
    assert (figures.model_flops, figures.flops_exact) == (3 * ROWS * HEADS * LENGTH**2 * PAIR, False)
    assert "could not be read" in warnings()[0]


def block_mask(name):
    return flex.create_block_mask(
        lambda b, h, q, k: MASKS[name][0](q, k), None, None, LENGTH, LENGTH, "cpu", 64
    )


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["full", "causal", "masked"])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("way", ["eager", "aot_eager"])
def test_flex_attention(way, mask, attention, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)  # the CPU runs its reference kernel
    attend, blocks, (q, k, v) = WAYS[way](flex.flex_attention), block_mask(mask), [operand() for _ in "qkv"]
    figures = count(lambda: attend(q, k, v, block_mask=blocks).sum().backward(), attention=attention)
    expected = 3 * ROWS * HEADS * pairs_of(mask, attention) * PAIR
    assert (figures.model_flops, figures.flops_exact) == (expected, True)


@pytest.mark.slow
def test_flex_attention_under_inductor_with_documents_that_differ_by_row():
    documents = torch.stack([DOCUMENT_OF, torch.zeros_like(DOCUMENT_OF)])
    blocks = flex.create_block_mask(
        lambda b, h, q, k: (k <= q) & (documents[b][q] == documents[b, k]), ROWS, None, LENGTH, LENGTH, "cpu"
    )
    attend, (q, k, v) = torch.compile(flex.flex_attention), [operand(grad=False) for _ in "qkv"]
    figures = count(lambda: attend(q, k, v, block_mask=blocks), attention="masked")
    expected = HEADS * (MASKS["packed"][1] + triangle(LENGTH)) * PAIR
    assert (figures.model_flops, figures.flops_exact) == (expected, True)


def test_flex_backward_in_a_graph_that_shows_no_ops(monkeypatch):
    """As Inductor's on a GPU, which a CPU cannot compile. The graph runs here with the modes off."""
    from torch._dynamo.backends.common import aot_autograd
    from torch.utils._python_dispatch import _disable_current_modes

    def unseen(graph, inputs):
        def run(args):
            with _disable_current_modes():
                return graph(*args)

        run._boxed_call = True
        return run

    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    attend = torch.compile(flex.flex_attention, backend=aot_autograd(fw_compiler=unseen))
    blocks, (q, k, v) = block_mask("packed"), [operand() for _ in "qkv"]
    figures = count(lambda: attend(q, k, v, block_mask=blocks).sum().backward(), attention="masked")
    assert (figures.model_flops, figures.flops_exact) == (3 * ROWS * HEADS * MASKS["packed"][1] * PAIR, True)


def test_flex_attention_without_a_mask_or_with_blocks_alone():
    q, k, v = (torch.ones(1, 1, 256, WIDTH) for _ in "qkv")
    diagonal = flex.BlockMask.from_kv_blocks(
        torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[[[0, 1], [1, 0]]]], dtype=torch.int32)
    )
    for blocks, pairs in ((None, 256**2), (diagonal, 2 * 128**2)):
        figures = count(lambda: flex.flex_attention(q, k, v, block_mask=blocks), attention="masked")  # noqa: B023
        assert (figures.model_flops, figures.flops_exact) == (pairs * PAIR, True)


def documents_of(length):
    positions = torch.arange(64)
    return positions[:, None] // length == positions // length


@pytest.mark.parametrize("order", ["random", "in turn"])
def test_masks_that_change_at_one_shape_are_sampled_and_marked(order, warnings):
    q, draw = torch.ones(1, 1, 64, WIDTH), random.Random(0)
    lengths = [draw.choice([8, 16]) if order == "random" else [8, 16][step % 2] for step in range(600)]
    with Meter(peak_flops=1e12, attention="masked") as meter:
        for length in lengths:
            with meter.step(q):
                F.scaled_dot_product_attention(q, q, q, documents_of(length))
    figures = meter.snapshot()
    assert figures.model_flops == pytest.approx(64 * sum(lengths) * PAIR, rel=0.05)
    assert not figures.flops_exact and "are estimates" in warnings()[0]


def test_a_steady_step_reads_no_mask(monkeypatch):
    from mfu_meter.flops.formulas import masks

    reads, read, q = [], masks._read_mask, operand()
    monkeypatch.setattr(masks, "_read_mask", lambda *args: reads.append(1) or read(*args))
    figures = count(
        lambda: F.scaled_dot_product_attention(q, q, q, dense("window")), q, steps=30, attention="masked"
    )
    assert len(reads) == figures.counted_steps < 10 and figures.flops_exact


@pytest.mark.parametrize("compiled", [False, True])
def test_the_report_says_how_much_lower_the_masked_figure_is(compiled):
    attend = WAYS["aot_eager" if compiled else "eager"](F.scaled_dot_product_attention)
    q, reports = operand(), []
    for mask in (dense("window"), None):
        with Meter(peak_flops=1e12) as meter, meter.step(q):
            attend(q, q, q, mask).sum().backward()
        reports.append(" ".join(meter.report().split()))
    share = 1 - MASKS["window"][1] / LENGTH**2
    assert f"about {share:.1%} of a step's FLOPs are attention that masks hide" in reports[0]
    assert "masks hide" not in reports[1]


def test_a_mask_on_the_meta_device_cannot_be_read():
    model, q = nn.Linear(1, 1, device="meta"), meta(ROWS, HEADS, LENGTH, WIDTH)
    mask = dense("window").to("meta")
    for attention in ("full", "masked"):
        figures = count(lambda: F.scaled_dot_product_attention(q, q, q, mask), q, model, attention=attention)
        assert figures.flops_exact == (attention == "full")


def mistral(window, implementation="sdpa"):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": HEADS * WIDTH, "intermediate_size": 48, "vocab_size": 40, "num_hidden_layers": 2}
    config = transformers.MistralConfig(
        **sizes, num_attention_heads=HEADS, num_key_value_heads=1, sliding_window=window, use_cache=False
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).train()


@pytest.mark.parametrize(
    ("implementation", "attention", "mask"),
    [
        ("sdpa", "causal", "window"),
        ("sdpa", "masked", "window"),
        ("eager", "masked", "window"),
        ("sdpa", "masked", "packed"),
    ],
)
def test_a_mistral(implementation, attention, mask):
    model, ids = (
        mistral(WINDOW if mask == "window" else None, implementation),
        torch.ones(1, LENGTH, dtype=torch.long),
    )
    positions = torch.cat([torch.arange(each) for each in DOCUMENTS])[None] if mask == "packed" else None
    figures = count(
        lambda: model(ids, position_ids=positions, labels=ids).loss.backward(),
        ids,
        model,
        attention=attention,
    )
    weights = sum(each.weight.numel() for each in model.modules() if isinstance(each, nn.Linear))
    expected = 6 * LENGTH * weights + 3 * 2 * HEADS * pairs_of(mask, attention) * PAIR
    assert figures.model_flops == pytest.approx(expected, rel=2e-4)  # the rotary table is a small matmul too


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_reading_masks_changes_no_bit(implementation):
    def train(is_metered):
        model, losses = mistral(WINDOW, implementation), []
        meter = Meter(model, peak_flops=1e12, attention="masked") if is_metered else None
        for _ in range(2):
            with step_of(meter, ids := torch.randint(40, (ROWS, LENGTH))):
                losses.append(model(ids, labels=ids).loss)
                losses[-1].backward()
        return state_of(model, losses)

    assert differences(train(False), train(True)) == []


def test_generation_under_masked_reads_its_masks_and_says_that_they_are_sampled(warnings):
    def flops(attention):
        with Meter(model, peak_flops=1e12, attention=attention) as meter, meter.rollout():
            model.generate(torch.ones(1, 9, dtype=torch.long), max_new_tokens=1, use_cache=True)
        return meter.snapshot().model_flops

    model = mistral(4).eval()
    # A window of 4 shows 1 + 2 + 3 + 6 * 4 of the 81 pairs. Each costs 4 FLOPs for each unit of width in a layer.
    config = model.config
    assert flops("full") - flops("masked") == (81 - 30) * 4 * config.hidden_size * config.num_hidden_layers
    assert ["read only in a few calls" in each for each in warnings()] == [True]
