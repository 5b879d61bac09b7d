"""`dotseg nuclei predict`: labels, outlines and measurements for each image, and the directory's summary files."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.core.fingerprints import compute_file_digest
from dotseg.core.hardware import Hardware
from dotseg.core.nuclei.table import Table
from dotseg.datamodules.directories import warn_skipped_files
from dotseg.datamodules.nuclei.images.files import list_source_files, open_raster, redact_image_path
from dotseg.datamodules.nuclei.region_files import RegionSource, find_region_sources
from dotseg.inference.nuclei.model import NucleiModel
from dotseg.inference.nuclei.predictor import ImagePredictor, PredictionOptions
from dotseg.launch.commands.cohorts import (
    Cohort,
    PredictionRequest,
    Selection,
    create_record_template,
    fingerprint_input_files,
    make_path_reference,
    open_cohort,
)
from dotseg.launch.commands.nuclei.measure import NUCLEI_RESULTS
from dotseg.launch.commands.nuclei.result_files import (
    FILE_PATTERNS,
    ROIS_PATTERN,
    UNCERTAIN_REGIONS_PATTERN,
    ImageContext,
    ResultWriter,
)
from dotseg.launch.commands.nuclei.summaries import collect_summary_rows
from dotseg.launch.distributed.shards import map_across_ranks
from dotseg.launch.report.page import format_count
from dotseg.launch.runs.loading import load_nuclei_model
from dotseg.launch.runs.results import (
    OVERWRITE_HINT,
    RANKING_FILE,
    SUMMARY_FILE,
    OutputDirectory,
    ResultRecord,
    Row,
    format_row,
)
from dotseg.postprocess.nuclei.counts import WHOLE_TISSUE
from dotseg.postprocess.nuclei.uncertainty import UncertaintyGrid, write_uncertain_regions

log = logging.getLogger("dotseg")
_SMALL_IMAGE_BYTES = 8_000_000  # such images run in parallel threads; a larger one parallelises its blocks
_PIXEL_SIZE_TOLERANCE = 0.02  # relative; a stated size this close to --um-per-px counts as the same


def predict_images(
    model_path: Path,
    images: Mapping[str, Path],
    output_directory: Path,
    overwrite: bool = False,
    hardware: Hardware | None = None,
    options: PredictionOptions | None = None,
    rois: bool = False,
    regions: Path | None = None,
    selection: Selection | None = None,
) -> list[Row]:
    """Bring a results directory up to date for `images`, and return the rows of its summary.csv.

    Args:
        images: The images by name.
        overwrite: Whether to replace corrected results, and those of another model, input or options.
        rois: Whether to write ImageJ ROIs too.
        regions: A directory of region files. Images without one are skipped.

    Raises:
        DotsegError: On a conflict with existing results, or after the other images are finished if one fails.
    """
    options = options or PredictionOptions()
    region_sources = find_region_sources(regions, images)
    if regions:
        skipped = [redact_image_path(path) for name, path in images.items() if name not in region_sources]
        warn_skipped_files(skipped, f"{regions} has no regions for it")
        images = {name: path for name, path in images.items() if name in region_sources}
    model = load_nuclei_model(model_path, hardware)
    template = _create_template(model, model_path, options, bool(regions), rois)
    requests = [
        _create_request(template, name, path, region_sources.get(name), output_directory)
        for name, path in images.items()
    ]
    map_tasks = partial(_map_tasks, model.hardware)
    with open_cohort(NUCLEI_RESULTS, output_directory) as cohort:
        cohort.select_inputs(selection or Selection(), requests)
        if options.um_per_px is not None:
            included = [path for name, path in images.items() if name not in cohort.excluded_names]
            _check_pixel_size_override(included, options.um_per_px)
        if not overwrite:
            _check_migrated_options(cohort, requests)
        try:
            cohort.predict(requests, partial(_predict_image, model, options, region_sources), map_tasks, overwrite)
        finally:
            _warn_missing_pixel_sizes(cohort.included_records, model)
    return collect_summary_rows(cohort.included_records)


def _create_template(
    model: NucleiModel, model_path: Path, options: PredictionOptions, has_regions: bool, rois: bool
) -> ResultRecord:
    template = create_record_template(NUCLEI_RESULTS.command, model_path, model.fingerprint)
    template.options |= {
        "--regions": has_regions or None,
        "--um-per-px": options.um_per_px,
        "--default-um-per-px": options.default_um_per_px,
        "--channel": options.channel,
        "--dab-threshold": options.dab_threshold,
        "--keep-artefacts": options.keep_artefacts or None,
        "the model's um_per_px": model.um_per_px,  # an edit of the run's config.yaml that its fingerprint omits
    }
    template.details = {
        "model_classes": model.classes,
        "min_score": round(model.min_score, 4),
        "reader_options": model.reader_options,
        "rois": rois,
    }
    return template


def _create_request(
    template: ResultRecord, name: str, path: Path, region_source: RegionSource | None, output_directory: Path
) -> PredictionRequest:
    paths = list_source_files(path)
    record = replace(
        template,
        name=name,
        label=name + path.suffix,
        input_fingerprint=fingerprint_input_files(paths),
        source=make_path_reference(Path(redact_image_path(path.absolute())), output_directory),
    )
    if region_source:
        paths = [*paths, region_source.path]
        record.details = record.details | {"regions": make_path_reference(region_source.path, output_directory)}
        with suppress(DotsegError):  # an unreadable file fails its image later
            record.input_options = {"--regions": compute_file_digest(region_source.path)}
    required_files = [ROIS_PATTERN.format(name)] if template.details["rois"] else []
    return PredictionRequest(path, record, paths, required_files)


def _read_stated_pixel_size(path: Path) -> float | None:
    """Return the pixel size in µm that an image states, None if it states none, and NaN if it is unreadable."""
    try:
        pixel_size = open_raster(path).pixel_size
    except DotsegError:
        return math.nan
    return math.sqrt(math.prod(pixel_size)) if pixel_size else None


def _check_pixel_size_override(paths: Sequence[Path], um_per_px: float) -> None:
    """Stop if `--um-per-px` seems meant for the images without a pixel size, and would override that of others."""
    stated_sizes = {path: _read_stated_pixel_size(path) for path in paths}
    unsized = [redact_image_path(path) for path, size in stated_sizes.items() if size is None]
    overridden = [
        f"{redact_image_path(path)} ({size:.3g} µm)"
        for path, size in stated_sizes.items()
        if size and abs(size - um_per_px) > _PIXEL_SIZE_TOLERANCE * size
    ]
    if unsized and overridden:
        raise DotsegError(
            f"--um-per-px {um_per_px:g} would override the pixel size of {format_truncated_list(overridden)}; pass "
            f"--default-um-per-px {um_per_px:g} instead to set it only for the images that state none "
            f"({format_truncated_list(unsized)}), or predict the two kinds separately"
        )


def _check_migrated_options(cohort: Cohort, requests: Sequence[PredictionRequest]) -> None:
    """Stop if the rows of a result that an older release wrote, without recording options, show other options."""
    for request in requests:
        record = cohort.records.get(request.record.name)
        if record is None or record.model_fingerprint or record.name in cohort.excluded_names:
            continue
        options = request.record.options
        row = record.rows[SUMMARY_FILE][0]
        was_used = {"--regions": row["region"] != WHOLE_TISSUE, "--dab-threshold": bool(row.get("dab_positive"))}
        if row.get("area_mm2") and not options["--default-um-per-px"] and not _read_stated_pixel_size(request.source):
            was_used["--um-per-px"] = True
        for option, is_used in was_used.items():
            if is_used != bool(options[option]):
                raise DotsegError(
                    f"{cohort.results.path}: the result of {record.label} was made "
                    f"{'with' if is_used else 'without'} {option}; {OVERWRITE_HINT}"
                )


def _map_tasks(
    hardware: Hardware, task: Callable[[PredictionRequest], str], requests: list[PredictionRequest]
) -> Iterator[str]:
    are_small = all(
        sum(path.stat().st_size for path in request.paths if path.exists()) < _SMALL_IMAGE_BYTES for request in requests
    )
    title = f"Predicting {format_count(len(requests), 'image')}"
    return map_across_ranks(task, requests, title, hardware, use_threads=are_small)


def _predict_image(
    model: NucleiModel,
    options: PredictionOptions,
    region_sources: Mapping[str, RegionSource],
    results: OutputDirectory,
    request: PredictionRequest,
) -> None:
    record = replace(request.record)
    annotations = region_sources[record.name].read() if record.name in region_sources else None
    reader = model.open_image(request.source, options.channel, annotations)
    predictor = ImagePredictor(model, reader, options, annotations)
    if options.um_per_px is not None or reader.um_per_px:
        record.options = {name: value for name, value in record.options.items() if name != "--default-um-per-px"}
    context = ImageContext(reader, model.classes, predictor.um_per_px, predictor.radius_px, predictor.regions)
    previous_files = [pattern.format(record.name) for pattern in FILE_PATTERNS]
    with (
        results.open_transaction(record, previous_files) as directory,
        TemporaryFile(dir=directory) as temporary_file,
    ):
        writer = ResultWriter(directory, record.name, record.label, context, temporary_file, record.details["rois"])
        summary = predictor.predict(writer.write_nuclei)
        _add_class_uncertainty(summary.uncertainty_grid, writer.iterate_tables())
        if uncertain_regions := summary.uncertainty_grid.select_uncertain_regions():
            write_uncertain_regions(directory / UNCERTAIN_REGIONS_PATTERN.format(record.name), uncertain_regions)
        centres_xy = {"least certain": uncertain_regions[0][0].centroid.coords[0]} if uncertain_regions else {}
        tiles = [{"box_xyxy": list(map(int, square.bounds)), "doubt": value} for square, value in uncertain_regions]
        details = writer.write_tissue_and_figures(summary.tissue, centres_xy)
        record.details = record.details | details | {"uncertain_tiles": tiles}
        expected_errors, uncertainty = summary.uncertainty_grid.compute_image_uncertainty()
        ranking_row = {
            "image": record.label,
            "nuclei": str(summary.nucleus_count),
            "expected_mistakes": f"{expected_errors:.1f}",
            "doubt": f"{uncertainty:.4f}",
            "flags": summary.flags,
        }
        record.rows = {
            RANKING_FILE: [ranking_row],
            SUMMARY_FILE: [format_row({"image": record.label} | row) for row in summary.rows],
        }


def _add_class_uncertainty(grid: UncertaintyGrid, tables: Iterable[Table]) -> None:
    """Add the expected misclassifications to the expected detection errors, if the tables have class probabilities."""
    for table in tables:
        if probabilities := [values for name, values in table.items() if name.startswith("probability_")]:
            cells = tuple((table[axis] // grid.side_px).astype(int) for axis in "yx")
            np.add.at(grid.expected_errors, cells, table["score"] * (1 - np.max(probabilities, axis=0)))


def _warn_missing_pixel_sizes(records: Sequence[ResultRecord], model: NucleiModel) -> None:
    unsized = [
        record.label
        for record in records
        if record.model_fingerprint and not record.error and not record.rows[SUMMARY_FILE][0].get("area_mm2")
    ]
    if unsized:
        training_size = f" (the model's training images had {model.um_per_px:.3g})" if model.um_per_px else ""
        log.warning(
            "%s: no pixel size is stated, so areas and densities are empty; "
            "to get them, add --default-um-per-px SIZE --overwrite%s",
            format_truncated_list(unsized),
            training_size,
        )
