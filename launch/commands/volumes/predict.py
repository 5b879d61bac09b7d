"""`dotseg volume predict`: a mask on each scan's voxel grid, and a table of volumes."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from dotseg.core.hardware import Hardware
from dotseg.datamodules.volumes.cases import Case, match_grids
from dotseg.datamodules.volumes.cropped_scan import CroppedScan
from dotseg.datamodules.volumes.references import make_source_reference
from dotseg.datamodules.volumes.scans import Scan, open_scan
from dotseg.datamodules.volumes.segmentations import write_segmentations
from dotseg.datamodules.volumes.sequences import group_sequence_files
from dotseg.datamodules.volumes.sources import (
    ScanSource,
    get_former_names,
    list_source_files,
    make_source_row,
    redact_source_errors,
)
from dotseg.inference.volumes.fill import constrain_prediction
from dotseg.inference.volumes.model import VolumeModel
from dotseg.launch.commands.cohorts import (
    PredictionRequest,
    Selection,
    create_record_template,
    fingerprint_input_files,
    make_path_reference,
    open_cohort,
)
from dotseg.launch.commands.volumes.grids import SOURCES_FILE
from dotseg.launch.commands.volumes.measure import (
    MASK_PATTERN,
    VOLUME_RESULTS,
    VOLUMES_FILE,
    build_volume_rows,
    collect_volume_rows,
    get_class_names,
    save_overlay,
)
from dotseg.launch.distributed.shards import map_across_ranks
from dotseg.launch.report.page import format_count
from dotseg.launch.runs.loading import load_volume_model
from dotseg.launch.runs.results import OVERLAY_PATTERN, OutputDirectory, ResultRecord, Row


def predict_scans(
    model_path: Path,
    scans: Mapping[str, ScanSource],
    output_directory: Path,
    overwrite: bool = False,
    hardware: Hardware | None = None,
    selection: Selection | None = None,
    grids: Path | None = None,
) -> list[Row]:
    """Bring a results directory up to date for `scans`, and return the rows of its volumes.csv.

    Args:
        scans: The scans by name.
        overwrite: Whether to replace corrected results, and those of another model or input.
        grids: Grid files, whose points and corrections the masks of their scans must agree with.

    Raises:
        DotsegError: On a conflict with existing results, or after the other scans are finished if one fails.
    """
    model = load_volume_model(model_path, hardware)
    if model.plan.sequences > 1:
        scans = group_sequence_files(scans)
    template = create_record_template(VOLUME_RESULTS.command, model_path, model.fingerprint)
    template.details = {"names": {str(label): model.names.get(label, "") for label in model.classes}}
    cases = {case.name: case for case in match_grids(scans, grids)} if grids else {}
    requests = [
        create_scan_request(template, name, source, output_directory, cases.get(name)) for name, source in scans.items()
    ]
    with open_cohort(VOLUME_RESULTS, output_directory, get_former_names(scans)) as cohort:
        cohort.select_inputs(selection or Selection(), requests)
        cohort.predict(requests, partial(_predict_scan, model, cases), partial(_map_tasks, model.hardware), overwrite)
    return collect_volume_rows(cohort.included_records)


def create_scan_request(
    template: ResultRecord, name: str, source: ScanSource, output_directory: Path, case: Case | None = None
) -> PredictionRequest:
    """Return the request for one scan, whose record has the provenance in `template` and the grid of `case`."""
    reference = (
        make_path_reference(source, output_directory) if isinstance(source, Path) else make_source_reference(source)
    )
    paths = list_source_files(source)
    record = replace(
        template,
        name=name,
        label=name,
        input_fingerprint=fingerprint_input_files(paths),
        source=reference,
        rows={SOURCES_FILE: [make_source_row(name, source)]},
    )
    if case:
        record.annotation_fingerprint = fingerprint_input_files([case.grid_file])
        paths = [*paths, case.grid_file]
    return PredictionRequest(source, record, paths)


def _map_tasks(
    hardware: Hardware, task: Callable[[PredictionRequest], str], requests: list[PredictionRequest]
) -> Iterator[str]:
    return map_across_ranks(task, requests, f"Predicting {format_count(len(requests), 'scan')}", hardware)


def _predict_scan(
    model: VolumeModel, cases: Mapping[str, Case], results: OutputDirectory, request: PredictionRequest
) -> None:
    name = request.record.name
    with redact_source_errors(request.source):
        scan = open_scan(request.source)
        cropped_scan = CroppedScan.from_scan(scan)
        prediction = model.predict_scan(scan, cropped_scan)
    grid_intervals_ml: dict[int, tuple[float, float] | None] = {}
    if name in cases and not (grid := cases[name].read_grid()).is_blank:
        prediction, grid_intervals_ml = constrain_prediction(prediction, model, cropped_scan, grid)
    (labels, _), flags = prediction

    def compute_interval_ml(label: int, volume_ml: float) -> tuple[float, float] | None:
        if label in grid_intervals_ml:
            return grid_intervals_ml[label]
        is_out_of_distribution = bool(set(flags[label]) - set(scan.flags))
        if is_out_of_distribution and model.has_interval_limits(label):
            return None
        return model.compute_interval_ml(label, volume_ml)

    rows = build_volume_rows(name, cropped_scan, labels, flags, model.names, compute_interval_ml)
    commit_mask(results, request.record, scan, cropped_scan, labels, rows)


def commit_mask(
    results: OutputDirectory,
    record: ResultRecord,
    scan: Scan,
    cropped_scan: CroppedScan,
    labels: np.ndarray,
    rows: list[Row],
) -> None:
    """Write a scan's mask in each format and its overlay, and store `record` with its `rows` of volumes.csv.

    Args:
        labels: Class numbers on all of the scan's voxels, in RAS order.
    """
    classes = [int(row["class"]) for row in rows]
    names = {int(row["class"]): row["name"] for row in rows if row["name"]}
    record = replace(record, rows=record.rows | {VOLUMES_FILE: rows})
    previous_files = [pattern.format(record.name) for pattern in VOLUME_RESULTS.file_patterns]
    is_automatic = not record.annotation_fingerprint
    with results.open_transaction(record, previous_files) as directory, ThreadPoolExecutor() as pool:
        stem = directory / record.name
        overlay_path = directory / OVERLAY_PATTERN.format(record.name)
        futures = [  # compression releases the GIL
            pool.submit(scan.write_labels, directory / MASK_PATTERN.format(record.name), labels, names),
            pool.submit(write_segmentations, stem, scan, labels, get_class_names(rows), is_automatic=is_automatic),
            pool.submit(save_overlay, overlay_path, scan, cropped_scan, labels, classes),
        ]
        for future in futures:
            future.result()
