import numpy as np
import pytest
import torch

from dotseg.core.nuclei.outlines import POLAR_XY
from dotseg.datamodules.nuclei.samples.dense_crops import DenseCrops, NucleusTargets
from dotseg.datamodules.store import ArrayStore
from dotseg.lightning_modules import precision
from dotseg.lightning_modules.nuclei.dense import DenseDetector
from dotseg.lightning_modules.nuclei.dense_module import DenseModule
from dotseg.lightning_modules.nuclei.polar import PolarNet
from dotseg.lightning_modules.nuclei.settings import DenseSpec, ResolvedDenseSettings

PLAN = ResolvedDenseSettings(encoder_stages=2, width=8, pretrained=False)


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_blank_batch_gives_every_parameter_a_gradient_for_ddp(tmp_path):
    store = ArrayStore(tmp_path, [(np.full((64, 64, 3), 255, np.uint8), np.zeros((64, 64), np.int32))])
    crops = DenseCrops(store, [NucleusTargets(np.empty((0, 2)), np.empty(0), np.empty(0, int), 1)], 64, seed=0)
    module = DenseModule(["a", "b"], 1, PLAN)
    module.training_step(crops.collate_samples([crops[0], crops[1]])).backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


def test_detect_returns_400_nuclei_in_one_patch(monkeypatch):
    module = DenseDetector(DenseSpec(plan=PLAN, classes=["a", "b"], scale=1)).eval()
    maps = torch.full((1, 15, 144, 144), -9.0)
    maps[0, 0, 12:132:6, 12:132:6] = 9
    monkeypatch.setattr(module.unet, "forward", lambda *_: maps)
    monkeypatch.setattr(
        module.polar, "forward", lambda x: torch.where(torch.arange(24) < 7, 9.0, -9.0).expand(len(x), 32, 24)
    )
    assert len(module.detect(np.random.default_rng(0).integers(0, 255, (256, 256, 3), np.uint8))) == 400


@pytest.mark.parametrize("stride", [1, 2])
def test_polar_patches_are_sampled_at_target_coordinates(stride):
    y, x = np.mgrid[:120:stride, :200:stride] + (stride - 1) / 2
    values = PolarNet(1).sample_polar_patches(
        torch.tensor(np.stack([x, y])[None]).float(), torch.tensor([[[130.3, 60.0]]]), stride
    )
    assert values[0].permute(1, 2, 0).numpy() == pytest.approx(np.add(POLAR_XY, (130.3, 60)), abs=1e-3)


@pytest.mark.parametrize(("encoder", "stages"), [("resnet18.tv_in1k", 3), ("resnet34", 5), ("resnet10t", 2)])
def test_fused_network_equals_trained_network(encoder, stages, monkeypatch):
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda _: False)
    torch.manual_seed(0)
    plan = ResolvedDenseSettings(encoder=encoder, encoder_stages=stages, width=4, pretrained=False)
    trained = DenseModule(["a"], 1, plan).eval()
    loaded = DenseDetector(trained.spec).eval()
    for norm in (module for module in trained.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            values.data.uniform_(0.5, 1)
    loaded.load_state_dict(trained.state_dict())
    images = torch.rand(1, 3, 64, 96)
    polar_patches = torch.rand(2, 13, 32, 24)
    outputs = [(module.unet(images), module.polar(polar_patches)) for module in (loaded.fuse_batch_norm(), trained)]
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
