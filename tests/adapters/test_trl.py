"""TRL's real trainers. The expected FLOPs are the closed forms, at the shapes that reach the decoder and its head."""

import random

import datasets
import peft
import pytest
import torch
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers

from mfu_meter.huggingface import MFUTrainerCallback
from tests.support.language import LAYERS, VOCABULARY, WIDTH, decoder, pass_flops

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


def tokenizer():
    vocabulary = {"<pad>": 0, "<eos>": 1, **{f"w{number}": number for number in range(2, VOCABULARY)}}
    words = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def texts(seed):
    draw = random.Random(seed)
    return ["w5 " * draw.randint(3, 20) for _ in range(64)]


class Watch:
    """Adds up the decoders' passes as they come. On a CPU, TRL scores every position but the last."""

    def __init__(self, *language_models):
        self.flops, self.rows, self.tokens = dict.fromkeys(("train", "prefill", "decode", "forward"), 0), 0, 0
        for each in language_models:
            each.model.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, module, args, kwargs):
        if torch._C._current_graph_task_id() != -1:
            return
        rows, length = kwargs["input_ids"].shape
        cache = next((each for each in kwargs.values() if isinstance(each, transformers.Cache)), None)
        if cache is not None:
            past = cache.get_seq_length()
            self.flops["decode" if past else "prefill"] += pass_flops(rows, length, past + length)
        elif torch.is_grad_enabled():
            self.flops["train"] += 3 * pass_flops(rows, length, logits=length - 1)
            self.rows, self.tokens = self.rows + rows, self.tokens + rows * length
        else:
            self.flops["forward"] += pass_flops(rows, length, logits=length - 1)


def grpo(callback, reward=lambda: None, lora=None, **settings):
    decoder(eos_token_id=1).save_pretrained("model")
    lengths = []

    def rewards(completion_ids, **others):
        reward()
        lengths.extend(map(len, completion_ids))
        return [float(sum(each) % 7) for each in completion_ids]

    usual = {
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 16,
        "max_steps": 8,
    }
    data = datasets.Dataset.from_dict({"prompt": texts(0)})
    config = trl.GRPOConfig("out", **{**QUIET, **usual, **settings})
    trainer = trl.GRPOTrainer(
        "model",
        rewards,
        config,
        data,
        data.select(range(2)),
        tokenizer(),
        callbacks=[callback],
        peft_config=lora,
    )
    return trainer, lengths


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {"gradient_accumulation_steps": 4, "max_steps": 4}, {"beta": 0.1, "num_iterations": 2}],
    ids=["plain", "accumulation", "a reference and two epochs"],
)
def test_grpo(settings, warnings):
    trainer, lengths = grpo(callback := MFUTrainerCallback(peak_flops=1e11), **settings)
    watch = Watch(*filter(None, (trainer.model, trainer.ref_model)))
    trainer.train()
    shot = callback.meter.snapshot()
    found = {kind: each.model_flops for kind, each in shot.by_kind.items() if each.model_flops}
    assert found == pytest.approx({kind: flops for kind, flops in watch.flops.items() if flops}, rel=2e-3)
    assert (shot.steps, shot.samples, shot.tokens) == (watch.rows / 4, watch.rows, watch.tokens)
    assert (shot.generated_tokens, shot.flops_exact, warnings()) == (sum(lengths), True, [])
    assert min(lengths) < 16  # so some were padded


def test_grpo_with_lora_scores_with_its_adapters_on_and_off():
    lora = peft.LoraConfig(r=16, target_modules=["q_proj"], task_type="CAUSAL_LM")
    trainer, _ = grpo(callback := MFUTrainerCallback(peak_flops=1e11), lora=lora, beta=0.1, num_iterations=2)
    watch = Watch(trainer.model.get_base_model())
    trainer.train()
    scoring = callback.meter.snapshot().by_kind["forward"]
    adapters = scoring.tokens / 2 * LAYERS * 4 * WIDTH * 16  # in the policy's passes, and not the reference's
    assert scoring.model_flops == pytest.approx(watch.flops["forward"] + adapters, rel=2e-3)
    assert callback.meter.snapshot().flops_exact


def test_grpo_trains_as_it_does_unmetered():
    weights = []
    for enabled in (False, True):
        trainer, _ = grpo(MFUTrainerCallback(enabled=enabled), beta=0.1, learning_rate=0.01, max_steps=3)
        trainer.train()
        weights.append([each.tolist() for each in trainer.model.parameters()])
        assert not trainer.model._forward_pre_hooks and not trainer.ref_model._forward_pre_hooks
    assert weights[0] == weights[1]


def test_long_rollouts_are_no_stall_and_a_hang_in_one_is(clock):
    waits = [20, 20, 20, 20, 520, 20]
    trainer, _ = grpo(
        callback := MFUTrainerCallback(peak_flops=1e11),
        lambda: clock.sleep(waits.pop(0)),
        gradient_accumulation_steps=4,
        max_steps=6,
    )
    trainer.model.model.register_forward_pre_hook(lambda *call: clock.sleep(0.25))
    trainer.train()
    shot = callback.meter.snapshot()
    assert (shot.seconds["stall"], shot.by_kind["rollout_wait"].seconds) == (500, 6 * 20)


def test_generation_for_evaluation_is_evaluation():
    settings = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4, "max_steps": 4}
    trainer, _ = grpo(callback := MFUTrainerCallback(peak_flops=1e11), **settings)
    trainer.train()
    shot = callback.meter.snapshot()
    assert (shot.steps, shot.by_kind["prefill"].calls, shot.seconds["eval"] > 0) == (4, 4, True)


def test_dpos_reference_pass_is_part_of_training():
    data = datasets.Dataset.from_dict({"prompt": texts(0), "chosen": texts(1), "rejected": texts(2)})
    config = trl.DPOConfig(
        "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=12, **QUIET
    )
    callback, model, reference = MFUTrainerCallback(peak_flops=1e11), decoder(), decoder()
    trainer = trl.DPOTrainer(
        model, reference, config, train_dataset=data, processing_class=tokenizer(), callbacks=[callback]
    )
    watch = Watch(model, reference)
    trainer.train()
    shot = callback.meter.snapshot()
    assert shot.model_flops == pytest.approx(sum(watch.flops.values()), rel=2e-3) and list(shot.by_kind) == [
        "train"
    ]
    assert (shot.steps, shot.samples, shot.tokens, shot.flops_exact) == (24, watch.rows, watch.tokens, True)
