"""Scans with point grids or label volumes."""
