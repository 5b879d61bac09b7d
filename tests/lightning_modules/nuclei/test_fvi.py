import math

import pytest
import torch
from torch.distributions import MultivariateNormal, kl_divergence

from dotseg.lightning_modules.nuclei import fvi
from dotseg.lightning_modules.nuclei.entropy import EntropyModule
from dotseg.lightning_modules.nuclei.settings import EntropySettings


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def compute_reference_kl(posterior, prior):
    """Compute the KL divergence per class and pixel, from the paper's definition of the covariance."""
    factors = posterior.factors.permute(2, 3, 4, 0, 1)
    covariance = factors @ factors.mT / 20 + torch.diag_embed(posterior.log_variance.movedim(0, -1).exp() + 0.001)
    mean = posterior.mean.movedim(0, -1)
    prior = MultivariateNormal(torch.ones_like(mean), prior.permute(2, 3, 4, 0, 1))
    return kl_divergence(MultivariateNormal(mean, covariance), prior)


def test_kernel_of_constant_images_matches_reference_values():
    kernel = fvi.compute_cnn_gp_kernel(torch.tensor([0.4, 0.8]).view(2, 1, 1, 1).expand(2, 3, 48, 64))
    expected = torch.tensor([[0.149019, 0.157521], [0.157521, 0.170981]])
    torch.testing.assert_close(kernel, expected[..., None, None].expand(2, 2, 48, 64), atol=2e-6, rtol=0)


def test_kernel_varies_with_local_intensity():
    image = torch.zeros(1, 3, 96, 96)
    image[..., 48:] = 1
    kernel = fvi.compute_cnn_gp_kernel(image)[0, 0]
    assert kernel[48, 90] > kernel[48, 5] + 0.03


@pytest.mark.parametrize("count", [2, 5, 9])
def test_kl_and_gradient_equal_torch_distributions(count):
    prior = fvi.compute_prior_covariance(torch.rand(count, 3, 32, 32).double())[..., :3, :4]
    heads = torch.randn(count, fvi.HEAD_CHANNELS, 3, 4, dtype=torch.double, requires_grad=True)
    posterior = fvi.Posterior.from_heads(heads)
    weights = torch.rand(2, 3, 4)
    actual = fvi.compute_gaussian_kl(posterior.mean - 1, posterior.covariance, prior)
    expected = compute_reference_kl(posterior, prior)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad((kl * weights).sum(), heads, retain_graph=True) for kl in (actual, expected))
    )


def test_sampling_log_odds_equals_sampling_both_classes():
    posterior = fvi.Posterior.from_heads(0.5 * torch.randn(2, fvi.HEAD_CHANNELS, 2, 2))
    sd = (posterior.factors.square().mean(1) + posterior.log_variance.exp() + 0.001).sqrt()
    logits = (posterior.mean + sd * torch.randn(100_000, *sd.shape)) * torch.exp(-posterior.log_scale)
    dots = torch.rand(2, 2, 2) < 0.5
    background, dot = logits.log_softmax(2).unbind(2)

    actual = fvi.estimate_cross_entropy(*posterior.compute_log_odds(), dots, sample_count=100_000)
    assert actual.item() == pytest.approx(-torch.where(dots, dot, background).mean().item(), rel=0.01)
    torch.testing.assert_close(
        fvi.compute_predictive_probability(*posterior.compute_log_odds()), dot.exp().mean(0), atol=0.005, rtol=0
    )


def test_binary_entropy_is_in_nats():
    assert fvi.compute_binary_entropy(torch.tensor([0, 0.5, 1])).tolist() == pytest.approx([0, math.log(2), 0])


def test_loss_includes_kl_of_batch_and_one_noisy_image():
    network = EntropyModule(EntropySettings(pretrained=False, encoder_stages=2))
    network.network.head.weight.data.normal_(0, 0.1)
    images = torch.rand(2, 3, 32, 32)
    dots = torch.rand(2, 32, 32) < 0.1
    torch.manual_seed(1)
    losses = network.compute_losses((images, dots))
    torch.manual_seed(1)
    measurement_set = torch.cat([images, (images[:1] + 0.1**0.5 * torch.randn(1, 3, 32, 32)).clamp(0, 1)])
    prior = fvi.compute_cnn_gp_kernel(measurement_set)[:, :, None] + 0.1 * torch.eye(3).view(3, 3, 1, 1, 1)
    kl = compute_reference_kl(fvi.Posterior.from_heads(network.compute_head_outputs(measurement_set)), prior).sum() / (
        2 * 32 * 32
    )
    torch.testing.assert_close(losses["loss"], losses["cross_entropy"] + kl, rtol=1e-4, atol=0)
