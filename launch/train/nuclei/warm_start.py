"""The initial weights of a nuclei run: those of the `--from` model, those of the starter, or none."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.file_names import DENSE_FILE, TRACER_FILE
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.datamodules.nuclei.history import TrainingHistory
from dotseg.inference.nuclei.detectors import read_dense_spec
from dotseg.launch.config.nuclei import KIND, NucleiConfig
from dotseg.launch.runs.loading import open_nuclei_model, read_history
from dotseg.launch.runs.stage import Stage
from dotseg.launch.runs.stored_model import STARTER_PATH, open_model
from dotseg.launch.train.nuclei.snapshot import DetectorSnapshot
from dotseg.postprocess.nuclei.calibration import Calibration
from dotseg.postprocess.nuclei.out_of_distribution import ReferenceStatistics

_ARCHITECTURE_SETTINGS = ("encoder_stages", "width", "encoder")
_CUSTOM_NETWORK_SETTINGS = (*_ARCHITECTURE_SETTINGS, "encoder_weights", "encoder_options", "frozen")


@dataclass(frozen=True)
class WarmStart:
    """What a run inherits from a pretrained model, held in memory because the run may archive that model.

    Attributes:
        tracer: The content of a safetensors file.
        tracer_fingerprint: Represents `tracer` in the labeller stage's fingerprint.
        detector_fingerprint: Represents `detector` in the detector stage's fingerprint.
    """

    tracer: bytes | None = None
    detector: DetectorSnapshot | None = None
    history: TrainingHistory = field(default_factory=TrainingHistory)
    reference_statistics: ReferenceStatistics = field(default_factory=ReferenceStatistics)
    calibration: Calibration = field(default_factory=Calibration)
    tracer_fingerprint: str | None = None
    detector_fingerprint: str | None = None

    @property
    def description(self) -> str:
        """The stored value of `started_from`, which the report shows."""
        if not self.detector:
            return "no earlier model"
        return "the starter" if self.detector.is_starter else "an earlier model"


def choose_warm_start(
    pretrained_path: Path | None, data: ImageSet, output_directory: Path, config: NucleiConfig
) -> WarmStart:
    """Load the model at `pretrained_path` or, without one, the parts of the starter that suit the run.

    Raises:
        DotsegError: If the pretrained or the configured detector is not dense, or their architectures differ.
    """
    starter = _load_warm_start(STARTER_PATH) if config.starter else WarmStart()
    if pretrained_path is None:
        if not _should_use_starter_detector(config):
            starter = WarmStart(tracer=starter.tracer, tracer_fingerprint=starter.tracer_fingerprint)
        return _keep_stored_starter_fingerprints(starter, data, output_directory)

    stored_model = open_model(pretrained_path, KIND)
    _check_fine_tuning_settings(pretrained_path, stored_model.stage.directory, config)
    warm_start = _load_warm_start(pretrained_path)
    if not warm_start.tracer:
        warm_start = replace(warm_start, tracer=starter.tracer, tracer_fingerprint=starter.tracer_fingerprint)
    is_from_this_run = stored_model.stage.directory.parent.resolve() == output_directory.resolve()
    if is_from_this_run and stored_model.result.get("data") == data.fingerprint:
        # The model was trained on exactly this data. Its stored fingerprints make a repeated command a no-op.
        tracer_fingerprint, detector_fingerprint = stored_model.result["marks"]
        return replace(warm_start, tracer_fingerprint=tracer_fingerprint, detector_fingerprint=detector_fingerprint)
    return warm_start


def _keep_stored_starter_fingerprints(starter: WarmStart, data: ImageSet, output_directory: Path) -> WarmStart:
    """Keep a run that finished on this data up to date, even if its release had another starter."""
    result = Stage(output_directory / "detector").record.get("result", {})
    if result.get("data") != data.fingerprint or result.get("started_from") != starter.description:
        return starter
    tracer_fingerprint, detector_fingerprint = result["marks"]
    if not (starter.tracer and tracer_fingerprint):
        return starter
    return replace(starter, tracer_fingerprint=tracer_fingerprint, detector_fingerprint=detector_fingerprint)


def _check_fine_tuning_settings(pretrained_path: Path, model_directory: Path, config: NucleiConfig) -> None:
    if config.detector != "dense" or not (model_directory / DENSE_FILE).exists():
        raise DotsegError(
            f"{pretrained_path}: only a dense detector can be fine-tuned with --from, and only as `detector: dense`; "
            "for an MMDetection config, set load_from in mask_rcnn.overrides"
        )
    pretrained_settings = read_dense_spec(model_directory).plan
    for key in _ARCHITECTURE_SETTINGS:
        value = getattr(config.dense, key)
        pretrained_value = getattr(pretrained_settings, key)
        if value not in (None, pretrained_value):
            raise DotsegError(
                f"{pretrained_path}: its dense.{key} is {pretrained_value}, and fine-tuning cannot change it "
                f"to {value}; leave that setting out"
            )


def _should_use_starter_detector(config: NucleiConfig) -> bool:
    has_custom_network = any(getattr(config.dense, key) for key in _CUSTOM_NETWORK_SETTINGS)
    return config.detector == "dense" and config.dense.pretrained and not has_custom_network


def _load_warm_start(path: Path) -> WarmStart:
    model = open_nuclei_model(path)
    tracer_path = model.directory / TRACER_FILE
    with wrap_read_errors(model.directory, "a model"):
        tracer = tracer_path.read_bytes() if tracer_path.exists() else None
    fingerprint = compute_fingerprint(Stage(model.directory).record)
    return WarmStart(
        tracer=tracer,
        detector=DetectorSnapshot.from_stored_model(model),
        history=read_history(model.directory),
        reference_statistics=model.reference_statistics,
        calibration=model.calibration,
        tracer_fingerprint=fingerprint,
        detector_fingerprint=fingerprint,
    )


def build_provenance(warm_start: WarmStart, data: ImageSet) -> dict[str, Any]:
    """Build the entries of a detector's result that record its warm start and its data."""
    return {
        "started_from": warm_start.description,
        "data": data.fingerprint,
        "marks": [warm_start.tracer_fingerprint, warm_start.detector_fingerprint],
        "calibration": warm_start.calibration.model_dump(),
    }
