"""A config's data pipelines, with dotseg's crops instead of the transforms that load files."""

from typing import Any

TransformConfig = dict[str, Any]


def get_innermost_dataset(loader: dict[str, Any]) -> dict[str, Any]:
    """Return a loader's data set config, unwrapping RepeatDataset and similar wrappers."""
    dataset = loader["dataset"]
    return get_innermost_dataset(dataset) if "dataset" in dataset else dataset


def find_crop_transform(config: dict[str, Any]) -> TransformConfig | None:
    """Return dotseg's `Augment` transform, which a config has if it inherits from a built-in one."""
    return next((step for step in _collect_transforms(config["train_dataloader"]) if "crop_px" in step), None)


def get_training_transforms(config: dict[str, Any]) -> list[TransformConfig]:
    """Return the transforms for an RGB `img` with a `label_image`. A stock pipeline gets each crop as an image."""
    steps = _collect_transforms(config["train_dataloader"])
    if find_crop_transform(config):
        return _remove_load_transforms(steps)
    crop = [{"type": "Augment", "crop_px": config["dotseg"]["crop_px"]}, {"type": "SplitLabelImage"}]
    return [*crop, *_remove_load_transforms(steps)]


def get_prediction_transforms(config: dict[str, Any]) -> list[TransformConfig]:
    """Return the test pipeline's transforms, without those that load files."""
    loader = config.get("test_dataloader") or config.get("val_dataloader")
    if not loader:
        raise ValueError("it has no test_dataloader, whose pipeline prediction needs")
    return _remove_load_transforms(_collect_transforms(loader))


def _collect_transforms(loader: dict[str, Any]) -> list[TransformConfig]:
    dataset = loader["dataset"]
    return [*(_collect_transforms(dataset) if "dataset" in dataset else ()), *dataset.get("pipeline", ())]


def _remove_load_transforms(transforms: list[TransformConfig]) -> list[TransformConfig]:
    kinds = [step["type"].rpartition(".")[2] for step in transforms]
    bgr_conversion = [{"type": "ToBGR"}] if "LoadImageFromFile" in kinds else []
    return bgr_conversion + [step for step, kind in zip(transforms, kinds, strict=True) if not kind.startswith("Load")]
