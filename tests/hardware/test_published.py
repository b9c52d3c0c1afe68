"""Published MFU results, reproduced by a meter that is told each run's FLOPs and shown its speed."""

import pytest
from pytest import approx

from mfu_meter import Meter


def per_token(params, layers, width, length):
    """PaLM's formula (arXiv:2204.02311, appendix B)."""
    return 6 * params + 12 * layers * width * length


# FLOPs per token, tokens per second, devices, peak, percent, tolerance in points.
PUBLISHED = {
    # arXiv:2204.02311, appendix B
    "PaLM 540B": (per_token(540.35e9, 118, 12288, 2048), 238300, 6144, 275e12, 46.2, 0.1),
    # arXiv:2205.05198, tables 3 and 5
    "Megatron 22B": (139594825728, 7447.3, 8, 312e12, 41.5, 0.2),
    "Megatron 175B": (1076442955776, 9532.5, 64, 312e12, 51.4, 0.2),
    "Megatron 530B": (3230033510400, 15158.3, 280, 312e12, 56.0, 0.2),
    "Megatron 1T": (6128192716800, 14667.4, 512, 312e12, 56.3, 0.2),
    # mosaicml/llm-foundry, scripts/train/benchmarking/README.md
    "MPT 7B on H100": (per_token(6658859008, 32, 4096, 2048), 85144, 8, 989.5e12, 46.44, 0.02),
    "MPT 7B on A100": (per_token(6658859008, 32, 4096, 2048), 37130, 8, 312e12, 64.23, 0.02),
    "MPT 7B at 64k on H100": (per_token(6918905856, 32, 4096, 65536), 15654, 8, 989.5e12, 28.59, 0.02),
    "MPT 70B on H100": (per_token(64862437376, 80, 8192, 2048), 515636, 512, 989.5e12, 41.25, 0.02),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_mfu(clock, name):
    flops_per_token, tokens_per_second, devices, peak, percent, tolerance = PUBLISHED[name]
    tokens = 8192
    with Meter(peak_flops=peak, flops_per_step=tokens * flops_per_token) as meter:
        for _ in range(3):
            with meter.step(tokens=tokens):
                clock.sleep(tokens / (tokens_per_second / devices))
    assert 100 * meter.snapshot().mfu == approx(percent, abs=tolerance)
    assert meter.snapshot().tokens_per_second * devices == approx(tokens_per_second)
