"""The batched loss equals MMDetection's, with a few host-device synchronisations instead of hundreds."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.batches import pack_batch
from benchmarks.operations import count_operations
from dotseg.datamodules.nuclei.modules.mmdet import load_fitted_config
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.lightning_modules import precision
from dotseg.lightning_modules.nuclei.mmdet_module import MMDetModule
from dotseg.mmdet_configs.batched.loss import compute_batched_losses
from dotseg.mmdet_configs.batched.matching import sample_candidates
from dotseg.mmdet_configs.batched.suitability import is_supported_batch

# These limits exceed the candidate counts, so sampling is deterministic.
SAMPLE_ALL_OVERRIDES = {
    "model.train_cfg.rpn.sampler.num": 4000,
    "model.train_cfg.rcnn.sampler.num": 400,
    "model.train_cfg.rpn_proposal.max_per_img": 60,
}


def build_module(overrides):
    torch.manual_seed(0)
    return MMDetModule(load_fitted_config("mask-rcnn-light", ["a", "b"], pretrained=False, overrides=overrides))


def build_batch(module, contains_nuclei, side_px=64):
    examples = []
    for seed, has_nuclei in enumerate(contains_nuclei):
        image, labels = generate_tissue((side_px, side_px), np.random.default_rng(seed))
        examples.append((image, labels * has_nuclei, np.arange(labels.max()) % 2))
    return module.transfer_batch_to_device(pack_batch(examples), module.device, 0)


@pytest.mark.parametrize("contains_nuclei", [(True, False, True), (False, False)])
def test_losses_and_gradients_equal_mmdetection(contains_nuclei, monkeypatch):
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda _: False)
    module = build_module(SAMPLE_ALL_OVERRIDES | {"model.rpn_head.loss_bbox.loss_weight": 2.0})
    batch = build_batch(module, contains_nuclei)
    outcomes = []
    assert module.can_use_batched_loss
    for losses in (compute_batched_losses(module.model, **batch), module.model(**batch, mode="loss")):
        loss, parts = module.model.parse_losses(losses)
        gradients = torch.autograd.grad(loss, list(module.parameters()), allow_unused=True, materialize_grads=True)
        outcomes.append(({name: part.sum() for name, part in parts.items() if "loss" in name}, gradients))
    assert bool(outcomes[0][0]["loss_mask"] > 0) == any(contains_nuclei)
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-4)


@given(st.lists(st.integers(-1, 3), min_size=1, max_size=40), st.integers(1, 30))
def test_sample_counts_equal_those_of_random_sampler(matches, sample_count):
    samples = sample_candidates(SimpleNamespace(num=sample_count, pos_fraction=0.25), torch.tensor([matches]))
    sampled_matches = np.array(matches)[samples.candidate_indices[samples.is_valid].numpy()]
    positive_count = min(sum(match > 0 for match in matches), sample_count // 4)
    assert [(sampled_matches > 0).sum(), (sampled_matches == 0).sum(), (sampled_matches < 0).sum()] == [
        positive_count,
        min(matches.count(0), sample_count - positive_count),
        0,
    ]
    assert (samples.target_indices[samples.is_positive] + 1).tolist() == sampled_matches[:positive_count].tolist()


def test_other_loss_or_padded_image_is_unsupported():
    module = build_module({"model.roi_head.bbox_head.loss_bbox.type": "SmoothL1Loss"})
    assert not module.can_use_batched_loss
    assert [is_supported_batch(**build_batch(module, [True], side_px)) for side_px in (64, 70)] == [True, False]


def test_synchronisation_count_is_independent_of_nucleus_count():
    module = build_module({})
    batch = build_batch(module, [True] * 4, side_px=96)
    batched_counts = count_operations(lambda: compute_batched_losses(module.model, **batch))
    stock_counts = count_operations(lambda: module.model(**batch, mode="loss"))
    assert 4 <= batched_counts.synchronisation_count <= 20 < stock_counts.synchronisation_count / 5
    assert batched_counts.operation_count < stock_counts.operation_count / 2
