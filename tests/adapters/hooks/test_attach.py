"""`attach`, on a fake clock: a pass through `Slow` takes 1 s."""

import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader

from mfu_meter import attach
from tests.support.lin import FORWARD, LIN, layer, rows
from tests.support.programs import run_python


class Slow(nn.Module):
    def __init__(self, clock):
        super().__init__()
        self.layer = layer()
        self.sleep = clock.sleep

    def forward(self, x):
        self.sleep(1)
        return self.layer(x)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.001)


def loader(clock, count, seconds):
    def collate(items):
        clock.sleep(seconds)
        return rows()

    return DataLoader(range(count), collate_fn=collate)


def train(model, optimizer, batches, every=1):
    for index, batch in enumerate(batches, 1):
        model(batch).mean().backward()
        if index % every == 0:
            optimizer.step()
            optimizer.zero_grad()


def some(count):
    return [rows() for _ in range(count)]


def counts(meter):
    snapshot = meter.snapshot()
    return snapshot.steps, snapshot.optimizer_steps, snapshot.samples, snapshot.model_flops


@pytest.fixture
def model(clock):
    return Slow(clock)


@pytest.mark.parametrize("every", [1, 4])
def test_steps_and_fetches_are_found_with_and_without_accumulation(clock, model, every):
    with attach(model, optimizer := sgd(model), peak_flops=10 * LIN) as meter:
        train(model, optimizer, loader(clock, 12, 0.25), every)
        assert counts(meter) == (12, 12 // every, 96, 12 * LIN)
    snapshot = meter.snapshot()
    assert (snapshot.seconds["step"], snapshot.seconds["data_wait"]) == (11, 11 * 0.25)
    assert snapshot.mfu == approx(0.1 / 1.25)


def test_without_a_dataloader_a_micro_batch_still_ends_with_its_backward(clock, model):
    def batches():
        for _ in range(9):
            clock.sleep(0.5)
            yield rows()

    with attach(model, optimizer := sgd(model), peak_flops=10 * LIN) as meter:
        train(model, optimizer, batches(), every=4)
    snapshot = meter.snapshot()
    assert counts(meter) == (9, 2, 72, 9 * LIN)
    assert (snapshot.seconds["step"], snapshot.seconds["other"]) == (8, 4)
    assert (snapshot.mfu, snapshot.compute_mfu) == approx((0.1 / 1.5, 0.1))


def test_a_model_called_twice_is_one_step_priced_by_both_shapes(model):
    sizes = [8, 16, 8, 16, 24, 8, 16, 24] * 3
    with attach(model, optimizer := sgd(model)) as meter:
        for size in sizes:
            (model(rows()).sum() + model(rows(size)).sum()).backward()
            optimizer.step()
    assert counts(meter)[:3] == (24, 24, 24 * 8)
    assert meter.snapshot().model_flops == approx(sum(LIN * (1 + size / 8) for size in sizes), rel=1e-6)


def test_two_optimizers_for_one_model_make_one_step():
    model = nn.Sequential(layer(), layer())
    optimizers = [sgd(part) for part in model]
    with attach(model, optimizers) as meter:
        for batch in some(5):
            model(batch).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert counts(meter) == (5, 5, 40, 5 * 2 * LIN)


def test_a_gans_turns_are_one_step():
    generator, critic = layer(), layer()
    optimizers = sgd(critic), sgd(generator)
    with attach([generator, critic], optimizers) as meter:
        for _ in range(6):
            critic(torch.randn(8, 64)).sum().backward()  # forward and the weight's gradient
            fake = generator(torch.randn(8, 64))
            critic(fake.detach()).sum().backward()
            optimizers[0].step()
            critic(fake).sum().backward()  # ... and both gradients, and the generator's weight's
            optimizers[1].step()
    assert counts(meter) == (6, 6, 48, 6 * (2 + 1 + 2 + 3 + 1) * FORWARD)


def test_a_critic_that_takes_several_turns_loses_no_work():
    generator, critic = layer(), layer()
    optimizers = sgd(critic), sgd(generator)
    with attach([generator, critic], optimizers) as meter:
        for turn in range(1, 61):
            critic(torch.randn(8, 64)).sum().backward()
            optimizers[0].step()
            if turn % 5 == 0:
                critic(generator(torch.randn(8, 64))).sum().backward()
                optimizers[1].step()
    assert meter.snapshot().model_flops == approx((60 * 2 + 12 * 5) * FORWARD, rel=0.03)


def test_lbfgs_closures_are_one_step(model):
    optimizer, batch, calls = (
        torch.optim.LBFGS(model.parameters(), max_iter=3, tolerance_change=0),
        rows(),
        [],
    )

    def closure():
        optimizer.zero_grad()
        calls.append(loss := (model(batch) - 1).pow(4).sum())
        loss.backward()
        return loss

    with attach(model, optimizer) as meter:
        optimizer.step(closure)
    assert counts(meter) == (1, 1, 8, len(calls) * LIN)


@pytest.mark.parametrize("grad", [False, True])
def test_passes_in_eval_mode_are_eval_with_their_fetches(clock, model, grad):
    with attach(model, optimizer := sgd(model), peak_flops=10 * LIN) as meter:
        for _ in range(3):
            model.train()
            train(model, optimizer, some(4))
            model.eval()
            with torch.set_grad_enabled(grad):
                for batch in loader(clock, 5, 0.5):
                    model(batch)
                    clock.sleep(0.25)
    snapshot = meter.snapshot()
    assert counts(meter) == (12, 12, 96, 12 * LIN)
    assert (snapshot.seconds["eval"], snapshot.seconds["data_wait"]) == (3 * 5 * 1.75, 0)
    assert snapshot.mfu == approx(0.1)


def test_evaluation_before_training_is_no_step(clock, model):
    with attach(model, optimizer := sgd(model)) as meter:
        model.eval()
        for batch in some(3):
            model(batch)
        model.train()
        train(model, optimizer, some(2))
    assert counts(meter) == (2, 2, 16, 2 * LIN)
    assert meter.snapshot().seconds["eval"] == 3


def test_validation_that_forgets_eval_mode_is_not_training(clock, model):
    with attach(model, optimizer := sgd(model), peak_flops=10 * LIN) as meter:
        for batches in (loader(clock, 4, 0), some(20)):
            train(model, optimizer, some(3))
            with torch.no_grad():
                for batch in batches:
                    model(batch)
        train(model, optimizer, some(3))
    assert counts(meter) == (9, 9, 72, 9 * LIN)
    assert (meter.snapshot().seconds["eval"], meter.snapshot().mfu) == approx((24, 0.1))


def test_a_model_that_is_trained_in_eval_mode_is_trained(clock, model):
    with attach(model.eval(), optimizer := sgd(model)) as meter:
        train(model, optimizer, loader(clock, 6, 0), every=2)
        with torch.no_grad():
            model(rows())
    assert counts(meter) == (6, 3, 48, 6 * LIN)
    assert meter.snapshot().seconds["eval"] == 1


def test_an_attached_teacher_is_counted_in_training_and_not_in_evaluation(clock, model):
    teacher = Slow(clock).eval().requires_grad_(False)
    with attach([model, teacher], optimizer := sgd(model)) as meter:
        for training in (True, True, False, True):
            model.train(training)
            with torch.no_grad():
                target = teacher(batch := rows())
            with torch.set_grad_enabled(training):
                loss = (model(batch) - target).sum()
            if training:
                loss.backward()
                optimizer.step()
    assert counts(meter) == (3, 3, 24, 3 * (LIN + FORWARD))
    assert (meter.snapshot().seconds["step"], meter.snapshot().seconds["eval"]) == (4, 2)


def test_torch_save_between_steps_is_a_checkpoint(clock, model):
    class SlowDisk(io.BytesIO):
        def flush(self):
            clock.sleep(5)

    save = torch.save
    with attach(model, optimizer := sgd(model), peak_flops=10 * LIN) as meter:
        for _ in range(2):
            train(model, optimizer, some(3), every=2)
            before = clock.now
            torch.save({"meter": meter.state_dict()}, SlowDisk())
    assert clock.now > before
    assert meter.snapshot().seconds["checkpoint"] == 2 * (clock.now - before)
    assert meter.snapshot().mfu == approx(0.1)
    assert torch.save is save


def test_the_users_own_phases_and_steps_take_precedence(clock, model):
    with attach(model, optimizer := sgd(model)) as meter:
        train(model, optimizer, some(2))
        with meter.phase("rollout"):
            model(rows())
        with meter.step(rows()):
            train(model, optimizer, some(1))
    assert (counts(meter), meter.snapshot().seconds["rollout"]) == ((3, 3, 24, 3 * LIN), 1)


def test_a_copy_of_the_model_is_not_metered_and_closing_removes_the_hooks():
    model = layer()
    with attach(model, optimizer := sgd(model)) as meter:
        average = copy.deepcopy(model)
        train(model, optimizer, some(2))
        train(average, sgd(average), some(2))
    assert counts(meter)[0] == 2
    assert not model._forward_pre_hooks and not model._forward_hooks


@pytest.mark.slow
def test_a_model_saved_whole_loads_without_this_package(tmp_path):
    model = layer()
    with attach(model, sgd(model)):
        torch.save(model, tmp_path / "whole.pt")
    script = (
        "import sys, torch; sys.modules['mfu_meter'] = None\n"
        "print(torch.load('whole.pt', weights_only=False)(torch.ones(2, 64)).shape)"
    )
    assert "[2, 64]" in run_python("-c", script).stdout


@pytest.mark.parametrize("has_parts", [True, False])
def test_a_model_that_is_run_by_a_method_is_counted(model, warnings, has_parts):
    model = model if has_parts else layer()
    with attach(model, optimizer := sgd(model)) as meter:
        train(model.forward, optimizer, some(10))
    assert (counts(meter), warnings()) == ((10, 10, 80 if has_parts else None, 10 * LIN), [])


def test_training_is_bit_identical():
    def weights(metered):
        torch.manual_seed(0)
        model = nn.Sequential(layer(), nn.BatchNorm1d(64), nn.Dropout(), layer())
        optimizer = torch.optim.AdamW(model.parameters())
        with attach(model, optimizer, enabled=metered):
            train(model, optimizer, DataLoader(torch.randn(80, 64), 8, shuffle=True), every=2)
        return [*model.state_dict().values(), torch.get_rng_state()]

    assert all(map(torch.equal, weights(True), weights(False)))


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("compiled", ["in place", "from outside", "with its optimizer"])
def test_work_after_a_model_that_was_compiled_around_the_hooks_is_counted(compiled, backend, every):
    class Model(nn.Sequential):
        def forward(self, x):
            return self[0](x).tanh()

    torch.compiler.reset()
    model, head, edge = Model(layer()), layer(), torch._dynamo.eval_frame._maybe_set_eval_frame
    optimizer = sgd(model)
    with attach(model, optimizer) as meter:
        forward = model if compiled == "in place" else torch.compile(model, backend=backend)
        update = torch.compile(optimizer.step, backend=backend) if "optimizer" in compiled else optimizer.step
        if compiled == "in place":
            model.compile(backend=backend)
        for index, batch in enumerate(some(80), 1):
            head(forward(batch)).mean().backward()
            if index % every == 0:
                update()
    assert counts(meter) == (80, 80 // every, 80 * 8, 80 * 2 * LIN)
    assert meter.snapshot().flops_exact and meter._core.details().counts > 1
    assert torch._dynamo.eval_frame._maybe_set_eval_frame is edge


def test_torchscript_copies_and_pickles_see_no_hooks(clock):
    model = nn.Sequential(layer())
    with attach(model, optimizer := sgd(model)) as meter:
        train(model, optimizer, some(2))
        assert torch.jit.script(model)(torch.ones(2, 64)).shape == (2, 64)
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert not (
                other._forward_pre_hooks or other._forward_hooks or other._forward_pre_hooks_with_kwargs
            )
        train(model, optimizer, some(2))
    assert counts(meter) == (4, 4, 32, 4 * LIN + FORWARD / 4)


def test_evaluation_past_the_models_wrapper_is_eval(clock, model):
    class Wrapper(nn.Module):  # as DDP is
        def __init__(self, module):
            super().__init__()
            self.module = module

        def forward(self, x):
            return self.module(x)

    with attach(wrapper := Wrapper(model), optimizer := sgd(model), peak_flops=10 * LIN) as meter:
        for _ in range(2):
            train(wrapper.train(), optimizer, some(3))
            with torch.no_grad():
                model.eval()(rows())
    snapshot = meter.snapshot()
    assert (counts(meter), snapshot.seconds["eval"], snapshot.mfu) == ((6, 6, 48, 6 * LIN), 2, approx(0.1))


@pytest.mark.parametrize("passes", [2, 30])
@pytest.mark.parametrize("evaluated", ["an average", "the model in train mode"])
def test_passes_without_a_gradient_that_only_come_now_and_then_are_eval(clock, model, passes, evaluated):
    average = Slow(clock).eval()
    with attach([model, average], optimizer := sgd(model), peak_flops=10 * LIN) as meter:
        for _ in range(3):
            train(model, optimizer, some(10))
            with torch.no_grad():
                for batch in some(passes):
                    (average if evaluated == "an average" else model)(batch)
        train(model, optimizer, some(1))
    snapshot = meter.snapshot()
    assert (counts(meter), snapshot.seconds["eval"]) == ((31, 31, 31 * 8, 31 * LIN), 3 * passes)
    assert snapshot.mfu == approx(0.1)


def test_a_pass_that_was_left_hanging_is_no_part_of_the_next_step(clock, model):
    with attach(model, optimizer := sgd(model)) as meter:
        train(model, optimizer, some(5))
        model(rows())
        clock.sleep(600)
        train(model, optimizer, some(5))
    assert (counts(meter), meter.snapshot().seconds["stall"]) == ((10, 10, 80, 10 * LIN), 0)


def test_the_training_loaders_wait_is_data_wait_even_in_eval_mode(clock, model):
    with attach(model, optimizer := sgd(model)) as meter:
        for batch in loader(clock, 6, 0.5):
            train(model.train(), optimizer, [batch])
            model.eval()
    assert (meter.snapshot().seconds["data_wait"], meter.snapshot().seconds["eval"]) == (5 * 0.5, 0)


def test_one_backward_over_several_fetched_batches(clock, model):
    with attach(model, optimizer := sgd(model)) as meter:
        for _ in range(3):
            sum(model(batch).sum() for batch in islice(loader(clock, 99, 0), 10)).backward()
            optimizer.step()
    assert counts(meter) == (3, 3, 3 * 80, 30 * LIN)


def test_the_loop_may_run_in_another_thread(clock, model):
    with attach(model, optimizer := sgd(model)) as meter:
        with torch.no_grad():
            model.eval()(rows())
        trainer = threading.Thread(target=train, args=(model.train(), optimizer, some(3)))
        trainer.start()
        trainer.join()
    assert counts(meter) == (3, 3, 24, 3 * LIN)


def test_a_pass_that_raised_is_no_part_of_the_next_step(model):
    with attach(model, optimizer := sgd(model)) as meter:
        with pytest.raises(RuntimeError):
            model(torch.ones(8, 3))
        rows(500) @ rows(500).T
        train(model, optimizer, some(5))
    assert counts(meter) == (5, 5, 40, 5 * LIN)


def in_a_thread(action):
    (thread := threading.Thread(target=action)).start()
    thread.join()


@pytest.mark.parametrize("every", [1, 2])
def test_training_that_moves_between_threads_is_followed(model, every):
    with attach(model, optimizer := sgd(model)) as meter:
        for move in (lambda epoch: epoch(), in_a_thread, in_a_thread, lambda epoch: epoch(), in_a_thread):
            move(lambda: train(model, optimizer, some(5), every))  # with accumulation, it moves in mid-step
    assert counts(meter) == (25, 5 * (5 // every), 200, 25 * LIN)
    assert meter.snapshot().flops_exact and torch._C._len_torch_dispatch_stack() == 0


def test_evaluation_in_a_thread_beside_the_loop_takes_nothing_over(model):
    with attach(model, optimizer := sgd(model)) as meter:
        for batch in some(5):
            loss = model(batch).sum()
            in_a_thread(torch.no_grad()(lambda: model(rows())))
            loss.backward()
            optimizer.step()
            in_a_thread(torch.no_grad()(lambda: model(rows())))
    assert counts(meter) == (5, 5, 40, 5 * LIN) and meter.snapshot().flops_exact


@pytest.mark.parametrize("called", [0, 1])
def test_a_pass_in_a_thread_that_lives_on_does_not_keep_the_meter_from_the_loop(model, called):
    models = [model, layer().requires_grad_(False)]
    with attach(models, optimizer := sgd(model)) as meter, ThreadPoolExecutor(1) as pool:
        pool.submit(torch.no_grad()(models[called]), rows()).result()
        train(model, optimizer, some(3))
        assert pool.submit(torch._C._len_torch_dispatch_stack).result() == 0
    assert counts(meter) == (3, 3, 24, 3 * LIN)


def test_a_save_after_the_training_thread_has_ended_is_a_checkpoint(model):
    with attach(model, optimizer := sgd(model)) as meter:
        in_a_thread(lambda: train(model, optimizer, some(3), every=2))
        torch.save(model.state_dict(), io.BytesIO())
    assert (meter._core.details().totals.checkpoints, counts(meter)) == (1, (3, 1, 24, 3 * LIN))


def test_two_threads_that_train_at_once_are_owned_up_to(model, warnings):
    with attach(model, optimizer := sgd(model)) as meter:
        loss = model(rows()).sum()
        in_a_thread(lambda: model(rows()).sum().backward())
        loss.backward()
        optimizer.step()
    assert not meter.snapshot().flops_exact and "two threads" in warnings()[0]


def test_two_like_models_that_take_turns_are_told_apart():
    narrow, wide = nn.Linear(64, 64, bias=False), nn.Linear(64, 128, bias=False)
    with attach([narrow, wide], optimizer := sgd(nn.ModuleList([narrow, wide]))) as meter:
        for model in [narrow, wide] * 3:
            train(model, optimizer, some(1))
    assert (meter.snapshot().model_flops, meter.snapshot().flops_exact) == (9 * LIN, True)


def test_a_teacher_that_runs_after_the_update_is_counted(model):
    teacher = layer().requires_grad_(False)
    with attach([model, teacher], optimizer := sgd(model)) as meter:
        for batch in some(6):
            train(model, optimizer, [batch])
            torch.no_grad()(teacher)(batch)
        train(model, optimizer, some(1))
    assert (meter.snapshot().model_flops, meter.snapshot().flops_exact) == (7 * LIN + 6 * FORWARD, True)


@pytest.mark.parametrize("accumulates_from", [0, 100, None])
def test_quick_steps_are_split_now_and_then_until_one_must_be_dated_back(clock, accumulates_from):
    (model := layer()).register_forward_pre_hook(lambda *call: clock.sleep(0.01))
    model.weight.register_hook(lambda gradient: clock.sleep(0.02))
    with attach(model, optimizer := sgd(model), peak_flops=1e12) as meter:
        for index, batch in enumerate(some(200)):
            model(batch).mean().backward()
            if accumulates_from is None or index < accumulates_from or index % 2:
                optimizer.step()
            clock.sleep(0.001)
    sums = meter._core.details().reading.sums
    assert (sums.steps, sums.model_flops) == (200, 200 * LIN)
    assert (sums.split_steps < 50) == (accumulates_from is None)
    parts = [sums.part_seconds[part] / sums.split_steps for part in ("forward", "backward")]
    assert parts == approx([0.01, 0.02])
    # The first step is start-up. The first that ends without an update may keep the gap that follows it.
    assert meter.snapshot().seconds["step"] == approx(199 * 0.03, abs=0.0011)


@pytest.mark.parametrize(
    ("order", "steps"), [([0] * 20 + [1] * 20, 40), (([0] * 5 + [1] * 5) * 4, 40), ([0, 1] * 20, 20)]
)
def test_models_that_are_updated_by_hand_one_after_another(order, steps):
    models = [nn.Linear(16, 32, bias=False) for _ in range(2)]
    with attach(models, peak_flops=1e11) as meter:
        for model in (models[number] for number in order):
            model(torch.ones(8, 16)).sum().backward()
            model.weight.data -= 0.01 * model.weight.grad
    shot = meter.snapshot()
    # Each of 40 passes has a forward and the weights' gradient.
    assert (shot.steps, shot.model_flops, shot.flops_exact) == (steps, 40 * 2 * (2 * 8 * 16 * 32), True)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = layer(), layer()

    def encode(self, x):
        return self.encoder(x)

    def project(self, x):
        return x @ self.encoder.weight.T


@pytest.mark.parametrize("method", ["encode", "project"])
@pytest.mark.parametrize("is_given", [True, False])
def test_a_frozen_model_that_runs_first_and_by_a_method_is_counted(model, method, is_given):
    frozen = Autoencoder().requires_grad_(False)
    with attach([model, *[frozen] * is_given], optimizer := sgd(model)) as meter:
        train(model, optimizer, (getattr(frozen, method)(torch.ones(8, 64)) for _ in range(100)))
    assert (counts(meter), meter.snapshot().flops_exact) == ((100, 100, 800, 100 * 3 * FORWARD), True)


@pytest.mark.parametrize("accumulates", [False, True])
def test_an_attack_in_eval_mode_before_each_step_is_part_of_it(model, accumulates):
    with attach(model, optimizer := sgd(model)) as meter:
        for batch in some(10):
            model.eval()
            for _ in range(3):
                loss = model(batch).sum()
                loss.backward(inputs=[batch]) if accumulates else torch.autograd.grad(loss, batch)
            train(model.train(), optimizer, [batch])
    assert (counts(meter), meter.snapshot().seconds["eval"]) == ((10, 10, 80, 10 * (6 * FORWARD + LIN)), 0)


def test_an_attack_that_comes_now_and_then_is_evaluation(model):
    with attach(model, optimizer := sgd(model)) as meter:
        for _ in range(3):
            train(model.train(), optimizer, some(5))
            for batch in some(4):
                torch.autograd.grad(model.eval()(batch).sum(), batch)
        train(model.train(), optimizer, some(1))
    assert (counts(meter), meter.snapshot().seconds["eval"]) == ((16, 16, 128, 16 * LIN), 12)


def test_a_copy_that_the_meter_was_never_given_is_evaluated(clock, model):
    with attach(model, optimizer := sgd(model), peak_flops=10 * LIN) as meter:
        average = Slow(clock).eval()
        for _ in range(3):
            train(model, optimizer, some(10))
            with torch.no_grad():
                for batch in loader(clock, 20, 0):
                    average(batch)
    snapshot = meter.snapshot()
    assert (snapshot.model_flops, snapshot.seconds["eval"], snapshot.mfu) == (30 * LIN, 60, approx(0.1))


def test_a_gans_sample_with_a_gradient_splits_no_step():
    generator, critic = layer(), layer()
    optimizers = sgd(critic), sgd(generator)
    with attach([generator, critic], optimizers) as meter:
        for index in range(12):
            critic(rows()).sum().backward()
            critic((fake := generator(rows())).detach()).sum().backward()
            optimizers[0].step()
            critic(fake).sum().backward()
            optimizers[1].step()
            if index % 6 == 0:
                generator(rows())
    assert counts(meter) == (12, 12, 96, (12 * (3 + 1 + 2 + 3 + 2) + 2) * FORWARD)


def test_a_pass_on_the_meta_device_is_no_work():
    with attach(model := layer(), optimizer := sgd(model)) as meter:
        weight = torch.empty(64, 64, device="meta", requires_grad=True)
        torch.func.functional_call(model, {"weight": weight}, torch.empty(8, 64, device="meta"))
        train(model, optimizer, some(10))
    assert counts(meter) == (10, 10, 80, 10 * LIN)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_scripted_model_is_metered():
    with attach(model := torch.jit.script(layer()), optimizer := sgd(model)) as meter:
        train(model, optimizer, some(5))
    assert counts(meter) == (5, 5, 40, 5 * LIN)


@pytest.mark.parametrize("compiles_first", [True, False])
def test_opening_and_closing_recompile_nothing(compiles_first):
    torch.compiler.reset()
    graphs, model = [], nn.Sequential(layer(), nn.Tanh())
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    train(compiled, optimizer := sgd(model), some(2 * compiles_first))
    with attach(compiled, optimizer) as meter:
        train(compiled, optimizer, some(3))
    train(compiled, optimizer, some(3))
    assert (len(graphs), counts(meter)) == (1, (3, 3, 24, 3 * LIN))


@pytest.mark.parametrize("how", ["export", "strict export", "fx", "trace"])
@pytest.mark.filterwarnings("ignore")
def test_tracing_the_model_between_steps_works_and_is_no_step(how):
    model = nn.Sequential(layer(), nn.Tanh())
    trace = {
        "export": lambda: torch.export.export(model, (rows(),)).module(),
        "strict export": lambda: torch.export.export(model, (rows(),), strict=True).module(),
        "fx": lambda: torch.fx.symbolic_trace(model),
        "trace": torch.no_grad()(lambda: torch.jit.trace(model, rows())),
    }[how]
    with attach(model, optimizer := sgd(model)) as meter:
        train(model, optimizer, some(8))
        traced = trace()
        train(model, optimizer, some(8))
    assert counts(meter) == (16, 16, 128, 16 * LIN) and torch.equal(traced(x := rows()), model(x))


def test_two_meters_each_count_their_own_model():
    models = [layer(), nn.Sequential(layer(), layer())]
    optimizers = [sgd(model) for model in models]
    with attach(models[0], optimizers[0]) as first, attach(models[1], optimizers[1]) as second:
        for _ in range(10):
            for model, optimizer in zip(models, optimizers, strict=True):
                train(model, optimizer, some(1))
    assert [counts(first), counts(second)] == [(10, 10, 80, 10 * LIN), (10, 10, 80, 20 * LIN)]
