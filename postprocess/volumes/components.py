"""Removal of the spurious connected components that a network predicts far from an organ."""

from collections.abc import Mapping

import numpy as np
import scipy

from dotseg.postprocess.volumes.metrics import find_class_boxes
from dotseg.postprocess.volumes.soft_mask import MAX_UNCERTAINTY, SoftMask, decode_probabilities

_MIN_COMPONENT_FRACTION = 0.25  # of the class's largest component, so that both of a pair of organs are kept


def remove_small_components(mask: SoftMask, probability_exponents: Mapping[int, float]) -> SoftMask:
    """Return `mask` without the 26-connected components that are below a quarter of their class's largest.

    Removed voxels become background of the maximum uncertainty, so that clicks restore them easily.

    Args:
        probability_exponents: By label, for the classes to filter. A component's size is the sum of its voxels'
            probabilities to this power. 0 counts voxels, and more discounts a component of low probability.
    """
    if not probability_exponents:
        return mask
    labels, uncertainty = cleaned = mask.copy()
    for label, box in find_class_boxes(mask.labels).items():
        if label in probability_exponents:
            organ_mask = labels[box] == label
            component_ids = scipy.ndimage.label(organ_mask, np.ones((3, 3, 3)))[0][organ_mask]  # (organ voxels,)
            weights = decode_probabilities(uncertainty[box][organ_mask]) ** probability_exponents[label]
            sizes = np.bincount(component_ids, weights)
            is_removed = np.zeros_like(organ_mask)
            is_removed[organ_mask] = sizes[component_ids] < _MIN_COMPONENT_FRACTION * sizes.max()
            labels[box][is_removed] = 0
            uncertainty[box][is_removed] = MAX_UNCERTAINTY
    return cleaned
