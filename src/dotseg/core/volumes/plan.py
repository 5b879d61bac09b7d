"""The plan of a volume model: its spacing, patch size and intensity window, chosen from the training scans."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dotseg.core.plugins import OptionalImportPath
from dotseg.core.settings import Settings
from dotseg.core.volumes.geometry import Geometry
from dotseg.core.volumes.modality import infer_modality

Triple = tuple[int, int, int]
PAPER_WINDOW_HU = (-150.0, 500.0)
_PATCHES_PER_SCAN = 33  # the spacing is coarsened until the median scan spans at most this many patches
_WHOLE_SCAN_PATCHES = 1.7  # a scan of up to this many patches is one patch
_ORGANS_PER_PATCH = 2  # by volume, of the largest organ
_MAX_BOX_TO_ORGAN_RATIO = 10  # by volume
_MIN_PATCH_FRACTION = 0.55  # of the maximum cell count
_FINE_AXIS_MAX_RATIO = 0.7  # of voxel size to cell size, up to which a cell holds two voxels along an axis
_MIN_FEATURE_MAP_SIZE = 4  # on a CPU, torch's bfloat16 convolution has wrong gradients for a map that is 2 deep
_MAX_POOLINGS = 5
_FULL_SCHEDULE_HIT_COUNT = 150_000


class Plan(Settings):
    """Preprocessing and architecture, with all axes in RAS order. A run stores it, so that inference repeats training.

    The network predicts one value per cell. A cell may hold several voxels of the preprocessed image, which become
    input channels (space-to-depth). That gives the network fine detail at the cost of a coarse grid.
    """

    network: Literal["default", "paper"]
    classes: tuple[int, ...]
    window_hu: tuple[float, float] | None  # of the first sequence; None for MRI, which is normalised scan by scan
    spacing_mm: tuple[float, float, float] | None  # of the cells; None halves the two in-plane axes, as the paper does
    patch: Triple  # in cells
    poolings: tuple[Triple, ...]  # the downsampling factors of each stage
    width: int  # the channel count of the first stage
    # The defaults from here on are those of run format 1.
    ignores_background: bool = False  # when standardising an MRI
    voxels_per_cell: Triple = (1, 1, 1)
    sequences: int = 1
    networks: int = 1  # the ensemble size; logits are averaged
    adapts_to_scan: bool = False  # whether inference applies `adapt_probabilities`
    names: dict[int, str] = {}  # noqa: RUF012  (pydantic copies it)
    architecture: OptionalImportPath = None  # builds a user's network; a model file may not have one

    def compute_cell_shape(self, ras_geometry: Geometry) -> Triple:
        """Return the number of cells along each axis of a scan. The cells cover the scan's extent exactly."""
        x, y, z = ras_geometry.shape
        if self.spacing_mm is None:
            return -(-x // 2), -(-y // 2), z
        extent_mm = ras_geometry.spacing_mm * ras_geometry.shape
        x, y, z = (extent_mm / self.spacing_mm).round().clip(1).astype(int).tolist()
        return x, y, z

    def to_voxel_shape(self, cell_shape: Sequence[int]) -> Triple:
        """Convert a shape in cells to one in voxels of the preprocessed image."""
        x, y, z = np.multiply(cell_shape, self.voxels_per_cell).tolist()
        return x, y, z


@dataclass(frozen=True)
class ScanStatistics:
    """The properties of one training scan that planning uses."""

    ras_geometry: Geometry
    is_ct: bool
    organ_intensities: np.ndarray  # (N,), a sample of the values at its hits
    hit_count: int
    largest_organ_ml: float
    box_ml: float = 0.0  # the volume of the bounding box of all its hits


def is_likely_ct(intensities: np.ndarray, header_modality: str = "") -> bool:
    """Return whether (X, Y, Z) intensities may be Hounsfield units. See `infer_modality`."""
    return infer_modality(intensities, header_modality) != "mri"


def build_paper_plan(classes: Sequence[int], slab: Triple, width: int) -> Plan:
    """Return the plan of Silvestri and Antiga. Its five poolings are in-plane, since a slab has only ten slices."""
    return Plan(
        network="paper",
        classes=tuple(classes),
        window_hu=PAPER_WINDOW_HU,
        spacing_mm=None,
        patch=slab,
        poolings=((2, 2, 1),) * 5,
        width=width,
    )


def build_default_plan(
    scan_statistics: Sequence[ScanStatistics], classes: Sequence[int], is_ct: bool, patch_voxels: int, width: int
) -> Plan:
    """Plan for the median scan, as nnU-Net does, with a patch of at most about `patch_voxels` cells."""
    voxel_mm = np.median([scan.ras_geometry.spacing_mm for scan in scan_statistics], axis=0)
    extent_mm = np.median([scan.ras_geometry.spacing_mm * scan.ras_geometry.shape for scan in scan_statistics], axis=0)
    organ_mm3 = 1000 * np.median([scan.largest_organ_ml for scan in scan_statistics])
    # A long, thin organ needs a wider field of view than its volume implies. Small, distant ones do not.
    box_mm3 = min(1000 * np.median([scan.box_ml for scan in scan_statistics]), _MAX_BOX_TO_ORGAN_RATIO * organ_mm3)
    target_patch_mm3 = max(_ORGANS_PER_PATCH * organ_mm3, box_mm3 / _MIN_PATCH_FRACTION)
    cell_mm = _choose_cell_spacing_mm(voxel_mm, extent_mm, target_patch_mm3, patch_voxels)
    patch = _choose_patch_shape(extent_mm / cell_mm, cell_mm, organ_mm3 / cell_mm.prod(), patch_voxels)
    poolings = _choose_poolings(patch, cell_mm)
    multiple = np.prod(poolings, axis=0)
    organ_intensities = np.concatenate([scan.organ_intensities for scan in scan_statistics])
    return Plan(
        network="default",
        classes=tuple(classes),
        window_hu=_compute_window_hu(organ_intensities) if is_ct else None,
        spacing_mm=cell_mm.tolist(),
        patch=_round_to_multiple(patch, multiple),
        poolings=poolings,
        width=width,
        ignores_background=True,
        adapts_to_scan=True,
        voxels_per_cell=np.where(voxel_mm <= _FINE_AXIS_MAX_RATIO * cell_mm, 2, 1).tolist(),
    )


def _choose_cell_spacing_mm(
    voxel_mm: np.ndarray, extent_mm: np.ndarray, target_patch_mm3: float, max_cells: int
) -> np.ndarray:
    """Coarsen the spacing, finest axes first, until a patch covers enough of the scan.

    It also grows towards `target_patch_mm3`, up to twice the finest voxel size, which loses no detail.
    """
    cell_mm = voxel_mm
    while True:
        patch_mm3 = max_cells * cell_mm.prod()
        is_small_for_scan = extent_mm.prod() > _PATCHES_PER_SCAN * patch_mm3
        is_small_for_organ = target_patch_mm3 > patch_mm3 and cell_mm.min() < 2 * voxel_mm.min()
        if not (is_small_for_scan or is_small_for_organ):
            return cell_mm
        cell_mm = np.maximum(cell_mm, 1.02 * cell_mm.min())


def _choose_patch_shape(scan_shape: np.ndarray, cell_mm: np.ndarray, organ_cells: float, max_cells: int) -> np.ndarray:
    """Return the patch shape in cells. Many small steps beat few large ones, so only large organs get large patches."""
    if scan_shape.prod() <= _WHOLE_SCAN_PATCHES * max_cells:
        return scan_shape
    cell_count = np.clip(_ORGANS_PER_PATCH * organ_cells, _MIN_PATCH_FRACTION * max_cells, max_cells)
    patch = scan_shape.copy()
    while patch.prod() > cell_count:
        patch[(patch * cell_mm).argmax()] -= 1
    return patch


def _round_to_multiple(sides: np.ndarray, multiple: np.ndarray) -> Triple:
    x, y, z = ((sides / multiple).round().clip(_MIN_FEATURE_MAP_SIZE) * multiple).astype(int).tolist()
    return x, y, z


def compute_schedule_fraction(scan_statistics: Sequence[ScanStatistics], plan: Plan) -> float:
    """Return the fraction of a full schedule to train for, from 0.1 to 1. Longer training overfits few hits."""
    # A hit is sampled less often where a patch covers less of its scan.
    hits = sum(
        scan.hit_count * max(np.prod(plan.compute_cell_shape(scan.ras_geometry)) / np.prod(plan.patch), 1)
        for scan in scan_statistics
    )
    return float(np.clip((hits / _FULL_SCHEDULE_HIT_COUNT) ** 0.8, 0.1, 1))


def _choose_poolings(patch: np.ndarray, spacing_mm: np.ndarray) -> tuple[Triple, ...]:
    """Return each stage's pooling factors. An axis is pooled only once its spacing is within twice the finest."""
    poolings: list[Triple] = []
    while len(poolings) < _MAX_POOLINGS and (can_pool := patch >= 2 * _MIN_FEATURE_MAP_SIZE - 0.5).any():
        factors = 1 + (can_pool & (spacing_mm < 2 * spacing_mm[can_pool].min()))
        poolings.append(tuple(factors.tolist()))
        patch = patch / factors
        spacing_mm = spacing_mm * factors
    return tuple(poolings) or ((1, 1, 1),)


def _compute_window_hu(organ_hu: np.ndarray) -> tuple[float, float]:
    """Return the organs' intensity range, widened so that adjacent tissues keep their contrast."""
    low, high = np.percentile(organ_hu, [0.5, 99.5])
    margin = max(0.25 * (high - low), 100)
    return float(low - margin), float(high + margin)
