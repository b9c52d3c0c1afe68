"""How every_field/v1 was made. It runs on release 0.1.0 (commit 985bb13) alone:

    cd "$(mktemp -d)" && PYTHONPATH=RELEASE python CHECKOUT/tests/stored/make_every_field.py

A real meter trains on a fake clock as one of two ranks, fails, and resumes. That is done twice, the second time
more slowly, for rank 1. What a CPU cannot give is then filled in, and each number that is zero or equal to another
field of its record is moved a little. So the files show a swapped field, but their sums do not quite add up.
"""

# ruff: noqa: I001 (two of the release's modules are gone, so ruff takes them for another package's)
import dataclasses
import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mfu_meter import Meter
from mfu_meter.goodput.formats import Ledger, State
from mfu_meter.records import decoded, encoded
from mfu_meter.snapshot import Details
from mfu_meter.timing import clocks
from tests.support.time import FakeTime

SAMPLE = Path(__file__).parent / "every_field/v1"
OPTIONS = {"run": "full", "port": None, "summary": False, "strict": True, "attention": "causal"}
BATCH = {
    "input_ids": torch.ones(4, 16, dtype=torch.long),
    "attention_mask": torch.ones(4, 16).tril(11).long(),
}


@torch.library.custom_op("mylib::fused", mutates_args=())
def fused(weight: torch.Tensor) -> torch.Tensor:
    return weight @ weight


def train(meter, clock, steps, pace):
    embedding, layer = nn.Embedding(10, 64), nn.Linear(64, 64, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    layer.weight.register_hook(lambda gradient: clock.sleep(0.5 * pace))
    optimizer.register_step_pre_hook(lambda *call: clock.sleep(0.125))
    torch.compiler.reset()
    compiled = torch.compile(torch.sin, backend=lambda graph, _: clock.sleep(2.5) or graph, dynamic=False)

    def batches():
        for _ in range(steps):
            clock.sleep(0.0625 * pace)
            yield BATCH

    for index, batch in enumerate(meter.batches(batches())):
        with meter.step(batch):
            compiled(torch.ones(1 + (index > 10) + (index > 20)))
            fused(layer.weight.detach())
            with meter.phase("routing"):  # which holds part of forward, and so raises a doubt
                hidden = embedding(batch["input_ids"])
                clock.sleep(0.03125)
            clock.sleep(0.25 * pace + 19 * (index == 27))
            query = checkpoint(layer, hidden, use_reentrant=True)[:, None]
            with torch.autocast("cpu", torch.bfloat16):
                nn.functional.scaled_dot_product_attention(query, query, query).sum().backward()
            if index % 8 == 7:
                optimizer.step()
        clock.sleep(0.015625)
    with meter.phase("eval"):
        clock.sleep(3.5)
    with meter.phase("checkpoint"):
        clock.sleep(1.75)
        return meter.state_dict()


def run(folder, pace):
    clock = FakeTime()
    clocks.system_time = clock.as_time
    options = {**OPTIONS, "run_dir": folder, "peak_flops": {"fp32": 8e6, "bf16": 32e6}}
    os.environ.update(RANK="0", WORLD_SIZE="2", MASTER_PORT="1")  # the last tells launches apart
    with suppress(MemoryError), Meter(**options, price_per_hour=2.69) as meter:
        state = train(meter, clock, 17, pace)
        train(meter, clock, 3, pace)
        raise MemoryError
    clock.sleep(45)
    os.environ.update(MASTER_PORT="2")
    with Meter(**options, price_per_hour=3.49) as meter:
        meter.load_state_dict(state)
        later_state = train(meter, clock, 32, pace)
        clock.sleep(0.75)
    ledger = decoded(Ledger, Path(folder, "ledger.json").read_bytes())
    rank = decoded(Details, Path(folder, f"ranks/{ledger.launch}-0.json").read_bytes())
    return State.from_dict(later_state), ledger, rank


def distinct(value):
    if isinstance(value, list):
        return list(map(distinct, value))
    if not (isinstance(value, dict) or dataclasses.is_dataclass(value)):
        return value
    kinds = {} if isinstance(value, dict) else {field.name: field.type for field in dataclasses.fields(value)}
    fields, taken = {}, {0}
    for name, each in (vars(value) if kinds else value).items():
        if type(each) in (int, float) and name != "rank":
            while each in taken:
                each += 1 if kinds.get(name) in (int, "int") else 2**-10
            taken.add(each)
        fields[name] = distinct(each)
    return type(value)(**fields) if kinds else fields


def main():
    (state, ledger, first), (_, _, second) = run("first", pace=1), run("second", pace=1.25)
    ledger = replace(ledger, at_last_checkpoint=state.totals.kept.plus(ledger.before_launch.kept, -0.5))
    gpu = {"device": "NVIDIA H200", "errors": 7}
    first = replace(first, **gpu, hostname="node-1", gpu_uuid="GPU-aaaa")
    second = replace(second, **gpu, hostname="node-2", gpu_uuid="GPU-bbbb", rank=1)
    second = replace(second, finished=False, flops_are_given=True)
    (SAMPLE / "run/ranks").mkdir(parents=True, exist_ok=True)
    (SAMPLE / "state.json").write_text(json.dumps(distinct(state).as_dict()))
    (SAMPLE / "run/ledger.json").write_bytes(encoded(distinct(ledger)))
    for rank in (first, second):
        (SAMPLE / f"run/ranks/{rank.launch}-{rank.rank}.json").write_bytes(encoded(distinct(rank)))


if __name__ == "__main__":
    main()
