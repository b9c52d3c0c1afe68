"""Loops that gather experience and train on it, composed at random from a seed, with their FLOPs by arithmetic."""

import random
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from mfu_meter import Meter, attach
from tests.safety.random_loops import MODES, within
from tests.support.language import Gpt, decoder, generation_flops, gpt_flops, ids, pass_flops, train_flops

WAYS = ("beside steps", "inside steps", "attach", "attach and rollout()", "attach and the option")
ROWS = 4


@dataclass
class Plan:
    style: str
    rounds: list[tuple[int, int]]  # the prompts' length and the new tokens
    steps: int  # in each round
    scores: bool  # with a reference model
    in_train_mode: bool
    around: dict[str, list[str]]

    @staticmethod
    def of(seed):
        draw = random.Random(seed)

        def some(names):
            return [name for name in names if draw.random() < 0.15]

        gradients_off = [draw.choice(["no_grad", "inference"])]
        return Plan(
            style=draw.choice(["sample", "beams", "static", "by hand", "by hand, with a cache"]),
            rounds=[(draw.randint(2, 6), draw.randint(4, 10)) for _ in range(draw.randint(2, 4))],
            steps=draw.choice([1, 2]),
            scores=draw.random() < 0.5,
            in_train_mode=draw.random() < 0.5,
            around={
                "round": some([*MODES, "not inference"]),
                "outside the rollout": some(MODES),
                "gathering": [*some([*MODES, "autocast"]), *gradients_off][:: draw.choice([1, -1])],
                "step": some(MODES),
            },
        )

    @property
    def flops(self):
        return sum(self._round(*each) for each in self.rounds)

    def _round(self, prompt, new):
        length = prompt + new
        if self.style.startswith("by hand"):
            has_cache = self.style.endswith("cache")
            later = (gpt_flops(ROWS, 1 if has_cache else keys, keys) for keys in range(prompt + 1, length))
            learning = self.scores * gpt_flops(ROWS, length) + self.steps * 3 * gpt_flops(
                ROWS, length, logits=length
            )
            return gpt_flops(ROWS, prompt) + sum(later) + learning
        keys = (lambda *sizes: 16) if self.style == "static" else (lambda length, queries: length)
        generating = sum(generation_flops(ROWS * (2 if self.style == "beams" else 1), prompt, new, keys))
        return (
            generating
            + self.scores * pass_flops(ROWS, length, logits=length)
            + self.steps * train_flops(ROWS, length)
        )


class Job(nn.Module):
    def __init__(self, plan):
        super().__init__()
        torch.manual_seed(0)
        self.plan, self.by_hand, self.losses = plan, plan.style.startswith("by hand"), []
        self.policy, self.reference = (Gpt() if self.by_hand else decoder() for _ in range(2))
        self.reference.eval().requires_grad_(False)
        # Under autocast, the static cache of transformers 5.17 refuses values of another dtype than its keys.
        for layer in self.policy.model.layers if plan.style == "static" else ():
            layer.self_attn.v_proj.register_forward_hook(lambda module, inputs, values: values.float())

    def gather(self, prompts, new):
        self.policy.train(self.plan.in_train_mode)
        with within(self.plan.around["gathering"]):
            sequences = self._generate(prompts, new)
            if self.plan.scores:
                scores = self.reference(sequences)
                self.losses.append(getattr(scores, "logits", scores).float().sum())
        self.policy.train()
        return sequences.clone()

    def learn(self, sequences, optimizer):
        with within(self.plan.around["step"]):
            loss = (
                self.policy(sequences, sequences)
                if self.by_hand
                else self.policy(sequences, labels=sequences).loss
            )
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        self.losses.append(loss.detach())

    def _generate(self, prompts, new):
        from transformers import StaticCache

        if self.by_hand:
            return self.policy.generate(prompts, new, cache=[] if self.plan.style.endswith("cache") else None)
        how = {"do_sample": True, "num_beams": 2 if self.plan.style == "beams" else 1}
        if self.plan.style == "static":
            mask = torch.ones_like(prompts)
            mask[0, 0] = 0
            how |= {
                "past_key_values": StaticCache(self.policy.config, max_cache_len=16),
                "attention_mask": mask,
            }
        return self.policy.generate(prompts, max_new_tokens=new, **how)


def loop(way, job, enabled):
    plan, models = job.plan, [job.policy, job.reference]
    optimizer = torch.optim.SGD(job.policy.parameters(), lr=0.05, momentum=0.9)
    options = {
        "enabled": enabled,
        "peak_flops": 1e12,
        "no_grad": "work" if way.endswith("option") else "auto",
    }
    meter = attach(models, optimizer, **options) if way.startswith("attach") else Meter(models, **options)
    rollout = nullcontext if way in ("attach", "attach and the option") else meter.rollout
    for prompt, new in plan.rounds:
        prompts = ids(ROWS, prompt)
        with within(plan.around["round"]), meter.step(prompts) if way == "inside steps" else nullcontext():
            with within(plan.around["outside the rollout"]), rollout():
                sequences = job.gather(prompts, new)
            for _ in range(plan.steps):
                with meter.step(sequences) if way == "beside steps" else nullcontext():
                    job.learn(sequences, optimizer)
    meter.close()
    return meter
