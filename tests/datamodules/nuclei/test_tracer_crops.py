import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dotseg.datamodules.nuclei.samples.painting import paint_nuclei
from dotseg.datamodules.nuclei.samples.tracer_crops import TracerCrops
from dotseg.datamodules.store import ArrayStore

DARK_ON_PALE = np.array([[[1.5] * 3, [2.0] * 3, [0.1] * 3]])


def test_paint_nuclei_is_aligned_with_its_labels():
    rng = np.random.default_rng(0)
    image = np.full((70, 110, 3), 230, np.uint8)
    samples = [paint_nuclei(image, np.empty((0, 2)), DARK_ON_PALE, rng) for _ in range(20)]
    painted = np.array([sample[0] for sample in samples])
    labels = np.array([sample[1] for sample in samples])
    assert 0.1 < (labels > 0).mean() < 0.6
    assert np.median(painted[labels > 0]) < 120
    assert np.median(painted[labels == 0]) > 220


@given(st.integers(1, 130), st.integers(1, 130), st.booleans())
def test_tracer_crops_have_a_fixed_shape_for_any_image_size(tmp_path_factory, height, width, has_traced_labels):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    store = ArrayStore(tmp_path_factory.mktemp("store"), [(image, np.zeros((height, width), np.int32))])
    sample = TracerCrops(store, [np.array([(width - 0.6, -0.4)])], has_traced_labels, seed=height)[0]
    assert (sample["image"].shape, sample["inside"].shape) == ((4, 96, 96), (14, 32, 24))
