"""Reading of NRRD and MetaImage files, through SimpleITK."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import nrrd
import numpy as np
import SimpleITK
from nibabel.affines import from_matvec

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.units import get_um_per_unit
from dotseg.core.volumes.geometry import Geometry, make_missing_spacing_error
from dotseg.datamodules.volumes.dicom_geometry import LPS_TO_RAS
from dotseg.datamodules.volumes.truncation import check_file_size, check_gzip_size, make_truncation_error
from dotseg.datamodules.volumes.volume_file import Segment, VolumeFile, clear_default_names

_MAX_METAIMAGE_HEADER_BYTES = 2**16
_METAIMAGE_ORIENTATION_KEYS = ("TransformMatrix", "Rotation", "Orientation")
_ANATOMICAL_SPACE_PATTERN = re.compile(r"right|left|ras|las|lps", re.IGNORECASE)

SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)


def open_itk_volume(path: Path) -> VolumeFile:
    """Parse the header of a NRRD or MetaImage file, which may be a 3D Slicer segmentation with several layers.

    Raises:
        DotsegError: If the file is truncated, is not one 3-D volume, or states no spacing in a known unit.
    """
    if any("\ud800" <= character <= "\udfff" for character in str(path)):
        raise DotsegError(f"{path}: its path is not UTF-8, which ITK needs; rename it")
    is_nrrd = path.suffix.lower() in (".nrrd", ".nhdr")
    with wrap_read_errors(path, "a scan"):
        header, header_bytes = _read_nrrd_header(path) if is_nrrd else _read_metaimage_header(path)
        reader = SimpleITK.ImageFileReader()
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        segments = _parse_segments(reader)
        layer_count = reader.GetNumberOfComponents()
        if reader.GetDimension() != 3 or (layer_count != 1 and not segments):
            raise DotsegError(
                f"{path}: has shape {reader.GetSize()} with {layer_count} channels, so is not one 3-D volume"
            )
        check_data_size = _check_nrrd_data_size if is_nrrd else _check_metaimage_data_size
        check_data_size(path, header, header_bytes, _count_voxel_bytes(reader))
        mm_per_unit = _get_nrrd_units_mm(path, header) if is_nrrd else _get_metaimage_units_mm(path, header)
    if is_nrrd:
        has_orientation = _ANATOMICAL_SPACE_PATTERN.match(header.get("space", "")) is not None
    else:
        has_orientation = any(key in header for key in _METAIMAGE_ORIENTATION_KEYS)
    lps_affine = from_matvec(np.reshape(reader.GetDirection(), (3, 3)) * reader.GetSpacing(), reader.GetOrigin())
    return VolumeFile(
        Geometry(reader.GetSize(), LPS_TO_RAS @ np.diag([*mm_per_unit, 1]) @ lps_affine, has_orientation),
        readers=[partial(_read_layer, reader, layer) for layer in range(layer_count)],
        read_segments=lambda: segments,
        is_segmentation=bool(segments),
    )


def _read_layer(reader: SimpleITK.ImageFileReader, layer: int) -> np.ndarray:
    voxels = SimpleITK.GetArrayFromImage(reader.Execute()).T
    return voxels[layer] if voxels.ndim == 4 else voxels


def _count_voxel_bytes(reader: SimpleITK.ImageFileReader) -> int:
    component_bytes = SimpleITK.Image([1, 1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
    return int(math.prod(reader.GetSize()) * reader.GetNumberOfComponents() * component_bytes)


def _parse_segments(reader: SimpleITK.ImageFileReader) -> list[Segment]:
    """Return the segments of a 3D Slicer segmentation, or [] for any other file.

    Files from before Slicer 4.11 state neither a layer nor a value: each segment is 1 in a layer of its own.
    """
    fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    indices = sorted({int(match[1]) for key in fields if (match := re.fullmatch(r"Segment(\d+)_(ID|Name)", key))})
    is_layered = reader.GetNumberOfComponents() > 1
    segments = []
    for index in indices:
        name = fields.get(f"Segment{index}_Name", "").strip()
        value = int(fields.get(f"Segment{index}_LabelValue", 1))
        layer = int(fields.get(f"Segment{index}_Layer", index if is_layered else 0))
        segments.append(Segment(name, value, layer))
    return clear_default_names(segments)


def _read_nrrd_header(path: Path) -> tuple[dict[str, Any], int]:
    """Return the header's fields and its size in bytes."""
    check_file_size(path, 1)
    lines = []
    with path.open("rb") as file:
        for line in file:
            lines.append(line)
            if not line.strip():
                break
    is_detached = any(line.startswith((b"data file:", b"datafile:")) for line in lines)
    if lines[0].startswith(b"NRRD") and lines[-1].strip() and not is_detached:
        raise make_truncation_error(path, "it ends within its header")
    return nrrd.read_header(lines), sum(map(len, lines))


def _check_nrrd_data_size(path: Path, header: dict[str, Any], header_bytes: int, voxel_bytes: int) -> None:
    data_file = header.get("data file", header.get("datafile"))
    data_path = path.parent / data_file if data_file else path
    offset = 0 if data_file else header_bytes
    if not data_path.exists():  # a list or a pattern of files, which ITK checks as it reads them
        return
    if header["encoding"] == "raw":
        check_file_size(data_path, offset + voxel_bytes)
    elif header["encoding"] in ("gzip", "gz"):
        check_gzip_size(data_path, voxel_bytes, offset)


def _get_nrrd_units_mm(path: Path, header: dict[str, Any]) -> list[float]:
    """Return the millimetres per unit along each axis. ITK ignores the units, and reads a missing spacing as 1."""
    spacings = header.get("space directions", header.get("spacings"))
    if spacings is None or np.isfinite(np.reshape(spacings, (len(spacings), -1))).all(1).sum() < 3:
        raise make_missing_spacing_error(path)
    units = header.get("space units") or header.get("units") or ["mm"] * 3
    mm_per_unit = []
    for unit in units[-3:]:
        um_per_unit = get_um_per_unit(unit or "mm")
        if um_per_unit is None:
            raise DotsegError(f"{path}: its unit '{unit}' is no length that dotseg knows; save it in mm")
        mm_per_unit.append(um_per_unit / 1000)
    return mm_per_unit


def _read_metaimage_header(path: Path) -> tuple[dict[str, Any], int]:
    """Return the header's fields and its size in bytes. ElementDataFile is always the last field."""
    check_file_size(path, 1)
    with path.open("rb") as file:
        start = file.read(_MAX_METAIMAGE_HEADER_BYTES)
    last_field = re.search(rb"ElementDataFile\s*=.*\n?", start)
    if last_field is None and start.startswith(b"ObjectType") and len(start) < _MAX_METAIMAGE_HEADER_BYTES:
        raise make_truncation_error(path, "it ends within its header")
    header_bytes = last_field.end() if last_field else len(start)
    fields = re.findall(r"^\s*(\w+)\s*=(.*)$", start[:header_bytes].decode(errors="replace"), re.MULTILINE)
    return {key: value.strip() for key, value in fields}, header_bytes


def _check_metaimage_data_size(path: Path, header: dict[str, Any], header_bytes: int, voxel_bytes: int) -> None:
    data_file = header.get("ElementDataFile", "LOCAL")
    is_local = data_file.upper() == "LOCAL"
    data_path = path if is_local else path.parent / data_file
    if not data_path.exists() or header.get("BinaryData", "True").lower() != "true":
        return
    is_compressed = header.get("CompressedData", "").lower() == "true"
    data_bytes = int(header.get("CompressedDataSize", 0)) if is_compressed else voxel_bytes
    check_file_size(data_path, (header_bytes if is_local else 0) + data_bytes)


def _get_metaimage_units_mm(path: Path, header: dict[str, Any]) -> list[float]:
    if "ElementSpacing" not in header and "ElementSize" not in header:
        raise make_missing_spacing_error(path)
    return [1.0] * 3
