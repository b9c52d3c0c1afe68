"""`trace_flops`: a model's FLOPs ahead of a run."""
