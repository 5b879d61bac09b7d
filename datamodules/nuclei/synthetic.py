"""Synthetic H&E-like tissue with known nuclei, for the demo and the tests."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.draw import ellipse

from dotseg.core.nuclei.instances import extract_instances
from dotseg.core.nuclei.stains import EOSIN, HAEMATOXYLIN
from dotseg.datamodules.nuclei.clicks.table import write_clicks
from dotseg.datamodules.nuclei.simulate import ClickSimulation, simulate_clicks


def generate_tissue(shape_hw: tuple[int, int], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return an (H, W, 3) uint8 image and its (H, W) uint16 label image. Some nuclei touch."""

    def generate_texture(*sd_px: float) -> np.ndarray:
        noise = ndimage.gaussian_filter(rng.normal(size=shape_hw), sd_px)
        return noise / noise.std()

    labels = np.zeros(shape_hw, np.uint16)
    stain_levels = [0.08]
    for _ in range(labels.size // 900):
        radius = rng.uniform(6, 10)
        row, column = rng.uniform(0, shape_hw, 2)
        pixels = ellipse(row, column, radius, radius * rng.uniform(1, 1.5), shape_hw, rng.uniform(-1.6, 1.6))
        if len(pixels[0]) > 40 and not labels[pixels].any():
            labels[pixels] = len(stain_levels)
            stain_levels.append(rng.uniform(0.9, 1.6))
    haematoxylin = ndimage.gaussian_filter(np.array(stain_levels)[labels] * (1 + 0.2 * generate_texture(1, 1)), 0.8)
    eosin = (0.45 + 0.15 * generate_texture(12, 12) + 0.1 * generate_texture(1, 5)).clip(0.02)
    density = haematoxylin[..., None] * HAEMATOXYLIN + eosin[..., None] * EOSIN
    return (245 * np.exp(-density) + rng.normal(0, 3, density.shape)).clip(0, 255).astype(np.uint8), labels


def write_tissue(directory: Path, image_count: int, shape_hw: tuple[int, int], seed: int) -> None:
    """Write images, label images and clicks into the subdirectories `images`, `labels` and `clicks`."""
    rng = np.random.default_rng(seed)
    for index in range(image_count):
        image, labels = generate_tissue(shape_hw, rng)
        stem = f"tissue_{seed}_{index}"
        for name, pixels in (("images", image), ("labels", labels)):
            (directory / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / name / f"{stem}.png")
        clicks = simulate_clicks(extract_instances(labels), shape_hw, ClickSimulation(), rng)
        write_clicks(directory / "clicks" / f"{stem}.csv", clicks)
