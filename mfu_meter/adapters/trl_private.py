"""Every part of TRL's trainers that the meter leans on. It imports no TRL."""

from collections.abc import Mapping
from typing import Any

from mfu_meter.flops.overrides import NO_OVERRIDES, Overrides, shared_overrides

# Of GRPO, RLOO and the like. `training_step` calls it for some micro-batches, before it computes the loss.
ROLLOUT = "_generate_and_score_completions"
_ENGINES = ("use_vllm", "use_transformers_continuous_batching", "use_transformers_paged")


def generates_elsewhere(trainer: Any) -> bool:
    """In an engine with a process or a thread of its own."""
    return any(getattr(trainer, name, False) for name in _ENGINES)


def amounts_in(inputs: Any) -> Overrides:
    """The samples and tokens of a micro-batch of experience, which may hold a teacher's ids beside its own."""
    if not isinstance(inputs, Mapping) or not {"prompt_ids", "completion_ids"} <= inputs.keys():
        return NO_OVERRIDES
    prompts, completions = inputs["prompt_ids"], inputs["completion_ids"]
    return shared_overrides(len(prompts), prompts.numel() + completions.numel(), None)
