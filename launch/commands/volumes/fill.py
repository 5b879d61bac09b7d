"""`dotseg volume fill`: a mask from each scan's labelled grid, in a results directory like that of `predict`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from dotseg.core.errors import DotsegError
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.core.progress import iterate_with_progress
from dotseg.datamodules.volumes.cases import Case, find_cases_with_grids
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.datamodules.volumes.sources import redact_source_errors
from dotseg.inference.volumes.fill import compute_grid_interval_ml, fill_scan
from dotseg.inference.volumes.model import VolumeModel
from dotseg.launch.commands.cohorts import (
    PredictionRequest,
    Selection,
    create_record_template,
    open_cohort,
)
from dotseg.launch.commands.volumes.measure import VOLUME_RESULTS, build_volume_rows, read_uncropped_scan
from dotseg.launch.commands.volumes.predict import commit_mask, create_scan_request
from dotseg.launch.report.page import format_count
from dotseg.launch.runs.loading import load_volume_model
from dotseg.launch.runs.results import OutputDirectory, ResultRecord

_METHOD_NAME = "grid points"


def fill_grids(
    scans: Path, grids: Path, output_directory: Path, model_path: Path | None, overwrite: bool, selection: Selection
) -> None:
    """Bring a results directory up to date with the grids. A scan whose grid has changed is filled again.

    Args:
        model_path: A model whose prediction is the prior.
        overwrite: Whether to replace corrected results, and those of another model or input.

    Raises:
        DotsegError: On a conflict with existing results, or after the other scans are finished if one fails.
    """
    cases = {case.name: case for case in find_cases_with_grids(scans, grids)}
    model = load_volume_model(model_path) if model_path else None
    template = ResultRecord("", VOLUME_RESULTS.command, model=_METHOD_NAME)
    if model:
        template = create_record_template(VOLUME_RESULTS.command, model.path, model.fingerprint)
        template.model = f"{_METHOD_NAME} and {template.model}"
    template.model_fingerprint = compute_fingerprint(_METHOD_NAME, template.model_fingerprint)
    requests = [create_scan_request(template, name, case.scan, output_directory, case) for name, case in cases.items()]
    with open_cohort(VOLUME_RESULTS, output_directory) as cohort:
        cohort.select_inputs(selection, requests)
        cohort.predict(requests, partial(_fill_case, cases, model), _map_tasks, overwrite)


def _map_tasks(task: Callable[[PredictionRequest], str], requests: list[PredictionRequest]) -> Iterator[str]:
    return map(task, iterate_with_progress(requests, f"Filling {format_count(len(requests), 'grid')}"))


def _fill_case(
    cases: dict[str, Case], model: VolumeModel | None, results: OutputDirectory, request: PredictionRequest
) -> None:
    case = cases[request.record.name]
    grid = case.read_grid()
    if grid.is_blank and (grid.sections or not model):
        raise DotsegError(f"{case.annotation_label}: has no labelled point; label it with `dotseg volume annotate`")
    if not (grid.labelled_point_count or model):
        raise DotsegError(f"{case.annotation_label}: has only corrections; pass the model that they correct as --model")
    with redact_source_errors(case.scan):
        scan = open_scan(case.scan)
        cropped_scan = case.read_cropped_scan()
        (labels, _), flags = fill_scan(scan, cropped_scan, grid, model)
        if not cropped_scan.contains_labels(labels):
            cropped_scan = read_uncropped_scan(scan)
    rows = build_volume_rows(
        case.name, cropped_scan, labels, flags, grid.names, lambda label, _: compute_grid_interval_ml(grid, label)
    )
    names = {str(label): grid.names.get(label, "") for label in grid.classes}
    details = {"names": names, "grid_spacing_mm": grid.spacing_mm if grid.sections else None}
    commit_mask(results, replace(request.record, details=details), scan, cropped_scan, labels, rows)
