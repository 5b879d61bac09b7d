"""The Python API. Each function corresponds to the command of the same name."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
import tifffile

from dotseg.core.errors import DotsegError
from dotseg.core.files import PathLike, write_csv
from dotseg.datamodules.nuclei.images.files import find_images
from dotseg.datamodules.nuclei.images.plain import create_array_raster
from dotseg.datamodules.nuclei.images.raster import RGB_CHANNEL_NAMES
from dotseg.datamodules.tables import normalise_class_name
from dotseg.datamodules.volumes.sources import find_scans
from dotseg.inference.nuclei.model import NucleiModel
from dotseg.inference.nuclei.predictor import PredictionOptions
from dotseg.inference.volumes.model import VolumeModel
from dotseg.launch.annotate.audit_command import audit_results
from dotseg.launch.commands.cohorts import Selection
from dotseg.launch.commands.nuclei import predict as nuclei_predict
from dotseg.launch.commands.nuclei.audit.drawing import AuditOptions
from dotseg.launch.commands.volumes import predict as volume_predict
from dotseg.launch.config.base import load_config
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.config.volumes import VolumeConfig
from dotseg.launch.runs.loading import load_model
from dotseg.launch.runs.results import Row
from dotseg.launch.runs.stored_model import detect_model_kind
from dotseg.launch.train.nuclei import pipeline as nuclei_train
from dotseg.launch.train.nuclei.classify import classify_from_files
from dotseg.launch.train.volumes import pipeline as volume_train
from dotseg.postprocess.nuclei.verdicts import Verdict

Inputs = PathLike | Sequence[np.ndarray]
_NUCLEI_TEXT_COLUMNS = ("image", "region", "class", "flags", "status", "model", "verdict", "verdict_reason")
_VOLUME_TEXT_COLUMNS = ("scan", "name", "flags", "status", "model")


def train(
    kind: Literal["nuclei", "volume"],
    inputs: Inputs,
    dots: Inputs | None = None,
    *,
    out: PathLike,
    masks: Inputs | None = None,
    classes: Sequence[Sequence[str]] | Sequence[str] | None = None,
    coco: PathLike | None = None,
    regions: PathLike | None = None,
    groups: PathLike | None = None,
    start: PathLike | None = None,
    config: PathLike | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train a model into the run directory `out`, or resume that run.

    Args:
        inputs: A directory of images or scans. For nuclei, also a list of image arrays.
        dots: A directory of clicks or grids. For nuclei, also one (N, 2) array of x, y pixel indices per image.
        masks: Full masks to train on instead of `dots`: a directory or, for nuclei, a list of label images.
        classes: For click arrays, each click's class name per image. For volumes, the organ names.
        coco: A COCO instance file to train on instead of `dots`.
        regions: A directory with the annotated regions of each image.
        groups: A table with the columns `name` and `group`. A group is never split across training and validation.
        start: A model to fine-tune.
        config: A YAML file of settings.
        **settings: Settings that override the file's, such as `minutes=30`.

    Returns:
        The scores on the validation set.
    """
    if kind == "volume":
        scans = _to_optional_path(inputs)
        if not scans or regions or coco:
            raise DotsegError("a volume model trains from directories, and takes no regions or coco")
        names = classes if classes is None or isinstance(classes, str) else ",".join(map(str, classes))
        volume_config = load_config(VolumeConfig, _to_optional_path(config), classes=names, **settings)
        annotations = _to_optional_path(dots), _to_optional_path(masks)
        return volume_train.train_on_files(
            scans, *annotations, Path(out), volume_config, _to_optional_path(groups), _to_optional_path(start)
        )
    if kind != "nuclei":
        raise DotsegError(f"kind is {kind!r}; choose 'nuclei' or 'volume'")
    nuclei_config = load_config(NucleiConfig, _to_optional_path(config), **settings)
    with TemporaryDirectory() as temporary_directory:
        images = _to_optional_path(inputs) or _save_images(Path(temporary_directory) / "images", _to_arrays(inputs))
        if dots is not None and not _to_optional_path(dots):
            dots = _save_clicks(Path(temporary_directory) / "clicks", _to_arrays(dots), classes)
        elif classes:
            raise DotsegError("classes go with clicks that are arrays; a click file holds its own")
        if masks is not None and not _to_optional_path(masks):
            masks = _save_images(Path(temporary_directory) / "masks", _to_arrays(masks))
        files = {
            "clicks": dots,
            "masks": masks,
            "coco": coco,
            "regions": regions,
            "groups": groups,
            "pretrained_path": start,
        }
        paths = {name: _to_optional_path(value) for name, value in files.items()}
        return nuclei_train.train_on_files(images, Path(out), nuclei_config, **paths)


def classify(
    model: PathLike,
    inputs: Inputs,
    dots: Inputs,
    *,
    out: PathLike,
    classes: Sequence[Sequence[str]] | None = None,
    encoder: str | None = None,
    complete: bool = False,
    regions: PathLike | None = None,
    groups: PathLike | None = None,
    **settings: Any,
) -> dict[str, Verdict]:
    """Fit classes for a nuclei model to a few labelled nuclei, and write the new model as the run directory `out`.

    `inputs`, `dots`, `classes`, `regions`, `groups` and `settings` are as for `train`.

    Args:
        model: A run directory, a model file or "starter".
        encoder: A timm or Hugging Face model whose features are added to the detector's.
        complete: Whether every nucleus is clicked, so that slides can be held out to validate the counts.

    Returns:
        By class, the verdict's `label` and `reason`.
    """
    config = load_config(NucleiConfig, None, **{"classifier": {"encoder": encoder}} | settings)
    with TemporaryDirectory() as temporary_directory:
        images = _to_optional_path(inputs) or _save_images(Path(temporary_directory) / "images", _to_arrays(inputs))
        clicks = _to_optional_path(dots) or _save_clicks(
            Path(temporary_directory) / "clicks", _to_arrays(dots), classes
        )
        files = {"regions": _to_optional_path(regions), "groups": _to_optional_path(groups)}
        return classify_from_files(Path(model), images, clicks, Path(out), config, is_complete=complete, **files)


def load(run: PathLike) -> NucleiModel | VolumeModel:
    """Load a run directory, a model file or "starter". The model's `predict` takes a path or an array."""
    return load_model(Path(run))


def predict(
    run: PathLike,
    *inputs: PathLike,
    out: PathLike,
    overwrite: bool = False,
    um_per_px: float | None = None,
    default_um_per_px: float | None = None,
    rois: bool = False,
    channel: str | int | None = None,
    regions: PathLike | None = None,
    dab_threshold: float | None = None,
    keep_artefacts: bool = False,
    exclude: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
) -> list[dict[str, Any]]:
    """Write the results of files, or directories of them, into `out`, skipping those that are finished.

    The options from `um_per_px` to `keep_artefacts` apply to nuclei only.

    Args:
        run: A run directory, a model file or "starter".
        overwrite: Whether to replace corrected results, and those of another model or other options. Files that you
            made or changed are moved to `out/replaced/`.
        um_per_px: The pixel size of all images. It overrides their metadata.
        default_um_per_px: The pixel size of the images that state none.
        rois: Whether to write ImageJ ROIs too.
        channel: The name or 1-based number of the nuclear channel.
        regions: A directory with the regions to count in, by image name.
        dab_threshold: The mean DAB optical density from which a nucleus is positive.
        keep_artefacts: Whether to count in pen, folds, blood and blur too.
        exclude: The names of inputs to leave out of the tables, in this and later calls.
        include: The names of excluded inputs to take back.

    Returns:
        The rows of summary.csv or volumes.csv, with numeric cells as numbers, and None for an empty one.

    Raises:
        DotsegError: On a conflict with existing results, or after the other inputs are finished if one fails.
    """
    model_path = Path(run)
    output_directory = Path(out)
    paths = list(map(Path, inputs))
    selection = Selection(*([names] if isinstance(names, str) else names for names in (exclude, include)))
    if detect_model_kind(model_path) == "nuclei":
        regions_path = _to_optional_path(regions)
        images = find_images(paths, excluded_directories=(output_directory, regions_path))
        channel_name = None if channel is None else str(channel)
        options = PredictionOptions(um_per_px, channel_name, dab_threshold, default_um_per_px, keep_artefacts)
        rows = nuclei_predict.predict_images(
            model_path, images, output_directory, overwrite, None, options, rois, regions_path, selection
        )
        return [_parse_row_values(row, _NUCLEI_TEXT_COLUMNS) for row in rows]
    if um_per_px or default_um_per_px or rois or channel or regions or dab_threshold or keep_artefacts:
        raise DotsegError(f"{run}: is a volume model, which takes none of the options from um_per_px to keep_artefacts")
    scans = find_scans(paths, excluded_directories=(output_directory,))
    rows = volume_predict.predict_scans(model_path, scans, output_directory, overwrite, selection=selection)
    return [_parse_row_values(row, _VOLUME_TEXT_COLUMNS) for row in rows]


def audit(
    results: PathLike,
    *,
    tiles: int | None = None,
    seed: int | None = None,
    classes: Sequence[str] = (),
    truth: PathLike | None = None,
    port: int | None = None,
) -> list[dict[str, Any]]:
    """Audit nuclei counts on a random sample of tiles. Without `truth`, it serves the page until it is interrupted.

    Args:
        results: The directory that `predict` wrote. Its stored audit is resumed.
        tiles: How many tiles to audit in all. The default is 80.
        classes: The classes to count. The default is the model's.
        truth: Click files that answer instead of an annotator, for simulation.

    Returns:
        The rows of audit.csv, with None for an empty numeric cell. Those whose `image` is "" are of all images.
    """
    names = classes.split(",") if isinstance(classes, str) else classes
    options = AuditOptions(tiles, seed, [normalise_class_name(name, Path("classes")) for name in names])
    estimates = audit_results(Path(results), options, _to_optional_path(truth), port, print)
    return estimates.compute_rows() if estimates else []


def _parse_row_values(row: Row, text_columns: Sequence[str]) -> dict[str, Any]:
    return {name: cell if name in text_columns else json.loads(cell or "null") for name, cell in row.items()}


def _to_optional_path(value: Inputs | None) -> Path | None:
    return Path(value) if isinstance(value, str | os.PathLike) else None


def _to_arrays(value: Inputs) -> list[np.ndarray]:
    return [np.asarray(array) for array in value]  # type: ignore[union-attr]


def _save_images(directory: Path, images: Sequence[np.ndarray]) -> Path:
    directory.mkdir()
    for index, image in enumerate(images):
        raster = create_array_raster(image)
        pixels = raster.read(np.s_[:, :], 0, range(len(raster.channels)))
        path = directory / f"{index:05d}.tif"
        if raster.channels == RGB_CHANNEL_NAMES:
            tifffile.imwrite(path, pixels, photometric="rgb")
        else:
            planes = np.moveaxis(pixels, 2, 0).squeeze()
            tifffile.imwrite(path, planes, photometric="minisblack", metadata={"axes": "CYX"[-planes.ndim :]})
    return directory


def _save_clicks(directory: Path, clicks: Sequence[np.ndarray], classes: Sequence[Sequence[str]] | None) -> Path:
    names = classes or [[""] * len(points_xy) for points_xy in clicks]
    if list(map(len, names)) != list(map(len, clicks)) or any(xy.size and xy.shape[1:] != (2,) for xy in clicks):
        raise DotsegError("each image's clicks should have the shape (N, 2), and N classes if there are any")
    for index, (points_xy, image_classes) in enumerate(zip(clicks, names, strict=True)):
        rows = ((*xy, name) for xy, name in zip(points_xy.tolist(), image_classes, strict=True))
        write_csv(directory / f"{index:05d}.csv", ("x", "y", "class"), rows)
    return directory
