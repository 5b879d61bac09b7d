"""Reporting: HTML reports, their figures, and experiment tracking with Weights & Biases."""
