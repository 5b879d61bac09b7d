"""Edge-preserving diffusion, guided by an image."""

import numpy as np

_MAX_STABLE_RATE = 0.3
_MAX_EXPONENT = 14  # avoids slow subnormal conductances


def diffuse_within_edges(
    values: np.ndarray, image: np.ndarray, lengths: np.ndarray, edge_contrast: float, step_count: int
) -> None:
    """Diffuse (X, Y, Z) `values` in place, between neighbouring voxels of similar intensity in `image`.

    Args:
        lengths: (3,) in voxels. Their squares are the diffusion times in uniform tissue.
        edge_contrast: The intensity difference above which diffusion stops.
    """
    rates = (lengths**2 / step_count).tolist()
    conductances = []
    for axis, rate in enumerate(rates):
        exponents = np.minimum(0.5 * (np.diff(image, axis=axis) / edge_contrast) ** 2, _MAX_EXPONENT)
        conductances.append(np.minimum(rate * np.exp(-exponents), _MAX_STABLE_RATE))
    for _ in range(step_count):
        for axis, conductance in enumerate(conductances):
            flow = np.moveaxis(conductance * np.diff(values, axis=axis), axis, 0)
            planes = np.moveaxis(values, axis, 0)
            planes[:-1] += flow
            planes[1:] -= flow
