"""Image files that an interrupted copy left incomplete."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.images.files import find_images, open_image_reader

RGB = np.random.default_rng(0).integers(100, 256, (64, 96, 3), np.uint8)
PLANES = np.moveaxis(RGB, 2, 0)


def write_svs(path):
    options = {"description": "Aperio Image Library\n|MPP = 0.25", "metadata": None, "compression": "jpeg"}
    with tifffile.TiffWriter(path) as file:
        file.write(RGB, tile=(32, 32), **options)
        file.write(RGB[::2, ::2], tile=(32, 32), **options)


def write_ome_pyramid(path):
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        file.write(RGB, tile=(32, 32), subifds=1)
        file.write(RGB[::2, ::2], tile=(32, 32), subfiletype=1)


def write_jpeg_with_thumbnail(path):
    thumbnail = imagecodecs.jpeg_encode(RGB[:8, :8])
    Image.fromarray(RGB).save(path, comment=thumbnail)


WRITERS = {
    "a.svs": write_svs,
    "pyramid.ome.tif": write_ome_pyramid,
    "uncompressed.tif": lambda path: tifffile.imwrite(path, RGB),
    "directory_last.tif": lambda path: Image.fromarray(RGB).save(path, compression="tiff_lzw", dpi=(50_800, 50_800)),
    "imagej.tif": lambda path: tifffile.imwrite(path, PLANES, imagej=True, metadata={"Labels": ["a", "DAPI", "b"]}),
    "thumbnail.jpg": write_jpeg_with_thumbnail,
    **{f"a.{suffix}": Image.fromarray(RGB).save for suffix in ("png", "jpg", "jp2", "webp", "bmp", "gif")},
}


@pytest.mark.parametrize("name", WRITERS)
def test_truncated_file_is_reported_as_cut_short(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    assert open_image_reader(path).shape_hw == (64, 96)
    content = path.read_bytes()
    first_length = 1000 if path.suffix in (".bmp", ".gif") else 12  # their headers are not checked
    for length in (0, *np.linspace(first_length, len(content) - 20, 15, dtype=int)):
        path.write_bytes(content[:length])
        assert list(find_images([tmp_path]).values()) == [path]
        with pytest.raises(DotsegError, match=f"{name}: is cut short at {length:,} bytes"):
            open_image_reader(path)


@pytest.mark.parametrize("name", ["a.svs", "directory_last.tif", "a.png", "a.jpg", "thumbnail.jpg"])
def test_preallocated_file_is_reported_as_cut_short(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(DotsegError, match="is cut short"):
        open_image_reader(path)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "uncompressed.tif"])
def test_trailing_data_is_ignored(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    expected = open_image_reader(path).read()
    path.write_bytes(path.read_bytes() + b"\xff\xda appended by a camera")
    assert np.array_equal(open_image_reader(path).read(), expected)


@pytest.mark.parametrize(("field_offset", "value"), [(2, b"\x63\0"), (8, b"\xff" * 4)], ids=["type", "value_offset"])
def test_corrupt_private_tag_is_not_truncation(tmp_path, field_offset, value):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, RGB, extratags=[(50_000, "s", 0, "a vendor's note", True)])
    with tifffile.TiffFile(path) as file:
        tag_offset = file.pages.first.tags[50_000].offset
    with path.open("r+b") as file:
        file.seek(tag_offset + field_offset)
        file.write(value)
    assert np.array_equal(open_image_reader(path).read(), open_image_reader(RGB).read())
