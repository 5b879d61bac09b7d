"""Losses over (B, C, N) logits and (B, N) targets, where 0 is background and -1 is unknown."""

import torch
from torch import Tensor
from torch.nn import functional


def prepend_background_logit(logits: Tensor) -> Tensor:
    """Prepend the background's logit, 0, along axis 1. With one class, the softmax is then the paper's sigmoid."""
    return torch.cat([torch.zeros_like(logits[:, :1]), logits], 1)


def sample_logits(logits: Tensor, points: Tensor) -> Tensor:
    """Interpolate (B, C, X, Y, Z) logits at (B, N, 3) coordinates in [-1, 1], as (B, C, N)."""
    grid = points.flip(-1)[:, None, None]
    return functional.grid_sample(logits, grid, padding_mode="border", align_corners=False).flatten(2)


def compute_dice_loss(logits: Tensor, target: Tensor, squared: bool, weight: Tensor | None = None) -> Tensor:
    """Compute one minus the mean Dice of the classes, over the labelled points of the whole batch.

    `squared` is the paper's denominator. It rewards a confident mask even where padding covers under
    half of the organ. `weight` is (B, N), and scales each point's part in all sums.
    """
    weight = (target >= 0)[:, None] * (1 if weight is None else weight[:, None])
    probability = prepend_background_logit(logits).softmax(1)[:, 1:]
    truth = target[:, None] == torch.arange(1, logits.shape[1] + 1, device=target.device)[:, None]
    weighted_truth = weight * truth
    total = (weight * (probability.square() if squared else probability)).sum((0, 2)) + weighted_truth.sum((0, 2))
    return 1 - (2 * (probability * weighted_truth).sum((0, 2)) / total.clamp(min=1e-6)).mean()


def compute_cross_entropy(logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """Compute the mean cross-entropy over the labelled points, with their (B, N) `weight`, or 0 if there are none."""
    weight = (target >= 0) * (1 if weight is None else weight)
    terms = functional.cross_entropy(prepend_background_logit(logits), target, ignore_index=-1, reduction="none")
    return (weight * terms).sum() / weight.sum().clamp(min=1)
