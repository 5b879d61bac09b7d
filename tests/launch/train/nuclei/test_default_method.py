"""The default labeller and detector, fine-tuned from the starter on partial and imperfect annotations."""

import csv
import json

import cv2
import numpy as np
import pytest
import roifile
import shapely
import tifffile
from PIL import Image

import dotseg
from dotseg.core.files import write_csv, write_json
from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import build_label_image, extract_instances
from dotseg.core.nuclei.outlines import resize_image
from dotseg.datamodules.nuclei.clicks.table import write_clicks
from dotseg.datamodules.nuclei.simulate import ClickSimulation, simulate_clicks
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.inference.nuclei.predictor import ImagePredictor, PredictionOptions
from dotseg.launch.cli import main
from dotseg.launch.runs.loading import load_nuclei_model
from dotseg.launch.runs.stage import Stage
from dotseg.lightning_modules.nuclei.int8 import Int8Detector
from dotseg.postprocess.nuclei import peaks
from dotseg.postprocess.nuclei.formats.coco import read_coco
from dotseg.postprocess.nuclei.metrics.matching import compute_mask_scores
from dotseg.postprocess.nuclei.metrics.overlap import compute_mask_overlaps

SHAPE = (128, 256)
CLICKED_PX = 96  # the width of the annotated region


def compute_pq(true_labels, instances):
    return compute_mask_scores(compute_mask_overlaps(true_labels.astype(int), instances))["pq"]


def generate_two_class_tissue(rng, shape=SHAPE):
    image, labels = generate_tissue(shape, rng)
    brown = (labels > 0) & (labels % 2 == 0)
    image[brown] = image[brown][:, ::-1]
    return image, labels


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two classes, clicked only in the left part of each image, with some nuclei missed."""
    directory = tmp_path_factory.mktemp("annotated")
    rng = np.random.default_rng(0)
    for number in range(10):
        image, labels = generate_two_class_tissue(rng)
        classes = ["Positive" if i % 2 == 0 else "negative" for i in range(1, labels.max() + 1)]
        for name, pixels in (("images", image), ("labels", labels)):
            (directory / name).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(directory / name / f"{number}.png")
        write_csv(directory / f"labels/{number}.csv", ("id", "class"), enumerate(classes, 1))
        points_xy = simulate_clicks(extract_instances(labels), SHAPE, ClickSimulation(style="centred"), rng).points_xy
        clicks = Clicks(points_xy, [name.upper() for name in classes] if number == 0 else classes)
        write_clicks(
            directory / f"clicks/{number}.csv",
            clicks.select_by_mask((points_xy[:, 0] < CLICKED_PX) & (rng.random(len(clicks)) < 0.9)),
        )
        box = [[(0, 0), (CLICKED_PX, 0), (CLICKED_PX, 128), (0, 128), (0, 0)]]
        write_json(directory / f"regions/{number}.geojson", {"type": "Polygon", "coordinates": box})
    return directory


def build_train_command(data, output_directory, config):
    inputs = data / "images", data / "clicks", "--regions", data / "regions"
    return ["nuclei", "train", *inputs, "--out", output_directory, "--config", config]


@pytest.fixture(scope="module")
def run(data, write_config):
    config = write_config(
        starter=True,
        tracer={"steps": 50},
        dense={"pretrained": True, "encoder_stages": None, "width": None, "steps": 60, "learning_rate": 0.02},
        min_score=None,
        um_per_px=0.5,
        validation_share=0.2,
    )
    assert main(list(map(str, build_train_command(data, data / "run", config)))) == 0
    assert main(list(map(str, ["nuclei", "predict", data / "run", data / "images", "--out", data / "out"]))) == 0
    return data / "run"


def test_coco_file_has_outlines_classes_and_ignored_area(run, data):
    for stem, image in read_coco(run / "instances/coco.json").items():
        truth = np.array(Image.open(data / f"labels/{stem}.png"))
        overlaps = compute_mask_overlaps(truth.astype(int), image.instances)
        is_match = overlaps.iou > 0.5
        assert is_match.sum() >= 0.85 * len(image.instances)
        for true, traced in zip(overlaps.true_indices[is_match], overlaps.predicted_indices[is_match], strict=True):
            assert image.instances[traced].category == ("Positive" if true % 2 else "negative")
        assert (image.to_label_image()[:, CLICKED_PX + 30 :] == -1).all()
        assert (image.to_label_image()[32:-32, 32:CLICKED_PX] >= 0).all()  # unclicked edge nuclei are ignored


def test_detector_generalises_outside_annotated_regions(run, data, cli):
    scores = json.loads(cli("nuclei", "evaluate", data / "labels", data / "out", "--json").out)
    assert min(scores["pq"], scores["mpq"]) > 0.65


def test_validation_scores_match_evaluate_command(run, data, cli):
    held_out = Stage(run / "validation").record["result"]["scores"]
    assert (held_out["images"], set(held_out["classes"])) == (2, {"Positive", "negative"})
    assert held_out["f1"] > 0.8
    evaluate = ("nuclei", "evaluate", data / "clicks", data / "out", "--json")
    within = json.loads(cli(*evaluate, "--regions", data / "regions").out)
    assert held_out["per_image"].items() <= within["per_image"].items()
    assert json.loads(cli(*evaluate).out)["precision"] < 0.5
    assert json.loads(cli(*evaluate, "--regions", data / "regions", "--within-px", 0.1).out)["f1"] < 0.2


def test_classes_agree_across_output_formats(run, data):
    rows = list(csv.DictReader((data / "out/3.csv").read_text().splitlines()))
    features = json.loads((data / "out/3.geojson").read_text())["features"]
    labels, classes = (tifffile.imread(data / "out" / name) for name in ("3.tif", "classes/3.tif"))
    names = [category["name"] for category in json.loads((data / "out/coco.json").read_text())["categories"]]
    assert {row["class"] for row in rows} == set(names) == {"Positive", "negative"}
    for row, feature in zip(rows, features, strict=True):
        assert (
            row["class"]
            == feature["properties"]["classification"]["name"]
            == names[classes[labels == int(row["id"])][0] - 1]
        )


def test_ranking_orders_images_by_uncertainty(run, data, cli, tmp_path):
    image = np.array(Image.open(data / "images/0.png"))
    Image.fromarray(cv2.GaussianBlur(image, (0, 0), 4) // 2 + 110).save(tmp_path / "faded.png")
    Image.new("RGB", (5, 3), "white").save(tmp_path / "glass.png")
    cli("nuclei", "predict", run, tmp_path / "faded.png", tmp_path / "glass.png", "--out", tmp_path / "out")
    cli("nuclei", "predict", run, data / "images/0.png", "--out", tmp_path / "out")
    ranking = list(csv.DictReader((tmp_path / "out/ranking.csv").read_text().splitlines()))
    assert [row["image"] for row in ranking] == ["faded.png", "0.png", "glass.png"]
    (tmp_path / "glass.png").rename(tmp_path / "ranking.png")
    assert (
        "rename it" in cli("nuclei", "predict", run, tmp_path / "ranking.png", "--out", tmp_path / "out", status=1).err
    )


@pytest.mark.parametrize("zoom", [1, 0.77])
def test_tiled_prediction_matches_untiled_prediction(run, monkeypatch, zoom):
    model = load_nuclei_model(run)
    tissue, _ = generate_two_class_tissue(np.random.default_rng(1), (300, 500))
    image = resize_image(np.tile(tissue, (1, 6, 1)), 1 / zoom)

    def predict_nuclei(reader, block_px):
        bands = []
        ImagePredictor(model, reader, PredictionOptions(um_per_px=0.5 * zoom)).predict(bands.extend, block_px)
        return [nucleus for band in bands for nucleus in band.nuclei]

    for reader in (model.open_image(image[:, :2600]), model.open_image(image.swapaxes(0, 1)[:2600])):
        tiled = predict_nuclei(reader, block_px=2048)
        with monkeypatch.context() as patch:
            patch.setattr(peaks, "_CORE_PX", 8192)
            untiled = predict_nuclei(reader, block_px=8192)
        assert len(tiled) > 300
        assert compute_pq(build_label_image(untiled, reader.shape_hw), tiled) >= 0.99


def test_other_pixel_size_is_resampled_and_results_keep_input_resolution(run, data, cli, tmp_path):
    image, truth = generate_two_class_tissue(np.random.default_rng(2), (150, 333))
    tifffile.imwrite(
        tmp_path / "fine.tif",
        resize_image(image, 0.5 / 0.263),
        resolution=(1e4 / 0.263,) * 2,
        resolutionunit="centimeter",
    )
    cli("nuclei", "predict", run, tmp_path / "fine.tif", "--out", tmp_path / "out")
    predicted = tifffile.imread(tmp_path / "out/fine.tif")
    enlarged = np.array(Image.fromarray(truth).resize(predicted.shape[::-1], Image.Resampling.NEAREST)).astype(int)
    assert predicted.shape == (285, 633)
    assert compute_pq(enlarged, extract_instances(predicted)) > 0.65
    row = next(csv.DictReader((tmp_path / "out/fine.csv").read_text().splitlines()))
    assert float(row["area_um2"]) == pytest.approx(int(row["area_px"]) * 0.263**2, abs=0.01)
    assert np.array_equal(dotseg.load(run).predict(tifffile.imread(tmp_path / "fine.tif"), 0.263).labels, predicted)
    options = "--um-per-px", 50, "--out", tmp_path / "coarse"
    assert "too coarse" in cli("nuclei", "predict", run, tmp_path / "fine.tif", *options, status=1).err


def test_slide_outputs_have_equal_ids_and_background_is_skipped(run, cli, tmp_path, monkeypatch):
    tissue, truth = generate_two_class_tissue(np.random.default_rng(3), (400, 400))
    slide = np.full((5000, 5200, 3), 240, np.uint8)
    slide[4000:4400, 4000:4400] = tissue  # over the corner of four blocks
    tifffile.imwrite(tmp_path / "slide.tif", slide, tile=(256, 256), compression="zlib", compressionargs={"level": 1})
    tile_areas = []
    predict_tile = Int8Detector.predict_tile

    def record_tile(detector, tile):
        tile_areas.append(tile[..., 0].size)
        return predict_tile(detector, tile)

    monkeypatch.setattr(Int8Detector, "predict_tile", record_tile)
    cli("nuclei", "predict", run, tmp_path / "slide.tif", "--rois", "--out", tmp_path / "out")
    assert 0 < sum(tile_areas) < 5000 * 5200 / 3

    with tifffile.TiffFile(tmp_path / "out/slide.tif") as file:
        assert file.pages[0].is_tiled
        labels = file.asarray()[3900:4500, 3900:4500]
    assert compute_pq(np.pad(truth, 100), extract_instances(labels)) > 0.65
    rows = list(csv.DictReader((tmp_path / "out/slide.csv").read_text().splitlines()))
    features = json.loads((tmp_path / "out/slide.geojson").read_text())["features"]
    rois = roifile.roiread(tmp_path / "out/rois/slide.zip")
    for row, feature, roi in zip(rows, features, rois, strict=True):
        y, x = np.nonzero(labels == int(row["id"]))
        assert row["id"] == feature["properties"]["name"] == roi.name
        assert (x.mean() + 3900, y.mean() + 3900) == pytest.approx((float(row["x"]), float(row["y"])), abs=0.01)
        assert shapely.geometry.shape(feature["geometry"]).area == len(x) == int(row["area_px"])
        assert shapely.Polygon(roi.coordinates()).area == pytest.approx(len(x), abs=3)
    assert Image.open(tmp_path / "out/overlays/slide.jpg").width == 4096


def test_mask_rcnn_supports_classes_regions_and_pixel_sizes(
    data, cli, tmp_path, write_config, paper_settings, skip_exports
):
    config = write_config(**paper_settings, um_per_px=0.5, entropy={"steps": 1}, mask_rcnn={"steps": 1})
    with skip_exports():
        cli(*build_train_command(data, tmp_path / "run", config))
    cli("nuclei", "predict", tmp_path / "run", data / "images/0.png", "--um-per-px", 0.3, "--out", tmp_path / "out")
    predicted = read_coco(tmp_path / "out/coco.json")["0"].instances
    assert 256 * 0.6 < max(nucleus.box_xyxy[2] for nucleus in predicted) <= 256
    assert {nucleus.category for nucleus in predicted} <= {"Positive", "negative"}


def test_unmatched_region_file_raises(data, cli, tmp_path):
    (tmp_path / "11.geojson").write_text("[]")
    args = (data / "images", data / "clicks", "--regions", tmp_path, "--out", tmp_path / "run")
    error = cli("nuclei", "train", *args, status=1).err
    assert "no regions of the same name" in error
    assert "11.geojson" in error
