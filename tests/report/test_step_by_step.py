"""Each cause of waiting is planted and then removed, and its finding's gain is held against what that saved."""

import random
from statistics import fmean

import pytest
from pytest import approx

from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job
from tests.support.ranks import Work, simulated

KINDS = ("straggler", "uneven_ranks", "garbage_collection", "data_wait")


def scaled(times, flops=1):
    return Work(0.1 * times, 0.2 * times, flops=1e14 * flops)


def balanced(works):
    return [Work(*map(fmean, zip(*works, strict=True)))] * len(works)


def healthy(works):
    return [Work()] * len(works)


def sized(chance, ranks):
    return [scaled(size := chance.uniform(0.4, 1.6), size) for _ in range(ranks)]


def on_last(work):
    return lambda chance, ranks: [Work()] * (ranks - 1) + [work]


def on_any(work, share=1):
    return lambda chance, ranks: chance.sample(
        [work if chance.random() < share else Work()] + [Work()] * (ranks - 1), ranks
    )


# How a step's work is drawn, how it is fixed, the finding's kind, and a word of its advice.
CAUSES = {
    "a slow device": (on_last(scaled(1.4)), healthy, "straggler", "clocks"),
    "a slow loader": (on_last(Work(fetch=0.15)), healthy, "straggler", "num_workers"),
    "uneven batches": (sized, balanced, "uneven_ranks", "equal work"),
    "one rank with larger batches": (on_last(scaled(1.8, 1.8)), balanced, "uneven_ranks", "equal work"),
    "turns at being slow": (on_any(scaled(4)), balanced, "uneven_ranks", "equal work"),
    "a slow read now and then": (on_any(Work(fetch=0.3), 0.4), healthy, "data_wait", "num_workers"),
    "garbage collection": (on_any(Work(collecting=0.4), 0.2), healthy, "garbage_collection", "gc.freeze"),
}


def noisy(chance, works):
    return [work._replace(forward=work.forward * chance.uniform(0.98, 1.02)) for work in works]


def found(ranks):
    return [each for each in findings_of(Job(ranks)) if each.kind in KINDS]


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_is_named_and_its_gain_is_what_removing_it_saves(cause, ranks):
    (draw, fix, kind, advice), chance = CAUSES[cause], random.Random(ranks)
    steps = [draw(chance, ranks) for _ in range(400)]
    (details, before), (fixed, after) = (
        simulated([noisy(chance, each) for each in table]) for table in (steps, map(fix, steps))
    )
    (finding,) = found(details)
    assert (finding.kind, advice in finding.action, found(fixed)) == (kind, True, [])
    assert finding.gain == approx(1 - after / before, rel=0.25)
    assert kind != "straggler" or f"Rank {ranks - 1} on node-{ranks - 1}" in finding.title


def test_a_slow_device_among_uneven_batches_is_both():
    chance = random.Random(0)
    steps = [[*sized(chance, 7), scaled(2 * (size := chance.uniform(0.6, 1.4)), size)] for _ in range(200)]
    assert "Rank 7" in found(simulated(steps)[0])[0].title


def test_where_forward_has_collectives_the_rank_that_waits_there_is_not_blamed():
    (finding,) = found(simulated([[Work(), Work(fetch=0.2)]] * 50, meets_in_forward=True)[0])
    assert ("Rank 1" in finding.title, finding.gain) == (True, approx(0.2 / 0.5))


def test_micro_batches_that_even_out_before_the_update_cost_nothing():
    steps = [[scaled(0.5, 0.5), scaled(1.5, 1.5)], [scaled(1.5, 1.5), scaled(0.5, 0.5)]] * 50
    assert found(simulated(steps, accumulation=2)[0]) == []
    assert [each.kind for each in found(simulated(steps)[0])] == ["uneven_ranks"]


def test_one_process_is_told_of_its_collections():
    (finding,) = found(simulated([[Work(collecting=0.6 * (step % 10 == 0))] for step in range(100)])[0])
    assert (finding.kind, finding.gain) == ("garbage_collection", approx(6 / 36))
