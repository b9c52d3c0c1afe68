"""A simulated H100, on which torch's real CUDA build runs with no GPU. See docs/internals/simulated-card.md."""
