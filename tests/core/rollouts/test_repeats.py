"""Calls that repeat take a short cut. It must give what the whole path gives, whatever breaks the pattern."""

import gc
import random
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
import transformers

from mfu_meter import Meter, attach
from mfu_meter.core.rollouts.call_reader import CallReader
from mfu_meter.core.rollouts.repeats import Repeats
from tests.safety.test_interrupts import Interrupt, targets_in
from tests.support.installed import differences_from, installed
from tests.support.language import Gpt, decoder, generation_flops, gpt_flops, ids
from tests.support.lin import FORWARD, layer

pytestmark = pytest.mark.filterwarnings("ignore")
OPTIONS = {"peak_flops": 1e11, "memory_bandwidth": 1e10}


@pytest.fixture
def whole_path(monkeypatch):
    """The calls that have taken it."""
    calls, read = [], CallReader.read
    monkeypatch.setattr(CallReader, "read", lambda *args: calls.append(call := read(*args)) or call)
    return calls


def generated_flops(rows, prompt, new):
    return gpt_flops(rows, prompt) + sum(gpt_flops(rows, 1, prompt + done) for done in range(1, new))


@torch.no_grad()
def decode(model, rows, prompt, new, between=lambda: None):
    cache, tokens = transformers.DynamicCache(config=model.config), ids(rows, prompt)
    for _ in range(new):
        tokens = model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
        between()
    return cache


@pytest.mark.parametrize("window", [None, 40])
def test_a_first_long_generation_with_a_transformers_cache(whole_path, window):
    with attach(model := decoder("Mistral", sliding_window=window), no_grad="work", **OPTIONS) as meter:
        decode(model, 2, 8, 200)
        shot = meter.snapshot()
    _, expected = generation_flops(2, 8, 200, lambda length, queries: min(length, window or length))
    assert shot.by_kind["decode"].model_flops == pytest.approx(expected, rel=1e-3) and shot.flops_exact
    assert (shot.steps, shot.by_kind["decode"].calls, shot.generated_tokens) == (200, 199, 400)
    assert len(whole_path) < 30


def test_a_snapshot_is_exact_after_every_token_and_no_cache_is_kept(whole_path):
    with attach(model := Gpt().eval(), no_grad="work", **OPTIONS) as meter:
        for _ in range(2):
            model.generate(ids(2, 5), 60, cache=[])
        before, seen, cache = meter.snapshot().model_flops, [], []
        whole_path.clear()
        model.generate(ids(2, 5), 60, cache, lambda: seen.append(meter.snapshot().model_flops - before))
        keys = weakref.ref(cache.pop())
        gc.collect()
        assert keys() is None
    assert seen == [generated_flops(2, 5, done) for done in range(1, 61)]
    assert len(whole_path) < 10 and meter.snapshot().flops_exact


def test_a_generation_that_has_just_outgrown_the_counts_is_owned_up_to():
    with attach(model := Gpt().eval(), no_grad="work", **OPTIONS) as meter:
        for _ in range(2):
            model.generate(ids(2, 5), 40, cache=[])
        assert meter.snapshot().flops_exact
        model.generate(ids(2, 5), 70, cache=[])
        assert not meter.snapshot().flops_exact


def test_a_hang_among_quick_tokens_is_a_stall(clock):
    seconds = iter([0.01] * 150 + [2.01] + [0.01] * 49)
    (model := decoder()).lm_head.register_forward_hook(lambda *call: clock.sleep(next(seconds)))
    with attach(model, no_grad="work", **OPTIONS) as meter:
        decode(model, 1, 8, 200)
    assert meter.snapshot().seconds["stall"] == pytest.approx(2, abs=0.01)


def test_on_a_device_that_runs_behind_the_host(on_card):
    (model := decoder()).lm_head.register_forward_hook(lambda *call: on_card.launch(0.01, 0.008))
    with attach(model, no_grad="work") as meter:
        decode(model, 1, 8, 200)
    decoding = meter.snapshot().by_kind["decode"]
    assert (decoding.calls, decoding.seconds) == (199, pytest.approx(1.99, rel=0.01))


def test_threads_that_take_turns():
    def serve():
        with torch.no_grad():
            for _ in range(30):
                model(torch.ones(8, 64))

    with attach(model := layer().eval(), no_grad="work", **OPTIONS) as meter:
        for _ in range(3):
            serve()
            (thread := threading.Thread(target=serve)).start()
            thread.join()
    shot = meter.snapshot()
    assert (shot.steps, shot.model_flops, shot.flops_exact) == (180, 180 * FORWARD, True)


def actor_critic(way, seed, clock):
    """Rollouts in which an actor and a critic take turns, and now and then the pattern breaks."""
    draw, expected, outputs = random.Random(seed), 0, []
    torch.manual_seed(seed)
    models = [layer(), layer()]
    models[1].register_forward_hook(lambda *call: clock.sleep(0.003))
    optimizer = torch.optim.SGD([each.weight for each in models], lr=1e-4)
    meter = Meter(models, **OPTIONS) if way == "Meter" else attach(models, optimizer, **OPTIONS)
    for _ in range(6):
        with nullcontext() if way == "found" else meter.rollout(), torch.no_grad():
            for _ in range(60):
                clock.sleep(0.01)
                for model in models:
                    event = draw.randrange(60)
                    if event == 0:
                        with pytest.raises(RuntimeError):
                            model(torch.ones(8, 63))
                    with torch.autocast("cpu", enabled=event == 1):
                        outputs.append(model(torch.ones(16 if event == 2 else 8, 64)).float())
                    expected += 2 * FORWARD if event == 2 else FORWARD
        batch = torch.ones(256, 64, requires_grad=True)
        with meter.step(batch) if way == "Meter" else nullcontext():
            sum(model(batch).sum() for model in models).backward()
            optimizer.step()
    meter.close()
    return meter.snapshot(), expected, torch.cat(outputs)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("way", ["Meter", "attach", "found"])
def test_models_that_take_turns_read_the_same_with_and_without_their_short_cuts(
    way, seed, clock, monkeypatch, whole_path
):
    quick, expected, outputs = actor_critic(way, seed, clock)
    assert len(whole_path) < 6 * 120 * (0.45 if way == "found" else 0.3)  # whose first rollout is held
    monkeypatch.setattr(Repeats, "follow", lambda *args: None)
    slow, *_ = actor_critic(way, seed, clock)
    monkeypatch.setenv("MFU_METER_ENABLED", "0")
    assert torch.equal(actor_critic(way, seed, clock)[2], outputs)
    assert (quick.by_kind["forward"].calls, quick.by_kind["forward"].model_flops) == (6 * 120, expected)
    assert quick.flops_exact == slow.flops_exact
    for name in ("steps", "seconds", "bytes_moved", "mfu", "mbu"):
        assert getattr(quick, name) == pytest.approx(getattr(slow, name), rel=1e-6), name


def test_a_short_cut_leaves_the_audits_to_find_a_change_that_no_argument_shows(warnings):
    class Deepening(torch.nn.Linear):
        times = 1

        def forward(self, rows):
            return [super(Deepening, self).forward(rows) for _ in range(self.times)]

    with attach(model := Deepening(64, 64).eval(), no_grad="work", **OPTIONS) as meter, torch.no_grad():
        for number in range(1000):
            model.times = 1 if number < 10 else 2
            model(torch.ones(8, 64))
    assert not meter.snapshot().flops_exact and "priced wrongly" in warnings()[0]


def test_another_models_call_after_a_prompt_is_not_taken_for_the_prefill():
    model, other = Gpt().eval(), layer().eval()
    with attach([model, other], no_grad="work", **OPTIONS) as meter, torch.no_grad():
        for length in [5, 6] * 20:
            model(ids(2, length), cache=(cache := []))
            other(torch.ones(8, 64))
        model(ids(2, 1), cache=cache)
    expected = 40 * FORWARD + 20 * (gpt_flops(2, 5) + gpt_flops(2, 6))
    assert meter.snapshot().by_kind["forward"].model_flops == expected


def test_a_pass_that_backward_runs_again_is_no_call():
    class Rerun(torch.autograd.Function):
        forward = staticmethod(lambda ctx, rows: rows.clone())
        backward = staticmethod(lambda ctx, gradient: model(gradient))

    with Meter(model := layer(), **OPTIONS) as meter, meter.rollout():
        for _ in range(2):
            with torch.no_grad():
                for _ in range(10):
                    model(torch.ones(8, 64))
            Rerun.apply(torch.ones(8, 64, requires_grad=True)).backward(torch.ones(8, 64))
    assert meter.snapshot().by_kind["forward"].calls == 20


def test_a_long_wait_inside_a_step_of_attach_does_not_drop_the_step(clock):
    model = layer()
    with attach(model, optimizer := torch.optim.SGD(model.parameters(), lr=0), **OPTIONS) as meter:
        for number in range(50):
            first = model(torch.ones(8, 64))
            with meter.rollout():
                clock.sleep(30 if number == 40 else 0.1)
            (first + model(torch.ones(8, 64))).sum().backward()
            optimizer.step()
        assert len(model._forward_pre_hooks) == 1
    # Two passes in each step, and as much again for the weights' gradient.
    assert (meter.snapshot().model_flops, meter.snapshot().flops_exact) == (50 * 4 * FORWARD, True)


def test_a_model_that_is_not_given_is_still_seen_in_a_later_rollouts_last_wait(warnings):
    policy, reward = layer(), layer()
    with Meter(policy, **OPTIONS) as meter, torch.no_grad():
        for number in range(1, 17):
            with meter.rollout():
                for _ in range(20):
                    policy(torch.ones(8, 64))
                if number > 1:
                    reward(torch.ones(8, 64))
    assert "outside the calls" in warnings()[0] and meter.snapshot().model_flops == 320 * FORWARD


def erratic_job(seed, clock):
    """Generations in which, now and then, something happens that a stride does not expect."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model, other, way = Gpt().eval(), layer().eval(), draw.choice(["inference", "rollouts", "attach"])
    model.head.register_forward_hook(lambda *call: clock.sleep(0.02))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if way == "rollouts":
        meter = Meter([model, other], **OPTIONS)
    else:
        meter = attach([model, other], optimizer if way == "attach" else None, no_grad="work", **OPTIONS)
    expected, tokens = 0, []
    for _ in range(5):
        rows, length, cache = draw.choice([2, 2, 3]), draw.randint(2, 9), []
        with meter.rollout() if way == "rollouts" else nullcontext(), torch.no_grad():
            model(ids(rows, length), cache=cache)
            expected += gpt_flops(rows, length)
            for _ in range(draw.randint(10, 40)):
                event = draw.randrange(90)
                clock.sleep(0.005)
                if event == 0 and length > 3:
                    cache[:], length = [each[:, :, :-2] for each in cache], length - 2
                elif event == 1 and rows > 1:
                    cache[:], rows = [each[1:] for each in cache], rows - 1
                elif event == 2:
                    other(torch.ones(8, 64))
                    expected += FORWARD
                elif event == 3:
                    with pytest.raises(IndexError):
                        model(ids(rows, 1) + 1000, cache=cache)
                elif event == 4:
                    with meter.phase("logging"):
                        clock.sleep(0.3)
                elif event == 5:
                    meter.snapshot()
                elif event == 6:
                    model.train(not model.training)
                length += 1
                tokens.append(model(ids(rows, 1), cache=cache).argmax(-1))
                expected += gpt_flops(rows, 1, length)
        if way != "inference":
            batch = ids(2, 6)
            with meter.step(batch) if way == "rollouts" else nullcontext():
                model.train()(batch, batch).backward()
                optimizer.step()
            model.eval()
            expected += 3 * gpt_flops(2, 6, logits=6)
    meter.close()
    return meter.snapshot(), expected, torch.cat(tokens)


@pytest.mark.parametrize("seed", range(12))
def test_an_erratic_loop_reads_the_same_with_and_without_the_short_cut(seed, clock, monkeypatch, whole_path):
    quick, expected, tokens = erratic_job(seed, clock)
    by_whole_path = len(whole_path)
    monkeypatch.setattr(Repeats, "follow", lambda *args: None)
    slow, *_ = erratic_job(seed, clock)
    monkeypatch.setenv("MFU_METER_ENABLED", "0")
    assert torch.equal(erratic_job(seed, clock)[2], tokens)
    assert 2 * by_whole_path < len(whole_path)
    assert quick.model_flops == expected or not quick.flops_exact
    assert quick.model_flops == pytest.approx(expected, rel=0.01)
    for name in ("steps", "samples", "tokens", "generated_tokens", "seconds", "bytes_moved"):
        assert getattr(quick, name) == pytest.approx(getattr(slow, name), rel=1e-6), name
    assert (quick.mfu, quick.mbu) == pytest.approx((slow.mfu, slow.mbu), rel=0.02)
    assert {kind: (each.calls, round(each.seconds, 6)) for kind, each in quick.by_kind.items()} == {
        kind: (each.calls, round(each.seconds, 6)) for kind, each in slow.by_kind.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("way", ["inference", "rollout", "attach"])
@pytest.mark.parametrize("decodes", [False, True])
def test_ctrl_c_at_each_line_of_the_short_cut(way, decodes):
    def generate():
        with nullcontext() if way == "inference" else meter.rollout(), torch.no_grad():
            if decodes:
                model.generate(ids(2, 3), 10, cache=[])
            for _ in range(0 if decodes else 10):
                model(torch.ones(8, 64))

    before, model = installed(), (Gpt() if decodes else layer()).eval()
    flops, tokens = (generated_flops(2, 3, 10), 20) if decodes else (10 * FORWARD, 0)
    with (attach if way == "attach" else Meter)(model, no_grad="work", **OPTIONS) as meter:
        for _ in range(3):
            generate()
        files = ("short_cut.py", "repeats.py", "hooked_model.py")
        targets = [each for each in targets_in(generate) if each[0][0] in files]
        assert len(targets) > 100 or not decodes
        assert sum(each[0][0] == "short_cut.py" for each in targets) > 50
        for target in targets:
            Interrupt(target).during(generate)
            earlier = meter.snapshot()
            generate()
            later = meter.snapshot()
            assert later.model_flops - earlier.model_flops == flops, target
            assert (later.generated_tokens or 0) - (earlier.generated_tokens or 0) == tokens, target
    assert differences_from(before) == []
