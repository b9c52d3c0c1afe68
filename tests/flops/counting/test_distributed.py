"""Compiled and eager models on two real processes."""

import json
from pathlib import Path

import pytest

from tests.support.programs import torchrun

pytestmark = pytest.mark.slow

STEP = 2 * 3 * 2 * 8 * 768 * 768  # two layers, each forward and two gradients
QUIET = {"MFU_METER_PORT": "none", "MFU_METER_SUMMARY": "0", "MFU_METER_STRICT": "1", "OMP_NUM_THREADS": "1"}


def flops_of(found):
    return {name: row["model_flops"] for name, row in found["modules"].items() if row["model_flops"]}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(Path(__file__).with_name("distributed_script.py"), folder, env=QUIET, cwd=folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("way", ["Meter", "attach"])
@pytest.mark.parametrize("kind", ["ddp", "ddp_outside", "fsdp", "fsdp_inside", "tensor_parallel"])
def test_each_rank_counts_its_own_share_and_runs_as_it_would_have(ranks, kind, way):
    sharing = 2 if kind == "tensor_parallel" else 1
    for results in ranks:
        found = results[kind][way]
        assert found["run"] == results[kind]["none"]["run"] and found["run"][2] >= 4
        assert (found["flops"], found["samples"]) == (4 * STEP / sharing, 4 * 8 / sharing)
        assert found["exact"]
        assert flops_of(found) == {"*": STEP / sharing}


@pytest.mark.parametrize("way", ["Meter", "attach"])
@pytest.mark.parametrize("kind", ["eager_ddp", "eager_fsdp"])
def test_eager_modules_have_flops_and_times_under_their_own_names(ranks, kind, way):
    for results in ranks:
        found = results[kind][way]
        assert found["run"] == results[kind]["none"]["run"] and flops_of(found) == {"*": STEP}
        assert set(found["modules"]) == {"*", "(model)", "(outside)"}
        assert min(found["modules"]["*"][f"{way}_seconds"] for way in ("forward", "backward")) > 0


def test_ddp_did_split_the_graph(ranks):
    _, graphs, _ = ranks[0]["ddp"]["Meter"]["run"]
    assert graphs == 2
