"""Corrected masks and failed scans in a directory of volume results."""

from pathlib import Path

import nrrd
import numpy as np
import pytest
import SimpleITK

from dotseg.datamodules.volumes.nifti import write_nifti

from .. import stubs
from ..stubs import read_column, read_rows

PREDICT = ("volume", "predict", "model", "scans", "--out", "out")
MEASURE = ("volume", "measure", "out")
VOLUMES_PATH = Path("out/volumes.csv")


@pytest.fixture(autouse=True)
def predicted_results(cli, stub_project):
    """Predicts scans a and b, with organs of 1.2 and 2 mL."""
    stubs.write_scan(Path("scans/a.nii.gz"), 3)
    stubs.write_scan(Path("scans/b.nii.gz"), 5)
    cli(*PREDICT)


def write_segmentation(path, length):
    """Save a mask as 3D Slicer may: cropped to its box, with the organ under another label value."""
    write_nifti(Path("mask.nii"), 7 * stubs.create_mask(length), stubs.SCAN_AFFINE)
    image = SimpleITK.ReadImage("mask.nii")[4 : 4 + length, 6:8, 5:7]
    for key, value in {"Name": "liver", "LabelValue": "7", "Layer": "0", "ID": "Segment_1"}.items():
        image.SetMetaData(f"Segment0_{key}", value)
    SimpleITK.WriteImage(image, path)


@pytest.mark.parametrize("command", [MEASURE, PREDICT])
@pytest.mark.parametrize("path", [Path("out/a.nii.gz"), Path("out/a.seg.nrrd")])
def test_corrected_mask_updates_the_table_and_the_overlay(cli, command, path):
    overlay = Path("out/overlays/a.jpg").read_bytes()
    if path.suffix == ".nrrd":
        write_segmentation(path, 7)
    else:
        write_nifti(path, stubs.create_mask(7), stubs.SCAN_AFFINE)
    correction = path.read_bytes()
    for _ in range(2):
        cli(*command)
        rows = [(row["name"], row["volume_ml"], row["low_ml"], row["status"]) for row in read_rows(VOLUMES_PATH)]
        assert rows == [("liver", "2.8", "", "corrected"), ("liver", "2", "1.8", "predicted")]
    assert path.read_bytes() == correction
    assert Path("out/overlays/a.jpg").read_bytes() != overlay
    assert "a (corrected)<" in Path("out/report.html").read_text()
    assert len(stubs.predicted_counts) == 2

    cli(*PREDICT, "--overwrite")
    assert read_column(VOLUMES_PATH, "volume_ml") == ["1.2", "2"]
    assert stubs.read_visible_files(Path("out/replaced")) == {f"1/{path.name}": correction}


def test_deleting_the_segmentation_restores_the_predicted_rows(cli):
    table = VOLUMES_PATH.read_bytes()
    write_segmentation(Path("out/a.seg.nrrd"), 7)
    cli(*MEASURE)
    Path("out/a.seg.nrrd").unlink()
    cli(*MEASURE)
    assert VOLUMES_PATH.read_bytes() == table


def test_class_that_the_model_lacks_gets_a_flagged_row(cli):
    write_nifti(Path("out/a.nii.gz"), stubs.create_mask(3) + 4 * np.roll(stubs.create_mask(2), 3, 1), stubs.SCAN_AFFINE)
    cli(*MEASURE)
    row = read_rows(VOLUMES_PATH)[1]
    assert (row["class"], row["volume_ml"]) == ("4", "0.8")
    assert "no such class" in row["flags"]
    report = Path("out/report.html").read_text()
    assert "Flagged for review: 1." in report


def test_correction_in_the_zero_padding_is_measured(cli):
    voxels = 50 + 200 * stubs.create_mask(3)
    voxels[9:] = 0
    write_nifti(Path("scans/a.nii.gz"), voxels, stubs.SCAN_AFFINE)
    cli(*PREDICT)
    write_nifti(Path("out/a.nii.gz"), stubs.create_mask(9), stubs.SCAN_AFFINE)
    cli(*MEASURE)
    assert read_column(VOLUMES_PATH, "volume_ml")[0] == "3.6"


def test_replaced_scan_that_fails_loses_its_volume(cli):
    Path("scans/a.nii.gz").write_bytes(Path("scans/a.nii.gz").read_bytes()[:-30])
    assert "a.nii.gz: cannot be read" in cli(*PREDICT, status=1).err
    failed, finished = read_rows(VOLUMES_PATH)
    assert (failed["volume_ml"], failed["status"], finished["volume_ml"]) == ("", "failed", "2")
    assert failed["flags"].startswith("failed: cannot be read")


def test_report_lists_flagged_scans_first_and_gives_a_way_to_exclude_them(cli):
    stubs.write_scan(Path("scans/zz.nii.gz"), 0)
    cli(*PREDICT)
    report = Path("out/report.html").read_text()
    assert report.index("zz (flagged)") < report.rindex("<td>a<")
    assert "--exclude NAME" in report
    cli(*MEASURE, "--exclude", "zz")
    assert read_column(VOLUMES_PATH, "scan") == read_column(Path("out/sources.csv"), "scan") == ["a", "b"]


def test_edited_export_is_measured_and_the_other_export_follows_the_next_correction(cli):
    voxels, header = nrrd.read("out/a.seg.nrrd")
    nrrd.write("out/a.seg.nrrd", voxels | np.roll(voxels, 1, 0), header)
    cli(*MEASURE)
    assert read_column(VOLUMES_PATH, "volume_ml") == ["1.6", "2"]
    write_nifti(Path("out/a.nii.gz"), stubs.create_mask(7), stubs.SCAN_AFFINE)
    cli(*MEASURE)
    np.testing.assert_array_equal(nrrd.read("out/a.seg.nrrd")[0], stubs.create_mask(7))
    assert nrrd.read("out/replaced/1/a.seg.nrrd")[0].sum() == 16
