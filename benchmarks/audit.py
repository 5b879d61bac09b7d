"""Coverage, bias and width of the audit's intervals, over many random samples of fully clicked images.

python -m benchmarks.audit RESULTS CLICKS [AUDIT_COUNT]
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from scipy.special import stdtrit

from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.table import Table, select_rows
from dotseg.launch.commands.nuclei.audit.drawing import read_auditable_results, read_counting_area, read_predictions
from dotseg.launch.commands.nuclei.audit.simulation import answer_tiles, read_truth
from dotseg.launch.commands.nuclei.stored_results import StoredResult
from dotseg.launch.runs.audit_files import AuditSettings, ImageSample, SampleDescription
from dotseg.launch.runs.audit_sample import AuditSample
from dotseg.postprocess.nuclei.audit import estimator, intervals
from dotseg.postprocess.nuclei.audit.frame import PROBABILITY_PREFIX, ImageFrame, compute_sampling_weights
from dotseg.postprocess.nuclei.audit.truth import snap_clicks_to_nuclei

TILE_COUNTS = (20, 40, 80, 160)
RARE_CLASS, RARE_FRACTION = "rare", 0.025
SMALL_TILE_PX = 64


class Image(NamedTuple):
    """An image's predicted nuclei and its true ones."""

    result: StoredResult
    nuclei: Table
    clicks: Clicks


def rank_classes(images: Sequence[Image]) -> list[tuple[str, int]]:
    """Return the true classes with their counts, commonest first."""
    return Counter(name for image in images for name in image.clicks.classes).most_common()


def replace_classes(nuclei: Table, classes: np.ndarray) -> Table:
    """Return the table with other classes, and without the model's class probabilities."""
    return {key: values for key, values in nuclei.items() if not key.startswith(PROBABILITY_PREFIX)} | {
        "class": classes
    }


def bias_model(images: Sequence[Image], rng: np.random.Generator) -> Iterator[Image]:
    """Give the smallest 10% to 40% of each image's nuclei the rarest class or, with one class, miss the palest."""
    classes = rank_classes(images)
    for result, nuclei, clicks in images:
        values = nuclei["area_px" if len(classes) > 1 else "haematoxylin_od"]
        is_wrong = values < np.quantile(values, rng.uniform(0.1, 0.4))
        if len(classes) > 1:
            yield Image(result, replace_classes(nuclei, np.where(is_wrong, classes[-1][0], nuclei["class"])), clicks)
        else:
            yield Image(result, select_rows(nuclei, ~is_wrong), clicks)


def add_rare_class(images: Sequence[Image], rng: np.random.Generator) -> Iterator[Image]:
    """Split `RARE_FRACTION` of all nuclei off the rarest class, with the model's errors in that class and some more."""
    classes = rank_classes(images)
    parent_class, parent_count = classes[-1]
    fraction = RARE_FRACTION * sum(count for _, count in classes) / parent_count
    for result, nuclei, clicks in images:
        nuclei_xy = np.column_stack([nuclei["x"], nuclei["y"]]).round().astype(int)
        clicks_xy = snap_clicks_to_nuclei(clicks.points_xy, nuclei_xy, result.record.details["radius_px"])
        is_rare_at = rng.random(result.record.details["shape_hw"][::-1]) < fraction
        is_rare = is_rare_at[*clicks_xy.T] & (np.array(clicks.classes) == parent_class)
        is_called_rare = np.where(rng.random(len(nuclei_xy)) < 0.8, is_rare_at[*nuclei_xy.T], is_rare_at[*-nuclei_xy.T])
        predicted = np.where(is_called_rare & (nuclei["class"] == parent_class), RARE_CLASS, nuclei["class"])
        true_classes = np.where(is_rare, RARE_CLASS, clicks.classes).tolist()
        yield Image(result, replace_classes(nuclei, predicted), Clicks(clicks.points_xy, true_classes))


def answer_all_tiles(images: Sequence[Image]) -> AuditSample:
    """Return an audit in which every tile is finished, with the tiles in the order of their indices."""
    classes = [name for name, _ in rank_classes(images)]
    frames = [
        ImageFrame.from_predictions(read_counting_area(result), nuclei, classes, result.record.details["radius_px"])
        for result, nuclei, _ in images
    ]
    description = SampleDescription(zone_regions=[[]], areas_mm2={})
    samples: list[ImageSample] = []
    for image, frame, weights in zip(images, frames, compute_sampling_weights(frames, len(classes)), strict=True):
        answers = answer_tiles(image.result, frame, range(len(weights)), image.clicks, classes)
        ranks = len(samples) + np.linspace(0, 0.5, len(weights))
        samples.append(ImageSample(Path(), image.result.record, description, frame, weights, ranks, answers))
    settings = AuditSettings(
        seed=0, planned_tile_count=0, model_classes=classes, classes=classes, total_class="all", is_simulated=True
    )
    return AuditSample(Path(), settings, samples)


def count_clicks_on_grid(images: Sequence[Image], classes: Sequence[str], side_px: float) -> np.ndarray:
    """Return the (tiles, classes) true counts in equal tiles of the analysed tissue."""
    counts = []
    for result, _, clicks in images:
        size_xy = np.array(result.record.details["shape_hw"][::-1])
        grid_xy = np.maximum(np.round(size_xy / side_px), 1).astype(int)
        cells = np.zeros((*grid_xy, len(classes)))
        np.add.at(cells, (*(clicks.points_xy * grid_xy // size_xy).T, list(map(classes.index, clicks.classes))), 1)
        mask = read_counting_area(result).candidate_mask.astype(np.float32)
        counts.append(cells[cv2.resize(mask, grid_xy.tolist(), interpolation=cv2.INTER_AREA).T > 0])
    return np.concatenate(counts)


def measure_model_free_widths(counts: np.ndarray, nucleus_count: float, rng: np.random.Generator) -> np.ndarray:
    """Return the mean width of Student's interval for each column, from uniform tiles that hold `nucleus_count`."""
    tile_count = round(nucleus_count / counts[:, -1].mean())
    deviations = np.mean([rng.choice(counts, tile_count, replace=False).std(0, ddof=1) for _ in range(300)], 0)
    standard_errors = deviations * len(counts) * np.sqrt(1 / tile_count - 1 / len(counts))
    return np.asarray(2 * stdtrit(tile_count - 1, 0.975) * standard_errors)


def simulate_audits(
    sample: AuditSample, statistics: estimator.TileStatistics, tile_count: int, audit_count: int
) -> Iterator[estimator.SampleFit]:
    """Yield the fits of independent samples, given the `statistics` of all tiles."""
    rng = np.random.default_rng(tile_count)
    for _ in range(audit_count):
        ranks = estimator.draw_ranks(sample.weights, rng)
        order = np.argsort(ranks)
        probabilities = estimator.compute_inclusion_probabilities(sample.weights, ranks, order, tile_count)
        drawn = estimator.TileStatistics(*(values[order[:tile_count]] for values in statistics))
        domain_indices = sample.domain_indices[order[:tile_count]]
        yield estimator.fit_sample(drawn, domain_indices, probabilities, sample.domain_features, sample.class_mapping)


def measure_coverage(estimates: Sequence[intervals.Estimates], truth: np.ndarray) -> np.ndarray:
    """Return the percentage of intervals that hold `truth`, for each quantity."""
    _, lows, highs = np.stack(estimates, 1)
    return np.asarray(100 * ((lows <= truth) & (truth <= highs)).mean(0))


def format_rows(scenario: str, images: Sequence[Image], audit_count: int) -> Iterator[str]:
    """Yield a Markdown row for each sample size and class, and for all classes together."""
    sample = answer_all_tiles(images)
    classes = sample.settings.classes
    class_sets = np.vstack([np.eye(len(classes)), np.ones(len(classes))]).astype(bool)
    names = [*classes, "all"][: len(classes) + (len(classes) > 1)]
    statistics = sample.compute_statistics(len(sample.order))
    tile_truth = statistics.counts @ class_sets.T
    image_masks = np.eye(len(images), dtype=bool)
    all_images = np.ones(len(images), bool)
    image_truth = image_masks[:, sample.domain_indices] @ tile_truth
    truth = tile_truth.sum(0)
    click_count = sum(len(image.clicks.classes) for image in images)
    print(f"{scenario}: {truth[-1]} of {click_count} clicks lie in the {len(tile_truth)} tiles", file=sys.stderr)
    model_errors = np.sum([(image.nuclei["class"][:, None] == classes).sum(0) for image in images], 0) @ class_sets.T
    model_errors = model_errors / truth - 1
    boxes = np.array([image.frame.get_box(index) for image, index in map(sample.get_tile, range(len(tile_truth)))])
    mean_side_px = np.sqrt(np.mean([np.prod(box[2:] - box[:2]) for box in boxes]))
    grids = [count_clicks_on_grid(images, classes, side_px) @ class_sets.T for side_px in (mean_side_px, SMALL_TILE_PX)]

    for tile_count in TILE_COUNTS:
        fits = list(simulate_audits(sample, statistics, tile_count, audit_count))
        counts = [intervals.estimate_counts(fit, all_images, class_sets) for fit in fits]
        shares = [intervals.estimate_shares(fit, all_images, class_sets, class_sets[-1]) for fit in fits]
        image_indices = np.arange(audit_count) % len(images)  # one image of each audit
        image_counts = [
            intervals.estimate_counts(fit, image_masks[index], class_sets)
            for fit, index in zip(fits, image_indices, strict=True)
        ]
        values, lows, highs = np.stack(counts, 1)
        nucleus_count = np.mean([fit.counts.sum() for fit in fits])
        widths = (highs - lows).mean(0)
        columns = [
            np.char.mod("%+.0f%%", 100 * model_errors),
            np.char.mod("%.1f", measure_coverage(counts, truth)),
            [*np.char.mod("%.1f", measure_coverage(shares, truth / truth[-1])[:-1]), ""] if len(names) > 1 else [""],
            np.char.mod("%.1f", measure_coverage(image_counts, image_truth[image_indices])),
            np.char.mod("%+.1f%%", 100 * (values.mean(0) / truth - 1)),
            np.char.mod("%.1f%%", 100 * values.std(0) / truth / np.sqrt(audit_count)),
            np.char.mod("%.0f%%", 100 * widths / 2 / truth),
            *(
                np.char.mod("%.2f", widths / measure_model_free_widths(grid, nucleus_count, np.random.default_rng(0)))
                for grid in (tile_truth, *grids)
            ),
        ]
        for index, name in enumerate(names):
            cells = [scenario, f"{tile_count}", f"{nucleus_count:.0f}", name, *(column[index] for column in columns)]
            yield f"| {' | '.join(cells)} |"


SCENARIOS: dict[str, Callable[[Sequence[Image], np.random.Generator], Iterator[Image]]] = {
    "as predicted": lambda images, _: iter(images),
    "biased": bias_model,
    "rare class": add_rare_class,
}


def read_images(results_directory: Path, clicks: Path) -> list[Image]:
    """Read each result with its clicks."""
    results = read_auditable_results(results_directory)
    clicks_by_name = read_truth(results, clicks)
    return [Image(result, read_predictions(result), clicks_by_name[result.record.name]) for result in results]


def main(results_directory: Path, clicks: Path, audit_count: int = 1000) -> None:
    """Print a Markdown table. Widths are relative to model-free counting of as many nuclei, in three kinds of tile."""
    images = read_images(results_directory, clicks)
    titles = ["model", "tiles", "nuclei", "class", "model's error", "coverage: count", "share", "one image", "bias"]
    titles += ["its standard error", "half-width", "width: same tiles", "equal tiles", f"{SMALL_TILE_PX} px tiles"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for scenario, transform in SCENARIOS.items():
        for row in format_rows(scenario, list(transform(images, np.random.default_rng(0))), audit_count):
            print(row, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))
