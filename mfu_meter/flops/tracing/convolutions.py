"""Gets convolutions into a trace correctly. The tracer does not note `conv2d`, only the op that its kernel calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.torch_glue import private


class TracedConvolutions(TorchFunctionMode):
    """Under a function mode, `nn.TransformerEncoder` also stays off its fused path for inference."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        # The meta kernel calls no such op, and fails on the sizes that the tracer hands it.
        if name in _ON_META and getattr(args[0] if args else kwargs.get("input"), "is_meta", False):
            result = _ON_META[name](*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        # The tracer notes the result before autograd sets its `requires_grad`.
        if "conv" in name and (value := private.traced_value(result)):
            value.inferTypeFrom(result)
            if value.node().kind() == "aten::squeeze":  # it had no batch dimension
                next(value.node().inputs()).inferTypeFrom(result[None])
        return result


def add_meta_kernel(until: Cleanup) -> None:
    """Older torches have none for the op that the tracer notes."""
    until.add(private.override_on_meta("_convolution", lambda *arguments: torch.convolution(*arguments[:9])))


def _plain(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor:
    if padding == "same":
        filters = zip(_for_each_dim(dilation, weight), map(int, weight.shape[2:]), strict=True)
        totals = [spacing * (size - 1) for spacing, size in filters]
        padding = [total // 2 for total in totals]
        if any(total % 2 for total in totals):  # an even filter needs one more element at the far end
            input = pad(input, [side for total in reversed(totals) for side in (0, total % 2)])
    padding = 0 if padding == "valid" else padding
    return _convolve(input, weight, bias, (stride, padding, dilation, 0), groups, transposed=False)


def _transposed(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Tensor:
    return _convolve(
        input, weight, bias, (stride, padding, dilation, output_padding), groups, transposed=True
    )


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Sequence[Any],
    groups: Any,
    *,
    transposed: bool,
) -> Tensor:
    stride, padding, dilation, output_padding = (_for_each_dim(each, weight) for each in geometry)
    is_batched = input.dim() == weight.dim()
    batch = input if is_batched else input.unsqueeze(0)
    cudnn_flags = (False, False, True, True)  # of no account on the meta device
    result: Tensor = private.convolution(
        batch, weight, bias, stride, padding, dilation, transposed, output_padding, int(groups), *cudnn_flags
    )
    return result if is_batched else result.squeeze(0)


def _for_each_dim(setting: Any, weight: Tensor) -> list[int]:
    """A setting is one number, or one for each dimension. Under the tracer a number may be a tensor."""
    numbers = [int(each) for each in (setting if isinstance(setting, list | tuple) else [setting])]
    return numbers * (weight.dim() - 2) if len(numbers) == 1 else numbers


_ON_META: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _plain),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _transposed),
}
