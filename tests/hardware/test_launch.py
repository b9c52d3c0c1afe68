"""How ranks agree on a launch across torchrun's restarts."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest
from torch import distributed

from mfu_meter.hardware import launch
from mfu_meter.torch_glue import private
from tests.support.programs import free_port, start_python

SCRIPT = Path(__file__).with_name("two_nodes_script.py")


@pytest.mark.slow
def test_ranks_agree_after_one_of_two_nodes_restarts():
    """Two real agents. Each node has a folder of its own, as on local disks, so only rank 0 has the ledger."""
    flags = "--nnodes=2 --max-restarts=2 --monitor-interval=0.1 --rdzv-backend=c10d --local-addr=127.0.0.1"
    flags += f" --rdzv-endpoint=127.0.0.1:{free_port()} --rdzv-id=job"
    with ExitStack() as stack:
        agents = []
        for _ in range(2):
            agent = start_python("-m", "torch.distributed.run", *flags.split(), SCRIPT, "node-{rank}")
            agents.append(stack.enter_context(agent))
            stack.callback(agent.terminate)
        errors = [agent.communicate(timeout=400)[1] for agent in agents]
        assert [agent.returncode for agent in agents] == [0, 0], errors
    (count_0, rank_0), (count_1, rank_1) = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))
    assert {count_0, count_1} == {"0", "1"}  # the agents themselves disagree
    assert rank_0 == rank_1
    its_launch, run, restarts, lost = rank_0
    assert (restarts, lost >= 4 * 0.05) == (1, True)
    assert not run.endswith(its_launch[:6])  # it is named after the first launch, and this is another


@pytest.fixture
def store(monkeypatch):
    """One that outlives the ranks, which are played in turn."""
    kept = distributed.HashStore()
    monkeypatch.setattr(private, "default_store", lambda: kept)
    monkeypatch.setattr(launch, "has_group", lambda: True)


def test_each_attempt_has_one_launch_whichever_rank_is_first(store):
    attempts = [{launch.join("key", rank) for rank in order} for order in ([0, 1, 2], [2, 1, 0], [1, 0, 2])]
    assert [len(each) for each in attempts] == [1, 1, 1] and len(set.union(*attempts)) == 3


def test_a_rank_that_died_before_it_could_join_catches_up(store):
    old = launch.join("key", 0)
    too_early, new = launch.join("key", 1), launch.join("key", 0)
    assert too_early == old != new == launch.rejoin("key", 1, too_early)
    assert launch.join("key", 1) != new  # it has signed that one, and so knows the next attempt


def test_without_a_group_the_nodes_restart_counts_do_not_matter(monkeypatch):
    for name, text in {"TORCHELASTIC_RUN_ID": "job", "LOCAL_WORLD_SIZE": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, text)
    launches = set()
    for count in "01":
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", count)
        launches.add(launch.from_environment())
    assert len(launches) == 1
