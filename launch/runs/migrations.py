"""Migrations of everything that earlier releases stored.

Models and the labelling page's state are migrated in memory, when they are loaded. Model format 1 is release 0.1.

Output directories are migrated on disk. Release 0.1 kept one ledger, with a fingerprint of the model and the input for
each file but no content digests, so any of its files may hold corrections. Release 0.2 kept format-1 records, with
digests and rows but no options. Migration changes no visible file, and continues where it stopped after a kill.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.file_names import COCO_FILE, CONFIG_FILE, DENSE_FILE, VALIDATION_STAGE
from dotseg.core.files import write_json
from dotseg.core.fingerprints import compute_file_digest, compute_fingerprint
from dotseg.core.nuclei.instances import DEFAULT_CLASS
from dotseg.core.nuclei.outlines import RADIUS_PX
from dotseg.datamodules.directories import V1_RECORDS_FILE
from dotseg.datamodules.nuclei.history import TrainingHistory
from dotseg.datamodules.tables import TextTable
from dotseg.launch.config.yaml_files import read_yaml
from dotseg.launch.runs.results import (
    FORMAT_VERSION,
    SUMMARY_RECORD_NAME,
    ResultRecord,
    Row,
    get_attachment_file,
    get_record_path,
    list_record_paths,
    read_record_content,
)
from dotseg.launch.runs.stage import ARCHIVE_DIRECTORY, Stage, list_archived_versions
from dotseg.lightning_modules.nuclei.tracing import UNIFORM_OFFSET
from dotseg.postprocess.nuclei.counts import WHOLE_TISSUE
from dotseg.postprocess.nuclei.formats.coco import CocoImage, read_coco, write_coco
from dotseg.postprocess.volumes.correction import Correction, describe_failure

if TYPE_CHECKING:  # it imports nibabel, which would slow the start of a nuclei prediction
    from dotseg.inference.volumes.calibration import VolumeCalibration

_MAX_GREY_ANGLE_DEGREES = 14
_UNKNOWN_MODEL = "unknown (older dotseg)"
_V1_COUNT_FLAG = "counted from the table that dotseg 0.1 wrote; --overwrite predicts it again"
_V1_TABLE_COLUMNS = {
    "ranking.csv": ("image", "nuclei", "expected_mistakes", "doubt"),
    "volumes.csv": ("scan", "class", "volume_ml", "touches_edge"),
}
_V1_FILE_PATTERN = re.compile(r"(?:(?:overlays|classes|rois)/)?(.+?)\.(?:nii\.gz|tif|geojson|csv|jpg|zip)")


def migrate_detector_result(result: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return a detector stage's result with the keys `radius_px` and `uses_format_1_levels`.

    Format 1 stored no nucleus radius. A dense detector's scale implies it, and for other detectors it is None.
    """
    if "radius_px" in result:
        return result | {"uses_format_1_levels": False}
    radius_px = None
    if (directory / DENSE_FILE).exists():
        with wrap_read_errors(directory / DENSE_FILE, "a detector's settings"):
            radius_px = RADIUS_PX / json.loads((directory / DENSE_FILE).read_bytes())["scale"]
    return result | {"radius_px": radius_px, "uses_format_1_levels": True}


def has_rgb_fluorescence(stain_directions: Iterable[Sequence[float]]) -> bool:
    """Return whether a model was trained on pseudo-colour fluorescence as RGB, which dotseg 0.2 did not convert.

    Args:
        stain_directions: The unit RGB vector of each training image. It is negative for a dark background.
    """
    max_cosine = math.cos(math.radians(_MAX_GREY_ANGLE_DEGREES))
    return any(0 < -sum(direction) / math.sqrt(3) < max_cosine for direction in stain_directions)


def is_from_before_classifier(detector_stage: Stage) -> bool:
    """Return whether release 0.2 or older finished this detector, whose class head therefore assigns the classes."""
    return detector_stage.is_finished and "slides" not in detector_stage.record["result"]


def is_v1_run(manifest: dict[str, Any]) -> bool:
    """Return whether the run was trained with the intensity normalisation of format 1."""
    return bool(manifest["format"] == 1)


def migrate_entropy_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor arguments of an `EntropyModule`. Format 1 stored only its settings."""
    if "architecture" in arguments:
        return arguments
    architecture = {"name": arguments["encoder"], "indices": list(range(arguments["encoder_stages"]))}
    return {"settings": arguments, "architecture": architecture}


def migrate_tracer_statistics(statistics: dict[str, Any]) -> dict[str, Any]:
    """Return a tracer's training statistics with the key `offset`. Without it, clicks are assumed to be uniform."""
    return {"offset": UNIFORM_OFFSET} | statistics


def create_v1_history() -> TrainingHistory:
    """Create the history of a format-1 detector, whose training images are unknown."""
    return TrainingHistory(learnt=None)


def create_v1_volume_calibration(class_count: int) -> "VolumeCalibration":
    """Create the calibration of a format-1 volume model, which corrects and flags nothing."""
    from dotseg.inference.volumes.calibration import VolumeCalibration
    from dotseg.postprocess.volumes.out_of_distribution import ReferenceStatistics

    return VolumeCalibration(corrections=[Correction()] * class_count, usual=[ReferenceStatistics()] * class_count)


def add_volume_failures(
    calibration: "VolumeCalibration", classes: Sequence[int], result: Mapping[str, Any]
) -> "VolumeCalibration":
    """Mark the classes that failed validation in a model of dotseg 0.2 or earlier, which stored only their Dice."""
    if "failures" in result or "validation" not in result:  # a model file has its failures in `calibration` alone
        return calibration
    dice_by_class = result["validation"].get("classes", {})
    corrections = [
        correction.model_copy(update={"failure": describe_failure(dice_by_class.get(str(number), 1))})
        for number, correction in zip(classes, calibration.corrections, strict=True)
    ]
    return calibration.model_copy(update={"corrections": corrections})


def find_v1_archived_metadata(stage: Stage) -> tuple[Path | None, dict[str, Any]]:
    """Find the config file and the validation result of a model that format 1 archived without them.

    The fingerprint of a validation stage covers the model's fingerprint and `min_score`, which identifies both.

    Returns:
        The config path, or None for the default config; and the validation result, which is empty if none matches.
    """
    parent = stage.directory.absolute().parent
    run_directory = parent.parent if parent.name == ARCHIVE_DIRECTORY else parent
    current_config = run_directory / CONFIG_FILE
    candidates = [*list_archived_versions(current_config).values(), current_config]
    for config_path in (None, *filter(Path.exists, candidates)):
        min_score = read_yaml(config_path).get("min_score") if config_path else None
        expected_fingerprint = compute_fingerprint(stage.record["fingerprint"], min_score)
        validation = Stage(run_directory / VALIDATION_STAGE).find_version(expected_fingerprint)
        if validation and validation.is_finished:
            return config_path, validation.record["result"]
    return None, {}


def migrate_output_directory(directory: Path) -> None:
    """Rewrite the ledger or the records of an older release, if `directory` has any. The caller holds its lock."""
    if (directory / V1_RECORDS_FILE).exists():
        _save_records(directory, _convert_v1_ledger(directory))
        (directory / V1_RECORDS_FILE).unlink()
    contents = map(read_record_content, list_record_paths(directory))
    old_contents = [content for content in contents if content["format"] < FORMAT_VERSION]
    if old_contents:
        _save_records(directory, old_contents)


def _convert_v1_ledger(directory: Path) -> list[dict[str, Any]]:
    """Return the ledger of release 0.1 as format-1 records, in which a file without digests is the user's."""
    with wrap_read_errors(directory / V1_RECORDS_FILE, "JSON"):
        fingerprints: dict[str, str] = json.loads((directory / V1_RECORDS_FILE).read_bytes())
    summary: dict[str, Any] = {"name": SUMMARY_RECORD_NAME, "maker": "", "files": {}, "rows": {}}
    contents: dict[str, dict[str, Any]] = {}
    for file, fingerprint in fingerprints.items():
        if file not in _V1_TABLE_COLUMNS and (match := _V1_FILE_PATTERN.fullmatch(file)):
            content = contents.setdefault(match[1], {"name": match[1], "maker": fingerprint, "files": {}, "rows": {}})
            content["files"][file] = []
    for table_name, columns in _V1_TABLE_COLUMNS.items():
        if table_name not in fingerprints or not (directory / table_name).exists():
            continue
        rows_by_name, is_unchanged = _read_v1_table(directory / table_name, columns)
        for name in rows_by_name.keys() & contents.keys():
            contents[name]["rows"][table_name] = rows_by_name[name]
        for file in (table_name, COCO_FILE):
            if is_unchanged and file in fingerprints and (directory / file).exists():
                summary["files"][file] = [compute_file_digest(directory / file)]
    return [*contents.values(), summary]


def _read_v1_table(path: Path, columns: tuple[str, ...]) -> tuple[dict[str, list[Row]], bool]:
    """Return the rows by input name, and whether the table has no content beyond them, such as an added column."""
    titles = [column.replace("_", " ") for column in columns]
    table = TextTable(path, [titles])
    rows_by_name = defaultdict(list)
    for label, *numbers in zip(*map(table.get_strings, titles), strict=True):
        cells = [label.removeprefix("'"), *(number.replace(",", ".") for number in numbers)]
        name = Path(cells[0]).stem if columns[0] == "image" else cells[0]
        rows_by_name[name].append(dict(zip(columns, cells, strict=True)))
    return rows_by_name, table.delimiter == "," and len(table.header) == len(columns)


def _save_records(directory: Path, contents: Iterable[Mapping[str, Any]]) -> None:
    coco_images: dict[str, CocoImage] = {}
    with suppress(DotsegError):  # a missing or damaged coco.json has no detections to keep
        coco_images = read_coco(directory / COCO_FILE)
    for content in contents:
        record = _convert_format_1_record(directory, content)
        if record.command == "nuclei predict":
            _add_nucleus_counts(directory, record)
            _attach_detections(directory, record, coco_images.get(record.name))
        write_json(get_record_path(directory, record.name), asdict(record), indent=None)


def _convert_format_1_record(directory: Path, content: Mapping[str, Any]) -> ResultRecord:
    name = content["name"]
    rows = {table_name: rows for table_name, rows in content["rows"].items() if rows}
    command = _infer_command(name, content["files"], rows)
    record = ResultRecord(
        name, command, label=name, model=_UNKNOWN_MODEL, input_fingerprint=content["maker"], rows=rows
    )
    digests_by_file = {f"{name}.grid.json": []} if command == "volume grid" else content["files"]
    for file, digests in digests_by_file.items():
        digest = compute_file_digest(directory / file) if (directory / file).is_file() else None
        if digests:  # several, if the release was killed while it replaced the file
            record.files[file] = digest if digest and digest in digests else digests[-1]
        elif digest:
            record.user_files[file] = digest
    return record


def _infer_command(name: str, files: Mapping[str, object], rows: Mapping[str, object]) -> str:
    if name == SUMMARY_RECORD_NAME:
        return ""
    if f"{name}.nii.gz" in files:
        return "volume predict"
    if f"{name}.tif" in files:
        return "nuclei predict"
    return "volume grid" if "sources.csv" in rows else "nuclei check"


def _add_nucleus_counts(directory: Path, record: ResultRecord) -> None:
    """Add the image's class counts, and the rows of summary.csv that release 0.1 did not have."""
    class_counts: Counter[str] = Counter()
    try:
        class_counts.update(TextTable(directory / f"{record.name}.csv", [("id", "class")]).get_strings("class"))
    except DotsegError:  # the user has deleted or rewritten the table
        class_counts[DEFAULT_CLASS] = sum(int(row["nuclei"]) for row in record.rows.get("ranking.csv", ()))
    for row in record.rows.get("ranking.csv", ()):
        record.label = row["image"]
    summary_rows = record.rows.get("summary.csv")
    if not summary_rows:
        class_counts = class_counts or Counter({DEFAULT_CLASS: 0})  # an image without nuclei still has a row
        template = {"image": record.label, "region": WHOLE_TISSUE, "flags": _V1_COUNT_FLAG}
        summary_rows = [template | {"class": name, "count": str(count)} for name, count in sorted(class_counts.items())]
        record.rows["summary.csv"] = summary_rows
    if len({row["region"] for row in summary_rows}) == 1:
        class_counts = Counter({row["class"]: int(row["count"]) for row in summary_rows})
    classes = list(dict.fromkeys(row["class"] for row in summary_rows))
    record.details = {"classes": classes, "class_counts": dict(class_counts)}


def _attach_detections(directory: Path, record: ResultRecord, coco_image: CocoImage | None) -> None:
    if coco_image:
        file = get_attachment_file(record.name)
        categories = dict.fromkeys(instance.category for instance in coco_image.instances)
        write_coco(directory / file, [coco_image], list(categories))
        record.files[file] = compute_file_digest(directory / file)


def migrate_v1_page_state(state_directory: Path) -> dict[str, Any]:
    """Return the fields of a version 2 project.json for a state directory of version 1, which may not exist.

    Version 1 had place.json and one draft file per image, and they are left as they are. It did not record the order
    of the tiles, which is approximated by the drafts' modification times. The classes and the validation images are
    recovered from the labels when the project opens.
    """
    position_path = state_directory / "place.json"
    position = json.loads(position_path.read_bytes()) if position_path.exists() else {}
    if "sheet" in position:
        position["unit"] = position.pop("sheet")
    draft_paths = sorted(state_directory.glob("[0-9a-f]" * 16 + ".json"), key=lambda path: path.stat().st_mtime_ns)
    history = [f"{path.stem}-{tile}" for path in draft_paths for tile in json.loads(path.read_bytes())["tiles"]]
    return {"position": position, "history": history}
