"""Whether the meter can run at all on the torch that is installed."""

from functools import cache

import torch

from mfu_meter.base.problems import log

_OLDEST_TORCH = (2, 9)  # before it, any dispatch mode leaves a compiled model eager for good


def is_supported() -> bool:
    return _is_supported(str(torch.__version__))


@cache  # so that it warns once
def _is_supported(version: str) -> bool:
    major, minor = version.split(".")[:2]
    if (int(major), int(minor)) >= _OLDEST_TORCH:
        return True
    oldest = ".".join(map(str, _OLDEST_TORCH))
    log.warning(
        "mfu_meter: torch %s is older than %s, so nothing is metered. Upgrade torch.", version, oldest
    )
    return False
