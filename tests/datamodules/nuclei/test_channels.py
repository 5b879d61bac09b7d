"""Channel axes and the selection of the nuclear channel."""

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.images.channels import get_common_channel
from dotseg.datamodules.nuclei.images.files import open_image_reader

NAMES = ["DAPI", "CD3", "Ki67", "Nucleolin", "PanCK"]
PLANES = {
    name: np.random.default_rng(seed).exponential(90, (70, 80)).astype(np.uint16) for seed, name in enumerate(NAMES)
}


def write_stack(directory, names, file_format="ome"):
    path = directory / "a.tif"
    planes = np.stack([PLANES.get(name, PLANES["DAPI"]) for name in names])
    if file_format == "ome":
        tifffile.imwrite(path, planes, ome=True, metadata={"axes": "CYX", "Channel": {"Name": list(names)}})
    elif file_format == "qptiff":
        with tifffile.TiffWriter(path) as file:
            for name, plane in zip(names, planes, strict=True):
                xml = f"<Description><ImageType>FullResolution</ImageType><Name>{name}</Name></Description>"
                file.write(plane, description=xml, software="PerkinElmer-QPI", metadata=None)
    else:
        labels = {"Labels": list(names)} if file_format == "imagej" else {}
        tifffile.imwrite(path, planes, imagej=True, metadata={"axes": "CYX", **labels})
    return path


def assert_reads_plane(reader, name):
    assert np.array_equal(reader.read(), open_image_reader(PLANES[name]).read())


@given(
    st.integers(2, 5).flatmap(lambda count: st.permutations(NAMES[:count])),
    st.sampled_from(["ome", "imagej", "qptiff"]),
)
def test_nuclear_stain_is_selected_by_name_in_any_order(tmp_path_factory, names, file_format):
    reader = open_image_reader(write_stack(tmp_path_factory.mktemp("channels"), names, file_format))
    assert reader.channel.label == "DAPI"
    assert_reads_plane(reader, "DAPI")


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_unnamed_channels_require_the_channel_option(tmp_path, count):
    path = write_stack(tmp_path, NAMES[:count][::-1], "unnamed")
    with pytest.raises(DotsegError, match=rf"a\.tif: has {count} channels.*pass --channel with one of: 1, 2"):
        open_image_reader(path)
    assert_reads_plane(open_image_reader(path, channel=str(count)), "DAPI")
    assert_reads_plane(open_image_reader(path, training_channel=str(count)), "DAPI")


@pytest.mark.parametrize("count", [2, 3, 4, 5])
@pytest.mark.parametrize(
    "options",
    [None, {}, {"photometric": "minisblack"}, {"metadata": None}, {"ome": True}, {"metadata": {"axes": "YXC"}}],
    ids=["array", "default", "grey", "no_metadata", "ome", "named_axes"],
)
def test_channels_last_is_read_as_channels(tmp_path, count, options):
    source = np.dstack([PLANES[name] for name in NAMES[:count]])
    if options is not None:
        tifffile.imwrite(tmp_path / "a.tif", source, **options)
        source = tmp_path / "a.tif"
    assert_reads_plane(open_image_reader(source, channel="1"), "DAPI")
    assert_reads_plane(open_image_reader(source, channel=str(count)), NAMES[count - 1])


def test_fourth_stain_is_not_treated_as_alpha(tmp_path):
    stains = np.stack([PLANES[name] for name in NAMES[3::-1]], -1)
    tifffile.imwrite(tmp_path / "a.tif", stains, photometric="rgb", extrasamples=["unassalpha"])
    for source in (tmp_path / "a.tif", stains):
        with pytest.raises(DotsegError, match="has 4 channels"):
            open_image_reader(source)
        assert_reads_plane(open_image_reader(source, channel="4"), "DAPI")


def test_requested_channel_takes_precedence_over_training_channel(tmp_path):
    path = write_stack(tmp_path, ["CD3", "Hoechst 33342", "Ki67"])
    assert_reads_plane(open_image_reader(path, channel="ki67", training_channel="CD3"), "Ki67")
    assert_reads_plane(open_image_reader(path, training_channel="CD3"), "CD3")
    for training_channel in ("DAPI", "1"):
        assert open_image_reader(path, training_channel=training_channel).channel.label == "Hoechst 33342"


def test_unknown_or_ambiguous_channel_is_refused(tmp_path):
    path = write_stack(tmp_path, ["CD3", "Hoechst 33342", "Ki67"])
    with pytest.raises(DotsegError, match="no channel 'PanCK', which the model was trained on"):
        open_image_reader(path, training_channel="PanCK")
    with pytest.raises(DotsegError, match=r"no channel '7'.*1 \(CD3\), 2 \(Hoechst 33342\)"):
        open_image_reader(path, channel="7")
    with pytest.raises(DotsegError, match="2 named as a nuclear stain"):
        open_image_reader(write_stack(tmp_path, ["DAPI-01", "DAPI-02"]))


def test_get_common_channel_refuses_different_markers():
    assert get_common_channel(["2", "DAPI", "Hoechst"]) == "DAPI"
    with pytest.raises(DotsegError, match="CD3 in some images and DAPI in others"):
        get_common_channel(["DAPI", "CD3"])
