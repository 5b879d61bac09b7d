"""Reading and writing of NIfTI files, through nibabel."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip
from nibabel.affines import from_matvec, voxel_sizes
from nibabel.arrayproxy import ArrayProxy
from nibabel.openers import ImageOpener

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.files import write_atomically
from dotseg.core.volumes.geometry import Geometry, make_missing_spacing_error
from dotseg.core.volumes.organs import OrganNames
from dotseg.datamodules.volumes.label_table import add_label_names, read_label_names
from dotseg.datamodules.volumes.sources import MAX_SEQUENCES
from dotseg.datamodules.volumes.truncation import check_file_size, check_gzip_size
from dotseg.datamodules.volumes.volume_file import Segment, VolumeFile

NIFTI_SUFFIXES = (".nii.gz", ".nii")
_HEADER_BYTES = 348
_SPATIAL_HEADER_FIELDS = (
    *("pixdim", "xyzt_units", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
_MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
_SPACING_TOLERANCE = 0.01  # relative


def open_nifti(path: Path) -> VolumeFile:
    """Parse the header of a NIfTI file. The sform takes precedence over the qform.

    Raises:
        DotsegError: If the file is truncated, is no 3-D or 4-D image of real numbers, or states no spacing.
    """
    with wrap_read_errors(path, "a NIfTI file"):
        image = _load_complete_image(path)
        mm_per_unit = _MM_PER_UNIT.get(image.header.get_xyzt_units()[0], 1.0)
    shape = tuple(int(size) for size in image.shape)
    volume_count = math.prod(shape[3:])
    if len(shape) < 3 or not 0 < volume_count <= MAX_SEQUENCES or image.get_data_dtype().kind not in "iuf":
        raise DotsegError(
            f"{path}: has shape {shape} and type {image.get_data_dtype()}, "
            f"so is not a 3-D scan of up to {MAX_SEQUENCES} sequences"
        )
    if not _has_spacing(path, image.header):
        raise make_missing_spacing_error(path)
    affine = np.diag([mm_per_unit] * 3 + [1]) @ image.affine
    has_orientation = bool(image.header["sform_code"] or image.header["qform_code"])
    return VolumeFile(
        Geometry(shape[:3], affine, has_orientation),
        readers=[partial(_read_volume, path, image.dataobj, index) for index in range(volume_count)],
        flags=_get_header_flags(image.header, mm_per_unit),
        read_segments=lambda: [Segment(name, value) for value, name in read_label_names(image.header).items()],
        nifti_image=image,
    )


def write_nifti(path: Path, voxels: np.ndarray, affine: np.ndarray) -> None:
    """Write `voxels` atomically, with the (4, 4) `affine` from their indices to RAS millimetres."""
    _save_image(_make_image(voxels, affine), path)


def write_nifti_labels(path: Path, labels: np.ndarray, scan_file: VolumeFile, names: OrganNames) -> None:
    """Write `labels`, in storage order, with the spatial header of `scan_file` and none of that header's text."""
    if scan_file.nifti_image is None:
        image = _make_image(labels, scan_file.geometry.affine)
    else:
        image = type(scan_file.nifti_image)(labels, None)
        for field in _SPATIAL_HEADER_FIELDS:
            image.header[field] = scan_file.nifti_image.header[field]
    add_label_names(image.header, names)
    _save_image(image, path)


def _load_complete_image(path: Path) -> Any:
    check_size = check_gzip_size if _is_compressed(path) else check_file_size
    check_size(path, _HEADER_BYTES)
    image: Any = nibabel.load(path, mmap=False)
    check_size(path, image.dataobj.offset + math.prod(map(int, image.shape)) * image.get_data_dtype().itemsize)
    return image


def _read_volume(path: Path, proxy: ArrayProxy, index: int) -> np.ndarray:
    """Read the 3-D volume `index`. ISA-L decompresses several times as fast as nibabel's zlib."""
    shape = proxy.shape[:3]
    offset = proxy.offset + index * math.prod(map(int, shape)) * proxy.dtype.itemsize
    # nibabel would apply a scale factor in float64.
    dtype = None if (proxy.slope, proxy.inter) == (1, 0) else np.float32
    with igzip.open(path) if _is_compressed(path) else path.open("rb") as file:
        return np.asarray(ArrayProxy(file, (shape, proxy.dtype, offset, proxy.slope, proxy.inter), mmap=False), dtype)


def _is_compressed(path: Path) -> bool:
    return path.name.lower().endswith(".gz")


def _has_spacing(path: Path, header: Any) -> bool:
    """Return whether the header states a spacing. nibabel reads a pixdim of 0 as 1, and writes 1 by default."""
    if header["sform_code"]:
        return True
    with ImageOpener(str(path)) as file:
        stored_pixdim = type(header).from_fileobj(file, check=False)["pixdim"][1:4]
    is_default = not header["qform_code"] and header.get_xyzt_units()[0] == "unknown" and (stored_pixdim == 1).all()
    return bool(stored_pixdim.all()) and not is_default


def _get_header_flags(header: Any, mm_per_unit: float) -> tuple[str, ...]:
    """Compare the sform with pixdim and the qform, which other programs prefer to it."""
    sform = header.get_sform()
    if not header["sform_code"] or not np.isfinite(sform).all():
        return ()
    flags = []
    pixdim = np.abs(header["pixdim"][1:4])
    sform_spacing = voxel_sizes(sform)
    # For a tilted gantry, pixdim may hold the distance between the slices' planes instead of that along the table.
    plane_spacing = np.abs(np.diag(np.linalg.qr(sform[:3, :3], "r")))
    is_pixdim_unset = not header["qform_code"] and (pixdim == 1).all()
    agrees = any(np.allclose(pixdim, spacing, rtol=_SPACING_TOLERANCE) for spacing in (sform_spacing, plane_spacing))
    if not agrees and not is_pixdim_unset:
        sform_mm, pixdim_mm = (
            " x ".join(f"{size:.3g}" for size in spacing * mm_per_unit) for spacing in (sform_spacing, pixdim)
        )
        flags.append(
            f"its sform gives voxels of {sform_mm} mm and its pixdim {pixdim_mm} mm (volumes follow the sform)"
        )
    if header["qform_code"] and np.linalg.det(sform[:3, :3]) * header["pixdim"][0] < 0:  # pixdim[0] is the qform's sign
        flags.append("its sform and qform are mirror images, so left and right may be exchanged (the sform is used)")
    return tuple(flags)


def _make_image(voxels: np.ndarray, affine: np.ndarray) -> Any:
    image = nibabel.Nifti1Image(voxels, affine)
    image.header.set_xyzt_units("mm")
    return image


def _save_image(image: Any, path: Path) -> None:
    """Write an image. ITK refuses the sheared affine of a tilted gantry, so the qform gets an orthogonal one."""
    affine = image.header.get_best_affine()
    directions, shear = np.linalg.qr(affine[:3, :3])
    is_sheared = not np.allclose(np.triu(shear, 1) / np.diag(shear), 0, atol=1e-5)
    if is_sheared and not image.header["qform_code"]:
        # It keeps the slice plane and the voxel volume, as ITK does when it reads the DICOM series.
        image.header.set_qform(from_matvec(directions * np.diag(shear), affine[:3, 3]), "scanner")
    with write_atomically(path) as temporary_path:
        type(image)(image.dataobj, None, image.header).to_filename(temporary_path)
