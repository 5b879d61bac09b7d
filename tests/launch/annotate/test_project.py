"""What a project remembers between runs."""

import json
import os
import shutil

import pytest

from dotseg.core.errors import DotsegError
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.launch.annotate.project import ProjectStore


def read_classes(service):
    return [(entry["name"], entry["colour"]) for entry in service.describe_inputs()["classes"]]


def test_classes_keep_their_order_and_colours(nuclei):
    original = read_classes(nuclei.open_service(["tumor", "lymphocyte"]))
    assert [name for name, _ in original] == ["tumor", "lymphocyte"]
    assert read_classes(nuclei.open_service()) == original
    *kept, added = read_classes(nuclei.open_service(["fibroblast", "Tumor"]))
    assert kept == original
    assert added[0] == "fibroblast"
    assert added[1] not in dict(original).values()


def test_similar_class_name_is_questioned_unless_both_are_listed(nuclei):
    nuclei.open_service(["tumor"])
    with pytest.raises(DotsegError, match="is 'tumour' the existing class 'tumor'"):
        nuclei.open_service(["tumour"])
    assert list(nuclei.open_service().project.state.classes) == ["tumor"]
    assert list(nuclei.open_service(["tumour", "tumor"]).project.state.classes) == ["tumor", "tumour"]


def test_class_that_training_ignores_is_refused(nuclei):
    with pytest.raises(DotsegError, match=r"'Ignore\*' marks objects that training ignores"):
        nuclei.open_service(["Ignore*"])


def test_unused_default_class_gives_way_to_requested_classes(nuclei):
    assert list(nuclei.open_service().project.state.classes) == ["nucleus"]
    assert list(nuclei.open_service(["tumor"]).project.state.classes) == ["tumor"]


def test_order_of_finished_tiles_survives_a_restart(nuclei):
    service = nuclei.open_service()
    units = [nuclei.get_unit(service, name, column) for name, column in [("d", 1), ("a", 0), ("c", 0), ("d", 0)]]
    for count, unit in enumerate([*units, units[0]]):
        offered = json.dumps({f"{index},0": "nucleus" for index in range(count)})
        service.write_items({unit: {"done": True, "suggested": True, "offered": offered}})
    tiles = nuclei.open_service().get_progress(None)["tiles"]
    assert [(tile["unit"], tile["correction_count"]) for tile in tiles] == list(zip(units, [4, 1, 2, 3], strict=True))


def test_validation_set_stays_when_inputs_are_added_or_removed(tmp_path):
    assert ProjectStore(tmp_path).assign_validation_set(list("bcde"), {}) == {"c"}
    assert ProjectStore(tmp_path).assign_validation_set(list("acdef"), {}) == {"c", "f"}
    assert ProjectStore(tmp_path).assign_validation_set(list("acdef"), {"f": False}) == {"c"}


def test_tiles_of_one_slide_are_all_in_the_validation_set_or_none(tmp_path):
    names = [f"{slide}_x{x}_y0" for slide in "abc" for x in range(3)]
    assert ProjectStore(tmp_path).assign_validation_set(names, {}) == set(names[3:6])


def test_stored_paths_follow_a_moved_project(tmp_path):
    (tmp_path / "old/clicks").mkdir(parents=True)
    project = ProjectStore(tmp_path / "old/clicks")
    project.update_state(run=project.encode_path(tmp_path / "old/run"))
    shutil.move(tmp_path / "old", tmp_path / "new")
    moved = ProjectStore(tmp_path / "new/clicks")
    assert moved.decode_path(moved.state.run).resolve() == tmp_path / "new/run"


def test_state_of_a_newer_version_is_refused(tmp_path):
    (tmp_path / ".dotseg-page").mkdir()
    (tmp_path / ".dotseg-page/project.json").write_text('{"format": 3}')
    with pytest.raises(DotsegError, match="newer dotseg"):
        ProjectStore(tmp_path)


def write_v1_tile(clicks, name, draft_items, is_finished, mtime):
    """Write the left tile of an image as page state 1 did."""
    draft_path = clicks / ".dotseg-page" / f"{compute_fingerprint(name)}.json"
    draft_path.parent.mkdir(exist_ok=True)
    draft_path.write_text(json.dumps({"format": 1, "tiles": {"0_0_256_256": draft_items}}))
    os.utime(draft_path, (mtime, mtime))
    if not is_finished:
        return
    metadata = {"dotseg_tile": "0_0_256_256", "dotseg_suggested": str("suggested" in draft_items).lower()}
    geometries = {
        "Region*": {"type": "Polygon", "coordinates": [[[256, 0], [256, 256], [0, 256], [0, 0], [256, 0]]]},
        draft_items["64,64"]: {"type": "MultiPoint", "coordinates": [[64.5, 64.5]]},
    }
    features = []
    for class_name, geometry in geometries.items():
        properties = {"objectType": "annotation", "metadata": metadata, "classification": {"name": class_name}}
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    (clicks / f"{name}.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def test_page_state_1_opens_whole(nuclei):
    offered = json.dumps({"64,64": "stroma", "192,64": "stroma"})
    draft_items = {"64,64": "stroma", "suggested": True, "offered": offered}
    write_v1_tile(nuclei.clicks, "d", draft_items | {"64,64": "tumor"}, True, mtime=1)
    write_v1_tile(nuclei.clicks, "c", {"64,64": "stroma"}, True, mtime=2)
    write_v1_tile(nuclei.clicks, "a", draft_items, False, mtime=3)
    units = {name: f"{compute_fingerprint(name)}-0_0_256_256" for name in "acd"}
    (nuclei.clicks / ".dotseg-page/place.json").write_text(json.dumps({"sheet": units["a"], "class": "tumor"}))
    geojson_before = (nuclei.clicks / "d.geojson").read_bytes()

    service = nuclei.open_service()
    assert read_classes(service) == [("stroma", (0, 255, 60)), ("tumor", (0, 200, 255))]
    assert service.project.state.position == {"unit": units["a"], "class": "tumor"}
    assert service.project.state.is_validation == {"a": False, "b": True, "c": True, "d": False}
    assert service.read_items(units["a"]) == draft_items
    tiles = service.get_progress(None)["tiles"]
    expected = [(units["d"], True, 2), (units["c"], True, None), (units["a"], False, 1)]
    assert [(tile["unit"], tile["done"], tile["correction_count"]) for tile in tiles] == expected
    assert (nuclei.clicks / "d.geojson").read_bytes() == geojson_before
    assert json.loads(service.project.path.read_text())["format"] == 2
