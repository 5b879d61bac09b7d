"""The coverage of a model's volume intervals, by simulation: `python -m benchmarks.volume_intervals`."""

import numpy as np

from dotseg.postprocess.volumes.intervals import compute_interval_margin

_MODEL_COUNT = 500
_NEW_SCAN_COUNT = 100
_ORGANS = {"pancreas": (144, 0.2, 0.8), "hippocampus": (25, 0.06, 0.87), "liver": (2000, 0.03, 0.95)}


def simulate_coverage(
    log_errors: np.ndarray, scan_count: int, hit_count: int, dice: float, rng: np.random.Generator
) -> float:
    """Fit an interval to the first `scan_count` of each model's (models, scans) `log_errors`, and test the rest."""
    margins = []
    for ratios in np.exp(log_errors[:, :scan_count]):
        overlap = dice * np.minimum(ratios, 1)
        matched, missed, added = rng.poisson(hit_count * np.array([overlap, 1 - overlap, ratios - overlap]))
        margins.append([compute_interval_margin(matched + missed, matched + added, matched)])
    return float(np.mean(np.abs(log_errors[:, scan_count:]) < np.array(margins)))


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    shape = _MODEL_COUNT, _NEW_SCAN_COUNT
    unit_errors = {
        "normal": generator.normal(size=shape),
        "heavy-tailed": generator.standard_t(4, shape) / np.sqrt(2),
        "biased": generator.normal(-1, 0.7, shape),
    }
    for kind, errors in unit_errors.items():
        for organ, (hits, sd, organ_dice) in _ORGANS.items():
            coverages = [simulate_coverage(sd * errors, count, hits, organ_dice, generator) for count in (3, 5, 10)]
            print(kind, organ, *(f"{coverage:.1%}" for coverage in coverages))
