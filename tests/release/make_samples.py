"""How samples/ was made. It runs on release 0.1.0 (commit 985bb13) alone, and uses that checkout's test helpers:

    cd "$(mktemp -d)" && PYTHONPATH=RELEASE python CHECKOUT/tests/release/make_samples.py

Each Trainer takes 4 steps of 1 s on a fake clock, and then saves.
"""

import json
import pickle
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from mfu_meter import Meter
from mfu_meter.huggingface import MFUTrainerCallback
from mfu_meter.lightning import MFUCallback
from mfu_meter.timing import clocks
from tests import test_huggingface as huggingface
from tests.support import lit
from tests.support.lin import Loop
from tests.support.time import FakeTime

SAMPLES = Path(__file__).with_name("samples")
OPTIONS = {
    "run": "pickled",
    "port": 0,
    "labels": {"team": "nlp"},
    "peak_flops": {"fp32": 1e9, "bf16": 4e9},
    "precision": "bf16",
    "batch_replicas": 2,
    "attention": "causal",
    "price_per_hour": 7200,
    "summary": False,
    "strict": True,
}


def store(name, value):
    (SAMPLES / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))


def main():
    clock = FakeTime()
    clocks.system_time = clock.as_time

    with mock.patch.object(tempfile, "tempdir", "/no-such-folder"):  # the callback keeps a path in it
        callback = MFUCallback(**OPTIONS)
    store("lightning_fresh", callback)
    trainer = lit.trainer(callback, enable_checkpointing=True)
    trainer.fit(lit.Lit(clock.sleep), lit.batches(4))
    del callback.log, callback.log_dict  # Lightning sets these, and they would bring the whole model along
    store("lightning_used", callback)
    saved = torch.load(trainer.checkpoint_callback.best_model_path)["callbacks"]
    own = {key: state for key, state in saved.items() if not key.startswith("ModelCheckpoint")}
    (SAMPLES / "lightning_checkpoint.json").write_text(json.dumps({"callbacks": own}) + "\n")

    store("huggingface_fresh", callback := MFUTrainerCallback(**OPTIONS))
    huggingface.train([callback], huggingface.Model(clock.sleep), (16,) * 16, save_strategy="epoch")
    store("huggingface_used", callback)
    saved = json.loads(Path("out/checkpoint-4/trainer_state.json").read_text())["stateful_callbacks"]
    own = {key: state for key, state in saved.items() if key != "TrainerControl"}
    (SAMPLES / "huggingface_checkpoint.json").write_text(json.dumps({"stateful_callbacks": own}) + "\n")

    with Meter(**OPTIONS) as meter:
        Loop(clock).steps(meter, 4)
        store("holder", SimpleNamespace(meter=meter, epoch=3))


if __name__ == "__main__":
    main()
