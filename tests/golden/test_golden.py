"""The working tree must reproduce the outputs of release 0.2, and open what releases 0.1 and 0.2 stored.

cases.yaml lists the commands, and generate.py produced the archives. The tests use only the command line and the public
Python names. Tables may gain columns, and the text of flags may change.
"""

import csv
import json
import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
import pytest
import tifffile

import dotseg

from .generate import CASES, extract_archives


class Tolerances(NamedTuple):
    score: float  # absolute
    pixel_fraction: float  # differing pixels of a label image, relative to its foreground
    summary: float  # relative, for the cells of summary.csv that are not integers


# Another CPU may move a boundary pixel in float32. The int8 kernels also depend on whether the CPU has VNNI.
FLOAT32 = Tolerances(score=2e-4, pixel_fraction=0.001, summary=1e-4)
INT8 = Tolerances(score=0.02, pixel_fraction=0.03, summary=0.01)
# Absolute, for the measures of a nucleus whose mask is not exactly the expected one. Other columns get 10%.
CHANGED_MASK_TOLERANCES = (
    dict.fromkeys(("x", "y", "box_x", "box_y"), 1)
    | dict.fromkeys(("box_width", "box_height"), 2)
    | dict.fromkeys(("haematoxylin_od", "eosin_od", "dab_od"), 0.03)
    | {"eccentricity": 0.15}
)
MAX_DIFFERING_VOXELS = 1  # in all masks of one results directory
VOXEL_ML = 0.012
# New predictions leave these empty, since the released runs have too few validation images to support them.
UNSUPPORTED_COLUMNS = {"count_low", "count_high", "held_out_bias_percent"}
SHARED_FILES = {"summary.csv", "ranking.csv", "coco.json", "volumes.csv", "sources.csv", "report.html"}


def clear_dotseg_caches():
    """dotseg caches values that depend on DOTSEG_PRECISION, which must not leak from one test into another."""
    for name, module in list(sys.modules.items()):
        if name.startswith("dotseg."):
            for value in list(vars(module).values()):
                if callable(value) and hasattr(type(value), "cache_clear"):
                    value.cache_clear()


@pytest.fixture(scope="module")
def extracted_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("golden")
    extract_archives(directory)
    return directory


@pytest.fixture(autouse=True)
def working_directory(extracted_directory, tmp_path, monkeypatch):
    """Run each test on the CPU in float32, in its own copy of the extracted files."""
    monkeypatch.chdir(shutil.copytree(extracted_directory, tmp_path / "golden"))
    monkeypatch.setenv("DOTSEG_PRECISION", "float32")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    clear_dotseg_caches()
    yield
    clear_dotseg_caches()


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_files(directory, pattern="*"):
    return {path: path.read_bytes() for path in Path(directory).rglob(pattern) if path.is_file()}


def get_rounding_tolerance(column, text):
    """Return one unit of the last decimal in `text`, or 0 if it has fewer than two decimals."""
    decimal_count = len(text.partition(".")[2])
    return 1.01 * 10.0**-decimal_count if decimal_count > 1 else 0


def get_changed_mask_tolerance(column, text):
    return CHANGED_MASK_TOLERANCES.get(column, 0.1 * abs(float(text)))


def assert_row_matches(row, expected_row, context, get_tolerance):
    """Compare the columns of `expected_row`. `get_tolerance(column, text)` is a number's absolute tolerance."""
    for column, expected in expected_row.items():
        message = f"{context}, column {column}"
        if column == "flags":
            assert bool(row[column]) == bool(expected), message
        elif column in UNSUPPORTED_COLUMNS and "older dotseg" not in row["model"]:
            assert row[column] == "", message
        elif expected.removeprefix("-").replace(".", "", 1).isdecimal():
            assert float(row[column]) == pytest.approx(float(expected), abs=get_tolerance(column, expected)), message
        else:
            assert row[column] == expected, message


def assert_table_matches(path, expected_path, get_tolerance):
    rows, expected_rows = read_rows(path), read_rows(expected_path)
    assert len(rows) == len(expected_rows), path
    for index, (row, expected_row) in enumerate(zip(rows, expected_rows, strict=True)):
        assert_row_matches(row, expected_row, f"{path}, row {index}", get_tolerance)


def assert_nuclei_match(label_path, expected_label_path, tolerances):
    """Compare a label image and its table. Two nuclei may swap ids if their scores are within the tolerance."""
    labels, expected_labels = tifffile.imread(label_path), tifffile.imread(expected_label_path)
    assert (labels.shape, labels.dtype) == (expected_labels.shape, expected_labels.dtype), label_path
    rows, expected_rows = (
        {int(row.pop("id")): row for row in read_rows(path.with_suffix(".csv"))}
        for path in (label_path, expected_label_path)
    )
    assert list(rows) == list(expected_rows), label_path
    relabelled = np.zeros_like(expected_labels)
    for expected_id, expected_row in expected_rows.items():
        context, expected_mask = f"{label_path}, nucleus {expected_id}", expected_labels == expected_id
        matched_id = np.bincount(labels[expected_mask]).argmax()
        assert matched_id in rows, context
        relabelled[expected_mask] = matched_id
        scores = [float(rows[nucleus_id]["score"]) for nucleus_id in (matched_id, expected_id)]
        assert scores == pytest.approx([float(expected_row.pop("score"))] * 2, abs=tolerances.score), context
        is_identical = np.array_equal(labels == matched_id, expected_mask)
        get_tolerance = get_rounding_tolerance if is_identical else get_changed_mask_tolerance
        assert_row_matches(rows[matched_id], expected_row, context, get_tolerance)
    max_pixel_count = max(1, tolerances.pixel_fraction * np.count_nonzero(expected_labels))
    assert np.count_nonzero(labels != relabelled) <= max_pixel_count, label_path
    if (expected_class_path := expected_label_path.parent / "classes" / label_path.name).exists():
        classes = tifffile.imread(label_path.parent / "classes" / label_path.name)
        assert np.count_nonzero(classes != tifffile.imread(expected_class_path)) <= max_pixel_count, label_path


def read_coco_scores(directory):
    """Return the sorted scores in coco.json by image name and category name."""
    coco = json.loads((directory / "coco.json").read_bytes())
    return {
        (image["file_name"], category["name"]): sorted(
            annotation["score"]
            for annotation in coco["annotations"]
            if (annotation["image_id"], annotation["category_id"]) == (image["id"], category["id"])
        )
        for image in coco["images"]
        for category in coco["categories"]
    }


def assert_nuclei_results_match(directory, expected_directory, tolerances):
    def get_summary_tolerance(column, text):
        return tolerances.summary * abs(float(text)) if "." in text else 0

    def get_ranking_tolerance(column, text):
        return {"nuclei": 0, "expected_mistakes": 0.11, "doubt": tolerances.score}[column]

    for expected_path in expected_directory.glob("*.tif"):
        assert_nuclei_match(directory / expected_path.name, expected_path, tolerances)
    assert_table_matches(directory / "summary.csv", expected_directory / "summary.csv", get_summary_tolerance)
    if tolerances is FLOAT32:  # in int8, the order of the images and the lowest-scoring detections may differ
        assert_table_matches(directory / "ranking.csv", expected_directory / "ranking.csv", get_ranking_tolerance)
        expected_scores = read_coco_scores(expected_directory)
        approximate = {key: pytest.approx(scores, abs=tolerances.score) for key, scores in expected_scores.items()}
        assert read_coco_scores(directory) == approximate


def assert_volume_results_match(directory, expected_directory):
    differing_voxel_count = 0
    for expected_path in expected_directory.glob("*.nii.gz"):
        mask, expected_mask = nibabel.load(directory / expected_path.name), nibabel.load(expected_path)
        assert (mask.shape, mask.get_data_dtype()) == (expected_mask.shape, expected_mask.get_data_dtype())
        np.testing.assert_allclose(mask.affine, expected_mask.affine, atol=1e-5)
        differing_voxel_count += np.count_nonzero(mask.get_fdata() != expected_mask.get_fdata())
    assert differing_voxel_count <= MAX_DIFFERING_VOXELS

    def get_tolerance(column, text):
        return get_rounding_tolerance(column, text) + 2 * VOXEL_ML * differing_voxel_count

    assert_table_matches(directory / "volumes.csv", expected_directory / "volumes.csv", get_tolerance)


def assert_results_match(directory, expected_directory, tolerances=FLOAT32):
    if (expected_directory / "volumes.csv").exists():
        assert_volume_results_match(directory, expected_directory)
    else:
        assert_nuclei_results_match(directory, expected_directory, tolerances)


@pytest.mark.parametrize("name", CASES["predictions"])
def test_predict_reproduces_the_released_outputs(cli, monkeypatch, name):
    if is_int8 := name.endswith("-int8"):
        monkeypatch.delenv("DOTSEG_PRECISION")
    cli(*CASES["predictions"][name].split(), "--out", "output")
    assert_results_match(Path("output"), Path("expected/predictions", name), INT8 if is_int8 else FLOAT32)
    if is_int8:  # INT8 alone would also accept a fallback to float32
        with pytest.raises(AssertionError):
            assert_nuclei_match(
                Path("output/brightfield.tif"),
                Path("expected/predictions", name.removesuffix("-int8"), "brightfield.tif"),
                FLOAT32,
            )


def test_loaded_nuclei_model_reproduces_the_released_outputs():
    expected_path = Path("expected/predictions/dense-model-file/calibrated.tif")
    expected_rows = read_rows(expected_path.with_suffix(".csv"))
    nuclei = dotseg.load("models/dense.dotseg").predict("inputs/test_images/calibrated.tif")
    assert np.count_nonzero(nuclei.labels != tifffile.imread(expected_path)) <= 1
    assert list(nuclei.classes) == [row["class"] for row in expected_rows]
    np.testing.assert_allclose(nuclei.scores, [float(row["score"]) for row in expected_rows], atol=FLOAT32.score)
    expected_centroids_xy = [(float(row["x"]), float(row["y"])) for row in expected_rows]
    np.testing.assert_allclose(nuclei.centroids_xy, expected_centroids_xy, atol=0.1)


def test_loaded_volume_model_reproduces_the_released_mask():
    scan = nibabel.load("inputs/test_scans/reoriented.nii.gz")
    mask = dotseg.load("models/volume.dotseg").predict(np.asarray(scan.dataobj), scan.affine)
    expected_mask = nibabel.load("expected/predictions/volume-model-file/reoriented.nii.gz").get_fdata()
    assert np.count_nonzero(mask != expected_mask) <= MAX_DIFFERING_VOXELS


@pytest.mark.parametrize("name", [name for name in CASES["runs"] if name.startswith("format2")])
def test_train_on_a_finished_run_keeps_every_stage(cli, name):
    """A changed stage fingerprint would make every user's finished run train again."""
    run_directory = Path("runs", name)
    stage_files, weight_files = read_files(run_directory, "stage.json"), read_files(run_directory, "*.safetensors")
    assert stage_files
    cli(*CASES["runs"][name]["command"].split(), "--config", f"configs/{name}.yaml", "--out", run_directory)
    assert not (run_directory / "replaced").exists()
    assert read_files(run_directory, "stage.json") == stage_files
    assert read_files(run_directory, "*.safetensors") == weight_files


def remove_rows_of_release_0_1(directory):
    """Check and remove the summary rows and flags that release 0.2 omitted, for the results that 0.1 wrote."""
    flag = "counted from the table that dotseg 0.1 wrote; --overwrite predicts it again"
    flagged_images = {row["image"] for row in read_rows(directory / "ranking.csv") if row["flags"] == flag}
    assert flagged_images == {"brightfield.png", "calibrated.tif"}
    (directory / "ranking.csv").write_text((directory / "ranking.csv").read_text().replace(flag, ""))
    header, *lines = (directory / "summary.csv").read_text().splitlines()
    rows = read_rows(directory / "summary.csv")
    for image in ("brightfield.png", "calibrated.tif"):
        expected_counts = Counter(row["class"] for row in read_rows((directory / image).with_suffix(".csv")))
        assert {row["class"]: int(row["count"]) for row in rows if row["image"] == image} == expected_counts
    (directory / "summary.csv").write_text("\n".join([header, *(line for line in lines if "dotseg 0.1" not in line)]))


@pytest.mark.parametrize("name", CASES["results"])
def test_predict_into_released_results_keeps_files_and_rows(cli, name):
    case, directory = CASES["results"][name], Path("results", name)
    previous_files = read_files(directory, "[!.]*")
    cli(*case["command"].split(), *case["inputs"][1:], "--out", directory)
    if name == "format1-nuclei":
        remove_rows_of_release_0_1(directory)
    assert_results_match(directory, Path("expected/results", name))
    first_input_name = Path(case["inputs"][0]).name.partition(".")[0]
    for path, content in previous_files.items():
        if ".dotseg" not in path.parts:
            assert path.exists()
            # Format 1 has no content digests, so any of its files may contain corrections.
            if path.name.startswith(first_input_name) or ("format1" in name and path.name not in SHARED_FILES):
                assert path.read_bytes() == content, path


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_estimate_reproduces_the_released_volumes(cli, name):
    cli("volume", "estimate", f"grids/{name}", "--out", "estimates.csv")
    assert_table_matches("estimates.csv", f"expected/estimates/{name}.csv", get_rounding_tolerance)


@pytest.mark.parametrize("name", CASES["grids"])
def test_grid_reproduces_the_released_files(cli, name):
    def read_grids(directory):
        return {path.name: json.loads(path.read_bytes()) for path in Path(directory).glob("*.grid.json")}

    cli(*CASES["grids"][name].split(), "--out", "output")
    assert read_grids("output") == read_grids(f"grids/{name}") != {}
