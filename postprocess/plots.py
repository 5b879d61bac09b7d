"""Plots of curves and of image panels. They avoid pyplot, so they need no display and no global state."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from dotseg.core.files import write_atomically

Curves = Mapping[str, Mapping[str, Sequence[float]]]  # {title: {x axis name: values, y axis name: values}}
_DPI = 110
_MAX_PLOT_POINTS = 100


def save_figure(path: Path, figure: Figure) -> None:
    """Write `figure` atomically, in the format of the suffix of `path`."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=_DPI)


def save_panels(path: Path, panels: Mapping[str, np.ndarray]) -> None:
    """Write a row of RGB images, each under its title."""
    figure = Figure(figsize=(3.6 * len(panels), 3.9), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.imshow(image)
        axes.set_title(title)
        axes.set_axis_off()
    save_figure(path, figure)


def plot_curves(curves: Curves) -> Figure:
    """Plot each curve in its own axes. The y values must lie in [0, 1]."""
    figure = Figure(figsize=(3.6 * len(curves), 3), layout="constrained")
    for axes, (title, curve) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True):
        x_name, y_name = (name.replace("_", " ") for name in curve)
        axes.plot(*curve.values())
        axes.set(title=title.replace("_", " "), xlabel=x_name, ylabel=y_name, ylim=(0, 1.02))
        axes.grid(alpha=0.3)
    return figure


def render_curves_png(curves: Curves) -> bytes:
    """Return `plot_curves(curves)` as a PNG file's content."""
    return encode_png(plot_curves(curves))


def render_training_history_png(history: Mapping[str, Sequence[tuple[int, float]]]) -> bytes:
    """Plot all losses in one axes and each other metric in its own, as a PNG file's content.

    Args:
        history: (step, value) pairs by metric name. Long series are averaged over consecutive steps.
    """
    groups: dict[str, list[str]] = {"loss": []}
    for name in history:
        is_loss = name not in ("lr", "acc") and "/" not in name
        groups.setdefault("loss" if is_loss else name, []).append(name)
    figure = Figure(figsize=(3.6 * len(groups), 2.8))
    figure.subplots_adjust(0.2 / len(groups), 0.17, 0.98, 0.89, wspace=0.28)
    for axes, (title, names) in zip(figure.subplots(1, len(groups), squeeze=False)[0], groups.items(), strict=True):
        for name in names:
            bins = np.array_split(np.array(history[name]), min(len(history[name]), _MAX_PLOT_POINTS))
            steps, values = np.transpose([points.mean(0) for points in bins])
            line_style = "o-" if len(bins) < 10 else "-"
            axes.plot(steps, values, line_style, label=name)
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        if len(names) > 1:
            axes.legend(fontsize=8, loc="upper right")
    return encode_png(figure)


def encode_png(figure: Figure) -> bytes:
    """Return `figure` as a PNG file's content."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DPI)
    return buffer.getvalue()
