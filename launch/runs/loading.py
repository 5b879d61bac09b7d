"""Loading models and labellers: reading what a run stored, migrating it, and passing it to `dotseg.inference`.

Importing this module imports neither torch nor nibabel, which would slow the start of a nuclei prediction.
"""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dotseg.core.errors import wrap_read_errors
from dotseg.core.file_names import (
    CONFIG_FILE,
    HISTORY_FILE,
    LABELLER_SETTINGS_FILE,
    TRACER_FILE,
    VOLUME_CALIBRATION_FILE,
)
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.core.hardware import Hardware
from dotseg.datamodules.nuclei.history import TrainingHistory
from dotseg.inference.nuclei.detectors import Detector, load_cached_detector
from dotseg.inference.nuclei.labellers import ClickTracer, EntropyLabeller, TracerLabeller
from dotseg.inference.nuclei.model import NucleiModel
from dotseg.inference.nuclei.stored_model import StoredNucleiModel
from dotseg.launch.config.base import load_config
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.config.volumes import VolumeConfig
from dotseg.launch.runs import migrations
from dotseg.launch.runs.manifest import read_run_manifest, require_finished_stage
from dotseg.launch.runs.stage import Stage
from dotseg.launch.runs.stored_model import STARTER_PATH, ModelStage, detect_model_kind, open_model
from dotseg.postprocess.nuclei.calibration import Calibration
from dotseg.postprocess.nuclei.instancing import InstancingSettings
from dotseg.postprocess.nuclei.out_of_distribution import ReferenceStatistics
from dotseg.postprocess.nuclei.verdicts import read_count_errors

if TYPE_CHECKING:
    from dotseg.inference.volumes.calibration import VolumeCalibration
    from dotseg.inference.volumes.model import VolumeModel
    from dotseg.inference.volumes.stored_model import StoredVolumeModel


def load_model(path: Path, hardware: Hardware | None = None) -> "NucleiModel | VolumeModel":
    """Load a model of either kind from a run directory, a model file, a Lightning checkpoint or `starter`."""
    if detect_model_kind(path) == "nuclei":
        return load_nuclei_model(path, hardware)
    return load_volume_model(path, hardware)


def load_nuclei_model(path: Path, hardware: Hardware | None = None) -> NucleiModel:
    """Load the nuclei model at `path`. `hardware` defaults to a GPU if there is one."""
    return NucleiModel(open_nuclei_model(path), hardware or Hardware())


def load_volume_model(path: Path, hardware: Hardware | None = None) -> "VolumeModel":
    """Load the volume model at `path`. `hardware` defaults to a GPU if there is one."""
    from dotseg.inference.volumes.model import VolumeModel

    return VolumeModel(open_volume_model(path), hardware or Hardware())


def open_nuclei_model(path: Path) -> StoredNucleiModel:
    """Read and migrate the metadata of a nuclei model, without loading its weights."""
    source = open_model(path, "nuclei")
    config = load_config(NucleiConfig, source.config_path)
    result = migrations.migrate_detector_result(source.result, source.stage.directory)
    calibration = get_calibration(source)
    min_score = calibration.min_score if config.min_score is None else config.min_score
    reference_statistics = ReferenceStatistics(**result.get("usual", {}))
    return StoredNucleiModel(
        path=path,
        directory=source.stage.directory,
        fingerprint=compute_fingerprint(source.stage.record, min_score),
        reopen=partial(open_nuclei_model, path),
        calibration=calibration,
        min_score=min_score,
        um_per_px=result.get("um_per_px") or config.um_per_px,
        channel=result.get("channel"),
        radius_px=result["radius_px"],
        estimates_scale=bool(result.get("finds_its_scale")),
        uses_format_1_levels=result["uses_format_1_levels"],
        uses_rgb_fluorescence=migrations.has_rgb_fluorescence(reference_statistics.colours),
        count_errors=read_count_errors(source.validation_result, result),
        reference_statistics=reference_statistics,
        starter_directory=_get_starter_directory() if reference_statistics.wanted_share else None,
    )


def open_volume_model(path: Path) -> "StoredVolumeModel":
    """Read and migrate the metadata of a volume model, without loading its weights."""
    from dotseg.inference.volumes.network import read_plan
    from dotseg.inference.volumes.stored_model import StoredVolumeModel

    source = open_model(path, "volume")
    directory = source.stage.directory
    plan = read_plan(directory)
    calibration = read_volume_calibration(directory, len(plan.classes))
    return StoredVolumeModel(
        path=path,
        directory=directory,
        fingerprint=compute_fingerprint(source.stage.record),
        reopen=partial(open_volume_model, path),
        plan=plan,
        calibration=migrations.add_volume_failures(calibration, plan.classes, source.result),
        check_modality=load_config(VolumeConfig, source.config_path).modality == "auto",
    )


def get_calibration(source: ModelStage) -> Calibration:
    """Return a detector's score calibration: its own or, without a validation set, that of its pretrained model."""
    parameters = source.validation_result.get("calibration") or source.result.get("calibration", {})
    return Calibration(**parameters)


def read_history(directory: Path) -> TrainingHistory:
    """Read the digests of the images that the detector in `directory` was trained and validated on."""
    path = directory / HISTORY_FILE
    if not path.exists():
        return migrations.create_v1_history()
    with wrap_read_errors(path, "a model's history"):
        return TrainingHistory.model_validate_json(path.read_bytes())


def read_volume_calibration(directory: Path, class_count: int) -> "VolumeCalibration":
    """Read the bias corrections and reference statistics of the volume model in `directory`."""
    from dotseg.inference.volumes.calibration import VolumeCalibration

    path = directory / VOLUME_CALIBRATION_FILE
    if not path.exists():
        return migrations.create_v1_volume_calibration(class_count)
    with wrap_read_errors(path, "a volume model's calibration"):
        return VolumeCalibration.model_validate_json(path.read_bytes())


def load_starter_detector(hardware: Hardware) -> Detector:
    """Load the starter's detector, once per process."""
    return load_cached_detector(_get_starter_directory(), hardware)


def load_starter_tracer(hardware: Hardware) -> ClickTracer:
    """Load the starter's tracer."""
    return ClickTracer((_get_starter_directory() / TRACER_FILE).read_bytes(), hardware)


def _get_starter_directory() -> Path:
    return open_model(STARTER_PATH, "nuclei").stage.directory


@dataclass(frozen=True)
class StoredLabeller:
    """The finished labeller stage of a nuclei run.

    Attributes:
        channel: The channel that the run's config selects, if any.
        is_format_1: Whether images must be normalised as in run format 1.
    """

    directory: Path
    kind: str
    instancing: InstancingSettings
    channel: str | None
    is_format_1: bool


def open_labeller(run_directory: Path) -> StoredLabeller:
    """Read the metadata of a run's labeller, without loading its weights."""
    stage = require_finished_stage(run_directory, "nuclei", "labeller")
    config = load_config(NucleiConfig, run_directory / CONFIG_FILE)
    is_format_1 = migrations.is_v1_run(read_run_manifest(run_directory))
    return StoredLabeller(stage.directory, config.labeller, config.instancing, config.channel, is_format_1)


def load_labeller(stored: StoredLabeller, hardware: Hardware) -> TracerLabeller | EntropyLabeller:
    """Load a labeller of either kind."""
    if stored.kind == "tracer":
        return load_tracer_labeller(stored.directory, hardware)
    return load_entropy_labeller(stored.directory, hardware, stored.instancing)


def load_tracer_labeller(directory: Path, hardware: Hardware) -> TracerLabeller:
    """Load the tracer of a finished labeller stage, with the statistics of its training images."""
    from dotseg.datamodules.nuclei.working_size import NucleusSize  # imports scipy.spatial, which prediction does not

    statistics = migrations.migrate_tracer_statistics(Stage(directory).record["result"]["survey"])
    click_offset = statistics.pop("offset")
    return TracerLabeller(directory, NucleusSize(**statistics), click_offset, hardware)


def load_entropy_labeller(
    directory: Path, hardware: Hardware, instancing: InstancingSettings | None = None
) -> EntropyLabeller:
    """Load the entropy network of a labeller stage. `instancing` is used only by its `predict`."""
    path = directory / LABELLER_SETTINGS_FILE
    with wrap_read_errors(path, "the labeller's settings"):
        arguments: dict[str, Any] = migrations.migrate_entropy_arguments(json.loads(path.read_bytes()))
    return EntropyLabeller(directory, arguments, instancing or InstancingSettings(), hardware)
