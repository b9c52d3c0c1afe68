"""Draws the steps on which the meter does something slow. All ranks draw alike, so they are slowed together.

One step is drawn from each block of `gap` steps, so that no period in a loop can hide from the draws. Gaps are powers
of two, and a step that is drawn at one gap is drawn at each smaller gap too. So ranks need not agree on the gap.
"""

import math

# Only a first count of its shape may slow this step, so that a run has an MFU by then.
QUIET_STEP = 7


def gap_below(steps: float) -> int:
    return 1 << max(math.floor(math.log2(min(max(steps, 1), 2**40))), 0)


def gap_above(steps: float) -> int:
    return gap_below(2 * steps - 1e-9)


def is_drawn(step: int, gap: int, seed: int = 0) -> bool:
    return _drawn(step // gap, gap, seed) == step


def next_drawn(step: int, gap: int, seed: int = 0) -> int:
    """From the block after the one that holds `step`."""
    return _drawn(step // gap + 1, gap, seed)


def _drawn(block: int, gap: int, seed: int) -> int:
    """Picks one half of the block, and so on down. The hash of whole numbers is the same in every process."""
    while gap > 1:
        block, gap = 2 * block + (hash((seed, gap, block)) >> 24 & 1), gap // 2
    return block
