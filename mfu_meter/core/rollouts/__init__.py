"""Rollouts and inference: each call of a model is counted by itself, and is no step of training."""
