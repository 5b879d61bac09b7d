"""The training pipeline for volumes."""
