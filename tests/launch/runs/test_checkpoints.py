"""Loading a Lightning checkpoint. tests/test_stock_trainer.py compares the predictions of every module."""

from fractions import Fraction

import pytest
import pytorch_lightning as pl
import torch

import dotseg


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_checkpoint_keeps_the_pixel_size_of_its_training_images(tissue, tmp_path):
    images = dotseg.open_images(tissue / "images", masks=tissue / "labels", um_per_px=0.4)
    data = dotseg.DenseDataModule(images, crop_px=64, batch_size=2)
    module = dotseg.DenseModule(data.classes, data.scale, {"pretrained": False, "encoder_stages": 2, "width": 8})
    trainer = pl.Trainer(accelerator="cpu", max_steps=1, barebones=True, limit_val_batches=0, default_root_dir=tmp_path)
    trainer.fit(module, data)
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    assert dotseg.load(tmp_path / "model.ckpt").um_per_px == 0.4


def test_checkpoint_with_a_pickled_object_is_rejected(tmp_path):
    torch.save({"hyper_parameters": {"scale": Fraction(1, 2)}, "state_dict": {}}, tmp_path / "model.ckpt")
    with pytest.raises(dotseg.DotsegError, match=r"model\.ckpt: contains Python objects"):
        dotseg.load(tmp_path / "model.ckpt")
