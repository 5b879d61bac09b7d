"""Thresholding models, generated inputs and edits, so that tests of output directories need no network."""

import csv
import json
import os
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jinja2
import numpy as np
import scipy
import tifffile
from PIL import Image

from dotseg.core.hardware import Hardware
from dotseg.core.nuclei.instances import extract_instances
from dotseg.datamodules.volumes.nifti import write_nifti
from dotseg.inference.nuclei.model import NucleiModel
from dotseg.inference.volumes.model import ScanPrediction
from dotseg.launch.runs.loading import open_nuclei_model
from dotseg.postprocess.nuclei.calibration import Calibration
from dotseg.postprocess.nuclei.out_of_distribution import ReferenceStatistics
from dotseg.postprocess.volumes.soft_mask import SoftMask

CPU = Hardware(accelerator="cpu")
IMAGE_SHAPE = (48, 96)
NUCLEUS_SIDE_PX = 8
SCAN_SHAPE = (16, 16, 12)
SCAN_AFFINE = np.diag([5.0, 5.0, 4.0, 1.0])
VOXEL_ML = 0.1
NUCLEI_CLASSES = {"model": ["tumour", "stroma"], "other_model": ["cell"]}
# The nucleus count or the organ voxel count of each input that a stub has predicted, in order.
predicted_counts = []
compile_template = cache(jinja2.Template)  # compiling the report takes longer than all else in a stub's command


class ThresholdDetector:
    """Detects dark components, and gives them the first class."""

    scale = 1.0

    def __init__(self, classes):
        self.classes = classes

    def detect(self, image, zoom):
        labels, count = scipy.ndimage.label(image.min(2) < 100)
        predicted_counts.append(count)
        return [replace(nucleus, score=0.99, category=self.classes[0]) for nucleus in extract_instances(labels)]


@cache
def load_nuclei_stub(path, hardware=None):
    stored = replace(
        open_nuclei_model(Path("starter")),
        fingerprint=f"{path.name:_<16}",
        calibration=Calibration(),
        min_score=0.5,
        um_per_px=None,
        radius_px=NUCLEUS_SIDE_PX / 2,
        estimates_scale=False,
        count_errors={},
        reference_statistics=ReferenceStatistics(),
        starter_directory=None,
    )
    detector = ThresholdDetector(NUCLEI_CLASSES[path.name])
    with mock.patch("dotseg.inference.nuclei.calibrated_detector.load_detector", return_value=detector):
        return NucleiModel(stored, CPU)


def load_volume_stub(path, hardware=None):
    def predict_scan(scan, cropped_scan):
        labels = (scan.read_intensities() > 150).astype(np.uint8)
        predicted_counts.append(int(labels.sum()))
        return ScanPrediction(SoftMask.from_labels(labels), {1: []})

    return SimpleNamespace(
        fingerprint=f"{path.name:_<16}",
        hardware=CPU,
        plan=SimpleNamespace(sequences=1),
        classes=[1],
        names={1: "liver"},
        predict_scan=predict_scan,
        compute_interval_ml=lambda label, volume_ml: (0.9 * volume_ml, 1.1 * volume_ml),
    )


@contextmanager
def use_stub_models():
    """Make `predict` accept the model paths `model` and `other_model`."""
    predicted_counts.clear()
    with (
        mock.patch("dotseg.launch.commands.nuclei.predict.load_nuclei_model", load_nuclei_stub),
        mock.patch("dotseg.launch.commands.volumes.predict.load_volume_model", load_volume_stub),
        mock.patch("jinja2.Template", compile_template),
    ):
        yield


def write_image(path, nucleus_count, um_per_px=None):
    """Write an image with up to 6 square nuclei. Nucleus i covers x from 4 + 15 i, and y from 8."""
    image = np.full((*IMAGE_SHAPE, 3), (230, 180, 210), np.uint8)
    for index in range(nucleus_count):
        left = 4 + 15 * index
        image[8 : 8 + NUCLEUS_SIDE_PX, left : left + NUCLEUS_SIDE_PX] = (60, 30, 120)
    path.parent.mkdir(parents=True, exist_ok=True)
    if um_per_px:
        tifffile.imwrite(path, image, resolution=(1e4 / um_per_px,) * 2, resolutionunit="centimeter")
    else:
        Image.fromarray(image).save(path)


def create_mask(length):
    """Return a mask with an organ of `4 * length` voxels."""
    mask = np.zeros(SCAN_SHAPE, np.uint8)
    mask[4 : 4 + length, 6:8, 5:7] = 1
    return mask


def write_scan(path, organ_length):
    write_nifti(path, 50 + 200 * create_mask(organ_length), SCAN_AFFINE)


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_column(path, column):
    return [row[column] for row in read_rows(path)]


def read_visible_files(directory):
    """Return the contents of the files that are not hidden, by relative path."""
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in paths.items() if "/." not in f"/{name}"}


def list_temporary_files(directory):
    return [*directory.rglob("*.draft.*"), *directory.glob(".dotseg/drafts/*")]


@contextmanager
def edit_features(path):
    """Yield the features of a GeoJSON file, and save them afterwards."""
    content = json.loads(path.read_text())
    yield content["features"]
    path.write_text(json.dumps(content))


def create_feature(shape, **properties):
    return {"type": "Feature", "geometry": shape.__geo_interface__, "properties": properties}


class Killed(BaseException):
    """Stands for the end of the process."""


@contextmanager
def kill_at_file_operation(operation_index, can_clean_up):
    """Raise `Killed` before a rename or a deletion, and suppress it. The yielded `is_killed` tells if it was reached.

    Without `can_clean_up` every later operation raises too, so the disk stays as SIGKILL would leave it.
    """
    state = SimpleNamespace(is_killed=False, remaining_count=operation_index)

    def wrap_operation(operation):
        def run_operation(path, *args, **kwargs):
            if not str(path).endswith(".lock"):  # the operating system releases the locks of a dead process
                if state.is_killed and not can_clean_up:
                    raise Killed
                if operation.__name__ != "mkdir" and os.path.lexists(path) and not state.is_killed:
                    state.is_killed = state.remaining_count == 0
                    state.remaining_count -= 1
                    if state.is_killed:
                        raise Killed
            return operation(path, *args, **kwargs)

        return run_operation

    operations = {name: wrap_operation(getattr(os, name)) for name in ("replace", "rename", "unlink", "mkdir", "rmdir")}
    with mock.patch.multiple(os, **operations), suppress(Killed):
        yield state
