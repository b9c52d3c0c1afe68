"""The share of the batches that is padding, from their attention masks and without waiting for the device."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfu_meter.flops.batch_amounts import PaddingMask, is_flattened, padding_masks
from mfu_meter.timing.late_reads import LateReads

# Reading a mask takes about 20 us, so every step is read if it lasts a thousand times that. Of quicker ones, one is
# drawn from each of ever longer blocks. Even where single rows vary wildly, the standard error is then about 1%.
_STEP_SECONDS = 0.02
_READS_PER_GROWTH, _LONGEST_BLOCK = 1024, 16
_TRIES, _BLOCK_WITHOUT_MASKS = 8, 200  # most jobs have no mask, and looking is not free


class _Sample(NamedTuple):
    steps: int  # that it stands for
    positions: int
    tokens: float | None  # the step's, if the masks are those of its tokens


class Padding:
    """The training thread samples, and any thread may read the shares. `varied` is called if batches differ."""

    def __init__(self, varied: Callable[[], None]) -> None:
        self._varied = varied
        self._reads: LateReads[_Sample] = LateReads()
        self._samples = 0
        self._block, self._place = 1, 0  # the steps that the next sample stands for, and which of them it is
        self._sampled_block = 1
        self._first_share: float | None = None
        self._is_known = False  # some batch has shown how many of its tokens are real
        # Each as the real ones and all: positions in masks, and the steps' tokens.
        self._positions = self._tokens = (0.0, 0.0)
        self._random = random.Random(0)

    @property
    def share(self) -> float | None:
        """Of the positions in masks, which may be frames of audio."""
        real, positions = self._positions
        return 1 - real / positions if positions else None

    @property
    def unpadded_share(self) -> float | None:
        """Of the steps' tokens."""
        real, tokens = self._tokens
        return real / tokens if tokens and self._is_known else None

    def sample(self, batch: Any, tokens: float | None, are_given: bool, step_seconds: float) -> int:
        """`tokens` are the step's. Returns the steps until the next sample."""
        self._sampled_block = self._block
        has_masks = self.add(batch, tokens, are_given)
        return self._draw_next(bool(has_masks or self._positions[1]), step_seconds)

    def add(self, batch: Any, tokens: float | None, are_given: bool) -> bool:
        """For each batch of the step that was sampled last. Returns whether it has masks."""
        masks, steps = padding_masks(batch), self._sampled_block
        if not masks:  # a collator may leave the mask out where nothing is padded
            self._is_known = self._is_known or is_flattened(batch)
            self._add_tokens(steps * (tokens or 0), steps * (tokens or 0))
        elif self._reads.can_read(masks[0].mask):
            positions = sum(each.mask.numel() for each in masks)
            real = [_real_positions(each) for each in masks if each.mask.device == masks[0].mask.device]
            sample = _Sample(steps, positions, tokens if are_given or tokens == positions else None)
            self._reads.ask(sum(real[1:], real[0]), sample)
        self.collect()
        return bool(masks)

    def collect(self) -> None:
        for real, (steps, positions, tokens) in self._reads.arrived():
            self._positions = self._positions[0] + steps * real, self._positions[1] + steps * positions
            if tokens is not None:  # a user who gives them may have left the padding out already
                self._is_known = True
                self._add_tokens(steps * min(real, tokens), steps * tokens)
            if self._first_share is None:
                self._first_share = real / positions
            elif real / positions != self._first_share:
                self._varied()

    def release(self) -> None:
        self._reads.release()

    def _draw_next(self, has_masks: bool, step_seconds: float) -> int:
        """Returns the steps until then."""
        rest, self._samples = self._block - self._place, self._samples + 1
        if has_masks:
            longest = min(1 + self._samples / _READS_PER_GROWTH, _LONGEST_BLOCK)
            self._block = max(int(min(_STEP_SECONDS / step_seconds, longest)), 1)
        else:
            self._block = 1 if self._samples < _TRIES else min(4 * self._samples, _BLOCK_WITHOUT_MASKS)
        self._place = self._random.randrange(self._block)
        return rest + self._place

    def _add_tokens(self, real: float, tokens: float) -> None:
        self._tokens = self._tokens[0] + real, self._tokens[1] + tokens


def _real_positions(padding: PaddingMask) -> Tensor:
    mask = padding.mask.detach() if padding.mask.requires_grad else padding.mask
    marked = mask.count_nonzero()
    if padding.marks_padding:
        return mask.numel() - marked
    # A mask with nothing above zero is additive, and then zero means real.
    return torch.where(mask.max() > 0, marked, mask.numel() - marked) if mask.is_floating_point() else marked
