"""`MFUCallback` in a real Trainer, on a fake clock. A step takes 1 s and the peak is ten LINs a second."""

import csv
import pickle
import time
from contextlib import suppress

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from pytest import approx

from mfu_meter.core.process import open_cores
from mfu_meter.lightning import MFUCallback
from tests.support.device import pretend_card
from tests.support.lin import LIN, layer
from tests.support.lit import Lit, batches, trainer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def callback(clock):
    return MFUCallback(peak_flops=10 * LIN)


def counts(callback):
    snapshot = callback.meter.snapshot()
    return snapshot.steps, snapshot.optimizer_steps, snapshot.samples, snapshot.model_flops


def test_validation_and_the_sanity_check_are_eval_and_add_no_flops(clock, callback):
    validation = batches(1, clock.sleep, 0.5)
    trainer(callback, max_epochs=2, val_check_interval=3).fit(Lit(clock.sleep), batches(6), validation)
    snapshot = callback.meter.snapshot()
    assert counts(callback) == (12, 12, 96, 12 * LIN)
    assert [snapshot.seconds[phase] for phase in ("step", "eval", "data_wait")] == [11, 5 * 5.5, 0]
    assert snapshot.mfu == approx(0.1)


def test_wall_time_starts_with_the_callback(clock, callback):
    clock.sleep(30)
    trainer(callback).fit(Lit(clock.sleep), batches(3))
    assert callback.meter.snapshot().seconds["startup"] == approx(31)


@pytest.mark.parametrize("order", [1, -1])
def test_other_callbacks_are_neither_step_nor_data_wait_in_any_order(clock, callback, order):
    class Sampling(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, *args):
            clock.sleep(0.125)

        def on_train_batch_end(self, trainer, module, outputs, batch, *args):
            self.on_train_batch_start(trainer, module, batch)

        def on_validation_end(self, *args):
            clock.sleep(2)

    module, loader = Lit(clock.sleep), batches(5, clock.sleep, 0.5)
    trainer(*[callback, Sampling()][::order], val_check_interval=3).fit(module, loader, batches(1))
    snapshot = callback.meter.snapshot()
    assert [snapshot.seconds[phase] for phase in ("data_wait", "other", "eval")] == [
        4 * 0.5,
        8 * 0.125,
        2 * 7,
    ]
    assert (snapshot.mfu, snapshot.compute_mfu, snapshot.model_flops) == approx((0.1 / 1.75, 0.1, 5 * LIN))


def test_each_micro_batch_is_a_step(clock, callback):
    trainer(callback, accumulate_grad_batches=4).fit(Lit(clock.sleep), batches(10))
    assert counts(callback) == (10, 3, 80, 10 * LIN)


def test_manual_optimization(clock, callback):
    class Manual(Lit):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if batch_idx % 2:
                self.optimizers().step()

    module = Manual(clock.sleep)
    module.automatic_optimization = False
    trainer(callback).fit(module, batches(6))
    assert counts(callback) == (6, 3, 48, 6 * LIN)


def test_checkpoint_writes_are_booked_as_such(clock, callback):
    class SlowToSave(Lit):
        def on_save_checkpoint(self, checkpoint):
            clock.sleep(4)

    saver = ModelCheckpoint(every_n_train_steps=2, save_top_k=-1)
    trainer(callback, saver, enable_checkpointing=True).fit(SlowToSave(clock.sleep), batches(6))
    assert callback.meter.snapshot().seconds["checkpoint"] == 3 * 4
    assert callback.meter.snapshot().mfu == approx(0.1)


def test_a_resume_restores_the_run_and_finds_its_ledger(clock, callback, tmp_path):
    class Crashing(Lit):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 7:
                raise OSError("pre-empted")

    saver = ModelCheckpoint(tmp_path, "at-{step}", every_n_train_steps=5)
    with pytest.raises(OSError, match="pre-empted"):
        trainer(callback, saver, enable_checkpointing=True).fit(Crashing(clock.sleep), batches(10))
    clock.sleep(100)
    resumed = MFUCallback()
    torch.load(path := tmp_path / "at-step=5.ckpt", weights_only=True)  # as newer releases can be told to
    trainer(resumed, max_steps=8).fit(Lit(clock.sleep), batches(10), ckpt_path=path)
    snapshot = resumed.meter.snapshot()
    assert (snapshot.run, snapshot.restarts) == (callback.meter.snapshot().run, 1)
    assert [snapshot.seconds[phase] for phase in ("step", "lost", "downtime")] == approx([4 + 2, 2, 100])
    assert [path.parent.name for path in tmp_path.glob("mfu_runs/*/ledger.json")] == [snapshot.run]


def test_a_checkpoint_from_before_the_meter_resumes_with_one_line(clock, callback, warnings):
    first = trainer()
    first.fit(Lit(), batches(2))
    first.save_checkpoint("plain.ckpt")
    trainer(callback, max_epochs=2).fit(Lit(clock.sleep), batches(2), ckpt_path="plain.ckpt")
    assert (counts(callback)[0], callback.meter.snapshot().restarts) == (2, 0)
    assert ["no meter state" in warning for warning in warnings()] == [True]


def test_a_checkpoint_saved_after_fit_carries_the_run(clock, callback):
    first = trainer(callback)
    first.fit(Lit(clock.sleep), batches(3))
    first.save_checkpoint("end.ckpt")
    resumed = MFUCallback()
    trainer(resumed, max_epochs=2).fit(Lit(clock.sleep), batches(3), ckpt_path="end.ckpt")
    assert resumed.meter.snapshot().seconds["step"] == 2 + 2


def test_each_fit_has_its_own_meter_and_nothing_stays_patched(clock):
    callback = MFUCallback(port=0)
    originals = CombinedLoader.__next__, lightning.Trainer.save_checkpoint
    trainer(callback).fit(Lit(clock.sleep), batches(3))
    first = callback.meter
    clock.sleep(50)
    trainer(callback).validate(Lit(clock.sleep), batches(1), verbose=False)
    assert callback.meter is first
    trainer(callback).fit(Lit(clock.sleep), batches(5))
    assert (first.snapshot().steps, callback.meter.snapshot().steps) == (3, 5)
    assert callback.meter.snapshot().wall_seconds == 5
    assert originals == (CombinedLoader.__next__, lightning.Trainer.save_checkpoint)


class Tunable(Lit):
    """It runs out of memory above 8 rows."""

    batch_size, lr = 8, 0.001

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(128, 64), batch_size=self.batch_size)

    def val_dataloader(self):
        return []

    def training_step(self, batch):
        if len(batch) > 8:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        return self.loss(batch)


def times(callback, *phases):
    return [callback.meter.snapshot().seconds[phase] for phase in phases]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("search", "seconds"),
    [
        (lambda tuner, module: tuner.scale_batch_size(module), 3 * 3),  # three steps each of 2, 4 and 8 rows
        (lambda tuner, module: tuner.lr_find(module, num_training=6, early_stop_threshold=None), 6),
    ],
)
def test_a_tuners_search_is_the_startup_of_the_fit_after_it(
    clock, callback, tmp_path, warnings, search, seconds
):
    fitter, module = trainer(callback, max_steps=5), Tunable(clock.sleep)
    search(Tuner(fitter), module)
    fitter.fit(module)
    assert times(callback, "startup", "step", "lost") == [seconds + 1, 4, 0]
    assert counts(callback) == (5, 5, 40, 5 * LIN) and callback.meter.snapshot().restarts == 0
    assert (len(list(tmp_path.glob("mfu_runs/*"))), warnings()) == (1, [])


@pytest.mark.slow
@pytest.mark.parametrize("crashes_first", [False, True])
@pytest.mark.parametrize(
    ("finder", "steps"),
    [
        (BatchSizeFinder, 3 * 3),
        (lambda: LearningRateFinder(num_training_steps=6, early_stop_threshold=None), 6),
    ],
)
def test_the_steps_of_a_search_inside_a_fit_are_lost(clock, finder, steps, crashes_first):
    class Crashing(lightning.Callback):
        def on_train_epoch_end(self, *args):
            raise OSError("pre-empted")

    if crashes_first:  # after 1 s of startup and 3 s of steps
        with pytest.raises(OSError, match="pre-empted"):
            trainer(MFUCallback(run="named"), Crashing()).fit(Lit(clock.sleep), batches(4))
    trainer(callback := MFUCallback(run="named"), finder(), max_steps=5).fit(Tunable(clock.sleep))
    assert times(callback, "startup", "step", "lost") == [1 + crashes_first, 5, steps - 1 + 3 * crashes_first]
    assert callback.meter.snapshot().restarts == crashes_first


def test_an_exception_in_a_counted_step_passes_through(clock, callback):
    error = KeyError("mine")

    class Failing(Lit):
        def training_step(self, batch):
            raise error

    with pytest.raises(KeyError) as caught:
        trainer(callback).fit(Failing(), batches(2))
    assert caught.value is error and torch._C._len_torch_dispatch_stack() == 0
    assert "failed after" in " ".join(callback.meter.report().split())


def test_a_skipped_batch_is_no_step(clock, callback):
    class Skipping(Lit):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    trainer(callback, max_epochs=2).fit(Skipping(clock.sleep), batches(5), batches(1))
    assert counts(callback) == (4, 4, 32, 4 * LIN)


def test_a_step_that_fetches_for_itself(clock, callback):
    class Fetching(Lit):
        def training_step(self, dataloader_iter):
            return sum(self.loss(next(dataloader_iter)[0]) for _ in range(2))

    trainer(callback).fit(Fetching(clock.sleep), batches(8, clock.sleep, 0.5))
    assert counts(callback) == (4, 4, 64, 8 * LIN)
    assert callback.meter.snapshot().seconds["data_wait"] == 6 * 0.5


def test_autocast_inside_a_32_bit_trainer_gets_the_bf16_peak(monkeypatch):
    class Autocast(Lit):
        def training_step(self, batch):
            with torch.autocast("cpu", torch.bfloat16):
                return self.loss(batch)

    pretend_card(monkeypatch, "NVIDIA H200")
    trainer(callback := MFUCallback(), precision=32).fit(Autocast(), batches(2))
    assert callback.meter.snapshot().peak_flops == approx(989.4e12)


def test_loggers_get_the_figures_at_their_own_interval(clock, callback, tmp_path):
    logger = CSVLogger(tmp_path)
    trainer(callback, logger=logger, log_every_n_steps=3, accumulate_grad_batches=2).fit(
        Lit(clock.sleep), batches(14)
    )
    with open(f"{logger.log_dir}/metrics.csv") as file:
        logged = [{name: float(figure) for name, figure in row.items()} for row in csv.DictReader(file)]
    steady = {"mfu": 0.1, "tflops_per_second": LIN / 1e12, "samples_per_second": 8}
    assert logged == [
        approx({**steady, "step": 2, "goodput": 5 / 6}),
        approx({**steady, "step": 5, "goodput": 11 / 12}),
    ]


def test_the_progress_bar_shows_mfu(clock, callback, capsys):
    trainer(callback, TQDMProgressBar(), enable_progress_bar=True).fit(Lit(clock.sleep), batches(4))
    assert "mfu=0.1" in capsys.readouterr().out


def test_it_pickles_before_during_and_after_a_fit(clock, callback):
    class Pickling(lightning.Callback):
        def on_train_batch_end(self, *args):
            pickle.dumps(callback)

    pickle.dumps(callback)
    trainer(callback, Pickling()).fit(Lit(), batches(2))
    copy = pickle.loads(pickle.dumps(callback))
    trainer(copy).fit(Lit(), batches(3))
    assert (counts(callback)[0], counts(copy)[0]) == (2, 3)


def test_the_older_package_name_works_too(clock, callback):
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = layer()

        def training_step(self, batch):
            return self.layer(batch.requires_grad_()).mean()

        configure_optimizers = Lit.configure_optimizers

    trainer(callback, kind=pytorch_lightning.Trainer).fit(Old(), batches(3, clock.sleep, 1))
    assert (counts(callback), callback.meter.snapshot().seconds["data_wait"]) == ((3, 3, 24, 3 * LIN), 2)


def test_training_is_bit_identical_and_a_meter_that_is_off_leaves_nothing(tmp_path):
    def weights(enabled):
        torch.manual_seed(0)
        trainer(MFUCallback(enabled=enabled)).fit(module := Lit(), batches(5))
        return module.layer.weight, torch.get_rng_state()

    unmetered = weights(False)
    assert not list(tmp_path.iterdir())
    assert all(map(torch.equal, weights(True), unmetered))


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_the_time_left_goes_by_lightnings_estimate_where_that_holds(clock, is_scheduled):
    from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback

    reports, callback = [], MFUCallback(peak_flops=1e9)
    reading = LambdaCallback(on_train_epoch_end=lambda *call: reports.append(callback.meter.report()))
    how = [GradientAccumulationScheduler({1: 2})] if is_scheduled else []
    settings = {"max_epochs": 3, "accumulate_grad_batches": 1 if is_scheduled else 2}
    trainer(callback, reading, *how, **settings).fit(Lit(clock.sleep), batches(8))
    first = " ".join(reports[0].split())
    if is_scheduled:
        assert "Left" not in first
    else:
        assert "Left about 16.0 s" in first and "4 of 12 optimizer steps" in first


def test_an_update_that_a_gradient_scaler_drops_is_not_left_to_do():
    from lightning.pytorch.plugins import MixedPrecision

    class Overflowing(Lit):
        def on_after_backward(self):
            if self.global_step == 2:
                next(self.parameters()).grad.fill_(float("inf"))

    scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1))
    trainer(callback := MFUCallback(peak_flops=1e9), plugins=scaling, max_steps=6).fit(
        Overflowing(), batches(8)
    )
    assert callback.meter.snapshot().optimizer_steps == 5 and "Left" not in callback.meter.report()


@pytest.mark.parametrize("nest", [list, lambda loaders: dict(zip("abc", loaders, strict=True))])
def test_the_samples_of_several_loaders_are_added_up(callback, nest):
    class Several(Lit):
        def training_step(self, batch):
            return sum(self.loss(each) for each in (batch.values() if type(batch) is dict else batch))

    trainer(callback).fit(Several(), nest([batches(5) for _ in range(3)]))
    snapshot = callback.meter.snapshot()
    assert (snapshot.steps, snapshot.samples, snapshot.model_flops) == (5, 15 * 8, 15 * LIN)


def test_a_teacher_that_a_callback_runs_before_each_step_is_counted(callback):
    class Teaching(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, *args):
            torch.no_grad()(module.layer)(batch)

    trainer(callback, Teaching()).fit(Lit(), batches(10))
    assert callback.meter.snapshot().model_flops == 10 * (LIN + LIN / 3)


def test_early_stopping_is_a_finish_though_steps_are_left(clock, callback):
    class Stopping(lightning.Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = trainer.global_step == 3

    trainer(callback, Stopping()).fit(Lit(clock.sleep), batches(100))
    assert (callback.meter.snapshot().steps, callback.meter._core.details().status) == (3, "finished")


def test_a_crash_before_the_first_checkpoint_is_a_restart_of_the_same_command(clock, monkeypatch):
    class Crashing(lightning.Callback):
        def on_train_batch_end(self, trainer, *args):
            assert trainer.global_step < 4

    def fit(*others, is_new_process):
        monkeypatch.setattr(open_cores, "has_had_a_run", not is_new_process)
        with suppress(AssertionError):
            trainer(callback := MFUCallback(peak_flops=1e9), *others).fit(Lit(clock.sleep), batches(10))
        clock.sleep(1)
        time.sleep(0.02)  # so that the ledgers' files differ in their times
        return callback.meter.snapshot()

    crashed, next_trial = fit(Crashing(), is_new_process=True), fit(Crashing(), is_new_process=False)
    retried, new = fit(is_new_process=True), fit(is_new_process=True)
    assert (retried.run, retried.restarts, retried.seconds["lost"]) == (next_trial.run, 1, 3)
    assert (len({crashed.run, next_trial.run, new.run}), next_trial.restarts, new.restarts) == (3, 0, 0)
