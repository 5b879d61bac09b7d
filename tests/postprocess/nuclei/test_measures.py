import numpy as np
import pytest
import scipy
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from skimage.color import hed2rgb, rgb2hed
from skimage.draw import ellipse
from skimage.measure import regionprops_table

from dotseg.core.nuclei.instances import extract_instances
from dotseg.datamodules.nuclei.images.files import open_image_reader
from dotseg.inference.nuclei.measurements import NucleusMeasurer
from dotseg.postprocess.nuclei.measures.intensities import compute_stain_densities
from dotseg.postprocess.nuclei.measures.pixels import PackedPixels
from dotseg.postprocess.nuclei.measures.shapes import measure_shapes

REGIONPROPS_NAMES = {
    "x": "centroid-1",
    "y": "centroid-0",
    "major_axis": "axis_major_length",
    "minor_axis": "axis_minor_length",
}


def assert_shapes_match_regionprops(labels):
    properties = ("centroid", "perimeter", "axis_major_length", "axis_minor_length", "eccentricity", "solidity")
    expected = regionprops_table(labels, properties=properties)
    for name, values in measure_shapes(PackedPixels(extract_instances(labels))).items():
        assert values == pytest.approx(expected[REGIONPROPS_NAMES.get(name, name)], abs=1e-5), name


@settings(max_examples=100)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, min_side=2, max_side=9)).filter(np.any))
def test_measure_shapes_matches_regionprops_for_any_mask(mask):
    assert_shapes_match_regionprops(mask.astype(int))


def test_measure_shapes_matches_regionprops_for_crowded_nuclei(blobs):
    assert_shapes_match_regionprops(blobs(0, count=60))


def measure_labels(image, labels, um_per_px=None, channel=None, dab_threshold=None):
    reader = open_image_reader(image, channel)
    nuclei = extract_instances(labels)
    return NucleusMeasurer(reader, um_per_px, dab_threshold).measure_nuclei(
        reader.full_window, reader.read_raw_values(reader.full_window), nuclei, nuclei
    )


def test_measure_nuclei_recovers_ellipse_size_and_stains():
    labels = np.zeros((120, 200), int)
    labels[ellipse(60, 60, 20, 40, rotation=0.5)] = 1
    labels[ellipse(60, 160, 10, 10)] = 2
    densities = np.array([(0, 0.05, 0), (0.6, 0.1, 0), (0.2, 0, 0.5)])[labels]
    image = (255 * hed2rgb(densities / 6)).round().astype(np.uint8)  # its unit is six decades
    table = measure_labels(image, labels, um_per_px=0.5, dab_threshold=0.2)
    expected = {"area_um2": np.pi * 200, "major_axis_um": 40, "minor_axis_um": 20, "eccentricity": np.sqrt(0.75)}
    assert {name: table[name][0] for name in expected} == pytest.approx(expected, rel=0.01)
    assert table["perimeter_um"][0] == pytest.approx(96.9, rel=0.05)
    stains = np.column_stack([table[f"{name}_od"] for name in ("haematoxylin", "eosin", "dab")])
    assert stains == pytest.approx(np.array([(0.6, 0.1, 0), (0.2, 0, 0.5)]), abs=0.01)
    assert stains[0] == pytest.approx(6 * rgb2hed(image)[labels == 1].mean(0), abs=1e-3)
    assert table["dab_positive"].tolist() == [0, 1]
    unsized = measure_labels(image, labels)
    assert [name for name, values in unsized.items() if "_um" in name and not np.isnan(values).all()] == []


@pytest.mark.parametrize("white_level", [255, 65_535])
def test_stain_densities_clamp_zero_at_one_grey_level(white_level):
    pixels = PackedPixels(extract_instances(np.array([[1, 2, 3]])))
    rgb_values = np.array([[(70, 35, 0), (70, 35, 1), (70, 35, 2)]]) * (white_level // 255)
    at_zero, at_one, at_two = compute_stain_densities(pixels, rgb_values, (0, 0), np.full((3, 3), white_level))["dab"]
    assert at_zero == pytest.approx(at_one) == pytest.approx(3.4, abs=0.1)
    assert at_two < at_one - 0.1


def test_measure_nuclei_returns_raw_channel_means_of_nucleus_and_ring(blobs):
    labels = blobs(1)
    image = np.random.default_rng(0).integers(100, 900, (5, *labels.shape)).astype(np.uint16)
    image[1][labels > 0] += 30_000
    table = measure_labels(image, labels, um_per_px=0.6, channel="2")
    for row, number in enumerate(np.unique(labels)[1:]):
        ring = (scipy.ndimage.distance_transform_edt(labels != number) <= 2 / 0.6) & (labels == 0)
        for channel in (1, 4):
            assert table[f"mean_{channel + 1}"][row] == pytest.approx(
                image[channel][labels == number].mean(), abs=0.001
            )
            assert table[f"ring_{channel + 1}"][row] == pytest.approx(image[channel][ring].mean(), abs=0.001)
