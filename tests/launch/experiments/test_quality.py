import numpy as np

from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.launch.experiments.quality.__main__ import draw_cells, fit_layers
from dotseg.launch.experiments.quality.sections import Sampler
from dotseg.postprocess.nuclei.quality import Quality, compute_logits


def test_fitted_layers_classify_simulated_artefacts_from_raw_features():
    rng = np.random.default_rng(0)
    tissue = generate_tissue((112, 112), rng)[0]
    features, labels = draw_cells(Sampler([[tissue]], [[~tissue[..., [0, 0, 0]]]], rng), 120)
    assert set(labels.tolist()) == set(Quality)
    predicted = compute_logits(features, fit_layers(features, labels, 80)).argmax(1)
    assert np.mean(predicted == labels) > 0.85 > np.mean(labels == Quality.GOOD)
