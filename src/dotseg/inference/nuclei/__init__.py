"""Inference on images and whole slides."""
