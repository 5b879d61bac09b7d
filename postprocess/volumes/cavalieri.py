"""The Cavalieri estimate of volume, with the Gundersen-Jensen coefficient of error."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from dotseg.core.settings import Settings
from dotseg.core.volumes.grid import UNLABELLED, Grid

# The weight of the variance between sections. Gundersen and Jensen have 1/12 for an area profile with
# jumps and 1/240 for one without; real organs lie between, where 1/24 gives the nominal coverage.
_ALPHA_BY_PROFILE = {"rough": 1 / 12, "organ": 1 / 24, "smooth": 1 / 240}
# Below either minimum, the confidence interval's coverage is far below 95%.
_MIN_HITS = 10
_MIN_SECTIONS = 3
Z_95 = 1.96
_TARGET_HITS = 200
_TARGET_SECTIONS = 10
_MIN_HITS_BESIDE_EMPTY_SECTION = 3


class ErrorModel(Settings):
    """The assumptions on an organ's shape that the coefficient of error depends on."""

    shape_factor: Annotated[float, Field(ge=3.5)] = 5.0  # perimeter over root area; a circle has 3.545
    profile: Literal["rough", "organ", "smooth"] = "organ"


@dataclass(frozen=True)
class CavalieriEstimate:
    """The volume of one class, estimated from a grid.

    Attributes:
        ce: The coefficient of error, which is the standard error over the volume. None if the grid is too coarse.
        sections: The number of sections that have a hit.
        touches_edge: Whether the organ may continue beyond the scan.
        flags: Reasons to check the estimate, separated by semicolons, or "".
    """

    volume_ml: float
    ce: float | None
    hits: int
    sections: int
    touches_edge: bool
    flags: str

    @property
    def interval_ml(self) -> tuple[float, float] | None:
        """The 95% confidence interval, or None if the grid is too coarse."""
        return None if self.ce is None else compute_cavalieri_interval_ml(self.volume_ml, self.ce)


def compute_cavalieri_interval_ml(volume_ml: float, ce: float) -> tuple[float, float]:
    """Return the 95% confidence interval of a volume whose coefficient of error is `ce`."""
    margin_ml = Z_95 * ce * volume_ml
    return max(volume_ml - margin_ml, 0), volume_ml + margin_ml


def compute_coefficient_of_error(hits_per_section: np.ndarray, error_model: ErrorModel) -> float:
    """Return the Gundersen-Jensen coefficient of error for the (N,) hit counts of consecutive sections."""
    hits = np.asarray(hits_per_section, float)
    lag_0 = hits @ hits
    lag_1 = hits[1:] @ hits[:-1]
    lag_2 = hits[2:] @ hits[:-2]
    noise_variance = 0.0724 * error_model.shape_factor * np.sqrt(np.count_nonzero(hits) * hits.sum())
    section_variance = _ALPHA_BY_PROFILE[error_model.profile] * (3 * (lag_0 - noise_variance) - 4 * lag_1 + lag_2)
    return float(np.sqrt(max(section_variance, 0) + noise_variance) / hits.sum())


def estimate_volume(grid: Grid, label: int, error_model: ErrorModel | None = None) -> CavalieriEstimate:
    """Estimate the volume of the class `label` from a completely labelled grid."""
    hits = np.array([np.count_nonzero(section.values == label) for section in grid.sections], int)
    hit_count = int(hits.sum())
    section_count = int(np.count_nonzero(hits))
    is_coarse = hit_count < _MIN_HITS or section_count < _MIN_SECTIONS
    touches_edge = hit_count > 0 and (bool(hits[0] or hits[-1]) or _has_hit_near_edge(grid, label))
    flags = []
    if is_coarse:
        flags.append(_format_coarse_grid_flag(grid, hit_count, section_count))
    if touches_edge:
        flags.append("may reach past the scan's edge")
    for index in _find_empty_interior_sections(grid, hits):
        flags.append(f"section {index + 1} has no hit, though its neighbours have: check it")
    ce = None if is_coarse else compute_coefficient_of_error(hits, error_model or ErrorModel())
    return CavalieriEstimate(hit_count * grid.point_ml, ce, hit_count, section_count, touches_edge, "; ".join(flags))


def _find_empty_interior_sections(grid: Grid, hits: np.ndarray) -> list[int]:
    """Return the indices of labelled sections with no hit between two that have several, as a skipped one has."""
    return [
        index
        for index in range(1, len(hits) - 1)
        if hits[index] == 0
        and min(hits[index - 1], hits[index + 1]) >= _MIN_HITS_BESIDE_EMPTY_SECTION
        and UNLABELLED not in grid.sections[index].values
    ]


def _compute_cell_size_mm(grid: Grid) -> np.ndarray:
    """Return the (3,) distance between points along each storage axis."""
    return grid.geometry.spacing_mm * np.insert(grid.stride_uv, grid.slice_axis, grid.slice_step)


def _has_hit_near_edge(grid: Grid, label: int) -> bool:
    """Return whether a hit is within the grid's widest step of an edge, since an organ can pass between points."""
    margin_voxels = np.ceil(_compute_cell_size_mm(grid).max() / grid.geometry.spacing_mm - 1e-3)
    for section in (section for section in grid.sections if label in section.values):
        hits_uv = np.column_stack(grid.compute_points_uv(section.offset))[section.values == label]
        voxels = np.insert(hits_uv, grid.slice_axis, section.index, axis=1)
        if (voxels < margin_voxels).any() or (voxels >= grid.geometry.shape - margin_voxels).any():
            return True
    return False


def _compute_target_grid(grid: Grid, hit_count: int, section_count: int) -> tuple[float, int]:
    """Return a point spacing in mm and a slice step. An organ without a hit is assumed to be the size of one."""
    slice_step = max(int(grid.slice_step * max(section_count, 1) / _TARGET_SECTIONS), 1)
    volume_mm3 = 1000 * max(hit_count, 1) * grid.point_ml
    slice_mm = grid.geometry.spacing_mm[grid.slice_axis]
    pixel_mm = np.delete(grid.geometry.spacing_mm, grid.slice_axis).min()
    return max(np.sqrt(volume_mm3 / (_TARGET_HITS * slice_step * slice_mm)), pixel_mm), slice_step


def suggest_grid_options(grid: Grid, hit_count: int, section_count: int) -> str:
    """Return the command-line options that would give an organ with these counts about 200 hits."""
    spacing_mm, slice_step = _compute_target_grid(grid, hit_count, section_count)
    return f"--spacing-mm {spacing_mm:.2g} --every {slice_step}"


def _format_coarse_grid_flag(grid: Grid, hit_count: int, section_count: int) -> str:
    cause = "the grid is too coarse" if hit_count else "the organ is absent, or the grid is too coarse"
    if section_count < _MIN_SECTIONS <= hit_count and grid.slice_step == 1:
        spacing_mm, _ = _compute_target_grid(grid, hit_count, section_count)
        return f"{cause}, since the organ spans too few slices: try another --axis, with --spacing-mm {spacing_mm:.2g}"
    return f"{cause}: try {suggest_grid_options(grid, hit_count, section_count)}"
