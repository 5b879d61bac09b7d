"""The fully labelled images of the nuclei experiments: PanNuke, the user's own, or generated tissue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dotseg.core.errors import DotsegError
from dotseg.core.fingerprints import compute_fingerprint, fingerprint_files
from dotseg.datamodules.directories import find_files
from dotseg.datamodules.nuclei import pannuke
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage, normalise_categories
from dotseg.datamodules.nuclei.directory import match_images_with_labels, select_label_images
from dotseg.datamodules.nuclei.masks import LABEL_SUFFIXES
from dotseg.datamodules.nuclei.synthetic import write_tissue
from dotseg.datamodules.pairing import match_files_by_name
from dotseg.datamodules.splits import split_directory
from dotseg.launch.experiments.data_sources import ArchiveData, DataSource, GeneratedData, UserDirectory
from dotseg.postprocess.nuclei.formats.coco import read_coco


@dataclass(frozen=True)
class SplitImages:
    """Images with label images, split for training and testing.

    Attributes:
        tissues: The tissue type by test image name, where the data set provides it.
        is_public: Whether the content of all images is verified as public.
    """

    train: list[AnnotatedImage]
    test: list[AnnotatedImage]
    tissues: dict[str, str]
    is_public: bool


@dataclass(frozen=True)
class StudyData:
    """The sources of a study's images. Creating it reads and writes nothing.

    Attributes:
        split: A key of `pannuke.SPLITS`.
        sources: One archive for each PanNuke fold of the split in ascending order, or else a single directory.
    """

    split: str
    sources: list[DataSource]

    def load_images(self, channel: str | None) -> SplitImages:
        """Prepare the sources, which may download them, and list their images."""
        prepared = [source.prepare() for source in self.sources]
        is_public = all(data.is_public for data in prepared)
        if not isinstance(self.sources[0], ArchiveData):
            train, test = split_directory(prepared[0].directory, partial(match_images_with_labels, channel=channel))
            return SplitImages(train, test, {}, is_public)
        data_by_fold = dict(zip(_list_folds(self.split), prepared, strict=True))
        train, test = pannuke.load_split(self.split, lambda fold: data_by_fold[fold].directory)
        return SplitImages(train, test, pannuke.read_tissue_types(test[0]), is_public)


def locate_study_data(
    data_directory: Path | None, cache_directory: Path, split: str, generated_directory: Path | None = None
) -> StudyData:
    """Select the sources of a study.

    Args:
        data_directory: Data in PanNuke's layout, a directory of images with label images, or None for PanNuke.
        cache_directory: Where archives are downloaded and converted.
        generated_directory: If given, tissue is generated there instead of downloading PanNuke.

    Raises:
        DotsegError: If `split` is unknown, or the data lacks its folds.
    """
    if split not in pannuke.SPLITS:
        raise DotsegError(f"--split is '{split}'; choose from {', '.join(pannuke.SPLITS)}")
    source: GeneratedData | UserDirectory
    if data_directory is None and generated_directory:
        source = GeneratedData(generated_directory, partial(write_tissue, image_count=5, shape_hw=(64, 64), seed=0))
    elif data_directory and not any(pannuke.find_fold(data_directory, fold) for fold in pannuke.CHECKSUMS):
        source = UserDirectory(data_directory)
    else:
        return StudyData(split, [_locate_fold(data_directory, cache_directory, fold) for fold in _list_folds(split)])
    if split != "paper":
        raise DotsegError(f"{source.directory}: is not PanNuke, so it has no split {split}")
    return StudyData(split, [source])


def attach_labels(images: Sequence[AnnotatedImage], labels: Path) -> list[AnnotatedImage]:
    """Return `images` with their instances from `labels`, a COCO file or a directory. Other images' are ignored.

    Raises:
        DotsegError: If an image has no labels there.
    """
    image_paths = {image.name: image.image_path for image in images}
    match_labels = partial(match_files_by_name, image_paths, require_all=True, ignore_unmatched_candidates=True)
    if labels.is_dir():
        paths = match_labels(select_label_images(find_files([labels], LABEL_SUFFIXES)), "label image", labels)
        return [replace(image, annotation_path=paths[image.name]) for image in images]
    entries = match_labels(read_coco(labels), "image", labels, any_directory=True)
    return [replace(image, annotation_path=labels, coco=normalise_categories(entries[image.name])) for image in images]


def _list_folds(split: str) -> list[int]:
    return sorted(set(pannuke.SPLITS[split]))


def _locate_fold(data_directory: Path | None, cache_directory: Path, fold: int) -> ArchiveData:
    path = pannuke.find_fold(data_directory or cache_directory, fold)
    if data_directory and not path:
        raise DotsegError(f"{data_directory}: holds neither fold_{fold}.zip nor a directory 'Fold {fold}'")
    return ArchiveData(
        title=f"PanNuke fold {fold}",
        path=path or cache_directory / f"fold_{fold}.zip",
        url=pannuke.URL.format(fold),
        checksum=pannuke.CHECKSUMS[fold],
        archive_gb=pannuke.ARCHIVE_GB,
        converted_gb=pannuke.CONVERTED_GB,
        converted_path=cache_directory / f"converted-fold{fold}",
        compute_fingerprint=_compute_fold_fingerprint,
        convert=lambda source, directory, progress: pannuke.convert_fold(source, fold, directory, progress),
    )


def _compute_fold_fingerprint(source: Path) -> str:
    paths = sorted(source.rglob("*.npy")) if source.is_dir() else [source]
    return compute_fingerprint(fingerprint_files(paths), pannuke.CLASSES)
