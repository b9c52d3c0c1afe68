"""The precision that an op really runs in, which its dtype does not always tell."""

import os
from functools import cache
from typing import Literal

import torch

from mfu_meter.hardware.table import Card, parse_precision

# The kinds of op that differ in whether they use TF32. The first three are torch's names for their settings.
Kernel = Literal["matmul", "conv", "rnn", "attention"]

DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
}


def precision_of(dtype: torch.dtype, device: torch.device, kernel: Kernel) -> str:
    if dtype.is_complex:
        dtype = dtype.to_real()
    if dtype == torch.float32 and _uses_tf32(device, kernel):
        return "tf32"
    return _name_of(dtype)


@cache
def _name_of(dtype: torch.dtype) -> str:
    try:
        return parse_precision(dtype)
    except ValueError:
        return str(dtype).removeprefix("torch.")


def precision_on_card(card: Card | None, dtype: torch.dtype, kernel: Kernel, *, allow_tf32: bool) -> str:
    """On a card of the table, by torch's settings here. `allow_tf32` also lets matmuls use it if they do not."""
    precision = precision_of(dtype, torch.device("meta"), kernel)
    if precision != "fp32":
        return precision
    has_tf32 = card is not None and "tf32" in card.peaks
    if kernel == "attention":
        return "tf32" if card and has_tf32 and "NVIDIA" in card.reported_names[0] else "fp32"
    # By default convolutions and RNNs use TF32, but that setting is cuDNN's.
    follows_setting = has_tf32 and (kernel == "matmul" or (card and "NVIDIA" in card.reported_names[0]))
    return "tf32" if allow_tf32 or (follows_setting and _is_set_to_tf32(kernel)) else "fp32"


def passes_of(precision: str, kernel: Kernel) -> int:
    """Fused attention keeps fp32's accuracy by running each product three times in TF32, whatever the settings."""
    return 3 if (precision, kernel) == ("tf32", "attention") else 1


def _uses_tf32(device: torch.device, kernel: Kernel) -> bool:
    # Only `fp32_precision` is safe to read: the older getters raise once a program has set it.
    if kernel == "attention":
        is_nvidia = device.type == "cuda" and not torch.version.hip
        return is_nvidia and torch.cuda.get_device_properties(device).major >= 8
    if device.type == "xpu":
        return bool(getattr(torch.backends.mkldnn, kernel).fp32_precision == "tf32")
    if device.type != "cuda":
        return False
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # ROCm's capability numbers do not mean what NVIDIA's do. gfx942 is the MI300.
        capable = kernel == "matmul" and properties.gcnArchName.startswith("gfx942")
    else:  # TF32 came with Ampere, whose capability is 8
        capable = properties.major >= 8 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    return bool(capable and _is_set_to_tf32(kernel))


def _is_set_to_tf32(kernel: Kernel) -> bool:
    setting = torch.backends.cuda.matmul if kernel == "matmul" else getattr(torch.backends.cudnn, kernel)
    return bool(setting.fp32_precision == "tf32")
