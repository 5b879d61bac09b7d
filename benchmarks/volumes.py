"""Comparing dotseg with nnU-Net, when both train on the same grid points for the same time."""

import shutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measure import DOTSEG, Measurement, measure_command
from benchmarks.workspace import (
    PEER_SCRIPT_DIRECTORY,
    TrainedModel,
    Workspace,
    build_dotseg_command,
    fingerprint_dotseg_source,
)
from dotseg.core.files import write_json
from dotseg.core.fingerprints import fingerprint_files
from dotseg.datamodules.directories import find_files
from dotseg.datamodules.volumes.cases import BACKGROUND, UNKNOWN, build_grid_target, find_cases_with_grids
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.datamodules.volumes.sources import SCAN_SUFFIXES, list_source_files
from dotseg.launch.commands.volumes.evaluate import score_predictions
from dotseg.launch.experiments.tables import ResultTable

_NNUNET_SCRIPT = PEER_SCRIPT_DIRECTORY / "run_nnunet.py"
_IGNORE_LABEL = 2
_BUDGET_FRACTIONS = (1 / 15, 1 / 6)  # dotseg's shorter training budgets, relative to nnU-Net's
_FLOAT32_SCAN_COUNT = 2  # nnU-Net would take too long on the whole test set


class OrganDataset(NamedTuple):
    """Scans of one organ, with full masks."""

    name: str
    modality: str  # nnU-Net's channel name
    directory: Path  # train/ and test/, with images/ and labels/


class Evaluation(NamedTuple):
    """The prediction time and the Dice of one model on test scans."""

    measurement: Measurement
    dice: float


class VolumeComparison:
    """Simulates grids from an organ's training masks, and trains both tools on them for `minutes`."""

    def __init__(self, workspace: Workspace, organ: OrganDataset, minutes: float) -> None:
        self.workspace = workspace
        self.organ = organ
        self.minutes = minutes
        self.scan_directory = organ.directory / "train/images"
        self.grid_directory = workspace.create_empty_directory(f"grids-{organ.name}")
        grid_options = "--stride", 9, "--from-masks", organ.directory / "train/labels", "--merge-labels"
        measure_command(*DOTSEG, "volume", "grid", self.scan_directory, *grid_options, "--out", self.grid_directory)
        self.data_fingerprint = fingerprint_files([self.scan_directory, self.grid_directory])
        self.test_labels = find_files([organ.directory / "test/labels"], SCAN_SUFFIXES)
        self._get_evaluation = cache(self._evaluate_model)

    def compare_training(self) -> ResultTable:
        """Tabulate the full budget, and then dotseg's shorter ones until it reaches nnU-Net's Dice.

        Both tools train and predict in the CPU's fastest floating-point format.
        """
        precision = self.workspace.precisions[-1]
        scan_count = len(self.test_labels)
        peer_path, peer_training = self._train_model("nnU-Net", self.minutes)
        target_dice = self._get_evaluation("nnU-Net", peer_path, precision, scan_count).dice
        rows = [["nnU-Net", f"{self.minutes:g}", str(peer_training), f"{target_dice:.3f}", ""]]
        for fraction in (1, *_BUDGET_FRACTIONS):
            minutes = fraction * self.minutes
            model_path, training = self._train_model("dotseg", minutes)
            dice = self._get_evaluation("dotseg", model_path, precision, scan_count).dice
            speedup = f"{60 * self.minutes / training.seconds:.1f}x" if dice >= target_dice else "not reached"
            rows.append(["dotseg", f"{minutes:g}", str(training), f"{dice:.3f}", speedup])
            if fraction < 1 and dice >= target_dice:
                break
        header = ["tool", "budget in minutes", "training", "test Dice", "speed-up to nnU-Net's Dice"]
        return ResultTable("volume_training", f"Training on the {self.organ.name}, in {precision}", header, rows)

    def compare_prediction(self, model_path: Path | None = None) -> ResultTable:
        """Tabulate both tools' prediction time and Dice in each precision. `model_path` replaces dotseg's model."""
        nnunet_path = self._train_model("nnU-Net", self.minutes).directory
        model_path = model_path or self._train_model("dotseg", self.minutes).directory
        rows = []
        for precision in reversed(self.workspace.precisions):
            scan_count = _FLOAT32_SCAN_COUNT if precision == "float32" else len(self.test_labels)
            nnunet = self._get_evaluation("nnU-Net", nnunet_path, precision, scan_count)
            dotseg = self._get_evaluation("dotseg", model_path, precision, scan_count)
            speedup = f"{nnunet.measurement.seconds / dotseg.measurement.seconds:.1f}x"
            rows.append(["nnU-Net", precision, str(scan_count), str(nnunet.measurement), f"{nnunet.dice:.3f}", ""])
            rows.append(["dotseg", precision, str(scan_count), str(dotseg.measurement), f"{dotseg.dice:.3f}", speedup])
        header = ["tool", "precision", "test scans", "whole command", "Dice", "speed-up"]
        return ResultTable("volume_prediction", f"Predicting the {self.organ.name}", header, rows)

    def _train_model(self, tool: str, minutes: float) -> TrainedModel:
        precision = self.workspace.precisions[-1]

        def run_training(model_directory: Path) -> Measurement:
            if tool == "nnU-Net":
                self._write_nnunet_dataset(model_directory / "raw/Dataset001_Dots")
                return measure_command(*self._build_nnunet_command(precision), "train", model_directory, minutes)
            inputs = self.scan_directory, self.grid_directory
            options = "--out", model_directory, "--minutes", f"{minutes:g}"
            return measure_command(*build_dotseg_command(precision), "volume", "train", *inputs, *options)

        code_fingerprint = fingerprint_dotseg_source() if tool == "dotseg" else fingerprint_files([_NNUNET_SCRIPT])
        fingerprints = code_fingerprint, self.data_fingerprint
        return self.workspace.ensure_trained_model(f"{self.organ.name}-{tool}-{minutes:g}", fingerprints, run_training)

    def _evaluate_model(self, tool: str, model_directory: Path, precision: str, scan_count: int) -> Evaluation:
        """Predict and score the first `scan_count` test scans."""
        output_directory = self.workspace.create_empty_directory("predictions")
        label_files = dict(list(self.test_labels.items())[:scan_count])
        scans = [self.organ.directory / "test/images" / path.name for path in label_files.values()]
        if tool == "nnU-Net":
            input_directory = self.workspace.create_empty_directory("inputs")
            _copy_scans_for_nnunet(scans, input_directory)
            command = self._build_nnunet_command(precision)
            measurement = measure_command(*command, "predict", model_directory, input_directory, output_directory)
        else:
            arguments = "volume", "predict", model_directory, *scans, "--out", output_directory
            measurement = measure_command(*build_dotseg_command(precision), *arguments)
        return Evaluation(measurement, score_predictions(label_files, output_directory, merge_labels=True)["dice"])

    def _build_nnunet_command(self, precision: str) -> tuple[object, ...]:
        return self.workspace.ensure_peer_python("torch"), _NNUNET_SCRIPT, precision

    def _write_nnunet_dataset(self, dataset_directory: Path) -> None:
        """Write nnU-Net's raw format, with its ignore label on every voxel that is not a grid point."""
        cases = find_cases_with_grids(self.scan_directory, self.grid_directory)
        scans = [path for case in cases for path in list_source_files(case.scan)]
        _copy_scans_for_nnunet(scans, dataset_directory / "imagesTr")
        for case in cases:
            codes = build_grid_target(case.read_grid(), [1], merge_labels=True)
            labels = np.where(codes == UNKNOWN, _IGNORE_LABEL, codes - BACKGROUND).astype(np.uint8)
            open_scan(case.scan).write_labels(dataset_directory / "labelsTr" / f"{case.name}.nii.gz", labels)
        description = {
            "channel_names": {"0": self.organ.modality},
            "labels": {"background": 0, "organ": 1, "ignore": _IGNORE_LABEL},
            "numTraining": len(cases),
            "file_ending": ".nii.gz",
        }
        write_json(dataset_directory / "dataset.json", description)


def _copy_scans_for_nnunet(scans: Sequence[Path], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for scan in scans:
        shutil.copyfile(scan, directory / scan.name.replace(".nii.gz", "_0000.nii.gz"))
