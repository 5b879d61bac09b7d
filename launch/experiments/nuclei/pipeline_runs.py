"""The runs of `make pannuke-pipeline`: one per source of labels, and one per detector on each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dotseg.core.errors import DotsegError
from dotseg.core.plugins import is_import_path
from dotseg.launch.config.base import extract_run_config, merge_config
from dotseg.launch.config.nuclei import BASELINE_OBJECTIVE, NucleiConfig, StudyConfig, get_detector_short_name
from dotseg.launch.experiments.variants import Variant

# By run name: the title, the labeller and the entropy objective.
_LABEL_SOURCES = {
    "masks": ("masks", None, BASELINE_OBJECTIVE),
    "entropy": ("entropy", "entropy", BASELINE_OBJECTIVE),
    "entropy-plain": ("entropy (cross-entropy)", "entropy", "cross-entropy"),
    "tracer": ("tracer", "tracer", BASELINE_OBJECTIVE),
}
_KEYS_BY_LABELLER = {"entropy": ("entropy", "instancing", "minutes"), "tracer": ("tracer", "minutes")}
_NON_DETECTOR_KEYS = ("labeller", "entropy", "instancing", "tracer", "detector", "compared_detectors")


@dataclass(frozen=True)
class LabelRun:
    """A run that writes training labels.

    Attributes:
        source: The title of its kind of labels, without the variant.
        uses_clicks: False for true masks and for outside labels.
        variant: The variant that changes these labels, if any.
    """

    baseline_name: str
    source: str
    config: NucleiConfig
    uses_clicks: bool
    variant: Variant | None = None

    @property
    def name(self) -> str:
        """The name of its run directory."""
        return self.variant.format_run_name(self.baseline_name) if self.variant else self.baseline_name

    @property
    def title(self) -> str:
        """Its name in the tables."""
        return self.variant.format_title(self.source) if self.variant else self.source

    @property
    def outside_labels(self) -> Path | None:
        """The label images or the COCO file that replace a labeller."""
        return self.variant.labels if self.variant else None


@dataclass(frozen=True)
class DetectorRun:
    """A row of the tables.

    Attributes:
        baseline: The row from which its difference is reported.
    """

    labels: LabelRun
    config: NucleiConfig
    baseline: "DetectorRun | None"
    variant: Variant | None = None

    @property
    def detector_name(self) -> str:
        """The detector's name in the tables."""
        return get_detector_short_name(self.config.detector)

    @property
    def name(self) -> str:
        """The name of its run directory."""
        name = f"{self.labels.baseline_name}-{self.detector_name}"
        return self.variant.format_run_name(name) if self.variant else name

    @property
    def title(self) -> str:
        """The name of its labels and its variant in the tables."""
        return self.variant.format_title(self.labels.source) if self.variant else self.labels.source


def list_baseline_runs(config: StudyConfig, validates_mmdet: bool) -> list[DetectorRun]:
    """List each compared detector on each built-in source of labels, with both entropy objectives.

    Args:
        validates_mmdet: Whether MMDetection detectors have a validation set, as the dense one does.
    """
    if is_import_path(config.labeller):
        raise DotsegError(f"labeller is {config.labeller} in --config; to add its rows, name it in a --variant")
    runs = []
    mask_runs: dict[str, DetectorRun] = {}
    for name, (title, labeller, objective) in _LABEL_SOURCES.items():
        # The objective is always set, so that the user's choice invalidates no other source's runs.
        overrides = {"labeller": labeller or config.labeller, "detector": "none", "entropy": {"objective": objective}}
        labels = LabelRun(name, title, extract_run_config(NucleiConfig, config, overrides), uses_clicks=bool(labeller))
        for detector in config.compared_detectors:
            detector_config = _build_detector_config(labels.config, detector, {}, validates_mmdet)
            runs.append(DetectorRun(labels, detector_config, mask_runs.get(detector)))
            mask_runs.setdefault(detector, runs[-1])
    return runs


def list_variant_runs(
    variant: Variant, baseline_runs: Sequence[DetectorRun], validates_mmdet: bool
) -> list[DetectorRun]:
    """List the rows that `variant` changes or adds. Labels that it does not change keep the baseline's run."""
    baseline_detectors = list(dict.fromkeys(run.config.detector for run in baseline_runs))
    detectors = variant.overrides.get("compared_detectors", baseline_detectors)
    if "detector" in variant.overrides:
        detectors = [variant.overrides["detector"]]
    if "none" in detectors:
        raise DotsegError(f"{variant.config_path}: the detector is none, but a row needs one")
    runs = []
    for baseline_labels, labels in _pair_label_runs(variant, baseline_runs):
        baselines = {run.config.detector: run for run in baseline_runs if run.labels == baseline_labels}
        for detector in detectors:
            unused_keys = ("mask_rcnn",) if detector == "dense" else ("dense", "loss")
            overrides = variant.select_overrides((*_NON_DETECTOR_KEYS, *unused_keys))
            config = _build_detector_config(labels.config, detector, overrides, validates_mmdet)
            baseline = baselines.get(detector, baselines[baseline_detectors[0]])
            if labels.variant or config != baseline.config:
                runs.append(DetectorRun(labels, config, baseline, variant))
    variant.check_has_runs(runs)
    return runs


def _pair_label_runs(variant: Variant, baseline_runs: Sequence[DetectorRun]) -> Iterator[tuple[LabelRun, LabelRun]]:
    """Yield each baseline's labels with the variant's. New kinds of labels are compared with the tracer's."""
    baselines = {run.labels.name: run.labels for run in baseline_runs}
    labeller = variant.overrides.get("labeller")
    if variant.labels or is_import_path(labeller):
        source = "outside" if variant.labels else "custom"
        config = merge_config(baselines["tracer"].config, {"labeller": labeller or "tracer"})
        yield baselines["tracer"], LabelRun(source, source, config, uses_clicks=not variant.labels, variant=variant)
        return
    for baseline in baselines.values():
        baseline_labeller = baseline.config.labeller if baseline.uses_clicks else ""
        if labeller in (None, baseline_labeller):
            keys = _KEYS_BY_LABELLER.get(baseline_labeller, ())
            config = merge_config(
                baseline.config, {key: variant.overrides[key] for key in keys if key in variant.overrides}
            )
            yield baseline, baseline if config == baseline.config else replace(baseline, config=config, variant=variant)


def _build_detector_config(
    label_config: NucleiConfig, detector: str, overrides: dict[str, Any], validates_mmdet: bool
) -> NucleiConfig:
    protocol: dict[str, Any] = {"detector": detector}
    if detector != "dense":
        protocol |= {"merge_classes": True, "loss": None}  # the paper's detectors have one class
        protocol |= {} if validates_mmdet else {"validation_share": 0}
    return merge_config(label_config, protocol | overrides)
