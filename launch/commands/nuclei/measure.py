"""`dotseg nuclei measure`: the tables and figures of results whose outlines, labels or classes were corrected."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.fingerprints import compute_file_digest
from dotseg.datamodules.nuclei.images.files import list_source_files
from dotseg.datamodules.nuclei.study_regions import build_named_regions
from dotseg.inference.nuclei.corrections import (
    CorrectedNuclei,
    count_corrected_nuclei,
    measure_corrected_nuclei,
    read_corrected_labels,
    read_corrected_outlines,
    read_corrected_table,
)
from dotseg.inference.nuclei.measurements import NucleusMeasurer
from dotseg.inference.nuclei.predictor import PredictionOptions, compute_counting_mask
from dotseg.launch.commands.cohorts import CohortKind, Selection, measure_cohort, read_cohort, resolve_path_reference
from dotseg.launch.commands.nuclei.result_files import (
    CORRECTION_PATTERNS,
    FILE_PATTERNS,
    LABELS_PATTERN,
    OUTLINES_PATTERN,
    ROIS_PATTERN,
    ImageContext,
    ResultWriter,
    fingerprint_classes,
)
from dotseg.launch.commands.nuclei.stored_results import TABLE_ATTACHMENT, TABLE_PATTERN, StoredResult
from dotseg.launch.commands.nuclei.summaries import (
    SUMMARY_FILES,
    collect_summary_rows,
    write_summary_files,
)
from dotseg.launch.report.nuclei_methods import CORRECTED
from dotseg.launch.runs.results import (
    RANKING_FILE,
    SUMMARY_FILE,
    OutputDirectory,
    ResultRecord,
    Row,
    format_row,
    get_attachment_file,
)
from dotseg.postprocess.nuclei.formats.exports import write_table
from dotseg.postprocess.nuclei.tissue_map import TissueMap

_AREA_COLUMNS = ("excluded_percent", "excluded_mm2")  # a correction of nuclei leaves them as they are


def measure_results(output_directory: Path, selection: Selection | None = None) -> list[Row]:
    """Measure the corrected results of a directory, and return the rows of its summary.csv."""
    return collect_summary_rows(measure_cohort(NUCLEI_RESULTS, output_directory, selection or Selection()))


def read_results(output_directory: Path) -> list[StoredResult]:
    """Return the results that summary.csv lists, failed ones too, after measuring any new corrections."""
    return [StoredResult(output_directory, record) for record in read_cohort(NUCLEI_RESULTS, output_directory)]


def _resolve_image_path(output_directory: Path, record: ResultRecord) -> Path:
    return resolve_path_reference(record.source, output_directory)


def _measure_result(results: OutputDirectory, record: ResultRecord, path: Path, changed_files: Sequence[str]) -> None:
    """Derive the image's other files and its rows from the corrected file, which stays as it is."""
    correction_file = _select_correction_file(results, record, changed_files)
    if correction_file is None:
        user_files = {file: digest for file, digest in record.user_files.items() if (results.path / file).exists()}
        results.save_record(replace(record, user_files=user_files))
        return
    digest = compute_file_digest(results.path / correction_file)
    result = StoredResult(results.path, record)
    reader = result.open_reader(path)
    annotations = result.read_region_annotations(path)
    regions = build_named_regions(annotations, reader.shape_hw) if annotations else None
    options = PredictionOptions(
        um_per_px=record.options["--um-per-px"], default_um_per_px=record.options.get("--default-um-per-px")
    )
    um_per_px = options.resolve_um_per_px(reader)
    corrected = _read_correction(results.path, record, correction_file, reader.shape_hw)
    measurer = NucleusMeasurer(reader, um_per_px, record.options["--dab-threshold"])
    bands = measure_corrected_nuclei(corrected, measurer, regions)

    is_table = correction_file == TABLE_PATTERN.format(record.name)
    table_copy_file = get_attachment_file(record.name, TABLE_ATTACHMENT)
    if is_table and changed_files and _has_recorded_classes(record, corrected):  # a spreadsheet only saved it again
        files = {file: file_digest for file, file_digest in record.files.items() if file != correction_file}
        record = replace(record, files=files, user_files=record.user_files | {correction_file: digest})
        with results.open_transaction(record) as directory:
            write_table(directory / table_copy_file, (band.table for band in bands))
        return

    tissue = result.read_tissue_map() or TissueMap(
        compute_counting_mask(reader, regions, corrected.radius_px).astype(np.uint8)
    )
    context = ImageContext(reader, corrected.classes, um_per_px, corrected.radius_px, regions)
    previous_rows = {row["region"]: row for row in result.summary_rows}
    areas_mm2 = {region: float(row["area_mm2"]) for region, row in previous_rows.items() if row.get("area_mm2")}
    flags = "; ".join([*reader.flags, *(regions.flags if regions else ()), *corrected.flags])
    verdict = {"verdict": CORRECTED.label, "verdict_reason": CORRECTED.reason}
    rows = []
    for row in count_corrected_nuclei(bands, corrected.classes, regions, areas_mm2):
        exclusions = {column: previous_rows.get(row["region"], {}).get(column) for column in _AREA_COLUMNS}
        rows.append(format_row({"image": record.label} | row | exclusions | verdict | {"flags": flags}))
    with_rois = record.details.get("rois") or ROIS_PATTERN.format(record.name) in record.digests

    record = replace(record, files={}, user_files={correction_file: digest}, is_corrected=True)
    with results.open_transaction(record) as directory, TemporaryFile(dir=directory) as temporary_file:
        writer = ResultWriter(directory, record.name, record.label, context, temporary_file, with_rois)
        writer.write_nuclei(bands)
        record.details = record.details | writer.write_tissue_and_figures(tissue, {}) | {"uncertain_tiles": []}
        if is_table:
            (directory / correction_file).rename(directory / table_copy_file)
        else:
            (directory / correction_file).unlink()
        record.rows = {
            SUMMARY_FILE: rows,
            RANKING_FILE: [{"image": record.label, "nuclei": str(writer.class_counts.total()), "flags": flags}],
        }


def _has_recorded_classes(record: ResultRecord, corrected: CorrectedNuclei) -> bool:
    """Return whether every nucleus is still there with its class. A migrated record has only the counts to compare."""
    classes = [nucleus.category for nucleus in corrected.nuclei]
    if "class_fingerprint" in record.details:
        return bool(fingerprint_classes(corrected.ids, classes) == record.details["class_fingerprint"])
    return Counter(classes) == Counter(record.details["class_counts"])


def _select_correction_file(results: OutputDirectory, record: ResultRecord, changed_files: Sequence[str]) -> str | None:
    """Return the file to measure, or None if the record's rows and files are up to date.

    A changed table beside a changed label image only supplies its classes.
    """
    outlines_file = OUTLINES_PATTERN.format(record.name)
    if outlines_file in changed_files and LABELS_PATTERN.format(record.name) in changed_files:
        raise DotsegError(
            f"{results.path / outlines_file}: both it and {LABELS_PATTERN.format(record.name)} were changed; "
            "move the one that is not your correction out of the directory"
        )
    if changed_files:
        return changed_files[0]
    lacks_rois = record.details.get("rois") and ROIS_PATTERN.format(record.name) not in record.digests
    if not (results.find_missing_files(record) or lacks_rois):
        return None
    candidates = [pattern.format(record.name) for pattern in CORRECTION_PATTERNS]
    return next((file for file in candidates if file in record.user_files and (results.path / file).exists()), None)


def _read_correction(directory: Path, record: ResultRecord, file: str, shape_hw: tuple[int, int]) -> CorrectedNuclei:
    labels_path = directory / LABELS_PATTERN.format(record.name)
    table_path = directory / TABLE_PATTERN.format(record.name)
    classes = record.details["model_classes"]
    if directory / file == labels_path:
        return read_corrected_labels(labels_path, table_path, classes, shape_hw)
    if directory / file == table_path:
        return read_corrected_table(labels_path, table_path, classes, shape_hw)
    return read_corrected_outlines(directory / file, table_path, classes, shape_hw)


NUCLEI_RESULTS = CohortKind(
    command="nuclei predict",
    summary_files=SUMMARY_FILES,
    file_patterns=FILE_PATTERNS,
    correction_patterns=CORRECTION_PATTERNS,
    resolve_source=_resolve_image_path,
    list_source_files=list_source_files,
    measure_result=_measure_result,
    write_summary_files=write_summary_files,
)
