"""A mark is what the training thread leaves whenever the phase changes. The timeline is made of nothing else."""

from enum import Enum, auto

from mfu_meter.timing.step import Step


class Note(Enum):
    ABANDONED = auto()  # the open step will not end
    WAS_EVAL = auto()  # the open step will not end, and has turned out to be evaluation
    ENDED_EARLIER = auto()  # the open step ended with its last backward pass or update
    UPDATED = auto()  # the weights were updated between steps
    SAVED = auto()  # a checkpoint is complete


# When, the phase that begins then, and what has just happened: a `Step` means that this step has ended.
# It is no named tuple because every step makes two, and a plain tuple is several times as quick to make.
Mark = tuple[float, str, Step | Note | None]
