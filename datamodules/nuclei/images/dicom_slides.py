"""DICOM whole-slide images: one series of files in one directory, with a file for each pyramid level.

OpenSlide reads the pixels. This module finds the series, checks that its files are complete, and keeps the patient's
name and id out of the slide's name and out of messages.
"""

import os
import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.datamodules.names import convert_path_to_name
from dotseg.datamodules.nuclei.images.raster import Raster
from dotseg.datamodules.nuclei.images.slides import open_slide_raster
from dotseg.datamodules.nuclei.images.truncation import make_truncation_error
from dotseg.datamodules.pseudonyms import PatientIdentifiers, make_pseudonym
from dotseg.postprocess.nuclei.tiling import Window

DICOM_SUFFIX = ".dcm"
_WHOLE_SLIDE_SOP_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
_PREAMBLE_BYTES = 128
_LAST_HEADER_TAG = 0x0048_0007  # TotalPixelMatrixRows; the large per-frame sequence comes later
_PIXEL_DATA_HEADER = struct.Struct("<8xI")  # the length, after the tag and the explicit VR
_UNDEFINED_LENGTH = 0xFFFF_FFFF
_SEQUENCE_DELIMITER = b"\xfe\xff\xdd\xe0\0\0\0\0"
_RESAMPLED_FLAG = "its largest level is resampled from another, so the full-resolution file may be missing"


@dataclass(frozen=True)
class _Header:
    """The attributes of one file of a slide. A damaged file has only the defaults."""

    path: Path
    series_uid: str = ""
    image_type: tuple[str, ...] = ()
    width_px: int = 0
    identifiers: PatientIdentifiers = PatientIdentifiers()  # noqa: RUF009  (it is frozen)


@dataclass(frozen=True)
class DicomSlide:
    """The files of one slide.

    Attributes:
        path: The file of the largest level, which stands for the slide.
        is_named_by_directory: Whether the slide has several files, and is the only one in its directory.
        is_resampled: Whether the largest level was derived from a larger one.
    """

    path: Path
    files: tuple[Path, ...]
    pseudonym: str
    identifiers: PatientIdentifiers
    is_named_by_directory: bool
    is_resampled: bool

    def derive_name(self, root: Path) -> str:
        """Return the slide's input name below the directory `root`, or its pseudonym if that names the patient."""
        if not self.is_named_by_directory:
            suffix = DICOM_SUFFIX if self.path.suffix.lower() == DICOM_SUFFIX else ""
            name = convert_path_to_name(self.path.relative_to(root), suffix)
        elif self.path.parent == root:
            name = convert_path_to_name(Path(root.resolve().name), "")
        else:
            name = convert_path_to_name(self.path.parent.relative_to(root), "")
        return self.pseudonym if self.identifiers.matches_text(name) else name

    def open_raster(self) -> Raster:
        """Open the slide. Its `source` and its errors do not name the patient."""
        with self.identifiers.redact_errors(self.files), wrap_read_errors(self.path, "a slide"):
            for path in self.files:
                with wrap_read_errors(path, "a slide"):
                    _check_dicom_complete(path)
            raster = open_slide_raster(self.path)

        def read_window(window: Window, level: int, channels: Sequence[int]) -> np.ndarray:
            with self.identifiers.redact_errors(self.files):
                return raster.read(window, level, channels)

        flags = (_RESAMPLED_FLAG,) if self.is_resampled else ()
        return replace(raster, source=self.identifiers.redact_path(self.path), read=read_window, flags=flags)


def is_dicom(path: Path) -> bool:
    """Return whether the file has the DICOM suffix or signature. An unreadable file has no signature."""
    try:
        return path.suffix.lower() == DICOM_SUFFIX or (path.is_file() and _has_dicom_signature(path))
    except OSError:
        return False


def find_dicom_slides(directory: Path) -> list[DicomSlide]:
    """Group the whole-slide files directly in `directory` by series.

    A damaged file joins the slide if there is exactly one, since it may be that slide's full-resolution level.
    Otherwise it is returned as a slide of its own. Either fails when it is opened.
    """
    paths = [path for path in sorted(directory.iterdir()) if not path.name.startswith(".") and is_dicom(path)]
    headers = [header for path in paths if not path.is_dir() and (header := _get_header(path))]
    headers_by_series = defaultdict(list)
    for header in headers:
        headers_by_series[header.series_uid].append(header)
    damaged = headers_by_series.pop("", [])
    groups = list(headers_by_series.values())
    if len(groups) == 1:
        groups[0] += damaged
    else:
        groups += [[header] for header in damaged]

    slides = []
    for group in groups:
        largest = max(group, key=lambda header: ("VOLUME" in header.image_type, header.width_px))
        uids = [largest.series_uid] if largest.series_uid else [*headers_by_series, largest.path.name]
        patients = group if largest.series_uid else headers
        slide = DicomSlide(
            largest.path,
            tuple(header.path for header in group),
            make_pseudonym("sm", *uids),
            PatientIdentifiers.merge(header.identifiers for header in patients),
            is_named_by_directory=len(groups) == 1 and len(group) > 1,
            is_resampled="RESAMPLED" in largest.image_type,
        )
        slides.append(slide)
    return slides


def find_dicom_slide(path: Path) -> DicomSlide | None:
    """Return the slide of which `path` is a file, or the only slide in the directory `path`."""
    if path.is_dir():
        slides = find_dicom_slides(path)
        return slides[0] if len(slides) == 1 else None
    if not is_dicom(path):
        return None
    return next((slide for slide in find_dicom_slides(path.parent) if path in slide.files), None)


def _has_dicom_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_PREAMBLE_BYTES + 4)[_PREAMBLE_BYTES:] == b"DICM"


def _get_header(path: Path) -> _Header | None:
    """Return None for a DICOM file of another SOP class."""
    try:
        status = path.stat()
        return _read_header(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except Exception:  # pydicom raises many types for a damaged file
        return _Header(path)


@lru_cache(maxsize=16_384)  # each slide of a directory needs the headers of all its files
def _read_header(path: Path, file_version: tuple[int, ...]) -> _Header | None:
    from pydicom.filereader import read_partial  # slow to import

    with path.open("rb") as file:
        dataset = read_partial(file, stop_when=lambda tag, vr, length: tag > _LAST_HEADER_TAG)
        is_cut_short = not file.read(1)
    if dataset.file_meta.MediaStorageSOPClassUID != _WHOLE_SLIDE_SOP_CLASS:
        return None
    identifiers = PatientIdentifiers.from_dicom(dataset)
    if is_cut_short:
        return _Header(path, identifiers=identifiers)
    image_type = tuple(dataset.get("ImageType", ()))
    return _Header(path, dataset.SeriesInstanceUID, image_type, dataset.get("TotalPixelMatrixColumns", 0), identifiers)


def _check_dicom_complete(path: Path) -> None:
    """Raise a `DotsegError` unless the file holds all of its pixel data. OpenSlide would skip a damaged level."""
    from pydicom import dcmread
    from pydicom.encaps import parse_fragments

    file_size = path.stat().st_size
    if file_size < _PREAMBLE_BYTES + 4:
        raise make_truncation_error(path)
    if not _has_dicom_signature(path):
        raise DotsegError(f"{path}: is not a DICOM file; copy it again, or move it out of the slide's directory")
    with path.open("rb") as file:
        file.seek(-len(_SEQUENCE_DELIMITER), os.SEEK_END)
        if file.read() == _SEQUENCE_DELIMITER:  # the usual end of compressed frames
            return
        file.seek(0)
        try:
            dcmread(file, stop_before_pixels=True)
            (length,) = _PIXEL_DATA_HEADER.unpack(file.read(_PIXEL_DATA_HEADER.size))
            if length == _UNDEFINED_LENGTH:  # padding may follow the delimiter
                _, fragment_offsets = parse_fragments(file)
                file.seek(fragment_offsets[-1] + 4)
                length = int.from_bytes(file.read(4), "little") + len(_SEQUENCE_DELIMITER)
        except Exception as error:
            raise make_truncation_error(path) from error
        if file.tell() + length > file_size:
            raise make_truncation_error(path)
