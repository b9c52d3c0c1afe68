"""What only the values in a batch can tell, from a sample of the steps and without waiting for the device."""

import math
from collections.abc import Callable
from typing import Any

from mfu_meter.core.padding import Padding
from mfu_meter.flops.batch_amounts import Amounts, document_marks
from mfu_meter.flops.overrides import Overrides
from mfu_meter.timing.late_reads import LateReads


class BatchValues:
    """The training thread samples, and any thread may read the results. `varied` is called if batches differ."""

    def __init__(self, varied: Callable[[], None]) -> None:
        self.padding = Padding(varied)
        self.next_step: float = 0
        self._last_step = 0
        self._varied = varied
        self._reads: LateReads[bool] = LateReads()  # each labelled with whether its step's samples rest on it
        self._first_surprises: float | None = None
        self._has_miscounted = self._has_known = self._has_unknown = False

    @property
    def hides_samples(self) -> bool:
        """Whether the steps' samples, which shapes gave, add up to a wrong figure."""
        return self._has_miscounted or (self._has_known and self._has_unknown)

    def sample(self, step: int, batch: Any, amounts: Amounts, given: Overrides, step_seconds: float) -> None:
        """For a step's first batch. It does nothing before `next_step`."""
        if step < self.next_step:
            return
        self._last_step, self.next_step = step, math.inf  # if it fails, it would fail again
        self._check_samples(batch, amounts.samples, are_given=given.samples is not None)
        tokens = amounts.tokens if given.tokens is None else given.tokens
        self.next_step = step + self.padding.sample(batch, tokens, given.tokens is not None, step_seconds)

    def add(self, step: int, batch: Any, amounts: Amounts) -> None:
        """For a step's further batches."""
        if step == self._last_step:
            self._check_samples(batch, amounts.samples, are_given=False)
            self.padding.add(batch, amounts.tokens, False)

    def collect(self) -> None:
        self.padding.collect()
        self._collect_documents()

    def release(self) -> None:
        self.padding.release()
        self._reads.release()

    def _collect_documents(self) -> None:
        for surprises, has_counted in self._reads.arrived():
            self._has_miscounted |= has_counted and surprises > 0
            if self._first_surprises is None:
                self._first_surprises = surprises
            elif surprises != self._first_surprises:
                self._varied()

    def _check_samples(self, batch: Any, samples: int | None, *, are_given: bool) -> None:
        """Shapes cannot show that offsets are padded with empty documents, or that positions restart in a row."""
        if batch is None:
            return
        is_known = are_given or samples is not None
        self._has_known, self._has_unknown = self._has_known or is_known, self._has_unknown or not is_known
        if (found := document_marks(batch)) and self._reads.can_read(found.marks):
            before, after = found.marks[..., :-1], found.marks[..., 1:]
            surprises = after <= before if found.are_offsets else after < before
            self._reads.ask(surprises.count_nonzero(), is_known and not are_given)
        self._collect_documents()
