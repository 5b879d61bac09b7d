"""Discovery, splitting and decoding of DICOM series."""

import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom.fileset import FileSet
from pydicom.uid import JPEG2000Lossless, RLELossless

from dotseg.core.errors import DotsegError
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.datamodules.volumes.sources import find_scans

SAGITTAL = [0, 1, 0, 0, 0, -1]
LONG_VOXELS = np.random.default_rng(1).integers(0, 1000, (5, 6, 12)).astype(np.int16)


def read_voxels(source):
    scan = open_scan(source)
    return scan.geometry.from_ras(scan.read_intensities())


def assert_scans_equal(directory, expected):
    scans = find_scans([directory])
    assert list(scans) == list(expected)
    for name, voxels in expected.items():
        assert np.array_equal(read_voxels(scans[name]), voxels)


def test_tilted_series_has_sheared_affine_and_mask_that_itk_reads(dicom, tmp_path):
    directory = dicom.write_series(tmp_path / "patient.7", z_mm=[(10, 20 + index, 2 * index) for index in range(4)])
    assert list(find_scans([tmp_path])) == list(find_scans([directory])) == ["patient.7"]
    scan = open_scan(directory)
    assert np.allclose(scan.geometry.affine[:3], [[-0.5, 0, 0, -10], [0, -0.75, -1, -20], [0, 0, 2, 0]])
    assert np.array_equal(read_voxels(directory), dicom.voxels)

    scan.write_labels(tmp_path / "mask.nii.gz", (scan.read_intensities() > 0).astype(np.uint8))
    reopened = open_scan(tmp_path / "mask.nii.gz")
    assert reopened.geometry.describe_mismatch(scan.geometry) is None
    assert reopened.flags == ()
    mask = SimpleITK.ReadImage(tmp_path / "mask.nii.gz")
    assert (*mask.GetSpacing(), *mask.GetOrigin()) == pytest.approx((0.5, 0.75, 2, 10, 20, 0))
    assert np.array_equal(SimpleITK.GetArrayFromImage(mask).T, dicom.voxels > 0)


def test_oblique_series_matches_itk(dicom, tmp_path):
    row, column = np.array([0.96, 0.28, 0]), np.array([-0.168, 0.576, 0.8])
    positions = [(3 * index * np.cross(row, column) + 7).round(6) for index in range(4)]
    dicom.write_series(
        tmp_path, z_mm=positions, ImageOrientationPatient=[*row, *column], RescaleIntercept=-7, RescaleSlope=0.3
    )
    expected = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path)))
    SimpleITK.WriteImage(expected, tmp_path / ".expected.nrrd")
    reference = open_scan(tmp_path / ".expected.nrrd")
    assert np.allclose(open_scan(tmp_path).geometry.affine, reference.geometry.affine, atol=1e-5)
    assert np.array_equal(open_scan(tmp_path).read_intensities(), reference.read_intensities())


def test_find_scans_names_and_skips_files_that_are_not_slices(dicom, tmp_path, warnings_log):
    directory = dicom.write_series(tmp_path / "a")
    dicom.write_file(directory / "DIRFILE", Modality="")
    dicom.write_file(directory / "contours.dcm", Modality="RTSTRUCT", SeriesInstanceUID="1.2.2")
    dicom.write_file(directory / "dose_report", dicom.voxels[0], SeriesInstanceUID="1.2.3")
    dicom.write_series(
        directory, prefix="scout", SeriesInstanceUID="1.2.4", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]
    )
    dicom.write_series(
        directory, prefix="mosaic", SeriesInstanceUID="1.2.5", ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"]
    )
    dicom.write_series(directory, z_mm=[0], prefix="overview", ImageOrientationPatient=SAGITTAL)
    shutil.copy(directory / "slice99", directory / "slice99 copy")
    (directory / "b.nii").touch()
    (directory / "LOCKFILE").touch()
    scans = find_scans([tmp_path])
    assert list(scans) == ["a", "a/b"]
    assert np.array_equal(read_voxels(scans["a"]), dicom.voxels)
    for name in ("DIRFILE", "contours", "dose_report", "scout97", "mosaic97", "overview99", "slice99 copy", "LOCKFILE"):
        assert name in " ".join(warnings_log)


def test_series_in_several_directories_is_joined_and_its_copy_is_separate(dicom, tmp_path):
    directory = dicom.write_series(tmp_path / "x/y/1")
    shutil.copytree(directory, tmp_path / "copied/x/y")
    assert len(find_scans([tmp_path])) == 2
    (tmp_path / "x/y/2").mkdir()
    for name in ("slice96", "slice97"):
        (directory / name).rename(tmp_path / "x/y/2" / name)
    (series,) = find_scans([tmp_path / "x"]).values()
    assert np.array_equal(read_voxels(series), dicom.voxels)


@pytest.mark.parametrize(
    ("z_mm", "tags", "cause"),
    [
        ((0, 2, 4, 8), {}, "unevenly spaced, from 2 to 4 mm"),
        ((0, 0.1, 0.3, 0.4), {}, "unevenly spaced"),
        ((0, 0, 2, 2), {}, "from 0 to 2"),
        ((0, 2, 4, 6), {"PixelSpacing": None}, "does not state its voxel size"),
        ((0, 2, 4, 6), {"ImageOrientationPatient": [1, 0, 0, 0.5, 0.5, 0]}, "not two orthogonal unit vectors"),
    ],
)
def test_open_scan_rejects_irregular_series(dicom, tmp_path, z_mm, tags, cause):
    with pytest.raises(DotsegError, match=f"series: .*{cause}"):
        open_scan(dicom.write_series(tmp_path / "series", z_mm=z_mm, **tags))


@given(st.sampled_from([0.3125, 0.45, 0.625, 1.25]), st.floats(0, 0.1), st.integers(1, 10))
@settings(max_examples=8)
def test_rounded_positions_give_true_spacing_and_reveal_a_missing_slice(
    dicom, tmp_path_factory, step_mm, start_mm, index
):
    z_mm = (start_mm + step_mm * np.arange(12)).round(1).tolist()
    directory = dicom.write_series(tmp_path_factory.mktemp("rounded"), LONG_VOXELS, z_mm)
    assert open_scan(directory).geometry.spacing_mm[2] == pytest.approx(step_mm, abs=0.01)
    (directory / f"slice{99 - index}").unlink()
    with pytest.raises(DotsegError, match="unevenly spaced"):
        open_scan(directory)


@pytest.mark.parametrize("syntax", [None, RLELossless, JPEG2000Lossless])
def test_monochrome1_values_are_not_inverted(dicom, tmp_path, syntax):
    stored = (dicom.voxels + 1024).astype(np.uint16)
    dicom.write_series(
        tmp_path, stored, photometric="MONOCHROME1", syntax=syntax, RescaleIntercept=-1024, RescaleSlope=1
    )
    assert np.array_equal(read_voxels(tmp_path), dicom.voxels)


@pytest.mark.parametrize("syntax", [None, RLELossless, JPEG2000Lossless])
def test_enhanced_file_uses_position_and_rescale_of_each_frame(dicom, tmp_path, syntax):
    frames = [
        (
            dicom.voxels[..., z],
            2 * z,
            {"PixelValueTransformationSequence": {"RescaleSlope": z + 1, "RescaleIntercept": -z}},
        )
        for z in (2, 0, 3, 1)
    ]
    dicom.write_enhanced(tmp_path / "a/IM_0001", frames, syntax=syntax)
    assert_scans_equal(tmp_path, {"a": dicom.voxels * np.arange(1, 5) - np.arange(4)})
    control = open_scan(dicom.write_series(tmp_path / "control"))
    assert np.array_equal(open_scan(tmp_path / "a/IM_0001").geometry.affine, control.geometry.affine)


def test_enhanced_file_is_split_by_echo_time_and_b_value(dicom, tmp_path):
    volumes = {(te, b): dicom.voxels + te + b for te in (5, 10) for b in (0, 800)}
    frames = [
        (
            voxels[..., z],
            2 * z,
            {"MREchoSequence": {"EffectiveEchoTime": te}, "MRDiffusionSequence": {"DiffusionBValue": b}},
        )
        for z in range(4)
        for (te, b), voxels in volumes.items()
    ]
    dicom.write_enhanced(tmp_path / "a/IM_0001", frames, Modality="MR")
    assert_scans_equal(tmp_path, dict(sorted((f"a-te{te}-b{b}", voxels) for (te, b), voxels in volumes.items())))


@pytest.mark.parametrize(
    ("keyword", "values", "labels"),
    [
        ("EchoNumbers", (1, 2), ("echo1", "echo2")),
        ("DiffusionBValue", (0, 800), ("b0", "b800")),
        ("ImageType", (["ORIGINAL", "PRIMARY", "M"], ["ORIGINAL", "PRIMARY", "P"]), ("m", "p")),
        ("TemporalPositionIdentifier", (1, 2), ("time1", "time2")),
        ("TriggerTime", (0.5, 40.5), ("trigger1", "trigger2")),
        ("ConvolutionKernel", ("B30f", "B70f"), ("kernel1", "kernel2")),
        ("AcquisitionTime", ("100000", "100130"), ("start1", "start2")),
    ],
)
def test_series_is_split_into_its_volumes(dicom, tmp_path, keyword, values, labels):
    for index, value in enumerate(values):
        dicom.write_series(tmp_path / "a", dicom.voxels + index, prefix=f"v{index}_", Modality="MR", **{keyword: value})
    assert_scans_equal(tmp_path, {f"a-{label}": dicom.voxels + index for index, label in enumerate(labels)})
    assert not any(open_scan(source).flags for source in find_scans([tmp_path]).values())


def test_volumes_without_distinguishing_attribute_are_split_by_image_number_and_flagged(dicom, tmp_path):
    for index in range(2):
        dicom.write_series(tmp_path / "a", dicom.voxels + index, prefix=f"v{1 - index}_", first_number=1 + 4 * index)
    assert_scans_equal(tmp_path, {"a-volume1": dicom.voxels, "a-volume2": dicom.voxels + 1})
    assert "only the image numbers" in open_scan(find_scans([tmp_path])["a-volume1"]).flags[0]


@pytest.mark.parametrize(("modality", "thickness_mm", "is_split"), [("CT", 2, True), ("MR", 4, True), ("MR", 2, False)])
def test_interleaved_acquisitions_are_split_unless_they_are_passes_of_one_mri(
    dicom, tmp_path, modality, thickness_mm, is_split
):
    for index in range(2):
        tags = {"Modality": modality, "SliceThickness": thickness_mm, "AcquisitionNumber": index + 1}
        dicom.write_series(tmp_path / "a", LONG_VOXELS[..., index::2], range(2 * index, 24, 4), f"p{index}_", **tags)
    phases = {"a-acquisition1": LONG_VOXELS[..., ::2], "a-acquisition2": LONG_VOXELS[..., 1::2]}
    assert_scans_equal(tmp_path, phases if is_split else {"a": LONG_VOXELS})


def test_resent_slice_does_not_split_the_passes_of_one_mri(dicom, tmp_path):
    for index in range(2):
        tags = {"Modality": "MR", "SliceThickness": 2, "AcquisitionNumber": index + 1}
        dicom.write_series(tmp_path / "a", LONG_VOXELS[..., index::2], range(2 * index, 24, 4), f"p{index}_", **tags)
    dicom.write_series(tmp_path / "a", LONG_VOXELS[..., 1:], [2], "resent", **tags)
    assert_scans_equal(tmp_path, {"a": LONG_VOXELS})


@pytest.mark.parametrize("numbers", [(1, 2, 3), (1, 2, 1)])
def test_consecutive_acquisitions_are_one_scan(dicom, tmp_path, numbers):
    for start, number in zip((0, 4, 8), numbers, strict=True):
        voxels = LONG_VOXELS[..., start : start + 4]
        dicom.write_series(tmp_path / "a", voxels, range(start, start + 4), f"p{start}_", AcquisitionNumber=number)
    assert_scans_equal(tmp_path, {"a": LONG_VOXELS})


def test_two_orientations_under_one_uid_are_two_scans(dicom, tmp_path):
    dicom.write_series(tmp_path / "a", LONG_VOXELS)
    x_mm = [(-x, 0, 0) for x in range(11)]
    dicom.write_series(tmp_path / "a", LONG_VOXELS, x_mm, "sagittal", ImageOrientationPatient=SAGITTAL)
    assert_scans_equal(tmp_path, {"a-plane1": LONG_VOXELS, "a-plane2": LONG_VOXELS[..., :11]})


@pytest.mark.parametrize("z_mm", [(2,), (0, 2, 4), (0, 2, 4, 6)])
def test_slices_sent_twice_under_new_uids_are_read_once(dicom, tmp_path, z_mm):
    dicom.write_series(tmp_path / "a", first_number=1)
    dicom.write_series(tmp_path / "a", dicom.voxels[..., z_mm[0] // 2 :], z_mm, "again", first_number=5)
    assert_scans_equal(tmp_path, {"a": dicom.voxels})


def test_scout_description_excludes_only_series_with_few_slices(dicom, tmp_path):
    dicom.write_series(tmp_path / "a", LONG_VOXELS, SeriesDescription="t1_mprage post localizer")
    dicom.write_series(tmp_path / "b", SeriesInstanceUID="1.2.2", SeriesDescription="Localizer")
    assert_scans_equal(tmp_path, {"a": LONG_VOXELS})


def test_3d_scout_leaves_directory_name_to_its_neighbour(dicom, tmp_path):
    dicom.write_series(tmp_path / "a")
    dicom.write_series(tmp_path / "a", LONG_VOXELS, prefix="s", SeriesInstanceUID="1.2.2", SeriesDescription="AAScout")
    assert np.array_equal(read_voxels(find_scans([tmp_path])["a"]), dicom.voxels)


DAMAGES = {
    "empty": lambda content: b"",
    "zeros": lambda content: bytes(len(content)),
    "within_header": lambda content: content[:400],
    "within_pixels": lambda content: content[:-10],
}


@pytest.mark.parametrize("syntax", [None, RLELossless])
@pytest.mark.parametrize("damage", DAMAGES)
def test_series_with_damaged_last_file_fails_alone(dicom, tmp_path, damage, syntax):
    dicom.write_series(tmp_path / "intact", SeriesInstanceUID="1.2.2")
    path = dicom.write_series(tmp_path / "damaged", syntax=syntax) / "slice96"
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    scans = find_scans([tmp_path])
    assert np.array_equal(read_voxels(scans["intact"]), dicom.voxels)
    with pytest.raises(DotsegError, match=r"damaged: is incomplete: 1 of its files .*\(slice96\)"):
        open_scan(scans["damaged"])


def test_directory_of_empty_files_and_dangling_links_is_a_failing_input(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/1.dcm").touch()
    (tmp_path / "a/2.dcm").symlink_to(tmp_path / "missing")
    with pytest.raises(DotsegError, match="2 of its files are empty"):
        open_scan(find_scans([tmp_path])["a"])


@pytest.mark.parametrize(
    ("tags", "flag"),
    [
        ({"first_number": 3}, "image numbers start at 3"),
        ({"ImagesInAcquisition": 9}, "count 9 images and 4 were read"),
        ({"Modality": "MR", "SpacingBetweenSlices": 1}, "lie 2 mm apart, but its SpacingBetweenSlices is 1 mm"),
    ],
)
def test_header_evidence_of_missing_slices_is_flagged(dicom, tmp_path, tags, flag):
    complete = open_scan(dicom.write_series(tmp_path / "complete", first_number=1, ImagesInAcquisition=4))
    assert (complete.flags, complete.image_numbers) == ((), (1, 2, 3, 4))
    (actual,) = open_scan(dicom.write_series(tmp_path / "a", **tags)).flags
    assert flag in actual


def test_echo_with_fewer_slices_than_another_is_flagged(dicom, tmp_path):
    dicom.write_series(tmp_path / "a", EchoNumbers=1)
    dicom.write_series(tmp_path / "a", dicom.voxels[..., :3], prefix="second", EchoNumbers=2)
    flags = [open_scan(source).flags for source in find_scans([tmp_path]).values()]
    assert flags == [(), ("it has 3 slices and another volume of its series has 4",)]


def test_file_missing_from_dicomdir_is_flagged(dicom, tmp_path):
    study = {"StudyDate": "20200101", "StudyTime": "1200", "StudyID": "1", "StudyInstanceUID": "1.3", "SeriesNumber": 1}
    file_set = FileSet()
    for path in sorted(dicom.write_series(tmp_path / "files", first_number=1, **study).iterdir()):
        file_set.add(pydicom.dcmread(path))
    file_set.write(tmp_path / "disc")
    assert open_scan(tmp_path / "disc").flags == ()
    last = next(instance.path for instance in file_set if instance.InstanceNumber == 4)
    Path(last).unlink()
    assert "DICOMDIR lists 4 files and 3 were read" in open_scan(tmp_path / "disc").flags[0]
