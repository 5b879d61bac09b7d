"""Stored runs, models and results, and the migrations of their formats."""
