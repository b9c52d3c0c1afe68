"""`mfu-meter run` on scripts that generate, gather rollouts or only infer, in real processes."""

from pathlib import Path

import pytest

from mfu_meter.cli.arguments import read_job
from tests.support.language import generation_flops
from tests.support.lin import FORWARD
from tests.support.programs import run_python

RUN = ("-m", "mfu_meter", "run", "--run-dir", "run", "--peak-flops", "1e12")
LAYER = "import torch\nmodel = torch.nn.Linear(64, 64, bias=False).eval()\nrows = torch.ones(8, 64)\n"
SIX_PASSES = "with torch.inference_mode():\n    for _ in range(6):\n        model(rows)\n"
GENERATE = """
from tests.support.language import decoder, ids
model = decoder()
for prompt in (4, 9, 6):
    model.generate(ids(2, prompt), max_new_tokens=12)
"""
INFERENCE = {
    "plain": LAYER + SIX_PASSES,
    "a second model, made later": LAYER + (SIX_PASSES + LAYER + SIX_PASSES).replace("6)", "3)"),
    "compiled": LAYER
    + "layer = model\nmodel = torch.compile(lambda x: layer(x), backend='eager')\n"
    + SIX_PASSES,
    "lightning": """
from tests.support.lit import Lit, batches, trainer
Lit.predict_step = lambda self, batch: self.layer(batch)
trainer().predict(Lit(), batches(6))
""",
    "hugging face": """
import torch, transformers
class Model(torch.nn.Linear):
    def forward(self, x):
        return {"logits": super().forward(x)}
settings = transformers.TrainingArguments("out", use_cpu=True, report_to="none")
transformers.Trainer(Model(64, 64), settings).predict([{"x": torch.ones(64)}] * 48)
""",
}


def metered(text, *flags):
    Path("job.py").write_text(text)
    return run_python(*RUN, *flags, "job.py", env={"MFU_METER_SUMMARY": "1"})


@pytest.mark.slow
@pytest.mark.parametrize("script", INFERENCE)
def test_inference(script):
    done = metered(INFERENCE[script], "--no-grad", "work")
    job = read_job("run")
    assert (job.sums.steps, job.sums.samples, job.sums.model_flops, job.flops_exact) == (
        6,
        48,
        6 * FORWARD,
        True,
    )
    assert (job.status, done.stdout.count("mfu_meter: "), "mfu_meter: " in done.stderr) == (
        "finished",
        1,
        False,
    )


def test_generation():
    done = metered(GENERATE, "--no-grad", "work")
    job = read_job("run")
    expected = sum(sum(generation_flops(2, prompt, 12)) for prompt in (4, 9, 6))
    assert (job.sums.steps, job.sums.generated_tokens) == (3, 72)
    assert job.sums.model_flops == pytest.approx(expected, rel=1e-3) and "decode" in done.stdout


def test_without_the_option_it_says_to_pass_it():
    done = metered(LAYER + SIX_PASSES)
    assert "--no-grad work" in done.stderr and "MFU" not in done.stdout


@pytest.mark.parametrize("flags", [(), ("--no-grad", "work")])
def test_an_on_policy_loop_whose_agent_has_no_forward(flags):
    text = """
import torch
class Agent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (torch.nn.Linear(64, 64, bias=False) for _ in range(2))
    def act(self, rows):
        return self.actor(rows) + self.critic(rows)
agent = Agent()
optimizer = torch.optim.SGD(agent.parameters(), 0)
for _ in range(3):
    with torch.no_grad():
        for _ in range(32):
            agent.act(torch.ones(8, 64))
    for _ in range(4):
        agent.act(torch.ones(64, 64)).sum().backward()
        optimizer.step()
"""
    done = metered(text, *flags)
    job = read_job("run")
    assert (job.sums.steps, job.sums.model_flops) == (12, 3 * 2 * (32 + 4 * 8 * 2) * FORWARD)
    assert job.totals.by_phase["eval"].seconds == 0 and "mfu_meter: " not in done.stderr
