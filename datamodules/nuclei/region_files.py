"""The files of `--regions`: matching them to images, and reading them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.datamodules.directories import derive_input_name, list_files, make_no_inputs_error, warn_skipped_files
from dotseg.datamodules.names import NameIndex, NameMatch
from dotseg.datamodules.nuclei.clicks.annotations import ImageAnnotations
from dotseg.datamodules.nuclei.clicks.files import (
    CLICK_SUFFIXES,
    match_image,
    read_annotations,
    read_single_image_annotations,
)
from dotseg.datamodules.nuclei.images.files import open_raster
from dotseg.datamodules.nuclei.region_masks import MASK_SUFFIXES, read_mask_regions
from dotseg.datamodules.pairing import check_unmatched_files

_SUFFIXES = (*CLICK_SUFFIXES, *MASK_SUFFIXES)
_LISTED_SUFFIXES = (".geojson", ".json", ".xml", ".csv", ".roi", ".zip", ".gz", *MASK_SUFFIXES)
_SINGLE_IMAGE_SUFFIXES = (".geojson", ".roi", *MASK_SUFFIXES)  # their content never names an image
# These usually hold something else, such as clicks, so they count only if they turn out to hold shapes.
_AMBIGUOUS_SUFFIXES = (".csv", ".tsv", ".txt", ".xls", ".xml")


@dataclass(frozen=True)
class RegionSource:
    """The file with one image's regions. Errors are deferred to `read`, so that a bad file fails only its image."""

    path: Path
    image_path: Path
    annotations: ImageAnnotations | None = None  # if the file had to be parsed to find its image
    error_message: str | None = None

    def read(self, always_include_cores: bool = True) -> ImageAnnotations:
        """Read the regions, as `read_regions` does."""
        if self.error_message:
            raise DotsegError(self.error_message)
        if self.annotations:
            return _select_region_shapes(self.annotations, always_include_cores)
        return read_regions(self.path, self.image_path, always_include_cores)


def find_region_sources(source: Path | None, images: Mapping[str, Path]) -> dict[str, RegionSource]:
    """Match the files in a directory, or one file, to the images by name. Images without one are omitted.

    Raises:
        DotsegError: If no file matches, or both a file and an image are unmatched, which indicates a misspelt name.
    """
    if source is None:
        return {}
    image_paths = {path.absolute() for path in images.values()}
    paths = [path for path in list_files(source) if path.absolute() not in image_paths]
    file_names = {path: name for path in paths if (name := derive_input_name(source, path, _SUFFIXES))}

    name_index = NameIndex(images)
    candidates: dict[str, list[RegionSource]] = defaultdict(list)
    unmatched_files = []
    for path, file_name in file_names.items():
        file_match = name_index.find_match(file_name)
        if not file_match and path == source and len(images) == 1:
            file_match = NameMatch(next(iter(images)), 0)
        matches = _match_file(path, file_match, name_index, images)
        if matches == {}:
            unmatched_files.append(path)
        for name, region_source in (matches or {}).items():
            candidates[name].append(region_source)
    if not (candidates or unmatched_files):
        raise make_no_inputs_error(source, _LISTED_SUFFIXES)

    images_without_regions = [path for name, path in images.items() if name not in candidates]
    if unmatched_files and images_without_regions:
        description = f"no regions of the same name in {source}"
        check_unmatched_files(images_without_regions, unmatched_files, description, allow_missing=False)
    warn_skipped_files(unmatched_files, "no image has the same name")
    return {name: _select_source(candidates[name]) for name in images if name in candidates}


def read_regions(path: Path, image: Path | np.ndarray, always_include_cores: bool = True) -> ImageAnnotations:
    """Read a file of shapes or a mask. The result's `areas` are the regions, in the pixels of `image`.

    Args:
        always_include_cores: Whether TMA cores are regions even beside drawn shapes. Cores, or else QuPath's tiles,
            are always used if nothing was drawn.

    Raises:
        DotsegError: If the file is unreadable, or has no region.
    """
    if path.suffix.lower() in MASK_SUFFIXES:
        areas = read_mask_regions(path, open_raster(image).shape_hw)
        annotations = replace(ImageAnnotations.from_points(path, [], []), areas=areas)
    else:
        annotations = read_single_image_annotations(path)
    return _select_region_shapes(annotations, always_include_cores)


def _match_file(
    path: Path, file_match: NameMatch | None, name_index: NameIndex, images: Mapping[str, Path]
) -> dict[str, RegionSource] | None:
    """Return a source for each image that a file has regions for, or None if it is no file of regions."""
    is_ambiguous = path.name.lower().removesuffix(".gz").endswith(_AMBIGUOUS_SUFFIXES)
    if file_match and not is_ambiguous:
        return {file_match.name: RegionSource(path, images[file_match.name])}
    if path.suffix.lower() in _SINGLE_IMAGE_SUFFIXES:
        return {}
    try:
        annotations_by_image = read_annotations(path)
    except DotsegError as error:
        if file_match:
            return {file_match.name: RegionSource(path, images[file_match.name], error_message=str(error))}
        return None if is_ambiguous else {}
    entries = {name: annotations for name, annotations in annotations_by_image.items() if annotations.areas}
    if is_ambiguous and not entries:
        return None
    sources = {}
    for declared_name, annotations in entries.items():
        if match := match_image(name_index, declared_name, file_match if len(annotations_by_image) == 1 else None):
            sources[match.name] = RegionSource(path, images[match.name], annotations)
    return sources


def _select_source(candidates: list[RegionSource]) -> RegionSource:
    # An unreadable table beside a mask or a GeoJSON file is some other data on the image.
    first, *others = [source for source in candidates if not source.error_message] or candidates[:1]
    if others:
        return replace(first, error_message=f"{first.path} and {others[0].path} both fit {first.image_path}; keep one")
    return first


def _select_region_shapes(annotations: ImageAnnotations, always_include_cores: bool) -> ImageAnnotations:
    areas = list(annotations.areas)
    has_drawn_region = any(not area.is_ignored for area in areas)
    if not has_drawn_region:
        areas = [*(annotations.tma_cores or annotations.tiles), *areas]
    elif always_include_cores:
        areas = [*annotations.tma_cores, *areas]
    if not areas:
        raise DotsegError(f"{annotations.source}: marks no region")
    return replace(ImageAnnotations.from_points(annotations.source, [], []), areas=areas, size_xy=annotations.size_xy)
