"""`dotseg nuclei audit --truth`: answering an audit from files that have a click on every nucleus."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.core.nuclei.clicks import Clicks, deduplicate_class_names
from dotseg.datamodules.names import fold_name
from dotseg.datamodules.nuclei.directory import attach_annotations
from dotseg.launch.commands.nuclei.audit.drawing import (
    AuditOptions,
    list_model_classes,
    open_sample,
    read_counting_area,
)
from dotseg.launch.commands.nuclei.stored_results import StoredResult
from dotseg.launch.runs.audit_files import TileAnswer
from dotseg.launch.runs.audit_sample import AuditSample
from dotseg.postprocess.nuclei.audit.frame import ImageFrame
from dotseg.postprocess.nuclei.audit.truth import snap_clicks_to_nuclei


def simulate_audit(results: Sequence[StoredResult], options: AuditOptions, truth: Path) -> AuditSample:
    """Draw a sample, and finish its planned tiles from the clicks in `truth`, which also give the classes."""
    if options.classes:
        raise DotsegError("--classes does not go with --truth, whose files name the classes")
    clicks_by_name = read_truth(results, truth)
    classes = deduplicate_class_names(Counter(name for clicks in clicks_by_name.values() for name in clicks.classes))
    model_classes = list_model_classes(results)
    if not classes or set(map(fold_name, classes)) & set(map(fold_name, model_classes)):
        classes = [*model_classes, *classes]
    sample = open_sample(results, replace(options, classes=classes), is_simulated=True)

    tile_indices_by_name = defaultdict(list)
    for image, tile_index in map(sample.get_tile, range(min(sample.settings.planned_tile_count, len(sample.order)))):
        tile_indices_by_name[image.record.name].append(tile_index)
    for result, image in zip(results, sample.images, strict=True):
        if tile_indices := tile_indices_by_name[image.record.name]:
            clicks = clicks_by_name[image.record.name]
            image.save_answers(answer_tiles(result, image.frame, tile_indices, clicks, sample.settings.classes))
    return sample


def read_truth(results: Sequence[StoredResult], truth: Path) -> dict[str, Clicks]:
    """Read the clicks of every image, by its name."""
    results_by_name = {result.record.name: result for result in results}
    image_files = {name: Path(result.record.source["absolute"]) for name, result in results_by_name.items()}
    um_per_px = results[0].record.options["--um-per-px"]
    default_um_per_px = results[0].record.details["um_per_px"]
    clicks_by_name = {}
    for annotated in attach_annotations(image_files, truth, None, False, um_per_px, default_um_per_px):
        result = results_by_name[annotated.name]
        finished_shape = shapely.union_all([area.shape for area in annotated.regions.finished])
        if annotated.regions.finished and not all(
            finished_shape.buffer(1).covers(zone.shape) for zone in read_counting_area(result).zones
        ):
            raise DotsegError(
                f"{annotated.annotation_path}: marks only parts of its image as finished, but --truth needs a click "
                "on every nucleus that may be drawn; predict with those parts as --regions"
            )
        if annotated.annotations:
            clicks_by_name[annotated.name] = annotated.annotations.to_clicks(result.record.details["shape_hw"])
    if missing := [result.record.label for name, result in results_by_name.items() if name not in clicks_by_name]:
        raise DotsegError(
            f"{truth}: has no clicks for {format_truncated_list(missing)}; add them, or leave the image out with "
            f"`dotseg nuclei measure {results[0].directory} --exclude NAME`"
        )
    return clicks_by_name


def answer_tiles(
    result: StoredResult, frame: ImageFrame, tile_indices: Sequence[int], clicks: Clicks, classes: Sequence[str]
) -> dict[int, TileAnswer]:
    """Return the finished answer of each of `tile_indices`, with the clicks' classes spelt as in `classes`."""
    spellings = {fold_name(name): name for name in classes}
    pixels_xy = snap_clicks_to_nuclei(clicks.points_xy, frame.nuclei_xy, result.record.details["radius_px"])
    tile_ids = frame.compute_tile_ids(read_counting_area(result), pixels_xy)
    nuclei_by_id: dict[int, dict[str, str]] = {tile_id: {} for tile_id in frame.tile_ids[tile_indices].tolist()}
    for index in np.flatnonzero(np.isin(tile_ids, list(nuclei_by_id))):
        x, y = pixels_xy[index]
        nuclei_by_id[tile_ids[index]][f"{x},{y}"] = spellings[fold_name(clicks.classes[index])]
    answers = (TileAnswer(nuclei=nuclei, is_finished=True) for nuclei in nuclei_by_id.values())
    return dict(zip(tile_indices, answers, strict=True))
