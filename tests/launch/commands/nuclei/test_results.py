"""Repeating `nuclei predict` into one directory: provenance, failures, interruptions and the user's files."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import shapely

from dotseg.core.files import write_json
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.datamodules.nuclei.images.files import find_images
from dotseg.postprocess.nuclei.formats.coco import read_coco

from .. import stubs
from ..stubs import read_column, read_rows, read_visible_files

SUMMARY_PATH = Path("out/summary.csv")


@pytest.fixture
def predict(cli, stub_project):
    """Writes images/a.png to c.png with 1 to 3 nuclei. The returned command gives its standard error."""
    for count, name in enumerate("abc", 1):
        stubs.write_image(Path(f"images/{name}.png"), count)

    def run_predict(*options, inputs=("images",), model="model", status=0):
        stubs.predicted_counts.clear()
        return cli("nuclei", "predict", model, *inputs, "--out", "out", *options, status=status).err

    return run_predict


def read_counts():
    """Return the cell of the first class in each image's last region."""
    return {row["image"]: row["count"] for row in read_rows(SUMMARY_PATH) if row["class"] != "stroma"}


def write_regions(name, *right_edges):
    boxes = [shapely.box(0, 0, right, 48) for right in right_edges]
    features = [stubs.create_feature(box, name=f"zone {index}") for index, box in enumerate(boxes)]
    write_json(Path(f"regions/{name}.geojson"), features)


def downgrade_records():
    """Rewrite the records as release 0.2 wrote them."""
    shutil.rmtree("out/.dotseg/attachments")
    for path in Path("out/.dotseg").glob("*.json"):
        record = json.loads(path.read_text())
        maker = compute_fingerprint(record["model_fingerprint"], record["input_fingerprint"])
        files = {file: [digest] for file, digest in record["files"].items() if not file.startswith(".")}
        write_json(path, {"name": record["name"], "maker": maker, "files": files, "rows": record["rows"], "format": 1})


def test_repeat_predicts_only_new_changed_and_incomplete_inputs(predict):
    predict()
    stubs.write_image(Path("images/b.png"), 5)
    stubs.write_image(Path("images/d.png"), 4)
    Path("out/c.csv").unlink()
    predict()
    assert sorted(stubs.predicted_counts) == [3, 4, 5]
    assert read_counts() == {"a.png": "1", "b.png": "5", "c.png": "3", "d.png": "4"}
    assert [len(image.instances) for image in read_coco(Path("out/coco.json")).values()] == [1, 5, 3, 4]
    assert not Path("out/replaced").exists()
    predict("--rois", inputs=["images/a.png"])
    assert Path("out/rois/a.zip").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--um-per-px", 0.5], "made with --regions, not without --regions"),
        (["--regions", "regions"], "made with --um-per-px 0.5, not without --um-per-px"),
        (["--regions", "regions", "--um-per-px", 0.25], "with --um-per-px 0.5, not with --um-per-px 0.25"),
        (["--regions", "regions", "--um-per-px", 0.5, "--dab-threshold", 0.2], "without --dab-threshold"),
        (["--regions", "regions", "--um-per-px", 0.5, "--channel", 1], "without --channel"),
    ],
)
def test_other_options_stop_until_overwrite(predict, options, cause):
    write_regions("c", 20, 90)
    predict("--regions", "regions", "--um-per-px", 0.5)
    files = read_visible_files(Path("out"))
    assert cause in predict(*options, status=1)
    assert read_visible_files(Path("out")) == files
    predict(*options, "--overwrite", inputs=["images/c.png"])
    assert read_visible_files(Path("out"))["c.csv"] != files["c.csv"]


def test_regions_and_precision_are_compared_by_value(predict, monkeypatch):
    write_regions("c", 20)
    predict("--regions", "regions")
    predict("--regions", Path("regions").rename("moved"))
    assert not stubs.predicted_counts
    write_regions("c", 30)
    assert "other --regions" in predict("--regions", "regions", status=1)
    monkeypatch.setenv("DOTSEG_PRECISION", "float32")
    assert "DOTSEG_PRECISION" in predict("--regions", "moved", status=1)


def test_other_model_stops_and_is_named_after_overwrite(predict):
    predict(inputs=["images/a.png"])
    assert "not from this model but from model" in predict(inputs=["images/b.png"], model="other_model", status=1)
    assert "several models" in predict("--overwrite", inputs=["images/b.png"], model="other_model")
    assert [name.split()[0] for name in read_column(SUMMARY_PATH, "model")] == ["model", "model", "other_model"]
    assert "Model other_model" in Path("out/report.html").read_text()
    assert [image.instances[0].category for image in read_coco(Path("out/coco.json")).values()] == ["tumour", "cell"]


def test_different_input_with_the_same_name_stops(predict):
    predict()
    stubs.write_image(Path("day2/a.png"), 6)
    assert "another input with the same name" in predict(inputs=["day2"], status=1)


def test_failed_inputs_have_rows_without_directory_names(predict):
    directory = Path("images").rename("Jane Doe").absolute()
    predict(inputs=[directory])
    (directory / "b.png").write_text("truncated")
    (directory / "link.png").symlink_to("missing.png")
    assert "2 of 4 inputs failed" in predict(inputs=[directory], status=1)
    assert read_counts() == {"a.png": "1", "b.png": "", "c.png": "3", "link.png": ""}
    assert read_column(SUMMARY_PATH, "status").count("failed") == 2
    assert list(read_coco(Path("out/coco.json"))) == ["a", "c"]
    assert not Path("out/b.tif").exists()
    assert Path("out/replaced/1/b.tif").exists()
    report = Path("out/report.html").read_text()
    assert "link.png" in report
    assert "None is flagged" not in report
    for text in (report, SUMMARY_PATH.read_text()):
        assert "Jane" not in text
        assert directory.parent.name not in text

    stubs.write_image(directory / "b.png", 4)
    (directory / "link.png").unlink()
    predict(inputs=[directory])
    assert read_counts() == {"a.png": "1", "b.png": "4", "c.png": "3"}


def test_any_exception_fails_only_its_input(predict, monkeypatch):
    detect = stubs.ThresholdDetector.detect

    def detect_or_raise(self, image, zoom):
        if len(nuclei := detect(self, image, zoom)) == 2:
            raise RuntimeError("CUDA out of memory")
        return nuclei

    monkeypatch.setattr(stubs.ThresholdDetector, "detect", detect_or_raise)
    assert "b.png: RuntimeError: CUDA out of memory" in predict(status=1)
    assert read_counts() == {"a.png": "1", "b.png": "", "c.png": "3"}
    assert not stubs.list_temporary_files(Path("out"))


def test_invalid_region_file_fails_only_its_image(predict):
    write_regions("a", 90)
    Path("regions/b.geojson").write_text("{")
    predict("--regions", "regions", status=1)
    assert read_counts() == {"a.png": "1", "b.png": ""}


def test_sigterm_leaves_true_tables_and_the_repeat_does_the_rest(predict, monkeypatch):
    predict("--um-per-px", 0.5)
    detect = stubs.ThresholdDetector.detect

    def detect_or_terminate(self, image, zoom):
        if stubs.predicted_counts:
            assert not SUMMARY_PATH.exists()
            assert callable(signal.getsignal(signal.SIGTERM))
            signal.raise_signal(signal.SIGTERM)
        return detect(self, image, zoom)

    with monkeypatch.context() as patch:
        patch.setattr("dotseg.inference.workers.get_thread_count", lambda: 1)
        patch.setattr(stubs.ThresholdDetector, "detect", detect_or_terminate)
        predict("--um-per-px", 0.25, "--overwrite", status=143)
    areas_mm2 = list(map(float, read_column(SUMMARY_PATH, "area_mm2")[::2]))
    assert [read_column(Path(f"out/{name}.csv"), "area_um2")[0] for name in "abc"] == ["4.0", "16.0", "16.0"]
    assert areas_mm2[0] < areas_mm2[1] / 2
    assert not stubs.list_temporary_files(Path("out"))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    predict("--um-per-px", 0.25, "--overwrite")
    assert sorted(stubs.predicted_counts) == [2, 3]


def test_changed_files_are_set_aside_and_named(predict):
    predict()
    for number in (1, 2):
        SUMMARY_PATH.write_text(f"notes {number}")
        assert f"out/replaced/{number}/summary.csv" in predict()
    with stubs.edit_features(Path("out/c.geojson")) as features:
        features.pop()
    correction = Path("out/c.geojson").read_bytes()
    assert "out/replaced/1/c.geojson" in predict("--overwrite")
    assert read_visible_files(Path("out/replaced")) == {
        "1/summary.csv": b"notes 1",
        "2/summary.csv": b"notes 2",
        "1/c.geojson": correction,
    }
    assert read_counts()["c.png"] == "3"


def test_unrecorded_files_stop_until_overwrite_and_inputs_are_never_replaced(predict):
    write_json(Path("out/a.tif"), "mine")
    assert "a.tif: not from this model" in predict(status=1)
    predict("--overwrite")
    assert json.loads(Path("out/replaced/1/a.tif").read_text()) == "mine"
    assert "replaced/1/a" not in find_images([Path("out")])
    assert "would replace its own input" in predict("--overwrite", inputs=["out/a.tif"], status=1)


def test_exclusion_is_remembered_and_reversible(cli, predict):
    predict("--exclude", "b.png")
    assert sorted(stubs.predicted_counts) == [1, 3]
    cli("nuclei", "measure", "out", "--exclude", "c")
    predict()
    assert read_counts() == {"a.png": "1"}
    assert list(read_coco(Path("out/coco.json"))) == ["a"]
    assert "2 images left out with --exclude" in Path("out/report.html").read_text()
    assert "no input of that name" in predict("--exclude", "typo", status=1)
    predict("--include", "b", "--include", "c.png")
    assert stubs.predicted_counts == [2]
    assert len(read_counts()) == 3


def test_report_counts_a_nucleus_in_overlapping_regions_once(predict):
    write_regions("c", 30, 90)
    predict("--regions", "regions")
    assert read_column(SUMMARY_PATH, "count") == ["2", "0", "3", "0"]
    assert " 3 were counted, from 2 to 3" in Path("out/report.html").read_text()


def test_default_pixel_size_leaves_stated_sizes_in_force(predict):
    stubs.write_image(Path("images/sized.tif"), 4, um_per_px=0.25)
    error = predict("--um-per-px", 0.5, status=1)
    assert "--um-per-px 0.5 would override the pixel size of images/sized.tif" in error
    assert "--default-um-per-px 0.5" in error
    assert "--default-um-per-px" in predict()
    assert "--default-um-per-px" in Path("out/report.html").read_text()
    predict("--default-um-per-px", 0.5, "--overwrite")
    assert sorted(stubs.predicted_counts) == [1, 2, 3]
    assert [read_column(Path(f"out/{name}.csv"), "area_um2")[0] for name in ("a", "sized")] == ["16.0", "4.0"]


def test_release_0_2_results_keep_their_rows_options_and_corrections(predict):
    write_regions("b", 90)
    write_regions("c", 20, 90)
    predict("--regions", "regions", "--um-per-px", 0.5)
    with stubs.edit_features(Path("out/c.geojson")) as features:
        features.pop()
    downgrade_records()
    assert "was made with --regions" in predict("--um-per-px", 0.5, status=1)
    assert "was made with --um-per-px" in predict("--regions", "regions", status=1)
    assert "not from this model" in predict("--regions", "regions", "--um-per-px", 0.5, model="other_model", status=1)
    predict("--regions", "regions/c.geojson", "--um-per-px", 0.5, inputs=["images/c.png"])
    assert read_counts() == {"b.png": "2", "c.png": "2"}
    assert read_column(SUMMARY_PATH, "status") == ["predicted"] * 2 + ["corrected"] * 4
    assert [len(image.instances) for image in read_coco(Path("out/coco.json")).values()] == [2, 2]


def test_newer_records_and_other_commands_directories_are_refused(cli, predict):
    predict()
    stubs.write_scan(Path("scans/a.nii.gz"), 3)
    error = cli("volume", "predict", "model", "scans", "--out", "out", "--overwrite", status=1).err
    assert "holds the output of `dotseg nuclei predict`" in error
    write_json(Path("out/.dotseg/future.json"), {"format": 3})
    assert "newer dotseg" in predict(status=1)


def test_unusual_names_and_subdirectories_are_predicted(predict):
    names = [os.fsdecode(b"pr\xe4parat"), "x" * 244, "y" * 251, "day2/a", "=a"]
    for name in names:
        stubs.write_image(Path(f"unusual/{name}.png"), 2)
    predict(inputs=["unusual"])
    assert list(read_counts().values()) == ["2"] * 5
    assert len(read_coco(Path("out/coco.json"))) == 5
    assert Path("out/day2/a.geojson").exists()


def test_plot_keeps_the_file_that_it_replaces(cli, tissue, tmp_path):
    command = ("nuclei", "evaluate", tissue / "labels", tissue / "labels", "--plot", tmp_path / "curves.png")
    (tmp_path / "curves.png").write_bytes(b"a photograph")
    assert "is not an earlier plot" in cli(*command, status=1).err
    (tmp_path / "curves.png").write_bytes(b"the user's Matplotlib figure")
    cli(*command)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "replaced/1/curves.png").read_bytes() == b"the user's Matplotlib figure"


def test_export_keeps_the_file_that_it_replaces(cli, tmp_path):
    (tmp_path / "model.dotseg").write_text("mine")
    assert "--overwrite" in cli("export", "starter", "--out", tmp_path / "model.dotseg", status=1).err
    cli("export", "starter", "--out", tmp_path / "model.dotseg", "--overwrite")
    assert (tmp_path / "model.dotseg").read_bytes().startswith(b"PK")
    assert (tmp_path / "replaced/1/model.dotseg").read_text() == "mine"
