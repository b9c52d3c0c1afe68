"""The finished records of steps that have been seen before, so that a steady step is two lookups."""

from dataclasses import dataclass, field

from mfu_meter.flops.batches import Signature
from mfu_meter.timing.step import Step

# Lengths up to a few thousand all fit, and a run with more shapes only works some out again.
_MOST_ENTRIES = 4096
# A step's record without an update, and with one. The second is None until an update has been counted.
Records = tuple[Step, Step | None]


@dataclass(slots=True)
class CachedShape:
    """What is known of the steps whose batches have one signature."""

    samples: int | None = None
    tokens: int | None = None
    # By fingerprint, with the overrides if there are any. Index the pair by whether the step made an update.
    records: dict[object, Records] = field(default_factory=dict)


class StepCache:
    """For the training thread. When it is full it starts again, which costs a steady step nothing to track."""

    def __init__(self) -> None:
        self.shapes: dict[Signature, CachedShape] = {}  # never replaced, so a reference to it stays good
        self._added = 0

    def add_shape(self, signature: Signature, samples: int | None, tokens: int | None) -> CachedShape:
        self._make_room()
        shape = self.shapes[signature] = CachedShape(samples, tokens)
        return shape

    def add_records(self, shape: CachedShape, key: object, records: Records) -> None:
        shape.records[key] = records
        self._make_room()

    def _make_room(self) -> None:
        self._added = (self._added + 1) % _MOST_ENTRIES
        if not self._added:
            self.shapes.clear()
