"""The augmentation of nuclei images, for both the MMDetection pipelines and dotseg's networks."""

import albumentations
import numpy as np


class Augmentation:
    """A random crop, the eight flips and rotations, and colour jitter. None of them resamples a dot.

    Args:
        crop_px: The side of the crop. With None, only the colours change.
    """

    def __init__(self, crop_px: int | None) -> None:
        crop = (
            [albumentations.RandomCrop(crop_px, crop_px, pad_if_needed=True, fill=255), albumentations.D4()]
            if crop_px
            else []
        )
        self.compose = albumentations.Compose(
            [
                *crop,
                albumentations.ColorJitter(brightness=0.2, contrast=0.25, saturation=0.4, hue=0.06, p=0.8),
                albumentations.RGBShift((-25, 25), (-25, 25), (-25, 25), p=0.5),
                albumentations.GaussianBlur(sigma_limit=(0.3, 1.2), p=0.2),
            ]
        )

    def __call__(self, image: np.ndarray, mask: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Transform an (H, W, 3) uint8 image and an (H, W) integer mask together.

        Pixels with a negative mask value are unannotated. They are painted white, which makes them true background.
        """
        # One seed for all would give each transform the same draws, and so correlate them.
        rng = np.random.default_rng(seed)
        for transform in self.compose.transforms:
            transform.set_random_seed(int(rng.integers(2**32)))
        if mask.dtype.kind == "i" and (unknown := mask < 0).any():
            image, mask = np.where(unknown[..., None], np.uint8(255), image), mask.clip(0)
        result = self.compose(image=np.asarray(image), mask=np.asarray(mask))
        return result["image"], result["mask"]
