"""`dotseg volume measure`, and the table rows, overlay and summary files that it shares with `volume predict`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.file_names import REPORT_FILE
from dotseg.core.fingerprints import compute_file_digest
from dotseg.core.volumes.organs import OrganNames
from dotseg.datamodules.volumes.cropped_scan import CroppedScan
from dotseg.datamodules.volumes.dicom_seg import DICOM_SEG_SUFFIX
from dotseg.datamodules.volumes.label_volumes import match_class_names, read_label_volume
from dotseg.datamodules.volumes.references import resolve_source_reference
from dotseg.datamodules.volumes.scans import Scan, open_scan
from dotseg.datamodules.volumes.segmentations import write_segmentations
from dotseg.datamodules.volumes.slicer_segmentation import SLICER_SEGMENTATION_SUFFIX
from dotseg.datamodules.volumes.sources import ScanSource, list_source_files, redact_source_errors
from dotseg.launch.commands.cohorts import (
    PROVENANCE_COLUMNS,
    CohortKind,
    Selection,
    collect_rows,
    measure_cohort,
    resolve_path_reference,
)
from dotseg.launch.commands.volumes.grids import SOURCES_FILE, write_sources_table
from dotseg.launch.report.volume_results import CORRECTED_MASK_FLAG, write_scans_report
from dotseg.launch.runs.results import OVERLAY_PATTERN, OutputDirectory, ResultRecord, Row, write_rows
from dotseg.postprocess.figures import save_image
from dotseg.postprocess.volumes.metrics import measure_volumes
from dotseg.postprocess.volumes.overlays import render_mask_montage

log = logging.getLogger("dotseg")
MASK_PATTERN = "{}.nii.gz"
VOLUMES_FILE = "volumes.csv"
_MASK_PATTERNS = (MASK_PATTERN, "{}" + SLICER_SEGMENTATION_SUFFIX, "{}" + DICOM_SEG_SUFFIX)
_VOLUME_COLUMNS = (
    *("scan", "class", "volume_ml", "touches_edge", "name", "low_ml", "high_ml", "flags"),
    *PROVENANCE_COLUMNS,
)


def measure_results(output_directory: Path, selection: Selection | None = None) -> list[Row]:
    """Measure the corrected masks of a directory, and return the rows of its volumes.csv."""
    return collect_volume_rows(measure_cohort(VOLUME_RESULTS, output_directory, selection or Selection()))


def collect_volume_rows(records: Sequence[ResultRecord]) -> list[Row]:
    """Return the rows of volumes.csv."""
    return collect_rows(records, VOLUMES_FILE, _VOLUME_COLUMNS)


def get_class_names(rows: Sequence[Row]) -> dict[int, str]:
    """Return the name of the class of each of a scan's rows, which is "" for an unnamed one."""
    return {int(row["class"]): row["name"] for row in rows}


def build_volume_rows(
    name: str,
    cropped_scan: CroppedScan,
    labels: np.ndarray,
    flags: Mapping[int, Sequence[str]],
    names: OrganNames,
    compute_interval_ml: Callable[[int, float], tuple[float, float] | None] | None = None,
) -> list[Row]:
    """Return a scan's rows of volumes.csv, and log their flags.

    Args:
        labels: Class numbers on all of the scan's voxels, in RAS order.
        flags: The flags of each class to measure.
        compute_interval_ml: Maps a class and its volume to the 95% confidence interval, or to None.
    """
    rows = []
    volumes = measure_volumes(labels[cropped_scan.box], cropped_scan.intensities, cropped_scan.geometry, list(flags))
    for label, volume_ml, touches_edge in volumes:
        class_flags = list(flags[label])
        if touches_edge:
            class_flags.append("may reach past the scan's edge")
        if volume_ml == 0:
            class_flags.append("nothing was found")
        row = {
            "scan": name,
            "class": str(label),
            "name": names.get(label, ""),
            "volume_ml": f"{volume_ml:.6g}",
            "touches_edge": str(touches_edge).lower(),
            "flags": "; ".join(dict.fromkeys(class_flags)),
        }
        if compute_interval_ml and (interval_ml := compute_interval_ml(label, volume_ml)):
            row["low_ml"], row["high_ml"] = (f"{bound_ml:.4g}" for bound_ml in interval_ml)
        if class_flags:
            log.warning("%s, class %s: %s", name, row["name"] or label, row["flags"])
        rows.append(row)
    return rows


def save_overlay(path: Path, scan: Scan, cropped_scan: CroppedScan, labels: np.ndarray, classes: Sequence[int]) -> None:
    """Draw a montage of the mask's slices. `labels` covers all of the scan's voxels."""
    save_image(path, render_mask_montage(cropped_scan.intensities, labels, classes, scan.geometry, cropped_scan.box))


def _measure_result(
    results: OutputDirectory, record: ResultRecord, source: ScanSource, changed_files: Sequence[str]
) -> None:
    """Derive the scan's rows, overlay and segmentations from the mask that was changed last, which stays as it is."""
    mask_file = MASK_PATTERN.format(record.name)
    if len(changed_files) > 1:
        raise DotsegError(
            f"{results.path / changed_files[1]}: both it and {changed_files[0]} were changed; "
            "move the one that is not your correction out of the directory"
        )
    if not (changed_files or record.user_files):  # an unreadable correction was undone
        results.save_record(record)
        return
    # A previous correction in a segmentation is out of date after a new one, and the transaction sets it aside.
    user_files = {
        file: digest
        for file, digest in record.user_files.items()
        if (results.path / file).exists() and (file == mask_file or not changed_files)
    }
    user_files |= {file: compute_file_digest(results.path / file) for file in changed_files}
    path = results.path / next((file for file in user_files if file != mask_file), mask_file)

    model_names = {int(label): name for label, name in record.details["names"].items() if name}
    model_classes = list(map(int, record.details["names"]))
    with redact_source_errors(source):
        scan = open_scan(source)
        cropped_scan = CroppedScan.from_scan(scan)
        volume = read_label_volume(path, scan, match_class_names([path], model_names))
    is_corrected = bool(user_files) and (record.is_corrected or bool(changed_files))
    scan_flags = [*([CORRECTED_MASK_FLAG] if is_corrected else []), *scan.flags, *volume.flags]
    flags = dict.fromkeys(model_classes, scan_flags)
    flags |= {label: [*scan_flags, "the model has no such class"] for label in volume.classes if label not in flags}
    if not cropped_scan.contains_labels(volume.labels):
        cropped_scan = read_uncropped_scan(scan)

    details = record.details
    if not record.is_corrected and not record.user_files:
        details = details | {"predicted_rows": record.rows[VOLUMES_FILE]}
    rows = None if user_files else details.get("predicted_rows")  # the user has deleted the correction
    rows = rows or build_volume_rows(record.name, cropped_scan, volume.labels, flags, volume.names | model_names)
    record = replace(
        record,
        files={file: digest for file, digest in record.files.items() if file == mask_file and file not in user_files},
        user_files=user_files,
        rows=record.rows | {VOLUMES_FILE: rows},
        details=details,
        is_corrected=is_corrected,
    )
    with results.open_transaction(record) as directory:
        write_segmentations(
            directory / record.name,
            scan,
            volume.labels,
            get_class_names(rows),
            is_automatic=not (is_corrected or record.annotation_fingerprint),
            skipped_files=user_files,
        )
        save_overlay(directory / OVERLAY_PATTERN.format(record.name), scan, cropped_scan, volume.labels, list(flags))


def read_uncropped_scan(scan: Scan) -> CroppedScan:
    """Read a scan with its zero padding, to measure a mask that reaches into it."""
    intensities = scan.read_intensities()
    box = tuple(slice(0, size) for size in intensities.shape)
    return CroppedScan([intensities], scan.geometry.get_ras_geometry(), box, intensities.shape)


def _resolve_scan(output_directory: Path, record: ResultRecord) -> ScanSource:
    if "absolute" in record.source:
        return resolve_path_reference(record.source, output_directory)
    return resolve_source_reference(record.source)


def _write_summary_files(
    staging_directory: Path, output_directory: Path, records: Sequence[ResultRecord], excluded_names: Sequence[str]
) -> None:
    write_rows(staging_directory / VOLUMES_FILE, _VOLUME_COLUMNS, collect_volume_rows(records))
    write_sources_table(staging_directory, records)
    rows_by_name = {record.name: collect_volume_rows([record]) for record in records}
    write_scans_report(staging_directory / REPORT_FILE, output_directory, records, rows_by_name, excluded_names)


VOLUME_RESULTS = CohortKind(
    command="volume predict",
    summary_files=(VOLUMES_FILE, SOURCES_FILE, REPORT_FILE),
    file_patterns=(*_MASK_PATTERNS, OVERLAY_PATTERN),
    correction_patterns=_MASK_PATTERNS,
    resolve_source=_resolve_scan,
    list_source_files=list_source_files,
    measure_result=_measure_result,
    write_summary_files=_write_summary_files,
)
