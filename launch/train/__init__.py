"""Training: the Lightning trainer, its schedule and time budget, and the stages of a run."""
