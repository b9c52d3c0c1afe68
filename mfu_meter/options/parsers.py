"""Checks the value of one option, which may be a Python object or text from a variable or a flag.

Each parser returns the value as `Options` holds it. Its ValueError completes the sentence "name=value ...",
and gives the fix.
"""

import ipaddress
import json
import math
import os
import re
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mfu_meter.base.quantities import parse_amount
from mfu_meter.base.text import as_text
from mfu_meter.base.typed_text import check_free_text, split_pairs, unquoted
from mfu_meter.hardware.table import parse_precision

WORDS_FOR_NONE = ("none", "null", "off", "false")  # YAML turns `off` into `false`
_RESERVED_LABELS = frozenset(
    {"run", "rank", "phase", "part", "outcome", "le", "quantile", "job", "instance"}
    | {"device", "gpu_uuid", "hostname", "precision", "attention", "peak_source", "version"}
)
# Any device is faster than 1e6 FLOP/s, and none reaches 1e6 TFLOP/s, so a lower peak is in the wrong unit.
_LOWEST_PEAK_FLOPS = 1e6
_SHORTEST_HANG_SECONDS = 0.1
_LONGEST_EXIT_WAIT_SECONDS = 300  # Prometheus itself takes a series for stale after five minutes


def switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("is neither on nor off; write True or False (1 or 0)")
    return word in ("1", "true", "yes", "on")


def summary(value: object) -> bool | str:
    try:
        return "full" if str(value).strip().lower() == "full" else switch(value)
    except ValueError:
        raise ValueError(
            "is neither on nor off; write True or False, or 'full' for the whole report"
        ) from None


def _whole(value: object, lowest: int, highest: int, fix: str) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        raise ValueError(f"is not a whole number from {lowest} to {highest}; {fix}")
    return int(value)


def port(value: object) -> int:
    return _whole(value, 0, 65535, "use 0 for any free port, or None to serve nothing")


def host(value: object) -> str:
    address = value.strip().strip("[]") if isinstance(value, str) else ""
    if address.lower() in WORDS_FOR_NONE:
        raise ValueError("is not an address; to serve nothing, set port to none")
    try:
        ipaddress.ip_address(address)
    except ValueError:
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*\.?", address) or re.fullmatch(r"[\d.]+", address):
            raise ValueError("is not an address; write one such as 127.0.0.1, without a port") from None
    return address


def run_name(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("is not a name; give some text, such as 'llama-8b'")
    return as_text(value)


def _mapping(value: object, example: str, *, is_free_text: bool = False) -> Mapping[Any, Any]:
    """A mapping, or its spelling in a variable: JSON, or `a=1,b=2`."""
    if isinstance(value, str) and value.startswith("{"):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(
                f"is not JSON ({error}); use double quotes and decimal points, or write {example}"
            ) from None
    elif isinstance(value, str) and (pairs := split_pairs(value)) is not None:
        if is_free_text:
            check_free_text(pairs)
        value = {pair.name: unquoted(pair.value) for pair in pairs}
    if not isinstance(value, Mapping):
        raise ValueError(f"is not a mapping; write a dict, or text such as {example}")
    return value


def labels(value: object) -> dict[str, str]:
    given = _mapping(value, "team=nlp,stage=pretrain", is_free_text=True)
    for name, text in given.items():
        if not isinstance(name, str) or not re.fullmatch(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*", name):
            raise ValueError(f"has the name {name!r}; use letters, digits and _, and start with a letter")
        if name in _RESERVED_LABELS:
            raise ValueError(f"has {name!r}, which the meter or Prometheus sets; try 'my_{name}'")
        if not isinstance(text, str | int | float):
            raise ValueError(f"has {text!r} for {name}; give text or a number")
    return {name: as_text(text) for name, text in given.items()}


def registry(value: object) -> object:
    if not callable(getattr(value, "register", None)) or not hasattr(value, "collect"):
        raise ValueError("is not a registry; pass a prometheus_client.CollectorRegistry")
    return value


def _one_peak(value: object) -> float:
    peak = parse_amount(value)
    if peak < _LOWEST_PEAK_FLOPS:
        raise ValueError(f"looks like TFLOP/s; write {peak:g}e12")
    return peak


def peak_flops(value: object) -> float | str | dict[str, float]:
    if isinstance(value, str) and value.strip().lower() == "measure":
        return "measure"
    if isinstance(value, Mapping) or (isinstance(value, str) and re.search("[={]", value)):
        peaks = _mapping(value, "bf16=989e12,fp32=67e12")
        if not peaks:
            raise ValueError("is empty; give at least one precision, as in {'bf16': 989e12}")
        return {parse_precision(precision): _peak_of(precision, peak) for precision, peak in peaks.items()}
    return _one_peak(value)


def _peak_of(precision: object, value: object) -> float:
    try:
        return _one_peak(value)
    except ValueError as error:
        raise ValueError(f"has {value!r} for {precision}, which {error}") from None


def flops_per_step(value: object) -> object:
    return value if callable(value) else parse_amount(value)


def batch_replicas(value: object) -> int:
    return _whole(value, 1, 1_000_000, "give the ranks that share one batch")


def sequence_shards(value: object) -> int:
    return _whole(value, 1, 1_000_000, "give the ranks that each get a slice of the same sequences")


def total_steps(value: object) -> int:
    steps = parse_amount(value)
    if steps != int(steps):
        raise ValueError("is not a whole number; give the optimizer steps of the whole run")
    return int(steps)


def exit_wait_seconds(value: object) -> float:
    if (seconds := _seconds(value)) is None or seconds > _LONGEST_EXIT_WAIT_SECONDS:
        raise ValueError(
            f"is not a time from 0 to {_LONGEST_EXIT_WAIT_SECONDS} s; write 35, or 0 for no wait"
        )
    return seconds


def hang_seconds(value: object) -> float | str:
    if value is None or str(value).strip().lower() == "auto":
        return "auto"
    if (seconds := _seconds(value)) is None or 0 < seconds < _SHORTEST_HANG_SECONDS:
        raise ValueError(f"is not a time of {_SHORTEST_HANG_SECONDS} s or more; write 120, 5m, auto or off")
    return seconds or math.inf


def _seconds(value: object) -> float | None:
    text = str(value).strip().lower()
    if text in (*WORDS_FOR_NONE, "no"):
        return 0
    found = re.fullmatch(r"(\d*[.,]?\d+|\d+\.)\s*(?:s|secs?|seconds?|(m|mins?|minutes?)|(h|hours?))?", text)
    return found and float(found[1].replace(",", ".")) * (60 if found[2] else 3600 if found[3] else 1)


def attention(value: object) -> str:
    if (word := str(value).strip().lower()) not in ("full", "causal", "masked"):
        raise ValueError("is not a way to count attention; write 'masked', 'full' or 'causal'")
    return word


def no_grad(value: object) -> str:
    if (word := str(value).strip().lower()) not in ("auto", "work", "eval"):
        raise ValueError(
            "does not say what passes without a gradient are; write 'work' for rollouts and inference, "
            "'eval' for evaluation, or 'auto'"
        )
    return word


def folder(value: object) -> Path:
    text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not text.strip() or "\0" in text or "://" in text:
        raise ValueError("is not a folder; give a local or mounted path")
    # Made absolute now, because the program may change directory later.
    return Path(os.path.abspath(os.path.expanduser(text)))


def push_url(value: object) -> str:
    url = value.strip() if isinstance(value, str) else ""
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if usable and not (parts.query or parts.fragment or "@" in parts.path or re.search(r"\s", url)):
            return url
    except ValueError:
        pass
    raise ValueError(
        "is not a Pushgateway's URL; write http(s)://[user:password@]host:9091, with the password "
        "percent-encoded (the value is not shown, as it may hold one)"
    )


def explain(value: object) -> str:
    word = str(value).strip().lower()
    # YAML turns `off` and `on` into booleans.
    word = "off" if word in (*WORDS_FOR_NONE, "no", "0") else word
    word = "modules" if word in ("true", "on", "yes", "1") else word
    if word not in ("modules", "profile", "off"):
        raise ValueError("is not one of 'modules', 'profile' and 'off'")
    return word
