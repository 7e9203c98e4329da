"""Column means and standard deviations that are robust to entry errors and sentinel values."""

import numpy as np

# A value is an outlier if it lies this many interquartile ranges beyond the quartiles.
OUTLIER_IQR_MULTIPLE = 30
# Outliers are excluded only if they inflate the standard deviation by more than this factor.
MAX_STD_INFLATION = 5


def compute_robust_moments(pooled: np.ndarray, source_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation, ignoring NaN and extreme outliers.

    `pooled` [sample, feature] holds `source_count` source samples followed by the target's. No
    column may be entirely NaN.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        mean = np.nanmean(pooled, axis=0)
        std = np.nanstd(pooled, axis=0)
    for index, column in enumerate(pooled.T):
        # Filter each domain separately, or a small, strongly shifted target would be all outliers.
        inliers = np.concatenate(
            [_drop_outliers(column[:source_count]), _drop_outliers(column[source_count:])]
        )
        # The negated comparison also holds if `std` overflowed to NaN.
        if len(inliers) < len(column) and not std[index] <= MAX_STD_INFLATION * inliers.std():
            mean[index] = inliers.mean()
            std[index] = inliers.std()
    return mean, std


def _drop_outliers(values: np.ndarray) -> np.ndarray:
    values = values[~np.isnan(values)]
    # Use distinct values, so that neither many zeros nor a frequent sentinel set the quartiles.
    unique = np.unique(values)
    if len(unique) < 3:
        return values
    low, high = (unique[(len(unique) - 1) * quartile // 4] for quartile in (1, 3))
    margin = OUTLIER_IQR_MULTIPLE * (high - low)
    return values[(low - margin <= values) & (values <= high + margin)]
