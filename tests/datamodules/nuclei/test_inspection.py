"""Incomplete clicks: which tissue is excluded from the loss."""

import json
import shutil

import cv2
import numpy as np
import pytest
import shapely
from PIL import Image
from shapely.geometry import mapping

from dotseg.core.errors import DotsegError
from dotseg.core.nuclei.instances import compute_centroids, extract_instances
from dotseg.datamodules.nuclei.dataset import open_images
from dotseg.datamodules.nuclei.synthetic import write_tissue

SHAPE = (256, 640)


@pytest.fixture(scope="module")
def clicked_tissue(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clicked_tissue")
    write_tissue(directory, 2, SHAPE, seed=0)
    return directory


@pytest.fixture
def data_directory(clicked_tissue, tmp_path):
    return shutil.copytree(clicked_tissue, tmp_path / "data")


def open_clicked_images(directory, **options):
    return open_images(directory / "images", directory / "clicks", **options)


def edit_clicks(directory, edit):
    path = directory / "clicks/tissue_0_0.csv"
    points_xy = edit(np.loadtxt(path, delimiter=",", skiprows=1, dtype=int))
    np.savetxt(path, points_xy, "%d,%d", header="x,y")
    return points_xy


def test_scattered_missed_nuclei_exclude_nothing(data_directory):
    edit_clicks(data_directory, lambda xy: xy[np.arange(len(xy)) % 4 > 0])
    image_set = open_clicked_images(data_directory)
    assert all(image.get_annotated_mask(SHAPE).all() for image in image_set.annotated_images)
    assert image_set.warnings == []
    assert image_set.fingerprint == open_clicked_images(data_directory, check_clicks=False).fingerprint


def test_unclicked_part_is_excluded_and_named(data_directory, caplog):
    points_xy = edit_clicks(data_directory, lambda xy: xy[xy[:, 0] < 150])
    image_set = open_clicked_images(data_directory)
    partial_mask, complete_mask = (image.get_annotated_mask(SHAPE) for image in image_set.annotated_images)
    labels = np.asarray(Image.open(data_directory / "labels/tissue_0_0.png"))
    x, y = compute_centroids(extract_instances(labels)).astype(int).T
    assert partial_mask[points_xy[:, 1], points_xy[:, 0]].all()
    assert not partial_mask[y, x][x > 185].any()
    assert partial_mask[:, :100].mean() > 0.95
    assert complete_mask.all()
    (warning,) = image_set.warnings
    assert "% of tissue_0_0" in warning
    assert "tissue_0_1" not in warning
    assert warning in caplog.text
    assert image_set.annotated_images[0].to_coco_image(SHAPE, []).ignore_region.area == (~partial_mask).sum()


def test_unclicked_background_keeps_all_tissue_but_still_rejects_misaligned_clicks(data_directory):
    edit_clicks(data_directory, lambda xy: xy[xy[:, 0] < 256])
    image_set = open_clicked_images(data_directory, unclicked="background")
    assert image_set.annotated_images[0].get_annotated_mask(SHAPE).all()
    assert image_set.warnings == []
    assert image_set.fingerprint != open_clicked_images(data_directory).fingerprint
    edit_clicks(data_directory, lambda xy: xy[:, ::-1])
    with pytest.raises(DotsegError, match="swapped"):
        open_clicked_images(data_directory, unclicked="background")


@pytest.mark.parametrize("is_other_kind", [False, True])
def test_unclicked_nuclei_are_background_only_if_they_look_different(tmp_path, is_other_kind):
    write_tissue(tmp_path, 4, (160, 400), seed=0)
    for path in (tmp_path / "clicks").iterdir():
        points_xy = np.loadtxt(path, delimiter=",", skiprows=1, dtype=int)
        np.savetxt(path, points_xy[points_xy[:, 0] < 130], "%d,%d", header="x,y")
    for path in (tmp_path / "images").iterdir() if is_other_kind else ():
        image = np.array(Image.open(path))
        image[:, 130:] = image[:, 130:, ::-1]
        Image.fromarray(image).save(path)
    image_set = open_clicked_images(tmp_path)
    assert [image.exclusion_mask is None for image in image_set.annotated_images] == [is_other_kind] * 4
    assert not any(image.has_sparse_clicks for image in image_set.annotated_images)
    assert ("they are learnt as background" in image_set.warnings[0]) == is_other_kind
    assert open_clicked_images(tmp_path, unclicked="ignore").annotated_images[0].exclusion_mask is not None


def test_neighbours_of_scattered_clicks_are_excluded(data_directory):
    points_xy = edit_clicks(data_directory, lambda xy: xy[::12])
    sparse_image, complete_image = open_clicked_images(data_directory).annotated_images
    assert (sparse_image.has_sparse_clicks, complete_image.has_sparse_clicks) == (True, False)
    mask = sparse_image.get_annotated_mask(SHAPE)
    assert mask[points_xy[:, 1], points_xy[:, 0]].all()
    assert mask.mean() < 0.1


def test_inked_margin_is_excluded(data_directory):
    edit_clicks(data_directory, lambda xy: xy[xy[:, 0] < 200])
    path = data_directory / "images/tissue_0_0.png"
    image = np.array(Image.open(path))
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(256, 440)), (0, 0), 4)
    image[:, 200:] = np.where(noise[..., None] > 0.6 * noise.std(), (45, 35, 40), 240)
    Image.fromarray(image).save(path)
    mask = open_clicked_images(data_directory).annotated_images[0].get_annotated_mask(SHAPE)
    assert mask[:, :150].mean() > 0.95
    assert not mask[:, 240:].any()


def test_image_with_nuclei_and_no_clicks_is_dropped_but_blank_one_is_kept(data_directory):
    edit_clicks(data_directory, lambda xy: xy[:0])
    image_set = open_clicked_images(data_directory)
    assert [image.name for image in image_set.annotated_images] == image_set.groups == ["tissue_0_1"]
    assert "100% of tissue_0_0" in image_set.warnings[0]
    Image.fromarray(np.full((*SHAPE, 3), 235, np.uint8)).save(data_directory / "images/tissue_0_0.png")
    assert len(open_clicked_images(data_directory).annotated_images) == 2


def test_region_with_nuclei_and_no_clicks_is_excluded(data_directory):
    edit_clicks(data_directory, lambda xy: xy[xy[:, 0] < 200])
    regions = [mapping(shapely.box(0, 0, 200, 256)), mapping(shapely.box(300, 0, 640, 256))]
    (data_directory / "clicks/tissue_0_0.geojson").write_text(json.dumps(regions))
    mask = open_clicked_images(data_directory).annotated_images[0].get_annotated_mask(SHAPE)
    assert mask[:, :200].mean() > 0.95
    assert not mask[:, 200:].any()
