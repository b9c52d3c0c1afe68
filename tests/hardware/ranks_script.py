"""One rank of a two-process gloo job. It leaves its snapshot in <way>-<rank>.json."""

import dataclasses
import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from mfu_meter import Meter, attach
from tests.support.lin import layer, rows

RANK = int(os.environ.get("RANK", 0))


def leave(way, meter):
    snapshot = meter.snapshot()
    Path(f"{way}-{snapshot.rank}.json").write_text(json.dumps(dataclasses.asdict(snapshot)))


def train(way, model, sizes=(8,) * 6, meter=None, wait=0.0, **options):
    def loader():
        for size in sizes:
            time.sleep(wait)
            yield rows(size)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with meter or Meter(model, peak_flops=1e9, **options) as meter:
        for batch in meter.batches(loader()):
            with meter.step(batch):
                model(batch).sum().backward()
                optimizer.step()
    leave(way, meter)


def collectives():
    return distributed.group.WORLD._get_sequence_number_for_group()


def plain():
    early = Meter(peak_flops=1e9)
    distributed.init_process_group("gloo")
    train("early", layer(), meter=early)
    train("ddp", DistributedDataParallel(layer()))
    train("uneven", DistributedDataParallel(layer()), sizes=[8, 8, 16, 8, 24, 8] if RANK else [8] * 6)
    mesh = init_device_mesh("cpu", (2,))
    train("fsdp", fully_shard(torch.nn.Sequential(layer()), mesh=mesh))
    train("tensor", parallelize_module(layer(), mesh, ColwiseParallel()))

    before = collectives()
    train("silent", layer(), run_dir="silent")
    Path(f"collectives-{RANK}.json").write_text(str(collectives() - before))

    model = DistributedDataParallel(layer())
    with attach(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.01), peak_flops=1e9) as meter:
        for _ in range(3):
            with model.no_sync():
                model(rows()).sum().backward()
            model(rows()).sum().backward()
            optimizer.step()
    leave("attach", meter)

    train("straggler", DistributedDataParallel(layer()), sizes=[8] * 25, wait=0.1 * RANK, run_dir="straggler")

    crashing = Meter(run_dir="resumed", peak_flops=1e9)
    with crashing.step(flops=1e6):
        pass
    states = [crashing.state_dict()]
    distributed.broadcast_object_list(states)
    with crashing.step(flops=1e6):
        time.sleep(0.2)
    crashing._core.close(failed=True)
    distributed.barrier()
    with Meter(run_dir="resumed", peak_flops=1e9) as meter:
        meter.load_state_dict(states[0])
        time.sleep(4)  # in which each rank reads what rank 0 has decided
        distributed.barrier()
    leave("resumed", meter)
    distributed.destroy_process_group()


def lightning(strategy):
    from mfu_meter.lightning import MFUCallback
    from tests.support.lit import Lit, batches, trainer

    callback = MFUCallback(peak_flops=1e9, run_dir="run")
    trainer(callback, strategy=strategy, devices=2).fit(Lit(), batches(12))
    leave("lightning", callback.meter)


if __name__ == "__main__":
    lightning(sys.argv[1]) if sys.argv[1:] else plain()
