import csv
import io
import json

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from skimage.morphology import disk

from dotseg.core.nuclei.instances import Instance, build_label_image, extract_instances, resolve_overlaps
from dotseg.datamodules.nuclei.images.files import open_image_reader
from dotseg.inference.nuclei.measurements import NucleusMeasurer
from dotseg.postprocess.nuclei.formats.bands import BandStore
from dotseg.postprocess.nuclei.formats.exports import write_label_tiff, write_table
from dotseg.postprocess.nuclei.formats.outline_files import (
    encode_geometries,
    extract_polygons,
    iterate_polygons,
    write_geojson,
)


def measure_tables(nuclei, shape_hw):
    reader = open_image_reader(np.random.default_rng(0).integers(150, 255, (*shape_hw, 3), np.uint8))
    table = NucleusMeasurer(reader, None, None).measure_nuclei(
        reader.full_window, reader.read_raw_values(reader.full_window), nuclei, nuclei
    )
    return [{"id": np.arange(len(nuclei)) + 1} | table]


def create_band_store(*instance_lists):
    bands = BandStore(io.BytesIO())
    for instances in instance_lists:
        bands.append_band(min(i.y for i in instances), instances, {})
    return bands


@settings(max_examples=200)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=6)).filter(np.any))
def test_outline_is_valid_and_covers_exactly_the_mask(mask):
    instances = [Instance.from_mask(mask[::-1], 3, 5), Instance.from_mask(mask), Instance(9, 9, np.ones((2, 3), bool))]
    all_polygons = list(iterate_polygons(instances))
    assert all_polygons == list(map(extract_polygons, instances))
    shape = shapely.MultiPolygon([(rings[0], rings[1:]) for rings in all_polygons[1]])
    rows, columns = np.indices(mask.shape) + 0.5
    assert shape.is_valid
    assert shape.area == mask.sum()
    assert np.array_equal(shapely.contains_xy(shape, columns, rows), mask)


@pytest.mark.parametrize("factor", [0.4, 1.9])
def test_scale_by_keeps_centroid_and_relative_area(factor):
    disc = Instance(31, 17, disk(12) > 0)
    scaled = disc.scale_by(factor, (200, 200))
    assert scaled.centroid_xy == pytest.approx((np.add(disc.centroid_xy, 0.5) * factor - 0.5).tolist(), abs=0.3)
    assert scaled.area == pytest.approx(disc.area * factor**2, rel=0.06)


def test_ids_agree_across_files(tmp_path, blobs):
    instances = extract_instances(blobs(0))
    write_label_tiff(tmp_path / "a.tif", create_band_store(instances), (90, 120), tiled=False)
    write_geojson(tmp_path / "a.geojson", [(encode_geometries(instances), *measure_tables(instances, (90, 120)))])
    write_table(tmp_path / "a.csv", measure_tables(instances, (90, 120)))

    labels = tifffile.imread(tmp_path / "a.tif")
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    assert len(rows) == labels.max()
    for row, feature in zip(rows, features, strict=True):
        y, x = np.nonzero(labels == int(row["id"]))
        assert feature["properties"]["measurements"]["id"] == int(row["id"])
        assert shapely.geometry.shape(feature["geometry"]).area == int(row["area_px"]) == len(x)
        assert np.allclose([float(row["x"]), float(row["y"])], [x.mean(), y.mean()], atol=0.01)


@pytest.mark.parametrize("tiled", [False, True])
def test_label_tiff_keeps_70000_ids(tmp_path, tiled):
    labels = np.arange(1, 70_001).reshape(250, 280).repeat(3, 0).repeat(3, 1)
    nuclei = extract_instances(labels)
    write_label_tiff(tmp_path / "a.tif", create_band_store(nuclei[:50_000], nuclei[50_000:]), labels.shape, tiled)
    assert np.array_equal(tifffile.imread(tmp_path / "a.tif"), labels)


def test_table_and_geojson_keep_70000_ids(tmp_path):
    nuclei = [Instance(number % 700, number // 700, np.ones((1, 1), bool)) for number in range(70_000)]
    write_table(tmp_path / "a.csv", tables := measure_tables(nuclei, (100, 700)))
    write_geojson(tmp_path / "a.geojson", [(encode_geometries(nuclei), *tables)])
    names = [feature["properties"]["name"] for feature in json.loads((tmp_path / "a.geojson").read_text())["features"]]
    assert names == [line.split(",")[0] for line in (tmp_path / "a.csv").read_text().splitlines()[1:]]
    assert len(set(names)) == 70_000


def test_resolve_overlaps_prefers_scores_and_drops_covered_instances():
    bar = np.ones((1, 4), bool)
    kept = resolve_overlaps([Instance(3, 0, bar, 0.6), Instance(0, 0, bar, 0.9), Instance(4, 0, bar, 0.5)], (1, 9))
    assert build_label_image(kept, (1, 9)).tolist() == [[1, 1, 1, 1, 2, 2, 2, 0, 0]]
