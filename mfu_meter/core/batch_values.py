"""What only the values in a batch can tell: its padding, and whether its shapes give its samples."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mfu_meter.base.cadence import gap_below, next_drawn
from mfu_meter.flops.batch_amounts import Amounts, PaddingMask, document_marks, is_flattened, padding_masks
from mfu_meter.flops.estimating.records import Records
from mfu_meter.flops.formulas.pairs import MASKED
from mfu_meter.flops.overrides import Overrides
from mfu_meter.timing.late_reads import LateReads

# Reading a mask takes about 20 us, so every step is read if it lasts a thousand times that. Of quicker ones, one is
# drawn from each of ever longer blocks. Even where single rows vary wildly, the standard error is then about 1%.
_STEP_SECONDS = 0.02
_READS_PER_GROWTH, _LONGEST_BLOCK = 1024, 16
_TRIES, _BLOCK_WITHOUT_MASKS = 8, 256  # most jobs have no mask, and looking is not free
_BATCHES_VARY = "padding or packing differs by batch, so masked attention is an average of sampled steps."


class BatchValues:
    """The training thread reads a sample of the steps, without waiting for the device. Any thread may ask."""

    def __init__(self, reads: LateReads, records: Records) -> None:
        self.next_step: float = 0
        self._reads, self._records = reads, records
        self._samples = self._last_step = self._covered = (
            0  # up to this step, each has a sample that stands for it
        )
        self._block = 1  # that the next sample is drawn from
        self._weight = 1  # the steps that the last one stands for
        # Each as the real ones and all: positions in masks, and the steps' tokens.
        self._positions = self._tokens = (0.0, 0.0)
        self._knows_tokens = False  # some batch has shown how many of its tokens are real
        self._knew_samples: set[bool] = set()  # for each batch, whether its samples were known
        self._has_miscounted = False
        self._first: dict[str, float] = {}  # of each figure that shows whether batches vary

    @property
    def padding_share(self) -> float | None:
        """Of the positions in masks, which may be frames of audio."""
        real, positions = self._positions
        return 1 - real / positions if positions else None

    @property
    def unpadded_share(self) -> float | None:
        """Of the steps' tokens."""
        real, tokens = self._tokens
        return real / tokens if tokens and self._knows_tokens else None

    @property
    def hides_samples(self) -> bool:
        """Whether the steps' samples, which shapes gave, add up to a wrong figure."""
        return self._has_miscounted or len(self._knew_samples) > 1

    def sample(self, step: int, batch: Any, amounts: Amounts, given: Overrides, step_seconds: float) -> None:
        """For a step's first batch, from `next_step` on."""
        self._last_step, self._samples = step, self._samples + 1
        self.next_step = math.inf  # if it fails, it would fail again
        covered = (step // self._block + 1) * self._block - 1
        self._weight, self._covered = covered - self._covered, covered
        if self.add(step, batch, amounts, given) or self._positions[1]:
            block = min(_STEP_SECONDS / step_seconds, 1 + self._samples / _READS_PER_GROWTH, _LONGEST_BLOCK)
        else:
            block = 1 if self._samples < _TRIES else min(4 * self._samples, _BLOCK_WITHOUT_MASKS)
        self._block = gap_below(block)
        self.next_step = next_drawn(covered, self._block, seed=3)

    def add(self, step: int, batch: Any, amounts: Amounts, given: Overrides) -> bool:
        """For each of a step's batches. Returns whether it was read, and has masks."""
        if step != self._last_step:
            return False
        if batch is not None:
            self._check_samples(batch, amounts.samples, are_given=given.samples is not None)
        masks, tokens = padding_masks(batch), amounts.tokens if given.tokens is None else given.tokens
        if not masks:  # a collator may leave the mask out where nothing is padded
            self._knows_tokens = self._knows_tokens or is_flattened(batch)
            self._tokens = _plus(self._tokens, self._weight, tokens or 0, tokens or 0)
        elif self._reads.can_read(masks[0].mask):
            positions = sum(each.mask.numel() for each in masks)
            real = [_real_positions(each) for each in masks if each.mask.device == masks[0].mask.device]
            tokens = tokens if given.tokens is not None or tokens == positions else None
            self._reads.ask(sum(real[1:], real[0]), partial(self._add_masks, self._weight, positions, tokens))
        return bool(masks)

    def _add_masks(self, steps: int, positions: int, tokens: float | None, real: int) -> None:
        """`tokens` are the step's, if the masks are those of its tokens."""
        self._positions = _plus(self._positions, steps, real, positions)
        if tokens is not None:  # a user who gives them may have left the padding out already
            self._knows_tokens, self._tokens = True, _plus(self._tokens, steps, min(real, tokens), tokens)
        self._compare("padding", real / positions)

    def _check_samples(self, batch: Any, samples: int | None, *, are_given: bool) -> None:
        """Shapes cannot show that offsets are padded with empty documents, or that positions restart in a row."""

        def add_surprises(surprises: int) -> None:
            self._has_miscounted |= surprises > 0 and samples is not None and not are_given
            self._compare("documents", surprises)

        self._knew_samples.add(are_given or samples is not None)
        if (found := document_marks(batch)) and self._reads.can_read(found.marks):
            before, after = found.marks[..., :-1], found.marks[..., 1:]
            self._reads.ask(
                (after <= before if found.are_offsets else after < before).count_nonzero(), add_surprises
            )

    def _compare(self, name: str, figure: float) -> None:
        if figure != self._first.setdefault(name, figure) and self._records.attention == MASKED:
            self._records.doubt(_BATCHES_VARY)


def _plus(sums: tuple[float, float], times: int, real: float, whole: float) -> tuple[float, float]:
    return sums[0] + times * real, sums[1] + times * whole


def _real_positions(padding: PaddingMask) -> Tensor:
    mask = padding.mask.detach() if padding.mask.requires_grad else padding.mask
    marked = mask.count_nonzero()
    if padding.marks_padding:
        return mask.numel() - marked
    # A mask with nothing above zero is additive, and then zero means real.
    return torch.where(mask.max() > 0, marked, mask.numel() - marked) if mask.is_floating_point() else marked
