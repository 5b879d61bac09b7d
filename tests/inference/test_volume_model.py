import pickle

import numpy as np
import pytest
import scipy
import torch

import dotseg
from dotseg.datamodules.volumes.cropped_scan import CroppedScan
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.postprocess.volumes.correction import Correction


@pytest.fixture
def model(volume_run):
    return dotseg.load(volume_run)


class NoiseNetwork(torch.nn.Module):
    """Returns fixed logits with many connected components of different sizes."""

    def forward(self, cells):
        noise = np.random.default_rng(0).normal(size=cells.shape[2:])
        logits = scipy.ndimage.gaussian_filter(noise, 1)
        return torch.tensor(4 * logits / logits.std() - 8, dtype=torch.float32).expand(len(cells), 1, -1, -1, -1)


def test_predict_step_agrees_with_a_loaded_model(model, scans):
    data = dotseg.VolumeDataModule(scans / "images", scans / "grids")
    data.plan = model.plan
    batch = data.make_prediction()[0]
    module = dotseg.DefaultSegmenter(model.plan)
    module.network = NoiseNetwork()
    module.device_marker = torch.nn.Parameter(torch.zeros(1))
    model.network = module
    masks = []
    for correction in (Correction(), Correction(offset=2), Correction(offset=2, drops_strays=True)):
        module.corrections = [correction]
        model.calibration = model.calibration.model_copy(update={"corrections": [correction]})
        name, mask = module.predict_step(batch)
        np.testing.assert_array_equal(model.predict(scans / f"images/{name}.nii.gz"), mask)
        masks.append(mask)
    uncorrected, shifted, filtered = map(np.count_nonzero, masks)
    assert uncorrected < shifted > filtered > 0


def test_modality_check_accepts_mri_with_negative_values(model, scans):
    mri = np.random.default_rng(0).normal(600, 200, (36, 32, 14))
    mri[:8] = np.random.default_rng(1).normal(0, 60, (8, 32, 14))  # background noise of a real-valued reconstruction
    affine = np.diag([2.0, 2.0, 3.0, 1.0])
    with pytest.raises(dotseg.DotsegError, match="the model is for CT, and this scan does not look like CT"):
        model.predict(mri, affine)
    model.plan = model.plan.model_copy(update={"window_hu": None})
    assert model.predict(mri, affine).shape == mri.shape
    with pytest.raises(dotseg.DotsegError, match="the model is for MRI, and this scan looks like CT"):
        model.predict(scans / "images/scan_0_0.nii.gz")


def test_scan_flags_reach_every_class(model, scans, monkeypatch):
    scan = open_scan(scans / "images/scan_0_0.nii.gz")
    monkeypatch.setattr(type(scan), "flags", property(lambda scan: ("reader flag",)))
    flags = model.predict_scan(scan, CroppedScan.from_scan(scan)).flags
    assert [flags[class_number][0] for class_number in model.classes] == ["reader flag"]


def test_pickled_model_contains_only_its_path(model, scans):
    serialised = pickle.dumps(model)
    assert len(serialised) < 2000
    path = scans / "images/scan_0_0.nii.gz"
    np.testing.assert_array_equal(pickle.loads(serialised).predict(path), model.predict(path))
