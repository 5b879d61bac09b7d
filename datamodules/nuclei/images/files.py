"""Finding image inputs, and opening each with the reader for its format."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.datamodules.directories import (
    add_unique_name,
    check_link_target,
    derive_input_name,
    list_files,
    make_no_inputs_error,
    skip_label_images,
    skip_output_directories,
    warn_unsupported_files,
)
from dotseg.datamodules.nuclei.images.channels import choose_channel
from dotseg.datamodules.nuclei.images.dicom_slides import (
    DICOM_SUFFIX,
    DicomSlide,
    find_dicom_slide,
    find_dicom_slides,
    is_dicom,
)
from dotseg.datamodules.nuclei.images.ome import read_ome_layout
from dotseg.datamodules.nuclei.images.plain import create_array_raster, open_pillow_raster
from dotseg.datamodules.nuclei.images.raster import Raster
from dotseg.datamodules.nuclei.images.reader import FocusArea, ImageReader
from dotseg.datamodules.nuclei.images.references import INDEXED_SLIDE_SUFFIXES, list_indexed_files
from dotseg.datamodules.nuclei.images.slides import is_scanner_format, open_slide_raster
from dotseg.datamodules.nuclei.images.tiffs import open_tiff_raster
from dotseg.datamodules.nuclei.images.truncation import check_file_complete, is_tiff

# A suffix makes a file an input. Its content decides how it is read.
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jp2", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".btf", ".tf8", ".qptiff", ".lsm"),
    *(".svs", ".ndpi", ".scn", ".mrxs", ".bif", ".svslide", ".vms", ".vmu"),
)
# Proprietary formats that are unreadable, or readable only in part. Such a file is an input that fails.
_UNSUPPORTED_SUFFIXES = (".czi", ".nd2", ".lif", ".oib", ".oif", ".oir", ".vsi", ".ims", ".isyntax", ".zvi", ".heic")


def find_images(sources: Iterable[Path], excluded_directories: Collection[Path | None] = ()) -> dict[str, Path]:
    """Find the images in files and directories. An image that consists of several files is returned once.

    Args:
        sources: Directories, which are searched recursively, and files, which may have any suffix.
        excluded_directories: Subdirectories that are not searched.

    Returns:
        One path for each input name, sorted by name.

    Raises:
        DotsegError: If a source holds no image, or two images have the same name.
    """
    images: dict[str, Path] = {}
    unsupported_files = []
    claimed_files: set[str] = set()
    candidates = _iterate_candidates(skip_output_directories(sources), excluded_directories)
    for name, path in sorted(candidates, key=_get_claim_order):
        if claimed_files and os.path.realpath(path) in claimed_files:
            continue
        if name:
            add_unique_name(images, name, path)
            claimed_files.update(map(os.path.realpath, _list_member_files(path)))
        else:
            unsupported_files.append(path)
    warn_unsupported_files(unsupported_files, "image")
    return skip_label_images(dict(sorted(images.items())))


def list_source_files(path: Path) -> list[Path]:
    """List the existing files that make up the image at `path`, sorted.

    There are several for multi-file OME-TIFF, DICOM, MIRAX, VMS and VMU. Unreadable metadata gives `[path]`, and
    raises only when the image is opened.
    """
    files = _list_member_files(path)
    with suppress(Exception):
        if is_tiff(path) and (metadata_file := read_ome_layout(path).metadata_file):
            files.append(metadata_file)
    return sorted({path, *filter(Path.is_file, files)})


def redact_image_path(path: Path) -> str:
    """Return `path` for a table or a report, without the patient's name or id that a DICOM slide's header gives."""
    slide = _find_slide_for_path(path)
    return str(slide.identifiers.redact_path(path) if slide else path)


def open_raster(source: Path | np.ndarray) -> Raster:
    """Open an array, an image file, or the directory of one DICOM slide.

    Raises:
        DotsegError: If the source is incomplete, unreadable, or not a single 2-D image.
    """
    if isinstance(source, np.ndarray):
        return create_array_raster(source)
    return replace(_open_file_raster(source), reopen=partial(open_raster, source))


def _open_file_raster(source: Path) -> Raster:
    check_link_target(source)
    suffix = source.suffix.lower()
    with wrap_read_errors(source, "an image"):
        if slide := _find_slide_for_path(source):
            return slide.open_raster()
        if suffix in INDEXED_SLIDE_SUFFIXES:
            list_indexed_files(source)  # refuses references outside the directory before OpenSlide follows them
            return open_slide_raster(source)
        check_file_complete(source)
        if is_dicom(source) and not is_tiff(source):
            raise DotsegError(f"{source}: is DICOM, but not a whole-slide image; for CT and MRI, use `dotseg volume`")
        if is_scanner_format(source):
            return open_slide_raster(source)
        if suffix in _UNSUPPORTED_SUFFIXES:
            raise DotsegError(f"{source}: dotseg cannot read this format; export it as OME-TIFF with QuPath or Fiji")
        return open_tiff_raster(source) if is_tiff(source) else open_pillow_raster(source)


def open_image_reader(
    source: Path | np.ndarray,
    channel: str | None = None,
    training_channel: str | None = None,
    is_format_1: bool = False,
    focus_areas: Sequence[FocusArea] = (),
    keep_rgb: bool = False,
) -> ImageReader:
    """Open an image, select its nuclear channel and fit its intensity levels.

    See `choose_channel` for `channel`, `training_channel` and `keep_rgb`, and `ImageReader` for the others.
    """
    raster = open_raster(source)
    selection = choose_channel(raster, channel, training_channel, keep_rgb or is_format_1)
    return ImageReader(raster, selection, is_format_1=is_format_1, focus_areas=focus_areas)


def _iterate_candidates(
    sources: Iterable[Path], excluded_directories: Collection[Path | None]
) -> Iterator[tuple[str | None, Path]]:
    """Yield each file with its input name, which is None for a file that is not an image."""

    @cache
    def index_slides_by_file(directory: Path) -> dict[Path, DicomSlide]:
        return {path: slide for slide in find_dicom_slides(directory) for path in slide.files}

    for source in sources:
        root = source if source.is_dir() else source.parent
        suffixes = (*IMAGE_SUFFIXES, *_UNSUPPORTED_SUFFIXES) if source.is_dir() else (source.suffix.lower(),)
        has_image = False
        for path in list_files(source, True, excluded_directories):
            slide = index_slides_by_file(path.parent).get(path) if _is_dicom_candidate(path) else None
            name = slide.derive_name(root) if slide else derive_input_name(source, path, suffixes)
            has_image |= bool(name)
            yield name, slide.path if slide else path
        if not has_image:
            raise make_no_inputs_error(source, (*IMAGE_SUFFIXES, f"{DICOM_SUFFIX} of a slide"))


def _get_claim_order(candidate: tuple[str | None, Path]) -> int:
    """Sort a file before those that it may refer to. The data files of a VMS slide are ordinary JPEG files."""
    name, path = candidate
    suffix = path.suffix.lower()
    if suffix in INDEXED_SLIDE_SUFFIXES:
        return 0
    return 1 if name and suffix != ".ome" else 2


def _is_dicom_candidate(path: Path) -> bool:
    return path.suffix.lower() not in IMAGE_SUFFIXES and (path.is_dir() or is_dicom(path))


def _find_slide_for_path(path: Path) -> DicomSlide | None:
    return find_dicom_slide(path) if _is_dicom_candidate(path) else None


def _list_member_files(path: Path) -> list[Path]:
    """List the files that belong to the image at `path` and to no other. Empty for a single-file image."""
    with suppress(Exception):  # the image fails alone, when it is opened
        if slide := _find_slide_for_path(path):
            return list(slide.files)
        if path.suffix.lower() in INDEXED_SLIDE_SUFFIXES:
            return list_indexed_files(path)
        if path.is_file() and is_tiff(path):
            layout = read_ome_layout(path)
            if layout.metadata_file and not is_tiff(layout.metadata_file):  # a master TIFF may hold another image
                return [*layout.other_files, layout.metadata_file]
            return list(layout.other_files)
    return []
