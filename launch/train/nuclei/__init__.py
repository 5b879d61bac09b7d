"""The training pipeline for nuclei."""
