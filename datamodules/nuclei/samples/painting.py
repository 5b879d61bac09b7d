"""Synthetic nuclei with exact outlines, composited into real tissue in that tissue's colours.

The tissue's high-frequency texture is blended into them. Otherwise a network learns that real texture means background.
All colours are optical densities, and all lengths are pixels at the working scale.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np

from dotseg.core.nuclei.outlines import RADIUS_PX
from dotseg.datamodules.nuclei.scale import compute_optical_density
from dotseg.postprocess.nuclei.tiling import Window

_GROUPS_PER_CROP = 4  # the nuclei of a group share one style
_MAX_PLACEMENT_ATTEMPTS = 30
_MAX_OVERLAP_FRACTION = 0.15
_MIN_AREA_PX = 8
_INSET_PX = 0.15  # of the labels, which offsets the tracer's outward bias on real nuclei


def sample_palette(image: np.ndarray, points_xy: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample the colours of the nuclei at (N, 2) clicks in an (H, W, 3) uint8 image.

    Returns:
        (N, 3, 3): for each click, the RGB optical densities of the centre, the darkest chromatin and the background.
    """

    def sample_sorted_colours(inner_radii: float, outer_radii: float) -> np.ndarray:
        angles = rng.uniform(0, 2 * np.pi, (len(points_xy), 48))
        radii_px = RADIUS_PX * np.sqrt(rng.uniform(inner_radii**2, outer_radii**2, angles.shape))
        columns = np.rint(points_xy[:, :1] + radii_px * np.cos(angles)).astype(int).clip(0, image.shape[1] - 1)
        rows = np.rint(points_xy[:, 1:] + radii_px * np.sin(angles)).astype(int).clip(0, image.shape[0] - 1)
        colours = compute_optical_density(image[rows, columns])
        return np.take_along_axis(colours, colours.sum(2).argsort(1)[..., None], 1)  # from light to dark

    centre = sample_sorted_colours(0, 0.5)[:, 12:40].mean(1)
    chromatin = sample_sorted_colours(0, 0.9)[:, -7:].mean(1)
    background = sample_sorted_colours(1.3, 2.2)[:, 8:32].mean(1)
    return np.stack([centre, chromatin, background], 1)


def paint_nuclei(
    image: np.ndarray, points_xy: np.ndarray, colours: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Composite synthetic nuclei into an (H, W, 3) uint8 image.

    Args:
        points_xy: The (N, 2) clicks on real nuclei, which the synthetic ones avoid.
        colours: The result of `sample_palette`.

    Returns:
        The new image, the (H, W) label image of the synthetic nuclei, and the clicks whose nuclei remain visible.
    """
    canvas = _Canvas(image, points_xy, rng)
    for _ in range(_GROUPS_PER_CROP):
        canvas.add_group(_NucleusStyle.from_palette(colours, rng))
    return canvas.render_image(), canvas.labels, canvas.points_xy


@dataclass(frozen=True)
class _NucleusStyle:
    """The parameters that the nuclei of one group share."""

    centre_colour: np.ndarray
    chromatin_colour: np.ndarray
    background_colour: np.ndarray
    radius_px: float
    log_aspect: float
    angle: float
    texture_amplitude: float
    edge_px: float
    is_hollow: bool
    has_halo: bool
    is_crowded: bool

    @classmethod
    def from_palette(cls, colours: np.ndarray, rng: np.random.Generator) -> Self:
        centre_colour, chromatin_colour, background_colour = colours[rng.integers(len(colours))]
        return cls(
            centre_colour,
            chromatin_colour,
            background_colour,
            radius_px=RADIUS_PX * rng.lognormal(0.05, 0.38),
            log_aspect=abs(rng.normal(0, 0.55)),
            angle=rng.uniform(0, np.pi),
            texture_amplitude=rng.uniform(0.03, 0.25),
            edge_px=rng.uniform(0.6, 1.8),
            is_hollow=rng.random() < 0.4,
            has_halo=rng.random() < 0.25,
            is_crowded=rng.random() < 0.5,
        )


class _Shape(NamedTuple):
    """For each pixel of `window`: the signed distance to the outline, positive inside, and the local coordinates."""

    window: Window
    depth_px: np.ndarray
    major_axis_px: np.ndarray
    minor_axis_px: np.ndarray


class _Canvas:
    def __init__(self, image: np.ndarray, points_xy: np.ndarray, rng: np.random.Generator) -> None:
        self.image = image
        self.points_xy = points_xy
        self.rng = rng
        self.density = compute_optical_density(image)
        self.texture = self.density - cv2.GaussianBlur(self.density, (0, 0), 0.4 * RADIUS_PX)
        height, width = image.shape[:2]
        self.x, self.y = np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32))
        self.coverage = np.zeros_like(self.x)
        self.texture_weight = np.zeros_like(self.x)
        self.labels = np.zeros((height, width), np.int32)
        self.occupied_mask = np.zeros((height, width), np.uint8)
        for x, y in points_xy:
            cv2.circle(self.occupied_mask, (int(x), int(y)), int(0.9 * RADIUS_PX), (1,), cv2.FILLED)
        self.fine_noise = self._generate_noise(rng.uniform(1, 2))
        self.medium_noise = self._generate_noise(rng.uniform(2, 4))
        self.coarse_noise = self._generate_noise(RADIUS_PX * rng.uniform(0.6, 1.2))
        self.warp_x = self._generate_noise(RADIUS_PX * rng.uniform(0.6, 1.2))
        self.warp_y = self._generate_noise(RADIUS_PX * rng.uniform(0.6, 1.2))

    def add_group(self, style: _NucleusStyle) -> None:
        rng = self.rng
        size_xy = np.array(self.x.shape[::-1])
        cluster_xy = rng.uniform(0, size_xy)
        cluster_radius_px = style.radius_px * rng.uniform(2, 4)
        if style.is_crowded:
            self._add_cytoplasm(style, cluster_xy, cluster_radius_px)
        remaining_count = rng.integers(3, 9) if style.is_crowded else 3
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            centre_xy = (
                rng.normal(cluster_xy, 0.55 * cluster_radius_px) if style.is_crowded else rng.uniform(0, size_xy)
            )
            x, y = centre_xy.tolist()
            is_in_image = 0 <= x < size_xy[0] and 0 <= y < size_xy[1]
            if remaining_count and is_in_image and not self.occupied_mask[int(y), int(x)]:
                remaining_count -= self._add_nucleus(style, x, y)

    def render_image(self) -> np.ndarray:
        """Convert to transmitted light, add defocus, texture and noise, and blend with the original image."""
        light = cv2.GaussianBlur(256 * np.exp(-self.density.clip(0)) - 1, (0, 0), self.rng.uniform(0.3, 1.4))
        light *= np.exp(-self.texture_weight[..., None] * self.texture)
        light += self.rng.uniform(0, 3) * self.fine_noise[::-1, :, None]
        return (self.image + self.coverage[..., None] * (light - self.image)).clip(0, 255).astype(np.uint8)

    def _generate_noise(self, grain_px: float) -> np.ndarray:
        height, width = self.x.shape
        cells = self.rng.standard_normal((int(height / grain_px) + 4, int(width / grain_px) + 4), np.float32)
        return 1.15 * cv2.resize(cells, None, fx=grain_px, fy=grain_px, interpolation=cv2.INTER_CUBIC)[:height, :width]

    def _blend_colour(
        self, window: Window, colour: np.ndarray, opacity: np.ndarray, texture_weight: float = 0.0
    ) -> None:
        self.density[window] += opacity[..., None] * (colour - self.density[window])
        self.texture_weight[window] += opacity * (texture_weight - self.texture_weight[window])
        self.coverage[window] = np.maximum(self.coverage[window], opacity)

    def _add_cytoplasm(self, style: _NucleusStyle, centre_xy: np.ndarray, radius_px: float) -> None:
        """Add the cytoplasm of a cluster, which is darker than the stroma and covers the real nuclei under it."""
        uniform = self.rng.uniform
        x, y = centre_xy.tolist()
        depth_px = radius_px - np.hypot(self.x - x + 3 * self.warp_x, self.y - y + 3 * self.warp_y)
        opacity = (depth_px / uniform(1, 6)).clip(0, 1) * (self.labels == 0)
        grain = (
            1
            + uniform(0.02, 0.12) * self.medium_noise
            + uniform(0.02, 0.1) * self.fine_noise
            + uniform(0, 0.15) * self.warp_x[::-1]
        )
        colour = style.background_colour + uniform(0, 0.5) * (style.centre_colour - style.background_colour)
        self._blend_colour(np.s_[:, :], colour * grain[..., None], opacity)
        self.occupied_mask[opacity > 0.5] = 0
        columns, rows = self.points_xy.astype(int).T
        self.points_xy = self.points_xy[opacity[rows, columns] <= 0.5]

    def _add_nucleus(self, style: _NucleusStyle, x: float, y: float) -> bool:
        """Return False, and draw nothing, if the sampled shape is too small or overlaps other nuclei."""
        rng = self.rng
        shape = self._sample_shape(style, x, y)
        window, depth_px = shape.window, shape.depth_px
        is_inside = depth_px > 0
        if is_inside.sum() < _MIN_AREA_PX or self.occupied_mask[window][is_inside].mean() > _MAX_OVERLAP_FRACTION:
            return False
        if style.has_halo:
            halo_depth_px = depth_px + RADIUS_PX * rng.uniform(0.15, 0.7) * (1 + 0.4 * self.coarse_noise[window])
            opacity = (halo_depth_px / 1.5).clip(0, 1) * (self.occupied_mask[window] == 0) * rng.uniform(0.4, 1)
            self._blend_colour(window, style.background_colour * rng.uniform(0.1, 1.2), opacity)
        opacity = (0.5 + depth_px / (style.edge_px * np.exp(0.35 * self.coarse_noise[window]))).clip(0, 1)
        if rng.random() < 0.2:
            opacity *= rng.uniform(0.5, 1)
        colour = self._render_chromatin(style, shape)
        self._blend_colour(window, colour, opacity, texture_weight=rng.uniform(0, 1.5))
        blur_margin = (depth_px + 2.5).clip(0, 1)
        self.coverage[window] = np.maximum(self.coverage[window], blur_margin)
        self.labels[window][depth_px > _INSET_PX] = self.labels.max() + 1
        self.occupied_mask[window][is_inside] = 1
        return True

    def _sample_shape(self, style: _NucleusStyle, x: float, y: float) -> _Shape:
        """Sample a bent, tapered and elastically deformed ellipse around (x, y)."""
        rng = self.rng
        radius_px = min(max(style.radius_px * rng.lognormal(0, 0.2), 0.3 * RADIUS_PX), 3 * RADIUS_PX)
        elongation = float(np.exp((style.log_aspect + abs(rng.normal(0, 0.25))) / 2))
        semi_major_px = radius_px * elongation
        semi_minor_px = max(radius_px / elongation, 1.5)
        reach_px = int(1.2 * semi_major_px + 0.8 * RADIUS_PX)
        rows = slice(max(int(y) - reach_px, 0), int(y) + reach_px + 1)
        columns = slice(max(int(x) - reach_px, 0), int(x) + reach_px + 1)
        window = rows, columns

        deformation_px = rng.uniform(0.02, 0.13) * semi_minor_px
        angle = rng.normal(style.angle, 0.5)
        dx = self.x[window] - x + deformation_px * self.warp_x[window]
        dy = self.y[window] - y + deformation_px * self.warp_y[window]
        cos, sin = float(np.cos(angle)), float(np.sin(angle))
        major_axis_px = dx * cos + dy * sin
        minor_axis_px = dy * cos - dx * sin

        # The outline is the unit circle in (u, v).
        u = major_axis_px / semi_major_px
        taper = 1 + rng.normal(0, 0.15) * u.clip(-1.5, 1.5) + rng.uniform(0, 0.3) * np.minimum(u * u, 2)
        v = (minor_axis_px / semi_minor_px + rng.normal(0, 0.18) * (u * u - 0.3)) * taper
        level = np.hypot(u, v) + 1e-6
        depth_px = (1 - level) * level / (np.hypot(u / semi_major_px, v / semi_minor_px) + 1e-6)
        return _Shape(window, depth_px, major_axis_px, minor_axis_px)

    def _render_chromatin(self, style: _NucleusStyle, shape: _Shape) -> np.ndarray:
        """Return the (h, w, 3) colours of a nucleus with an irregular rim, chromatin clumps and nucleoli."""
        uniform = self.rng.uniform
        fine = self.fine_noise[shape.window]
        medium = self.medium_noise[shape.window]
        coarse = self.coarse_noise[shape.window]
        if style.is_hollow:
            body_colour = style.background_colour * uniform(0.3, 1)
            body_colour = body_colour + uniform(0, 0.6) * (style.centre_colour - style.background_colour)
            rim_strength = uniform(0.5, 1.1)
            clump_strength = 2.5
        else:
            body_colour = style.centre_colour + uniform() * (style.chromatin_colour - style.centre_colour)
            body_colour = body_colour * uniform(0.85, 1.15)
            rim_strength = uniform(0, 0.9)
            clump_strength = 1

        clump_noise = fine * uniform(0.3, 1) + medium * uniform(0.3, 1) + coarse * uniform(0, 0.7)
        clumps = style.texture_amplitude * clump_strength * clump_noise
        rim = (uniform(0.8, 2.2) - shape.depth_px + 0.3 * medium).clip(0, 1)
        rim = rim * (rim_strength + 0.25 * coarse + 0.15 * medium).clip(0, 1)
        chromatin = np.maximum(rim, clumps.clip(max=1))

        max_depth_px = float(shape.depth_px.max())
        for _ in range(self.rng.integers(3)):
            major_offsets_px = shape.major_axis_px - uniform(-0.6, 0.6) * max_depth_px
            minor_offsets_px = shape.minor_axis_px - uniform(-0.5, 0.5) * max_depth_px
            distances_px = np.hypot(major_offsets_px, minor_offsets_px)
            nucleolus = np.minimum(uniform(0.1, 0.33) * max_depth_px - distances_px + 0.5, 1) * uniform(0.5, 1.2)
            chromatin = np.maximum(chromatin, nucleolus)

        colour = body_colour + chromatin[..., None] * (style.chromatin_colour * uniform(0.8, 1.1) - body_colour)
        return colour * (1 + style.texture_amplitude / 2 * (fine + medium))[..., None]
