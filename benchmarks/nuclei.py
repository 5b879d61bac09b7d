"""Comparing dotseg, trained on clicks, with InstanSeg and StarDist, trained on full masks, on MoNuSeg."""

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
from PIL import Image

from benchmarks.measure import Measurement, measure_command
from benchmarks.workspace import (
    INT8,
    PEER_SCRIPT_DIRECTORY,
    TrainedModel,
    Workspace,
    build_dotseg_command,
    fingerprint_dotseg_source,
)
from dotseg.core.fingerprints import fingerprint_files
from dotseg.datamodules.directories import find_files
from dotseg.datamodules.nuclei.images.files import find_images
from dotseg.datamodules.nuclei.masks import LABEL_SUFFIXES
from dotseg.launch.commands.nuclei.evaluate import score_predictions
from dotseg.launch.experiments.tables import ResultTable

ENVIRONMENT_BY_PEER = {"StarDist": "stardist", "InstanSeg": "torch"}
_SLIDE_PX = 8_000
_BUDGET_FRACTIONS = (1 / 5, 1 / 2)  # dotseg's shorter training budgets, relative to the peers'


class Evaluation(NamedTuple):
    """One tool's test PQ in one precision, and its prediction time on the test images and on the slide."""

    pq: float
    on_images: Measurement
    on_slide: Measurement | None


class NucleiComparison:
    """Trains each tool for the same time, and compares accuracy, prediction time and time to accuracy.

    Args:
        data_directory: Has train/ and test/, with images/, labels/ and clicks_uniform/.
        minutes: Each tool's training budget.
        peers: Keys of `ENVIRONMENT_BY_PEER`.
    """

    def __init__(self, workspace: Workspace, data_directory: Path, minutes: float, peers: Sequence[str]) -> None:
        self.peers = peers
        self.workspace = workspace
        self.data_directory = data_directory
        self.minutes = minutes
        self.test_images = list(find_images([data_directory / "test/images"]).values())
        self.data_fingerprint = fingerprint_files(sorted(data_directory.glob("train/[!.]*")))
        self.slide_path = self._write_slide()

    def compare_prediction(self) -> ResultTable:
        """Tabulate each tool's test PQ and prediction times in each precision."""
        evaluations: dict[tuple[str, str], Evaluation] = {}
        for tool, precision in [*product([*self.peers, "dotseg"], self.workspace.precisions), ("dotseg", INT8)]:
            # Only the faster peer is compared, so the second skips the slide if it is slower on the images.
            first_peer = evaluations.get((self.peers[0], precision)) if tool != "dotseg" else None
            max_image_seconds = first_peer.on_images.seconds if first_peer else math.inf
            evaluations[tool, precision] = self._evaluate_tool(tool, precision, max_image_seconds)
        return self._build_prediction_table(evaluations)

    def _build_prediction_table(self, evaluations: dict[tuple[str, str], Evaluation]) -> ResultTable:
        rows = []
        for (tool, precision), evaluation in evaluations.items():
            image_cell = str(evaluation.on_images)
            slide_cell = str(evaluation.on_slide or "not run")
            if tool == "dotseg" and evaluation.on_slide:
                # No peer supports int8, so that row is compared with their fastest precision.
                peer_precisions = self.workspace.precisions if precision == INT8 else [precision]
                peers = [evaluations[key] for key in product(self.peers, peer_precisions)]
                image_cell += _format_speedup(evaluation.on_images, [peer.on_images for peer in peers])
                slide_cell += _format_speedup(evaluation.on_slide, [peer.on_slide for peer in peers if peer.on_slide])
            rows.append([tool, precision, f"{evaluation.pq:.3f}", image_cell, slide_cell])
        header = [
            "tool",
            "precision",
            "test PQ",
            f"{len(self.test_images)} test images",
            f"a slide of {_SLIDE_PX:,} px",
        ]
        title = "Predicting nuclei, with dotseg's speed-up over the faster peer"
        return ResultTable("nuclei_prediction", title, header, rows)

    def compare_training(self) -> ResultTable:
        """Tabulate the full budgets, and then dotseg's shorter ones until it reaches the better peer's PQ."""
        precision = self.workspace.precisions[-1]
        pq_by_tool = {tool: self._compute_test_pq(tool, self.minutes) for tool in (*self.peers, "dotseg")}
        target_pq = max(pq_by_tool[peer] for peer in self.peers)
        rows = [
            [tool, f"{self.minutes:g}", str(self._train_model(tool, self.minutes).measurement), f"{pq:.3f}", ""]
            for tool, pq in pq_by_tool.items()
        ]
        for fraction in _BUDGET_FRACTIONS:
            minutes = fraction * self.minutes
            training = self._train_model("dotseg", minutes).measurement
            pq = self._compute_test_pq("dotseg", minutes)
            speedup = f"{60 * self.minutes / training.seconds:.1f}x" if pq >= target_pq else "not reached"
            rows.append(["dotseg", f"{minutes:g}", str(training), f"{pq:.3f}", speedup])
            if pq >= target_pq:
                break
        header = ["tool", "budget in minutes", "training", "test PQ", "speed-up to the better peer's PQ"]
        return ResultTable("nuclei_training", f"Training on nuclei, in {precision}", header, rows)

    def _evaluate_tool(self, tool: str, precision: str, max_image_seconds: float) -> Evaluation:
        """Predict the test images and, unless they take `max_image_seconds` or longer, the slide."""
        model_directory = self._train_model(tool, self.minutes).directory
        self._predict_images(tool, precision, model_directory, self.test_images[:1])  # warms the page cache
        prediction_directory, on_images = self._predict_images(tool, precision, model_directory, self.test_images)
        pq = self._compute_pq(prediction_directory)
        if on_images.seconds >= max_image_seconds:
            return Evaluation(pq, on_images, None)
        _, on_slide = self._predict_images(tool, precision, model_directory, [self.slide_path])
        return Evaluation(pq, on_images, on_slide)

    def _compute_test_pq(self, tool: str, minutes: float) -> float:
        model_directory = self._train_model(tool, minutes).directory
        precision = self.workspace.precisions[-1]
        return self._compute_pq(self._predict_images(tool, precision, model_directory, self.test_images)[0])

    def _compute_pq(self, prediction_directory: Path) -> float:
        label_files = find_files([self.data_directory / "test/labels"], LABEL_SUFFIXES)
        return float(score_predictions(label_files, prediction_directory)["pq"])

    def _build_peer_command(self, peer: str, precision: str) -> tuple[object, ...]:
        return self.workspace.ensure_peer_python(ENVIRONMENT_BY_PEER[peer]), _get_script_path(peer), precision

    def _train_model(self, tool: str, minutes: float) -> TrainedModel:
        train_directory = self.data_directory / "train"
        precision = self.workspace.precisions[-1]

        def run_training(model_directory: Path) -> Measurement:
            if tool != "dotseg":
                command = self._build_peer_command(tool, precision)
                return measure_command(*command, "train", train_directory, model_directory, minutes)
            inputs = train_directory / "images", train_directory / "clicks_uniform"
            options = "--out", model_directory, "--minutes", minutes, "--no-starter"
            return measure_command(*build_dotseg_command(precision), "nuclei", "train", *inputs, *options)

        code_fingerprint = (
            fingerprint_dotseg_source() if tool == "dotseg" else fingerprint_files([_get_script_path(tool)])
        )
        fingerprints = code_fingerprint, self.data_fingerprint
        return self.workspace.ensure_trained_model(f"nuclei-{tool}-{minutes:g}", fingerprints, run_training)

    def _predict_images(
        self, tool: str, precision: str, model_directory: Path, images: list[Path]
    ) -> tuple[Path, Measurement]:
        output_directory = self.workspace.create_empty_directory("predictions")
        if tool == "dotseg":
            arguments = "nuclei", "predict", model_directory, *images, "--out", output_directory
            return output_directory, measure_command(*build_dotseg_command(precision), *arguments)
        command = self._build_peer_command(tool, precision)
        return output_directory, measure_command(*command, "predict", model_directory, output_directory, *images)

    def _write_slide(self) -> Path:
        """Write a mosaic of the test images as a JPEG-tiled TIFF, with no background that a tool could skip."""
        images = [np.asarray(Image.open(path).convert("RGB")) for path in self.test_images]
        slide = np.empty((_SLIDE_PX, _SLIDE_PX, 3), np.uint8)
        side_px = min(min(image.shape[:2]) for image in images)
        for index, (y, x) in enumerate(product(range(0, _SLIDE_PX, side_px), repeat=2)):
            window = slide[y : y + side_px, x : x + side_px]
            window[:] = images[index % len(images)][: window.shape[0], : window.shape[1]]
        path = self.workspace.create_empty_directory("slide") / "slide.tif"
        tifffile.imwrite(path, slide, tile=(512, 512), compression="jpeg")
        return path


def _get_script_path(peer: str) -> Path:
    return PEER_SCRIPT_DIRECTORY / f"run_{peer.lower()}.py"


def _format_speedup(measurement: Measurement, peer_measurements: list[Measurement]) -> str:
    fastest_peer_seconds = min(peer.seconds for peer in peer_measurements)
    return f"; {fastest_peer_seconds / measurement.seconds:.1f}x"
