"""The figures, curves and metrics that stages store for the report and for tracking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from dotseg.core.files import write_json
from dotseg.postprocess.figures import save_image

T = TypeVar("T")
CURVES_FILE = "curves.json"
FIGURE_INDEX_FILE = "figures/index.json"
_WORST_CASE_COUNT = 4


@dataclass(frozen=True)
class Figure:
    """A row of images in a run's report.

    Attributes:
        section: `method` shows the training labels, and `worst` the predictions with the lowest scores.
        panels: uint8 RGB images of shape (H, W, 3), by caption.
    """

    section: Literal["method", "worst"]
    title: str
    panels: Mapping[str, np.ndarray]


def save_figures(stage_directory: Path, figures: Sequence[Figure]) -> None:
    """Write each panel as a JPEG file in `figures/`, with an index of the titles and captions."""
    index_path = stage_directory / FIGURE_INDEX_FILE
    entries = []
    for row, figure in enumerate(figures):
        file_names = {caption: f"{row}-{column}.jpg" for column, caption in enumerate(figure.panels)}
        for caption, file_name in file_names.items():
            save_image(index_path.with_name(file_name), figure.panels[caption])
        entries.append({"section": figure.section, "title": figure.title, "panels": file_names})
    write_json(index_path, entries)


def select_worst_cases(scores: Mapping[T, float]) -> list[T]:
    """Return the keys of the lowest scores, in ascending order of score."""
    return sorted(scores, key=scores.__getitem__)[:_WORST_CASE_COUNT]


def flatten_numeric_values(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the numeric leaves by `/`-separated key, without the `per_*` groups, which are keyed by input name."""
    numbers: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and not key.startswith("per_"):
            numbers |= flatten_numeric_values(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            numbers[prefix + key] = value
    return numbers


def extract_curves(scores: Mapping[str, Any]) -> dict[str, dict[str, list[float]]]:
    """Return the curves of a result and of its labeller parts. A curve maps two axis names to values, x first."""
    parts = [scores, *(part for key, part in scores.items() if key in ("entropy", "pseudo_instances"))]
    return {name: curve for part in parts for name, curve in part.get("curves", {}).items()}
