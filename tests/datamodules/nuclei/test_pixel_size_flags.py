"""Placeholder and contradictory pixel sizes."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from dotseg.datamodules.nuclei.images.files import open_image_reader

RGB = np.random.default_rng(0).integers(100, 256, (32, 48, 3), np.uint8)


def build_tag_options(size_um):
    return {"resolution": (1e4 / size_um,) * 2, "resolutionunit": "centimeter"}


def build_ome_options(size, unit="µm"):
    return {"ome": True, "metadata": {"PhysicalSizeX": size, "PhysicalSizeXUnit": unit}}


def build_imagej_options(pixels_per_unit, unit):
    return {"imagej": True, "resolution": (pixels_per_unit,) * 2, "metadata": {"unit": unit}}


def build_aperio_options(fields):
    return {"tile": (32, 32), "description": f"Aperio Image Library\n|{fields}", "metadata": None}


@pytest.mark.parametrize(
    ("options", "expected_um", "expected_flag"),
    [
        ({}, None, None),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None, None),
        (build_tag_options(0.25), 0.25, None),
        (build_tag_options(1), 1, "exactly 1 µm"),
        (build_ome_options(1), 1, "exactly 1 µm"),
        (build_ome_options(1, "pixel"), None, None),
        (build_ome_options(25_400 / 72), None, "352.8 µm is a placeholder"),
        (build_ome_options(25_400 / 96) | build_tag_options(0.25), 0.25, "264.6 µm is a placeholder"),
        (build_ome_options(0.251) | build_tag_options(0.25), 0.251, None),
        (build_ome_options(0.5) | build_tag_options(0.25), 0.5, "0.5 µm, which is used, contradicts the 0.25 µm"),
        (build_imagej_options(1, "micron"), 1, "exactly 1 µm"),
        (build_imagej_options(1, "mm"), None, "1000 µm is a placeholder"),
        (build_imagej_options(72, "inch"), None, "352.8 µm is a placeholder"),
        (build_aperio_options("AppMag = 40|MPP = 0.25"), 0.25, None),
        (build_aperio_options("MPP = 1000"), None, "1000 µm is a placeholder"),
        (build_aperio_options("AppMag = 40|MPP = 2"), 2, "contradicts its 40x objective"),
        (build_aperio_options("MPP = 0.25") | build_tag_options(0.5), 0.25, "contradicts the 0.5 µm"),
    ],
)
def test_tiff_pixel_size_is_cross_checked(tmp_path, options, expected_um, expected_flag):
    tifffile.imwrite(tmp_path / "a.tif", RGB, **options)
    reader = open_image_reader(tmp_path / "a.tif")
    assert reader.um_per_px == pytest.approx(expected_um)
    assert reader.flags == reader.pixel_size_flags
    assert [expected_flag in flag and "--um-per-px" in flag for flag in reader.flags] == [True] * bool(expected_flag)


def test_png_placeholder_is_flagged(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png", dpi=(25_400, 25_400))
    assert "exactly 1 µm" in open_image_reader(tmp_path / "a.png").flags[0]
