"""Stitching the nuclei of overlapping blocks."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dotseg.core.nuclei.instances import Instance
from dotseg.postprocess.nuclei.pipeline import select_nuclei
from dotseg.postprocess.nuclei.stitching import Block, stitch_blocks
from dotseg.postprocess.nuclei.tiling import is_centred_in, iterate_tiles

SHAPE_HW = (130, 150)


def measure_areas(nuclei, all_nuclei=()):
    return {"area_px": np.array([nucleus.area for nucleus in nuclei])}


def build_block(window, core, detections):
    nuclei, rejected = select_nuclei([nucleus for nucleus in detections if is_centred_in(nucleus, core)], window, 0.3)
    return Block(window, core, [], nuclei, rejected, measure_areas(nuclei))


def generate_squares(rng, count):
    corners_xy = rng.integers(0, np.subtract(SHAPE_HW[::-1], 8), (count, 2)).tolist()
    return [Instance(x, y, np.ones((8, 8), bool), rng.random()) for x, y in corners_xy]


@given(st.integers(0, 2**32))
def test_blocks_that_disagree_give_disjoint_nuclei_with_their_own_measurements(seed):
    rng = np.random.default_rng(seed)
    blocks = [build_block(*tile, generate_squares(rng, 120)) for tile in iterate_tiles(SHAPE_HW, 40, 14)]
    cover_counts = np.zeros(SHAPE_HW, int)
    areas = []
    for block in stitch_blocks(blocks, measure_areas):
        assert block.table["area_px"].tolist() == [nucleus.area for nucleus in block.nuclei]
        for nucleus in block.nuclei:
            cover_counts[nucleus.window] += nucleus.mask
            areas.append(nucleus.area)
    assert cover_counts.max() == 1
    assert min(areas) < 64


def test_blocks_that_agree_count_each_nucleus_once():
    squares = [Instance(x, y, np.ones((8, 8), bool)) for x in range(0, 140, 9) for y in range(0, 120, 9)]
    blocks = [build_block(*tile, squares) for tile in iterate_tiles(SHAPE_HW, 40, 14)]
    assert sum(len(block.nuclei) for block in blocks) > len(squares)
    stitched = [nucleus for block in stitch_blocks(blocks, measure_areas) for nucleus in block.nuclei]
    assert sorted(nucleus.box_xyxy for nucleus in stitched) == sorted(square.box_xyxy for square in squares)
