"""Writing masks as DICOM SEG and 3D Slicer segmentations, and reading them back."""

import highdicom
import nrrd
import numpy as np
import pydicom
import pytest

from dotseg.core.errors import DotsegError
from dotseg.datamodules.volumes.cases import match_label_volumes
from dotseg.datamodules.volumes.label_volumes import read_label_volume
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.datamodules.volumes.segmentations import write_segmentations
from dotseg.datamodules.volumes.sources import find_label_volumes, find_scans

NAMES = {6: "Liver", 7: "Nebenniere ü", 11: ""}
VOXELS = np.zeros((5, 6, 7), np.int16)


def export_random_mask(scan, stem, slice_indices=(1, 2, 5)):
    """Export and return RAS labels that occur only on the given slices."""
    labels = np.zeros(scan.geometry.shape, np.uint8)
    labels[..., slice_indices] = np.random.default_rng(0).choice([0, *NAMES], (5, 6, len(slice_indices)))
    labels = scan.geometry.to_ras(labels)
    write_segmentations(stem, scan, labels, NAMES, is_automatic=True)
    return labels


@pytest.mark.parametrize("slice_indices", [(1, 2, 5), (0, 6), (3,), ()])
@pytest.mark.parametrize(
    "tags",
    [
        {"SeriesInstanceUID": "", "PatientName": ""},
        {"z_mm": [(0, 0.4 * index, 2 * index) for index in range(7)]},  # a tilted gantry
        {"z_mm": [(3 * index, 0, 0) for index in range(7)], "ImageOrientationPatient": [0, 1, 0, 0, 0, -1]},
        {"z_mm": (0.625 * np.arange(7)).round(1).tolist(), "SpacingBetweenSlices": 20},
    ],
)
def test_both_formats_round_trip_labels_numbers_and_names(dicom, tmp_path, tags, slice_indices):
    scan = open_scan(dicom.write_series(tmp_path / "scan", VOXELS, **tags))
    labels = export_random_mask(scan, tmp_path / "a", slice_indices)
    for name in ("a.seg.nrrd", "a.seg.dcm"):
        volume = read_label_volume(tmp_path / name, scan)
        np.testing.assert_array_equal(volume.labels, labels)
        assert (volume.names, volume.flags) == ({6: "Liver", 7: "Nebenniere ü"}, ())


def test_seg_refers_to_its_source_images_and_copies_only_the_identity(dicom, tmp_path):
    uids = {"StudyInstanceUID": "1.2.7", "FrameOfReferenceUID": "1.2.8"}
    private = {"PatientAddress": "Elm Street", "StudyDescription": "Elm", "ReferringPhysicianName": "Elm^Tom"}
    scan = open_scan(dicom.write_series(tmp_path / "scan", VOXELS, **uids, **private))
    labels = scan.geometry.from_ras(export_random_mask(scan, tmp_path / "a"))
    seg = highdicom.seg.segread(tmp_path / "a.seg.dcm")
    instance_uids = [frame.instance_uid for frame in scan.source.frames]
    numbers = seg.get_pixels_by_source_instance(instance_uids, combine_segments=True)
    np.testing.assert_array_equal(np.array([0, *NAMES])[numbers], labels.T)
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == "1.2.1"
    assert [seg.StudyInstanceUID, seg.FrameOfReferenceUID, seg.PatientID] == [*uids.values(), "ID4711"]
    assert seg.SegmentSequence[0].SegmentedPropertyTypeCodeSequence[0].CodeValue == "10200004"
    assert b"Elm" not in (tmp_path / "a.seg.dcm").read_bytes()

    header = nrrd.read_header(str(tmp_path / "a.seg.nrrd"))
    assert [header[f"Segment0_{key}"] for key in ("Name", "LabelValue", "Color")] == ["Liver", "6", "0 1 0.235294"]
    assert b"Doe" not in (tmp_path / "a.seg.nrrd").read_bytes()


def test_seg_of_one_echo_refers_to_its_frames_in_a_multi_frame_image(dicom, tmp_path):
    groups = [{"MREchoSequence": {"EffectiveEchoTime": echo_ms}} for echo_ms in (2, 5)]
    frames = [(VOXELS[..., 0], 2 * index, group) for index in range(7) for group in groups]
    dicom.write_enhanced(tmp_path / "scan/a.dcm", frames)
    scan = open_scan(list(find_scans([tmp_path / "scan"]).values())[1])
    export_random_mask(scan, tmp_path / "a")
    references = [
        groups.DerivationImageSequence[0].SourceImageSequence[0]
        for groups in pydicom.dcmread(tmp_path / "a.seg.dcm").PerFrameFunctionalGroupsSequence
    ]
    assert {reference.ReferencedFrameNumber for reference in references} == {4, 6, 12}
    assert {reference.ReferencedSOPClassUID for reference in references} == {pydicom.uid.EnhancedCTImageStorage}


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_seg_of_another_program_is_paired_by_its_references(dicom, tmp_path, segmentation_type):
    tags = dict.fromkeys(["PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"])
    tags |= {"StudyInstanceUID": "1.2.7", "FrameOfReferenceUID": "1.2.8", "SliceThickness": 2}
    for number, name in enumerate("ab"):
        dicom.write_series(tmp_path / "scans" / name, VOXELS, SeriesInstanceUID=f"1.3.{number}", **tags)
    scans = find_scans([tmp_path / "scans"])
    masks = np.zeros((7, 6, 5, 2), np.uint8)
    masks[1:4, 1:5, 1:4, 0] = 1
    masks[2, 2, 2] = [segmentation_type != "LABELMAP", 1]  # a lesion within the organ
    code = pydicom.sr.codedict.codes.SCT.Tissue
    descriptions = [highdicom.seg.SegmentDescription(n, name, code, code, "MANUAL") for n, name in enumerate("xy", 1)]
    sources = [pydicom.dcmread(frame.path) for frame in scans["b"].frames]
    seg = highdicom.seg.Segmentation(
        sources, masks.copy(), segmentation_type, descriptions, "1.4", 1, "1.5", 1, *"mmvs"
    )
    (tmp_path / "labels").mkdir()
    seg.save_as(tmp_path / "labels/IM0001")

    _, volumes = match_label_volumes(scans, tmp_path / "labels")
    assert volumes == {"b": tmp_path / "labels/IM0001"}
    scan = open_scan(scans["b"])
    volume = read_label_volume(volumes["b"], scan)
    np.testing.assert_array_equal(scan.geometry.from_ras(volume.labels).T, (masks * [1, 2]).max(3))
    assert volume.names == {1: "x", 2: "y"}
    assert "another series" in read_label_volume(volumes["b"], open_scan(scans["a"])).flags[-1]


def test_only_an_edited_export_takes_precedence_over_the_nifti_mask(dicom, tmp_path):
    scan = open_scan(dicom.write_series(tmp_path / "scan", VOXELS))
    labels = export_random_mask(scan, tmp_path / "out/a")
    assert list(find_label_volumes(tmp_path / "out")) == ["a"]
    scan.write_labels(tmp_path / "out/a.nii.gz", labels)
    assert find_label_volumes(tmp_path / "out") == {"a": tmp_path / "out/a.nii.gz"}

    path = tmp_path / "out/a.seg.nrrd"
    voxels, header = nrrd.read(str(path))
    nrrd.write(str(path), np.where(voxels == 11, 1, voxels), header | {"Segment2_LabelValue": "1"})
    assert find_label_volumes(tmp_path / "out") == {"a": path}
    np.testing.assert_array_equal(read_label_volume(path, scan).labels, labels)  # the unnamed class keeps its number


def test_truncated_seg_and_seg_beyond_the_scan_are_rejected(dicom, tmp_path):
    scan = open_scan(dicom.write_series(tmp_path / "scan", VOXELS))
    export_random_mask(scan, tmp_path / "a")
    path = tmp_path / "a.seg.dcm"
    with pytest.raises(DotsegError, match="extend beyond the scan"):
        read_label_volume(path, open_scan(dicom.write_series(tmp_path / "short", VOXELS[..., :4])))
    content = path.read_bytes()
    for size in (0, len(content) // 2, len(content) - 8):
        path.write_bytes(content[:size])
        with pytest.raises(DotsegError, match=r"a\.seg\.dcm: cannot be read"):
            read_label_volume(path, scan)
