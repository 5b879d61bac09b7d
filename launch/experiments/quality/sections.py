"""Crops of real, usable tissue at the quality classifier's pixel size, in many stains and densities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from dotseg.core.nuclei.stains import DAB, EOSIN, HAEMATOXYLIN
from dotseg.postprocess.nuclei.quality import DENSITY_TABLE

CROP_PX = 96
_STAIN_MATRIX = np.array([HAEMATOXYLIN, EOSIN, np.cross(HAEMATOXYLIN, EOSIN)])
_UNMIXING_MATRIX = np.linalg.inv(_STAIN_MATRIX).astype(np.float32)
_BLUE_HAEMATOXYLIN = np.array([0.8, 0.55, 0.22])
_RED_CHROMOGEN = np.array([0.2, 0.8, 0.55])
_SPECIAL_STAINS = np.array([[0.17, 0.97, 0.16], [0.87, 0.46, 0.16], [0.8, 0.3, 0.4]])  # PAS, aniline blue, light green


@dataclass(frozen=True)
class Sampler:
    """Random shapes and tissue of `CROP_PX` a side. Optical densities are natural logarithms.

    Attributes:
        brightfield, fluorescence: Data sets, each a list of (H, W, 3) uint8 images of at least `CROP_PX` a side.
    """

    brightfield: Sequence[Sequence[np.ndarray]]
    fluorescence: Sequence[Sequence[np.ndarray]]
    rng: np.random.Generator

    def choose(self, items: Sequence[Any] | np.ndarray) -> Any:
        """Return a random item."""
        return items[int(self.rng.integers(len(items)))]

    def draw_log_uniform(self, low: float, high: float) -> float:
        """Draw a number whose logarithm is uniform."""
        return float(low * (high / low) ** self.rng.random())

    def draw_field(self, period_px: float) -> np.ndarray:
        """Draw a smooth (h, w) field with a standard deviation of about 1."""
        side = int(CROP_PX / period_px) + 2
        coarse = self.rng.standard_normal((side, side), np.float32)
        return cv2.resize(coarse, None, fx=period_px, fy=period_px, interpolation=cv2.INTER_CUBIC)[:CROP_PX, :CROP_PX]

    def draw_line_distance(self, waviness_px: float) -> np.ndarray:
        """Draw the (h, w) signed distance from a wavy line through the crop."""
        angle = self.rng.uniform(0, 2 * np.pi)
        x, y = np.arange(CROP_PX) - self.rng.uniform(0, CROP_PX, (2, 1))
        distance = (x * np.cos(angle) + y[:, None] * np.sin(angle)).astype(np.float32)
        return distance + waviness_px * self.draw_field(50)

    def draw_region(self, edge_px: float, min_width_px: float = 20) -> np.ndarray:
        """Draw the (h, w) coverage of a band or a wavy half-plane, which rises from 0 to 1 over `edge_px`."""
        distance = self.draw_line_distance(self.rng.uniform(0, 14))
        if self.rng.random() < 0.4:
            depth = self.draw_log_uniform(min_width_px, 80) / 2 - np.abs(distance)
        else:
            depth = distance + self.rng.uniform(-10, 70)
        return np.asarray((depth / edge_px + 0.5).clip(0, 1))

    def draw_crop(self, datasets: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
        """Draw an (h, w, 3) uint8 crop in any orientation. Each data set is equally likely."""
        image = self.choose(self.choose(datasets))
        top, left = self.rng.integers(np.array(image.shape[:2]) - CROP_PX + 1)
        crop = image[top : top + CROP_PX, left : left + CROP_PX]
        return np.ascontiguousarray(np.rot90(crop, int(self.rng.integers(4))))

    def draw_section(self) -> np.ndarray:
        """Draw the (h, w, 3) optical density of tissue in H&E, IHC or a special stain."""
        stains: np.ndarray = cv2.transform(cv2.LUT(self.draw_crop(self.brightfield), DENSITY_TABLE), _UNMIXING_MATRIX.T)
        kind = self.rng.random()
        vectors = _STAIN_MATRIX * self.rng.lognormal(0, 0.22, (3, 1))
        if kind < 0.35:
            vectors *= self.rng.lognormal(0, 0.25)
        elif kind < 0.48:  # collagen and muscle can be as red as blood
            vectors[0] *= self.rng.uniform(0.3, 1)
            vectors[1] = np.array([0.1, 1, self.rng.uniform(0.2, 0.7)]) * self.rng.uniform(0.9, 2.2)
            vectors[1] /= max(stains[..., 1].mean(), 0.35)
        elif kind < 0.63:  # epithelium and lymphoid tissue can be nearly as dark as a fold
            stains[..., 0] += self.rng.uniform(0, 0.5)
            vectors *= min(self.rng.uniform(1.1, 1.9) / max(stains.mean((0, 1)) @ vectors[:, 1], 0.1), 2.5)
        elif kind < 0.72:  # and so can cytoplasmic DAB
            vectors[:2] = DAB * self.rng.lognormal(0, 0.12, 3) * self.rng.uniform([[0.2], [0.6]], 1)
            vectors[0] += HAEMATOXYLIN * self.rng.uniform(0, 0.5)
            vectors[2] = 0
            vectors *= min(self.rng.uniform(0.9, 2.3) / max(stains.mean((0, 1)) @ vectors[:, 1], 0.1), 8)
        else:
            stains, vectors = self._draw_other_stain(stains)
        jittered = vectors * self.rng.lognormal(0, 0.1, (3, 3))
        return cv2.transform(stains, jittered.T.astype(np.float32)).clip(-0.05)

    def _draw_other_stain(self, stains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Turn (h, w, 3) H&E concentrations into those of a counterstain, a marker and a tint, with their vectors."""
        haematoxylin, eosin, _ = cv2.split(stains)
        low, high = np.sort(haematoxylin[::4, ::4], axis=None)[[int(self.rng.integers(30, 430)), -8]]
        nuclei = (haematoxylin - low).clip(0) / max(high - low, 0.3)
        cytoplasm = eosin.clip(0) / max(eosin[::4, ::4].max(), 0.3)
        is_positive = (3 * self.draw_field(self.draw_log_uniform(6, 50)) + self.rng.uniform(-4, 6)).clip(0, 1)
        if self.rng.random() < 0.45:
            marker = is_positive * (nuclei * self.rng.uniform(1, 2.5)).clip(max=1.1)
        else:
            marker = is_positive * (cytoplasm + self.rng.uniform(0, 0.5) * haematoxylin.clip(0))
        marker_vectors = [DAB * self.rng.uniform(0.5, 3.2)] * 4 + [_RED_CHROMOGEN * self.rng.uniform(0.5, 1.5)]
        marker_vectors.append(self.choose(_SPECIAL_STAINS) * self.rng.uniform(0.4, 1.4))
        counterstain = self.choose([HAEMATOXYLIN, _BLUE_HAEMATOXYLIN]) * self.draw_log_uniform(0.3, 1.6)
        tint = HAEMATOXYLIN * self.rng.uniform(0, 0.3)
        return cv2.merge([nuclei, marker, cytoplasm]), np.array([counterstain, self.choose(marker_vectors), tint])

    def draw_slide(self) -> tuple[np.ndarray, np.ndarray]:
        """Draw up to two kinds of tissue, with glass or a smooth secretion beside them.

        Returns:
            The (h, w, 3) optical density, and the (h, w) mask of the tissue.
        """
        density = self.draw_section()
        if self.rng.random() < 0.3:
            density = interpolate_images(density, self.draw_section(), self.draw_region(self.rng.uniform(1, 8), 12))
        if self.rng.random() < 0.15:  # sections shrink, and tear along fibres
            tears = (3 * np.abs(self.draw_field(self.draw_log_uniform(8, 25))) / self.rng.uniform(0.3, 1.2) - 2).clip(
                0, 1
            )
            density = density * tears[..., None]
        if self.rng.random() < 0.65:
            return density, np.ones((CROP_PX, CROP_PX), bool)
        lumen = self.draw_region(1.5) if self.rng.random() < 0.8 else np.ones((CROP_PX, CROP_PX), np.float32)
        secretion = (EOSIN + self.rng.uniform(0, 0.6) * HAEMATOXYLIN) * self.rng.uniform(-1.5, 0.5)
        filling = np.full_like(density, secretion.clip(0))
        return interpolate_images(density, filling, lumen), lumen < 0.5


def interpolate_images(first: np.ndarray, second: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Interpolate from `first` to `second`, both (h, w, 3) float32, by an (h, w) weight."""
    return cv2.blendLinear(first, second, (1 - weight).astype(np.float32), weight.astype(np.float32))
