"""Writing a study's directory: the tables by patient and region, all cells, the hot spots and the report."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from dotseg.core.errors import DotsegError
from dotseg.core.file_names import REPORT_FILE
from dotseg.core.files import PathLike, to_optional_path
from dotseg.core.nuclei.study import DAB_POSITIVE, StudyOptions
from dotseg.core.progress import iterate_with_progress
from dotseg.launch.commands.cohorts import read_excluded_names
from dotseg.launch.commands.nuclei.measure import read_results
from dotseg.launch.commands.nuclei.stored_results import StoredResult, build_arrow_schema
from dotseg.launch.commands.nuclei.study.audited import AUDITED_COLUMNS, add_audited_cells
from dotseg.launch.commands.nuclei.study.design import Patient, assign_patients, resolve_options
from dotseg.launch.commands.nuclei.study.hot_spots import HOT_SPOT_COLUMNS, Field
from dotseg.launch.commands.nuclei.study.nuclei import StudyNuclei, Tally
from dotseg.launch.commands.nuclei.study.pooling import COUNT_COLUMNS, DAB_COLUMNS, STATUS_COLUMNS, pool_tallies
from dotseg.launch.commands.nuclei.summaries import STUDY_COMMAND, STUDY_DIRECTORY, fingerprint_results
from dotseg.launch.report.page import format_count
from dotseg.launch.report.review_order import rank_for_review
from dotseg.launch.report.study import StudyTables, write_study_report
from dotseg.launch.runs.audits import Audit, read_audit
from dotseg.launch.runs.results import format_row, open_output_directory, write_rows
from dotseg.postprocess.nuclei.counts import WHOLE_TISSUE
from dotseg.postprocess.nuclei.formats.cell_tables import CellTableWriter, open_cell_tables

PATIENTS_FILE, REGIONS_FILE, HOT_SPOTS_FILE = "patients.csv", "regions.csv", "hot_spots.csv"
CELLS_FILE, ANNDATA_FILE = "cells.parquet", "cells.h5ad"
_FILES = (PATIENTS_FILE, REGIONS_FILE, HOT_SPOTS_FILE, CELLS_FILE, ANNDATA_FILE, REPORT_FILE)
_PATIENT_HOT_SPOT_COLUMNS = ("hot_spot_per_mm2", "hot_spot_percent")
_ADDED_CELL_COLUMNS = ("region", "dab_positive", "x_um", "y_um")


@dataclass
class _Measurements:
    """What one pass over the images collects for a patient."""

    tallies: list[Tally] = field(default_factory=list)
    tallies_by_region: dict[str, list[Tally]] = field(default_factory=lambda: defaultdict(list))
    hot_spot: Field | None = None


def summarize(
    results: PathLike,
    samples: PathLike | None = None,
    *,
    out: PathLike | None = None,
    cells: bool = True,
    overwrite: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """Write a study's files, after measuring any new corrections.

    Args:
        results: The directory that `predict` wrote.
        samples: The sample sheet. Without it, each image is a patient.
        out: Defaults to `study` in `results`.
        cells: Whether to write the tables of all cells.
        overwrite: Whether to set aside other files that have the names of its own.
        **options: The fields of `StudyOptions`, such as `hot_spot_cells=500`.

    Returns:
        The rows of patients.csv, with numeric cells as numbers, and None for an empty one.
    """
    options |= {name: [options[name]] for name in ("by", "regions", "classes") if isinstance(options.get(name), str)}
    output_directory = Path(out or Path(results, STUDY_DIRECTORY))
    return _write_study(
        Path(results), to_optional_path(samples), StudyOptions(**options), output_directory, cells, overwrite
    )


def _write_study(
    results_directory: Path,
    samples_path: Path | None,
    options: StudyOptions,
    output_directory: Path,
    with_cells: bool,
    overwrite: bool,
) -> list[dict[str, Any]]:
    all_results = read_results(results_directory)
    results = [result for result in all_results if not result.record.error]
    if not results:
        raise DotsegError(f"{results_directory}: every image has failed or is excluded; see its {REPORT_FILE}")
    options = resolve_options(options, results)
    cell_columns = list(dict.fromkeys(name for result in results for name in result.read_column_names()))
    reserved_titles = {
        *cell_columns,
        *_ADDED_CELL_COLUMNS,
        *COUNT_COLUMNS,
        *DAB_COLUMNS,
        *STATUS_COLUMNS,
        *HOT_SPOT_COLUMNS,
    }
    patients = assign_patients(all_results, samples_path, options, reserved_titles)
    records = [result.record for result in all_results]
    audit = read_audit(results_directory, records)

    with open_output_directory(output_directory, STUDY_COMMAND, _FILES) as study:
        study.read_records()  # refuses the directory of another command
        study.check_file_names([], [], [samples_path] if samples_path else [], overwrite)
        with study.open_summary_transaction({"results": fingerprint_results(records, audit)}) as directory:
            with ExitStack() as stack:
                writer = None
                if with_cells:
                    layout = _build_cell_layout(cell_columns, patients, results, options)
                    writer = stack.enter_context(
                        open_cell_tables(directory / CELLS_FILE, directory / ANNDATA_FILE, *layout)
                    )
                measurements = _measure_images(results, patients, options, writer)
            tables = _write_tables(directory, measurements, results, options, audit)
            write_study_report(directory, tables, options, records, read_excluded_names(results_directory), audit)
    return tables.patient_rows


def _build_cell_layout(
    columns: Sequence[str], patients: Sequence[Patient], results: Sequence[StoredResult], options: StudyOptions
) -> tuple[pa.Schema, tuple[str, str]]:
    """Return the schema of the table of all cells, and its position columns: in µm if every image has a pixel size."""
    has_pixel_sizes = [bool(result.um_per_px) for result in results]
    columns = [name for name in columns if name != "dab_positive"]
    columns += ["dab_positive"] * bool(options.dab_threshold) + ["x_um", "y_um"] * any(has_pixel_sizes)
    sample_fields = [pa.field(title, pa.string()) for title in [*patients[0].values, "image"]]
    schema = pa.schema([*sample_fields, *build_arrow_schema(columns)])
    return schema, ("x_um", "y_um") if all(has_pixel_sizes) else ("x", "y")


def _measure_images(
    results: Sequence[StoredResult], patients: Sequence[Patient], options: StudyOptions, writer: CellTableWriter | None
) -> dict[Patient, _Measurements]:
    """Read each image's nuclei once, so that memory depends on the largest image and not on the study."""
    measurements = {patient: _Measurements() for patient in patients}
    patients_by_image = defaultdict(list)
    for patient in patients:
        for name in patient.regions_by_image:
            patients_by_image[name].append(patient)

    def measure_image(result: StoredResult) -> None:
        nuclei = StudyNuclei(result, options, with_all_columns=writer is not None)
        for patient in patients_by_image[result.record.name]:
            regions = patient.regions_by_image[result.record.name]
            measured = measurements[patient]
            measured.tallies.append(nuclei.count_nuclei(regions))
            for region in regions:
                measured.tallies_by_region[region].append(nuclei.count_nuclei([region]))
            if options.hot_spot:
                fields = filter(None, [measured.hot_spot, Field.from_nuclei(nuclei, regions)])
                measured.hot_spot = max(fields, key=lambda field: field.rank, default=None)
            if writer:
                constants = patient.values_by_image[result.record.name] | {"image": result.record.label}
                writer.append_rows(nuclei.table, nuclei.select_nuclei(regions), constants)

    listed_results = [result for result in results if result.record.name in patients_by_image]
    for result in iterate_with_progress(listed_results, f"Pooling {format_count(len(listed_results), 'image')}"):
        measure_image(result)
    return measurements


def _write_tables(
    directory: Path,
    measurements: dict[Patient, _Measurements],
    results: Sequence[StoredResult],
    options: StudyOptions,
    audit: Audit | None,
) -> StudyTables:
    image_flags = {
        review.record.name: review.flags for review in rank_for_review([result.record for result in results])
    }
    pooled_names = {name for patient in measurements for name in patient.regions_by_image}
    tables = StudyTables(list(next(iter(measurements)).key), pooled_names)

    def pool_rows(patient: Patient, tallies: Sequence[Tally]) -> list[dict[str, Any]]:
        rows = pool_tallies(patient, tallies, options, image_flags)
        return [
            patient.values | row for row in (add_audited_cells(rows, tallies, audit) if audit and tallies else rows)
        ]

    patient_rows = []
    region_rows = []
    for number, (patient, measured) in enumerate(measurements.items(), 1):
        rows = pool_rows(patient, measured.tallies)
        if options.hot_spot:
            hot_spot_row = {"class": options.hot_spot, "flags": "none of its images has enough nuclei for a field"}
            if measured.hot_spot:
                hot_spot_row = measured.hot_spot.write_files(directory, patient.label, number, options)
            tables.hot_spot_rows.append(patient.values | hot_spot_row)
            cells = {column: hot_spot_row.get(column.removeprefix("hot_spot_")) for column in _PATIENT_HOT_SPOT_COLUMNS}
            rows = [row | cells if options.hot_spot in (DAB_POSITIVE, row["class"]) else row for row in rows]
        patient_rows += rows
        for region, tallies in measured.tallies_by_region.items():
            region_rows += [row | {"region": region} for row in pool_rows(patient, tallies)]

    titles = list(next(iter(measurements)).values)
    count_columns = [*COUNT_COLUMNS, *(DAB_COLUMNS if options.dab_threshold else ())]
    count_columns += [name for name in AUDITED_COLUMNS if audit and (options.dab_threshold or "dab" not in name)]
    hot_spot_columns = _PATIENT_HOT_SPOT_COLUMNS if options.hot_spot else ()
    patient_columns = [*titles, *count_columns, *hot_spot_columns, *STATUS_COLUMNS]
    tables.patient_rows = _write_table(directory / PATIENTS_FILE, patient_columns, patient_rows)
    if any(row["region"] != WHOLE_TISSUE for row in region_rows):
        region_columns = [*titles, "region", *count_columns, *STATUS_COLUMNS]
        tables.region_rows = _write_table(directory / REGIONS_FILE, region_columns, region_rows)
    if options.hot_spot:
        tables.hot_spot_rows = _write_table(
            directory / HOT_SPOTS_FILE, [*titles, *HOT_SPOT_COLUMNS], tables.hot_spot_rows
        )
    return tables


def _write_table(path: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Write the `columns` of `rows`, and return rows with exactly those."""
    rows = [{column: row.get(column) for column in columns} for row in rows]
    write_rows(path, columns, map(format_row, rows))
    return rows
