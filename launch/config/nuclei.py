"""The configs of a nuclei run, of the starter's training, and of the PanNuke experiments."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from dotseg.core.nuclei.instances import DEFAULT_CLASS
from dotseg.core.plugins import OptionalImportPath, accept_import_path
from dotseg.core.settings import UnitInterval
from dotseg.launch.config.base import ExperimentConfig, RunConfig
from dotseg.lightning_modules.nuclei.classifier_settings import ClassifierSettings
from dotseg.lightning_modules.nuclei.settings import (
    DenseSettings,
    DetectorName,
    EntropySettings,
    MaskRCNNSettings,
    TracerSettings,
)
from dotseg.postprocess.nuclei.instancing import InstancingSettings

KIND = "nuclei"
BASELINE_OBJECTIVE = EntropySettings().objective
_KEYS_AFTER_0_2 = ("default_um_per_px", "unclicked", "select_model", "classifier")


class NucleiConfig(RunConfig):
    """The settings of `dotseg nuclei train`."""

    labeller: Annotated[str, accept_import_path("tracer", "entropy")] = "tracer"
    detector: DetectorName = "dense"  # none stops after the COCO file of pseudo-labels
    loss: OptionalImportPath = None  # a user's function, instead of the dense detector's centre loss
    starter: bool = True  # fine-tune the packaged model, unless another is given
    select_model: bool = True  # keep the starting model unless fine-tuning improves it
    um_per_px: PositiveFloat | None = None  # of the training images; None reads their metadata
    default_um_per_px: PositiveFloat | None = None  # of the training images whose metadata has no pixel size
    channel: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None  # None selects the nuclear stain
    check_clicks: bool = True  # reject clicks that miss the nuclei, and look for tissue without clicks
    unclicked: Literal["auto", "ignore", "background"] = "auto"  # how the loss treats nuclei far from any click
    merge_classes: bool = False  # for the detector; the COCO file keeps the classes
    validation_share: Annotated[float, Field(ge=0, le=0.3)] = 0.1  # the fraction of images in the validation set
    min_score: UnitInterval | None = None  # the detection threshold; None selects it on the validation set
    tracer: TracerSettings = TracerSettings()
    dense: DenseSettings = DenseSettings()
    classifier: ClassifierSettings = ClassifierSettings()
    entropy: EntropySettings = EntropySettings()
    instancing: InstancingSettings = InstancingSettings()
    mask_rcnn: MaskRCNNSettings = MaskRCNNSettings()

    @property
    def may_load_private_weights(self) -> bool:
        """Whether a setting names, or can name, a weights file or a hub repository."""
        has_custom_encoder = bool(self.classifier.encoder) or any(
            settings.encoder_weights or settings.encoder_options or ":" in (settings.encoder or "")
            for settings in (self.dense, self.entropy)
        )
        has_non_numeric_override = not all(map(_is_numeric, self.mask_rcnn.overrides.values()))
        return has_custom_encoder or has_non_numeric_override or self.detector.endswith(".py")

    def get_fingerprint_settings(self, *excluded_keys: str) -> dict[str, Any]:
        """Also omit the settings that version 0.2 lacks while they have their defaults, to keep its fingerprints."""
        default_keys = [key for key in _KEYS_AFTER_0_2 if getattr(self, key) == type(self).model_fields[key].default]
        return super().get_fingerprint_settings(*excluded_keys, *default_keys)

    def get_detector_classes(self, annotated_classes: list[str]) -> list[str]:
        """Return the class names that the model predicts."""
        return [DEFAULT_CLASS] if self.merge_classes else annotated_classes

    def has_classifier(self, classes: Sequence[str]) -> bool:
        """Return whether a classifier on frozen features, not the detector's class head, assigns `classes`."""
        return self.detector == "dense" and self.classifier.enabled and len(classes) > 1

    def get_label_source(self, annotation_kind: str) -> str:
        """Return `masks` or the labeller's name, for an `annotation_kind` of `masks` or `clicks`."""
        return "masks" if annotation_kind == "masks" else self.labeller


class StarterConfig(RunConfig):
    """The settings of `dotseg starter`."""

    tracer_steps: PositiveInt = 3000
    detector_steps: PositiveInt = 12_000


class StudyConfig(NucleiConfig, ExperimentConfig):
    """The settings of `dotseg pannuke-pipeline` and `dotseg pannuke-ablations`."""

    starter: Literal[False] = False  # it was trained on masks, which would confound a comparison of clicks and masks
    classifier: ClassifierSettings = ClassifierSettings(enabled=False)  # every detector uses its class head
    compared_detectors: list[DetectorName] = ["mask-rcnn-r50", "mask-rcnn-swin-s", "mask-rcnn-swin-t", "dense"]  # noqa: RUF012

    @field_validator("compared_detectors")
    @classmethod
    def _check_unique_names(cls, detectors: list[str]) -> list[str]:
        if len(set(map(get_detector_short_name, detectors))) < len(detectors):
            raise ValueError("each needs a name of its own, and a config file is named by its stem")
        return detectors

    @property
    def may_load_private_weights(self) -> bool:
        """Whether a setting or a compared detector's config can name a weights file or a hub repository."""
        return super().may_load_private_weights or any(name.endswith(".py") for name in self.compared_detectors)

    def get_seed_independent_settings(self) -> dict[str, Any]:
        """Omit the settings that only select table rows, so that a row added later uses the same seeds."""
        settings = super().get_seed_independent_settings()
        del settings["compared_detectors"]
        settings["entropy"]["objective"] = BASELINE_OBJECTIVE
        return settings


def _is_numeric(value: object) -> bool:
    """Return whether `value` is a number or a list of numbers."""
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, int | float)


def get_detector_short_name(detector: str) -> str:
    """Return the name for run directories and tables: a built-in detector's name, or a config file's stem."""
    return Path(detector).stem
