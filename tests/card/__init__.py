"""A simulated H100, on which torch's real CUDA build runs with no GPU. docs/simulated-card.md describes it."""
