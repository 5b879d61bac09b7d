"""Fitting a `LinearClassifier`: ridge logistic regression, tuned and calibrated by cross-validation over slides."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from dotseg.postprocess.nuclei.classifier import LinearClassifier, NucleusFeatures

UNLABELLED = -1
_FOLD_COUNT = 4
_MIN_SLIDES_PER_CLASS = 3  # a class in fewer slides is cross-validated over its nuclei
_PENALTIES = (3000, 300, 30, 3)  # on the squared weights of scaled features, beside the summed loss
_MAX_ITERATIONS = 40
_BIAS_INPUT = 10  # a large constant feature, so that the biases are hardly penalised
_DECISION_SHARPNESS = 4  # of the softmax that stands for the argmax while counts are matched


class LabelledFeatures(NamedTuple):
    """One image's detections, of which any number have a label."""

    features: NucleusFeatures
    labels: np.ndarray  # (N,) class indices, or UNLABELLED
    group: str  # the slide


class ClassifierFit(NamedTuple):
    """A classifier, and the predictions at the M labelled nuclei of models that were fitted to other slides."""

    classifier: LinearClassifier
    predicted_indices: np.ndarray  # (M,)
    probabilities: np.ndarray  # (M, K)


def fit_classifier(
    images: Sequence[LabelledFeatures], classes: Sequence[str], encoder: str | None = None
) -> ClassifierFit:
    """Fit a classifier, as the mean of the folds' models. The result is deterministic.

    Args:
        images: With at least two labels in all. A class without labels is hardly ever predicted.
        encoder: The name of the frozen encoder that the features include.
    """
    class_count = len(classes)
    images = [image for image in images if (image.labels != UNLABELLED).any()]
    values = np.concatenate([image.features.values[image.labels != UNLABELLED] for image in images])
    labels = np.concatenate([image.labels[image.labels != UNLABELLED] for image in images])
    label_counts = [np.count_nonzero(image.labels != UNLABELLED) for image in images]
    groups = np.repeat([image.group for image in images], label_counts)

    slide_folds = _assign_folds(labels, groups)
    slide_paths = _fit_folds(values, labels, slide_folds, class_count, _PENALTIES)
    path_logits = [_predict_out_of_fold(values, slide_folds, models) for models in slide_paths]
    best = np.argmin([_fit_calibration(logits, np.zeros_like(logits), labels).loss for logits in path_logits])

    # Offsets from folds of a few slides would follow the chance differences between those slides.
    folds = _assign_folds(labels, np.zeros_like(labels))
    models = _fit_folds(values, labels, folds, class_count, _PENALTIES[: best + 1])[-1]
    neighbour_fractions = _compute_neighbour_fractions(images, folds, models)
    calibration = _fit_calibration(_predict_out_of_fold(values, folds, models), neighbour_fractions, labels)
    decision_offsets = _match_class_counts(calibration.logits, np.bincount(labels, minlength=class_count))

    slide_neighbour_fractions = _compute_neighbour_fractions(images, slide_folds, slide_paths[best])
    slide_logits = _apply_calibration(calibration.parameters, path_logits[best], slide_neighbour_fractions)
    inverse_temperature = _fit_inverse_temperature(slide_logits, labels)

    coefficients = models.mean(0)
    logit_scale, neighbour_scale, *offsets = (inverse_temperature * calibration.parameters).tolist()
    classifier = LinearClassifier(
        classes=list(classes),
        encoder=encoder,
        weights=coefficients[:-1].T.tolist(),
        biases=coefficients[-1].tolist(),
        logit_scale=logit_scale,
        neighbour_scale=neighbour_scale,
        calibration_offsets=offsets,
        decision_offsets=(inverse_temperature * decision_offsets).tolist(),
    )
    predicted_indices = (slide_logits + decision_offsets).argmax(1)
    return ClassifierFit(classifier, predicted_indices, scipy.special.softmax(inverse_temperature * slide_logits, 1))


def _assign_folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each label's fold. A slide's labels share one, and slides with the rarest class are spread first."""
    _, slide_indices = np.unique(groups, return_inverse=True)
    counts = np.zeros((slide_indices.max() + 1, labels.max() + 1), int)  # (slides, classes)
    np.add.at(counts, (slide_indices, labels), 1)
    slide_order = np.lexsort(-counts[:, np.argsort(-counts.sum(0), kind="stable")].T)
    folds = (slide_order.argsort() % _FOLD_COUNT)[slide_indices]
    by_class = np.argsort(labels, kind="stable")
    is_in_few_slides = (np.count_nonzero(counts, 0) < _MIN_SLIDES_PER_CLASS)[labels[by_class]]
    folds[by_class[is_in_few_slides]] = np.arange(is_in_few_slides.sum()) % _FOLD_COUNT
    return folds


def _fit_folds(
    values: np.ndarray, labels: np.ndarray, folds: np.ndarray, class_count: int, penalties: Sequence[float]
) -> np.ndarray:
    """Return (penalties, folds, F + 1, K) coefficients, each fitted to the labels outside its fold."""
    training_masks = [folds != fold for fold in range(_FOLD_COUNT)]
    paths = [_fit_penalty_path(values[mask], labels[mask], class_count, penalties) for mask in training_masks]
    return np.stack(paths, 1)


def _predict_out_of_fold(values: np.ndarray, folds: np.ndarray, models: np.ndarray) -> np.ndarray:
    """Compute the (M, K) logits of each label's own fold among the (folds, F + 1, K) `models`."""
    logits = values @ models[:, :-1] + models[:, -1:]  # (folds, M, K)
    return np.asarray(logits[folds, np.arange(len(folds))], float)


def _fit_penalty_path(
    values: np.ndarray, labels: np.ndarray, class_count: int, penalties: Sequence[float]
) -> np.ndarray:
    """Return (penalties, F + 1, K) coefficients for unscaled features. The last row has the biases."""
    targets = np.eye(class_count, dtype=np.float32)[labels]
    class_sizes = targets.sum(0).clip(1)
    sample_weights = class_sizes[labels] ** -0.5  # so that a rare class shapes the weights too
    sample_weights /= sample_weights.mean()
    means = values.mean(0)
    inverse_sds = 1 / (values.std(0) + 1e-3)
    standardised = (values - means) * inverse_sds
    # A feature whose class means differ is penalised less, so that one decisive stain outweighs many weak features.
    relevance = np.sqrt(np.square(targets.T @ standardised / class_sizes[:, None]).mean(0) + 1e-3)
    relevance /= np.sqrt(np.square(relevance).mean())
    design = np.column_stack([standardised * relevance, np.full(len(values), _BIAS_INPUT, np.float32)])

    def compute_loss(flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        coefficients = flat.reshape(class_count, -1).astype(np.float32)
        log_probabilities = scipy.special.log_softmax(coefficients @ design.T, 0)
        loss = -(log_probabilities * targets.T).sum(0) @ sample_weights + penalty / 2 * flat @ flat
        gradient = (np.exp(log_probabilities) - targets.T) * sample_weights @ design
        return float(loss), gradient.ravel() + penalty * flat

    flat, path = np.zeros(class_count * design.shape[1]), []
    for penalty in penalties:
        options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-5}
        flat = scipy.optimize.minimize(compute_loss, flat, (penalty,), "L-BFGS-B", jac=True, options=options).x
        scaled = flat.reshape(class_count, -1).T
        weights = scaled[:-1] * (inverse_sds * relevance)[:, None]
        path.append(np.vstack([weights, _BIAS_INPUT * scaled[-1] - means @ weights]))
    return np.array(path, np.float32)


def _compute_neighbour_fractions(
    images: Sequence[LabelledFeatures], folds: np.ndarray, models: np.ndarray
) -> np.ndarray:
    """Compute the (M, K) mean class probabilities of each labelled nucleus's neighbours, under its fold's model."""
    fractions = []
    for features, labels, _ in images:
        probabilities = scipy.special.softmax(features.values @ models[:, :-1] + models[:, -1:], 2)  # (folds, N, K)
        weights = features.neighbour_weights[labels != UNLABELLED]
        fractions.append([weights @ fold_probabilities for fold_probabilities in probabilities])
    return np.concatenate(fractions, 1)[folds, np.arange(len(folds))]


class _Calibration(NamedTuple):
    parameters: np.ndarray  # the logit scale, the neighbour scale and K offsets
    logits: np.ndarray
    loss: float


def _fit_calibration(logits: np.ndarray, neighbour_fractions: np.ndarray, labels: np.ndarray) -> _Calibration:
    """Fit the scales and offsets to out-of-fold (M, K) inputs, with a unit Gaussian prior."""
    targets = np.eye(logits.shape[1])[labels]
    prior = np.r_[1, 1, np.zeros(logits.shape[1])]

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = scipy.special.log_softmax(_apply_calibration(parameters, logits, neighbour_fractions), 1)
        residuals = np.exp(log_probabilities) - targets
        gradient = np.r_[np.vdot(residuals, logits), np.vdot(residuals, neighbour_fractions), residuals.sum(0)]
        deviation = parameters - prior
        return float(deviation @ deviation / 2 - np.vdot(log_probabilities, targets)), gradient + deviation

    bounds = [(0.05, None), (0, None), *[(None, None)] * logits.shape[1]]
    result = scipy.optimize.minimize(compute_loss, prior, jac=True, bounds=bounds)
    return _Calibration(result.x, _apply_calibration(result.x, logits, neighbour_fractions), result.fun)


def _apply_calibration(parameters: np.ndarray, logits: np.ndarray, neighbour_fractions: np.ndarray) -> np.ndarray:
    return parameters[0] * logits + parameters[1] * neighbour_fractions + parameters[2:]


def _fit_inverse_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the factor, at most 1, with which (M, K) `logits` have the least cross-entropy."""

    def compute_loss(factor: float) -> float:
        return -float(scipy.special.log_softmax(factor * logits, 1)[np.arange(len(labels)), labels].sum())

    return float(scipy.optimize.minimize_scalar(compute_loss, bounds=(0.05, 1)).x)


def _match_class_counts(logits: np.ndarray, expected_counts: np.ndarray) -> np.ndarray:
    """Return the (K,) offsets to (M, K) `logits` with which each class is assigned about its expected count."""
    offsets = np.zeros(logits.shape[1])
    for _ in range(50):
        counts = scipy.special.softmax(_DECISION_SHARPNESS * (logits + offsets), 1).sum(0)
        offsets += np.log((expected_counts + 1) / (counts + 1)) / _DECISION_SHARPNESS
    return offsets
