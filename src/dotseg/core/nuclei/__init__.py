"""Clicks, instances and outlines."""
