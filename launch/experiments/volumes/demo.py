"""The volume half of `make demo`: train from grids on generated CT, predict, and draw the result."""

from functools import partial
from pathlib import Path

from dotseg.datamodules.directories import find_files
from dotseg.datamodules.volumes.cases import find_cases_with_grids
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.datamodules.volumes.sources import SCAN_SUFFIXES
from dotseg.datamodules.volumes.synthetic import write_scans
from dotseg.launch.commands.volumes.evaluate import score_predictions
from dotseg.launch.commands.volumes.grids import GridSettings, write_grids
from dotseg.launch.commands.volumes.predict import predict_scans
from dotseg.launch.config.base import get_preset_path, load_config
from dotseg.launch.config.volumes import VolumeConfig
from dotseg.launch.experiments.data_sources import GeneratedData
from dotseg.launch.experiments.tables import write_and_archive_previous
from dotseg.launch.report.volume_figures import build_grid_views
from dotseg.launch.train.volumes.pipeline import train_volume_model
from dotseg.postprocess.volumes.figures import SliceView, save_slice_figure

_SCAN_SHAPE = (48, 48, 24)


def run_demo(output_directory: Path, config_file: Path | None = None) -> str:
    """Run the volume demo, and return a line with the test score and the figure's path."""
    config = load_config(VolumeConfig, get_preset_path("demo-volume"), config_file).enable_public_data_sharing()
    train_scans, train_masks = _generate_scans(output_directory / "train", scan_count=10, seed=1)
    test_scans, test_masks = _generate_scans(output_directory / "test", scan_count=3, seed=2)
    grid_directory = output_directory / "grids"
    write_grids(train_scans, train_masks, grid_directory, GridSettings(stride=6))
    cases = find_cases_with_grids(output_directory / "train/images", grid_directory)

    run_directory = output_directory / "run"
    results_directory = output_directory / "results"
    train_volume_model(cases, False, run_directory, config)
    predict_scans(run_directory, test_scans, results_directory, overwrite=True)
    scores = score_predictions(test_masks, results_directory, merge_labels=False)

    slice_index = _SCAN_SHAPE[2] // 2
    train_slice = open_scan(cases[0].scan).read_intensities()[..., slice_index]
    views = build_grid_views(train_slice, cases[0].read_grid(), slice_index)[:1]
    for name, path in test_scans.items():
        image = open_scan(path).read_intensities()[..., slice_index]
        truth = open_scan(test_masks[name]).read_labels()[..., slice_index]
        prediction = open_scan(results_directory / f"{name}.nii.gz").read_labels()[..., slice_index]
        views.append(SliceView("a new scan", image, truth, prediction))
    figure_path = output_directory / "result.png"
    with write_and_archive_previous(figure_path) as temporary_path:
        save_slice_figure(temporary_path, {"": views})
    return f"Organs from grids: Dice {scores['dice']:.2f} on new scans. See {figure_path}"


def _generate_scans(directory: Path, scan_count: int, seed: int) -> tuple[dict[str, Path], dict[str, Path]]:
    """Generate CT scans, and return the paths of the scans and of their masks by name."""
    GeneratedData(directory, partial(write_scans, scan_count=scan_count, shape=_SCAN_SHAPE, seed=seed)).prepare()
    return find_files([directory / "images"], SCAN_SUFFIXES), find_files([directory / "labels"], SCAN_SUFFIXES)
