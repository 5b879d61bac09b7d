"""The linear classifier and its features, on generated data."""

import numpy as np
import pytest

from dotseg.postprocess.nuclei.calibration import compute_calibration_error
from dotseg.postprocess.nuclei.class_features import compute_neighbour_weights, pool_feature_map
from dotseg.postprocess.nuclei.classifier import NucleusFeatures
from dotseg.postprocess.nuclei.classifier_fit import UNLABELLED, LabelledFeatures, fit_classifier


def generate_slide(rng, separation, rare_fraction=0.5, is_clustered=False, nucleus_count=150):
    """Generate nuclei of two classes, which differ in one of 30 features."""
    centres_xy = rng.uniform(0, 30 * nucleus_count**0.5, (nucleus_count, 2))
    ranks = centres_xy[:, 0] / centres_xy.max() if is_clustered else rng.random(nucleus_count)
    labels = (ranks < rare_fraction).astype(int)
    values = rng.normal(size=(nucleus_count, 30)).astype(np.float32)
    values[:, 0] += separation * labels
    features = NucleusFeatures(values, compute_neighbour_weights(centres_xy, np.full(nucleus_count, 0.8)))
    return LabelledFeatures(features, labels, str(rng.random()))


def test_rare_class_keeps_its_count_and_calibrated_probabilities():
    rng = np.random.default_rng(0)
    classifier = fit_classifier([generate_slide(rng, 2, 0.05) for _ in range(12)], "ab").classifier
    features, labels, _ = generate_slide(rng, 2, 0.05, nucleus_count=5000)
    predicted, probabilities = classifier.predict_classes(features)
    assert predicted.sum() == pytest.approx(labels.sum(), rel=0.2)
    assert probabilities.argmax(1).sum() < 0.65 * labels.sum()  # which the decision offsets correct
    assert labels[predicted == 1].mean() > 0.45
    assert compute_calibration_error(probabilities[:, 1], labels) < 0.015


@pytest.mark.parametrize(("is_clustered", "min_accuracy", "max_scale"), [(True, 0.85, np.inf), (False, 0.72, 1)])
def test_neighbours_count_only_where_classes_cluster(is_clustered, min_accuracy, max_scale):
    """A nucleus's features alone allow an accuracy of 0.77. One nucleus in four is labelled."""
    rng = np.random.default_rng(1)
    slides = [generate_slide(rng, 1.5, is_clustered=is_clustered) for _ in range(8)]
    for slide in slides:
        slide.labels[rng.random(150) > 0.25] = UNLABELLED
    classifier = fit_classifier(slides, "ab").classifier
    features, labels, _ = generate_slide(rng, 1.5, is_clustered=is_clustered, nucleus_count=2000)
    assert (classifier.predict_classes(features)[0] == labels).mean() > min_accuracy
    assert classifier.neighbour_scale < max_scale


def test_cross_validation_is_not_fooled_by_what_identifies_a_slide():
    rng = np.random.default_rng(2)
    slides = [generate_slide(rng, 0, index % 2, nucleus_count=20) for index in range(24)]
    for slide in slides:
        slide.features.values[:] += 3 * rng.normal(size=30)
    labels = np.concatenate([slide.labels for slide in slides])
    assert (fit_classifier(slides, "ab").predicted_indices == labels).mean() < 0.75
    ungrouped = [slide._replace(group="one slide") for slide in slides]
    assert (fit_classifier(ungrouped, "ab").predicted_indices == labels).mean() > 0.9


def test_class_in_one_slide_is_learnt_and_a_class_without_labels_is_not_predicted():
    rng = np.random.default_rng(3)
    slides = [generate_slide(rng, 8, 0.05), *(generate_slide(rng, 8, 0) for _ in range(4))]
    features, labels, _ = generate_slide(rng, 8, 0.2)
    assert (fit_classifier(slides, "abc").classifier.predict_classes(features)[0] == labels).mean() > 0.98


def test_two_labels_are_enough_to_fit():
    features = generate_slide(np.random.default_rng(4), 8, nucleus_count=2).features
    fit = fit_classifier([LabelledFeatures(features, np.array([0, 1]), "")], "ab")
    np.testing.assert_allclose(fit.classifier.predict_classes(features)[1].sum(1), 1)


def test_pooling_reads_the_cells_under_each_centre():
    rows, columns = np.indices((10, 20), np.float32)
    pooled = pool_feature_map(np.stack([columns, rows]), 40, np.array([[41.5, 13.5], [0, 39]]))
    np.testing.assert_allclose(pooled, [[10, 3], [0.2, 8.8]], rtol=1e-6)
