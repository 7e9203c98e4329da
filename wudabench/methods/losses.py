"""Loss functions for tensors shaped [run, sample, …]. They compute in float32."""

from typing import Any

import torch
from torch import Tensor

from wudabench.networks.autograd import multiply_weights

# The variances of MMD's Gaussian kernels, as multiples of the mean squared pairwise distance.
MMD_BANDWIDTHS = (1 / 8, 1 / 4, 1 / 2, 1, 2)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the unreduced loss of `logits` [..., class] against the integer `labels` [...]."""
    return -logits.float().log_softmax(dim=-1).gather(-1, labels[..., None])[..., 0]


def soft_cross_entropy(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Return the unreduced loss of `logits` against soft labels, `probabilities` [..., class]."""
    return -(probabilities * logits.float().log_softmax(dim=-1)).sum(dim=-1)


def entropy(logits: Tensor) -> Tensor:
    """Return the entropy, in nats, of the softmax of `logits` [..., class]."""
    log_probabilities = logits.float().log_softmax(dim=-1)
    return -(log_probabilities.exp() * log_probabilities).sum(dim=-1)


def compute_entropy_weights(logits: Tensor) -> Tensor:
    """Return CDAN's and MCC's sample weights, 1 + exp(−entropy), for `logits` [..., class]."""
    return 1 + (-entropy(logits)).exp()


def compute_domain_log_probabilities(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return ln d and ln(1 − d), where d = sigmoid(`logits` [..., 1]), without computing d."""
    two_class_logits = torch.cat([logits, torch.zeros_like(logits)], dim=-1)
    log_probabilities = two_class_logits.float().log_softmax(dim=-1)
    return log_probabilities[..., 0], log_probabilities[..., 1]


def compute_diversity_penalty(first: Tensor, second: Tensor, over_inputs: bool = False) -> Tensor:
    """Return the L1 norm [run] of the product of two weights, divided by the product's height.

    `first` and `second` are [run, in, out]. Their product is out × out (Saito et al. 2017) or,
    with `over_inputs`, in × in as in Butterfly's released code.
    """
    product = first @ second.mT if over_inputs else multiply_weights(first, second)
    return product.abs().sum(dim=(1, 2), dtype=torch.float32) / product.shape[1]


def compute_squared_mmd(features: Tensor, source_count: int) -> Tensor:
    """Return the unbiased multi-kernel MMD² [run] (Gretton et al. 2012) between two domains.

    The first `source_count` samples of `features` [run, sample, feature] are the source's.
    """
    n = source_count
    m = features.shape[1] - source_count
    with torch.autocast(features.device.type, enabled=False):
        gram = features.float() @ features.float().mT
    squared_norms = gram.diagonal(dim1=1, dim2=2)
    distances = (squared_norms[:, :, None] + squared_norms[:, None, :] - 2 * gram).clamp(min=0)
    mean_distance = distances.detach().sum(dim=(1, 2), keepdim=True) / ((n + m) * (n + m - 1))
    scaled = distances / mean_distance.clamp(min=1e-12)
    kernel = torch.stack([(scaled / (-2 * alpha)).exp() for alpha in MMD_BANDWIDTHS], 1).sum(1)
    diagonal_value = len(MMD_BANDWIDTHS)
    within_source = (kernel[:, :n, :n].sum(dim=(1, 2)) - n * diagonal_value) / (n * (n - 1))
    within_target = (kernel[:, n:, n:].sum(dim=(1, 2)) - m * diagonal_value) / (m * (m - 1))
    return within_source + within_target - 2 * kernel[:, :n, n:].mean(dim=(1, 2))


class _ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, scale: Tensor) -> Tensor:
        ctx.scale = scale
        return features.view_as(features)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (-ctx.scale * gradient).to(gradient.dtype), None


def reverse_gradient(features: Tensor, scale: Tensor) -> Tensor:
    """Return `features`, with their gradient multiplied by −`scale` (Ganin and Lempitsky 2015)."""
    return _ReverseGradient.apply(features, scale)
