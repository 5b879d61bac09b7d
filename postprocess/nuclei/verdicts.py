"""What validation clicks say about a class's counts: a verdict, the bias and a prediction interval."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy

FIT, NOT_FIT, TOO_FEW = "fit to count", "not fit", "too few to tell"
MIN_F1 = 0.7
MAX_COUNT_ERROR = 0.2  # as a fraction of the clicked count
MIN_SLIDES, MIN_NUCLEI = 3, 50  # for a bias, or a verdict other than a clear failure
MIN_INTERVAL_SLIDES = 19  # the largest of n errors exceeds the next one with probability n / (n + 1)
_MAX_SIZE_RATIO = 2  # of a region that gets an interval to the largest validation image, in nuclei
_Z_95 = 1.96


class Verdict(NamedTuple):
    """`FIT`, `NOT_FIT` or `TOO_FEW`, and the figures that decided it."""

    label: str
    reason: str


NOT_VALIDATED = Verdict(TOO_FEW, "the model was not validated on your images")


@dataclass(frozen=True)
class CountError:
    """One class's clicked, predicted and matched nuclei. Each array has one value per validation image.

    Attributes:
        groups: The index of each image's slide.
        is_held_out: Whether the images were clicked completely and never trained on. Sparse clicks and
            cross-validation at the training labels are optimistic, so they can only show that a class is not fit.
        max_region_count: The most nuclei, of all classes, that a region may have to get an interval.
    """

    clicked: np.ndarray
    predicted: np.ndarray
    matched: np.ndarray
    groups: np.ndarray
    is_held_out: bool = True
    max_region_count: float = math.inf

    @property
    def slide_count(self) -> int:
        return len(set(self.groups.tolist()))

    @property
    def f1(self) -> float:
        return float(2 * self.matched.sum() / max(self.clicked.sum() + self.predicted.sum(), 1))

    @property
    def bias_percent(self) -> float | None:
        """The predicted total's excess over the clicked total, or None if there are too few slides or clicks."""
        if not self.is_held_out or self.slide_count < MIN_SLIDES or self.clicked.sum() < MIN_NUCLEI:
            return None
        return float(100 * (self.predicted.sum() / self.clicked.sum() - 1))

    @cached_property
    def verdict(self) -> Verdict:
        """Whether the class's counts can be used as they are."""
        slides = f"{self.slide_count} slide{'s' * (self.slide_count != 1)}"
        evidence = f"{self.clicked.sum()} validation clicks and {self.predicted.sum()} predictions in {slides}"
        if self._compute_f1_upper_bound() < MIN_F1:
            return Verdict(NOT_FIT, f"F1 {self.f1:.2f} on {evidence}")
        if not self.is_held_out:
            return Verdict(TOO_FEW, f"no completely clicked image was held out; F1 {self.f1:.2f} on {evidence}")
        if self.bias_percent is None:
            return Verdict(TOO_FEW, f"{evidence}, and a verdict needs {MIN_NUCLEI} clicks in {MIN_SLIDES} slides")
        slide_indices = np.unique(self.groups, return_inverse=True)[1]
        clicked = np.bincount(slide_indices, self.clicked)
        errors = np.bincount(slide_indices, self.predicted) - clicked
        count_error = np.abs(errors).sum() / clicked.sum()
        scores = f"F1 {self.f1:.2f} and a count error of {count_error:.0%} per slide on {evidence}"
        if self.f1 < MIN_F1 or count_error > MAX_COUNT_ERROR:
            return Verdict(NOT_FIT, scores)
        if (bias_bound := _compute_bias_bound(clicked, errors)) > MAX_COUNT_ERROR:
            return Verdict(TOO_FEW, f"{scores}, but the bias may be up to {bias_bound:.0%}")
        return Verdict(FIT, scores)

    def _compute_f1_upper_bound(self) -> float:
        """Compute the upper end of Wilson's 95% interval of the Jaccard index, and convert it to F1."""
        matched = int(self.matched.sum())
        union = int(self.clicked.sum() + self.predicted.sum()) - matched
        margin = _Z_95 * math.sqrt(matched * (union - matched) / max(union, 1) + _Z_95**2 / 4)
        jaccard = (matched + _Z_95**2 / 2 + margin) / (union + _Z_95**2)
        return 2 * jaccard / (1 + jaccard)

    def compute_interval(self, count: int) -> tuple[int, int] | None:
        """Return a 95% prediction interval of an annotator's count, or None if the slides are too few for one.

        This is split conformal prediction, in which a slide's score is the largest scaled error of its images. It
        holds for any bias and error distribution, on images that are exchangeable with the validation images.
        """
        if not self.is_held_out or self.slide_count < MIN_INTERVAL_SLIDES:
            return None
        scores = np.abs(self.clicked - self.predicted) / _compute_error_scale(self.predicted)
        slide_scores = sorted(scores[self.groups == group].max() for group in np.unique(self.groups))
        rank = math.ceil(95 * (len(slide_scores) + 1) / 100)
        margin = float(slide_scores[rank - 1] * _compute_error_scale(count))
        return max(math.floor(count - margin), 0), math.ceil(count + margin)


def read_count_errors(validation_result: Mapping[str, Any], model_result: Mapping[str, Any]) -> dict[str, CountError]:
    """Return each class's validation errors, or its cross-validation errors where only those are known or decisive.

    Args:
        validation_result: A validation stage's result, which may be empty.
        model_result: A detector or classifier stage's result.
    """
    errors = _build_count_errors(validation_result, is_held_out=not validation_result.get("has_sparse_clicks"))
    for name, error in _build_count_errors(model_result.get("cross_validation", {}), is_held_out=False).items():
        if name not in errors or (errors[name].verdict.label, error.verdict.label) == (TOO_FEW, NOT_FIT):
            errors[name] = error
    return errors


def _build_count_errors(result: Mapping[str, Any], is_held_out: bool) -> dict[str, CountError]:
    """Build each class's errors.

    Args:
        result: `counts` has, by class, the (clicked, predicted, matched) counts of each image. `count_groups` has each
            image's slide index. Without it the images may all be of one slide, and are treated so.
    """
    counts = {name: np.reshape(rows, (-1, 3)).T for name, rows in result.get("counts", {}).items()}
    max_region_count = _MAX_SIZE_RATIO * np.max(sum(predicted for _, predicted, _ in counts.values()), initial=0)
    errors = {}
    for name, (clicked, predicted, matched) in counts.items():
        groups = np.array(result.get("count_groups", [0] * len(clicked)))
        errors[name] = CountError(clicked, predicted, matched, groups, is_held_out, max_region_count)
    return errors


def _compute_bias_bound(clicked: np.ndarray, errors: np.ndarray) -> float:
    """Compute the largest absolute bias in the ratio estimator's 95% confidence interval, from counts per slide."""
    bias = errors.sum() / clicked.sum()
    standard_error = (errors - bias * clicked).std(ddof=1) * math.sqrt(len(clicked)) / clicked.sum()
    return float(abs(bias) + scipy.special.stdtrit(len(clicked) - 1, 0.975) * standard_error)


def _compute_error_scale(counts: np.ndarray | int) -> np.ndarray:
    """Compute the typical error of a count: a Poisson part, and a part that is proportional to it."""
    return np.sqrt(counts + 1 + np.square(MAX_COUNT_ERROR * counts))
