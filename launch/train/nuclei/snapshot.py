"""A dense detector in memory: a starting model, whose directory the run may archive, or a candidate to replace it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from dotseg.core.errors import wrap_read_errors
from dotseg.core.file_names import DENSE_FILE, WEIGHTS_FILE
from dotseg.core.files import write_bytes, write_json
from dotseg.core.hardware import Hardware
from dotseg.inference.nuclei.detectors import Detector, load_detector, read_dense_spec
from dotseg.inference.nuclei.stored_model import StoredNucleiModel
from dotseg.lightning_modules.nuclei.int8 import GRAPH_FILENAMES
from dotseg.lightning_modules.nuclei.settings import DenseSpec

_NETWORK_FILES = (WEIGHTS_FILE, *GRAPH_FILENAMES)


@dataclass(frozen=True)
class DetectorSnapshot:
    """Everything that reproduces a model's detections.

    Attributes:
        files: The content of its weights and, if it has them, of its int8 graphs, by file name.
        result: The entries of a detector stage's result that prediction reads.
        has_legacy_preprocessing: Whether it needs the intensity levels or the colours of an older release.
    """

    spec: DenseSpec
    files: dict[str, bytes]
    result: dict[str, Any]
    has_legacy_preprocessing: bool = False

    @classmethod
    def from_stored_model(cls, model: StoredNucleiModel) -> Self:
        """Read the detector of a dense `model`."""
        with wrap_read_errors(model.directory, "a model"):
            graph_names = [name for name in GRAPH_FILENAMES if (model.directory / name).exists()]
            files = {name: (model.directory / name).read_bytes() for name in (WEIGHTS_FILE, *graph_names)}
        result = {
            "finds_its_scale": model.estimates_scale,
            "radius_px": model.radius_px,
            "um_per_px": model.um_per_px,
            "calibration": model.calibration.model_dump() | {"min_score": model.min_score},
            "usual": model.reference_statistics.model_dump(),
        }
        has_legacy_preprocessing = model.uses_format_1_levels or model.uses_rgb_fluorescence
        return cls(read_dense_spec(model.directory), files, result, has_legacy_preprocessing)

    @property
    def is_starter(self) -> bool:
        """Whether it is the starter or a copy of it, which alone has no statistics of a user's images."""
        return bool(self.result["finds_its_scale"] and not self.result["usual"]["colours"])

    def can_predict_classes(self, classes: Sequence[str]) -> bool:
        """Return whether its class head serves `classes`, which a single class does by being renamed."""
        return len(classes) == len(self.spec.classes) == 1 or list(classes) == list(self.spec.classes)

    def average_with(self, pretrained: Self) -> Self:
        """Return the detector whose weights lie halfway to those of `pretrained` (WiSE-FT; Wortsman et al., 2022)."""
        import safetensors.torch

        from dotseg.lightning_modules.nuclei.dense import DenseDetector

        weights = safetensors.torch.load(self.files[WEIGHTS_FILE])
        network = DenseDetector(self.spec)
        network.load_state_dict(weights)  # the classes that `pretrained` lacks keep these weights
        network.load_pretrained_weights(safetensors.torch.load(pretrained.files[WEIGHTS_FILE]), pretrained.spec.classes)
        for name, values in network.state_dict().items():
            if values.is_floating_point():
                weights[name] = ((weights[name] + values) / 2).contiguous()
        return replace(self, files={WEIGHTS_FILE: safetensors.torch.save(weights)})

    def write_network(self, directory: Path, classes: Sequence[str] = ()) -> None:
        """Replace the network in `directory` with this one. It takes the names `classes` if it can predict them."""
        for name in _NETWORK_FILES:
            if name in self.files:
                write_bytes(directory / name, self.files[name])
            else:
                (directory / name).unlink(missing_ok=True)
        renamed_classes = {"classes": list(classes)} if self.can_predict_classes(classes) else {}
        write_json(directory / DENSE_FILE, self.spec.model_dump() | renamed_classes)

    def load_detector(self, hardware: Hardware) -> Detector:
        """Load it as prediction does."""
        with TemporaryDirectory() as directory:
            self.write_network(Path(directory))
            return load_detector(Path(directory), hardware)
