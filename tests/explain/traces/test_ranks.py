import pytest

from mfu_meter.explain.traces.ranks import slowest_of
from tests.explain.traces.handmade import analysis_of, annotation, kernel, of_rank, op


def rank(number, joins_at, *, world_size=4, more=()):
    """Computes until it joins a collective, which ends at the same time on every rank."""
    events = [kernel("gemm", 0, joins_at), kernel("nccl", joins_at, 10_000), *more]
    return analysis_of(events, **of_rank(number, world_size))


def test_the_slowest_rank_is_the_one_that_waits_least():
    slowest = slowest_of([rank(0, 5000), rank(1, 4000), rank(2, 9000), rank(3, 6000)])
    assert slowest.rank == 2 and "4.0 ms" in slowest.reason  # the middle one waits 5 ms, and this one 1


def test_a_rank_that_is_late_on_the_host_is_the_slowest_though_it_computes_least():
    late = analysis_of([kernel("gemm", 0, 1000), kernel("nccl", 9000, 10_000)], **of_rank(1))
    assert slowest_of([rank(0, 5000), late]).rank == 1


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda: rank(1, 5050), "about as long"),
        (lambda: rank(0, 9000), "not different ranks"),
        (lambda: rank(None, 9000), "not different ranks"),
        (lambda: rank(1, 9000, world_size=8), "not different ranks"),
        (lambda: rank(1, 9000, more=[annotation("ProfilerStep#1", 0, 9), op("aten::mm", 1, 2)]), "steps"),
        (lambda: rank(1, 10_000), "have collectives"),
    ],
)
def test_no_rank_is_blamed_without_evidence(other, reason):
    slowest = slowest_of([rank(0, 5000), other()])
    assert slowest.rank is None and reason in slowest.reason
