"""Adapting a network's probabilities to the intensities of the one scan that they are for.

An organ's intensity varies more between scans than within one, which a network learns poorly from few scans. Its own
prediction gives the organ's histogram in this scan, and that of the surroundings, which then decide uncertain cells.
"""

import numpy as np
from scipy import ndimage

from dotseg.postprocess.volumes.diffusion import diffuse_within_edges
from dotseg.postprocess.volumes.metrics import find_class_boxes

# Lengths are in cells, and intensities in standard deviations of the organ's. All values were chosen on training scans.
_ORGAN_PROBABILITY = 0.5
_SURROUNDINGS_PROBABILITY = 0.005  # below which a cell is too far from the organ to enter a histogram
_BOX_MARGIN = 5
_INTENSITY_RANGE = 8
_BINS_PER_INTENSITY = 2
_MAX_LOG_RATIO = 2.0
_LOG_RATIO_WEIGHT = 0.8
_MAX_DIFFUSION_LENGTH = 0.8
_DIFFUSION_STEP_COUNT = 4
_EDGE_CONTRAST = 0.6


def adapt_probabilities(probabilities: np.ndarray, image: np.ndarray) -> None:
    """Update (C + 1, X, Y, Z) probabilities in place, from an (X, Y, Z) image. Channel 0 is the background."""
    background, *organs = probabilities
    for organ in organs:
        if tight_box := find_class_boxes((organ > _ORGAN_PROBABILITY).view(np.uint8)).get(1):
            box = tuple(slice(max(span.start - _BOX_MARGIN, 0), span.stop + _BOX_MARGIN) for span in tight_box)
            adapted = _adapt_organ(organ[box], image[box])
            background[box] -= adapted - organ[box]
            organ[box] = adapted
    background.clip(0, out=background)
    probabilities /= probabilities.sum(0)


def _adapt_organ(probabilities: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return one organ's new (x, y, z) probabilities."""
    organ_mask = probabilities > _ORGAN_PROBABILITY
    low, high = np.percentile(image[organ_mask], [16, 84]).tolist()
    if low == high:
        return probabilities
    image = (2 * image - low - high) / (high - low)
    weighted = probabilities * _compute_likelihood_ratios(probabilities, image)
    adapted = weighted / (weighted + 1 - probabilities)
    diffuse_within_edges(adapted, image, _choose_diffusion_lengths(organ_mask), _EDGE_CONTRAST, _DIFFUSION_STEP_COUNT)
    return adapted


def _choose_diffusion_lengths(organ_mask: np.ndarray) -> np.ndarray:
    """Return (3,) lengths, which are shorter for a thin organ, since diffusion would erode it."""
    face_count = sum(np.count_nonzero(np.diff(organ_mask, axis=axis)) for axis in range(3))
    volume_to_surface_ratio = np.count_nonzero(organ_mask) / max(face_count, 1)
    return np.full(3, _MAX_DIFFUSION_LENGTH * min(volume_to_surface_ratio, 1))


def _compute_likelihood_ratios(probabilities: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return (x, y, z) tempered ratios of each intensity's frequency in the organ to that in its surroundings."""
    bins = (_BINS_PER_INTENSITY * (image.clip(-_INTENSITY_RANGE, _INTENSITY_RANGE) + _INTENSITY_RANGE)).astype(np.uint8)
    bin_count = 2 * _INTENSITY_RANGE * _BINS_PER_INTENSITY + 1
    is_near = probabilities > _SURROUNDINGS_PROBABILITY
    near_bins, weights = bins[is_near], probabilities[is_near]  # (N,)
    histograms = np.array([np.bincount(near_bins, part, bin_count) for part in (weights, 1 - weights)])
    histograms = ndimage.gaussian_filter1d(histograms, 1) + 1  # (2, bins)
    of_organ, of_surroundings = histograms / histograms.sum(1, keepdims=True)
    log_ratios = np.log(of_organ / of_surroundings).clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    # Centred on the uncertain cells, the ratios move the boundary without changing the volume, to first order.
    log_ratios -= np.average(log_ratios[near_bins], weights=weights * (1 - weights) + 1e-9)
    return np.exp(_LOG_RATIO_WEIGHT * log_ratios).astype(np.float32)[bins]
