"""PanNuke (Gamper et al., 2019, 2020; CC BY-NC-SA 4.0): download, conversion and splits."""

import io
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.files import write_csv, write_json
from dotseg.core.nuclei.instances import Instance, build_label_image, extract_instances
from dotseg.datamodules.download import ProgressCallback
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.directory import match_images_with_labels
from dotseg.datamodules.splits import split_80_20

URL = "https://warwick.ac.uk/fac/cross_fac/tia/data/pannuke/fold_{}.zip"
CHECKSUMS = {
    1: "sha256:6e19ad380300e8ce9480f9ab6a14cc91fa4b6a511609b40e3d70bdf9c881ed0b",
    2: "sha256:5bc540cc509f64b5f5a274d6e5a245527dbd3e6d3155d43555115c5d54709b07",
    3: "sha256:c14d372981c42f611ebc80afad01702b89cad8c1b3089daa31931cf5a4b1a39d",
}
ARCHIVE_GB = 0.7  # approximately, per fold
CONVERTED_GB = 0.5
# The training fold and the test fold. An official split's remaining fold is for validation, and is not used.
SPLITS = {"paper": (1, 1), "official-1": (1, 3), "official-2": (2, 3), "official-3": (3, 1)}
# One class per mask channel. The sixth channel is background, and is not always consistent with the others.
CLASSES = ("neoplastic", "inflammatory", "connective", "dead", "epithelial")
_TISSUES_FILE = "tissues.json"


def find_fold(directory: Path, fold: int) -> Path | None:
    """Return the fold's zip file or unpacked directory in `directory`, or None if it has neither."""
    candidates = (
        directory / f"fold_{fold}.zip",
        directory / f"Fold {fold}",
        directory / f"fold_{fold}" / f"Fold {fold}",
    )
    return next((path for path in candidates if path.exists()), None)


def convert_fold(
    source: Path, fold: int, output_directory: Path, report_progress: ProgressCallback = lambda fraction: None
) -> list[Path]:
    """Convert a fold to `images/`, `labels/` and `tissues.json`, and return the paths of the files written.

    The fold's arrays take 12 GB, so patches are read one at a time.

    Args:
        source: The fold's zip file or unpacked directory.
    """
    for name in ("images", "labels"):
        (output_directory / name).mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with wrap_read_errors(source, f"PanNuke fold {fold}"):
            root: Path | zipfile.Path = source
            if not source.is_dir():
                root = zipfile.Path(stack.enter_context(zipfile.ZipFile(source)), f"Fold {fold}/")
            image_file = stack.enter_context((root / f"images/fold{fold}/images.npy").open("rb"))
            mask_file = stack.enter_context((root / f"masks/fold{fold}/masks.npy").open("rb"))
            image_count, images = _read_patches(image_file, source, channel_count=3)
            mask_count, masks = _read_patches(mask_file, source, channel_count=6)
            tissues = np.load(io.BytesIO((root / f"images/fold{fold}/types.npy").read_bytes())).tolist()
        if not image_count == mask_count == len(tissues):
            raise DotsegError(
                f"{source}: holds {image_count} images but {mask_count} masks and {len(tissues)} tissue types"
            )
        stems = [f"fold{fold}_{index:04d}" for index in range(image_count)]
        write_json(output_directory / _TISSUES_FILE, dict(zip(stems, tissues, strict=True)))
        written_paths = [output_directory / _TISSUES_FILE]
        for index, (image, mask) in enumerate(zip(images, masks, strict=True)):
            written_paths += _write_patch(output_directory, stems[index], image, mask)
            report_progress((index + 1) / image_count)
    return written_paths


def _write_patch(directory: Path, stem: str, image: np.ndarray, mask: np.ndarray) -> list[Path]:
    """Write a float (H, W, 3) image, and its (H, W, 6) mask as a label image with a table of classes."""
    image_path = directory / "images" / f"{stem}.png"
    labels_path = directory / "labels" / f"{stem}.png"
    classes_path = labels_path.with_suffix(".csv")
    nuclei = merge_channels(mask)
    pixels = image.round().clip(0, 255).astype(np.uint8)
    labels = build_label_image(nuclei, mask.shape[:2]).astype(np.uint16)
    Image.fromarray(pixels).save(image_path, compress_level=1)
    Image.fromarray(labels).save(labels_path)
    write_csv(classes_path, ("id", "class"), enumerate((nucleus.category for nucleus in nuclei), 1))
    return [image_path, labels_path, classes_path]


def _read_patches(file: IO[bytes], source: Path, channel_count: int) -> tuple[int, Iterator[np.ndarray]]:
    """Return the patch count of an (N, H, W, C) .npy stream, and a lazy iterator over its patches."""
    np.lib.format.read_magic(file)
    (count, *shape), fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    if fortran_order or len(shape) != 3 or shape[2] != channel_count:
        raise DotsegError(f"{source}: expected a row-major array of (N, H, W, {channel_count}), not {(count, *shape)}")

    def read_patch() -> np.ndarray:
        with wrap_read_errors(source, "a complete PanNuke fold"):
            return np.frombuffer(file.read(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)

    return count, (read_patch() for _ in range(count))


def merge_channels(mask: np.ndarray) -> list[Instance]:
    """Return the nuclei of an (H, W, 6) mask, whose instance ids are unique only within a channel.

    They are sorted by decreasing area, so that the smaller of two overlapping nuclei keeps the shared pixels.
    """
    nuclei = [
        replace(nucleus, category=class_name)
        for channel, class_name in enumerate(CLASSES)
        for nucleus in extract_instances(mask[..., channel])
    ]
    return sorted(nuclei, key=lambda nucleus: -nucleus.area)


def read_tissue_types(annotated_image: AnnotatedImage) -> dict[str, str]:
    """Return the tissue type by patch name, for the converted fold that contains `annotated_image`."""
    return dict(json.loads((annotated_image.image_path.parents[1] / _TISSUES_FILE).read_bytes()))


def load_split(
    split: str, get_fold_directory: Callable[[int], Path]
) -> tuple[list[AnnotatedImage], list[AnnotatedImage]]:
    """Return the training and test images of a key of `SPLITS`.

    Args:
        get_fold_directory: Returns the directory into which a fold was converted.
    """

    def load_fold(fold: int) -> list[AnnotatedImage]:
        directory = get_fold_directory(fold)
        return match_images_with_labels(directory / "images", directory / "labels")

    train_fold, test_fold = SPLITS[split]
    if train_fold == test_fold:
        return split_80_20(load_fold(train_fold))
    return load_fold(train_fold), load_fold(test_fold)
