"""`dotseg nuclei evaluate`: score predictions against label images or clicks, and a run's stages against label images.

In this module, `truth` maps names to ground-truth label images.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.core.file_names import COCO_FILE
from dotseg.core.hardware import Hardware
from dotseg.core.nuclei.instances import Instance, build_label_image
from dotseg.core.progress import iterate_with_progress
from dotseg.datamodules.directories import find_files, warn_skipped_files
from dotseg.datamodules.names import NameIndex
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage, normalise_categories
from dotseg.datamodules.nuclei.clicks.annotations import ImageAnnotations
from dotseg.datamodules.nuclei.directory import select_label_images
from dotseg.datamodules.nuclei.masks import LABEL_SUFFIXES, check_same_size, read_nuclei
from dotseg.datamodules.pairing import match_files_by_name
from dotseg.launch.config.nuclei import KIND
from dotseg.launch.runs.manifest import read_run_manifest, require_finished_stage
from dotseg.postprocess.nuclei.formats.coco import read_coco
from dotseg.postprocess.nuclei.formats.exports import read_entropy_map
from dotseg.postprocess.nuclei.metrics.clicks import ClickScores
from dotseg.postprocess.nuclei.metrics.maps import MapScore, score_entropy_map
from dotseg.postprocess.nuclei.metrics.summary import InstanceScores, summarise_map_scores


class _LabellerOutput(NamedTuple):
    """What a labeller made of one image, with the ground truth."""

    name: str
    shape_hw: tuple[int, ...]
    true_instances: list[Instance]
    map_score: MapScore | None
    pseudo_instances: list[Instance] | None


def score_predictions(
    truth: Mapping[str, Path], prediction_directory: Path, tissues: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Score predicted label images. AP uses the directory's scored COCO file, or the label images if there is none.

    Args:
        tissues: Each image's tissue type, for scores by tissue.
    """
    truth = select_label_images(truth)
    predicted_files = select_label_images(find_files([prediction_directory], LABEL_SUFFIXES))
    predicted_paths = match_files_by_name(truth, predicted_files, "prediction", prediction_directory, require_all=True)
    coco_path = prediction_directory / COCO_FILE
    detections = {}
    if coco_path.exists() and (coco := read_coco(coco_path)):
        detections = match_files_by_name(
            truth, coco, "image", coco_path, require_all=True, ignore_unmatched_candidates=True
        )
    scores = InstanceScores(tissues)
    for name, path in iterate_with_progress(truth.items(), f"Scoring {len(truth)} images"):
        true_instances, shape_hw = read_nuclei(path)
        final_instances, predicted_shape_hw = read_nuclei(predicted_paths[name])
        check_same_size(predicted_paths[name], predicted_shape_hw, path, shape_hw)
        scored_instances = final_instances
        if name in detections:
            check_same_size(coco_path, detections[name].shape_hw, path, shape_hw)
            scored_instances = normalise_categories(detections[name]).instances
        scores.add_image(name, true_instances, shape_hw, final_instances, scored_instances)
    return scores.compute_metrics()


def score_against_clicks(predictions: Iterable[AnnotatedImage], within_px: float | None) -> dict[str, Any]:
    """Score predictions against clicks, except those that began as a model's suggestions.

    Args:
        predictions: From `attach_annotations`, with predicted label images in place of the images.
        within_px: If set, a click matches a centroid within this distance instead of the nucleus under it.
    """
    predictions = list(predictions)
    suggested_paths = [prediction.annotation_path for prediction in predictions if prediction.is_suggested]
    warn_skipped_files(suggested_paths, "its clicks began as a model's suggestions")
    unbiased_predictions = [prediction for prediction in predictions if not prediction.is_suggested]
    scores = ClickScores(within_px)
    for prediction in iterate_with_progress(unbiased_predictions, "Scoring against the clicks"):
        assert prediction.annotations
        instances, shape_hw = read_nuclei(prediction.image_path)
        clicks = prediction.annotations.to_clicks(shape_hw)
        scores.add_image(prediction.name, clicks, instances, prediction.get_annotated_mask(shape_hw))
    metrics = scores.compute_metrics()
    return metrics | {"per_class_counts": scores.get_class_counts(metrics.get("classes", ()))}


def score_stored_stages(run_directory: Path, truth: Mapping[str, Path]) -> dict[str, Any]:
    """Score the pseudo-instances, and any entropy maps, that a run made of its training images."""
    coco = read_coco(require_finished_stage(run_directory, KIND, "instances").directory / COCO_FILE)
    maps_directory = None
    if read_run_manifest(run_directory, KIND)["stages"].get("maps"):
        maps_directory = require_finished_stage(run_directory, KIND, "maps").directory

    name_index = NameIndex(coco)
    matches = {path: name_index.find_match(name) for name, path in select_label_images(truth).items()}
    truth_paths = {match.name: path for path, match in matches.items() if match}
    unmatched_paths = [path for path, match in matches.items() if not match]
    if not truth_paths:
        raise DotsegError(
            f"{format_truncated_list(unmatched_paths)}: {run_directory} did not train on these; "
            "pass --images to score other images"
        )
    warn_skipped_files(unmatched_paths, "the run has no image of the same name")

    def iterate_outputs() -> Iterator[_LabellerOutput]:
        for name, path in iterate_with_progress(truth_paths.items(), "Scoring the run's stages"):
            true_instances, shape_hw = read_nuclei(path)
            check_same_size(path, shape_hw, Path(coco[name].file_name), coco[name].shape_hw)
            entropy_map = read_entropy_map(maps_directory / f"{name}.tif") if maps_directory else None
            map_score = _score_entropy_map(entropy_map, true_instances)
            yield _LabellerOutput(name, shape_hw, true_instances, map_score, coco[name].instances)

    return _summarise_outputs(iterate_outputs(), has_maps=maps_directory is not None)


def score_labeller(
    run_directory: Path,
    annotated_images: Iterable[AnnotatedImage],
    clicks: Mapping[str, ImageAnnotations] | None,
    hardware: Hardware | None = None,
) -> dict[str, Any]:
    """Score a run's labeller on other images.

    Args:
        annotated_images: The images, paired with their ground-truth label images.
        clicks: By image name. Without them there are no pseudo-instances, so only entropy maps are scored.
    """
    # These import torch, which the other scores do not need.
    from dotseg.launch.distributed.shards import PerRankResource, map_across_ranks
    from dotseg.launch.runs.loading import load_labeller, open_labeller

    stored = open_labeller(run_directory)
    if clicks is None and stored.kind == "tracer":
        raise DotsegError(f"{run_directory}: its labeller outlines clicks, so pass --clicks too")
    hardware = hardware or Hardware()
    labeller = PerRankResource(partial(load_labeller, stored, hardware))

    def label_image(annotated_image: AnnotatedImage) -> _LabellerOutput:
        annotated_image = replace(annotated_image, channel=stored.channel, is_format_1=stored.is_format_1)
        image, true_instances = annotated_image.read_with_nuclei()
        image_clicks = None if clicks is None else clicks[annotated_image.name].to_clicks(image.shape)
        entropy_map, instances = labeller.value.predict(image, image_clicks)
        map_score = _score_entropy_map(entropy_map, true_instances)
        return _LabellerOutput(annotated_image.name, image.shape[:2], true_instances, map_score, instances)

    outputs = map_across_ranks(label_image, list(annotated_images), "Scoring the labeller", hardware)
    return _summarise_outputs(outputs, has_maps=stored.kind == "entropy")


def _score_entropy_map(entropy_map: np.ndarray | None, true_instances: list[Instance]) -> MapScore | None:
    if entropy_map is None:
        return None
    return score_entropy_map(entropy_map, build_label_image(true_instances, entropy_map.shape) > 0)


def _summarise_outputs(outputs: Iterable[_LabellerOutput], has_maps: bool) -> dict[str, Any]:
    map_scores = []
    instance_scores = InstanceScores()
    for name, shape_hw, true_instances, map_score, pseudo_instances in outputs:
        if map_score:
            map_scores.append(map_score)
        if pseudo_instances is not None:
            instance_scores.add_image(name, true_instances, shape_hw, pseudo_instances, pseudo_instances)
    summary = {}
    if has_maps:
        summary["entropy"] = summarise_map_scores(map_scores)
    if instance_scores.per_image:
        summary["pseudo_instances"] = instance_scores.compute_metrics()
    return summary
