"""The validation and prediction steps that all detectors share."""

from itertools import compress
from typing import Any

import numpy as np

from dotseg.core.nuclei.instances import Instance, compute_centroids, renumber_labels
from dotseg.core.nuclei.outlines import sample_nearest_pixels
from dotseg.core.nuclei.predictions import FoundNuclei
from dotseg.lightning_modules.scheduled import ScheduledModule
from dotseg.postprocess.nuclei.calibration import Calibration
from dotseg.postprocess.nuclei.metrics.average_precision import AveragePrecision
from dotseg.postprocess.nuclei.metrics.overlap import compute_mask_overlaps
from dotseg.postprocess.nuclei.pipeline import postprocess_detections


class BaseDetectorModule(ScheduledModule):
    """The base of the detectors' LightningModules. A subclass implements `detect`.

    A validation or prediction batch is one whole image, as NumPy arrays:

    - `image`: (H, W, 3) uint8 RGB.
    - `zoom`: the factor that resamples it to the pixel size of the training images.
    - `labels`, for validation: (H, W) instance ids, with 0 for background and -1 for unannotated pixels.
    - `name`, for prediction: the image's name.

    Attributes:
        calibration: Maps raw scores to probabilities in `predict_step`. The default is the identity.
        min_score: The threshold of `predict_step` on calibrated scores, in [0, 1].
    """

    calibration = Calibration()
    min_score = calibration.min_score

    def detect(self, image: np.ndarray, zoom: float = 1.0) -> list[Instance]:
        """Return every detection in an (H, W, 3) uint8 image, with its raw score. They may overlap."""
        raise NotImplementedError

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Record the pixel size and channel of a dotseg datamodule's images, which `dotseg.load` needs."""
        images = getattr(getattr(self.trainer, "datamodule", None), "images", None)
        um_per_px = getattr(images, "um_per_px", None)
        checkpoint["training_images"] = {
            "um_per_px": float(um_per_px) if um_per_px else None,
            "channel": getattr(images, "channel", None),
        }

    def on_validation_epoch_start(self) -> None:
        """Reset the average precision."""
        self.average_precision = AveragePrecision()

    def validation_step(self, batch: dict[str, Any]) -> None:
        """Match one image's detections to its labels, ignoring those centred on unannotated pixels."""
        labels = batch["labels"]
        detections = self.detect(batch["image"], batch["zoom"])
        is_annotated = sample_nearest_pixels(labels, compute_centroids(detections)) >= 0
        detections = list(compress(detections, is_annotated))
        overlaps = compute_mask_overlaps(renumber_labels(labels.clip(0)), detections)
        scores = np.array([nucleus.score for nucleus in detections])
        self.average_precision.add_image(
            overlaps.true_indices, overlaps.predicted_indices, overlaps.iou, scores, len(overlaps.true_areas)
        )

    def on_validation_epoch_end(self) -> None:
        """Log `validation/mask_ap` and `validation/mask_ap50`, if the validation set contains a nucleus."""
        if self.average_precision.true_count:
            metrics = self.average_precision.compute_metrics()
            self.log_dict({"validation/mask_ap": metrics["ap"], "validation/mask_ap50": metrics["ap50"]})

    def predict_step(self, batch: dict[str, Any]) -> tuple[str, FoundNuclei]:
        """Return the image's name and its nuclei, post-processed as by a loaded model."""
        image = batch["image"]
        detections = self.detect(image, batch["zoom"])
        nuclei = postprocess_detections(detections, image.shape, self.calibration, self.min_score)
        return batch["name"], FoundNuclei.from_instances(nuclei, image.shape)
