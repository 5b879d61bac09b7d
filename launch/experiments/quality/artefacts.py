"""Training samples for the quality classifier: real tissue with simulated artefacts, and their labels.

Each `_add_*` function maps an (h, w, 3) optical density and its (h, w) tissue mask to a new density and (h, w) labels.
"""

import cv2
import numpy as np

from dotseg.launch.experiments.quality.sections import CROP_PX, Sampler, interpolate_images
from dotseg.postprocess.nuclei.quality import QUALITY_CELL_PX, QUALITY_WHITE, Quality

IGNORED = -1
_FLUORESCENCE_FRACTION = 0.14
# Optical densities in red, green and blue, relative to the highest.
_PEN_VECTORS = np.array([[1, 0.25, 0.4], [1, 0.35, 0.65], [1, 0.7, 0.15], [1, 1, 0.95], [0.06, 1, 0.8], [0.08, 1, 0.6]])
_BLOOD_VECTOR = np.array([0.13, 1, 0.75])
_SHAPE = CROP_PX, CROP_PX
_Sample = tuple[np.ndarray, np.ndarray]


def draw_sample(sampler: Sampler) -> tuple[np.ndarray, bool, np.ndarray]:
    """Return an (h, w, 3) uint8 image, whether it is fluorescence, and the `Quality` or `IGNORED` of each cell."""
    rng = sampler.rng
    is_fluorescence = rng.random() < _FLUORESCENCE_FRACTION
    values, labels = _draw_fluorescence(sampler) if is_fluorescence else _draw_brightfield(sampler)
    noise = rng.standard_normal((*_SHAPE, 1), np.float32) * sampler.draw_log_uniform(0.2, 3)
    image = (values + noise + 0.5).clip(0, 255).astype(np.uint8)
    if rng.random() < 0.25:
        _, encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(70, 98))])
        image = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
    centres = slice(QUALITY_CELL_PX // 2, None, QUALITY_CELL_PX)
    return image, is_fluorescence, labels[centres, centres]


def _draw_brightfield(sampler: Sampler) -> _Sample:
    rng = sampler.rng
    add_artefact = sampler.choose(_ARTEFACTS)
    density, labels = add_artefact(sampler, *sampler.draw_slide())
    lamp = rng.lognormal(0, 0.04, 3) * np.exp(rng.normal(0, 0.05) * np.array([1, 0, -1])) * rng.lognormal(0, 0.08)
    flare = rng.uniform(0, 18)
    values = cv2.transform(cv2.exp(-density.astype(np.float32)), np.diag(lamp * (QUALITY_WHITE - flare))) + flare
    is_grey = add_artefact in (_add_nothing, _add_blur) and rng.random() < 0.06
    return values[..., [1, 1, 1]] if is_grey else values, labels


def _draw_fluorescence(sampler: Sampler) -> _Sample:
    """Draw sharp nuclei on an uneven background, blurred ones, or a glow without any."""
    rng = sampler.rng
    nuclei = sampler.draw_crop(sampler.fluorescence).astype(np.float32) * sampler.draw_log_uniform(0.4, 1.5)
    field = cv2.GaussianBlur(sampler.draw_field(sampler.draw_log_uniform(5, 40)), (0, 0), 1.5)
    glow = (field + rng.uniform(0.5, 2.5)).clip(0)[..., None] + np.zeros_like(nuclei)
    kind = rng.random()
    if kind < 0.6:
        return nuclei + glow * sampler.draw_log_uniform(1, 20), np.full(_SHAPE, Quality.GOOD)
    if kind < 0.75:
        return glow * rng.uniform(30, 60), np.full(_SHAPE, Quality.BLUR)
    region = sampler.draw_region(10, 50)
    blurred = cv2.GaussianBlur(nuclei, (0, 0), rng.uniform(2.2, 5))
    has_nuclei = cv2.dilate(blurred[..., 0], np.ones((15, 15))) > blurred.min() + 40
    labels = _label_region(region * has_nuclei, Quality.BLUR, ignored_mask=region > 0.1)
    return interpolate_images(nuclei, blurred, region) + glow * rng.uniform(0, 5), labels


def _label_region(coverage: np.ndarray, quality: Quality, ignored_mask: np.ndarray | None = None) -> np.ndarray:
    """Label where `coverage` exceeds a half. Of the rest, `ignored_mask` or by default the fringe is ignored."""
    ignored_mask = coverage > 0.15 if ignored_mask is None else ignored_mask
    return np.where(coverage > 0.5, quality, np.where(ignored_mask, IGNORED, Quality.GOOD))


def _add_nothing(sampler: Sampler, density: np.ndarray, tissue_mask: np.ndarray) -> _Sample:
    return density, np.full(_SHAPE, Quality.GOOD)


def _draw_pen_vector(sampler: Sampler) -> np.ndarray:
    return np.asarray(sampler.choose(_PEN_VECTORS) * sampler.rng.lognormal(0, 0.15, 3), np.float32)


def _add_pen(sampler: Sampler, density: np.ndarray, tissue_mask: np.ndarray) -> _Sample:
    """Pen lies on the coverslip, so it is out of focus while the tissue below stays sharp."""
    coverage = sampler.draw_region(sampler.draw_log_uniform(3, 70))
    mottle = np.exp(sampler.rng.uniform(0, 0.25) * sampler.draw_field(sampler.draw_log_uniform(12, 60)))
    strength = coverage * mottle * sampler.draw_log_uniform(0.8, 3.2)
    visibility = strength * np.where(tissue_mask, 1, 5)
    return density + strength[..., None] * _draw_pen_vector(sampler), _label_region(visibility, Quality.INK)


def _add_ink(sampler: Sampler, density: np.ndarray, tissue_mask: np.ndarray) -> _Sample:
    """Surgical ink is in focus: opaque clumps of any size."""
    rng = sampler.rng
    region = sampler.draw_region(3, 14)
    field = sampler.draw_field(sampler.draw_log_uniform(3, 14)) + rng.uniform(0, 0.5) * sampler.draw_field(2)
    clumps = (rng.uniform(1.5, 6) * (field + rng.uniform(-0.8, 1.2))).clip(0, 1) * region
    colour = np.float32(1) if rng.random() < 0.5 else _draw_pen_vector(sampler) + np.array([0.2, 0.1, 0.1])
    ink = (colour * rng.lognormal(0, 0.07, 3) * rng.uniform(1.5, 3.5)).astype(np.float32)
    below = density * (1 - region[..., None]) if rng.random() < 0.5 else density
    return below + clumps[..., None] * ink, _label_region(region, Quality.INK)


def _add_dust(sampler: Sampler, density: np.ndarray, tissue_mask: np.ndarray) -> _Sample:
    """Colourless specks on glass. The label covers their surroundings, since a speck is smaller than a cell."""
    rng = sampler.rng
    glass = sampler.draw_region(1.5, 60) if rng.random() < 0.5 else np.ones(_SHAPE, np.float32)
    specks = np.zeros(_SHAPE, np.float32)
    for centre_xy in rng.integers(CROP_PX, size=(rng.integers(1, 9), 2)).tolist():
        axes_px = (rng.uniform(1, 3, 2) * sampler.draw_log_uniform(1, 3)).astype(int).tolist()
        cv2.ellipse(specks, centre_xy, axes_px, rng.uniform(0, 180), 0, 360, sampler.draw_log_uniform(0.08, 1.5), -1)
    specks = cv2.GaussianBlur(specks, (0, 0), sampler.draw_log_uniform(0.4, 2.5)) * glass
    surroundings = cv2.dilate((specks > 0.04).view(np.uint8), np.ones((19, 19))) * glass
    speckled = specks[..., None] * rng.lognormal(0, 0.05, 3).astype(np.float32)
    return interpolate_images(density, speckled, glass), _label_region(
        surroundings, Quality.DEBRIS, ignored_mask=glass > 0.5
    )


def _add_edge(sampler: Sampler, density: np.ndarray, tissue_mask: np.ndarray) -> _Sample:
    """The edge of a coverslip or of a bubble: colourless lines, with a shadow on one side."""
    rng = sampler.rng
    distance = sampler.draw_line_distance(rng.uniform(0, 5))
    shadow = (distance / sampler.draw_log_uniform(1, 20)).clip(0, 1) * max(rng.uniform(-0.3, 0.35), 0)
    lines = np.zeros(_SHAPE, np.float32)
    for _ in range(rng.integers(1, 4)):
        profile = (distance - rng.normal(0, 10) + rng.uniform(0, 2) * sampler.draw_field(20)) / rng.uniform(0.7, 9)
        lines += np.exp(-np.square(profile).clip(max=30)) * sampler.draw_log_uniform(0.25, 3)
    if rng.random() < 0.6:
        glass = (distance / 1.5 + rng.uniform(0, 60)).clip(0, 1)
        density, tissue_mask = density * (1 - glass[..., None]), tissue_mask & (glass < 0.5)
    visibility = np.where(tissue_mask, lines, 5 * cv2.dilate(lines, np.ones((7, 7))))
    labels = _label_region(visibility, Quality.DEBRIS, (visibility > 0.15) | ((shadow > 0) & ~tissue_mask))
    return density + (lines + shadow)[..., None] * rng.lognormal(0, 0.04, 3).astype(np.float32), labels


def _add_fold(sampler: Sampler, density: np.ndarray, tissue_mask: np.ndarray) -> _Sample:
    """A fold has two more layers of the same section, which lie outside the focal plane."""
    rng = sampler.rng
    density = sampler.draw_section()
    distance = sampler.draw_line_distance(rng.uniform(0, 5))
    half_width_px = sampler.draw_log_uniform(6, 35)
    depth = half_width_px - np.abs(distance) + rng.uniform(0, 1.2) * sampler.draw_field(6)
    coverage = (depth / rng.uniform(1, 4) + 0.5).clip(0, 1)
    layers = cv2.GaussianBlur(density[::-1] + density[:, ::-1], (0, 0), rng.uniform(0.4, 2.5)) * rng.uniform(0.9, 1.8)
    creases = 1 + rng.uniform(0, 0.3) * np.cos(distance / rng.uniform(1, 5))
    _, green, blue, _ = cv2.mean(density + layers)
    is_visible = green > max(2, blue)  # a paler fold looks like a band of epithelium, and a brown one like strong DAB
    labels = _label_region(coverage * is_visible, Quality.FOLD, coverage > 0.15)
    return density + layers * (coverage * creases)[..., None], labels


def _add_blood(sampler: Sampler, density: np.ndarray, tissue_mask: np.ndarray) -> _Sample:
    """A pool of erythrocytes, drawn at twice the size: discs with a dark rim and a pale centre."""
    rng = sampler.rng
    radius_px = rng.uniform(4, 8)
    cells: np.ndarray = np.zeros((2 * CROP_PX, 2 * CROP_PX), np.float32)
    count = int(cells.size / (np.pi * radius_px**2) * sampler.draw_log_uniform(0.4, 2.2))
    rim, pallor, spread = rng.uniform([1, 0.5, 0], [1.5, 1, 0.25])
    strengths = rng.lognormal(0, spread, count).tolist()
    for centre_xy, strength in zip(rng.integers(len(cells), size=(count, 2)).tolist(), strengths, strict=True):
        for fraction, gain in ((1, rim), (0.82, 1), (0.35, pallor)):
            cv2.circle(cells, centre_xy, round(radius_px * fraction), gain * strength, -1)
    cells = cv2.GaussianBlur(cv2.resize(cells, _SHAPE, interpolation=cv2.INTER_AREA), (0, 0), rng.uniform(0.2, 0.7))
    colour = _BLOOD_VECTOR * rng.lognormal(0, [0.45, 0.05, 0.15]) * rng.uniform(0.8, 2)
    pool = sampler.draw_region(2, 35)
    blood = cells[..., None] * colour.astype(np.float32)
    return interpolate_images(density, blood, pool), _label_region(pool, Quality.BLOOD)


def _add_blur(sampler: Sampler, density: np.ndarray, tissue_mask: np.ndarray) -> _Sample:
    rng = sampler.rng
    quality = sampler.choose([Quality.SOFT, Quality.BLUR])
    sd_px = rng.uniform(0.65, 1) if quality == Quality.SOFT else sampler.draw_log_uniform(1.3, 5)
    region = sampler.draw_region(sampler.draw_log_uniform(1, 20), 50)
    blurred = -cv2.log(cv2.GaussianBlur(cv2.exp(-density), (0, 0), sd_px))
    return interpolate_images(density, blurred, region), _label_region(region * tissue_mask, quality, region > 0.15)


# Repeated in proportion to their frequency.
_ARTEFACTS = [
    *[_add_nothing] * 9,
    *[_add_pen] * 5,
    *[_add_blur] * 5,
    *[_add_fold] * 3,
    *[_add_blood] * 2,
    *[_add_ink, _add_dust, _add_edge],
]
