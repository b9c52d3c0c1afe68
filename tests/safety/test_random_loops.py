"""Whatever a loop is made of, the meter changes nothing, leaves nothing, and counts rightly or says so.

`--loops N` sets how many loops go through each way in. A failure names the seed that makes its loop.
"""

import pytest

from tests.safety import random_rollouts
from tests.safety.random_loops import LOOPS, Job, Plan
from tests.support.counting import differences, state_of
from tests.support.installed import differences_from, hooks_on, installed

ROLLOUTS_SHARE = 0.15
TRAINERS_SHARE = 0.2  # a Trainer takes five times as long to set up


def run(way, plan, enabled):
    job = Job(plan)
    meter = LOOPS[way](way, job, enabled)
    return meter.snapshot(), state_of(job, job.losses), hooks_on(job.student, job.teacher)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.timeout(0)
@pytest.mark.parametrize("way", LOOPS)
def test_random_loops(way, request, monkeypatch):
    monkeypatch.setenv("MFU_METER_PEAK_FLOPS", "1e12")
    loops = int(request.config.getoption("--loops") * (TRAINERS_SHARE if "Callback" in way else 1))
    exact = sampled = 0
    for seed in range(loops):
        plan = Plan.of(seed)
        _, unmetered, _ = run(way, plan, False)
        before = installed()
        figures, state, hooks = run(way, plan, True)
        about = f"seed {seed}: {plan}"
        assert differences(unmetered, state) == [], about
        assert (differences_from(before), hooks, figures.errors) == ([], [], 0), about
        assert (figures.steps, figures.samples) == (plan.epochs * len(plan.sizes), plan.rows), about
        assert figures.model_flops == pytest.approx(plan.flops, rel=1e-9) or not figures.flops_exact, about
        exact += figures.flops_exact
        sampled += any(row.backward_seconds for row in figures.modules.values())
    print(f"{way}: {exact} of {loops} loops were counted exactly")
    assert exact >= 0.9 * loops  # calling everything inexact is no way to pass
    assert sampled >= 0.7 * loops  # the shortest loops end before a step is timed by module


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.timeout(0)
@pytest.mark.parametrize("way", random_rollouts.WAYS)
def test_random_rollouts(way, request):
    def run(plan, enabled):
        meter = random_rollouts.loop(way, job := random_rollouts.Job(plan), enabled)
        return meter.snapshot(), state_of(job, job.losses), hooks_on(job.policy, job.reference)

    loops, exact = int(request.config.getoption("--loops") * ROLLOUTS_SHARE), 0
    for seed in range(loops):
        plan = random_rollouts.Plan.of(seed)
        _, unmetered, _ = run(plan, False)
        before = installed()
        figures, state, hooks = run(plan, True)
        about = f"seed {seed}: {plan}"
        assert differences(unmetered, state) == [], about
        assert (differences_from(before), hooks, figures.errors) == ([], [], 0), about
        assert figures.steps == len(plan.rounds) * (1 if way == "inside steps" else plan.steps), about
        # The closed forms leave the rotary table out.
        assert figures.model_flops == pytest.approx(plan.flops, rel=1e-3) or not figures.flops_exact, about
        assert sum(figures.seconds.values()) == pytest.approx(figures.wall_seconds), about
        assert sum(each.seconds for each in figures.by_kind.values()) == pytest.approx(
            figures.seconds["step"]
        ), about
        exact += figures.flops_exact
    assert exact >= 0.5 * loops
