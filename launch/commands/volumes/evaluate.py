"""`dotseg volume evaluate`: scores of predicted label volumes against reference ones, or against grids."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.core.progress import iterate_with_progress
from dotseg.core.volumes.geometry import Geometry
from dotseg.core.volumes.grid import Grid
from dotseg.core.volumes.organs import OrganNames, merge_organ_names
from dotseg.datamodules.directories import warn_skipped_files
from dotseg.datamodules.names import NameIndex
from dotseg.datamodules.pairing import match_files_by_name
from dotseg.datamodules.pseudonyms import contains_pseudonym
from dotseg.datamodules.volumes.grid_file import read_grid
from dotseg.datamodules.volumes.label_volumes import group_organ_masks, match_class_names, read_label_volume
from dotseg.datamodules.volumes.scans import Scan, open_scan
from dotseg.datamodules.volumes.sources import FIRST_SEQUENCE_SUFFIX, ScanSource, find_label_volumes
from dotseg.launch.commands.volumes.grids import read_completed_grid
from dotseg.postprocess.volumes.agreement import compute_volume_agreement
from dotseg.postprocess.volumes.metrics import score_case, summarise_case_scores
from dotseg.postprocess.volumes.numbering import ClassNumberingCheck

T = TypeVar("T")
log = logging.getLogger("dotseg")


class _GridComparison(NamedTuple):
    """One scan's grid and prediction. The two arrays have the (N,) class numbers at the grid's points."""

    true_labels: np.ndarray
    predicted_labels: np.ndarray
    point_ml: float
    predicted_volumes_ml: dict[int, float]


def score_predictions(
    truth: Mapping[str, ScanSource],
    prediction_directory: Path,
    merge_labels: bool,
    tolerance_mm: float = 1.0,
    aliases: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Score predicted label volumes against reference ones. Classes are matched by name where both have names.

    Args:
        truth: The reference label volumes, by name.
        merge_labels: Whether all classes are scored as one.
        tolerance_mm: The tolerance of the surface Dice.
        aliases: From `build_scan_aliases`, to pair files that are named after a patient with pseudonymised ones.

    Returns:
        The mean of each metric, with the same by class number under "classes" and every row under "per_case".
    """
    predictions = find_label_volumes(prediction_directory)
    spellings = aliases or {}
    if not truth.keys() <= predictions.keys():
        truth = group_organ_masks(truth, [*predictions, *spellings])
        predictions = group_organ_masks(predictions, [*truth, *spellings])
    pairs = _pair_with_predictions(
        truth, predictions, prediction_directory, spellings, lambda source: open_scan(source).geometry
    )
    class_names: OrganNames = {}
    if not merge_labels:
        true_sources, predicted_sources = zip(*pairs.values(), strict=True)
        class_names = match_class_names([*predicted_sources, *true_sources], match_class_names(predicted_sources))

    rows = []
    numbering = ClassNumberingCheck()
    for name, sources in iterate_with_progress(pairs.items(), f"Scoring {len(pairs)} scans"):
        reference = _choose_reference(*map(open_scan, sources))
        true_labels, predicted_labels = (
            _read_labels(name, source, reference, class_names, merge_labels) for source in sources
        )
        numbering.add_case(true_labels, predicted_labels)
        scores = score_case(true_labels, predicted_labels, reference.geometry.get_ras_geometry(), tolerance_mm)
        rows += [{"scan": name, **row} for row in scores]
    if not rows:
        raise DotsegError(
            f"{prediction_directory}: neither it nor the truth marks any voxel, so there is nothing to score"
        )
    _check_numbering(numbering, prediction_directory)
    summary = summarise_case_scores(rows)
    for label, class_scores in summary["classes"].items():
        class_scores["name"] = class_names.get(int(label), "")
    return {"scans": len(pairs), "tolerance_mm": tolerance_mm, **summary}


def score_against_grids(
    grids: Mapping[str, Path],
    prediction_directory: Path,
    merge_labels: bool,
    aliases: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Score predicted label volumes against labelled grids, which needs no reference masks.

    Grids that began as a model's suggestions are left out. See `score_predictions` for the parameters.

    Returns:
        Under "classes", each class's Dice on the points and the agreement of its volumes with the Cavalieri
        estimates; under "per_case", a row per scan and class; and the mean "dice".
    """
    grids = _select_unassisted_grids(grids)
    spellings = aliases or {}
    predictions = group_organ_masks(find_label_volumes(prediction_directory), [*grids, *spellings])
    pairs = _pair_with_predictions(
        grids, predictions, prediction_directory, spellings, lambda path: read_grid(path).geometry
    )
    class_names: OrganNames = {}
    if not merge_labels:
        grid_names = merge_organ_names({path: read_grid(path).names for path in grids.values()})
        class_names = match_class_names([source for _, source in pairs.values()], grid_names)

    comparisons = {}
    numbering = ClassNumberingCheck()
    for name, (path, source) in iterate_with_progress(pairs.items(), f"Scoring {len(pairs)} scans"):
        grid = read_completed_grid(path)
        mask = open_scan(source)
        if not mask.file.is_segmentation:
            mask.check_same_geometry(path, grid.geometry)
        reference = Scan(path, replace(mask.file, geometry=grid.geometry))
        labels = _read_labels(name, source, reference, class_names, merge_labels)
        comparison = _compare_with_grid(grid, labels, mask.geometry.voxel_ml, merge_labels)
        numbering.add_case(comparison.true_labels, comparison.predicted_labels)
        comparisons[name] = comparison
    _check_numbering(numbering, prediction_directory)

    true_labels = np.concatenate([comparison.true_labels for comparison in comparisons.values()])
    rows = []
    classes: dict[str, dict[str, Any]] = {}
    for label in np.unique(true_labels[true_labels > 0]).tolist():
        class_rows = [_make_point_score_row(name, label, comparison) for name, comparison in comparisons.items()]
        classes[str(label)] = {"name": class_names.get(label, ""), **_summarise_point_scores(class_rows)}
        rows += class_rows
    if not classes:
        raise DotsegError(f"{next(iter(grids.values()))} and the others hold no hit, so there is nothing to score")
    mean_dice = float(np.mean([scores["dice"] for scores in classes.values()]))
    return {"scans": len(pairs), "dice": mean_dice, "classes": classes, "per_case": rows}


def _select_unassisted_grids(grids: Mapping[str, Path]) -> dict[str, Path]:
    assisted = [path for path in grids.values() if read_grid(path).suggested]
    if len(assisted) == len(grids):
        raise DotsegError(
            f"{format_truncated_list(assisted)}: began as a model's suggestions, so cannot judge one; "
            "label some unaided"
        )
    warn_skipped_files(assisted, "its labels began as a model's suggestions")
    return {name: path for name, path in grids.items() if path not in assisted}


def _pair_with_predictions(
    truth: Mapping[str, T],
    predictions: Mapping[str, ScanSource],
    prediction_directory: Path,
    aliases: Mapping[str, str],
    read_geometry: Callable[[T], Geometry],
) -> dict[str, tuple[T, ScanSource]]:
    """Pair every reference file with its prediction. A pair takes the pseudonym if either side has one."""
    truth = _rename_to_pseudonyms(truth, aliases)
    predictions = _rename_to_pseudonyms(predictions, aliases)
    # A scan of one sequence may be called a_0000, and its truth a.
    stems = {name: name.removesuffix(FIRST_SEQUENCE_SUFFIX) for name in predictions if name not in truth}
    predictions = {stems[name] if stems.get(name) in truth else name: source for name, source in predictions.items()}

    index = NameIndex(truth)
    matched_names = {name: match.name for name in predictions if (match := index.find_match(name))}
    unmatched_truth = {name: source for name, source in truth.items() if name not in matched_names.values()}
    unmatched_predictions = {name: source for name, source in predictions.items() if name not in matched_names}
    if unmatched_truth and any(map(contains_pseudonym, [*unmatched_truth, *unmatched_predictions])):
        pseudonyms = _match_by_geometry(unmatched_truth, unmatched_predictions, read_geometry)
        truth = _rename_to_pseudonyms(truth, pseudonyms)
        predictions = _rename_to_pseudonyms(predictions, pseudonyms)
        missing_count = len(unmatched_truth) - len(pseudonyms)
        if missing_count and len(unmatched_predictions) > len(pseudonyms) and not aliases:
            raise DotsegError(
                f"{prediction_directory}: {missing_count} file(s) of the truth fit no prediction by name or position, "
                "and some scans are named by a code; pass --scans SCANS to pair them"
            )
    matches = match_files_by_name(truth, predictions, "prediction", prediction_directory, require_all=True)
    return {name: (truth[name], source) for name, source in matches.items()}


def _rename_to_pseudonyms(files: Mapping[str, T], aliases: Mapping[str, str]) -> dict[str, T]:
    """Give each file whose name is an alias of a pseudonym that pseudonym, unless another file has it."""
    index = NameIndex(alias for alias, name in aliases.items() if contains_pseudonym(name) and name not in files)
    renamed: dict[str, T] = {}
    for name, source in files.items():
        match = index.find_match(name)
        renamed[aliases[match.name] if match and aliases[match.name] not in renamed else name] = source
    return renamed


def _match_by_geometry(
    truth: Mapping[str, T], predictions: Mapping[str, ScanSource], read_geometry: Callable[[T], Geometry]
) -> dict[str, str]:
    """Map a plain name to the pseudonym on the other side, where only those two files have the same voxels."""
    predicted_geometries = {}
    for name, source in predictions.items():
        with suppress(DotsegError):  # it is reported as unmatched
            predicted_geometries[name] = open_scan(source).geometry
    candidates = []
    for true_name, true_source in truth.items():
        geometry = read_geometry(true_source)
        candidates += [
            (true_name, name) for name, other in predicted_geometries.items() if not geometry.describe_mismatch(other)
        ]
    candidate_names = [name for pair in candidates for name in pair]
    pseudonyms = {}
    for pair in candidates:
        plain_name, pseudonym = sorted(pair, key=contains_pseudonym)
        is_unique = all(candidate_names.count(name) == 1 for name in pair)
        if is_unique and contains_pseudonym(pseudonym) and not contains_pseudonym(plain_name):
            log.info("%s: paired with the only file that has its shape and position", pseudonym)
            pseudonyms[plain_name] = pseudonym
    return pseudonyms


def _choose_reference(true: Scan, predicted: Scan) -> Scan:
    """Return the volume on whose voxels both are compared, since either may be cropped to its labels."""
    if true.file.is_segmentation != predicted.file.is_segmentation:
        return predicted if true.file.is_segmentation else true
    box = predicted.geometry.find_aligned_box(true.geometry)
    if true.file.is_segmentation and box is not None:
        geometry = true.geometry.get_ras_geometry()
        spans = zip(box, geometry.shape, strict=True)
        union = tuple(slice(min(span.start, 0), max(span.stop, size)) for span, size in spans)
        return Scan(true.source, replace(true.file, geometry=geometry.crop_to_box(union)))
    return predicted if true.geometry.find_box_in(predicted.geometry) else true


def _read_labels(
    name: str, source: ScanSource, reference: Scan, class_names: OrganNames, merge_labels: bool
) -> np.ndarray:
    volume = read_label_volume(source, reference, class_names, merge_labels)
    for flag in (*open_scan(source).flags, *volume.flags):
        log.warning("%s: %s", name, flag)
    return volume.labels


def _compare_with_grid(grid: Grid, ras_labels: np.ndarray, voxel_ml: float, merge_labels: bool) -> _GridComparison:
    predicted_grid = grid.fill_from_labels(grid.geometry.from_ras(ras_labels), ())
    voxel_counts = np.bincount(ras_labels[ras_labels > 0])
    return _GridComparison(
        true_labels=_get_point_labels(grid, merge_labels),
        predicted_labels=_get_point_labels(predicted_grid, merge_labels),
        point_ml=grid.point_ml,
        predicted_volumes_ml=dict(enumerate(voxel_counts * voxel_ml)),
    )


def _get_point_labels(grid: Grid, merge_labels: bool) -> np.ndarray:
    values = np.concatenate([section.values for section in grid.sections])
    return values.clip(max=1) if merge_labels else values


def _make_point_score_row(name: str, label: int, comparison: _GridComparison) -> dict[str, Any]:
    is_hit = comparison.true_labels == label
    is_predicted = comparison.predicted_labels == label
    hit_count = int(is_hit.sum())
    return {
        "scan": name,
        "class": label,
        "hits": hit_count,
        "found": int(is_predicted.sum()),
        "agreed": int((is_hit & is_predicted).sum()),
        "cavalieri_ml": hit_count * comparison.point_ml,
        "predicted_ml": float(comparison.predicted_volumes_ml.get(label, 0.0)),
    }


def _summarise_point_scores(rows: list[dict[str, Any]]) -> dict[str, Any]:
    cavalieri_ml = np.array([row["cavalieri_ml"] for row in rows])
    predicted_ml = np.array([row["predicted_ml"] for row in rows])
    dice = 2 * sum(row["agreed"] for row in rows) / sum(row["hits"] + row["found"] for row in rows)
    return {"dice": dice, **compute_volume_agreement(cavalieri_ml, predicted_ml)}


def _check_numbering(numbering: ClassNumberingCheck, prediction_directory: Path) -> None:
    if message := numbering.get_error_message():
        raise DotsegError(
            f"{prediction_directory}: {message}; pass --merge-labels to score all classes as one, or number them alike"
        )
