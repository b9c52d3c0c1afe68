"""Which steps are counted, and what is made of the counts, with no model and no counter."""

import pytest
from torch import Size

from mfu_meter.base.work import Work
from mfu_meter.flops.estimating.checkups import Checkups
from mfu_meter.flops.estimating.planner import Planner
from mfu_meter.flops.estimating.samples import CountedSamples, Variation

SHAPE, OTHER_SHAPE = (Size([8, 64]),), (Size([9, 64]),)


def flops(amount):
    return Work({"fp32": amount})


def samples_of(*fingerprints_and_flops):
    samples = CountedSamples()
    for fingerprint, amount in fingerprints_and_flops:
        samples.add(SHAPE, fingerprint, flops(amount))
    return samples


@pytest.fixture
def planner(clock):
    """After a first count, which took 1 s. The first audit is at step 32 or later."""
    planner = Planner(lambda: clock.now)
    planner.counted_steps = 1
    planner.schedule.counted(1, fingerprint=5, cost_seconds=1, step_seconds=1)
    return planner


def is_counted(planner, step, signature=SHAPE):
    return planner.should_count(step, signature, samples_of((5, 100)), is_new=signature != SHAPE)


def test_a_known_shape_is_not_counted_and_a_new_one_is(planner):
    assert (is_counted(planner, 2), is_counted(planner, 3, OTHER_SHAPE)) == (False, True)


def test_after_thirty_counts_the_next_must_be_earned(planner, clock):
    assert sum(is_counted(planner, 2, OTHER_SHAPE) for _ in range(100)) == 30
    clock.sleep(499)  # 1 s is 0.2% of 500 s
    assert not is_counted(planner, 2, OTHER_SHAPE)
    clock.sleep(2)
    assert is_counted(planner, 2, OTHER_SHAPE)


def test_a_changed_model_is_counted_once(planner):
    planner.model_changed()
    assert planner.has_new_plan and is_counted(planner, 2)
    planner.count_began(SHAPE)
    assert not is_counted(planner, 3)


def test_a_fingerprint_that_comes_every_tenth_step_is_counted_when_it_is_next_due(planner):
    planner.see_uncounted(7, step=2)
    planner.see_uncounted(7, step=12)
    assert next(step for step in range(13, 32) if is_counted(planner, step)) == 22


def test_a_fingerprint_that_no_count_ever_has_is_put_down_to_the_counter(planner):
    changes = []
    for step in (2, 4, 6, 8):  # the steps between are counted
        changes.append(planner.see_uncounted(7, step).changes_when_counted)
        planner.counted_steps += 1
    assert changes == [False, False, False, True]


def test_work_that_varies_unseen_is_audited_32_times_in_quick_succession(planner):
    planner.plan_audits(Variation.NONE, Variation.UNSEEN, may_vary=False)
    step, gaps = 1, []
    for _ in range(32):
        planner.schedule.counted(step, 5, cost_seconds=1, step_seconds=1)
        gaps.append(planner.schedule.next_audit - step)
        step = planner.schedule.next_audit
    assert max(gaps) < 8 and step // 4 == 32  # one in each block of four steps


@pytest.mark.parametrize(("step_seconds", "gap"), [(0.001, 50), (0.125, 8), (30, 1)])
def test_checkups_come_every_fifty_steps_or_every_second(step_seconds, gap):
    checkups = Checkups()
    checkups.note(100, now=0)
    checkups.note(200, now=100 * step_seconds)
    assert (checkups.step_seconds, checkups.next_step) == (pytest.approx(step_seconds), 200 + gap)


def test_work_that_differs_with_the_fingerprint_is_told_apart_by_it():
    samples = samples_of((5, 100), (9, 300))
    assert samples.variation is Variation.WITH_FINGERPRINT
    assert [samples.estimate(SHAPE, fingerprint).work.flops for fingerprint in (5, 9)] == [100, 300]


def test_work_that_differs_at_one_fingerprint_is_averaged_and_inexact():
    samples = samples_of((5, 100), (5, 300))
    assert (samples.variation, samples.estimate(SHAPE, 5)) == (Variation.UNSEEN, (flops(200), False))


def test_a_dropped_layer_is_estimated_from_the_nodes_that_are_left():
    assert samples_of((10, 100), (20, 200), (50, 500)).estimate(SHAPE, 30) == (flops(300), False)


def test_work_that_has_changed_for_good_forgets_what_it_was():
    assert samples_of(*[(5, 100)] * 3, *[(5, 300)] * 7).estimate(SHAPE, 5).work.flops == 300
