"""Both Trainers in bf16, with accumulation, evaluation and a checkpoint."""

import os
from unittest import mock

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader

from tests.gpu.comparison import REORDERED_SUMS, assert_counted
from tests.support import zoo

pytestmark = pytest.mark.filterwarnings("ignore")

BATCHES, ACCUMULATED = 16, 2  # first counts and samples may slow each of the first eight


@pytest.fixture(autouse=True)
def environment_restored():
    """Trainers keep their settings in environment variables."""
    with mock.patch.dict(os.environ):
        yield


def assert_booked(snapshot, device):
    assert (snapshot.optimizer_steps, snapshot.tokens) == (BATCHES // ACCUMULATED, BATCHES * zoo.T)
    assert snapshot.peak_source == ("datasheet" if device == "cuda" else "measured")
    assert min(snapshot.mfu, snapshot.seconds["eval"], snapshot.seconds["checkpoint"]) > 0


def test_lightning(device, compare):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from mfu_meter.lightning import MFUCallback
    from tests.support.lit import trainer

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.losses = zoo.GPT(), []

        def training_step(self, batch):
            loss = zoo.mean_square(self.model(batch))
            self.losses.append(loss.detach())
            return loss

        def validation_step(self, batch):
            self.model(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    def train(metered):
        callbacks, module = [MFUCallback()] if metered else [], Module()
        loaders = (DataLoader(zoo.ids(count * zoo.B), zoo.B) for count in (BATCHES, 2))
        trainer(
            *callbacks,
            accelerator=device,
            devices=1,
            precision="bf16-mixed",
            accumulate_grad_batches=ACCUMULATED,
            val_check_interval=BATCHES // 2,
            enable_checkpointing=True,
            default_root_dir=f"metered-{metered}",
            plugins=[LightningEnvironment()],  # or it would start MPI wherever mpi4py is installed
        ).fit(module, *loaders)
        return metered and callbacks[0].meter, module, module.losses

    snapshot = compare.runs(train, REORDERED_SUMS)
    assert_counted(snapshot, zoo.gpt_flops(), recomputed=zoo.LAYERS * zoo.ATTENTION // 2, steps=BATCHES)
    assert_booked(snapshot, device)


def test_hugging_face(device, compare):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from mfu_meter.huggingface import MFUTrainerCallback

    if device == "cuda" and torch.cuda.device_count() > 1:
        pytest.skip("the Trainer would use DataParallel; show it one GPU with CUDA_VISIBLE_DEVICES")

    def train(metered):
        callbacks, model = [MFUTrainerCallback()] if metered else [], zoo.build("llama").model
        data = [{"input_ids": ids, "labels": ids} for ids in zoo.ids(BATCHES * zoo.B)]
        arguments = transformers.TrainingArguments(
            f"metered-{metered}",
            use_cpu=device == "cpu",
            bf16=True,
            optim="sgd",  # Adam would magnify the rounding of gradients that are near zero
            learning_rate=0.1,
            num_train_epochs=1,
            per_device_train_batch_size=zoo.B,
            gradient_accumulation_steps=ACCUMULATED,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, None, data, data[: zoo.B], callbacks=callbacks)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return metered and callbacks[0].meter, model, losses

    snapshot, job = compare.runs(train, REORDERED_SUMS), zoo.build("llama")
    assert (snapshot.steps, snapshot.flops_exact, snapshot.errors) == (BATCHES, True, 0)
    assert snapshot.model_flops == approx(BATCHES * job.flops, rel=job.tolerance)
    assert_booked(snapshot, device)
