"""Rescaling of clicked images to the tracer's working size, at which nuclei have a radius of RADIUS_PX."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.outlines import RADIUS_PX, resize_image, scale_points_xy
from dotseg.core.settings import Settings
from dotseg.datamodules.nuclei.scale import BlobResponse, normalise_polarity

_DUPLICATE_CLICK_DISTANCE_PX = RADIUS_PX / 3
_MAX_RADIUS_RATIO = 1.25  # between the estimate from the stain and an expected radius


class NucleusSize(Settings):
    """The size of the nuclei in the training set."""

    response: list[list[float]]  # the mean `BlobResponse.response` per click
    radius_px: float | None  # the user's override

    @classmethod
    def from_blob_responses(cls, blob_responses: Sequence[BlobResponse], radius_px: float | None) -> Self:
        """Pool the responses of the training images."""
        pooled = reduce(operator.add, blob_responses)
        return cls(response=(pooled.response / pooled.click_count).tolist(), radius_px=radius_px)

    @property
    def dataset_response(self) -> BlobResponse:
        return BlobResponse(np.array(self.response), 1)

    def rescale_to_working_size(
        self, image: np.ndarray, clicks: Clicks, expected_radius_px: float | None = None
    ) -> tuple[np.ndarray, Clicks, float]:
        """Return the image with dark nuclei at the working size, its clicks without duplicates, and the scale.

        Args:
            expected_radius_px: Bounds the estimate from the stain, which may be that of nucleoli or of clusters.
        """
        image = normalise_polarity(image, clicks.points_xy)
        radius_px = self.radius_px
        if not radius_px:
            response = BlobResponse.from_clicks(image, clicks.points_xy)
            radius_px = response.estimate_radius_with_prior(self.dataset_response)
            if expected_radius_px:
                bounds_px = expected_radius_px / _MAX_RADIUS_RATIO, expected_radius_px * _MAX_RADIUS_RATIO
                radius_px = float(np.clip(radius_px, *bounds_px))
        scale = RADIUS_PX / radius_px
        points_xy = scale_points_xy(clicks.points_xy, scale)
        duplicate_pairs = KDTree(points_xy).query_pairs(_DUPLICATE_CLICK_DISTANCE_PX, output_type="ndarray")
        keep_mask = np.ones(len(clicks), bool)
        keep_mask[duplicate_pairs[:, 1]] = False
        return resize_image(image, scale), Clicks(points_xy, clicks.classes).select_by_mask(keep_mask), scale
