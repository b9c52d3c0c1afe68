"""Pickles and checkpoints that release 0.1.0 made, with make_samples.py, still load and meter."""

import copy
import io
import json
import pickle
from pathlib import Path
from types import FunctionType, SimpleNamespace

import pytest
import torch
from pytest import approx

from mfu_meter import Meter
from mfu_meter.huggingface import MFUTrainerCallback
from mfu_meter.lightning import MFUCallback
from tests import test_huggingface as huggingface
from tests.support import lit
from tests.support.lin import LIN, Loop
from tests.support.programs import scrape

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES = Path(__file__).with_name("samples")
# A module that a pickle names can never be moved again.
PICKLED_MODULES = {
    "mfu_meter.huggingface",
    "mfu_meter.lightning",
    "mfu_meter.meter",
    "mfu_meter.options",
    "mfu_meter.adapters.start_time",
}


def fit_lightning(callback, in_each_step):
    lit.trainer(callback).fit(lit.Lit(in_each_step), lit.batches(4))


def fit_huggingface(callback, in_each_step):
    huggingface.train([callback], huggingface.Model(in_each_step), (16,) * 16)


# Each one's callback, a fit of 4 steps, and a step's rows and FLOPs.
TRAINERS = {
    "lightning": (MFUCallback, fit_lightning, 8, LIN),
    "huggingface": (MFUTrainerCallback, fit_huggingface, 4, 4 * 16 * huggingface.PER_TOKEN),
}


def loaded(name):
    return pickle.loads((SAMPLES / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("age", ["fresh", "used"])
@pytest.mark.parametrize("library", TRAINERS)
def test_a_pickled_callback_keeps_its_options_and_meters_a_fit(clock, warnings, library, age):
    kind, fit, rows, flops = TRAINERS[library]
    callback, scraped = loaded(f"{library}_{age}"), []
    assert (type(callback), callback.meter.snapshot().steps) == (kind, 0)

    def in_each_step(seconds):
        clock.sleep(seconds)
        scraped[:] = scrape(callback.meter.port)

    fit(callback, in_each_step)
    got = callback.meter.snapshot()
    assert (got.steps, got.model_flops, got.errors, warnings()) == (4, 4 * flops, 0, [])
    assert (got.run, got.samples) == ("pickled", 4 * rows / 2)  # two ranks share each batch
    assert (got.mfu, got.cost) == (approx(flops / 4e9), approx(4 * 7200 / 3600))
    (info,) = (sample.labels for sample in scraped if sample.name == "mfu_meter_info")
    assert (info["team"], info["precision"], info["attention"]) == ("nlp", "bf16", "causal")


@pytest.mark.parametrize("library", TRAINERS)
def test_a_subclass_may_keep_a_start_time_and_restore_its_own_state(clock, library):
    kind, fit, _, flops = TRAINERS[library]

    class Timing(kind):
        def __init__(self):
            super().__init__(peak_flops=1e9)
            self._start_time = clock.now

        def __setstate__(self, state):
            vars(self).update(state)

    fit(callback := copy.deepcopy(Timing()), clock.sleep)
    assert callback.meter.snapshot().model_flops == 4 * flops


def test_a_meter_inside_a_pickled_object_is_switched_off_and_lets_training_go_on(clock):
    holder = loaded("holder")
    with holder.meter as meter:
        Loop(clock).steps(meter, 2)
    assert (type(meter), holder.epoch, meter.snapshot().steps, meter.port) == (Meter, 3, 0, None)


def modules_named_by(value):
    named = set()

    class Listing(pickle.Pickler):
        def persistent_id(self, each):
            if isinstance(each, type | FunctionType):
                named.add(each.__module__)
            return (
                "model" if isinstance(each, torch.nn.Module) else None
            )  # which Lightning's `log` brings along

    Listing(io.BytesIO()).dump(value)
    return {module for module in named if module.split(".")[0] == "mfu_meter"}


@pytest.mark.parametrize("library", TRAINERS)
def test_a_new_pickle_names_only_modules_that_stay_where_they_are(library):
    kind, fit, *_ = TRAINERS[library]
    callback = kind(labels={"team": "nlp"}, peak_flops={"fp32": 1e9}, run_dir="run")
    named = modules_named_by(callback)
    fit(callback, lambda seconds: named.update(modules_named_by(callback)))
    named |= modules_named_by(callback)
    for enabled in (True, False):
        with Meter(enabled=enabled) as meter:
            named |= modules_named_by(SimpleNamespace(meter=meter))
    assert kind.__module__ in named
    assert named <= PICKLED_MODULES


def stored(library):
    return json.loads((SAMPLES / f"{library}_checkpoint.json").read_text())


def assert_is_resumed(callback):
    """Before the checkpoint and after it, one step was start-up and three were kept."""
    got = callback.meter.snapshot()
    assert (got.run, got.restarts, got.steps, got.errors) == ("pickled", 1, 4, 0)
    assert (got.seconds["startup"], got.seconds["step"]) == (1 + 1, 3 + 3)


def test_lightning_resumes_from_the_callback_state_of_a_released_checkpoint(clock):
    first = lit.trainer()
    first.fit(lit.Lit(), lit.batches(4))
    first.save_checkpoint("last.ckpt")
    torch.save({**torch.load("last.ckpt"), **stored("lightning")}, "last.ckpt")
    callback = MFUCallback(peak_flops=1e9)
    lit.trainer(callback, max_epochs=2).fit(lit.Lit(clock.sleep), lit.batches(4), ckpt_path="last.ckpt")
    assert_is_resumed(callback)


def test_the_hugging_face_trainer_resumes_from_the_state_of_a_released_checkpoint(clock):
    huggingface.train([], huggingface.Model(), (16,) * 16, save_strategy="epoch")
    path = Path("out/checkpoint-4/trainer_state.json")
    state = json.loads(path.read_text())
    state["stateful_callbacks"] |= stored("huggingface")["stateful_callbacks"]
    path.write_text(json.dumps(state))
    callback, model = MFUTrainerCallback(peak_flops=1e9), huggingface.Model(clock.sleep)
    huggingface.train([callback], model, (16,) * 16, resume=str(path.parent), num_train_epochs=2)
    assert_is_resumed(callback)
