"""What the meter adds to each call of a model that generates, and to a short GRPO run.

python -m benchmarks.generation
"""

import os
import random
import tempfile
import threading
import time
import warnings
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import mean, median

import datasets
import torch
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.machine import describe_machine
from mfu_meter import attach
from mfu_meter.flops.counting import kernels
from mfu_meter.huggingface import MFUTrainerCallback

WORDS, GRPO_STEPS, ROUNDS = 1024, 120, 5
STRETCHES, PAIRS_IN_A_STRETCH = 31, 4  # a stretch is long enough to hold the booking of its calls
QUIET = {"port": None, "summary": False, "peak_flops": 1e11}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": WORDS, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **tokens))


def by_generate(model):
    model.generate(torch.ones(2, 16, dtype=torch.long), min_new_tokens=128, max_new_tokens=128)


@torch.no_grad()
def by_hand(model):
    cache, tokens = transformers.DynamicCache(), torch.ones(2, 16, dtype=torch.long)
    for _ in range(128):
        tokens = model(tokens, cache=cache).logits[:, -1:].argmax(-1)


@torch.no_grad()
def without_a_cache(model):
    tokens = torch.ones(1, 1, dtype=torch.long)
    for _ in range(128):
        tokens = torch.cat([tokens, model(tokens, use_cache=False).logits[:, -1:].argmax(-1)], 1)


def metered(model):
    return attach(model, no_grad="work", **QUIET)


@contextmanager
def paused(meter):
    """A meter counts any model, so it must not see the unmetered one's turn."""
    core = getattr(meter, "_core", None)
    if core is None:
        yield
        return
    thread, core.loop.thread = core.loop.thread, None
    core.rollouts.passes.pause()
    counters = core.recorder.counters
    for counter in counters.open:
        counter.suspend()
    kernels.remove_if_unused()
    try:
        yield
    finally:
        core.loop.thread = thread
        core.rollouts.passes.resume()
        counters.follow_phase()


def barely_hooked(model):
    """The least that a meter of hand-written loops does: it reads what the work depends on, and the time."""

    def before(module, args, kwargs):
        if not torch.compiler.is_compiling():
            keys = [layer.get_mask_sizes(1) for layer in kwargs["cache"].layers[:1]]
            marks.append((time.perf_counter(), args[0].shape, keys, torch.is_autocast_enabled("cpu")))

    def after(module, args, output):
        if not torch.compiler.is_compiling():
            marks.append(time.perf_counter())

    marks = deque(maxlen=256)
    model.register_forward_pre_hook(before, with_kwargs=True)
    return model.register_forward_hook(after, always_call=True)


def around_each_pass(generate, watch):
    """For each generation, the mean time from the end of one pass of the decoder to the start of the next."""
    model, gaps, ended = llama().eval(), [], [0.0]
    model.model.register_forward_pre_hook(lambda *call: gaps.append(time.perf_counter() - ended[0]))
    model.lm_head.register_forward_hook(lambda *call: ended.__setitem__(0, time.perf_counter()))
    with watch(model) as meter:
        while True:
            gaps.clear()
            generate(model)
            with paused(meter):
                yield sum(gaps[1:]) / len(gaps[1:])


def added(plain, watched):
    """The middle of several stretches, in each of which the two take turns."""
    stretches = [
        mean(next(watched) - next(plain) for _ in range(PAIRS_IN_A_STRETCH)) for _ in range(STRETCHES)
    ]
    watched.close()
    return median(stretches)


def per_call(generate, watch):
    return added(around_each_pass(generate, nullcontext), around_each_pass(generate, watch))


def acting(watch):
    """For each rollout, a call's mean time. The models are so small that the meter's code stays in the caches."""
    models = torch.nn.ModuleList([actor := torch.nn.Linear(4, 4), critic := torch.nn.Linear(4, 1)])
    optimizer = torch.optim.SGD(models.parameters(), lr=0)
    observation, gathered = torch.ones(1, 4), torch.ones(256, 4)
    with watch(models, optimizer) as meter:
        while True:
            began = time.thread_time()
            with torch.no_grad():
                for _ in range(256):
                    actor(observation)
                    critic(observation)
            seconds = time.thread_time() - began
            (actor(gathered).sum() + critic(gathered).sum()).backward()
            optimizer.step()
            with paused(meter):
                yield seconds / 512


class TakingTurns(transformers.TrainerCallback):
    """Two runs take one step each in turn, so that both meet the same load on the machine."""

    def __init__(self, own, other):
        self.own, self.other = own, other

    def on_step_end(self, *args, **kwargs):
        self.other.release()
        self.own.acquire()


def grpo_trainer(*callbacks):
    vocabulary = {"<pad>": 0, "<eos>": 1, **{f"w{number}": number for number in range(2, WORDS)}}
    words = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    draw = random.Random(0)
    settings = trl.GRPOConfig(
        tempfile.mkdtemp(),
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
        logging_steps=1000,
        gradient_checkpointing=False,
        per_device_train_batch_size=4,
        num_generations=4,
        max_steps=GRPO_STEPS,
        max_completion_length=24,
        generation_kwargs={"min_new_tokens": 24},
        disable_tqdm=True,
    )
    trainer = trl.GRPOTrainer(
        llama(),
        lambda completions, **others: [float(len(each)) for each in completions],
        settings,
        datasets.Dataset.from_list([{"prompt": "w5 " * draw.randint(5, 60)} for _ in range(200)]),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
        ),
        callbacks=list(callbacks),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def grpo_ratio(*, is_metered=True):
    """Of CPU time. Half of the background threads' counts, since they also run during the other run's turns."""
    first, second = threading.Semaphore(0), threading.Semaphore(0)
    plain = grpo_trainer(TakingTurns(first, second))
    other = grpo_trainer(TakingTurns(second, first), MFUTrainerCallback(enabled=is_metered, **QUIET))

    def train_metered():
        second.acquire()
        other.train()
        seconds.append(time.thread_time())

    seconds = []
    thread = threading.Thread(target=train_metered)
    thread.start()
    whole, own = time.process_time(), time.thread_time()
    plain.train()
    second.release()
    thread.join()
    own = time.thread_time() - own
    background = time.process_time() - whole - own - seconds[0]
    return (seconds[0] + background / 2) / own


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # cores differ in their load too
    print(describe_machine())
    for name, generate, watch in (
        ("generate()", by_generate, metered),
        ("a hand-written loop", by_hand, metered),
        ("that loop with two bare hooks and no meter", by_hand, barely_hooked),
        ("a hand-written loop with no cache", without_a_cache, metered),
    ):
        print(f"{name}: {per_call(generate, watch) * 1e6:.1f} us more for each call")
    seconds = added(acting(lambda *trained: nullcontext()), acting(partial(attach, **QUIET)))
    print(f"a small actor and critic: {seconds * 1e6:.1f} us more for each call")
    grpo_ratio(is_metered=False)  # the first run pays for imports
    for name, is_metered in (("control", False), ("metered", True)):
        ratios = sorted(grpo_ratio(is_metered=is_metered) for _ in range(ROUNDS if is_metered else 2))
        print(f"GRPO, {name}: CPU time x {', '.join(f'{each:.3f}' for each in ratios)}")


if __name__ == "__main__":
    main()
