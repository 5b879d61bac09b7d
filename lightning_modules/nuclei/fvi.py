"""Functional variational inference for two-class segmentation (Carvalho et al., CVPR 2020).

Pixels and classes are independent, and each has a Gaussian over the N images of a measurement set.
Matrices over the images come first, as (N, N, ...), so that each entry is one contiguous map.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

CLASS_COUNT = 2
FACTOR_COUNT = 20
PRIOR_MEAN = 1.0
PRIOR_NOISE = 0.1
POSTERIOR_JITTER = 1e-3
MEASUREMENT_NOISE = 0.1
HEAD_CHANNELS = CLASS_COUNT * (FACTOR_COUNT + 3)


@dataclass(frozen=True)
class Posterior:
    """The network's heads. `factors` is (N, L, C, H, W), and the others are (N, C, H, W)."""

    mean: Tensor
    factors: Tensor
    log_variance: Tensor
    log_scale: Tensor

    @classmethod
    def from_heads(cls, heads: Tensor) -> "Posterior":
        """Split the network's (N, HEAD_CHANNELS, H, W) output into the posterior's parameters."""
        mean, factors, log_variance, log_scale = heads.unflatten(1, (-1, CLASS_COUNT)).split([1, FACTOR_COUNT, 1, 1], 1)
        return cls(mean.squeeze(1), factors, log_variance.squeeze(1), log_scale.squeeze(1))

    @cached_property
    def covariance(self) -> Tensor:
        """(N, N, C, H, W), off-diagonal terms included."""
        low_rank = _Gram.apply(self.factors) / FACTOR_COUNT
        diagonal = self.log_variance.exp() + POSTERIOR_JITTER
        return low_rank + _create_identity_like(diagonal) * diagonal

    def compute_log_odds(self) -> tuple[Tensor, Tensor]:
        """Compute the mean and sd, each (N, H, W), of the dot's logit minus the background's.

        A softmax over two classes is the sigmoid of this difference, which is Gaussian. Sampling it
        is the same as sampling both classes.
        """
        gain = torch.exp(-self.log_scale)
        background, dot = (self.mean * gain).unbind(1)
        variance = self.covariance.diagonal().movedim(-1, 0)
        return dot - background, (variance * gain.square()).sum(1).sqrt()


class _Gram(torch.autograd.Function):
    """The sum over l of g[i, l] g[j, l]. On a CPU, einsum would run one tiny product per pixel."""

    @staticmethod
    def forward(ctx: Any, factors: Tensor) -> Tensor:
        ctx.save_for_backward(factors)
        gram = factors.new_zeros(len(factors), len(factors), *factors.shape[2:])
        for factor in factors.unbind(1):
            gram.addcmul_(factor[:, None], factor)
        return gram

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (factors,) = ctx.saved_tensors
        factor_gradient = torch.zeros_like(factors)
        for weight, factor in zip(gradient + gradient.transpose(0, 1), factors, strict=True):
            factor_gradient.addcmul_(weight[:, None], factor)
        return factor_gradient


def create_measurement_set(images: Tensor) -> Tensor:
    """Append a noisy copy of the first image to (B, 3, H, W) RGB in [0, 1]."""
    noise = torch.randn_like(images[:1]) * math.sqrt(MEASUREMENT_NOISE)
    return torch.cat([images, (images[:1] + noise).clamp(0, 1)])


@torch.no_grad()
def compute_cnn_gp_kernel(images: Tensor) -> Tensor:
    """Compute the (N, N, H, W) covariance of an infinitely wide CNN on (N, 3, H, W) images of 30 px or more."""
    count, _, height, width = images.shape
    i, j = torch.triu_indices(count, count, device=images.device)
    pair = images.new_zeros(count, count, dtype=torch.long)
    pair[i, j] = pair[j, i] = torch.arange(len(i), device=images.device)
    ii, jj = pair[i, i], pair[j, j]

    def apply_conv_relu(k: Tensor) -> Tensor:
        k = k[:, :-2] + k[:, 1:-1] + k[:, 2:]
        k = 0.2 * (k[..., :-2] + k[..., 1:-1] + k[..., 2:]) + 0.08
        norm = (k[ii] * k[jj]).sqrt()
        angle = (k / norm).clamp(-1, 1).acos()
        return (norm * angle.sin() + (math.pi - angle) * k) / (2 * math.pi)

    def resize(k: Tensor, scale: float) -> Tensor:
        return functional.interpolate(k[None], (int(scale * height), int(scale * width)), mode="bilinear")[0]

    kernel = (images[i] * images[j]).mean(1)
    for _ in range(10):
        kernel = apply_conv_relu(kernel)
    for scale in (0.2, 0.4, 0.6, 0.8):
        kernel = apply_conv_relu(resize(kernel, scale))
    return (0.2 * resize(kernel, 1) + 0.08)[pair]


def compute_prior_covariance(images: Tensor) -> Tensor:
    """Compute the (N, N, 1, H, W) prior covariance, common to both classes, of (N, 3, H, W) images."""
    kernel = compute_cnn_gp_kernel(images)[:, :, None]
    return kernel + PRIOR_NOISE * _create_identity_like(kernel[0])


def compute_gaussian_kl(offset: Tensor, covariance: Tensor, prior: Tensor) -> Tensor:
    """Compute KL(N(offset, covariance) || N(0, prior)) for (N, ...) and (N, N, ...). The prior is constant."""
    return _GaussianKL.apply(offset, covariance, prior)


class _GaussianKL(torch.autograd.Function):
    """The gradient has a closed form, so autograd need not record the eliminations."""

    @staticmethod
    def forward(ctx: Any, offset: Tensor, covariance: Tensor, prior: Tensor) -> Tensor:
        prior_inverse, prior_log_det = _invert_positive_definite(prior)
        inverse, log_det = _invert_positive_definite(covariance)
        precision_offset = (prior_inverse * offset).sum(1)
        ctx.save_for_backward(precision_offset, (prior_inverse - inverse) / 2)
        trace = (prior_inverse * covariance).sum((0, 1))
        return (trace + (precision_offset * offset).sum(0) - len(offset) + prior_log_det - log_det) / 2

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        offset_gradient, covariance_gradient = ctx.saved_tensors
        return gradient * offset_gradient, gradient * covariance_gradient, None


def _invert_positive_definite(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Inverse and log-determinant of positive-definite (N, N, ...), by Gauss-Jordan sweeps.

    Each sweep is a few whole-map operations. LAPACK would be called once per pixel and class.
    """
    swept = matrix.clone(memory_format=torch.contiguous_format)
    log_det = torch.zeros_like(swept[0, 0])
    for k in range(len(swept)):
        column, pivot = swept[k].clone(), swept[k, k].clone()
        row = column / pivot
        swept.addcmul_(column[:, None], row, value=-1)
        swept[k] = swept[:, k] = row
        swept[k, k] = -1 / pivot
        log_det += pivot.log()
    return swept.neg_(), log_det


def estimate_cross_entropy(mean: Tensor, sd: Tensor, dots: Tensor, sample_count: int = 20) -> Tensor:
    """Estimate the cross-entropy against boolean `dots`, averaged over pixels and over samples of the log-odds."""
    noise = torch.randn(sample_count, *mean.shape, device=mean.device)
    return functional.softplus(torch.addcmul(torch.where(dots, -mean, mean), sd, noise)).mean()


def compute_predictive_probability(mean: Tensor, sd: Tensor, sample_count: int = 50) -> Tensor:
    """Average sampled softmaxes, for the dot class.

    The samples are the Gaussian's quantiles. Independent draws would add noise of the same size as
    the contrast between nuclei and background, and make the maps differ from run to run.
    """
    quantiles = torch.special.ndtri((torch.arange(sample_count) + 0.5) / sample_count).tolist()
    return sum((torch.sigmoid(mean + z * sd) for z in quantiles), torch.zeros_like(mean)) / sample_count


def compute_binary_entropy(probability: Tensor) -> Tensor:
    """Compute the entropy of two classes, in nats."""
    return torch.special.entr(probability) + torch.special.entr(1 - probability)


def _create_identity_like(reference: Tensor) -> Tensor:
    return torch.eye(len(reference), device=reference.device).view(
        len(reference), len(reference), *[1] * (reference.ndim - 1)
    )
