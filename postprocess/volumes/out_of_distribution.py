"""Out-of-distribution detection: whether a predicted organ resembles those of the training scans."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import scipy

from dotseg.core.settings import Settings
from dotseg.postprocess.volumes.metrics import find_class_boxes

_MIN_SCANS = 5
_SIGNIFICANCE_LEVEL = 2e-4  # for a normally distributed feature; real ones have heavier tails
_MIN_SD = 0.08  # in normalised intensity or log volume
_SIDES_LIMIT_FRACTION = 0.6  # of the limit, for the root mean square over the six sides
_UNCERTAINTY_FACTOR = 1.5  # times the maximum over the training scans
_MAX_SAMPLED_VOXELS = 20_000


class OrganFeatures(Settings):
    """The features of one organ in one scan. Intensities are those of the preprocessed image.

    Attributes:
        log_volume: The natural logarithm of the volume in mL.
        intensity: The mean intensity in each sequence.
        sides: For each of six directions and each sequence, the adjacent tissue's intensity minus the organ's.
        doubt: The uncertainty: 1 minus the Dice that the model's probabilities imply.
    """

    log_volume: float
    intensity: list[float]
    sides: list[float]
    doubt: float


def compute_organ_features(
    image: np.ndarray, labels: np.ndarray, voxel_ml: float, uncertainties: np.ndarray
) -> dict[int, OrganFeatures]:
    """Return the features of each class that occurs in `labels`.

    Args:
        image: (sequences, X, Y, Z), preprocessed. It covers the extent of `labels`, at any resolution.
        labels: Classes numbered consecutively from 1.
        voxel_ml: The volume of one voxel of `labels`.
        uncertainties: (classes,).
    """
    nearest_indices = (
        ((np.arange(image_size) + 0.5) * label_size / image_size).astype(int)
        for image_size, label_size in zip(image.shape[1:], labels.shape, strict=True)
    )
    resampled_labels = labels[np.ix_(*nearest_indices)]
    boxes = find_class_boxes(labels)
    features = {}
    for label, box in find_class_boxes(resampled_labels).items():
        voxels = np.argwhere(resampled_labels[box] == label) + [span.start for span in box]  # (N, 3)
        voxels = voxels[:: 1 + len(voxels) // _MAX_SAMPLED_VOXELS]
        intensity = image[:, *voxels.T].mean(1, dtype=float)
        contrasts = [
            _compute_adjacent_intensity(image, resampled_labels, label, voxels, axis, direction) - intensity
            for axis in range(3)
            for direction in (-1, 1)
        ]
        volume_ml = np.count_nonzero(labels[boxes[label]] == label) * voxel_ml
        features[label] = OrganFeatures(
            log_volume=np.log(volume_ml),
            intensity=intensity.tolist(),
            sides=np.ravel(contrasts).tolist(),
            doubt=uncertainties[label - 1],
        )
    return features


def _compute_adjacent_intensity(
    image: np.ndarray, labels: np.ndarray, label: int, voxels: np.ndarray, axis: int, direction: int
) -> np.ndarray:
    """Return the mean intensities of the tissue that the organ covers when shifted by its sd along `axis`."""
    shift = direction * max(round(voxels[:, axis].std()), 1)
    shifted = voxels.copy()
    shifted[:, axis] = (shifted[:, axis] + shift).clip(0, labels.shape[axis] - 1)
    adjacent = shifted[labels[*shifted.T] != label]
    return image[:, *(adjacent if len(adjacent) else shifted).T].mean(1, dtype=float)


class ReferenceStatistics(Settings):
    """The features of one organ in the training scans."""

    seen: list[OrganFeatures] = []  # noqa: RUF012  (pydantic copies it)

    @classmethod
    def from_scans(cls, features_by_scan: Sequence[dict[int, OrganFeatures]], label: int) -> Self:
        """Collect the class `label` from each scan's result of `compute_organ_features`."""
        return cls(seen=[features[label] for features in features_by_scan if label in features])

    def get_flags(self, features: OrganFeatures) -> list[str]:
        """Return a flag for each feature that is an outlier. With fewer than five training scans there are none."""
        count = len(self.seen)
        if count < _MIN_SCANS:
            return []
        limit = scipy.stats.t.isf(_SIGNIFICANCE_LEVEL / 2, count - 1) * np.sqrt(1 + 1 / count)
        flags = []
        if self._compute_distance(features, "log_volume") > limit:
            volumes_ml = np.exp([reference.log_volume for reference in self.seen])
            flags.append(
                f"its volume is far from the training scans' {volumes_ml.min():.3g} to {volumes_ml.max():.3g} mL"
            )
        if self._compute_distance(features, "intensity") > limit:
            flags.append("its intensity is unlike that in the training scans")
        if self._compute_distance(features, "sides") > _SIDES_LIMIT_FRACTION * limit:
            flags.append("its surroundings are unlike those in the training scans")
        if features.doubt > _UNCERTAINTY_FACTOR * max(reference.doubt for reference in self.seen):
            flags.append("the model is less sure of it than of any training scan")
        return flags

    def _compute_distance(self, features: OrganFeatures, feature_name: str) -> float:
        """Return the distance from the median in sds, as a root mean square if the feature has several values."""
        references = np.array([getattr(reference, feature_name) for reference in self.seen])
        sds = np.maximum(references.std(0, ddof=1), _MIN_SD)
        z_scores = (getattr(features, feature_name) - np.median(references, 0)) / sds
        return float(np.sqrt(np.mean(z_scores**2)))


def count_blank_slices(voxels: np.ndarray) -> int:
    """Return the maximum, over the axes, of the number of constant slices that lie between non-constant ones."""
    counts = []
    for axis in range(3):
        planes = np.moveaxis(voxels, axis, 0)[:, ::2, ::2]
        varied = np.flatnonzero(planes.min((1, 2)) < planes.max((1, 2)))
        candidates = np.setdiff1d(np.arange(varied[0], varied[-1]), varied) if len(varied) else ()
        counts.append(sum(np.ptp(voxels.take(index, axis)) == 0 for index in candidates))
    return int(max(counts))
