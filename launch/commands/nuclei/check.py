"""`dotseg nuclei check`: the clicks as dotseg reads them, as plain tables and drawn on their images."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.core.nuclei.clicks import Clicks
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.clicks.table import write_clicks
from dotseg.datamodules.nuclei.dataset import get_validated_classes
from dotseg.datamodules.nuclei.images.files import redact_image_path
from dotseg.datamodules.nuclei.inspection import ClickValidator, sort_by_click_count
from dotseg.launch.commands.batches import process_inputs
from dotseg.launch.runs.migrations import migrate_output_directory
from dotseg.launch.runs.results import OVERLAY_PATTERN, OutputDirectory, ResultRecord, open_output_directory
from dotseg.postprocess.figures import save_image
from dotseg.postprocess.nuclei.figures import render_overlay

log = logging.getLogger("dotseg")
_COMMAND = "nuclei check"
_TABLE_PATTERN = "{}.csv"


def check_annotations(
    annotated_images: Sequence[AnnotatedImage], output_directory: Path, overwrite: bool = False
) -> str:
    """Write each image's clicks as a table and an overlay, validate them, and return a line with their counts.

    Args:
        overwrite: Whether to replace files that the user made or changed, which are then set aside.

    Raises:
        DotsegError: After all images are written, if the clicks of any are implausible.
    """
    for annotated_image in annotated_images:
        if annotated_image.annotation_path.resolve().parent == output_directory.resolve():
            raise DotsegError(
                f"{annotated_image.annotation_path}: the tables would land among the click files; choose another --out"
            )
    parts_by_name: dict[str, list[AnnotatedImage]] = defaultdict(list)  # a slide has one part per region
    for annotated_image in sort_by_click_count(annotated_images):
        parts_by_name[annotated_image.image_name].append(annotated_image)
    validator = ClickValidator()
    class_counts: list[Counter[str]] = []

    with open_output_directory(output_directory, _COMMAND) as results:
        migrate_output_directory(output_directory)
        records = results.read_records()
        input_paths = [path for annotated_image in annotated_images for path in annotated_image.files]
        results.check_file_names(parts_by_name, (_TABLE_PATTERN, OVERLAY_PATTERN), input_paths, overwrite)

        def check_image(name: str, _path: str) -> None:
            is_kept = not overwrite and name in records and _warn_if_changed(results, records[name])
            try:
                clicks, overlays, messages = _inspect_parts(parts_by_name[name], validator)
            except Exception:
                if name in records and not is_kept:
                    results.save_record(ResultRecord(name, _COMMAND))  # which removes the outdated files
                raise
            class_counts.append(Counter(clicks.classes))
            if not is_kept:
                with results.open_transaction(ResultRecord(name, _COMMAND)) as directory:
                    write_clicks(directory / _TABLE_PATTERN.format(name), clicks)
                    for part_name, overlay in overlays.items():
                        save_image(directory / OVERLAY_PATTERN.format(part_name), overlay)
            if messages:
                raise DotsegError(messages[0])

        paths = {name: redact_image_path(parts[0].image_path) for name, parts in parts_by_name.items()}
        process_inputs(paths, f"Checking {len(paths)} images", check_image)
    clicks_directory = annotated_images[0].annotation_path.parent
    total_counts: Counter[str] = Counter()
    for counts in class_counts:
        total_counts.update(counts)
    classes = get_validated_classes(total_counts, clicks_directory)
    validator.check_dataset(clicks_directory)
    return _format_click_summary(class_counts, classes)


def _warn_if_changed(results: OutputDirectory, record: ResultRecord) -> bool:
    changed_files = {*results.find_changed_files(record), *record.user_files}
    paths = [results.path / file for file in sorted(changed_files) if (results.path / file).exists()]
    if paths:
        log.warning(
            "%s: may hold your corrections, so the files of %s stay as they are; --overwrite moves them to replaced/",
            format_truncated_list(paths),
            record.name,
        )
    return bool(paths)


def _inspect_parts(
    parts: Sequence[AnnotatedImage], validator: ClickValidator
) -> tuple[Clicks, dict[str, np.ndarray], list[str]]:
    """Return an image's clicks, the overlay of each part, and the validator's error messages."""
    points_xy = []
    classes: list[str] = []
    overlays = {}
    messages = []
    for part in parts:
        image, clicks = part.read_with_clicks()
        if message := validator.find_image_error(part, image, clicks.points_xy, part.get_annotated_mask(image.shape)):
            messages.append(message)
        training_mask = validator.exclude_unclicked_tissue(part).get_annotated_mask(image.shape)
        dimmed_image = np.where(training_mask[..., None], image, image // 2)
        overlays[part.name] = render_overlay(dimmed_image, clicks=clicks)
        origin_xy = part.box_xyxy[:2] if part.box_xyxy else (0, 0)
        points_xy.append(clicks.points_xy + origin_xy)
        classes += clicks.classes
    return Clicks(np.concatenate(points_xy), classes), overlays, messages


def _format_click_summary(class_counts: Sequence[Counter[str]], classes: Sequence[str]) -> str:
    totals = Counter(name.casefold() for counts in class_counts for name in counts.elements())
    line = f"{totals.total()} clicks in {len(class_counts)} images"
    if len(classes) > 1:
        line += ": " + ", ".join(f"{totals[name.casefold()]} {name}" for name in classes)
    if empty_count := sum(not counts for counts in class_counts):
        line += f"; {empty_count} with none"
    return line
