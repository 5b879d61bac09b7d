"""The `hardware` group of settings."""

import os
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from dotseg.core.settings import Settings

_NO_VISIBLE_DEVICES = ("", "-1", "NoDevFiles")  # SLURM sets the last


class Hardware(Settings):
    """Which devices a command uses. Results do not depend on these settings, so no fingerprint covers them."""

    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    devices: PositiveInt | None = None  # None selects every visible GPU, or one CPU process
    runs_per_device: Annotated[int, Field(ge=1, le=16)] = 1  # concurrent runs of an experiment
    workers: NonNegativeInt | None = None  # loader processes per device; None derives them from the core count
    cuda_graphs: bool = False  # replay training steps as CUDA graphs, where one GPU trains a model that supports it
    checkpoint_seconds: NonNegativeFloat = 60.0


def are_gpus_hidden() -> bool:
    """Return whether CUDA_VISIBLE_DEVICES hides every GPU."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_VISIBLE_DEVICES
