"""What counts add to jobs that are bound by the host, where they show most: deep and narrow Llamas, at varying lengths.

python -m benchmarks.counting
"""

import random
import time
from contextlib import nullcontext
from statistics import median

import peft
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.machine import describe_machine, quieten
from mfu_meter import attach

QUIET = {"port": None, "summary": False, "peak_flops": 1e11, "memory_bandwidth": 1e10}


def llama(layers, *, has_lora=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 128}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=layers))
    return (
        peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")) if has_lora else model
    )


class Training:
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), 1e-4)
        self.step(8)  # which pays for imports

    def step(self, length, around=nullcontext):
        """Its seconds."""
        ids, began = torch.ones(2, length, dtype=torch.long), time.thread_time()
        with around():
            self.model(input_ids=ids, labels=ids).loss.backward()
            self.optimizer.step()
        self.optimizer.zero_grad()
        return time.thread_time() - began


def plain_and_metered(training, steps):
    """The seconds of each step. The unmetered ones are the mean of a run before the metered one and a run after."""
    lengths = random.Random(0).choices(range(8, 48), k=steps)
    before = [training.step(length) for length in lengths]
    with attach(training.model, training.optimizer, **QUIET) as meter:
        metered = [training.step(length) for length in lengths]
    after = [training.step(length) for length in lengths]
    return [(one + other) / 2 for one, other in zip(before, after, strict=True)], metered, meter.snapshot()


def main():
    quieten()
    print(describe_machine())
    plain_and_metered(Training(llama(1)), 40)  # a process's first meter pays for imports too
    training = Training(llama(40))
    torchs = median(
        training.step(24, lambda: FlopCounterMode(display=False)) - training.step(24) for _ in range(5)
    )
    plain, metered, figures = plain_and_metered(training, 200)
    ratios = sorted((own - other) / torchs for own, other in zip(metered, plain, strict=True))
    print(
        f"40 layers: a step takes {median(plain) * 1e3:.0f} ms, and FlopCounterMode adds {torchs * 1e3:.0f} ms. "
        f"Our slowest adds {ratios[-1]:.2f} of that, and {sum(each > 0.25 for each in ratios)} of 200 over 0.25. "
        f"{figures.counted_steps} were slowed."
    )
    plain, metered, figures = plain_and_metered(Training(llama(16, has_lora=True)), 120)
    print(
        f"LoRA: 120 steps of {median(plain) * 1e3:.0f} ms take {sum(metered) / sum(plain) - 1:+.1%}. "
        f"{figures.counted_steps} were slowed, and the first by {(metered[0] - plain[0]) / sum(plain):.1%} of the run."
    )


if __name__ == "__main__":
    main()
