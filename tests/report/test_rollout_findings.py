"""Each fault of a job with rollouts is planted, and must be the only finding."""

from dataclasses import replace

import pytest
from pytest import approx

from mfu_meter.base.breakdown import ModuleRow
from mfu_meter.goodput.totals import Progress
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job
from mfu_meter.report.verdict import verdict
from mfu_meter.timing import phases
from mfu_meter.timing.step import FORWARD_ONLY
from tests.support.rounds import FAST, PEAK, Pace, Rank, inference, rl, served

# Ten calls of each take 9 s.
BY_MEMORY, BY_HOST, BY_ARITHMETIC = Pace(0.9, 0.02, 0.8), Pace(0.9, 0.01, 0.1), Pace(0.9, 0.5, 0.6)


def found(*ranks):
    return {finding.kind: finding for finding in findings_of(Job(ranks))}


def only(kind, *ranks):
    findings = found(*ranks)
    assert list(findings) == [kind]
    return findings[kind]


@pytest.mark.parametrize(
    "make",
    [
        rl,
        lambda: rl(decode=Pace(0.1, 0.02, 0.8)),  # bound by memory, for a tenth of the run
        lambda: rl(decode=Pace(0.1, 0.01, 0.1)),
        lambda: rl(idle=40),
        lambda: served(0.2),
        lambda: inference(BY_ARITHMETIC, idle=8),
        lambda: inference(Pace(0.9, 0.2, 0.8), batch=256),
    ],
)
def test_healthy_runs_get_none(make):
    assert found(make().details()) == found(make().details(0, 2), make().details(1, 2)) == {}


def test_a_healthy_run_is_told_what_binds_its_largest_kind():
    assert verdict(Job([rl().details()])).endswith("70% of the steps' time is training, bound by arithmetic.")
    large_batch = inference(Pace(0.9, 0.2, 0.8), batch=256).details()
    assert verdict(Job([large_batch])).endswith("90% of the steps' time is decode, bound by memory.")


def test_decode_bound_by_memory():
    details = inference(BY_MEMORY, batch=2).details()
    finding = only("decode_memory_bound", details)
    assert finding.gain == approx(0.9 * 0.98)
    assert "batch of 2," in finding.evidence and "80.0% of the bandwidth" in finding.evidence
    assert "decode is bound by memory" in verdict(Job([details]))


@pytest.mark.parametrize(("device", "has_graphs"), [("H100", True), ("CPU (8 cores)", False)])
def test_decode_far_from_both_limits_is_bound_by_the_host(device, has_graphs):
    finding = only("decode_launch_bound", inference(BY_HOST, batch=2).details(device=device))
    assert finding.gain == approx(0.9 * 0.99) and "900.0 ms" in finding.evidence
    assert ("reduce-overhead" in finding.action) == has_graphs


def test_decode_is_not_judged_where_work_is_uncounted():
    only("trust", inference(BY_HOST).details(uncounted_ops=("lib::int4_matmul",)))


def test_a_batch_held_up_by_its_longest_sequence():
    finding = only("longest_sequence", inference(BY_ARITHMETIC, idle=40).details())
    assert "50.0% of the places" in finding.evidence  # of 8 x 10
    # If a call's time grew from nothing with the length, the later half of the calls would take 3/4 of decode.
    assert finding.gain == approx(0.9 * 0.75)


def test_waiting_for_an_environment():
    finding = only("rollout_wait", rl(wait=9).details())
    assert finding.gain == approx(0.5) and "environment" in finding.title and "9.0 s" in finding.evidence


def test_a_wait_may_hide_uncounted_work():
    assert (
        "uncounted" in found(rl(wait=9).details(doubts=("matmuls ran elsewhere.",)))["rollout_wait"].evidence
    )
    assert "uncounted" not in found(rl(wait=9).details())["rollout_wait"].evidence


def test_waiting_for_a_server():
    finding = only("rollout_wait", served(3).details())
    assert finding.gain == approx(0.75) and "inference server" in finding.action


def test_ranks_that_wait_for_a_slow_generation_do_not_blame_the_environment():
    waiting = [rl(wait=9).details(rank, 3) for rank in (0, 1)]
    finding = only("straggler", *waiting, rl(decode=BY_ARITHMETIC).details(2, 3))
    assert "Rank 2" in finding.title and "longer prompts" in finding.action
    assert finding.gain == approx(8 / 18)


def test_a_rank_that_waits_in_its_step_for_a_slow_environment_is_not_the_straggler():
    held_up = rl(step=Pace(15, 0.4, 0.1)).details(0, 2)
    finding = only("straggler", held_up, rl(wait=9).details(1, 2))
    assert "Rank 1" in finding.title and "environments" in finding.action


@pytest.mark.parametrize(("step_seconds", "gain"), [(6, None), (14, 4 / 24)])
def test_a_rank_whose_rollouts_end_early_is_not_slow_for_waiting_in_forward(step_seconds, gain):
    # Its rollouts take 10 s and the other's 12. Forward is half of a step: 3 or 7 s, against the other's 1.
    early = rl(wait=8, step=Pace(step_seconds, 0.4, 0.1)).details(0, 2)
    other = rl(wait=10, step=Pace(step_seconds - 2, 0.4, 0.1), update=step_seconds - 4).details(1, 2)
    finding = found(early, other).get("straggler")
    assert (finding and finding.gain) == (gain and approx(gain))


def test_ranks_that_never_train_do_not_wait_for_each_other():
    assert (
        found(inference(BY_ARITHMETIC).details(0, 2), inference(BY_ARITHMETIC, between=2).details(1, 2)) == {}
    )


def test_the_optimizer_is_held_against_the_whole_run():
    assert found(rl(step=Pace(1, 0.2, 0.1), update=0.7, wait=0).details()) == {}  # 0.7 s of 3
    details = rl(step=Pace(7, 0.2, 0.1), update=3.5).details()
    finding = only("optimizer", details)
    assert finding.gain == approx(0.35) and "3.5 s, 50.0% of each training step" in finding.evidence
    assert "in training, the optimizer" in verdict(Job([details]))


@pytest.mark.parametrize(("seconds", "gains"), [(7, [0.7 * 0.6]), (1, [])])
def test_a_slow_module_is_held_against_the_whole_run(seconds, gains):
    rows = (
        ModuleRow("up", "Linear", 1e12, 1e9, forward_seconds=0.2 * seconds, backward_seconds=0.2 * seconds),
        ModuleRow("norm", "Norm", 0, 1, forward_seconds=0.6 * seconds, backward_seconds=0),
    )
    rank = rl(step=Pace(seconds, 0.2, 0.1), prefill=Pace(9 - seconds, 0.8, 0.1), wait=0)
    details = rank.details(modules=rows, sampled_steps=2)
    assert [finding.gain for finding in found(details).values()] == approx(gains)
    assert ("`norm`" in verdict(Job([details]))) == bool(gains)


def test_recomputation_and_padding_are_of_training():
    finding = only("recomputation", rl(recomputed=0.25).details())
    assert "25.0%" in finding.evidence and finding.gain == approx(0.7 * 0.25 / 1.25)
    assert only("padding", rl().details(padding_share=0.5)).gain == approx(0.7 * (1 - 0.5 / 0.9))


def test_a_faster_precision_does_not_shorten_waits():
    def in_fp32(rank):
        details = rank.details(peaks_by_precision={"fp32": PEAK, "bf16": 4 * PEAK})
        return replace(details, reading=replace(details.reading, flops_by_precision={"fp32": 1e12}))

    assert only("precision", in_fp32(rl())).gain == approx(0.9 * 0.75)
    assert only("precision", in_fp32(inference(BY_ARITHMETIC))).action == "Load the model in bf16."


def test_inference_is_not_told_to_save_checkpoints():
    details = inference(BY_ARITHMETIC).details()
    totals = details.totals.restarted(Progress(), 0).then(details.totals)
    finding = only("checkpoints", replace(details, totals=totals))
    assert finding.gain == approx(0.5) and "outputs" in finding.action and "checkpoint" not in finding.action


def test_time_between_generations():
    finding = only("between_steps", inference(BY_ARITHMETIC, between=10).details())
    assert finding.gain == approx(0.5) and "10.0 s pass" in finding.evidence and "outputs" in finding.action


def test_time_that_may_yet_be_a_rollout_is_not_called_evaluation():
    rank = rl()
    rank.spend("eval", 100)
    details = rank.details()
    only("evaluation", details)
    assert found(replace(details, reading=replace(details.reading, held_seconds=100))) == {}


def test_slower_kinds_do_not_hide_one_that_is_above_the_peak():
    rank = Rank()
    for _ in range(5):
        rank.call(FORWARD_ONLY, Pace(0.1, 1.5, 0.1), 8)
        rank.step(FAST)
    assert "150.0% of peak" in only("trust", rank.details()).evidence


def test_given_flops_are_not_advised_for_calls():
    finding = only("trust", inference(BY_ARITHMETIC).details(doubts=("a call was mispriced.",)))
    assert "mispriced" in finding.evidence and "does not cover" in finding.action


def test_a_rank_whose_file_is_from_its_start_up_does_not_make_the_count_inexact():
    starting = Rank()
    starting.timeline.marks.clear()
    starting.spend(phases.OTHER, 1)
    assert Job([rl().details(0, 2), starting.details(1, 2)]).flops_exact
    assert not Job([starting.details()]).flops_exact
