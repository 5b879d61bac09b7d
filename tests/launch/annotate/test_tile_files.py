"""Tile files that another program has edited."""

import json

import pytest
import shapely

from dotseg.launch.annotate.tile_files import TileFiles
from dotseg.launch.annotate.units import InvalidEditError

LEFT_TILE = "0_0_256_256"
RIGHT_TILE = "256_0_512_256"
COLOURS = {"x": (1, 2, 3), "y": (4, 5, 6)}


def build_feature(geometry, **properties):
    return {"type": "Feature", "geometry": json.loads(shapely.to_geojson(geometry)), "properties": properties}


def read_features(path):
    return json.loads(path.read_text())["features"]


def write_features(path, features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}, indent=2))


def write_tile(files, items, tile_id=LEFT_TILE):
    files.write_tile(tile_id, items, COLOURS, is_validation=False)


def read_items(files, tile_id=LEFT_TILE):
    return files.read_tiles().get_items(tile_id)


@pytest.fixture
def files(nuclei):
    """The files of image a, whose left tile is finished with two nuclei."""
    tile_files = TileFiles(nuclei.clicks / "a.geojson", nuclei.clicks / ".dotseg-page/draft.json")
    write_tile(tile_files, {"10,10": "x", "20,20": "x", "done": True})
    return tile_files


def test_edit_keeps_what_another_program_changed_and_backs_the_file_up(nuclei, files):
    region, points = read_features(files.geojson_path)
    points["id"] = "from QuPath"
    points["properties"]["name"] = "reviewed"
    points["geometry"]["coordinates"] += [[30.25, 30.75], [300.5, 5.5]]
    ignored = build_feature(shapely.Point(40, 40), classification={"name": "Ignore*"})
    nested = build_feature(shapely.Point(50.1, 50.1), classification={"name": "y"})
    region["properties"]["childObjects"] = [nested]
    write_features(files.geojson_path, [region, points, ignored])
    edited_content = files.geojson_path.read_bytes()

    items = read_items(files)
    assert items == {"10,10": "x", "20,20": "x", "30,30": "x", "50,50": "y", "done": True}
    del items["10,10"]
    write_tile(files, items | {"60,60": "x"})
    write_tile(files, items | {"60,60": "x", "20,20": "y"})

    features = read_features(files.geojson_path)
    (points,) = (feature for feature in features if feature.get("id") == "from QuPath")
    assert points["geometry"]["coordinates"] == [[30.25, 30.75], [300.5, 5.5], [60.5, 60.5]]
    assert points["properties"]["name"] == "reviewed"
    assert ignored in features
    assert nested in features
    assert [path.read_bytes() for path in nuclei.clicks.glob("replaced/*/a.geojson")] == [edited_content]
    expected = {"20,20": "y", "30,30": "x", "50,50": "y", "60,60": "x", "300,5": "x"}
    assert nuclei.read_clicks() == {"a": expected}


def test_point_outside_the_finished_tiles_shows_in_its_tile_and_is_saved_once(nuclei, files):
    added = build_feature(shapely.Point(300.2, 5.2), classification={"name": "y"})
    write_features(files.geojson_path, [*read_features(files.geojson_path), added])
    assert read_items(files, RIGHT_TILE) == {"300,5": "y"}
    write_tile(files, {"300,5": "y", "310,5": "y"}, RIGHT_TILE)
    write_tile(files, {"300,5": "y", "310,5": "y", "done": True}, RIGHT_TILE)
    assert len(files.read_tiles().saved.clicks) == 4
    assert added in read_features(files.geojson_path)


def test_reopening_the_only_tile_sets_an_edited_file_aside(nuclei, files):
    write_features(files.geojson_path, read_features(files.geojson_path))
    edited_content = files.geojson_path.read_bytes()
    write_tile(files, {"10,10": "x", "20,20": "x"})
    assert not files.geojson_path.exists()
    assert read_items(files) == {"10,10": "x", "20,20": "x"}
    assert [path.read_bytes() for path in nuclei.clicks.glob("replaced/*/a.geojson")] == [edited_content]


def test_outlined_nucleus_is_shown_but_cannot_be_removed(files):
    outline = build_feature(shapely.box(100, 100, 111, 111), objectType="detection", classification={"name": "y"})
    write_features(files.geojson_path, [*read_features(files.geojson_path), outline])
    items = read_items(files)
    assert items.pop("105,105") == "y"
    with pytest.raises(InvalidEditError, match="another program outlined"):
        write_tile(files, items)
    assert outline in read_features(files.geojson_path)


def test_tile_that_was_deleted_from_the_file_stays_deleted(files):
    files.geojson_path.unlink()
    assert files.read_tiles().tiles == {}
