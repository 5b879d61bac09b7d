"""Regions given as an image that is 0 outside them: a binary mask, a label image, or a mask with soft edges."""

from pathlib import Path

import numpy as np
import scipy
import shapely

from dotseg.core.errors import DotsegError
from dotseg.core.nuclei.instances import extract_instances
from dotseg.datamodules.nuclei.clicks.annotations import Area, check_declared_size
from dotseg.datamodules.nuclei.masks import LABEL_SUFFIXES, read_pixel_values
from dotseg.postprocess.nuclei.formats.outline_files import extract_polygons

_LOSSY_SUFFIXES = (".jpg", ".jpeg")
MASK_SUFFIXES = (*LABEL_SUFFIXES, *_LOSSY_SUFFIXES)
_MIN_DOWNSAMPLE = 1.9  # of a pyramid level. A mask that is nearer to the image's size belongs to another image.
# Of the pixels on an edge. In a label image, only those where three regions meet lie between two other values.
_MIN_SOFT_EDGE_FRACTION = 0.15
_MIN_PLATEAU_AREA_PX = 25


def read_mask_regions(path: Path, image_shape_hw: tuple[int, int]) -> list[Area]:
    """Trace a mask's regions, in the pixels of the image that it belongs to.

    A label image gives one region per value. A mask with soft edges is thresholded at half its maximum. The mask may
    be smaller than the image by any factor from 2, as a slide's lower pyramid level is.
    """
    values = _convert_to_grey(path, read_pixel_values(path))
    scale_xy = _compute_scale(path, values.shape, image_shape_hw)
    labels = _convert_to_labels(path, values)
    label_values = np.unique(labels[labels > 0])
    areas = []
    for value, instance in zip(label_values, extract_instances(labels), strict=True):
        name = f"region {value if len(label_values) > 1 else 1}"
        for shell, *holes in extract_polygons(instance):
            areas.append(Area(shapely.transform(shapely.Polygon(shell, holes), lambda xy: xy * scale_xy), name=name))
    return areas


def _compute_scale(path: Path, mask_shape_hw: tuple[int, ...], image_shape_hw: tuple[int, int]) -> np.ndarray:
    """Return the (x, y) factors from the mask's pixels to the image's."""
    mask_size_xy = np.array(mask_shape_hw[::-1])
    image_size_xy = np.array(image_shape_hw[::-1])
    scale_xy = image_size_xy / mask_size_xy
    # One downsample must explain both sides, each of which may have been rounded up or down.
    min_downsample = (image_size_xy / (mask_size_xy + 1)).max()
    max_downsample = (image_size_xy / np.maximum(mask_size_xy - 1, 1)).min()
    if scale_xy.min() < _MIN_DOWNSAMPLE or min_downsample > max_downsample:
        check_declared_size(path, (mask_shape_hw[1], mask_shape_hw[0]), image_shape_hw)
    return np.asarray(scale_xy)


def _convert_to_grey(path: Path, values: np.ndarray) -> np.ndarray:
    """Return (H, W) values. Paint programs save a mask with colour channels, or as strokes on a transparent layer."""
    if values.ndim == 2:
        return values
    if values.ndim != 3 or values.shape[2] > 4:
        raise DotsegError(f"{path}: has shape {values.shape}; a mask of regions has one channel")
    if values.shape[2] in (2, 4):
        values, alpha = values[..., :-1], values[..., -1]
        if alpha.min() == 0 < alpha.max():
            return alpha
    if np.ptp(values, axis=2).any():
        raise DotsegError(f"{path}: is in colour; save a mask of regions in grey, with 0 outside them")
    return values[..., 0]


def _convert_to_labels(path: Path, values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all() or values.min() < 0:
        raise DotsegError(f"{path}: holds negative or non-finite values; a mask is 0 outside its regions")
    if values.dtype == bool:
        return values.astype(np.uint8)
    is_fractional = values.dtype.kind == "f" and bool(np.any(values % 1 != 0))
    is_lossy = path.suffix.lower() in _LOSSY_SUFFIXES
    if not (is_fractional or is_lossy or _has_soft_edges(values)):
        return values if values.dtype.kind in "iu" else values.astype(np.int64)

    max_value = float(values.max())
    is_flat = scipy.ndimage.minimum_filter(values, 5) == scipy.ndimage.maximum_filter(values, 5)
    is_intermediate_plateau = is_flat & (values > 0.1 * max_value) & (values < 0.9 * max_value)
    if not is_fractional and np.count_nonzero(is_intermediate_plateau) >= _MIN_PLATEAU_AREA_PX:
        raise DotsegError(
            f"{path}: has regions of several values with soft edges, which cannot be told apart; "
            "save it as PNG or TIFF, and resize it with nearest-neighbour interpolation"
        )
    return (values > max_value / 2).astype(np.uint8)


def _has_soft_edges(values: np.ndarray) -> bool:
    local_min = scipy.ndimage.minimum_filter(values, 3)
    local_max = scipy.ndimage.maximum_filter(values, 3)
    ramp_count = np.count_nonzero((local_min < values) & (values < local_max))
    return bool(ramp_count > _MIN_SOFT_EDGE_FRACTION * np.count_nonzero(local_min < local_max))
