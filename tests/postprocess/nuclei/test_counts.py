import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from dotseg.datamodules.nuclei.images.files import open_image_reader
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.postprocess.nuclei.named_regions import NamedRegions
from dotseg.postprocess.nuclei.out_of_distribution import ReferenceStatistics
from dotseg.postprocess.nuclei.uncertainty import UncertaintyGrid


@given(st.integers(0, 19), st.integers(0, 19))
def test_nucleus_on_a_shared_boundary_counts_once(x, y):
    halves = {"left": shapely.box(0, 0, 10, 20), "upper": shapely.Polygon([(10, 0), (20, 0), (20, 10)])}
    regions = NamedRegions(halves | {"rest": shapely.box(10, 0, 20, 20).difference(halves["upper"])})
    assert regions.compute_membership(np.array([[x - 0.5, y - 0.5]])).sum() == 1


@pytest.mark.parametrize("glass", [(243, 243, 243), (228, 232, 236)])
def test_tissue_area_excludes_glass(glass):
    rng = np.random.default_rng(0)
    tissue = (generate_tissue((400, 400), rng)[0] * np.divide(glass, 255)).astype(np.uint8)
    image = rng.normal(glass, 2, (800, 1000, 3)).astype(np.uint8)
    image[200:600, 100:500] = tissue
    assert open_image_reader(image).overview.compute_tissue_mask(8).mean() == pytest.approx(0.2, rel=0.05)
    assert open_image_reader(tissue).overview.compute_tissue_mask(8).mean() > 0.99


def test_uncertain_regions_are_ranked_by_uncertainty():
    grid = UncertaintyGrid((400, 400), 100)
    grid.add_detections(np.full((30, 2), (250, 120)), np.full(30, 0.5), 0.4)
    grid.add_detections(np.full((200, 2), (50, 50)), np.full(200, 0.9), 0.4)
    assert [square.bounds for square, _ in grid.select_uncertain_regions()] == [
        (200, 100, 300, 200),
        (0, 0, 100, 100),
    ]


def test_low_recall_flag_depends_on_the_annotated_fraction():
    assert ReferenceStatistics(wanted_share=0.95).get_low_recall_flag(30, 12)
    assert not ReferenceStatistics(wanted_share=0.95).get_low_recall_flag(30, 27)
    assert not ReferenceStatistics(wanted_share=0.95).get_low_recall_flag(2, 1)
    assert not ReferenceStatistics(wanted_share=0.4).get_low_recall_flag(30, 12)  # only some kinds were clicked
