"""transformers' `generate`, against closed forms."""

import copy
import pickle
import random
import threading

import peft
import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

from mfu_meter import Meter, attach
from tests.support.compiling import Backend
from tests.support.language import (
    CHOSEN,
    EXPERTS,
    HEADS,
    HIDDEN,
    LAYERS,
    RELEASE,
    VOCABULARY,
    WIDTH,
    decoder,
    generation_flops,
    ids,
    pass_flops,
    static_cache,
    train_flops,
)

pytestmark = pytest.mark.filterwarnings("ignore")
WINDOW = 12


def close(expected):
    """The closed forms leave the rotary table out."""
    return pytest.approx(expected, rel=1e-3)


def jobs(count=24):
    """The rows, the prompt's length and the new tokens of each."""
    draw = random.Random(0)
    return [(draw.choice((1, 2, 3, 5)), draw.randint(2, 40), draw.randint(1, 24)) for _ in range(count)]


def infer(model, **options):
    return attach(model, no_grad="work", **{"peak_flops": 1e11, "memory_bandwidth": 1e10, **options})


def in_window(length, queries):
    """Before 4.56, the usual cache keeps every key, and only the mask has the window."""
    return length if queries > 1 or RELEASE < (4, 56) else min(length, WINDOW)


def in_mixed_layers(length, queries):
    return in_window(length, queries), length


MIXED = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "cache_implementation": None,  # which was "hybrid" in older releases
}
ROUTED = {"num_local_experts": EXPERTS, "num_experts_per_tok": CHOSEN}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "how"),
    [
        ("Llama", {}, {}),
        ("Llama", {"attn_implementation": "eager"}, {}),
        ("Mistral", {"sliding_window": WINDOW}, {"keys": in_window}),
        pytest.param(
            "Gemma2",
            MIXED,
            {"keys": in_mixed_layers},
            marks=pytest.mark.skipif(RELEASE < (4, 53), reason="it needs a hybrid cache"),
        ),
        ("Mixtral", ROUTED, {"experts": True}),
        ("Mixtral", {**ROUTED, "experts_implementation": "grouped_mm"}, {"experts": True}),
    ],
)
def test_prefill_and_decode_are_exact_whatever_the_lengths(family, settings, how):
    with infer(model := decoder(family, **settings)) as meter:
        for rows, prompt, new in jobs():
            model.generate(ids(rows, prompt), max_new_tokens=new)
    shot = meter.snapshot()
    prefill, decode = map(sum, zip(*(generation_flops(*job, **how) for job in jobs()), strict=True))
    assert {kind: each.model_flops for kind, each in shot.by_kind.items()} == close(
        {"prefill": prefill, "decode": decode}
    )
    assert shot.flops_exact and shot.counted_steps <= 24
    prompt_tokens, new_tokens = (sum(job[0] * job[index] for job in jobs()) for index in (1, 2))
    samples = sum(job[0] for job in jobs())
    assert (shot.steps, shot.samples, shot.tokens) == (24, samples, prompt_tokens)
    assert (shot.by_kind["prefill"].tokens, shot.by_kind["decode"].tokens) == (
        prompt_tokens,
        new_tokens - samples,
    )
    assert (shot.generated_tokens, shot.by_kind["prefill"].calls) == (new_tokens, 24)


def test_one_long_generation_takes_a_few_counts():
    with infer(model := decoder()) as meter:
        model.generate(ids(2, 9), max_new_tokens=300)
    shot = meter.snapshot()
    assert shot.model_flops == close(sum(generation_flops(2, 9, 300)))
    assert shot.flops_exact and shot.counted_steps <= 30


def padded(rows, length):
    """Without padding, some releases cut a static cache down to the prompt for prefill."""
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, 0] = 0
    return mask


def test_a_static_cache_costs_its_whole_length():
    expected = 0
    with infer(model := decoder()) as meter:
        for rows, prompt, new in jobs():
            cache, mask = static_cache(model, rows, 64 + new), padded(rows, prompt)
            model.generate(ids(rows, prompt), attention_mask=mask, max_new_tokens=new, past_key_values=cache)
            expected += sum(generation_flops(rows, prompt, new, lambda length, queries, new=new: 64 + new))
    assert meter.snapshot().model_flops == close(expected) and meter.snapshot().flops_exact


def test_a_hybrid_cache_costs_its_whole_length_and_its_window():
    def keys(length, queries):
        return max(queries, WINDOW), 64

    kind = "StaticCache" if RELEASE >= (4, 56) else "HybridCache"
    with infer(model := decoder("Gemma2", **MIXED)) as meter:
        for rows, prompt, new in jobs():
            cache, mask = static_cache(model, rows, 64, kind), padded(rows, prompt)
            model.generate(ids(rows, prompt), attention_mask=mask, max_new_tokens=new, past_key_values=cache)
    expected = sum(sum(generation_flops(*job, keys)) for job in jobs())
    assert meter.snapshot().model_flops == close(expected) and meter.snapshot().flops_exact


@pytest.mark.skipif(RELEASE >= (4, 53), reason="this release has no SinkCache")
def test_a_sink_cache_stops_growing():
    with infer(model := decoder()) as meter:
        model.generate(ids(2, 9), max_new_tokens=60, past_key_values=transformers.SinkCache(30, 2))
    expected = sum(generation_flops(2, 9, 60, lambda length, queries: min(length, 30)))
    assert meter.snapshot().model_flops == close(expected) and meter.snapshot().flops_exact


@pytest.mark.skipif(RELEASE >= (4, 56), reason="this release does not have them all")
@pytest.mark.parametrize(
    ("search", "rows", "heads"),
    [
        ({"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0}, 4, 0),
        ({"num_beams": 2, "force_words_ids": [[5]]}, 2, 0),
        ({"dola_layers": [1]}, 1, 1),  # which puts that layer's output through the head too
    ],
)
def test_the_other_searches_of_version_4(search, rows, heads):
    with infer(model := decoder()) as meter:
        model.generate(ids(1, 6), max_new_tokens=20, **search)
    shot = meter.snapshot()
    assert shot.model_flops == close(sum(generation_flops(rows, 6, 20, logits=1 + heads)))
    assert (shot.steps, shot.generated_tokens, shot.flops_exact) == (1, 20, True)


@pytest.mark.parametrize("new", [WINDOW - 6, WINDOW])
def test_a_window_that_only_flash_attention_knows_of_is_owned_up_to(monkeypatch, new):
    """Torch's attention stands in for the kernel, which needs a GPU."""
    model, attention = (
        decoder("Mistral", sliding_window=WINDOW),
        transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS,
    )
    monkeypatch.setitem(attention, "flash_stand_in", attention["sdpa"])
    model.config._attn_implementation_internal = "flash_stand_in"
    with infer(model) as meter:
        model.generate(ids(1, 6), max_new_tokens=new)
    assert meter.snapshot().flops_exact == (6 + new <= WINDOW or RELEASE >= (4, 56))


def test_each_beam_is_a_row_and_only_what_is_returned_was_generated():
    with infer(model := decoder()) as meter:
        for rows, prompt, new in jobs(8):
            model.generate(ids(rows, prompt), max_new_tokens=new, num_beams=3, num_return_sequences=2)
    shot = meter.snapshot()
    assert shot.model_flops == close(sum(sum(generation_flops(3 * b, p, n)) for b, p, n in jobs(8)))
    assert shot.generated_tokens == sum(2 * rows * new for rows, _, new in jobs(8))
    assert shot.samples == sum(rows for rows, _, _ in jobs(8)) and shot.flops_exact


def test_an_encoder_is_part_of_prefill():
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=WIDTH,
        d_kv=WIDTH // HEADS,
        d_ff=HIDDEN,
        num_layers=LAYERS,
        num_heads=HEADS,
        decoder_start_token_id=0,
        eos_token_id=None,
    )
    with infer(model := transformers.T5ForConditionalGeneration(config).eval()) as meter:
        for rows, source, new in jobs():
            model.generate(ids(rows, source), max_new_tokens=new)

    def one_token(keys, source):
        layer = 2 * (6 * WIDTH**2 + 2 * WIDTH * HIDDEN) + 4 * (keys + source) * WIDTH
        return LAYERS * layer + 2 * WIDTH * VOCABULARY

    def encoding(source):
        """With the decoder's keys and values of it."""
        return LAYERS * source * (2 * (6 * WIDTH**2 + 2 * WIDTH * HIDDEN) + 4 * source * WIDTH)

    shot = meter.snapshot()
    assert shot.by_kind["prefill"].model_flops == sum(
        b * (encoding(s) + one_token(1, s)) for b, s, _ in jobs()
    )
    decode = sum(b * one_token(keys, s) for b, s, n in jobs() for keys in range(2, n + 1))
    assert shot.by_kind["decode"].model_flops == decode and shot.flops_exact
    assert (shot.steps, shot.tokens) == (24, sum(b * s for b, s, _ in jobs()))


def test_without_a_cache_each_pass_is_a_forward():
    with infer(model := decoder()) as meter:
        model.generate(ids(2, 5), max_new_tokens=30, use_cache=False)
    shot = meter.snapshot()
    assert list(shot.by_kind) == ["forward"] and shot.generated_tokens == 60
    assert shot.model_flops == close(sum(pass_flops(2, length) for length in range(5, 35)))


def test_a_prompt_in_chunks_is_all_prefill():
    (model := decoder()).get_compiled_call = lambda config: model  # version 4 would compile them
    with infer(model) as meter:
        # It also leaves the prompt's last token to the first pass of decoding.
        model.generate(ids(1, 24 + (RELEASE < (5, 0))), max_new_tokens=3, prefill_chunk_size=8)
    prefill = meter.snapshot().by_kind["prefill"]
    assert (prefill.calls, prefill.tokens) == (3, 24)
    assert prefill.model_flops == close(sum(pass_flops(1, 8, keys) for keys in (8, 16, 24)))


def test_a_draft_models_passes_count_and_its_tokens_do_not():
    model, draft, expected = decoder(), decoder(initializer_range=0.021), []

    def by_formula(module, args, kwargs, output):
        rows, queries = kwargs["input_ids"].shape
        cache = next(each for each in kwargs.values() if isinstance(each, transformers.Cache))
        expected.append(pass_flops(rows, queries, cache.get_seq_length(), logits=output.logits.shape[1]))

    for each in (model, draft):
        each.register_forward_hook(by_formula, with_kwargs=True)
    with infer(model) as meter:
        for prompt in (4, 9, 6):
            model.generate(ids(1, prompt), max_new_tokens=20, assistant_model=draft)
    shot = meter.snapshot()
    assert shot.model_flops == close(sum(expected)) and (shot.steps, shot.generated_tokens) == (3, 60)
    assert shot.by_kind["prefill"].calls == 3 * 2  # of each model


@pytest.mark.slow
@pytest.mark.parametrize("by_generate", [True, False])
def test_a_compiled_decode_step_is_exact_and_compiles_no_more(by_generate):
    def run(is_metered):
        torch.compiler.reset()
        model, backend = decoder(), Backend()
        config = transformers.CompileConfig(backend=lambda *graph: backend(*graph), mode=None, fullgraph=True)
        config._compile_all_devices = True
        if not by_generate:
            model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
        with infer(model, enabled=is_metered) as meter:
            mask = torch.tensor([[0, 1, 1, 1, 1, 1], [1] * 6])
            outputs = [
                model.generate(
                    ids(2, 6),
                    attention_mask=mask,
                    max_new_tokens=new,
                    past_key_values=static_cache(model, 2, 32),
                    **({"compile_config": config} if by_generate else {}),
                ).tolist()
                for new in (20, 7, 13)
            ]
        return (outputs, backend.graphs), meter.snapshot()

    (plain, _), (metered, shot) = run(False), run(True)
    assert metered == plain and plain[1] > 0
    expected = sum(sum(generation_flops(2, 6, new, lambda *sizes: 32)) for new in (20, 7, 13))
    assert shot.model_flops == close(expected) and shot.flops_exact


class EndsAfter(transformers.LogitsProcessor):
    """Each row ends with token 1, as the new token of its number."""

    def __init__(self, prompt, lengths):
        self.ends = prompt + torch.tensor(lengths) - 1

    def __call__(self, sequences, scores):
        scores[:, :3] = -torch.inf
        scores[self.ends == sequences.shape[1], 1] = torch.inf
        return scores


class StopsAfter(transformers.StoppingCriteria):
    def __call__(self, sequences, scores):
        return sequences.shape[1] >= 4 + torch.tensor([1, 99, 99])


@pytest.mark.parametrize(
    ("padding", "ends", "stops", "expected"),
    [
        (0, 1, [], 2 + 5 + 9),
        (1, 1, [], 2 + 5 + 9),
        (0, [2, 1], [], 2 + 5 + 9),
        (0, 1, [StopsAfter()], 1 + 5 + 9),
    ],
)
def test_the_padding_after_a_sequences_end_was_not_generated(padding, ends, stops, expected):
    with infer(model := decoder()) as meter:
        model.generate(
            ids(3, 4),
            max_new_tokens=20,
            eos_token_id=ends,
            pad_token_id=padding,
            logits_processor=[EndsAfter(4, [2, 5, 9])],
            stopping_criteria=stops,
        )
    sums = meter._core.details().reading.sums
    assert (sums.generated_tokens, sums.idle_slots) == (expected, 3 * 9 - expected)


def test_decode_reads_the_weights_and_the_cache_and_sampling_is_its_time(clock):
    def sampling(sequences, scores):
        clock.sleep(0.5)
        return scores

    with infer(model := decoder(), memory_bandwidth=1e6) as meter:
        for _ in range(3):
            model.generate(ids(1, 100), max_new_tokens=21, logits_processor=[sampling])
            clock.sleep(7)
    shot = meter.snapshot()
    weights = LAYERS * (4 * WIDTH**2 + 3 * WIDTH * HIDDEN) + WIDTH * VOCABULARY
    cache = LAYERS * 2 * WIDTH * 110.5
    # Activations add 4%.
    assert shot.by_kind["decode"].mbu == pytest.approx(1.04 * 4 * (weights + cache) / 0.5 / 1e6, rel=0.02)
    # The first call is start-up.
    assert {kind: each.seconds for kind, each in shot.by_kind.items()} == {"prefill": 1, "decode": 30}
    assert (shot.seconds["step"], shot.seconds["other"], shot.wall_seconds) == (31, 14, 52.5)


def test_inside_a_step_that_does_nothing_else():
    model = decoder()
    generate = model.generate  # from before the meter
    with Meter(model, peak_flops=1e11) as meter:
        for rows, prompt, new in jobs():
            with meter.step(batch := ids(rows, prompt)):
                generate(batch, max_new_tokens=new)
    shot = meter.snapshot()
    assert shot.model_flops == close(sum(sum(generation_flops(*job)) for job in jobs())) and shot.flops_exact
    assert (shot.steps, shot.tokens) == (24, sum(rows * prompt for rows, prompt, _ in jobs()))
    assert "train" not in shot.by_kind and shot.counted_steps <= 28


def test_inside_a_step_that_trains_on_what_was_generated():
    optimizer = torch.optim.SGD((model := decoder()).parameters(), 0)
    news = [3, 9, 6, 3, 9, 6] * 6
    with Meter(model, peak_flops=1e11) as meter:
        for new in news:
            with meter.step(batch := ids(2, 5)):
                model(model.generate(batch, max_new_tokens=new)).logits.sum().backward()
                optimizer.step()
    kinds = meter.snapshot().by_kind
    assert kinds["train"].model_flops == pytest.approx(
        sum(train_flops(2, 5 + new) for new in news), rel=0.005
    )
    assert kinds["decode"].model_flops == close(sum(generation_flops(2, 5, new)[1] for new in news))
    assert meter.snapshot().steps == 36


def test_a_figure_that_the_user_gives_for_a_step_covers_its_generation():
    with Meter(model := decoder(), peak_flops=1e11) as meter:
        for _ in range(3):
            with meter.step(flops=1000):
                model.generate(ids(1, 4), max_new_tokens=5)
    assert meter.snapshot().model_flops == 3000


def test_inside_the_call_of_a_model_that_wraps_it():
    class Captioner(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.text = torch.nn.Linear(64, 64, bias=False), decoder()

        def forward(self, pixels, new):
            self.first(pixels)
            self.text.generate(ids(2, 4), max_new_tokens=int(new))
            return self.first(pixels)

    with infer(model := Captioner().eval()) as meter, torch.inference_mode():
        for new in (5.0, 9.0, 2.0, 7.0):
            model(torch.ones(2, 64), new)
    shot = meter.snapshot()
    generated = sum(sum(generation_flops(2, 4, n)) for n in (5, 9, 2, 7))
    assert (shot.steps, shot.flops_exact) == (4, True)
    assert shot.model_flops == close(4 * 2 * (2 * 2 * 64 * 64) + generated)


def test_inference_may_run_in_a_thread_for_each_request():
    with infer(model := decoder()) as meter:
        for _ in range(3):
            thread = threading.Thread(target=model.generate, args=(ids(1, 6),), kwargs={"max_new_tokens": 8})
            thread.start()
            thread.join()
    assert meter.snapshot().model_flops == close(3 * sum(generation_flops(1, 6, 8)))


@pytest.mark.parametrize("way", [infer, lambda model: Meter(model, no_grad="work", peak_flops=1e11)])
def test_a_second_thread_that_begins_just_before_the_first_pass_is_left_alone(way, warnings):
    def generate():
        model.generate(ids(1, 6), max_new_tokens=8)
        modes.append(torch._C._len_torch_dispatch_stack())

    def prefill_after_another_request(*args, **kwargs):
        delattr(model, first)
        (thread := threading.Thread(target=generate)).start()
        thread.join()
        return getattr(model, first)(*args, **kwargs)

    model, modes = decoder(), []
    first = "_prefill" if hasattr(model, "_prefill") else "_get_initial_cache_position"
    setattr(model, first, prefill_after_another_request)
    with way(model) as meter:
        generate()
    (warning,) = warnings()
    assert "two threads" in warning and modes == [0, 0] and not meter.snapshot().flops_exact
    assert meter.snapshot().model_flops == close(sum(generation_flops(1, 6, 8)))


def test_two_models_that_generate_at_once_in_two_threads_are_each_exact(warnings):
    def generate_with_second(sequences, scores):
        (thread := threading.Thread(target=lambda: second.generate(ids(3, 6), max_new_tokens=2))).start()
        thread.join()
        return scores

    first, second = decoder(), decoder()
    with infer(first) as one, infer(second) as other:
        first.generate(ids(1, 6), max_new_tokens=4, logits_processor=[generate_with_second])
    assert (one.snapshot().generated_tokens, other.snapshot().generated_tokens, warnings()) == (4, 24, [])


def test_a_meter_that_is_closed_during_another_threads_count_leaves_no_mode_there():
    def close_from_elsewhere(sequences, scores):
        (thread := threading.Thread(target=meter.close)).start()
        thread.join()
        return scores

    meter = infer(model := decoder())
    model.generate(ids(1, 6), max_new_tokens=3, logits_processor=[close_from_elsewhere])
    assert not torch._C._len_torch_dispatch_stack()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_that_is_made_during_a_generation_holds_nothing_of_the_meter(clone):
    copies = []
    with infer(model := decoder()):
        taking = [lambda sequences, scores: copies.append(clone(model)) or scores]
        expected = model.generate(prompt := ids(1, 6), max_new_tokens=3, logits_processor=taking)
    assert copies[0].prepare_inputs_for_generation.__self__ is copies[0]
    assert b"mfu_meter" not in pickle.dumps(copies[0])
    assert torch.equal(copies[0].generate(prompt, max_new_tokens=3), expected)


@pytest.mark.slow
def test_dynamo_compiles_none_of_the_meter_around_a_whole_generation(warnings):
    def frames(is_metered):
        torch.compiler.reset()
        counters.clear()
        with infer(model := decoder(num_hidden_layers=1), enabled=is_metered):
            torch.compile(lambda: model.generate(ids(2, 5), max_new_tokens=3), backend="eager")()
        return counters["frames"]["total"]

    assert (frames(True), warnings()) == (frames(False), [])


@pytest.mark.parametrize("is_by_hand", [True, False])
def test_an_adapter_that_is_switched_off_is_not_counted(is_by_hand):
    model = peft.get_peft_model(
        decoder(), peft.LoraConfig(r=16, target_modules=["q_proj"], task_type="CAUSAL_LM")
    )
    new = 1 if is_by_hand else 20

    @torch.no_grad()
    def three_times():
        for _ in range(3):
            model(ids(2, 8), logits_to_keep=1) if is_by_hand else model.generate(
                ids(2, 8), max_new_tokens=new
            )

    with infer(model.eval()) as meter:
        three_times()
        with model.disable_adapter():
            three_times()
    adapter = 2 * (7 + new) * LAYERS * 4 * WIDTH * 16
    assert meter.snapshot().model_flops == close(6 * sum(generation_flops(2, 8, new)) + 3 * adapter)
    assert meter.snapshot().flops_exact


def test_guidance_is_owned_up_to(warnings):
    with infer(model := decoder()) as meter:
        model.generate(ids(1, 6), max_new_tokens=8, guidance_scale=2.0)
    assert not meter.snapshot().flops_exact and "guidance_scale" in warnings()[0]


def test_a_prompt_of_embeddings_has_its_tokens():
    with infer(model := decoder()) as meter:
        model.generate(inputs_embeds=torch.ones(2, 6, WIDTH), max_new_tokens=8)
    assert (meter.snapshot().tokens, meter.snapshot().generated_tokens) == (12, 16)


def test_another_models_generation_is_not_this_meters():
    first, second = decoder(), decoder()
    with infer(first) as one, infer(second) as other:
        first.generate(ids(1, 6), max_new_tokens=8)
        second.generate(ids(3, 6), max_new_tokens=8)
    assert (one.snapshot().generated_tokens, other.snapshot().generated_tokens) == (8, 24)


def test_a_generation_that_raises_leaves_nothing_open():
    def failing(sequences, scores):
        if sequences.shape[1] == 8:
            raise MemoryError
        return scores

    with infer(model := decoder()) as meter:
        with pytest.raises(MemoryError):
            model.generate(ids(1, 6), max_new_tokens=8, logits_processor=[failing])
        assert not torch._C._len_torch_dispatch_stack() and "prepare_inputs_for_generation" not in vars(model)
        model.generate(ids(1, 6), max_new_tokens=8)
    shot = meter.snapshot()
    assert (shot.steps, shot.generated_tokens) == (1, 8)
    assert shot.model_flops == close(sum(generation_flops(1, 6, 2)) + sum(generation_flops(1, 6, 8)))


@pytest.mark.parametrize(("no_grad", "phase"), [("auto", "shutdown"), ("eval", "eval"), ("work", "step")])
def test_outside_a_meters_steps_it_is_what_the_option_says(clock, no_grad, phase):
    def sampling(sequences, scores):
        clock.sleep(0.25)
        return scores

    with Meter(model := decoder(), no_grad=no_grad, peak_flops=1e11) as meter:
        with meter.step():
            model(ids(1, 4)).logits.sum().backward()
        model.generate(ids(1, 4), max_new_tokens=8, logits_processor=[sampling])
        with meter.phase("sample"):
            model.generate(ids(1, 4), max_new_tokens=4, logits_processor=[sampling])
    shot = meter.snapshot()
    assert {name: seconds for name, seconds in shot.seconds.items() if seconds} == {phase: 2, "sample": 1}
    assert shot.steps == 1


def test_a_generation_goes_by_the_last_ones_growth_only_while_its_cache_agrees():
    model, expected = decoder("Mistral", sliding_window=WINDOW), 0
    with infer(model) as meter:
        for prompt, new in [(2, 8), (20, 8), (3, 8), (WINDOW - 1, 8), (2, 20), (30, 8)] * 3:
            model.generate(ids(2, prompt), min_new_tokens=new, max_new_tokens=new)
            expected += generation_flops(2, prompt, new, in_window)[1]
    assert meter.snapshot().by_kind["decode"].model_flops == close(expected) and meter.snapshot().flops_exact


def test_drafts_that_are_looked_up_in_the_prompt_are_counted_as_decode():
    model, prompts = (
        decoder(attn_implementation="eager"),
        [torch.arange(3, 9).repeat(1, n) for n in (1, 2, 3)],
    )

    def generate():
        for prompt in prompts:
            model.generate(prompt, max_new_tokens=20, prompt_lookup_num_tokens=4, eos_token_id=1)

    with FlopCounterMode(display=False) as truth:
        generate()
    with infer(model) as meter:
        generate()
    shot = meter.snapshot()
    assert (shot.model_flops, shot.by_kind["prefill"].calls) == (close(truth.get_total_flops()), 3)


def test_a_generation_that_raises_keeps_the_passes_that_had_ended():
    def time_out(sequences, scores):
        if sequences.shape[1] == 4 + 20:
            raise TimeoutError
        return scores

    with infer(model := decoder()) as meter, pytest.raises(TimeoutError):
        model.generate(ids(2, 4), max_new_tokens=32, logits_processor=[time_out])
    assert meter.snapshot().model_flops == close(sum(generation_flops(2, 4, 20)))
