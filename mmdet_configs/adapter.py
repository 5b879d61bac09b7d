"""Import this before MMDetection. It supplies the compiled ops and registers what the configs name."""

from pathlib import Path
from typing import Any

from dotseg.mmdet_configs import compiled_ops

compiled_ops.install_fallback_ops()

import mmdet  # noqa: E402
from mmdet.registry import MODELS, TRANSFORMS  # noqa: E402
from mmdet.utils import register_all_modules  # noqa: E402
from mmengine import Config  # noqa: E402

from dotseg.mmdet_configs import transforms  # noqa: E402
from dotseg.mmdet_configs.backbone import TimmBackbone  # noqa: E402

register_all_modules()
MODELS.register_module(module=TimmBackbone)
for _name in ("LoadRGBImage", "LoadLabelImage", "Augment", "SplitLabelImage", "ToBGR"):
    TRANSFORMS.register_module(module=getattr(transforms, _name))

BUILTIN_CONFIG_DIRECTORY = Path(__file__).resolve().parent / "configs"
_BASE_CONFIG_DIRECTORIES = {"dotseg": BUILTIN_CONFIG_DIRECTORY, "mmdet": Path(mmdet.__file__).parent / ".mim/configs"}
_original_get_cfg_path = Config._get_cfg_path


def _resolve_base_path(base: str, config_file: str) -> Any:
    """Resolve a `dotseg::` or `mmdet::` base config. mmengine would need pkg_resources, which setuptools removed."""
    package, _, path = base.partition("::")
    if package in _BASE_CONFIG_DIRECTORIES:
        return str(_BASE_CONFIG_DIRECTORIES[package] / path), None
    return _original_get_cfg_path(base, config_file)


Config._get_cfg_path = staticmethod(_resolve_base_path)
