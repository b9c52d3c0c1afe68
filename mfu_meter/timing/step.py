"""What one step did, as the estimator tells it to the timeline."""

from dataclasses import dataclass, field

from mfu_meter.base.work import Traffic, Work

# A step's kind. Each kind is counted, summed and checked for stalls apart from the others.
TRAIN = "train"


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """Steps that did the same share one record, and are tallied by its identity. What is unknown is None."""

    flops: float | None = None  # model FLOPs: the total of `work`, or exactly what the user gave
    work: Work = field(default_factory=Work)
    kind: str = TRAIN
    peak_flops: float | None = None
    bf16_peak_flops: float | None = None
    exact: bool = True
    samples: float | None = None
    tokens: float | None = None
    updated: bool = False
    traffic: Traffic | None = None
    # The most that counting or sampling can have added to its time. Unless that is 0, the step is not timed.
    counting_seconds: float = 0
