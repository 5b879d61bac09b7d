"""`dotseg volume annotate` and `volume correct`: start-up, shutdown and their messages."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from dotseg.core.errors import DotsegError
from dotseg.datamodules.volumes.cases import Case, find_cases_with_grids
from dotseg.datamodules.volumes.grid_file import read_grid
from dotseg.inference.volumes.fill import match_model_classes, require_matching_classes
from dotseg.launch.annotate.background import run_in_background
from dotseg.launch.annotate.grid_service import GridAnnotationService
from dotseg.launch.annotate.project import ProjectStore
from dotseg.launch.annotate.routes import create_grid_router
from dotseg.launch.annotate.serving import (
    MessageCallback,
    format_command,
    get_remembered_model,
    serve_page,
)
from dotseg.launch.runs.locks import lock_directory


def annotate_grids(
    scans: Path, grids: Path, model_path: Path | None, port: int | None, show_message: MessageCallback
) -> None:
    """Serve the grid page until Ctrl-C.

    Args:
        grids: A grid file, or a directory of them.
        model_path: A model that suggests labels. The project remembers it for later calls.
    """
    cases = find_cases_with_grids(scans, grids)
    labels_directory = grids if grids.is_dir() else grids.parent
    with lock_directory(labels_directory), TemporaryDirectory() as temporary_directory, ExitStack() as stack:
        project = ProjectStore(labels_directory)
        service = GridAnnotationService(project, cases)
        if model_path := model_path or get_remembered_model(project, "volume"):
            _check_model_classes(model_path, cases)
            project.update_state(model=project.encode_path(model_path))
            suggestions = service.enable_suggestions(model_path, Path(temporary_directory))
            stack.callback(suggestions.worker.stop)
            stack.enter_context(run_in_background(suggestions.run_background_step))
        serve_page(create_grid_router(service), project, port, show_message)
    _report_grid_project(service, scans, grids, model_path, show_message)


def _report_grid_project(
    service: GridAnnotationService, scans: Path, grids: Path, model_path: Path | None, show_message: MessageCallback
) -> None:
    """Say how many grids are finished, and name the next commands."""
    summaries = [scan for scan in service.get_progress(None)["scans"] if scan["section_count"] or scan["error"]]
    finished_count = sum(0 < scan["section_count"] == scan["done_count"] for scan in summaries)
    if summaries:
        show_message(f"Finished scans in {grids}: {finished_count} of {len(summaries)}")
    if finished_count < len(summaries):
        show_message(f"To label more: {format_command('volume', 'annotate', scans, grids)}")
    if model_path:
        predict = format_command("volume", "predict", model_path, scans, "--grids", grids, "--out", "results")
        show_message(f"For the model's masks with your points and corrections: {predict}")
    if finished_count:
        show_message(f"For the volumes: {format_command('volume', 'estimate', grids)}")
        show_message(f"For the masks: {format_command('volume', 'fill', scans, grids, '--out', 'masks')}")
        show_message(f"To train a model: {format_command('volume', 'train', scans, grids, '--out', 'run')}")


def _check_model_classes(model_path: Path, cases: Sequence[Case]) -> None:
    """Raise DotsegError unless the model has a class of at least one grid."""
    from dotseg.launch.runs.loading import open_volume_model

    plan = open_volume_model(model_path).plan
    grid = None
    for case in cases:
        with suppress(DotsegError):  # the page reports an unreadable grid
            grid = read_grid(case.grid_file)
            if match_model_classes(plan, grid):
                return
    if grid:
        require_matching_classes(plan, model_path, grid)
