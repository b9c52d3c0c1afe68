"""A count keeps work apart by device and by module."""

import torch

from mfu_meter.base.work import Work
from mfu_meter.flops.counting.count import Count

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def test_modules_stay_apart_and_add_up():
    count = Count()
    for module, flops in (("up", 10), ("down", 20), ("up", 30), (None, 40)):
        count.add_work(CPU, Work({"fp32": flops}, bytes_moved=1, module=module))
    assert {module: work.flops for (_, module), work in count.works.items()} == {
        "up": 40,
        "down": 20,
        None: 40,
    }
    assert count.work == Work({"fp32": 100}, bytes_moved=4)


def test_what_the_host_does_beside_an_accelerator_is_left_out():
    count = Count()
    count.add_work(CPU, Work({"fp32": 10}))
    assert (count.devices, count.work.flops) == ({CPU}, 10)
    count.add_work(CUDA, Work({"bf16": 300}))
    assert (count.devices, count.work.flops_by_precision) == ({CUDA}, {"bf16": 300})


def test_a_forward_that_runs_again_adds_no_model_flops():
    forward, step = Count(), Count()
    forward.add_work(CPU, Work({"fp32": 10}))
    step.add(forward)
    step.add(forward, as_recomputed=True)
    assert step.work == Work({"fp32": 10}, recomputed_flops=10, checkpointed_flops=10)
