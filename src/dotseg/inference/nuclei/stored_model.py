"""The description of a trained nuclei model on disk."""

from dataclasses import dataclass
from pathlib import Path

from dotseg.inference.stored_model import StoredModel
from dotseg.postprocess.nuclei.calibration import Calibration
from dotseg.postprocess.nuclei.out_of_distribution import ReferenceStatistics
from dotseg.postprocess.nuclei.verdicts import CountError


@dataclass(frozen=True, kw_only=True)
class StoredNucleiModel(StoredModel):
    """A nuclei detector with its calibration and the statistics of its training set.

    Attributes:
        min_score: The threshold on calibrated scores, in [0, 1].
        um_per_px: The pixel size of the training images, if known.
        channel: The name of the channel that it was trained on, if any.
        radius_px: The radius of a typical training nucleus at `um_per_px`, if known.
        estimates_scale: Whether the zoom is estimated from each image's nuclei, as for the starter.
        uses_format_1_levels: Whether it was trained with the intensity normalisation of run format 1.
        uses_rgb_fluorescence: Whether it was trained on pseudo-colour fluorescence as RGB, not on its nuclear colour.
        count_errors: The counting errors on the validation set, by class name.
        starter_directory: The starter's weights, if they are needed to check this model's recall.
    """

    calibration: Calibration
    min_score: float
    um_per_px: float | None
    channel: str | None
    radius_px: float | None
    estimates_scale: bool
    uses_format_1_levels: bool
    uses_rgb_fluorescence: bool
    count_errors: dict[str, CountError]
    reference_statistics: ReferenceStatistics
    starter_directory: Path | None
