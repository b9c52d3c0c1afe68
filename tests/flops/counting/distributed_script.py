"""One rank of two. It trains under each kind of parallelism, metered and not, and writes down what it found."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from mfu_meter import Meter, attach
from tests.support.compiling import Backend
from tests.support.counting import bits_of, step_of

STEPS, ROWS, WIDTH = 4, 8, 768


class Layer(nn.Linear):
    """Dynamo compiles no frame of torch's own modules, so these two have their own."""

    def forward(self, x):
        return super().forward(x).tanh()


class Model(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x)))


def ddp(model, compile):
    # Buckets this small make Dynamo split the graph between the layers.
    return compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))


def ddp_outside(model, compile):
    return nn.parallel.DistributedDataParallel(compile(model))


def fsdp(model, compile):
    for index in (0, 2):
        model[index] = fully_shard(compile(model[index]), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp_inside(model, compile):
    return compile(fsdp(model, lambda layer: layer))


def eager_ddp(model, compile):
    return ddp(model, lambda module: module)


def eager_fsdp(model, compile):
    return fsdp(model, lambda layer: layer)


def tensor_parallel(model, compile):
    return compile(parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}))


def train(parallel, way):
    torch.compiler.reset()
    torch.manual_seed(0)
    backend, losses = Backend(), []
    model = Model(Layer(WIDTH, WIDTH), nn.Dropout(0.5), Layer(WIDTH, WIDTH))
    model = parallel(model, lambda module: torch.compile(module, backend=backend))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    meter = Meter(model) if way == "Meter" else attach(model, optimizer) if way == "attach" else None
    for _ in range(STEPS):
        with step_of(meter if way == "Meter" else None, x := torch.randn(ROWS, WIDTH, requires_grad=True)):
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
        losses.append(bits_of(loss)[1].hex())
    found = {"run": [losses, backend.graphs, backend.runs]}
    if meter:
        meter.close()
        figures = meter.snapshot()
        found |= {"flops": figures.model_flops, "exact": figures.flops_exact, "samples": figures.samples}
        found["modules"] = {name: vars(row) for name, row in figures.modules.items()}
    return found


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    kinds = (ddp, ddp_outside, fsdp, fsdp_inside, tensor_parallel, eager_ddp, eager_fsdp)
    results = {
        kind.__name__: {way: train(kind, way) for way in ("none", "Meter", "attach")} for kind in kinds
    }
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
