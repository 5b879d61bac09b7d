"""Loading trained weights into a module."""

from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch

from dotseg.core.errors import wrap_read_errors
from dotseg.core.file_names import WEIGHTS_FILE
from dotseg.core.hardware import Hardware
from dotseg.inference.devices import get_device_type

M = TypeVar("M", bound=torch.nn.Module)


def load_weights(module: M, source: Path | bytes, hardware: Hardware) -> M:
    """Load weights into `module`, and return it on its device in evaluation mode.

    Stored scalars that the module lacks, such as step counters, are training state and are ignored.

    Args:
        source: A stage directory, or the content of a safetensors file.

    Raises:
        DotsegError: If the weights cannot be read, or do not match the module.
    """
    description = source / WEIGHTS_FILE if isinstance(source, Path) else "the pretrained model"
    with wrap_read_errors(description, "this model's weights"):
        if isinstance(source, Path):
            weights = safetensors.torch.load_file(source / WEIGHTS_FILE)
        else:
            weights = safetensors.torch.load(source)
        expected_names = module.state_dict().keys()
        module.load_state_dict(
            {name: values for name, values in weights.items() if values.ndim or name in expected_names}
        )
    return module.to(get_device_type(hardware)).eval()
