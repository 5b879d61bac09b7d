"""Evaluating trained networks on the annotated points of scans, and fitting their post-processing there."""

import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dotseg.core.hardware import Hardware
from dotseg.core.progress import iterate_with_progress
from dotseg.datamodules.volumes.cases import Case
from dotseg.datamodules.volumes.module import VolumeDataModule
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.inference.volumes.validation_predictor import ValidationPredictor
from dotseg.launch.report.volume_figures import EvaluatedSlice, select_worst_slice
from dotseg.launch.train.budget import compute_partial_deadline, compute_remaining_seconds, iterate_until_deadline
from dotseg.lightning_modules.volumes.inference import Segmentation, filter_components
from dotseg.postprocess.volumes.components import remove_small_components
from dotseg.postprocess.volumes.correction import (
    PROBABILITY_EXPONENT,
    ZERO_OFFSET_INDEX,
    Correction,
    PointCounts,
    fit_correction,
)
from dotseg.postprocess.volumes.out_of_distribution import OrganFeatures, compute_organ_features
from dotseg.postprocess.volumes.point_scores import compute_confusion_matrix
from dotseg.postprocess.volumes.soft_mask import SoftMask

HELD_OUT_MASK_DIRECTORY = "held_out"
_FIRST_PASS_TIME_FRACTION = 0.85


class Fold(NamedTuple):
    """Scans, and the directories of the networks that together segment them."""

    cases: Sequence[Case]
    directories: Sequence[Path]


@dataclass(frozen=True)
class ScanEvaluation:
    """The post-processed prediction of one scan. Label 0 is the background, and label i is the plan's i-th class.

    Attributes:
        fold_number: From 1.
        confusion_matrix: (true label, predicted label) point counts.
        volumes_ml: (labels,) predicted volumes.
        organ_features: By label.
    """

    name: str
    fold_number: int
    confusion_matrix: np.ndarray
    volumes_ml: np.ndarray
    voxel_ml: float
    organ_features: dict[int, OrganFeatures]
    worst_slice: EvaluatedSlice


class ModelEvaluation(NamedTuple):
    """A model's post-processing, and its results with that post-processing."""

    corrections: list[Correction]  # by label, from 1
    held_out: list[ScanEvaluation]  # of scans that the evaluating network did not train on
    training: list[ScanEvaluation]  # of other scans


class _RawPrediction(NamedTuple):
    """A held-out scan before post-processing. Its mask is compressed, since those of all scans are kept."""

    confusion_matrices: np.ndarray  # (2, logit offsets, true, predicted), before and after component filtering
    compressed_mask: bytes
    uncertainties: np.ndarray


@dataclass(frozen=True)
class Validator:
    """Evaluates networks on the scans of `data`. At a deadline, the remaining scans are left out.

    Attributes:
        scan_s: The estimated time for one network on one scan.
    """

    data: VolumeDataModule
    hardware: Hardware
    scan_s: float = 0.0

    def evaluate_folds(
        self,
        folds: Sequence[Fold],
        corrections: Sequence[Correction],
        deadline: float | None,
        title: str,
        min_count: int = 1,
    ) -> list[ScanEvaluation]:
        """Evaluate at least `min_count` scans with the given post-processing."""
        evaluations = []
        scans = self._iterate_scans(folds, title)
        estimate_s = self.scan_s * len(folds[0].directories)
        for fold_number, case, predictor in iterate_until_deadline(scans, deadline, min_count, estimate_s):
            batch = self.data.make_scan_batches([case])[0]
            segmentation = predictor.predict_with_corrections(batch["image"], batch["target"].shape, corrections)
            evaluations.append(self._evaluate_scan(fold_number, case, segmentation))
        return evaluations

    def fit_and_evaluate_folds(
        self, folds: Sequence[Fold], deadline: float | None, mask_directory: Path | None = None
    ) -> ModelEvaluation:
        """Fit the post-processing on held-out scans, and evaluate them with it.

        Args:
            mask_directory: Receives each scan's mask as NIfTI, unless it is None.
        """
        start_time = time.time()
        scans = self._iterate_scans(folds, "Validating on the held-out scans")
        first_pass_deadline = compute_partial_deadline(deadline, _FIRST_PASS_TIME_FRACTION)
        raw_predictions = {
            (fold_number, case, predictor): self._predict_raw(predictor, case)
            for fold_number, case, predictor in iterate_until_deadline(scans, first_pass_deadline)
        }
        has_time_to_repeat = compute_remaining_seconds(deadline) > time.time() - start_time
        corrections = self._fit_corrections(list(raw_predictions.values()), allow_offset=has_time_to_repeat)
        evaluations = []
        for (fold_number, case, predictor), raw in raw_predictions.items():
            batch = self.data.make_scan_batches([case])[0]
            shape = batch["target"].shape
            if any(correction.offset for correction in corrections):
                segmentation = predictor.predict_with_corrections(batch["image"], shape, corrections)
            else:
                raw_mask = SoftMask(*np.frombuffer(zlib.decompress(raw.compressed_mask), np.uint8).reshape(2, *shape))
                segmentation = Segmentation(filter_components(raw_mask, corrections), raw.uncertainties)
            evaluations.append(self._evaluate_scan(fold_number, case, segmentation))
            if mask_directory:
                mask = predictor.build_scan_mask(batch["image"], segmentation.labels, case.read_cropped_scan())
                open_scan(case.scan).write_labels(mask_directory / f"{case.name}.nii.gz", mask, self.data.plan.names)
        return ModelEvaluation(corrections, evaluations, [])

    def _iterate_scans(self, folds: Sequence[Fold], title: str) -> Iterator[tuple[int, Case, ValidationPredictor]]:
        scans = []
        for fold_number, fold in enumerate(folds, 1):
            if fold.cases:
                predictor = ValidationPredictor(fold.directories, self.data.plan, self.hardware)
                scans += [(fold_number, case, predictor) for case in fold.cases]
        return iterate_with_progress(scans, title) if scans else iter(())

    def _predict_raw(self, predictor: ValidationPredictor, case: Case) -> _RawPrediction:
        batch = self.data.make_scan_batches([case])[0]
        target = batch["target"]
        class_count = len(self.data.plan.classes)
        segmentations = predictor.predict_at_logit_offsets(batch["image"], target.shape)
        matrices = np.zeros((2, len(segmentations), class_count + 1, class_count + 1), np.int64)
        exponents = dict.fromkeys(range(1, class_count + 1), PROBABILITY_EXPONENT)
        for index, segmentation in enumerate(segmentations):
            filtered_labels = remove_small_components(segmentation.mask, exponents).labels
            matrices[0, index] = compute_confusion_matrix(target, segmentation.labels, class_count)
            matrices[1, index] = compute_confusion_matrix(target, filtered_labels, class_count)
        mask, uncertainties = segmentations[ZERO_OFFSET_INDEX]
        return _RawPrediction(matrices, zlib.compress(np.stack(mask).tobytes(), 1), uncertainties)

    def _fit_corrections(self, raw_predictions: Sequence[_RawPrediction], allow_offset: bool) -> list[Correction]:
        plan = self.data.plan
        # The paper's network and the padding baselines are reproduced without corrections.
        if not raw_predictions or plan.network == "paper" or self.data.supervision.endswith("padding"):
            return [Correction()] * len(plan.classes)
        matrices = np.array([raw.confusion_matrices for raw in raw_predictions])
        corrections = []
        for label in range(1, len(plan.classes) + 1):
            hit_counts = matrices[:, 0, ZERO_OFFSET_INDEX, label].sum(-1)
            counts = PointCounts(hit_counts, matrices[..., label].sum(-1), matrices[..., label, label])
            corrections.append(fit_correction(counts, allow_offset))
        return corrections

    def _evaluate_scan(self, fold_number: int, case: Case, segmentation: Segmentation) -> ScanEvaluation:
        batch = self.data.make_scan_batches([case])[0]
        image, target, voxel_ml = batch["image"], batch["target"], batch["voxel_ml"]
        labels = segmentation.labels
        class_count = len(self.data.plan.classes)
        geometry = open_scan(case.scan).geometry
        return ScanEvaluation(
            name=case.name,
            fold_number=fold_number,
            confusion_matrix=compute_confusion_matrix(target, labels, class_count),
            volumes_ml=np.bincount(labels[labels > 0], minlength=class_count + 1) * voxel_ml,
            voxel_ml=voxel_ml,
            organ_features=compute_organ_features(image, labels, voxel_ml, segmentation.uncertainties),
            worst_slice=select_worst_slice(image[0], target, labels, batch["slice_axis"], geometry, batch["box"]),
        )
