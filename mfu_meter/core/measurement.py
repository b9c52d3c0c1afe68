"""A core's parts on the training thread, wired together: they start, stop and are read as one."""

import math
import socket
from dataclasses import replace
from threading import get_ident

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.base.text import as_text
from mfu_meter.core.exit_status import in_signal_handler
from mfu_meter.core.garbage import time_collections
from mfu_meter.core.graph_listener import GraphListener
from mfu_meter.core.hang_watch import HangWatch
from mfu_meter.core.loop_state import open_loops
from mfu_meter.core.passes import Passes
from mfu_meter.core.pipelines import Pipelines
from mfu_meter.core.recorder import Recorder
from mfu_meter.core.rollouts.rollouts import Rollouts
from mfu_meter.core.torch_listener import TorchListener
from mfu_meter.flops.counting import cuda_graphs, kernels
from mfu_meter.flops.counting.count import GUESSED_ATTENTION
from mfu_meter.flops.formulas.pairs import FULL
from mfu_meter.flops.meta_attention import fused_on_meta
from mfu_meter.flops.models import Models
from mfu_meter.goodput.forecast import Forecast, is_pause, pause_seconds, seconds_per_optimizer_step
from mfu_meter.goodput.run import Run
from mfu_meter.goodput.totals import Totals
from mfu_meter.hardware.peak import main_precision
from mfu_meter.hardware.sampler import Sampler
from mfu_meter.hardware.telemetry import LoopProgress, shows_unseen_work
from mfu_meter.options import Options
from mfu_meter.snapshot import Details
from mfu_meter.timing.clocks import Time
from mfu_meter.timing.mark_log import MarkLog
from mfu_meter.timing.phases import COMPILE
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.step import TRAIN
from mfu_meter.torch_glue import mode_stack

# How long the device may show no progress before it is taken to hang, when the job is ending. Schedulers
# commonly leave 30 s between their SIGTERM and their SIGKILL.
ENDING_PATIENCE_SECONDS = 4
_PATIENCE_STEPS = 3  # or this many of its steps, if no signal says to hurry
_EARLIER_DROPS = 0.001  # the share of earlier attempts' updates that a scaler dropped; it tries one in 2,000


class Measurement:
    """From `start` to `stop`, torch is patched and the recorder takes steps. It can be read at any time."""

    def __init__(
        self, run: Run, models: Models, options: Options, problems: Problems, time: Time, started: float
    ) -> None:
        self._run, self._models, self.options, self._problems, self._time = (
            run,
            models,
            options,
            problems,
            time,
        )
        self._log, self._cleanup = MarkLog(time, started, problems), Cleanup()
        recorder = self.recorder = Recorder(self._log, models, options, problems)
        self._loop, self._records = recorder.loop, recorder.records
        passes = Passes(self._loop, models, problems, self._cleanup, self.look_for_libraries)
        self.rollouts = Rollouts(recorder, passes, options.no_grad, problems)
        self._pipelines = Pipelines(recorder, self.rollouts, problems, self._cleanup)
        self.torch = TorchListener(recorder, passes, problems)
        self.hangs = HangWatch(recorder, passes, run, options.hang_seconds, time)
        self.hangs.has_taken_all_steps = lambda: self.has_reached_total(self.details())
        self.framework: str | None = None  # which a callback sets
        self._weight_bytes: int | None = None
        self._hostname = as_text(socket.gethostname())
        self._total_steps = options.total_steps
        self._steps_before: int | None = None  # as a Trainer has counted them
        self._steps_at_end: int | None = None  # likewise, with the updates that a gradient scaler dropped
        self._earlier_pauses = 0.0  # the seconds of those before the first step
        self._sampler: Sampler | None = None
        self._doubts_count = False  # the sampler's thread writes it
        self._counted_again_at: int | None = None
        self._records.peaks.when_devices_set = self._follow_gpu
        self._records.is_alone = run.rank_info.world_size == 1

    def start(self) -> None:
        until = self._cleanup
        kernels.meters.use(until, self)
        open_loops.use(until, self._loop)
        until.add(self.rollouts.generations.watching.run)
        self.torch.listen(until)
        with self._problems.guard("watching CUDA graphs"):
            cuda_graphs.watchers.use(until, GraphListener(self.recorder, self.rollouts, self._problems))
        self.recorder.explainer.start(until)
        self._problems.attempt("watching for hangs", self.hangs.start, until, self._problems)
        time_collections(until, self._log.now, self._log.timeline.cycles.collections)
        self.look_for_libraries()
        self.recorder.open_gap_before_step()

    def expect_steps(self, total: float, done: int) -> None:
        """A Trainer's optimizer steps, between two steps. It says -1 or infinity for a run without an end."""
        self._total_steps = self.options.total_steps or (int(total) if 0 < total < math.inf else None)
        self._steps_before = int(done) - self._log.read().sums.optimizer_steps
        self._steps_at_end = done if 0 < total <= done else None

    def note_restored(self, updates: float | None) -> None:
        """An optimizer's count at its first update, in a run whose past is otherwise unknown."""
        if self._steps_before is None and updates and updates < (self._total_steps or 0):
            self._steps_before = int(updates)

    def has_reached_total(self, details: Details) -> bool | None:
        """None if either figure is unknown. A step whose update a gradient scaler dropped has been taken too."""
        if (forecast := details.forecast) is None or forecast.done_steps is None:
            return None
        sums = details.reading.sums
        dropped = max(sums.steps // self._loop.steps_per_update - sums.optimizer_steps, 0)
        return forecast.done_steps + dropped >= (1 - _EARLIER_DROPS) * forecast.total_steps

    def before_first_step(self) -> None:
        """Not at `start`, since a model may be built on the meta device and then moved."""
        with self._problems.guard("booking time"):
            self._earlier_pauses = pause_seconds(self._log.read())
        with self._problems.guard("reading the weights' size"):
            self._weight_bytes = self._models.weight_bytes()
        with self._problems.guard("fusing attention on the meta device"):
            if self._models.are_on_meta:
                fused_on_meta.use(self._cleanup, self._saw_mask_on_meta)

    def stop(self) -> None:
        """For any thread, and as often as need be."""
        until, recorder = self._cleanup, self.recorder
        # Run from the last to the first, and before the patches are undone.
        until.add(mode_stack.remove_stopped)
        until.add(lambda: self._sampler.stop() if self._sampler else None)
        until.add(self.hangs.finish)
        until.add(self._log.stop)
        until.add(recorder.reads.release)
        until.add(recorder.explainer.sampler.release)
        until.add(recorder.counters.stop_all)
        until.add(setattr, self._loop, "thread", None)
        try:
            if self._loop.thread is not None and self._loop.is_free():
                self.rollouts.calls.end_rollout()
                recorder.finish()
                self._loop.thread = None
                self._catch_up(0)
                usual_seconds = 0 if in_signal_handler() else self._log.read().mean_step_seconds
                self._catch_up(max(ENDING_PATIENCE_SECONDS, _PATIENCE_STEPS * usual_seconds))
                recorder.explainer.catch_up()
        finally:
            until.run()

    def disown(self) -> None:
        """In a forked child, which must touch neither the device nor a lock that a lost thread holds."""
        self._loop.thread = None
        self._log.reset_lock()
        if timer := self.recorder.explainer.sampler.timer:
            timer.void()
        if self._sampler:
            self._sampler.disown()
        self.rollouts.passes.pause()
        self.recorder.counters.disown()

    def catch_up(self, patience_seconds: float = 0) -> bool:
        """False if the device has not got to the host's last mark. Only the training thread asks it."""
        return get_ident() != self._loop.thread or self._catch_up(patience_seconds)

    def read(self) -> Reading:
        """For any thread, as is the next. It adds what no mark tells."""
        reading, values = self._log.read(), self.recorder.values
        if pipeline := self._records.share.pipeline:
            seconds = self._log.timeline.stage_seconds
            pipeline = replace(
                pipeline, stage_seconds=tuple(seconds.get(each, 0) for each in pipeline.stages)
            )
        if values.hides_samples:
            sums, recent = (replace(each, samples=None) for each in (reading.sums, reading.recent))
            reading = replace(reading, sums=sums, recent=recent)
        return replace(reading, pipeline=pipeline, unpadded_share=values.unpadded_share)

    def details(self) -> Details:
        self.catch_up()
        records, estimators, explainer = self._records, self.recorder.estimators, self.recorder.explainer
        reading, rank_info, peaks = estimators.with_estimates(self.read()), self._run.rank_info, records.peaks
        totals, sampler, sums = self._run.totals(reading), self._sampler, reading.sums
        return Details(
            run=self._run.name,
            launch=rank_info.launch,
            rank=rank_info.rank,
            world_size=rank_info.world_size,
            hostname=self._hostname,
            reading=reading,
            totals=totals,
            history=self._run.history(reading),
            taken_at=self._time.wall(),
            started_at=self._run.started_at if self._run.has_its_name else None,
            last_step_at=self._on_wall(self._loop.last_step_at),
            last_checkpoint_at=self._on_wall(self._loop.last_checkpoint_at),
            activity=self.hangs.activity(),
            stillnesses=self.hangs.stillnesses(),
            earlier_hang=self._run.earlier_hang,
            cycles=self._log.timeline.cycles.packed(rank_info.world_size),
            model=self._run.identity.model,
            has_counted_again=self._counted_again_at is not None and sums.steps >= self._counted_again_at,
            framework=self.framework,
            weight_bytes=self._weight_bytes,
            replays_graphs=records.replays_graphs,
            keeps_up_with_host=2 * sum(kept_up) > len(kept_up)
            if (kept_up := self._log.clock.kept_up)
            else None,
            errors=self._problems.errors,
            device=peaks.device_info.name if peaks.device_info else None,
            gpu_uuid=peaks.device_info.uuid if peaks.device_info else "",
            peak_source=peaks.source,
            peaks_by_precision=peaks.by_precision,
            precision=self.options.precision or main_precision(reading.flops_by_precision),
            attention=self.options.attention,
            counted_steps=estimators.counted_steps,
            flops_are_given=records.flops_are_given,
            uncounted_ops=records.uncounted,
            doubts=records.doubts + records.caveats,
            counts=estimators.counts,
            error_flops=None if records.doubts or records.uncounted else estimators.error_flops,
            padding_share=self.recorder.values.padding_share,
            masked_out_share=records.masked_out_share,
            memory_bandwidth=records.bandwidth and records.bandwidth.bytes_per_second,
            bandwidth_source=records.bandwidth.source if records.bandwidth else None,
            assumes_fusion=records.assumes_fusion,
            recomputes_only_attention=bool(sums.recomputed_flops)
            and not (sums.checkpointed_flops or records.repeats_forward),
            ops_per_step=explainer.ops_per_step,
            optimizer=explainer.optimizers.largest,
            profile=explainer.profile,
            modules=explainer.modules(reading.by_kind),
            sampled_steps=len(explainer.sampler.samples),
            meter_seconds=estimators.counting_seconds + explainer.seconds,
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

    def check_against_card(self) -> None:
        """As a step begins. If the card has done far more work than was counted, every op of this one is watched."""
        estimator = self.recorder.estimator
        if self._doubts_count and self._counted_again_at is None:
            estimator.planner.count_deeply(estimator.number)
            self._counted_again_at = self._loop.steps_begun

    def look_for_libraries(self) -> None:
        """A program may import them after its meter has opened."""
        self.rollouts.generations.watch()
        self._pipelines.watch_if_imported()

    def _follow_gpu(self) -> None:
        """After each count. With several devices, one's energy would be set against the tokens of all."""
        peaks = self._records.peaks
        uuid = peaks.device_info.uuid if peaks.device_info and not peaks.several_devices else ""
        if self._sampler and self._sampler.uuid != uuid:
            self._sampler.begin_stopping()
            self._sampler = None
        is_wanted = uuid.startswith(("GPU-", "MIG-")) and self._loop.thread is not None
        if self._sampler is None and peaks.device_info and is_wanted:
            with self._problems.guard("starting to sample the GPU"):
                self._sampler = Sampler(
                    peaks.device_info, self._progress, self._time.monotonic, self._problems
                )

    def _progress(self) -> LoopProgress:
        """For the sampler's thread."""
        reading, card = self._log.read(), self._sampler.figures if self._sampler else None
        self._doubts_count = card is not None and shows_unseen_work(card.tensor_utilization, reading.sums.hfu)
        return LoopProgress(
            tokens=reading.sums.tokens or 0,
            generated_tokens=reading.sums.generated_tokens or 0,
            has_begun=reading.sums.calls > 0,
            trains=reading.by_kind[TRAIN].steps > 0,
            is_train_time=not (is_pause(phase := self._loop.phase) or phase == COMPILE),
            paused_seconds=pause_seconds(reading) - reading.held_seconds + reading.seconds[COMPILE],
            calls=reading.sums.calls,
        )

    def _catch_up(self, patience_seconds: float) -> bool:
        self.torch.ask_for_dropped_update()  # which the wait below then covers
        has_caught_up = self._log.clock.catch_up(patience_seconds)
        with self._problems.guard("reading numbers off the device"):
            if self.recorder.reads.collect():  # they may have left more marks
                return self._log.clock.catch_up(patience_seconds)
        return has_caught_up

    def _saw_mask_on_meta(self) -> None:
        if self.options.attention != FULL:
            self._records.doubt(GUESSED_ATTENTION)

    def _on_wall(self, moment: float | None) -> float | None:
        # Against the wall clock as it is now, which is the one that Prometheus will subtract it from.
        return None if moment is None else self._time.wall() - (self._time.monotonic() - moment)
