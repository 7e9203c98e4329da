"""Scoring and ranking several methods on a user's source and target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from wudabench.engine.scoring import compute_mutual_information
from wudabench.estimator.fit import fit_model, make_method_setup
from wudabench.estimator.model import EncodedData
from wudabench.sweep.isolation import call_isolated
from wudabench.utils.seeding import make_generator

# The fraction of the source on which `noisy_source_accuracy` is measured.
HELD_OUT_FRACTION = 0.2


def score_seeds(
    encoded: EncodedData,
    method: str,
    overrides: Mapping[str, Any],
    seed_count: int,
    device: str,
    target_labels: np.ndarray | None,
    target_prior: np.ndarray | None,
) -> list[dict[str, float]]:
    """Return the result of `score_method` for each seed below `seed_count`.

    User-supplied code runs in a child process, so that it cannot affect the other methods.
    """
    score = score_method
    if make_method_setup(encoded, method, overrides).has_user_code:
        score = partial(call_isolated, score_method, can_fork=False)
    return [
        score(encoded, method, overrides, seed, device, target_labels, target_prior)
        for seed in range(seed_count)
    ]


def score_method(
    encoded: EncodedData,
    method: str,
    overrides: Mapping[str, Any],
    seed: int,
    device: str,
    target_labels: np.ndarray | None,
    target_prior: np.ndarray | None,
) -> dict[str, float]:
    """Fit one method and return its scores by name, the one to rank on first.

    Args:
        encoded: The source and the target.
        method: A method's name or recipe path, or `AUTO`.
        overrides: Settings and arguments, some of which may be for other methods.
        seed: Seeds the fit and the held-out split, which is the same for every method.
        device: The device's name.
        target_labels: [target sample], "" where unknown. Used only for `oracle_accuracy`.
        target_prior: The target's class prior [class], if it is known.
    """
    order = make_generator(f"own/{seed}", "holdout").permutation(len(encoded.labels))
    held_out, train = np.split(order, [int(HELD_OUT_FRACTION * len(order))])
    training_data = replace(encoded, source=encoded.source[train], labels=encoded.labels[train])
    result = fit_model(
        training_data,
        method,
        overrides,
        seed,
        device,
        strict_overrides=False,
        target_prior=target_prior,
    )
    target_probabilities = result.model.predict_proba_encoded(encoded.target)
    source_probabilities = result.predict_source_proba(encoded.source[held_out])
    accuracy = np.mean(source_probabilities.argmax(axis=1) == encoded.labels[held_out])
    information = compute_mutual_information(torch.from_numpy(target_probabilities)[None]).item()
    chance = 1 / len(encoded.classes)
    scores = {
        # Either factor alone is easy to maximise: by ignoring the target, or by confident but
        # arbitrary predictions.
        "evidence": information * max(0, accuracy - chance) / (1 - chance),
        "noisy_source_accuracy": 100 * accuracy,
        "target_information": information,
    }
    if target_labels is None:
        return scores
    has_label = target_labels != ""
    predicted = encoded.classes[target_probabilities.argmax(axis=1)]
    oracle_accuracy = 100 * np.mean(predicted[has_label] == target_labels[has_label])
    return {"oracle_accuracy": oracle_accuracy} | scores


def rank_methods(scores: Mapping[str, Sequence[Mapping[str, float]]]) -> list[list[Any]]:
    """Return a header, then one row per method in descending order of the first score.

    `scores` maps each method to its result of `score_seeds`. A row has the method, its number of
    seeds, and the mean and standard deviation of each score.
    """
    names = list(next(iter(scores.values()))[0])
    rows = []
    for method, runs in scores.items():
        values = np.array([[run[name] for name in names] for run in runs])
        means = values.mean(axis=0).round(3)
        stds = values.std(axis=0, ddof=1).round(3) if len(runs) > 1 else [None] * len(names)
        row: list[Any] = [method, len(runs)]
        for mean, std in zip(means, stds):
            row += [mean, std]
        rows.append(row)
    header = ["method", "seeds", *(f"{name}{suffix}" for name in names for suffix in ("", "_std"))]
    return [header, *sorted(rows, key=lambda row: -row[2])]
