"""Seeded loops whose work is hard to find, and an oracle that counts every op of a whole run but its evaluation."""

import random
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from mfu_meter import Meter, attach

WIDTH = 8
WAYS = ("attach", "attach to all", "Meter")
_MATMULS = {torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm}


class Oracle(TorchDispatchMode):
    flops, is_on = 0, True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if self.is_on and op.overloadpacket in _MATMULS:
            self.flops += 2 * result.numel() * args[-1].size(-2)
        return result


@dataclass(frozen=True)
class Plan:
    seed: int
    way: str
    steps: int
    accumulation: int
    has_loader: bool
    lengths: str
    depth: int
    seconds: float  # of a step, which decides what a count may cost
    entry: str  # how the student is run
    teacher: str | None  # when it runs
    teacher_entry: str
    period: int | None  # of a further pass with a gradient
    attack: int  # passes that find an adversarial input
    varies: str | None  # by chance or with the data
    acts: int  # passes of each rollout
    round_steps: int
    evaluation: str | None

    @staticmethod
    def of(seed):
        draw = random.Random(seed)

        def rarely(chance, *choices):
            return draw.choice(choices) if draw.random() < chance else None

        acts, accumulation = rarely(0.2, 5, 12, 30) or 0, draw.choice([1, 1, 1, 2, 4])
        return Plan(
            seed=seed,
            way=draw.choice(WAYS),
            steps=draw.choice([24, 48, 48, 96, 192] if draw.random() < 0.97 else [600]),
            accumulation=accumulation,
            has_loader=draw.random() < 0.5 and not acts,
            lengths=draw.choice(["one", "one", "buckets", "many"]),
            depth=draw.choice([1, 2, 4]),
            seconds=draw.choice([0.002, 0.1, 1]),
            entry=draw.choice(["call", "call", "method"]),
            teacher=rarely(0.6, "before", "inside", "after"),
            teacher_entry=draw.choice(["call", "method", "function", "frozen"]),
            period=rarely(0.25, 2, 3, 5, 16),
            attack=rarely(0.1, 1, 3) or 0,
            varies=rarely(0.3, "rows", "layers", "self-conditioning", "drift"),
            acts=acts,
            round_steps=accumulation * draw.choice([1, 2, 6]),
            evaluation=rarely(0.5, "own", "own, by loader", "average", "average, by loader"),
        )


class Network(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        self.head = nn.Linear(WIDTH, 3 * WIDTH)

    def encode(self, x, layers=None, kept=None):
        for layer in list(self.layers)[:layers]:
            x = layer(x).tanh()
        x = (x @ x.mT) @ x / x.size(1)
        return self.head(x if kept is None else x[kept])

    def forward(self, x, layers=None, kept=None):
        return self.encode(x, layers, kept)


class Job(nn.Module):
    def __init__(self, plan, sleep, oracle=None):
        """With an oracle, it runs unmetered."""
        super().__init__()
        torch.manual_seed(plan.seed)
        self.plan, self.sleep, self.oracle, self.draw = plan, sleep, oracle, random.Random(plan.seed)
        self.student, self.average = Network(plan.depth), Network(plan.depth).eval()
        self.teacher = Network(plan.depth + 1).eval().requires_grad_(False)
        self.optimizer = torch.optim.SGD(self.student.parameters(), 1e-3)
        self.losses, self.is_marked = [], plan.way == "Meter"

    def run(self):
        plan, options = (
            self.plan,
            {"enabled": self.oracle is None, "peak_flops": 1e12, "memory_bandwidth": 1e11},
        )
        models = self.student if plan.way == "attach" else [self.student, self.teacher, self.average]
        meter = Meter(models, **options) if self.is_marked else attach(models, self.optimizer, **options)
        with meter as self.meter:
            for index, batch in enumerate(self.batches(plan.steps, plan.has_loader)):
                if plan.acts and index % plan.round_steps == 0:
                    self.act()
                self.step(index, batch)
                if plan.evaluation and index % 24 == 23:
                    self.evaluate()
        return meter.snapshot()

    def batches(self, count, has_loader):
        lengths = {"one": [6], "buckets": [4, 8, 12], "many": range(3, 40)}[self.plan.lengths]
        batches = [torch.randn(4, self.draw.choice(lengths), WIDTH) for _ in range(count)]
        return DataLoader(batches, batch_size=None) if has_loader else batches

    def predict(self, *args, **kwargs):
        return (self.student if self.plan.entry == "call" else self.student.encode)(*args, **kwargs)

    def teach(self, when, batch):
        entry = self.plan.teacher_entry
        if when != self.plan.teacher:
            return
        with torch.set_grad_enabled(entry == "frozen"):
            if entry == "function":
                batch @ self.teacher.head.weight.T
            else:
                (self.teacher.encode if entry == "method" else self.teacher)(batch)
        self.sleep(self.plan.seconds / 4)

    @torch.no_grad()
    def act(self):
        with self.meter.rollout() if self.is_marked else nullcontext():
            for _ in range(self.plan.acts):
                self.predict(torch.randn(1, 2, WIDTH))
                self.sleep(self.plan.seconds / 8)

    def attacked(self, batch):
        self.student.eval()
        for _ in range(self.plan.attack):
            (gradient,) = torch.autograd.grad(self.predict(batch.requires_grad_()).sum(), batch)
            batch = batch.detach() + 0.01 * gradient.sign()
        self.student.train()
        return batch

    def step(self, index, batch):
        plan, draw, changes = self.plan, self.draw, {}
        self.teach("before", batch)
        with self.meter.step(batch) if self.is_marked else nullcontext():
            batch = self.attacked(batch) if plan.attack else batch
            if plan.varies == "self-conditioning" and draw.random() < 0.5:
                with torch.no_grad():
                    self.predict(batch)
            elif plan.varies == "layers":
                changes["layers"] = draw.randint(1, plan.depth)
            elif plan.varies in ("rows", "drift"):
                share = draw.uniform(0.3, 1) if plan.varies == "rows" else min(0.3 + index / 64, 1)
                changes["kept"] = torch.arange(batch.size(1)).expand(4, -1) < share * batch.size(1)
            loss = self.predict(batch, **changes).square().mean()
            self.teach("inside", batch)
            if plan.period and index % plan.period == plan.period - 1:
                loss = loss + self.predict(batch.flip(1)).mean()
            self.sleep(plan.seconds)
            loss.backward()
            if (index + 1) % plan.accumulation == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()
        self.losses.append(loss.detach())
        self.teach("after", batch)

    def evaluate(self):
        model = self.student.eval() if self.plan.evaluation.startswith("own") else self.average
        with self.uncounted(), self.meter.phase("eval") if self.is_marked else nullcontext(), torch.no_grad():
            for batch in self.batches(10, self.plan.evaluation.endswith("loader")):
                model(batch)
                self.sleep(self.plan.seconds / 2)
        self.student.train()

    @contextmanager
    def uncounted(self):
        oracle = self.oracle or Oracle()
        oracle.is_on = False
        yield
        oracle.is_on = True
