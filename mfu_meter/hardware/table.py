"""The table of dense peaks, and how a device's name finds its row."""

import csv
import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources

PRECISIONS = ("fp64", "fp32", "tf32", "bf16", "fp16", "fp8", "fp4", "int8")
_SPELLINGS = {
    "64": "fp64",
    "float64": "fp64",
    "double": "fp64",
    "32": "fp32",
    "float32": "fp32",
    "float": "fp32",
    "16": "fp16",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "tensorfloat32": "tf32",
    "float8": "fp8",
    "mxfp8": "fp8",
    "float4": "fp4",
    "mxfp4": "fp4",
    "nvfp4": "fp4",
    **{precision: precision for precision in PRECISIONS},
}
# Words that never tell two parts apart.
_FILLER = frozenset({"nvidia", "tesla", "geforce", "amd", "instinct", "intel", "r", "gpu", "edition"})
_MEMORY = re.compile(r"\d+gb")
_MEMORY_SLACK = 0.05  # a card reports a little less than it is sold with
_MIG = re.compile(r"\bMIG\b", re.IGNORECASE)
# `GRID A100D-80C` has 80 GB of the board A100D, and `GRID A100D-3-40C` is a MIG slice of it.
_VGPU = re.compile(r"(GRID |NVIDIA )?(?P<board>\S+?)-((?P<slices>\d)-)?(?P<memory>\d+)[ABCQ](ME)?")


@dataclass(frozen=True)
class Card:
    """One row of peaks.csv."""

    name: str
    reported_names: tuple[str, ...]  # as torch gives them
    vague_names: tuple[str, ...]  # that other cards report too, and AMD's architectures
    # By a vGPU's name for the board: the GB of the profile that has all of it.
    vgpu_memories: Mapping[str, int]
    sm_count: int | None
    memory_gb: int | None  # given where a vague name needs it
    peaks: Mapping[str, float]  # FLOP/s by precision
    memory_bytes_per_second: float | None
    derived: bool  # computed from a sibling part, not published
    sources: str

    @property
    def half_peak(self) -> float | None:
        """The 16-bit peak: bf16, or fp16 on cards that predate it."""
        return self.peaks.get("bf16") or self.peaks.get("fp16")


def parse_precision(value: object) -> str:
    """`BF16`, `bfloat16`, `bf16-mixed` and `torch.bfloat16` are all `bf16`."""
    word = re.sub(r"^torch\.|[-_](mixed|true|e\dm\d\w*)$", "", str(value).strip().lower())
    if word not in _SPELLINGS:
        raise ValueError(f"names no precision ({value}); use one of {', '.join(PRECISIONS)}")
    return _SPELLINGS[word]


def lookup_peak(device: str, precision: object = "bf16", *, sm_count: int | None = None) -> float | None:
    """The dense peak in FLOP/s of a device, named as torch reports it, or None if it is not known.

    A MIG slice needs `sm_count`, and gets that share of the whole card. So does a name that fits several cards.
    """
    try:
        precision = parse_precision(precision)
    except ValueError as error:
        raise ValueError(f"precision {error}") from None
    card = find_card(device, sm_count)
    return card.peaks.get(precision) if card else None


def find_card(
    reported_name: str, sm_count: int | None = None, architecture: str = "", memory_bytes: int | None = None
) -> Card | None:
    """The row for a device, if all that it could be agree on the peaks."""
    found = possible_cards(reported_name, sm_count, architecture, memory_bytes)
    if not found or is_time_shared(reported_name) or any(card.peaks != found[0].peaks for card in found):
        return None
    card = found[0]
    if len({each.memory_bytes_per_second for each in found}) > 1:
        card = replace(card, memory_bytes_per_second=None)
    if sm_count is None or card.sm_count is None:
        return None if _is_slice(reported_name) else card
    if sm_count == card.sm_count:
        return card
    # A slice or partition has fewer SMs than its row, and some cards ship with more under one name.
    share = sm_count / card.sm_count
    peaks = {precision: peak * share for precision, peak in card.peaks.items()}
    return replace(card, peaks=peaks, sm_count=sm_count, memory_bytes_per_second=None)


@cache
def possible_cards(
    reported_name: str, sm_count: int | None = None, architecture: str = "", memory_bytes: int | None = None
) -> tuple[Card, ...]:
    """Every word of the name must be accounted for: a near miss is another part. `architecture` is AMD's."""
    name = _MIG.split(reported_name)[0].strip()
    if profile := _VGPU.fullmatch(name):
        return tuple(card for card in cards() if profile["board"] in card.vgpu_memories)
    words = _words(name)
    # Bandwidth goes with the memory: a P100 of 12 GB has the peaks of the 16 GB row, and 3/4 of its bandwidth.
    found = _named(words) or [
        card if words == _without_memory(words) else replace(card, memory_bytes_per_second=None)
        for card in cards()
        if any(_without_memory(words) == _without_memory(own) for own in _spellings(card))
    ]
    if found:
        return tuple([card for card in found if card.sm_count == sm_count] or found)
    told = (words, _words(architecture.partition(":")[0]))  # flags follow the architecture
    found = [card for card in cards() if any(_words(vague) in told for vague in card.vague_names)]
    return _narrowed(found, sm_count, memory_bytes)


def _narrowed(found: list[Card], sm_count: int | None, memory_bytes: int | None) -> tuple[Card, ...]:
    """A vague name fits a row only with that row's SMs, and gives its bandwidth only with its memory."""
    found = [card for card in found if sm_count in (None, card.sm_count)]
    same_memory = [
        card for card in found if abs((memory_bytes or 0) / 2**30 / (card.memory_gb or 1) - 1) < _MEMORY_SLACK
    ]
    return tuple(same_memory or [replace(card, memory_bytes_per_second=None) for card in found])


def is_time_shared(reported_name: str) -> bool:
    """True of a vGPU that takes turns with others. How many turns it gets is up to their load and the hypervisor."""
    profile = _VGPU.fullmatch(reported_name.strip())
    if profile is None or profile["slices"]:
        return False
    return not any(card.vgpu_memories.get(profile["board"]) == int(profile["memory"]) for card in cards())


def _is_slice(reported_name: str) -> bool:
    profile = _VGPU.fullmatch(reported_name.strip())
    return bool(_MIG.search(reported_name) or (profile and profile["slices"]))


def one_card(typed: str) -> Card:
    """The one row that a person means by `typed`. Otherwise a ValueError offers the choices."""
    found = search_cards(typed)
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(f"{typed!r} could be any of: {', '.join(card.name for card in found)}")
    close = difflib.get_close_matches(typed.upper(), [card.name.upper() for card in cards()], n=3)
    hint = f"did you mean {' or '.join(close)}?" if close else "`mfu-meter peaks --all` lists those that are"
    raise ValueError(f"no device called {typed!r} is known; {hint}")


def search_cards(typed: str) -> list[Card]:
    """The rows that a person may mean by `typed`, in any case."""
    words = _words(typed)
    if not words:
        return []
    # `4070` is the RTX 4070, and not also its Ti and SUPER.
    named = _named(words) or _named(words | {"rtx"})
    return named or [card for card in cards() if any(words <= own for own in _spellings(card))]


@cache
def cards() -> tuple[Card, ...]:
    text = resources.files(__package__).joinpath("peaks.csv").read_text(encoding="utf-8")
    return tuple(
        Card(
            name=row["device"],
            reported_names=tuple(row["reported_names"].split("|")),
            vague_names=tuple(filter(None, row["vague_names"].split("|"))),
            vgpu_memories={
                board: int(gb) for board, gb in re.findall(r"([^|]+)-(\d+)", row["vgpu_profiles"])
            },
            sm_count=int(row["sm_count"]) if row["sm_count"] else None,
            memory_gb=int(row["memory_gb"]) if row["memory_gb"] else None,
            peaks={precision: float(f"{row[precision]}e12") for precision in PRECISIONS if row[precision]},
            memory_bytes_per_second=float(row["memory_gb_per_second"] or 0) * 1e9 or None,
            derived=row["basis"] == "derived",
            sources=row["sources"],
        )
        for row in csv.DictReader(text.splitlines())
    )


def _named(words: frozenset[str]) -> list[Card]:
    return [card for card in cards() if words in _spellings(card)]


def _spellings(card: Card) -> list[frozenset[str]]:
    return [_words(name) for name in (card.name, *card.reported_names)]


def _words(name: str) -> frozenset[str]:
    """The words that tell parts apart. `SXM4` is `sxm`, `80 GB` is `80gb`, and `RTX4070Ti` is three words."""
    name = re.sub(r"sxm\d", "sxm", name.lower())
    name = re.sub(r"(?<=\d{4})(ti|d)\b", r" \1", name)
    name = re.sub(r"\b(rtx)(?=\d)", r"\1 ", re.sub(r"(?<=\d) gb\b", "gb", name))
    return frozenset(re.findall(r"[a-z0-9]+", name)) - _FILLER


def _without_memory(words: frozenset[str]) -> frozenset[str]:
    return frozenset(word for word in words if not _MEMORY.fullmatch(word))
