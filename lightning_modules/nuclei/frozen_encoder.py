"""A pretrained timm or Hugging Face model as a source of features for classifying nuclei."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dotseg.core.errors import DotsegError, wrap_library_errors
from dotseg.lightning_modules.nuclei.encoders import build_initial_encoder
from dotseg.lightning_modules.nuclei.settings import EncoderSettings
from dotseg.postprocess.nuclei.class_features import pool_feature_map

_WINDOW_PX = 224
_MARGIN_PX = 24  # the least context around a nucleus's centre
_CORE_PX = _WINDOW_PX - 2 * _MARGIN_PX
_BATCH_SIZE = 16


class _Backbone(NamedTuple):
    compute_maps: Callable[[Tensor], Sequence[Tensor]]  # from normalised (B, 3, S, S) to (B, C, h, w) maps
    mean: Sequence[float]  # of RGB in [0, 1]
    sd: Sequence[float]


class FrozenEncoder:
    """Runs a model on windows of an image, and pools its last two feature maps at the nuclei.

    Args:
        name: A timm model, also as `timm/NAME`, `hf-hub:` or `local-dir:`; or a Transformers model as `OWNER/NAME`.
    """

    def __init__(self, name: str, device_type: str) -> None:
        self.device_type = device_type
        name = name.removeprefix("timm/")
        load_backbone = _load_transformers_model if "/" in name and ":" not in name else _load_timm_model
        with wrap_library_errors(f"the encoder {name}"):
            self.backbone = load_backbone(name, device_type)
            self(np.zeros((1, 1, 3), np.uint8), np.zeros((1, 2)))  # fails here if it is no image encoder

    @torch.inference_mode()
    def __call__(self, image: np.ndarray, centres_xy: np.ndarray) -> np.ndarray:
        """Return (N, C) float32 features of an (H, W, 3) uint8 image at N >= 1 points."""
        padded = np.pad(image, [(_MARGIN_PX, _WINDOW_PX)] * 2 + [(0, 0)], mode="symmetric")
        corners_xy, window_indices = np.unique(centres_xy.clip(0) // _CORE_PX * _CORE_PX, axis=0, return_inverse=True)
        local_xy = centres_xy - corners_xy[window_indices] + _MARGIN_PX
        windows = [padded[y : y + _WINDOW_PX, x : x + _WINDOW_PX] for x, y in corners_xy.astype(int).tolist()]
        mean, sd = torch.tensor([self.backbone.mean, self.backbone.sd], device=self.device_type)
        features = []
        for start in range(0, len(windows), _BATCH_SIZE):
            batch = torch.tensor(np.array(windows[start : start + _BATCH_SIZE]), device=self.device_type)
            maps = self.backbone.compute_maps(((batch / 255 - mean) / sd).permute(0, 3, 1, 2))[-2:]
            for index, window_maps in enumerate(zip(*maps, strict=True), start):
                points_xy = local_xy[window_indices == index]
                features.append(torch.cat([pool_feature_map(level, _WINDOW_PX, points_xy) for level in window_maps], 1))
        return torch.cat(features).float().cpu().numpy()[window_indices.argsort(kind="stable").argsort()]


def _load_timm_model(name: str, device_type: str) -> _Backbone:
    encoder = build_initial_encoder(EncoderSettings(), name, 4, _WINDOW_PX)
    if getattr(encoder.network, "joined", None):  # the U-Net's projection of a ViT's maps, which is untrained
        encoder.network.joined = torch.nn.Identity()
    return _Backbone(encoder.network.to(device_type).eval(), encoder.architecture.mean, encoder.architecture.sd)


def _load_transformers_model(name: str, device_type: str) -> _Backbone:
    if not find_spec("transformers"):
        raise DotsegError(
            f"the encoder {name} needs the transformers package: pip install 'dotseg[transformers]'; "
            f"if it is a timm model, name it hf-hub:{name}"
        )
    from transformers import AutoImageProcessor, AutoModel

    # The name may come from an untrusted model file, so nothing in the repository may select code to run.
    options = {"trust_remote_code": False, "use_safetensors": True, "attn_implementation": "eager"}
    model = AutoModel.from_pretrained(name, dtype=torch.float32, use_kernels=False, **options).to(device_type).eval()
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)

    def compute_maps(images: Tensor) -> list[Tensor]:
        states = model(pixel_values=images).last_hidden_state
        if states.ndim == 4:
            return [states]
        side = int(states.shape[1] ** 0.5)  # the class and register tokens precede a square of patches
        return [states[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)]

    return _Backbone(compute_maps, processor.image_mean, processor.image_std)
