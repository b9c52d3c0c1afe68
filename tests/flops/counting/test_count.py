"""A count keeps work apart by device and by module."""

import torch

from mfu_meter.base.work import Work
from mfu_meter.flops.counting.count import Count

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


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
