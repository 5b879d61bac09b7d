"""The one entry point for reading annotation files, and the matching of their contents to images."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from dotseg.core.errors import DotsegError, format_truncated_list, wrap_read_errors
from dotseg.datamodules.directories import check_link_target, derive_input_name, list_files
from dotseg.datamodules.names import NameIndex, NameMatch
from dotseg.datamodules.nuclei.clicks.annotations import UNNAMED_IMAGE, Area, ImageAnnotations, is_ignored_class
from dotseg.datamodules.nuclei.clicks.archives import AnnotationFile, unpack_file
from dotseg.datamodules.nuclei.clicks.json_files import parse_json
from dotseg.datamodules.nuclei.clicks.rois import parse_rois
from dotseg.datamodules.nuclei.clicks.shape_roles import list_nuclei
from dotseg.datamodules.nuclei.clicks.table import parse_table
from dotseg.datamodules.nuclei.clicks.xml_files import parse_xml
from dotseg.datamodules.pairing import check_unmatched_files

log = logging.getLogger("dotseg")
_PARSERS: dict[str, Callable[[AnnotationFile], dict[str, ImageAnnotations]]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".xls"), parse_table),  # ImageJ's .xls is text
    **dict.fromkeys((".geojson", ".json"), parse_json),
    **dict.fromkeys((".xml", ".annotations"), parse_xml),
}
_UNCOMPRESSED_SUFFIXES = (*_PARSERS, ".roi")
# Compound suffixes come first, so that the whole of one is removed from a file's name.
CLICK_SUFFIXES = (
    *(suffix + compression for suffix in _PARSERS for compression in (".gz", ".zip")),
    *_UNCOMPRESSED_SUFFIXES,
    ".zip",
)
_UNSUPPORTED_SUFFIXES = (".xlsx", ".ods", ".qpdata", ".mat", ".npy", ".ndpa", ".gz")  # these may hold clicks too
_MAX_COORDINATE_PX = 1e9


def read_annotations(path: Path) -> dict[str, ImageAnnotations]:
    """Read a file of any supported format, plain or compressed. Points and detections of ignored classes are dropped.

    Returns:
        Annotations by the image names in the file, or under UNNAMED_IMAGE if it has none.

    Raises:
        DotsegError: If the file cannot be parsed, or a shape has a vertex that is not finite.
    """
    if not _is_supported(path):
        suffixes = ", ".join(_UNCOMPRESSED_SUFFIXES)
        raise DotsegError(f"{path}: is none of: {suffixes}, or a .zip or .gz of one; export the clicks as one of those")
    check_link_target(path)
    # Shapely warns of a NaN vertex, which is reported as an error below.
    with wrap_read_errors(path, "annotations"), np.errstate(invalid="ignore"):
        annotations_by_image = _parse_files(unpack_file(path, _UNCOMPRESSED_SUFFIXES))
    for annotations in annotations_by_image.values():
        _check_vertices(annotations)
    return {name: _drop_ignored_objects(annotations) for name, annotations in annotations_by_image.items()}


def read_single_image_annotations(path: Path) -> ImageAnnotations:
    """Read a file that must describe exactly one image."""
    annotations_by_image = read_annotations(path)
    if len(annotations_by_image) != 1:
        raise DotsegError(f"{path}: has annotations of {len(annotations_by_image)} images; expected one")
    return next(iter(annotations_by_image.values()))


def read_corrected_nuclei(path: Path) -> list[Area]:
    """Read the nuclei of one image from a results file that a user may have edited. See `list_nuclei`."""
    return list_nuclei(read_single_image_annotations(path))


def find_annotations(
    source: Path,
    images: Mapping[str, Path],
    is_ground_truth: bool = False,
    excluded_directories: Sequence[Path | None] = (),
    ignore_unannotated: bool = False,
) -> dict[str, ImageAnnotations]:
    """Read a file or a directory of files, and return the annotations of each image that has any.

    Args:
        images: The images' paths by name.
        is_ground_truth: Whether `images` are predictions to be scored, so that every annotation must have one.
        ignore_unannotated: Whether to skip images without annotations silently.

    Raises:
        DotsegError: If an image's file is unreadable, two files have clicks for one image, or a name seems misspelt.
    """
    name_index = NameIndex(images)
    unused: list[object] = []
    candidates: dict[str, list[tuple[int, ImageAnnotations]]] = defaultdict(list)
    for path in list_files(source, inputs_only=not is_ground_truth, excluded_directories=excluded_directories):
        other_suffixes = (path.suffix.lower(),) if path == source else _UNSUPPORTED_SUFFIXES
        file_name = derive_input_name(source, path, (*CLICK_SUFFIXES, *other_suffixes))
        if not file_name:
            continue
        file_match = name_index.find_match(file_name)
        if not file_match and path == source and len(images) == 1:
            file_match = NameMatch(next(iter(images)), 0)
        try:
            annotations_by_image = read_annotations(path)
        except DotsegError as error:
            is_required = file_match or (is_ground_truth and path.suffix.lower() != ".txt")
            if path == source or (is_required and _is_supported(path)):
                raise
            log.warning("Not used: %s", error)
            continue
        for declared_name, annotations in annotations_by_image.items():
            if match := match_image(name_index, declared_name, file_match if len(annotations_by_image) == 1 else None):
                candidates[match.name].append((match.path_similarity, annotations))
            else:
                unused.append(f"{declared_name} in {path}" if declared_name else path)

    matched = {
        name: _merge_annotations(candidates[name], images[name], unused) for name in images if name in candidates
    }
    if is_ground_truth and matched and unused:
        raise DotsegError(f"{format_truncated_list(unused)}: no prediction has the same name")
    unannotated = [] if ignore_unannotated else [path for name, path in images.items() if name not in matched]
    description = f"no click file of the same name, nor an entry in one, in {source}"
    check_unmatched_files(unannotated, unused, description, allow_missing=bool(matched))
    return matched


def match_image(name_index: NameIndex, declared_name: str, file_match: NameMatch | None) -> NameMatch | None:
    """Return the image that an entry of an annotation file belongs to.

    Args:
        declared_name: The image's name within the file, or UNNAMED_IMAGE.
        file_match: The image that the file is named after, if it has only this entry. That name includes the
            directory, so it is preferred unless `declared_name` refers to another image.
    """
    if not declared_name:
        return file_match
    if file_match and NameIndex([file_match.name]).find_match(declared_name, any_directory=True):
        return file_match
    return name_index.find_match(declared_name, any_directory=True) or file_match


def _is_supported(path: Path) -> bool:
    return path.name.lower().endswith(CLICK_SUFFIXES)


def _parse_files(files: Sequence[AnnotationFile]) -> dict[str, ImageAnnotations]:
    """Parse a file, or an archive's members. Of several members, one that names no image is named after its image."""
    if roi_files := [file for file in files if file.suffix == ".roi"]:
        return {UNNAMED_IMAGE: parse_rois(roi_files)}
    files = [file for file in files if file.suffix != ".txt"] or files  # beside other members, text is a readme
    if not files:
        raise ValueError(f"it holds none of: {', '.join(_UNCOMPRESSED_SUFFIXES)}")
    if len(files) == 1:
        return _PARSERS[files[0].suffix](files[0])
    annotations_by_image = {}
    for file in files:
        for declared_name, annotations in _PARSERS[file.suffix](file).items():
            image_name = declared_name or str(file.name.with_suffix(""))
            if image_name in annotations_by_image:
                raise ValueError(f"it holds two files for {image_name}; unpack it, or keep one")
            annotations_by_image[image_name] = annotations
    return annotations_by_image


def _check_vertices(annotations: ImageAnnotations) -> None:
    areas = (*annotations.areas, *annotations.detections, *annotations.tma_cores, *annotations.tiles)
    vertices_xy = shapely.get_coordinates([area.shape for area in areas])
    is_valid = (np.abs(vertices_xy) < _MAX_COORDINATE_PX).all(1)
    if not is_valid.all():
        x, y = vertices_xy[is_valid.argmin()]
        raise DotsegError(f"{annotations.source}: has a shape with the vertex x={x:g}, y={y:g}; redraw or remove it")


def _drop_ignored_objects(annotations: ImageAnnotations) -> ImageAnnotations:
    labels = [*annotations.classes, *(area.label for area in annotations.detections)]
    ignored_classes = {label for label in set(labels) if is_ignored_class(label)}
    if not ignored_classes:
        return annotations
    log.warning(
        "%s: objects of the class %s are not nuclei, and are skipped: %d of %d",
        annotations.source,
        " or ".join(sorted(ignored_classes)),
        sum(label in ignored_classes for label in labels),
        len(labels),
    )
    keep_mask = np.array([name not in ignored_classes for name in annotations.classes], bool)
    detections = [area for area in annotations.detections if area.label not in ignored_classes]
    return replace(annotations.select_points(keep_mask), detections=detections, reader_version=2)


def _merge_annotations(
    candidates: Sequence[tuple[int, ImageAnnotations]], image_path: Path, unused_sources: list[object]
) -> ImageAnnotations:
    """Combine an image's click file with its files of shapes.

    Args:
        candidates: Pairs of a path similarity and annotations. Of each kind, only the most similar are used.
        unused_sources: Receives the paths of the other candidates.
    """

    def select_best_matches(has_only_areas: bool) -> list[ImageAnnotations]:
        of_kind = [(similarity, item) for similarity, item in candidates if item.has_only_areas == has_only_areas]
        max_similarity = max((similarity for similarity, _ in of_kind), default=0)
        unused_sources.extend(item.source for similarity, item in of_kind if similarity < max_similarity)
        return [item for similarity, item in of_kind if similarity == max_similarity]

    click_files = select_best_matches(has_only_areas=False)
    if len(click_files) > 1:
        raise DotsegError(
            f"{click_files[0].source} and {click_files[1].source} both hold clicks for {image_path}; keep one"
        )
    parts = [*click_files, *select_best_matches(has_only_areas=True)]
    return replace(parts[0], areas=[area for part in parts for area in part.areas])
