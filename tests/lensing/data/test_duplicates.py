import numpy as np
import pytest

from halfmode.lensing.data.duplicates import compute_fingerprint, find_duplicates

RADIUS = np.hypot(*np.mgrid[-30:31, -30:31])


def build_lens_image(seed, ring_amplitude=0.3):
    return (
        10 / (1 + RADIUS**2)
        + ring_amplitude * np.exp(-((RADIUS - 20) ** 2))
        + np.random.default_rng(seed).normal(0, 0.01, (61, 61))
    )


def find_duplicate_images(*images):
    return find_duplicates([compute_fingerprint(image) for image in images])


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: image.astype(">f4"),
        lambda image: image * 3.7e-8,
        lambda image: image + 0.3,
        lambda image: np.rot90(image)[::-1, ::-1].T,
        lambda image: image[5:, :-9],
        lambda image: np.where(RADIUS > 25, np.nan, image),
        lambda image: np.round(image * 6000).astype(np.int32),
    ],
    ids=["dtype", "unit", "sky", "rotation", "crop", "mask", "16 bits"],
)
def test_transformed_copy_is_detected(transform):
    assert find_duplicate_images(
        build_lens_image(0), build_lens_image(1), transform(build_lens_image(0)), transform(build_lens_image(0))
    ) == {2: 0, 3: 0}


def test_lenses_with_different_noise_or_arcs_are_not_duplicates():
    assert find_duplicate_images(*map(build_lens_image, range(300)), build_lens_image(0, ring_amplitude=0.31)) == {}


def test_blank_and_saturated_images_are_not_duplicates():
    saturated = [np.minimum(build_lens_image(seed), 0.25)[seed:] for seed in range(2)]
    assert find_duplicate_images(np.zeros((9, 9)), np.zeros((9, 9)), np.full((9, 9), np.nan), *saturated) == {}
    assert find_duplicate_images() == {}
