"""The files of an audit, in `audit/` of a results directory: its settings, and each image's sample and answers.

An image's sample holds its own copy of the predictions, and is named by a key of the model, input and options that made
them. So a later correction of the results cannot change it, and a later model finds no sample, and draws its own.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.files import set_aside_file, write_atomically, write_json, write_text
from dotseg.core.fingerprints import compute_file_digest, compute_fingerprint
from dotseg.core.settings import Settings
from dotseg.launch.runs.results import ResultRecord
from dotseg.postprocess.nuclei.audit.frame import ImageFrame

AUDIT_DIRECTORY = "audit"
SETTINGS_FILE = f"{AUDIT_DIRECTORY}/audit.json"
SIMULATION_DIRECTORY = f"{AUDIT_DIRECTORY}/.simulation"
_SAMPLE_DIRECTORY = f"{AUDIT_DIRECTORY}/.sample"
_STAMP_DIRECTORY = f"{AUDIT_DIRECTORY}/.stamps"
_FORMAT_VERSION = 1


class AuditSettings(Settings):
    """The content of audit.json.

    Attributes:
        planned_tile_count: Where the page stops offering tiles. Finished tiles beyond it still count.
        model_classes: The predicted classes, split by DAB positivity if that was measured.
        classes: Those that the annotator assigns.
        total_class: The name of all classes together.
        is_simulated: Whether the answers come from click files.
        previous_seeds: Those of the simulated audits that were drawn before on the same predictions.
    """

    format: Literal[1] = 1
    seed: int
    planned_tile_count: int
    model_classes: list[str]
    classes: list[str]
    total_class: str
    is_simulated: bool
    previous_seeds: list[int] = []  # noqa: RUF012

    @classmethod
    def read(cls, results_directory: Path) -> Self | None:
        """Read the settings, or return None if there is no audit."""
        path = results_directory / SETTINGS_FILE
        if not path.exists():
            return None
        with wrap_read_errors(path, "an audit's settings"):
            content = json.loads(path.read_bytes())
            if content["format"] > _FORMAT_VERSION:
                raise DotsegError(f"{path}: was written by a newer dotseg; upgrade to read it")
            return cls(**content)

    def write(self, results_directory: Path) -> None:
        """Save the settings."""
        write_json(results_directory / SETTINGS_FILE, self.model_dump())

    def get_sample_path(self, results_directory: Path, record: ResultRecord) -> Path:
        """Return the path of the sample of an image's present prediction, which may not exist."""
        key = compute_fingerprint(fingerprint_prediction(record), self.seed, self.model_classes, self.classes)
        return results_directory / (SIMULATION_DIRECTORY if self.is_simulated else _SAMPLE_DIRECTORY) / f"{key}.npz"


def fingerprint_prediction(record: ResultRecord) -> str:
    """Hash what an image's prediction was made from. Correcting the result does not change it."""
    options = {name: value for name, value in (record.options | record.input_options).items() if value is not None}
    return compute_fingerprint(ascii(record.name), record.model_fingerprint, record.input_fingerprint, options)


class TileAnswer(BaseModel):
    """A tile as the annotator has corrected it. `nuclei` has each class by the pixel indices "x,y"."""

    nuclei: dict[str, str]
    is_finished: bool


class SampleDescription(BaseModel):
    """An image's regions.

    Attributes:
        zone_regions: The names of the regions that each zone lies in.
        areas_mm2: By region, and for the whole image under "". Empty without a pixel size.
    """

    zone_regions: list[list[str]]
    areas_mm2: dict[str, float]


class _AnswersFile(BaseModel):
    tiles: dict[int, TileAnswer] = {}


@dataclass
class ImageSample:
    """One image's part of an audit. Only its answers change after it is drawn.

    Attributes:
        weights: (T,) of its frame's tiles. Likewise `ranks`.
        answers: By tile index. A tile that was never edited has none.
    """

    path: Path
    record: ResultRecord
    description: SampleDescription
    frame: ImageFrame
    weights: np.ndarray
    ranks: np.ndarray
    answers: dict[int, TileAnswer] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """Identifies the sample."""
        return self.path.stem

    def format_nucleus_keys(self, tile_index: int) -> list[str]:
        """Return the "x,y" key of each predicted nucleus in a tile."""
        return [f"{x},{y}" for x, y in self.frame.nuclei_xy[self.frame.get_nucleus_slice(tile_index)].tolist()]

    @classmethod
    def read(cls, path: Path, record: ResultRecord) -> Self:
        """Read a sample with its answers."""
        with wrap_read_errors(path, "an audit's sample"), np.load(path) as arrays:
            description = SampleDescription.model_validate_json(arrays["description"].item())
            frame = ImageFrame(*(arrays[column.name] for column in fields(ImageFrame)))
            sample = cls(path, record, description, frame, arrays["weights"], arrays["ranks"])
        answers_path = path.with_suffix(".json")
        if answers_path.exists():
            with wrap_read_errors(answers_path, "an audit's answers"):
                sample.answers = _AnswersFile.model_validate_json(answers_path.read_bytes()).tiles
        return sample

    def write(self) -> None:
        """Save a newly drawn sample."""
        arrays: dict[str, Any] = vars(self.frame) | {"weights": self.weights, "ranks": self.ranks}
        with write_atomically(self.path) as temporary_path:
            np.savez(temporary_path, description=self.description.model_dump_json(), **arrays)

    def save_answers(self, answers: dict[int, TileAnswer]) -> None:
        """Replace all answers, in the file first."""
        write_text(self.path.with_suffix(".json"), _AnswersFile(tiles=answers).model_dump_json())
        self.answers = answers


@contextmanager
def write_derived_file(results_directory: Path, file: str, owner: str) -> Iterator[Path]:
    """Yield a temporary path whose content replaces a file that is derived from the answers.

    The old file is set aside if the user has changed it, or if it was written for another `owner` than this one or "".
    """
    with write_atomically(results_directory / file) as temporary_path:
        yield temporary_path
        _set_aside_foreign_file(results_directory, file, owner)
    stamp = compute_fingerprint(compute_file_digest(results_directory / file), owner)
    write_text(_get_stamp_path(results_directory, file), stamp)


def remove_derived_file(results_directory: Path, file: str, owner: str) -> None:
    """Delete a file that dotseg wrote with `write_derived_file`, or set it aside under the same conditions."""
    stamp_path = _get_stamp_path(results_directory, file)
    if stamp_path.exists():
        _set_aside_foreign_file(results_directory, file, owner)
        (results_directory / file).unlink(missing_ok=True)
        stamp_path.unlink()


def _set_aside_foreign_file(results_directory: Path, file: str, owner: str) -> None:
    if not (results_directory / file).exists():
        return
    digest = compute_file_digest(results_directory / file)
    stamp_path = _get_stamp_path(results_directory, file)
    stamp = stamp_path.read_text() if stamp_path.exists() else None
    if stamp not in (compute_fingerprint(digest, owner), compute_fingerprint(digest, "")):
        set_aside_file(results_directory, file)


def _get_stamp_path(results_directory: Path, file: str) -> Path:
    return results_directory / _STAMP_DIRECTORY / compute_fingerprint(ascii(file))
