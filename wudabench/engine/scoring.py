"""Scores and diagnostics. True labels are used here, and never in training."""

from collections import defaultdict
from typing import Any
from weakref import WeakKeyDictionary

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from torch import Tensor
from torchmetrics.functional.classification import binary_accuracy

from wudabench.data.cohorts import GroundTruth
from wudabench.data.pools import UNLABELLED
from wudabench.engine.metrics import compute_cohort_metrics
from wudabench.methods.adapters import EpochLogger, MethodAdapter, make_adapter
from wudabench.methods.validation import find_overridden_hooks
from wudabench.results import LOGGED_PREFIX

# The number of target samples on which `target_information` is measured after each epoch.
EPOCH_TARGET_SAMPLE_COUNT = 2000
# The same at the end of training.
FINAL_TARGET_SAMPLE_COUNT = 10_000
# The number of source samples on which `check_source_learned` tests a run.
SOURCE_CHECK_SAMPLE_COUNT = 2000
# A run has learned its source if its agreement is this many standard errors above chance.
MIN_SOURCE_Z_SCORE = 3
# The key of the curves among a checkpoint's callback states.
CHECKPOINT_KEY = "Scoring"


def compute_accuracy(predicted: Tensor, labels: Tensor) -> Tensor:
    """Return each run's accuracy in percent, from `predicted` and `labels`, both [run, sample].

    Unlabelled samples are ignored. A run without any label gets NaN.
    """
    labels = labels.to(predicted.device)
    labelled = labels != UNLABELLED
    # As a binary problem against all ones, torchmetrics needs no one-hot tensor for every run.
    is_correct = (predicted == labels).long()
    ones = torch.where(labelled, 1, UNLABELLED)
    fraction = binary_accuracy(
        is_correct,
        ones,
        multidim_average="samplewise",
        ignore_index=UNLABELLED,
        validate_args=False,
    )
    return (100 * fraction).where(labelled.any(dim=1), torch.nan).cpu()


def compute_mutual_information(probabilities: Tensor) -> Tensor:
    """Return the mutual information [run] of `probabilities` [run, sample, class], in nats.

    It is high when the predictions are confident and diverse.
    """
    marginal_entropy = torch.special.entr(probabilities.mean(dim=1)).sum(dim=-1)
    return marginal_entropy - torch.special.entr(probabilities).sum(dim=-1).mean(dim=1)


def find_finite_runs(method: MethodAdapter) -> Tensor:
    """Return for each run of `method` whether it predicts finite values. NaN weights fail this."""
    heads = method.probabilities(method.data.target.rows[:, :2]).values()
    return torch.stack([head.isfinite().flatten(1).all(dim=1) for head in heads]).all(dim=0).cpu()


def compute_label_free_scores(
    method: MethodAdapter,
    ground_truth: GroundTruth,
    sample_count: int = FINAL_TARGET_SAMPLE_COUNT,
    test_probabilities: Tensor | None = None,
) -> dict[str, Tensor]:
    """Return the scores [run] that tuning may select on: they need no target or clean labels.

    Args:
        ground_truth: Supplies the held-out source samples and their noisy labels.
        sample_count: The maximum number of target samples for `target_information`.
        test_probabilities: The current output of `method` for `ground_truth.test_indices`.
    """
    indices = method.sample_indices(method.data.target, sample_count, "information")
    scores = {}
    with method.preserve_buffers():
        probabilities = _predict_target(method, indices, ground_truth, test_probabilities)
        scores["target_information"] = compute_mutual_information(probabilities).cpu()
        if ground_truth.held_out_indices.shape[1]:
            method.update_bn_statistics(method.data.source)
            predicted = method.predict(ground_truth.held_out_indices).argmax(dim=-1)
            scores["noisy_source_accuracy"] = compute_accuracy(
                predicted, ground_truth.held_out_labels
            )
    return scores


def _predict_target(
    method: MethodAdapter,
    indices: Tensor,
    ground_truth: GroundTruth,
    test_probabilities: Tensor | None,
) -> Tensor:
    """Return `method.predict(indices)`, from `test_probabilities` if that saves a backbone's pass.

    Other runs always predict: stored results of stochastic modules depend on the second pass.
    """
    target_indices = method.data.target.rows
    is_reusable = method.settings.finetune and ground_truth.test_indices.equal(target_indices)
    if test_probabilities is None or not is_reusable:
        return method.predict(indices)
    positions = indices - target_indices[:, :1]
    return test_probabilities.take_along_dim(positions[..., None], dim=1)


def exceeds_chance(predicted: Tensor, labels: Tensor) -> Tensor:
    """Return for each run whether `predicted` agrees with `labels` more often than by chance.

    Both are [run, sample]. Chance is the agreement of independent predictions with the same class
    frequencies, as in Cohen's kappa, so a constant prediction is exactly at chance.
    """
    class_count = int(max(predicted.max(), labels.max())) + 1
    ones = torch.ones_like(labels, dtype=torch.float64)
    counts = ones.new_zeros(len(labels), class_count)
    predicted_counts = counts.scatter_add(1, predicted, ones)
    label_counts = counts.scatter_add(1, labels, ones)
    sample_count = labels.shape[1]
    chance = (predicted_counts * label_counts).sum(dim=1) / sample_count**2
    standard_error = (chance * (1 - chance) / sample_count).sqrt()
    agreement = (predicted == labels).double().mean(dim=1)
    return agreement > chance + MIN_SOURCE_Z_SCORE * standard_error


def check_source_learned(method: MethodAdapter, ground_truth: GroundTruth) -> Tensor:
    """Return for each run whether any head predicts its source training samples above chance.

    Agreement with either the training labels or the true labels in `ground_truth` counts, since a
    robust method fits only the latter.
    """
    source = method.data.source
    indices = method.sample_indices(source, SOURCE_CHECK_SAMPLE_COUNT, "source check")
    positions = indices - source.rows[:, :1]
    with method.preserve_buffers():
        method.update_bn_statistics(source)
        heads = method.probabilities(indices).values()
    checks = [
        exceeds_chance(head.argmax(dim=-1).cpu(), labels.gather(1, positions))
        for head in heads
        for labels in (source.labels, ground_truth.source_labels)
    ]
    return torch.stack(checks).any(dim=0)


class _Recorder:
    """Holds a cohort's true labels, and the curves that are computed from them."""

    def __init__(self, ground_truth: GroundTruth) -> None:
        self.ground_truth = ground_truth
        self.curves: dict[str, list[Tensor]] = defaultdict(list)
        # The reported head's latest output, [run, sample, class].
        self.test_probabilities: Tensor | None = None

    def record_epoch(self, trainer: Trainer, module: LightningModule) -> dict[str, Tensor]:
        """Append this epoch's scores to the curves, and return them."""
        scores = self._compute_scores(trainer, module)
        for name, values in scores.items():
            # A value that is logged in some epochs only is NaN in the others.
            gap_length = trainer.current_epoch - len(self.curves[name])
            self.curves[name] += [torch.full_like(values, torch.nan)] * gap_length + [values]
        for name in self.curves.keys() - scores.keys():
            self.curves[name].append(torch.full_like(self.curves[name][-1], torch.nan))
        return scores

    def rescore_last_epoch(self, trainer: Trainer, module: LightningModule) -> None:
        for name, values in self._compute_scores(trainer, module).items():
            if not name.startswith(LOGGED_PREFIX):
                self.curves[name][-1] = values

    def _compute_scores(self, trainer: Trainer, module: LightningModule) -> dict[str, Tensor]:
        method = make_adapter(module, trainer.datamodule)  # type: ignore[attr-defined]
        with method.use_scoring_state(trainer):
            scores = self._compute_test_metrics(method) | self._compute_diagnostics(method)
            scores |= compute_label_free_scores(
                method, self.ground_truth, EPOCH_TARGET_SAMPLE_COUNT, self.test_probabilities
            )
        logged_means = method.get_logged_means(trainer)
        return scores | {LOGGED_PREFIX + name: means for name, means in logged_means.items()}

    def _compute_test_metrics(self, method: MethodAdapter) -> dict[str, Tensor]:
        """Return the reported head's test metrics and, with several heads, each one's accuracy."""
        heads = method.probabilities(self.ground_truth.test_indices)
        self.test_probabilities = next(iter(heads.values())).cpu()
        scores = {
            f"accuracy_{name}": compute_accuracy(head.argmax(dim=-1), self.ground_truth.test_labels)
            for name, head in heads.items()
        }
        reported = {"accuracy": next(iter(scores.values()))}
        reported |= compute_cohort_metrics(self.test_probabilities, self.ground_truth.test_labels)
        return reported | scores if len(heads) > 1 else reported

    def _compute_diagnostics(self, method: MethodAdapter) -> dict[str, Tensor]:
        """Return the precision of sample selection and of pseudo-labels, where they are known."""
        scores = {}
        weights = method.get_selection_weights()
        if weights is not None:
            is_clean = method.data.source.labels == self.ground_truth.source_labels
            clean_weight = (weights * is_clean.to(weights.device)).sum(dim=1)
            scores["clean_selected"] = (100 * clean_weight / weights.sum(dim=1)).float().cpu()
        pseudo_labels = method.get_pseudo_labels()
        if pseudo_labels is not None:
            scores["pseudo_labels"] = (pseudo_labels != UNLABELLED).sum(dim=1).float().cpu()
            true_labels = self.ground_truth.target_labels.to(method.lightning_module.device)
            # The arguments are swapped so that only the pseudo-labelled samples count.
            scores["pseudo_label_precision"] = compute_accuracy(true_labels, pseudo_labels)
        return scores


# A method can reach its Trainer's callbacks, so they must not refer to the true labels.
_recorders: WeakKeyDictionary[Callback, _Recorder] = WeakKeyDictionary()


def get_curves(scoring: Callback) -> dict[str, list[Tensor]]:
    """Return the curves of the callback `scoring`: by name, a tensor [run] for each epoch."""
    return _recorders[scoring].curves


def get_test_probabilities(scoring: Callback, method: MethodAdapter) -> Tensor:
    """Return the probabilities [run, sample, class] from which `scoring` took its last accuracy.

    The trained `method` computes them only if it was resumed after its last epoch.
    """
    recorder = _recorders[scoring]
    if recorder.test_probabilities is None:
        return method.predict(recorder.ground_truth.test_indices).cpu()
    return recorder.test_probabilities


class _ScoringCallback(Callback):
    def __init__(self, ground_truth: GroundTruth) -> None:
        _recorders[self] = _Recorder(ground_truth)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Score again if the module or a callback may have swapped weights after the last epoch."""
        has_scores = stage == "fit" and get_curves(self)
        if has_scores and find_overridden_hooks(trainer, module, ("on_train_end", "on_fit_end")):
            _recorders[self].rescore_last_epoch(trainer, module.to(trainer.strategy.root_device))

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Store the curves here, because a method could read them from a `state_dict`."""
        checkpoint["callbacks"][CHECKPOINT_KEY] = dict(get_curves(self))

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for name, curve in checkpoint["callbacks"].get(CHECKPOINT_KEY, {}).items():
            get_curves(self)[name] = [values.cpu() for values in curve]


class Scoring(_ScoringCallback):
    """Records each run's curves after every epoch, and logs their means over the cohort.

    `ground_truth` is the second value that `load_cohort` returns.
    """

    @property
    def curves(self) -> dict[str, list[Tensor]]:
        return get_curves(self)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        for name, values in _recorders[self].record_epoch(trainer, module).items():
            LightningModule.log(module, name, values.nanmean())


class SilentScoring(_ScoringCallback, Checkpoint):
    """Records curves without logging them, so no scheduler or callback can monitor the target.

    Sweeps use it. As a `Checkpoint`, it runs after the module's `on_train_epoch_end`.
    """

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if isinstance(trainer.logger, EpochLogger):
            trainer.logger.start_epoch(trainer.callback_metrics)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        _recorders[self].record_epoch(trainer, module)
