"""The volume model that `dotseg.load` returns."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.hardware import Hardware
from dotseg.core.volumes.modality import infer_modality
from dotseg.datamodules.volumes.cropped_scan import CroppedScan
from dotseg.datamodules.volumes.scans import MAX_VOXELS, Scan, make_scan_from_array, open_scan
from dotseg.datamodules.volumes.sources import ScanSource
from dotseg.inference.volumes.network import get_member_directories, load_network
from dotseg.inference.volumes.stored_model import StoredVolumeModel
from dotseg.postprocess.volumes.out_of_distribution import compute_organ_features, count_blank_slices
from dotseg.postprocess.volumes.soft_mask import SoftMask

_MAX_ZERO_FRACTION = 0.1  # of a scan's voxels, for a plan that does not exclude zero padding
_MAX_THICKNESS_RATIO = 1.6  # relative to the thickest training slices


class ScanPrediction(NamedTuple):
    """The segmentation of one scan."""

    mask: SoftMask  # class numbers on all of the scan's voxels, in RAS axis order
    flags: dict[int, list[str]]  # the reasons to review the result, by class number


class VolumeModel:
    """A trained volume model, which segments organs in CT or MRI scans.

    Pickling stores only the model's path, so that another rank loads the weights onto its device.

    Attributes:
        classes: The class numbers that it predicts.
        names: The name of each class that has one, by class number.
    """

    def __init__(self, stored: StoredVolumeModel, hardware: Hardware) -> None:
        self.stored = stored
        self.hardware = hardware
        self.path = stored.path
        self.fingerprint = stored.fingerprint
        self.plan = stored.plan
        self.calibration = stored.calibration
        self.classes = list(stored.plan.classes)
        self.names = stored.plan.names
        self.network = load_network(get_member_directories(stored.directory, self.plan), self.plan, hardware)

    def __reduce__(self) -> tuple[Any, ...]:
        return VolumeModel, (self.stored, self.hardware)

    def predict(self, scan: np.ndarray | str | os.PathLike[str], affine: np.ndarray | None = None) -> np.ndarray:
        """Segment one scan.

        Args:
            scan: A path, or a 3-D array. Several sequences lie along a fourth axis.
            affine: For an array only: the 4x4 matrix from voxel indices to RAS millimetres, as in nibabel.

        Returns:
            Class numbers, with 0 for background, in the scan's stored shape and axis order.
        """
        if isinstance(scan, np.ndarray) == (affine is None):
            raise DotsegError("give either a path, or an array with its affine")
        if isinstance(scan, np.ndarray):
            opened = make_scan_from_array(scan, np.asarray(affine, float))
        else:
            opened = open_scan(Path(scan))
        labels = self.predict_scan(opened, CroppedScan.from_scan(opened)).mask.labels
        return opened.geometry.from_ras(labels)

    def predict_source(self, source: ScanSource) -> SoftMask:
        """Open and segment a scan, and return its mask in RAS axis order."""
        scan = open_scan(source)
        return self.predict_scan(scan, CroppedScan.from_scan(scan)).mask

    def predict_scan(self, scan: Scan, cropped_scan: CroppedScan) -> ScanPrediction:
        """Segment an opened scan, and flag out-of-distribution inputs and results.

        Raises:
            DotsegError: If the scan's modality, number of sequences or physical size does not suit the model.
        """
        from dotseg.datamodules.volumes.preprocess import preprocess_scan  # these import torch
        from dotseg.lightning_modules.volumes.inference import map_to_class_numbers, predict_segmentation

        self._validate_scan(scan, cropped_scan)
        geometry = cropped_scan.geometry
        image = preprocess_scan(cropped_scan.sequences, geometry, self.plan)
        mask, uncertainties = predict_segmentation(self.network, image, geometry.shape, self.calibration.corrections)
        features = compute_organ_features(image, mask.labels, geometry.voxel_ml, uncertainties)
        scan_flags = [*scan.flags, *self._compute_scan_flags(cropped_scan)]
        flags = {}
        for label, (class_number, reference) in enumerate(zip(self.classes, self.calibration.usual, strict=True), 1):
            organ_flags = reference.get_flags(features[label]) if label in features else []
            failure = self.calibration.corrections[label - 1].failure
            flags[class_number] = [*([failure] if failure else []), *scan_flags, *organ_flags]
        mask = mask._replace(labels=map_to_class_numbers(mask.labels, self.plan))
        return ScanPrediction(SoftMask(*map(cropped_scan.pad_to_uncropped_shape, mask)), flags)

    def compute_interval_ml(self, class_number: int, volume_ml: float) -> tuple[float, float] | None:
        """Compute the 95% prediction interval of a volume, or None where validation does not support one."""
        correction = self.calibration.corrections[self.classes.index(class_number)]
        return correction.compute_interval_ml(volume_ml)

    def has_interval_limits(self, class_number: int) -> bool:
        """Return whether a class's interval is limited to scans like the training ones. Before 0.3, none was."""
        return self.calibration.corrections[self.classes.index(class_number)].volume_range_ml is not None

    def _validate_scan(self, scan: Scan, cropped_scan: CroppedScan) -> None:
        sequence_count = len(cropped_scan.sequences)
        if sequence_count != self.plan.sequences:
            raise DotsegError(
                f"{scan.source}: has {sequence_count} sequence(s), and the model learnt from {self.plan.sequences}"
            )
        if self.stored.check_modality:
            self._check_modality(scan, cropped_scan)
        shape = self.plan.to_voxel_shape(self.plan.compute_cell_shape(cropped_scan.geometry))
        if math.prod(shape) > MAX_VOXELS:
            raise DotsegError(f"{scan.source}: would have shape {shape} at the model's spacing; check its voxel size")

    def _check_modality(self, scan: Scan, cropped_scan: CroppedScan) -> None:
        """Reject a scan that is clearly of the other modality. One that could be either is accepted."""
        expected_modality = "ct" if self.plan.window_hu else "mri"
        if infer_modality(cropped_scan.intensities, scan.header_modality) in (None, expected_modality):
            return
        mismatch = "CT, and this scan does not look" if expected_modality == "ct" else "MRI, and this scan looks"
        raise DotsegError(
            f"{scan.source}: the model is for {mismatch} like CT; "
            "to skip this check, set `modality` in the run's config.yaml"
        )

    def _compute_scan_flags(self, cropped_scan: CroppedScan) -> list[str]:
        """Compute the flags that apply to every class."""
        flags = self._compute_zero_padding_flags(cropped_scan)
        if blank_slice_count := max(map(count_blank_slices, cropped_scan.sequences)):
            flags.append(f"{blank_slice_count} slices within the scan are blank")
        if self.calibration.thickest_mm:
            thickness_mm = cropped_scan.geometry.spacing_mm.max()
            max_training_mm = self.calibration.thickest_mm[1]
            reference_mm = max([max_training_mm, *(self.plan.spacing_mm or ())])
            if thickness_mm > _MAX_THICKNESS_RATIO * reference_mm:
                flags.append(
                    f"its slices are {thickness_mm:.2g} mm, and the training scans' at most {max_training_mm:.2g} mm"
                )
        return flags

    def _compute_zero_padding_flags(self, cropped_scan: CroppedScan) -> list[str]:
        """Flag a zero-padded MRI scan if the plan's intensity normalisation includes background voxels."""
        if self.plan.window_hu or self.plan.ignores_background:
            return []
        zero_fraction = 1 - np.count_nonzero(cropped_scan.intensities) / math.prod(cropped_scan.uncropped_shape)
        if zero_fraction < _MAX_ZERO_FRACTION:
            return []
        if cropped_scan.intensities.shape == cropped_scan.uncropped_shape:
            return ["it is partly zeros, which a model of dotseg 0.1 takes for tissue; train the model again"]
        return ["its padding was cut off; if the model's own scans had such padding, train the model again"]
