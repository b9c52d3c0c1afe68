"""The row for generation, on real meters around a real `generate()`."""

import pytest
from pytest import approx

from tests.export import generating as g
from tests.grafana.boards import View
from tests.grafana.recording import END, EPOCH, Recording

PEAK, PRICE, SECONDS = 1e7, 36, 450
PREFILL_FLOPS = g.pass_flops(g.PROMPT, g.PROMPT, 1)
DECODE_FLOPS = sum(g.pass_flops(1, g.PROMPT + n, 1) for n in range(1, g.NEW))
SCORING_FLOPS = g.pass_flops(*[g.PROMPT + g.NEW] * 3)
DECODING_SECONDS = (g.NEW - 1) * g.DECODE_SECONDS
SECONDS_BY_KIND = {
    "training": g.PASS_SECONDS + g.BACKWARD_SECONDS,
    "prefill": g.PASS_SECONDS,
    "decode": DECODING_SECONDS,
    "other passes": g.PASS_SECONDS,
    "waiting": g.WAIT_SECONDS,
}
FLOPS_BY_KIND = {
    "training": 3 * SCORING_FLOPS,
    "prefill": PREFILL_FLOPS,
    "decode": DECODE_FLOPS,
    "other passes": SCORING_FLOPS,
}


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    recording = Recording()
    for rank in range(2):
        policy = g.Policy(lambda seconds: process.sleep(seconds))
        options = {"peak_flops": PEAK, "memory_bandwidth": 1e6, "price_per_hour": PRICE}
        with recording.process(
            run="rl", rank=rank, ranks=2, start=END - SECONDS, model=policy.model, **options
        ) as process:
            while process.clock.now < END:
                policy.round(process.meter)
    with recording.served(tmp_path_factory.mktemp("real")) as url:
        yield View(url, "run", EPOCH + END, 300, run="rl")


@pytest.mark.slow
def test_time_and_mfu_by_kind(board):
    shares = {kind: seconds / g.ROUND_SECONDS for kind, seconds in SECONDS_BY_KIND.items()}
    assert board.shown("Time by kind") == approx(shares, rel=0.03)
    mfus = {kind: flops / PEAK / SECONDS_BY_KIND[kind] for kind, flops in FLOPS_BY_KIND.items()}
    assert board.shown("MFU by kind") == approx(mfus, rel=0.01)
    assert board.number("MFU") == approx(sum(FLOPS_BY_KIND.values()) / PEAK / g.ROUND_SECONDS, rel=0.03)


def test_a_decode_reads_the_weights_and_a_little_more(board):
    weights = 4 * (4 * g.WIDTH * g.WIDTH + 3 * g.WIDTH * g.INNER + g.WIDTH * g.WORDS)
    assert weights < board.shown("MBU by kind")["decode"] * 1e6 * g.DECODE_SECONDS < 1.4 * weights


def test_speeds_tokens_and_cost(board):
    generated_per_second = g.BATCH * g.NEW / g.ROUND_SECONDS
    assert board.number("Prefill tokens/s") == approx(2 * g.BATCH * g.PROMPT / g.PASS_SECONDS)
    assert board.number("Decode tokens/s") == approx(2 * g.BATCH / g.DECODE_SECONDS)
    assert board.number("Generated tokens/s") == approx(2 * generated_per_second, rel=0.03)
    assert board.number("Tokens generated") == approx(2 * SECONDS * generated_per_second, rel=0.05)
    cost = board.number("Cost per million generated tokens")
    assert cost == approx(1e6 * PRICE / 3600 / generated_per_second, rel=0.03)
