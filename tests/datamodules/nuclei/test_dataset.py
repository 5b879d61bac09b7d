import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image
from shapely.geometry import mapping

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.dataset import open_images
from dotseg.datamodules.nuclei.history import TrainingHistory
from dotseg.datamodules.nuclei.synthetic import write_tissue


@pytest.fixture
def data_directory(tissue, tmp_path):
    return shutil.copytree(tissue, tmp_path / "data")


def open_clicked_images(directory, **options):
    return open_images(directory / "images", directory / "clicks", **options)


def read_points(directory, index):
    return np.loadtxt(directory / f"clicks/tissue_0_{index}.csv", delimiter=",", skiprows=1)


def set_pixel_size(directory, index, um_per_px):
    path = directory / f"images/tissue_0_{index}.png"
    pixels = np.asarray(Image.open(path))
    tifffile.imwrite(path.with_suffix(".tif"), pixels, resolution=(1e4 / um_per_px,) * 2, resolutionunit="CENTIMETER")
    path.unlink()


def convert_to_geojson(directory, index, region_metadata=None, is_nested=False):
    points = {"geometry": mapping(shapely.MultiPoint(read_points(directory, index) + 0.5))}
    properties = {"metadata": region_metadata} | ({"childObjects": [points]} if is_nested else {})
    region = {"geometry": mapping(shapely.box(0, 0, 112, 96)), "properties": properties}
    (directory / f"clicks/tissue_0_{index}.geojson").write_text(json.dumps([region] if is_nested else [region, points]))
    (directory / f"clicks/tissue_0_{index}.csv").unlink()


@pytest.mark.parametrize("unit", [" µm", " \u03bcm", "_um", " (microns)"])
def test_centroids_in_micrometres_are_converted_by_pixel_size(data_directory, unit):
    points_xy = read_points(data_directory, 0)
    rows = [f"tissue_0_0.tif\tDetection\t{(x + 0.5) * 0.25}\t{(y + 0.5) * 0.25}" for x, y in points_xy]
    header = f"Image\tObject type\tCentroid X{unit}\tCentroid Y{unit}"
    (data_directory / "clicks/tissue_0_0.csv").write_text("\n".join([header, *rows]), encoding="utf-8")

    def read_first_image_points(**options):
        return open_clicked_images(data_directory, **options).annotated_images[0].read_with_clicks()[1].points_xy

    with pytest.raises(DotsegError, match=r"in µm, but .*tissue_0_0\.png states no pixel size; pass --um-per-px"):
        read_first_image_points()
    assert np.array_equal(read_first_image_points(um_per_px=0.25), points_xy)
    set_pixel_size(data_directory, 0, 0.25)
    assert np.array_equal(read_first_image_points(default_um_per_px=0.5), points_xy)


def test_mixed_pixel_sizes_advise_option_that_keeps_stated_sizes(data_directory):
    set_pixel_size(data_directory, 0, 0.25)
    with pytest.raises(DotsegError, match=r"has no pixel size.*pass --default-um-per-px") as error:
        open_clicked_images(data_directory)
    assert " --um-per-px" not in str(error.value)
    image_set = open_clicked_images(data_directory, default_um_per_px=0.5)
    assert list(image_set.pixel_sizes_um.values()) == [0.25, 0.5, 0.5, 0.5]


def test_label_images_beside_images_are_paired(data_directory):
    expected = open_images(data_directory / "images", masks=data_directory / "labels")
    for path in (data_directory / "labels").iterdir():
        path.rename(data_directory / f"images/{path.stem}_masks.png")
    image_set = open_images(data_directory / "images", masks=data_directory / "images")
    assert image_set.class_counts == expected.class_counts


def test_nested_objects_give_same_clicks_and_invalidate_released_fingerprint(data_directory):
    expected = open_clicked_images(data_directory)
    convert_to_geojson(data_directory, 0, is_nested=True)
    image_set = open_clicked_images(data_directory)
    assert image_set.annotation_digests == expected.annotation_digests
    assert [image.annotations.reader_version for image in image_set.annotated_images] == [2, 1, 1, 1]


def test_reserved_tiles_are_validation_set_for_any_seed(tmp_path):
    write_tissue(tmp_path, 6, (96, 112), seed=0)
    convert_to_geojson(tmp_path, 1, {"dotseg_validation": "true"})
    convert_to_geojson(tmp_path, 2, {"dotseg_validation": "true", "dotseg_suggested": "true"})
    convert_to_geojson(tmp_path, 4, {"dotseg_validation": "true"})
    image_set = open_clicked_images(tmp_path)
    for seed in range(5):
        training_images, validation_images = image_set.split_train_validation(0.1, seed)
        assert [image.name for image in validation_images] == ["tissue_0_1", "tissue_0_4"]
        assert len(training_images) == 4
    assert image_set.split_train_validation(0, 0)[1] == []


def test_split_falls_back_to_seeded_choice_if_every_image_is_reserved(data_directory):
    for index in range(4):
        convert_to_geojson(data_directory, index, {"dotseg_validation": "true"})
    assert list(map(len, open_clicked_images(data_directory).split_train_validation(0.1, 0))) == [3, 1]


def test_reclassified_and_moved_clicks_are_new_samples(data_directory):
    def get_new_names(history):
        return [image.name for image in replace(open_clicked_images(data_directory), history=history).new_sample_counts]

    digests = open_clicked_images(data_directory).sample_digests.values()
    released_history = TrainingHistory(lessons=tuple(digest.partition("-")[0] for digest in digests))
    history = released_history.add_training_run([], [], digests)
    assert get_new_names(released_history) == get_new_names(history) == []

    path = str(data_directory / "clicks/tissue_0_{}.csv")
    np.savetxt(path.format(0), read_points(data_directory, 0), "%d,%d,tumour", header="x,y,class")
    np.savetxt(path.format(1), (read_points(data_directory, 1) - 1).clip(0), "%d,%d", header="x,y")
    np.savetxt(path.format(2), read_points(data_directory, 2)[::-1], "%d,%d", header="x,y")
    assert get_new_names(history) == ["tissue_0_0", "tissue_0_1"]
