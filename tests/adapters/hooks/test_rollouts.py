"""`attach` tells rollouts from evaluation. On the fake clock, a step takes 1 s and any other pass 1/8 s."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from mfu_meter import attach
from tests.support.language import Gpt, decoder, generation_flops, gpt_flops, ids, pass_flops, train_flops

pytestmark = pytest.mark.filterwarnings("ignore")
ROW = 2 * 64 * 64  # one row's forward


class Job:
    def __init__(self, clock, model=None, others=(), **options):
        self.clock, self.model = clock, model or nn.Linear(64, 64, bias=False)
        for each in (self.model, *others):
            each.register_forward_pre_hook(lambda *call: clock.sleep(1 if torch.is_grad_enabled() else 0.125))
        self.optimizer = torch.optim.SGD(self.model.train().parameters(), 0)
        self.meter = attach([self.model, *others], self.optimizer, peak_flops=1000 * ROW, **options)

    @torch.no_grad()
    def passes(self, batches, *, training=True, wait=0.0):
        self.model.train(training)
        for batch in batches:
            self.model(*batch) if isinstance(batch, tuple) else self.model(batch)
            self.clock.sleep(wait)
        self.model.train()

    def train(self, batches):
        for batch in batches:
            output = self.model(*batch) if isinstance(batch, tuple) else self.model(batch)
            getattr(output, "logits", output).sum().backward()
            self.optimizer.step()

    def generate(self, rows, new, *, training=False, **how):
        self.model.train(training)
        is_by_hand = isinstance(self.model, Gpt)
        self.model.generate(ids(rows, 4), **{"new" if is_by_hand else "max_new_tokens": new}, **how)
        self.model.train()

    def result(self):
        self.meter.close()
        return self.meter.snapshot()


def batches(count, rows):
    return [torch.ones(rows, 64)] * count


def loader(count, rows):
    return DataLoader(torch.ones(count * rows, 64), batch_size=rows)


@pytest.mark.parametrize(
    ("passes", "steps", "training", "minibatches"),
    [(128, 4, True, batches), (40, 60, True, batches), (40, 4, True, loader), (40, 4, False, batches)],
)
def test_an_on_policy_loop(clock, passes, steps, training, minibatches):
    job = Job(clock)
    for _ in range(6):
        job.passes(batches(passes, 4), training=training, wait=0.125)
        job.train(minibatches(steps, 64))
    shot = job.result()
    assert (shot.steps, shot.samples, shot.seconds["eval"], shot.flops_exact) == (
        6 * steps,
        384 * steps,
        0,
        True,
    )
    assert (shot.by_kind["forward"].calls, shot.by_kind["forward"].model_flops) == (
        6 * passes,
        24 * passes * ROW,
    )
    assert shot.mfu == pytest.approx((4 * passes + 128 * steps) / (passes / 4 + steps) / 1000, rel=0.04)
    assert (
        sum(each.seconds for each in shot.by_kind.values()) == shot.seconds["step"] == shot.wall_seconds - 1
    )


def test_a_short_rollout_is_found(clock, warnings):
    job = Job(clock)
    for _ in range(6):
        job.passes(batches(5, 4), wait=0.125)
        job.train(batches(8, 20))
    shot = job.result()
    assert (shot.model_flops, shot.flops_exact, shot.seconds["eval"]) == (6 * (20 + 320) * ROW, True, 0)
    assert (shot.by_kind["forward"].calls, shot.steps, warnings()) == (30, 48, [])


def test_cleanrls_agent_has_no_forward(clock):
    agent = nn.ModuleDict({name: nn.Linear(64, 64, bias=False) for name in ("actor", "critic")})
    optimizer = torch.optim.SGD(agent.parameters(), 0)
    with attach(agent, optimizer, peak_flops=1e9) as meter:
        for _ in range(4):
            with torch.no_grad():
                for batch in batches(32, 4):
                    agent["actor"](batch), agent["critic"](batch)
                    clock.sleep(0.125)
                agent["critic"](batch)
            for batch in batches(8, 32):
                (agent["actor"](batch) + agent["critic"](batch)).sum().backward()
                optimizer.step()
    shot = meter.snapshot()
    assert (shot.steps, shot.model_flops) == (32, 4 * (65 * 4 + 8 * 32 * 4) * ROW)
    assert shot.flops_exact and shot.seconds["eval"] == 0


def test_evaluation_in_a_loop_with_rollouts_stays_evaluation(clock):
    job = Job(clock)
    for number in range(8):
        job.passes(batches(32, 4))
        job.train(batches(4, 32))
        if number % 3 == 2:
            job.passes(batches(16, 1), training=False)
    shot = job.result()
    assert (shot.seconds["eval"], shot.by_kind["forward"].calls) == (2 * 2, 8 * 32)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("training", [True, False])
def test_generate_and_then_train(clock, training, steps):
    job = Job(clock, decoder(), others=[reference := decoder().requires_grad_(False)])
    for prompts in DataLoader(ids(6 * 8, 4), batch_size=8):
        job.generate(len(prompts), 6, training=training)
        with torch.no_grad():
            reference(ids(8, 10), logits_to_keep=1)
        clock.sleep(2)  # rewards
        job.train([ids(8 // steps, 10)] * steps)
    shot = job.result()
    flops = [train_flops(8, 10), *generation_flops(8, 4, 6), pass_flops(8, 10), 0]
    assert [each.model_flops / 6 for each in shot.by_kind.values()] == pytest.approx(flops, rel=1e-3)
    assert (shot.steps, shot.tokens, shot.generated_tokens) == (6 * steps, 480, 6 * 48)
    assert (shot.seconds["eval"], shot.by_kind["rollout_wait"].seconds, shot.flops_exact) == (0, 12, True)


@pytest.mark.parametrize("cache", [list, lambda: None])
@pytest.mark.parametrize("training", [True, False])
def test_generate_by_hand_and_then_train(clock, training, cache):
    job = Job(clock, Gpt())
    for _ in range(6):
        job.generate(8, 20, training=training, cache=cache())
        job.train([(ids(8, 24), ids(8, 24))] * 2)
    shot = job.result()
    later = (gpt_flops(8, 1, length) if cache is list else gpt_flops(8, length) for length in range(5, 24))
    assert shot.model_flops == 6 * (gpt_flops(8, 4) + sum(later) + 6 * gpt_flops(8, 24, logits=24))
    assert (shot.steps, shot.seconds["eval"], shot.flops_exact) == (12, 0, True)


@pytest.mark.parametrize(("is_new_loader", "eval_seconds"), [(True, 0), (False, 5)])
def test_a_loader_of_what_was_generated_is_told_from_one_of_fixed_data(clock, is_new_loader, eval_seconds):
    job, fixed = Job(clock, decoder()), DataLoader(ids(16, 10), batch_size=4)
    for _ in range(5):
        job.generate(8, 8)
        job.train(DataLoader(ids(16, 10), batch_size=4) if is_new_loader else fixed)
    assert job.result().seconds["eval"] == eval_seconds


@pytest.mark.slow
@pytest.mark.parametrize("validates_first", [True, False])
@pytest.mark.parametrize("prompts", [loader, batches])
def test_validation_that_generates_from_a_loader_of_its_own_stays_evaluation(clock, prompts, validates_first):
    job, validation = Job(clock, decoder()), loader(3, 8)

    def validate():
        for batch in validation:
            job.generate(len(batch), 8)

    if validates_first:
        validate()
    for number, batch in enumerate(prompts(12, 4)):
        job.generate(len(batch), 8)
        job.train([ids(4, 12)])
        if number % 4 == 3:
            validate()
    shot = job.result()
    assert (shot.generated_tokens, shot.seconds["eval"]) == (12 * 32, 3 * (3 + validates_first))


def test_a_new_loader_of_prompts_for_each_round_is_no_validation(clock):
    job = Job(clock, decoder())
    for _ in range(6):
        for batch in loader(2, 4):
            job.generate(len(batch), 8)
        job.train([ids(8, 12)])
    shot = job.result()
    assert (shot.generated_tokens, shot.seconds["eval"]) == (6 * 64, 0)


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("acts", [[8] * 12, [20] + [3] * 12, [9, 4, 8, 5, 4, 6, 5, 7] * 2])
def test_a_target_network_is_counted(clock, warnings, acts, is_given):
    target = nn.Linear(64, 64, bias=False).requires_grad_(False)
    job = Job(clock, others=[target] * is_given)
    for count in acts:
        job.passes(batches(count, 1))
        with torch.no_grad():
            target(torch.ones(32, 64))
        job.train(batches(1, 32))
    shot = job.result()
    assert (shot.flops_exact, warnings()) == (True, [])
    assert shot.model_flops == (sum(acts) + 96 * len(acts)) * ROW


def test_one_action_before_each_update_is_not_the_steps_batch(clock):
    job = Job(clock)
    for _ in range(20):
        job.passes(batches(1, 1))
        job.train(batches(1, 32))
    shot = job.result()
    assert (shot.samples, shot.model_flops, shot.flops_exact) == (20 * 32, 20 * 65 * ROW, True)


@pytest.mark.parametrize("comes_first", [True, False])
@pytest.mark.parametrize(
    ("make", "rows", "training"),
    [(loader, 16, False), (loader, 1, False), (loader, 4, True), (batches, 64, False)],
)
def test_validation_is_evaluation(clock, warnings, comes_first, make, rows, training):
    job, validation = Job(clock), make(24, rows)
    for _ in range(4):
        job.train(batches(0 if comes_first else 10, 32))
        job.passes(validation, training=training)
        job.train(batches(10 if comes_first else 0, 32))
    shot = job.result()
    assert (shot.seconds["eval"], list(shot.by_kind), warnings()) == (4 * 3, ["train"], [])
    assert (shot.model_flops, shot.flops_exact) == (40 * 64 * ROW, True)


@pytest.mark.parametrize("make", [Gpt, decoder])
@pytest.mark.parametrize("training", [True, False])
def test_nanogpts_estimate_loss_and_a_sample_now_and_then_are_evaluation(clock, warnings, make, training):
    job = Job(clock, make())
    batch = (ids(4, 16), ids(4, 16)) if make is Gpt else ids(4, 16)
    for _ in range(4):
        job.passes([batch] * 24, training=False)
        job.generate(1, 24, training=training)
        job.train([batch] * 10)
    shot = job.result()
    assert (shot.seconds["eval"], list(shot.by_kind), shot.steps, warnings()) == (4 * 6, ["train"], 40, [])
    assert shot.generated_tokens is None and shot.flops_exact


def test_rollouts_that_begin_after_supervised_training_are_found(clock):
    job = Job(clock, decoder())
    job.train([ids(4, 10)] * 10)
    for _ in range(5):
        job.generate(4, 8)
        job.train([ids(4, 10)])
    shot = job.result()
    assert (shot.seconds["eval"], shot.generated_tokens) == (0, 5 * 32)


@pytest.mark.parametrize(
    ("rows", "training", "wait", "advice"),
    [(4, False, 0.5, 'no_grad="eval"'), (32, True, 0.5, 'no_grad="work"'), (32, True, 0, None)],
)
def test_an_unsure_choice_that_matters_gets_one_line(clock, warnings, rows, training, wait, advice):
    job = Job(clock)
    for _ in range(10):
        job.passes(batches(20, rows), training=training, wait=wait)
        job.train(batches(30, 32))
    job.result()
    assert [advice in line for line in warnings()] == [True] * bool(advice)


@pytest.mark.parametrize(("no_grad", "rows", "calls"), [("work", 32, 5 * 20), ("eval", 4, 0)])
def test_the_option_decides(clock, warnings, no_grad, rows, calls):
    job = Job(clock, no_grad=no_grad)
    for _ in range(5):
        job.passes(batches(20, rows))
        job.train(batches(8, 32))
    shot = job.result()
    assert (shot.steps, shot.model_flops, warnings()) == (40, (40 * 64 + calls * rows) * ROW, [])
    assert shot.seconds["eval"] == (100 - calls) / 8


@pytest.mark.parametrize("no_grad", ["auto", "work"])
def test_a_teachers_pass_is_part_of_training(clock, no_grad):
    job = Job(clock, others=[teacher := nn.Linear(64, 64).requires_grad_(False)], no_grad=no_grad)
    for batch in batches(12, 8):
        with torch.no_grad():
            teacher(batch)
        job.train([batch])
    shot = job.result()
    assert (list(shot.by_kind), shot.model_flops) == (["train"], 12 * 24 * ROW)


def test_a_first_rollout_reads_as_evaluation_until_the_second_begins(clock):
    job = Job(clock)
    job.passes(batches(32, 4), training=False)
    job.train(batches(4, 32))
    reading = job.meter._core.details().reading
    assert (reading.seconds["eval"], reading.held_seconds, reading.sums.model_flops) == (4, 4, 4 * 64 * ROW)
    job.passes(batches(32, 4), training=False)
    assert job.meter.snapshot().seconds["eval"] == 0
