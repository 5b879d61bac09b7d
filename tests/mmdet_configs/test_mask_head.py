"""The spectral mask head equals MMDetection's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dotseg.datamodules.nuclei.modules.mmdet import load_fitted_config
from dotseg.mmdet_configs import spectral
from dotseg.mmdet_configs.build import MODELS
from dotseg.mmdet_configs.mask_head import compute_mask_logits, is_standard_mask_head


def build_head(**changes):
    torch.manual_seed(0)
    default = load_fitted_config("mask-rcnn-r50", ["a", "b", "c"], pretrained=False)["model"]["roi_head"]["mask_head"]
    narrower = {"type": "mmdet.FCNMaskHead", "in_channels": 128, "conv_out_channels": 16, "num_convs": 2}
    head = MODELS.build(default | narrower | changes)
    for name, values in head.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(values, std=0.3)
    return head


@given(st.integers(1, 15), st.integers(1, 4), st.integers(1, 4))
def test_spectral_convolution_equals_conv2d(side, in_channels, out_channels):
    torch.manual_seed(side)
    maps = torch.randn(2, in_channels, side, side)
    weight = torch.randn(out_channels, in_channels, 3, 3)
    actual = spectral.convolve_maps(maps.permute(2, 3, 0, 1), weight).permute(2, 3, 0, 1)
    torch.testing.assert_close(actual, torch.conv2d(maps, weight, padding=1), atol=1e-4, rtol=1e-4)


def test_logits_and_gradients_equal_mmdetection():
    head = build_head()
    maps = torch.randn(48, 128, 6, 6, requires_grad=True)
    assert is_standard_mask_head(head)
    assert spectral.should_use_spectral_conv(maps)
    spectral._build_dft_matrices.cache_clear()
    with torch.inference_mode():  # as when a run is validated before its next step
        compute_mask_logits(head, maps.detach())
    actual = compute_mask_logits(head, maps)
    expected = head(maps)
    weights = torch.randn(48, 3, 12, 12)
    gradients = [
        torch.autograd.grad((logits * weights).sum(), [maps, *head.parameters()]) for logits in (actual, expected)
    ]
    torch.testing.assert_close([actual, gradients[0]], [expected, gradients[1]], atol=1e-3, rtol=1e-3)


def test_bfloat16_error_is_below_one_percent():
    torch.manual_seed(0)
    maps = torch.randn(4, 64, 14, 14).relu()
    weight = torch.randn(16, 64, 3, 3)
    exact = torch.conv2d(maps, weight, padding=1)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = spectral.convolve_maps(maps.permute(2, 3, 0, 1), weight).permute(2, 3, 0, 1)
    assert rounded.dtype == torch.bfloat16
    assert (rounded - exact).std() < 0.01 * exact.std()


@pytest.mark.parametrize(
    "changes",
    [
        {"norm_cfg": {"type": "GN", "num_groups": 4}},
        {"conv_kernel_size": 5},
        {"conv_cfg": {"type": "ConvWS"}},
        {"upsample_cfg": {"type": "bilinear", "scale_factor": 2}},
        {"predictor_cfg": {"type": "NormedConv2d"}},
    ],
)
def test_non_standard_head_is_unsupported(changes):
    assert not is_standard_mask_head(build_head(**changes))
