"""Which steps are counted, and what is made of the counts, with no model and no counter."""

import pytest

from mfu_meter.base.cadence import is_drawn, next_drawn
from mfu_meter.base.work import Traffic, Work
from mfu_meter.flops.counting.count import Depth
from mfu_meter.flops.estimating.cost_model import Cost, CostModel
from mfu_meter.flops.estimating.keys import Key
from mfu_meter.flops.estimating.planner import Planner
from mfu_meter.flops.estimating.polynomial import terms_of_step


def counted_steps(clock, steps, step_seconds, count_seconds, *, is_new=False, spread=0):
    """By depth. A deep count costs 50 times a light one."""
    planner, counted = (
        Planner(lambda: clock.now, lambda: True, is_of_steps=False),
        {Depth.LIGHT: [], Depth.BYTES: []},
    )
    for number in range(1, steps + 1):
        if number >= planner.next_checkup:
            planner.check_up(number)
        if depth := planner.plan(number, is_new=is_new, is_learning=False):
            planner.count_seconds, cost = count_seconds, count_seconds * (50 if depth is Depth.BYTES else 1)
            planner.counted(number, depth, cost, spread=spread, may_vary=False)
            counted[depth].append(number)
        clock.sleep(step_seconds)
    return counted


def test_counts_that_are_free_watch_the_first_steps_and_then_grow_rare(clock):
    light, deep = counted_steps(clock, 20_000, step_seconds=1, count_seconds=0.003).values()
    assert {*light, *deep} >= set(range(3, 257))
    assert 0.003 * sum(number > 10_000 for number in light) < 0.0005 * 10_000


@pytest.mark.parametrize(
    ("is_new", "spread", "share"), [(False, 0, 0.001), (True, 0, 0.012), (False, 0.5, 0.012)]
)
def test_in_the_long_run_dear_counts_keep_to_their_share_of_the_time(clock, is_new, spread, share):
    light, deep = counted_steps(clock, 100_000, 0.1, 0.01, is_new=is_new, spread=spread).values()
    assert share / 4 < (0.01 * len(light) + 0.5 * len(deep)) / 10_000 < share * 1.1


def test_brief_counts_of_steps_that_are_briefer_still_keep_to_the_budget(clock):
    light, _ = counted_steps(clock, 100_000, step_seconds=0.001, count_seconds=0.0001, is_new=True).values()
    assert (
        1000 < len(light) < (1 + 0.01 * 100) / 0.0006
    )  # a second at once, 1% of the time, and 0.5 ms to set each up


def test_work_that_varies_is_counted_in_every_step_while_that_is_free(clock):
    light, deep = counted_steps(clock, 2000, step_seconds=1, count_seconds=0.003, spread=0.1).values()
    assert len(light) + len(deep) >= 1998


@pytest.mark.parametrize(("step_seconds", "gap"), [(0.001, 50), (0.125, 8), (30, 1)])
def test_checkups_come_every_fifty_steps_or_every_second(clock, step_seconds, gap):
    planner = Planner(lambda: clock.now, lambda: True, is_of_steps=False)
    planner.check_up(100), clock.sleep(100 * step_seconds), planner.check_up(200)
    assert (planner.step_seconds, planner.next_checkup) == (pytest.approx(step_seconds), 200 + gap)


def test_one_step_is_drawn_from_each_block_and_at_every_smaller_gap_too():
    drawn = [step for step in range(4096) if is_drawn(step, 64)]
    assert [step // 64 for step in drawn] == list(range(64)) and next_drawn(drawn[5], 64) == drawn[6]
    assert all(is_drawn(step, gap) for step in drawn for gap in (1, 2, 8, 32))
    assert {step % 4 for step in drawn} == {0, 1, 2, 3}  # so no period hides from the draws


def model_of(*fingerprints_and_flops):
    model = CostModel(terms_of_step)
    for fingerprint, flops in fingerprints_and_flops:
        model.learn(Key((), (8,), fingerprint), Cost(Work({"fp32": flops}), Traffic()))
    return model


def answer(model, fingerprint):
    prediction = model.predict(Key((), (8,), fingerprint))
    return prediction.cost.work.flops, prediction.doubt


def test_work_that_differs_with_the_fingerprint_is_told_apart_by_it():
    model = model_of((5, 100), (9, 300))
    assert [answer(model, fingerprint) for fingerprint in (5, 9, 7)] == [(100, 0), (300, 0), (200, 1)]


def test_work_that_differs_at_one_fingerprint_is_averaged_and_in_doubt():
    assert answer(model_of((5, 100), (5, 100), (5, 400)), 5) == pytest.approx((200, 1))


def test_only_a_first_count_is_blamed_for_differing():
    assert answer(model_of((5, 400), (5, 100)), 5) == (100, 0)


def test_work_that_has_changed_for_good_forgets_what_it_was():
    assert answer(model_of(*[(5, 100)] * 3, *[(5, 300)] * 8), 5)[0] == 300
