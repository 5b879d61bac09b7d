"""Training crops for the tracer: synthetic nuclei, and real ones with the previous round's pseudo-labels."""

from collections.abc import Sequence

import cv2
import numpy as np

from dotseg.core.nuclei.instances import extract_instances
from dotseg.core.nuclei.outlines import POLAR_XY, sample_nearest_pixels
from dotseg.core.nuclei.spots import CENTRED_SPREAD, add_click_channel
from dotseg.datamodules.nuclei.samples.painting import paint_nuclei, sample_palette
from dotseg.datamodules.store import ArrayStore
from dotseg.datamodules.stream import RandomSampleDataset

_CROP_PX = 96
_NUCLEI_PER_CROP = 14
_TRACED_FRACTION = 0.6  # of the crops, once there are pseudo-labels
_MAX_MISSED_CLICK_FRACTION = 0.3
_BLURRED_FRACTION = 0.7


class TracerCrops(RandomSampleDataset):
    """Crops with simulated clicks, and the polar masks of the clicked nuclei.

    Args:
        store: Images at the working scale, with label images that are empty in the first round.
        points_xy: The (N, 2) clicks of each image, at the working scale.
        has_traced_labels: Whether the label images hold pseudo-labels.
    """

    def __init__(self, store: ArrayStore, points_xy: Sequence[np.ndarray], has_traced_labels: bool, seed: int) -> None:
        super().__init__(seed)
        self.store = store
        self.points_xy = points_xy
        self.has_traced_labels = has_traced_labels
        # The square root keeps an image of a few large nuclei from being outweighed.
        weights = np.sqrt([len(points) for points in points_xy])
        self.probabilities = weights / weights.sum()

    def draw_sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return one sample of a `TracerDataModule` training batch."""
        image, labels, other_clicks_xy = self._sample_crop(rng)
        nuclei = extract_instances(labels)
        spread = rng.choice([CENTRED_SPREAD, 1, rng.uniform(CENTRED_SPREAD, 1)])
        centres_xy = np.array([_simulate_click(nucleus.pixels_xy, spread, rng) for nucleus in nuclei]).reshape(-1, 2)
        clicks_xy = np.vstack([centres_xy, other_clicks_xy])
        clicks_xy = clicks_xy[rng.random(len(clicks_xy)) > rng.uniform(0, _MAX_MISSED_CLICK_FRACTION)]

        if nuclei:
            selected = np.resize(rng.permutation(len(nuclei)), _NUCLEI_PER_CROP)
            centres_xy = centres_xy[selected]
            ids = np.unique(np.append(labels, 0))[1:][selected]
            polar_masks = sample_nearest_pixels(labels, centres_xy[:, None, None] + POLAR_XY) == ids[:, None, None]
        else:
            centres_xy = np.zeros((_NUCLEI_PER_CROP, 2))
            polar_masks = np.full((_NUCLEI_PER_CROP, *POLAR_XY.shape[:2]), -1)

        if rng.random() < _BLURRED_FRACTION:
            image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.2))
        height, width = labels.shape
        image = np.pad(image, [(0, _CROP_PX - height), (0, _CROP_PX - width), (0, 0)], constant_values=128)
        return {
            "image": add_click_channel(image, clicks_xy),
            "centres_xy": centres_xy.astype(np.float32),
            "inside": polar_masks.astype(np.int8),
            "spread": np.array(spread, np.float32),
        }

    def _sample_crop(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a crop around a click, the label image of its target nuclei, and the clicks of the other nuclei."""
        index = int(rng.choice(len(self.store), p=self.probabilities))
        image, labels = self.store[index]
        points_xy = self.points_xy[index]
        corner_xy = points_xy[rng.integers(len(points_xy))] - rng.uniform(0, _CROP_PX, 2)
        x, y = np.minimum(corner_xy, np.array(labels.shape[::-1]) - _CROP_PX).clip(0).astype(int)
        window = np.s_[y : y + _CROP_PX, x : x + _CROP_PX]
        crop = np.array(image[window])
        labels = np.array(labels[window])

        if self.has_traced_labels and labels.any() and rng.random() < _TRACED_FRACTION:
            crop = _perturb_intensities(crop, rng)
            other_clicks_xy = np.empty((0, 2))
        else:
            palette = sample_palette(image, points_xy[rng.integers(len(points_xy), size=4)], rng)
            local_xy = points_xy - (x, y)
            is_in_crop = ((local_xy >= 0) & (local_xy < labels.shape[::-1])).all(1)
            crop, labels, other_clicks_xy = paint_nuclei(crop, local_xy[is_in_crop], palette, rng)

        if rng.random() < 0.5:
            return crop.swapaxes(0, 1), labels.T, other_clicks_xy[:, ::-1]
        return crop, labels, other_clicks_xy


def _simulate_click(pixels_xy: np.ndarray, spread: float, rng: np.random.Generator) -> np.ndarray:
    """Interpolate between the centroid, at `spread` 0, and a random pixel of the nucleus, at 1."""
    return (1 - spread) * pixels_xy.mean(0) + spread * pixels_xy[rng.integers(len(pixels_xy))]


def _perturb_intensities(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply random gamma and noise. Self-training needs a harder input than the one that gave the pseudo-labels."""
    gammas = rng.lognormal(0, 0.25) * rng.lognormal(0, 0.1, 3)
    perturbed = 255 * (crop / 255) ** gammas
    perturbed += rng.normal(0, rng.uniform(0, 8), (*crop.shape[:2], 1))
    return perturbed.clip(0, 255).astype(np.uint8)
