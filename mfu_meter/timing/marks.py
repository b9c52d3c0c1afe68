"""A mark is what the training thread leaves whenever the phase changes. The timeline is made of nothing else."""

from enum import Enum, auto
from typing import NamedTuple

from mfu_meter.timing.step import Step


class Note(Enum):
    ABANDONED = auto()  # the open step will not end
    WAS_EVAL = auto()  # the open step will not end, and has turned out to be evaluation
    ENDED_EARLIER = auto()  # the open step ended with its last backward pass or update
    UPDATED = auto()  # the weights were updated between steps
    UPDATE_DROPPED = auto()  # an earlier step's update has turned out to have changed nothing
    SAVED = auto()  # a checkpoint is complete
    CAPTURED = auto()  # the compile that has just ended was a CUDA graph's capture
    CALL_ABANDONED = auto()  # the open call will not end
    WAIT_ABANDONED = auto()  # the open rollout ended with its last call
    ROLLOUT_ENDED = auto()


class CallBegan(NamedTuple):
    """What the timeline cannot tell from a call's own record."""

    is_step: bool  # it is the outermost call of a job that has not trained, with these samples and tokens
    samples: float | None
    tokens: float | None
    follows_prompt: bool = False  # it decodes, so the pass before it has turned out to be a prefill


class Hold(NamedTuple):
    """It is not yet known what the calls from here to the rollout's end are. They wait for a `Verdict`."""

    number: int


class Purpose(Enum):
    """Of passes without a gradient."""

    EVAL = auto()
    ROLLOUT = auto()
    STEP = auto()  # as a teacher's, they belong to the step that follows them


class Verdict(NamedTuple):
    number: int
    purpose: Purpose
    goes_on: bool  # more evaluation follows at once, or the step that they belong to


class Correction(NamedTuple):
    """Work that earlier steps or calls have turned out to have done, beyond what was booked."""

    record: Step
    is_timed: bool


class Generated(NamedTuple):
    """What an earlier generation produced. A device may take some time to say."""

    kind: str
    tokens: float
    idle_slots: float  # the places in its batch that only padded a sequence that had ended


class Saved(NamedTuple):
    """Of the time since the last mark, so much was spent on a checkpoint."""

    seconds: float
    is_whole: bool  # otherwise the phase `checkpoint` follows, or came just before


class SlowUpdate(NamedTuple):
    """The open step's update took about as long as a stall."""

    number: int  # of the update, from 1
    seconds: float


class ChunkEnded(NamedTuple):
    """A pipeline's stage has done a piece of work on one micro-batch."""

    stage: int


AnyNote = Step | Note | ChunkEnded | CallBegan | Hold | Verdict | Generated | Correction | Saved | SlowUpdate

# When, the phase that begins then, and what has just happened: a `Step` means that this step or call has ended.
# It is no named tuple because every step makes two, and a plain tuple is several times as quick to make.
Mark = tuple[float, str, AnyNote | None]
