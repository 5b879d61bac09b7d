"""`nuclei summarize`, on images whose nucleus i is a square at x from 4 + 15 i."""

import json
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import shapely
import tifffile

import dotseg
from dotseg.core.files import write_json

from .. import audit_inputs, stubs

STUDY = Path("out/study")
SHEET = "image,patient,group,block\na.tif,007,=treated,1\nb.tif,007,=treated,2\nc.tif,P2,control,1\n"
BROWN = (90, 50, 20)


@pytest.fixture
def predict(stub_project):
    """Image a has 1 of 2 nuclei DAB-positive, b the last 2 of 6, and c none of 3."""
    for name, nucleus_count, positive_indices in (("a", 2, [0]), ("b", 6, [4, 5]), ("c", 3, [])):
        path = Path(f"images/{name}.tif")
        stubs.write_image(path, nucleus_count, um_per_px=1)
        pixels = tifffile.imread(path)
        for index in positive_indices:
            pixels[8:16, 4 + 15 * index : 12 + 15 * index] = BROWN
        tifffile.imwrite(path, pixels, resolution=(1e4, 1e4), resolutionunit="centimeter")
    Path("samples.csv").write_text(SHEET)
    return lambda cli, *options, model="other_model", status=0: cli(
        "nuclei", "predict", model, "images", "--out", "out", *options, status=status
    )


def select_columns(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]


def write_regions(name, **x_ranges):
    features = [stubs.create_feature(shapely.box(x1, 0, x2, 40), name=key) for key, (x1, x2) in x_ranges.items()]
    write_json(Path(f"regions/{name}.geojson"), features)


def test_ki67_study_pools_counts_and_exports_cells_and_hot_spots(cli, predict):
    predict(cli)
    areas_mm2 = list(map(float, stubs.read_column(Path("out/summary.csv"), "area_mm2")))
    cli("nuclei", "summarize", "out", "--samples", "samples.csv", "--dab-threshold", 0.6, "--hot-spot-cells", 3)
    rows = stubs.read_rows(STUDY / "patients.csv")
    assert select_columns(rows, "patient", "group", "block", "count", "dab_positive_percent", "hot_spot_percent") == [
        ("007", "'=treated", "1; 2", "8", "37.5", "66.6667"),  # the mean of the images would be 41.7%
        ("P2", "control", "1", "3", "0", "0"),
    ]
    assert float(rows[0]["per_mm2"]) == pytest.approx(8 / sum(areas_mm2[:2]), rel=1e-5)

    hot_spot = stubs.read_rows(STUDY / "hot_spots.csv")[0]
    assert select_columns([hot_spot], "image", "x", "radius_px", "count") == [("b.tif", "68", "15", "2")]
    assert float(hot_spot["area_mm2"]) == pytest.approx(
        shapely.Point(68, 12).buffer(15).intersection(shapely.box(0, 0, 96, 48)).area / 1e6, rel=0.02
    )
    (feature,) = json.loads((STUDY / hot_spot["figure"]).with_suffix(".geojson").read_text())["features"]
    assert shapely.geometry.shape(feature["geometry"]).bounds == pytest.approx((53, -3, 83, 27))
    assert (STUDY / hot_spot["figure"]).exists()
    assert "circular field of 3 nuclei" in (STUDY / "report.html").read_text()

    cells = pq.read_table(STUDY / "cells.parquet").to_pydict()
    assert cells["group"] == ["=treated"] * 8 + ["control"] * 3
    assert cells["block"] == ["1"] * 2 + ["2"] * 6 + ["1"] * 3
    assert np.flatnonzero(cells["dab_positive"]).tolist() == [0, 6, 7]
    with h5py.File(STUDY / "cells.h5ad") as file:
        assert file.attrs["encoding-type"] == "anndata"
        assert set(file["obs"]) == {"_index", *file["obs"].attrs["column-order"]}
        assert file["obs/patient/categories"].asstr()[:][file["obs/patient/codes"][:]].tolist() == cells["patient"]
        assert file["obsm/spatial"][:2].tolist() == [[8, 12], [23, 12]]
        features = file["var/_index"].asstr()[:]
        np.testing.assert_allclose(file["X"][:].T, [cells[name] for name in features], rtol=1e-6)

    rows = dotseg.summarize("out", "samples.csv", by="block", cells=False)
    assert select_columns(rows, "patient", "block", "count") == [("007", "1", 2), ("007", "2", 6), ("P2", "1", 3)]
    assert {path.name for path in STUDY.rglob("*.*") if ".dotseg" not in path.parts} == {
        ".lock",
        "patients.csv",
        "report.html",
    }


def test_overlapping_regions_count_once_and_cores_go_to_their_patients(cli, predict):
    write_regions("b", left=(0, 45), middle=(30, 60), right=(60, 96))
    predict(cli, "--regions", "regions")
    (row,) = dotseg.summarize("out", regions=["Left", "middle"])
    assert (row["count"], row["area_mm2"]) == (4, pytest.approx(60 * 40e-6))
    assert select_columns(stubs.read_rows(STUDY / "regions.csv"), "region", "count") == [("left", "3"), ("middle", "2")]

    Path("samples.csv").write_text("image,core,patient\nb,left,P1\nb,right,P2\nb,lost,P3\n")
    rows = dotseg.summarize("out", "samples.csv")
    assert [row["count"] for row in rows] == [3, 2, None]
    assert rows[2]["flags"] == "b.tif has no region lost"
    assert pq.read_table(STUDY / "cells.parquet")["patient"].to_pylist() == ["P1"] * 3 + ["P2"] * 2


def test_corrections_are_measured_and_outdate_the_study(cli, predict):
    predict(cli, model="model")
    table_path = Path("out/b.csv")
    table_path.write_text(table_path.read_text().replace("tumour", "=mitosis", 1).replace(",", ";"))
    rows = dotseg.summarize(
        "out", "samples.csv", classes=["=mitosis", "Tumour"], hot_spot="=mitosis", hot_spot_mm2=0.0008
    )
    assert select_columns(rows[:2], "class", "count", "percent", "corrected_images") == [
        ("=mitosis", 1, 12.5, 1),
        ("tumour", 7, 87.5, 1),
    ]
    assert select_columns(rows[:2], "hot_spot_percent") == [(50,), (None,)]
    cli("nuclei", "measure", "out")
    assert (STUDY / "patients.csv").exists()

    header, first, second, *others = table_path.read_text().splitlines()  # the classes swap, and the counts stay
    table_path.write_text(
        "\n".join([header, first.replace("=mitosis", "tumour"), second.replace("tumour", "=mitosis"), *others])
    )
    assert "repeat `dotseg nuclei summarize`" in cli("nuclei", "measure", "out").err
    assert not (STUDY / "patients.csv").exists()
    assert (STUDY / "replaced/1/patients.csv").exists()
    dotseg.summarize("out")
    assert pq.read_table(STUDY / "cells.parquet")["class"].to_pylist().index("=mitosis") == 3


def test_missing_data_is_flagged_and_bad_options_are_refused(cli, predict):
    Path("images/a.tif").write_text("broken")
    stubs.write_image(Path("images/unsized.png"), 1)
    stubs.write_image(Path("images/unlisted.png"), 0)
    predict(cli, model="model", status=1)
    Path("samples.csv").write_text(f"{SHEET}unsized,P2,control,2\nabsent,P3,control,1\n")
    assert "unlisted.png" in cli("nuclei", "summarize", "out", "--samples", "samples.csv").err
    rows = stubs.read_rows(STUDY / "patients.csv")[::2]
    assert [(row["count"], bool(row["per_mm2"])) for row in rows] == [("6", True), ("4", False), ("", False)]
    for row, flag in zip(rows, ("a.tif failed", "area of unsized.png is unknown", "absent has no result"), strict=True):
        assert flag in row["flags"]
    assert "In no row: unlisted.png" in (STUDY / "report.html").read_text()
    assert dotseg.summarize("out")[-1]["count"] == 0

    files = stubs.read_visible_files(Path("out"))
    for options, message in (
        ({"classes": "tumor"}, "choose from tumour, stroma"),
        ({"hot_spot_cells": 3}, "name the class"),
        ({"hot_spot": "tumour", "hot_spot_mm2": 0.1}, "no recorded pixel size"),
        ({"hot_spot": "tumour", "hot_spot_cells": 0}, "at least 2"),
        ({"by": "block"}, "pass --samples"),
        ({"dab_threshold": 50}, "no optical density"),
        ({"out": "out"}, "holds the output of `dotseg nuclei predict`"),
    ):
        with pytest.raises(dotseg.DotsegError, match=message):
            dotseg.summarize("out", **options)
    assert stubs.read_visible_files(Path("out")) == files


def test_complete_audit_gives_each_patient_the_true_counts(cli, stub_project):
    expected_counts = audit_inputs.count_classes(
        *(audit_inputs.write_slide(name, seed) for seed, name in enumerate("ab"))
    )
    cli("nuclei", "predict", "other_model", "slides", "--out", "out")
    cli("nuclei", "audit", "out", "--truth", "clicks", "--tiles", 10_000)
    assert "Report the audited counts" in Path("out/report.html").read_text()
    Path("samples.csv").write_text("image,patient\na,P1\nb,P1\n")
    total, *rows = dotseg.summarize("out", "samples.csv")
    assert total["count"] < total["audited_count"] == expected_counts["all"]
    for row in rows:
        count = expected_counts[row["class"]]
        assert (row["count"], row["audited_count_low"], row["audited_count_high"]) == (None, count, count)
        assert row["audited_percent"] == pytest.approx(100 * count / expected_counts["all"])
        assert row["audited_per_mm2"] == pytest.approx(count / total["area_mm2"])
    assert len(rows) == 2
