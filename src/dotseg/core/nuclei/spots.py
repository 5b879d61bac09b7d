"""The encoding of clicks as an input channel of the tracer, for both training and inference."""

import cv2
import numpy as np

CENTRED_SPREAD = 0.25  # of clicks aimed at the centroid; uniformly distributed clicks have a spread of 1
_IMPULSE = 5120  # about 204 at the peak, after blurring
_SIGMA_PX = 2


def add_click_channel(image: np.ndarray, points_xy: np.ndarray) -> np.ndarray:
    """Stack an (H, W, 3) uint8 image and a Gaussian heatmap of its (N, 2) clicks into (4, H, W) uint8."""
    impulses = np.zeros(image.shape[:2], np.float32)
    rows, columns = np.rint(points_xy[:, ::-1]).astype(int).clip(0, np.array(impulses.shape) - 1).T
    impulses[rows, columns] = _IMPULSE
    heatmap = cv2.GaussianBlur(impulses, (0, 0), _SIGMA_PX).clip(0, 255).astype(np.uint8)
    return np.stack([*np.moveaxis(image, 2, 0), heatmap])
