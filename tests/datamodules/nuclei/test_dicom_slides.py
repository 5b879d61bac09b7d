"""Whole-slide images stored as a directory of DICOM files."""

import imagecodecs
import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.images.files import (
    find_images,
    list_source_files,
    open_image_reader,
    open_raster,
    redact_image_path,
)

TILE_PX = 32
PIXELS = np.random.default_rng(0).integers(120, 256, (128, 128, 3), np.uint8)
LEVELS = {
    "level-0": (PIXELS, "ORIGINAL\\PRIMARY\\VOLUME\\NONE"),
    "level-1": (PIXELS[::2, ::2], "DERIVED\\PRIMARY\\VOLUME\\RESAMPLED"),
    "label": (PIXELS[:32, :32], "ORIGINAL\\PRIMARY\\LABEL\\NONE"),
}


def build_dataset(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def write_slide(directory, file_name="{}.dcm", series_uid="2.25.1", is_compressed=False, levels=LEVELS, **attributes):
    directory.mkdir(parents=True, exist_ok=True)
    for level_name in levels:
        pixels, image_type = LEVELS[level_name]
        tile_count = len(pixels) // TILE_PX
        tiles = pixels.reshape(tile_count, TILE_PX, tile_count, TILE_PX, 3).swapaxes(1, 2)
        tiles = tiles.reshape(-1, TILE_PX, TILE_PX, 3)
        pixel_measures = build_dataset(PixelSpacing=[0.0005 * len(PIXELS) / len(pixels)] * 2)
        dataset = build_dataset(
            SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=uid.generate_uid(entropy_srcs=[series_uid, level_name]),
            SeriesInstanceUID=series_uid,
            ImageType=image_type,
            DimensionOrganizationType="TILED_FULL",
            NumberOfFrames=len(tiles),
            Rows=TILE_PX,
            Columns=TILE_PX,
            TotalPixelMatrixRows=len(pixels),
            TotalPixelMatrixColumns=len(pixels),
            SamplesPerPixel=3,
            PhotometricInterpretation="RGB",
            PlanarConfiguration=0,
            BitsAllocated=8,
            BitsStored=8,
            HighBit=7,
            PixelRepresentation=0,
            SharedFunctionalGroupsSequence=[build_dataset(PixelMeasuresSequence=[pixel_measures])],
            PixelData=tiles.tobytes(),
        )
        dataset.update(attributes)
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless if is_compressed else uid.ExplicitVRLittleEndian
        if is_compressed:
            frames = [imagecodecs.jpeg2k_encode(tile, codecformat="j2k", mct=False) for tile in tiles]
            dataset.PixelData = encapsulate(frames)
        dataset.save_as(directory / file_name.format(level_name), enforce_file_format=True)
    return sorted(directory.iterdir())


def read_pixels(path):
    return open_raster(path).read(np.s_[0:128, 0:128], 0, (0, 1, 2))


@pytest.mark.parametrize("file_name", ["{}.dcm", "1.2.840.{}"])
def test_slide_is_one_input_however_it_is_given(tmp_path, monkeypatch, file_name):
    files = write_slide(tmp_path / "case1", file_name)
    base_level = tmp_path / "case1" / file_name.format("level-0")
    for sources in ([tmp_path], [tmp_path / "case1"], files, files[:1]):
        assert find_images(sources) == {"case1": base_level}
    monkeypatch.chdir(tmp_path / "case1")
    assert list(find_images([path.relative_to(path.parent) for path in files])) == ["case1"]

    reader = open_image_reader(base_level)
    assert (reader.um_per_px, reader.flags, reader.raster.downsamples) == (0.5, [], (1, 2))
    assert np.array_equal(read_pixels(tmp_path / "case1"), PIXELS)
    assert list_source_files(base_level) == files


def test_slides_in_one_directory_are_separated_by_series(tmp_path):
    write_slide(tmp_path, "a_{}.dcm")
    write_slide(tmp_path, "b.dcm", "2.25.2", levels=["level-0"])
    (tmp_path / "empty.dcm").touch()
    images = find_images([tmp_path])
    assert {name: len(list_source_files(path)) for name, path in images.items()} == {"a_level-0": 3, "b": 1, "empty": 1}
    assert np.array_equal(read_pixels(images["b"]), PIXELS)
    with pytest.raises(DotsegError, match=r"empty\.dcm: is cut short"):
        open_raster(images["empty"])


@pytest.mark.parametrize("directory_name", ["Doe_Jane", "2024/JANE DOE/he", "mrn4711"])
def test_patient_name_or_id_is_replaced_by_a_stable_code(tmp_path, directory_name):
    files = write_slide(tmp_path / directory_name, PatientName="Doe^Jane", PatientID="MRN4711")
    ((name, path),) = find_images([tmp_path]).items()
    write_slide(tmp_path / "copy/doe", PatientName="Doe^Jane")
    assert name.startswith("sm-")
    assert list(find_images([tmp_path / "copy/doe"])) == [name]

    texts = [redact_image_path(path), str(open_raster(path).source)]
    files[-1].write_bytes(files[-1].read_bytes()[:-1])
    with pytest.raises(DotsegError, match="cut short") as error:
        open_raster(path)
    for text in (*texts, str(error.value)):
        assert "[patient]" in text
        assert not any(identifier in text.lower() for identifier in ("doe", "jane", "4711"))


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("kept_bytes", [0, 200, 500, 9000, -9])
def test_truncated_base_level_stops_the_slide(tmp_path, is_compressed, kept_bytes):
    write_slide(tmp_path, is_compressed=is_compressed)
    base_level = tmp_path / "level-0.dcm"
    assert np.array_equal(read_pixels(base_level), PIXELS)
    base_level.write_bytes(base_level.read_bytes()[:kept_bytes])
    (path,) = find_images([tmp_path]).values()
    with pytest.raises(DotsegError, match=r"level-0\.dcm: is cut short"):
        open_raster(path)


def test_trailing_padding_is_not_truncation(tmp_path):
    write_slide(tmp_path, is_compressed=True, DataSetTrailingPadding=bytes(64))
    assert np.array_equal(read_pixels(tmp_path), PIXELS)


def test_missing_base_level_is_flagged(tmp_path):
    write_slide(tmp_path, levels=["level-1", "label"])
    assert "full-resolution file may be missing" in open_image_reader(tmp_path).flags[0]


def test_focal_stack_is_refused(tmp_path):
    stack = {"TotalPixelMatrixFocalPlanes": 2, "NumberOfFrames": 32, "PixelData": 2 * PIXELS.tobytes()}
    write_slide(tmp_path, levels=["level-0"], **stack)
    with pytest.raises(DotsegError, match=r"stack of 2 focal planes|TotalPixelMatrixFocalPlanes"):
        open_raster(tmp_path)


def test_ct_series_is_not_a_slide(tmp_path):
    files = write_slide(tmp_path, SOPClassUID=uid.CTImageStorage)
    with pytest.raises(DotsegError, match="none of"):
        find_images([tmp_path])
    with pytest.raises(DotsegError, match="not a whole-slide image"):
        open_raster(files[0])
