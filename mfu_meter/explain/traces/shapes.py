"""A matmul's sizes, FLOPs and bytes, from the inputs that the profiler recorded for its op."""

import math
import re
from typing import NamedTuple

# By op, the place of its left matrix among the inputs. An input before that is added to the product.
_LEFT_MATRIX = {
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::_scaled_mm", "aten::_int_mm"), 0),
    **dict.fromkeys(("aten::addmm", "aten::addmm_", "aten::_addmm_activation"), 1),
    **dict.fromkeys(("aten::baddbmm", "aten::baddbmm_"), 1),
}
_PRECISIONS = {
    "double": "fp64",
    "float": "fp32",
    "c10::BFloat16": "bf16",
    "c10::Half": "fp16",
    "c10::Float8": "fp8",
    "signed char": "int8",
}
# Of an element of an input, and of the result. The 8-bit ops accumulate into a wider type.
_ELEMENT_BYTES = {
    "fp64": (8, 8),
    "fp32": (4, 4),
    "bf16": (2, 2),
    "fp16": (2, 2),
    "fp8": (1, 2),
    "int8": (1, 4),
}


class Shape(NamedTuple):
    """`batch` products of an m x k and a k x n matrix."""

    op: str
    precision: str
    batch: int
    m: int
    k: int
    n: int
    bias_elements: int

    @property
    def flops(self) -> int:
        """With one addition for each element of the result if there is a bias, as TraceLens counts."""
        return self.batch * self.m * self.n * (2 * self.k + bool(self.bias_elements))

    @property
    def bytes_moved(self) -> int:
        """Each input is read once, and the result is written once."""
        input_bytes, result_bytes = _ELEMENT_BYTES[self.precision]
        inputs = self.batch * self.k * (self.m + self.n) + self.bias_elements
        return inputs * input_bytes + self.batch * self.m * self.n * result_bytes


def shape_of(op: str, dims: object, types: object) -> Shape | None:
    """None unless the op is a matmul with recorded inputs that make sense, in a known precision."""
    place = _LEFT_MATRIX.get(op)
    if place is None or not isinstance(dims, list) or not isinstance(types, list):
        return None
    inputs = [sizes for each in dims[: place + 2] if (sizes := _sizes(each)) is not None]
    if min(len(inputs), len(types)) < place + 2:
        return None
    left, right = inputs[place:]
    if len(left) not in (2, 3) or len(right) != len(left) or [*left[:-2], left[-1]] != right[:-1]:
        return None
    precision = _PRECISIONS.get(re.sub(r"_e\dm\d\w*", "", str(types[place])))
    if precision is None:
        return None
    bias_elements = math.prod(inputs[0]) if place else 0
    return Shape(op, precision, math.prod(left[:-2]), left[-2], left[-1], right[-1], bias_elements)


def whole(value: object) -> int | None:
    """Tools that rewrite a trace may quote its whole numbers, or give them a decimal point."""
    if isinstance(value, str) and (quoted := re.fullmatch(r"([0-9]{1,19})(\.0*)?", value)):
        value = int(quoted[1])
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 2**64 else None


def _sizes(dims: object) -> list[int] | None:
    if not isinstance(dims, list) or len(dims) > 3:
        return None
    sizes = [size for each in dims if (size := whole(each))]
    return sizes if len(sizes) == len(dims) else None
