"""The examples, the demo and the wheel, as a user runs them."""

import re
import shutil
import signal
import zipfile

import pytest
from pytest import approx

from mfu_meter.cli.arguments import read_job
from tests.support.programs import NOTHING, ROOT, TRAINERS, run_python, scrape, start_python, torchrun, value
from tests.support.time import eventually

EXAMPLES = ROOT / "examples"
# The examples' classifier on 256 rows. Its input needs no gradient.
STEP = 2 * 256 * (2 * 256 * 1024 + 3 * 1024 * 10)
AS_A_USER = {"MFU_METER_SUMMARY": "1", "MFU_METER_PORT": "0"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain_loop", "attach_hooks", "lightning_callback", "fabric_loop"])
def test_each_way_in_counts_the_same_work(name):
    done = run_python(
        EXAMPLES / f"{name}.py", env={**AS_A_USER, "MFU_METER_RUN_DIR": "run"}, imported=TRAINERS
    )
    job = read_job("run")
    assert (job.sums.steps, job.sums.model_flops, job.status) == (3 * 64, 3 * 64 * STEP, "finished")
    assert re.search(r"MFU [\d.]+% .*goodput [\d.]+%", done.stdout)


def test_the_tensorboard_example():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run_python(EXAMPLES / "log_to_tensorboard.py", env={**AS_A_USER, "MFU_METER_PEAK_FLOPS": "1e15"})
    logged = events.EventAccumulator("runs/tensorboard").Reload()
    mfu, teraflops, goodput = (
        logged.Scalars(f"meter/{name}") for name in ("mfu", "tflops_per_second", "goodput")
    )
    assert [each.step for each in mfu] == list(range(20, 201, 20)) and 0 < goodput[-1].value <= 1
    assert [each.value for each in mfu] == approx([each.value / 1000 for each in teraflops], rel=1e-5)


@pytest.mark.slow
def test_the_torchrun_example():
    torchrun(EXAMPLES / "torchrun_ddp.py", env={**AS_A_USER, "CUDA_VISIBLE_DEVICES": ""})
    assert read_job("runs/ddp").sums.model_flops == 3 * 64 * STEP


@pytest.mark.slow
def test_the_resume_example():
    run_python(EXAMPLES / "resume_after_crash.py", env=AS_A_USER, status=-signal.SIGKILL)
    assert "lost work" in run_python(EXAMPLES / "resume_after_crash.py", env=AS_A_USER).stdout
    assert read_job("runs/resume").totals.kept.flops == 400 * STEP


@pytest.fixture
def small():
    """A small stand-in for the model that an example would download."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"end": 0, "word": 1}, unk_token="word"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained("small")
    GPT2LMHeadModel(GPT2Config(vocab_size=2, n_embd=16, n_layer=1, n_head=2)).save_pretrained("small")
    return "small"


def test_the_generation_example(small):
    done = run_python(
        EXAMPLES / "batch_generation.py",
        small,
        env={**AS_A_USER, "MFU_METER_RUN_DIR": "run"},
        imported=TRAINERS,
    )
    job = read_job("run")
    assert (job.sums.steps, job.sums.generated_tokens, job.flops_exact) == (3, 3 * 8 * 48, True)
    assert "per million generated tokens" in " ".join(done.stdout.split())


@pytest.mark.slow
def test_the_grpo_example(small):
    done = run_python(EXAMPLES / "grpo.py", small, env=AS_A_USER, imported=TRAINERS)
    job = read_job("runs/grpo")
    assert (job.sums.steps, job.sums.samples) == (16, 64) and "prefill" in done.stdout


@pytest.mark.slow
def test_the_lora_example(small):
    done = run_python(EXAMPLES / "huggingface_lora.py", small, env=AS_A_USER, imported=TRAINERS)
    job = read_job("runs/lora")
    assert (job.sums.steps, job.sums.samples, job.flops_exact) == (30, 120, True)
    assert "'mfu'" in done.stdout


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_and_serves_live_metrics(tmp_path):
    shutil.copytree(ROOT / "mfu_meter", tmp_path / "source/mfu_meter")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source", imported=NOTHING)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        wheel.extractall("site")
        data = ("py.typed", "hardware/peaks.csv", "report/page.html", "report/refresh.js")
        assert {f"mfu_meter/{name}" for name in data} <= {*wheel.namelist()}
    for extra in ("lightning", "transformers"):  # as in the base install
        (tmp_path / "site" / f"{extra}.py").write_text("raise ModuleNotFoundError")

    environment = {**AS_A_USER, "PYTHONPATH": "site", "CUDA_VISIBLE_DEVICES": ""}
    with start_python(
        "-m", "mfu_meter", "demo", "--seconds", "10", "--run-dir", "run", env=environment, imported=NOTHING
    ) as demo:
        port = re.fullmatch(r"mfu_meter: step .* Live: http://127.0.0.1:(\d+)/\n", demo.stderr.readline())[1]
        eventually(lambda: value(scrape(port), "steps_total"))
        out, err = demo.communicate()
    job, spent = read_job("run"), read_job("run").totals.by_phase
    assert (demo.returncode, err, "measured here" in out) == (0, "", True)
    assert spent["eval"].seconds > 0 and job.totals.checkpoints > 0
    layers, width, length, tokens = 4, 192, 128, 8 * 128
    per_token = 6 * (12 * layers * width**2 + 256 * width) + 12 * layers * width * length
    assert job.sums.model_flops / job.sums.steps == approx(tokens * per_token)
