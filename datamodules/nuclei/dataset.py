"""A training set of images, validated in one pass so that no error surfaces hours into training."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.core.files import PathLike, to_optional_path
from dotseg.core.fingerprints import compute_fingerprint, fingerprint_files
from dotseg.core.nuclei.clicks import deduplicate_class_names
from dotseg.core.progress import iterate_with_progress
from dotseg.datamodules.decode_cache import DecodeCache
from dotseg.datamodules.groups import assign_groups
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage, AnnotationKind, normalise_categories
from dotseg.datamodules.nuclei.directory import find_annotated_images
from dotseg.datamodules.nuclei.history import (
    TrainingHistory,
    compute_annotation_digest,
    compute_image_digest,
    compute_sample_digest,
)
from dotseg.datamodules.nuclei.images.channels import get_common_channel
from dotseg.datamodules.nuclei.inspection import ClickValidator, UnclickedPolicy, sort_by_click_count
from dotseg.datamodules.splits import select_held_out_indices
from dotseg.postprocess.nuclei.formats.coco import read_coco

log = logging.getLogger("dotseg")
MAX_CLASSES = 64
_MAX_EXCLUDED_FRACTION_WITHOUT_CLICKS = 0.5  # beyond this, an image without clicks is unannotated, not empty
_CHECK_CLICKS_HINT = "See `dotseg nuclei check`; if the clicks are right, set `check_clicks: false`"


@dataclass(frozen=True)
class ImageSet:
    """Annotated images that passed validation, with what training needs to know of them."""

    annotated_images: Sequence[AnnotatedImage]
    class_counts: Sequence[Counter[str]]  # per image
    groups: Sequence[str]  # per image; a group is never split between training and validation
    classes: list[str]
    pixel_sizes_um: dict[Path, float]  # for every image, or for none
    channel: str | None  # the one selected in the images that have several
    fingerprint: str
    history: TrainingHistory = field(default_factory=TrainingHistory)  # of the model that is fine-tuned
    annotation_digests: dict[str, str] = field(default_factory=dict)  # by name
    warnings: list[str] = field(default_factory=list)  # as logged during validation
    source: "ImageSet | None" = None  # the set whose annotations `replace_annotations` replaced

    @property
    def kind(self) -> AnnotationKind:
        return self.annotated_images[0].kind

    @property
    def nucleus_count(self) -> int:
        return sum(counts.total() for counts in self.class_counts)

    @cached_property
    def um_per_px(self) -> float | None:
        """The median pixel size, to which all images are resampled."""
        return float(np.median(list(self.pixel_sizes_um.values()))) if self.pixel_sizes_um else None

    def get_um_per_px(self, annotated_image: AnnotatedImage) -> float | None:
        """Return an image's pixel size, if it is known."""
        return self.pixel_sizes_um.get(annotated_image.image_path)

    def get_zoom(self, annotated_image: AnnotatedImage) -> float:
        """Return the factor that resamples an image to the set's pixel size."""
        return self.pixel_sizes_um[annotated_image.image_path] / self.um_per_px if self.um_per_px else 1.0

    def split_train_validation(
        self, validation_fraction: float, seed: int
    ) -> tuple[list[AnnotatedImage], list[AnnotatedImage]]:
        """Return the training images and the validation images.

        The groups that the labelling page reserved are the validation set, if there are any. Otherwise
        `select_held_out_indices` chooses about `validation_fraction`. Either way, the validation images in `history`
        stay, and no group has suggested clicks or an image that the pretrained model was trained on.
        """
        excluded_groups, previous_groups, reserved_groups = set(), set(), set()
        for image, group in zip(self.annotated_images, self.groups, strict=True):
            if image.is_suggested or self.history.was_trained_on(image):
                excluded_groups.add(group)
            elif self.history.judged and compute_image_digest(image) in self.history.judged:
                previous_groups.add(group)
            if image.is_validation and validation_fraction > 0:
                reserved_groups.add(group)
        if reserved_groups - excluded_groups:
            reserved_groups |= previous_groups
        reserved_groups -= excluded_groups

        indices = [index for index, group in enumerate(self.groups) if group in reserved_groups]
        if not 0 < sum(self.class_counts[index].total() for index in indices) < self.nucleus_count:
            class_counts = [Counter(map(str.casefold, counts.elements())) for counts in self.class_counts]
            indices = select_held_out_indices(
                class_counts, self.groups, validation_fraction, seed, excluded_groups, previous_groups
            )
        validation_images = [self.annotated_images[index] for index in indices]
        held_out = set(validation_images)
        return [image for image in self.annotated_images if image not in held_out], validation_images

    @property
    def sample_digests(self) -> dict[AnnotatedImage, str]:
        """Each image's digest for `TrainingHistory`."""
        return {
            image: compute_sample_digest(image, counts.total(), self.annotation_digests.get(image.name, ""))
            for image, counts in zip(self.annotated_images, self.class_counts, strict=True)
        }

    @cached_property
    def new_sample_counts(self) -> dict[AnnotatedImage, int]:
        """The number of nuclei in each image that the pretrained model has not seen with its present annotations."""
        digests = self.sample_digests
        new_digests = self.history.select_new_samples(digests.values())
        rows = zip(self.annotated_images, self.class_counts, strict=True)
        return {image: counts.total() for image, counts in rows if digests[image] in new_digests}

    def replace_annotations(self, coco_file: Path) -> "ImageSet":
        """Return the same images and split, annotated with the pseudo-instances in `coco_file`."""
        coco = read_coco(coco_file)
        annotated_images = [
            replace(image, annotation_path=coco_file, annotations=None, coco=normalise_categories(coco[image.name]))
            for image in self.annotated_images
        ]
        return replace(self, annotated_images=annotated_images, source=self)


class _ImageSummary(NamedTuple):
    class_counts: Counter[str]
    annotation_digest: str
    um_per_px: float | None
    channel: str | None
    warnings: list[str]


def open_images(
    images: PathLike,
    clicks: PathLike | None = None,
    *,
    masks: PathLike | None = None,
    coco: PathLike | None = None,
    regions: PathLike | None = None,
    groups: PathLike | None = None,
    channel: str | None = None,
    um_per_px: float | None = None,
    default_um_per_px: float | None = None,
    check_clicks: bool = True,
    unclicked: UnclickedPolicy = "auto",
    decoded: DecodeCache | None = None,
) -> ImageSet:
    """Find, pair and validate images and one of `clicks`, `masks` and `coco`, as `dotseg nuclei train` does.

    Args:
        regions: A directory of the regions that were annotated.
        groups: A table of the images that must not be split between training and validation.
        channel: The nuclear channel, by name or by number from 1.
        um_per_px: Overrides every image's pixel size.
        default_um_per_px: The pixel size of the images that state none.
        check_clicks: Whether to reject clicks that miss the nuclei, and to look for unclicked nuclei.
        unclicked: Whether nuclei far from any click are left out of the loss, or learnt as background. `auto`
            learns them as background if they look unlike the clicked ones.
        decoded: Keeps the decoded images between stages.
    """
    annotated_images = find_annotated_images(
        Path(images),
        to_optional_path(clicks),
        to_optional_path(masks),
        to_optional_path(coco),
        to_optional_path(regions),
        channel,
        um_per_px,
        default_um_per_px,
    )
    annotated_images = [replace(image, decode_cache=decoded or DecodeCache()) for image in annotated_images]
    groups_file = to_optional_path(groups)
    return build_image_set(annotated_images, um_per_px, check_clicks, groups_file, default_um_per_px, unclicked)


def build_image_set(
    annotated_images: Sequence[AnnotatedImage],
    um_per_px: float | None = None,
    check_clicks: bool = True,
    groups_file: Path | None = None,
    default_um_per_px: float | None = None,
    unclicked: UnclickedPolicy = "auto",
) -> ImageSet:
    """Read every image and annotation once, and validate them. The parameters are those of `open_images`."""
    if unclicked not in get_args(UnclickedPolicy):
        raise DotsegError(f"unclicked is '{unclicked}'; expected auto, ignore or background")
    directory = annotated_images[0].annotation_path.parent
    kind = annotated_images[0].kind
    groups = assign_groups([image.image_name for image in annotated_images], groups_file)
    validator = ClickValidator(unclicked)

    summaries_by_image = {}
    title = f"Checking {len(annotated_images)} images and their {kind}"
    for image in iterate_with_progress(sort_by_click_count(annotated_images), title):
        image_validator = validator if check_clicks and kind == "clicks" else None
        summaries_by_image[image] = _summarise_image(image, image_validator, um_per_px)
    classes = get_validated_classes(sum((s.class_counts for s in summaries_by_image.values()), Counter()), directory)
    try:
        validator.check_dataset(directory)
    except DotsegError as error:
        raise DotsegError(f"{error}. {_CHECK_CLICKS_HINT}") from None

    kept_images, summaries, kept_groups = [], [], []
    for image, group in zip(annotated_images, groups, strict=True):
        summary = summaries_by_image[image]
        if summary.class_counts or validator.get_excluded_fraction(image) <= _MAX_EXCLUDED_FRACTION_WITHOUT_CLICKS:
            kept_images.append(validator.exclude_unclicked_tissue(image))
            summaries.append(summary)
            kept_groups.append(group)

    image_warnings = list(dict.fromkeys(warning for summary in summaries for warning in summary.warnings))
    for warning in image_warnings:
        log.warning("%s", warning)
    channel = get_common_channel(sorted({summary.channel for summary in summaries if summary.channel}))
    if len(classes) > 1:
        log.info("Classes: %s", ", ".join(classes))
    if channel:
        log.info("The nuclei are read from the channel %s", channel)
    pixel_sizes_um = {
        image.image_path: summary.um_per_px or default_um_per_px
        for image, summary in zip(kept_images, summaries, strict=True)
    }
    return ImageSet(
        annotated_images=kept_images,
        class_counts=[summary.class_counts for summary in summaries],
        groups=kept_groups,
        classes=classes,
        pixel_sizes_um=_validate_pixel_sizes(pixel_sizes_um),
        channel=channel,
        fingerprint=_compute_dataset_fingerprint(kept_images),
        annotation_digests={image.name: summary.annotation_digest for image, summary in summaries_by_image.items()},
        warnings=[*validator.warnings, *image_warnings],
    )


def get_validated_classes(class_counts: Counter[str], directory: Path) -> list[str]:
    """Return the distinct classes, sorted.

    Raises:
        DotsegError: If there is none, or more than MAX_CLASSES. `directory` names the annotations.
    """
    classes = deduplicate_class_names(class_counts)
    if not classes:
        raise DotsegError(f"{directory}: marks no nucleus in any image")
    if len(classes) > MAX_CLASSES:
        raise DotsegError(
            f"{directory}: has {len(classes)} classes ({format_truncated_list(classes)}); the limit is {MAX_CLASSES}"
        )
    return classes


def _summarise_image(
    annotated_image: AnnotatedImage, validator: ClickValidator | None, um_per_px: float | None
) -> _ImageSummary:
    reader = annotated_image.open_reader()
    pixels, clicks = annotated_image.read_with_clicks()
    annotated_mask = annotated_image.get_annotated_mask(pixels.shape)
    if validator and (message := validator.find_image_error(annotated_image, pixels, clicks.points_xy, annotated_mask)):
        raise DotsegError(f"{message}. {_CHECK_CLICKS_HINT}")
    flags = [flag for flag in reader.flags if not (um_per_px and flag in reader.pixel_size_flags)]
    return _ImageSummary(
        class_counts=Counter(clicks.classes),
        annotation_digest=compute_annotation_digest(clicks),
        um_per_px=um_per_px or reader.um_per_px,
        channel=reader.channel.label,
        warnings=[f"{annotated_image.image_name}: {flag}" for flag in flags],
    )


def _validate_pixel_sizes(pixel_sizes_um: dict[Path, float | None]) -> dict[Path, float]:
    """Return the pixel sizes sorted by path. Either every image has one, or none does."""
    known_sizes_um = {path: size for path, size in sorted(pixel_sizes_um.items()) if size}
    unsized_paths = [path for path in pixel_sizes_um if path not in known_sizes_um]
    if known_sizes_um and unsized_paths:
        path, size_um = next(iter(known_sizes_um.items()))
        raise DotsegError(
            f"{format_truncated_list(unsized_paths)}: has no pixel size, while {path} has {size_um:.3g} µm; "
            "pass --default-um-per-px, which applies only to images that state none, or save each with its pixel size"
        )
    return known_sizes_um


def _compute_dataset_fingerprint(annotated_images: Sequence[AnnotatedImage]) -> str:
    files = fingerprint_files(dict.fromkeys(path for image in annotated_images for path in image.files))
    names = [(image.name, image.channel) for image in annotated_images]
    shapes = [
        [(area.label, area.shape.wkt) for area in (*image.regions.finished, *image.regions.ignored)]
        for image in annotated_images
    ]
    # These parts are present only where they apply, so that other sets keep the fingerprints of released runs.
    optional_parts: list[object] = []
    for image in annotated_images:
        if image.annotations and image.annotations.reader_version > 1:
            optional_parts.append((image.name, "reader", image.annotations.reader_version))
        if image.exclusion_mask is not None:
            optional_parts.append((image.name, "unclicked tissue excluded"))
    return compute_fingerprint(files, names, shapes, *optional_parts)
