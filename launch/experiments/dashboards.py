"""`dotseg dashboards`: saved Weights & Biases views with the papers' tables and figures."""

from collections.abc import Iterator
from functools import partial

from dotseg.launch.config.base import TrackingSettings
from dotseg.launch.report.payloads import DashboardPayload, Panel
from dotseg.launch.report.wandb_gate import WandbGate


def _list_score_bars(*metrics: str) -> list[Panel]:
    return [Panel("bar", f"test/{metric}") for metric in metrics]


# By the `experiment` in a run's config. The run of an experiment's tables has the job type `tables` or `ablations`.
_DASHBOARDS = {
    "pipeline": partial(
        DashboardPayload,
        title="Clicks against masks, by backbone",
        sections={
            "Table 1": [Panel("table", "table1"), *_list_score_bars("box_ap50", "box_ap75", "box_ap")],
            "Table 2": [Panel("table", "table2"), *_list_score_bars("mask_ap50", "mask_ap75", "mask_ap")],
            "Panoptic scores": [Panel("table", "panoptic"), *_list_score_bars("aji", "bpq", "mpq")],
            "Differences from baseline": [Panel("table", "differences")],
            "Labeller scores": [Panel("table", "stages"), *_list_score_bars("pseudo_instances/detection_rate")],
            "Training curves": [Panel("line", "loss"), Panel("line", "validation/mask_ap")],
            "Figures": [Panel("image", name) for name in ("entropy", "instances", "test_predictions")],
        },
        job_types=["labeller", "detector", "tables"],
        group_by=["stage", "detector", "backbone", "labels", "variant"],
    ),
    "ablations": partial(
        DashboardPayload,
        title="Ablations of entropy",
        sections={
            "Tables 3 to 5": [Panel("table", name) for name in ("table3", "table4", "table5", "objective")],
            "Scores": _list_score_bars("entropy/peak_dice", "entropy/auroc"),
            "Training curves": [Panel("line", name) for name in ("cross_entropy", "kl")],
            "Figures": [Panel("image", "entropy")],
        },
        job_types=["labeller", "ablations"],
        group_by=["labels"],
    ),
    "sweep": partial(
        DashboardPayload,
        title="Dice against stride",
        sections={
            "Table 1": [
                Panel("table", "table1"),
                Panel("scatter", "test/dice", x="stride"),
                Panel("scatter", "test/surface_dice", x="stride"),
                Panel("bar", "test/dice"),
            ],
            "Differences from baseline": [Panel("table", "differences"), Panel("table", "equal_effort")],
            "Training curves": [Panel("line", "loss"), Panel("line", "validation/dice")],
            "Figures": [Panel("image", name) for name in ("figure1", "dice_by_stride")],
        },
        job_types=["model", "tables"],
        group_by=["scans", "labels", "stride", "variant"],
    ),
}


def create_dashboards(entity: str | None, project: str) -> Iterator[tuple[str, str]]:
    """Save a dashboard for each experiment in the project, and yield its name and URL.

    Args:
        entity: A W&B team, or None for the default entity of the account that is logged in.
    """
    gate = WandbGate(TrackingSettings(project=project))
    default_entity = gate.get_default_entity()  # also checks the login
    entity = entity or default_entity
    for experiment, build_dashboard in _DASHBOARDS.items():
        for group in gate.list_groups(entity, experiment):
            dashboard = build_dashboard(entity, group)
            url = gate.send(dashboard)
            yield f"{dashboard.title}: {group}", str(url)
