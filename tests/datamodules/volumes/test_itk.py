"""NRRD and MetaImage files."""

import nibabel
import numpy as np
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st

from dotseg.core.errors import DotsegError
from dotseg.datamodules.volumes.scans import open_scan

VOXELS = np.random.default_rng(0).integers(-1000, 1000, (5, 6, 4)).astype(np.int16)


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_itk_formats_have_the_affine_and_voxels_of_nifti(tmp_path, suffix):
    image = SimpleITK.GetImageFromArray(VOXELS.T)
    image.SetSpacing((0.5, 0.75, 3))
    image.SetOrigin((10, -20, 30))
    image.SetDirection((0, 0, -1, 0.96, -0.28, 0, 0.28, 0.96, 0))
    for name in ("a.nii.gz", f"a{suffix}"):
        SimpleITK.WriteImage(image, tmp_path / name)
    reference, scan = open_scan(tmp_path / "a.nii.gz"), open_scan(tmp_path / f"a{suffix}")
    assert np.allclose(scan.geometry.affine, reference.geometry.affine, atol=1e-5)
    assert np.array_equal(scan.read_intensities(), reference.read_intensities())


def write_nrrd(path, fields):
    header = "NRRD0004\ntype: short\ndimension: 3\nsizes: 5 6 4\nendian: little\nencoding: raw\n"
    path.write_bytes(f"{header}{fields}\n".encode() + VOXELS.tobytes("F"))
    return path


@given(
    st.sampled_from([("microns", 1e3), ("um", 1e3), ("mm", 1), ("cm", 0.1), ("m", 1e-3), ("nm", 1e6)]), st.booleans()
)
def test_nrrd_units_are_converted_to_millimetres(tmp_path_factory, unit, in_space):
    name, per_mm = unit
    x, y, z, units = 0.5 * per_mm, 0.75 * per_mm, 3 * per_mm, f'"{name}" ' * 3
    fields = f"spacings: {x} {y} {z}\nunits: {units}\n"
    if in_space:
        fields = f"space: LPS\nspace directions: ({x},0,0) (0,{y},0) (0,0,{z})\nspace units: {units}\n"
        fields += f"space origin: (0,0,{z})\n"
    geometry = open_scan(write_nrrd(tmp_path_factory.mktemp("nrrd") / "a.nrrd", fields)).geometry
    assert geometry.spacing_mm == pytest.approx([0.5, 0.75, 3])
    assert geometry.affine[2, 3] == pytest.approx(3 * in_space)


def test_open_scan_rejects_missing_spacing_and_impossible_extent(tmp_path):
    write_nrrd(tmp_path / "a.nrrd", "")
    head = b"ObjectType = Image\nNDims = 3\nDimSize = 5 6 4\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    (tmp_path / "a.mha").write_bytes(head + VOXELS.tobytes("F"))
    nibabel.Nifti1Image(VOXELS, None).to_filename(tmp_path / "a.nii.gz")
    for name in ("a.nrrd", "a.mha", "a.nii.gz"):
        with pytest.raises(DotsegError, match=f"{name}: does not state its voxel size"):
            open_scan(tmp_path / name)
    nibabel.Nifti1Image(VOXELS, np.diag([1000, 1000, 1000, 1])).to_filename(tmp_path / "microns.nii")
    with pytest.raises(DotsegError, match="would be 6 m across"):
        open_scan(tmp_path / "microns.nii")
