"""Counts, areas and densities of the starter model."""

import json

import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image

import dotseg
from dotseg.core.files import write_json
from dotseg.datamodules.nuclei.images.reader import ImageReader
from dotseg.datamodules.nuclei.region_files import read_regions
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.inference.nuclei.predictor import ImagePredictor, PredictionOptions

from ..stubs import read_rows


@pytest.fixture(scope="module")
def starter():
    return dotseg.load("starter")


@pytest.fixture(scope="module")
def image():
    return generate_tissue((260, 300), np.random.default_rng(5))[0]


def write_shapes(path, *shapes):
    """Write (geometry, properties) pairs as GeoJSON."""
    write_json(path, [{"geometry": shape.__geo_interface__, "properties": properties} for shape, properties in shapes])


def test_densities_in_regions_with_holes_overlaps_and_no_nuclei(cli, image, tmp_path):
    um_per_px = 0.4
    Image.fromarray(image).save(tmp_path / "a.png")
    Image.fromarray(image).save(tmp_path / "undrawn.png")
    ring = shapely.box(20, 20, 200, 200).difference(shapely.box(70, 70, 150, 150))
    shapes = {"=ring": ring, "Tumor": shapely.box(150, 100, 400, 240), "region 1": shapely.box(0, 0, 1, 1)}
    ignored = shapely.box(250, 100, 300, 140)
    write_shapes(
        tmp_path / "regions/a.geojson",
        (ring, {"name": "=ring"}),
        (shapes["Tumor"], {"classification": {"name": "Tumor"}}),
        (shapes["region 1"], {}),
        (ignored, {"classification": {"name": "Ignore*"}}),
    )
    options = ("--regions", tmp_path / "regions", "--um-per-px", um_per_px, "--out", tmp_path / "out")
    assert "undrawn.png" in cli("nuclei", "predict", "starter", tmp_path, *options).err
    nuclei, summary = read_rows(tmp_path / "out/a.csv"), read_rows(tmp_path / "out/summary.csv")
    x, y = np.array([(float(row["x"]) + 0.5, float(row["y"]) + 0.5) for row in nuclei]).T
    assert [row["region"] for row in summary] == ["'=ring", "Tumor", "region 1"]
    for row, (name, shape) in zip(summary, shapes.items(), strict=True):
        shape = shape.intersection(shapely.box(0, 0, 300, 260)).difference(ignored)
        inside, area_mm2 = shapely.contains_xy(shape, x, y), shape.area * um_per_px**2 / 1e6
        assert [name in nucleus["region"] for nucleus in nuclei] == inside.tolist()
        assert (float(row["count"]), float(row["area_mm2"])) == pytest.approx((inside.sum(), area_mm2), rel=1e-5)
        assert float(row["per_mm2"]) == pytest.approx(inside.sum() / area_mm2, rel=1e-5)
    assert summary[2]["count"] == "0"
    assert "'=ring; Tumor" in {nucleus["region"] for nucleus in nuclei}
    assert tifffile.imread(tmp_path / "out/a.tif").max() == len(nuclei)
    measurements = json.loads((tmp_path / "out/a.geojson").read_text())["features"][3]["properties"]["measurements"]
    assert measurements["solidity"] == float(nuclei[3]["solidity"])


def test_region_across_blocks_reads_only_its_window(starter, image, tmp_path, monkeypatch):
    wide_image = np.tile(image, (1, 15, 1))
    reader = starter.open_image(wide_image)
    write_shapes(tmp_path / "a.geojson", (shapely.box(1900, 30, 2500, 230), {}))
    part = ImagePredictor(starter, reader, PredictionOptions(0.3), read_regions(tmp_path / "a.geojson", wide_image))
    whole = ImagePredictor(starter, reader, PredictionOptions(0.3))
    whole.zoom = part.zoom
    bands = []
    whole.predict(bands.extend, 8192)
    (band,) = bands
    inside = (np.abs(band.table["x"] + 0.5 - 2200) < 300) & (np.abs(band.table["y"] + 0.5 - 130) < 100)
    columns, values = [], ImageReader.read_raw_values
    monkeypatch.setattr(
        ImageReader, "read_raw_values", lambda self, window: (columns.append(window[1]), values(self, window))[1]
    )
    assert part.predict(list).nucleus_count == inside.sum() > 60
    assert 1000 < min(span.start for span in columns) < max(span.stop for span in columns) < 2700


def test_unsized_image_has_no_physical_units_in_files_or_python(starter, image, tmp_path):
    Image.fromarray(image).save(tmp_path / "a.png")
    (row,) = dotseg.predict("starter", tmp_path / "a.png", out=tmp_path / "out", dab_threshold=0.2)
    prediction, nuclei = starter.predict(image, dab_threshold=0.2), read_rows(tmp_path / "out/a.csv")
    assert row.pop("model").startswith("starter (")
    assert row == {"image": "a.png", "status": "predicted"} | prediction.summary[0]
    assert (row["count"], row["area_mm2"], row["per_mm2"], row["dab_positive"]) == (
        prediction.labels.max(),
        None,
        None,
        0,
    )
    assert not any(cell for nucleus in nuclei for name, cell in nucleus.items() if "_um" in name)
    assert prediction.table["perimeter_px"].tolist() == [float(nucleus["perimeter_px"]) for nucleus in nuclei]
    with pytest.raises(dotseg.DotsegError, match="no DAB"):
        starter.predict(255 - image[..., 0], dab_threshold=0.2)


def test_slide_gets_density_map_uncertain_regions_and_tissue_area(cli, image, tmp_path, monkeypatch):
    monkeypatch.setattr("dotseg.postprocess.nuclei.uncertainty._MIN_EXPECTED_ERRORS", 0.01)  # generated nuclei are easy
    slide = np.full((5200, 5000, 3), 244, np.uint8)
    slide[1000:1520, 1000:1600] = np.tile(image, (2, 2, 1))
    resolution = {"resolution": (1e4 / 0.3,) * 2, "resolutionunit": "centimeter"}
    tifffile.imwrite(tmp_path / "a.tif", slide, tile=(256, 256), compression="zlib", **resolution)
    cli("nuclei", "predict", "starter", tmp_path / "a.tif", "--out", tmp_path / "out")
    (row,) = read_rows(tmp_path / "out/summary.csv")
    assert float(row["area_mm2"]) == pytest.approx(520 * 600 * 0.3**2 / 1e6, rel=0.03)
    assert Image.open(tmp_path / "out/density/a.png").size > (300, 300)
    assert tifffile.imread(tmp_path / "out/a.tif").max() == int(row["count"]) > 200
    uncertain_regions = read_regions(tmp_path / "out/places/a.geojson", tmp_path / "a.tif").areas
    assert uncertain_regions
    assert all(region.shape.intersects(shapely.box(1000, 1000, 1600, 1520)) for region in uncertain_regions)
