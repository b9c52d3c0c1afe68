"""`mfu-meter run` on scripts that train in workers of their own, or with no optimizer, in real processes."""

from pathlib import Path

import pytest

from mfu_meter.cli.arguments import read_job
from tests.support.lin import LIN
from tests.support.programs import free_port, get, program, run_python, samples_in, serving

RUN = ("-m", "mfu_meter", "run", "--run-dir", "run", "--peak-flops", "1e12")
SETUP = """
import multiprocessing, os, sys, torch
from tests.support.lin import layer, rows

def train(steps, model=None, optimizer=None):
    model = model or layer()
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        model(rows()).sum().backward()
        optimizer.step()

def in_worker(method, target, *args):
    worker = multiprocessing.get_context(method).Process(target=target, args=args)
    worker.start()
    worker.join()
    return worker.exitcode
"""


def metered(text, *flags, env=None):
    Path("train.py").write_text(SETUP + text)
    return run_python(*RUN, *flags, "train.py", env=env)


def runs():
    """The steps and the status of each, whose every step must have been LIN."""
    jobs = [read_job(str(path.parent)) for path in Path("run").rglob("ledger.json")]
    assert all(job.sums.model_flops == len(job.ranks) * job.first.reading.sums.steps * LIN for job in jobs)
    assert all(len(job.ranks) == job.first.world_size for job in jobs)
    assert all(job.flops_exact for job in jobs)
    assert len({job.first.run for job in jobs}) == len(jobs) and not any(job.totals.restarts for job in jobs)
    return sorted((job.first.reading.sums.steps, job.status) for job in jobs)


@pytest.mark.slow
def test_each_worker_each_task_of_a_pool_and_each_group_of_ranks_is_a_run():
    """In one script, since starting one takes longer than they do. Each run is known by its number of steps."""
    text = """
def as_rank(rank):
    torch.distributed.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    train(10, torch.nn.parallel.DistributedDataParallel(layer()))
    from mfu_meter.core.process import open_cores
    os.write(1, b"%d %d\\n" % (rank, open_cores.newest_first()[0].port))  # at once, as the other rank may too
    torch.distributed.destroy_process_group()

def task(steps):
    train(steps)
    assert steps != 5

class Own(multiprocessing.get_context("fork").Process):
    def run(self):
        train(9)
        sys.exit(3)

if __name__ == "__main__":
    from concurrent.futures import ProcessPoolExecutor
    optimizer = torch.optim.SGD((model := layer()).parameters(), lr=0.01)
    for steps, method in enumerate(["fork", "spawn", "forkserver"], 2):
        assert in_worker(method, train, steps, model, optimizer) == 0
    fork = multiprocessing.get_context("fork")
    with fork.Pool(1) as pool:  # which ends by killing its worker
        pool.map_async(task, [5, 6], chunksize=1).wait()
    with ProcessPoolExecutor(1, fork) as pool:
        pool.submit(train, 7).result()
    if os.fork() == 0:
        train(8, model, optimizer)
        sys.exit()
    os.wait()
    torch.multiprocessing.start_processes(as_rank, nprocs=2, start_method="fork")
    (own := Own()).start()
    own.join()
    assert own.exitcode == 3 and "run" not in vars(own)
"""
    done = metered(text, "--port", port := free_port())
    assert runs() == [(steps, "failed" if steps in (5, 9) else "finished") for steps in range(2, 11)]
    ports = dict(map(str.split, done.stdout.splitlines()))
    assert ports["0"] == str(port) != ports["1"]  # though the parent has made an optimizer too
    assert "no step was found" not in done.stderr


def test_workers_that_load_or_only_infer_are_no_runs():
    done = metered("""
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        train(3)  # as a dataset of adversarial examples might
        from mfu_meter.core.process import open_cores
        return len(open_cores)

optimizer = torch.optim.SGD((model := layer()).parameters(), lr=0.01)
assert in_worker("fork", lambda: [model(rows()) for _ in range(3)]) == 0
for meters_in_worker in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
    assert not meters_in_worker
    train(1, model, optimizer)
""")
    assert (runs(), "mfu_meter: " in done.stderr) == ([(4, "finished")], False)


BY_HAND = """
torch.manual_seed(0)
def by_hand(steps, backward):
    model = layer()
    for _ in range(steps):
        gradient = backward(model(batch := rows()).sum(), model.weight, batch)
        with torch.no_grad():
            model.weight -= 0.01 * gradient
        model.zero_grad()
    print(model.weight.detach().sum().item().hex(), torch.rand(1).item(), flush=True)

def checks_first():
    (model := layer())(rows(16)).sum().backward()
    train(5, model)

layer()  # so the meter is imported once, before the forks
assert in_worker("fork", by_hand, 4, lambda loss, *inputs: torch.autograd.grad(loss, inputs)[0]) == 0
assert in_worker("fork", checks_first) == 0
assert in_worker("fork", lambda: [by_hand(steps, lambda loss, *_: loss.backward() or 0) for steps in (3, 4)]) == 0
by_hand(6, lambda loss, weight, batch: loss.backward() or weight.grad)
"""


def test_a_loop_with_no_optimizer_is_metered_from_its_first_step_and_is_unchanged():
    done = metered(BY_HAND)
    assert runs() == [(steps, "finished") for steps in (4, 5, 6, 3 + 4)]
    assert done.stdout == run_python("train.py").stdout and "no step was found" not in done.stderr


def test_folds_are_runs_and_the_clients_of_one_model_are_not():
    """So are children of `os.fork`, though Slurm's variables and the command are the same for all."""
    text = """
layer()  # so the meter is imported once, before the forks
for steps in (2, 3):
    if os.fork() == 0:
        os.environ["MFU_METER_RUN_DIR"] += f"/{steps}"
        from mfu_meter import attach
        with attach(model := layer()):
            train(steps, model)
        os._exit(0)
    os.wait()
for steps in (11, 12):
    train(steps)
shared = layer()
for _ in range(3):
    train(10)
"""
    metered(text, env={"SLURM_JOB_ID": "4711"})
    assert runs() == [(steps, "finished") for steps in (2, 3, 11, 12, 30)]


def test_start_up_is_served_until_a_worker_may_need_the_port():
    text = """
import urllib.request
def served():
    try:
        text = urllib.request.urlopen(f"http://127.0.0.1:{os.environ['MFU_METER_PORT']}/metrics").read().decode()
    except OSError:
        return print("nothing", flush=True)
    print(next(line for line in text.splitlines() if line.startswith("mfu_meter_steps_total")).split()[-1], flush=True)

model = layer()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
served()
in_worker("fork", lambda: (train(2), served()))
served()
train(3, model, optimizer)
served()
"""
    Path("train.py").write_text(SETUP + text)
    done = run_python(*RUN, "train.py", env={"MFU_METER_PORT": str(free_port())})
    assert done.stdout.split() == ["0.0", "2.0", "nothing", "3.0"]


def test_a_start_up_that_leads_to_no_run_leaves_nothing_pushed_or_written():
    """The script makes an optimizer and leaves the training to a worker, and then to a meter of its own."""
    text = """
from mfu_meter import attach
from tests.support.time import eventually
optimizer = torch.optim.SGD((model := layer()).parameters(), lr=0.01)
eventually(lambda: os.path.isdir("text") and os.listdir("text"))
if sys.argv[1] == "worker":
    in_worker("fork", train, 2)
else:
    with attach(model, optimizer):
        train(3, model, optimizer)
"""
    Path("train.py").write_text(SETUP + text)
    with serving(program("prometheus-pushgateway", "pushgateway"), "--persistence.file=") as url:
        for way in ("worker", "own"):
            run_python(*RUN, "--push-url", url, "--textfile-dir", "text", "train.py", way)
            (written,) = Path("text").iterdir()
            written.unlink()
        samples = samples_in(get(f"{url}/metrics"))
    assert sorted(each.value for each in samples if each.name == "mfu_meter_steps_total") == [2, 3]
