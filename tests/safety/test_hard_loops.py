"""Whoever runs a loop's work, and however it varies, the count is right or says how far off it may be.

`--loops N` tries N / 2 loops. A failure names the seed that makes its loop.
"""

import pytest

from tests.safety.hard_loops import Job, Oracle, Plan
from tests.support.counting import differences, state_of


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_hard_loops(clock, request):
    loops = [Plan.of(seed) for seed in range(request.config.getoption("--loops") // 2)]
    exact = 0
    for plan in loops:
        with Oracle() as oracle:
            (plain := Job(plan, clock.sleep, oracle)).run()
        unmetered = state_of(plain, plain.losses)
        figures = (job := Job(plan, clock.sleep)).run()
        assert differences(unmetered, state_of(job, job.losses)) == [], plan
        assert (figures.steps, figures.errors) == (plan.steps, 0), plan
        assert figures.model_flops == pytest.approx(
            oracle.flops, rel=0.001 if figures.flops_exact else 0.05
        ), plan
        assert (figures.flops_error == 0) == figures.flops_exact, plan
        assert sum(figures.seconds.values()) == pytest.approx(figures.wall_seconds), plan
        if figures.mfu is None:  # each step was slowed, since its work could only have been guessed
            assert plan.varies and plan.steps <= min(figures.counted_steps, 48), plan
        else:
            assert figures.effective_mfu <= figures.mfu, plan
        exact += figures.flops_exact and not plan.varies
    follow_shapes = sum(not plan.varies for plan in loops)
    print(f"{exact} of the {follow_shapes} loops whose work follows from their shapes were counted exactly")
    assert exact >= 0.95 * follow_shapes
