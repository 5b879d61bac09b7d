"""Scan geometry, point grids, class names and the preprocessing plan."""
