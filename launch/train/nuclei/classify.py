"""`dotseg nuclei classify`: a run that gives an existing detector new classes, without training a network."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.file_names import CLASSIFIER_STAGE, DENSE_FILE, VALIDATION_STAGE
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.dataset import ImageSet, build_image_set
from dotseg.datamodules.nuclei.directory import match_images_with_clicks
from dotseg.datamodules.nuclei.images.files import open_image_reader, open_raster
from dotseg.inference.nuclei.stored_model import StoredNucleiModel
from dotseg.launch.config.base import merge_config
from dotseg.launch.config.nuclei import KIND, NucleiConfig
from dotseg.launch.runs.loading import open_nuclei_model, read_history
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.nuclei.stages.classifier import fit_classifier_stage
from dotseg.launch.train.run_directory import check_run_directory, open_run_for_writing
from dotseg.launch.train.user_files import run_stage
from dotseg.postprocess.nuclei.verdicts import Verdict, read_count_errors

_INHERITED_RESULT_KEYS = ("radius_px", "finds_its_scale", "usual")
_SLIDE_CELL_PX = 1024  # the clicks of a slide are read in boxes of at most this side, plus the margin
_SLIDE_MARGIN_PX = 160


def classify_from_files(
    model_path: Path,
    images: Path,
    clicks: Path,
    output_directory: Path,
    config: NucleiConfig,
    *,
    regions: Path | None = None,
    groups: Path | None = None,
    is_complete: bool = False,
) -> dict[str, Verdict]:
    """Fit a classifier for the detector at `model_path`, write both as a run, and return each class's verdict.

    Args:
        is_complete: Whether every nucleus is clicked, so that slides can be held out to validate the counts. Tiles
            that the labelling page reserved are held out in any case.

    Raises:
        DotsegError: If the detector is not dense, the clicks have one class, or `output_directory` is a training run
            or holds the model.
    """
    model = open_nuclei_model(model_path)
    _check_model_and_output(model, output_directory)
    data = _open_labelled_images(model, images, clicks, regions, groups, config)
    if len(data.classes) < 2:
        raise DotsegError(f"{clicks}: has only the class '{data.classes[0]}'; label nuclei of at least two classes")
    has_reserved_tiles = any(image.is_validation for image in data.annotated_images)
    changes: dict[str, Any] = {} if is_complete or has_reserved_tiles else {"validation_share": 0}
    if config.min_score is None and model.min_score != model.calibration.min_score:
        changes["min_score"] = model.min_score
    config = merge_config(config, changes)

    training_images, validation_images = data.split_train_validation(config.validation_share, config.seed)
    inputs = data.fingerprint, data.groups, list(data.pixel_sizes_um.values())
    settings = config.classifier, config.min_score, [image.name for image in validation_images]
    fingerprint = compute_fingerprint(model.fingerprint, inputs, settings)
    fingerprints = {CLASSIFIER_STAGE: fingerprint, VALIDATION_STAGE: fingerprint if validation_images else None}
    stored_result = Stage(model.directory).record["result"]
    detector_result = {key: stored_result[key] for key in _INHERITED_RESULT_KEYS if key in stored_result} | {
        "calibration": model.calibration.model_dump(),
        "um_per_px": model.um_per_px,
        "channel": data.channel or model.channel,
        "images": len(training_images),
        "held_out_images": len(validation_images),
        "slides": len({image.image_name for image in training_images}),
        "held_out_slides": len({image.image_name for image in validation_images}),
        "started_from": "the starter" if model_path == Path("starter") else "an earlier model",
    }

    stage = Stage(output_directory / CLASSIFIER_STAGE)
    with open_run_for_writing(output_directory, KIND, config, fingerprints, ("min_score",)) as tracked_config:
        result = run_stage(
            stage, fingerprint, lambda _: fit_classifier_stage(stage, model.directory, detector_result, data, config)
        )
        validation_result = _validate_model(stage, fingerprint, data, tracked_config) if validation_images else {}
    return {name: error.verdict for name, error in read_count_errors(validation_result, result).items()}


def _check_model_and_output(model: StoredNucleiModel, output_directory: Path) -> None:
    if not (model.directory / DENSE_FILE).exists():
        raise DotsegError(f"{model.path}: is an MMDetection model; only a dense detector takes a classifier")
    if model.uses_rgb_fluorescence and not model.uses_format_1_levels:
        raise DotsegError(
            f"{model.path}: reads coloured fluorescence as dotseg 0.2 did; fine-tune it with train --from"
        )
    check_run_directory(output_directory, KIND)
    is_training_run = any((output_directory / name).exists() for name in ("labeller", "instances", "detector"))
    if is_training_run or output_directory.resolve() in model.directory.resolve().parents:
        raise DotsegError(f"{output_directory}: is a training run, or holds the model itself; choose a new --out")


def _validate_model(model_stage: Stage, fingerprint: str, data: ImageSet, config: NucleiConfig) -> dict[str, Any]:
    from dotseg.launch.train.nuclei.stages.validation import validate_detector  # imports torch

    stage = Stage(model_stage.directory.with_name(VALIDATION_STAGE))
    return run_stage(stage, fingerprint, lambda _: validate_detector(stage, model_stage.directory, data, config))


def _open_labelled_images(
    model: StoredNucleiModel,
    images: Path,
    clicks: Path,
    regions: Path | None,
    groups: Path | None,
    config: NucleiConfig,
) -> ImageSet:
    """Open the images as `model` reads them. Their unclicked nuclei are expected, so they are not searched for."""
    sizes_um = config.um_per_px, config.default_um_per_px
    annotated_images = match_images_with_clicks(images, clicks, regions, config.channel or model.channel, *sizes_um)
    parts = [
        replace(part, is_format_1=model.uses_format_1_levels)
        for image in annotated_images
        for part in _split_slide_by_clicks(image)
    ]
    if not parts:
        raise DotsegError(f"{clicks}: marks no nucleus in any image")
    data = build_image_set(parts, config.um_per_px, False, groups, config.default_um_per_px)
    return replace(data, history=read_history(model.directory))


def _split_slide_by_clicks(image: AnnotatedImage) -> Iterator[AnnotatedImage]:
    """Yield boxes around the clicks of a slide that has no regions, and any other image as it is."""
    annotations = image.annotations
    assert annotations
    if image.box_xyxy or not open_raster(image.image_path).is_slide:
        yield image
        return
    reader = open_image_reader(image.image_path, image.channel)
    points_xy = annotations.to_clicks(reader.shape_hw).points_xy
    cells_xy = points_xy // _SLIDE_CELL_PX
    for cell_xy in np.unique(cells_xy, axis=0):
        is_in_cell = (cells_xy == cell_xy).all(1)
        first_xy = (points_xy[is_in_cell].min(0) - _SLIDE_MARGIN_PX).clip(0)
        stop_xy = np.minimum(points_xy[is_in_cell].max(0) + _SLIDE_MARGIN_PX, reader.shape_hw[::-1])
        box_xyxy = tuple(np.r_[first_xy, stop_xy].tolist())
        yield replace(
            image,
            annotations=annotations.select_points(is_in_cell).crop_to_box(box_xyxy),
            regions=image.regions.crop_to_box(box_xyxy),
            box_xyxy=box_xyxy,
            levels=reader.levels,
            has_sparse_clicks=True,
        )
