"""Generation and rollouts: their FLOPs, their tokens, their time on the device, and that none of it waits."""

from contextlib import nullcontext

import pytest
import torch

from tests.gpu.comparison import compiled, open_meter, sgd_step
from tests.gpu.models import LINEAR, MLP, mlp, rows


@pytest.fixture
def language():
    pytest.importorskip("transformers")
    from tests.support import language

    return language


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.real_card("the tokens' values")
def test_generate(device, compare, language, cache):
    """On a GPU, transformers compiles the static cache's decode step into a CUDA graph."""
    jobs, ended = [(2, 6, 24), (2, 6, 9), (2, 6, 17)], []

    def train(metered):
        from transformers import StaticCache

        model, outputs = language.decoder().to(device), []
        with open_meter(metered and "attach", model, None, no_grad="work") as meter:
            for count, prompt, new in jobs:
                mask = torch.ones(count, prompt, dtype=torch.long, device=device)
                mask[0, 0] = 0
                how = (
                    {"past_key_values": StaticCache(model.config, max_cache_len=32)}
                    if cache == "static"
                    else {}
                )
                prompts = language.ids(count, prompt).to(device)
                output = model.generate(
                    prompts,
                    attention_mask=mask,
                    min_new_tokens=new,
                    max_new_tokens=new,
                    eos_token_id=1,
                    **how,
                )
                outputs.append(output.sum())
                ended.append(output.shape[1])
        return meter, model, outputs

    snapshot = compare.runs(train)
    keys = (lambda *sizes: 32) if cache == "static" else (lambda length, queries: length)
    expected = sum(sum(language.generation_flops(*job, keys)) for job in jobs)
    assert ended[:3] == [prompt + new for _, prompt, new in jobs]
    assert snapshot.model_flops == pytest.approx(expected, rel=0.005) and snapshot.flops_exact
    assert (snapshot.generated_tokens, snapshot.errors) == (2 * (24 + 9 + 17), 0)


@pytest.mark.slow
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("way", ["meter", "attach"])
def test_rollouts_and_steps_take_turns(device, compare, way, is_compiled):
    def train(metered):
        model, batch, losses = mlp().to(device), rows().to(device), []
        optimizer, policy = (
            torch.optim.SGD(model.parameters(), lr=0.01),
            compiled(model, device) if is_compiled else model,
        )
        with open_meter(metered and way, policy, optimizer) as meter:
            is_explicit = metered and way == "meter"
            for _ in range(4):
                with meter.rollout() if is_explicit else nullcontext(), torch.no_grad():
                    losses += [policy(batch[: len(batch) // 4]).sum() for _ in range(20)]
                with meter.step(batch) if is_explicit else nullcontext():
                    losses.append(sgd_step(policy, optimizer, batch))
        return meter, model, losses

    snapshot = compare.runs(train)
    flops = {kind: each.model_flops for kind, each in snapshot.by_kind.items()}
    assert flops == {"train": 4 * MLP, "forward": 80 * 2 * LINEAR / 4, "rollout_wait": 0}
    assert snapshot.flops_exact


@pytest.mark.gpu
def test_decoding_never_waits_for_the_device(language):
    model, prompts = language.Gpt().cuda().eval(), language.ids(2, 8).cuda()

    def decode():
        cache, tokens = [], prompts
        for _ in range(200):
            tokens = model(tokens, cache=cache).argmax(-1, keepdim=True)

    with open_meter("attach", model, None, no_grad="work") as meter, torch.no_grad():
        decode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            decode()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert (meter.snapshot().by_kind["decode"].calls, meter.snapshot().errors) == (398, 0)


@pytest.mark.gpu
@pytest.mark.exclusive
def test_calls_and_waits_are_timed_on_the_device(host, record_property):
    model = torch.nn.Linear(8192, 8192, bias=False, device="cuda", dtype=torch.bfloat16)
    batch = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    with open_meter("meter", model, None) as meter, torch.no_grad():
        for _ in range(2):
            before, began = meter.snapshot().by_kind, host.monotonic()
            with meter.rollout():
                for _ in range(200):
                    model(batch)
                torch.cuda.synchronize()
                computed = host.monotonic() - began
                host.sleep(0.5)
            meter.state_dict()  # which waits for the marks
    took = {kind: each.seconds - before[kind].seconds for kind, each in meter.snapshot().by_kind.items()}
    record_property("calls against a stopwatch", f"{took['forward'] / computed:.3f}")
    assert took == pytest.approx({"forward": computed, "rollout_wait": 0.5}, rel=0.1)
