"""timm models by name, `hf-hub:` or `local-dir:`, and as MMDetection backbones."""

import difflib
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import timm
from timm.models import PretrainedCfg, load_model_config_from_hf, parse_model_name
from timm.models._hub import load_model_config_from_path
from torch import Tensor, nn

from dotseg.core.errors import DotsegError, wrap_read_errors


def get_timm_model_info(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return a timm model's architecture name, its constructor options, and its pretrained config.

    Raises:
        DotsegError: If timm has no such model or weights, or the hub cannot be reached.
    """
    source, identifier = parse_model_name(name)
    if source:
        with _wrap_download_errors(f"the description of {name}"):
            load = load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
            pretrained_config, family, options = load(identifier)
        return family, options, PretrainedCfg().to_dict() | pretrained_config
    if not timm.is_model(name):
        similar_names = difflib.get_close_matches(name.partition(".")[0], timm.list_models())
        raise DotsegError(
            f"timm has no model named '{name}'" + (f"; it has {', '.join(similar_names)}" if similar_names else "")
        )
    family, _, tag = name.partition(".")
    tags = [known.partition(".")[2] for known in timm.list_models(f"{family}.*", pretrained=True)]
    if tag and not timm.is_model_pretrained(name) and tag not in tags and not name.endswith(".untrained"):
        raise DotsegError(f"timm has no weights named '{name}'; for {family} it has: {', '.join(tags) or 'none'}")
    return name, {}, (timm.get_pretrained_cfg(name) or PretrainedCfg()).to_dict()


def create_timm_encoder(
    name: str, out_indices: Sequence[int], pretrained: bool, weights_path: Path | None = None, **options: Any
) -> Any:
    """Create a timm model that returns the feature maps at `out_indices`.

    Args:
        weights_path: A local file to load instead of the published weights.
        options: Further arguments of `timm.create_model`.
    """
    get_timm_model_info(name)
    create = partial(timm.create_model, name, features_only=True, out_indices=tuple(out_indices), **options)
    if weights_path:
        with wrap_read_errors(weights_path, f"weights of {name}"):
            weights_path.stat()
            return create(pretrained=True, pretrained_cfg_overlay={"file": str(weights_path), "custom_load": False})
    if not pretrained:
        return create(pretrained=False)
    with _wrap_download_errors(f"the pretrained weights of {name}"):
        return create(pretrained=True)


@contextmanager
def _wrap_download_errors(description: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client's exceptions share no base
        raise DotsegError(
            f"cannot get {description} ({type(error).__name__}: {textwrap.shorten(str(error), 150)}). "
            "Without a network, copy them into the Hugging Face cache; for a gated model, run `hf auth login`; "
            "to start from random weights, set `pretrained: false` in the config"
        ) from error


class TimmBackbone(nn.Module):
    """A timm model as an MMDetection backbone.

    Args:
        norm_eval: Freezes the pretrained batch norm statistics, for batches too small to estimate them.
        options: Further arguments of `timm.create_model`.
    """

    def __init__(
        self,
        model_name: str,
        out_indices: Sequence[int],
        pretrained: bool = True,
        norm_eval: bool = False,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.encoder = create_timm_encoder(model_name, out_indices, pretrained, **(options or {}))
        self.norm_eval = norm_eval and pretrained
        # Swin's stages end channels-last and without a norm, which detectors add.
        self.is_channels_last = getattr(self.encoder, "output_fmt", "NCHW") == "NHWC"
        widths = self.encoder.feature_info.channels() if self.is_channels_last else []
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in widths)
        self.train()  # Lightning does not set the mode itself

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Map (B, 3, H, W) normalised images to one (B, C, h, w) map per output index."""
        features = self.encoder(images)
        if self.is_channels_last:
            features = [norm(x).permute(0, 3, 1, 2) for norm, x in zip(self.norms, features, strict=True)]
        return tuple(features)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. With `norm_eval`, batch norms stay in eval mode."""
        super().train(mode)
        for module in self.modules():
            if self.norm_eval and isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self
