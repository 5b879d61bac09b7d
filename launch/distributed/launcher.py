"""Detecting whether torchrun, or a launcher with the same environment variables, started this process."""

import os


def get_launcher_rank() -> int | None:
    """Return this process's global rank, or None unless a launcher started it as one of several."""
    has_launcher = "MASTER_ADDR" in os.environ and "RANK" in os.environ
    if has_launcher and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return int(os.environ["RANK"])
    return None
