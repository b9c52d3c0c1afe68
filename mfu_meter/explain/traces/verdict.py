"""Names what limits a trace, and what to do about it."""

from dataclasses import dataclass
from typing import NamedTuple

COMPUTE_BOUND, MEMORY_BOUND = "compute-bound", "memory-bound"
LAUNCH_BOUND, COMMUNICATION_BOUND = "launch-bound", "communication-bound"

_LARGE_SHARE = 0.25  # as for the report's findings: a loss of a quarter of the time is worth a fix
PAUSE_MILLISECONDS = 5  # hundreds of launches' worth, so a longer gap has another cause

_ACTIONS = {
    COMPUTE_BOUND: (
        "Make the arithmetic cheaper: use a lower precision (bf16, or fp8 where the device has it), and keep "
        "matrix sizes multiples of 64."
    ),
    MEMORY_BOUND: (
        "Move fewer bytes: fuse small ops with torch.compile, keep tensors in bf16, and use a larger batch so "
        "that each read of the weights does more work."
    ),
    LAUNCH_BOUND: (
        "Give the device more work for each launch: use a larger batch, or CUDA graphs with "
        'torch.compile(mode="reduce-overhead"), and take .item() and other waits out of the step.'
    ),
    COMMUNICATION_BOUND: (
        "Communicate less for each sample: use a larger batch per rank, accumulate gradients under no_sync(), "
        "or reduce them in bf16. Collectives also wait for the slowest rank, so compare all ranks' traces."
    ),
}
_CPU_ACTIONS = {
    COMPUTE_BOUND: (
        "Make the arithmetic cheaper: use bf16 autocast if this CPU has AMX or AVX-512 BF16, and give torch "
        "one thread for each core."
    ),
    LAUNCH_BOUND: (
        "Spend less time in Python for each sample: use a larger batch or torch.compile, and move other work "
        "out of the loop."
    ),
}
_LOADER_ACTION = "Load batches ahead: give the DataLoader more num_workers, or do less work for each sample."
_PAUSE_ACTION = (
    "Find what the host does in those pauses, such as loading data, logging or slow Python: profile with "
    "with_stack=True, and look at the gaps in ui.perfetto.dev."
)
_COPY_ACTION = (
    "Keep tensors on the device, and copy batches ahead on another stream, with pin_memory=True and "
    "non_blocking=True."
)
_OPTIMIZER_ACTION = (
    "Make the update cheaper: pass fused=True to the optimizer, use sparse gradients for large embeddings, or "
    "take more samples for each update."
)


@dataclass(frozen=True)
class Shares:
    """Of a trace's length, by what held it up. The first four add up to 1."""

    arithmetic: float
    memory: float
    host: float
    communication: float
    loader: float  # part of `host`, like the next
    pauses: float
    copies: float  # part of `memory`, like the next
    optimizer: float


class Verdict(NamedTuple):
    name: str
    evidence: str
    action: str


def next_action(verdict: str, *, has_device: bool = True) -> str:
    """What to try first for a `Profile` with this verdict, in a sentence or two."""
    return (_ACTIONS if has_device else _ACTIONS | _CPU_ACTIONS)[verdict]


def verdict_of(shares: Shares, *, has_device: bool) -> Verdict:
    """The largest loss that matters. With none, the arithmetic is the limit."""
    waits = {LAUNCH_BOUND: shares.host, COMMUNICATION_BOUND: shares.communication}
    losses = {name: share for name, share in waits.items() if share >= _LARGE_SHARE}
    if shares.memory > shares.arithmetic:
        losses[MEMORY_BOUND] = shares.memory
    name = max(losses, key=lambda each: losses[each], default=COMPUTE_BOUND)
    share = losses.get(name, shares.arithmetic)
    waiting = "it waits for the host" if has_device else "it is between ops, or dispatches tiny ones"
    cause = {
        COMPUTE_BOUND: "it runs large matmuls or attention",
        MEMORY_BOUND: "it moves bytes with little arithmetic",
        LAUNCH_BOUND: waiting,
        COMMUNICATION_BOUND: "it waits for collectives that no compute hides",
    }[name]
    evidence = f"For {share:.0%} of the {'device' if has_device else 'process'}'s time, {cause}."
    for whole, part, what, action in (
        (LAUNCH_BOUND, shares.loader, "Waiting for the DataLoader", _LOADER_ACTION),
        (LAUNCH_BOUND, shares.pauses, f"Idling for over {PAUSE_MILLISECONDS} ms on end", _PAUSE_ACTION),
        (MEMORY_BOUND, shares.copies, "Copying", _COPY_ACTION),
        (MEMORY_BOUND, shares.optimizer, "The optimizer", _OPTIMIZER_ACTION),
    ):
        if name == whole and part > share / 2:
            return Verdict(name, f"{evidence} {what} alone takes {part:.0%}.", action)
    return Verdict(name, evidence, next_action(name, has_device=has_device))
