"""Trains the GPT on Python's own reference manual, under a meter."""

import argparse
import inspect
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from rich.progress import BarColumn, Progress, TextColumn
from torch import Tensor

from mfu_meter.base.quantities import format_percent
from mfu_meter.cli.demo.gpt import GPT
from mfu_meter.hardware.devices import default_device
from mfu_meter.meter import Meter

_LONGEST_ROUND_SECONDS = 30  # between evaluations, so that a long demo shows them on a dashboard
_EVAL_BATCHES = 6  # few, so that evaluation takes a small share of the demo


def train(seconds: float, options: dict[str, Any]) -> None:
    torch.manual_seed(0)
    device = default_device()
    layers, width, length, rows = (4, 192, 128, 8) if device.type == "cpu" else (8, 768, 512, 16)
    model = GPT(layers, width, length).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.2 / width)
    text = torch.frombuffer(bytearray(_text().encode()), dtype=torch.uint8).long()
    training, held_out = (
        _batches(part, rows, length, device) for part in text.tensor_split([len(text) * 9 // 10])
    )
    weights = sum(parameter.numel() for parameter in model.parameters())
    print(
        f"Training a GPT of {weights / 1e6:.1f}M parameters on {len(text) // 1000} kB of Python's documentation."
    )

    columns = (BarColumn(), TextColumn("{task.description}"))
    with (
        Meter(model, **options) as meter,
        tempfile.TemporaryDirectory() as folder,
        Progress(*columns) as progress,
    ):
        bar = progress.add_task("starting", total=seconds)
        started, rounds, held_out_loss = time.monotonic(), 0, ""
        for batch in meter.batches(training):
            with meter.step(batch):
                with _mixed_precision(device):
                    loss = model(*batch)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            elapsed, now = time.monotonic() - started, meter.snapshot()
            is_last = elapsed >= seconds and now.steps > 2
            if is_last or elapsed >= (rounds + 1) * min(seconds / 3, _LONGEST_ROUND_SECONDS):
                rounds += 1
                with meter.phase("eval"):
                    held_out_loss = f", held-out loss {_evaluate(model, held_out, device):.2f}"
                with meter.phase("checkpoint"):
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save({**state, "meter": meter.state_dict()}, Path(folder, "checkpoint.pt"))
            status = f"step {now.steps}, MFU {format_percent(now.recent_mfu)}{held_out_loss}"
            progress.update(bar, completed=elapsed, description=status)
            if is_last:
                break


def _text() -> str:
    try:
        from pydoc_data.topics import topics
    except ImportError:  # some distributions package it apart
        return "\n".join(inspect.getsource(module) for module in (argparse, inspect, tempfile))
    return "\n".join(topics.values())


def _batches(text: Tensor, rows: int, length: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    windows = text.unfold(0, length + 1, 1)
    while True:
        chosen = windows[torch.randint(len(windows), (rows,))].to(device, non_blocking=device.type == "cuda")
        yield chosen[:, :-1], chosen[:, 1:]


def _evaluate(model: GPT, batches: Iterator[tuple[Tensor, Tensor]], device: torch.device) -> float:
    with torch.no_grad(), _mixed_precision(device):
        return float(sum(model(*batch) for batch in islice(batches, _EVAL_BATCHES)) / _EVAL_BATCHES)


def _mixed_precision(device: torch.device) -> AbstractContextManager[Any]:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast("cuda" if has_bf16 else "cpu", torch.bfloat16, enabled=has_bf16)
