"""Fluorescence under a display LUT, or exported as RGB."""

import matplotlib
import numpy as np
import pytest
import tifffile
from PIL import Image

from dotseg.datamodules.nuclei.images.files import open_image_reader, open_raster
from dotseg.datamodules.nuclei.synthetic import generate_tissue

HE, LABELS = generate_tissue((120, 160), np.random.default_rng(0))
DAPI = np.random.default_rng(1).poisson(np.where(LABELS > 0, 150, 10)).astype(np.uint8)
MARKER = DAPI[::-1, ::-1]
BLACK = np.zeros_like(DAPI)
EXPECTED = open_image_reader(DAPI).read()
RAMP = np.arange(256)[:, None]
LUTS = {
    "blue": RAMP * (0, 0, 1),
    "inverted": 255 - RAMP * (1, 1, 1),
    "inverted_blue": 255 - RAMP * (1, 1, 0),
    "inferno": matplotlib.colormaps["inferno"](RAMP[:, 0], bytes=True)[:, :3],
    "hilo": np.vstack([(0, 0, 255), RAMP[1:-1] * (1, 1, 1), (255, 0, 0)]),
    "16_colours": matplotlib.colormaps["jet"](RAMP[:, 0] // 16 * 17, bytes=True)[:, :3],
}


def read_stored_values(path):
    raster = open_raster(path)
    return raster.read(np.s_[:, :], 0, range(len(raster.channels)))


@pytest.mark.parametrize("lut_name", LUTS)
@pytest.mark.parametrize("name", ["imagej.tif", "a.ome.tif", "plain.tif", "a.png"])
def test_display_lut_is_not_applied(tmp_path, name, lut_name):
    lut = LUTS[lut_name].astype(np.uint8)
    if name == "a.png":
        image = Image.fromarray(DAPI)
        image.putpalette(lut.tobytes())
        image.save(tmp_path / name)
    else:
        colormap = lut.T.astype(np.uint16) * 256
        tifffile.imwrite(tmp_path / name, DAPI, imagej=name == "imagej.tif", photometric="palette", colormap=colormap)
    assert np.array_equal(read_stored_values(tmp_path / name), DAPI[..., None])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_imagej_inverting_lut_is_not_applied(tmp_path, dtype):
    options = {"description": "ImageJ=1.54f\n", "metadata": None, "photometric": "miniswhite"}
    tifffile.imwrite(tmp_path / "a.tif", DAPI.astype(dtype), **options)
    assert np.array_equal(read_stored_values(tmp_path / "a.tif"), DAPI[..., None])


@pytest.mark.parametrize("colour_count", [30, 256])
@pytest.mark.parametrize("is_grey", [False, True])
def test_palette_of_a_quantised_image_is_applied(tmp_path, is_grey, colour_count):
    image = Image.fromarray(HE[..., [1, 1, 1]] if is_grey else HE).quantize(colour_count)
    image.save(tmp_path / "a.png")
    image.save(tmp_path / "a.tif", description="ImageJ=1.54f\n")  # as ImageJ's type "8-bit Color"
    for name in ("a.png", "a.tif"):
        assert np.array_equal(read_stored_values(tmp_path / name), image.convert("RGB"))


@pytest.mark.parametrize(
    "planes",
    [
        (BLACK, BLACK, DAPI),
        (BLACK, DAPI, BLACK),
        (BLACK, DAPI // 2, DAPI),
        (MARKER, BLACK, DAPI),
        (DAPI[::-1], MARKER, DAPI),
    ],
    ids=["blue", "green", "azure", "two_stains", "three_stains"],
)
def test_rgb_fluorescence_is_read_from_its_nuclear_colour(planes):
    rgb = np.dstack(planes)
    for training_channel in (None, "DAPI"):
        reader = open_image_reader(rgb, training_channel=training_channel)
        assert np.array_equal(reader.read(), EXPECTED)
        assert (reader.channel.label, reader.flags) == (None, [])
    rgb[110:114, 120:150] = 255  # a scale bar
    assert open_image_reader(rgb).channel == reader.channel


@pytest.mark.parametrize("options", [{"channel": "rgb"}, {"keep_rgb": True}, {"is_format_1": True}])
def test_rgb_fluorescence_can_be_kept_as_colour(options):
    assert open_image_reader(np.dstack([BLACK, MARKER, DAPI]), **options).channel.indices == (0, 1, 2)


def test_guessed_order_of_three_16_bit_stains_is_flagged():
    (flag,) = open_image_reader(np.dstack([DAPI, MARKER, DAPI[::-1]]).astype(np.uint16)).flags
    assert "channel 3 is assumed to be nuclear" in flag


@pytest.mark.parametrize(
    "rgb",
    [HE, HE // 4, np.pad(HE, [(0, 200), (0, 200), (0, 0)]), np.dstack([DAPI] * 3), np.dstack([BLACK] * 3)],
    ids=["he", "underexposed", "black_unscanned_area", "grey_fluorescence", "black"],
)
def test_brightfield_and_grey_stay_rgb(rgb):
    assert open_image_reader(rgb).channel.indices == (0, 1, 2)
