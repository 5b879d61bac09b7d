"""Estimation of the nuclei's radius from images and clicks alone.

The mean stain around the clicks is a blob. Its size is the scale at which the normalised Laplacian of Gaussian has
its strongest response (Lindeberg, 1998), which hardly depends on where in a nucleus the clicks fall.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dotseg.core.nuclei.outlines import DIRECTIONS_XY
from dotseg.core.nuclei.stains import DARK_BACKGROUND_THRESHOLD

_CANDIDATE_RADII_PX = np.geomspace(2.5, 80, 41)
_RADIUS_PER_SD = 1.55  # √2 for a flat disc; nuclei are darkest inside their outlines
_RING_EDGES_PX = np.r_[0, np.geomspace(0.7, 200, 48)]
_MAX_CLICKS_PER_IMAGE = 500
_PRIOR_CLICKS = 20  # the weight of the data set's response in one image's estimate
_PRIOR_LOG_SD = 0.8


def compute_optical_density(pixels: np.ndarray) -> np.ndarray:
    """Return the natural-log optical density of uint8 pixels, as float32."""
    return -np.log((pixels.astype(np.float32) + 1) / 256)


def normalise_polarity(image: np.ndarray, points_xy: np.ndarray) -> np.ndarray:
    """Return the image, inverted if its clicked nuclei are bright on a dark background, as in fluorescence."""
    columns, rows = np.rint(points_xy).astype(int).T
    has_bright_nuclei = np.median(image[rows, columns].max(1)) > 1.5 * _estimate_background_intensity(image)
    return ~image if has_dark_background(image) and has_bright_nuclei else image


def has_dark_background(image: np.ndarray) -> bool:
    """Return whether the median pixel of an (H, W, 3) uint8 image is dark."""
    return _estimate_background_intensity(image) < DARK_BACKGROUND_THRESHOLD


def _estimate_background_intensity(image: np.ndarray) -> float:
    return float(np.median(image[::4, ::4].max(2)))


@dataclass(frozen=True)
class BlobResponse:
    """The Laplacian-of-Gaussian response at a set of clicks, per candidate radius and colour channel."""

    response: np.ndarray  # (candidates, 3), summed over the clicks
    click_count: int

    @classmethod
    def from_clicks(cls, image: np.ndarray, points_xy: np.ndarray) -> Self:
        """Sample rings around the clicks in an (H, W, 3) uint8 image with dark nuclei."""
        points_xy = points_xy[:: 1 + len(points_xy) // _MAX_CLICKS_PER_IMAGE]
        rings_xy = (_RING_EDGES_PX[1:] + _RING_EDGES_PX[:-1])[:, None, None] / 2 * DIRECTIONS_XY
        columns, rows = np.moveaxis(np.rint(points_xy[:, None, None] + rings_xy).astype(int), -1, 0)
        pixels = image[_reflect_indices(rows, image.shape[0]), _reflect_indices(columns, image.shape[1])]
        # The Laplacian's integral over the disc of radius r is u exp(-u), with u = r² / 2 sd².
        u = np.square(_RING_EDGES_PX / (_CANDIDATE_RADII_PX[:, None] / _RADIUS_PER_SD)) / 2
        ring_weights = np.diff(u * np.exp(-u))  # (candidates, rings)
        ring_densities = compute_optical_density(pixels).sum(0).mean(1)  # (rings, 3)
        return cls(ring_weights @ ring_densities, len(points_xy))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.response + other.response, self.click_count + other.click_count)

    @property
    def radius_px(self) -> float:
        """The radius at the first strong peak. Later peaks are clusters of nuclei."""
        strength = _compute_dark_blob_strength(self.response)
        is_falling = np.append(np.diff(strength) <= 0, True)
        return float(_CANDIDATE_RADII_PX[np.argmax(is_falling & (strength >= 0.6 * strength.max()))])

    @property
    def colour(self) -> np.ndarray:
        """The (3,) direction in optical density in which the nuclei differ from their surroundings."""
        response = self.response[np.searchsorted(_CANDIDATE_RADII_PX, self.radius_px)]
        return response / (np.linalg.norm(response) + 1e-9)

    def estimate_radius_with_prior(self, dataset_response: Self) -> float:
        """Estimate one image's radius, shrunk towards the data set's; the more so, the fewer clicks it has."""
        response = self.response + _PRIOR_CLICKS * dataset_response.response / dataset_response.click_count
        prior = np.exp(-np.square(np.log(_CANDIDATE_RADII_PX / dataset_response.radius_px) / _PRIOR_LOG_SD) / 2)
        strength = (_compute_dark_blob_strength(response) + 1e-9) * prior
        soft_argmax_weights = (strength / strength.max()) ** 30
        return float(np.exp(np.average(np.log(_CANDIDATE_RADII_PX), weights=soft_argmax_weights)))


def _compute_dark_blob_strength(response: np.ndarray) -> np.ndarray:
    """Return the response's magnitude, or 0 for a light blob, which is the clear centre of a vesicular nucleus."""
    return np.linalg.norm(response, axis=1) * (response.sum(1) > 0)


def _reflect_indices(indices: np.ndarray, length: int) -> np.ndarray:
    wrapped = indices % (2 * length)
    return np.minimum(wrapped, 2 * length - 1 - wrapped)
