"""A Lightning logger that sends its metrics through a `Tracker`."""

from collections.abc import Callable, Mapping
from typing import Any

from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only


class TrackerLogger(Logger):
    """Forwards scalar metrics and their step to `send_metrics`, and logs nothing else."""

    def __init__(self, send_metrics: Callable[[Mapping[str, float], int | None], None]) -> None:
        super().__init__()
        self._send_metrics = send_metrics

    @property
    def name(self) -> str:
        """The experiment name that Lightning requires."""
        return "dotseg"

    @property
    def version(self) -> int:
        """The experiment version that Lightning requires."""
        return 0

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Send `metrics` from rank 0."""
        self._send_metrics(metrics, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Discard the hyperparameters, which hold class and file names."""
