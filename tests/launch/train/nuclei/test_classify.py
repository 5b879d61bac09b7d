"""Classes from a few labelled nuclei, on generated tissue in which a few nuclei are brown."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch

import dotseg
from dotseg.core.hardware import Hardware
from dotseg.core.nuclei.instances import compute_centroids, extract_instances
from dotseg.core.nuclei.outlines import sample_nearest_pixels
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.inference.nuclei.detectors import load_feature_extractor
from dotseg.launch.runs.stored_model import open_model
from dotseg.lightning_modules.nuclei import frozen_encoder
from dotseg.lightning_modules.nuclei.int8 import Int8Detector

CLASSES = np.array(["negative", "positive"])


def generate_stained_tissue(seed, shape_hw=(160, 160)):
    """Return an image in which every sixth nucleus is brown, the mask of those, and every nucleus's centre."""
    image, labels = generate_tissue(shape_hw, np.random.default_rng(seed))
    is_positive = labels % 6 == 1
    image[is_positive] = image[is_positive][:, [2, 0, 1]]
    return image, is_positive, compute_centroids(extract_instances(labels)).round()


def generate_labelled_images(seeds, step=1, shape_hw=(160, 160)):
    """Return images, the centre of every `step`-th nucleus in each, and those nuclei's classes."""
    images, masks, points = zip(*(generate_stained_tissue(seed, shape_hw) for seed in seeds), strict=True)
    points = [points_xy[::step] for points_xy in points]
    return (
        images,
        points,
        [CLASSES[sample_nearest_pixels(*pair).astype(int)] for pair in zip(masks, points, strict=True)],
    )


def assert_classes_are_correct(model):
    image, is_positive, centres_xy = generate_stained_tissue(9, (192, 192))
    nuclei = model.predict(image)
    expected = CLASSES[sample_nearest_pixels(is_positive, nuclei.centroids_xy).astype(int)]
    assert len(expected) > 0.8 * len(centres_xy)
    assert np.mean(expected == nuclei.classes) > 0.95
    return nuclei


@pytest.fixture(scope="module", autouse=True)
def skip_report():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dotseg.launch.train.run_directory.write_run_report", lambda *_: None)
        patch.setattr("dotseg.launch.train.nuclei.stages.classifier._SCALE_IMAGE_COUNT", 1)
        yield


@pytest.fixture(scope="module")
def classified_run(build_once):
    def classify(out):
        images, points, classes = generate_labelled_images(range(3), step=2)
        verdicts = dotseg.classify("starter", images, points, classes=classes, out=out)
        assert {name: verdict.label for name, verdict in verdicts.items()} == dict.fromkeys(CLASSES, "too few to tell")

    return build_once("classified_run", classify)


@pytest.fixture
def slide(tmp_path, monkeypatch):
    """A working directory with a pyramidal slide in images/, and labels/ for two distant parts of it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dotseg.launch.train.nuclei.classify._SLIDE_MARGIN_PX", 16)
    monkeypatch.setattr("dotseg.datamodules.nuclei.images.tiffs.SMALL_PIXELS", 100_000)
    monkeypatch.setattr("dotseg.datamodules.nuclei.annotated_image.MAX_PIXELS", 100_000)
    pixels, lines = np.full((256, 1280, 3), 245, np.uint8), ["x,y,class"]
    for seed, left in enumerate((0, 1100)):
        pixels[:160, left : left + 160], is_positive, centres_xy = generate_stained_tissue(seed)
        lines += [f"{x + left},{y},{CLASSES[int(is_positive[y, x])]}" for x, y in centres_xy.astype(int)]
    for name in ("images", "labels"):
        Path(name).mkdir()
    Path("labels/slide.csv").write_text("\n".join(lines))
    with tifffile.TiffWriter("images/slide.tif") as writer:
        writer.write(pixels, tile=(128, 128), subifds=1)
        writer.write(pixels[::4, ::4], tile=(128, 128), subfiletype=1)


def test_rare_class_is_learnt_from_sparse_labels_in_int8(classified_run):
    model = dotseg.load(classified_run)
    assert isinstance(model.detector.extractor.detector, Int8Detector)
    nuclei = assert_classes_are_correct(model)
    probabilities = nuclei.table["probability_positive"]
    np.testing.assert_allclose(probabilities + nuclei.table["probability_negative"], 1, atol=1e-3)
    is_positive = nuclei.table["class"] == "positive"
    assert probabilities[is_positive].min() > probabilities[~is_positive].max()
    assert [row["verdict"] for row in nuclei.summary] == ["too few to tell"] * 2
    assert len(model.predict(np.full((64, 64, 3), 240, np.uint8)).table["probability_positive"]) == 0


def test_float32_features_match_int8(classified_run, monkeypatch):
    image = generate_stained_tissue(9, (96, 96))[0]
    features = []
    for precision in ("", "float32"):
        monkeypatch.setenv("DOTSEG_PRECISION", precision)
        extractor = load_feature_extractor(classified_run / "classifier", Hardware(accelerator="cpu"))
        detections, nucleus_features = extractor.extract_features(image, 1)
        features.append(nucleus_features.values[[nucleus.score > 0.5 for nucleus in detections]].mean(0))
    assert 0.99 < np.corrcoef(features)[0, 1] < 1


def test_model_file_has_a_new_format_and_refuses_a_local_encoder(cli, classified_run, tmp_path):
    cli("export", classified_run, "--out", tmp_path / "model.dotseg")
    model = dotseg.load(tmp_path / "model.dotseg")
    assert_classes_are_correct(model)
    assert model.count_errors["positive"].verdict == dotseg.load(classified_run).count_errors["positive"].verdict
    with zipfile.ZipFile(tmp_path / "model.dotseg") as source, zipfile.ZipFile(tmp_path / "bad.dotseg", "w") as target:
        assert json.loads(source.read("dotseg.json"))["format"] == 2
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'"encoder": null', b'"encoder": "local-dir:weights"'))
    with pytest.raises(dotseg.DotsegError, match="'local-dir:weights', which a model file may not hold"):
        dotseg.load(tmp_path / "bad.dotseg")


def test_labels_on_a_slide_need_no_regions_and_new_labels_refit(cli, classified_run, slide):
    command = "nuclei", "classify", classified_run, "images", "labels", "--out", "run"
    assert "positive: too few to tell" in cli(*command).out
    assert_classes_are_correct(dotseg.load("run"))
    labels = Path("labels/slide.csv")
    labels.write_text(labels.read_text().replace("positive", "brown") + "\n" + "\n".join(
        f"{x},200,glass" for x in range(10, 150, 10)
    ))  # fmt: skip
    assert "glass: not fit" in cli(*command).out  # the detector finds nothing at its labels
    assert dotseg.load("run").classes == ["brown", "glass", "negative"]
    assert dotseg.load("run/replaced/classifier-1").classes == list(CLASSES)


def test_classify_refuses_one_class_and_the_models_directory(cli, classified_run, slide):
    shutil.copytree(classified_run, "run")
    assert "choose a new --out" in cli("nuclei", "classify", "run", "images", "labels", "--out", "run", status=1).err
    Path("labels/slide.csv").write_text("x,y\n20,20\n40,40")
    assert "two classes" in cli("nuclei", "classify", "run", "images", "labels", "--out", "new", status=1).err


def test_complete_clicks_hold_out_images_that_are_not_fitted_to(classified_run, tmp_path):
    images, points, classes = generate_labelled_images(range(6), shape_hw=(96, 96))
    settings = {"validation_share": 0.3, "tracking": {"mode": "disabled"}}
    dotseg.classify(classified_run, images, points, classes=classes, out=tmp_path, complete=True, **settings)
    model = open_model(tmp_path, "nuclei")
    held_out, fitted = (
        sum(clicked for rows in result["counts"].values() for clicked, _, _ in rows)
        for result in (model.validation_result, model.result["cross_validation"])
    )
    assert 0 < held_out == sum(map(len, points)) - fitted


def test_train_fits_the_classifier_as_a_stage_after_from(classified_run, tmp_path):
    images, points, classes = generate_labelled_images((4, 5))
    with pytest.MonkeyPatch.context() as patch:
        for module in ("planning", "stages.detector"):
            patch.setattr(f"dotseg.launch.train.nuclei.{module}.should_skip_fine_tuning", lambda *_: True)
        settings = {"check_clicks": False, "validation_share": 0}
        dotseg.train("nuclei", images, points, classes=classes, out=tmp_path / "run", start=classified_run, **settings)
    assert open_model(tmp_path / "run", "nuclei").stage.directory.name == "classifier"
    assert_classes_are_correct(dotseg.load(tmp_path / "run"))


def test_frozen_encoder_returns_each_points_features_in_order(monkeypatch):
    backbone = frozen_encoder._Backbone(lambda images: [torch.max_pool2d(images, 2)], (0, 0, 0), (1, 1, 1))
    monkeypatch.setattr(frozen_encoder, "_load_timm_model", lambda *_: backbone)
    monkeypatch.setattr(frozen_encoder, "_BATCH_SIZE", 2)
    rng = np.random.default_rng(0)
    colours = rng.integers(0, 256, (10, 20, 3), np.uint8)
    cells_xy = rng.integers(0, (20, 10), (50, 2))
    features = frozen_encoder.FrozenEncoder("identity", "cpu")(
        colours.repeat(20, 0).repeat(20, 1), 20.0 * cells_xy + 10
    )
    np.testing.assert_allclose(255 * features, colours[cells_xy[:, 1], cells_xy[:, 0]], atol=1e-3)
