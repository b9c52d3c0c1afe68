"""One rank of NCCL, whose collectives run on a stream of their own and are watched by a thread of torch's."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mfu_meter.torch_glue import private_collectives
from tests.gpu.comparison import Comparison, assert_counted
from tests.gpu.models import MLP, mlp, rows
from tests.support.time import eventually

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def one_rank(monkeypatch):
    if not dist.is_nccl_available():
        pytest.skip("this torch has no NCCL")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("way", ["meter", "attach"])
def test_ddp(one_rank, way, record_property):
    # With no values to go by, the simulated card cannot show that the ranks' models agree.
    options = {"device_ids": [0], "init_sync": False}
    snapshot = Comparison("cuda", record_property).loop(
        mlp(), rows(), way=way, steps=70, prepare=lambda model: DistributedDataParallel(model, **options)
    )
    assert_counted(snapshot, MLP, steps=70)
    assert snapshot.device == torch.cuda.get_device_name() and snapshot.mfu > 0


def test_a_collective_behind_a_stuck_stream_is_started_and_unfinished(monkeypatch, request):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "100")
    request.getfixturevalue("one_rank")
    dist.all_reduce(ones := torch.ones(4, device="cuda"))
    torch.cuda.synchronize()
    (before,) = private_collectives.started_by_group().values()
    torch.cuda._sleep(4_000_000_000)  # 2 s at an H100's top clock
    dist.all_reduce(ones)
    unfinished = eventually(
        lambda: (found := private_collectives.recorded()[1]) and found.number == before + 1 and found, 1.5
    )
    assert (unfinished.name, list(private_collectives.started_by_group().values())) == (
        "all-reduce",
        [before + 1],
    )
    torch.cuda.synchronize()
    eventually(lambda: private_collectives.recorded()[1] is None)
