"""Generated CT-like scans with a known organ, for the demo and the tests."""

from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from dotseg.datamodules.volumes.nifti import write_nifti

SPACING_MM = (2.0, 2.0, 3.0)


def generate_scan(shape: tuple[int, int, int], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Generate int16 Hounsfield units and uint8 labels: an irregular organ, a vessel as bright as it, and a spine."""
    position = np.stack(np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij"), -1)

    def make_cylinder(x: float, y: float, radius: float) -> np.ndarray:
        return np.hypot(position[..., 0] - x, position[..., 1] - y) < radius

    surface_noise = ndimage.gaussian_filter(rng.normal(size=shape), 3)
    centred = position - rng.uniform(-0.15, 0.15, 3) - (0, 0.2, 0)
    rotated = centred @ Rotation.from_rotvec(rng.normal(0, 0.3, 3)).as_matrix()
    semi_axes = rng.uniform((0.4, 0.22, 0.45), (0.55, 0.32, 0.65))
    organ = np.linalg.norm(rotated / semi_axes, axis=-1) + 0.08 * surface_noise / surface_noise.std() < 1
    vessel = make_cylinder(rng.uniform(0.3, 0.45), -0.4, 0.13)
    spine = make_cylinder(0, -0.62, 0.18)
    body = make_cylinder(0, 0, 0.95)
    hu = ndimage.gaussian_filter(np.select([organ, vessel, spine, body], [110.0, 110.0, 600.0, 0.0], -1000.0), 0.6)
    return (hu + rng.normal(0, 25, shape)).astype(np.int16), organ.astype(np.uint8)


def write_scans(directory: Path, scan_count: int, shape: tuple[int, int, int], seed: int) -> None:
    """Write generated NIfTI scans to `directory`/images, and their label volumes to `directory`/labels."""
    rng = np.random.default_rng(seed)
    for index in range(scan_count):
        for name, voxels in zip(("images", "labels"), generate_scan(shape, rng), strict=True):
            write_nifti(directory / name / f"scan_{seed}_{index}.nii.gz", voxels, np.diag([*SPACING_MM, 1]))
