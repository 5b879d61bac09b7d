"""Corrected nuclei results, measured by `nuclei measure` and by a repeated `nuclei predict`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image

from dotseg.core.colours import assign_class_colours
from dotseg.core.files import write_json
from dotseg.inference.nuclei import corrections

from .. import stubs
from ..stubs import read_column, read_rows

PREDICT = ("nuclei", "predict", "model", "images", "--out", "out", "--um-per-px", 0.5, "--rois")
MEASURE = ("nuclei", "measure", "out")
OUTLINES_PATH = Path("out/a.geojson")
LABELS_PATH = Path("out/a.tif")
TABLE_PATH = Path("out/a.csv")
SUMMARY_PATH = Path("out/summary.csv")


@pytest.fixture(autouse=True)
def predicted_results(cli, stub_project):
    """Predicts one image with four nuclei of the class tumour."""
    stubs.write_image(Path("images/a.png"), 4)
    cli(*PREDICT)


def read_counts():
    return {row["class"]: int(row["count"]) for row in read_rows(SUMMARY_PATH)}


def reclassify(feature, name):
    feature["properties"]["classification"] = {"name": name}


@pytest.mark.parametrize("command", [MEASURE, PREDICT])
def test_corrected_outlines_update_every_other_file(cli, command):
    original_rows = read_rows(TABLE_PATH)
    area_mm2 = float(read_column(SUMMARY_PATH, "area_mm2")[0])
    with stubs.edit_features(OUTLINES_PATH) as features:
        del features[0]
        reclassify(features[0], "Stroma")
        drawn = shapely.box(70, 30, 80, 37)
        features.append(stubs.create_feature(drawn, objectType="annotation", classification={"name": "mitosis"}))
        features.append(stubs.create_feature(shapely.Point(20, 36), classification={"name": "tumour"}))
    correction = OUTLINES_PATH.read_bytes()
    for _ in range(2):
        cli(*command)
        assert OUTLINES_PATH.read_bytes() == correction
        assert read_counts() == {"tumour": 3, "stroma": 1, "mitosis": 1}
    assert stubs.predicted_counts == [4]
    summary = read_rows(SUMMARY_PATH)[0]
    assert (summary["status"], float(summary["per_mm2"])) == ("corrected", pytest.approx(3 / area_mm2, rel=1e-4))
    assert "1 nuclei were added as points" in summary["flags"]
    rows = read_rows(TABLE_PATH)
    assert [row["id"] for row in rows] == ["2", "3", "4", "5", "6"]
    assert rows[1:3] == original_rows[2:]
    assert (rows[3]["area_um2"], rows[3]["score"]) == ("17.5", "1.0")
    assert np.unique(tifffile.imread(LABELS_PATH)).tolist() == [0, 2, 3, 4, 5, 6]
    assert tifffile.imread("out/classes/a.tif")[10, [6, 21, 36]].tolist() == [0, 2, 1]
    outline_colour = np.asarray(Image.open("out/overlays/a.jpg"), int)[8, 22]
    assert np.abs(outline_colour - assign_class_colours(["tumour", "stroma"])["stroma"]).max() < 40
    assert "a.png (corrected)" in Path("out/report.html").read_text()
    assert not Path("out/replaced").exists()


def test_block_size_does_not_change_the_measurements(cli, monkeypatch):
    original_rows = read_rows(TABLE_PATH)
    monkeypatch.setattr(corrections, "_BLOCK_PX", 16)
    OUTLINES_PATH.write_text(OUTLINES_PATH.read_text() + "\n")
    cli(*MEASURE)
    assert read_rows(TABLE_PATH) == original_rows


def test_renumbered_label_image_keeps_classes_and_supersedes_corrected_outlines(cli):
    with stubs.edit_features(OUTLINES_PATH) as features:
        reclassify(features[0], "stroma")
    first_correction = OUTLINES_PATH.read_bytes()
    cli(*MEASURE)
    labels = np.array([0, 70_000, 3, 0, 1], np.uint32)[tifffile.imread(LABELS_PATH)]
    labels[30:36, 30:36] = 2
    tifffile.imwrite(LABELS_PATH, labels)
    assert "replaced/1/a.geojson" in cli(*MEASURE).err
    classes = {row["id"]: row["class"] for row in read_rows(TABLE_PATH)}
    assert classes == {"1": "tumour", "2": "nucleus", "3": "tumour", "70000": "stroma"}
    assert [feature["properties"]["name"] for feature in json.loads(OUTLINES_PATH.read_text())["features"]] == [
        *classes
    ]
    assert np.array_equal(tifffile.imread(LABELS_PATH), labels)
    assert Path("out/replaced/1/a.geojson").read_bytes() == first_correction


def test_table_is_a_correction_only_if_its_counts_change(cli):
    TABLE_PATH.write_text(TABLE_PATH.read_text().replace(",", ";"))
    cli(*MEASURE)
    assert read_column(SUMMARY_PATH, "status") == ["predicted"] * 2
    TABLE_PATH.write_text("".join(TABLE_PATH.read_text().replace("tumour", "stroma", 1).splitlines(True)[:-1]))
    cli(*MEASURE)
    assert read_counts() == {"tumour": 2, "stroma": 1}
    assert tifffile.imread(LABELS_PATH).max() == 3


def test_deleting_every_nucleus_counts_zero_and_deleting_the_correction_predicts_again(cli):
    with stubs.edit_features(OUTLINES_PATH) as features:
        features.clear()
    cli(*MEASURE)
    assert read_counts() == {"tumour": 0, "stroma": 0}
    OUTLINES_PATH.unlink()
    cli(*PREDICT)
    assert read_counts() == {"tumour": 4, "stroma": 0}


def test_drawn_outline_takes_the_pixels_of_predicted_ones(cli):
    with stubs.edit_features(OUTLINES_PATH) as features:
        features.append(stubs.create_feature(shapely.box(2, 6, 21, 18), objectType="detection"))
    cli(*MEASURE)
    assert {row["id"]: row["area_px"] for row in read_rows(TABLE_PATH)} == {"2": "48", "3": "64", "4": "64", "5": "228"}


def test_corrections_are_counted_in_the_recorded_regions(cli):
    regions = [stubs.create_feature(shapely.box(0, 0, right, 48), name=f"to {right}") for right in (30, 60)]
    write_json(Path("regions/a.geojson"), regions)
    cli(*PREDICT, "--regions", "regions", "--overwrite")
    with stubs.edit_features(OUTLINES_PATH) as features:
        del features[0]
        features.append(stubs.create_feature(shapely.box(70, 30, 78, 38), **features[0]["properties"]))
    cli(*MEASURE)
    assert read_column(SUMMARY_PATH, "count") == ["1", "0", "3", "0"]
    assert " 3 were counted" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("paths", "cause"), [([OUTLINES_PATH], "cannot be read"), ([OUTLINES_PATH, LABELS_PATH], "both it and a.tif")]
)
def test_unusable_correction_withholds_the_count_until_it_is_undone(cli, paths, cause):
    original_summary = SUMMARY_PATH.read_bytes()
    contents = {path: path.read_bytes() for path in paths}
    for path in paths:
        path.write_text("{")
    assert cause in cli(*MEASURE, status=1).err
    assert [(row["count"], row["status"]) for row in read_rows(SUMMARY_PATH)] == [("", "failed")]
    for path, content in contents.items():
        assert path.read_text() == "{"
        path.write_bytes(content)
    cli(*MEASURE)
    assert SUMMARY_PATH.read_bytes() == original_summary


def test_measure_locates_images_that_moved_with_the_results_and_names_missing_ones(cli):
    with stubs.edit_features(OUTLINES_PATH) as features:
        features.pop()
    Path("moved").mkdir()
    shutil.move("out", "moved")
    Path("images").rename("elsewhere")
    assert "repeat `dotseg nuclei predict`" in cli("nuclei", "measure", "moved/out", status=1).err
    Path("elsewhere").rename("moved/images")
    cli("nuclei", "measure", "moved/out")
    assert read_column(Path("moved/out/summary.csv"), "count") == ["3", "0"]
    assert "holds no results" in cli("nuclei", "measure", "moved/images", status=1).err
