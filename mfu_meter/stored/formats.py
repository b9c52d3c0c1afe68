"""The three formats, each with its table of migrations. tests/stored/ holds a sample of every version."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

from mfu_meter.base.versioned_json import Format, Unreadable
from mfu_meter.goodput.state import Ledger, State
from mfu_meter.snapshot import Details
from mfu_meter.stored.convert import from_record, to_record
from mfu_meter.stored.records import LedgerRecord, RankRecord, StateRecord

Stored = TypeVar("Stored", State, Ledger, Details)

FORMATS: dict[type, Format[Any]] = {
    State: Format("mfu_meter.state", StateRecord, migrations=()),
    Ledger: Format("mfu_meter.ledger", LedgerRecord, migrations=()),
    Details: Format("mfu_meter.rank", RankRecord, migrations=()),
}
_STATE_KEY = "mfu_meter"


def encode(value: State | Ledger | Details) -> bytes:
    return FORMATS[type(value)].encode(to_record(value))


def decode(kind: type[Stored], text: str | bytes) -> Stored:
    """Raises `Unreadable`."""
    value = from_record(FORMATS[kind].decode(text))
    if isinstance(value, State) and not value.totals.holds(value.totals.kept):
        raise Unreadable("is damaged: it keeps more step time than it spent")
    return cast(Stored, value)


def encode_ranks(ranks: Iterable[Details]) -> bytes:
    """A JSON list of what their files would hold."""
    return b"[" + b",".join(map(encode, ranks)) + b"]"


def decode_ranks(text: bytes) -> list[Details]:
    """Raises `Unreadable`."""
    try:
        ranks = [json.dumps(each) for each in json.loads(text)]
    except (ValueError, TypeError, RecursionError):
        raise Unreadable("is no list of ranks") from None
    return [decode(Details, each) for each in ranks]


def state_as_dict(state: State) -> dict[str, Any]:
    """One key and one text, since `torch.distributed.checkpoint` loads only the keys that it is shown."""
    return {_STATE_KEY: encode(state).decode()}


def state_from_dict(data: object) -> State:
    text = data.get(_STATE_KEY) if isinstance(data, Mapping) else None
    if not isinstance(text, str):
        raise Unreadable("is not one that state_dict() returned")
    return decode(State, text)
