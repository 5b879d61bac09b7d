"""dotseg: train medical segmentation models from dots instead of outlines.

This module defines the public API. Each name is imported on first access, so that a command loads only what it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from dotseg.core.errors import DotsegError as DotsegError
    from dotseg.core.nuclei.predictions import FoundNuclei as FoundNuclei
    from dotseg.datamodules.nuclei.dataset import open_images as open_images
    from dotseg.datamodules.nuclei.modules.dense import DenseDataModule as DenseDataModule
    from dotseg.datamodules.nuclei.modules.entropy import EntropyDataModule as EntropyDataModule
    from dotseg.datamodules.nuclei.modules.mmdet import MMDetDataModule as MMDetDataModule
    from dotseg.datamodules.nuclei.modules.tracer import TracerDataModule as TracerDataModule
    from dotseg.datamodules.volumes.dataset import open_scans as open_scans
    from dotseg.datamodules.volumes.module import VolumeDataModule as VolumeDataModule
    from dotseg.inference.nuclei.model import NucleiModel as NucleiModel
    from dotseg.inference.volumes.model import VolumeModel as VolumeModel
    from dotseg.launch.api import audit as audit
    from dotseg.launch.api import classify as classify
    from dotseg.launch.api import load as load
    from dotseg.launch.api import predict as predict
    from dotseg.launch.api import train as train
    from dotseg.launch.commands.nuclei.study.summarize import summarize as summarize
    from dotseg.lightning_modules.nuclei.dense_module import DenseModule as DenseModule
    from dotseg.lightning_modules.nuclei.entropy import EntropyModule as EntropyModule
    from dotseg.lightning_modules.nuclei.mmdet_module import MMDetModule as MMDetModule
    from dotseg.lightning_modules.nuclei.tracer import TracerModule as TracerModule
    from dotseg.lightning_modules.volumes.segmenters import DefaultSegmenter as DefaultSegmenter
    from dotseg.lightning_modules.volumes.segmenters import PaperSegmenter as PaperSegmenter

_MODULES = {
    "DotsegError": "core.errors",
    "audit": "launch.api",
    "classify": "launch.api",
    "load": "launch.api",
    "predict": "launch.api",
    "train": "launch.api",
    "summarize": "launch.commands.nuclei.study.summarize",
    "FoundNuclei": "core.nuclei.predictions",
    "NucleiModel": "inference.nuclei.model",
    "VolumeModel": "inference.volumes.model",
    "open_images": "datamodules.nuclei.dataset",
    "open_scans": "datamodules.volumes.dataset",
    "DenseDataModule": "datamodules.nuclei.modules.dense",
    "EntropyDataModule": "datamodules.nuclei.modules.entropy",
    "MMDetDataModule": "datamodules.nuclei.modules.mmdet",
    "TracerDataModule": "datamodules.nuclei.modules.tracer",
    "VolumeDataModule": "datamodules.volumes.module",
    "DenseModule": "lightning_modules.nuclei.dense_module",
    "EntropyModule": "lightning_modules.nuclei.entropy",
    "MMDetModule": "lightning_modules.nuclei.mmdet_module",
    "TracerModule": "lightning_modules.nuclei.tracer",
    "DefaultSegmenter": "lightning_modules.volumes.segmenters",
    "PaperSegmenter": "lightning_modules.volumes.segmenters",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dotseg' has no attribute '{name}'")
    return getattr(import_module(f"dotseg.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return ["__version__", *_MODULES]
