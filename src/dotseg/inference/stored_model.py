"""Descriptions of trained models on disk, already migrated to the current format. `launch.runs.loading` builds them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class StoredModel:
    """The location and identity of a trained model.

    Attributes:
        path: The run directory, model file or checkpoint that the user named.
        directory: Contains the weights. For a model file, it is a temporary directory of this process.
        fingerprint: Changes whenever the model's predictions may change.
        reopen: Builds this description again from `path`. Pickling stores only this function, because a rank on
            another node cannot read this process's temporary directory.
    """

    path: Path
    directory: Path
    fingerprint: str
    reopen: Callable[[], "StoredModel"]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reopen, ()
