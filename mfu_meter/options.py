"""The options that every entry point takes, read from arguments and the environment, and checked."""

from __future__ import annotations

import difflib
import ipaddress
import json
import os
import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict
from urllib.parse import urlsplit

from mfu_meter.base.problems import log
from mfu_meter.base.quantities import parse_amount, parse_price
from mfu_meter.base.text import as_text
from mfu_meter.base.typed_text import check_free_text, split_pairs, unquoted
from mfu_meter.hardware.table import parse_precision

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

ENV_PREFIX = "MFU_METER_"
_WORDS_FOR_NONE = ("none", "null", "off", "false")  # YAML turns `off` into `false`
_OWN_LABELS = frozenset(
    {"run", "rank", "phase", "part", "outcome", "le", "quantile", "job", "instance"}
    | {"device", "gpu_uuid", "hostname", "precision", "attention", "peak_source", "version"}
)


class Keywords(TypedDict, total=False):
    """What type checkers see of the options. docs/options.md explains them."""

    enabled: bool
    run: str | None
    port: int | None
    host: str
    labels: Mapping[str, str | int | float] | None
    registry: CollectorRegistry | None
    peak_flops: float | str | Mapping[Any, float] | None
    precision: object
    flops_per_step: float | Callable[[Any], float] | None
    batch_replicas: int | None
    attention: str
    run_dir: str | os.PathLike[str] | None
    push_url: str | None
    textfile_dir: str | os.PathLike[str] | None
    discovery_dir: str | os.PathLike[str] | None
    price_per_hour: float | str | None
    summary: bool
    strict: bool


@dataclass(frozen=True)
class Options:
    enabled: bool = True
    run: str | None = None
    port: int | None = 19400
    host: str = "127.0.0.1"
    labels: Mapping[str, str] | None = None
    registry: CollectorRegistry | None = None
    peak_flops: float | str | Mapping[str, float] | None = None
    precision: str | None = None
    flops_per_step: float | Callable[[Any], float] | None = None
    batch_replicas: int | None = None
    attention: str = "full"
    run_dir: Path | None = None
    push_url: str | None = field(default=None, repr=False)  # may hold a password
    textfile_dir: Path | None = None
    discovery_dir: Path | None = None
    price_per_hour: float | None = None
    summary: bool = True
    strict: bool = False

    def __getstate__(self) -> dict[str, Any]:
        state = {**self.__dict__, "registry": None}  # a registry belongs to one process
        try:
            pickle.dumps(self.flops_per_step)
        except (pickle.PicklingError, AttributeError, TypeError):
            log.warning(
                "mfu_meter: flops_per_step cannot be sent to a spawned process, so FLOPs are counted "
                "there instead. Define it as a module-level function."
            )
            state["flops_per_step"] = None
        return state

    def __deepcopy__(self, memo: object) -> Options:
        return self


def read_options(arguments: Mapping[str, Any]) -> Options:
    """Arguments win over `MFU_METER_*` variables, except that `MFU_METER_ENABLED=0` always wins."""
    for name in arguments.keys() - _PARSERS.keys():
        close = difflib.get_close_matches(name, _PARSERS, n=1)
        fix = f"did you mean {close[0]}?" if close else f"the options are {', '.join(_PARSERS)}"
        raise TypeError(f"{name} is not an option of mfu_meter; {fix}")
    variables = _variables()
    if "enabled" in variables and not parse_option("enabled", variables["enabled"], ENV_PREFIX + "ENABLED"):
        return Options(enabled=False)
    values = {name: parse_option(name, value, name) for name, value in arguments.items()}
    for name, text in variables.items():
        if name not in values or (arguments[name] is None and name != "port"):
            values[name] = parse_option(name, text, ENV_PREFIX + name.upper())
    options = Options(**values)
    if options.discovery_dir and options.port is None:
        raise ValueError("discovery_dir has no port to announce, as port is None; use port=0 for a free one")
    return options


def parse_option(name: str, value: object, shown_as: str) -> Any:
    typed = unquoted(value) if isinstance(value, str) else value
    # In `Meter(run="off")` the word is a name: a program that wants no name passes None.
    says_none = isinstance(typed, str) and typed.lower() in _WORDS_FOR_NONE and shown_as != "run"
    if (value is None or says_none) and (name == "port" or getattr(Options, name) is None):
        return None
    try:
        return _PARSERS[name](typed)
    except ValueError as error:
        shown = shown_as if name == "push_url" else f"{shown_as}={value!r}"
        raise ValueError(f"{shown} {error}") from None


def _variables() -> dict[str, str]:
    found = {}
    for variable, text in os.environ.items():
        name = variable.removeprefix(ENV_PREFIX).lower()
        # Kubernetes sets MFU_METER_PORT=tcp://... in every pod once a Service is named mfu-meter.
        if not variable.startswith(ENV_PREFIX) or not unquoted(text) or text.startswith("tcp://"):
            continue
        if name in _PARSERS:
            found[name] = text
        elif close := difflib.get_close_matches(name, _PARSERS, n=1, cutoff=0.7):
            log.warning("mfu_meter: %s is ignored; did you mean %s?", variable, ENV_PREFIX + close[0].upper())
    return found


def _flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("is neither on nor off; write True or False (1 or 0)")
    return word in ("1", "true", "yes", "on")


def _whole(value: object, lowest: int, highest: int, fix: str) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        raise ValueError(f"is not a whole number from {lowest} to {highest}; {fix}")
    return int(value)


def _port(value: object) -> int:
    return _whole(value, 0, 65535, "use 0 for any free port, or None to serve nothing")


def _host(value: object) -> str:
    host = value.strip().strip("[]") if isinstance(value, str) else ""
    if host.lower() in _WORDS_FOR_NONE:
        raise ValueError("is not an address; to serve nothing, set port to none")
    try:
        ipaddress.ip_address(host)
    except ValueError:
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*\.?", host) or re.fullmatch(r"[\d.]+", host):
            raise ValueError("is not an address; write one such as 127.0.0.1, without a port") from None
    return host


def _run(value: object) -> str:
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


def _labels(value: object) -> dict[str, str]:
    labels = _mapping(value, "team=nlp,stage=pretrain", is_free_text=True)
    for name, text in labels.items():
        if not isinstance(name, str) or not re.fullmatch(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*", name):
            raise ValueError(f"has the name {name!r}; use letters, digits and _, and start with a letter")
        if name in _OWN_LABELS:
            raise ValueError(f"has {name!r}, which the meter or Prometheus sets; try 'my_{name}'")
        if not isinstance(text, str | int | float):
            raise ValueError(f"has {text!r} for {name}; give text or a number")
    return {name: as_text(text) for name, text in labels.items()}


def _registry(value: object) -> object:
    if not callable(getattr(value, "register", None)) or not hasattr(value, "collect"):
        raise ValueError("is not a registry; pass a prometheus_client.CollectorRegistry")
    return value


def parse_peak(value: object) -> float:
    peak = parse_amount(value)
    if peak < 1e6:
        raise ValueError(f"looks like TFLOP/s; write {peak:g}e12")
    return peak


def _peak_flops(value: object) -> float | str | dict[str, float]:
    if isinstance(value, str) and value.strip().lower() == "measure":
        return "measure"
    if isinstance(value, Mapping) or (isinstance(value, str) and re.search("[={]", value)):
        peaks = _mapping(value, "bf16=989e12,fp32=67e12")
        if not peaks:
            raise ValueError("is empty; give at least one precision, as in {'bf16': 989e12}")
        return {parse_precision(precision): _peak_of(precision, peak) for precision, peak in peaks.items()}
    return parse_peak(value)


def _peak_of(precision: object, value: object) -> float:
    try:
        return parse_peak(value)
    except ValueError as error:
        raise ValueError(f"has {value!r} for {precision}, which {error}") from None


def _attention(value: object) -> str:
    if (word := str(value).strip().lower()) not in ("full", "causal"):
        raise ValueError("is not a way to count attention; write 'full' or 'causal'")
    return word


def _folder(value: object) -> Path:
    text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not text.strip() or "\0" in text or "://" in text:
        raise ValueError("is not a folder; give a local or mounted path")
    # Made absolute now, because the program may change directory later.
    return Path(os.path.abspath(os.path.expanduser(text)))


def _push_url(value: object) -> str:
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


_PARSERS: dict[str, Callable[[object], object]] = {
    "enabled": _flag,
    "run": _run,
    "port": _port,
    "host": _host,
    "labels": _labels,
    "registry": _registry,
    "peak_flops": _peak_flops,
    "precision": parse_precision,
    "flops_per_step": lambda value: value if callable(value) else parse_amount(value),
    "batch_replicas": lambda value: _whole(value, 1, 1_000_000, "give the ranks that share one batch"),
    "attention": _attention,
    "run_dir": _folder,
    "push_url": _push_url,
    "textfile_dir": _folder,
    "discovery_dir": _folder,
    "price_per_hour": parse_price,
    "summary": _flag,
    "strict": _flag,
}
