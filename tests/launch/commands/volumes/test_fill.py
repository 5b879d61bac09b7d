import csv
import json
import shutil
from dataclasses import replace

import nibabel
import numpy as np
import pytest

from dotseg.core.volumes.grid import UNLABELLED, Correction
from dotseg.datamodules.volumes.grid_file import read_grid, serialise_grid
from dotseg.postprocess.volumes.cavalieri import estimate_volume

NAME = "scan_0_0"


@pytest.fixture
def grids(scans, tmp_path):
    """A copy of two of the labelled grids."""
    (tmp_path / "grids").mkdir()
    for name in (NAME, "scan_0_1"):
        shutil.copy(scans / f"grids/{name}.grid.json", tmp_path / "grids")
    return tmp_path / "grids"


def read_rows(path):
    return {row["scan"]: row for row in csv.DictReader(path.read_text().splitlines())}


def read_mask(path):
    return np.asarray(nibabel.load(path).dataobj)


def assert_mask_obeys_grid(mask, grid):
    for section, sampled in zip(grid.sections, grid.fill_from_labels(mask, grid.classes).sections, strict=True):
        assert np.array_equal(sampled.values, section.values)


def test_fill_reports_the_cavalieri_volume_and_interval(cli, scans, grids, tmp_path):
    cli("volume", "fill", scans / "images", grids, "--out", tmp_path / "results")
    cli("volume", "estimate", grids, "--out", tmp_path / "estimates.csv")
    row = read_rows(tmp_path / "results/volumes.csv")[NAME]
    expected = read_rows(tmp_path / "estimates.csv")[NAME]
    assert float(row["volume_ml"]) == pytest.approx(float(expected["volume_ml"]), rel=float(expected["ce"]) + 0.01)
    assert (row["low_ml"], row["high_ml"], row["model"]) == (expected["low_ml"], expected["high_ml"], "grid points")
    mask = read_mask(tmp_path / f"results/{NAME}.nii.gz")
    truth = read_mask(scans / f"labels/{NAME}.nii.gz")
    assert_mask_obeys_grid(mask, read_grid(grids / f"{NAME}.grid.json"))
    assert 2 * (mask & truth).sum() / (mask.sum() + truth.sum()) > 0.85


def test_fill_is_independent_of_the_scan_axis_order(cli, scans, grids, tmp_path):
    image = nibabel.load(scans / f"images/{NAME}.nii.gz")
    (tmp_path / "reoriented").mkdir()
    (grids / "scan_0_1.grid.json").unlink()
    nibabel.save(image.as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / f"reoriented/{NAME}.nii.gz")
    cli("volume", "fill", scans / "images", grids, "--out", tmp_path / "a")
    cli("volume", "fill", tmp_path / "reoriented", grids, "--out", tmp_path / "b")
    first, second = (nibabel.as_closest_canonical(nibabel.load(tmp_path / f"{out}/{NAME}.nii.gz")) for out in "ab")
    assert np.array_equal(first.dataobj, second.dataobj)


def test_fill_repeats_only_changed_grids_and_fails_blank_ones_alone(cli, scans, grids, tmp_path):
    command = "volume", "fill", scans / "images", grids, "--out", tmp_path / "results"
    cli(*command)
    path = grids / f"{NAME}.grid.json"
    grid = read_grid(path)
    blank_sections = [replace(section, values=np.full_like(section.values, UNLABELLED)) for section in grid.sections]

    path.write_text(serialise_grid(replace(grid, sections=(blank_sections[0], *grid.sections[1:]))))
    assert "1 of 2 inputs are finished already" in cli(*command).err
    row = read_rows(tmp_path / "results/volumes.csv")[NAME]
    assert "points of its grid are unlabelled" in row["flags"]
    assert row["low_ml"] == ""

    path.write_text(serialise_grid(replace(grid, sections=tuple(blank_sections))))
    assert "has no labelled point" in cli(*command, status=1).err
    assert [row["status"] for row in read_rows(tmp_path / "results/volumes.csv").values()] == ["failed", "predicted"]


def test_corrected_fill_is_measured(cli, scans, grids, tmp_path):
    cli("volume", "fill", scans / "images", grids, "--out", tmp_path / "results")
    truth = nibabel.load(shutil.copy(scans / f"labels/{NAME}.nii.gz", tmp_path / "results"))
    cli("volume", "measure", tmp_path / "results")
    row = read_rows(tmp_path / "results/volumes.csv")[NAME]
    expected_ml = np.count_nonzero(truth.dataobj) * np.prod(truth.header.get_zooms()) / 1000
    assert (row["status"], float(row["volume_ml"])) == ("corrected", pytest.approx(expected_ml, rel=1e-4))


def test_fill_with_a_model_obeys_the_points_and_does_not_mix_with_other_results(
    cli, scans, grids, volume_run, tmp_path
):
    command = "volume", "fill", scans / "images", grids, "--out", tmp_path / "results"
    cli(*command)
    assert "but from grid points" in cli(*command, "--model", volume_run, status=1).err
    cli(*command, "--model", volume_run, "--overwrite")
    mask = read_mask(tmp_path / f"results/{NAME}.nii.gz")
    assert_mask_obeys_grid(mask, read_grid(grids / f"{NAME}.grid.json"))


def test_predict_obeys_grids_and_corrections_of_scans_without_a_grid(
    cli, scans, grids, volume_run, tmp_path, monkeypatch
):
    images = tmp_path / "images"
    images.mkdir()
    for name in (NAME, "scan_0_1"):
        shutil.copy(scans / f"images/{name}.nii.gz", images)
    path = grids / "scan_0_1.grid.json"
    path.unlink()
    monkeypatch.setattr("dotseg.launch.annotate.grid_command.annotate_grids", lambda *_: None)
    cli("volume", "correct", volume_run, images, "--out", grids)
    command = "volume", "predict", volume_run, images, "--grids", grids, "--out", tmp_path / "results"
    cli(*command)
    grid = read_grid(grids / f"{NAME}.grid.json")
    assert_mask_obeys_grid(read_mask(tmp_path / f"results/{NAME}.nii.gz"), grid)
    expected_low_ml, _ = estimate_volume(grid, 1).interval_ml
    assert read_rows(tmp_path / "results/volumes.csv")[NAME]["low_ml"] == f"{expected_low_ml:.4g}"

    before = read_mask(tmp_path / "results/scan_0_1.nii.gz")
    corrections = (Correction(3, 4, 5, 1 - int(before[3, 4, 5])),)
    path.write_text(serialise_grid(replace(read_grid(path), corrections=corrections)))
    assert "1 of 2 inputs are finished already" in cli(*command).err
    assert read_mask(tmp_path / "results/scan_0_1.nii.gz")[3, 4, 5] == corrections[0].label
    assert "holds corrections, and no grid" in cli("volume", "estimate", path, status=1).err

    shutil.move(grids / f"{NAME}.grid.json", tmp_path)
    cli("volume", "grid", images, "--stride", "4", "--out", grids)
    assert (read_grid(path).corrections, read_grid(path).stride_uv) == (corrections, (4, 4))


def test_estimate_records_the_outline_and_ignores_corrections(cli, grids):
    path = grids / f"{NAME}.grid.json"
    (expected,) = json.loads(cli("volume", "estimate", path, "--json").out)
    grid = read_grid(path)
    sections = (replace(grid.sections[0], outline_shown=True), *grid.sections[1:])
    path.write_text(serialise_grid(replace(grid, sections=sections, corrections=(Correction(3, 4, 5, 1),))))
    assert json.loads(path.read_text())["version"] == 3
    assert json.loads(cli("volume", "estimate", path, "--json").out) == [expected | {"assisted_by": "outline"}]
    path.write_text(path.read_text().replace("[[3, 4, 5, 1]]", "[[3, 4, 5000, 1]]"))
    assert "the correction [3, 4, 5000, 1] is outside" in cli("volume", "estimate", path, status=1).err
