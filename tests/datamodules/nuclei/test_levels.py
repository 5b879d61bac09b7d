import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dotseg.datamodules.nuclei.images.files import open_image_reader
from dotseg.datamodules.nuclei.synthetic import generate_tissue

RGB, LABELS = generate_tissue((200, 260), np.random.default_rng(0))
FLUORESCENCE = np.random.default_rng(1).poisson(np.where(LABELS > 0, 600, 40)).astype(np.uint16)
IMAGES = st.sampled_from([RGB, FLUORESCENCE])


def compute_difference(first, second):
    return np.abs(open_image_reader(first).read().astype(int) - open_image_reader(second).read())


@given(IMAGES, st.integers(1, 60), st.floats(0, 0.5), st.sampled_from([np.uint16, np.uint32, np.float32]))
def test_levels_are_invariant_to_gain_offset_and_dtype(pixels, gain, offset, dtype):
    assert compute_difference(pixels, (gain * (pixels + np.round(offset * pixels.max()))).astype(dtype)).max() <= 1


@given(st.integers(0, 60_000), st.floats(1e-4, 1))
def test_fluorescence_levels_are_invariant_to_a_large_offset(offset, gain):
    assert compute_difference(FLUORESCENCE, gain * (FLUORESCENCE + np.float64(offset))).max() <= 1


@given(IMAGES, st.integers(1, 20), st.integers(0, 99))
def test_levels_are_robust_to_hot_pixels_dead_pixels_and_debris(pixels, count, seed):
    rng = np.random.default_rng(seed)
    corrupted = pixels.astype(np.uint16) * 16
    is_outlier = np.zeros(LABELS.shape, bool)
    is_outlier.flat[rng.choice(is_outlier.size, count)] = True
    corrupted[is_outlier] = rng.choice([0, 65535])
    corrupted[10:20, 10:20] = 65535
    is_outlier[10:20, 10:20] = True
    assert compute_difference(pixels, corrupted)[~is_outlier].max() <= 4


def test_levels_are_independent_of_nucleus_density_and_do_not_amplify_noise():
    field = np.random.default_rng(2).poisson(40, (1000, 1000)).astype(np.uint16)
    assert np.percentile(open_image_reader(field).read(), 99.9) < 45
    field[700:716, 700:716] = np.random.default_rng(3).poisson(600, (16, 16))
    dense_brightness = np.median(open_image_reader(FLUORESCENCE).read()[LABELS > 0])
    assert np.median(open_image_reader(field).read()[700:716, 700:716]) == pytest.approx(dense_brightness, rel=0.1)


def test_levels_keep_glass_and_pale_tissue_light():
    glass = np.random.default_rng(0).normal(235, 1, (128, 128, 3)).astype(np.uint8)
    assert open_image_reader(glass).read().min() > 225
    glass[40:90] -= 25
    assert open_image_reader(glass).read().min() > 180


def test_format_1_levels_keep_full_range_images_and_normalise_others():
    twelve_bits = RGB.astype(np.uint16) << 4
    twelve_bits[3, 3] = 65535
    for pixels in (RGB, RGB.astype(np.uint16) * 257, twelve_bits):
        assert np.array_equal(open_image_reader(pixels, is_format_1=True).read()[4:], RGB[4:])
    assert np.array_equal(open_image_reader(RGB[..., 0] // 4, is_format_1=True).read()[..., 0], RGB[..., 0] // 4)
    assert np.array_equal(
        open_image_reader(FLUORESCENCE + 9000, is_format_1=True).read(), open_image_reader(FLUORESCENCE).read()
    )
