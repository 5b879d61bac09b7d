"""The directory that the comparisons share, with the peers' virtual environments and the cached models."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import DOTSEG, Measurement, measure_command
from dotseg.core.fingerprints import compute_fingerprint, fingerprint_files
from dotseg.launch.runs.stage import Stage

REPOSITORY_ROOT = Path(__file__).parents[1]
PEER_SCRIPT_DIRECTORY = REPOSITORY_ROOT / "benchmarks/peers"
INT8 = "int8"  # dotseg's default precision for nuclei on a CPU
_SOURCE_PACKAGES = (
    "src/dotseg/core",
    "src/dotseg/inference",
    "datamodules",
    "launch",
    "lightning_modules",
    "postprocess",
)
_REQUIREMENTS_BY_ENVIRONMENT = {
    "torch": ("instanseg-torch[full]==0.1.2", "nnunetv2==2.8.1", "monai==1.6.2", f"torch=={version('torch')}"),
    "stardist": ("stardist==0.9.2", "tensorflow-cpu==2.22.1", "imagecodecs"),
}


class TrainedModel(NamedTuple):
    """A model's directory, and the time and memory that its training took."""

    directory: Path
    measurement: Measurement


@dataclass(frozen=True)
class Workspace:
    """The output directory of `make benchmark`.

    Attributes:
        machine_description: The CPU model and thread count. Models that were trained under another are not reused.
    """

    directory: Path
    machine_description: str

    @property
    def precisions(self) -> list[str]:
        """The floating-point formats that this CPU supports natively, with the fastest last."""
        has_bfloat16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
        return ["float32", "bfloat16"] if has_bfloat16 else ["float32"]

    def ensure_peer_python(self, environment_name: str) -> Path:
        """Return the interpreter of the `torch` or `stardist` environment, which is installed on first use."""
        requirements = _REQUIREMENTS_BY_ENVIRONMENT[environment_name]

        def install_environment(stage: Stage) -> None:
            measure_command(sys.executable, "-m", "venv", stage.directory)
            measure_command(stage.directory / "bin/pip", "install", *requirements)

        stage = Stage(self.directory / "environments" / environment_name)
        stage.ensure_result(compute_fingerprint(requirements), install_environment)
        return stage.directory / "bin/python"

    def ensure_trained_model(self, name: str, inputs: object, train: Callable[[Path], Measurement]) -> TrainedModel:
        """Return the cached model `name`, and train it first if the machine or `inputs` have changed.

        Args:
            inputs: The JSON-serialisable values that the model depends on.
            train: Writes a model into the given empty directory.
        """

        def train_and_record(stage: Stage) -> dict[str, Any]:
            print(f"Training {name}", file=sys.stderr, flush=True)
            measurement = train(self.create_empty_directory(f"models/{name}/trained"))
            (stage.directory / "log.txt").write_text(measurement.output, encoding="utf-8")
            return {"seconds": measurement.seconds, "peak_gb": measurement.peak_gb}

        stage = Stage(self.directory / "models" / name)
        result = stage.ensure_result(compute_fingerprint(self.machine_description, inputs), train_and_record)
        return TrainedModel(stage.directory / "trained", Measurement(**result))

    def create_empty_directory(self, name: str) -> Path:
        """Create a subdirectory, deleting any previous one: dotseg skips inputs that already have results."""
        directory = self.directory / name
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        return directory


def build_dotseg_command(precision: str) -> tuple[str, ...]:
    """Return the start of a dotseg command line that computes in `precision`."""
    return DOTSEG if precision == INT8 else ("env", f"DOTSEG_PRECISION={precision}", *DOTSEG)


def fingerprint_dotseg_source() -> str:
    """Fingerprint the source files that a trained model depends on."""
    paths = [path for package in _SOURCE_PACKAGES for path in REPOSITORY_ROOT.glob(f"{package}/**/*.py")]
    return fingerprint_files(sorted(paths))
