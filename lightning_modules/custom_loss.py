"""A user's loss function, which the setting `loss` names by import path."""

import inspect
from typing import Any

from torch import Tensor

from dotseg.core.errors import DotsegError, wrap_library_errors
from dotseg.core.plugins import import_plugin
from dotseg.lightning_modules.global_batch import gather_batch


class CustomLoss:
    """Calls a function `(logits, target) -> scalar`, or an instance of a class, on the global batch."""

    def __init__(self, import_path: str) -> None:
        self.description = f"the loss {import_path}"
        plugin: Any = import_plugin(import_path)
        with wrap_library_errors(self.description):
            self._compute_loss: Any = plugin() if inspect.isclass(plugin) else plugin

    def __call__(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the loss of this rank's `logits` and `target` together with the other ranks'. -1 is unlabelled."""
        logits, target = gather_batch(logits), gather_batch(target, padding_value=-1)
        with wrap_library_errors(self.description):
            loss = self._compute_loss(logits, target)
        if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad == logits.requires_grad):
            raise DotsegError(f"{self.description} must return a scalar tensor that is differentiable in `logits`")
        return loss
