"""Exporting a mask in the formats that radiologists' viewers open."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from dotseg.core.volumes.organs import format_default_name
from dotseg.datamodules.volumes.dicom import DicomSeries
from dotseg.datamodules.volumes.dicom_seg import DICOM_SEG_SUFFIX
from dotseg.datamodules.volumes.scans import Scan
from dotseg.datamodules.volumes.slicer_segmentation import SLICER_SEGMENTATION_SUFFIX, write_slicer_segmentation

log = logging.getLogger("dotseg")


def write_segmentations(
    stem: Path,
    scan: Scan,
    ras_labels: np.ndarray,
    names: Mapping[int, str],
    *,
    is_automatic: bool,
    skipped_files: Collection[str] = (),
) -> None:
    """Write `<stem>.seg.nrrd` and, for a DICOM scan, `<stem>.seg.dcm`.

    Args:
        ras_labels: Class numbers on all of the scan's voxels, in RAS order.
        names: The name of every class, which is "" for an unnamed one.
        is_automatic: False if the user's points or corrections have shaped the mask.
        skipped_files: Paths whose formats are not written.
    """
    labels = scan.geometry.from_ras(ras_labels)
    names = {label: name or format_default_name(label) for label, name in names.items()}
    if not any(file.endswith(SLICER_SEGMENTATION_SUFFIX) for file in skipped_files):
        write_slicer_segmentation(Path(f"{stem}{SLICER_SEGMENTATION_SUFFIX}"), labels, scan.geometry, names)
    if not isinstance(scan.source, DicomSeries) or any(file.endswith(DICOM_SEG_SUFFIX) for file in skipped_files):
        return
    if not scan.source.has_uids:
        log.warning("%s: its images have no SOPInstanceUID to refer to, so it gets no DICOM SEG", scan.source)
        return
    from dotseg.datamodules.volumes.dicom_seg_writer import write_dicom_seg  # highdicom is slow to import

    write_dicom_seg(Path(f"{stem}{DICOM_SEG_SUFFIX}"), labels, scan.source, scan.geometry, names, is_automatic)
