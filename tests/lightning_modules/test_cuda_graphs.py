"""Training with CUDA graphs must equal eager training. These tests are skipped without a GPU."""

import pytest
import pytorch_lightning as pl
import torch

import dotseg
from dotseg.lightning_modules.cuda_graphs import GraphedFunction

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ENCODER_SETTINGS = {"pretrained": False, "encoder_stages": 2, "width": 8, "crop_px": 64}


def build_module_and_data(name, tissue, scans):
    if name == "volume":
        data = dotseg.VolumeDataModule(scans / "images", scans / "grids")
        return dotseg.DefaultSegmenter(data.plan, data.supervision), data
    if name == "dense":
        data = dotseg.DenseDataModule(tissue / "images", tissue / "labels", crop_px=64)
        return dotseg.DenseModule(data.classes, data.scale, ENCODER_SETTINGS), data
    if name == "entropy":
        data = dotseg.EntropyDataModule(tissue / "images", tissue / "clicks", crop_px=64)
        return dotseg.EntropyModule(ENCODER_SETTINGS), data
    return dotseg.TracerModule(), dotseg.TracerDataModule(tissue / "images", tissue / "clicks")


class LossRecorder(pl.Callback):
    def __init__(self):
        self.losses = []

    def on_train_batch_start(self, trainer, *_):
        torch.manual_seed(trainer.global_step)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(float(outputs["loss"]))


@pytest.mark.parametrize("name", ["dense", "entropy", "tracer", "volume"])
def test_graphed_training_follows_eager_training(name, tissue, scans):
    losses, weights = {}, {}
    for use_graphs in (False, True):
        torch.manual_seed(0)
        module, data = build_module_and_data(name, tissue, scans)
        initial_weights = torch.cat([parameter.detach().flatten() for parameter in module.parameters()])
        assert module.supports_cuda_graphs
        if use_graphs:
            module.enable_cuda_graphs()
        recorder = LossRecorder()
        options = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
        pl.Trainer(accelerator="cuda", devices=1, max_steps=12, callbacks=[recorder], **options).fit(module, data)
        losses[use_graphs] = recorder.losses
        final_weights = torch.cat([parameter.detach().flatten() for parameter in module.parameters()])
        weights[use_graphs] = final_weights.cpu() - initial_weights
    assert losses[True] == pytest.approx(losses[False], rel=0.03)
    assert torch.cosine_similarity(weights[True], weights[False], dim=0) > 0.9


def test_graphed_function_runs_once_per_call_and_follows_new_shapes():
    call_count = torch.zeros((), device="cuda")

    def double_values(values):
        call_count.add_(1)
        return 2 * values

    graphed = GraphedFunction(double_values)
    for size in [3] * 5 + [7] * 5:
        values = torch.rand(size, device="cuda")
        assert torch.equal(graphed(values), 2 * values)
    assert call_count == 10
