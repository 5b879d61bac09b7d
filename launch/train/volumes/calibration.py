"""Completing a trained model's calibration: intervals, failures, and statistics for out-of-distribution flags."""

from collections.abc import Sequence

import numpy as np

from dotseg.datamodules.volumes.dataset import ScanSet
from dotseg.inference.volumes.calibration import VolumeCalibration
from dotseg.launch.train.volumes.validation import ModelEvaluation, ScanEvaluation
from dotseg.postprocess.volumes.correction import Correction, describe_failure
from dotseg.postprocess.volumes.intervals import compute_interval_margin, compute_volume_range_ml
from dotseg.postprocess.volumes.out_of_distribution import ReferenceStatistics


def fit_calibration(
    scans: ScanSet, evaluation: ModelEvaluation, training_digests: list[str] | None
) -> VolumeCalibration:
    """Fit a model's calibration. Training scans add to the reference statistics, and test the unvalidated classes."""
    corrections, held_out, training = evaluation
    features = [scan.organ_features for scan in (*held_out, *training)]
    max_spacings_mm = [float(statistics.ras_geometry.spacing_mm.max()) for statistics in scans.statistics.values()]
    completed_corrections = []
    for label, (class_number, correction) in enumerate(zip(scans.classes, corrections, strict=True), 1):
        correction = _add_interval(correction, label, held_out, scans.list_volumes_ml(class_number))
        completed_corrections.append(_add_failure(correction, label, held_out, training))
    return VolumeCalibration(
        corrections=completed_corrections,
        usual=[ReferenceStatistics.from_scans(features, label) for label in range(1, len(scans.classes) + 1)],
        thickest_mm=(min(max_spacings_mm), max(max_spacings_mm)),
        learnt=training_digests,
    )


def _add_interval(
    correction: Correction, label: int, held_out: Sequence[ScanEvaluation], annotated_volumes_ml: Sequence[float]
) -> Correction:
    """Fit the interval. With too few scans, `correction` is unchanged, so a pretrained model keeps its own."""
    ranged = correction.model_copy(update={"volume_range_ml": compute_volume_range_ml(annotated_volumes_ml)})
    in_range = [evaluation for evaluation in held_out if ranged.is_in_volume_range(evaluation.volumes_ml[label])]
    hits, predicted, true_positives = _count_points(in_range, label)
    margin = compute_interval_margin(hits, predicted, true_positives, has_fitted_offset=bool(correction.offset))
    return correction if margin is None else ranged.model_copy(update={"margin": margin})


def _add_failure(
    correction: Correction, label: int, held_out: Sequence[ScanEvaluation], training: Sequence[ScanEvaluation]
) -> Correction:
    for evaluations in (held_out, training):
        hit_count, predicted_count, true_count = _count_points(evaluations, label).sum(1)
        if hit_count:
            failure = describe_failure(2 * true_count / (hit_count + predicted_count), evaluations is held_out)
            return correction.model_copy(update={"failure": failure})
    return correction


def _count_points(evaluations: Sequence[ScanEvaluation], label: int) -> np.ndarray:
    """Return the (3, scans) counts of a class's hits, predicted points and true positives."""
    matrices = (evaluation.confusion_matrix for evaluation in evaluations)
    counts = [(matrix[label].sum(), matrix[:, label].sum(), matrix[label, label]) for matrix in matrices]
    return np.reshape(counts, (-1, 3)).T
