"""A simulated annotator, who corrects the model's nuclei according to a complete set of clicks."""

import numpy as np
import scipy

_MAX_MATCH_RADII = 1.5


def snap_clicks_to_nuclei(clicks_xy: np.ndarray, nuclei_xy: np.ndarray, radius_px: float) -> np.ndarray:
    """Move each click onto the predicted nucleus that it marks, as an annotator keeps a correct suggestion where it is.

    A click and a nucleus match if each is the other's nearest. Both arguments are (N, 2) pixel indices.
    """
    if not (len(clicks_xy) and len(nuclei_xy)):
        return clicks_xy
    distances_px, nearest_nuclei = scipy.spatial.KDTree(nuclei_xy).query(clicks_xy)
    _, nearest_clicks = scipy.spatial.KDTree(clicks_xy).query(nuclei_xy)
    is_mutual = nearest_clicks[nearest_nuclei] == np.arange(len(clicks_xy))
    is_matched = is_mutual & (distances_px <= _MAX_MATCH_RADII * radius_px)
    return np.where(is_matched[:, None], nuclei_xy[nearest_nuclei], clicks_xy)
