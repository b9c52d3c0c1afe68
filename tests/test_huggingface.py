"""`MFUTrainerCallback` in a real Trainer, on a fake clock. A pass takes 1 s."""

import json
import pickle
import weakref

import pytest
import torch
from accelerate import Accelerator
from pytest import approx
from transformers import Trainer, TrainerCallback, TrainingArguments

from mfu_meter.adapters import huggingface_loop
from mfu_meter.huggingface import MFUTrainerCallback
from tests.support.lin import layer

pytestmark = pytest.mark.filterwarnings("ignore")

PER_TOKEN = 3 * 2 * 64 * 64  # one linear layer, forward and both gradients
BATCH = 4


class Model(torch.nn.Module):
    def __init__(self, sleep=None):
        super().__init__()
        self.embedding, self.layer, self.sleep = torch.nn.Embedding(10, 64), layer(), sleep

    def forward(self, input_ids, attention_mask=None, labels=None):
        if self.sleep:
            self.sleep(1)
        return {"loss": self.layer(self.embedding(input_ids)).pow(2).mean()}


def train(callbacks, model, lengths=(16,) * 48, collating=lambda: None, resume=None, **arguments):
    """Returns the Trainer, and the tokens of each batch that was made."""
    made = []

    def collate(items):
        collating()
        ids = torch.nn.utils.rnn.pad_sequence([item["input_ids"] for item in items], batch_first=True)
        made.append(ids.numel())
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids}

    data = [{"input_ids": torch.ones(length, dtype=torch.long)} for length in lengths]
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "num_train_epochs": 1}
    sizes = {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": BATCH}
    settings = TrainingArguments("out", use_cpu=True, **{**quiet, **sizes, **arguments})
    trainer = Trainer(model, settings, collate, data, data[: 2 * BATCH], callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume)
    return trainer, made


@pytest.fixture
def callback(clock):
    return MFUTrainerCallback(peak_flops=10 * BATCH * 16 * PER_TOKEN)


def test_accumulation_evaluation_saving_and_data_wait(clock, callback):
    class SlowDisk(Model):
        def state_dict(self, *args, **kwargs):
            clock.sleep(3)
            return super().state_dict(*args, **kwargs)

    every_two = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    train([callback], SlowDisk(clock.sleep), gradient_accumulation_steps=3, **every_two)
    snapshot = callback.meter.snapshot()
    assert (snapshot.steps, snapshot.optimizer_steps, snapshot.samples, snapshot.tokens) == (
        12,
        4,
        48,
        48 * 16,
    )
    assert snapshot.model_flops == 48 * 16 * PER_TOKEN
    assert [snapshot.seconds[phase] for phase in ("step", "eval", "checkpoint")] == [11, 2 * 2, 2 * 3]
    assert snapshot.mfu == approx(0.1)


def test_collating_is_data_wait(clock, callback):
    train([callback], Model(clock.sleep), collating=lambda: clock.sleep(0.5))
    # Accelerate reads one batch ahead, so two are made before the first step.
    assert callback.meter.snapshot().seconds["data_wait"] == (12 - 2) * 0.5


def test_dynamic_padding_is_counted_and_its_share_is_seen(clock, callback):
    _, made = train([callback], Model(clock.sleep), lengths=[4 + 7 * index % 60 for index in range(202)])
    snapshot = callback.meter.snapshot()
    assert (snapshot.tokens, snapshot.samples) == (sum(made), 202)
    assert snapshot.model_flops == approx(sum(made) * PER_TOKEN, rel=1e-9)
    assert "padding" in callback.meter.report()


def test_mfu_reaches_the_logs_and_the_history(clock, callback):
    seen = []

    class Earlier(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.append(logs["mfu"])

    trainer, _ = train([Earlier(), callback], Model(clock.sleep), logging_steps=4)
    assert seen == [entry["mfu"] for entry in trainer.state.log_history] == approx([0.1] * 4)
    assert trainer.state.log_history[0]["tokens_per_second"] == approx(BATCH * 16)
    assert not {"log", "training_step", "evaluate"} & set(vars(trainer))


@pytest.mark.parametrize("restores_callbacks", [False, True])
def test_resume_from_checkpoint(clock, callback, restores_callbacks):
    def crash_in_the_eighth(seconds, passes=[]):  # noqa: B006
        passes.append(clock.sleep(seconds))
        if len(passes) == 8:
            raise OSError("pre-empted")

    saving = {
        "save_strategy": "steps",
        "save_steps": 5,
        "restore_callback_states_from_checkpoint": restores_callbacks,
    }
    with pytest.raises(OSError, match="pre-empted"):
        train([callback], Model(crash_in_the_eighth), **saving)
    clock.sleep(100)
    train([resumed := MFUTrainerCallback()], Model(clock.sleep), resume=True, **saving)
    snapshot = resumed.meter.snapshot()
    assert (snapshot.run, snapshot.restarts, snapshot.steps) == (callback.meter.snapshot().run, 1, 7)
    assert [snapshot.seconds[phase] for phase in ("step", "lost", "downtime")] == approx([4 + 6, 2, 100])


def test_a_compiled_model_is_counted_exactly_and_trains_as_without_the_meter():
    def weights(enabled):
        torch.compiler.reset()
        torch.manual_seed(0)
        callback, model = MFUTrainerCallback(enabled=enabled), Model()
        train([callback], model, torch_compile=True, torch_compile_backend="aot_eager")
        return callback.meter.snapshot(), model.layer.weight

    snapshot, metered = weights(True)
    assert (snapshot.model_flops, snapshot.flops_exact) == (48 * 16 * PER_TOKEN, True)
    assert snapshot.seconds["compile"] > 0
    assert torch.equal(metered, weights(False)[1])


@pytest.mark.parametrize("order", [1, -1])
def test_other_callbacks_are_no_part_of_the_step_in_any_order(clock, callback, order):
    class Slow(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            clock.sleep(1)

    train([callback, Slow()][::order], Model(clock.sleep))
    assert (callback.meter.snapshot().mfu, callback.meter.snapshot().compute_mfu) == approx((0.05, 0.1))


def out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")


def is_closed_as_failed(callback):
    return (
        "failed after" in " ".join(callback.meter.report().split())
        and not torch._C._len_torch_dispatch_stack()
    )


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (TrainerCallback, "on_pre_optimizer_step"),
        (Accelerator, "clip_grad_norm_"),
        (torch.optim.SGD, "step"),
        (torch.nn.utils.rnn, "pad_sequence"),
        (Trainer, "prediction_step"),
        (Trainer, "save_model"),
    ],
)
def test_an_error_outside_the_training_step_closes_the_meter(callback, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: out_of_memory())
    with pytest.raises(torch.OutOfMemoryError):
        train(
            [callback],
            Model(),
            optim="sgd",
            max_grad_norm=1,
            max_steps=1,
            eval_strategy="epoch",
            save_strategy="epoch",
        )
    assert is_closed_as_failed(callback)


def test_an_error_that_a_callback_catches_leaves_the_meter_open(callback):
    class Catching(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            with pytest.raises(TypeError):
                huggingface_loop.calling_instance_of(Trainer).get_batch_samples()

    train([callback, Catching()], Model())
    assert callback.meter.snapshot().steps == 12 and not is_closed_as_failed(callback)


class Hungry(Model):
    """It runs out of memory above so many rows, once it has taken some steps with them."""

    def __init__(self, sleep, most_rows, after_steps=0):
        super().__init__(sleep)
        self.most_rows, self.after_steps, self.rows = most_rows, after_steps, []

    def forward(self, input_ids, attention_mask=None, labels=None):
        if len(input_ids) > self.most_rows and self.rows.count(len(input_ids)) == self.after_steps:
            out_of_memory()
        self.rows.append(len(input_ids))
        return super().forward(input_ids)


# Accelerate halves a batch, or in newer releases takes a tenth off. Both go from 2 rows to 1.
SEARCH = {"auto_find_batch_size": True, "max_steps": 8, "per_device_train_batch_size": 2}


def phases(callback):
    return [callback.meter.snapshot().seconds[phase] for phase in ("startup", "step", "lost", "downtime")]


@pytest.mark.slow
@pytest.mark.parametrize("run", [None, "named"])
@pytest.mark.parametrize(("after_steps", "seconds"), [(0, [1, 7, 0, 0]), (4, [1, 8, 3, 0])])
def test_auto_find_batch_size_is_one_run(clock, tmp_path, warnings, capfd, run, after_steps, seconds):
    callback = MFUTrainerCallback(run=run, peak_flops=1e9, summary=True)
    train([callback], Hungry(clock.sleep, 1, after_steps), **SEARCH)
    snapshot = callback.meter.snapshot()
    assert (phases(callback), snapshot.restarts, warnings()) == (seconds, 0, [])
    assert snapshot.goodput == approx(seconds[1] / (8 + after_steps))
    assert (snapshot.model_flops, snapshot.flops_exact) == ((2 * after_steps + 8) * 16 * PER_TOKEN, True)
    assert [json.loads(path.read_text())["finished"] for path in tmp_path.rglob("ledger.json*")] == [True]
    assert "failed" not in "".join(capfd.readouterr())


@pytest.mark.slow
def test_every_failed_try_is_lost(clock, callback):
    train([callback], model := Hungry(clock.sleep, 1, 2), **{**SEARCH, "per_device_train_batch_size": 4})
    assert model.rows in ([4, 4, 2, 2, *[1] * 8], [4, 4, 3, 3, 2, 2, *[1] * 8])
    assert phases(callback) == [1, 8, len(model.rows) - 8 - 1, 0]


@pytest.mark.slow
def test_a_try_that_fails_where_no_wrapper_sees_it_is_lost_too(clock, callback):
    class FailsOnce(TrainerCallback):
        def on_train_begin(self, args, state, *rest, **kwargs):
            if state.train_batch_size == 2:
                monkeypatch.setattr(
                    torch, "isinf", lambda loss: out_of_memory() if len(model.rows) == 4 else False
                )
            else:
                monkeypatch.undo()

    with pytest.MonkeyPatch.context() as monkeypatch:
        train([callback, FailsOnce()], model := Hungry(clock.sleep, 2), **SEARCH)
    # The step that failed is `other`.
    assert (phases(callback), callback.meter.snapshot().seconds["other"]) == ([1, 8, 2, 0], 1)


@pytest.mark.slow
def test_a_search_after_a_resume_keeps_the_checkpoints_steps(clock, callback):
    saving = {**SEARCH, "save_strategy": "steps", "save_steps": 3}
    train([callback], Model(clock.sleep), **{**saving, "max_steps": 3})
    train([resumed := MFUTrainerCallback()], Hungry(clock.sleep, 1, 4), resume=True, **saving)
    assert (phases(resumed), resumed.meter.snapshot().restarts) == ([2, 2 + 5, 3, 0], 1)


@pytest.mark.slow
@pytest.mark.parametrize("error", [out_of_memory, lambda seconds: 1 / 0])
def test_a_search_that_gives_up_is_a_failed_run(callback, error):
    with pytest.raises((RuntimeError, ZeroDivisionError)):
        train([callback], Model(error), **SEARCH)
    assert is_closed_as_failed(callback)


@pytest.mark.slow
def test_each_search_is_a_run_of_its_own_and_pickles_meanwhile(clock, callback):
    class Pickling(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            pickle.dumps(callback)

    trainer, _ = train([callback, Pickling()], Hungry(clock.sleep, 1, 4), **SEARCH)
    first = callback.meter
    trainer.train()
    assert callback.meter is not first and phases(callback) == [1, 7, 0, 0]


@pytest.mark.slow
def test_a_search_trains_as_without_the_meter_and_frees_a_failed_try():
    def weights(enabled):
        def keep(module, args, output):
            alive.append(sum(each() is not None for each in outputs))
            outputs.append(weakref.ref(output))
            if len(output) == 2:
                out_of_memory()

        torch.manual_seed(0)
        model, outputs, alive = Model(), [], []
        model.layer.register_forward_hook(keep)
        train([MFUTrainerCallback(enabled=enabled)], model, **SEARCH)
        assert alive[:2] == [0, 0]
        return model.layer.weight

    assert torch.equal(weights(True), weights(False))


def test_a_method_that_has_moved_costs_only_its_own_figures(clock, monkeypatch, warnings):
    monkeypatch.delattr(Trainer, "predict")
    callback = MFUTrainerCallback(strict=False)
    train([callback], Model(clock.sleep), save_strategy="epoch")
    assert callback.meter.snapshot().model_flops == 48 * 16 * PER_TOKEN
    assert callback.meter._core.details().totals.checkpoints == 1
    assert ["predict" in warning for warning in warnings()] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("resumes", [False, True])
def test_the_time_left_goes_by_the_trainers_own_steps(clock, callback, resumes):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 4

    settings = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
    if resumes:  # from a checkpoint without the meter's state
        train([], Model(), **settings)
    train([callback, Stop()], Model(clock.sleep), resume="out/checkpoint-1" if resumes else None, **settings)
    assert "Left about 4.0 s" in " ".join(callback.meter.report().split())
    assert "if the run is resumed; 4 of 6 optimizer steps" in " ".join(callback.meter.report().split())


def test_an_update_that_a_gradient_scaler_drops_is_not_left_to_do(callback, monkeypatch):
    from accelerate.optimizer import AcceleratedOptimizer

    # Accelerate makes no scaler on a CPU. One drops an update by not calling the optimizer, as this does.
    step, drops = AcceleratedOptimizer.step, iter([False, True])
    monkeypatch.setattr(AcceleratedOptimizer, "step", lambda self: next(drops, False) or step(self))
    train([callback], Model(), max_steps=6)
    assert callback.meter.snapshot().optimizer_steps == 5 and "Left" not in callback.meter.report()
