"""Simulated stains."""

import numpy as np

from dotseg.datamodules.nuclei.samples.stains import simulate_other_stain
from dotseg.datamodules.nuclei.synthetic import generate_tissue


def test_simulated_marker_stains_a_subset_of_nuclei():
    image, labels = generate_tissue((128, 128), np.random.default_rng(0))
    brown_fractions = []
    for seed in range(30):
        stained = simulate_other_stain(image, labels, np.random.default_rng(seed)).astype(float)
        red_excess = stained[..., 0] - stained[..., 2]
        is_brown = [red_excess[labels == label].mean() > 10 for label in range(1, labels.max() + 1)]
        brown_fractions.append(np.mean(is_brown))
    assert sum(0.1 < fraction < 0.9 for fraction in brown_fractions) >= 5
    assert brown_fractions.count(0) >= 5
