"""Channels, pixel sizes and groups, from training through to prediction."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

import dotseg
from dotseg.datamodules.nuclei.dataset import build_image_set
from dotseg.datamodules.nuclei.directory import match_images_with_clicks
from dotseg.launch.runs.stage import Stage
from dotseg.postprocess.nuclei.flags import get_size_flag


def test_model_stores_its_training_channel(cli, tissue, tmp_path, write_config):
    (tmp_path / "images").mkdir()
    for path in tissue.glob("images/*"):
        nuclei = ~np.array(Image.open(path))[..., 0]
        channels = np.stack([nuclei[::-1], nuclei]).astype(np.uint16)
        tifffile.imwrite(tmp_path / "images" / f"{path.stem}.ome.tif", channels, metadata={"axes": "CYX"})
    command = ("nuclei", "train", tmp_path / "images", tissue / "clicks", "--out", tmp_path / "run")
    assert "pass --channel" in cli(*command, status=1).err
    assert "from the channel 2" in cli(*command, "--channel", 2, "--config", write_config()).err
    model = dotseg.load(tmp_path / "run")
    expected = model.predict(nuclei).scores
    assert len(expected)
    for prediction in (model.predict(channels), model.predict(channels[::-1] * 8 + 100, channel=1)):
        assert prediction.scores == pytest.approx(expected, abs=0.02)


def test_train_refuses_a_mix_of_images_with_and_without_pixel_size(cli, tissue, tmp_path):
    images = shutil.copytree(tissue / "images", tmp_path / "images")
    Image.open(images / "tissue_0_0.png").save(images / "tissue_0_0.png", dpi=(50_800, 50_800))
    error = cli("nuclei", "train", images, tissue / "clicks", "--out", tmp_path / "run", status=1).err
    assert "tissue_0_1.png" in error
    assert "has no pixel size, while" in error


@pytest.mark.parametrize(
    ("radius_px", "image_has_pixel_size", "model_has_pixel_size", "expected"),
    [
        (8, True, False, ""),
        (11, True, False, "1.4 times as wide as those that the model knows; to have it resampled, set um_per_px"),
        (5, False, True, "0.6 times as wide as those that the model knows; to have it resampled, pass --um-per-px"),
        (11, True, True, ""),
        (16, True, True, "check its pixel size"),
    ],
)
def test_get_size_flag_reports_a_nucleus_size_mismatch(radius_px, image_has_pixel_size, model_has_pixel_size, expected):
    flag = get_size_flag(np.full(20, np.pi * radius_px**2), 8, image_has_pixel_size, model_has_pixel_size)
    assert expected in flag
    assert bool(flag) == bool(expected)


def test_split_keeps_the_regions_of_a_slide_together(tissue, tmp_path):
    for path in tissue.glob("images/*"):
        image = np.tile(np.array(Image.open(path)), (1, 4, 1))
        slide = tmp_path / f"{path.stem}.svs"
        tifffile.imwrite(slide, image, tile=(64, 64), description="Aperio Image Library\n|MPP = 0.25", metadata=None)
        points_xy = np.loadtxt(tissue / "clicks" / f"{path.stem}.csv", delimiter=",", skiprows=1) + 0.5
        shapes = []
        for x in (0, 336):
            shapes.append({"type": "Polygon", "coordinates": [[(x, 0), (x + 112, 0), (x + 112, 96), (x, 96)]]})
            shapes.append({"type": "MultiPoint", "coordinates": np.add(points_xy, (x, 0)).tolist()})
        slide.with_suffix(".geojson").write_text(json.dumps(shapes))
    data = build_image_set(match_images_with_clicks(tmp_path, tmp_path))
    for seed in range(5):
        validation_crops = data.split_train_validation(0.1, seed)[1]
        assert (len(validation_crops), len({crop.image_path for crop in validation_crops})) == (2, 1)


def test_groups_file_prevents_splitting_a_group(cli, tissue, tmp_path, write_config):
    (tmp_path / "groups.csv").write_text("image,patient\ntissue_0_0,a\ntissue_0_1,a\ntissue_0_2,b\ntissue_0_3,b\n")
    options = "--groups", tmp_path / "groups.csv", "--config", write_config(), "--out", tmp_path / "run"
    printed = cli("nuclei", "train", tissue / "images", "--masks", tissue / "labels", *options)
    assert "No image or slide could be held out" in printed.out  # either group holds half of the nuclei
    assert not Stage(tmp_path / "run/validation").record
