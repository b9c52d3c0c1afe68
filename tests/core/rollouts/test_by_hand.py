"""Hand-written decoding and plain inference: each is exact, or says that it is not."""

import gc
import random

import pytest
import torch
import transformers
from torch import nn

from mfu_meter import Meter, attach
from mfu_meter.timing.step import Step
from tests.support.compiling import Backend
from tests.support.counting import make_counts_dear
from tests.support.language import Gpt, decoder, generation_flops, gpt_flops, ids
from tests.support.lin import FORWARD, layer

pytestmark = pytest.mark.filterwarnings("ignore")
JOBS = [(random.Random(seed).choice((1, 2, 4)), 2 + 7 * seed % 23, 2 + 11 * seed % 30) for seed in range(20)]


def infer(model, **options):
    return attach(model, no_grad="work", **{"peak_flops": 1e11, **options})


def with_cache(rows, prompt, new, window=1000):
    decode = sum(gpt_flops(rows, 1, min(prompt + done, window)) for done in range(1, new))
    return gpt_flops(rows, prompt), decode


def test_nanogpts_loop_has_no_cache_and_crops_its_context():
    with infer(model := Gpt(context=24).eval()) as meter:
        for rows, prompt, new in JOBS:
            model.generate(ids(rows, prompt), new)
    shot = meter.snapshot()
    expected = sum(
        gpt_flops(rows, min(prompt + done, 24)) for rows, prompt, new in JOBS for done in range(new)
    )
    assert (shot.model_flops, shot.flops_exact, list(shot.by_kind)) == (expected, True, ["forward"])
    assert (shot.steps, shot.generated_tokens) == (sum(new for *_, new in JOBS), None)
    assert shot.counted_steps <= 20


def test_a_cache_that_is_a_list_of_tensors():
    with infer(model := Gpt().eval()) as meter:
        for rows, prompt, new in JOBS:
            model.generate(ids(rows, prompt), new, cache=[])
    shot = meter.snapshot()
    prefill, decode = map(sum, zip(*(with_cache(*job) for job in JOBS), strict=True))
    assert {kind: each.model_flops for kind, each in shot.by_kind.items()} == {
        "prefill": prefill,
        "decode": decode,
    }
    assert shot.flops_exact and shot.counted_steps <= 25
    assert (shot.by_kind["prefill"].calls, shot.generated_tokens) == (20, sum(b * n for b, _, n in JOBS))


def test_a_length_that_is_passed_as_a_number():
    class Preallocated(nn.Linear):
        def forward(self, tokens, start):
            return self.weight[: start + tokens.shape[1]] @ torch.ones(64, tokens.numel())

    with infer(model := Preallocated(64, 512)) as meter, torch.no_grad():
        for _ in range(2):
            model(ids(2, 10), 0)
            for start in range(10, 400):
                model(ids(2, 1), start)
    shot = meter.snapshot()
    assert shot.by_kind["decode"].model_flops == 2 * sum(2 * keys * 64 * 2 for keys in range(11, 401))
    assert shot.flops_exact


@pytest.fixture(params=["free", "dear"])
def counts(request, monkeypatch):
    if request.param == "dear":
        make_counts_dear(monkeypatch)
    return request.param


def test_a_cache_inside_the_model_is_counted_or_estimated(counts):
    with infer(model := Gpt().eval()) as meter:
        for _ in range(10):
            model.own_cache = []
            model.generate(ids(2, 8), 40)
    shot = meter.snapshot()
    assert shot.flops_exact == (counts == "free")
    assert shot.model_flops == pytest.approx(
        10 * sum(with_cache(2, 8, 40)), rel=1e-3 if shot.flops_exact else 0.05
    )


def test_a_window_that_no_argument_shows_is_counted_or_estimated(counts):
    with infer(model := Gpt(window=20).eval()) as meter:
        model.generate(ids(2, 8), 200, cache=[])
    shot, flops = meter.snapshot(), sum(with_cache(2, 8, 200, window=20))
    assert shot.flops_exact == (counts == "free")
    assert shot.model_flops == pytest.approx(flops, rel=1e-3 if shot.flops_exact else 0.02)


class Cropping(Gpt):
    def forward(self, idx, cache=None):
        return super().forward(idx[:, -self.limit :])


@pytest.mark.parametrize("generations", [1, 3])
@pytest.mark.parametrize(
    ("limit", "prompt", "new"), [(64, 50, 100), (32, 4, 60), (128, 4, 200), (128, 100, 40)]
)
@pytest.mark.parametrize("cache", [list, lambda: None])
def test_a_limit_beyond_the_counted_lengths_is_exact_only_if_it_is_right(
    cache, limit, prompt, new, generations, counts
):
    model = Gpt(window=limit) if cache is list else Cropping()
    model.limit = limit
    with infer(model.eval()) as meter:
        for _ in range(generations):
            model.generate(ids(2, prompt), new, cache=cache())
    cropped = (gpt_flops(2, min(length, limit)) for length in range(prompt, prompt + new))
    flops = generations * sum(with_cache(2, prompt, new, window=limit) if cache is list else cropped)
    shot = meter.snapshot()
    assert shot.model_flops == pytest.approx(flops, rel=1e-3 if shot.flops_exact else 0.05)
    assert shot.flops_exact or counts == "dear"


@pytest.mark.parametrize("cache", [list, lambda: None])
def test_a_count_at_the_greatest_length_makes_the_earlier_generation_exact_too(cache, monkeypatch):
    make_counts_dear(monkeypatch)
    with infer(model := Gpt().eval()) as meter:
        model.generate(ids(2, 50), 70, cache=cache())
        assert not meter.snapshot().flops_exact and "is estimated" in " ".join(meter.report().split())
        model.generate(ids(2, 50), 70, cache=cache())
    once = sum(with_cache(2, 50, 70)) if cache is list else sum(gpt_flops(2, each) for each in range(50, 120))
    assert (meter.snapshot().model_flops, meter.snapshot().flops_exact) == (2 * once, True)


class Repeating(nn.Linear):
    def forward(self, rows, other=None, mode="once"):
        for _ in range(4 if mode == "four_times" else 1):
            rows = super().forward(rows)
        return rows


def test_a_word_among_the_arguments_may_select_the_work():
    with infer(model := Repeating(64, 64)) as meter, torch.no_grad():
        for mode in ["once"] * 3 + ["four_times"] * 9:
            model(torch.ones(8, 64), mode=mode)
    assert (meter.snapshot().model_flops, meter.snapshot().flops_exact) == (39 * FORWARD, True)


@pytest.mark.parametrize("other", [int, "request_{}".format, "Tell me about {}".format])
def test_an_argument_that_changes_and_selects_nothing_costs_few_counts(other):
    with infer(model := Repeating(64, 64)) as meter, torch.no_grad():
        for number in range(200):
            model(torch.ones(8, 64), other(number))
    shot = meter.snapshot()
    assert (shot.model_flops, shot.flops_exact, shot.counted_steps <= 12) == (200 * FORWARD, True, True)


def test_only_a_little_of_a_large_argument_is_read():
    class Watched(dict):
        reads = 0

        def values(self):
            Watched.reads += 1
            return super().values()

    graph = [{key: Watched(weight=0.1) for key in range(100)} for _ in range(100)]
    with infer(model := Repeating(64, 64)) as meter, torch.no_grad():
        for _ in range(10):
            Watched.reads = 0
            model(torch.ones(8, 64), graph)
    assert Watched.reads < 200 and meter.snapshot().model_flops == 10 * FORWARD


def test_scoring_single_tokens_with_no_cache_is_no_generation():
    with infer(model := decoder()) as meter, torch.no_grad():
        for length in (6, 9, 1, 8, 1):
            model(input_ids=ids(4, length), use_cache=False)
    assert (list(meter.snapshot().by_kind), meter.snapshot().generated_tokens) == (["forward"], None)


def test_a_first_call_that_fills_a_table_does_not_make_the_rest_inexact():
    class Lazy(nn.Linear):
        table = None

        def forward(self, rows):
            self.table = self.weight @ self.weight if self.table is None else self.table
            return rows @ self.table

    with infer(model := Lazy(64, 64)) as meter, torch.no_grad():
        for _ in range(50):
            model(torch.ones(8, 64))
    assert (meter.snapshot().model_flops, meter.snapshot().flops_exact) == (50 * FORWARD + 2 * 64**3, True)


@pytest.mark.parametrize("passes_cache_first", [True, False])
def test_a_transformers_cache_in_a_loop_whose_sampling_is_decode_time(clock, passes_cache_first):
    with infer(model := decoder()) as meter, torch.no_grad():
        for _ in range(2):
            cache, tokens = transformers.DynamicCache() if passes_cache_first else None, ids(2, 7)
            for _ in range(10):
                output = model(tokens, past_key_values=cache, logits_to_keep=1)
                cache, tokens = output.past_key_values, output.logits.argmax(-1)
                clock.sleep(0.5)
    shot = meter.snapshot()
    flops = [shot.by_kind[kind].model_flops / 2 for kind in ("prefill", "decode")]
    assert flops == pytest.approx(generation_flops(2, 7, 10), rel=1e-3) and len(shot.by_kind) == 2
    assert (shot.by_kind["decode"].seconds, shot.seconds["other"], shot.generated_tokens) == (9, 0.5, 40)


@pytest.mark.slow
def test_llama_2_7b_reads_its_weights_and_its_cache_for_each_token(clock):
    """gpt-fast's published speed and bandwidth for this model imply 13.32 GB."""
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig()).to(torch.bfloat16).eval()
        model.register_forward_pre_hook(lambda *call: clock.sleep(1))
        cache = transformers.DynamicCache()
        with infer(model, memory_bandwidth=1e12) as meter, torch.no_grad():
            for length in (125, 1, 1, 1, 1, 1, 1):
                model(torch.zeros(1, length, dtype=torch.long), past_key_values=cache, logits_to_keep=1)
    decode = meter.snapshot().by_kind["decode"]
    assert decode.mbu * 1e12 == pytest.approx(13.32e9, rel=0.005) and decode.calls == 6


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_each_call_of_plain_inference_is_a_step(clock, context):
    (model := layer().eval()).register_forward_pre_hook(lambda *call: clock.sleep(0.75))
    with infer(model, peak_flops=100 * FORWARD) as meter, context():
        for batch in torch.utils.data.DataLoader(torch.ones(8 * 30, 64), batch_size=8):
            model(batch)
            clock.sleep(0.25)
    shot = meter.snapshot()
    assert (shot.steps, shot.samples, shot.model_flops, shot.flops_exact) == (30, 240, 30 * FORWARD, True)
    assert (shot.mfu, shot.by_kind["forward"].mfu) == pytest.approx((0.01, 0.01 / 0.75), rel=0.01)
    assert (shot.seconds["step"], shot.seconds["eval"], shot.optimizer_steps) == (29 * 0.75, 0, 0)


@pytest.mark.parametrize("way", ["attach", "Meter"])
@pytest.mark.parametrize("compiles", ["module", "function"])
def test_compiled_inference(way, compiles):
    torch.compiler.reset()
    model, backend = layer().eval(), Backend()
    meter = infer(model) if way == "attach" else Meter(model, no_grad="work", peak_flops=1e11)
    run = torch.compile(model if compiles == "module" else lambda rows: model(rows).relu(), backend=backend)
    with meter, torch.no_grad():
        for _ in range(20):
            run(torch.ones(8, 64))
    shot = meter.snapshot()
    assert (shot.steps, shot.model_flops, shot.flops_exact, backend.graphs) == (20, 20 * FORWARD, True, 1)


def test_a_pass_that_raised_is_left_out():
    first, second = layer(), layer()
    with infer([first, second]) as meter, torch.no_grad():
        for model in (first, second, first):
            with pytest.raises(RuntimeError):
                first(torch.ones(8, 3))
            assert not torch._C._len_torch_dispatch_stack()
            model(torch.ones(8, 64))
    assert (meter.snapshot().steps, meter.snapshot().model_flops) == (3, 3 * FORWARD)
    assert not torch._C._len_torch_dispatch_stack()


def test_a_pass_that_returns_nothing_while_an_error_is_handled_has_not_raised():
    model = layer()
    model.forward = lambda rows: [rows @ model.weight, None][1]
    with infer(model) as meter, torch.no_grad():
        try:
            raise MemoryError
        except MemoryError:
            model(torch.ones(8, 64))
    assert meter.snapshot().model_flops == FORWARD


def test_tracing_for_torchscript_is_left_alone(recwarn, warnings):
    with infer(model := layer().eval()) as meter, torch.no_grad():
        torch.jit.trace(model, torch.ones(8, 64), check_trace=False)
        model(torch.ones(8, 64))
    assert not [each for each in recwarn if each.category is torch.jit.TracerWarning]
    assert (meter.snapshot().model_flops, warnings()) == (FORWARD, [])


def test_generation_that_is_held_for_a_verdict_keeps_no_record_of_each_prompt():
    def records():
        meter.snapshot()
        return sum(type(each) is Step for each in gc.get_objects())

    with attach(model := Gpt().eval(), peak_flops=1e11) as meter:
        held = []
        for _ in range(2):
            for _ in range(200):
                model.generate(ids(1, 2), 3, cache=[])
            held.append(records())
    assert held[1] - held[0] < 20


def test_without_the_option_it_says_to_pass_it(warnings):
    with attach(model := layer().eval(), peak_flops=1e11) as meter, torch.no_grad():
        for _ in range(20):
            model(torch.ones(8, 64))
    (warning,) = warnings()
    assert 'no_grad="work"' in warning and meter.snapshot().steps == meter.snapshot().counted_steps == 0


def test_a_step_without_a_gradient_is_of_the_kind_forward():
    with Meter(model := layer(), peak_flops=1e11) as meter, torch.no_grad():
        for _ in range(5):
            with meter.step(batch := torch.ones(8, 64)):
                model(batch)
    shot = meter.snapshot()
    assert (shot.steps, list(shot.by_kind), shot.by_kind["forward"].model_flops) == (
        5,
        ["forward"],
        5 * FORWARD,
    )


def test_a_step_that_trains_on_a_longer_rollout_than_any_before_is_not_priced_as_those():
    lengths = [9, 9, 10, 9]
    with Meter(model := Gpt(), peak_flops=1e11) as meter:
        for new in lengths:
            with meter.step(prompts := ids(4, 3)):
                with meter.rollout():
                    sequences = model.generate(prompts, new, cache=[])
                model(sequences, sequences).backward()
    shot, expected = meter.snapshot(), sum(3 * gpt_flops(4, 3 + new, logits=3 + new) for new in lengths)
    assert shot.by_kind["train"].model_flops == pytest.approx(expected, rel=0 if shot.flops_exact else 0.01)
