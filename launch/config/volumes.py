"""The config of a volume run, and of the stride sweep."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from dotseg.core.plugins import OptionalImportPath
from dotseg.launch.config.base import ExperimentConfig, RunConfig
from dotseg.lightning_modules.volumes.settings import DefaultNetworkSettings, PaperNetworkSettings

KIND = "volume"
Supervision = Literal["points", "filled", "fixed-padding", "random-padding"]
_SWEEP_SUPERVISIONS: tuple[Supervision, ...] = ("fixed-padding", "random-padding", "points", "filled")


class VolumeConfig(RunConfig):
    """The settings of `dotseg volume train`."""

    network: Literal["default", "paper"] = "default"
    supervision: Supervision = "points"  # of grids; full masks need none
    architecture: OptionalImportPath = None  # a user's network, instead of the U-Net that `network` selects
    loss: OptionalImportPath = None  # a user's function, instead of Dice and cross-entropy
    merge_labels: bool = False
    modality: Literal["auto", "ct", "mri"] = "auto"
    classes: str | None = None  # names, as in `liver,spleen` or `6=liver`; None reads them from the annotations
    validation_share: Annotated[float, Field(ge=0, le=0.5)] | None = None  # a fraction; at most 30 scans
    folds: Annotated[int, Field(ge=2, le=20)] | None = None  # cross-validation, instead of one validation set
    default: DefaultNetworkSettings = DefaultNetworkSettings()
    paper: PaperNetworkSettings = PaperNetworkSettings()

    @property
    def may_load_private_weights(self) -> bool:
        """Whether a user's code builds the network."""
        return self.architecture is not None


class SweepConfig(VolumeConfig, ExperimentConfig):
    """The settings of `dotseg pancreas-stride-sweep`."""

    strides: Annotated[list[PositiveInt], Field(min_length=1)] = [3, 5, 7, 9, 11, 13, 15, 17, 19, 21]  # noqa: RUF012
    stride_factor: PositiveInt = 1  # scan pixels per unit of `strides`
    supervisions: Annotated[list[Supervision], Field(min_length=1)] = list(_SWEEP_SUPERVISIONS)  # noqa: RUF012
    subsets: list[PositiveInt] = [100]  # sizes of further, smaller training sets  # noqa: RUF012

    def get_seed_independent_settings(self) -> dict[str, Any]:
        """Omit the settings that only select table cells, so that a cell added later uses the same seeds."""
        settings = super().get_seed_independent_settings()
        for key in ("strides", "supervisions", "subsets"):
            del settings[key]
        return settings
