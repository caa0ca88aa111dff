"""Hyperparameter sweeps: grid or random search, run in this process or distributed to workers one trial at a time."""
