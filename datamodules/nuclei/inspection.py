"""Validation of a data set's clicks, per image and then pooled.

Clicks that do not belong to their image are an error. Incomplete clicks are not: unclicked nuclei are left
out of the loss, or learnt as background if they are of another kind than the clicked ones.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import shapely

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.coverage import BlobDetections, are_different_kinds, build_exclusion_mask, resize_mask
from dotseg.datamodules.nuclei.plausibility import ClickAlignment
from dotseg.datamodules.nuclei.scale import BlobResponse, has_dark_background, normalise_polarity

log = logging.getLogger("dotseg")
UnclickedPolicy = Literal["auto", "ignore", "background"]


class _UnclickedThreshold(NamedTuple):
    """How many unclicked blobs, as strong as the median clicked nucleus, show that the clicks are incomplete."""

    min_count: int
    min_count_per_click: float

    def is_exceeded(self, unclicked_count: int, click_count: int) -> bool:
        return unclicked_count >= max(self.min_count, self.min_count_per_click * click_count)


_IMAGE_THRESHOLD = _UnclickedThreshold(min_count=15, min_count_per_click=0.25)  # also for a region with clicks
_EMPTY_REGION_THRESHOLD = _UnclickedThreshold(min_count=10, min_count_per_click=0)
_DATASET_THRESHOLD = _UnclickedThreshold(min_count=30, min_count_per_click=0.12)
_SPARSE_THRESHOLD = _UnclickedThreshold(min_count=3, min_count_per_click=1)  # of the blobs near clicks
_MIN_CLICKS_FOR_COMPLETE_PART = 10  # in an incomplete image, fewer clicks are sparse wherever they lie
_MIN_CLICKS_FOR_IMAGE_REFERENCE = 15  # with fewer, blobs are compared with the clicked nuclei of all images so far
_MAX_NAMED_IMAGES = 20
_MIN_EXCLUDED_STRENGTH_RATIO = 0.5  # to the median clicked nucleus, once clicks are known to be incomplete


@dataclass(frozen=True)
class _UnclickedTissue:
    """One image's tissue with blobs far from any click."""

    blob_count: int
    example_xy: np.ndarray  # (2,) the position of one blob
    exclusion_mask: np.ndarray  # downsampled
    excluded_fraction: float  # of the annotated area
    exceeds_image_threshold: bool
    has_sparse_clicks: bool


def sort_by_click_count(annotated_images: Sequence[AnnotatedImage]) -> list[AnnotatedImage]:
    """Sort images for `ClickValidator`, the most clicks first, since those are the reference for the others."""
    return sorted(annotated_images, key=lambda image: -len(image.annotations.classes) if image.annotations else 0)


class ClickValidator:
    """Call `find_image_error` for each image, then `check_dataset`, then `exclude_unclicked_tissue`.

    Attributes:
        unclicked: How the loss treats unclicked nuclei. `check_dataset` may change `auto` to `background`.
        warnings: What `check_dataset` logged.
    """

    def __init__(self, unclicked: UnclickedPolicy = "auto") -> None:
        self.unclicked = unclicked
        self.warnings: list[str] = []
        self._alignment = ClickAlignment()
        self._blob_response: BlobResponse | None = None
        self._click_strengths: list[np.ndarray] = []  # per image
        self._has_bright_nuclei = False  # in any image so far
        self._unclicked_tissue: dict[AnnotatedImage, _UnclickedTissue] = {}
        self._exceeds_dataset_threshold = False
        self._blob_features: list[tuple[np.ndarray, np.ndarray]] = []  # per image, clicked and unclicked

    def find_image_error(
        self, annotated_image: AnnotatedImage, image: np.ndarray, points_xy: np.ndarray, annotated_mask: np.ndarray
    ) -> str | None:
        """Return a message if the clicks do not belong to the (H, W, 3) uint8 `image`, and record unclicked tissue."""
        if len(points_xy):
            dark_image = normalise_polarity(image, points_xy)
            self._has_bright_nuclei |= dark_image is not image
            response = BlobResponse.from_clicks(dark_image, points_xy)
            alignment = ClickAlignment.from_image(dark_image, points_xy, response.radius_px)
            if cause := alignment.get_error_message():
                return _format_alignment_error(annotated_image, cause)
            self._alignment += alignment
            self._blob_response = self._blob_response + response if self._blob_response else response
            radius_px = response.estimate_radius_with_prior(self._blob_response)
        elif self._blob_response:
            dark_image = ~image if self._has_bright_nuclei and has_dark_background(image) else image
            radius_px = self._blob_response.radius_px
        else:
            return None
        if self.unclicked != "background":
            blobs = BlobDetections.from_image(
                dark_image, points_xy, annotated_mask, radius_px, self._blob_response.colour
            )
            self._record_unclicked_tissue(annotated_image, blobs, points_xy, annotated_mask, radius_px)
        return None

    def check_dataset(self, directory: Path) -> None:
        """Check the pooled evidence, which small images lack singly, and log a warning that names unclicked tissue.

        Raises:
            DotsegError: If the clicks, taken together, do not lie on nuclei.
        """
        if cause := self._alignment.get_error_message():
            raise DotsegError(f"{directory}: {cause}")
        blob_count = sum(tissue.blob_count for tissue in self._unclicked_tissue.values())
        self._exceeds_dataset_threshold = _DATASET_THRESHOLD.is_exceeded(blob_count, self._alignment.click_count)
        excluded = {image: tissue for image in self._unclicked_tissue if (tissue := self._get_excluded_tissue(image))}
        if not excluded:
            return
        locations = format_truncated_list([_describe_tissue(*item) for item in excluded.items()], _MAX_NAMED_IMAGES)
        if self.unclicked == "auto" and are_different_kinds(self._blob_features):
            self.unclicked = "background"
            self.warnings.append(
                "The unclicked nuclei, or stains that resemble them, look unlike the clicked ones, so they are learnt "
                f"as background and the model will find the clicked kind only: {locations}. "
                "If it should find them too, train with `--unclicked ignore`"
            )
        else:
            self.warnings.append(
                "Nuclei, or stains that resemble them, lie far from any click, so that tissue is left out of training: "
                f"{locations}. If you clicked only one kind of cell, "
                "train with `--unclicked background` to learn the others as background"
            )
        log.warning("%s", self.warnings[-1])

    def exclude_unclicked_tissue(self, annotated_image: AnnotatedImage) -> AnnotatedImage:
        """Return the image with its unclicked tissue removed from its annotated mask, or itself if it has none."""
        tissue = self._get_excluded_tissue(annotated_image)
        if not tissue:
            return annotated_image
        return replace(
            annotated_image, exclusion_mask=tissue.exclusion_mask, has_sparse_clicks=tissue.has_sparse_clicks
        )

    def get_excluded_fraction(self, annotated_image: AnnotatedImage) -> float:
        """Return the fraction of an image's annotated area that `exclude_unclicked_tissue` removes."""
        tissue = self._get_excluded_tissue(annotated_image)
        return tissue.excluded_fraction if tissue else 0.0

    def _get_excluded_tissue(self, annotated_image: AnnotatedImage) -> _UnclickedTissue | None:
        tissue = None if self.unclicked == "background" else self._unclicked_tissue.get(annotated_image)
        return tissue if tissue and (tissue.exceeds_image_threshold or self._exceeds_dataset_threshold) else None

    def _record_unclicked_tissue(
        self,
        annotated_image: AnnotatedImage,
        blobs: BlobDetections,
        points_xy: np.ndarray,
        annotated_mask: np.ndarray,
        radius_px: float,
    ) -> None:
        self._click_strengths.append(blobs.click_strengths)
        has_enough_clicks = len(points_xy) >= _MIN_CLICKS_FOR_IMAGE_REFERENCE
        reference_strengths = blobs.click_strengths if has_enough_clicks else np.concatenate(self._click_strengths)
        median_strength = float(np.median(reference_strengths))
        if median_strength <= 0:
            return
        min_strength = _MIN_EXCLUDED_STRENGTH_RATIO * median_strength
        clicked_features = blobs.features[blobs.select_clicked(min_strength)]
        self._blob_features.append((clicked_features, blobs.features[blobs.select_far_from_clicks(min_strength)]))
        is_far = blobs.select_far_from_clicks(median_strength)
        if not is_far.any():
            return
        unclicked_xy = blobs.points_xy[is_far]
        neighbour_count = np.count_nonzero(blobs.select_unclicked(median_strength) & ~is_far)
        is_incomplete = _is_incomplete(annotated_image, points_xy, unclicked_xy)
        has_few_clicks = is_incomplete and 0 < len(points_xy) < _MIN_CLICKS_FOR_COMPLETE_PART
        is_sparse = has_few_clicks or _SPARSE_THRESHOLD.is_exceeded(int(neighbour_count), len(points_xy))
        excluded_xy = blobs.points_xy[blobs.select_far_from_clicks(min_strength)]
        exclusion_mask = build_exclusion_mask(excluded_xy, points_xy, annotated_mask.shape, radius_px, is_sparse)
        excluded_pixels = resize_mask(exclusion_mask, annotated_mask.shape) & annotated_mask
        self._unclicked_tissue[annotated_image] = _UnclickedTissue(
            blob_count=len(unclicked_xy),
            example_xy=unclicked_xy[len(unclicked_xy) // 2],
            exclusion_mask=exclusion_mask,
            excluded_fraction=np.count_nonzero(excluded_pixels) / np.count_nonzero(annotated_mask),
            exceeds_image_threshold=is_incomplete,
            has_sparse_clicks=is_sparse,
        )


def _describe_tissue(annotated_image: AnnotatedImage, tissue: _UnclickedTissue) -> str:
    x, y = np.add(tissue.example_xy, (annotated_image.box_xyxy or (0, 0))[:2])
    return f"{tissue.excluded_fraction:.0%} of {annotated_image.name} (as at x={x:.0f}, y={y:.0f})"


def _format_alignment_error(annotated_image: AnnotatedImage, cause: str) -> str:
    message = f"{annotated_image.annotation_path}, on {annotated_image.name}: {cause}"
    if annotated_image.open_reader().raster.has_exif_orientation:
        message += ". Viewers turn this image by its EXIF tag; save it upright"
    return message


def _is_incomplete(annotated_image: AnnotatedImage, points_xy: np.ndarray, unclicked_xy: np.ndarray) -> bool:
    """Return whether the image, or any one of its finished regions, has too many unclicked blobs."""
    for area in annotated_image.regions.finished:
        click_count = int(shapely.intersects_xy(area.shape, *points_xy.T).sum())
        unclicked_count = int(shapely.intersects_xy(area.shape, *unclicked_xy.T).sum())
        threshold = _IMAGE_THRESHOLD if click_count else _EMPTY_REGION_THRESHOLD
        if threshold.is_exceeded(unclicked_count, click_count):
            return True
    return _IMAGE_THRESHOLD.is_exceeded(len(unclicked_xy), len(points_xy))
