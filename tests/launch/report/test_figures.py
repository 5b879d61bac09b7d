"""The figures in reports: markers, frames, colours, orientation and proportions."""

from types import SimpleNamespace

import numpy as np
import pytest

from dotseg.core.colours import HIGHLIGHT_COLOUR, assign_class_colours, assign_organ_colours
from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import Instance
from dotseg.core.volumes.geometry import Geometry
from dotseg.core.volumes.grid import Grid, Section
from dotseg.launch.report.nuclei_figures import draw_error_figure, select_worst_images
from dotseg.launch.report.volume_figures import draw_grid_figure, select_worst_slice
from dotseg.postprocess.nuclei.figures import DAB_POSITIVE_COLOUR, render_overlay
from dotseg.postprocess.nuclei.metrics.clicks import ClickScores
from dotseg.postprocess.volumes import overlays

from .pages import count_pixels

CLASSES = ["stroma", "tumour"]
GREY = np.full((60, 240, 3), 128, np.uint8)
NUCLEI = [Instance(x, 20, np.ones((21, 21), bool), 0.9, "tumour") for x in (10, 60, 110)]


def test_error_figure_scores_classes_frames_the_tile_and_leaves_nuclei_uncovered():
    is_scored = np.zeros((60, 240), bool)
    is_scored[:, :210] = True
    clicks = Clicks(np.array([(20, 30), (70, 30), (170, 30)]), ["tumour", "stroma", "tumour"])
    scores = ClickScores()
    scores.add_image("one miss", Clicks(np.array([(5, 5)]), ["tumour"]), [], is_scored)
    scores.add_image("tile", clicks, NUCLEI, is_scored)
    assert select_worst_images(scores) == ["tile", "one miss"]

    tile = SimpleNamespace(
        name="tile", image_name="slide", box_xyxy=(2000, 0, 2240, 60), get_annotated_mask=lambda _: is_scored
    )
    figure = draw_error_figure(tile, GREY, clicks, NUCLEI, scores, CLASSES)
    assert figure.title.startswith("slide, tile at x 2,000, y 0: 1 missed, 1 extra, 1 in another class")
    assert "stroma 0 for 1 clicked (F1 0.00); tumour 3 for 2 clicked (F1 0.40)" in figure.title
    plain, panel = figure.panels.values()
    assert np.array_equal(plain, GREY)
    assert [count_pixels(panel[:, x - 20 : x + 21], HIGHLIGHT_COLOUR) > 0 for x in (20, 70, 120, 170)] == [
        False,
        True,
        True,
        True,
    ]
    assert (panel[23:38, 113:128] == 128).all()
    assert tuple(panel[20, 15]) == assign_class_colours(CLASSES)["tumour"]
    assert panel[5, [200, 209, 220], 0].tolist() == [128, 255, 64]


@pytest.mark.parametrize("classes", [["tumour"], CLASSES])
def test_only_dab_positive_nuclei_have_its_colour(classes):
    overlay = render_overlay(GREY, NUCLEI, None, classes, np.array([0, 1, 0]))
    assert [count_pixels(overlay[nucleus.window], DAB_POSITIVE_COLOUR) > 0 for nucleus in NUCLEI] == [
        False,
        True,
        False,
    ]
    assert (tuple(overlay[20, 65]) == assign_class_colours(classes)["tumour"]) == (len(classes) > 1)


@pytest.mark.parametrize("x_direction", [1, -1])
def test_grid_and_mask_show_each_organ_on_its_side_in_its_colour(x_direction):
    geometry = Geometry((20, 20, 3), np.diag([x_direction, 1, 1, 1.0]))
    ras_labels = np.zeros(geometry.shape, np.uint8)
    ras_labels[12:18, 6:14], ras_labels[2:8, 6:14] = 6, 7  # 6 is on the patient's right
    sections = (Section(1, (0, 0), np.zeros(100, np.int32)),)
    grid = Grid(geometry, 2, (2, 2), 3, (6, 7), sections).fill_from_labels(geometry.from_ras(ras_labels), (6, 7))
    intensities = np.zeros(geometry.shape, np.float32)
    case = SimpleNamespace(name="scan", read_grid=lambda: grid, read_sequences=lambda: [intensities])
    grid_panel = draw_grid_figure(case, "points", [6, 7]).panels["grid"]
    montage = overlays.render_mask_montage(intensities, ras_labels, [6, 7], geometry, np.s_[0:20, 0:20, 0:3])
    for panel in (grid_panel, montage[:, :360]):
        halves = np.split(panel, 2, axis=1)
        presence = [
            [count_pixels(half, colour) > 0 for half in halves] for colour in assign_organ_colours([6, 7]).values()
        ]
        assert presence == [[True, False], [False, True]]


@pytest.mark.parametrize(("has_orientation", "expected_sides"), [(True, {"R", "A"}), (False, set())])
def test_montage_spans_the_mask_with_stored_slice_numbers_and_sides(monkeypatch, has_orientation, expected_sides):
    texts = []
    monkeypatch.setattr(overlays, "draw_text", lambda image, text, origin_xy: texts.append(text))
    geometry = Geometry((8, 8, 40), np.diag([1, 1, -2, 1.0]), has_orientation)
    stored_labels = np.zeros(geometry.shape, np.uint8)
    stored_labels[2:5, 2:5, 10:16] = 1
    box = np.s_[0:8, 0:8, 5:35]
    overlays.render_mask_montage(np.zeros((8, 8, 30)), geometry.to_ras(stored_labels), [1], geometry, box)
    assert set(texts) == {f"slice {index}" for index in range(10, 16)} | expected_sides


def test_thick_slices_keep_their_proportions():
    geometry = Geometry((30, 30, 10), np.diag([1, 1, 3, 1.0]))
    labels = np.ones(geometry.shape, np.int16)
    view = select_worst_slice(np.zeros(geometry.shape), labels, labels, 1, geometry)
    panel = overlays.render_slice_overlay(view.image, view.prediction, [(0, 255, 0)], view.frame, view.target)
    assert panel.shape == (520, 520, 3)
