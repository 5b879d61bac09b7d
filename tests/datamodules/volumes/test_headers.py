"""Contradictory, incomplete and missing header information in NIfTI, NRRD and MetaImage files."""

import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK

from dotseg.core.errors import DotsegError
from dotseg.core.volumes.modality import infer_modality
from dotseg.datamodules.volumes.cropped_scan import CroppedScan
from dotseg.datamodules.volumes.dataset import open_scans
from dotseg.datamodules.volumes.nifti import write_nifti
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.datamodules.volumes.synthetic import generate_scan

VOXELS = np.random.default_rng(0).integers(1, 1000, (12, 12, 12)).astype(np.int16)
MRI = np.random.default_rng(0).gamma(6, 150, (24, 24, 12))


def write_forms(path, qform=None, sform=None):
    image = nibabel.Nifti1Image(VOXELS, None)
    image.header.set_xyzt_units("mm")
    image.header.set_zooms((1, 1, 2))
    if qform is not None:
        image.header.set_qform(qform, 1)
    if sform is not None:
        image.header.set_sform(sform, 1)
    image.to_filename(path)
    return path


@pytest.mark.parametrize("qform", [np.diag([1, 1, 2, 1]), None])
def test_sform_that_contradicts_pixdim_is_flagged(tmp_path, qform):
    assert open_scan(write_forms(tmp_path / "a.nii", qform, np.diag([1, 1, 2, 1]))).flags == ()
    (flag,) = open_scan(write_forms(tmp_path / "a.nii", qform, np.diag([1, 1, 1.5, 1]))).flags
    assert "sform gives voxels of 1 x 1 x 1.5 mm and its pixdim 1 x 1 x 2 mm" in flag


def test_mirrored_qform_is_flagged(tmp_path):
    (flag,) = open_scan(write_forms(tmp_path / "a.nii", np.diag([-1, 1, 2, 1]), np.diag([1, 1, 2, 1]))).flags
    assert "left and right" in flag


def test_missing_orientation_is_exposed_and_passes_to_masks(tmp_path):
    scan = open_scan(write_forms(tmp_path / "a.nii"))
    scan.write_labels(tmp_path / "mask.nii", np.zeros(VOXELS.shape, np.uint8))
    (tmp_path / "a.nrrd").write_bytes(
        b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 1 1 1\nspacings: 1 1 2\nencoding: raw\n\n\0"
    )
    assert scan.geometry.spacing_mm.tolist() == [1, 1, 2]
    assert not CroppedScan.from_scan(scan).geometry.has_orientation
    assert not any(open_scan(tmp_path / name).geometry.has_orientation for name in ("mask.nii", "a.nrrd"))
    assert open_scan(write_forms(tmp_path / "a.nii", qform=np.eye(4))).geometry.has_orientation


@pytest.mark.parametrize("kept_fraction", [0, 0.02, 0.5, 0.99])
@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("a.nii", False),
        ("a.nii.gz", True),
        *((f"a.{suffix}", flag) for suffix in ("nrrd", "mha", "nhdr", "mhd") for flag in (False, True)),
    ],
)
def test_truncated_file_is_rejected_on_opening(tmp_path, name, compress, kept_fraction):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VOXELS), tmp_path / name, compress)
    scan = open_scan(tmp_path / name)
    assert (scan.geometry.shape, scan.geometry.has_orientation) == (VOXELS.shape, True)
    data_path = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    content = data_path.read_bytes()
    data_path.write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(DotsegError, match=f"{data_path.name}: .*the file is cut short"):
        open_scan(tmp_path / name)


def test_multi_member_gzip_is_complete(tmp_path):
    content = write_forms(tmp_path / "a.nii", np.eye(4)).read_bytes()
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(content[:1000]) + gzip.compress(content[1000:]))
    assert np.array_equal(open_scan(tmp_path / "a.nii.gz").read_intensities(), VOXELS)


def test_infer_modality_does_not_take_negative_mri_for_ct():
    ct = generate_scan((36, 32, 14), np.random.default_rng(0))[0]
    phase = np.random.default_rng(0).uniform(-4096, 4096, MRI.shape)
    assert [infer_modality(voxels) for voxels in (ct, ct.clip(-125, 275))] == ["ct", "ct"]
    assert [infer_modality(voxels) for voxels in (MRI, MRI - 400, phase)] == ["mri"] * 3
    assert infer_modality((MRI - MRI.mean()) / 4) is None
    assert infer_modality(ct, header_modality="MR") == "mri"


def test_training_set_accepts_mri_with_negative_values(tmp_path):
    for name, voxels in {"a": MRI, "b": MRI - 400, "c": (MRI - MRI.mean()) / 4}.items():
        write_nifti(tmp_path / f"scans/{name}.nii", voxels, np.eye(4))
        write_nifti(tmp_path / f"masks/{name}.nii", (MRI > 1000).astype(np.uint8), np.eye(4))
    assert not open_scans(tmp_path / "scans", masks=tmp_path / "masks").is_ct
