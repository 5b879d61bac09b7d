import pickle
from dataclasses import replace

import numpy as np
import pytest
import shapely
import tifffile

import dotseg
from dotseg.core.nuclei.instances import Instance
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.inference.nuclei import blocks, predictor
from dotseg.inference.nuclei.predictor import ImagePredictor, PredictionOptions
from dotseg.lightning_modules.nuclei.detector_steps import BaseDetectorModule
from dotseg.postprocess.nuclei.calibration import Calibration
from dotseg.postprocess.nuclei.named_regions import NamedRegions


@pytest.fixture(scope="module")
def starter():
    return dotseg.load("starter")


@pytest.fixture(scope="module")
def image():
    return generate_tissue((160, 200), np.random.default_rng(3))[0]


def write_tiff(path, image, um_per_px):
    tifffile.imwrite(path, image, resolution=(1e4 / um_per_px,) * 2, resolutionunit="CENTIMETER")
    return path


class RandomBoxDetector(BaseDetectorModule):
    """Returns overlapping boxes whose scores cover the whole range."""

    scale = 1.0

    def detect(self, image, zoom=1.0):
        rng = np.random.default_rng(0)
        corners_xy = rng.integers(0, 140, (150, 2)).tolist()
        return [Instance(x, y, np.ones((14, 14), bool), rng.random()) for x, y in corners_xy]


def test_predict_step_agrees_with_a_loaded_model(image):
    module = RandomBoxDetector()
    batch = {"name": "image", "image": image, "zoom": 1.0}
    _, uncalibrated = module.predict_step(batch)
    model = dotseg.load("starter")
    model.detector = module
    model.calibration = module.calibration = Calibration(slope=2, intercept=1)
    model.min_score = module.min_score = 0.4
    _, expected = module.predict_step(batch)
    actual = model.predict(image)
    assert len(uncalibrated.scores) < len(expected.scores) < 150
    np.testing.assert_array_equal(actual.labels, expected.labels)
    np.testing.assert_array_equal(actual.scores, expected.scores)


def test_summary_does_not_depend_on_how_the_bands_are_consumed(starter, image):
    reader = starter.open_image(np.concatenate([image, image], axis=1))
    image_predictor = ImagePredictor(starter, reader, PredictionOptions(um_per_px=0.4))
    bands = []
    expected = image_predictor.predict(bands.extend, block_px=128)
    assert len(bands) > 1
    assert expected.rows[0]["count"] == expected.nucleus_count == sum(len(band.nuclei) for band in bands) > 20
    assert image_predictor.predict(next, block_px=128).rows == expected.rows


def test_processes_give_the_same_bands_as_threads(starter, image, tmp_path, monkeypatch):
    reader = starter.open_image(write_tiff(tmp_path / "slide.tif", np.tile(image, (3, 3, 1)), 0.4))
    reader.raster = replace(reader.raster, is_slide=True)
    image_predictor = ImagePredictor(starter, reader, PredictionOptions())
    monkeypatch.setattr(blocks, "get_thread_count", lambda: 1)
    expected_bands, bands = [], []
    expected = image_predictor.predict(expected_bands.extend, block_px=96)
    monkeypatch.setattr(blocks, "get_thread_count", lambda: 4)
    monkeypatch.delattr(blocks, "map_in_threads")
    summary = image_predictor.predict(bands.extend, block_px=96)
    assert summary.nucleus_count > 200
    assert summary.rows == expected.rows
    assert [band.geometries for band in bands] == [band.geometries for band in expected_bands]
    np.testing.assert_equal([band.table for band in bands], [band.table for band in expected_bands])


def test_default_pixel_size_applies_only_to_an_image_without_one(starter, image, tmp_path):
    sized_path = write_tiff(tmp_path / "sized.tif", image, 0.25)
    for source, options, expected_um_per_px in [
        (image, {"default_um_per_px": 0.5}, 0.5),
        (sized_path, {"default_um_per_px": 0.5}, 0.25),
        (sized_path, {"default_um_per_px": 0.5, "um_per_px": 0.4}, 0.4),
    ]:
        table = starter.predict(source, **options).table
        np.testing.assert_allclose(table["area_um2"], table["area_px"] * expected_um_per_px**2, atol=0.001)
        assert len(table["area_px"])


def test_pixel_size_that_the_nuclei_contradict_is_flagged(starter, image, tmp_path):
    assert starter.predict(write_tiff(tmp_path / "control.tif", image, 0.4)).flags == ""
    path = write_tiff(tmp_path / "wrong.tif", image, 1.6)
    assert "pixel size of 1.6 µm is probably wrong" in starter.predict(path).flags
    assert starter.predict(path, um_per_px=0.4).flags == ""
    assert "pixel size of 0.12 µm is probably wrong" in starter.predict(image, um_per_px=0.12).flags


def test_placeholder_pixel_size_is_not_flagged_once_overridden(starter, image, tmp_path):
    path = write_tiff(tmp_path / "placeholder.tif", image, 1.0)
    assert starter.predict(path).flags
    assert starter.predict(path, um_per_px=0.4).flags == ""


def test_reader_and_region_flags_reach_every_row_even_of_an_empty_image(starter, monkeypatch):
    shapes = {"left": shapely.box(0, 0, 30, 60), "right": shapely.box(30, 0, 60, 60)}
    monkeypatch.setattr(predictor, "build_named_regions", lambda *_: NamedRegions(shapes, ["region flag"]))
    reader = starter.open_image(np.full((64, 64, 3), 240, np.uint8))
    reader.flags.append("reader flag")
    summary = ImagePredictor(starter, reader, PredictionOptions(), region_annotations=object()).predict(list)
    assert [row["flags"] for row in summary.rows] == ["reader flag; region flag"] * 2


def test_pickled_model_contains_only_its_path(starter, image):
    serialised = pickle.dumps(starter)
    assert len(serialised) < 2000
    assert str(starter.stored.directory).encode() not in serialised  # another node cannot read it
    np.testing.assert_array_equal(pickle.loads(serialised).predict(image).labels, starter.predict(image).labels)
