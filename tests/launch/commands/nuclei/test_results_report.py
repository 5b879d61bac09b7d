"""The report on nuclei results."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile

from dotseg.core.colours import assign_class_colours
from dotseg.inference.nuclei.predictor import ImagePredictor
from dotseg.launch.annotate.uncertain_regions import read_uncertain_tiles
from dotseg.launch.commands.nuclei.predict import _add_class_uncertainty
from dotseg.launch.report.nuclei_results import write_images_report
from dotseg.launch.report.review_order import rank_for_review
from dotseg.launch.runs.results import RANKING_FILE, SUMMARY_FILE, ResultRecord
from dotseg.postprocess.nuclei.figures import EXCLUDED_COLOUR
from dotseg.postprocess.nuclei.tissue_map import EXCLUSION_LABELS, TissueMap
from dotseg.postprocess.nuclei.uncertainty import UncertaintyGrid

from ...report.pages import ParsedPage, count_pixels


def test_slide_gets_close_ups_a_density_map_its_exclusions_and_tiles_to_click(cli, stub_project, monkeypatch):
    pixels = np.full((384, 1280, 3), (230, 180, 210), np.uint8)
    for x in range(760, 1040, 20):
        pixels[100:108, x : x + 8] = (60, 30, 120)
    Path("slides").mkdir()
    tifffile.imwrite("slides/a.tif", pixels, tile=(128, 128), resolution=(2e4, 2e4), resolutionunit="centimeter")
    monkeypatch.setattr("dotseg.launch.commands.nuclei.result_files.SMALL_PIXELS", 0)
    predict = ImagePredictor.predict

    def predict_with_ink_and_uncertainty(self, *args):
        summary = predict(self, *args)
        summary.uncertainty_grid.add_detections(np.array([(900, 100)] * 9 + [(1200, 300)] * 3), np.full(12, 0.5), 0.5)
        return replace(summary, tissue=TissueMap(np.array([[EXCLUSION_LABELS["ink"], 1, 1, 1]], np.uint8)))

    monkeypatch.setattr(ImagePredictor, "predict", predict_with_ink_and_uncertainty)
    cli("nuclei", "predict", "model", "slides", "--out", "out", "--dab-threshold", 2.5)
    page = ParsedPage(Path("out/report.html"))
    close_up = next(image for caption, image in page.images.items() if "highest density" in caption)
    assert close_up.shape == (352, 352, 3)
    assert count_pixels(close_up, assign_class_colours(["tumour"])["tumour"]) > 14 * 28 / 2
    assert "nuclei per area" in page.images

    overview = page.images["the whole image"]
    assert count_pixels(overview[:, :160], EXCLUDED_COLOUR) > 1000 > count_pixels(overview[:, 170:300], EXCLUDED_COLOUR)
    assert "25.0% (pen or ink)" in page.text
    tiles = read_uncertain_tiles(Path("out"), ["a"])
    assert len(tiles) == 2
    assert page.has_in_order(*(f"a.tif {x1:,} to {x2:,} {y1:,} to {y2:,}" for _, (x1, y1, x2, y2) in tiles))
    assert re.search(r"model model \(.*0\.5 µm.*25% per image.*at least 2\.5.*min_score 0\.5", page.methods)


def create_record(name, lymphocyte_count, flags="", uncertainty=0.1):
    counts = {"tumour": 200 - lymphocyte_count, "lymphocyte": lymphocyte_count}
    rows = [
        {
            "region": "tissue",
            "class": label,
            "count": str(count),
            "flags": flags,
            "verdict": verdict,
            "verdict_reason": "F1 0.5",
        }
        for (label, count), verdict in zip(counts.items(), ("fit to count", "not fit"), strict=True)
    ]
    ranking = [{"nuclei": "200", "expected_mistakes": str(200 * uncertainty), "doubt": str(uncertainty)}]
    details = {"classes": list(counts), "class_counts": counts}
    return ResultRecord(name, "", name, rows={SUMMARY_FILE: rows, RANKING_FILE: ranking}, details=details)


def test_class_outlier_ranks_above_other_flags_and_every_image_has_a_reason(tmp_path):
    records = [create_record(f"sized{index}", 20, "its nuclei are wide") for index in range(9)]
    records += [
        create_record("plain", 25),
        create_record("unsure", 25, uncertainty=0.3),
        create_record("outlier", 198, uncertainty=0),
    ]
    reviews = rank_for_review(records)
    assert [review.record.name for review in reviews[:1] + reviews[-2:]] == ["outlier", "unsure", "plain"]
    write_images_report(tmp_path / "report.html", tmp_path, records, reviews, [], None)
    page = ParsedPage(tmp_path / "report.html")
    assert "Do not report the model's counts of lymphocyte" in page.verdict
    gallery = page.text.partition("Look at these first")[2]
    assert "outlier 198 of its 200 nuclei are called lymphocyte, against 10% in the median image" in gallery
    assert "unsure not flagged; the model expects 60 errors in 200 nuclei" in gallery

    write_images_report(tmp_path / "report.html", tmp_path, records[9:11], reviews[-2:], [], None)
    page = ParsedPage(tmp_path / "report.html")
    assert "None is flagged" in page.verdict
    assert "Look at these first" not in page.text


def test_uncertain_classes_raise_the_expected_errors_of_their_tile():
    grid = UncertaintyGrid((10, 20), 10)
    table = {"x": [5, 15], "y": [5, 5], "score": [1, 0.5], "probability_a": [1, 0.4], "probability_b": [0, 0.6]}
    _add_class_uncertainty(grid, [{name: np.array(values) for name, values in table.items()}])
    assert grid.expected_errors.tolist() == [[0, 0.2]]
