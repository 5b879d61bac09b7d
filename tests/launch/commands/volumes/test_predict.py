import json
import shutil

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.orientations import axcodes2ornt, ornt_transform

import dotseg
from dotseg.datamodules.volumes.nifti import write_nifti
from dotseg.datamodules.volumes.scans import open_scan

from ..stubs import read_rows


def load_reoriented(path, codes):
    return nibabel.load(path).as_reoriented(ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(codes)))


def test_mask_follows_each_scans_axis_order(cli, volume_run, scans, tmp_path):
    orders = ("RAS", "LPS", "IRP")
    for codes in orders:
        load_reoriented(scans / "images/scan_0_0.nii.gz", codes).to_filename(tmp_path / f"{codes}.nii")
    cli("volume", "predict", shutil.copytree(volume_run, tmp_path / "moved"), tmp_path, "--out", tmp_path / "out")

    for codes in orders:
        mask, expected = (
            nibabel.load(tmp_path / f"out/{codes}.nii.gz"),
            load_reoriented(tmp_path / "out/RAS.nii.gz", codes),
        )
        assert np.array_equal(mask.affine, nibabel.load(tmp_path / f"{codes}.nii").affine)
        assert np.array_equal(mask.dataobj, expected.dataobj)
    rows = read_rows(tmp_path / "out/volumes.csv")
    assert [float(row["volume_ml"]) for row in rows] == pytest.approx([np.count_nonzero(mask.dataobj) * 0.012] * 3)
    assert float(rows[0]["volume_ml"]) > 1


def test_other_spacing_is_resampled(cli, volume_run, scans, tmp_path):
    for kind in ("images", "labels"):
        voxels = open_scan(scans / kind / "scan_0_0.nii.gz").read_intensities().repeat(2, 0).repeat(3, 2)
        write_nifti(tmp_path / kind / "fine.nii.gz", voxels, np.diag([1, 2, 1, 1]))
    cli("volume", "predict", volume_run, tmp_path / "images", "--out", tmp_path / "out")
    assert json.loads(cli("volume", "evaluate", tmp_path / "labels", tmp_path / "out", "--json").out)["dice"] > 0.75


def test_failed_scans_are_listed_beside_previous_results(cli, volume_run, scans, tmp_path):
    cli("volume", "predict", volume_run, scans / "images/scan_0_0.nii.gz", "--out", tmp_path / "out")
    (tmp_path / "cut.nii.gz").write_bytes((scans / "images/scan_0_1.nii.gz").read_bytes()[:2000])
    write_nifti(tmp_path / "mri.nii.gz", np.ones((8, 8, 8)), np.eye(4))
    error = cli(
        "volume", "predict", volume_run, tmp_path, scans / "images/scan_0_2.nii.gz", "--out", tmp_path / "out", status=1
    ).err
    assert "cut.nii.gz: cannot be read" in error
    assert "mri.nii.gz: the model is for CT" in error
    statuses = {row["scan"]: row["status"] for row in read_rows(tmp_path / "out/volumes.csv")}
    assert statuses == {"cut": "failed", "mri": "failed", "scan_0_0": "predicted", "scan_0_2": "predicted"}


def test_true_labels_are_not_overwritten(cli, volume_run, scans, tmp_path):
    labels = shutil.copytree(scans / "labels", tmp_path / "labels")
    assert (
        "not from this model" in cli("volume", "predict", volume_run, scans / "images", "--out", labels, status=1).err
    )


def test_evaluate_compares_in_world_coordinates(cli, scans, tmp_path):
    truth = scans / "labels/scan_0_0.nii.gz"
    load_reoriented(truth, "LIP").to_filename(tmp_path / truth.name)
    assert json.loads(cli("volume", "evaluate", truth, tmp_path, "--json").out)["dice"] == 1
    write_nifti(tmp_path / truth.name, open_scan(truth).read_labels(), np.eye(4))
    assert "does not lie on" in cli("volume", "evaluate", truth, tmp_path, status=1).err


def test_organ_at_the_edge_or_the_padding_is_flagged(cli, volume_run, scans, tmp_path):
    scan = open_scan(scans / "images/scan_0_0.nii.gz")
    whole, x, y = scan.read_intensities(), *np.indices(scan.geometry.shape)[:2]
    for name, voxels in {"cut": whole[:18], "masked": np.where(x + y > 36, 0, whole)}.items():
        write_nifti(tmp_path / f"{name}.nii", voxels, scan.geometry.affine)
    cli("volume", "predict", volume_run, tmp_path, "--out", tmp_path / "out")
    assert [(row["touches_edge"], "edge" in row["flags"]) for row in read_rows(tmp_path / "out/volumes.csv")] == [
        ("true", True)
    ] * 2


@given(st.lists(st.integers(0, 12), min_size=6, max_size=6))
@settings(max_examples=4)
def test_zero_padding_changes_no_voxel(volume_run, scans, margins):
    scan, margins = open_scan(scans / "images/scan_0_0.nii.gz"), np.reshape(margins, (3, 2))
    model, affine = dotseg.load(volume_run), scan.geometry.affine
    expected = np.pad(model.predict(scan.read_intensities(), affine), margins)
    assert expected.any()
    assert np.array_equal(model.predict(np.pad(scan.read_intensities(), margins), affine), expected)


@pytest.mark.parametrize("split_truth", [True, False])
def test_evaluate_refuses_merged_against_split_classes_but_scores_a_missed_organ(cli, tmp_path, split_truth):
    two = np.repeat([0, 1, 2, 0], 16).reshape(4, 4, 4).astype(np.uint8)
    for name, labels in {"two": two, "merged": two.clip(max=1), "missed": two % 2}.items():
        write_nifti(tmp_path / name / "a.nii", labels, np.eye(4))
    sides = [tmp_path / "two", tmp_path / "merged"][:: 1 if split_truth else -1]
    assert "pass --merge-labels" in cli("volume", "evaluate", *sides, status=1).err
    assert json.loads(cli("volume", "evaluate", *sides, "--merge-labels", "--json").out)["dice"] == 1
    assert json.loads(cli("volume", "evaluate", tmp_path / "two", tmp_path / "missed", "--json").out)["dice"] == 0.5
