"""Hashes of a model's stored training images. Its likelihoods for them are overconfident, so inference rejects them."""

import io

import numpy as np

from halfmode.lensing.simulation.datasets import Dataset
from halfmode.lensing.simulation.sources.stamp import SPLITS
from halfmode.runtime.file_format import compute_array_checksum

IMAGE_HASHES_FILE = "images.npy"
PIXELS_PER_READ = 2_560_000
NO_IMAGE_HASHES = np.empty(0, np.uint64)


def hash_images(images: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each image's float32 pixels."""
    canonical_images = np.nan_to_num(np.asarray(images, "<f4"))
    return np.array([int(compute_array_checksum([image])[:16], 16) for image in canonical_images], np.uint64)


def get_training_row_mask(dataset: Dataset) -> np.ndarray:
    """Return a mask of the rows used in training or validation: those whose source is not in the test split."""
    return dataset.column("source/split") != SPLITS.index("test")


def hash_dataset_images(dataset: Dataset) -> np.ndarray:
    """Hash every image of `dataset`, reading it in chunks to bound memory."""
    chunk_size = max(1, PIXELS_PER_READ // dataset.config.instrument.pixels**2)
    chunks = (dataset.read(slice(start, start + chunk_size)).images for start in range(0, len(dataset), chunk_size))
    return np.concatenate([hash_images(images) for images in chunks])


def serialise_image_hashes(image_hashes: np.ndarray) -> bytes:
    """Return the contents of `IMAGE_HASHES_FILE`: the sorted, unique hashes in NumPy format."""
    buffer = io.BytesIO()
    np.save(buffer, np.unique(image_hashes))
    return buffer.getvalue()
