"""The label reader, as training and evaluation use it."""

import nrrd
import numpy as np
import pytest

from dotseg.core.errors import DotsegError
from dotseg.core.volumes.grid import generate_grid
from dotseg.datamodules.volumes.cases import BACKGROUND
from dotseg.datamodules.volumes.dataset import open_scans
from dotseg.datamodules.volumes.grid_file import serialise_grid
from dotseg.datamodules.volumes.label_volumes import check_mask_values, match_class_names, read_label_volume
from dotseg.datamodules.volumes.nifti import write_nifti
from dotseg.datamodules.volumes.scans import make_scan_from_array, open_scan
from dotseg.datamodules.volumes.sources import find_label_volumes
from dotseg.launch.commands.volumes.evaluate import score_against_grids, score_predictions

LABELS = np.zeros((8, 9, 10), np.uint8)
LABELS[1:5, 2:7, 1:5] = 1
LABELS[2:6, 3:6, 6:8] = 2
NAMES = {1: "liver", 2: "spleen"}
SCAN = make_scan_from_array(np.ones(LABELS.shape), np.eye(4))


def write_segmentation(path, voxels, segments, origin=(0, 0, 0)):
    """Write as 3D Slicer does. `segments` are (name, value, layer), and layers lie along the first of four axes."""
    header = {"space": "right-anterior-superior", "space directions": np.eye(3), "space origin": np.array(origin)}
    if voxels.ndim == 4:
        header |= {"kinds": ["list", *["domain"] * 3], "space directions": np.vstack([np.full(3, np.nan), np.eye(3)])}
    for index, (name, value, layer) in enumerate(segments):
        fields = {"ID": f"Segment_{index}", "Name": name, "LabelValue": value, "Layer": layer}
        header |= {f"Segment{index}_{key}": str(text) for key, text in fields.items() if text is not None}
    path.parent.mkdir(parents=True, exist_ok=True)
    nrrd.write(str(path), voxels.astype(np.uint8), header)
    return path


def write_organs(path, liver_value, spleen_value):
    voxels = np.array([0, liver_value, spleen_value])[LABELS]
    return write_segmentation(path, voxels, [("liver", liver_value, 0), ("Spleen", spleen_value, 0)])


@pytest.fixture
def data(tmp_path):
    """Three scans in scans/, with LABELS as unnamed truth in truth/ and as grids in grids/."""
    grid = generate_grid(SCAN.geometry, 2, (1, 1), 1, np.random.default_rng(0)).fill_from_labels(LABELS, (1, 2))
    (tmp_path / "grids").mkdir()
    for index in range(3):
        write_nifti(tmp_path / f"scans/s{index}.nii", LABELS + np.uint8(1), np.eye(4))
        write_nifti(tmp_path / f"truth/s{index}.nii", LABELS, np.eye(4))
        (tmp_path / f"grids/s{index}.grid.json").write_text(serialise_grid(grid))
    return tmp_path


def assert_masks_equal_labels(data):
    scans = open_scans(data / "scans", masks=data / "masks")
    assert {label: name.lower() for label, name in scans.names.items()} == NAMES
    assert len(scans.cases) == 3
    assert all(np.array_equal(scans.read_target(case) - BACKGROUND, LABELS) for case in scans.cases)
    assert score_predictions(find_label_volumes(data / "masks"), data / "truth", False)["dice"] == 1
    assert score_predictions(find_label_volumes(data / "truth"), data / "masks", False)["dice"] == 1
    grids = {f"s{index}": data / f"grids/s{index}.grid.json" for index in range(3)}
    assert score_against_grids(grids, data / "masks", False)["dice"] == 1


def test_segments_are_matched_by_name_across_files(data):
    for index, values in enumerate([(2, 1), (1, 2), (1, 2)]):
        write_organs(data / f"masks/s{index}.seg.nrrd", *values)
    assert_masks_equal_labels(data)


@pytest.mark.parametrize("subdirectory", ["", "segmentations"])
def test_directory_of_organ_masks_is_one_label_volume(data, subdirectory):
    for index in range(3):
        for label, name in NAMES.items():
            mask = (label == LABELS) * np.uint8(255 if index else 1)
            write_nifti(data / f"masks/s{index}" / subdirectory / f"{name}.nii.gz", mask, np.eye(4))
    assert_masks_equal_labels(data)


def test_organ_mask_with_several_values_is_rejected(data):
    for name in ("liver", "spleen"):
        write_nifti(data / f"masks/s0/{name}.nii", LABELS, np.eye(4))
    with pytest.raises(DotsegError, match=r"liver.nii: holds the values 1, 2.*binary"):
        open_scans(data / "scans", masks=data / "masks")


def test_known_names_fix_the_class_numbers(tmp_path):
    path = write_organs(tmp_path / "a.seg.nrrd", 1, 2)
    volume = read_label_volume(path, SCAN, match_class_names([path], {1: "spleen", 300: "Liver"}))
    assert np.array_equal(volume.labels, np.array([0, 300, 1])[LABELS])
    assert (volume.classes, volume.names) == ((1, 300), {1: "spleen", 300: "Liver"})


def test_two_names_for_one_value_are_rejected_unless_a_file_has_both(tmp_path):
    paths = [write_segmentation(tmp_path / f"{name}.seg.nrrd", LABELS == 1, [(name, 1, 0)]) for name in NAMES.values()]
    with pytest.raises(DotsegError, match=r"spleen.seg.nrrd: calls class 1 'spleen', and .*liver.seg.nrrd calls it"):
        match_class_names(paths)
    assert match_class_names([*paths, write_organs(tmp_path / "both.seg.nrrd", 1, 2)]) == NAMES
    assert match_class_names(paths, NAMES) == NAMES


def test_default_segment_names_leave_values_unchanged(tmp_path):
    path = write_segmentation(tmp_path / "a.seg.nrrd", LABELS, [("Segment_2", 1, 0), ("Segment_1", 2, 0)])
    volume = read_label_volume(path, SCAN, match_class_names([path], NAMES))
    assert np.array_equal(volume.labels, LABELS)
    assert volume.names == {}


def test_unnamed_segment_on_the_number_of_a_named_one_is_rejected(tmp_path):
    path = write_segmentation(tmp_path / "a.seg.nrrd", LABELS, [("spleen", 1, 0), ("Segment_2", 2, 0)])
    with pytest.raises(DotsegError, match="unnamed segment of value 2"):
        read_label_volume(path, SCAN, NAMES)


@pytest.mark.parametrize("states_layers", [True, False])
@pytest.mark.parametrize("liver_layer", [0, 1])
def test_smaller_segment_takes_overlapping_voxels(tmp_path, states_layers, liver_layer):
    lesion = np.zeros_like(LABELS)
    lesion[2:4, 3:5, 2] = 1
    layers = [("lesion", lesion)]
    layers.insert(liver_layer, ("liver", LABELS == 1))
    segments = [(name, 1, index) if states_layers else (name, None, None) for index, (name, _) in enumerate(layers)]
    path = write_segmentation(tmp_path / "a.seg.nrrd", np.stack([mask for _, mask in layers]), segments)
    volume = read_label_volume(path, SCAN, {1: "liver"})
    assert np.array_equal(volume.labels, (LABELS == 1) + lesion)
    assert volume.names == {1: "liver", 2: "lesion"}
    assert "overlap in 4 voxels" in volume.flags[0]
    assert np.array_equal(read_label_volume(path, SCAN, merge_labels=True).labels, LABELS == 1)


def test_segmentation_may_have_any_extent_on_the_lattice(tmp_path):
    segments = [("liver", 1, 0), ("spleen", 2, 0)]
    cropped = write_segmentation(tmp_path / "cropped/a.seg.nrrd", LABELS[:7, 1:, :9], segments, (0, 1, 0))
    padded = write_segmentation(tmp_path / "padded/a.seg.nrrd", np.pad(LABELS, 2)[:, :, :10], segments, (-2, -2, -2))
    for path in (cropped, padded):
        assert np.array_equal(read_label_volume(path, SCAN).labels, LABELS)
    assert score_predictions({"a": cropped}, padded.parent, False)["dice"] == 1
    shifted = write_segmentation(tmp_path / "shifted.seg.nrrd", LABELS, segments, (5, 0, 0))
    with pytest.raises(DotsegError, match="extend beyond the scan"):
        read_label_volume(shifted, SCAN)


def test_non_ascii_segment_name_is_read(tmp_path):
    path = write_segmentation(tmp_path / "a.seg.nrrd", LABELS == 1, [("NAME", 1, 0)])
    path.write_bytes(path.read_bytes().replace(b"NAME", "Hígado".encode()))
    assert open_scan(path).names == {1: "Hígado"}


def test_binary_masks_with_different_foreground_values_are_rejected(data):
    for index, value in enumerate((1, 255, 1)):
        write_nifti(data / f"masks/s{index}.nii", (LABELS > 0) * np.uint8(value), np.eye(4))
    message = r"s1.nii: has only the value 255.*--merge-labels"
    with pytest.raises(DotsegError, match=message):
        check_mask_values(find_label_volumes(data / "masks").values(), {})
    with pytest.raises(DotsegError, match=message):
        open_scans(data / "scans", masks=data / "masks")
    assert open_scans(data / "scans", masks=data / "masks", merge_labels=True).classes == (1,)
    assert open_scans(data / "scans", masks=data / "masks", classes="1=left,255=right").classes == (1, 255)
