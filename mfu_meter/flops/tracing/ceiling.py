"""`Trace.ceiling`: the best that a traced step could do on a card, which need not be in this machine."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch

from mfu_meter.base.problems import describe
from mfu_meter.flops.roofline import OpCost, traffic_of
from mfu_meter.flops.tracing.meta_step import META, run_on_meta
from mfu_meter.flops.tracing.program import Program
from mfu_meter.hardware.peak import NEGLIGIBLE_PRECISION_SHARE
from mfu_meter.hardware.precision import DTYPES, Kernel, precision_on_card
from mfu_meter.hardware.table import Card, one_card
from mfu_meter.options import parse_option

# How many times a fused update moves the size of the weights. It reads them and their gradients and writes them,
# and it reads and writes each of its states.
_UPDATE_PASSES = {"sgd": 3, "momentum": 3 + 2, "adam": 3 + 2 * 2, "adamw": 3 + 2 * 2}
_PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
_RECURRENT = re.compile(r"aten::(lstm|gru|rnn_tanh|rnn_relu)")
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)


class Ceiling(NamedTuple):
    """Of one step. It is a bound, and not a forecast."""

    ceiling_mfu: float
    least_seconds: float
    bytes_moved: int
    peak_flops: float  # of the step's mix of precisions, as in a snapshot
    memory_bandwidth: float


def ceiling_of(
    program: Program,
    model_flops: float,
    device: str | None,
    *,
    precision: object,
    optimizer: str | None,
    peak_flops: object,
    memory_bandwidth: object,
) -> Ceiling:
    """The options are as the user gave them."""
    if device is not None and not isinstance(device, str):
        raise TypeError(f"device is a {type(device).__name__}; name a card, such as 'H100 SXM'")
    card = None if device is None else one_card(device)
    bandwidth = _bandwidth(card, memory_bandwidth)
    given_peaks = parse_option("peak_flops", peak_flops, "peak_flops")
    if given_peaks == "measure" or not (card or given_peaks):
        raise ValueError("there is no peak; name a card, such as 'H100 SXM', or give peak_flops as a number")
    passes = _update_passes(optimizer)
    ops, trained_bytes = _costs(program, model_flops, card, _precision(precision))
    ops[OpCost(META, None, passes * trained_bytes)] += 1

    mix: dict[str, float] = defaultdict(float)
    for op, times in ops.items():
        if op.precision:
            mix[op.precision] += times * op.model_flops
    peaks = _peaks(card, given_peaks, mix)
    traffic = traffic_of(ops.items(), peaks, bandwidth)
    peak = sum(mix[name] for name in peaks) / sum(mix[name] / peaks[name] for name in peaks)
    mfu = model_flops / peak / traffic.floor_seconds
    return Ceiling(mfu, traffic.floor_seconds, round(traffic.bytes_moved), peak, bandwidth)


def _costs(
    program: Program, model_flops: float, card: Card | None, precision: str | None
) -> tuple[Counter[OpCost], int]:
    """Each op's cost, and the bytes of the weights that train."""
    autocast = DTYPES[precision] if precision in ("bf16", "fp16") else None
    precision_of = partial(precision_on_card, card, allow_tf32=precision == "tf32")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            costs = run_on_meta(program, autocast, precision_of)
    except Exception as error:
        raise RuntimeError(
            f"the model's backward does not run on the meta device ({describe(error)}). mfu_meter.Meter gives "
            "the ceiling of a real step."
        ) from error
    # All that was not run is taken as one kernel, which can only raise the ceiling.
    rest = max(model_flops - sum(times * op.model_flops for op, times in costs.ops.items()), 0)
    kernel: Kernel = "rnn" if any(map(_RECURRENT.fullmatch, costs.opaque_ops)) else "matmul"
    rest_precision = precision_of(autocast or _main_dtype(program), kernel) if rest else None
    running = rest / 2 if any(map(_ATTENTION.search, costs.opaque_ops)) else rest  # it may be causal
    costs.ops[OpCost(META, None, costs.opaque_bytes, rest_precision, rest, running)] += 1
    if precision in ("fp32", "tf32") and not any(op.precision in ("fp32", "tf32") for op in costs.ops):
        raise ValueError(
            f"precision={precision!r}, but nothing was traced in it; trace model.float() instead"
        )
    return costs.ops, costs.trained_bytes


def _main_dtype(program: Program) -> torch.dtype:
    """That of the model's largest input or weight."""
    types = [each.type for each in program.inputs if each.type and each.type.dtype.is_floating_point]
    return max(types, key=lambda each: torch.Size(each.shape).numel()).dtype if types else torch.float32


def _precision(given: object) -> str | None:
    precision: str | None = parse_option("precision", given, "precision")
    if precision not in (None, *_PRECISIONS):
        raise ValueError(
            f"precision={given!r} is none of {', '.join(_PRECISIONS)}; convert the model to it before you trace"
        )
    return precision


def _update_passes(optimizer: object) -> int:
    if optimizer is None:
        return 0
    if (name := str(optimizer).strip().lower()) not in _UPDATE_PASSES:
        shown = repr(optimizer) if isinstance(optimizer, str) else "..."  # an optimizer's repr has many lines
        raise ValueError(f"optimizer={shown} is none of the names {', '.join(map(repr, _UPDATE_PASSES))}")
    return _UPDATE_PASSES[name]


def _bandwidth(card: Card | None, given: object) -> float:
    bandwidth: float | None = parse_option("memory_bandwidth", given, "memory_bandwidth")
    if bandwidth := bandwidth or (card.memory_bytes_per_second if card else None):
        return bandwidth
    cause = f"the table has no bandwidth for {card.name}" if card else "no card is named"
    raise ValueError(f"{cause}; give one, as in memory_bandwidth='3.35 TB/s'")


def _peaks(
    card: Card | None, given: float | Mapping[str, float] | None, mix: Mapping[str, float]
) -> dict[str, float]:
    """The peaks of the precisions in `mix`, which has the FLOPs of each."""
    if isinstance(given, float):
        return dict.fromkeys(mix, given)
    known = {**(card.peaks if card else {}), **(given or {})}
    for precision, flops in mix.items():
        if precision not in known and flops >= NEGLIGIBLE_PRECISION_SHARE * sum(mix.values()):
            half = [name for name in ("bf16", "fp16") if name in known]
            instead = f"use precision={half[0]!r}, or " if half else ""
            owner = card.name if card else "peak_flops"
            raise ValueError(
                f"{owner} has no {precision} peak; {instead}add {precision} to peak_flops={{...}}"
            )
    return {precision: known[precision] for precision in mix if precision in known}
