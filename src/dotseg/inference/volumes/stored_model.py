"""The description of a trained volume model on disk."""

from dataclasses import dataclass

from dotseg.core.volumes.plan import Plan
from dotseg.inference.stored_model import StoredModel
from dotseg.inference.volumes.calibration import VolumeCalibration


@dataclass(frozen=True, kw_only=True)
class StoredVolumeModel(StoredModel):
    """A volume network or ensemble with its plan and calibration.

    Attributes:
        check_modality: Whether to reject a scan whose intensities contradict the plan's modality (CT or MRI).
    """

    plan: Plan
    calibration: VolumeCalibration
    check_modality: bool
