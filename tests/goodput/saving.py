"""Trains, saves twice through the library that is named, and crashes. A second launch resumes from the first save.

With `attach` it has that one line, and otherwise it is for `mfu-meter run`. Its stopwatch goes to stopwatch.json.
"""

import json
import os
import pickle
import sys
import time
from pathlib import Path

import safetensors.torch
import torch
from accelerate import Accelerator
from torch.distributed import checkpoint as dcp

import mfu_meter

library, way = sys.argv[1:]
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
if library == "accelerate":
    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, optimizer)
writing = []


def load_distributed(path):
    dcp.load(state := model.state_dict(), checkpoint_id=path)
    model.load_state_dict(state)


def save_synced(path):
    with open(path, "wb") as file:
        torch.save(model.state_dict(), file)
        file.flush()
        os.fsync(file.fileno())


save, load = {
    "synced": (save_synced, lambda path: model.load_state_dict(torch.load(path))),
    "torch": (
        lambda path: torch.save(model.state_dict(), path),
        lambda path: model.load_state_dict(torch.load(path)),
    ),
    "safetensors": (
        lambda path: safetensors.torch.save_file(model.state_dict(), path),
        lambda path: model.load_state_dict(safetensors.torch.load_file(path)),
    ),
    "distributed": (lambda path: dcp.save(model.state_dict(), checkpoint_id=path), load_distributed),
    "asynchronous": (
        lambda path: writing.append(dcp.async_save(model.state_dict(), checkpoint_id=path)),
        load_distributed,
    ),
    "accelerate": (lambda path: accelerator.save_state(path), lambda path: accelerator.load_state(path)),
    "pickle": (
        lambda path: Path(path).write_bytes(pickle.dumps(model.state_dict())),
        lambda path: model.load_state_dict(pickle.loads(Path(path).read_bytes())),
    ),
}[library]

if way == "attach":
    mfu_meter.attach(model, optimizer)
if is_resumed := Path("saved-3").exists():
    load("saved-3")
stopwatch = {"checkpoint": 0, "lost": 0}
for step in range(2 if is_resumed else 12):
    began = time.perf_counter()
    loss = model(torch.randn(2, 2048)).square().mean()
    time.sleep(0.1)
    loss.backward()
    optimizer.step()
    stopwatch["lost"] += (time.perf_counter() - began) * (step > 3)
    optimizer.zero_grad()
    if step in (3, 7):
        began = time.perf_counter()
        save(f"saved-{step}")
        stopwatch["checkpoint"] += time.perf_counter() - began
        time.sleep(0.2)  # as for logging, which is no part of the save
for future in writing:
    future.result()
if not is_resumed:
    Path("stopwatch.json").write_text(json.dumps(stopwatch))
    sys.exit(1)
