"""`seeds.json`: the directory of each seed's runs, and the seeds that an experiment's tables average."""

import json
from pathlib import Path
from typing import Any

import yaml

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.file_names import CONFIG_FILE
from dotseg.core.files import write_json
from dotseg.launch.config.base import ExperimentConfig

_SEEDS_FILE = "seeds.json"
_FORMAT_VERSION = 1


class ExperimentSeeds:
    """The requested seeds, together with those that have finished the same experiment in `output_directory`.

    The directory's first seed has its runs in the directory itself, and each other seed in `seed-<seed>/`.

    Args:
        experiment_fingerprint: Covers the data and all settings except the seed. Only equal ones are averaged.
    """

    def __init__(self, output_directory: Path, experiment_fingerprint: str, config: ExperimentConfig) -> None:
        self.output_directory = output_directory
        self.experiment_fingerprint = experiment_fingerprint
        self.record = _read_seed_record(output_directory, config.seed)
        requested_seeds = range(config.seed, config.seed + config.seeds)
        finished_seeds = self.record["finished"].get(experiment_fingerprint, ())
        self.seed_values = sorted({*finished_seeds, *requested_seeds})

    def get_run_directory(self, seed: int) -> Path:
        """Return the parent directory of the runs of `seed`."""
        return self.output_directory if seed == self.record["first"] else self.output_directory / f"seed-{seed}"

    def record_start(self) -> None:
        """Store the directory's first seed. Call this before any run starts."""
        write_json(self.output_directory / _SEEDS_FILE, self.record)

    def record_completion(self) -> None:
        """Store that all of `seed_values` have finished."""
        self.record["finished"][self.experiment_fingerprint] = self.seed_values
        write_json(self.output_directory / _SEEDS_FILE, self.record)

    def describe_seeds(self) -> str:
        """Return a sentence about the seeds, for the preface of the tables."""
        seed_list = ", ".join(map(str, self.seed_values))
        return f"Seed {seed_list}." if len(self.seed_values) == 1 else f"Mean ± sd over the seeds {seed_list}."


def _read_seed_record(output_directory: Path, requested_seed: int) -> dict[str, Any]:
    path = output_directory / _SEEDS_FILE
    if not path.exists():
        return {"format": _FORMAT_VERSION, "first": _infer_first_seed(output_directory, requested_seed), "finished": {}}
    with wrap_read_errors(path, "JSON"):
        record = dict(json.loads(path.read_bytes()))
        if record["format"] > _FORMAT_VERSION:
            raise DotsegError(f"{path}: was written by a newer dotseg; upgrade to read it")
    return record


def _infer_first_seed(output_directory: Path, requested_seed: int) -> int:
    """Version 0.1 wrote no seeds.json, so an existing run's config gives the seed."""
    config_path = min(output_directory.glob(f"*/{CONFIG_FILE}"), default=None)
    if config_path is None:
        return requested_seed
    with wrap_read_errors(config_path, "a run's config"):
        return int(yaml.safe_load(config_path.read_bytes())["seed"])
