"""Ordinary jobs with ordinary mistakes, through each way in. Their weights and data are random."""

import random
import tempfile
import time
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import mfu_meter

OPTIONS = {"port": None, "summary": False}
WARM_UP_STEPS, FEWEST_STEPS = 4, 8


@dataclass(frozen=True)
class Settings:
    """None marks a setting that a job does not have."""

    batch_size: int
    bf16: bool = False
    fused: bool = False
    compiled: str | None = None  # torch.compile's mode
    checkpointing: bool | None = None
    padded: bool | None = None  # to the longest length of all
    workers: int | None = None


class Stopwatch:
    """Samples a second, after the first steps. It leaves out the steps in which torch compiled."""

    def __init__(self, device, seconds):
        self._backend, self._limit = torch.get_device_module(device), seconds
        self._steps = self._timed = self._samples = self._seconds = self._graphs = self._at = 0

    def step_ended(self, samples):
        """Whether it has seen enough."""
        self._steps, graphs = self._steps + 1, torch._dynamo.utils.counters["stats"]["unique_graphs"]
        if self._steps <= WARM_UP_STEPS or graphs != self._graphs:
            self._backend.synchronize()
            self._graphs, self._at, self._timed, self._samples = graphs, time.perf_counter(), 0, 0
            return False
        self._timed, self._samples = self._timed + 1, self._samples + samples
        if self._timed < FEWEST_STEPS or time.perf_counter() < self._at + self._limit:
            return False
        self._backend.synchronize()
        self._seconds = time.perf_counter() - self._at
        return True

    @property
    def samples_per_second(self):
        return self._samples / self._seconds


def _compiled(model, settings):
    return torch.compile(model, mode=settings.compiled) if settings.compiled else model


def fine_tune(settings, device, stopwatch):
    """The Hugging Face Trainer, on a classifier of MiniLM's width and short sentences."""
    import transformers

    from mfu_meter.huggingface import MFUTrainerCallback

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = stopwatch.step_ended(settings.batch_size)

    def collate(rows):
        lengths = torch.tensor([len(row["input_ids"]) for row in rows])
        mask = (torch.arange(128 if settings.padded else lengths.max()) < lengths[:, None]).long()
        return {"input_ids": 7 * mask, "attention_mask": mask, "labels": lengths % 2}

    lengths = random.Random(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 3 if device == "cpu" else 12}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=settings.batch_size,
            bf16=settings.bf16,
            optim="adamw_torch_fused" if settings.fused else "adamw_torch",
            torch_compile_mode=settings.compiled,
            gradient_checkpointing=settings.checkpointing,
            train_sampling_strategy="random" if settings.padded else "group_by_length",
            use_cpu=device == "cpu",
            num_train_epochs=1000,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)),
            arguments,
            collate,
            [{"input_ids": [7] * lengths.randint(24, 40)} for _ in range(4096)],
            callbacks=[callback := MFUTrainerCallback(**OPTIONS), Stop()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return callback.meter


def pretrain(settings, device, stopwatch):
    """A plain loop under `attach`, on a Llama."""
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers, vocabulary, length = (192, 3, 8000, 128) if device == "cpu" else (2048, 8, 32000, 1024)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        use_cache=False,
    )
    with torch.device(device):
        model, ids = LlamaForCausalLM(config), torch.randint(vocabulary, (settings.batch_size, length))
    if settings.checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=settings.fused or None)
    with mfu_meter.attach(model, optimizer, **OPTIONS) as meter:
        run, is_done = _compiled(model, settings), False
        while not is_done:
            with torch.autocast(device, torch.bfloat16, settings.bf16):
                loss = run(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            is_done = stopwatch.step_ended(len(ids))
    return meter


class Photos(Dataset):
    """A sleep stands for the storage that each is read from."""

    def __init__(self, side, seconds):
        self.photo, self.seconds = torch.randn(3, side, side), seconds

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.photo, index % 10


def classify(settings, device, stopwatch):
    """Lightning, on a convolutional network whose photos are slow to read."""
    import lightning

    from mfu_meter.lightning import MFUCallback

    side, width, seconds = (48, 32, 0.004) if device == "cpu" else (128, 256, 0.002)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            blocks = [
                (nn.Conv2d(before, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
                for before in (3, width, width, width)
            ]
            head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
            self.net = nn.Sequential(*(layer for block in blocks for layer in block), *head)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            self.trainer.should_stop = stopwatch.step_ended(settings.batch_size)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9, fused=settings.fused or None)

    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        precision="bf16-mixed" if settings.bf16 else 32,
        callbacks=[callback := MFUCallback(**OPTIONS)],
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=(folder := tempfile.TemporaryDirectory()).name,
    )
    loader = DataLoader(Photos(side, seconds), settings.batch_size, num_workers=settings.workers)
    with folder:
        trainer.fit(_compiled(Module(), settings), loader)
    return callback.meter


def regress(settings, device, stopwatch):
    """`Meter`, on a wide MLP over a table."""
    width = 1024 if device == "cpu" else 8192
    with torch.device(device):
        layers = [each for _ in range(4) for each in (nn.Linear(width, width), nn.GELU())]
        model, rows = nn.Sequential(*layers, nn.Linear(width, 1)), torch.randn(settings.batch_size, width)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=settings.fused or None)
    with mfu_meter.Meter(model, **OPTIONS) as meter:
        run, is_done = _compiled(model, settings), False
        while not is_done:
            with meter.step(rows):
                with torch.autocast(device, torch.bfloat16, settings.bf16):
                    loss = nn.functional.mse_loss(run(rows), rows[:, :1])
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            is_done = stopwatch.step_ended(len(rows))
    return meter


JOBS = {
    "fine-tune": (fine_tune, Settings(batch_size=4, checkpointing=True, padded=True)),
    "pretrain": (pretrain, Settings(batch_size=2, checkpointing=True)),
    "classify": (classify, Settings(batch_size=16, workers=0)),
    "regress": (regress, Settings(batch_size=32)),
}
