"""What one step did, or one call of a model in a rollout, as the timeline is told of it."""

from dataclasses import dataclass, field

from mfu_meter.base.work import Traffic, Work

# The kinds of work. Each is counted, summed and checked for stalls apart from the others.
TRAIN = "train"
PREFILL = "prefill"  # generation's pass over the prompt
DECODE = "decode"  # each later pass, with its sampling
FORWARD_ONLY = "forward"  # any other pass without a gradient that is no part of a training step
ROLLOUT_WAIT = "rollout_wait"  # the rest of a rollout
KINDS = (TRAIN, PREFILL, DECODE, FORWARD_ONLY, ROLLOUT_WAIT)


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """Steps that did the same share one record, and are tallied by its identity. What is unknown is None."""

    flops: float | None = None  # model FLOPs: the total of `work`, or exactly what the user gave
    work: Work = field(default_factory=Work)
    kind: str = TRAIN
    peak_flops: float | None = None
    bf16_peak_flops: float | None = None
    samples: float | None = None
    tokens: float | None = None
    updated: bool = False
    traffic: Traffic | None = None
    # What counting, sampling or profiling added to its time, if that matters. The step is then not timed.
    added_seconds: float = 0
    # False for a call or a wait. Its samples and tokens are then no part of the run's.
    is_step: bool = True
    calls: int = 1  # 0 for work that only adds to other steps or calls, as that in the gap between two does
    model: str = ""  # the class of a call's module
    assumed_tokens: float = 0  # that it generated, if no sequence had ended yet
