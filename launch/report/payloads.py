"""The kinds of data that can be sent to Weights & Biases (W&B), as plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from dotseg.core.settings import Settings

Tag = str | int | None


@dataclass(frozen=True)
class RunPayload:
    """The start of a W&B run.

    Attributes:
        directory: The local directory that receives `wandb/`. It is not sent.
        stage: The job type, and the first word of the run's name.
        tags: Config entries that also form the rest of the run's name.
        config: The run's settings. Redaction flattens them into a mapping by `/`-separated key.
    """

    directory: Path
    stage: str
    tags: Mapping[str, Tag]
    config: Settings | Mapping[str, object]


@dataclass(frozen=True)
class MetricsPayload:
    """Scalar metrics by `/`-separated name, with the training step if they belong to one."""

    values: Mapping[str, object]
    step: int | None = None


@dataclass(frozen=True)
class CurvePayload:
    """A line plot. `axes` maps two axis names to their values, x first."""

    name: str
    axes: Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class TablePayload:
    """A table of formatted cells. `method_names` are the user's names of variants and detectors among them."""

    name: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    method_names: Sequence[str] = ()


@dataclass(frozen=True)
class ImagePayload:
    """A uint8 image of shape (H, W) or (H, W, 3), or an image file, with (H, W) overlay masks of values up to 255."""

    name: str
    image: np.ndarray | Path
    masks: Mapping[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class FilePayload:
    """A file that becomes a W&B artifact."""

    path: Path
    artifact_type: str


@dataclass(frozen=True)
class Panel:
    """One chart of a dashboard.

    Attributes:
        key: A metric, or the name of a logged table or image.
        x: For a scatter plot, the config key on its x axis.
    """

    kind: Literal["bar", "scatter", "line", "table", "image"]
    key: str
    x: str = ""


@dataclass(frozen=True)
class DashboardPayload:
    """A saved view of the runs in one W&B group.

    Attributes:
        sections: The panels by section title.
        job_types: Only runs of these types are shown.
        group_by: Config keys. Runs that agree in all of them, such as several seeds, are aggregated.
    """

    entity: str
    group: str
    title: str
    sections: Mapping[str, Sequence[Panel]]
    job_types: Sequence[str]
    group_by: Sequence[str]


Payload = RunPayload | MetricsPayload | CurvePayload | TablePayload | ImagePayload | FilePayload | DashboardPayload
