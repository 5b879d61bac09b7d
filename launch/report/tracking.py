"""Experiment tracking with one Weights & Biases (W&B) run per trained model.

A `Tracker` only builds payloads. `wandb_gate` sends them, and `redaction` decides what is withheld.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dotseg.core.file_names import MANIFEST_FILE
from dotseg.launch.config.base import RunConfig, TrackingSettings
from dotseg.launch.report.artifacts import extract_curves, flatten_numeric_values
from dotseg.launch.report.payloads import (
    CurvePayload,
    FilePayload,
    ImagePayload,
    MetricsPayload,
    Payload,
    RunPayload,
    TablePayload,
    Tag,
)

if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger

    from dotseg.launch.report.wandb_gate import WandbGate

log = logging.getLogger("dotseg")
_LABELLER_STAGES = ("labeller", "maps", "instances")
_SCORING_STAGES = ("validation", "test")
# In order of precedence. A user's labeller has no stage but `instances`.
_JOB_TYPE_BY_MODEL_STAGE = {"detector": "detector", "model": "model", "labeller": "labeller", "instances": "labeller"}


class Tracker:
    """Logs one stage's results. Without a gate, tracking is disabled and every call is a no-op.

    Args:
        score_prefix: Of the names of scores and images.
        training_prefix: Of the names of training metrics, since each round of a model counts its steps from 0.
    """

    def __init__(
        self, gate: "WandbGate | None", settings: TrackingSettings, score_prefix: str = "", training_prefix: str = ""
    ) -> None:
        self._gate = gate
        self.settings = settings
        self._score_prefix = score_prefix
        self._training_prefix = training_prefix

    def create_logger(self) -> "Logger | Literal[False]":
        """Return the value for a Lightning Trainer's `logger` argument: False if tracking is disabled."""
        if self._gate is None:
            return False
        from dotseg.launch.report.lightning_logger import TrackerLogger  # Lightning is slow to import

        self._gate.plot_against_training_step()
        return TrackerLogger(self._log_training_metrics)

    def _log_training_metrics(self, metrics: Mapping[str, float], step: int | None) -> None:
        self._send(MetricsPayload(flatten_numeric_values(metrics, self._training_prefix), step))

    def log_scores(self, scores: Mapping[str, Any]) -> None:
        """Log the numbers and curves of a nested result. Scores per input or per named class are withheld."""
        self._send(MetricsPayload(flatten_numeric_values(scores, self._score_prefix)))
        for name, axes in extract_curves(scores).items():
            self._send(CurvePayload(name, axes))

    def log_table(
        self, name: str, header: Sequence[str], rows: Sequence[Sequence[str]], method_names: Sequence[str] = ()
    ) -> None:
        """Log a table of settings and scores. User-defined text is redacted, and `method_names` are aliased."""
        self._send(TablePayload(name, header, rows, method_names))

    def log_image(self, name: str, image: np.ndarray | Path, masks: Mapping[str, np.ndarray] | None = None) -> None:
        """Log an image, if `share_images` is true.

        Args:
            image: A uint8 array of shape (H, W) or (H, W, 3), or an image file.
            masks: Overlays of shape (H, W) by name, with integer values from 0 to 255.
        """
        self._send(ImagePayload(self._score_prefix.replace("/", "_") + name, image, masks or {}))

    def log_file(self, path: Path, artifact_type: str) -> None:
        """Log a file as an artifact, if `share_files` is true."""
        self._send(FilePayload(path, artifact_type))

    def _send(self, payload: Payload) -> None:
        if self._gate is not None:
            self._gate.send(payload)


@dataclass
class _Session:
    """Keeps a model's W&B run open until a stage of another model starts."""

    tags: Mapping[str, Tag]
    model_directory: Path | None = None
    gate: "WandbGate | None" = None

    def open_run(self, payload: RunPayload, settings: TrackingSettings) -> "WandbGate":
        from dotseg.launch.report.wandb_gate import WandbGate  # wandb is slow to import

        if self.gate and payload.directory == self.model_directory:
            return self.gate
        self.finish_run(exit_code=0)
        gate = WandbGate(settings)
        if url := gate.send(payload):
            log.info("Watch it at %s", url)
        self.gate, self.model_directory = gate, payload.directory
        return gate

    def finish_run(self, exit_code: int) -> None:
        if self.gate:
            self.gate.finish_run(exit_code)
        self.gate = None


_current_session: ContextVar[_Session | None] = ContextVar("session", default=None)


@contextmanager
def open_wandb_session(**tags: Tag) -> Iterator[_Session]:
    """Let consecutive stages of a model log to one W&B run, which ends with the outermost such block.

    Args:
        tags: Of the outermost block, they override the stages' tags.
    """
    if session := _current_session.get():
        yield session
        return
    session = _Session(tags)
    token = _current_session.set(session)
    exit_code = 1
    try:
        yield session
        exit_code = 0
    finally:
        _current_session.reset(token)
        session.finish_run(exit_code)


@contextmanager
def open_wandb_run(directory: Path, stage: str, config: RunConfig, **tags: Tag) -> Iterator[Tracker]:
    """Start, resume or join the W&B run of the model that a stage trains, applies or scores.

    Args:
        directory: The stage's directory. The local log is in the model's, under `wandb/`.
        tags: Config entries that also form the run's name. `round` instead prefixes the training metrics.
    """
    has_no_model = stage == "instances" and tags.get("labels") == "masks"
    if config.tracking.mode == "disabled" or has_no_model:
        yield Tracker(None, config.tracking)
        return
    round_number = tags.pop("round", None)
    model_directory, job_type = _find_model(directory, stage)
    with open_wandb_session() as session:
        payload = RunPayload(model_directory, job_type, {**tags, **session.tags}, config)
        gate = session.open_run(payload, config.tracking)
        score_prefix = f"{stage}/" if stage in _SCORING_STAGES else ""
        yield Tracker(gate, config.tracking, score_prefix, f"round{round_number}/" if round_number else "")


def _find_model(directory: Path, stage: str) -> tuple[Path, str]:
    """Return the directory and the job type of the W&B run that a stage belongs to."""
    run_directory = directory.parent
    if (run_directory / MANIFEST_FILE).exists():
        for name, job_type in _JOB_TYPE_BY_MODEL_STAGE.items():
            is_candidate = job_type == "labeller" or stage not in _LABELLER_STAGES
            if is_candidate and (run_directory / name).exists():
                return run_directory / name, job_type
    return directory, stage
