"""One tile, as cameras, scanners and converters store it."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from dotseg.core.errors import DotsegError
from dotseg.core.files import write_json
from dotseg.datamodules.nuclei.directory import match_images_with_clicks
from dotseg.datamodules.nuclei.images import plain, raster, reader, tiffs
from dotseg.datamodules.nuclei.images.files import open_image_reader
from dotseg.datamodules.nuclei.synthetic import generate_tissue

TILE = Image.fromarray(generate_tissue((300, 400), np.random.default_rng(0))[0]).quantize(200)
RGB = np.asarray(TILE.convert("RGB"))
GREY = RGB[..., 1]
EXPECTED = open_image_reader(RGB).read()
TILED = {"tile": (64, 64), "photometric": "rgb", "metadata": None}


def write_svs(path, pixels=RGB):
    with tifffile.TiffWriter(path) as file:
        options = {"description": "Aperio Image Library\n|MPP = 0.263", "metadata": None}
        file.write(pixels, tile=(128, 128), **options)
        file.write(pixels[::16, ::16], **options)  # the thumbnail
        file.write(pixels[::4, ::4], tile=(128, 128), **options)


def write_ventana(path):
    xmp = b'<iScan Magnification="40" ScanRes="0.25"/>'
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        file.write(RGB[:40, :20], description="Label_Image", extratags=[(700, "B", len(xmp), xmp, True)], metadata=None)
        file.write(RGB, description="level=0 mag=40 quality=90", **TILED)


def write_philips(path):
    def build_array_xml(name, kind, content):
        array = f'<Array><DataObject ObjectType="{kind}">{content}</DataObject></Array>'
        return f'<Attribute Name="{name}" PMSVR="IDataObjectArray">{array}</Attribute>'

    spacing = '<Attribute Name="DICOM_PIXEL_SPACING" PMSVR="IDoubleArray">"0.00025" "0.00025"</Attribute>'
    scan = f'<Attribute Name="PIM_DP_IMAGE_TYPE" PMSVR="IString">WSI</Attribute>{spacing}'
    scan += build_array_xml("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", "PixelDataRepresentation", spacing)
    images = build_array_xml("PIM_DP_SCANNED_IMAGES", "DPScannedImage", scan)
    xml = f'<DataObject ObjectType="DPUfsImport">{images}</DataObject>'
    tifffile.imwrite(path, RGB, description='<?xml version="1.0"?>' + xml, software="Philips DP", **TILED)


def write_ome(path, *scenes):
    with tifffile.TiffWriter(path, ome=True) as file:
        for name, pixels in scenes:
            file.write(pixels, photometric="rgb", metadata={"Name": name, "PhysicalSizeX": pixels.shape[1] / 800})


def write_imagej(path, pixels, axes, **options):
    tifffile.imwrite(path, pixels, imagej=True, metadata={"axes": axes, "unit": "micron"}, **options)


FILES = {
    "rgb.png": (lambda path: Image.fromarray(RGB).save(path, dpi=(72, 72)), None),
    "sized.png": (lambda path: Image.fromarray(RGB).save(path, dpi=(50_800, 50_800)), 0.5),
    "rgba.PNG": (lambda path: Image.fromarray(RGB).convert("RGBA").save(path), None),
    "twelve_bits.png": (lambda path: path.write_bytes(imagecodecs.png_encode(RGB.astype(np.uint16) << 4)), None),
    "palette.png": (TILE.save, None),
    "a.bmp": (lambda path: Image.fromarray(RGB).save(path), None),
    "really_a_png.tif": (lambda path: Image.fromarray(RGB).save(path, "PNG"), None),
    "palette.tif": (TILE.save, None),
    "cmyk.tif": (lambda path: Image.fromarray(RGB).convert("CMYK").save(path), None),
    "rgba.tif": (lambda path: Image.fromarray(RGB).convert("RGBA").save(path), None),
    "lzw.tiff": (lambda path: tifffile.imwrite(path, RGB, compression="lzw", resolution=(300, 300)), None),
    "jpeg2000.tif": (lambda path: tifffile.imwrite(path, RGB, compression="jpeg2000", tile=(128, 128)), None),
    "float.tif": (lambda path: tifffile.imwrite(path, RGB / np.float32(255), photometric="rgb"), None),
    "planar.tif": (lambda path: tifffile.imwrite(path, RGB.transpose(2, 0, 1), photometric="rgb"), None),
    "cm.tif": (lambda path: tifffile.imwrite(path, RGB, resolution=(2e4, 2e4), resolutionunit="centimeter"), 0.5),
    "composite.tif": (lambda path: write_imagej(path, RGB.transpose(2, 0, 1), "CYX", resolution=(2, 2)), 0.5),
    "nm.ome.tif": (
        lambda path: tifffile.imwrite(path, RGB, metadata={"PhysicalSizeX": 263, "PhysicalSizeXUnit": "nm"}),
        0.263,
    ),
    "labelled.ome.tif": (lambda path: write_ome(path, ("label", RGB[:9, :9]), ("scan", RGB)), 0.5),
    "a.svs": (write_svs, 0.263),
    "aperio.tif": (write_svs, 0.263),
    "ventana.tif": (write_ventana, 0.25),
    "philips.tiff": (write_philips, 0.25),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_pixels_and_its_pixel_size(tmp_path, name):
    write, size_um = FILES[name]
    write(tmp_path / name)
    image_reader = open_image_reader(tmp_path / name)
    assert np.abs(image_reader.read(np.s_[100:300, 33:350]).astype(int) - EXPECTED[100:, 33:350]).max() <= 1
    assert image_reader.um_per_px == pytest.approx(size_um)


def test_grey_is_independent_of_bit_depth_and_photometric_interpretation(tmp_path):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.tif", ~GREY, photometric="miniswhite")
    for name in ("a.png", "a.tif"):
        assert np.abs(open_image_reader(tmp_path / name).read().astype(int) - open_image_reader(GREY).read()).max() <= 1


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("scenes.ome.tif", lambda path: write_ome(path, ("a", RGB), ("b", RGB[:99])), "holds 2 scenes"),
        ("z.tif", lambda path: write_imagej(path, np.stack([GREY] * 3), "ZYX"), "is a stack of the axes ZYX"),
        ("pages.tif", lambda path: TILE.convert("L").save(path, append_images=[TILE.convert("L")] * 2), "of 3 pages"),
        ("film.gif", lambda path: TILE.save(path, append_images=[TILE.rotate(9)]), "stack of 2 frames"),
        ("oblong.tif", lambda path: write_imagej(path, GREY, "YX", resolution=(2, 4)), "has pixels of 0.5 by 0.25"),
        ("link.png", lambda path: path.symlink_to("missing.png"), "missing"),
        ("broken.svs", lambda path: path.write_text("?"), "cannot be read"),
        ("closed.nd2", lambda path: path.write_text("?"), "export it as OME-TIFF"),
    ],
)
def test_unreadable_file_is_named_with_its_cause(tmp_path, name, write, cause):
    write(tmp_path / name)
    with pytest.raises(DotsegError, match=f"{name}: .*{cause}"):
        _ = open_image_reader(tmp_path / name).um_per_px


def test_image_over_the_size_limit_is_refused_before_decoding(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(RGB))
    monkeypatch.delattr(plain, "decode_with_pillow")
    monkeypatch.setattr(raster, "MAX_PIXELS", 100)
    with pytest.raises(DotsegError, match="is 400x300, past the limit"):
        open_image_reader(tmp_path / "a.png")


@pytest.fixture
def glass_slide(monkeypatch):
    """The tile on blank glass, with one distant pale nucleus. `SMALL_PIXELS` is lowered to make it a slide."""
    for module in (tiffs, reader):
        monkeypatch.setattr(module, "SMALL_PIXELS", 10**6)
    slide = np.random.default_rng(0).normal(235, 1, (1200, 1800, 3)).astype(np.uint8)
    slide[128:428, 128:528] = RGB
    slide[900:910, 1500:1510] -= 30
    return slide


@pytest.mark.parametrize("name", ["a.svs", "a.ome.tif"])
def test_slide_levels_fit_the_tissue_and_blank_windows_are_detected(tmp_path, glass_slide, name):
    if name == "a.svs":
        write_svs(tmp_path / name, glass_slide)
    else:
        with tifffile.TiffWriter(tmp_path / name, ome=True) as file:
            options = {"tile": (256, 256), "photometric": "rgb", "compression": "zstd"}
            file.write(glass_slide, subifds=1, **options)
            file.write(glass_slide[::4, ::4], subfiletype=1, **options)
    slide = open_image_reader(tmp_path / name)
    assert slide.raster.is_slide
    assert np.abs(slide.read(np.s_[128:428, 128:528]).astype(int) - EXPECTED).mean() < 0.06 * 255
    assert [slide.is_blank(np.s_[600:1200, x : x + 600]) for x in (600, 1200)] == [True, False]
    assert slide.overview.image.shape[1] / slide.overview.image.shape[0] == pytest.approx(1.5, abs=0.01)


def test_one_channel_of_a_16_bit_slide_is_read_by_window(tmp_path, glass_slide):
    nuclei = (~glass_slide[..., 1]).astype(np.uint16) * 9
    names = {"axes": "CYX", "Channel": {"Name": ["CD3", "DAPI"]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", np.stack([nuclei[::-1], nuclei]), tile=(256, 256), metadata=names)
    slide = open_image_reader(tmp_path / "a.ome.tif")
    window = np.s_[100:333, 250:600]
    assert slide.raster.is_slide
    assert np.array_equal(slide.read(window), slide.levels.normalise_pixels(nuclei[window][..., None]))


def test_slide_gives_one_training_image_per_region(tmp_path):
    write_svs(tmp_path / "a.svs")
    squares = [[[(x, y), (x + 40, y), (x + 40, y + 40), (x, y + 40)]] for x, y in ((10, 20), (60, 20), (300, 200))]
    points = [(30.5, 40.5), (320.5, 230.5)]
    shapes = [{"type": "MultiPolygon", "coordinates": squares}, {"type": "MultiPoint", "coordinates": points}]
    write_json(tmp_path / "a.geojson", shapes)
    crops = match_images_with_clicks(tmp_path, tmp_path)
    assert [crop.name for crop in crops] == ["a_x0_y0", "a_x252_y152"]
    for crop, (x, y), area in zip(crops, ((30, 40), (320, 230)), (3200, 1600), strict=True):
        image, clicks = crop.read_with_clicks()
        assert np.array_equal(image[tuple(clicks.points_xy.T[::-1])], [EXPECTED[y, x]])
        assert crop.get_annotated_mask(image.shape).sum() == area
