"""The instances stage: the COCO file that detectors train on, with pseudo-labels from clicks or with full masks."""

import logging
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.file_names import COCO_FILE
from dotseg.core.nuclei.instances import Instance
from dotseg.core.plugins import is_import_path
from dotseg.core.progress import iterate_with_progress
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.inference.nuclei.detectors import detect_without_overlaps
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.distributed.shards import PerRankResource, map_across_ranks
from dotseg.launch.report.artifacts import Figure, save_figures
from dotseg.launch.report.nuclei_figures import draw_labelling_figure, format_tile_name, log_overlay
from dotseg.launch.report.tracking import Tracker, open_wandb_run
from dotseg.launch.runs.loading import load_tracer_labeller
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.custom_labeller import load_custom_labeller
from dotseg.launch.train.nuclei.snapshot import DetectorSnapshot
from dotseg.launch.train.nuclei.stages.detection import compute_image_zoom
from dotseg.launch.train.nuclei.stages.pseudo_labels import build_pseudo_labels
from dotseg.postprocess.figures import save_image
from dotseg.postprocess.nuclei.figures import render_overlay
from dotseg.postprocess.nuclei.formats.coco import CocoImage, write_coco
from dotseg.postprocess.nuclei.formats.exports import read_entropy_map
from dotseg.postprocess.nuclei.instancing import extract_instances_from_entropy

log = logging.getLogger("dotseg")
_MAX_OVERLAY_COUNT = 12
_MAX_FIGURE_COUNT = 3


def write_instances(
    stage: Stage, data: ImageSet, config: NucleiConfig, pretrained: DetectorSnapshot | None = None
) -> dict[str, Any]:
    """Write the COCO file, and overlays of evenly spaced images.

    Args:
        pretrained: The detector that will be fine-tuned, whose outlines are combined with the tracer's.

    Returns:
        The numbers of `images`, `instances` and `clicks`, the `classes`, and the `warnings` about the data.
    """
    image_count = len(data.annotated_images)
    click_count = data.nucleus_count if data.kind == "clicks" else 0
    counts = {"images": image_count, "instances": 0, "clicks": click_count}
    overlay_interval = math.ceil(image_count / _MAX_OVERLAY_COUNT)
    examples: dict[AnnotatedImage, list[Instance]] = {}

    def iterate_and_count() -> Iterator[CocoImage]:
        coco_images = _label_images(stage.directory.parent, data, config, pretrained)
        for index, (annotated_image, coco_image) in enumerate(zip(data.annotated_images, coco_images, strict=True)):
            counts["instances"] += len(coco_image.instances)
            if index % overlay_interval == 0:
                examples[annotated_image] = coco_image.instances
            yield coco_image

    write_coco(stage.directory / COCO_FILE, iterate_and_count(), data.classes)
    label_source = config.get_label_source(data.kind)
    with open_wandb_run(stage.directory, "instances", config, labels=label_source) as tracker:
        _save_examples(stage, examples, data, tracker, has_entropy_maps=label_source == "entropy")
        tracker.log_scores(counts)
        tracker.log_file(stage.directory / COCO_FILE, "dataset")
    if data.kind == "clicks":
        log.info("%d of %d clicks have a mask", counts["instances"], click_count)
    return counts | {"classes": data.classes, "warnings": data.warnings}


def _label_images(
    run_directory: Path, data: ImageSet, config: NucleiConfig, pretrained: DetectorSnapshot | None
) -> Iterator[CocoImage]:
    """Yield each image's instances, from its masks or from the run's labeller."""
    label_source = config.get_label_source(data.kind)
    if is_import_path(label_source):  # on one thread of one rank, since a user's code may allow no more
        labeller = load_custom_labeller(label_source, tuple(data.annotated_images), config.seed)
        return map(labeller.label_image, iterate_with_progress(data.annotated_images, "Making the instances"))
    tracer = PerRankResource(partial(load_tracer_labeller, run_directory / "labeller", config.hardware))
    detector = pretrained and PerRankResource(partial(pretrained.load_detector, config.hardware))

    def detect_nuclei(annotated_image: AnnotatedImage, image: np.ndarray) -> list[Instance]:
        if not (pretrained and detector):
            return []
        zoom = compute_image_zoom(detector.value, pretrained.result, image, data.get_um_per_px(annotated_image))
        return detect_without_overlaps(detector.value, image, zoom)

    def label_image(annotated_image: AnnotatedImage) -> CocoImage:
        ignored: list[Instance] = []
        if label_source == "masks":
            image, instances = annotated_image.read_with_nuclei()
        elif label_source == "tracer":
            image, clicks = annotated_image.read_with_clicks()
            instances, ignored = build_pseudo_labels(tracer.value, image, clicks, detect_nuclei(annotated_image, image))
        else:
            image, clicks = annotated_image.read_with_clicks()
            entropy = _read_entropy_map(run_directory, annotated_image)
            instances = extract_instances_from_entropy(entropy, image, clicks, config.instancing)
        return annotated_image.to_coco_image(image.shape, instances, ignored)

    return map_across_ranks(
        label_image, data.annotated_images, "Making the instances", config.hardware, use_threads=True
    )


def _save_examples(
    stage: Stage,
    examples: dict[AnnotatedImage, list[Instance]],
    data: ImageSet,
    tracker: Tracker,
    has_entropy_maps: bool,
) -> None:
    """Save an overlay of each example, and report figures of the first few that have instances."""
    figures: list[Figure] = []
    for annotated_image, instances in examples.items():
        if data.kind == "clicks":
            image, clicks = annotated_image.read_with_clicks()
        else:
            image, clicks = annotated_image.read_image(), None
        overlay = render_overlay(image, instances, clicks, data.classes)
        save_image(stage.directory / "overlays" / f"{annotated_image.name}.jpg", overlay)
        if instances and len(figures) < _MAX_FIGURE_COUNT:
            entropy = _read_entropy_map(stage.directory.parent, annotated_image) if has_entropy_maps else None
            figures.append(
                draw_labelling_figure(
                    format_tile_name(annotated_image), image, clicks, entropy, instances, data.classes
                )
            )
            log_overlay(tracker, "instances", image, {"instances": instances})
    save_figures(stage.directory, figures)


def _read_entropy_map(run_directory: Path, annotated_image: AnnotatedImage) -> np.ndarray:
    return read_entropy_map(run_directory / "maps" / f"{annotated_image.name}.tif")
