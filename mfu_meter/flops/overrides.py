"""What a user says of a step, in place of what the meter would infer."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from mfu_meter.base.problems import Problems


class Overrides(NamedTuple):
    samples: float | None = None
    tokens: float | None = None
    flops: float | None = None


NO_OVERRIDES = Overrides()
# Most loops say the same of every step, and finding a named tuple is quicker than making one.
shared_overrides = lru_cache(Overrides)


def with_flops_per_step(
    overrides: Overrides, option: float | Callable[[Any], float], batch: Any, problems: Problems
) -> Overrides:
    """With the FLOPs that the option `flops_per_step` gives for this batch, unless its function fails."""
    if not callable(option):
        return shared_overrides(overrides.samples, overrides.tokens, option)
    try:
        flops = float(option(batch))
        if not 0 <= flops < math.inf:
            raise ValueError(f"it returned {flops}")
    except Exception as error:
        problems.failed("calling flops_per_step, so such steps are counted instead", error)
        return overrides
    return shared_overrides(overrides.samples, overrides.tokens, flops)
