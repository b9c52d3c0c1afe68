"""An hour in the life of a small cluster. The tests' expected values are worked out from this page.

Unless a run says otherwise, its peak is 1e15 FLOP/s, its startup ends with a first step at 60 s, and its
steps take 5 s: 1 forward, 3 backward and 1 in the optimizer.
"""

import torch
from torch.utils.checkpoint import checkpoint

from tests.grafana.recording import END, SCRAPES, Recording
from tests.support import lin

OWNER = {"user": "u1", "team": "speech"}


def record(folder):
    recording = Recording()
    _straggler(recording)
    _resumed(recording, "resumed-scraped", "scraped", folder)
    _resumed(recording, "resumed-pushed", "pushed", folder)
    _relaunched(recording)
    _troubled(recording)
    _ended(recording)
    _slow(recording)
    _fast(recording)
    _recomputing(recording)
    with recording.process(run="never-stepped", start=1200) as never_stepped:
        never_stepped.sleep(60)
    return recording


def _straggler(recording):
    """Rank 2 waits 1.5 s for each batch and the others 0.5 s, so they wait 1 s for it in backward."""
    for rank in range(4):
        wait, gpu = 1.5 if rank == 2 else 0.5, f"GPU-{rank}"
        with recording.process(
            run="straggler", rank=rank, ranks=4, gpu=gpu, price_per_hour=2, labels=OWNER
        ) as process:
            process.sleep(55)
            process.train(END, wait=wait, backward=3.5 - wait, update=0.5, flops=2e15, tokens=10_000)
    # DCGM numbers the GPUs the other way round, and the fifth is another job's.
    for number, watts in enumerate((600, 600, 400, 600, 90)):
        labels = {"job": "dcgm", "UUID": f"GPU-{number}", "gpu": str(4 - number)}
        busy = number < 4
        for field, value in (
            ("DEV_POWER_USAGE", watts),
            ("DEV_GPU_UTIL", 96 * busy),
            ("PROF_PIPE_TENSOR_ACTIVE", busy / 2),
        ):
            recording.put(f"DCGM_FI_{field}", labels, range(SCRAPES), value)


def _resumed(recording, run, way, folder):
    """Four ranks at $3 save at 660 s for 30 s, and crash at 990 s. At 1200 s two come back elsewhere, at $6."""
    shared = {"run": run, "ways": [way], "run_dir": folder / run}
    states = []
    for rank in range(4):
        with recording.process(rank=rank, ranks=4, price_per_hour=3, **shared) as process:
            process.sleep(55)
            process.train(660, flops=1.5e15, tokens=1000)
            process.spend("checkpoint", 30)
            states.append(process.meter.state_dict())
            process.train(990, flops=1.5e15, tokens=1000)
    for rank in range(2):
        with recording.process(
            rank=rank, ranks=2, attempt=1, start=1200, price_per_hour=6, **shared
        ) as process:
            process.sleep(35)
            process.meter.load_state_dict(states[0])
            process.sleep(20)
            process.train(END, flops=1.5e15, tokens=1000)


def _relaunched(recording):
    """Two ranks finish at 600 s. At 900 s one rank starts anew under the same name, and at 2400 s it dies."""
    for rank in range(2):
        with recording.process(run="relaunched", rank=rank, ranks=2, ways=["pushed"]) as process:
            process.sleep(55)
            process.train(600, flops=1.6e15)
            process.finish()
    with recording.process(run="relaunched", attempt=1, start=900, ways=["pushed"]) as process:
        process.sleep(55)
        process.train(2400, flops=1.6e15)


def _troubled(recording):
    with recording.process(run="hung", labels=OWNER) as process:
        process.sleep(55)
        process.train(2400, flops=2.25e15)
        with process.meter.step(flops=2.25e15):
            process.sleep(END - 2400)
    with recording.process(run="evaluating") as process:
        process.sleep(55)
        process.train(2700, flops=2.5e15)
        with process.meter.phase("eval"):
            for _ in process.meter.batches(range((END - 2700) // 5)):
                process.sleep(5)
    with recording.process(run="no-peak", peak_flops={"fp8": 2e15}, strict=False) as process:
        process.meter.load_state_dict({"not": "the meter's"})  # one error
        process.sleep(55)
        process.train(END, flops=1e15, tokens=500)


def _ended(recording):
    for way in ("scraped", "pushed"):
        for outcome, flops in (("finished", 2.75e15), ("crashed", 1.75e15)):
            with recording.process(run=f"{outcome}-{way}", ways=[way], start=900, gpu="GPU-4") as process:
                process.sleep(55)
                process.train(1800, flops=flops, tokens=2000)
                if outcome == "finished":
                    process.finish()


def _slow(recording):
    """A step every two minutes, in fp8 at twice the 16-bit peak."""
    peaks = {"fp8": 2e15, "bf16": 1e15}
    for rank in range(2):
        with recording.process(run="slow", rank=rank, ranks=2, precision="fp8", peak_flops=peaks) as process:
            process.train(END, wait=12, forward=36, backward=60, update=12, flops=72e15, tokens=600_000)


def _fast(recording):
    """A step every 10 ms for the last three minutes, both scraped and pushed."""
    with recording.process(
        run="fast", start=END - 180, ways=["scraped", "pushed"], price_per_hour=20
    ) as process:
        while process.clock.now < END:
            process.spend("data_wait", 0.001)
            with process.meter.step(flops=1e12, tokens=64):
                process.sleep(0.009)


def _recomputing(recording):
    """Two checkpointed LINs in each second, really counted, against a peak of 1e6."""
    with recording.process(run="recomputing", start=END - 180, peak_flops=1e6) as process:
        twice = torch.nn.Sequential(process.model, torch.nn.Tanh(), process.model, torch.nn.Tanh())
        while process.clock.now < END:
            batch = lin.rows()
            with process.meter.step(batch):
                checkpoint(twice, batch, use_reentrant=False).sum().backward()
                process.sleep(1)
