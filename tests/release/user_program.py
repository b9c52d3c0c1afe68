"""A user's program, written against release 0.1.0. It uses only what that release's README and docs name.

If it fails, the package has broken a promise: mend the package, and leave this file as it is. It runs in an empty
folder, and prints how each check went. Its clock is the real one, so times are only held against
each other, or against a sleep that they must contain.
"""

import contextlib
import http.server
import io
import json
import os
import runpy
import subprocess
import sys
import threading
import time
import traceback
import urllib.request
from importlib.metadata import entry_points
from math import isclose
from pathlib import Path

import lightning
import torch
import transformers
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families
from torch import nn
from torch.utils.data import DataLoader

import mfu_meter
from mfu_meter import Meter, Snapshot, attach, lookup_peak, register_op, trace_flops
from mfu_meter.huggingface import MFUTrainerCallback
from mfu_meter.lightning import MFUCallback

ROWS, TOKENS = 4, 4 * 16
FORWARD = 2 * TOKENS * 64 * 64  # one 64-to-64 layer, after an embedding
STEP = 3 * FORWARD  # with the gradients of its input and its weight
PEAK = 1e12
QUIET = {"port": None, "summary": False, "strict": True, "peak_flops": PEAK}
LOGGED = {"mfu", "tflops_per_second", "tokens_per_second", "goodput"}
PROCESS_PHASES = {"startup", "compile", "step", "data_wait", "eval", "checkpoint", "stall", "other"}
RUN_PHASES = PROCESS_PHASES | {"lost", "downtime"}
SNAPSHOT_FIELDS = """
    run rank steps optimizer_steps samples tokens model_flops recomputed_flops flops_by_precision flops_per_second
    tokens_per_second mfu compute_mfu bf16_mfu hfu recent_mfu goodput effective_mfu wall_seconds seconds restarts
    cost device peak_flops peak_source counted_steps flops_exact uncounted_ops errors
"""
REPORT_KEYS = """
    format version run status world_size device precision attention peak_flops peak_source steps samples tokens
    model_flops flops_exact uncounted_ops flops_per_second tokens_per_second mfu compute_mfu bf16_mfu hfu goodput
    effective_mfu wall_seconds seconds restarts device_hours cost cost_per_million_tokens cost_per_exaflop
    waterfall findings ranks
"""
# By kind and by the labels that they add to `run`, `rank` and the user's own.
SERIES = {
    ("counter", ""): """
        steps_total optimizer_steps_total samples_total tokens_total model_flops_total recomputed_flops_total
        timed_flops_total timed_recomputed_flops_total timed_seconds_total timed_step_seconds_total
        timed_capacity_flops_total timed_bf16_capacity_flops_total split_steps_total errors_total
    """,
    ("counter", "phase"): "phase_seconds_total",
    ("counter", "part"): "step_part_seconds_total",
    ("histogram", "le"): "step_duration_seconds_bucket",
    ("histogram", ""): "step_duration_seconds_count step_duration_seconds_sum",
    ("gauge", ""): """
        last_step_timestamp_seconds last_checkpoint_timestamp_seconds mfu_ratio flops_per_second
        peak_flops_per_second goodput_ratio effective_mfu_ratio restarts finished flops_exact
    """,
    ("gauge", "phase"): "run_seconds",
    ("gauge", "outcome"): "run_device_seconds run_cost",
    ("gauge", "device gpu_uuid hostname precision attention peak_source version"): "info",
}
SCRIPT = """
import sys, torch
model = torch.nn.Linear(64, 64, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for _ in range(int(sys.argv[1])):
    model(torch.ones(8, 64)).sum().backward()
    optimizer.step()
"""
CHECKS = []


def check(function):
    CHECKS.append(function)


def same(found, expected):
    assert found == expected, f"{found!r} is not {expected!r}"


def close(found, expected):
    assert isclose(found, expected, rel_tol=1e-6), f"{found!r} is not {expected!r}"


def has_all(found, expected):
    assert not (missing := set(expected) - set(found)), f"{missing} missing"


@contextlib.contextmanager
def raises(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"no {kind.__name__}")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(10, 64), nn.Linear(64, 64, bias=False)

    def forward(self, input_ids, labels=None):
        return {"loss": self.layer(self.embedding(input_ids)).mean()}


def loader(steps):
    return DataLoader(torch.ones(steps * ROWS, 16, dtype=torch.long), batch_size=ROWS)


def train(meter, steps, model=None, seconds=0, **given):
    """Updates at every second step."""
    model = model or Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for index, batch in enumerate(meter.batches(loader(steps))):
        with meter.step(batch, **given):
            model(batch)["loss"].backward()
            time.sleep(seconds)
            if index % 2:
                optimizer.step()
    return meter.snapshot()


def trained(steps=4, seconds=0, **options):
    with Meter(**{**QUIET, **options}) as meter:
        train(meter, steps, seconds=seconds)
    return meter.snapshot()


def command(*words, status=0):
    """What `python -m mfu_meter WORDS` prints. It runs here, to import torch only once."""
    sys.argv = ["mfu-meter", *words]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            runpy.run_module("mfu_meter", run_name="__main__")
        except SystemExit as end:
            same(end.code or 0, status)
        else:
            same(0, status)
    return out.getvalue()


def report(folder):
    return json.loads(command("report", folder, "--json"))


@contextlib.contextmanager
def gateway():
    """A stand-in for a Pushgateway: its URL, and the bodies that it was sent by path."""
    pushed = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            pushed[self.path] = self.rfile.read(int(self.headers["Content-Length"])).decode()
            self.send_response(200)
            self.end_headers()

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", pushed
        server.shutdown()


def values_in(text):
    return {s.name: s.value for family in text_string_to_metric_families(text) for s in family.samples}


@check
def snapshot():
    model = Model()
    with Meter(model, **QUIET, run="mine", price_per_hour=3600) as meter:
        same((len(meter.batches(loader(6))), meter.batches(loader(6)).batch_size), (6, ROWS))
        train(meter, 6, model)
        for name in ("eval", "checkpoint", "upload"):
            with meter.phase(name):
                time.sleep(0.01)
    got = meter.snapshot()
    assert isinstance(got, Snapshot)
    has_all(dir(got), SNAPSHOT_FIELDS.split())
    same((got.run, got.rank, got.steps, got.optimizer_steps), ("mine", 0, 6, 3))
    same((got.samples, got.tokens, got.model_flops), (6 * ROWS, 6 * TOKENS, 6 * STEP))
    same((got.recomputed_flops, got.flops_by_precision), (0, {"fp32": 6 * STEP}))
    same((got.restarts, got.errors, got.flops_exact, got.uncounted_ops), (0, 0, True, ()))
    same((got.device[:3], got.peak_source, meter.port), ("CPU", "user", None))
    close(got.peak_flops, PEAK)
    for ratio in (got.mfu, got.bf16_mfu, got.hfu):
        close(ratio, got.flops_per_second / PEAK)
    close(got.tokens_per_second / TOKENS, got.flops_per_second / STEP)
    assert got.compute_mfu > got.mfu and got.recent_mfu > 0 and 1 <= got.counted_steps < 6
    has_all(got.seconds, RUN_PHASES)
    assert min(got.seconds[name] for name in ("eval", "checkpoint", "upload")) >= 0.01
    assert got.seconds["data_wait"] > 0
    close(got.wall_seconds, sum(got.seconds.values()))
    close(got.goodput, got.seconds["step"] / got.wall_seconds)
    close(got.effective_mfu, 6 * STEP / PEAK / got.wall_seconds)
    close(got.cost, got.wall_seconds)
    assert "mine" in meter.report() and "6 steps" in meter.report()
    with raises(AttributeError):
        got.steps = 0


@check
def overrides_of_a_step():
    with Meter(**QUIET) as meter:
        got = train(meter, 2, samples=3, tokens=5, flops=7e6)
    same((got.samples, got.tokens, got.model_flops), (2 * 3, 2 * 5, 2 * 7e6))


@check
def options():
    same(trained(flops_per_step=1e6).model_flops, 4 * 1e6)
    same(trained(flops_per_step=lambda batch: 1e6 * len(batch)).model_flops, 4 * 1e6 * ROWS)
    same(trained(batch_replicas=2).tokens, 4 * TOKENS / 2)
    close(trained(peak_flops={"fp32": 1e12, "bf16": 4e12}).peak_flops, 1e12)
    close(trained(peak_flops={"fp32": 1e12, "bf16": 4e12}, precision="bf16").peak_flops, 4e12)
    same(trained(peak_flops="measure").peak_source, "measured")
    for summary in (True, False):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            trained(summary=summary)
        same("goodput" in out.getvalue(), summary)
    same(trained(flops_per_step=lambda batch: 1 / 0, strict=False).model_flops, 4 * STEP)
    with raises(ZeroDivisionError):
        trained(flops_per_step=lambda batch: 1 / 0, strict=True)
    with raises(TypeError):
        Meter(peak_flop=PEAK)
    with raises(ValueError):
        Meter(peak_flops=989)


@check
def causal_attention():
    query = torch.ones(1, 2, 16, 8, requires_grad=True)
    full = 3 * 2 * 2 * (2 * 16 * 16 * 8)  # three passes of two matmuls, for each of two heads
    for attention, flops in (("full", full), ("causal", full / 2)):
        with Meter(**QUIET, attention=attention) as meter, meter.step(query):
            nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()
        same(meter.snapshot().model_flops, flops)


@check
def variables():
    given = {"RUN": "named", "PEAK_FLOPS": "989 TFLOPS", "PORT": "none", "SUMMARY": "0"}
    os.environ.update({f"MFU_METER_{name}": text for name, text in given.items()})
    with Meter() as meter:
        got = train(meter, 2)
    same((got.run, meter.port, trained(run="argument").run), ("named", None, "argument"))
    close(got.peak_flops, 989e12)
    os.environ["MFU_METER_ENABLED"] = "0"
    same(trained(enabled=True).steps, 0)


@check
def switched_off():
    model, off = Model(), {"enabled": False, "run_dir": "run", "port": 0}
    for meter in (Meter(model, **off), attach(model, **off)):
        with meter, meter.phase("upload"):
            train(meter, 2, model)
            meter.load_state_dict(meter.state_dict())
        meter.close()
        same((meter.snapshot().steps, meter.snapshot().mfu, meter.port, meter.report()), (0, None, None, ""))
    same(os.listdir(), [])


@check
def series():
    with Meter(
        **{**QUIET, "port": 0}, host="127.0.0.1", run="mine", labels={"team": "nlp"}, price_per_hour=1
    ) as meter:
        train(meter, 6)
        with meter.phase("checkpoint"):
            pass
        with urllib.request.urlopen(f"http://127.0.0.1:{meter.port}/metrics", timeout=30) as response:
            text = response.read().decode()
    samples = [(family.type, s) for family in text_string_to_metric_families(text) for s in family.samples]
    found = {s.name: (kind, set(s.labels)) for kind, s in samples}
    for (kind, labels), names in SERIES.items():
        for name in names.split():
            same(found[f"mfu_meter_{name}"], (kind, {"run", "rank", "team", *labels.split()}))
    same({(s.labels["run"], s.labels["rank"], s.labels["team"]) for _, s in samples}, {("mine", "0", "nlp")})
    for name, label, expected in (
        ("phase_seconds_total", "phase", PROCESS_PHASES),
        ("run_seconds", "phase", RUN_PHASES),
        ("step_part_seconds_total", "part", {"forward", "backward", "optimizer"}),
        ("run_cost", "outcome", {"kept", "wasted"}),
        ("step_duration_seconds_bucket", "le", {"0.001", "0.0025", "600.0", "+Inf"}),
        ("info", "precision", {"fp32"}),
    ):
        has_all([s.labels[label] for _, s in samples if s.name == f"mfu_meter_{name}"], expected)
    values = values_in(text)
    counts = [values[f"mfu_meter_{name}_total"] for name in ("steps", "samples", "tokens", "model_flops")]
    same(counts, [6, 6 * ROWS, 6 * TOKENS, 6 * STEP])
    close(values["mfu_meter_timed_capacity_flops_total"], PEAK * values["mfu_meter_timed_seconds_total"])


@check
def other_ways_out():
    registry, folders = CollectorRegistry(), {"textfile_dir": "text", "discovery_dir": "targets"}
    with (
        gateway() as (url, pushed),
        Meter(**{**QUIET, "port": 0}, **folders, run="mine", registry=registry, push_url=url) as meter,
    ):
        train(meter, 2)
        same(registry.get_sample_value("mfu_meter_steps_total", {"run": "mine", "rank": "0"}), 2)
        deadline = time.monotonic() + 30
        while not (targets := list(Path("targets").glob("*.json"))) and time.monotonic() < deadline:
            time.sleep(0.01)
        same(json.loads(targets[0].read_text())[0]["targets"], [f"127.0.0.1:{meter.port}"])
    ((path, body),), (textfile,) = pushed.items(), Path("text").glob("*.prom")
    assert path.startswith("/metrics/job/mfu_meter/") and "/run" in path and "/rank/0" in path, path
    for values in map(values_in, (body, textfile.read_text())):
        same((values["mfu_meter_model_flops_total"], values["mfu_meter_finished"]), (2 * STEP, 1))
    same(os.listdir("targets"), [])


@check
def restart():
    with raises(MemoryError), Meter(**QUIET, run_dir="run") as first:
        train(first, 4)
        with first.phase("checkpoint"):
            torch.save({"meter": first.state_dict()}, "checkpoint.pt")
        train(first, 2, seconds=0.01)
        raise MemoryError
    same(report("run")["status"], "failed")
    second = Meter(**QUIET, run_dir="run")
    second.load_state_dict(torch.load("checkpoint.pt")["meter"])
    train(second, 3)
    second.close()
    got = second.snapshot()
    same((got.run, got.restarts, got.steps), (first.snapshot().run, 1, 3))
    assert got.seconds["lost"] >= 2 * 0.01 and got.seconds["downtime"] > 0
    close(got.effective_mfu, (4 + 3) * STEP / PEAK / got.wall_seconds)
    assert Path("run/ledger.json").exists() and list(Path("run/ranks").glob("*-0.json"))


@check
def attached():
    student, teacher = Model(), Model()
    optimizers = [torch.optim.SGD(part.parameters(), lr=0) for part in student.children()]
    meter = attach([student, teacher], optimizers, **QUIET)
    for batch in loader(4):
        with torch.no_grad():
            teacher(batch)
        student(batch)["loss"].backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.save(student.state_dict(), "checkpoint.pt")
    student.eval()(batch)
    meter.close()
    got = meter.snapshot()
    assert isinstance(meter, Meter)
    same((got.steps, got.optimizer_steps, got.tokens), (4, 4, 4 * TOKENS))
    same(got.model_flops, 4 * (STEP + FORWARD))
    assert got.seconds["checkpoint"] > 0 and got.seconds["eval"] > 0


@check
def lightning_callback():
    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    def fit(epochs, checkpoint=None, **options):
        callback = MFUCallback(**QUIET, **options)
        settings = {"accelerator": "cpu", "default_root_dir": "out", "log_every_n_steps": 1}
        logger = lightning.pytorch.loggers.CSVLogger("out")
        trainer = lightning.Trainer(callbacks=[callback], logger=logger, max_epochs=epochs, **settings)
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.fit(Lit(), loader(6), ckpt_path=checkpoint)
        return callback.meter.snapshot(), trainer

    got, trainer = fit(1)
    same((got.steps, got.tokens, got.model_flops), (6, 6 * TOKENS, 6 * STEP))
    has_all(Path(trainer.logger.log_dir, "metrics.csv").read_text().split()[0].split(","), LOGGED)
    has_all(trainer.progress_bar_metrics, ["mfu"])
    same((os.listdir("out/mfu_runs"), report("out")["model_flops"]), ([got.run], 6 * STEP))
    resumed, _ = fit(2, trainer.checkpoint_callback.best_model_path)
    same((resumed.run, resumed.restarts, resumed.steps), (got.run, 1, 6))
    same(fit(1, enabled=False)[0].steps, 0)


@check
def trainer_callback():
    def fit(checkpoint=None, **options):
        callback = MFUTrainerCallback(**QUIET, **options)
        settings = {"use_cpu": True, "report_to": "none", "logging_steps": 6, "save_steps": 4, "max_steps": 6}
        arguments = transformers.TrainingArguments("out", per_device_train_batch_size=ROWS, **settings)
        data = [{"input_ids": row} for row in loader(6).dataset]
        trainer = transformers.Trainer(Model(), arguments, train_dataset=data, callbacks=[callback])
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.train(resume_from_checkpoint=checkpoint)
        return callback.meter.snapshot(), trainer

    got, trainer = fit()
    same((got.steps, got.tokens, got.model_flops), (6, 6 * TOKENS, 6 * STEP))
    has_all(trainer.state.log_history[0], LOGGED)
    same((os.listdir("out/mfu_runs"), report("out")["model_flops"]), ([got.run], 6 * STEP))
    resumed, _ = fit("out/checkpoint-4")
    same((resumed.run, resumed.restarts, resumed.steps), (got.run, 1, 6 - 4))
    same(fit(enabled=False)[0].steps, 0)


@check
def registered_ops():
    @torch.library.custom_op("user::linear", mutates_args=())
    def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x @ weight

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient.clone(), None

    def flops(args, kwargs, result):
        return 2 * result.numel() * args[0].shape[-1]

    def counted(work):
        x, weight = torch.ones(TOKENS, 64, requires_grad=True), torch.ones(64, 64)
        with Meter(**QUIET) as meter, meter.step(x):
            work(x, weight)
        return meter.snapshot()

    same(counted(linear).uncounted_ops, ("user::linear",))
    register_op("user::linear", flops)
    same((counted(linear).model_flops, counted(linear).flops_exact), (FORWARD, True))
    for backward, passes in ((2, 1 + 2), (flops, 1 + 1)):
        register_op(Kernel, flops, backward=backward)
        same(counted(lambda *inputs: Kernel.apply(*inputs).sum().backward()).model_flops, passes * FORWARD)


@check
def traced():
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    trace, layer = trace_flops(model, torch.ones(8, 64)), 2 * 8 * 64 * 256
    same((trace.forward, trace.training, trace.uncounted_ops), (2 * layer, (2 + 3) * layer, ()))
    same((trace.by_module["0"].training, trace.by_module["2"].training), (2 * layer, 3 * layer))
    same(
        [row.split()[-1] for row in trace.table(depth=3).splitlines()], ["share", "100.0%", "40.0%", "60.0%"]
    )
    with raises(RuntimeError):
        trace_flops(model, torch.ones(8, 63))


@check
def peaks():
    same((lookup_peak("NVIDIA H200", "bf16"), lookup_peak("Abacus", "bf16")), (989.4e12, None))
    close(lookup_peak("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", sm_count=14), 312e12 * 14 / 108)
    assert "989.4" in command("peaks", "h200") and "A100" in command("peaks", "--all") and command("peaks")
    assert "fp32" in command("calibrate", "--device", "cpu", "--seconds", "0.01")


@check
def report_command():
    trained(6, run="mine", run_dir="run", price_per_hour=3600)
    got = report("run")
    has_all(got, REPORT_KEYS.split())
    same(
        (got["format"], got["version"], got["run"], got["status"]),
        ("mfu_meter.report", 1, "mine", "finished"),
    )
    same((got["steps"], got["tokens"], got["model_flops"]), (6, 6 * TOKENS, 6 * STEP))
    close(got["cost_per_million_tokens"], got["wall_seconds"] / (6 * TOKENS) * 1e6)
    close(sum(part["share"] for part in got["waterfall"]), 1)
    has_all(got["waterfall"][0], ["cause", "share", "seconds", "device_hours", "cost"])
    has_all(got["ranks"][0], ["hostname", *SNAPSHOT_FIELDS.split()])
    assert "goodput" in command("report", "run", "--json", "run.json", "--html", "run.html")
    same(json.loads(Path("run.json").read_text()), got)
    page = command("report", "run", "--html")
    assert "mine" in page and "<script" not in page and page == Path("run.html").read_text()
    command("report", "nowhere", status=2)


@check
def compare_command():
    trained(12, 0.02, run_dir="a", flops_per_step=1e9)
    trained(12, 0.02, run_dir="b", flops_per_step=1e6)
    command("compare", "b", "a")
    command("compare", "a", "b", "--max-mfu-drop", "100%")
    command("compare", "a", "b", status=1)


@check
def plan_command():
    h100 = ("--device", "H100 SXM", "--precision", "bf16", "--mfu", "75%")
    out = command("plan", "--flops", "3.6e20", *h100, "--price-per-hour", "2.69")
    hours = 3.6e20 / (0.75 * 989.4e12) / 3600
    assert f"{hours:.1f}" in out and f"${2.69 * hours:.2f}" in out, out
    out = command("plan", "--params", "7B", "--tokens", "1.5T", *h100, "--count", "512", "--goodput", "90%")
    assert f"{6 * 7e9 * 1.5e12 / (512 * 0.75 * 0.9 * 989.4e12) / 3600:.1f}" in out, out
    trained(run_dir="run")
    out = command("plan", "run", "--tokens", "10000T", *h100, "--goodput", "100%")
    assert f"{1e16 * STEP / TOKENS / (0.75 * 989.4e12) / 3600:.1f}" in out, out


@check
def demo_command():
    out = command(
        "demo", "--seconds", "0.1", "--port", "none", "--run-dir", "run", "--price-per-hour", "2.69"
    )
    assert "goodput" in out and report("run")["cost"] > 0


@check
def installed_command():
    (script,) = entry_points(group="console_scripts", name="mfu-meter")
    assert callable(script.load())
    assert mfu_meter.__version__ in command("--version")


@check
def run_command():
    Path("train.py").write_text(SCRIPT)
    with gateway() as (url, pushed):
        flags = f"""
            --run-dir run --run mine --port 0 --host 127.0.0.1 --labels team=nlp --price-per-hour 2.69
            --peak-flops 1e12 --precision bf16 --flops-per-step 1e6 --batch-replicas 2 --attention causal
            --push-url {url} --textfile-dir text --discovery-dir targets
        """
        meter_run = [sys.executable, "-m", "mfu_meter", "run", *flags.split(), "-m", "train", "5"]
        subprocess.run(meter_run, check=True, stdout=subprocess.DEVNULL)
    got = report("run")
    same(
        (got["run"], got["status"], got["precision"], got["attention"]),
        ("mine", "finished", "bf16", "causal"),
    )
    same((got["steps"], got["samples"], got["model_flops"]), (5, 5 * 8 / 2, 5 * 1e6))
    close(got["peak_flops"], 1e12)
    close(got["cost"], 2.69 * got["device_hours"])
    assert ['team="nlp"' in body for body in pushed.values()] == [True]
    assert os.listdir("text") and Path("targets").is_dir()


def main():
    print("package:", Path(mfu_meter.__file__).parent)
    home, failed = Path.cwd(), False
    for function in CHECKS:
        for name in [name for name in os.environ if name.startswith("MFU_METER_")]:
            del os.environ[name]
        (home / function.__name__).mkdir()
        os.chdir(home / function.__name__)
        try:
            function()
            print("passed:", function.__name__)
        except Exception:
            failed = True
            print("FAILED:", function.__name__, traceback.format_exc())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
