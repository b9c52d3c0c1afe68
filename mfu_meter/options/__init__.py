"""The options that every entry point takes, read from arguments and the environment, and checked."""

# ruff: noqa: RUF009  (`_option` returns a dataclass field, not a shared default)

from __future__ import annotations

import difflib
import os
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeVar

from mfu_meter.base.problems import log
from mfu_meter.base.quantities import parse_bandwidth, parse_price
from mfu_meter.base.typed_text import unquoted
from mfu_meter.hardware.table import parse_precision
from mfu_meter.options import parsers

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

Value = TypeVar("Value")

ENV_PREFIX = "MFU_METER_"


class Flag(NamedTuple):
    """How `--help` shows an option."""

    metavar: str
    help: str


def _option(default: Value, parse: Callable[[object], object], *flag: str, is_secret: bool = False) -> Value:
    """A field of `Options`. With a metavar and a help text in `flag`, `run` and `demo` take it as a flag."""
    metadata = {"parse": parse, "flag": Flag(*flag) if flag else None}
    return field(default=default, repr=not is_secret, metadata=metadata)


@dataclass(frozen=True)
class Options:
    """The checked options. Each field declares a keyword, its `MFU_METER_*` variable and its flag.

    Pickled callbacks refer to this class and its fields by name. docs/options.md explains each option.
    """

    enabled: bool = _option(True, parsers.switch)
    run: str | None = _option(None, parsers.run_name, "NAME", "the run's name")
    port: int | None = _option(
        19400,
        parsers.port,
        "PORT",
        "for the live page and /metrics: 19400 by default, 0 for any, none for no server",
    )
    host: str = _option(
        "127.0.0.1", parsers.host, "ADDRESS", "the address to listen on: 127.0.0.1 by default"
    )
    labels: Mapping[str, str] | None = _option(
        None, parsers.labels, "A=B,C=D", "more labels for every series"
    )
    registry: CollectorRegistry | None = _option(None, parsers.registry)
    peak_flops: float | str | Mapping[str, float] | None = _option(
        None, parsers.peak_flops, "FLOP/S", "one device's peak, or `measure`"
    )
    precision: str | None = _option(None, parse_precision, "NAME", "pin the peak to this precision")
    flops_per_step: float | Callable[[Any], float] | None = _option(
        None, parsers.flops_per_step, "FLOPS", "use this in place of the count"
    )
    batch_replicas: int | None = _option(None, parsers.batch_replicas, "N", "ranks that share one batch")
    attention: str = _option("full", parsers.attention, "full|causal|masked", "how attention is counted")
    run_dir: Path | None = _option(
        None, parsers.folder, "DIR", "a folder for the run's ledger and figures, which `report` reads"
    )
    push_url: str | None = _option(None, parsers.push_url, "URL", "a Pushgateway", is_secret=True)
    textfile_dir: Path | None = _option(None, parsers.folder, "DIR", "node_exporter's textfile folder")
    discovery_dir: Path | None = _option(None, parsers.folder, "DIR", "a folder for Prometheus's file_sd")
    price_per_hour: float | None = _option(None, parse_price, "PRICE", "of one device")
    summary: bool | str = _option(
        True,
        parsers.summary,
        "on|full|off",
        "what is printed: `full` for the whole report, `off` for nothing",
    )
    strict: bool = _option(False, parsers.switch)
    memory_bandwidth: float | None = _option(
        None, parse_bandwidth, "BYTES/S", "one device's memory bandwidth, such as '3.35 TB/s'"
    )
    explain: str = _option(
        "modules",
        parsers.explain,
        "modules|profile|off",
        "how a few steps are broken down: modules by default",
    )
    no_grad: str = _option(
        "auto",
        parsers.no_grad,
        "auto|work|eval",
        "what passes without a gradient are, outside a step: `work` for rollouts and inference",
    )
    sequence_shards: int = _option(
        1, parsers.sequence_shards, "N", "ranks that each get a slice of the same sequences"
    )
    total_steps: int | None = _option(
        None, parsers.total_steps, "N", "the whole run's optimizer steps, for the time and money left"
    )
    exit_wait_seconds: float = _option(
        35,
        parsers.exit_wait_seconds,
        "SECONDS",
        "the longest wait at exit for Prometheus to see the finish: 35 by default, 0 for none",
    )
    hang_seconds: float | str = _option(
        "auto",
        parsers.hang_seconds,
        "SECONDS",
        "the time without progress that is a hang: `auto` by default, `off` for no watch",
    )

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


# The one repeat of the names, which a test holds in step with `Options`. Type checkers take the keywords of
# `**options` only from a TypedDict that is written out. A ParamSpec could borrow the signature of `Options`,
# but it would make `model` positional-only, and refuse the looser types that are accepted here.
class Keywords(TypedDict, total=False):
    """The options as a caller may write them, for type checkers and editors."""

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
    summary: bool | str
    strict: bool
    memory_bandwidth: float | str | None
    explain: str | bool
    no_grad: str
    sequence_shards: int
    total_steps: int | float | str | None
    exit_wait_seconds: float | str | None
    hang_seconds: float | str | None


_FIELDS = {each.name: each for each in fields(Options)}
FLAGS: dict[str, Flag] = {name: flag for name, each in _FIELDS.items() if (flag := each.metadata["flag"])}


def read_options(arguments: Mapping[str, Any]) -> Options:
    """Arguments win over `MFU_METER_*` variables, except that `MFU_METER_ENABLED=0` always wins."""
    for name in arguments.keys() - _FIELDS.keys():
        close = difflib.get_close_matches(name, _FIELDS, n=1)
        fix = f"did you mean {close[0]}?" if close else f"the options are {', '.join(_FIELDS)}"
        raise TypeError(f"{name} is not an option of mfu_meter; {fix}")
    variables = _variables()
    if "enabled" in variables and not parse_option("enabled", variables["enabled"], ENV_PREFIX + "ENABLED"):
        return Options(enabled=False)
    values = {name: parse_option(name, value, name) for name, value in arguments.items()}
    for name, text in variables.items():
        # An argument of None counts as not given, except `port=None`, which means "serve nothing".
        if name not in values or (arguments[name] is None and name != "port"):
            values[name] = parse_option(name, text, ENV_PREFIX + name.upper())
    options = Options(**values)
    if options.discovery_dir and options.port is None:
        raise ValueError("discovery_dir has no port to announce, as port is None; use port=0 for a free one")
    return options


def parse_option(name: str, value: object, shown_as: str) -> Any:
    """`value` as `Options` holds it. An error calls it `shown_as`: the keyword, or the variable."""
    option = _FIELDS[name]
    typed = unquoted(value) if isinstance(value, str) else value
    # In `Meter(run="off")` the word is a name: a program that wants no name passes None.
    says_none = isinstance(typed, str) and typed.lower() in parsers.WORDS_FOR_NONE and shown_as != "run"
    if (value is None or says_none) and (name == "port" or option.default is None):
        return None
    try:
        return option.metadata["parse"](typed)
    except ValueError as error:
        shown = f"{shown_as}={value!r}" if option.repr else shown_as  # a secret is in no repr or message
        raise ValueError(f"{shown} {error}") from None


def _variables() -> dict[str, str]:
    found = {}
    for variable, text in os.environ.items():
        name = variable.removeprefix(ENV_PREFIX).lower()
        # Kubernetes sets MFU_METER_PORT=tcp://... in every pod once a Service is named mfu-meter.
        if not variable.startswith(ENV_PREFIX) or not unquoted(text) or text.startswith("tcp://"):
            continue
        if name in _FIELDS:
            found[name] = text
        elif close := difflib.get_close_matches(name, _FIELDS, n=1, cutoff=0.7):
            log.warning("mfu_meter: %s is ignored; did you mean %s?", variable, ENV_PREFIX + close[0].upper())
    return found
