"""The tables and figures of the stride sweep."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np

from dotseg.datamodules.splits import sample_subset
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.launch.commands.volumes.grids import make_grid
from dotseg.launch.experiments.bootstrap import INTERVAL_METHOD, format_paired_difference, resample_mean
from dotseg.launch.experiments.seeds import ExperimentSeeds
from dotseg.launch.experiments.tables import (
    format_mean_and_sd,
    format_score,
    publish_tables,
    write_and_archive_previous,
)
from dotseg.launch.experiments.variants import Variant
from dotseg.launch.experiments.volumes.conditions import SweepCondition, find_baseline
from dotseg.launch.experiments.volumes.sweep import Sweep, SweepResult
from dotseg.launch.report.page import ResultTable
from dotseg.launch.report.volume_figures import build_grid_views
from dotseg.postprocess.volumes.figures import SliceView, save_dice_plot, save_slice_figure

# Dice on 79 private scans, as Silvestri and Antiga publish it: RP on 100 scans, then FixP and RP on 320.
_PUBLISHED_DICE = {
    None: (0.78, 0.85, 0.85),
    3: (0.73, 0.82, 0.81),
    5: (0.71, 0.81, 0.80),
    7: (0.71, 0.79, 0.77),
    9: (0.68, 0.78, 0.80),
    11: (0.71, 0.76, 0.79),
    13: (0.72, 0.73, 0.77),
    15: (0.71, 0.70, 0.77),
    17: (0.68, 0.67, 0.73),
    19: (0.66, 0.65, 0.74),
    21: (0.58, 0.64, 0.75),
}
_SUPERVISION_ABBREVIATIONS = {"fixed-padding": "FixP", "random-padding": "RP"}
_EQUAL_EFFORT_MAX_RATIO = 1.15  # two totals of points within this ratio count as equal


def write_sweep_report(sweep: Sweep, seeds: ExperimentSeeds, seed_results: Sequence[SweepResult]) -> str:
    """Write the tables and figures, and return the tables as Markdown."""
    config = sweep.config
    dice_plot_path = sweep.output_directory / "dice_by_stride.png"
    slice_figure_path = sweep.output_directory / "figure1.png"
    with write_and_archive_previous(dice_plot_path) as temporary_path:
        _save_dice_plot(temporary_path, sweep, seed_results)
    with write_and_archive_previous(slice_figure_path) as temporary_path:
        save_slice_figure(temporary_path, _build_figure_1_views(seed_results[0].sweep))
    preface = (
        f"Test Dice (sd between scans) of the {config.network} network on {len(sweep.test_cases)} scans, "
        f"with labels merged. {seeds.describe_seeds()} One unit of stride is {config.stride_factor} of the scan's "
        f"pixels. {INTERVAL_METHOD} The paper's figures are for its own pancreas scans."
    )
    tables = [
        build(sweep, seed_results)
        for build in (_build_dice_by_stride_table, _build_difference_table, _build_equal_effort_table)
    ]
    return publish_tables(
        sweep.output_directory / "tables.md",
        "Dice against grid stride",
        preface,
        [table for table in tables if table.rows],
        config,
        [dice_plot_path, slice_figure_path],
        [variant.name for variant in sweep.variants],
    )


def _save_dice_plot(path: Path, sweep: Sweep, seed_results: Sequence[SweepResult]) -> None:
    def compute_curve(size: int, supervision: str) -> dict[int, float]:
        return {
            stride: _compute_mean_dice(seed_results, SweepCondition(size, supervision, stride))
            for stride in sweep.config.strides
        }

    curves = {}
    full_mask_dice = {}
    for size in sweep.training_set_sizes:
        supervisions = sweep.config.supervisions
        curves[size] = {_format_supervision(name): compute_curve(size, name) for name in supervisions}
        full_mask_dice[size] = _compute_mean_dice(seed_results, SweepCondition(size, "masks"))
    save_dice_plot(path, curves, full_mask_dice)


def _compute_mean_dice(seed_results: Sequence[SweepResult], condition: SweepCondition) -> float:
    return float(np.mean([result.scores[condition]["dice"] for result in seed_results]))


def _collect_scan_dice(seed_results: Sequence[SweepResult], condition: SweepCondition) -> np.ndarray:
    """Return the (seeds, test scans) Dice scores. A scan that is empty in truth and prediction has NaN."""
    names = [case.name for case in seed_results[0].sweep.test_cases]
    by_name = [{row["scan"]: row["dice"] for row in result.scores[condition]["per_case"]} for result in seed_results]
    return np.array([[scores.get(name, np.nan) for name in names] for scores in by_name])


def _format_supervision(supervision: str, variant: Variant | None = None) -> str:
    title = "outside" if variant and variant.labels else _SUPERVISION_ABBREVIATIONS.get(supervision, supervision)
    return variant.format_title(title) if variant else title


def _build_dice_by_stride_table(sweep: Sweep, seed_results: Sequence[SweepResult]) -> ResultTable:
    conditions = sweep.conditions
    columns = dict.fromkeys(
        (run.scan_count, run.supervision, run.variant) for run in conditions if run.stride or run.variant
    )
    header = ["stride", "volume density (%)", "hits per scan", "points per scan"]
    header += [f"{size} scans, {_format_supervision(supervision, variant)}" for size, supervision, variant in columns]
    header += ["paper: 100, RP", "paper: 320, FixP", "paper: 320, RP"]

    def format_cell(condition: SweepCondition) -> str:
        if condition not in conditions:
            return ""
        dice = format_mean_and_sd([result.scores[condition]["dice"] for result in seed_results])
        return f"{dice} ({np.nanstd(_collect_scan_dice(seed_results, condition).mean(0)):.3f})"

    rows = []
    for stride in (None, *sweep.strides):
        row = _format_grid_statistics(sweep, seed_results, stride) if stride else ["full masks", "100", "", ""]
        for size, supervision, variant in columns:
            row.append(format_cell(SweepCondition(size, supervision if stride else "masks", stride, variant)))
        row += [format_score(dice, digits=2) for dice in _PUBLISHED_DICE.get(stride, (None, None, None))]
        rows.append(row)
    return ResultTable("table1", "Table 1: Dice by stride", header, rows)


def _build_difference_table(sweep: Sweep, seed_results: Sequence[SweepResult]) -> ResultTable:
    conditions = sweep.conditions
    rows = []
    for condition in conditions:
        if baseline := find_baseline(condition, conditions):
            baseline_stride = f" at stride {baseline.stride}" if baseline.stride else ""
            rows.append(
                [
                    str(condition.scan_count),
                    _format_supervision(condition.supervision, condition.variant),
                    str(condition.stride or ""),
                    f"{baseline.scan_count} scans, {_format_supervision(baseline.supervision)}{baseline_stride}",
                    _format_dice_difference(seed_results, condition, baseline),
                ]
            )
    header = ["scans", "supervision", "stride", "baseline", "Dice"]
    return ResultTable("differences", "Differences from the baseline", header, rows)


def _format_grid_statistics(sweep: Sweep, seed_results: Sequence[SweepResult], stride: int) -> list[str]:
    """Return the cells for the stride, the volume density, and the mean numbers of hits and points."""
    scans = [counts for result in seed_results for counts in result.grid_counts[stride].values()]
    hit_fractions = np.array([scan["hits"] / scan["organ_voxels"] for scan in scans if scan["organ_voxels"]])
    density_percent = 100 * sweep.config.stride_factor**2 * hit_fractions  # per down-sampled pixel, as in the paper
    mean_hit_count = np.mean([scan["hits"] for scan in scans])
    mean_point_count = np.mean([scan["points"] for scan in scans])
    density = f"{density_percent.mean():.2f} ({density_percent.std():.2f})"
    return [str(stride), density, f"{mean_hit_count:.0f}", f"{mean_point_count:.0f}"]


def _build_equal_effort_table(sweep: Sweep, seed_results: Sequence[SweepResult]) -> ResultTable:
    """Compare each run on a subset with the run on all scans that has about as many labelled points."""

    def count_points(size: int, stride: int) -> int:
        counts = seed_results[0].grid_counts[stride]
        return sum(counts[case.name]["points"] for case in sample_subset(sweep.train_cases, size))

    def format_cells(size: int, supervision: str, stride: int) -> list[str]:
        dice = _compute_mean_dice(seed_results, SweepCondition(size, supervision, stride))
        return [f"{size} at stride {stride}: {count_points(size, stride):,} points", f"{dice:.3f}"]

    full_size, *subset_sizes = sweep.training_set_sizes
    strides = sweep.config.strides
    rows = []
    for size, fine_stride, supervision in product(subset_sizes, strides, sweep.config.supervisions):
        point_count = count_points(size, fine_stride)
        candidates = [(abs(np.log(count_points(full_size, stride) / point_count)), stride) for stride in strides]
        log_ratio, coarse_stride = min(candidates)
        if log_ratio >= np.log(_EQUAL_EFFORT_MAX_RATIO) or coarse_stride == fine_stride:
            continue
        subset_run = size, supervision, fine_stride
        full_run = full_size, supervision, coarse_stride
        gain = _format_dice_difference(seed_results, SweepCondition(*full_run), SweepCondition(*subset_run))
        rows.append([_format_supervision(supervision), *format_cells(*subset_run), *format_cells(*full_run), gain])
    header = ["supervision", "fewer scans", "Dice from fewer", "more scans", "Dice from more"]
    title = "More scans or denser grids, for the same number of points"
    return ResultTable("equal_effort", title, [*header, "gain from more scans (95%)"], rows)


def _format_dice_difference(
    seed_results: Sequence[SweepResult], condition: SweepCondition, baseline: SweepCondition
) -> str:
    scores, baseline_scores = (
        np.array([resample_mean(dice) for dice in _collect_scan_dice(seed_results, run)])
        for run in (condition, baseline)
    )
    return format_paired_difference(scores, baseline_scores, len(seed_results[0].sweep.test_cases))


def _build_figure_1_views(sweep: Sweep) -> dict[str, list[SliceView]]:
    """Return rows of views of the first test scan: three slices of its organ, then the middle one at each stride."""
    case = sweep.test_cases[0]
    full_size = sweep.training_set_sizes[0]
    scan = open_scan(case.scan)
    slice_axis = scan.geometry.infer_slice_axis()

    def stack_slices(ras_volume: np.ndarray) -> np.ndarray:
        return np.moveaxis(scan.geometry.from_ras(ras_volume), slice_axis, 0)

    image = stack_slices(scan.read_intensities())
    truth = stack_slices(case.read_labels(merge_labels=True))
    cumulative_area = truth.sum((1, 2)).cumsum()
    slice_indices = np.searchsorted(cumulative_area, cumulative_area[-1] * np.array([0.2, 0.5, 0.8])).tolist()
    middle_index = slice_indices[1]

    def build_prediction_view(title: str, condition: SweepCondition) -> SliceView:
        path = sweep.output_directory / condition.name / "test/predictions" / f"{case.name}.nii.gz"
        prediction = stack_slices(open_scan(path).read_labels())
        return SliceView(title, image[middle_index], truth[middle_index], prediction[middle_index])

    views = [SliceView(f"truth, slice {index}", image[index], truth=truth[index]) for index in slice_indices]
    views.append(build_prediction_view("from full masks", SweepCondition(full_size, "masks")))
    rows = {"full masks": views}
    strides = sweep.config.strides
    shown_strides = {strides[round(index)] for index in np.linspace(0, len(strides) - 1, 4)}
    for stride in sorted(shown_strides):
        grid = make_grid(case.name, scan, case.annotation, sweep.get_grid_settings(stride))
        views = build_grid_views(image[middle_index], grid, middle_index)
        for supervision in sweep.config.supervisions:
            title = f"from {_format_supervision(supervision)}"
            views.append(build_prediction_view(title, SweepCondition(full_size, supervision, stride)))
        rows[f"stride {stride}"] = views
    return rows
