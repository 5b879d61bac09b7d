"""`--variant NAME=CONFIG.yaml`: settings, or outside labels, that add rows to an experiment's tables."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dotseg.core.errors import DotsegError
from dotseg.core.plugins import fingerprint_plugins
from dotseg.launch.config.base import ExperimentConfig, merge_config, read_overrides
from dotseg.launch.report.redaction import VARIANT_SEPARATOR

_OPTION_PATTERN = re.compile(r"([A-Za-z0-9][\w.-]{0,39})=(.+)", re.ASCII)
# Settings that all rows must have in common, or that would have no effect on one.
_PROTOCOL_KEYS = (
    *("seed", "seeds", "slurm", "hardware", "tracking", "stride_factor", "merge_labels", "classes"),
    *("channel", "um_per_px", "default_um_per_px", "check_clicks", "unclicked"),
)


@dataclass(frozen=True, eq=False)
class Variant:
    """A named change of an experiment's baseline.

    Attributes:
        overrides: Nested settings, which are merged into the baseline's.
        labels: Training labels that were made outside dotseg.
    """

    name: str
    config_path: Path
    overrides: dict[str, Any]
    labels: Path | None = None

    def select_overrides(self, excluded_keys: Collection[str]) -> dict[str, Any]:
        """Return the overrides without the top-level `excluded_keys`."""
        return {key: value for key, value in self.overrides.items() if key not in excluded_keys}

    def format_run_name(self, baseline_name: str) -> str:
        """Return the name of the run directory of this variant of a run."""
        return f"{baseline_name}+{self.name}"

    def format_title(self, baseline_title: str) -> str:
        """Return the title of this variant of a table's row or column."""
        return f"{baseline_title}{VARIANT_SEPARATOR}{self.name}"

    def check_has_runs(self, runs: Collection[object]) -> None:
        """Raise a DotsegError if the variant's `runs` are empty."""
        if not runs:
            raise DotsegError(
                f"{self.config_path}: changes no run of the baseline, so --variant {self.name} adds no row"
            )


def read_variants(options: Sequence[str], baseline: ExperimentConfig) -> list[Variant]:
    """Read and validate the variants, and import the code that they name.

    Args:
        options: Each is `NAME=CONFIG.yaml`.
    """
    variants: dict[str, Variant] = {}
    for option in options:
        if not (match := _OPTION_PATTERN.fullmatch(option)):
            raise DotsegError(
                f"--variant is '{option}'; expected NAME=CONFIG.yaml, with a NAME of up to 40 letters, digits, - . or _"
            )
        name = match[1]
        if name.casefold() in variants:  # a file system may ignore case
            raise DotsegError(f"--variant {name} is given twice")
        variants[name.casefold()] = _read_variant(name, Path(match[2]).expanduser(), baseline)
    return list(variants.values())


def _read_variant(name: str, path: Path, baseline: ExperimentConfig) -> Variant:
    overrides = read_overrides(path, type(baseline))
    labels = path.parent / Path(str(overrides.pop("labels"))).expanduser() if "labels" in overrides else None
    config = merge_config(baseline, overrides, source=str(path))
    for key in _PROTOCOL_KEYS:
        if key in overrides and getattr(config, key) != getattr(baseline, key):
            raise DotsegError(f"{path}: {key} cannot differ between rows; move it to --config")
    if labels and not labels.exists():
        raise DotsegError(f"{path}: labels is {labels}, which does not exist")
    if labels and "labeller" in overrides:
        raise DotsegError(f"{path}: has both labels and labeller; keep one")
    fingerprint_plugins(overrides)  # raises if an import fails
    return Variant(name, path, overrides, labels)
