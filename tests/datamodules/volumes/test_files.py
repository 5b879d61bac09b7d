"""Grid files and NIfTI files."""

import io
import json
import tarfile

import nibabel
import numpy as np
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st

from dotseg.core.errors import DotsegError
from dotseg.core.volumes.geometry import Geometry
from dotseg.core.volumes.grid import generate_grid
from dotseg.datamodules.volumes import decathlon
from dotseg.datamodules.volumes.grid_file import read_grid, serialise_grid
from dotseg.datamodules.volumes.nifti import write_nifti
from dotseg.datamodules.volumes.scans import open_scan

VERSION_1 = {
    "format": "dotseg-grid",
    "version": 1,
    "shape": [6, 4, 4],
    "affine": [[2, 0, 0, 0], [0, 2, 0, 0], [0, 0, 5, 0], [0, 0, 0, 1]],
    "slice_axis": 2,
    "stride": [3, 2],
    "slice_step": 2,
    "classes": [1, 7],
    "sections": [
        {"index": 1, "offset": [0, 1], "runs": [[0, 1], [7, 2], [1, 1]]},
        {"index": 3, "offset": [2, 0], "runs": [[None, 4]]},
    ],
}


def write_and_read_grid(tmp_path, content):
    (tmp_path / "a.grid.json").write_text(json.dumps(content))
    return read_grid(tmp_path / "a.grid.json")


def test_read_grid_opens_version_1(tmp_path):
    grid = write_and_read_grid(tmp_path, VERSION_1)
    assert [section.values.tolist() for section in grid.sections] == [[0, 7, 7, 1], [-1] * 4]
    assert np.array(grid.compute_points_uv(grid.sections[0].offset)).T.tolist() == [[0, 1], [3, 1], [1, 3], [4, 3]]
    assert (grid.hit_count, grid.labelled_point_count, grid.point_ml) == (3, 4, pytest.approx(0.24))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 4}, "newer dotseg"),
        ({"stride": [0, 2]}, "stride.0"),
        ({"stride": [2, 2]}, "4 values for 6 points"),
        ({"classes": [1]}, "value 7"),
        ({"sections": VERSION_1["sections"][:1]}, "a section is missing"),
        ({"shape": [10**5, 10**5, 4]}, "past the limit"),
    ],
)
def test_read_grid_reports_file_and_cause_of_damage(tmp_path, change, cause):
    with pytest.raises(DotsegError, match=f"a.grid.json.*{cause}"):
        write_and_read_grid(tmp_path, VERSION_1 | change)


@given(st.integers(0, 2), st.integers(1, 9), st.integers(1, 4), st.integers(0, 99))
def test_grid_round_trips_through_its_file(tmp_path_factory, axis, stride, step, seed):
    rng = np.random.default_rng(seed)
    grid = generate_grid(Geometry((9, 12, 10), np.diag([0.7, 0.8, 3, 1])), axis, (stride, 3), step, rng)
    grid = grid.fill_from_labels(rng.choice([-1, 0, 0, 300], grid.geometry.shape), (300,))
    reloaded = write_and_read_grid(tmp_path_factory.mktemp("grid"), json.loads(serialise_grid(grid)))
    assert [(s.index, s.offset, s.values.tolist()) for s in reloaded.sections] == [
        (s.index, s.offset, s.values.tolist()) for s in grid.sections
    ]


def test_mask_of_sheared_scan_keeps_spatial_header_and_drops_text(tmp_path):
    affine = np.array([[-0.8, 0.01, 0, 90], [0, 0.8, 0.05, -20], [0, 0, 2.5, 7], [0, 0, 0, 1]])
    image = nibabel.Nifti1Image(np.arange(24, dtype=np.int16).reshape(2, 3, 4, 1), affine)
    image.header["descrip"] = b"patient Q"
    image.header.set_slope_inter(2, -1000)
    image.to_filename(tmp_path / "scan.nii")
    scan = open_scan(tmp_path / "scan.nii")
    scan.write_labels(tmp_path / "mask.nii.gz", (scan.read_intensities() == -1000).astype(np.uint8))

    mask = nibabel.load(tmp_path / "mask.nii.gz")
    assert np.allclose(mask.affine, affine)
    assert mask.header["descrip"] == b""
    assert np.prod(SimpleITK.ReadImage(tmp_path / "mask.nii.gz").GetSpacing()) == pytest.approx(0.8 * 0.8 * 2.5)
    assert np.argwhere(mask.dataobj).tolist() == [[0, 0, 0]]


def test_open_scan_converts_microns_and_reads_float_labels(tmp_path):
    image = nibabel.Nifti1Image(np.full((2, 2, 2), 2, np.float32), np.diag([100, 100, 100, 1]))
    image.header.set_xyzt_units("micron")
    image.to_filename(tmp_path / "a.nii.gz")
    scan = open_scan(tmp_path / "a.nii.gz")
    assert scan.geometry.spacing_mm == pytest.approx([0.1] * 3)
    assert (scan.read_labels().dtype, scan.read_labels().max(), scan.read_labels(merge_labels=True).max()) == (
        np.uint8,
        2,
        1,
    )


@pytest.mark.parametrize(
    ("voxels", "cause"),
    [
        (np.zeros((2, 2, 2, 3)), "holds 3 volumes"),
        (np.full((2, 2, 2), 0.5), "not a label volume"),
        (np.full((2, 2, 2), -1.0), "not a label volume"),
    ],
)
def test_read_labels_rejects_non_label_volumes(tmp_path, voxels, cause):
    write_nifti(tmp_path / "a.nii.gz", voxels, np.eye(4))
    with pytest.raises(DotsegError, match=f"a.nii.gz.*{cause}"):
        open_scan(tmp_path / "a.nii.gz").read_labels()


def test_extract_archive_writes_only_labelled_cases_inside_output_directory(tmp_path):
    with tarfile.open(tmp_path / "task.tar", "w") as tar:
        for name in ("T/imagesTr/a.nii.gz", "T/imagesTr/._a.nii.gz", "T/imagesTs/b.nii.gz", "../labelsTr/a.nii.gz"):
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    decathlon.extract_archive(tmp_path / "task.tar", tmp_path / "out")
    assert sorted(str(p.relative_to(tmp_path)) for p in tmp_path.rglob("*.gz")) == [
        "out/imagesTr/a.nii.gz",
        "out/labelsTr/a.nii.gz",
    ]
