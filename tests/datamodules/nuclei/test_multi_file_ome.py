"""OME-TIFF images whose planes or metadata are spread over several files."""

import shutil
import uuid

import numpy as np
import pytest
import tifffile

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.images import tiffs
from dotseg.datamodules.nuclei.images.files import find_images, list_source_files, open_image_reader, open_raster

CHANNELS = ("CD45", "DAPI", "Vimentin")
FILE_NAMES = [f"a_{index}.ome.tif" for index in range(3)]
PLANES = np.random.default_rng(0).integers(0, 4000, (3, 64, 96), np.uint16)


def make_uuid(name):
    return uuid.uuid5(uuid.NAMESPACE_URL, name).urn


def build_image_xml(file_names, channels=CHANNELS, uuid_salt=""):
    channel_xml = "".join(f'<Channel Name="{name}" SamplesPerPixel="1"/>' for name in channels)
    plane_xml = "".join(
        f'<TiffData FirstC="{index}" IFD="0"><UUID FileName="{name}">{make_uuid(uuid_salt + name)}</UUID></TiffData>'
        for index, name in enumerate(file_names)
    )
    sizes = f'SizeX="96" SizeY="64" SizeZ="1" SizeC="{len(channels)}" SizeT="1" PhysicalSizeX="0.5"'
    return f'<Image><Pixels DimensionOrder="XYZCT" Type="uint16" {sizes}>{channel_xml}{plane_xml}</Pixels></Image>'


def build_document(content, own_name):
    namespace = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
    return f'<?xml version="1.0"?><OME xmlns="{namespace}" UUID="{make_uuid(own_name)}">{content}</OME>'


def write_plane(path, plane, xml):
    path.parent.mkdir(exist_ok=True)
    with tifffile.TiffWriter(path, ome=False) as file:
        file.write(plane, description=xml, tile=(32, 32), subifds=1, metadata=None)
        file.write(plane[::2, ::2], tile=(32, 32), subfiletype=1, metadata=None)


def write_image(directory, layout="xml_in_each_file", uuid_salt=""):
    image_xml = build_image_xml(FILE_NAMES, uuid_salt=uuid_salt)
    metadata_name = {"master_file": FILE_NAMES[1], "companion_file": "a.companion.ome"}.get(layout)
    for name, plane in zip(FILE_NAMES, PLANES, strict=True):
        content = image_xml if metadata_name in (None, name) else f'<BinaryOnly MetadataFile="{metadata_name}"/>'
        write_plane(directory / name, plane, build_document(content, uuid_salt + name))
    if layout == "companion_file":
        (directory / metadata_name).write_text(build_document(image_xml, metadata_name))


def read_planes(path, level=0):
    raster = open_raster(path)
    return np.moveaxis(raster.read(np.s_[0:64, 0:96], level, range(len(raster.channels))), 2, 0)


@pytest.mark.parametrize("layout", ["xml_in_each_file", "master_file", "companion_file"])
def test_multi_file_image_is_one_input_with_all_channels(tmp_path, layout):
    write_image(tmp_path, layout)
    all_files = sorted(tmp_path.iterdir())
    for sources in ([tmp_path], all_files):
        assert find_images(sources) == {"a_0.ome": tmp_path / FILE_NAMES[0]}
    for name in FILE_NAMES:
        reader = open_image_reader(tmp_path / name)
        assert (reader.channel.label, reader.um_per_px, reader.flags) == ("DAPI", 0.5, [])
        assert np.array_equal(read_planes(tmp_path / name), PLANES)
        assert list_source_files(tmp_path / name) == all_files


def test_multi_file_slide_is_read_at_each_pyramid_level(tmp_path, monkeypatch):
    monkeypatch.setattr(tiffs, "SMALL_PIXELS", 1000)
    write_image(tmp_path)
    assert np.array_equal(read_planes(tmp_path / FILE_NAMES[2]), PLANES)
    assert np.array_equal(read_planes(tmp_path / FILE_NAMES[2], level=1), PLANES[:, ::2, ::2])


def test_positions_that_share_one_document_are_separate_inputs(tmp_path):
    images_xml = "".join(build_image_xml([name], ["DAPI"]) for name in FILE_NAMES)
    for name, plane in zip(FILE_NAMES, PLANES, strict=True):
        write_plane(tmp_path / name, plane, build_document(images_xml, name))
    paths = find_images([tmp_path]).values()
    assert np.array_equal([read_planes(path)[0] for path in paths], PLANES)


def test_renamed_single_file_reads_its_own_pixels(tmp_path):
    xml = build_document(build_image_xml(["old.ome.tif"], ["DAPI"]), "another uuid")
    write_plane(tmp_path / "old.ome.tif", PLANES[0], xml)
    write_plane(tmp_path / "new.ome.tif", PLANES[1], xml)
    assert list(find_images([tmp_path])) == ["new.ome", "old.ome"]
    assert np.array_equal(read_planes(tmp_path / "new.ome.tif")[0], PLANES[1])
    assert open_raster(tmp_path / "new.ome.tif").pixel_size == (0.5, 0.5)


def test_symbolic_links_to_all_files_are_one_input(tmp_path):
    write_image(tmp_path / "store")
    (tmp_path / "staged").mkdir()
    for name in FILE_NAMES:
        (tmp_path / "staged" / name).symlink_to(tmp_path / "store" / name)
    (path,) = find_images([tmp_path / "staged"]).values()
    assert np.array_equal(read_planes(path), PLANES)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [("deleted", "a_2.ome.tif is missing"), ("truncated", "a_2.ome.tif: is cut short"), ("swapped", "another image")],
)
def test_incomplete_image_fails_with_its_cause(tmp_path, damage, cause):
    write_image(tmp_path / "images")
    last_file = tmp_path / "images" / FILE_NAMES[2]
    if damage == "deleted":
        last_file.unlink()
    elif damage == "truncated":
        last_file.write_bytes(last_file.read_bytes()[:5000])
    else:
        write_image(tmp_path / "other", uuid_salt="other")
        shutil.copy(tmp_path / "other" / FILE_NAMES[2], last_file)
    (path,) = find_images([tmp_path / "images"]).values()
    with pytest.raises(DotsegError, match=cause):
        open_raster(path)


@pytest.mark.parametrize("reference", ["../outside.tif", "{root}/outside.tif", "link.bin"])
@pytest.mark.parametrize("element", ["TiffData", "BinaryOnly"])
def test_reference_outside_the_directory_is_refused(tmp_path, reference, element):
    reference = reference.format(root=tmp_path)
    contents = {
        "TiffData": build_image_xml(["a.ome.tif", reference], CHANNELS[:2]),
        "BinaryOnly": f'<BinaryOnly MetadataFile="{reference}"/>',
    }
    path = tmp_path / "images/a.ome.tif"
    write_plane(path, PLANES[0], build_document(contents[element], path.name))
    tifffile.imwrite(tmp_path / "outside.tif", PLANES[1])
    (tmp_path / "images/link.bin").symlink_to(tmp_path / "outside.tif")
    assert list_source_files(path) == [path]
    with pytest.raises(DotsegError, match="lies outside its directory"):
        open_raster(path)


def test_plane_without_its_companion_file_is_flagged(tmp_path):
    write_image(tmp_path, "companion_file")
    (tmp_path / "a.companion.ome").unlink()
    (flag,) = open_image_reader(tmp_path / FILE_NAMES[0]).flags
    assert "OME-XML is missing" in flag


def test_planes_that_the_xml_lists_in_vain_are_not_read_as_zeros(tmp_path):
    write_plane(tmp_path / "a.ome.tif", PLANES[0], build_document(build_image_xml(["a.ome.tif"]), "a.ome.tif"))
    with pytest.raises(DotsegError, match="lacks 2 of the 3 planes"):
        open_raster(tmp_path / "a.ome.tif")
