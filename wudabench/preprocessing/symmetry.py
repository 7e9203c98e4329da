"""A label-free test of whether reflecting an image preserves its class."""

import numpy as np

from wudabench.preprocessing.features import (
    EDGE_FEATURE_COUNT,
    compute_gradient_histograms,
    subsample,
)

# Images are mirror-symmetric if they are told from their reflections less accurately than this.
# Sets of photographs score 0.45 to 0.65, and sets of digits 0.72 to 0.98.
MAX_MIRROR_ACCURACY = 0.68
# The number of images of each domain on which the test is run.
MIRROR_SAMPLE_COUNT = 500


def is_mirror_symmetric(*domains: np.ndarray) -> bool:
    """Return whether the reflections of the images in `domains` resemble the originals.

    That holds for photographs, and not for writing. Each domain is [sample, size, size, 3]. The
    statistic is the leave-one-out accuracy of a ridge regression that tells an image from its
    reflection.
    """
    images = np.concatenate([subsample(domain, MIRROR_SAMPLE_COUNT) for domain in domains])
    # A duplicate would reveal the answer for the image that is left out.
    images = np.stack(list({image.tobytes(): image for image in images}.values()))
    reflections = images[:, :, ::-1]
    differences = compute_gradient_histograms(images) - compute_gradient_histograms(reflections)
    differences = differences[:, :EDGE_FEATURE_COUNT].astype(float)
    gram = differences.T @ differences
    ridge = np.trace(gram) / len(gram) + 1e-6
    weights = np.linalg.solve(gram + ridge * np.eye(len(gram)), differences.T).T
    # Each prediction of the target value 1, without the image's own contribution.
    leverages = (weights * differences).sum(axis=1)
    predictions = weights @ differences.sum(axis=0) - leverages
    return bool(np.mean(predictions > 1e-6) < MAX_MIRROR_ACCURACY)
