"""Settings of the nuclei models. This module imports no torch, so that a config is validated before torch loads."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from dotseg.core.settings import Settings

DETECTORS = ("dense", "mask-rcnn-light", "mask-rcnn-r50", "mask-rcnn-swin-t", "mask-rcnn-swin-s")
CropSize = Annotated[int, Field(ge=32, le=2048, multiple_of=32)]


def _validate_detector_name(name: str) -> str:
    if name not in (*DETECTORS, "none") and not name.endswith(".py"):
        raise ValueError(f"choose one of {', '.join(DETECTORS)} and none, or an MMDetection config that ends in .py")
    return name


DetectorName = Annotated[str, AfterValidator(_validate_detector_name)]


class EncoderSettings(Settings):
    """The settings common to the dense and the entropy network. Each also has an `encoder`, which is any timm model."""

    pretrained: bool = True
    encoder_weights: str | None = None  # a local file, instead of the encoder's published weights
    encoder_options: dict[str, Any] = Field(default_factory=dict)  # for timm.create_model
    frozen: bool = False
    encoder_learning_rate: PositiveFloat | None = None  # of a pretrained one; None follows `learning_rate`


class EntropySettings(EncoderSettings):
    """The `entropy` group: the Bayesian labeller."""

    objective: Literal["fvi", "cross-entropy"] = "fvi"  # the second is an ablation with no prior
    dot_radius_px: Annotated[float, Field(gt=0, le=50)] = 3.0
    encoder: str = "resnet18.tv_in1k"
    encoder_stages: Annotated[int, Field(ge=1, le=5)] = 3
    width: PositiveInt = 32  # channels of the decoder's last block
    crop_px: CropSize = 128
    batch_size: PositiveInt = 4
    steps: PositiveInt = 2000
    learning_rate: PositiveFloat = 1e-3


class TracerSettings(Settings):
    """The `tracer` group: the default labeller."""

    steps: PositiveInt = 600  # per round
    rounds: PositiveInt = 3  # the first on painted nuclei alone, the rest on traced real ones too
    batch_size: PositiveInt = 4
    learning_rate: PositiveFloat = 4e-3
    radius_px: Annotated[float, Field(ge=2, le=200)] | None = None  # of a typical nucleus; None measures it


class DenseSettings(EncoderSettings):
    """The `dense` group: the default detector. `resolve_for_device` replaces each None."""

    encoder: str | None = None
    encoder_stages: Annotated[int, Field(ge=2, le=5)] | None = None
    width: PositiveInt | None = None  # channels of the decoder's last block
    crop_px: CropSize | None = None
    batch_size: PositiveInt | None = None
    steps: PositiveInt | None = None
    learning_rate: PositiveFloat = 3e-3

    def resolve_for_device(self, device_type: str) -> "ResolvedDenseSettings":
        """Fill the unset values with the defaults for `cpu` or `cuda`."""
        defaults = _DENSE_GPU_DEFAULTS if device_type == "cuda" else ResolvedDenseSettings()
        return defaults.model_copy(update=self.model_dump(exclude_none=True))


class ResolvedDenseSettings(EncoderSettings):
    """The dense settings with every value set. The defaults are those for a CPU."""

    encoder: str = "resnet18.tv_in1k"
    encoder_stages: int = 3
    width: int = 32
    crop_px: int = 128
    batch_size: int = 4
    steps: int = 6000
    learning_rate: float = 3e-3
    # For fine-tuning on few nuclei. The head, which has the classes, keeps the full learning rate.
    rate_share: float = 1.0
    keeps_norms: bool = False  # freeze the batch norm statistics


_DENSE_GPU_DEFAULTS = ResolvedDenseSettings(
    encoder="resnet34.tv_in1k", encoder_stages=4, width=64, crop_px=192, batch_size=32, steps=3000
)


class Architecture(Settings):
    """Describes an encoder fully enough to rebuild it offline, without its weights."""

    name: str
    indices: tuple[int, ...]  # of the feature maps that are used
    options: dict[str, Any] = {}  # noqa: RUF012  (pydantic copies it)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # of RGB in [0, 1]; by default ImageNet's
    sd: tuple[float, ...] = (0.229, 0.224, 0.225)
    window_px: int | None = None  # a model of one input size sees the image in windows of this side,
    input_px: int | None = None  # each resized to that


class DenseSpec(Settings):
    """What inference needs beside the weights. It is stored as model.json."""

    plan: ResolvedDenseSettings
    classes: Sequence[str]
    scale: float  # working pixels per pixel of the training images
    architecture: Architecture | None = None  # of the encoder; None derives it from `plan`
    context: bool = False  # see `UNet`

    @property
    def encoder(self) -> Architecture:
        return self.architecture or Architecture(name=self.plan.encoder, indices=tuple(range(self.plan.encoder_stages)))


class MaskRCNNSettings(Settings):
    """The `mask_rcnn` group, which applies to any MMDetection config."""

    pretrained: bool = True
    steps: PositiveInt | None = None  # None takes the MMDetection config's
    batch_size: PositiveInt | None = None
    crop_px: CropSize | None = None
    overrides: dict[str, Any] = Field(default_factory=dict)  # dotted keys of the MMDetection config
