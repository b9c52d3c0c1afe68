"""The exact fit of work to batch sizes: it is right where it answers, and silent where it cannot be sure."""

import math
import random
from itertools import product

import pytest

from mfu_meter.base.work import Work
from mfu_meter.flops.estimating.polynomial import Fit, terms_of_step


def transformer(rows, length):
    """PaLM's formula, for 7e9 weights and 32 layers of width 4,096."""
    return rows * length * (6 * 7 * 10**9 + 12 * 32 * 4096 * length)


def fit(formula, points):
    fitted = Fit(terms_of_step, confirmations=2)
    for point in points:
        work = formula(*point)
        fitted.add(point, (work if isinstance(work, Work) else Work({"bf16": work})).amounts)
    return fitted


def work_at(fitted, point):
    amounts = fitted.predict(point)
    return None if amounts is None else Work.from_amounts(amounts)


def flops_at(fitted, point):
    work = work_at(fitted, point)
    return work and work.flops


def test_a_quadratic_takes_three_counts_and_two_more_to_confirm_it():
    points = [(4, length) for length in (128, 2048, 512, 300, 1000)]
    assert fit(transformer, points[:4]).predict((4, 777)) is None
    assert flops_at(fit(transformer, points), (4, 777)) == transformer(4, 777)


def test_a_straight_line_is_not_taken_on_trust_sooner():
    assert not fit(lambda rows: 10 * rows, [(1,), (2,), (3,), (4,)]).is_confirmed


def test_sizes_that_move_together_are_one_variable():
    """Ids, their mask, and labels that are one shorter."""
    points = [(4, length, 4, length, 4, length - 1) for length in (10, 20, 30, 40, 50)]
    fitted = fit(lambda rows, length, *others: transformer(rows, length), points)
    assert flops_at(fitted, (4, 25, 4, 25, 4, 24)) == transformer(4, 25)
    assert fitted.predict((4, 25, 4, 26, 4, 24)) is None


def test_a_size_that_has_never_moved_is_not_guessed_at():
    assert fit(transformer, [(4, length) for length in range(10, 20)]).predict((8, 15)) is None


def test_one_short_batch_does_not_tell_the_work_of_others():
    fitted = fit(transformer, [*((4, length) for length in range(10, 20)), (3, 12)])
    assert flops_at(fitted, (4, 30)) == transformer(4, 30)
    assert (fitted.predict((3, 15)), fitted.predict((2, 12))) == (None, None)


@pytest.mark.parametrize(
    "formula",
    [
        lambda n: min(n, 40) ** 2,
        lambda n: n**3,
        lambda n: 64 * math.ceil(n / 64),
        lambda n: n * n + (n == 70),
    ],
    ids=["truncated", "cubic", "padded", "off by one FLOP"],
)
def test_other_work_refutes_the_fit(formula):
    fitted = fit(formula, [(n,) for n in range(10, 100, 10)])
    assert fitted.is_refuted and fitted.predict((55,)) is None


def test_four_sizes_that_vary_apart_are_too_many():
    assert fit(lambda *sizes: sum(sizes), product((1, 2, 3), repeat=4)).is_refuted


def test_it_says_what_share_of_a_size_lies_outside_the_counted_range():
    fitted = fit(transformer, product((2, 4, 8), (100, 200, 300, 400)))
    assert [fitted.excess(point) for point in ((3, 150), (8, 400), (10, 150), (3, 99))] == [0, 0, 0.2, 0.01]


def test_it_never_gives_work_below_zero():
    fitted = fit(lambda n: 10 * (n - 8), [(n,) for n in range(10, 15)])
    assert (flops_at(fitted, (9,)), flops_at(fitted, (7,))) == (10, None)


def test_each_field_of_the_work_has_a_fit_of_its_own():
    def work(n):
        return Work({"bf16": 6 * n, "fp32": n * n}, recomputed_flops=2 * n, checkpointed_flops=n)

    assert work_at(fit(work, [(n,) for n in range(1, 6)]), (100,)) == work(100)


@pytest.mark.parametrize("seed", range(10))
def test_an_answer_is_never_wrong_however_few_the_counts(seed):
    draw = random.Random(seed)
    terms = {powers: draw.randrange(1000) for powers in product(range(3), repeat=3) if sum(powers) <= 3}

    def formula(*sizes):
        return sum(weight * math.prod(map(pow, sizes, powers)) for powers, weight in terms.items())

    grid = list(product((1, 2, 4, 8), (16, 24, 32, 64), (5, 7, 9, 11)))
    for counts in (8, 14, 20, 45):
        fitted = fit(formula, draw.sample(grid, counts))
        answers = {point: work.flops for point in grid if (work := work_at(fitted, point))}
        assert answers == {point: formula(*point) for point in answers} and not fitted.is_refuted
    assert len(answers) == len(grid)
