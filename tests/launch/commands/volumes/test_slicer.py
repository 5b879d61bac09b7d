import json

import nibabel
import numpy as np
import pytest

from dotseg.datamodules.volumes.nifti import write_nifti

AFFINE = np.array([[0, -2, 0, 30], [0.5, 0, 0, -7], [0, 0, 3, 100], [0, 0, 0, 1]])


@pytest.fixture
def directory(cli, tmp_path):
    """A blank and a filled grid of one scan, and the filled one's markups."""
    labels = np.zeros((20, 16, 5), np.uint8)
    labels[2:12, 3:9, 1:4], labels[14:, 10:] = 1, 2
    write_nifti(tmp_path / "scans/a.nii.gz", labels, AFFINE)
    grid = ("volume", "grid", tmp_path / "scans", "--stride", 3)
    cli(*grid, "--classes", 2, "--out", tmp_path / "blank")
    cli(*grid, "--from-masks", tmp_path / "scans", "--out", tmp_path / "filled")
    cli("volume", "to-slicer", tmp_path / "filled", "--out", tmp_path / "markups")
    return tmp_path


def edit_markup(directory, change):
    path = directory / "markups/a.mrk.json"
    content = json.loads(path.read_text())
    change(content["markups"][0])
    path.write_text(json.dumps(content))


def has_equal_grids(directory):
    return (directory / "blank/a.grid.json").read_text() == (directory / "filled/a.grid.json").read_text()


def test_points_round_trip_in_lps(cli, directory):
    labels = np.asarray(nibabel.load(directory / "scans/a.nii.gz").dataobj)
    for point in json.loads((directory / "markups/a.mrk.json").read_text())["markups"][0]["controlPoints"]:
        left, posterior, superior = point["position"]
        voxel = np.linalg.solve(AFFINE, (-left, -posterior, superior, 1))[:3].round().astype(int)
        assert (int(point["label"]), point["selected"]) == (labels[tuple(voxel)], labels[tuple(voxel)] > 0)
    cli("volume", "from-slicer", directory / "markups", directory / "blank")
    assert has_equal_grids(directory)


def test_rest_are_misses_completes_ras_hits(cli, directory):
    def keep_hits_in_ras(markup):
        hits = [
            p | {"position": np.multiply(p["position"], (-1, -1, 1)).tolist()}
            for p in markup["controlPoints"]
            if p["selected"]
        ]
        markup.update(coordinateSystem="RAS", controlPoints=[*hits, {"position": "", "positionStatus": "undefined"}])

    edit_markup(directory, keep_hits_in_ras)
    cli("volume", "from-slicer", directory / "markups", directory / "blank")
    assert "not been looked at" in cli("volume", "estimate", directory / "blank", status=1).err
    cli("volume", "from-slicer", directory / "markups", directory / "blank", "--rest-are-misses")
    assert has_equal_grids(directory)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"position": [500, 0, 0]}, "from the nearest grid point"),
        ({"selected": True, "label": "F-1"}, "one of the classes [1, 2]"),
        ({"selected": False, "label": "1"}, "has a class but is not selected"),
        ({"selected": True, "label": "1"}, "would change 1 labelled points"),
    ],
)
def test_invalid_or_conflicting_points_leave_the_grid_unchanged(cli, directory, change, cause):
    before = (directory / "filled/a.grid.json").read_text()
    edit_markup(directory, lambda markup: markup["controlPoints"][0].update(change))
    assert cause in cli("volume", "from-slicer", directory / "markups", directory / "filled", status=1).err
    assert (directory / "filled/a.grid.json").read_text() == before
    assert (
        "--overwrite" in cli("volume", "to-slicer", directory / "filled", "--out", directory / "markups", status=1).err
    )


def test_overwrite_keeps_the_replaced_grid_and_point_list(cli, directory):
    cli("volume", "to-slicer", directory / "filled", "--out", directory / "markups")  # identical, so no conflict
    grid = (directory / "filled/a.grid.json").read_bytes()
    edit_markup(directory, lambda markup: markup["controlPoints"][0].update(selected=True, label="1"))
    markup = (directory / "markups/a.mrk.json").read_bytes()
    cli("volume", "from-slicer", directory / "markups", directory / "filled", "--overwrite")
    cli("volume", "to-slicer", directory / "blank", "--out", directory / "markups", "--overwrite")
    assert (directory / "filled/replaced/1/a.grid.json").read_bytes() == grid
    assert (directory / "filled/a.grid.json").read_bytes() != grid
    assert (directory / "markups/replaced/1/a.mrk.json").read_bytes() == markup
    cli("volume", "from-slicer", directory / "markups", directory / "blank")  # which does not find the copy
