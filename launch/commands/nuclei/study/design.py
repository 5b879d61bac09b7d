"""A study's design: which images and regions make up each patient, and what is counted in them."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.core.nuclei.study import DAB_POSITIVE, StudyOptions
from dotseg.datamodules.directories import warn_skipped_files
from dotseg.datamodules.names import fold_name
from dotseg.datamodules.nuclei.sample_sheet import PATIENT, SampleRow, read_sample_sheet
from dotseg.inference.nuclei.predictor import PredictionOptions
from dotseg.launch.commands.nuclei.stored_results import StoredResult

log = logging.getLogger("dotseg")
_DEFAULT_HOT_SPOT_CELLS = 500


@dataclass(eq=False)
class Patient:
    """The images and regions that are pooled into one row per class.

    Attributes:
        key: The sheet's key columns by title. Their values are unique in a study.
        values: The sheet's columns by title. Values that differ between the patient's images are joined by "; ".
        regions_by_image: The region names to pool, by image name.
        values_by_image: The sheet's columns of each of those images.
        missing: Why each other image or region that the sheet lists has no counts.
    """

    key: dict[str, str]
    values: dict[str, str]
    regions_by_image: dict[str, list[str]] = field(default_factory=dict)
    values_by_image: dict[str, dict[str, str]] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        """The key as one text."""
        return " ".join(filter(None, self.key.values()))


def resolve_options(options: StudyOptions, results: Sequence[StoredResult]) -> StudyOptions:
    """Fill in the defaults of `options` from successful `results`, and spell its classes and regions as they do.

    Raises:
        DotsegError: If an option does not fit the results.
    """
    classes = list(dict.fromkeys(name for result in results for name in result.record.details["classes"]))
    regions = list(dict.fromkeys(name for result in results for name in result.region_names))
    options = replace(
        options,
        classes=_match_names("--classes", options.classes, classes) or classes,
        regions=_match_names("--region", options.regions, regions),
        dab_threshold=_resolve_dab_threshold(options.dab_threshold, results),
    )
    has_hot_spot = (options.hot_spot, options.hot_spot_cells, options.hot_spot_mm2) != (None, None, None)
    return _resolve_hot_spot(options, results) if has_hot_spot else options


def _match_names(option: str, requested: Sequence[str], available: Sequence[str]) -> list[str]:
    names_by_key = {fold_name(name): name for name in available}
    if unknown := [name for name in requested if fold_name(name) not in names_by_key]:
        raise DotsegError(
            f"{option} {unknown[0]}: is not in the results; choose from {format_truncated_list(available, 12)}"
        )
    return list(dict.fromkeys(name if name in available else names_by_key[fold_name(name)] for name in requested))


def _resolve_dab_threshold(requested: float | None, results: Sequence[StoredResult]) -> float | None:
    if requested is None:
        thresholds = {result.record.options.get("--dab-threshold") for result in results}
        if len(thresholds) > 1:
            raise DotsegError(
                f"{results[0].directory}: its results have different DAB thresholds; pass --dab-threshold"
            )
        return thresholds.pop()
    PredictionOptions(dab_threshold=requested)  # checks the range
    if labels := [result.record.label for result in results if "dab_od" not in result.read_column_names()]:
        raise DotsegError(
            f"--dab-threshold: {format_truncated_list(labels)} has no dab_od, which needs a brightfield colour image"
        )
    return requested


def _resolve_hot_spot(options: StudyOptions, results: Sequence[StoredResult]) -> StudyOptions:
    targets = [*([DAB_POSITIVE] if options.dab_threshold else []), *options.classes]
    if options.hot_spot is None and not options.dab_threshold and len(targets) > 1:
        raise DotsegError(f"--hot-spot: name the class whose hot spot to find, one of {', '.join(targets)}")
    (target,) = _match_names("--hot-spot", [options.hot_spot or targets[0]], targets)
    if options.hot_spot_mm2 is None:
        cell_count = _DEFAULT_HOT_SPOT_CELLS if options.hot_spot_cells is None else options.hot_spot_cells
        if cell_count < 2:
            raise DotsegError(f"--hot-spot-cells {cell_count}: a field needs at least 2 cells, and 500 is typical")
        return replace(options, hot_spot=target, hot_spot_cells=cell_count)
    if options.hot_spot_cells is not None:
        raise DotsegError("--hot-spot-cells and --hot-spot-mm2 both set the size of the field; give one")
    if not 0 < options.hot_spot_mm2 < math.inf:
        raise DotsegError(f"--hot-spot-mm2 {options.hot_spot_mm2}: must be positive; a 40x field is about 0.2")
    if labels := [result.record.label for result in results if not result.um_per_px]:
        raise DotsegError(
            f"--hot-spot-mm2: {format_truncated_list(labels)} has no recorded pixel size; use --hot-spot-cells, "
            "or predict again with --default-um-per-px SIZE --overwrite"
        )
    return replace(options, hot_spot=target)


def assign_patients(
    results: Sequence[StoredResult], samples_path: Path | None, options: StudyOptions, reserved_titles: Collection[str]
) -> list[Patient]:
    """Group `results`, failed ones too, by a sample sheet, in its order. Without one, each image is a patient.

    Args:
        reserved_titles: The columns of the output, which those of the sheet must not replace.

    Raises:
        DotsegError: If the sheet is invalid, or names none of the results.
    """
    results_by_name = {result.record.name: result for result in results}
    rows = [SampleRow(name, True, "", {PATIENT: name}) for name in results_by_name]
    key_titles = [PATIENT]
    if samples_path:
        rows, key_titles = read_sample_sheet(samples_path, results_by_name, options.by, reserved_titles)
    elif options.by:
        raise DotsegError(f"--by {options.by[0]}: names a column of the sample sheet, so pass --samples too")
    rows_by_key: dict[tuple[str, ...], list[SampleRow]] = {}
    for row in rows:
        rows_by_key.setdefault(tuple(row.values[title] for title in key_titles), []).append(row)
    patients = [_build_patient(key_titles, key_rows, results_by_name, options) for key_rows in rows_by_key.values()]
    if not any(patient.regions_by_image for patient in patients):
        examples = format_truncated_list([result.record.label for result in results])
        raise DotsegError(f"{samples_path}: names no image or region that has counts; the results are of {examples}")
    listed_names = {row.image for row in rows}
    unlisted = [result.record.label for name, result in results_by_name.items() if name not in listed_names]
    warn_skipped_files(unlisted, f"{samples_path} has no row for it")
    for patient in patients:
        for reason in patient.missing:
            log.warning("%s: %s", patient.label, reason)
    return patients


def _build_patient(
    key_titles: Sequence[str],
    rows: Sequence[SampleRow],
    results_by_name: dict[str, StoredResult],
    options: StudyOptions,
) -> Patient:
    patient = Patient({title: rows[0].values[title] for title in key_titles}, _join_values(rows))
    for row in rows:
        if not row.is_matched:
            patient.missing.append(f"{row.image} has no result, or is excluded")
            continue
        result = results_by_name[row.image]
        if result.record.error:
            patient.missing.append(f"{result.record.label} failed")
            continue
        regions = [name for name in result.region_names if not options.regions or name in options.regions]
        regions = [name for name in regions if not row.region or fold_name(name) == fold_name(row.region)]
        if regions:
            previous_regions = patient.regions_by_image.get(row.image, [])
            patient.regions_by_image[row.image] = list(dict.fromkeys([*previous_regions, *regions]))
            patient.values_by_image[row.image] = _join_values([other for other in rows if other.image == row.image])
        else:
            patient.missing.append(f"{result.record.label} has no region {row.region or ' or '.join(options.regions)}")
    return patient


def _join_values(rows: Sequence[SampleRow]) -> dict[str, str]:
    return {
        title: "; ".join(dict.fromkeys(filter(None, (row.values[title] for row in rows)))) for title in rows[0].values
    }
