"""Statistics of a run's training images, against which prediction flags out-of-distribution images."""

import numpy as np

from dotseg.core.hardware import Hardware
from dotseg.core.nuclei.instances import compute_centroids, stack_boxes_xyxy
from dotseg.core.nuclei.outlines import sample_nearest_pixels
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.datamodules.nuclei.modules.starter import compute_working_scale
from dotseg.datamodules.splits import sample_subset
from dotseg.inference.nuclei.detectors import Detector
from dotseg.inference.nuclei.probes import compute_probe_windows, detect_confident_nuclei_xy, is_inside_any_box
from dotseg.launch.runs.loading import load_starter_detector
from dotseg.postprocess.nuclei.out_of_distribution import ReferenceStatistics, compute_stain_direction

_MAX_COLOUR_SAMPLES = 100
_MAX_PROBE_IMAGES = 16


def compute_reference_statistics(
    images: ImageSet, previous_statistics: ReferenceStatistics, hardware: Hardware
) -> ReferenceStatistics:
    """Compute the stain directions of `images`, and the annotated fraction of the starter's confident detections.

    Args:
        images: With instance masks.
        previous_statistics: Of the pretrained model, whose stain directions are kept.
    """
    colours = set(sample_subset(previous_statistics.colours, _MAX_COLOUR_SAMPLES))
    for annotated_image in sample_subset(images.annotated_images, _MAX_COLOUR_SAMPLES):
        direction = compute_stain_direction([annotated_image.read_image()])
        colours.add(tuple(direction.round(3)))

    starter = load_starter_detector(hardware)
    is_annotated: list[bool] = []
    for annotated_image in sample_subset(images.annotated_images, _MAX_PROBE_IMAGES):
        is_annotated += _match_confident_nuclei(annotated_image, starter).tolist()
    annotated_fraction = sum(is_annotated) / (len(is_annotated) + 1)
    return ReferenceStatistics(colours=tuple(sorted(colours)), wanted_share=annotated_fraction)


def _match_confident_nuclei(annotated_image: AnnotatedImage, starter: Detector) -> np.ndarray:
    """Return, for each confident detection in the annotated area, whether it lies in an annotation's box."""
    image = annotated_image.read_image()
    instances = annotated_image.read_coco().instances
    scale = compute_working_scale([nucleus.area for nucleus in instances])
    windows = compute_probe_windows(image.shape, compute_centroids(sample_subset(instances, 1)), scale)
    confident_xy = detect_confident_nuclei_xy(image.__getitem__, windows, scale, starter)
    is_in_annotated_area = sample_nearest_pixels(annotated_image.get_annotated_mask(image.shape), confident_xy) > 0
    boxes_xywh = stack_boxes_xyxy(instances)
    boxes_xywh[:, 2:] -= boxes_xywh[:, :2]
    return is_inside_any_box(confident_xy[is_in_annotated_area], boxes_xywh)
