"""A regression estimator that is exactly unbiased, on a priority sample of tiles.

Tile i has a weight w_i and a rank u_i / w_i, with u_i uniform. The sample is the n tiles of lowest rank, so it is drawn
without replacement and can be extended. Given the other tiles' ranks, tile i is sampled with probability
p_i = min(1, w_i t), where t is the next rank (Duffield, Lund and Thorup's priority sampling). A total's estimate is

    sum over all tiles of m_i  +  sum over the sample of (y_i - m_i) / p_i

where y_i is the corrected count. The prediction m_i is fitted to the first n - 1 sampled tiles other than i, so it does
not depend on the rank of tile i, and each term has the expectation y_i however wrong m_i is.

The fit is a ridge regression of each predicted nucleus's corrected class on its features, and of each tile's added
nuclei on its area. It is shrunk towards the model's own classes. Each domain (a zone of an image) then gets its own
coefficients, shrunk towards the common ones, since a model's errors differ most between images.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class _Penalties(NamedTuple):
    """Ridge penalties, in nuclei; for `area`, in tiles."""

    classes: float
    covariates: float
    intercept: float
    area: float


_COMMON_PENALTIES = _Penalties(20, 10, 20, 3)
_DOMAIN_PENALTIES = _Penalties(10, 20, 10, 4)
_COMMON_CLASS_FRACTION, _MIN_PRIOR_STRENGTH = 0.3, 0.1
# A jackknife has 1, and counts the error of the fit twice, since the other tiles' residuals contain it too.
_FIT_EFFECT_WEIGHT = 1 / 3


class TileStatistics(NamedTuple):
    """The sufficient statistics of one corrected tile with F features and K classes, or a stack of them."""

    features: np.ndarray  # (F,) sums
    gram: np.ndarray  # (F, F)
    moments: np.ndarray  # (F, K)
    counts: np.ndarray  # (K,)


@dataclass(frozen=True)
class SampleFit:
    """The estimates for D domains and K classes, from n tiles.

    Attributes:
        totals: (D, K) estimated counts.
        domain_indices: (n,) of the sampled tiles.
        counts: (n, K) corrected counts.
        influences: (n, K) the effect of each tile's error on its domain's totals, from which variances follow.
        probabilities: (n,) of being sampled.
    """

    totals: np.ndarray
    domain_indices: np.ndarray
    counts: np.ndarray
    influences: np.ndarray
    probabilities: np.ndarray


def draw_ranks(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the rank of each tile. Tiles are audited in increasing order of rank."""
    return rng.random(len(weights)) / weights


def compute_inclusion_probabilities(
    weights: np.ndarray, ranks: np.ndarray, order: np.ndarray, tile_count: int
) -> np.ndarray:
    """Return the probabilities of the first `tile_count` tiles of `order`, which sorts `ranks`."""
    threshold = ranks[order[tile_count]] if tile_count < len(order) else np.inf
    return np.asarray(np.minimum(weights[order[:tile_count]] * threshold, 1))


def compute_tile_statistics(
    nucleus_features: np.ndarray, area_fraction: float, outcomes: np.ndarray, counts: np.ndarray
) -> TileStatistics:
    """Summarise a corrected tile.

    Args:
        nucleus_features: (N, F - 1) of its predicted nuclei.
        outcomes: (N, K) one-hot corrected classes of those nuclei, with zeros for one that was removed.
        counts: (K,) nuclei after the correction, with the added ones.
    """
    inputs = np.pad(nucleus_features.astype(float), (0, 1))  # the last row and column describe the added nuclei
    inputs[-1, -1] = area_fraction
    targets = np.vstack([outcomes, counts - outcomes.sum(0)])
    return TileStatistics(inputs.sum(0), inputs.T @ inputs, inputs.T @ targets, counts)


def fit_sample(
    sample: TileStatistics,
    domain_indices: np.ndarray,
    probabilities: np.ndarray,
    domain_features: np.ndarray,
    class_mapping: np.ndarray,
) -> SampleFit:
    """Estimate each domain's counts.

    Args:
        sample: The stacked statistics of n >= 1 tiles, in order of rank.
        domain_indices: (n,) of those tiles. Likewise `probabilities`.
        domain_features: (D, F) sums over all tiles of each domain.
        class_mapping: (C, K) the fraction of each of the model's classes that is expected to be of each class.
    """
    domain_count, feature_count = domain_features.shape
    class_count = len(class_mapping)
    prior = np.pad(class_mapping, ((0, feature_count - class_count), (0, 0)))
    group_sizes = class_count, feature_count - class_count - 2, 1, 1
    common_ridge = np.diag(np.repeat(_COMMON_PENALTIES, group_sizes)).astype(float)
    domain_ridge = np.diag(np.repeat(_DOMAIN_PENALTIES, group_sizes))
    # A rare class is the least precise and has the fewest nuclei to overrule the prior, so its prior is weaker.
    predicted_counts = domain_features[:, :class_count].sum(0) + 1
    prior_strengths = predicted_counts / predicted_counts.sum() / _COMMON_CLASS_FRACTION
    common_ridge[:class_count] *= prior_strengths.clip(_MIN_PRIOR_STRENGTH, 1)[:, None]

    def sum_by_domain(values: np.ndarray) -> np.ndarray:
        sums = np.zeros((domain_count, *values.shape[1:]))
        np.add.at(sums, domain_indices, values)
        return sums

    # Row i of these (n, F, K) coefficients is fitted without tile i.
    other_grams, other_moments = sample.gram.sum(0) - sample.gram, sample.moments.sum(0) - sample.moments
    common_coefficients = _solve_ridge(other_grams, other_moments, prior, common_ridge)
    domain_grams, domain_moments = sum_by_domain(sample.gram), sum_by_domain(sample.moments)
    other_grams = domain_grams[domain_indices] - sample.gram
    other_moments = domain_moments[domain_indices] - sample.moments
    tile_coefficients = _solve_ridge(other_grams, other_moments, common_coefficients, domain_ridge)
    residuals = sample.counts - np.einsum("nf,nfk->nk", sample.features, tile_coefficients)

    # A tile also moves its domain's coefficients, which act on the features that the other tiles do not account for.
    expanded_features = sample.features * (1 / probabilities - 1)[:, None]
    unaccounted_features = domain_features - sum_by_domain(sample.features + expanded_features)
    residual_moments = sample.moments - sample.gram @ tile_coefficients
    coefficient_steps = np.linalg.solve(domain_grams[domain_indices] + domain_ridge, residual_moments)
    fit_effects = np.einsum("nf,nfk->nk", unaccounted_features[domain_indices] + expanded_features, coefficient_steps)
    influences = residuals / probabilities[:, None] + _FIT_EFFECT_WEIGHT * fit_effects

    # A tile outside the sample would have displaced the last one, so its prediction must not use that.
    domain_grams[domain_indices[-1]] -= sample.gram[-1]
    domain_moments[domain_indices[-1]] -= sample.moments[-1]
    coefficients = _solve_ridge(domain_grams, domain_moments, common_coefficients[-1], domain_ridge)
    unsampled_totals = np.einsum("df,dfk->dk", domain_features - sum_by_domain(sample.features), coefficients)
    sampled_totals = sum_by_domain(sample.counts + residuals * (1 / probabilities - 1)[:, None])
    return SampleFit(unsampled_totals + sampled_totals, domain_indices, sample.counts, influences, probabilities)


def _solve_ridge(gram: np.ndarray, moments: np.ndarray, prior: np.ndarray, ridge: np.ndarray) -> np.ndarray:
    """Return the (..., F, K) least-squares coefficients, shrunk towards `prior` by the (F, F) penalties `ridge`."""
    return np.asarray(prior + np.linalg.solve(gram + ridge, moments - gram @ prior))
