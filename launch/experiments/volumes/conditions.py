"""The runs of the stride sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from dotseg.launch.config.base import extract_run_config, merge_config
from dotseg.launch.config.volumes import SweepConfig, VolumeConfig
from dotseg.launch.experiments.variants import Variant


@dataclass(frozen=True)
class SweepCondition:
    """One run of the sweep. With the supervision `masks`, `stride` is None."""

    scan_count: int
    supervision: str
    stride: int | None = None
    variant: Variant | None = None

    @property
    def name(self) -> str:
        """The name of its run directory."""
        stride_suffix = f"-stride{self.stride}" if self.stride else ""
        name = f"{self.scan_count}-scans-{self.supervision}{stride_suffix}"
        return self.variant.format_run_name(name) if self.variant else name

    def build_config(self, config: SweepConfig) -> VolumeConfig:
        """Return the settings of its run, in a sweep that has `config`."""
        variant_config = merge_config(config, self.variant.overrides) if self.variant else config
        supervision = self.supervision if self.stride else config.supervision
        return extract_run_config(VolumeConfig, variant_config, {"merge_labels": True, "supervision": supervision})


def list_training_set_sizes(config: SweepConfig, scan_count: int) -> list[int]:
    """Return the scan counts of the full training set and of its subsets, in descending order."""
    subset_sizes = {size for size in config.subsets if size < scan_count}
    return [scan_count, *sorted(subset_sizes, reverse=True)]


def list_conditions(config: SweepConfig, variants: Sequence[Variant], scan_count: int) -> list[SweepCondition]:
    """List the baseline's runs, and then those that the variants change or add."""
    baselines = []
    for size in list_training_set_sizes(config, scan_count):
        baselines.append(SweepCondition(size, "masks"))
        for stride, supervision in product(config.strides, config.supervisions):
            baselines.append(SweepCondition(size, supervision, stride))
    conditions = list(baselines)
    for variant in variants:
        variant_conditions = [
            condition
            for condition in _list_variant_cells(config, variant, scan_count)
            if variant.labels or not _is_same_as_baseline(condition, baselines, config)
        ]
        variant.check_has_runs(variant_conditions)
        conditions += variant_conditions
    return conditions


def find_baseline(condition: SweepCondition, conditions: Sequence[SweepCondition]) -> SweepCondition | None:
    """Return the run to compare with: for a variant the same cell without it, and otherwise full masks."""
    candidates = [
        SweepCondition(condition.scan_count, condition.supervision, condition.stride),
        SweepCondition(condition.scan_count, "points", condition.stride),
        SweepCondition(condition.scan_count, "masks"),
        conditions[0],
    ]
    candidates = candidates if condition.variant else candidates[2:3]
    return next((other for other in candidates if other in conditions and other != condition), None)


def _list_variant_cells(config: SweepConfig, variant: Variant, scan_count: int) -> list[SweepCondition]:
    """Unless it says otherwise, a variant runs at every stride, with one supervision and on all scans."""
    defaults = {"subsets": [], "supervisions": [variant.overrides.get("supervision", config.supervision)]}
    selection = merge_config(config, defaults | variant.overrides)
    cells = [("masks", None)] if variant.labels else list(product(selection.supervisions, selection.strides))
    return [
        SweepCondition(size, supervision, stride, variant)
        for size, (supervision, stride) in product(list_training_set_sizes(selection, scan_count), cells)
    ]


def _is_same_as_baseline(condition: SweepCondition, baselines: Sequence[SweepCondition], config: SweepConfig) -> bool:
    baseline = SweepCondition(condition.scan_count, condition.supervision, condition.stride)
    unused_group = "default" if config.network == "paper" else "paper"
    settings = [run.build_config(config).get_fingerprint_settings(unused_group) for run in (condition, baseline)]
    return baseline in baselines and settings[0] == settings[1]
