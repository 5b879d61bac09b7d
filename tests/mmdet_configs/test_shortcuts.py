"""The optimised RoI pooling and inference of Mask R-CNN equal MMDetection's."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dotseg.core.nuclei.instances import build_label_image
from dotseg.datamodules.nuclei.modules.mmdet import load_fitted_config
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.lightning_modules import precision
from dotseg.lightning_modules.nuclei.mmdet_module import MMDetModule
from dotseg.mmdet_configs.build import MODELS, build_model
from dotseg.mmdet_configs.inference import TileDetector
from dotseg.mmdet_configs.roi_pooling import pool_rois


@cache
def build_roi_extractor(sampling_ratio):
    layer = {"type": "RoIAlign", "output_size": (3, 4), "sampling_ratio": sampling_ratio, "use_torchvision": True}
    options = {"out_channels": 2, "featmap_strides": [4, 8], "finest_scale": 20}
    return MODELS.build({"type": "mmdet.SingleRoIExtractor", "roi_layer": layer, **options})


@given(st.integers(0, 1000), st.integers(0, 2))
def test_roi_pooling_and_gradient_equal_torchvision(seed, sampling_ratio):
    torch.manual_seed(seed)
    maps = [torch.randn(2, 2, 40 // stride, 56 // stride, requires_grad=True) for stride in (4, 8)]
    corners = torch.rand(30, 2) * 70 - 15
    sizes = torch.rand(30, 2) ** 2 * 80 * (torch.rand(30, 2) > 0.1)
    rois = torch.cat([torch.randint(2, (30, 1)), corners, corners + sizes], 1)
    weights = torch.randn(30, 2, 3, 4)
    roi_extractor = build_roi_extractor(sampling_ratio)
    actual = pool_rois(roi_extractor, maps, rois)
    expected = roi_extractor(maps, rois)
    gradients = [torch.autograd.grad((values * weights).sum(), maps) for values in (actual, expected)]
    torch.testing.assert_close([actual, gradients[0]], [expected, gradients[1]], rtol=1e-4, atol=1e-4)


def test_detections_equal_mmdetection_with_same_weights(monkeypatch):
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda _: False)
    torch.manual_seed(0)
    config = load_fitted_config(
        "mask-rcnn-light", ["a"], pretrained=False, overrides={"model.test_cfg.rpn.max_per_img": 40}
    )
    module = MMDetModule(config).eval()
    stock = build_model(config).eval()
    for name, values in stock.named_buffers():
        values.copy_(torch.rand_like(values) + 0.5 if "running" in name else values)
    module.model.load_state_dict(stock.state_dict())
    image = generate_tissue((70, 90), np.random.default_rng(0))[0]
    with torch.no_grad():
        expected = stock.test_step(TileDetector(stock, config).build_batch(image))[0].pred_instances
    expected = expected[expected.masks.flatten(1).any(1)]
    detections = module.fuse_batch_norm().detect(image)
    assert len(detections) > 5
    assert [instance.score for instance in detections] == pytest.approx(expected.scores.tolist(), abs=1e-4)
    np.testing.assert_allclose([instance.predicted_box_xyxy for instance in detections], expected.bboxes, atol=0.01)
    masks = np.array([build_label_image([instance], image.shape[:2]) > 0 for instance in detections])
    assert (masks != expected.masks.numpy()).sum() < 0.002 * masks.sum()
