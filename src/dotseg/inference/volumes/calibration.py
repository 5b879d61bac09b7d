"""What a volume model stores beside its weights and plan: bias corrections and training-set statistics."""

from dotseg.core.settings import Settings
from dotseg.postprocess.volumes.correction import Correction
from dotseg.postprocess.volumes.out_of_distribution import ReferenceStatistics


class VolumeCalibration(Settings):
    """The content of experience.json.

    Attributes:
        corrections: The post-processing and confidence interval of each of the plan's classes.
        usual: The reference statistics of each of the plan's classes, for out-of-distribution flags.
        thickest_mm: The minimum and maximum, over the training scans, of the largest voxel side.
        learnt: The digests of the training scans, or None if they are unknown.
    """

    corrections: list[Correction]
    usual: list[ReferenceStatistics]
    thickest_mm: tuple[float, float] | None = None
    learnt: list[str] | None = None
