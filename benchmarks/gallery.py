"""A simulated user who labels classes, in the gallery or by correcting whole tiles, until a mean class F1 is reached.

python -m benchmarks.gallery DATA    # DATA has train/ and test/, with images/ and clicks/ that have classes

Both ways refit the same classifier on the starter's detections, after each tile or each ten nuclei.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dotseg.core.nuclei.clicks import Clicks
from dotseg.datamodules.nuclei.directory import match_images_with_clicks
from dotseg.datamodules.nuclei.images.files import find_images
from dotseg.launch.annotate.boxes import is_inside_box
from dotseg.launch.annotate.gallery_choice import GalleryFit, Nucleus, fit_gallery_classifier, select_nucleus
from dotseg.launch.annotate.gallery_labels import Pixel
from dotseg.launch.annotate.gallery_pool import NucleusPool, PoolTile
from dotseg.launch.annotate.tile_images import TileImages
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.postprocess.nuclei.metrics.clicks import match_clicks

_TARGET_F1 = 0.6
_MAX_ACTIONS = 1500
_TRAINING_TILE_COUNT = 160
_REFIT_INTERVAL = 10
_SEEDS = range(20)


class Simulation:
    """The tiles of both splits, with the clicked class of each detection."""

    def __init__(self, data_directory: Path) -> None:
        self.clicks: dict[str, Clicks] = {}
        paths: dict[str, Path] = {}
        for split in ("train", "test"):
            images = data_directory / split / "images"
            paths |= {f"{split}/{name}": path for name, path in find_images([images]).items()}
            for image in match_images_with_clicks(images, data_directory / split / "clicks"):
                self.clicks[f"{split}/{image.name}"] = image.read_with_clicks()[1]
        self.classes = sorted({name for clicks in self.clicks.values() for name in clicks.classes})
        self.true_classes: dict[Nucleus, str] = {}
        tiles = self._detect_tiles(paths)
        self.training_tiles = [tile for tile in tiles if tile.name.startswith("train/")]
        self.test_tiles = [tile for tile in tiles if tile.name.startswith("test/")]

    def _detect_tiles(self, paths: dict[str, Path]) -> list[PoolTile]:
        training_paths = {name: path for name, path in paths.items() if name.startswith("train/")}
        pool = NucleusPool(TileImages(paths, None, NucleiConfig()), training_paths, seed=0)
        for _ in range(_TRAINING_TILE_COUNT):
            pool.add_random_tile()
        for name in paths.keys() - training_paths.keys():
            clicks = self.clicks[name]
            labels = dict(zip(map(tuple, clicks.points_xy.tolist()), clicks.classes, strict=True))
            while pool.add_labelled_tile({name: labels}):
                pass
        for tile in pool.tiles:
            clicks = self.clicks[tile.name]
            shape_hw = pool.images.open_image(tile.name).reader.shape_hw
            indices = match_clicks(clicks.points_xy, tile.detections, np.reshape(tile.pixels, (-1, 2)), shape_hw)
            for index in np.flatnonzero(tile.is_candidate & (indices >= 0)):
                self.true_classes[tile.name, tile.pixels[index]] = clicks.classes[indices[index]]
        return pool.tiles

    def predict_tile(self, tile: PoolTile, fit: GalleryFit | None) -> dict[Pixel, str]:
        """Return the class of each suggestion. Without a classifier, it is the tile's commonest."""
        if fit and fit.classifier:
            names = [self.classes[index] for index in fit.classifier.predict_classes(tile.features)[0]]
        else:
            names = [max(self.classes, key=self.count_clicks(tile).__getitem__)] * len(tile.pixels)
        return {tile.pixels[index]: names[index] for index in np.flatnonzero(tile.is_candidate)}

    def count_clicks(self, tile: PoolTile) -> Counter[str]:
        """Count the true clicks of each class in a tile."""
        clicks = self.clicks[tile.name]
        pairs = zip(clicks.points_xy.tolist(), clicks.classes, strict=True)
        return Counter(name for point, name in pairs if is_inside_box(tile.box, *point))

    def compute_test_f1(self, fit: GalleryFit | None) -> float:
        """Return the mean class F1 on the test images, or 0 without a classifier."""
        if not (fit and fit.classifier):
            return 0
        totals: Counter[str] = Counter()  # clicks and predictions
        matches: Counter[str] = Counter()
        for tile in self.test_tiles:
            predictions = self.predict_tile(tile, fit)
            totals += self.count_clicks(tile) + Counter(predictions.values())
            matches.update(
                name for pixel, name in predictions.items() if self.true_classes.get((tile.name, pixel)) == name
            )
        return float(np.mean([2 * matches[name] / totals[name] for name in self.classes]))

    def label_gallery(self, rng: np.random.Generator) -> Iterator[tuple[int, GalleryFit | None]]:
        """Yield the action count and the fit. Skipping a detection that has no click is an action too."""
        labels: dict[str, dict[Pixel, str]] = defaultdict(dict)
        taken: set[Nucleus] = set()
        fit = None
        while nucleus := select_nucleus(self.training_tiles, taken, fit, rng):
            taken.add(nucleus)
            if nucleus in self.true_classes:
                labels[nucleus[0]][nucleus[1]] = self.true_classes[nucleus]
            if len(taken) % _REFIT_INTERVAL == 0:
                fit = fit_gallery_classifier(self.training_tiles, labels, self.classes)
                yield len(taken), fit

    def label_tiles(self, rng: np.random.Generator) -> Iterator[tuple[int, GalleryFit | None]]:
        """Yield the action count and the fit. Each added, removed or reclassified nucleus is an action, as is Enter."""
        labels: dict[str, dict[Pixel, str]] = defaultdict(dict)
        action_count = 0
        fit = None
        for index in rng.permutation(len(self.training_tiles)):
            tile = self.training_tiles[index]
            suggestions = self.predict_tile(tile, fit)
            truth = {
                pixel: self.true_classes[tile.name, pixel]
                for pixel in suggestions
                if (tile.name, pixel) in self.true_classes
            }
            missed_count = max(self.count_clicks(tile).total() - len(truth), 0)
            action_count += sum(truth.get(pixel) != name for pixel, name in suggestions.items()) + missed_count + 1
            labels[tile.name] |= truth
            fit = fit_gallery_classifier(self.training_tiles, labels, self.classes)
            yield action_count, fit


def main(simulation: Simulation) -> None:
    """Print, for each way, the actions after which each seed first reaches the target."""
    for label_nuclei in (simulation.label_gallery, simulation.label_tiles):
        action_counts = []
        for seed in _SEEDS:
            for action_count, fit in label_nuclei(np.random.default_rng(seed)):
                if simulation.compute_test_f1(fit) >= _TARGET_F1 or action_count >= _MAX_ACTIONS:
                    action_counts.append(action_count)
                    break
        summary = f"median {np.median(action_counts):.0f}, mean {np.mean(action_counts):.0f}"
        print(f"{label_nuclei.__name__}: {summary}, of {sorted(action_counts)}", flush=True)


if __name__ == "__main__":
    main(Simulation(Path(sys.argv[1])))
