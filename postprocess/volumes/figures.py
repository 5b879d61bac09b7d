"""Figures of slices with grids and masks, of Dice against stride, and of volume agreement."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

from dotseg.core.volumes.plan import PAPER_WINDOW_HU, is_likely_ct
from dotseg.postprocess.plots import save_figure
from dotseg.postprocess.volumes.agreement import group_comparisons

_MAX_LABEL_LENGTH = 24


@dataclass(frozen=True)
class SliceView:
    """One panel of a slice figure. Images and masks are (U, V).

    Attributes:
        truth: Drawn as a yellow contour.
        prediction: Filled in red.
        padded: The padded hits, filled in green.
        points: The (N,) u and v of grid points, and whether each is a hit. Hits are green and misses pink.
    """

    title: str
    image: np.ndarray
    truth: np.ndarray | None = None
    prediction: np.ndarray | None = None
    padded: np.ndarray | None = None
    points: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None


def save_slice_figure(path: Path, rows: Mapping[str, Sequence[SliceView]]) -> None:
    """Save a figure with one labelled row of panels for each item of `rows`."""
    columns = max(map(len, rows.values()))
    figure = Figure(figsize=(2.1 * columns, 2.4 * len(rows)), layout="constrained")
    for row_axes, (label, views) in zip(figure.subplots(len(rows), columns, squeeze=False), rows.items(), strict=True):
        for axes, view in zip(row_axes, views, strict=False):
            _draw_slice(axes, view)
        for axes in row_axes[len(views) :]:
            axes.set_axis_off()
        row_axes[0].set_ylabel(label)
    save_figure(path, figure)


def normalise_to_uint8(image: np.ndarray) -> np.ndarray:
    """Scale a slice to 8 bits: CT by the paper's window, and MRI by its 1st and 99th percentiles."""
    low, high = PAPER_WINDOW_HU if is_likely_ct(image[..., None]) else np.percentile(image, [1, 99])
    return (255 * (image - low) / (high - low or 1)).clip(0, 255).astype(np.uint8)


def _draw_slice(axes: Axes, view: SliceView) -> None:
    axes.imshow(normalise_to_uint8(view.image).T, "gray", vmin=0, vmax=255, origin="lower")
    for mask, colour in ((view.padded, "lime"), (view.prediction, "red")):
        if mask is not None:
            axes.imshow((mask.T[..., None] > 0) * np.array(to_rgba(colour, 0.45)), origin="lower")
    if view.truth is not None and view.truth.any():
        axes.contour(view.truth.T > 0, [0.5], colors="yellow", linewidths=1)
    if view.points is not None:
        u, v, is_hit = view.points
        size = min(30, 3000 / max(len(u), 1))
        axes.scatter(u, v, size, np.where(is_hit, "lime", "hotpink").tolist(), marker="+", linewidths=min(1, size / 4))
    axes.set_title(view.title, fontsize=10)
    axes.set(xticks=[], yticks=[])


def save_dice_plot(
    path: Path, curves: Mapping[int, Mapping[str, Mapping[int, float]]], full_mask_dice: Mapping[int, float]
) -> None:
    """Save one panel per training-set size. `curves` holds Dice by size, supervision and stride."""
    figure = Figure(figsize=(4.6 * len(curves), 3.6), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for axes, (size, lines) in zip(panels, curves.items(), strict=True):
        axes.axhline(full_mask_dice[size], color="grey", linestyle="--", label="full masks")
        for label, dice in lines.items():
            axes.plot(list(dice), list(dice.values()), "o-", label=label)
            axes.set_xticks(list(dice))
        axes.set(title=f"{size} training scans", xlabel="stride")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("test Dice")
    panels[0].legend()
    save_figure(path, figure)


def plot_bland_altman(scores: Mapping[str, Any], reference_name: str = "Cavalieri") -> Figure:
    """Draw a Bland-Altman panel for each class in the result of `score_against_grids`. Outliers are red and named."""
    comparisons = group_comparisons(scores["per_case"])
    columns = min(len(comparisons), 3)
    rows = -(-len(comparisons) // columns)
    figure = Figure(figsize=(4.6 * columns, 3.6 * rows), layout="constrained")
    for number, (label, comparison) in enumerate(comparisons.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        means_ml = (comparison.reference_ml + comparison.model_ml) / 2
        differences_ml = comparison.model_ml - comparison.reference_ml
        axes.scatter(means_ml, differences_ml, 18, np.where(comparison.is_outlier, "tab:red", "tab:blue").tolist())
        for index in np.flatnonzero(comparison.is_outlier):
            position = means_ml[index], differences_ml[index]
            side = "right" if means_ml[index] > np.mean(axes.get_xlim()) else "left"
            name = f" {comparison.scans[index][-_MAX_LABEL_LENGTH:]} "
            axes.text(*position, name, ha=side, color="tab:red", fontsize=8, parse_math=False)
        axes.axhline(0, color="grey", linewidth=0.5)
        agreement = comparison.agreement
        for key, style in (("bias_ml", "-"), ("lower_limit_ml", "--"), ("upper_limit_ml", "--")):
            if key in agreement:
                axes.axhline(agreement[key], color="black", linestyle=style, linewidth=1)
        axes.set_title(scores["classes"][label]["name"] or f"class {label}", parse_math=False)
        axes.set(xlabel="mean of the two (mL)", ylabel=f"model less {reference_name} (mL)")
    return figure
