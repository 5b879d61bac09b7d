"""Stain augmentation by colour deconvolution in optical density, where stain concentrations are additive."""

import cv2
import numpy as np

from dotseg.core.nuclei.stains import DAB, EOSIN, HAEMATOXYLIN
from dotseg.datamodules.nuclei.scale import compute_optical_density

# (stains, RGB). The third row is the residual.
_STAIN_MATRIX = np.array([HAEMATOXYLIN, EOSIN, np.cross(HAEMATOXYLIN, EOSIN)])
_DECONVOLUTION_MATRIX = np.linalg.inv(_STAIN_MATRIX)


def jitter_stain(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Scale each stain's concentration in an (H, W, 3) uint8 image at random. A grey image stays grey."""
    is_grey = np.array_equal(image[..., 0], image[..., 1])
    gains = rng.lognormal(-0.1, 0.25) * rng.lognormal(0, 0 if is_grey else 0.2, 3)
    return _transform_optical_density(image, _DECONVOLUTION_MATRIX @ (gains[:, None] * _STAIN_MATRIX))


def simulate_other_stain(image: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Convert an (H, W, 3) uint8 H&E image to DAPI, or to immunohistochemistry with nuclear, cytoplasmic or no DAB.

    Args:
        labels: (H, W) ids of the nuclei, from 1.
    """
    stain = rng.choice(["dapi", "nuclear", "cytoplasmic", "none"], p=[0.2, 0.5, 0.2, 0.1])
    if stain == "dapi":
        return _simulate_dapi(image, rng)
    concentrations = cv2.transform(compute_optical_density(image), _DECONVOLUTION_MATRIX.T).clip(0)
    haematoxylin, eosin = concentrations[..., 0], concentrations[..., 1]
    counterstain = rng.uniform(0.25, 0.9) * (haematoxylin + rng.uniform(0, 0.3) * eosin)
    dab = rng.uniform(0, 0.15) * eosin
    if stain == "cytoplasmic":
        dab += rng.uniform(0.3, 1.5) * eosin * cv2.GaussianBlur((labels <= 0).astype(np.float32), (0, 0), 1)
    if stain == "nuclear":
        dab += _simulate_nuclear_dab(haematoxylin, labels, rng)
    colours = np.array([HAEMATOXYLIN * (1.1, 0.85, 0.7), DAB]) * rng.lognormal(0, 0.08, (2, 3))
    density = np.dstack([counterstain, dab]) @ colours + rng.uniform(0, 0.15)
    return _convert_to_pixels(density)


def _simulate_nuclear_dab(haematoxylin: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the (H, W) DAB concentration of a marker such as Ki-67, which varies between nuclei."""
    ids = labels.clip(0)
    id_count = ids.max() + 1
    is_positive = rng.random(id_count) < rng.uniform(0.15, 1)
    strengths = (is_positive * rng.lognormal(0.1, 0.55, id_count)).astype(np.float32)
    strengths[0] = 0
    strength_map = cv2.GaussianBlur(strengths[ids], (0, 0), rng.uniform(0.7, 1.8))
    chromatin = haematoxylin / (np.percentile(haematoxylin[::2, ::2], 95) + 0.1)
    uniform_fraction = rng.uniform(0, 0.7)
    return strength_map * (uniform_fraction + 1.5 * (1 - uniform_fraction) * chromatin)


def _simulate_dapi(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    haematoxylin = compute_optical_density(image) @ _DECONVOLUTION_MATRIX[:, 0].astype(np.float32)
    low, high = np.percentile(haematoxylin[::2, ::2], [rng.uniform(10, 50), 99])
    grey = 8 + rng.uniform(100, 200) * (haematoxylin - low).clip(0) / (high - low + 0.2)
    return cv2.cvtColor(grey.clip(0, 255).astype(np.uint8), cv2.COLOR_GRAY2RGB)


def _transform_optical_density(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return _convert_to_pixels(cv2.transform(compute_optical_density(image), matrix.T))


def _convert_to_pixels(density: np.ndarray) -> np.ndarray:
    return (256 * np.exp(-density) - 0.5).clip(0, 255).astype(np.uint8)
