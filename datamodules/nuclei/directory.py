"""Pairing of a directory of images with clicks, label images or a COCO file."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.datamodules.directories import find_files, find_label_companions
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage, normalise_categories
from dotseg.datamodules.nuclei.clicks.annotations import ImageAnnotations
from dotseg.datamodules.nuclei.clicks.files import find_annotations
from dotseg.datamodules.nuclei.clicks.regions import Regions
from dotseg.datamodules.nuclei.clicks.shape_roles import build_regions, split_clicks_and_regions
from dotseg.datamodules.nuclei.images.files import find_images, open_image_reader, open_raster
from dotseg.datamodules.nuclei.masks import LABEL_SUFFIXES
from dotseg.datamodules.nuclei.region_files import find_region_sources
from dotseg.datamodules.pairing import match_files_by_name
from dotseg.postprocess.nuclei.formats.coco import CocoImage, read_coco

log = logging.getLogger("dotseg")
_TOLERATED_OUTSIDE_CLICKS = 5


def find_annotated_images(
    images: Path,
    clicks: Path | None = None,
    masks: Path | None = None,
    coco: Path | None = None,
    regions: Path | None = None,
    channel: str | None = None,
    um_per_px: float | None = None,
    default_um_per_px: float | None = None,
) -> list[AnnotatedImage]:
    """Pair the images with exactly one of `clicks`, `masks` and `coco`. See `attach_annotations` for pixel sizes."""
    if clicks and not (masks or coco):
        return match_images_with_clicks(images, clicks, regions, channel, um_per_px, default_um_per_px)
    if masks and not (clicks or coco):
        return match_images_with_labels(images, masks, regions, channel)
    if coco and not (clicks or masks):
        return match_images_with_coco(images, coco, regions, channel)
    raise DotsegError("give either CLICKS, --masks LABELS or --coco FILE")


def select_label_images(files: Mapping[str, Path]) -> dict[str, Path]:
    """Return `files` without the images that lie beside their label images, as in Cellpose's layout."""
    image_names = set(find_label_companions(files).values())
    return {name: path for name, path in files.items() if name not in image_names}


def match_images_with_labels(
    images: Path, labels: Path, regions: Path | None = None, channel: str | None = None
) -> list[AnnotatedImage]:
    """Pair the images with label images, which may lie in the same directory as `<name>_masks`."""
    image_files = find_images([images], excluded_directories=(labels, regions))
    label_files = select_label_images(find_files([labels], LABEL_SUFFIXES))
    if images.is_dir() and images.samefile(labels):
        label_files = {name: path for name, path in label_files.items() if name not in image_files}
    label_paths = match_files_by_name(image_files, label_files, "label image", labels, require_all=False)
    regions_by_name = _read_finished_regions(regions, image_files)
    return [
        AnnotatedImage(name, image_files[name], path, regions=regions_by_name.get(name, Regions()), channel=channel)
        for name, path in label_paths.items()
    ]


def match_images_with_coco(
    images: Path, coco: Path, regions: Path | None = None, channel: str | None = None
) -> list[AnnotatedImage]:
    """Pair the images with their entries in a COCO instance file."""
    image_files = find_images([images], excluded_directories=(regions,))
    entries = match_files_by_name(image_files, read_coco(coco), "image", coco, require_all=False, any_directory=True)
    regions_by_name = _read_finished_regions(regions, image_files)
    return [
        AnnotatedImage(
            name,
            image_files[name],
            coco,
            coco=_normalise_coco_image(entry),
            regions=regions_by_name.get(name, Regions()),
            channel=channel,
        )
        for name, entry in entries.items()
    ]


def match_images_with_clicks(
    images: Path,
    clicks: Path,
    regions: Path | None = None,
    channel: str | None = None,
    um_per_px: float | None = None,
    default_um_per_px: float | None = None,
) -> list[AnnotatedImage]:
    """Pair the images with their clicks, as `attach_annotations` does. A slide gives one item per region."""
    image_files = find_images([images], excluded_directories=(regions,))
    parts = []
    for annotated_image in attach_annotations(image_files, clicks, regions, False, um_per_px, default_um_per_px):
        parts += _split_slide_by_regions(replace(annotated_image, channel=channel))
    return parts


def attach_annotations(
    image_files: Mapping[str, Path],
    clicks: Path,
    regions: Path | None,
    is_ground_truth: bool = False,
    um_per_px: float | None = None,
    default_um_per_px: float | None = None,
) -> list[AnnotatedImage]:
    """Read the clicks and regions of each image that has any. Training, checking and evaluation all use this.

    Args:
        is_ground_truth: Whether `image_files` are predictions to be scored, so that every annotation must have one.
        um_per_px: Overrides the images' pixel size, which converts clicks that are in micrometres.
        default_um_per_px: The pixel size of the images that state none.
    """
    annotations_by_name = find_annotations(clicks, image_files, is_ground_truth, excluded_directories=(regions,))
    region_annotations = _read_region_annotations(regions, image_files)
    annotated_images = []
    for name, annotations in annotations_by_name.items():
        image_path = image_files[name]
        if annotations.unit == "um":
            pixel_size_um = um_per_px or open_raster(image_path).pixel_size or default_um_per_px
            if not pixel_size_um:
                raise DotsegError(
                    f"{annotations.source}: gives positions in µm, but {image_path} states no pixel size; "
                    "pass --um-per-px, or save them in pixels"
                )
            annotations = annotations.convert_to_pixels(pixel_size_um)
        points, image_regions = split_clicks_and_regions(annotations, region_annotations.get(name))
        annotated_images.append(AnnotatedImage(name, image_path, points.source, points, regions=image_regions))
    return annotated_images


def _read_region_annotations(regions: Path | None, image_files: Mapping[str, Path]) -> dict[str, ImageAnnotations]:
    # A shape that was drawn within a TMA core shows that only this part of the core was annotated.
    sources = find_region_sources(regions, image_files)
    return {name: source.read(always_include_cores=False) for name, source in sources.items()}


def _read_finished_regions(regions: Path | None, image_files: Mapping[str, Path]) -> dict[str, Regions]:
    annotations_by_name = _read_region_annotations(regions, image_files)
    return {name: build_regions(annotations) for name, annotations in annotations_by_name.items()}


def _normalise_coco_image(image: CocoImage) -> CocoImage:
    """Normalise the class names, and put smaller instances last so that they keep the pixels of an overlap."""
    instances = sorted(image.instances, key=lambda instance: -instance.area)
    return normalise_categories(replace(image, instances=instances))


def _split_slide_by_regions(annotated_image: AnnotatedImage) -> list[AnnotatedImage]:
    annotations = annotated_image.annotations
    regions = annotated_image.regions
    assert annotations
    _check_clicks_in_regions(annotations, regions)
    if not regions.finished or not open_raster(annotated_image.image_path).is_slide:
        return [annotated_image]
    reader = open_image_reader(annotated_image.image_path, annotated_image.channel)
    annotations.to_clicks(reader.shape_hw)  # validates the clicks that cropping drops
    return [
        replace(
            annotated_image,
            annotations=annotations.crop_to_box(box_xyxy),
            regions=regions.crop_to_box(box_xyxy),
            box_xyxy=box_xyxy,
            levels=reader.levels,
        )
        for box_xyxy in regions.compute_bounding_boxes(reader.shape_hw)
    ]


def _check_clicks_in_regions(annotations: ImageAnnotations, regions: Regions) -> None:
    click_count = len(annotations.classes)
    outside_count = int(np.count_nonzero(~regions.contains_points(annotations.points_xy)))
    message = f"{annotations.source}: {outside_count} of {click_count} clicks lie outside the marked regions"
    if outside_count > max(click_count / 2, _TOLERATED_OUTSIDE_CLICKS):
        raise DotsegError(
            f"{message}; draw regions around the clicked tissue, or remove the shapes that are no regions"
        )
    if outside_count:
        log.warning("%s, where nothing counts as background or is scored", message)
