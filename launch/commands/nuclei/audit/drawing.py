"""Starting or resuming an audit: its settings, and the sample of each image that has none yet."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.core.nuclei.instances import DEFAULT_CLASS
from dotseg.core.nuclei.table import Table
from dotseg.datamodules.names import fold_name
from dotseg.launch.commands.nuclei.measure import read_results
from dotseg.launch.commands.nuclei.stored_results import StoredResult
from dotseg.launch.runs.audit_files import (
    AUDIT_DIRECTORY,
    SIMULATION_DIRECTORY,
    AuditSettings,
    ImageSample,
    SampleDescription,
    fingerprint_prediction,
)
from dotseg.launch.runs.audit_sample import AuditSample
from dotseg.launch.runs.audits import ALL_CLASSES
from dotseg.postprocess.nuclei.audit.counting_area import CountingArea
from dotseg.postprocess.nuclei.audit.estimator import draw_ranks
from dotseg.postprocess.nuclei.audit.frame import (
    COVARIATE_COLUMNS,
    PROBABILITY_PREFIX,
    ImageFrame,
    compute_sampling_weights,
)

log = logging.getLogger("dotseg")
DEFAULT_TILE_COUNT = 80
_DAB_CLASSES = ("negative", "positive")  # by `dab_positive`


@dataclass(frozen=True)
class AuditOptions:
    """What the user asked for. None and an empty sequence keep the stored value, or else the default."""

    tile_count: int | None = None
    seed: int | None = None
    classes: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.tile_count is not None and self.tile_count < 1:
            raise DotsegError(f"--tiles is {self.tile_count}; it must be at least 1")
        if self.seed is not None and self.seed < 0:
            raise DotsegError(f"--seed is {self.seed}; it must not be negative")


def read_auditable_results(directory: Path) -> list[StoredResult]:
    """Return the results that summary.csv lists, without the failed ones."""
    results = [result for result in read_results(directory) if not result.record.error]
    if not results:
        raise DotsegError(f"{directory}: has no successful result to audit; see the flags in its summary.csv")
    if outdated := [result.record.label for result in results if "shape_hw" not in result.record.details]:
        raise DotsegError(
            f"{directory}: an older release predicted {format_truncated_list(outdated)}, and did not store the "
            "analysed tissue; repeat the `dotseg nuclei predict` command that wrote it"
        )
    return results


def read_counting_area(result: StoredResult) -> CountingArea:
    """Read where an image's nuclei count."""
    tissue = result.read_tissue_map()
    if tissue is None:
        raise DotsegError(
            f"{result.directory}: has lost the analysed tissue of {result.record.label}; "
            "repeat the `dotseg nuclei predict` command that wrote it"
        )
    return CountingArea.from_result(result.record.details["shape_hw"], tissue, result.read_regions())


def list_model_classes(results: Sequence[StoredResult]) -> list[str]:
    """Return the model's classes. With a DAB threshold, each is split into a positive and a negative class."""
    classes = list(dict.fromkeys(name for result in results for name in result.record.details["model_classes"]))
    if not results[0].record.options.get("--dab-threshold"):
        return classes
    if len(classes) == 1:
        return list(reversed(_DAB_CLASSES))
    return [f"{name} {dab_class}" for name in classes for dab_class in reversed(_DAB_CLASSES)]


def open_sample(results: Sequence[StoredResult], options: AuditOptions, is_simulated: bool) -> AuditSample:
    """Resume the stored audit, or start one. The caller holds the lock of the audit's directory.

    Raises:
        DotsegError: If `options` would replace the sample or the answers of an annotator.
    """
    directory = results[0].directory
    settings = _resolve_settings(results, options, is_simulated)
    paths = [settings.get_sample_path(directory, result.record) for result in results]
    if new_results := [result for result, path in zip(results, paths, strict=True) if not path.exists()]:
        if len(new_results) < len(results):
            labels = format_truncated_list([result.record.label for result in new_results])
            log.info("%s: added to the audit; the tiles that you have finished count again as theirs catch up", labels)
        _draw_samples(new_results, settings)
    settings.write(directory)
    images = [ImageSample.read(path, result.record) for result, path in zip(results, paths, strict=True)]
    sample = AuditSample(directory, settings, images)
    if not len(sample.order):
        raise DotsegError(f"{directory}: has neither analysed tissue nor nuclei, so there is nothing to audit")
    return sample


def _resolve_settings(results: Sequence[StoredResult], options: AuditOptions, is_simulated: bool) -> AuditSettings:
    directory = results[0].directory
    model_classes = list_model_classes(results)
    spellings = {fold_name(name): name for name in [*reversed(options.classes), *model_classes]}
    classes = list(dict.fromkeys(spellings[fold_name(name)] for name in options.classes))
    total_class = DEFAULT_CLASS if results[0].record.details["model_classes"] == [DEFAULT_CLASS] else ALL_CLASSES
    stored = AuditSettings.read(directory)
    default_seed, default_tile_count = (stored.seed, stored.planned_tile_count) if stored else (0, DEFAULT_TILE_COUNT)
    settings = AuditSettings(
        seed=default_seed if options.seed is None else options.seed,
        planned_tile_count=options.tile_count or default_tile_count,
        model_classes=model_classes,
        classes=classes or model_classes,
        total_class=ALL_CLASSES if total_class in classes else total_class,
        is_simulated=is_simulated,
    )
    if stored is None:
        return settings
    stored_paths = list(filter(Path.exists, (stored.get_sample_path(directory, result.record) for result in results)))
    if not stored_paths:
        log.info("%s: its audit was of another prediction, so a new sample is drawn and no answer is reused", directory)
        return settings

    changes: dict[str, object] = {"previous_seeds": stored.previous_seeds}
    if not (stored.is_simulated or is_simulated):
        changes["model_classes"] = stored.model_classes
        if set(classes) in (set(), set(stored.classes)):
            changes |= {"classes": stored.classes, "total_class": stored.total_class}
    settings = settings.model_copy(update=changes)
    if stored.is_simulated:
        return _replace_simulation(directory, stored, settings)
    _check_annotator_audit_is_kept(directory, stored, settings, stored_paths)
    return settings


def _replace_simulation(directory: Path, stored: AuditSettings, settings: AuditSettings) -> AuditSettings:
    """Discard a simulated audit's samples. A change of seed is recorded, so that the methods disclose it."""
    shutil.rmtree(directory / SIMULATION_DIRECTORY)
    if settings.seed == stored.seed:
        return settings
    log.warning("%s: the simulated audit with --seed %d is replaced, and audit.json says so", directory, stored.seed)
    return settings.model_copy(update={"previous_seeds": [*stored.previous_seeds, stored.seed]})


def _check_annotator_audit_is_kept(
    directory: Path, stored: AuditSettings, settings: AuditSettings, sample_paths: Sequence[Path]
) -> None:
    has_answers = any(path.with_suffix(".json").exists() for path in sample_paths)
    location = directory / AUDIT_DIRECTORY
    if settings.seed != stored.seed:
        raise DotsegError(
            f"{location}: its sample was drawn with --seed {stored.seed}, and choosing among samples would void the "
            f"intervals; leave out --seed {settings.seed} to resume it, and raise --tiles for narrower intervals"
        )
    if has_answers and settings.is_simulated:
        raise DotsegError(f"{location}: holds an annotator's tiles; run --truth on a copy of {directory} without it")
    if has_answers and settings.classes != stored.classes:
        raise DotsegError(
            f"{location}: its tiles were corrected with the classes {', '.join(stored.classes)}; leave out --classes "
            "to resume it, or predict into another directory"
        )


def _draw_samples(results: Sequence[StoredResult], settings: AuditSettings) -> None:
    frames, descriptions = [], []
    for result in results:
        area = read_counting_area(result)
        nuclei = read_predictions(result)
        frames.append(
            ImageFrame.from_predictions(area, nuclei, settings.model_classes, result.record.details["radius_px"])
        )
        descriptions.append(_describe_regions(result, area))
    all_weights = compute_sampling_weights(frames, len(settings.model_classes))
    for result, description, frame, weights in zip(results, descriptions, frames, all_weights, strict=True):
        # The model is part of the seed, so that a model that was trained on these tiles gets an independent sample.
        rng = np.random.default_rng([settings.seed, int(fingerprint_prediction(result.record), 16)])
        path = settings.get_sample_path(result.directory, result.record)
        ImageSample(path, result.record, description, frame, weights, draw_ranks(weights, rng)).write()


def read_predictions(result: StoredResult) -> Table:
    """Read the columns that a frame uses, with the classes of `list_model_classes`."""
    used_columns = ("x", "y", "class", "score", "dab_positive", *COVARIATE_COLUMNS)
    columns = [
        name for name in result.read_column_names() if name in used_columns or name.startswith(PROBABILITY_PREFIX)
    ]
    nuclei = result.read_nuclei(columns)
    nuclei = {name: values.astype(np.float32) if values.dtype == float else values for name, values in nuclei.items()}
    if "dab_positive" in nuclei:
        dab_classes = np.array(_DAB_CLASSES, object)[nuclei["dab_positive"]]
        has_one_class = len(result.record.details["model_classes"]) == 1
        nuclei["class"] = dab_classes if has_one_class else nuclei["class"] + " " + dab_classes
    return nuclei


def _describe_regions(result: StoredResult, area: CountingArea) -> SampleDescription:
    areas_mm2 = {row["region"]: float(row["area_mm2"]) for row in result.summary_rows if row.get("area_mm2")}
    if areas_mm2:
        zone_areas_px = shapely.area([zone.shape for zone in area.zones])
        region_counts = [len(zone.region_names) for zone in area.zones]
        areas_mm2[""] = sum(areas_mm2.values()) / np.average(region_counts, weights=zone_areas_px)  # overlaps once
    return SampleDescription(zone_regions=[list(zone.region_names) for zone in area.zones], areas_mm2=areas_mm2)
