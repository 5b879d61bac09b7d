import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dotseg.core.nuclei.instances import extract_instances
from dotseg.postprocess.nuclei.tiling import detect_in_tiles, map_in_tiles

sides = st.integers(1, 260)


@given(sides, sides)
def test_map_in_tiles_preserves_pixel_positions(height, width):
    image = np.arange(height * width, dtype=np.float32).reshape(height, width)
    assert np.array_equal(map_in_tiles(lambda tile: tile, image, core_px=50, margin_px=10), image)


@given(sides, sides, st.integers(0, 1000))
def test_detect_in_tiles_returns_each_nucleus_once_and_uncut(blobs, height, width, seed):
    labels = blobs(seed, 80, (height, width))
    detections = detect_in_tiles(extract_instances, labels, core_px=60, margin_px=32)
    assert sorted((i.box_xyxy, i.area) for i in detections) == sorted(
        (i.box_xyxy, i.area) for i in extract_instances(labels)
    )
