"""Training crops for the dense detector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from dotseg.core.nuclei.outlines import CELL_PX, POLAR_XY, RADIUS_PX, sample_nearest_pixels, scale_points_xy
from dotseg.datamodules.nuclei.samples.crops import Crops
from dotseg.datamodules.nuclei.samples.stains import jitter_stain
from dotseg.datamodules.store import ArrayStore
from dotseg.mmdet_configs.augment import Augmentation

_AREA_PER_OUTLINE_PX = 1365  # a 128 px crop has 12 outline targets
_MIN_OUTLINE_COUNT = 4
_PEAK_SD_RADII = 0.3
_CENTRE_JITTER_RADII = 0.25
_STAIN_AUGMENTATION_FRACTION = 0.6
LabelSampler = Callable[[np.ndarray], np.ndarray]  # from (..., 2) x and y in a crop to the (...) instance ids there


@dataclass(frozen=True)
class NucleusTargets:
    """The N nuclei of one image, in the order of their ids.

    Attributes:
        centroids_xy: (N, 2), in pixel indices at the working scale.
        radii_px: (N,) equivalent radii at the working scale.
        classes: (N,) class indices, or -1 for a nucleus without a class target.
        scale: Working pixels per pixel of the label image.
    """

    centroids_xy: np.ndarray
    radii_px: np.ndarray
    classes: np.ndarray
    scale: float


class DenseCrops(Crops):
    """Rotated, scaled and recoloured crops, with a centre heatmap and the polar masks of some nuclei.

    Args:
        store: Images at the working scale, with label images at their original scale.
        nuclei: The targets of each image.
    """

    def __init__(self, store: ArrayStore, nuclei: Sequence[NucleusTargets], crop_px: int, seed: int) -> None:
        super().__init__(store, seed)
        self.nuclei = nuclei
        self.crop_px = crop_px
        self.augment_colours = Augmentation(None)
        self.cell_centres_px = np.arange(crop_px // CELL_PX, dtype=np.float32) * CELL_PX + (CELL_PX - 1) / 2

    def draw_sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return one sample of a `DenseDataModule` training batch."""
        index, point_xy = self.sample_location(rng)
        image, labels = self.store[index]
        nuclei = self.nuclei[index]
        crop_px = self.crop_px
        if point_xy is None:
            point_xy = rng.uniform(0, labels.shape[::-1])
        crop_centre_xy = scale_points_xy(point_xy, nuclei.scale)

        angle = rng.uniform(0, 2 * np.pi)
        zoom_xy = self.draw_zoom_xy(rng)
        linear_transform = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * zoom_xy
        inverse_transposed = np.linalg.inv(linear_transform).T

        def sample_labels(crop_points_xy: np.ndarray) -> np.ndarray:
            working_xy = (crop_points_xy - crop_px / 2) @ inverse_transposed + crop_centre_xy
            return sample_nearest_pixels(labels, scale_points_xy(working_xy, 1 / nuclei.scale))

        centroids_xy = (nuclei.centroids_xy - crop_centre_xy) @ linear_transform.T + crop_px / 2
        radii_px = nuclei.radii_px * np.sqrt(abs(zoom_xy.prod()))
        heatmap = self._render_heatmap(centroids_xy, radii_px)
        cell_centres_xy = np.stack(np.meshgrid(self.cell_centres_px, self.cell_centres_px), -1)
        heatmap[sample_labels(cell_centres_xy) < 0] = -1

        outline_count = max(crop_px**2 // _AREA_PER_OUTLINE_PX, _MIN_OUTLINE_COUNT)
        centres_xy = np.zeros((outline_count, 2))
        classes = np.full(outline_count, -1)
        polar_masks = np.full((outline_count, *POLAR_XY.shape[:2]), -1, np.int8)
        visible_indices = np.flatnonzero(((centroids_xy > 0) & (centroids_xy < crop_px)).all(1))
        if len(visible_indices):
            selected = np.resize(rng.permutation(visible_indices), outline_count)
            centres_xy = rng.normal(centroids_xy[selected], _CENTRE_JITTER_RADII * radii_px[selected, None])
            classes = nuclei.classes[selected]
            polar_grid_xy = centres_xy[:, None, None] + POLAR_XY
            is_in_crop = (np.abs(polar_grid_xy - (crop_px - 1) / 2) < crop_px / 2).all(-1)
            polar_masks[is_in_crop] = (sample_labels(polar_grid_xy) == selected[:, None, None] + 1)[is_in_crop]

        crop = _warp_crop(image, linear_transform, crop_centre_xy, crop_px)
        crop = self.augment_stain(crop, index, sample_labels, rng)
        crop, _ = self.augment_colours(crop, np.zeros(crop.shape[:2], np.uint8), int(rng.integers(2**32)))
        return {
            "image": crop.transpose(2, 0, 1),
            "heat": heatmap,
            "centres_xy": centres_xy.astype(np.float32),
            "inside": polar_masks,
            "classes": classes,
        }

    def draw_zoom_xy(self, rng: np.random.Generator) -> np.ndarray:
        """Return the (2,) factors that scale and stretch a crop. A negative one mirrors it."""
        return rng.lognormal(0, 0.2) * rng.lognormal(0, 0.11, 2) * (1, rng.choice([-1, 1]))

    def augment_stain(
        self, crop: np.ndarray, index: int, sample_labels: LabelSampler, rng: np.random.Generator
    ) -> np.ndarray:
        """Randomly change the staining of an (H, W, 3) uint8 crop of the image `index`."""
        return jitter_stain(crop, rng) if rng.random() < _STAIN_AUGMENTATION_FRACTION else crop

    def _render_heatmap(self, centroids_xy: np.ndarray, radii_px: np.ndarray) -> np.ndarray:
        """Draw a Gaussian of height 1 on each centroid, with a variance proportional to the radius."""
        is_near = (np.abs(centroids_xy - self.crop_px / 2) < self.crop_px / 2 + RADIUS_PX).all(1)
        variances = _PEAK_SD_RADII**2 * RADIUS_PX * radii_px[is_near, None]
        offsets_px = self.cell_centres_px - centroids_xy[is_near].T[..., None]  # (2, N, cells)
        profiles_x, profiles_y = np.exp(-np.square(offsets_px) / (2 * variances)).astype(np.float32)
        return (profiles_y[:, :, None] * profiles_x[:, None]).max(0, initial=0)


def _warp_crop(image: np.ndarray, linear_transform: np.ndarray, centre_xy: np.ndarray, crop_px: int) -> np.ndarray:
    """Return the transformed crop around `centre_xy`, padded with white. Only the nearby pixels are read."""
    x, y = (centre_xy - 2 * crop_px).clip(0).astype(int)
    neighbourhood = image[y : y + 4 * crop_px, x : x + 4 * crop_px]
    matrix = np.column_stack([linear_transform, crop_px / 2 - linear_transform @ (centre_xy - (x, y))])
    return cv2.warpAffine(neighbourhood, matrix, (crop_px, crop_px), borderValue=(255, 255, 255))
