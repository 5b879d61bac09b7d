import json
import shutil

import numpy as np
import pytest
import SimpleITK
from scipy import ndimage

from dotseg.datamodules.volumes.grid_file import read_grid
from dotseg.datamodules.volumes.nifti import write_nifti
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.launch.commands.volumes.grids import GridSettings, write_grids

from ..stubs import read_column, read_visible_files


def test_stride_1_gives_the_exact_volume(cli, scans, tmp_path):
    cli("volume", "grid", scans / "images", "--stride", 1, "--from-masks", scans / "labels", "--out", tmp_path)
    first = json.loads(cli("volume", "estimate", tmp_path, "--json").out)[0]
    voxels = np.count_nonzero(open_scan(scans / "labels/scan_0_0.nii.gz").read_labels())
    assert (first["scan"], first["class"], first["volume_ml"]) == ("scan_0_0", 1, pytest.approx(voxels * 0.012))


def test_spacing_mm_follows_each_axis(cli, tmp_path):
    write_nifti(tmp_path / "a.nii", np.zeros((40, 12, 30), np.uint8), np.diag([0.5, 4, 1, 1]))
    cli("volume", "grid", tmp_path / "a.nii", "--spacing-mm", 5, "--every", 3, "--classes", 2, "--out", tmp_path)
    grid = read_grid(tmp_path / "a.grid.json")
    assert (grid.slice_axis, grid.stride_uv, len(grid.sections), grid.classes, grid.labelled_point_count) == (
        1,
        (10, 5),
        4,
        (1, 2),
        0,
    )


def test_classes_keep_their_numbers_unless_merged(cli, tmp_path):
    write_nifti(tmp_path / "a.nii", np.repeat([0, 3, 300, 0], 16).reshape(4, 4, 4).astype(np.int16), np.eye(4))
    for options, expected in (([], {3: 0.016, 300: 0.016}), (["--merge-labels", "--overwrite"], {1: 0.032})):
        cli("volume", "grid", tmp_path, "--stride", 1, "--from-masks", tmp_path, "--out", tmp_path / "grids", *options)
        rows = json.loads(cli("volume", "estimate", tmp_path / "grids", "--json").out)
        assert {row["class"]: row["volume_ml"] for row in rows} == pytest.approx(expected)


def test_added_scan_keeps_labelled_grids_and_overwrite_sets_them_aside(cli, scans, tmp_path):
    images = shutil.copytree(scans / "images", tmp_path / "images")
    grids = shutil.copytree(scans / "grids", tmp_path / "grids", ignore=shutil.ignore_patterns(".dotseg", "*.csv"))
    labelled = read_visible_files(grids)
    shutil.copy(images / "scan_0_0.nii.gz", images / "new.nii.gz")
    cli("volume", "grid", images, "--stride", 4, "--out", grids)
    assert read_grid(grids / "new.grid.json").labelled_point_count == 0
    assert read_column(grids / "sources.csv", "scan") == ["new", *(f"scan_0_{index}" for index in range(6))]
    assert "holds labelled points" in cli("volume", "grid", images, "--stride", 3, "--out", grids, status=1).err
    assert labelled.items() <= read_visible_files(grids).items()

    cli("volume", "grid", images, "--stride", 3, "--out", grids, "--overwrite")
    assert read_visible_files(grids / "replaced/1") == labelled
    assert json.loads(cli("volume", "estimate", grids, "--json", status=1).out) == []


def test_corrected_grid_from_masks_is_kept(cli, scans, tmp_path):
    command = ("volume", "grid", scans / "images", "--stride", 4, "--from-masks", scans / "labels", "--out", tmp_path)
    cli(*command)
    path = tmp_path / "scan_0_0.grid.json"
    path.write_text(correction := path.read_text().replace("[1,", "[0,", 1))
    cli(*command)
    assert path.read_text() == correction != (scans / "grids" / path.name).read_text()


def test_truncated_scan_is_refused(cli, scans, tmp_path):
    (tmp_path / "a.nii.gz").write_bytes((scans / "images/scan_0_0.nii.gz").read_bytes()[:5000])
    assert "cut short" in cli("volume", "grid", tmp_path, "--stride", 4, "--out", tmp_path / "grids", status=1).err
    assert not (tmp_path / "grids/a.grid.json").exists()


def test_labelled_grid_follows_its_renamed_scan(cli, scans, tmp_path, monkeypatch):
    command = ("volume", "grid", scans / "images/scan_0_0.nii.gz", "--stride", 4, "--out", tmp_path)
    cli(*command, "--from-masks", scans / "labels/scan_0_0.nii.gz")
    labelled = (tmp_path / "scan_0_0.grid.json").read_bytes()
    monkeypatch.setattr("dotseg.launch.commands.volumes.grids.get_former_names", lambda _: {"scan_0_0": "ct-1"})
    write_grids({"ct-1": scans / "images/scan_0_0.nii.gz"}, None, tmp_path, GridSettings(stride=4))
    assert (tmp_path / "ct-1.grid.json").read_bytes() == labelled
    assert read_column(tmp_path / "sources.csv", "scan") == ["ct-1"]
    write_grids({"ct-1": scans / "images/scan_0_0.nii.gz"}, None, tmp_path, GridSettings(stride=4))
    assert (tmp_path / "ct-1.grid.json").read_bytes() == labelled


def test_estimates_table_lists_unfinished_grids_and_keeps_a_resaved_copy(cli, scans, tmp_path):
    cli("volume", "grid", scans / "images/scan_0_0.nii.gz", "--stride", 4, "--out", tmp_path)
    shutil.copy(scans / "grids/scan_0_1.grid.json", tmp_path)
    table_path = tmp_path / "volumes.csv"
    printed = cli("volume", "estimate", tmp_path, "--json", "--out", table_path, status=1)
    assert [row["scan"] for row in json.loads(printed.out)] == ["scan_0_1"]
    assert "scan_0_0.grid.json: 1008 points have not been looked at" in printed.err
    assert read_column(table_path, "flags")[1].startswith("failed: 1008 points")

    table_path.write_text(resaved := table_path.read_text().replace(",", ";"))
    shutil.copy(scans / "grids/scan_0_0.grid.json", tmp_path)
    cli("volume", "estimate", tmp_path, "--out", table_path)
    assert all(read_column(table_path, "volume_ml"))
    assert (tmp_path / "replaced/1/volumes.csv").read_text() == resaved


def test_cropped_segmentation_is_aligned_with_its_scan(cli, scans, tmp_path):
    for kind, name in (("images", "a.nrrd"), ("labels", "a.seg.nrrd")):
        image = SimpleITK.ReadImage(scans / kind / "scan_0_0.nii.gz")
        if kind == "labels":
            (box,) = ndimage.find_objects(SimpleITK.GetArrayFromImage(image).T)
            image = image[box]
        SimpleITK.WriteImage(image, tmp_path / name)
    cli("volume", "grid", tmp_path, "--stride", 1, "--from-masks", tmp_path, "--out", tmp_path / "grids")
    truth = open_scan(scans / "labels/scan_0_0.nii.gz").read_labels()
    grid = read_grid(tmp_path / "grids/a.grid.json")
    assert [s.values.tolist() for s in grid.sections] == [
        s.values.tolist() for s in grid.fill_from_labels(truth, (1,)).sections
    ]


def test_labels_of_a_smaller_scan_are_refused(cli, tmp_path):
    write_nifti(tmp_path / "scans/a.nii", np.ones((9, 9, 9), np.uint8), np.eye(4))
    write_nifti(tmp_path / "labels/a.nii", np.pad(np.ones((4, 4, 4), np.uint8), 2), np.eye(4))
    options = "--stride", 1, "--from-masks", tmp_path / "labels", "--out", tmp_path / "grids"
    assert "does not lie on" in cli("volume", "grid", tmp_path / "scans", *options, status=1).err


def estimate_organ_volume(cli, directory, labels, *options):
    write_nifti(directory / "scans/a.nii", labels.astype(np.uint8), np.diag([1, 1, 2, 1]))
    cli(
        "volume",
        "grid",
        directory / "scans",
        "--from-masks",
        directory / "scans",
        *options,
        "--overwrite",
        "--out",
        directory,
    )
    return cli("volume", "estimate", directory).out, json.loads(cli("volume", "estimate", directory, "--json").out)[0]


BALL = np.linalg.norm((np.indices((90, 90, 50)).T - (45, 45, 25)).T * [[[[1]]], [[[1]]], [[[2]]]], axis=0) < 20


@pytest.mark.parametrize("options", [("--stride", 40, "--every", 8), ("--stride", 3, "--every", 12)])
def test_coarse_grid_suggests_a_finer_spacing(cli, tmp_path, options):
    line, row = estimate_organ_volume(cli, tmp_path, BALL, *options)
    assert (row["ce"], "no confidence interval" in line, "too coarse" in line) == (None, True, True)
    _, finer = estimate_organ_volume(cli, tmp_path, BALL, *line.split("try ")[1].split(";")[0].split())
    assert (finer["flags"], finer["volume_ml"]) == ("", pytest.approx(33.5, rel=0.1))


@pytest.mark.parametrize("seed", range(6))
def test_cut_off_organ_is_flagged(cli, tmp_path, seed):
    cut = BALL[(slice(None),) * (seed % 3) + (slice(29 if seed % 3 == 2 else 53),)]
    flagged = [
        estimate_organ_volume(cli, tmp_path, organ, "--spacing-mm", 15, "--seed", seed)[1] for organ in (BALL, cut)
    ]
    assert [row["touches_edge"] for row in flagged] == [False, True]
