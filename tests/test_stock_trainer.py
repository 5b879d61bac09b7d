"""Every model under a stock Lightning Trainer, using only paths and public names."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

import dotseg

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
DATA_OPTIONS = {"batch_size": 2, "steps_per_epoch": 3, "validation_share": 0.2}
SMALL_ENCODER = {"pretrained": False, "encoder_stages": 2, "width": 8, "crop_px": 64}


def build_dense(tissue, scans):
    data = dotseg.DenseDataModule(tissue / "images", tissue / "labels", crop_px=64, **DATA_OPTIONS)
    return dotseg.DenseModule(data.classes, data.scale, SMALL_ENCODER), data


def build_mmdet(tissue, scans):
    overrides = {"model.test_cfg.rpn.max_per_img": 20, "model.train_cfg.rcnn.sampler.num": 16}
    options = {"config": "mask-rcnn-light", "overrides": overrides, "pretrained": False, "crop_px": 64, "batch_size": 3}
    data = dotseg.MMDetDataModule(tissue / "images", tissue / "labels", **options)
    return dotseg.MMDetModule(data.config), data


def build_entropy(tissue, scans):
    data = dotseg.EntropyDataModule(tissue / "images", tissue / "clicks", crop_px=64, **DATA_OPTIONS)
    return dotseg.EntropyModule(SMALL_ENCODER), data


def build_tracer(tissue, scans):
    return dotseg.TracerModule(), dotseg.TracerDataModule(tissue / "images", tissue / "clicks", **DATA_OPTIONS)


def build_default_volume(tissue, scans):
    data = dotseg.VolumeDataModule(scans / "images", scans / "grids", width=4, **DATA_OPTIONS)
    return dotseg.DefaultSegmenter(data.plan, data.supervision), data


def build_paper_volume(tissue, scans):
    options = {"network": "paper", "supervision": "random-padding", "slab": (64, 64, 10), "width": 2}
    data = dotseg.VolumeDataModule(scans / "images", scans / "grids", **options, **DATA_OPTIONS)
    settings = {"batch_size": 8, "patience_epochs": 1, "halvings": 9}
    module = dotseg.PaperSegmenter(data.plan, data.supervision, len(data.training), settings)
    module.plateau_state["best"] = 0  # so that every epoch counts as a plateau
    return module, data


class StepRecorder(pl.Callback):
    def __init__(self):
        self.rates = []
        self.expected_rates = []
        self.norms = []

    def on_train_batch_start(self, trainer, module, *_):
        group = trainer.optimizers[0].param_groups[0]
        self.rates.append(group["lr"] / group["initial_lr"])
        self.expected_rates.append(module.get_lr_factor(trainer.global_step / 6))

    def on_train_batch_end(self, trainer, module, *_):
        self.norms.append(
            float(torch.nn.utils.get_total_norm([p.grad for p in module.parameters() if p.grad is not None]))
        )


def create_trainer(directory, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return pl.Trainer(accelerator="cpu", default_root_dir=directory, **quiet, **options)


@pytest.mark.parametrize(
    "build", [build_dense, build_mmdet, build_entropy, build_tracer, build_default_volume, build_paper_volume]
)
def test_fit_validate_load_and_predict(build, cli, tissue, scans, tmp_path, monkeypatch):
    monkeypatch.setenv("DOTSEG_PRECISION", "float32")
    torch.manual_seed(0)
    module, data = build(tissue, scans)
    recorder = StepRecorder()
    if module.max_gradient_norm:
        module.max_gradient_norm = 1e-3
    trainer = create_trainer(tmp_path, max_epochs=2, callbacks=[recorder])
    trainer.fit(module, data)
    assert trainer.global_step == 6
    assert recorder.rates == pytest.approx(recorder.expected_rates)
    assert len(set(recorder.rates)) > 1
    assert 0 < max(recorder.norms) <= 1.01 * (module.max_gradient_norm or np.inf)

    (scores,) = trainer.validate(module, data, verbose=False)
    assert scores
    assert all(name.startswith("validation/") and np.isfinite(value) for name, value in scores.items())

    checkpoint_path = trainer.checkpoint_callback.best_model_path
    loaded = type(module).load_from_checkpoint(checkpoint_path, weights_only=True)
    module.min_score = loaded.min_score = 0
    torch.testing.assert_close(loaded.state_dict(), module.state_dict())
    (name, first), (same_name, again) = (trainer.predict(model, data)[0] for model in (module, loaded))
    assert name == same_name
    first, again = (getattr(result, "labels", result) for result in (first, again))
    assert first.shape in ((96, 112), (36, 32, 14))
    assert np.array_equal(first, again)

    if build in (build_entropy, build_tracer):
        with pytest.raises(dotseg.DotsegError, match="is not a checkpoint of DenseModule"):
            dotseg.load(checkpoint_path)
        return
    cli("export", checkpoint_path, "--out", tmp_path / "model.dotseg")
    is_nuclei_model = first.ndim == 2
    input_path = tissue / f"images/{name}.png" if is_nuclei_model else scans / f"images/{name}.nii.gz"
    for path in (checkpoint_path, tmp_path / "model.dotseg"):
        model = dotseg.load(path)
        model.min_score = 0
        prediction = model.predict(input_path)
        labels = prediction.labels if is_nuclei_model else prediction
        assert np.mean((labels > 0) == (first > 0)) > 0.99  # a loaded model fuses its batch norms
    assert dotseg.predict(checkpoint_path, input_path, out=tmp_path / "results")


def test_training_without_max_steps_or_max_epochs_is_rejected(tissue, scans, tmp_path):
    with pytest.raises(dotseg.DotsegError, match="max_steps or max_epochs"):
        create_trainer(tmp_path, max_epochs=-1).fit(*build_dense(tissue, scans))


def test_volume_batch_norm_momentum_decays_with_the_learning_rate(scans, tmp_path):
    module, data = build_default_volume(None, scans)
    module.get_progress = lambda step: [0.5, 0.97, 0.99, 1][step]
    norms = [layer for layer in module.modules() if isinstance(layer, torch.nn.BatchNorm3d)]
    momenta = []
    recorder = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: momenta.append({n.momentum for n in norms}))
    create_trainer(tmp_path, max_steps=3, limit_val_batches=0, callbacks=[recorder]).fit(module, data)
    assert [momentum for (momentum,) in momenta] == pytest.approx([0.1, 0.03 / 0.97, 0.01 / 0.97])
