"""`mfu-meter run` on scripts that know nothing of the meter, in real processes."""

import signal
import textwrap
from pathlib import Path

import pytest

from mfu_meter.cli.arguments import read_job
from tests.support.lin import FORWARD, LIN
from tests.support.programs import NOTHING, run_python, start_python, torchrun

RUN = ("-m", "mfu_meter", "run", "--run-dir", "run", "--peak-flops", "1e12")
SETUP = """
import sys, time, torch
from torch.utils.data import DataLoader
model = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(torch.randn(48, 64), batch_size=8)
backward = torch.Tensor.backward
"""
LOOP = """
for batch in loader:
    backward(model(batch.requires_grad_()).sum())
    optimizer.step()
"""
FRAMEWORKS = {
    "fabric": SETUP
    + """
import lightning
fabric = lightning.Fabric(accelerator="cpu")
model, optimizer = fabric.setup(model, optimizer)
loader, backward = fabric.setup_dataloaders(loader), fabric.backward
"""
    + LOOP,
    "accelerate": SETUP
    + """
import accelerate
accelerator = accelerate.Accelerator(cpu=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
backward = accelerator.backward
"""
    + LOOP,
    "lightning": "from tests.support.lit import Lit, batches, trainer\ntrainer().fit(Lit(), batches(6))",
    "hugging face": SETUP
    + """
from transformers import Trainer, TrainingArguments
class Model(torch.nn.Sequential):
    def forward(self, x):
        return {"loss": super().forward(x.requires_grad_()).sum()}
settings = TrainingArguments("out", num_train_epochs=1, use_cpu=True, report_to="none", save_strategy="no")
Trainer(Model(*model), settings, train_dataset=[{"x": x} for x in loader.dataset]).train()
""",
}


def script(text):
    Path("train.py").write_text(text)
    return "train.py"


def metered(text, *arguments, **options):
    return run_python(*RUN, script(text), *arguments, env={"MFU_METER_SUMMARY": "1"}, **options)


def test_a_plain_loop_with_its_arguments_waits_saves_and_status():
    Path("sibling.py").write_text("import sys\nassert 'torch' not in sys.modules")
    text = f"""
import sibling
{SETUP}
teacher = torch.nn.Linear(64, 64).requires_grad_(False)
model.register_forward_pre_hook(lambda module, args: teacher(args[0].detach()) is None or None)
loader.collate_fn = lambda items: time.sleep(0.02) or torch.stack(items)
{LOOP}
torch.save(model.state_dict(), "weights.pt")
print(__name__, sys.argv)
sys.exit(7)
"""
    done = metered(text, "--port", "1", "--run", "-m", "--help", status=7, imported=NOTHING)
    job = read_job("run")
    assert "__main__ ['train.py', '--port', '1', '--run', '-m', '--help']" in done.stdout
    assert (job.sums.steps, job.sums.model_flops, job.status) == (6, 6 * (LIN + FORWARD), "failed")
    assert job.totals.by_phase["data_wait"].seconds >= 5 * 0.02 and job.totals.checkpoints == 1
    assert job.first.run.startswith("train-")


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_framework_is_metered_once(framework):
    done = metered(FRAMEWORKS[framework], imported=NOTHING)
    job = read_job("run")
    assert (job.sums.steps, job.sums.samples, job.sums.model_flops) == (6, 48, 6 * LIN)
    assert (job.status, job.totals.restarts, done.stdout.count("mfu_meter: ")) == ("finished", 0, 1)
    assert "mfu_meter: " not in done.stderr


@pytest.mark.parametrize(
    "compiling", ["model = torch.compile(model, backend=backend)", "model.compile(backend=backend)"]
)
def test_a_compiled_model_stays_compiled(compiling):
    text = f"""{SETUP}
class Model(torch.nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))
model = Model(*model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
graphs, calls = [], []
def backend(graph, inputs):
    graphs.append(graph)
    return lambda *args: calls.append(1) or graph(*args)
{compiling}
{LOOP}
assert (len(graphs), len(calls)) == (1, 6)
"""
    metered(text)
    job = read_job("run")
    assert (job.sums.steps, job.sums.model_flops, job.flops_exact) == (6, 6 * LIN, True)


@pytest.mark.parametrize("where", ["before the optimizer", "after it"])
def test_a_script_with_its_own_meter_is_not_metered_twice(where):
    own = "import mfu_meter\nmeter = mfu_meter.Meter(run='own')\n"
    loop = LOOP.replace("for batch in loader:\n", "for batch in loader:\n  with meter.step(batch):\n")
    done = metered((own + SETUP if where == "before the optimizer" else SETUP + own) + loop)
    job = read_job("run")
    assert (job.first.run, job.sums.model_flops, job.totals.restarts) == ("own", 6 * LIN, 0)
    assert (done.stdout.count("mfu_meter: "), "mfu_meter" in done.stderr) == (1, False)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("print('hello')", "no torch optimizer"),
        (SETUP + "model(torch.ones(2, 64))", "no backward pass or update"),
    ],
)
def test_without_a_step_it_says_so_and_why(text, why):
    (line,) = [line for line in metered(text).stderr.splitlines() if "mfu_meter: " in line]
    assert "no step was found" in line and why in line


def test_an_exception_is_the_scripts_own():
    assert metered("raise KeyError('mine')", status=1).stderr.endswith("KeyError: 'mine'\n")


@pytest.mark.parametrize(
    ("handler", "status"), [("signal.SIG_DFL", -signal.SIGTERM), ("lambda *_: sys.exit(42)", 42)]
)
def test_signals_reach_the_script(handler, status):
    text = f"import signal, sys, time\nsignal.signal(signal.SIGTERM, {handler})\nprint(flush=True)\ntime.sleep(300)"
    with start_python(*RUN, script(text)) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == status


@pytest.mark.slow
def test_under_torchrun():
    ddp = "torch.distributed.init_process_group('gloo')\nmodel = torch.nn.parallel.DistributedDataParallel(model)"
    torchrun(*RUN, script(SETUP + ddp + LOOP + "torch.distributed.destroy_process_group()"))
    job = read_job("run")
    assert (len(job.ranks), len({rank.run for rank in job.ranks}), job.sums.model_flops) == (2, 1, 12 * LIN)


@pytest.mark.slow
def test_the_ranks_that_lightning_starts_are_metered_too():
    metered(
        FRAMEWORKS["lightning"].replace("trainer()", "trainer(strategy='ddp', devices=2)"), imported=NOTHING
    )
    job = read_job("run")
    assert (len(job.ranks), job.sums.model_flops) == (2, 6 * LIN)


def test_the_script_is_main_to_the_end_and_may_train_in_a_thread():
    text = f"""{SETUP}
import atexit, os, pickle, threading
class Own: pass
atexit.register(lambda: print("pickled", len(pickle.dumps(Own())) > 0, os.path.isabs(__file__)))
def train():
    time.sleep(0.5)
{textwrap.indent(LOOP, "    ")}
threading.Thread(target=train).start()
"""
    assert "pickled True True" in metered(text).stdout
    assert read_job("run").sums.model_flops == 6 * LIN


def test_a_module_that_trains_many_models():
    script("for _ in range(20):" + textwrap.indent(SETUP + LOOP, "    "))
    run_python(*RUN, "-m", "train")
    assert read_job("run").sums.model_flops == 20 * 6 * LIN
