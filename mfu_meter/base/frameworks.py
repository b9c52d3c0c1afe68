"""The Trainers whose settings the advice can name."""

LIGHTNING, HUGGING_FACE = "lightning", "huggingface"
