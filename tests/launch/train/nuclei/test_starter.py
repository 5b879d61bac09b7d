"""The starter, and fine-tuning."""

import shutil

import numpy as np
import pytest
from PIL import Image

import dotseg
from dotseg.core.nuclei.instances import extract_instances
from dotseg.core.nuclei.outlines import resize_image
from dotseg.datamodules.nuclei.synthetic import generate_tissue, write_tissue
from dotseg.launch.config.base import load_config
from dotseg.launch.config.nuclei import StudyConfig
from dotseg.launch.runs.stage import Stage
from dotseg.launch.runs.stored_model import STARTER_PATH
from dotseg.postprocess.nuclei.metrics.matching import compute_mask_scores
from dotseg.postprocess.nuclei.metrics.overlap import compute_mask_overlaps
from dotseg.postprocess.nuclei.out_of_distribution import ReferenceStatistics

SHORT_SCHEDULE = {
    "dense": {"steps": 4},
    "tracer": {"steps": 2},
    "tracking": {"mode": "disabled"},
    "hardware": {"accelerator": "cpu"},
}


def read_result(run, stage="detector"):
    return Stage(run / stage).record["result"]


@pytest.mark.parametrize("scale", [0.6, 1, 2.2, 5])
@pytest.mark.parametrize("fluorescent", [False, True])
def test_starter_segments_nuclei_at_any_scale(scale, fluorescent):
    image, labels = generate_tissue((240, 240), np.random.default_rng(0))
    image = resize_image(image, scale)
    labels = np.asarray(Image.fromarray(labels).resize(image.shape[1::-1], Image.Resampling.NEAREST))
    prediction = dotseg.load("starter").predict(255 - image[..., 0] if fluorescent else image)
    overlaps = compute_mask_overlaps(labels.astype(np.int32), extract_instances(prediction.labels))
    assert compute_mask_scores(overlaps)["pq"] > 0.6


def test_starter_is_small_and_disabled_in_experiments():
    assert STARTER_PATH.stat().st_size < 10_000_000
    assert StudyConfig().starter is False
    with pytest.raises(dotseg.DotsegError, match="starter"):
        load_config(StudyConfig, starter=True)


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fine_tuned")
    write_tissue(directory, 5, (160, 160), seed=1)
    inputs = directory / "images", directory / "clicks"
    dotseg.train("nuclei", *inputs, out=directory / "run", select_model=False, **SHORT_SCHEDULE)
    return directory


def test_fine_tuned_starter_has_high_f1_and_keeps_estimating_the_scale(fine_tuned):
    assert read_result(fine_tuned / "run")["started_from"] == "the starter"
    assert read_result(fine_tuned / "run", "validation")["scores"]["f1"] > 0.85
    assert read_result(fine_tuned / "run", "validation")["comparison"]["validation"]["starting_f1"] > 0.85
    assert dotseg.load(fine_tuned / "run").estimates_scale
    image, labels = generate_tissue((200, 200), np.random.default_rng(9))
    (row,) = dotseg.load(fine_tuned / "run").predict(image).summary
    assert row["count"] == pytest.approx(labels.max(), rel=0.15)
    assert row["flags"] == ""


def test_fine_tuning_in_same_run_adds_classes_and_keeps_validation_set(fine_tuned, tmp_path, skip_exports):
    shutil.copytree(fine_tuned, tmp_path, dirs_exist_ok=True)
    run = tmp_path / "run"
    validation_names = set(read_result(fine_tuned / "run", "validation")["scores"]["per_image"])
    for path in tmp_path.glob("clicks/*.csv"):
        rows = path.read_text().splitlines()[1:]
        path.write_text("\n".join(["x,y,class", *(f"{row},{'ab'[n % 2]}" for n, row in enumerate(rows))]))

    def fine_tune(start, out, **settings):
        with skip_exports():
            inputs = tmp_path / "images", tmp_path / "clicks"
            return dotseg.train("nuclei", *inputs, out=out, start=start, **SHORT_SCHEDULE, **settings)

    assert set(fine_tune(run, run, seed=3, validation_share=0.3)["per_image"]) == validation_names
    assert dotseg.load(run).classes == ["a", "b"]
    assert read_result(run)["started_from"] == "an earlier model"
    record = Stage(run / "detector").record
    fine_tune(run, run, seed=3, validation_share=0.3)
    assert Stage(run / "detector").record == record
    with pytest.raises(dotseg.DotsegError, match="only a dense detector"):
        fine_tune(run, tmp_path / "other", detector="mask-rcnn-light")


def assert_same_detections(model_path, expected_model_path):
    image = resize_image(generate_tissue((80, 80), np.random.default_rng(9))[0], 1.7)
    prediction, expected = (dotseg.load(path).predict(image) for path in (model_path, expected_model_path))
    assert expected.labels.any()
    assert np.array_equal(prediction.labels, expected.labels)
    assert np.array_equal(prediction.scores, expected.scores)


def test_harmful_fine_tuning_delivers_the_starting_model(fine_tuned, tmp_path, skip_exports):
    settings = SHORT_SCHEDULE | {"dense": {"steps": 3, "crop_px": 64, "batch_size": 1, "learning_rate": 1}}
    with skip_exports():
        inputs = fine_tuned / "images", fine_tuned / "clicks"
        dotseg.train("nuclei", *inputs, out=tmp_path, start=fine_tuned / "run", **settings)
    comparison = read_result(tmp_path)["comparison"]
    assert comparison["delivered"] == "starting"
    assert comparison["validation"]["fine_tuned_f1"] < comparison["validation"]["starting_f1"]
    assert_same_detections(tmp_path, fine_tuned / "run")


def test_scattered_clicks_deliver_the_starter_without_training(tmp_path, skip_exports):
    write_tissue(tmp_path, 1, (320, 320), seed=0)
    path = tmp_path / "clicks/tissue_0_0.csv"
    path.write_text("\n".join(["x,y,class", *(f"{row},tumour" for row in path.read_text().splitlines()[1:4])]))
    with skip_exports():
        dotseg.train("nuclei", tmp_path / "images", tmp_path / "clicks", out=tmp_path / "run", **SHORT_SCHEDULE)
    assert read_result(tmp_path / "run")["steps"] == 0
    assert dotseg.load(tmp_path / "run").classes == ["tumour"]
    assert_same_detections(tmp_path / "run", "starter")


def test_low_recall_and_unfamiliar_stain_are_flagged(fine_tuned, monkeypatch):
    model = dotseg.load(fine_tuned / "run")
    image, _ = generate_tissue((260, 260), np.random.default_rng(9))
    assert "stain is unlike" in model.predict(image[..., ::-1]).flags
    detect = model.detector.detect
    monkeypatch.setattr(model.detector, "detect", lambda *args: detect(*args)[::3])
    assert "nuclei look missed" in model.predict(image).flags
    model.reference_statistics = ReferenceStatistics()  # the default, as in run format 1
    assert model.predict(image).flags == ""


def test_starter_command_builds_loadable_model(cli, tissue, tmp_path, write_config, monkeypatch):
    from dotseg.launch.experiments.starter import training

    for name in ("brca_m2c", "tnbc", "dsb2018", "nuinsseg", "bsst265"):
        shutil.copytree(tissue, tmp_path / name / "train")
    monkeypatch.setattr("dotseg.launch.train.nuclei.stages.quantisation._CALIBRATION_CROP_COUNT", 2)
    settings = training.ResolvedDenseSettings
    monkeypatch.setattr(training, "ResolvedDenseSettings", lambda **given: settings(**given, pretrained=False))
    config = write_config({"tracer_steps": 2, "detector_steps": 2, "tracking": {"mode": "disabled"}})
    cli("starter", "--data", tmp_path, "--out", tmp_path / "out", "--config", config)
    model = dotseg.load(tmp_path / "out/starter.dotseg")
    assert (model.classes, model.estimates_scale) == (["nucleus"], True)
    assert model.predict(tissue / "images/tissue_0_0.png").labels.shape == (96, 112)
