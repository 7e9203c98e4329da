"""Prediction with a batched method or a plain LightningModule, without a Trainer or training data.

Lightning takes longer to import than torch, so `predict` avoids it where it can: a `ReportedHead`
holds only the layers between a built-in method's inputs and its reported logits.
"""

__lazy_modules__ = ["pytorch_lightning"]

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from wudabench.data.feature_store import FeatureStore
from wudabench.errors import UserError
from wudabench.networks.families import Networks
from wudabench.networks.modes import (
    collect_bn_statistics,
    get_bn_statistics,
    use_eval_mode,
    uses_bf16,
)
from wudabench.networks.pretrained import INFERENCE_CHUNK_SIZE, has_fine_tuned_body
from wudabench.recipes.loader import ClassReference
from wudabench.recipes.settings import Settings
from wudabench.sparse_rows import Inputs, densify

# The number of samples in each forward pass of a prediction.
PREDICTION_CHUNK_SIZE = 256
# The built-in classes that report the logits of their `encoder` and `classifier`.
SINGLE_NETWORK_CLASSES = {"SingleNetwork", "NoTarget", "DAN", "DANN", "TCL", "CDAN", "MCC", "ELR"}
SINGLE_NETWORK_CLASSES |= {"MDD", "RDA", "CPC", "AdaMatch"}


class ReportedHead(nn.Sequential):
    """The layers that compute a batched method's reported logits, without Lightning."""

    has_run_axis = True

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, input: Inputs) -> dict[str, Tensor]:
        return {"reported": super().forward(input)}


type Predictor = LightningModule | ReportedHead


def build_reported_head(method: ClassReference, networks: Networks) -> ReportedHead | None:
    """Build `method`'s reported head from `networks`, with the method's `state_dict` keys.

    Returns None if prediction requires the method's complete module.
    """
    if not method.is_built_in:
        return None
    parts: OrderedDict[str, nn.Module]
    match method.name:
        case "Swallowtail":
            parts = OrderedDict(network=nn.Sequential(networks.trunk(), networks.head("F1")))
        case "ATDA" | "BNet":
            parts = OrderedDict(trunk=networks.trunk(), ft1=networks.head("Ft1", for_target=True))
        case name if name in SINGLE_NETWORK_CLASSES:
            encoder, classifier = networks.encoder_and_classifier()
            parts = OrderedDict(encoder=encoder, classifier=classifier)
        case _:
            return None
    return ReportedHead(parts)


def has_run_axis(module: Any) -> bool:
    """Return whether `module`, an instance or a class, is batched over runs."""
    return getattr(module, "has_run_axis", False)


def use_precision(module: Predictor, settings: Settings, images: bool) -> torch.autocast:
    """Return the autocast context for `module`; `images` says whether its inputs are images."""
    enabled = has_run_axis(module) and uses_bf16(module.device, settings, images)
    return torch.autocast(module.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


def compute_head_logits(module: Predictor, inputs: Inputs) -> dict[str, Tensor]:
    """Return the logits [run, sample, class] of each head of `module` for `inputs`.

    A plain LightningModule is treated as a cohort of one run.
    """
    if has_run_axis(module):
        return module(inputs)
    samples = densify(inputs)[0].contiguous()
    output = module(samples)
    heads = output if isinstance(output, dict) else {"logits": output}
    for logits in heads.values() or [None]:  # An empty dictionary is invalid too.
        if not (isinstance(logits, Tensor) and logits.ndim == 2 and len(logits) == len(samples)):
            actual = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise UserError(
                f"{type(module).__name__}.forward must return logits shaped [sample, class], or a "
                f"dictionary of them; for {len(samples)} samples it returned {actual}"
            )
    return {name: logits[None] for name, logits in heads.items()}


def compute_head_probabilities(
    module: Predictor, gather_inputs: Callable[[Tensor], Inputs], indices: Tensor
) -> dict[str, Tensor]:
    """Return the probabilities [run, sample, class] of each head of `module`, in evaluation mode.

    `gather_inputs` maps a chunk of `indices` [run, sample] to the module's inputs.
    """
    sample_count = indices.shape[1]
    indices = indices.to(module.device)
    if has_fine_tuned_body(module):
        chunks = indices.split(INFERENCE_CHUNK_SIZE, 1)
    else:
        # Equal chunk sizes make a sample's rounding errors independent of the other samples.
        padded = nn.functional.pad(indices, (0, -sample_count % PREDICTION_CHUNK_SIZE))
        chunks = padded.split(PREDICTION_CHUNK_SIZE, 1)
    with torch.no_grad(), use_eval_mode(module):
        outputs = [compute_head_logits(module, gather_inputs(chunk)) for chunk in chunks]
    heads = {name: torch.cat([output[name] for output in outputs], 1) for name in outputs[0]}
    return {
        name: logits[:, :sample_count].float().softmax(dim=-1) for name, logits in heads.items()
    }


@torch.no_grad()
def estimate_bn_statistics(
    module: Predictor, gather_inputs: Callable[[Tensor], Inputs], indices: Tensor
) -> None:
    """Set the batch-norm statistics of `module` from the samples at `indices` [run, sample].

    `gather_inputs` maps indices to the module's inputs. The activations of a fine-tuned trunk are
    too large for one pass, so its statistics are the means over several chunks.
    """
    if not has_fine_tuned_body(module):
        with collect_bn_statistics(module):
            compute_head_logits(module, gather_inputs(indices))
        return
    statistics = get_bn_statistics(module)
    if not statistics:
        return
    means = [torch.zeros_like(statistic) for statistic in statistics]
    chunk_count = math.ceil(indices.shape[1] / INFERENCE_CHUNK_SIZE)
    for index in range(chunk_count):
        # A strided chunk mixes the classes, by which the samples may be sorted.
        with collect_bn_statistics(module):
            compute_head_logits(module, gather_inputs(indices[:, index::chunk_count]))
        torch._foreach_lerp_(means, statistics, 1 / (index + 1))
    torch._foreach_copy_(statistics, means)


@dataclass(frozen=True)
class TrainedNetwork:
    """One run's `module`, with the `settings` and image `channel_means` it was trained with."""

    module: Predictor
    settings: Settings
    channel_means: Tensor

    def probabilities(self, samples: Any) -> np.ndarray:
        """Return the reported head's probabilities [sample, class].

        `samples` is an array, a sparse matrix, or uint8 images [sample, height, width, 3].
        """
        store = FeatureStore([samples])
        store.move_to(self.module.device)
        means = self.channel_means.to(self.module.device)
        with use_precision(self.module, self.settings, store.holds_images):
            heads = compute_head_probabilities(
                self.module,
                lambda chunk: store.gather(chunk, means),
                store.get_indices(samples)[None],
            )
        return next(iter(heads.values()))[0].cpu().numpy()
