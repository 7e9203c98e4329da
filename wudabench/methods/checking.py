"""Checking(F1, F2, D, η, α), the Butterfly paper's Algorithm 2, and its ablations.

    Line  Step                                           Code
    1     inputs                                         the arguments of `compute_coteaching_loss`
    2, 3  u1, u2 = each network's small-loss samples     `select_small_loss`
    4, 5  descend L(θ1, u2; F1, D) and L(θ2, u1; F2, D)  `compute_coteaching_loss`, case "peer"
    6     output F1 and F2                               the caller's `descend` updates them

The learning rate η is the optimiser's, and the remember rate α is `rate`.
"""

from fractions import Fraction
from typing import Literal

import torch
from torch import Tensor

from wudabench.data.pools import Batch
from wudabench.methods.losses import cross_entropy

# The samples that each of the two networks trains on:
#   peer          the other network's small-loss samples (Algorithm 2)
#   source-rows   as "peer" for source samples, and all target samples
#   own           the network's own small-loss samples (self-paced MentorNet, Jiang et al. 2018)
#   disagreement  those on which they disagree (Decoupling, Malach and Shalev-Shwartz 2017)
#   none          all samples
Check = Literal["peer", "own", "source-rows", "disagreement", "none"]

# Decoupling divides its summed loss by at least this fraction of the batch size.
MIN_DISAGREEMENT_FRACTION = 0.1


def compute_coteaching_loss(
    logits_1: Tensor, logits_2: Tensor, batch: Batch, rate: Fraction, check: Check = "peer"
) -> tuple[Tensor, Tensor]:
    """Return two networks' summed loss [run], and their 0/1 selections u [run, network, sample].

    Args:
        logits_1: The logits of F1 on `batch` [run, sample, class].
        logits_2: The logits of F2.
        batch: The mini-batch D.
        rate: The remember rate α: the fraction of samples to select.
        check: The selection rule; see `Check`.
    """
    logits = torch.stack([logits_1, logits_2], dim=1)
    losses = cross_entropy(logits, batch.labels[:, None].expand(-1, 2, -1))
    min_sample_count = 1.0
    match check:
        case "peer":
            # Lines 2-3 select u1 and u2. The flip gives u2 to F1 and u1 to F2, for lines 4-5.
            selected = select_small_loss(losses, rate).flip(1)
        case "source-rows":
            selected = select_small_loss(losses, rate, batch.is_source[:, None]).flip(1)
        case "own":
            selected = select_small_loss(losses, rate)
        case "disagreement":
            selected = select_disagreements(logits_1, logits_2)[:, None].expand_as(losses)
            min_sample_count = MIN_DISAGREEMENT_FRACTION * losses.shape[-1]
        case "none":
            selected = torch.ones_like(losses, dtype=torch.bool)
    # Lines 4-5 descend the gradient of Equation 1: L = Σ u·loss / Σ u, for each network.
    u = selected.float()
    network_losses = (u * losses).sum(-1) / u.sum(-1).clamp(min=min_sample_count)
    return network_losses.sum(1), u


def select_small_loss(losses: Tensor, rate: Fraction, is_ranked: Tensor | None = None) -> Tensor:
    """Lines 2-3: return a mask of the max(1, ⌊n·rate⌋) smallest of n `losses` [..., sample].

    With the mask `is_ranked`, only its n samples are ranked, and all others are selected.
    """
    if is_ranked is None:
        ranks = losses.detach().argsort(dim=-1, stable=True).argsort(dim=-1)
        return ranks < max(1, losses.shape[-1] * rate.numerator // rate.denominator)
    ranked_count = is_ranked.sum(-1, keepdim=True)
    selected_count = (ranked_count * rate.numerator // rate.denominator).clamp(min=1)
    order = losses.detach().masked_fill(~is_ranked, torch.inf).argsort(dim=-1, stable=True)
    return (order.argsort(dim=-1) < selected_count) | ~is_ranked


def select_disagreements(logits_1: Tensor, logits_2: Tensor) -> Tensor:
    """Return a mask [run, sample] of where `logits_1` and `logits_2` predict different classes."""
    return logits_1.argmax(-1) != logits_2.argmax(-1)


def compute_remember_rate(tau: float, epoch: int, ramp_epochs: int) -> Fraction:
    """Algorithm 1, line 11: return R(T) = 1 − `tau`·min(T/Tk, 1).

    T is `epoch`, counted from 0, and Tk is `ramp_epochs`. The result is an exact fraction, because
    in floating point ⌊n·R⌋ can be one too small.
    """
    ramp = Fraction(min(max(epoch, 0), ramp_epochs), ramp_epochs)
    return 1 - Fraction(f"{tau:.9f}") * ramp
