"""One thing that holds a job back."""

from dataclasses import dataclass

FEWEST_STEPS = 3  # timed ones; a mean of fewer says little
FEWEST_SAMPLES = 2  # of steps by module; one may have met a pause
# A loss of this share of wall time always gets a finding, whatever its cause.
LARGE_SHARE = 0.25
SHORTEST_LOSS_SECONDS = 0.001  # in each step or call; in a toy's, the loop's own Python is a large share


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    evidence: str
    gain: float  # as a share of wall time
    action: str
    is_bound: bool = True  # the gain is the most that the fix could save, and otherwise what it should
