"""Training loops composed at random from a seed, with their FLOPs by arithmetic, and the ways to meter them."""

import random
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from mfu_meter import Meter, attach

IN, HIDDEN, OUT, ROWS = 16, 32, 4, 8
FIRST, SECOND = 2 * IN * HIDDEN, 2 * HIDDEN * OUT  # each layer's forward, for one row
FORWARD = FIRST + SECOND
TRAINING = 2 * FIRST + 3 * SECOND  # the batch needs no gradient
MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.linear.default)


class Rounding(TorchDispatchMode):
    """Fake quantisation. If it missed an op, or outstayed its block, the weights would show it."""

    __hash__ = None  # as for a dataclass

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.mul(64).round().div(64) if func in MATMULS else result


class Damping(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 0.9 if func is torch.tanh else result


MODES = {
    "dispatch mode": Rounding,
    "flop counter": partial(FlopCounterMode, display=False),
    "function mode": Damping,
    "device": partial(torch.device, "cpu"),
}
BLOCKS = {
    **MODES,
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
    "not inference": partial(torch.inference_mode, False),
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
}
CHECKPOINTS = {
    None: lambda function, x: function(x),
    "plain": partial(checkpoint, use_reentrant=False),
    "selective": partial(
        checkpoint,
        use_reentrant=False,
        context_fn=lambda: create_selective_checkpoint_contexts([*MATMULS[:2]]),
    ),
    "reentrant": partial(checkpoint, use_reentrant=True),
}


def within(names):
    with ExitStack() as blocks:
        for name in names:
            blocks.enter_context(BLOCKS[name]())
        return blocks.pop_all()


@dataclass
class Plan:
    sizes: list[int]  # of each batch in an epoch
    epochs: int
    accumulate: int
    teacher: str | None  # before the student, between its forward and backward, or after its backward
    checkpoint: str | None
    checkpoints_whole_model: bool
    evaluates_after: set[int]
    has_loader: bool
    around: dict[str, list[str]]  # by part of the loop

    @staticmethod
    def of(seed):
        draw = random.Random(seed)

        def some(names, chance=0.2):
            chosen = [name for name in names if draw.random() < chance]
            return draw.sample(chosen, len(chosen))

        def without_gradient():
            return [*some([*MODES, "autocast"]), draw.choice(["no_grad", "inference", "inference"])][
                :: draw.choice([1, -1])
            ]

        kind = draw.choice([None, None, "plain", "selective", "reentrant"])
        # Unmetered too, a checkpoint fails if a mode that changes the ops is on for only one of its passes.
        kept = [*MODES, "not inference"] if kind is None else ["device", "not inference"]
        sizes = [ROWS] * draw.randint(2, 7) + draw.choice([[], [3]])
        return Plan(
            sizes=sizes,
            epochs=draw.randint(1, 3),
            accumulate=draw.choice([1, 2, 3, 4]),
            teacher=draw.choice([None, "before", "between", "after"]),
            checkpoint=kind,
            checkpoints_whole_model=kind != "reentrant" and draw.random() < 0.5,
            evaluates_after=set(some(range(len(sizes)), draw.choice([0, 0.3]))),
            has_loader=draw.random() < 0.5,
            around={
                **{part: some(kept, 0.1) for part in ("epoch", "batch", "step", "backward")},
                "student": some([*kept, "autocast"]),
                "loss": some([*MODES, "not inference"]),
                "update": some(["dispatch mode", "function mode", "no_grad"]),
                "teacher": without_gradient(),
                "evaluation": without_gradient(),
            },
        )

    @property
    def rows(self):
        return self.epochs * sum(self.sizes)

    @property
    def flops(self):
        return self.rows * (TRAINING + FORWARD * bool(self.teacher))


class Net(nn.Module):
    def __init__(self, kind=None):
        super().__init__()
        self.first, self.second, self.dropout = nn.Linear(IN, HIDDEN), nn.Linear(HIDDEN, OUT), nn.Dropout(0.1)
        self.kind = kind

    def forward(self, x):
        return CHECKPOINTS[self.kind](lambda h: self.second(self.dropout(torch.tanh(h))), self.first(x))


class Job(nn.Module):
    """One plan's models and data, and the parts of its loop."""

    def __init__(self, plan):
        super().__init__()
        torch.manual_seed(0)
        self.plan = plan
        self.student = Net(None if plan.checkpoints_whole_model else plan.checkpoint)
        self.teacher = Net().eval().requires_grad_(False)
        self.data = [torch.randn(size, IN) for size in plan.sizes]
        self.losses = []

    def target(self, x):
        with within(self.plan.around["teacher"]):
            target = self.teacher(x)
        return target.float().clone()

    def forward(self, x):
        plan = self.plan
        target = self.target(x) if plan.teacher == "before" else 0
        with within(plan.around["student"]):
            output = CHECKPOINTS[plan.checkpoint if plan.checkpoints_whole_model else None](self.student, x)
        target = self.target(x) if plan.teacher == "between" else target
        with within(plan.around["loss"]):
            loss = (output.float() - target).square().mean()
        self.losses.append(loss.detach())
        return loss

    def after_backward(self, x):
        if self.plan.teacher == "after":
            self.losses.append(self.target(x).sum())

    def evaluate(self):
        self.student.eval()
        with within(self.plan.around["evaluation"]):
            for x in DataLoader(self.data[:2], None) if self.plan.has_loader else self.data[:2]:
                self.losses.append(self.student(x).float().sum())
        self.student.train()

    def optimizer(self):
        return torch.optim.SGD(self.student.parameters(), lr=0.05, momentum=0.9)


def plain_loop(way, job, enabled):
    plan, optimizer, models = job.plan, job.optimizer(), [job.student, job.teacher]
    is_explicit = way == "Meter"
    meter = Meter(models, enabled=enabled) if is_explicit else attach(models, optimizer, enabled=enabled)
    for _ in range(plan.epochs):
        batches = DataLoader(job.data, None) if plan.has_loader else job.data
        with within(plan.around["epoch"]):
            for index, x in enumerate(meter.batches(batches) if is_explicit else batches):
                with within(plan.around["batch"]), meter.step(x) if is_explicit else nullcontext():
                    with within(plan.around["step"]):
                        loss = job(x)
                        with within(plan.around["backward"]):
                            loss.backward()
                        job.after_backward(x)
                    if (index + 1) % plan.accumulate == 0:
                        with within(plan.around["update"]):
                            optimizer.step()
                            optimizer.zero_grad()
                if index in plan.evaluates_after:
                    with meter.phase("eval") if is_explicit else nullcontext():
                        job.evaluate()
    meter.close()
    return meter


def lightning_loop(way, job, enabled):
    import lightning

    from mfu_meter.lightning import MFUCallback
    from tests.support.lit import trainer

    plan = job.plan

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.job = job

        def training_step(self, x):
            self.batch = x
            with within(plan.around["step"]):
                return job(x)

        def backward(self, loss):
            with within(plan.around["backward"]):
                loss.backward()
            job.after_backward(self.batch)

        def validation_step(self, x):
            job.evaluate()

        def configure_optimizers(self):
            return job.optimizer()

    callback = MFUCallback(enabled=enabled)
    fitter = trainer(
        callback,
        max_epochs=plan.epochs,
        accumulate_grad_batches=plan.accumulate,
        val_check_interval=min(plan.evaluates_after, default=0) + 1,
        limit_val_batches=len(plan.evaluates_after),
    )
    with within(plan.around["epoch"]):
        fitter.fit(Module(), *(DataLoader(job.data, None) for _ in range(2)))
    return callback.meter


def hugging_face_loop(way, job, enabled):
    import transformers

    from mfu_meter.huggingface import MFUTrainerCallback

    plan = job.plan

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return DataLoader([{"x": x} for x in job.data], None)

        def compute_loss(self, model, inputs, **more):
            job.teacher.eval()
            return job(inputs["x"])

        def training_step(self, model, inputs, *more):
            with within(plan.around["step"]):
                loss = super().training_step(model, inputs, *more)
                job.after_backward(inputs["x"])
            return loss

        def evaluate(self, *args, **kwargs):
            job.evaluate()
            self.control.should_evaluate = False
            return {}

    arguments = transformers.TrainingArguments(
        "output",
        num_train_epochs=plan.epochs,
        gradient_accumulation_steps=plan.accumulate,
        eval_strategy="steps" if plan.evaluates_after else "no",
        eval_steps=1 + min(plan.evaluates_after, default=0),
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    callback = MFUTrainerCallback(enabled=enabled)
    data = {"train_dataset": job.data, "eval_dataset": job.data}
    trainer = Trainer(job, arguments, **data, optimizers=(job.optimizer(), None), callbacks=[callback])
    with within(plan.around["epoch"]):
        trainer.train()
    return callback.meter


LOOPS = {
    "Meter": plain_loop,
    "attach": plain_loop,
    "MFUCallback": lightning_loop,
    "MFUTrainerCallback": hugging_face_loop,
}
