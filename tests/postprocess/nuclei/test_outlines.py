import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.draw import disk

from dotseg.core.nuclei.instances import renumber_labels
from dotseg.core.nuclei.outlines import DIRECTIONS_XY, Outlines, resize_image, scale_points_xy
from dotseg.datamodules.nuclei.scale import BlobResponse, normalise_polarity


def rasterise_outlines(outlines, shape=(100, 100)):
    return list(outlines.to_instances(shape, np.ones(len(outlines.rays_px)), ["a"] * len(outlines.rays_px)))


@given(st.floats(5, 30), st.floats(40, 60), st.floats(40, 60))
def test_rasterised_circle_has_expected_area_and_centroid(radius, x, y):
    (circle,) = rasterise_outlines(Outlines(np.array([(x, y)]), np.full((1, 32), radius)))
    assert np.sqrt(circle.area / np.pi) == pytest.approx(radius, abs=0.45)  # the worst case of rasterisation
    assert circle.centroid_xy == pytest.approx((x, y), abs=0.45)


def test_rasterised_circle_radius_is_unbiased_and_typically_within_0_3_px():
    rng = np.random.default_rng(0)
    radii_px = rng.uniform(5, 30, 2000)
    circles = rasterise_outlines(Outlines(rng.uniform(40, 60, (2000, 2)), np.tile(radii_px[:, None], 32)))
    errors_px = np.sqrt([circle.area / np.pi for circle in circles]) - radii_px
    assert abs(errors_px.mean()) < 0.07  # a 32-gon's equivalent radius is 0.3% below its circle's
    assert np.mean(abs(errors_px) < 0.3) > 0.995


def test_outline_centroid_is_independent_of_ray_origin():
    along = DIRECTIONS_XY @ (6, 0)
    outlines = Outlines(np.array([(20.0, 30)]), (along + np.sqrt(along**2 + 100 - 36))[None])
    assert outlines.centroids_xy[0] == pytest.approx((26, 30), abs=0.05)
    assert outlines.radii_px[0] == pytest.approx(10, abs=0.05)


def test_outlines_are_clipped_to_image_or_dropped():
    (corner,) = rasterise_outlines(Outlines(np.array([(99.0, 0), (-30, 50)]), np.full((2, 32), 10)))
    assert corner.box_xyxy == (89, 0, 100, 11)


@pytest.mark.parametrize("factor", [0.263, 0.5, 1.7])
def test_scale_points_matches_resize_image(factor):
    image = np.zeros((301, 707, 3), np.uint8)
    image[disk((250, 660), 20)] = 255
    weights = resize_image(image, factor)[..., 0].astype(float)
    centre_xy = [(weights * axis).sum() / weights.sum() for axis in np.indices(weights.shape)[::-1]]
    assert centre_xy == pytest.approx(scale_points_xy(np.array([660, 250]), factor), abs=0.05)


@pytest.mark.parametrize("radius", [4, 11, 30])
@pytest.mark.parametrize("click_offset", [0, 0.7])
@pytest.mark.parametrize("bright", [False, True])
def test_blob_response_estimates_radius_from_offset_clicks(radius, click_offset, bright):
    rng = np.random.default_rng(0)
    image = np.full((40 * radius, 40 * radius, 3), 220, np.uint8)
    centres_xy = rng.uniform(radius, 39 * radius, (60, 2))
    for x, y in centres_xy:
        image[disk((y, x), radius)] = 80
    clicks_xy = centres_xy + rng.uniform(-click_offset, click_offset, (60, 2)) * radius
    blobs = BlobResponse.from_clicks(normalise_polarity(~image if bright else image, clicks_xy), clicks_xy)
    assert blobs.radius_px == pytest.approx(1.2 * radius, rel=0.2)
    assert blobs.estimate_radius_with_prior(blobs) == pytest.approx(blobs.radius_px, rel=0.1)


def test_blob_response_measures_hollow_nuclei_without_inverting():
    image = np.full((300, 300, 3), 170, np.uint8)
    image[disk((150, 150), 14)], image[disk((150, 150), 10)] = 70, 240
    clicks_xy = np.array([(150, 150)])
    assert normalise_polarity(image, clicks_xy) is image
    assert 14 < BlobResponse.from_clicks(image, clicks_xy).radius_px < 30


@given(st.lists(st.sampled_from([0, 1, 3, 4, 70_000]), min_size=6, max_size=6))
def test_renumber_labels_preserves_order(ids):
    order = sorted({0, *ids})
    assert renumber_labels(np.array(ids).reshape(2, 3)).ravel().tolist() == [order.index(number) for number in ids]
