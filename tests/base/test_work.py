"""The cost record: every field adds, scales and averages."""

from mfu_meter.base.work import Work, blend, mean

UP = Work({"bf16": 600, "fp32": 60}, recomputed_flops=200, checkpointed_flops=100)
DOWN = Work({"bf16": 300}, recomputed_flops=50)


def test_recomputed_flops_are_no_model_flops():
    assert UP.flops == 660


def test_every_field_adds_and_scales():
    assert blend([(2, UP), (-1, DOWN)]) == Work({"bf16": 900, "fp32": 120}, 350, 200)
    assert mean([UP, DOWN]) == Work({"bf16": 450, "fp32": 30}, 125, 50)


def test_the_mean_of_equal_counts_is_exact():
    flops = 2**53 - 111  # a third of it, taken three times, comes to something else
    assert mean([Work({"bf16": flops})] * 3).flops == flops


def test_work_that_a_checkpoint_runs_again_is_all_recomputed():
    assert UP.as_checkpointed() == Work({}, 660, 660)


def test_flops_are_the_same_within_one_part_in_ten_thousand():
    work = Work({"bf16": 1e6})
    assert work.has_flops_of(Work({"bf16": 1e6 + 99}))
    assert not work.has_flops_of(Work({"bf16": 1e6 + 101}))
    assert not work.has_flops_of(Work({"fp16": 1e6}))
    assert not work.has_flops_of(Work({"bf16": 1e6}, recomputed_flops=101))


def test_an_amount_below_zero_is_impossible():
    assert blend([(1, UP), (-1, DOWN)]).is_possible
    assert not blend([(1, DOWN), (-1, Work(recomputed_flops=51))]).is_possible
