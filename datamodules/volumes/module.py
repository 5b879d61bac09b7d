"""The LightningDataModule of both volume networks."""

from collections.abc import Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from dotseg.core.files import PathLike
from dotseg.core.progress import iterate_with_progress
from dotseg.core.volumes.plan import build_default_plan, build_paper_plan
from dotseg.datamodules.lazy_sequence import LazySequence
from dotseg.datamodules.splits import sample_subset
from dotseg.datamodules.store import ArrayStore
from dotseg.datamodules.stream import StreamDataModule
from dotseg.datamodules.volumes.cases import BACKGROUND, FIRST_CLASS, UNKNOWN, Case, list_correction_points
from dotseg.datamodules.volumes.cropped_scan import CroppedScan
from dotseg.datamodules.volumes.dataset import ScanSet, check_paper_network_modality, open_scans
from dotseg.datamodules.volumes.filled_targets import compute_filled_target
from dotseg.datamodules.volumes.patches import PatchDataset, SamplingMetadata
from dotseg.datamodules.volumes.preprocess import max_pool_target, preprocess_scan
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.datamodules.volumes.sequences import group_sequence_files
from dotseg.datamodules.volumes.sources import ScanSource, find_scans

_MAX_VALIDATION_CELLS = 2_000_000  # over all scans that are validated during training
_MAX_ANCHORS_PER_CLASS = 500  # per scan
_WITHHELD_POINT_FRACTION = 0.25


class VolumeDataModule(StreamDataModule):
    """Augmented 3-D patches for `DefaultSegmenter` and `PaperSegmenter`, from point grids or label volumes.

    All arrays have their spatial axes in RAS order. Intensities are normalised as `plan` states. In a `target`, 0 is
    background, i + 1 is `plan.classes[i]`, and -1 is unlabelled.

    A training batch has B patches:

    - `image`: (B, sequences, X, Y, Z) float32, where (X, Y, Z) is `plan.to_voxel_shape(plan.patch)`.
    - `points`: with "points" and "filled" supervision only, (B, N, 3) float32 from -1 to 1 across the patch.
    - `target`: (B, N) int16 at those points, padded with -1; with any other supervision, (B, *plan.patch).
    - `filled_target` and `filled_weight`: with "filled" supervision only, (B, *plan.patch) labels and their confidence.

    A validation batch is one scan without its zero padding, as NumPy arrays:

    - `name`: the scan's name.
    - `image`: (sequences, X, Y, Z) float16, resampled to the plan's spacing.
    - `target`: int16 over the same extent, at the scan's resolution, or the image's for grids on the paper's network.
    - `box`: the slices of that extent in the whole scan.
    - `slice_axis`: the axis, from 0 to 2, along which the grid's sections are stacked.
    - `voxel_ml`: the volume of one voxel of `target`, in mL.

    A prediction batch has `name` and `image` as above, and:

    - `shape`: the (X, Y, Z) voxel count of the scan without its zero padding.
    - `as_stored`: a function from labels of that shape to the file's shape and axis order.

    Args:
        scans: A directory of scans, or the result of `open_scans`, which has further options.
        grids: A directory of labelled grid files. Give either this or `masks`, unless `scans` is a `ScanSet`.
        masks: A directory of label volumes, for full supervision.
        predict: The scans to predict. By default, the validation scans, or the training scans if there are none.
        network: "default" plans the spacing and patch from the data. "paper" has a fixed plan, and needs CT.
        supervision: How grids become targets: "points" for the labelled points alone, "filled" for those and their
            filled masks, or "fixed-padding" or "random-padding" for squares around the hits. It is ignored with masks.
        patch_voxels: The number of cells that the default network's patch is sized for. A cell is one output voxel.
        slab: The (X, Y, Z) patch of the paper's network, in voxels of the halved scan.
        width: The channel count of the network's first stage.
        batch_size: The number of patches per step, over all ranks together.
        validation_share: The fraction of the scans to hold out, from 0 to 1. Whole groups are held out, and about 30
            scans at most.
        steps_per_epoch: The number of batches in an epoch. Every batch is newly sampled.
        workers: The number of data loader processes per rank. 0 loads in the main process.
        seed: Determines the split and every sample, for any number of workers and ranks.
        cache: The directory for the preprocessed arrays. By default, a temporary one.

    Attributes:
        plan: The spacing, patch, normalisation and classes, which a segmenter's constructor takes.
        supervision: As given, or "masks".
        training: The training cases.
        held_out: The validation cases.
        withholds_points: If set before `setup`, a random quarter of each grid's points is left out of training, and
            is all that a validation batch has.
    """

    withholds_points = False

    def __init__(
        self,
        scans: PathLike | ScanSet,
        grids: PathLike | None = None,
        *,
        masks: PathLike | None = None,
        predict: PathLike | None = None,
        network: Literal["default", "paper"] = "default",
        supervision: Literal["points", "filled", "fixed-padding", "random-padding"] = "points",
        patch_voxels: int = 64_000,
        slab: tuple[int, int, int] = (256, 256, 10),
        width: int = 16,
        batch_size: int = 2,
        validation_share: float = 0.1,
        steps_per_epoch: int = 250,
        workers: int = 0,
        seed: int = 0,
        cache: PathLike | None = None,
    ) -> None:
        super().__init__(batch_size, steps_per_epoch, workers, seed, cache)
        self.scans = scans if isinstance(scans, ScanSet) else open_scans(scans, grids, masks)
        self.predict = predict
        self.supervision = "masks" if self.scans.from_masks else supervision
        self.training, self.held_out = self.scans.split_cases(validation_share, seed)
        self.scan_statistics = list(self.scans.statistics.values())
        if network == "paper":
            check_paper_network_modality(self.scans)
            plan = build_paper_plan(self.scans.classes, slab, width)
        else:
            plan = build_default_plan(self.scan_statistics, self.scans.classes, self.scans.is_ct, patch_voxels, width)
        self.plan = plan.model_copy(update={"sequences": self.scans.sequence_count, "names": self.scans.names})

    def make_samples(self, cache: Path) -> PatchDataset:
        """Preprocess every scan into the directory `cache`, and return the patches of the training scans."""
        self.store, self.sampling_metadata = self._build_store(cache)
        self.filled_store = None
        if self.supervision == "filled":
            cases = iterate_with_progress(self.scans.cases, "Filling the grids")
            self.filled_store = ArrayStore(
                cache / "filled", (compute_filled_target(case, self.scans) for case in cases)
            )
        return self._make_patch_dataset()

    def make_validation(self, cache: Path) -> Sequence[Any]:
        """Return one batch per held-out scan. The arrays are those that `make_samples` stored."""
        return self.make_scan_batches(self.held_out)

    def make_prediction(self) -> Sequence[Any]:
        """Return one lazily loaded batch per scan to predict."""
        if self.predict is None:
            sources = {case.name: case.scan for case in self.held_out or self.training}
        else:
            sources = find_scans([Path(self.predict)])
        if self.plan.sequences > 1:
            sources = group_sequence_files(sources)
        return LazySequence(self._load_prediction_batch, list(sources.items()))

    def make_scan_batches(self, cases: Sequence[Case]) -> Sequence[Any]:
        """Return one lazily loaded validation batch for each of `cases`. `setup` must have been called."""
        return LazySequence(self._load_scan_batch, [self.scans.cases.index(case) for case in cases])

    def copy_with_held_out(self, cases: Sequence[Case], seed: int, max_validation_count: int) -> Self:
        """Return a datamodule on the same preprocessed scans that holds out `cases`.

        To keep validation during training fast, it uses at most `max_validation_count` of `cases`, and fewer if they
        are large.
        """
        self.setup()
        cell_counts = [np.prod(self.plan.compute_cell_shape(scan.ras_geometry)) for scan in self.scan_statistics]
        validation_count = min(max(int(_MAX_VALIDATION_CELLS / np.median(cell_counts)), 1), max_validation_count)
        other = copy(self)
        other.trainer = None
        other.seed = seed
        other.training = self.scans.get_training_cases(cases)
        other.held_out = list(cases)
        other.samples = other._make_patch_dataset()
        other.validation = other.make_scan_batches(sample_subset(cases, validation_count))
        return other

    def _make_patch_dataset(self) -> PatchDataset:
        metadata = {index: self.sampling_metadata[index] for index in map(self.scans.cases.index, self.training)}
        return PatchDataset(self.store, metadata, self.plan, self.supervision, self.seed, self.filled_store)

    def _load_scan_batch(self, index: int) -> dict[str, Any]:
        image, codes = self.store[index]
        metadata = self.sampling_metadata[index]
        if self.withholds_points:
            flat_indices, withheld_codes = self._withheld_points[index]
            codes = np.full(codes.shape, UNKNOWN, np.uint8)
            codes.flat[flat_indices] = withheld_codes
        return {
            "name": self.scans.cases[index].name,
            "image": image,
            "target": codes.astype(np.int16) - BACKGROUND,
            "box": metadata.box,
            "slice_axis": metadata.slice_axis,
            "voxel_ml": np.prod(metadata.spacing_mm * image.shape[1:] / codes.shape) / 1000,
        }

    def _load_prediction_batch(self, named_source: tuple[str, ScanSource]) -> dict[str, Any]:
        name, source = named_source
        scan = open_scan(source)
        cropped_scan = CroppedScan.from_scan(scan)
        return {
            "name": name,
            "image": preprocess_scan(cropped_scan.sequences, cropped_scan.geometry, self.plan),
            "shape": cropped_scan.geometry.shape,
            "as_stored": lambda labels: scan.geometry.from_ras(cropped_scan.pad_to_uncropped_shape(labels)),
        }

    def _build_store(self, directory: Path) -> tuple[ArrayStore, list[SamplingMetadata]]:
        metadata = []
        self._withheld_points: list[tuple[np.ndarray, np.ndarray]] = []
        from_masks = self.scans.from_masks

        def iterate_arrays() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for case in iterate_with_progress(self.scans.cases, "Preparing the scans"):
                scan = case.read_cropped_scan()
                image = preprocess_scan(scan.sequences, scan.geometry, self.plan)
                target = self.scans.read_target(case)[scan.box]
                # Max pooling preserves a grid's isolated voxels. It would dilate a mask.
                if self.plan.network == "paper" and not from_masks:
                    target = max_pool_target(target, image.shape[1:])
                metadata.append(_build_sampling_metadata(case, scan, self.scans, image.shape[1:], target))
                if self.withholds_points:
                    self._withheld_points.append(_withhold_points(target, self.seed))
                yield image, target

        return ArrayStore(directory, iterate_arrays()), metadata


def _withhold_points(target: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Erase a random part of the labelled points of `target` in place, and return their flat indices and codes."""
    flat_indices = np.flatnonzero(target)
    flat_indices = flat_indices[np.random.default_rng(seed).random(len(flat_indices)) < _WITHHELD_POINT_FRACTION]
    codes = target.flat[flat_indices]
    target.flat[flat_indices] = UNKNOWN
    return flat_indices, codes


def _build_sampling_metadata(
    case: Case, scan: CroppedScan, scans: ScanSet, image_shape: tuple[int, ...], target: np.ndarray
) -> SamplingMetadata:
    ras_geometry = scan.geometry
    spacing_mm = ras_geometry.spacing_mm * ras_geometry.shape / image_shape
    hits = np.column_stack(np.unravel_index(np.flatnonzero(target >= FIRST_CLASS), target.shape))
    codes = target[tuple(hits.T)]
    hits_by_class = (hits[codes == code] for code in np.unique(codes))
    anchors = [(voxels[:: 1 + len(voxels) // _MAX_ANCHORS_PER_CLASS] + 0.5) / target.shape for voxels in hits_by_class]
    if scans.from_masks:
        return SamplingMetadata(spacing_mm, scan.box, anchors)
    grid = case.read_grid()
    plane_axes = [grid.geometry.get_ras_axis(axis) for axis in range(3) if axis != grid.slice_axis]
    stride_uv = tuple(
        stride * target.shape[axis] / ras_geometry.shape[axis]
        for axis, stride in sorted(zip(plane_axes, grid.stride_uv, strict=True))
    )
    click_voxels, click_codes = list_correction_points(grid, scans.classes, scans.merge_labels)
    click_positions = (click_voxels - [span.start for span in scan.box] + 0.5) / ras_geometry.shape
    if len(click_positions):
        anchors.append(click_positions)
    slice_axis = grid.geometry.get_ras_axis(grid.slice_axis)
    return SamplingMetadata(spacing_mm, scan.box, anchors, slice_axis, stride_uv, click_positions, click_codes)
