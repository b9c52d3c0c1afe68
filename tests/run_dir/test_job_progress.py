"""A job's totals and unit costs are the sums of its ranks', also across restarts."""

from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx

from mfu_meter.cli.arguments import read_job
from mfu_meter.goodput.totals import Totals
from mfu_meter.run_dir.job_progress import job_progress
from mfu_meter.snapshot import Details
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.step import Step
from mfu_meter.timing.sums import Sums
from tests.support.programs import torchrun

TOKEN = 3 * 2 * 16 * 16  # its FLOPs


@pytest.mark.slow
def test_unequal_ranks_through_two_crashes():
    """The second crash comes before a new checkpoint, so the third attempt resumes from the first one's."""
    for attempt, kept_steps in (("6 4 fails", 6), ("3 0 fails", 4 + 3), ("5 0 ends", 4 + 5)):
        torchrun(Path(__file__).with_name("unequal_script.py"), *attempt.split())
        job, tokens = read_job("run"), kept_steps * (8 + 24)
        assert (job.totals.kept.tokens, job.totals.kept.flops) == approx((tokens, tokens * TOKEN))
        assert job.cost_per_million_tokens == approx(1e6 * job.totals.total.cost / tokens)
        assert job.cost_per_exaflop == approx(1e18 * job.totals.total.cost / (tokens * TOKEN))


def rank(number, steps, tokens, *, closed=True):
    sums = Sums()
    sums.add(Step(flops=1e9, tokens=tokens), steps, steps, steps, steps)
    reading = Reading({"step": steps}, sums=sums)
    return Details(
        "job", "a", number, 3, reading=reading, totals=Totals.of_process(reading, 3, None), closed=closed
    )


def test_a_file_that_lags_is_brought_up_to_the_others_and_a_rank_that_ended_early_is_not():
    first, second, third = rank(0, 100, 8), rank(1, 100, 24), rank(2, 90, 10)
    assert job_progress([first, second, third]).tokens == approx(100 * 32 + 900)
    assert job_progress([first, second, replace(third, closed=False)]).tokens == approx(100 * 42)


def test_a_rank_without_a_file_or_without_a_step_in_it_is_like_the_rest():
    reported = [rank(0, 100, 8), rank(1, 100, 24)]
    for ranks in (reported, [*reported, rank(2, 0, 0, closed=False)]):
        assert job_progress(ranks).tokens == approx(3 * 100 * 16)
