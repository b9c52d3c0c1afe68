"""The bytes of one op, against arithmetic. A float is 4 bytes, an index 8 and a mask's entry 1."""

import pytest
import torch
from torch.nn import functional as F

from mfu_meter.flops.formulas.traffic import bytes_moved
from mfu_meter.torch_glue import private

aten = torch.ops.aten


class Spy(private.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = private.op_name(func)
        self.seen.append((name, bytes_moved(func, name, args, kwargs or {}, result)))
        return result


def moved(action, *arguments, only=None):
    with Spy() as spy:
        action(*arguments)
    assert only is None or f"aten::{only}" in dict(spy.seen)
    return sum(each.bytes for name, each in spy.seen if each and (only is None or name == f"aten::{only}"))


def of_op(op, *args, result, **kwargs):
    return bytes_moved(op, private.op_name(op), args, kwargs, result)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


# x and y are 10 x 20, so 800 bytes each. i holds 3 indices, and m is a mask of x's shape.
CASES = {
    "two operands": (lambda x, y, i, m: x + y, 3 * 800),
    "an operand twice": (lambda x, y, i, m: x * x, 2 * 800),
    "an operand and its transpose": (lambda x, y, i, m: x @ x.t(), 800 + 4 * 10 * 10),
    "halves of one tensor": (lambda x, y, i, m: x[:, :10] * x[:, 10:], 800 + 400),
    "operands that overlap": (lambda x, y, i, m: x[1:] - x[:-1], 800 + 720),
    "in place": (lambda x, y, i, m: x.add_(y), 3 * 800),
    "out": (lambda x, y, i, m: torch.neg(x, out=y), 2 * 800),
    "stride 0": (lambda x, y, i, m: x + y[0].expand(10, 20), 800 + 80 + 800),
    "windows": (lambda x, y, i, m: x[:, :10].unfold(1, 4, 1).sum(), 400 + 4),
    "windows with gaps": (lambda x, y, i, m: x[0, ::2].unfold(0, 4, 1).sum(), 40 + 4),
    "views": (lambda x, y, i, m: (x.t(), x[2:], x.view(-1), x.detach(), x.split(2), y.t_()), 0),
    "views by another name": (lambda x, y, i, m: (aten._unsafe_view(x, [200]), x.unsafe_split(2)), 0),
    "allocation": (lambda x, y, i, m: (torch.empty_like(x), x.new_empty(5), y.resize_(300)), 0),
    "questions": (lambda x, y, i, m: x.is_same_size(y), 0),
    "nothing": (lambda x, y, i, m: x[:0] + y[0], 0),
    "a fill": (lambda x, y, i, m: (x.zero_(), y.fill_(2)), 2 * 800),
    "a random fill": (lambda x, y, i, m: (x.normal_(), y.bernoulli_(0.5)), 2 * 800),
    "factories": (lambda x, y, i, m: (torch.ones_like(x), torch.rand_like(x), x.new_zeros(5)), 1600 + 20),
    "copy": (lambda x, y, i, m: x.copy_(y), 2 * 800),
    "cast": (lambda x, y, i, m: x.half(), 800 + 400),
    "embedding": (lambda x, y, i, m: F.embedding(i, x), 24 + 2 * 240),
    "a small table is read once": (lambda x, y, i, m: F.embedding(i, x[:1]), 24 + 80 + 240),
    "index": (lambda x, y, i, m: x[i], 24 + 2 * 240),
    "index_select": (lambda x, y, i, m: x.index_select(1, i), 24 + 2 * 120),
    "gather": (lambda x, y, i, m: x.gather(1, i[None]), 24 + 2 * 12),
    "scatter_": (lambda x, y, i, m: x.scatter_(1, i[None], y), 24 + 2 * 12),
    "scatter": (lambda x, y, i, m: x.scatter(1, i[None], y), 24 + 12 + 2 * 800),
    "scatter_add_": (lambda x, y, i, m: x.scatter_add_(1, i[None], y), 24 + 3 * 12),
    "index_add_": (lambda x, y, i, m: x.index_add_(0, i, y[:3]), 24 + 3 * 240),
    "index_copy_": (lambda x, y, i, m: x.index_copy_(0, i, y[:3]), 24 + 2 * 240),
    "index_fill_": (lambda x, y, i, m: x.index_fill_(0, i, 1), 24 + 240),
    "index_put_": (lambda x, y, i, m: x.index_put_((i,), y[0]), 24 + 80 + 240),
    "masked_fill_": (lambda x, y, i, m: x.masked_fill_(m, 0), 200),
    "nll_loss": (lambda x, y, i, m: F.nll_loss(x[:3], i), 24 + 12 + 2 * 4),
    "no bias": (lambda x, y, i, m: torch.addmm(y[:, :10], x, x.t(), beta=0), 800 + 400),
    "foreach": (lambda x, y, i, m: torch._foreach_mul_([x, y], 2), 4 * 800),
    "foreach with results": (lambda x, y, i, m: torch._foreach_neg([x, y]), 4 * 800),
    "foreach copy": (lambda x, y, i, m: torch._foreach_copy_([x], [y]), 2 * 800),
    "a convolution that skips": (
        lambda x, y, i, m: F.conv1d(x[None], y[:5, :10, None], stride=2),
        400 + 200 + 4 * 5 * 10,
    ),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("case", CASES)
def test_an_op(case, device):
    action, expected = CASES[case]
    with torch.device(device):
        x, y, i = torch.ones(10, 20), torch.ones(10, 20), torch.zeros(3, dtype=torch.long)
    assert moved(action, x, y, i, x > 0) == expected


def test_an_op_that_returns_its_operand_is_free():
    x = torch.ones(10)
    with torch.inference_mode():  # a mode then sees ops that are made of others
        assert moved(lambda: (F.dropout(x, training=False), x.type_as(x), x.flatten())) == 0


def test_backward_ops_that_need_only_an_inputs_shape():
    x, target = torch.ones(3, 20, requires_grad=True), torch.zeros(3, dtype=torch.long)
    # The gradient and the total weight, the targets, and the result.
    assert moved(F.nll_loss(x, target).backward, only="nll_loss_backward") == 2 * 4 + 24 + 240
    pooled = F.avg_pool2d(torch.ones(1, 8, 8, requires_grad=True), 2)
    assert moved(pooled.backward, torch.ones(1, 4, 4), only="avg_pool2d_backward") == 4 * (16 + 64)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("trains", ["input", "weight"])
def test_one_gradient_of_a_convolution_reads_only_the_other_operand(trains, device):
    x = torch.ones(2, 3, 10, requires_grad=trains == "input", device=device)
    weight = torch.ones(5, 3, 1, requires_grad=trains == "weight", device=device)
    y = F.conv1d(x, weight)
    assert moved(y.backward, torch.ones_like(y), only="convolution_backward") == 4 * (100 + 60 + 15)


@pytest.mark.parametrize("look_up", [lambda x, i: x[i], lambda x, i: x.index_select(0, i)])
def test_the_gradient_of_a_lookup_fills_the_table_once(look_up):
    rows = look_up(torch.ones(1000, 10, requires_grad=True), torch.arange(3))
    assert 40_000 < moved(rows.backward, torch.ones(3, 10)) <= 40_000 + 24 + 3 * 120


def test_a_fused_optimizer_reads_four_tensors_and_writes_three():
    weight = torch.nn.Parameter(torch.ones(100))
    weight.grad = torch.ones(100)
    assert moved(torch.optim.AdamW([weight], fused=True).step, only="_fused_adamw_") == 7 * 400 + 4


def test_a_bag_reads_its_rows():
    table, indices, offsets = torch.ones(1000, 10), torch.arange(6), torch.tensor([0, 3])
    assert moved(F.embedding_bag, indices, table, offsets) == 48 + 16 + 6 * 40 + 2 * 40


def test_attention_writes_its_output_and_one_sum_for_each_query():
    q, k, v = (meta(2, 4, 128, 64, dtype=torch.bfloat16) for _ in range(3))
    queries = 2 * 4 * 128
    assert moved(aten._scaled_dot_product_flash_attention, q, k, v) == 4 * queries * 64 * 2 + queries * 4


def test_few_tokens_read_few_experts():
    tokens, experts, offsets = meta(2, 16), meta(8, 16, 32), meta(8, dtype=torch.int32)
    found = of_op(aten._grouped_mm.default, tokens, experts, offsets, result=meta(2, 32))
    assert found.bytes == 4 * (2 * 16 + 2 * 16 * 32 + 8 + 2 * 32)


def test_only_the_devices_side_counts():
    host, device = torch.ones(10), meta(10)
    assert of_op(aten.copy_.default, device, host, result=device) == (device.device, 40)
    assert of_op(aten._to_copy.default, device, result=host) == (device.device, 40)
    assert moved(torch.mul, device, torch.tensor(2.0)) == 80


def test_a_sparse_update_does_not_read_the_table():
    table = torch.ones(1000, 10)
    gradient = torch.eye(1000, 10).to_sparse()
    assert moved(table.add_, gradient) == 0
    assert moved(torch.mm, gradient, torch.ones(10, 2)) == 4 * 1000 * 2


@pytest.mark.filterwarnings("ignore")
def test_a_nested_tensor_has_no_padding():
    nested = torch.nested.nested_tensor([torch.ones(2, 5), torch.ones(4, 5)])
    assert moved(torch.relu, nested) == 2 * 4 * 30


def test_fake_tensors_count_unless_a_size_depends_on_data():
    with private.new_fake_mode():
        x = torch.ones(10)
        picked = x.nonzero()
        assert of_op(aten.neg.default, x, result=-x) == (torch.device("cpu"), 80)
        assert of_op(aten.neg.default, picked, result=-picked) is None


def test_collectives_and_higher_order_ops():
    x, y = meta(10), meta(10)
    assert of_op(torch.ops._c10d_functional.all_reduce.default, x, "sum", "0", result=y) is None
    assert of_op(torch.ops.higher_order.cond, True, None, None, (x,), result=(y,)) is None
    flex = torch.ops.higher_order.flex_attention
    assert of_op(flex, x, x, y, None, (meta(1000),), result=(meta(10), meta(2))).bytes == 4 * (20 + 12)


def test_another_librarys_op_is_not_taken_to_read_a_whole_table():
    @torch.library.custom_op("traffic_test::look_up", mutates_args=())
    def look_up(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return table[indices]

    assert moved(look_up, torch.ones(1000, 10), torch.arange(3)) == 24 + 2 * 120


def test_it_runs_no_op_of_its_own():
    x, sparse = torch.ones(4, 4), torch.eye(4).to_sparse()
    transposed, result = x.t(), x + x
    with Spy() as spy:
        assert of_op(aten.add.Tensor, x, transposed, result=result).bytes == 128
        assert of_op(aten.add.Tensor, x, sparse, result=result).bytes == 64
    assert spy.seen == []
