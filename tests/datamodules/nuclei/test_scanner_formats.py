"""Minimal MIRAX, NDPI and Aperio slides, read by OpenSlide."""

import struct

import imagecodecs
import numpy as np
import pytest
import tifffile

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.images.files import find_images, list_source_files, open_raster

TILE = np.full((64, 64, 3), (200, 120, 180), np.uint8)
SLIDEDAT = """[GENERAL]
SLIDE_ID = id
IMAGENUMBER_X = 2
IMAGENUMBER_Y = 2
OBJECTIVE_MAGNIFICATION = 20
[HIERARCHICAL]
HIER_COUNT = 1
NONHIER_COUNT = 0
INDEXFILE = Index.dat
HIER_0_NAME = Slide zoom level
HIER_0_COUNT = 1
HIER_0_VAL_0_SECTION = LEVEL_0
[DATAFILE]
FILE_COUNT = 1
FILE_0 = {data_file}
[LEVEL_0]
IMAGE_CONCAT_FACTOR = 0
OVERLAP_X = 0
OVERLAP_Y = 0
MICROMETER_PER_PIXEL_X = 0.25
MICROMETER_PER_PIXEL_Y = 0.25
IMAGE_FILL_COLOR_BGR = {fill_bgr}
DIGITIZER_WIDTH = 64
DIGITIZER_HEIGHT = 64
IMAGE_FORMAT = PNG
"""


def write_mirax(directory, fill_bgr=0xFFFFFF, data_file="Data0000.dat"):
    """Write a slide of 2 x 2 tiles, of which only the diagonal was scanned."""
    (directory / "a").mkdir()
    (directory / "a.mrxs").write_bytes(imagecodecs.jpeg_encode(TILE))
    (directory / "a/Slidedat.ini").write_text(SLIDEDAT.format(fill_bgr=fill_bgr, data_file=data_file))
    encoded_tile = imagecodecs.png_encode(TILE)
    (directory / "a" / data_file).write_bytes(encoded_tile)
    header = b"01.02id"
    root_table = [len(header) + 8, 0, len(header) + 12]
    empty_first_page = [0, len(header) + 20]
    tile_page = [2, 0, *(0, 0, len(encoded_tile), 0), *(3, 0, len(encoded_tile), 0)]
    (directory / "a/Index.dat").write_bytes(
        header + np.array(root_table + empty_first_page + tile_page, "<i4").tobytes()
    )
    return directory / "a.mrxs"


def write_ndpi(path, z_offsets_nm):
    """Write one JPEG page per focal plane. NDPI is a TIFF whose directory offsets have 64 bits."""
    jpeg = imagecodecs.jpeg_encode(TILE)
    first_directory = 12 + len(jpeg)
    content = b"II*\0" + struct.pack("<Q", first_directory) + jpeg
    for plane_count, z_offset_nm in enumerate(z_offsets_nm, 1):
        short, long, signed_long, real = 3, 4, 9, 11
        tags = {256: (long, 64), 257: (long, 64), 258: (short, 8), 259: (short, 7), 262: (short, 6), 271: (2, 0)}
        tags |= {273: (long, 12), 277: (short, 3), 278: (long, 64), 279: (long, len(jpeg)), 65420: (long, 1)}
        tags |= {65421: (real, 20.0), 65424: (signed_long, z_offset_nm)}
        entries = b"".join(
            struct.pack("<HHI" + ("f" if kind == real else "i"), code, kind, 1, value)
            for code, (kind, value) in tags.items()
        )
        high_words = bytes(4 * len(tags))
        next_directory = len(content) + 2 + len(entries) + 8 + len(high_words)
        is_last = plane_count == len(z_offsets_nm)
        content += struct.pack("<H", len(tags)) + entries + struct.pack("<Q", 0 if is_last else next_directory)
        content += high_words
    path.write_bytes(content)


def test_mirax_unscanned_area_has_the_stated_background_colour(tmp_path):
    raster = open_raster(write_mirax(tmp_path, fill_bgr=0x30_20_10))
    pixels = raster.read(np.s_[0:128, 0:128], 0, (0, 1, 2))
    assert np.array_equal(pixels[:64, :64], TILE)
    assert (pixels[:64, 64:] == (0x10, 0x20, 0x30)).all()
    assert raster.pixel_size == (0.25, 0.25)


def test_mirax_source_files_include_the_data_directory(tmp_path):
    path = write_mirax(tmp_path)
    assert find_images([tmp_path]) == {"a": path}
    assert set(list_source_files(path)) == {path, *(tmp_path / "a").iterdir()}


def test_mirax_without_its_data_directory_is_not_read_as_its_thumbnail(tmp_path):
    path = write_mirax(tmp_path)
    (tmp_path / "a").rename(tmp_path / "b")
    with pytest.raises(DotsegError, match=r"only a thumbnail.*Slidedat\.ini is missing"):
        open_raster(path)


def test_mirax_data_file_outside_the_directory_is_refused(tmp_path):
    path = write_mirax(tmp_path, data_file="../outside.dat")
    assert list_source_files(path) == [path]
    with pytest.raises(DotsegError, match="lies outside its directory"):
        open_raster(path)


def test_vms_data_files_are_not_inputs(tmp_path):
    entries = "ImageFile=a.jpg\r\nImageFile(1,0)=a(1,0).jpg\r\nMapFile=a_map.jpg\r\n"
    (tmp_path / "a.vms").write_text(f"[Virtual Microscope Specimen]\r\n{entries}")
    for name in ("a.jpg", "a(1,0).jpg", "a_map.jpg", "b.jpg"):
        (tmp_path / name).touch()
    assert find_images([tmp_path]) == {"a": tmp_path / "a.vms", "b": tmp_path / "b.jpg"}


def test_ndpi_focal_stack_is_refused(tmp_path):
    write_ndpi(tmp_path / "plane.ndpi", [0])
    write_ndpi(tmp_path / "stack.ndpi", [-1200, 0, 1200])
    raster = open_raster(tmp_path / "plane.ndpi")
    assert raster.is_slide
    assert raster.read(np.s_[0:64, 0:64], 0, (0, 1, 2)) == pytest.approx(TILE, abs=3)
    with pytest.raises(DotsegError, match=r"stack\.ndpi: is a stack of 3 focal planes"):
        open_raster(tmp_path / "stack.ndpi")


def test_aperio_focal_stack_is_refused(tmp_path):
    options = {"tile": (32, 32), "description": "Aperio Image Library\n|MPP = 0.25", "metadata": None}
    with tifffile.TiffWriter(tmp_path / "a.svs") as file:
        for _ in range(2):
            file.write(TILE, **options)
    with pytest.raises(DotsegError, match="is a stack of 2 focal planes"):
        open_raster(tmp_path / "a.svs")
