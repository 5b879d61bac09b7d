"""The grid page in a browser."""

import json
from dataclasses import replace

import numpy as np
import pydicom
from playwright.sync_api import expect

from dotseg.core.volumes.grid import Correction, generate_grid
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.datamodules.volumes.sources import find_scans
from dotseg.launch.annotate import grid_files
from dotseg.launch.annotate.grid_service import GridAnnotationService
from dotseg.postprocess.volumes.soft_mask import SoftMask


def label_sections(grids, hit_counts, name="a"):
    grid = grids.read_grid(name)
    for section, hit_count in zip(grid.sections, hit_counts, strict=False):
        section.values[:] = np.arange(len(section.values)) < hit_count
    grids.write_grid(grid, name)


def write_predicted_mask(grids, key, labels):
    np.savez(grids.directory / "mask.npz", **SoftMask.from_labels(labels)._asdict())
    (grids.directory / "mask.npz").rename(grids.directory / f"{key}.npz")


def write_suggestions(grids, key, hit_indices):
    """Store a predicted mask that holds these points of the first section."""
    grid = grids.read_grid()
    labels = np.zeros(grid.geometry.shape, np.uint8)
    labels[tuple(grid.compute_point_indices()[hit_indices].T)] = 1
    write_predicted_mask(grids, key, labels)


def click_pixel(tab, pixel_xy, modifier):
    script = """([x, y]) => {
        const [left, top] = editor.shell.viewer.toScreen([x + 0.5, y + 0.5]);
        return {x: left, y: top};
    }"""
    tab.advance_clock()
    tab.page.click("#overlay", position=tab.page.evaluate(script, pixel_xy), modifiers=[modifier])
    tab.wait_until_idle()


def is_in_outline(tab, pixel_xy):
    """Return whether the outline that is drawn, once it is up to date, encloses a pixel."""
    tab.page.wait_for_function("() => editor.outline.isCurrent")
    script = """([x, y]) => {
        const path = new Path2D(editor.outline.contours.map(({points}) => `M${points.join(" ")}Z`).join(""));
        return document.createElement("canvas").getContext("2d").isPointInPath(path, x + 0.5, y + 0.5, "evenodd");
    }"""
    return tab.page.evaluate(script, pixel_xy)


def test_outline_follows_the_hits_and_is_recorded_only_where_it_was_in_view(grids, open_tab):
    tab = open_tab(grids.serve())
    tab.click_point(14)
    assert is_in_outline(tab, tab.evaluate("editor.section.points[14]"))
    assert not is_in_outline(tab, [1, 1])
    assert not grids.read_grid().outline_shown  # there was none before the first hit
    tab.press_keys("o", "Enter")
    tab.click_point(14)
    tab.press_keys("Enter")
    assert [section.outline_shown for section in grids.read_grid().sections[:2]] == [True, False]


def test_corrections_mend_the_outline_on_any_slice_and_leave_the_estimate(grids, open_tab):
    label_sections(grids, [0, 20, 20, 20])
    tab = open_tab(grids.serve())
    estimates = tab.page.inner_text("#estimates")
    values = grids.read_grid().concatenate_values()
    section_slice = tab.evaluate("editor.slice")
    click_pixel(tab, [10, 8], "Shift")
    assert is_in_outline(tab, [10, 8])
    tab.press_keys(*["ArrowUp"] * 3)
    tab.expect_text("position", "Between sections")
    assert is_in_outline(tab, [20, 26])
    click_pixel(tab, [20, 26], "Alt")
    assert not is_in_outline(tab, [20, 26])
    expected = (Correction(25, 27, section_slice, 1), Correction(15, 9, section_slice - 3, 0))
    assert grids.read_grid().corrections == expected
    assert np.array_equal(grids.read_grid().concatenate_values(), values)
    assert tab.page.inner_text("#estimates") == estimates

    tab.press_keys("ArrowUp", "z")
    assert (tab.evaluate("editor.slice"), is_in_outline(tab, [20, 26])) == (section_slice - 3, True)
    tab.press_keys("]")
    assert (grids.read_grid().is_complete, grids.read_grid().corrections) == (True, expected[:1])
    tab.press_keys("ArrowRight", "ArrowRight")
    click_pixel(tab, [10, 8], "Alt")  # on its marker
    assert grids.read_grid().corrections == ()


def test_predicted_mask_is_corrected_on_a_scan_without_a_grid(grids, open_tab):
    grids.write_grid(replace(grids.read_grid("b"), sections=()), "b")
    tab = open_tab(grids.serve(has_model=True))
    tab.press_keys("n")
    tab.expect_text("instruction", "is segmenting this scan")
    labels = np.zeros((36, 36, 12), np.uint8)
    labels[8:18, 8:18] = 1
    write_predicted_mask(grids, list(grids.service.cases)[1], labels)
    tab.poll_server()
    tab.expect_text("instruction", "Shift-click")
    assert (is_in_outline(tab, [22, 22]), is_in_outline(tab, [14, 22])) == (True, False)
    click_pixel(tab, [14, 22], "Shift")
    assert (is_in_outline(tab, [22, 22]), is_in_outline(tab, [14, 22])) == (True, True)
    assert grids.read_grid("b").corrections == (Correction(21, 13, 6, 1),)


def test_slice_direction_shows_with_dicom_image_numbers(grids, open_tab):
    series = grids.scans / "series"
    series.mkdir()
    for number in range(1, 5):  # from the head towards the feet, and ever brighter
        dataset = pydicom.Dataset()
        dataset.update({"SOPClassUID": pydicom.uid.CTImageStorage, "SOPInstanceUID": f"1.2.3.{number}"})
        dataset.update({"Modality": "CT", "SeriesInstanceUID": "1.2.3", "InstanceNumber": number})
        dataset.update({"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "ImagePositionPatient": [0, 0, -2 * number]})
        dataset.PixelSpacing = [1, 1]
        dataset.set_pixel_data(np.full((6, 6), 40 * number, np.int16), "MONOCHROME2", 16)
        dataset.save_as(series / f"{number}.dcm", enforce_file_format=True)
    for path in [*grids.scans.glob("*.nii"), *grids.grids.iterdir()]:
        path.unlink()
    ((name, source),) = find_scans([grids.scans]).items()
    grids.write_grid(generate_grid(open_scan(source).geometry, 2, (3, 3), 1, np.random.default_rng(0)), name)
    tab = open_tab(grids.serve())
    read_grey = "image.getContext('2d').getImageData(image.width / 2, image.height / 2, 1, 1).data[0]"
    tab.expect_text("position", "image 4). ← towards the feet, → towards the head")
    inferior_grey = tab.evaluate(read_grey)
    tab.press_keys("ArrowRight")
    tab.expect_text("position", "image 3)")
    assert tab.evaluate(read_grey) < inferior_grey


def test_strokes_undo_and_redo_survive_a_reload(grids, open_tab):
    tab = open_tab(grids.serve())
    tab.drag_between(tab.locate_point(13), tab.locate_point(16))
    assert grids.read_hits() == [13, 14, 15, 16]
    tab.drag_between(tab.locate_point(14), tab.locate_point(15))
    tab.press_keys("Enter")
    assert (grids.read_hits(), grids.list_finished_sections()) == ([13, 16], [0])
    tab.page.reload()
    tab.wait_until_idle()
    tab.press_keys("z", "z", "z")
    tab.expect_text("position", "Section 1 of")
    assert grids.read_grid().labelled_point_count == 0
    tab.press_keys("y", "y", "y")
    assert (grids.read_hits(), grids.list_finished_sections()) == ([13, 16], [0])
    assert all(url.startswith(grids.server.url) for url in tab.requested_urls)


def test_repeated_finish_saves_one_section(grids, open_tab):
    tab = open_tab(grids.serve())
    tab.click_point(14, click_count=2)
    tab.press_keys("Enter")
    tab.page.keyboard.press("Enter")
    tab.expect_text("notice", "only just appeared")
    assert (grids.read_hits(), grids.list_finished_sections()) == ([14], [0])
    tab.advance_clock()
    tab.page.dblclick("#finish")
    tab.wait_until_idle()
    assert grids.list_finished_sections() == [0, 1]
    for _ in range(3):
        tab.advance_clock()
        tab.page.keyboard.down("Enter")  # held, so all but the first are repeats
        tab.wait_until_idle()
    assert grids.list_finished_sections() == [0, 1, 2]


def test_finished_scan_shows_the_estimate_flags_a_gap_and_stays_open(grids, open_tab, cli):
    label_sections(grids, [1, 6, 8, 0, 26])
    tab = open_tab(grids.serve())
    tab.press_keys("Enter", "Enter", "Enter")
    tab.expect_text("notice", "This scan is done")
    expect(tab.page.locator("#name")).to_have_text("a")
    tab.expect_text("warnings", "check section 4, finished as empty")
    expect(tab.page.locator("#list .gap")).to_have_attribute("title", "Section 4: done")
    (estimate,) = json.loads(cli("volume", "estimate", grids.grids / "a.grid.json", "--json").out)
    tab.expect_text("estimates", f"{estimate['volume_ml']:.4g} ± ")
    tab.expect_text("estimates", f"41 hits; {estimate['flags']}")
    tab.expect_text("advice", "lay grids with --spacing-mm")


def test_coarse_grid_has_the_same_volume_on_the_page_and_in_the_terminal(grids, open_tab, cli):
    label_sections(grids, [0, 0, 20, 19, 0, 0])
    tab = open_tab(grids.serve())
    tab.press_keys("p")
    volume = f"{39 * grids.read_grid().point_ml:.4g} mL"
    tab.expect_text("estimates", f"{volume}, 39 hits; the grid is too coarse")
    assert volume in cli("volume", "estimate", grids.grids / "a.grid.json").out


def test_stale_tab_cannot_finish_a_section_that_another_tab_is_labelling(grids, open_tab):
    first = open_tab(grids.serve())
    second = open_tab(grids.server.url)
    second.pause_polling()
    first.press_keys("ArrowRight")
    first.click_point(14)
    second.press_keys("]")
    second.expect_text("error", "Another tab")
    second.press_keys("Enter")
    assert grids.list_finished_sections() == []
    second.page.click("#dismiss")
    second.expect_text("position", "Section 2 of")
    second.wait_until_idle()
    second.press_keys("ArrowLeft", "]")
    assert (grids.read_hits(1), grids.list_finished_sections()) == ([14], [2, 3, 4, 5])


def test_undo_leaves_the_labels_of_another_tab(grids, open_tab):
    first = open_tab(grids.serve())
    first.click_point(14)
    second = open_tab(grids.server.url)
    second.click_point(20)
    first.poll_server()
    first.press_keys("z")
    assert grids.read_hits() == [20]


def test_held_keys_pan_and_hide_whatever_else_is_pressed(grids, open_tab):
    tab = open_tab(grids.serve())
    keyboard = tab.page.keyboard
    tab.page.focus("#input")  # as after opening and closing its list
    keyboard.down("Space")
    keyboard.press("1")
    before = tab.locate_point(13)
    tab.drag_between(before, tab.locate_point(16))
    keyboard.up("Space")
    assert tab.locate_point(13) != before
    keyboard.down("h")
    keyboard.press("1")
    tab.click_point(14)
    tab.expect_text("notice", "Release H")
    assert grids.read_grid().labelled_point_count == 0


def test_points_off_screen_do_not_change(grids, open_tab):
    tab = open_tab(grids.serve())
    tab.press_keys(*"++++")
    x, y = tab.locate_point(14)
    left_edge = tab.page.locator("#overlay").bounding_box()["x"]
    row = {index: tab.locate_point(index)[0] for index in range(12, 18)}
    assert any(0 < row_x < left_edge for row_x in row.values())
    tab.drag_between((x, y), (0, y))
    assert grids.read_hits() == [index for index, row_x in row.items() if left_edge < row_x <= x]
    zoom = tab.evaluate("editor.shell.viewer.zoom")
    tab.press_keys("Enter")
    tab.expect_text("notice", "off screen")
    assert (tab.evaluate("editor.shell.viewer.zoom"), grids.list_finished_sections()) == (1, [])
    tab.press_keys("Enter")
    assert (tab.evaluate("editor.shell.viewer.zoom"), grids.list_finished_sections()) == (zoom, [0])


def test_slice_direction_shows_and_the_scan_list_follows_undo_and_other_tabs(grids, open_tab):
    tab = open_tab(grids.serve())
    tab.expect_text("position", "← towards the feet, → towards the head")
    tab.press_keys("ArrowRight", "[")
    tab.expect_text("notice", "1 section as empty, on the side of the feet")
    tab.press_keys("Enter", "ArrowLeft", "]", "n")
    tab.expect_text("input", "✓ a")
    tab.press_keys("z")
    expect(tab.page.locator("#name")).to_have_text("a")
    tab.expect_text("position", "Section 3 of")
    tab.expect_text("notice", "changed 4 sections")
    tab.expect_text("input", "2/6 a")
    label_sections(grids, [0] * 6, "c")
    tab.poll_server()
    tab.expect_text("input", "✓ c")


def test_suggestions_arrive_by_themselves_and_are_labels_only_once_confirmed(grids, open_tab):
    tab = open_tab(grids.serve(has_model=True))
    first_key, _, third_key = grids.service.cases
    tab.expect_text("instruction", "computing suggestions")
    tab.press_keys("Enter")
    tab.expect_text("question", "have not arrived")
    write_suggestions(grids, first_key, [14, 15])
    tab.poll_server()
    tab.expect_text("instruction", "Dashed rings")
    expect(tab.page.locator("#question")).to_be_hidden()
    tab.click_point(15)
    assert grids.read_grid().sections[0].values[14:16].tolist() == [-1, 0]
    tab.press_keys("Enter")
    assert grids.read_hits() == [14]
    assert [section.suggested for section in grids.read_grid().sections[:2]] == [True, False]
    tab.expect_text("instruction", "Dashed rings")
    tab.press_keys("n")
    tab.expect_text("instruction", "validation scan")
    (grids.directory / f"{third_key}.error").write_text("it is an MRI")
    tab.press_keys("n")
    tab.expect_text("instruction", "no suggestions for this scan: it is an MRI")


def test_unreadable_scans_are_flagged_and_skipped(grids, open_tab):
    grids.add_scan("d")
    for name in "ac":
        path = grids.scans / f"{name}.nii"
        path.write_bytes(path.read_bytes()[:1000])
    tab = open_tab(grids.serve())
    expect(tab.page.locator("#name")).to_have_text("b")
    tab.press_keys("n")
    expect(tab.page.locator("#name")).to_have_text("d")
    tab.expect_text("input", "⚠ a0/6 b⚠ c")
    tab.page.select_option("#input", index=0)
    tab.expect_text("error", "a.nii")
    expect(tab.page.locator("#input option:checked")).to_have_text("0/6 d")
    tab.press_keys("ArrowRight")
    tab.expect_text("position", "Section 2 of")


def test_window_preset_can_be_restored_after_a_right_drag(grids, open_tab):
    tab = open_tab(grids.serve())
    preset = tab.evaluate("editor.window")
    for restore_preset in (
        lambda: tab.page.select_option("#window", "Soft tissue"),
        lambda: tab.press_keys("w"),
        lambda: tab.press_keys("0"),
    ):
        tab.drag_between((800, 300), (850, 350), "right")
        expect(tab.page.locator("#window")).to_have_value("Custom window")
        restore_preset()
        tab.wait_until_idle()
        assert tab.evaluate("editor.window") == preset


def test_long_name_and_save_status_are_visible_with_13_classes(grids, open_tab):
    name = "0" + "_hospital_export" * 8 + "_followup"
    grids.add_scan(name)
    names = {label: f"a long organ name {label}" for label in range(1, 14)}
    grids.write_grid(replace(grids.read_grid(name), classes=tuple(names), names=names), name)
    tab = open_tab(grids.serve())
    tab.expect_text("name", name)
    for element_id in ("name", "status", "finish"):
        expect(tab.page.locator(f"#{element_id}")).to_be_in_viewport(ratio=1)
    assert tab.evaluate("document.documentElement.scrollHeight <= innerHeight")


def test_class_shortcuts_are_the_labels(grids, open_tab):
    grids.write_grid(replace(grids.read_grid(), classes=(2, 5, 7)))
    tab = open_tab(grids.serve())
    tab.press_keys("5")
    tab.click_point(14)
    assert grids.read_grid().sections[0].values[14] == 5


def test_failed_save_is_shown_blocks_finishing_and_is_retried(grids, open_tab, monkeypatch):
    def fail_write(path, text):
        raise OSError(f"{path}: cannot be written: No space left on device")

    tab = open_tab(grids.serve())
    with monkeypatch.context() as patch:
        patch.setattr(grid_files, "write_text", fail_write)
        tab.click_point(14, wait=False)
        tab.expect_text("error", "No space left")
        tab.page.keyboard.press("Enter")
        tab.expect_text("status", "1 change not saved")
    tab.expect_text("status", "All changes saved")
    assert (grids.read_hits(), grids.list_finished_sections()) == ([14], [])


def test_unsent_edit_and_position_survive_closing_the_tab_and_the_server(grids, open_tab, wait_until):
    tab = open_tab(grids.serve())
    tab.press_keys("n", "ArrowRight", "w")
    wait_until(lambda: grids.service.project.state.position.get("window", {}).get("name") == "Liver")
    tab.pause_polling()
    grids.stop_server()
    tab.click_point(14, wait=False)
    tab.expect_text("error", "not answering")
    tab.page.close()
    tab = open_tab(grids.serve())
    tab.expect_text("position", "Section 2 of")
    expect(tab.page.locator("#window")).to_have_value("Liver")
    assert grids.read_hits(1, "b") == [14]


def test_click_while_a_section_loads_is_refused(grids, open_tab, monkeypatch, wait_until):
    tab = open_tab(grids.serve())
    render_slice = GridAnnotationService.render_slice
    releases = []

    def render_slowly(*args):
        wait_until(lambda: releases)
        return render_slice(*args)

    monkeypatch.setattr(GridAnnotationService, "render_slice", render_slowly)
    tab.page.keyboard.press("n")
    tab.click_point(14, wait=False)
    tab.page.keyboard.press("Enter")
    tab.expect_text("notice", "Still loading")
    releases.append(True)
    tab.wait_until_idle()
    assert [grids.read_grid(name).labelled_point_count for name in "ab"] == [0, 0]
