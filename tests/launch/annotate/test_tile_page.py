"""The nuclei page in a browser, with a stub model."""

import json

import pytest
from playwright.sync_api import expect

from dotseg.launch.annotate.training import TrainingStatus

SUGGESTED_KEYS = ["64,64", "192,64", "64,192", "192,192"]  # in the left tile of every image


@pytest.fixture
def open_tile(nuclei, open_tab):
    """Serves the project, and opens a tab at the left tile of an image."""

    def open_at(name="a", **options):
        url = nuclei.server.url if nuclei.server else nuclei.serve(**options)
        nuclei.service.project.update_state(position={"unit": nuclei.get_unit(nuclei.service, name)})
        return open_tab(url)

    return open_at


def count_finished_tiles(nuclei):
    return sum(tile["done"] for tile in nuclei.service.get_progress(None)["tiles"])


def test_corrections_become_labels_only_when_the_tile_is_finished(nuclei, open_tile):
    nuclei.model.classes = ["x", "y"]
    tab = open_tile()
    tab.click_point("64,64")
    tab.press_keys("2")
    tab.click_point("192,64")
    tab.click_point("128,128")
    tab.page.wait_for_function("() => editor.tile.outlines['128,128']?.length")
    assert nuclei.read_clicks() == {}
    tab.page.reload()
    tab.wait_until_idle()
    tab.press_keys("Enter")
    assert nuclei.read_clicks() == {"a": {"192,64": "y", "128,128": "y", "64,192": "x", "192,192": "x"}}
    tab.expect_text("estimates", "needed 75 corrections per 100")
    assert all(url.startswith(nuclei.server.url) for url in tab.requested_urls)

    tab.press_keys("z")
    assert nuclei.read_clicks() == {}
    tab.press_keys("z", "z", "z")
    assert tab.evaluate("editor.nuclei") == dict.fromkeys(SUGGESTED_KEYS, "x")


def test_repeated_finish_saves_one_tile(nuclei, open_tile):
    tab = open_tile()
    tab.press_keys("Enter")
    tab.page.keyboard.press("Enter")
    tab.expect_text("notice", "only just appeared")
    assert count_finished_tiles(nuclei) == 1
    tab.advance_clock()
    tab.page.dblclick("#finish")
    tab.wait_until_idle()
    assert count_finished_tiles(nuclei) == 2


def test_untouched_validation_tile_needs_confirmation(nuclei, open_tile):
    tab = open_tile("b")
    tab.press_keys("Enter")
    tab.expect_text("question", "Is it empty?")
    tab.press_keys("Enter")
    expect(tab.page.locator("#question")).to_be_hidden()
    assert nuclei.read_clicks() == {}
    tab.press_keys("Enter")
    tab.answer_question("It has no nuclei")
    assert nuclei.read_clicks() == {"b": {}}
    tab.expect_text("advice", "Training starts once")


def test_stale_tab_with_other_suggestions_changes_nothing(nuclei, open_tile):
    first = open_tile()
    second = open_tile()
    second.pause_polling()
    second.evaluate("editor.tile.suggestions['30,30'] = 'nucleus'")
    first.click_point("64,64")
    first.press_keys("Enter")
    second.click_point("128,128")
    second.expect_text("error", "A change was not saved. Another tab")
    second.expect_text("status", "See the message")
    expected = dict.fromkeys(SUGGESTED_KEYS[1:], "nucleus")
    assert nuclei.read_clicks() == {"a": expected}
    assert second.evaluate("editor.nuclei") == expected


def test_tab_pauses_without_a_server_and_reconnects_after_a_restart(nuclei, open_tile):
    tab = open_tile()
    nuclei.stop_server()
    tab.poll_server()
    tab.expect_text("error", "this page will reconnect")
    tab.click_point("64,64")
    tab.expect_text("notice", "not connected")
    nuclei.serve(classes=["x"])
    tab.expect_text("classes", "x")
    tab.wait_until_idle()
    assert len(tab.evaluate("editor.nuclei")) == 4

    nuclei.stop_server()
    next(nuclei.clicks.glob(".dotseg-page/token-*")).unlink()
    nuclei.serve()
    tab.poll_server()
    tab.expect_text("error", "no longer valid")


def test_correction_trend_is_the_same_after_a_restart(nuclei, open_tile):
    nuclei.add_image("e")
    service = nuclei.open_service()
    units = [nuclei.get_unit(service, name, column) for name in "edca" for column in (1, 0)]
    for index, unit in enumerate(units):
        left = 300 if index % 2 == 0 else 10
        nucleus = {f"{left},9": "nucleus"}
        offered = json.dumps({} if index < 3 else nucleus)  # only the first three tiles needed a correction
        service.write_items({unit: nucleus | {"done": True, "suggested": True, "offered": offered}})
    open_tile().expect_text("estimates", "The last 5 tiles needed 0 corrections")


def test_click_queued_for_a_dead_server_does_not_restore_removed_suggestions(nuclei, open_tile):
    tab = open_tile()
    unit = nuclei.get_unit(nuclei.service, "a")
    tab.pause_polling()
    nuclei.stop_server()
    tab.click_point("128,128", wait=False)
    tab.expect_text("status", "1 change not saved")
    nuclei.service.write_items({unit: {"64,64": "nucleus", "done": True, "suggested": True}})
    nuclei.serve()
    tab.expect_text("error", "A change was not saved")
    tab.poll_server()
    tab.expect_text("error", "A change was not saved")
    assert nuclei.read_clicks() == {"a": {"64,64": "nucleus"}}


def test_suggestions_without_a_class_are_not_given_one(nuclei, open_tile):
    tab = open_tile(classes=["lymphocyte", "tumour"])
    tab.expect_text("instruction", "no class yet")
    tab.click_point("64,64")
    tab.press_keys("2", "Enter")
    tab.expect_text("question", "3 nuclei without a class")
    assert nuclei.read_clicks() == {}
    tab.answer_question("Classify as tumour")
    assert nuclei.read_clicks() == {"a": dict.fromkeys(SUGGESTED_KEYS, "tumour") | {"64,64": "lymphocyte"}}


def test_double_click_on_an_answer_does_not_reach_the_next_tile(nuclei, open_tile):
    tab = open_tile("b")
    tab.press_keys("Enter")
    box = tab.page.get_by_role("button", name="It has no nuclei").bounding_box()
    position = box["x"] + box["width"] - 5, box["y"] + 5
    for _ in range(2):
        tab.page.mouse.click(*position)
        tab.wait_until_idle()
    assert tab.page.evaluate("([x, y]) => document.elementFromPoint(x, y).id", position) == "overlay"
    assert [tile["done"] for tile in nuclei.service.get_progress(None)["tiles"]] == [True]
    assert tab.page.text_content("#notice") == ""


def test_drag_pans_and_double_click_reclassifies(nuclei, open_tile):
    nuclei.model.classes = ["x", "y"]
    tab = open_tile()
    tab.press_keys("2")
    centre = tab.evaluate("editor.shell.viewer.centre")
    for start in ("128,128", "64,64"):
        x, y = tab.locate_point(start)
        tab.drag_between((x, y), (x + 30, y))
    assert tab.evaluate("editor.shell.viewer.centre")[0] < centre[0]
    tab.click_point("64,64", click_count=2)
    expected = dict.fromkeys(SUGGESTED_KEYS, "x") | {"64,64": "y"}
    assert tab.evaluate("editor.nuclei") == expected
    tab.page.keyboard.down("Shift")
    tab.drag_between(tab.locate_point("64,192"), tab.locate_point("192,192"))
    assert tab.evaluate("editor.nuclei") == expected | {"64,192": "y", "192,192": "y"}


def test_point_added_in_another_program_appears(nuclei, open_tile):
    tab = open_tile()
    tab.press_keys("Enter", "ArrowLeft")
    path = nuclei.clicks / "a.geojson"
    content = json.loads(path.read_text())
    geometry = {"type": "Point", "coordinates": [30.2, 40.7]}
    content["features"].append({"type": "Feature", "geometry": geometry, "properties": {"classification": "mitosis"}})
    path.write_text(json.dumps(content))
    tab.poll_server()
    tab.expect_text("position", "5 nuclei")
    tab.expect_text("classes", "mitosis")
    assert tab.evaluate("editor.nuclei['30,40']") == "mitosis"


def test_half_corrected_tile_returns_and_the_last_tile_names_the_next_step(nuclei, open_tile):
    for name in "bcd":
        (nuclei.images / f"{name}.png").unlink()
    tab = open_tile()
    tab.click_point("64,64")
    tab.press_keys("s", "Enter")
    assert sorted(tab.evaluate("editor.nuclei")) == sorted(SUGGESTED_KEYS[1:])
    tab.press_keys("Enter")
    tab.expect_text("notice", "No other tile is left. Press Ctrl-C")
    assert len(nuclei.read_clicks()["a"]) == 7


def test_header_and_status_are_whole_and_warnings_show(nuclei, open_tile):
    long_name = "a" + "_long_case_name" * 12 + "_followup"
    (nuclei.images / "a.png").rename(nuclei.images / f"{long_name}.png")
    tab = open_tile(long_name)
    nuclei.service.run_background_step()
    nuclei.service.trainer.status = TrainingStatus("training", "The training process was restarted.")
    tab.poll_server()
    tab.expect_text("warnings", "state no pixel size")
    tab.expect_text("advice", "The training process was restarted. The model is learning")
    tab.expect_text("instruction", "Click to add a nucleus, or on one to remove it")
    tab.expect_text("name", long_name)
    for element_id in ("name", "instruction", "status"):
        expect(tab.page.locator(f"#{element_id}")).to_be_in_viewport(ratio=1)


def test_unreadable_image_is_skipped(nuclei, open_tile):
    (nuclei.images / "b.png").write_bytes(b"not an image")
    tab = open_tile()
    tab.press_keys("n")
    expect(tab.page.locator("#name")).to_have_text("c")
