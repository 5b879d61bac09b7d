"""The tables of `make pannuke-pipeline`, with the published scores beside the measured ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from dotseg.launch.experiments.nuclei.differences import build_difference_table
from dotseg.launch.experiments.nuclei.pipeline_runs import DetectorRun, LabelRun
from dotseg.launch.experiments.nuclei.study import Study
from dotseg.launch.experiments.tables import format_mean_and_sd, format_score
from dotseg.launch.report.page import ResultTable
from dotseg.launch.runs.stage import Stage

# AP50, AP75 and AP on PanNuke, as Willoughby and Voiculescu publish them.
_PUBLISHED_AP = {
    ("masks", "mask-rcnn-r50"): {"box": (0.800, 0.552, 0.498), "mask": (0.783, 0.499, 0.462)},
    ("masks", "mask-rcnn-swin-s"): {"box": (0.838, 0.604, 0.537), "mask": (0.828, 0.547, 0.499)},
    ("masks", "mask-rcnn-swin-t"): {"box": (0.834, 0.592, 0.529), "mask": (0.826, 0.544, 0.496)},
    ("entropy", "mask-rcnn-r50"): {"box": (0.715, 0.300, 0.349), "mask": (0.629, 0.164, 0.262)},
    ("entropy", "mask-rcnn-swin-s"): {"box": (0.719, 0.295, 0.347), "mask": (0.628, 0.163, 0.259)},
    ("entropy", "mask-rcnn-swin-t"): {"box": (0.724, 0.299, 0.351), "mask": (0.632, 0.157, 0.258)},
}
# The part of a labeller result, its metric, the row title and the published value.
_PUBLISHED_STAGE_SCORES = (
    ("entropy", "peak_dice", "peak Dice", 0.71),
    ("entropy", "auroc", "AUROC", 0.944),
    ("pseudo_instances", "detection_rate", "detection rate", 0.61),
    ("pseudo_instances", "pq", "PQ", None),
)
_SeedScores = Sequence[dict[str, Any]]  # one result per seed
_DetectorScores = Mapping[tuple[str, str], _SeedScores]


def build_pipeline_tables(
    studies: Sequence[Study], rows: Sequence[DetectorRun], labellers: Sequence[LabelRun]
) -> list[ResultTable]:
    """Build the tables of box AP, mask AP, panoptic scores, differences and labeller scores. Each study is a seed."""

    def read_seed_scores(run_name: str) -> _SeedScores:
        return [Stage(study.output_directory / run_name / "test").record["result"] for study in studies]

    detector_scores = {(row.title, row.detector_name): read_seed_scores(row.name) for row in rows}
    labeller_scores = {run.title: read_seed_scores(run.name) for run in labellers}
    return [
        _build_ap_table("table1", "Table 1: boxes", "box", detector_scores),
        _build_ap_table("table2", "Table 2: masks", "mask", detector_scores),
        _build_panoptic_table(detector_scores),
        build_difference_table(studies, rows),
        _build_stages_table(labeller_scores),
    ]


def _format_metric(seed_scores: _SeedScores, metric_name: str) -> str:
    return format_mean_and_sd([scores.get(metric_name) for scores in seed_scores])


def _build_ap_table(name: str, title: str, iou_type: str, detector_scores: _DetectorScores) -> ResultTable:
    rows = []
    for (labels, detector), seed_scores in detector_scores.items():
        published = _PUBLISHED_AP.get((labels, detector), {}).get(iou_type, (None, None, None))
        measured = [_format_metric(seed_scores, f"{iou_type}_{metric}") for metric in ("ap50", "ap75", "ap")]
        rows.append([labels, detector, *measured, *map(format_score, published)])
    header = ["labels", "detector", "AP50", "AP75", "AP", "paper AP50", "paper AP75", "paper AP"]
    return ResultTable(name, title, header, rows)


def _build_panoptic_table(detector_scores: _DetectorScores) -> ResultTable:
    rows = []
    for (labels, detector), seed_scores in detector_scores.items():
        measured = [_format_metric(seed_scores, metric) for metric in ("aji", "bpq", "mpq")]
        rows.append([labels, detector, *measured])
    return ResultTable("panoptic", "Label images", ["labels", "detector", "AJI", "bPQ", "mPQ"], rows)


def _build_stages_table(labeller_scores: Mapping[str, _SeedScores]) -> ResultTable:
    rows = []
    for part, metric, title, published in _PUBLISHED_STAGE_SCORES:
        measured = [
            _format_metric([scores.get(part, {}) for scores in seed_scores], metric)
            for seed_scores in labeller_scores.values()
        ]
        rows.append([title, *measured, format_score(published)])
    return ResultTable("stages", "Entropy maps and pseudo-instances", ["score", *labeller_scores, "paper"], rows)
