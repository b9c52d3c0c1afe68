"""What to type for each fix, in the framework that the job uses."""

from typing import NamedTuple

from mfu_meter.base.frameworks import HUGGING_FACE, LIGHTNING
from mfu_meter.report.job import Job


class _Ways(NamedTuple):
    plain: str
    lightning: str = ""  # as for a plain loop, if empty
    hugging_face: str = ""


_WAYS = {
    "precision": _Ways(
        'Use {name}: run forward and the loss under torch.autocast("{device}", torch.{dtype}){scaler}',
        'Pass precision="{mixed}" to the Trainer',
        "Set {name}=True in TrainingArguments",
    ),
    "batch_size": _Ways(
        "Give the DataLoader batch_size={size}",
        hugging_face="Set per_device_train_batch_size={size} in TrainingArguments",
    ),
    "accumulation": _Ways(
        "update after every {batches}",
        "pass accumulate_grad_batches={steps} to the Trainer",
        "gradient_accumulation_steps={steps}",
    ),
    "fused": _Ways(
        "Pass fused=True to {name}",
        "Pass fused=True to {name} in configure_optimizers (with gradient_clip_val, mixed precision refuses it)",
    ),
    "fused AdamW": _Ways("", hugging_face='Set optim="adamw_torch_fused" in TrainingArguments'),
    "compile": _Ways(
        "Train torch.compile(model{mode}), with the loss inside its forward",
        "Call trainer.fit(torch.compile(model{mode}))",
        "Set torch_compile=True{trainer_mode} in TrainingArguments",
    ),
    "checkpointing": _Ways(
        "call the layers without torch.utils.checkpoint (in transformers, without gradient_checkpointing_enable())",
        hugging_face="set gradient_checkpointing=False in TrainingArguments (or activation_checkpointing)",
    ),
    "padding": _Ways(
        "Pad each batch only to its longest sequence in collate_fn, and batch sequences of like length",
        hugging_face='Set train_sampling_strategy="group_by_length" (in older releases, group_by_length=True), '
        'and leave padding to the collator, not to padding="max_length"',
    ),
    "saving": _Ways(
        "Save in the background (torch.distributed.checkpoint.async_save), or less often",
        "Pass plugins=[AsyncCheckpointIO()] to the Trainer, or have ModelCheckpoint save less often",
        'Set save_strategy="steps" and a larger save_steps in TrainingArguments',
    ),
    "workers": _Ways(
        "Give the DataLoader num_workers={workers} and persistent_workers=True",
        hugging_face="Set dataloader_num_workers={workers} and dataloader_persistent_workers=True in TrainingArguments",
    ),
}


def setting(job: Job, fix: str, **values: object) -> str:
    """With no full stop."""
    ways = _WAYS[fix]
    own = {LIGHTNING: ways.lightning, HUGGING_FACE: ways.hugging_face}.get(job.first.framework or "")
    return (own or ways.plain).format(**values)
