"""The figures of a volume run's report."""

from collections.abc import Sequence

from dotseg.datamodules.volumes.module import VolumeDataModule
from dotseg.launch.report.artifacts import Figure, select_worst_cases
from dotseg.launch.report.tracking import Tracker
from dotseg.launch.report.volume_figures import draw_case_figure, draw_grid_figure
from dotseg.launch.train.volumes.scores import compute_mean_dice
from dotseg.launch.train.volumes.validation import ScanEvaluation


def draw_figures(data: VolumeDataModule, evaluations: Sequence[ScanEvaluation], tracker: Tracker) -> list[Figure]:
    """Draw the grid with the most foreground points, and the worst slice of each of the worst held-out scans."""
    scans = data.scans
    classes = data.plan.classes
    figures = []
    if not scans.from_masks:
        example_case = max(scans.cases, key=lambda case: scans.statistics[case].hit_count)
        figures.append(draw_grid_figure(example_case, data.supervision, classes))
    worst_slices = {evaluation.name: evaluation.worst_slice for evaluation in evaluations}
    dice_by_scan = {evaluation.name: compute_mean_dice([evaluation], classes) for evaluation in evaluations}
    for name in select_worst_cases(dice_by_scan):
        title = f"{name}: held-out Dice {dice_by_scan[name]:.3f}"
        figures.append(draw_case_figure(title, worst_slices[name], classes, tracker))
    return figures
