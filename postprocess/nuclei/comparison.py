"""A paired comparison of a fine-tuned detector with its starting model, on the same clicks."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import Instance
from dotseg.postprocess.nuclei.metrics.clicks import ClickScores

_MIN_Z_SCORE = 1.64  # one-sided, at 5%
_MIN_GAIN = 0.015  # clicks do not score outlines, so a smaller gain in F1 may hide a loss
_MAX_OVERFITTING_GAIN = 0.06  # in F1 on the training clicks
_MAX_WEAK_F1 = 0.83


class PairedScores(NamedTuple):
    """The detection F1 of both models on a number of clicks, and the standard error of their difference."""

    clicks: int
    starting_f1: float
    fine_tuned_f1: float
    standard_error: float

    @property
    def gain(self) -> float:
        return self.fine_tuned_f1 - self.starting_f1

    @property
    def margin(self) -> float:
        """The smallest gain that is both significant and relevant."""
        return max(_MIN_Z_SCORE * self.standard_error, _MIN_GAIN)

    def format_scores(self, click_kind: str) -> str:
        """Describe both scores. `click_kind` is `validation` or `training`."""
        return (
            f"F1 on {self.clicks:,} {click_kind} clicks is {self.starting_f1:.3f} before fine-tuning "
            f"and {self.fine_tuned_f1:.3f} after"
        )


def compare_detections(
    images: Iterable[tuple[Clicks, Sequence[Instance], Sequence[Instance], np.ndarray]],
) -> PairedScores | None:
    """Score two models, whatever the classes. As in McNemar's test, only errors of one model alone add variance.

    A false positive that the image's edge truncates is not counted, since its click may lie outside the image.

    Args:
        images: Each image's clicks, the starting and the fine-tuned model's nuclei, and its (H, W) annotated mask.

    Returns:
        None if there is no click.
    """
    click_count = discordant_count = 0
    error_counts = np.zeros((2, 2), int)  # by model: false negatives and false positives
    for clicks, *nuclei_by_model, annotated_mask in images:
        errors = [_find_errors(clicks, nuclei, annotated_mask) for nuclei in nuclei_by_model]
        starting, fine_tuned = errors
        click_count += starting.click_count
        error_counts += [(len(model.missed_xy), len(model.false_xy)) for model in errors]
        radius_px = math.sqrt(np.median([nucleus.area for nucleus in nuclei_by_model[0]] or 0) / math.pi)
        discordant_count += _count_unpaired_points(starting.missed_xy, fine_tuned.missed_xy, 0)
        discordant_count += _count_unpaired_points(starting.false_xy, fine_tuned.false_xy, radius_px)
    if not click_count:
        return None
    match_counts = click_count - error_counts[:, 0]
    denominators = 2 * match_counts + error_counts.sum(1)
    starting_f1, fine_tuned_f1 = (2 * match_counts / denominators).tolist()
    return PairedScores(click_count, starting_f1, fine_tuned_f1, math.sqrt(discordant_count) / denominators.mean())


def is_improvement(validation: PairedScores | None, training: PairedScores | None) -> bool:
    """Return whether the second model is clearly better than the first.

    It must be significantly better on the validation clicks, and a true gain shows on the training clicks too. A few
    validation clicks may show no gain, so it also suffices that it is no worse on them, and gains more on the training
    clicks than overfitting explains.
    """
    if validation and validation.gain >= validation.margin and not (training and training.gain < _MIN_GAIN):
        return True
    is_worse = validation and validation.gain < 0
    return bool(not is_worse and training and training.gain - training.standard_error > _MAX_OVERFITTING_GAIN)


def should_deliver(validation: PairedScores | None, training: PairedScores | None, has_true_outlines: bool) -> bool:
    """Return whether the fine-tuned model should replace the starting one.

    Beside a clear improvement, any significant gain on the training clicks suffices if the starting model fails there.

    Args:
        has_true_outlines: Whether it learnt from masks. F1 cannot show that gain, so it need only not be clearly worse.
    """
    if has_true_outlines:
        return not validation or validation.gain > -validation.margin
    is_worse = validation and validation.gain < 0
    if training and training.starting_f1 < _MAX_WEAK_F1 and training.gain >= training.margin and not is_worse:
        return True
    return is_improvement(validation, training)


class _Errors(NamedTuple):
    click_count: int
    missed_xy: np.ndarray  # (N, 2) clicks
    false_xy: np.ndarray  # (M, 2) centroids


def _find_errors(clicks: Clicks, nuclei: Sequence[Instance], annotated_mask: np.ndarray) -> _Errors:
    matches = ClickScores()
    matches.add_image("", clicks, nuclei, annotated_mask)
    points = matches.error_points[""]
    truncated_xy = {nucleus.centroid_xy for nucleus in nuclei if touches_image_edge(nucleus, annotated_mask.shape)}
    is_whole = np.array([tuple(xy) not in truncated_xy for xy in points.false_positives_xy.tolist()], bool)
    return _Errors(matches.click_count, points.false_negatives_xy, points.false_positives_xy[is_whole])


def _count_unpaired_points(first_xy: np.ndarray, second_xy: np.ndarray, max_distance_px: float) -> int:
    """Count the points of either (N, 2) set that have no point of the other within `max_distance_px`."""
    pairs = (first_xy, second_xy), (second_xy, first_xy)
    return sum(int((KDTree(others_xy).query(xy)[0] > max_distance_px).sum()) for xy, others_xy in pairs)


def touches_image_edge(nucleus: Instance, shape_hw: Sequence[int]) -> bool:
    """Return whether `nucleus` has a pixel in the image's first or last row or column."""
    left, top, right, bottom = nucleus.box_xyxy
    return left <= 0 or top <= 0 or right >= shape_hw[1] or bottom >= shape_hw[0]
