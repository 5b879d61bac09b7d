import cv2
import numpy as np
import pytest
import shapely

import dotseg
from dotseg.core.nuclei.instances import Instance
from dotseg.core.nuclei.stains import DAB, HAEMATOXYLIN
from dotseg.datamodules.nuclei.images.files import open_image_reader
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.inference.nuclei import predictor
from dotseg.inference.nuclei.measurements import NucleusMeasurer
from dotseg.inference.nuclei.predictor import ImagePredictor, PredictionOptions
from dotseg.inference.nuclei.tissue_analyser import TissueAnalyser
from dotseg.postprocess.nuclei.calibration import Calibration
from dotseg.postprocess.nuclei.flags import get_resolution_flag
from dotseg.postprocess.nuclei.named_regions import NamedRegions

UM_PER_PX = 0.4
SIDE_PX = 320
TISSUE_MM2 = (SIDE_PX * UM_PER_PX / 1000) ** 2
TISSUE, LABELS = generate_tissue((SIDE_PX, SIDE_PX), np.random.default_rng(0))
PEN_COLOURS = {"green": (30, 130, 90), "blue": (30, 50, 160), "black": (50, 50, 50), "red": (220, 40, 60)}


def to_uint8(values):
    return np.clip(values, 0, 255).round().astype(np.uint8)


def make_glass(height=SIDE_PX, width=SIDE_PX):
    return np.random.default_rng(0).normal(242, 1.5, (height, width, 3))


def draw_on_glass(tissue=TISSUE):
    canvas = make_glass(2 * SIDE_PX, 2 * SIDE_PX)
    canvas[96 : 96 + SIDE_PX, 96 : 96 + SIDE_PX] = tissue
    return canvas


def blur_image(image, sd_um):
    return cv2.GaussianBlur(image, (0, 0), sd_um / UM_PER_PX)


def draw_discs(count, radii_and_colours):
    image = make_glass()
    for centre_xy in np.random.default_rng(0).integers(SIDE_PX, size=(count, 2)).tolist():
        for radius_px, colour in radii_and_colours:
            cv2.circle(image, centre_xy, radius_px, colour, -1)
    return blur_image(image, 0.4)


def apply_vignetting(image):
    y, x = np.mgrid[-1 : 1 : image.shape[0] * 1j, -1 : 1 : image.shape[1] * 1j]
    return image * (1 - 0.13 * (x**2 + y**2))[..., None]


def fill_unscanned(image, value):
    return np.pad(image, ((0, 500), (0, 500), (0, 0)), constant_values=value)


ILLUMINATIONS = {
    "even": lambda image: image,
    "grey glass": lambda image: image * (0.9, 0.87, 0.86),
    "warm lamp": lambda image: image * (1, 0.93, 0.8),
    "dark corners": apply_vignetting,
    "unscanned black": lambda image: fill_unscanned(image, 0),
    "unscanned white": lambda image: fill_unscanned(0.9 * image, 255),
}


class GridDetector:
    """Detects a nucleus every 16 px, whatever the image shows."""

    scale = 1.0

    def detect(self, image, zoom):
        rows, columns = (range(4, side - 8, 16) for side in image.shape[:2])
        return [Instance(x, y, np.ones((8, 8), bool), 0.95) for y in rows for x in columns]


@pytest.fixture(scope="module")
def summarise():
    model = dotseg.load("starter")
    model.detector, model.calibration, model.min_score = GridDetector(), Calibration(), 0.5
    model.estimates_scale, model.um_per_px, model.radius_px = False, UM_PER_PX, None

    def summarise_image(image, regions=None, block_px=None, **options):
        reader = open_image_reader(image if image.dtype == np.uint16 else to_uint8(image))
        return ImagePredictor(model, reader, PredictionOptions(UM_PER_PX, **options), regions).predict(list, block_px)

    return summarise_image


@pytest.mark.parametrize("name", ILLUMINATIONS)
def test_tissue_area_is_independent_of_illumination(summarise, name):
    (row,) = summarise(ILLUMINATIONS[name](draw_on_glass())).rows
    assert row["area_mm2"] == pytest.approx(TISSUE_MM2, rel=0.06)
    assert row["excluded_percent"] < 3


@pytest.mark.parametrize("name", ILLUMINATIONS)
def test_dab_density_is_relative_to_the_local_glass(name):
    density = (LABELS > 0)[..., None] * (0.4 * DAB + 0.2 * HAEMATOXYLIN) + 0.15 * HAEMATOXYLIN
    reader = open_image_reader(to_uint8(ILLUMINATIONS[name](draw_on_glass(242 * 10**-density))))
    nucleus = Instance.from_mask(LABELS == 1, 96, 96)
    values = reader.read_raw_values(reader.full_window)
    table = NucleusMeasurer(reader, UM_PER_PX, None).measure_nuclei(reader.full_window, values, [], [nucleus])
    assert table["dab_od"] == pytest.approx([0.4], abs=0.015)


@pytest.mark.parametrize("name", ["warm lamp", "dark corners"])
def test_detector_input_is_flat_fielded(name):
    expected = open_image_reader(to_uint8(draw_on_glass())).read().astype(int)
    reader = open_image_reader(to_uint8(ILLUMINATIONS[name](draw_on_glass())))
    analyser = TissueAnalyser(reader, 8, UM_PER_PX, neutralise_tint=True)
    actual = analyser.normalise_window(reader.full_window, reader.read_raw_values(reader.full_window))
    assert np.abs(actual - expected).mean() < 3 < np.abs(reader.read() - expected).mean()


@pytest.mark.parametrize("colour", PEN_COLOURS)
@pytest.mark.parametrize("below", [TISSUE, make_glass()], ids=["tissue", "glass"])
def test_pen_is_neither_area_nor_nuclei(summarise, colour, below):
    summary = summarise(np.hstack([TISSUE, below * np.divide(PEN_COLOURS[colour], 242)]))
    (row,) = summary.rows
    assert row["area_mm2"] == pytest.approx(TISSUE_MM2, rel=0.15)
    assert row["per_mm2"] == pytest.approx(400 / TISSUE_MM2, rel=0.05)
    assert row["excluded_percent"] == pytest.approx(50, abs=8)
    assert "is excluded" in summary.flags


@pytest.mark.parametrize(
    ("cause", "image"),
    [
        ("blur", blur_image(TISSUE, 2)),
        ("blood", draw_discs(350, [(8, (190, 50, 75)), (7, (215, 70, 95)), (2, (225, 110, 130))])),
        ("debris", draw_discs(8, [(7, (200, 200, 200))])),
        ("blur", (200 + 500 * blur_image(np.random.default_rng(0).normal(size=LABELS.shape), 4)).astype(np.uint16)),
    ],
    ids=["blur", "blood", "dust", "glow"],
)
def test_image_without_usable_tissue_names_the_cause(summarise, cause, image):
    summary = summarise(image)
    assert summary.tissue.compute_excluded_fractions()[cause] > 0.8
    assert "is excluded" in summary.flags


def test_fold_is_excluded_where_it_lies(summarise):
    image = TISSUE.astype(float)
    image[130:200] *= blur_image(TISSUE[:70] / 245 * TISSUE[70:140] / 245 * TISSUE[200:270] / 245, 1)
    excluded_rows = summarise(image).tissue.excluded_mask.mean(1)
    assert excluded_rows[36:46].mean() > 0.9
    assert excluded_rows[:20].max() == excluded_rows[-20:].max() == 0


def test_slight_blur_and_low_resolution_are_flagged_and_counted(summarise):
    summary = summarise(blur_image(TISSUE, 0.8))
    assert "slightly out of focus" in summary.flags
    assert summary.nucleus_count == summarise(TISSUE).nucleus_count == 400
    assert summarise(TISSUE).flags == ""
    assert "too low" in get_resolution_flag(1.0, None)
    assert get_resolution_flag(1.0, 1.0) == get_resolution_flag(0.5, 0.25) == ""


@pytest.mark.parametrize("stain", [0.5 * HAEMATOXYLIN, 2.5 * DAB])
def test_dark_tissue_is_not_excluded(summarise, stain):
    texture = -np.log(TISSUE[..., 1:2].clip(1) / 245)
    assert summarise(draw_on_glass(242 * np.exp(-texture * (stain + HAEMATOXYLIN)))).rows[0]["excluded_percent"] == 0


def test_exclusion_applies_to_regions_and_blocks_unless_disabled(summarise, monkeypatch):
    image = np.hstack([TISSUE, blur_image(TISSUE, 2)])
    shapes = {"sharp": shapely.box(0, 0, 256, 320), "mixed": shapely.box(160, 0, 480, 320)}
    monkeypatch.setattr(predictor, "build_named_regions", lambda *_: NamedRegions(shapes))
    sharp, mixed = summarise(image, object(), block_px=128).rows
    assert (sharp["count"], sharp["excluded_percent"]) == (320, 0)
    assert mixed["excluded_percent"] == pytest.approx(50, abs=10)
    assert mixed["area_mm2"] + mixed["excluded_mm2"] == pytest.approx(TISSUE_MM2)
    assert mixed["per_mm2"] == pytest.approx(sharp["per_mm2"], rel=0.08)
    assert summarise(image, keep_artefacts=True).nucleus_count == 800
    analyser = TissueAnalyser(open_image_reader(image), 8, UM_PER_PX)
    assert [round(analyser.compute_usable_fraction(np.s_[0:320, x : x + 320])) for x in (0, 320)] == [1, 0]


@pytest.mark.parametrize(("has_nuclei", "expected_ratio"), [(True, 1), (False, 0)])
def test_dim_nuclei_are_amplified_and_empty_background_is_not(has_nuclei, expected_ratio):
    is_nucleus = (LABELS > 0) & (LABELS % 2 == 0)
    signal = 2000 * blur_image(is_nucleus.astype(float), 0.4)
    noise = np.random.default_rng(0).normal(500, 12, (SIDE_PX, 2 * SIDE_PX))
    reader = open_image_reader((noise + np.hstack([signal, has_nuclei * signal / 8])).astype(np.uint16))
    analyser = TissueAnalyser(reader, 8, UM_PER_PX)
    bright, dim = np.hsplit(
        analyser.normalise_window(reader.full_window, reader.read_raw_values(reader.full_window)), 2
    )
    bright_contrast, dim_contrast = (half[is_nucleus].mean() - half[~is_nucleus].mean() for half in (bright, dim))
    assert dim_contrast / bright_contrast == pytest.approx(expected_ratio, abs=0.2)
    assert dim[~is_nucleus].std() < (25 if has_nuclei else 2)
