"""`nuclei audit --truth`, and how an audit follows its results when they change."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import shapely
import tifffile

import dotseg
from dotseg.core.errors import DotsegError
from dotseg.core.files import write_json
from dotseg.datamodules.nuclei.directory import match_images_with_clicks
from dotseg.launch.commands.nuclei.audit.drawing import AuditOptions, open_sample, read_auditable_results
from dotseg.launch.commands.nuclei.audit.simulation import answer_tiles, read_truth
from dotseg.launch.runs.audits import compute_audit, read_audit, update_audit_table

from .. import stubs
from ..audit_inputs import PREDICT, TISSUE_WIDTH_PX, count_classes, write_slide

AUDIT = ("nuclei", "audit", "out", "--truth", "clicks")
OUT = Path("out")
TABLE_PATH = OUT / "audit.csv"


@pytest.fixture
def slides(cli, stub_project):
    classes = {name: write_slide(name, seed) for seed, name in enumerate("ab")}
    cli(*PREDICT)
    return classes


def read_counts(image="", region="", column="count"):
    rows = stubs.read_rows(TABLE_PATH)
    return {row["class"]: int(row[column]) for row in rows if (row["image"], row["region"]) == (image, region)}


def open_annotator_sample(**options):
    return open_sample(read_auditable_results(OUT), AuditOptions(**options), is_simulated=False)


def finish_tiles(sample, positions):
    """Answer as a faultless annotator, and return the estimates."""
    results = {result.record.name: result for result in read_auditable_results(OUT)}
    clicks = read_truth(list(results.values()), Path("clicks"))
    for image, tile_index in map(sample.get_tile, positions):
        name = image.record.name
        answer = answer_tiles(results[name], image.frame, [tile_index], clicks[name], sample.settings.classes)
        image.save_answers(image.answers | answer)
    return compute_audit(sample)


def read_stored_audit():
    return read_audit(OUT, [result.record for result in read_auditable_results(OUT)])


def list_tiles(sample, count):
    return [(image.record.name, image.frame.get_box(index)) for image, index in map(sample.get_tile, range(count))]


def test_simulated_audit_corrects_the_model_and_ends_at_the_true_counts(cli, slides):
    expected = count_classes(*slides.values())
    rows = dotseg.audit("out", truth="clicks", tiles=20)
    for row, (name, count) in zip(rows, expected.items(), strict=False):
        assert (row["image"], row["class"], row["tiles"], row["status"]) == ("", name, 20, "simulated")
        assert row["count_low"] < count < row["count_high"] < row["count_low"] + 80
        assert row["per_mm2_high"] * row["area_mm2"] == pytest.approx(row["count_high"], abs=0.5)
    assert rows[1]["percent_low"] < 100 * expected["stroma"] / expected["all"] < rows[1]["percent_high"]
    first_table = TABLE_PATH.read_bytes()

    cli(*AUDIT, "--tiles", 1000)
    for column in ("count", "count_low", "count_high"):
        assert read_counts(column=column) == expected
        assert read_counts("b.tif", column=column) == count_classes(slides["b"])
    trained = {
        image.name: image.annotations for image in match_images_with_clicks(Path("slides"), OUT / "audit/clicks")
    }
    assert sum(len(annotations.classes) for annotations in trained.values()) == expected["all"]

    cli(*AUDIT, "--tiles", 20)
    assert TABLE_PATH.read_bytes() == first_table
    cli(*AUDIT, "--seed", 1)
    assert TABLE_PATH.read_bytes() != first_table
    assert "drawn before with the seeds 0" in read_stored_audit().describe_method()
    assert not (OUT / "replaced").exists()


def test_overlapping_regions_are_estimated_separately_and_counted_once(cli, stub_project):
    classes = write_slide("a", 0)
    shapes = {"left": shapely.box(0, 0, 200, 256), "ring": shapely.Point(210, 128).buffer(95.3)}
    shapes["ring"] -= shapely.box(230, 100, 270, 150)
    features = [stubs.create_feature(shape, name=name) for name, shape in shapes.items()]
    write_json(Path("regions/a.geojson"), {"type": "FeatureCollection", "features": features})
    cli(*PREDICT, "--regions", "regions")
    cli(*AUDIT, "--tiles", 1000)
    shapes[""] = shapely.union_all(list(shapes.values()))
    areas_mm2 = {row["region"]: float(row["area_mm2"]) for row in stubs.read_rows(TABLE_PATH)}
    for name, shape in shapes.items():
        inside = {(x, y): value for (x, y), value in classes.items() if shapely.intersects_xy(shape, x + 0.5, y + 0.5)}
        assert read_counts("a.tif", name) == count_classes(inside)
        assert areas_mm2[name] == pytest.approx(shape.area * 0.25e-6, rel=1e-3)


def test_annotator_cannot_choose_among_samples_or_tiles(cli, slides):
    sample = open_annotator_sample(seed=3)
    assert max(box[0] for _, box in list_tiles(sample, len(sample.order))) < TISSUE_WIDTH_PX + 8
    with pytest.raises(DotsegError, match="drawn with --seed 3"):
        open_annotator_sample(seed=4)
    audit = finish_tiles(sample, [0, 1, 2, 4, 5])
    assert audit.tile_count == 3
    assert audit.estimate_count([("a", None)], ["tumour"]).low is None
    assert list_tiles(open_annotator_sample(), 10) == list_tiles(sample, 10)
    assert "an annotator's tiles" in cli(*AUDIT, status=1).err
    with pytest.raises(DotsegError, match="corrected with the classes tumour, stroma"):
        open_annotator_sample(classes=["tumour", "lymphocyte"])


def test_audit_outlives_corrections_and_new_images_but_not_its_model(cli, slides):
    sample = open_annotator_sample()
    update_audit_table(OUT, finish_tiles(sample, range(12)))
    table = TABLE_PATH.read_bytes()
    with stubs.edit_features(OUT / "a.geojson") as features:
        del features[:100]
    write_slide("c", 2)
    cli(*PREDICT)
    assert TABLE_PATH.read_bytes() == table
    assert read_stored_audit().estimate_count([("a", None), ("c", None)], ["tumour"]) is None

    extended = open_annotator_sample()
    assert [tile for tile in list_tiles(extended, 30) if tile[0] != "c"][:12] == list_tiles(sample, 12)
    assert sum(map(extended.is_finished, range(30))) == 12

    cli("nuclei", "predict", "other_model", "slides", "--out", "out", "--overwrite")
    assert not TABLE_PATH.exists()
    assert [path.read_bytes() for path in OUT.glob("replaced/*/audit.csv")] == [table]
    later = open_annotator_sample()
    assert later.settings.classes == ["cell"]
    assert not any(image.answers for image in later.images)
    assert len(set(list_tiles(later, 12)) & set(list_tiles(extended, 12))) < 8


def test_dab_threshold_gives_positive_and_negative_classes(cli, stub_project):
    write_slide("a", 0)
    cli("nuclei", "predict", "other_model", "slides", "--out", "out", "--dab-threshold", 0.01)
    sample = open_annotator_sample()
    assert sample.settings.classes == ["positive", "negative"]
    positive_count = int(stubs.read_column(OUT / "summary.csv", "dab_positive")[0])
    assert (sample.images[0].frame.class_indices == 0).sum() == positive_count > 0


def test_blank_image_and_a_model_that_finds_nothing(cli, stub_project):
    classes = write_slide("a", 0)
    tifffile.imwrite("slides/blank.tif", np.full((64, 64, 3), 245, np.uint8))
    Path("clicks/blank.csv").write_text("x,y,class\n")
    with mock.patch.object(stubs.ThresholdDetector, "detect", return_value=[]):
        cli(*PREDICT)
    cli(*AUDIT, "--tiles", 1000)
    assert read_counts() == count_classes(classes)
    assert read_counts("blank.tif") == count_classes()


def test_unusable_inputs_are_named(cli, slides):
    assert "--tiles is 0" in cli(*AUDIT, "--tiles", 0, status=1).err
    assert "holds no results" in cli("nuclei", "audit", "slides", status=1).err
    cli(*AUDIT, "--tiles", 5)
    shutil.copytree(OUT / "audit/clicks", "partial")
    assert "only parts of its image" in cli("nuclei", "audit", "out", "--truth", "partial", status=1).err
    Path("clicks/b.csv").unlink()
    assert "no clicks for b.tif" in cli(*AUDIT, status=1).err
    settings_path = OUT / "audit/audit.json"
    write_json(settings_path, json.loads(settings_path.read_bytes()) | {"format": 2})
    with pytest.raises(DotsegError, match="newer dotseg"):
        open_annotator_sample()
