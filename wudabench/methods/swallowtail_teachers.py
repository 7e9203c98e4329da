"""Swallowtail's teachers, which give its soft labels: for vectors, glyphs and photographs."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from wudabench.data.pools import Batch, Pool
from wudabench.ensemble.class_prior import ClassPriorEstimator
from wudabench.ensemble.fit import fit_ensemble
from wudabench.ensemble.stacking import Embeddings, fit_embeddings
from wudabench.methods.base import Method
from wudabench.networks.augmentation import Augmentation
from wudabench.networks.modes import disable_stochastic_layers
from wudabench.preprocessing.features import standardise_domains

if TYPE_CHECKING:
    from wudabench.methods.swallowtail import Swallowtail

# The fraction of training after which the first ramp starts.
WARM_UP_FRACTION = 0.1
# The fraction of training over which a ramp rises from 0 to 1.
RAMP_FRACTION = 0.3

# The remaining constants apply only to images.
# The factor on the number of epochs.
EPOCH_MULTIPLIER = 1.4
# The final fraction of training, over which the learning rate decays linearly.
DECAY_FRACTION = 0.4
# The decay per iteration of the running confusion counts.
CONFUSION_DECAY = 0.98
# The decay per iteration of the logit offsets.
OFFSET_DECAY = 0.99
# From this fraction of training on, the target's class prior is estimated after each epoch.
PRIOR_ESTIMATION_START = 0.25
# The softmax temperature of the source predictions that the confusion counts accumulate.
SOURCE_TEMPERATURE = 0.25
# The softmax temperature of the target's soft labels.
TARGET_TEMPERATURE = 0.5
# The augmentation steps that destroy the content of a photograph.
GLYPH_ONLY_STEPS = ("clutter", "invert")
# Photographs get "jitter" only if training passes over the source at least this many times.
MIN_JITTER_PASS_COUNT = 10
# On photographs, the total variation distance from the source's class prior above which the mean
# prediction on the target is taken as label shift. Covariate shift alone gave 0.09 on STL-10.
MIN_PRIOR_DISTANCE = 0.15


class EnsembleTeacher:
    """The teacher for vectors: a stacked ensemble, fitted once for each run before training."""

    # The fraction of training at which the target's loss starts to ramp up.
    target_ramp_start = WARM_UP_FRACTION

    def prepare_training(self, method: "Swallowtail") -> None:
        """Fit the ensembles, and store their soft labels on `method`."""
        source_indices = method.data.source.rows
        target_indices = method.data.target.rows
        sample_count = method.data.feature_store.size
        soft_labels = torch.zeros(len(source_indices), sample_count, method.class_count)
        for run, (source, target, embeddings) in enumerate(map_runs(method, _embed_domains)):
            labels = method.data.source.labels[run].numpy()
            fit = fit_ensemble(source, labels, target, method.class_count, embeddings=embeddings)
            target_probabilities = fit.classifier.probabilities(target)
            soft_labels[run, target_indices[run]] = torch.tensor(target_probabilities)
            soft_labels[run, source_indices[run]] = torch.tensor(fit.compute_source_posteriors())
        method.ensemble_soft_labels = soft_labels.to(method.device)

    def start_epoch(self, method: "Swallowtail", source: Tensor, target: Tensor) -> list[Tensor]:
        """Return the `source` and `target` draws as one, so that they share a forward pass."""
        return [torch.cat([source, target], dim=-1)]

    def compute_soft_labels(
        self,
        method: "Swallowtail",
        batches: Sequence[Batch],
        source_logits: Tensor,
        one_hot_labels: Tensor,
    ) -> Sequence[Tensor]:
        """Look up the source's and the target's soft labels [run, sample, class] for `batches`."""
        indices = batches[0].rows[..., None].expand(-1, -1, method.class_count)
        return method.ensemble_soft_labels.gather(1, indices).chunk(2, dim=1)

    def select_bn_pool(self, method: "Swallowtail", requested_pool: Pool) -> Pool:
        """Return both domains, whatever the `requested_pool`.

        The ensemble has already corrected covariate shift, and the target's statistics alone would
        erase a real difference in its class prior.
        """
        return method.data.source | method.data.target

    def end_epoch(self, method: "Swallowtail") -> None:
        """Do nothing: the soft labels are fixed."""


class SelfTrainingTeacher:
    """The teacher for glyphs: the network's predictions, corrected for noise and class prior.

    Args:
        offset_step_size: The step size of the logit offsets that match the class prior.
        decays_learning_rate: Whether the learning rate decays at the end of training.
        estimates_prior: Whether to estimate the target's class prior or assume the source's.
    """

    # Only once the source's labels are corrected, or self-training would reinforce their noise.
    target_ramp_start = WARM_UP_FRACTION + RAMP_FRACTION

    def __init__(
        self, offset_step_size: float, decays_learning_rate: bool, estimates_prior: bool
    ) -> None:
        self.offset_step_size = offset_step_size
        self.decays_learning_rate = decays_learning_rate
        self.estimates_prior = estimates_prior
        self.prior_estimators: list[ClassPriorEstimator] = []

    def register_buffers(self, method: "Swallowtail") -> None:
        """Add this teacher's running statistics to `method`."""
        run_count = len(method.random_keys)
        class_count = method.class_count
        method.register_buffer("confusion", (torch.eye(class_count) + 0.1).repeat(run_count, 1, 1))
        method.register_buffer("offsets", torch.zeros(run_count, 2, class_count))
        method.register_buffer(
            "target_mix", torch.zeros(run_count, 1, class_count), persistent=False
        )

    def prepare_training(self, method: "Swallowtail") -> None:
        """Build the nearest-neighbour graph of the target images for each run of `method`."""
        if self.estimates_prior:
            estimators = map_runs(method, lambda source, target: ClassPriorEstimator(target))
            self.prior_estimators = list(estimators)

    def start_epoch(self, method: "Swallowtail", source: Tensor, target: Tensor) -> list[Tensor]:
        """Set the learning rate, and return the `source` and `target` draws separately.

        Each domain then has separate batch-norm statistics.
        """
        if self.decays_learning_rate:
            remaining_fraction = 1 - (method.current_epoch + 0.5) / method.epochs
            method.scale_learning_rate(min(1, remaining_fraction / DECAY_FRACTION))
        return [source, target]

    def compute_soft_labels(
        self,
        method: "Swallowtail",
        batches: Sequence[Batch],
        source_logits: Tensor,
        one_hot_labels: Tensor,
    ) -> Sequence[Tensor]:
        """Return the source's and the target's soft labels, and update the running statistics.

        `batches` are the source's and the target's. `source_logits`, `one_hot_labels` and the
        results are [run, sample, class].
        """
        source_soft_labels = self._compute_source_posteriors(method, source_logits, one_hot_labels)
        return source_soft_labels, self._predict_target(method, batches[1])

    def select_bn_pool(self, method: "Swallowtail", requested_pool: Pool) -> Pool:
        """Return the `requested_pool`."""
        return requested_pool

    def end_epoch(self, method: "Swallowtail") -> None:
        """Update the estimate of the target's class prior for each run of `method`."""
        if not self.estimates_prior or method.progress < PRIOR_ESTIMATION_START:
            return
        indices = method.data.target.rows[:, self.prior_estimators[0].sample_indices]
        priors = self._get_target_prior(method)[:, 0].cpu().numpy()
        logits = (method.predict(indices) + 1e-9).log().cpu().numpy()
        source_priors = self._compute_label_frequencies(method)[:, 0].cpu().numpy()
        estimates = [
            estimator.update_prior(priors[run], logits[run], source_priors[run])
            for run, estimator in enumerate(self.prior_estimators)
        ]
        method.target_mix.copy_(torch.from_numpy(np.stack(estimates))[:, None])

    def _compute_source_posteriors(
        self, method: "Swallowtail", logits: Tensor, one_hot_labels: Tensor
    ) -> Tensor:
        """Apply Bayes' rule, with the normalised confusion counts as the transition matrix."""
        offsets = method.offsets[:, :1]
        logits = logits.float() + offsets
        predictions = (logits / SOURCE_TEMPERATURE).softmax(dim=-1)
        self._update_offsets(offsets, predictions, self._compute_label_frequencies(method))
        method.confusion.copy_(_count_confusion(method.confusion, predictions, one_hot_labels))
        ramp = compute_ramp(method.progress, WARM_UP_FRACTION)
        return _apply_bayes_rule(logits, one_hot_labels, method.confusion, ramp)

    def _predict_target(self, method: "Swallowtail", batch: Batch) -> Tensor:
        """Return sharpened predictions on the unaugmented images."""
        offsets = method.offsets[:, 1:]
        with disable_stochastic_layers(method.network):
            logits = method.network(batch.inputs).float() + offsets
        predictions = (logits / TARGET_TEMPERATURE).softmax(dim=-1)
        self._update_offsets(offsets, predictions, self._get_target_prior(method))
        return predictions

    def _update_offsets(self, offsets: Tensor, predictions: Tensor, prior: Tensor) -> None:
        """Step `offsets` in place so that the mean prediction approaches the class `prior`."""
        error = prior - predictions.mean(dim=1, keepdim=True)
        offsets.mul_(OFFSET_DECAY).add_(self.offset_step_size * error)

    def _compute_label_frequencies(self, method: "Swallowtail") -> Tensor:
        """Return the running frequencies of the noisy labels [run, 1, class]."""
        counts = method.confusion.sum(dim=1, keepdim=True)
        return counts / counts.sum(dim=-1, keepdim=True)

    def _get_target_prior(self, method: "Swallowtail") -> Tensor:
        """Return the estimated class prior, or the label frequencies until there is one."""
        frequencies = self._compute_label_frequencies(method)
        return torch.where(method.target_mix > 0, method.target_mix, frequencies)


class PhotographTeacher(SelfTrainingTeacher):
    """The teacher for images that a network classifies too poorly to be trusted as on glyphs.

    Its mistakes would be counted as label noise, which erases the labels, and gradient histograms
    do not group such images by class. So the transition matrix is fitted by EM, and neither it nor
    the target's class prior changes once self-training, which sharpens mistakes too, has begun.
    """

    def adapt_augmentation(self, method: "Swallowtail", flips: bool) -> None:
        """Remove the steps for glyphs from `method`'s augmentation, and add "flip" if `flips`."""
        settings = method.settings
        drawn_count = method.epochs * settings.iterations * settings.batch_size // 2
        removed_steps = set(GLYPH_ONLY_STEPS)
        if drawn_count < MIN_JITTER_PASS_COUNT * method.data.sizes[0]:
            removed_steps.add("jitter")
        for layer in method.network.modules():
            if isinstance(layer, Augmentation):
                layer.steps = set(layer.steps) - removed_steps | ({"flip"} if flips else set())

    def prepare_training(self, method: "Swallowtail") -> None:
        """Do nothing: this teacher uses no nearest-neighbour graph."""

    def end_epoch(self, method: "Swallowtail") -> None:
        """Until self-training begins, take a clearly different mean prediction as the prior."""
        if not self.estimates_prior or method.progress > self.target_ramp_start:
            return
        sample_count = method.settings.statistics_rows
        indices = method.sample_indices(method.data.target, sample_count, "class prior")
        mean_prediction = method.predict(indices).mean(dim=1, keepdim=True)
        differences = mean_prediction - self._compute_label_frequencies(method)
        distance = differences.abs().sum(dim=-1, keepdim=True) / 2
        method.target_mix.copy_(mean_prediction * (distance > MIN_PRIOR_DISTANCE))

    def _compute_source_posteriors(
        self, method: "Swallowtail", logits: Tensor, one_hot_labels: Tensor
    ) -> Tensor:
        """Apply Bayes' rule, and take one step of online EM on the transition matrix."""
        offsets = method.offsets[:, :1]
        logits = logits.float() + offsets
        frequencies = self._compute_label_frequencies(method)
        self._update_offsets(offsets, logits.softmax(dim=-1), frequencies)
        posteriors = _apply_bayes_rule(logits, one_hot_labels, method.confusion, 1.0)
        counts = _count_confusion(method.confusion, posteriors, one_hot_labels)
        is_fitting = method.progress < self.target_ramp_start
        method.confusion.copy_(torch.where(is_fitting, counts, method.confusion))
        ramp = compute_ramp(method.progress, WARM_UP_FRACTION)
        return _apply_bayes_rule(logits, one_hot_labels, method.confusion, ramp)


def _count_confusion(confusion: Tensor, classes: Tensor, one_hot_labels: Tensor) -> Tensor:
    """Return the decayed `confusion` plus a batch's counts of soft `classes` by noisy label."""
    batch_counts = (classes[..., None] * one_hot_labels[:, :, None]).sum(dim=1)
    return CONFUSION_DECAY * confusion + batch_counts


def _apply_bayes_rule(
    logits: Tensor, one_hot_labels: Tensor, confusion: Tensor, ramp: Tensor | float
) -> Tensor:
    """Return P(class | input, noisy label), with normalised `confusion` as the transition matrix.

    An untrained network's confusion says nothing about the noise, so `ramp` interpolates from the
    identity matrix at 0 to that matrix at 1.
    """
    counts = confusion + 1e-3
    transition = counts / counts.sum(dim=-1, keepdim=True)
    identity = torch.eye(logits.shape[-1], device=logits.device)
    transition = ramp * transition + (1 - ramp) * identity
    likelihood = (transition[:, None] * one_hot_labels[:, :, None]).sum(dim=-1)
    return (logits + likelihood.log()).softmax(dim=-1)


def compute_ramp(progress: Tensor, start: float) -> Tensor:
    """Return a weight that rises linearly from 0 to 1 once `progress` passes `start`."""
    return ((progress - start) / RAMP_FRACTION).clamp(0, 1)


def _embed_domains(source: Any, target: Any) -> tuple[Any, Any, Embeddings]:
    source, target = standardise_domains(source, target)
    return source, target, fit_embeddings(source, target)


def map_runs[T](method: Method, function: Callable[[Any, Any], T]) -> Iterator[T]:
    """Yield `function(source, target)` for each run, computed once for adjacent runs of a task."""
    data = method.data
    first_indices = list(zip(data.source.rows[:, 0].tolist(), data.target.rows[:, 0].tolist()))
    for _, (first, *others) in groupby(range(len(first_indices)), key=first_indices.__getitem__):
        yield from [function(*data.host_rows(first))] * (1 + len(others))
