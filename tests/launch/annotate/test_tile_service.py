"""Which tiles the page offers, and what it suggests in them."""

import numpy as np
import pytest
import shapely
import tifffile

import dotseg
from dotseg.core.errors import DotsegError
from dotseg.launch.annotate.classes import UNCLASSIFIED
from dotseg.launch.annotate.pixel_sizes import check_pixel_sizes
from dotseg.launch.annotate.uncertain_regions import read_uncertain_tiles
from dotseg.launch.annotate.units import InvalidEditError
from dotseg.postprocess.nuclei.uncertainty import write_uncertain_regions


def get_image_name(service, tile):
    return service.describe_inputs()["images"][tile["image"]]


def test_tiles_cover_the_images_once_and_training_holds_out_the_validation_image(nuclei):
    service = nuclei.open_service()
    tiles = []
    for unit in iter(service.select_next_unit, None):
        tile = service.describe_unit(unit)
        name = get_image_name(service, tile)
        tiles.append((name, tile["box"]))
        assert tile["is_validation"] == (name == "b") == (not tile["suggestions"])
        items = {f"{tile['box'][0] + 64},64": "nucleus", "done": True}
        service.write_items({unit: items | ({} if tile["is_validation"] else {"suggested": True})})
    assert sorted(tiles) == [(name, (left, 0, left + 256, 256)) for name in "abcd" for left in (0, 256)]
    assert tiles[4][0] == "b"

    for name in "0e":
        nuclei.add_image(name)
        (nuclei.clicks / f"{name}.csv").write_text("x,y\n64,64\n")
        images = dotseg.open_images(nuclei.images, nuclei.clicks, check_clicks=False)
        for seed in range(4):
            assert [image.name for image in images.split_train_validation(0.1, seed)[1]] == ["b"]


@pytest.mark.parametrize(
    ("model_class", "classes", "expected"),
    [
        ("nucleus", [], "nucleus"),
        ("nucleus", ["lymphocyte"], UNCLASSIFIED),
        ("stroma", ["lymphocyte", "tumour"], UNCLASSIFIED),
        ("Tumour", ["lymphocyte", "tumour"], "tumour"),
    ],
)
def test_suggested_class_is_the_models_or_none(nuclei, model_class, classes, expected):
    nuclei.model.classes = [model_class]
    service = nuclei.open_service(classes)
    assert set(service.describe_unit(nuclei.get_unit(service, "a"))["suggestions"].values()) == {expected}


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({"9999,0": "nucleus"}, "outside its tile"),
        ({"5,5": "other"}, "not one of the classes"),
        ({"5,5": UNCLASSIFIED, "done": True}, "without a class"),
    ],
)
def test_invalid_items_are_rejected(nuclei, items, message):
    service = nuclei.open_service()
    unit = nuclei.get_unit(service, "a")
    with pytest.raises(InvalidEditError, match=message):
        service.write_items({unit: items})
    assert service.read_items(unit) == {}


def test_images_with_another_tools_clicks_get_no_tiles(nuclei):
    (nuclei.clicks / "a.csv").write_text("x,y,class\n5,5,Tumour\n")
    service = nuclei.open_service(["tumour", "other"])
    assert list(service.describe_inputs()["images"].values()) == ["b", "c", "d"]
    assert list(service.project.state.classes) == ["Tumour", "other"]
    assert service.has_training_clicks()
    for name in "bcd":
        (nuclei.clicks / f"{name}.csv").write_text("x,y\n5,5\n")
    with pytest.raises(DotsegError, match=r"for every image.*dotseg nuclei train"):
        nuclei.open_service()


def test_half_corrected_tile_is_offered_first_after_a_restart(nuclei):
    service = nuclei.open_service()
    unit = nuclei.get_unit(service, "d", 1)
    service.write_items({unit: {"300,5": "nucleus", "suggested": True}})
    assert nuclei.open_service().select_next_unit() == unit


def test_uncertain_regions_of_predict_are_offered_worst_first(nuclei):
    regions_by_image = {
        "a": [(shapely.box(0, 0, 128, 128), 0.3), (shapely.box(384, 128, 512, 256), 0.1)],
        "b": [(shapely.box(0, 0, 128, 128), 0.9)],
        "d": [(shapely.box(128, 0, 256, 128), 0.5)],
    }
    results = nuclei.directory / "results"
    for name, regions in regions_by_image.items():
        write_uncertain_regions(results / "places" / f"{name}.geojson", regions)
    priority_tiles = read_uncertain_tiles(results, list("abcd"))
    assert read_uncertain_tiles(results / "places", list("abcd")) == priority_tiles
    service = nuclei.open_service(priority_tiles=priority_tiles)
    tiles = [service.describe_unit(service.select_next_unit()) for _ in range(3)]
    expected = [("d", (128, 0, 256, 128)), ("a", (0, 0, 128, 128)), ("a", (384, 128, 512, 256))]
    assert [(get_image_name(service, tile), tile["box"]) for tile in tiles] == expected
    service.write_items({tiles[0]["unit"]: tiles[0]["suggestions"] | {"done": True, "suggested": True}})
    assert nuclei.read_clicks() == {"d": {"192,64": "nucleus"}}
    assert nuclei.open_service(priority_tiles=priority_tiles).select_next_unit() == tiles[1]["unit"]
    with pytest.raises(DotsegError, match="has no region in these images"):
        read_uncertain_tiles(results, ["c"])


def test_missing_and_mixed_pixel_sizes_are_reported(nuclei):
    sized = nuclei.images / "sized.tif"
    metadata = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}
    tifffile.imwrite(sized, np.zeros((32, 32, 3), np.uint8), ome=True, metadata=metadata)
    unsized = nuclei.images / "a.png"
    assert check_pixel_sizes([sized]) == ""
    assert "no densities" in check_pixel_sizes([unsized])
    assert "No pixel size is stated in a.png, but one is in sized.tif" in check_pixel_sizes([unsized, sized])
