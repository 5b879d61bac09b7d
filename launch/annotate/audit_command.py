"""`dotseg nuclei audit`: serving the page or simulating it, and writing what the audit has found."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import shapely

from dotseg.core.colours import assign_class_colours
from dotseg.core.files import write_json
from dotseg.launch.annotate import tile_features
from dotseg.launch.annotate.background import run_in_background
from dotseg.launch.annotate.boxes import format_tile_id, parse_point_key
from dotseg.launch.annotate.project import ProjectStore
from dotseg.launch.annotate.routes import create_audit_router
from dotseg.launch.annotate.serving import MessageCallback, format_command, serve_page
from dotseg.launch.commands.nuclei.audit.drawing import (
    AuditOptions,
    open_sample,
    read_auditable_results,
    read_counting_area,
)
from dotseg.launch.commands.nuclei.audit.simulation import simulate_audit
from dotseg.launch.commands.nuclei.measure import measure_results
from dotseg.launch.commands.nuclei.stored_results import StoredResult
from dotseg.launch.runs.audit_files import AUDIT_DIRECTORY, ImageSample, remove_derived_file, write_derived_file
from dotseg.launch.runs.audit_sample import AuditSample
from dotseg.launch.runs.audits import AUDIT_FILE, Audit, compute_audit, update_audit_table
from dotseg.launch.runs.locks import lock_directory
from dotseg.postprocess.nuclei.audit.intervals import MIN_TILE_COUNT

CLICKS_DIRECTORY = f"{AUDIT_DIRECTORY}/clicks"


def audit_results(
    directory: Path, options: AuditOptions, truth: Path | None, port: int | None, show_message: MessageCallback
) -> Audit | None:
    """Serve the audit page until Ctrl-C, or answer from the clicks in `truth`. Then update the tables and the report.

    Returns:
        The estimates, or None if no tile is finished.
    """
    results = read_auditable_results(directory)
    with lock_directory(directory / AUDIT_DIRECTORY):
        if truth:
            sample = simulate_audit(results, options, truth)
        else:
            sample = open_sample(results, options, is_simulated=False)
            _serve_audit_page(sample, port, show_message)
        for image in sample.images:
            _export_clicks(sample, image)
        audit = compute_audit(sample)
        update_audit_table(directory, audit)
    for message in _describe_outcome(sample, audit):
        show_message(message)
    measure_results(directory)  # for the report
    return audit


def _serve_audit_page(sample: AuditSample, port: int | None, show_message: MessageCallback) -> None:
    from dotseg.launch.annotate.audit_service import AuditService  # a simulation needs none of its imports

    service = AuditService(ProjectStore(sample.directory / AUDIT_DIRECTORY), sample)
    with run_in_background(service.run_background_step):
        serve_page(create_audit_router(service), service.project, port, show_message)


def _export_clicks(sample: AuditSample, image: ImageSample) -> None:
    """Write an image's finished tiles as the labelling page would, so that `nuclei train` reads them."""
    file = f"{CLICKS_DIRECTORY}/{image.record.name}.geojson"
    owner = "" if sample.settings.is_simulated else image.key
    answers = {tile_index: answer for tile_index, answer in sorted(image.answers.items()) if answer.is_finished}
    if not answers:
        remove_derived_file(sample.directory, file, owner)
        return
    area = read_counting_area(StoredResult(sample.directory, image.record))
    features = []
    for tile_index, answer in answers.items():
        box = image.frame.get_box(tile_index)
        metadata = tile_features.build_tile_metadata(format_tile_id(box), is_suggested=True, is_validation=False)
        (region,) = tile_features.add_region([], metadata)
        shape = area.clip_to_tile(image.frame.zone_indices[tile_index], box)
        features.append(region | {"geometry": shapely.geometry.mapping(shape)})
        for class_name, colour in assign_class_colours(sample.settings.classes).items():
            pixels_xy = [parse_point_key(key) for key, name in answer.nuclei.items() if name == class_name]
            if points_xy := [[x + 0.5, y + 0.5] for x, y in pixels_xy]:
                features += tile_features.add_points([], points_xy, class_name, colour, metadata)
    with write_derived_file(sample.directory, file, owner) as path:
        write_json(path, {"type": "FeatureCollection", "features": features}, indent=None)


def _describe_outcome(sample: AuditSample, audit: Audit | None) -> Iterator[str]:
    directory = sample.directory
    resume_command = format_command("nuclei", "audit", directory)
    if audit is None:
        yield f"No tile is finished yet. To go on: {resume_command}"
        return
    yield f"From {audit.tile_count} of {len(sample.order):,} tiles, with {audit.nucleus_count:,} nuclei:"
    yield from map(_format_estimate, audit.compute_total_rows())
    if audit.tile_count < min(MIN_TILE_COUNT, len(sample.order)):
        yield f"Confidence intervals need at least {MIN_TILE_COUNT} tiles"
    yield f"Each image's estimates are in {directory / AUDIT_FILE}"
    if not sample.settings.is_simulated and audit.tile_count < len(sample.order):
        is_complete = audit.tile_count >= sample.settings.planned_tile_count
        more_tiles = f" --tiles {2 * audit.tile_count}" if is_complete else ""
        yield f"For narrower intervals: {resume_command}{more_tiles}"
    yield f"For a table by patient: {format_command('nuclei', 'summarize', directory, '--samples', 'SAMPLES.csv')}"
    yield f"The tiles in {directory / CLICKS_DIRECTORY} can train a later model, which then needs an audit of its own"


def _format_estimate(row: dict[str, Any]) -> str:
    text = f"  {row['class']}: {row['count']:,}"
    if row["count_low"] is not None:
        text += f" (95% CI {row['count_low']:,} to {row['count_high']:,})"
    if row["percent"] is not None:
        text += f"; {row['percent']:.1f}%"
    if row["percent_low"] is not None:
        text += f" ({row['percent_low']:.1f}% to {row['percent_high']:.1f}%)"
    return text
