"""Selecting samples by their losses over a whole domain, between epochs, on the host."""

__lazy_modules__ = ["sklearn.exceptions", "sklearn.mixture"]

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from torch import Tensor

from wudabench.methods.base import Method

# Bounds the loss of a sample whose label has zero probability, or whose run has diverged.
MIN_PROBABILITY = 1e-12


def compute_label_losses(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return the finite losses [run, sample] of `probabilities` [run, sample, class], on a CPU."""
    label_probabilities = probabilities.cpu().gather(2, labels.cpu()[..., None])[..., 0]
    return -label_probabilities.nan_to_num().clamp(min=MIN_PROBABILITY).log()


def compute_source_losses(method: Method) -> dict[str, Tensor]:
    """Return each head's losses [run, source sample], with the source's batch-norm statistics."""
    source = method.data.source
    with method.preserve_buffers():
        method.update_bn_statistics(source)
        heads = method.probabilities(source.rows)
    return {name: compute_label_losses(head, source.labels) for name, head in heads.items()}


def estimate_clean_probabilities(losses: np.ndarray) -> np.ndarray:
    """Fit two Gaussians to `losses` [sample], and return each one's posterior of the lower.

    This is DivideMix's mixture, with its authors' options.
    """
    if np.ptp(losses) == 0:
        return np.ones(len(losses))
    scaled_losses = (losses[:, None].astype(float) - losses.min()) / np.ptp(losses)
    mixture = GaussianMixture(2, max_iter=10, tol=1e-2, reg_covar=5e-4, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixture.fit(scaled_losses)
    return mixture.predict_proba(scaled_losses)[:, mixture.means_.argmin()]


def select_small_loss_by_class(losses: np.ndarray, labels: np.ndarray, rate: float) -> np.ndarray:
    """Return a mask of the max(1, ⌊n·`rate`⌋) smallest `losses` of each class's n `labels`."""
    selected = np.zeros(len(losses), dtype=bool)
    order = losses.argsort(kind="stable")
    for label in np.unique(labels):
        ranked = order[labels[order] == label]
        selected[ranked[: max(1, int(len(ranked) * rate))]] = True
    return selected
