"""A whole job's figures, merged from its ranks', and the waterfall from its peak down to its effective MFU."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from statistics import mean, stdev

from mfu_meter.base.breakdown import ModuleRow
from mfu_meter.base.hangs import Hang
from mfu_meter.goodput.status import ENDED, FAILED, FINISHED, HUNG, RUNNING, SILENT, STOPPED
from mfu_meter.goodput.totals import Spend, Totals
from mfu_meter.report.gpus import Gpus
from mfu_meter.report.kinds import Kind, kinds_of
from mfu_meter.report.modules import ModuleLine, lines_of, mean_rows, with_regions_whole
from mfu_meter.report.pipelines import pipeline_of
from mfu_meter.run_dir.hang import latest_hang
from mfu_meter.run_dir.job_progress import counts_tokens, job_progress
from mfu_meter.run_dir.rank_files import LeftOut, stopped_early
from mfu_meter.snapshot import Details, at_most_mfu
from mfu_meter.timing import phases
from mfu_meter.timing.history import Block
from mfu_meter.timing.reading import Reading, has_bytes_of_each_kind
from mfu_meter.timing.step import FORWARD_ONLY, ROLLOUT_WAIT, TRAIN
from mfu_meter.timing.sums import Sums, ratio

# A rank that has not written for this long is silent. Both terms are at least twice those of the period of
# `RunDirWriter`, which is 1.5 s, plus 1 s for each 50 ranks.
_SILENT_SECONDS, _SILENT_SECONDS_PER_RANK = 10, 1 / 25
_STRETCHES = 10

_LABELS = {
    phases.DOWNTIME: "downtime",
    phases.LOST: "lost work",
    phases.STARTUP: "start-up",
    phases.SHUTDOWN: "shutdown",
    phases.COMPILE: "compile",
    phases.CHECKPOINT: "checkpoints",
    phases.EVAL: "evaluation",
    phases.STALL: "stalls",
    phases.DATA_WAIT: "data wait",
    phases.OTHER: "other, between steps",
}
_LABELS_INSIDE_STEPS = {"rest_of_step": "rest of the step", "effective_mfu": "effective MFU"}


def label_of(cause: str) -> str:
    """Of a row of the waterfall."""
    return _LABELS.get(cause) or _LABELS_INSIDE_STEPS.get(cause, cause)


@dataclass(frozen=True)
class Part:
    """One row of the waterfall."""

    cause: str
    label: str
    share: float  # of wall time, and so of the peak
    spend: Spend


def _full_length_ranks(ranks: Sequence[Details]) -> list[Details]:
    """The ranks whose wall time is the job's. A rank that ended early only adds its work."""
    early = stopped_early(ranks)
    lasting = [rank for rank in ranks if rank.rank not in early]
    # In a job of a few seconds, even the usual delay between writes can be most of the wall time.
    longest = max(rank.totals.total.seconds for rank in lasting)
    return [rank for rank in lasting if rank.totals.total.seconds >= longest / 2]


class Job:
    """`sums` are of all kinds of work. A step's parts, its modules and its profile are of `step_kind` alone."""

    def __init__(
        self,
        ranks: Sequence[Details],
        left_out: Sequence[LeftOut] = (),
        stale: Sequence[Details] = (),
        *,
        is_from_rank: bool = False,
    ) -> None:
        """`is_from_rank` says that the first rank itself is asking, and not a command that reads a folder."""
        self.ranks = ranks
        self.left_out, self.stale = left_out, stale
        self.first = ranks[0]
        self.is_from_rank = is_from_rank
        lasting = _full_length_ranks(ranks)
        is_ledger_alone = left_out and not self.first.reading.seconds
        self.steps = None if is_ledger_alone else lasting[0].reading.sums.steps
        # Healthy ranks wait for a straggler inside their steps, so only the lowest goodput is true. In a pipeline,
        # the first stage's step spans the job's, and a later stage may wait for it outside its own.
        leading = [rank for rank in lasting if counts_tokens(rank)] or lasting
        totals = min((rank.totals for rank in leading), key=lambda totals: totals.goodput or 0)
        self.totals: Totals = replace(totals, kept=replace(job_progress(ranks), spend=totals.kept.spend))
        self.pipeline = pipeline_of(ranks)
        self.gpus = Gpus(ranks)
        # Ranks take the same steps, and the lowest knows best what the run has resumed.
        self.forecast, self.left = lasting[0].forecast, lasting[0].left
        self.sums: Sums = reduce(Sums.plus, (rank.reading.sums for rank in ranks))
        self.wall_seconds = self.totals.total.seconds
        self.is_priced = self.totals.price_per_hour is not None
        self.kinds = kinds_of(ranks, self.share(phases.STEP))
        self.has_rollouts = any(name != TRAIN for name in self.kinds)  # or inference
        self.never_trains = self.has_rollouts and TRAIN not in self.kinds
        self.trains_and_more = self.has_rollouts and not self.never_trains
        # Training, or else the forward passes of a job that has made each one a step.
        forward = self.kind(FORWARD_ONLY)
        has_forward_steps = self.never_trains and 0 < forward.sums.steps == forward.sums.calls
        self.step_kind = forward if has_forward_steps else self.kind(TRAIN)
        # The kinds that run the model, and those of them that do not train it.
        self.computing = [kind for kind in self.kinds.values() if kind.name != ROLLOUT_WAIT]
        self.passes = [kind for kind in self.computing if kind.name != TRAIN]

    def kind(self, name: str) -> Kind:
        return self.kinds.get(name) or Kind(name)

    @property
    def is_on_cpu(self) -> bool:
        return str(self.first.device).startswith("CPU")

    @property
    def is_compiled(self) -> bool:
        """Whether most of its FLOPs are. A compiled loss or attention kernel alone leaves much to gain."""
        if not any(line.time_share for line in self.module_lines):
            return self.first.assumes_fusion
        return sum(line.flops_share or 0 for line in self.module_lines if line.row.is_compiled) > 0.5 or (
            self.first.assumes_fusion and not any(line.row.is_compiled for line in self.module_lines)
        )

    @property
    def rollouts_only_wait(self) -> bool:
        """Whether its experience comes from elsewhere: an inference server, or an environment alone."""
        return ROLLOUT_WAIT in self.kinds and not self.passes

    @property
    def busy_share(self) -> float:
        """Of wall time: the phase `step` without the waits in rollouts."""
        return self.share(phases.STEP) - self.kind(ROLLOUT_WAIT).share

    @property
    def ceiling_mfu(self) -> float | None:
        return self.sums.ceiling_mfu if self._has_bytes_of_each_kind else None

    @property
    def mbu(self) -> float | None:
        return self.sums.mbu if self._has_bytes_of_each_kind else None

    @property
    def _has_bytes_of_each_kind(self) -> bool:
        return has_bytes_of_each_kind(kind.sums for kind in self.computing)

    @property
    def status(self) -> str:
        """`finished` only if no rank is known to have been cut short, to have stopped writing, or to be running."""
        statuses = {rank.status for rank in self.ranks}
        if cut_short := next((each for each in (FAILED, STOPPED) if each in statuses), None):
            return cut_short
        alive = RUNNING if RUNNING in statuses else HUNG  # others may wait long for a rank that evaluates
        if self.is_from_rank and not self.first.closed:
            return alive
        # When a rank prints its summary, open ranks are taken to be closing too, unless it ended well before them.
        is_closing = self.is_from_rank and self.first.rank not in stopped_early(self.ranks)
        ages = [time.time() - rank.taken_at for rank in self.ranks if not (rank.closed or is_closing)]
        if not ages:
            is_silent = any(file.kind == "stale" for file in self.left_out)
            return SILENT if is_silent else ENDED if ENDED in statuses else FINISHED
        limit = _SILENT_SECONDS + self.first.world_size * _SILENT_SECONDS_PER_RANK
        # A file from the future, by a host whose clock is ahead, decides only if there is no other.
        youngest = min((age for age in ages if age > -limit), default=0)
        return alive if youngest < limit else SILENT

    @cached_property
    def hang(self) -> Hang | None:
        """The run's latest."""
        is_alive = self.status in (RUNNING, HUNG)
        return latest_hang(self.ranks, self.stale, is_alive=is_alive) or self.first.earlier_hang

    @property
    def tokens_per_second(self) -> float | None:
        return self._of_all_ranks(lambda sums: sums.tokens_per_second)

    @property
    def samples_per_second(self) -> float | None:
        return None if self.samples is None else self._of_all_ranks(lambda sums: sums.samples_per_second)

    @property
    def recent_mfu(self) -> float | None:
        known = [mfu for rank in self.ranks if (mfu := rank.reading.recent_mfu) is not None]
        return mean(known) if known else None

    def recently(self, rate_of: Callable[[Sums], float | None]) -> float | None:
        """Over the last seconds, so it falls during a hang."""
        rate = self._of_all_ranks(rate_of, lambda reading: reading.recent)
        return rate and rate * mean(rank.reading.recent_share for rank in self.ranks)

    def _of_all_ranks(
        self,
        rate_of: Callable[[Sums], float | None],
        sums_of: Callable[[Reading], Sums] = lambda each: each.sums,
    ) -> float | None:
        """Those that have not reported are taken to be like the rest."""
        counting = [rank.reading for rank in self.ranks if counts_tokens(rank)]
        if not counting:
            return None
        rate, pipeline = rate_of(reduce(Sums.plus, map(sums_of, counting))), counting[0].pipeline
        return rate and rate * self.first.world_size / (pipeline.ranks if pipeline else 1)

    @property
    def samples(self) -> float | None:
        is_known = all(
            rank.reading.sums.samples is not None for rank in self.ranks if rank.reading.sums.steps
        )
        return self.sums.samples if is_known else None

    @property
    def unpadded_tokens(self) -> float | None:
        """A rank whose batches show no padding is taken to have none, if another's do show it."""
        readings = [rank.reading for rank in self.ranks if rank.reading.sums.tokens]
        if all(each.unpadded_tokens is None for each in readings):
            return None
        return sum(
            (each.sums.tokens or 0) if each.unpadded_tokens is None else each.unpadded_tokens
            for each in readings
        )

    @property
    def unpadded_tokens_per_second(self) -> float | None:
        rate, unpadded = self.tokens_per_second, self.unpadded_tokens
        return None if rate is None or unpadded is None else rate * unpadded / (self.sums.tokens or 1)

    @property
    def padding_share(self) -> float | None:
        """Of the positions in masks, which may be frames of audio."""
        shares = [rank.padding_share for rank in self.ranks if rank.padding_share is not None]
        return mean(shares) if shares else None

    @property
    def pipeline_bubble(self) -> float | None:
        """The mean of the ranks'."""
        return self.pipeline.bubble if self.pipeline else None

    @property
    def effective_mfu(self) -> float | None:
        known = [rank.totals for rank in self.ranks if rank.totals.effective_mfu is not None]
        share = ratio(sum(t.kept.ideal_seconds for t in known), sum(t.total.seconds for t in known))
        return at_most_mfu(share, self.sums, self.totals)

    @property
    def flops_exact(self) -> bool:
        """A rank whose latest file is from before its first step has added nothing that could be wrong."""
        working = [rank for rank in self.ranks if rank.reading.sums.calls]
        return all(rank.flops_exact for rank in working or self.ranks)

    @property
    def flops_error(self) -> float | None:
        """The ranks' errors are added up, since they may all err the same way."""
        if self.flops_exact:
            return 0
        working = [
            (rank.flops_error, sums.model_flops) for rank in self.ranks if (sums := rank.reading.sums).calls
        ]
        if any(error is None for error, _ in working):
            return None
        return ratio(sum((error or 0) * (flops or 0) for error, flops in working), self.sums.model_flops or 0)

    @property
    def masked_out_share(self) -> float | None:
        """Of the steps' model FLOPs: what `attention="masked"` would leave out."""
        known = [
            (rank.masked_out_share, rank.reading.sums.model_flops or 0)
            for rank in self.ranks
            if rank.masked_out_share is not None
        ]
        return ratio(sum(share * flops for share, flops in known), sum(flops for _, flops in known))

    @property
    def uncounted_ops(self) -> list[str]:
        return sorted({name for rank in self.ranks for name in rank.uncounted_ops})

    @property
    def doubts(self) -> list[str]:
        return sorted({doubt for rank in self.ranks for doubt in rank.doubts})

    @property
    def cost_per_million_tokens(self) -> float | None:
        """Without the padding that is known of."""
        kept = self.totals.kept
        return (
            ratio(self.totals.total.cost, (kept.tokens - kept.padding_tokens) / 1e6)
            if self.is_priced
            else None
        )

    @property
    def cost_per_million_generated_tokens(self) -> float | None:
        tokens = self.totals.kept.generated_tokens
        return ratio(self.totals.total.cost, tokens / 1e6) if self.is_priced else None

    @property
    def cost_per_exaflop(self) -> float | None:
        return ratio(self.totals.total.cost, self.totals.kept.flops / 1e18) if self.is_priced else None

    @property
    def speed_error(self) -> float:
        """The relative standard error of its speed. Neighbouring steps are alike, so it goes by long stretches."""
        blocks = self.first.reading.blocks
        size = math.ceil(len(blocks) / _STRETCHES) or 1
        stretches = [reduce(Block.joined, blocks[at : at + size]) for at in range(0, len(blocks), size)]
        rates = [block.flops / block.train_seconds for block in stretches if block.train_seconds]
        return stdev(rates) / mean(rates) / math.sqrt(len(rates)) if len(rates) > 1 and any(rates) else 0

    @property
    def meter_seconds(self) -> float | None:
        """Of the rank that spent the most. Ranks count and sample the same steps, so their costs overlap."""
        return max(
            (rank.meter_seconds for rank in self.ranks if rank.meter_seconds is not None), default=None
        )

    @property
    def step_seconds(self) -> float | None:
        """Of the mean timed step of `step_kind`, without the wait before it."""
        return self.step_kind.call_seconds

    @cached_property
    def module_rows(self) -> list[ModuleRow]:
        return mean_rows([rank.modules for rank in self.ranks])

    @cached_property
    def module_lines(self) -> list[ModuleLine]:
        """With each compiled region as one line."""
        return lines_of(with_regions_whole(self.module_rows))

    def steady_share(self, share: float) -> float:
        """A share of wall time, as one of what is left without start-up, compiling and shutdown."""
        return ratio(share, 1 - sum(map(self.share, (phases.STARTUP, phases.COMPILE, phases.SHUTDOWN)))) or 0

    def share(self, phase: str) -> float:
        return ratio(self.totals.by_phase[phase].seconds, self.wall_seconds) or 0

    @property
    def share_at_peak(self) -> float:
        """Of wall time: what the FLOPs that really ran would take at peak. A causal kernel skips half of its own."""
        running = ratio(self.sums.computing_seconds, self.sums.bounded_ideal_seconds)
        return (self.effective_mfu or 0) * min(running or 1, 1)

    def share_of_passes(self, flops: float) -> float:
        """The share of wall time that these FLOPs take, if all FLOPs of forward and backward are as fast."""
        computed = (self.step_kind.sums.model_flops or 0) + self.step_kind.sums.recomputed_flops
        return self.step_kind.share * (1 - self.optimizer_share) * (ratio(flops, computed) or 0)

    @cached_property
    def waterfall(self) -> list[Part]:
        """Its shares add up to 1. The last is effective MFU, or goodput where there is no peak."""
        by_phase = self.totals.by_phase
        users = sorted(by_phase.keys() - {*phases.OF_A_RUN}, key=lambda phase: -by_phase[phase].seconds)
        parts = [
            Part(phase, _LABELS.get(phase, phase), ratio(spend.seconds, self.wall_seconds) or 0, spend)
            for phase in (*_LABELS, *users)
            for spend in [by_phase[phase]]
        ]
        steps, useful = self.share(phases.STEP), self.effective_mfu
        if useful is None:
            return [*parts, Part("goodput", "goodput", steps, by_phase[phases.STEP])]
        optimizer = self.step_kind.share * self.optimizer_share
        recomputation = self.share_of_passes(self.step_kind.sums.recomputed_flops)
        inside = {
            "optimizer": optimizer,
            "recomputation": recomputation,
            "rest_of_step": steps - optimizer - recomputation - useful,
            "effective_mfu": useful,
        }
        return parts + [self.part_of_steps(cause, label_of(cause), share) for cause, share in inside.items()]

    def part_of_steps(self, cause: str, label: str, share: float) -> Part:
        scale = ratio(share, self.share(phases.STEP)) or 0
        whole = vars(self.totals.by_phase[phases.STEP]).values()
        return Part(cause, label, share, Spend(*(amount * scale for amount in whole)))

    @property
    def optimizer_share(self) -> float:
        """Of the steps' own time."""
        sums = self.step_kind.sums
        return ratio(sums.part_seconds[phases.OPTIMIZER_PART], sums.split_seconds) or 0
