"""The table of each row's difference from its baseline."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dotseg.core.file_names import COCO_FILE
from dotseg.core.nuclei.instances import build_label_image
from dotseg.core.progress import iterate_with_progress
from dotseg.datamodules.nuclei.masks import read_nuclei
from dotseg.datamodules.pairing import match_files_by_name
from dotseg.launch.experiments.bootstrap import draw_resamples, format_paired_difference, resample_mean
from dotseg.launch.experiments.nuclei.pipeline_runs import DetectorRun
from dotseg.launch.experiments.nuclei.study import Study
from dotseg.launch.report.page import ResultTable
from dotseg.launch.runs.stage import Stage
from dotseg.postprocess.nuclei.formats.coco import read_coco
from dotseg.postprocess.nuclei.metrics.average_precision import AveragePrecision, compute_average_precisions
from dotseg.postprocess.nuclei.metrics.overlap import compute_mask_overlaps


def build_difference_table(studies: Sequence[Study], runs: Sequence[DetectorRun]) -> ResultTable:
    """Compare each run with its baseline, on the same resamples of the test images and of the seeds' `studies`."""
    scores = {  # (metrics, seeds, 1 + resamples)
        run.name: np.stack(
            [_resample_scores(study, study.output_directory / run.name / "test") for study in studies], 1
        )
        for run in iterate_with_progress(runs, "Resampling the test scores")
    }
    image_count = len(studies[0].test_set.annotated_images)
    rows = []
    for run in runs:
        if baseline := run.baseline:
            pairs = zip(scores[run.name], scores[baseline.name], strict=True)
            differences = [format_paired_difference(*pair, image_count) for pair in pairs]
            rows.append([run.title, run.detector_name, baseline.title, baseline.detector_name, *differences])
    header = ["labels", "detector", "baseline labels", "baseline detector", "mask AP", "AJI", "bPQ"]
    return ResultTable("differences", "Differences from the baseline", header, rows)


def _resample_scores(study: Study, test_directory: Path) -> np.ndarray:
    """Return mask AP, AJI and bPQ, as (3, 1 + resamples)."""
    names = [image.name for image in study.test_set.annotated_images]
    scores_by_name = Stage(test_directory).record["result"]["per_image"]
    rows = [scores_by_name[name] for name in names]
    aji, pq = np.array([(row["aji"], row["pq"]) if row["true"] else (np.nan, np.nan) for row in rows]).T
    tissues = np.array([study.tissues.get(name, "") for name in names])
    mask_ap = _resample_mask_ap(study, test_directory / "predictions" / COCO_FILE, [row["true"] for row in rows])
    return np.stack([mask_ap, resample_mean(aji), resample_mean(pq, tissues)])


def _resample_mask_ap(study: Study, coco_path: Path, true_counts: Sequence[int]) -> np.ndarray:
    """AP pools the detections of all images, so each resample repeats an image's detections as often as it is drawn."""
    label_paths = {image.name: image.annotation_path for image in study.test_set.annotated_images}
    predictions = match_files_by_name(
        label_paths, read_coco(coco_path), "image", coco_path, require_all=True, ignore_unmatched_candidates=True
    )
    matches = AveragePrecision()
    for name, label_path in label_paths.items():
        true_instances, shape_hw = read_nuclei(label_path)
        detections = predictions[name].instances
        overlaps = compute_mask_overlaps(build_label_image(true_instances, shape_hw), detections)
        scores = np.array([detection.score for detection in detections])
        matches.add_image(overlaps.true_indices, overlaps.predicted_indices, overlaps.iou, scores, len(true_instances))
    hits, image_indices = matches.sort_hits()

    def compute_ap(image_counts: np.ndarray) -> float:
        true_count = int(image_counts @ true_counts)
        resampled_hits = np.repeat(hits, image_counts[image_indices], axis=1)
        return float(np.mean(compute_average_precisions(resampled_hits, true_count))) if true_count else np.nan

    distinct_resamples, inverse = np.unique(draw_resamples(len(label_paths)), axis=0, return_inverse=True)
    return np.array([compute_ap(image_counts) for image_counts in distinct_resamples])[inverse.ravel()]
