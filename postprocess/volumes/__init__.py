"""Cavalieri estimates, volumes, scores and figures."""
