"""Unsupervised feature transforms: standardisation, PCA, gradient histograms and token weights."""

__lazy_modules__ = ["scipy.linalg", "scipy.sparse.linalg", "sklearn.utils.extmath"]

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import scipy.sparse
from scipy.linalg import eigh
from scipy.sparse.linalg import eigsh
from sklearn.utils.extmath import randomized_svd

WeightingScheme = Literal["tfidf", "shared"]

# Default maximum number of samples per domain used to estimate statistics.
MAX_SAMPLE_COUNT = 20_000
# Standardised values are clipped to this magnitude.
MAX_Z_SCORE = 5
# Number of principal components of a bag of words.
TOKEN_COMPONENT_COUNT = 64
# Number of most frequent tokens from which those components are computed.
MAX_COMPONENT_TOKENS = 5000
# Tokens with a higher correlation belong to one phrase, which is uninformative about the class.
MAX_TOKEN_CORRELATION = 0.1
# Below this `measure_vocabulary_shift`, the domains have the same vocabulary. A change of class
# prior gives about 0.15, and reviews of another product category give 0.3 or more.
MIN_VOCABULARY_SHIFT = 0.2
# Number of orientation bins in a gradient histogram.
ORIENTATION_COUNT = 8
# Pooling cells per image side, for gradients and for colours.
EDGE_GRID = 7
COLOUR_GRID = 3
# Number of gradient features. The colour features follow them.
EDGE_FEATURE_COUNT = ORIENTATION_COUNT * EDGE_GRID**2
# Images processed per step, to limit memory.
IMAGE_CHUNK_SIZE = 512


def subsample(samples: Any, max_count: int = MAX_SAMPLE_COUNT) -> Any:
    """Return a deterministic random subset of at most `max_count` of `samples`, in order."""
    if samples.shape[0] <= max_count:
        return samples
    return samples[np.sort(np.random.default_rng(0).permutation(samples.shape[0])[:max_count])]


def fit_standardisation(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the gain and offset [feature] that standardise `source` and `target`, pooled."""
    pooled = np.concatenate([subsample(source), subsample(target)])
    std = pooled.std(axis=0)
    # The added terms keep a near-constant feature from being amplified.
    gain = 1 / (std + 0.05 * std.mean() + 1e-9)
    return gain, -gain * pooled.mean(axis=0)


def standardise_domains(source: Any, target: Any) -> tuple[Any, Any]:
    """Standardise and clip `source` and `target` [sample, feature], unless they are sparse."""
    if scipy.sparse.issparse(source):
        return source, target
    gain, offset = fit_standardisation(source, target)
    return (
        (source * gain + offset).clip(-MAX_Z_SCORE, MAX_Z_SCORE),
        (target * gain + offset).clip(-MAX_Z_SCORE, MAX_Z_SCORE),
    )


def compute_principal_components(centred: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` principal axes [feature, component] of `centred` [sample, feature]."""
    if centred.shape[1] <= 2 * count:
        return compute_leading_eigenvectors(centred.T @ centred, count)
    return randomized_svd(centred, count, n_iter=2, random_state=0)[2].T


def compute_leading_eigenvectors(matrix: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` eigenvectors of the symmetric `matrix`, largest eigenvalue first."""
    size = len(matrix)
    if size > 20 * count and matrix.any():
        start = np.random.default_rng(0).normal(size=size).astype(matrix.dtype)
        return eigsh(matrix, count, which="LA", tol=1e-2, v0=start)[1][:, ::-1]
    return eigh(matrix, subset_by_index=(max(size - count, 0), size - 1))[1][:, ::-1]


def compute_token_components(source: Any, target: Any) -> np.ndarray:
    """Return principal axes [token, component] of the sparse `source` and `target` [sample, token].

    They come from the within-domain covariance, with the entries due to phrases set to zero.
    """
    source, target = subsample(source), subsample(target)
    document_counts = source.getnnz(axis=0) + target.getnnz(axis=0)
    frequent = np.argsort(-document_counts, kind="stable")[:MAX_COMPONENT_TOKENS]
    pooled = scipy.sparse.vstack(
        [domain[:, frequent] / domain.shape[0] ** 0.5 for domain in (source, target)]
    )
    means = np.stack([domain[:, frequent].mean(axis=0).A1 for domain in (source, target)])
    covariance = (pooled.T @ pooled).astype(np.float32).toarray()
    covariance -= means.T @ means
    std = np.sqrt(covariance.diagonal().clip(min=0))
    covariance[covariance > np.outer(MAX_TOKEN_CORRELATION * std, std)] = 0
    eigenvectors = compute_leading_eigenvectors(covariance, TOKEN_COMPONENT_COUNT)
    components = np.zeros((source.shape[1], eigenvectors.shape[1]), np.float32)
    components[frequent] = eigenvectors
    return components


def compute_gradient_histograms(images: np.ndarray) -> np.ndarray:
    """Return features [sample, feature] of the uint8 `images` [sample, size, size, 3].

    The first `EDGE_FEATURE_COUNT` are a histogram of oriented gradients, and the rest are pooled
    colours.
    """
    starts = range(0, len(images), IMAGE_CHUNK_SIZE)
    chunks = (np.asarray(images[start : start + IMAGE_CHUNK_SIZE], np.float32) for start in starts)
    return np.concatenate([_compute_chunk_histograms(chunk / 255) for chunk in chunks])


def _compute_chunk_histograms(images: np.ndarray) -> np.ndarray:
    dy, dx = np.gradient(images, axis=(1, 2))
    # Doubling the angle makes the orientation invariant to the sign of the contrast.
    cosine = (dx**2 - dy**2).sum(axis=3)
    sine = (2 * dx * dy).sum(axis=3)
    magnitude = np.sqrt(np.hypot(cosine, sine))
    orientation = np.arctan2(sine, cosine) / (2 * np.pi) * ORIENTATION_COUNT
    bins = np.arange(ORIENTATION_COUNT, dtype=np.float32)[:, None, None]
    half = ORIENTATION_COUNT / 2
    bin_distances = np.abs((orientation[:, None] - bins + half) % ORIENTATION_COUNT - half)
    histograms = _pool_on_grid(magnitude[:, None] * (1 - bin_distances).clip(min=0), EDGE_GRID)
    fractions = histograms / (histograms.sum(axis=1, keepdims=True) + 1e-6)
    return np.hstack([np.sqrt(fractions), _pool_on_grid(images.transpose(0, 3, 1, 2), COLOUR_GRID)])


def _pool_on_grid(maps: np.ndarray, grid_size: int) -> np.ndarray:
    """Gaussian-pool `maps` [sample, channel, size, size] to [sample, channel * grid_size**2]."""
    pixels, centres = (
        (np.arange(count, dtype=np.float32) + 0.5) / count for count in (maps.shape[-1], grid_size)
    )
    weights = np.exp(-2 * np.square(grid_size * (pixels - centres[:, None])))
    weights /= weights.sum(axis=1, keepdims=True)
    return (weights @ maps @ weights.T).reshape(len(maps), -1)


def fit_token_weights(source: Any, target: Any, scheme: WeightingScheme) -> np.ndarray:
    """Return weights [token] from the sparse counts `source` and `target` [sample, token].

    The `scheme` "tfidf" gives the inverse document frequency. "shared" squares it, to favour rare
    tokens more, and down-weights tokens whose frequency differs between the domains.
    """
    source_rate, target_rate = (
        ((counts != 0).sum(axis=0).A1 + 1) / (counts.shape[0] + 1) for counts in (source, target)
    )
    idf = 1 - np.log((source_rate + target_rate) / 2)
    if scheme == "tfidf":
        return idf
    return idf**2 * 2 * np.sqrt(source_rate * target_rate) / (source_rate + target_rate)


def apply_token_weights(
    counts: Any, weights: np.ndarray, scheme: WeightingScheme
) -> scipy.sparse.csr_matrix:
    """Multiply `counts` [sample, token] by `weights` [token], and L2-normalise each sample.

    The `scheme` "shared" binarises the counts first.
    """
    weighted = (counts if scheme == "tfidf" else counts.sign()).multiply(weights).tocsr()
    norms = np.sqrt(weighted.power(2).sum(axis=1).A1)
    weighted.data /= np.repeat(np.maximum(norms, 1e-12), np.diff(weighted.indptr))
    return weighted.astype(np.float32)


def fit_text_weights(
    source: Sequence[Any], target: Sequence[Any], scheme: WeightingScheme
) -> np.ndarray:
    """Concatenate `fit_token_weights` over `source` and `target`, one count matrix per text.

    If the domains have the same vocabulary, tokens absent from the target belong to a class absent
    from the target. The `scheme` "shared" would suppress that class, so only the source is used.
    """
    weights = []
    for source_counts, target_counts in zip(source, target):
        use_source_only = (
            scheme == "shared"
            and measure_vocabulary_shift(source_counts, target_counts) < MIN_VOCABULARY_SHIFT
        )
        reference = source_counts if use_source_only else target_counts
        weights.append(fit_token_weights(source_counts, reference, scheme))
    return np.concatenate(weights)


def apply_text_weights(texts: Sequence[Any], weights: np.ndarray, scheme: WeightingScheme) -> Any:
    """Apply `weights` under `scheme` to each count matrix in `texts`, and concatenate the results.

    Each text is normalised separately, so a long text has no more weight than a short one.
    """
    blocks = [
        apply_token_weights(counts, text_weights, scheme)
        for counts, text_weights in zip(texts, np.split(weights, len(texts)))
    ]
    return scipy.sparse.hstack(blocks, "csr") * np.float32(len(blocks) ** -0.5)


def measure_vocabulary_shift(source: Any, target: Any) -> float:
    """Return the mean squared relative change in document frequency, less sampling variance."""
    sample_counts = np.array([source.shape[0], target.shape[0]])
    counts = np.stack([(domain != 0).sum(axis=0).A1 for domain in (source, target)])
    counts = counts[:, counts.any(axis=0)]
    pooled_rates = counts.sum(axis=0) / sample_counts.sum()
    differences = counts[0] / sample_counts[0] - counts[1] / sample_counts[1]
    excess = differences**2 / pooled_rates - (1 - pooled_rates) * (1 / sample_counts).sum()
    return float(excess.sum() / max(pooled_rates.sum(), 1e-9))
