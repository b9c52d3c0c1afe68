"""Numbers as people type and read them: `7B`, `989 TFLOPS`, `3.35 TB/s`, `40%`, `$2.69`."""

import math
import re
from numbers import Real

_NUMBER = r"(?P<sign>[+-]?)(?P<digits>[.,]?\d(?:[\d.,_'\u2019]|\s(?=\d))*)(?P<exponent>e[+-]?\d+)?"
_PREFIXES = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12, "p": 15, "e": 18, "z": 21, "y": 24}
_WORDS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_AMOUNT = re.compile(rf"{_NUMBER}\s*(?P<unit>{'|'.join(_WORDS)}|[kmbgtpezy]?)\s*(?:flops?(?:/s(?:ec)?)?)?")
_BANDWIDTH = re.compile(
    rf"{_NUMBER}\s*(?P<unit>[kmgt]?)(?:i?(?:b|bytes?|bits?))?\s*(?:(?:/|per)\s*s(?:ec(?:ond)?)?|ps)?"
)
# A small b after a capital prefix, or before `ps`, is bits. In `gb/s` it is only a lazy spelling.
_BITS = re.compile(r"(?i:bit)|[KMGT]i?b(?!yte)|bps")
_FRACTION = re.compile(rf"{_NUMBER}\s*(?P<unit>%?)")
_PRICE = re.compile(rf"[$€£]?\s*{_NUMBER}\s*(?P<unit>[$€£]|usd|eur|)\s*(?:/\s*(?:h|hr|hour))?")
# Ways to write digits, as the whole part and the decimals. The first that fits is taken.
_NOTATIONS = (
    re.compile(r"(\d[\d_]*|)(?:\.(\d*))?"),  # 1234.5
    re.compile(r"([1-9]\d{0,2}(?:,\d{3})+)(?:\.(\d*))?"),  # 1,234.5
    re.compile(r"(\d*),(\d+)"),  # 1234,5
    re.compile(r"([1-9]\d{0,2}(?:\.\d{3})+)(?:,(\d+))?"),  # 1.234,5
    re.compile(r"([1-9]\d{0,2}(?:[\s'\u2019]\d{3})+)(?:[.,](\d+))?"),  # 1 234,5 and 1'234.5
)
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3}")
_FASTEST_DEVICE_FLOPS = 15e15  # the highest figure in hardware/peaks.csv
_FASTEST_MEMORY = 1e14  # bytes per second; about ten times the highest there
_SLOWEST_MEMORY = 1e6  # a number below this was meant in GB/s or TB/s


def parse_amount(value: object, *, plausible: float = _FASTEST_DEVICE_FLOPS) -> float:
    """A positive count, FLOPs or FLOP/s.

    A comma as in `1,979` marks thousands where that gives at most `plausible`, and is otherwise refused.
    """
    number, scale = _split(value, _AMOUNT, "a number such as 3.6e20, 7B or '989 TFLOPS'", plausible)
    amount = number * _size_of(scale)
    if not 0 < amount < math.inf:
        raise ValueError("must be a finite number above zero")
    return amount


def parse_bandwidth(value: object) -> float:
    """Bytes per second."""
    number, prefix = _split(value, _BANDWIDTH, "a bandwidth such as 3.35e12 or '3.35 TB/s'", _FASTEST_MEMORY)
    text = value.strip() if isinstance(value, str) else ""
    is_binary = f"{prefix}ib" in text.lower()
    rate = number * (1024.0 ** (_PREFIXES[prefix] // 3) if is_binary else _size_of(prefix))
    if not 0 < rate < math.inf:
        raise ValueError("must be a finite number above zero")
    if _BITS.search(text):
        as_typed, divided = (format_si(amount, "B/s") for amount in (rate, rate / 8))
        raise ValueError(f"is in bits; write '{divided}', or '{as_typed}' if you meant bytes")
    if rate < _SLOWEST_MEMORY:
        unit = "TB/s" if number < 20 else "GB/s"  # no card has 20 TB/s, and few CPUs have under 20 GB/s
        raise ValueError(f"looks like {unit}; write '{number:g} {unit}'")
    if prefix == "t" and rate > _FASTEST_MEMORY:
        raise ValueError(f"looks like GB/s; write '{number:g} GB/s'")
    if prefix == "g" and re.match(r"[1-9]\.\d{3}\s*g", text.lower()):  # as a German datasheet has 2.039 GB/s
        raise ValueError(
            f"has a point that could mark thousands or decimals; write '{1000 * number:g} GB/s' or {rate:.3e}"
        )
    return rate


def parse_fraction(value: object) -> float:
    """A share from 0 to 1."""
    value = value.replace(",", ".") if isinstance(value, str) else value  # no share has thousands
    number, percent = _split(value, _FRACTION, "a share such as 40% or 0.4")
    if not percent and 1 < number <= 100:
        raise ValueError(f"is over 1; write {number:g}% or {number / 100:g}")
    fraction = number / 100 if percent else number
    if not 0 <= fraction <= 1:
        raise ValueError("must be between 0% and 100%")
    return fraction


def parse_price(value: object) -> float:
    number, _ = _split(value, _PRICE, "a price such as 2.69")
    if not 0 <= number < math.inf:
        raise ValueError("must be a finite price of zero or more, such as 2.69")
    return number


def _split(value: object, pattern: re.Pattern[str], wanted: str, plausible: float = 0) -> tuple[float, str]:
    if isinstance(value, Real) and not isinstance(value, bool):
        return float(value), ""
    match = pattern.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if match is None:
        raise ValueError(f"is not {wanted}")
    sign, digits, exponent, unit = (match[name] or "" for name in ("sign", "digits", "exponent", "unit"))
    notation = next(filter(None, (each.fullmatch(digits) for each in _NOTATIONS)), None)
    if notation is None:
        raise ValueError(
            f"has separators that are neither thousands nor decimals; write {wanted}, with a decimal point"
        )
    whole = re.sub(r"\D", "", notation[1])
    number = float(f"{sign}{whole}.{notation[2] or 0}{exponent}")
    # Before an exponent a comma is usually decimal, except in `1,979e12`, which is how TFLOP/s are written.
    is_plausible = number * _size_of(unit) <= plausible and exponent in ("", "e12")
    if _THOUSANDS_OR_DECIMALS.fullmatch(digits) and not is_plausible:
        thousands, decimals = (str(value).strip().replace(",", mark) for mark in ("", "."))
        raise ValueError(
            f"has a comma that could mark thousands or decimals; write {decimals} or {thousands}"
        )
    return number, unit


def _size_of(unit: str) -> float:
    return 10.0 ** {**_PREFIXES, **_WORDS}.get(unit, 0)


def format_si(value: float, unit: str = "") -> str:
    """`format_si(9.894e14, "FLOP/s")` is `989.4 TFLOP/s`."""
    power = min(max(int(math.log10(value) // 3), 0), 8) if value > 0 else 0
    return f"{value / 1000**power:.4g} {' kMGTPEZY'[power].strip()}{unit}".strip()


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 99.5 else f"{float(f'{rate:.3g}'):g}"


def format_seconds(seconds: float) -> str:
    if not seconds:
        return "0 s"
    for limit, size, unit in ((1, 1e-3, "ms"), (120, 1, "s"), (7200, 60, "min")):
        if abs(seconds) < limit:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds / 3600:,.1f} h"


def format_percent(fraction: float | None) -> str:
    if fraction is None:
        return "unknown"
    return f"{fraction:.2%}" if 0 < abs(fraction) < 0.01 else f"{fraction:.1%}"


def format_money(amount: float) -> str:
    decimals = min(1 - math.floor(math.log10(abs(amount))), 8) if 0 < abs(amount) < 0.1 else 2
    return f"{'-' * (amount < 0)}${abs(amount):,.{decimals}f}"
