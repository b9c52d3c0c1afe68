"""Counts the tokens that a generation produced, without the padding after each sequence's end."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfu_meter.timing.late_reads import LateReads
from mfu_meter.timing.marks import Generated


class Endings(NamedTuple):
    """How a sequence's end shows."""

    end_tokens: Sequence[int]  # the first of these is its last token
    padding: int | None  # follows it, if something else may have ended it


class GeneratedTokens:
    """For the training thread. It never waits for the device, and gives each count to `report` once it is there."""

    def __init__(self, report: Callable[[Generated], None]) -> None:
        self._report = report
        self._reads: LateReads[Generated] = LateReads()  # each is as if all its slots were idle

    def add(self, new: Tensor, endings: Endings, held: int | None, kind: str) -> None:
        """`new` is the ids that follow the prompts."""
        self.collect()
        slots = new.numel()
        if not endings.end_tokens:  # transformers then pads nothing
            self._report(Generated(held, kind, slots, 0))
        elif self._reads.can_read(new):
            self._reads.ask(_real_tokens(new, endings), Generated(held, kind, 0, slots))
            if new.is_cpu:
                self.collect()

    def collect(self) -> bool:
        """Whether any count had arrived."""
        arrived = list(self._reads.arrived())
        for tokens, asked in arrived:
            self._report(asked._replace(tokens=tokens, idle_slots=asked.idle_slots - tokens))
        return bool(arrived)

    def release(self) -> None:
        self._reads.release()


def _real_tokens(new: Tensor, endings: Endings) -> Any:
    is_end = torch.zeros_like(new, dtype=torch.bool)
    for token in endings.end_tokens:
        is_end |= new == token
    is_real = is_end.cumsum(1) == is_end  # no end has come before it
    if endings.padding is not None:
        is_real &= (is_end | (new != endings.padding)).flip(1).cumsum(1).flip(1) > 0
    return is_real.sum()
