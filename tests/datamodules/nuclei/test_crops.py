import numpy as np
import pytest
import torch

from dotseg.core.nuclei.instances import extract_instances, renumber_labels
from dotseg.core.nuclei.outlines import POLAR_XY, resize_image, sample_nearest_pixels, scale_points_xy
from dotseg.datamodules.nuclei.modules.mmdet import load_fitted_config
from dotseg.datamodules.nuclei.samples.crops import DotCrops
from dotseg.datamodules.nuclei.samples.dense_crops import DenseCrops, NucleusTargets
from dotseg.datamodules.nuclei.samples.detection_crops import DetectionCrops
from dotseg.datamodules.store import ArrayStore


def render_labels(labels):
    return np.where(labels[..., None] > 0, 20, 240).repeat(3, 2).astype(np.uint8)


def test_dot_crops_are_aligned_and_deterministic_per_index(tmp_path, blobs):
    dots = (blobs(0, 40, (50, 120)) > 0).astype(np.uint8)  # lower than the crop
    crops = DotCrops(ArrayStore(tmp_path, [(render_labels(dots), dots)]), 64, seed=0)
    samples = [crops[index] for index in range(20)]
    for image, mask in samples:
        assert image.shape == (3, 64, 64)
        assert ((image.mean(0) < 0.45) == mask).float().mean() > 0.97
    assert torch.equal(crops[3][0], samples[3][0])
    assert len({image.numpy().tobytes() for image, _ in samples}) == 20


def test_detection_crops_are_aligned_and_include_empty_images(tmp_path, blobs):
    store = ArrayStore(tmp_path, [(render_labels(labels), labels) for labels in (blobs(0), blobs(0) * 0)])
    crops = DetectionCrops(
        store,
        [np.arange(1, 26) % 3] * 2,
        load_fitted_config("mask-rcnn-light", "abc"),
        seed=0,
    )
    counts = []
    for sample in (crops[index] for index in range(10)):
        truth = sample["data_samples"].gt_instances
        counts.append(len(truth))
        assert torch.equal(truth.masks.get_bboxes("hbox").tensor, truth.bboxes.tensor)
        assert ((sample["inputs"][0] < 115).numpy() == truth.masks.masks.any(0)).mean() > 0.97
    assert min(counts) == 0 < max(counts)


def test_dot_crops_sample_annotated_tissue_and_blank_the_rest(tmp_path):
    dots = np.full((600, 600), -1, np.int8)
    dots[400:440, 80:120] = 1
    crops = DotCrops(ArrayStore(tmp_path, [(np.full((600, 600, 3), 20, np.uint8), dots)]), 64, seed=0)
    for image, mask in (crops[index] for index in range(10)):
        assert mask.sum() > 900
        assert ((image.mean(0) < 0.45) == mask).float().mean() > 0.97


@pytest.mark.parametrize("scale", [0.6, 1.5])
def test_dense_targets_are_aligned_and_ignore_unannotated_tissue(tmp_path, blobs, scale):
    labels = renumber_labels(blobs(1, 12, (120, 200)))
    instances = extract_instances(labels)
    centroids_xy = scale_points_xy(np.array([instance.centroid_xy for instance in instances]), scale)
    nuclei = NucleusTargets(centroids_xy, np.full(len(instances), 6.0), np.arange(len(instances)), scale)
    image = render_labels(labels)
    image[100:][labels[100:] == 0] = 20
    labels[100:][labels[100:] == 0] = -1
    crops = DenseCrops(ArrayStore(tmp_path, [(resize_image(image, scale), labels)]), [nuclei], 96, seed=0)
    inside, peaks, background, unannotated = [], [], [], []
    for sample in (crops[index] for index in range(30)):
        is_dark = sample["image"].mean(0) < 125
        heat = sample["heat"]
        polar_grid_xy = sample["centres_xy"][:, None, None] + POLAR_XY
        inside += sample_nearest_pixels(is_dark, polar_grid_xy)[sample["inside"] == 1].tolist()
        for values, mask in ((peaks, heat > 0.8), (background, (heat >= 0) & (heat < 1e-6)), (unannotated, heat < 0)):
            values += is_dark[::2, ::2][mask].tolist()
    assert min(np.mean(inside), np.mean(peaks), np.mean(unannotated)) > 0.92
    assert np.mean(background) < 0.05
