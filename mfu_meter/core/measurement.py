"""A live core's parts on the training thread, wired together: they start, stop and are read as one."""

from __future__ import annotations

import math
import socket
from threading import get_ident

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.base.text import as_text
from mfu_meter.core.batch_values import BatchValues
from mfu_meter.core.dropped_updates import DroppedUpdates
from mfu_meter.core.explainer import Explainer
from mfu_meter.core.graph_listener import GraphListener
from mfu_meter.core.loop_state import LoopState, open_loops
from mfu_meter.core.passes import Passes
from mfu_meter.core.pipelines import Pipelines
from mfu_meter.core.recorder import Recorder
from mfu_meter.core.rollouts.calls import Calls
from mfu_meter.core.rollouts.rollouts import Rollouts
from mfu_meter.core.torch_listener import TorchListener
from mfu_meter.flops.counting import cuda_graphs, kernels
from mfu_meter.flops.counting.count import GUESSED_ATTENTION
from mfu_meter.flops.estimating.estimators import Estimators
from mfu_meter.flops.formulas.pairs import FULL, MASKED
from mfu_meter.flops.meta_attention import fused_on_meta
from mfu_meter.flops.models import Models
from mfu_meter.goodput.forecast import Forecast, is_pause, pause_seconds, seconds_per_optimizer_step
from mfu_meter.goodput.run import Run
from mfu_meter.goodput.totals import Totals
from mfu_meter.hardware.peak import main_precision
from mfu_meter.hardware.sampler import Sampler
from mfu_meter.hardware.telemetry import LoopProgress
from mfu_meter.options import Options
from mfu_meter.snapshot import Details
from mfu_meter.timing.clocks import Time
from mfu_meter.timing.mark_log import MarkLog
from mfu_meter.timing.marks import Note
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.step import TRAIN
from mfu_meter.torch_glue import mode_stack

# How long the device may show no progress before it is taken to hang, when the job is ending. Schedulers
# commonly leave 30 s between their SIGTERM and their SIGKILL.
ENDING_PATIENCE_SECONDS = 4
_BATCHES_VARY = "padding or packing differs by batch, so masked attention is an average of sampled steps."


class Measurement:
    """From `start` to `stop`, torch is patched and the recorder takes steps. It can be read at any time."""

    def __init__(
        self,
        models: Models,
        options: Options,
        problems: Problems,
        time: Time,
        started: float,
        *,
        is_alone: bool,
    ) -> None:
        self.log = MarkLog(time, started, problems)
        values = self._batch_values = BatchValues(self._batches_varied)
        self.log.unpadded_share = lambda: values.padding.unpadded_share
        self.log.hides_samples = lambda: values.hides_samples
        self.estimators = Estimators(models, options, problems, time.monotonic, is_alone=is_alone)
        loop = self._loop = LoopState(thread=get_ident())
        self.explainer = Explainer(options.explain, models, self.estimators, self.log, loop, problems)
        self.recorder = Recorder(
            loop, self.log, models, self.estimators, self.explainer, values, options.flops_per_step, problems
        )
        self.recorder.on_checkup = self.look_for_libraries
        self._cleanup = Cleanup()
        passes = Passes(loop, models, problems, self._cleanup, self.look_for_libraries)
        calls = Calls(self.recorder, self.estimators, self.explainer)
        self.rollouts = Rollouts(self.recorder, calls, passes, options.no_grad, problems)
        self.pipelines = Pipelines(self.recorder, passes, self.estimators.records, problems, self._cleanup)
        self._dropped_updates = DroppedUpdates(lambda: self.log.mark(self.log.phase, Note.UPDATE_DROPPED))
        self._models = models
        self._options = options
        self._problems = problems
        self._time = time
        self._hostname = as_text(socket.gethostname())
        self._total_steps = options.total_steps
        self._steps_before: int | None = None  # as a Trainer has counted them
        self._steps_at_end: int | None = None  # likewise, with the updates that a gradient scaler dropped
        self._earlier_pauses = 0.0  # the seconds of those before the first step
        self._sampler: Sampler | None = None
        self.estimators.records.peaks.when_devices_set = self._follow_gpu

    def start(self) -> None:
        kernels.meters.use(self._cleanup, self)
        open_loops.use(self._cleanup, self._loop)
        self._cleanup.add(self.rollouts.generations.watching.run)
        TorchListener(self.recorder, self.rollouts.passes, self._dropped_updates, self._problems).listen(
            self._cleanup
        )
        with self._problems.guard("watching CUDA graphs"):
            settings = self._options.attention, self._models, self._problems
            cuda_graphs.watchers.use(self._cleanup, GraphListener(*settings, self.recorder, self.rollouts))
        self.explainer.start(self._cleanup)
        self.look_for_libraries()
        with self._problems.guard("counting between steps"):
            self.recorder.open_gap()

    def look_for_libraries(self) -> None:
        """A program may import them after its meter has opened."""
        self.rollouts.generations.watch()
        self.pipelines.watch_if_imported()

    def expect_steps(self, total: int, done: int | None) -> None:
        """A Trainer says -1 or infinity for a run without an end."""
        self._total_steps = self._options.total_steps or (int(total) if 0 < total < math.inf else None)
        self._steps_before = None if done is None else int(done) - self.log.read().sums.optimizer_steps
        self._steps_at_end = done if done is not None and 0 < total <= done else None

    def before_first_step(self) -> None:
        """Not at `start`, since a model may be built on the meta device and then moved."""
        with self._problems.guard("booking time"):
            self._earlier_pauses = pause_seconds(self.log.read())
        with self._problems.guard("fusing attention on the meta device"):
            if self._models.are_on_meta:
                fused_on_meta.use(self._cleanup, self._saw_mask_on_meta)

    def stop(self) -> None:
        """For any thread, and as often as need be."""
        # Run from the last to the first, and before the patches are undone.
        self._cleanup.add(mode_stack.remove_stopped)
        self._cleanup.add(self._stop_sampling)
        self._cleanup.add(self.log.stop)
        self._cleanup.add(self._batch_values.release)
        self._cleanup.add(self._dropped_updates.release)
        self._cleanup.add(self.rollouts.generations.generated.release)
        self._cleanup.add(self.explainer.stop)
        self._cleanup.add(self.recorder.counters.stop_all)
        self._cleanup.add(setattr, self._loop, "thread", None)
        try:
            if self._loop.thread is not None and self._loop.is_free():
                self.rollouts.calls.end_rollout()
                self.recorder.finish()
                self._loop.thread = None
                self._catch_up(ENDING_PATIENCE_SECONDS)
                self.explainer.catch_up()
        finally:
            self._cleanup.run()

    def disown(self) -> None:
        """In a forked child, which must touch neither the device nor a lock that a lost thread holds."""
        self._loop.thread = None
        self.log.reset_lock()
        self.explainer.disown()
        if self._sampler:
            self._sampler.disown()
        self.rollouts.passes.pause()
        self.recorder.counters.disown()

    def catch_up(self, patience_seconds: float = 0) -> bool:
        """False if the device has not got to the host's last mark. Only the training thread asks it."""
        return get_ident() != self._loop.thread or self._catch_up(patience_seconds)

    def details(self, run: Run) -> Details:
        """For any thread."""
        self.catch_up()
        reading, rank_info = self.estimators.with_estimates(self.log.read()), run.rank_info
        records, peaks, sums = self.estimators.records, self.estimators.records.peaks, reading.sums
        totals, sampler = run.totals(reading), self._sampler
        return Details(
            run=run.name,
            launch=rank_info.launch,
            rank=rank_info.rank,
            world_size=rank_info.world_size,
            hostname=self._hostname,
            reading=reading,
            totals=totals,
            history=run.history(reading),
            taken_at=self._time.wall(),
            last_step_at=self._on_wall(self._loop.last_step_at),
            last_checkpoint_at=self._on_wall(self.recorder.checkpoints.last_at),
            errors=self._problems.errors,
            device=peaks.device_info.name if peaks.device_info else None,
            gpu_uuid=peaks.device_info.uuid if peaks.device_info else "",
            peak_source=peaks.source,
            peaks_by_precision=peaks.by_precision,
            precision=self._options.precision or main_precision(reading.flops_by_precision),
            attention=self._options.attention,
            counted_steps=self.estimators.counted_steps,
            flops_are_given=records.flops_are_given,
            uncounted_ops=records.uncounted,
            doubts=records.doubts + records.caveats,
            counts=self.estimators.counts,
            error_flops=None if records.doubts or records.uncounted else self.estimators.error_flops,
            padding_share=self._batch_values.padding.share,
            masked_out_share=records.masked_out_share,
            memory_bandwidth=records.bandwidth and records.bandwidth.bytes_per_second,
            bandwidth_source=records.bandwidth.source if records.bandwidth else None,
            assumes_fusion=records.assumes_fusion,
            recomputes_only_attention=bool(sums.recomputed_flops)
            and not (sums.checkpointed_flops or records.repeats_forward),
            ops_per_step=self.explainer.ops_per_step,
            optimizer=self.explainer.optimizers.largest,
            profile=self.explainer.profile,
            modules=self.explainer.modules(reading.by_kind),
            sampled_steps=self.explainer.sampled_steps,
            meter_seconds=self.estimators.counting_seconds + self.explainer.seconds,
            forecast=self._forecast(reading, totals),
            telemetry=sampler.figures if sampler else None,
        )

    def _forecast(self, reading: Reading, totals: Totals) -> Forecast | None:
        if self._total_steps is None:
            return None
        before = self._steps_before
        done = totals.kept.optimizer_steps if before is None else before + reading.sums.optimizer_steps
        done = self._steps_at_end or done
        pace = seconds_per_optimizer_step(reading, self._loop.steps_per_update, self._earlier_pauses)
        return Forecast(self._total_steps, None if done is None else round(done), pace)

    def _follow_gpu(self) -> None:
        """After each count. With several devices, one's energy would be set against the tokens of all."""
        peaks = self.estimators.records.peaks
        uuid = peaks.device_info.uuid if peaks.device_info and not peaks.several_devices else ""
        if self._sampler and self._sampler.uuid != uuid:
            self._sampler.begin_stopping()
            self._sampler = None
        if self._sampler is None and uuid.startswith(("GPU-", "MIG-")) and self._loop.thread is not None:
            with self._problems.guard("starting to sample the GPU"):
                self._sampler = Sampler(uuid, self._work, self._time.monotonic, self._problems)

    def _work(self) -> LoopProgress:
        """For the sampler's thread."""
        reading = self.log.read()
        sums, training = reading.sums, reading.by_kind.get(TRAIN)
        return LoopProgress(
            tokens=sums.tokens or 0,
            generated_tokens=sums.generated_tokens or 0,
            has_begun=sums.calls > 0,
            trains=bool(training and training.steps),
            is_train_time=not is_pause(self._loop.phase),
        )

    def _stop_sampling(self) -> None:
        if self._sampler:
            self._sampler.stop()

    def _catch_up(self, patience_seconds: float) -> bool:
        loop, has_marked = self._loop, False
        open_step = loop.steps_begun if loop.in_step else None
        with self._problems.guard("reading a gradient scaler's flag"):
            self._dropped_updates.collect(open_step)  # it asks for the last, which the wait below then covers
        has_caught_up = self.log.catch_up(patience_seconds)
        with self._problems.guard("reading numbers off the device"):
            self._batch_values.collect()
            has_marked = self._dropped_updates.collect(open_step)
        # What has arrived from the device leaves one more mark.
        has_marked |= self.rollouts.collect_tokens()
        return self.log.catch_up(patience_seconds) if has_marked else has_caught_up

    def _batches_varied(self) -> None:
        if self._options.attention == MASKED:
            self.estimators.records.doubt(_BATCHES_VARY)

    def _saw_mask_on_meta(self) -> None:
        if self._options.attention != FULL:
            self.estimators.records.doubt(GUESSED_ATTENTION)

    def _on_wall(self, moment: float | None) -> float | None:
        # Against the wall clock as it is now, which is the one that Prometheus will subtract it from.
        return None if moment is None else self._time.wall() - (self._time.monotonic() - moment)
