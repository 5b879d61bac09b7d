import numpy as np
import pytest
import torch
from torch.nn import functional

from dotseg.core.volumes.plan import build_paper_plan
from dotseg.lightning_modules.volumes import inference, losses
from dotseg.lightning_modules.volumes.networks import Ensemble, Segmenter
from dotseg.lightning_modules.volumes.segmenters import PaperSegmenter
from dotseg.lightning_modules.volumes.settings import PaperNetworkSettings
from dotseg.lightning_modules.volumes.windows import SlidingWindowPredictor

PAPER_PLAN = build_paper_plan([1], (32, 32, 10), 2)
DEFAULT_PLAN = PAPER_PLAN.model_copy(
    update={"network": "default", "classes": (1, 2, 3), "patch": (8, 8, 8), "poolings": ((2, 2, 2),)}
)


def build_stub_segmenter(plan, compute_logits):
    module = Segmenter(plan).eval()
    module.forward = compute_logits
    return module


def test_paper_dice_loss_has_squared_denominator():
    logits = torch.tensor([[[0.0, 1.0, -1.0, 9.0]]])
    target = torch.tensor([[1, 1, 0, -1]])
    p = logits[0, 0, :3].sigmoid()
    assert losses.compute_dice_loss(logits, target, squared=True) == pytest.approx(
        1 - 2 * p[:2].sum() / (p.square().sum() + 2)
    )


def test_unlabelled_points_give_zero_gradient_and_no_nan():
    logits = torch.randn(1, 2, 3, requires_grad=True)
    for target, has_gradient in (([2, 0, -1], [True, True, False]), ([-1, -1, -1], [False] * 3)):
        loss = losses.compute_dice_loss(logits, torch.tensor([target]), False) + losses.compute_cross_entropy(
            logits, torch.tensor([target])
        )
        assert torch.autograd.grad(loss, logits)[0][0].any(0).tolist() == has_gradient


def test_paper_network_has_five_tanh_blocks_per_path_and_one_batch_norm():
    network = Segmenter(PAPER_PLAN).network
    module_types = [type(module) for module in network.modules()]
    assert len(network.down) == len(network.up) == 5
    assert module_types.count(torch.nn.Tanh) == 20
    assert module_types.count(torch.nn.BatchNorm3d) == 1
    assert network(torch.rand(1, 1, 32, 32, 10)).shape == (1, 1, 32, 32, 10)


def test_learning_rate_halves_on_plateau_until_convergence():
    module = PaperSegmenter(PAPER_PLAN, "masks", 8, PaperNetworkSettings(patience_epochs=2, halvings=1))
    history = []
    for loss in (0.9, 0.95, 0.8, 0.85, 0.8, 0.7, 0.7, 0.7):
        module.update_plateau_state(loss)
        history.append((module.get_lr_factor(0.5), module.has_converged))
    assert history == [(1, False)] * 4 + [(0.5, False)] * 3 + [(0.25, True)]


def test_paper_inference_averages_slabs_at_stride_one():
    image = np.random.default_rng(0).normal(size=(32, 32, 14)).astype(np.float16)
    ramp = torch.linspace(-3, 3, 10)
    total = np.zeros(image.shape)
    count = np.zeros(14)
    for z in range(5):
        total[..., z : z + 10] += (torch.tensor(image[..., z : z + 10]) + ramp).sigmoid().numpy()
        count[z : z + 10] += 1
    labels = inference.segment_volume(
        build_stub_segmenter(PAPER_PLAN, lambda slab: slab + ramp), image[None], image.shape
    ).labels
    assert np.array_equal(labels, total / count > 0.5)


@pytest.mark.parametrize("shape", [(21, 5, 14), (40, 13, 9)])
@pytest.mark.parametrize("max_block_elements", [2**28, 900])
def test_blockwise_inference_equals_single_pass_within_memory_limit(monkeypatch, shape, max_block_elements):
    def compute_logits(x):
        return torch.cat([3 * x, -3 * x, 2 - 5 * x.abs()], 1)

    def record_block(*args):
        blocks.append(predict_probabilities(*args))
        return blocks[-1]

    blocks = []
    predict_probabilities = SlidingWindowPredictor.predict_probabilities
    monkeypatch.setattr(SlidingWindowPredictor, "predict_probabilities", record_block)
    monkeypatch.setattr(inference, "MAX_BLOCK_ELEMENTS", max_block_elements)
    monkeypatch.setattr(inference, "MAX_CHUNK_ELEMENTS", 500)
    image = np.random.default_rng(0).normal(size=(21, 5, 14)).astype(np.float16)
    probability = losses.prepend_background_logit(compute_logits(torch.tensor(image).float()[None, None])).softmax(1)
    expected = functional.interpolate(probability, shape, mode="trilinear")[0].argmax(0)
    assert (
        np.mean(
            inference.segment_volume(build_stub_segmenter(DEFAULT_PLAN, compute_logits), image[None], shape).labels
            == expected.numpy()
        )
        > 0.999
    )
    assert max(block.numel() for block in blocks) < 2 * max_block_elements


def test_cell_channels_are_its_voxels_in_every_sequence():
    module = Segmenter(DEFAULT_PLAN.model_copy(update={"voxels_per_cell": (2, 2, 1), "sequences": 2}))
    images = torch.rand(1, 2, 16, 16, 8)
    assert module(images).shape == (1, 3, 8, 8, 8)
    module.network = torch.nn.Identity()
    assert torch.equal(module(images)[0, :, 3, 5, 7], images[0, :, 6:8, 10:12, 7].flatten())


def test_offsets_shift_threshold_and_uncertainty_is_expected_dice_error():
    image = np.linspace(-4, 4, 8 * 8 * 10, dtype=np.float16).reshape(1, 8, 8, 10)
    module = build_stub_segmenter(DEFAULT_PLAN.model_copy(update={"classes": (1,)}), lambda x: x)
    for segmentation, offset in zip(
        inference.segment_with_offsets(module, image, (8, 8, 10), [[-2], [0], [1]]), (-2, 0, 1), strict=True
    ):
        assert np.mean(segmentation.labels == (image[0] > -offset)) > 0.995
    p = torch.tensor(image).float().sigmoid().numpy()
    assert segmentation.uncertainties[0] == pytest.approx(
        1 - 2 * p[p > 0.5].sum() / (p.sum() + (p > 0.5).sum()), abs=1e-3
    )


@pytest.mark.parametrize("corner", [(0, 0, 0), (17, 9, 22), (38, 30, 30)])
def test_ensemble_members_run_only_near_foreground_and_miss_none(corner):
    calls = []

    def build_member(member_index):
        def record_windows(windows):
            calls.extend([member_index] * len(windows))
            return windows

        return build_stub_segmenter(DEFAULT_PLAN.model_copy(update={"classes": (1,)}), record_windows)

    image = np.full((1, 40, 32, 32), -6, np.float16)
    image[0][tuple(slice(start, start + 2) for start in corner)] = 0.2
    labels = inference.segment_volume(Ensemble([build_member(0), build_member(1)]), image, image.shape[1:]).labels
    assert np.array_equal(labels, image[0] > 0)
    assert 0 < calls.count(1) <= 27 < calls.count(0)


def test_only_a_plan_that_adapts_to_the_scan_follows_its_edges():
    image = np.random.default_rng(0).normal(0, 0.1, (1, 16, 16, 8)).astype(np.float16)
    image[:, :8] += 1
    logits = (5 - torch.arange(8.0) - 0.5).view(1, 1, 8, 1, 1).expand(1, 1, 8, 8, 8)  # the boundary is one cell off
    cell_counts = []
    for adapts_to_scan in (False, True):
        changes = {"classes": (1,), "voxels_per_cell": (2, 2, 1), "adapts_to_scan": adapts_to_scan}
        module = build_stub_segmenter(DEFAULT_PLAN.model_copy(update=changes), lambda _: logits)
        cell_counts.append(inference.segment_volume(module, image, (8, 8, 8)).labels.sum())
    assert cell_counts == [5 * 64, 4 * 64]
