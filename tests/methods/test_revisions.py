"""A change to a method's results must raise its revision, or stored results would be reused."""

import dataclasses
import inspect
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

from tests.helpers import CPU, make_smoke_runs
from wudabench.engine import cohort_training
from wudabench.ensemble.estimators import BayesianRidgeScorer
from wudabench.ensemble.stacking import fit_stacking_weights
from wudabench.methods import checking, dann, gearnet, linear, losses, shot, tri_training
from wudabench.methods.base import Method
from wudabench.methods.cdan import CDAN
from wudabench.methods.co_teaching import CoTeaching
from wudabench.methods.single_network import SingleNetwork
from wudabench.methods.swallowtail import Swallowtail
from wudabench.methods.tcl import Curriculum
from wudabench.recipes.methods import get_built_in_methods

REVISIONS_PATH = Path(__file__).with_name("revisions.json")
# The task for each input type in revisions.json. The digits are real, because rendered ones
# depend on the version of the font library.
TASKS = {
    "words": "books-dvd",
    "features": "bing-sun",
    "images": str(REVISIONS_PATH.with_name("mnist-only.yaml")),
}
IMAGE_METHODS = ["bnet", "dann", *(name for name in get_built_in_methods() if "swallow" in name)]
CASES = [f"{name} {inputs}" for name in get_built_in_methods() for inputs in ("words", "features")]
CASES.remove("target-supervised features")  # That task has no separate target test set.
CASES += [f"{name} images" for name in IMAGE_METHODS]
# With these settings, every term changes the weights measurably within a few iterations.
SETTINGS = {
    "iterations": 3,
    "tau": 0.4,
    "tau_t": 0.3,
    "ramp_epochs": 2,
    "confidence": 0.0,
    "penalty_weight": 0.1,
}
# The relative tolerance of a fingerprint.
TOLERANCE = 2e-3


def compute_fingerprint(case, overrides=None):
    """Train `case` with `overrides`, and return the run's definition hash and its fingerprint.

    For the last stage, the fingerprint has the norm of the weight change of each submodule,
    followed by the standard deviation of the centred log-probabilities on the target.
    """
    name, input_type = case.split()
    (run,) = make_smoke_runs(name, TASKS[input_type], **SETTINGS | (overrides or {}))
    fingerprint = []
    fit_method = cohort_training.fit_method

    def fit_and_measure(method, *arguments):
        fingerprint.clear()  # A first stage is also a method, with its own record.
        parts = [list(part.parameters()) for part in method.lightning_module.children()]
        initial_parts = [[weight.detach().clone() for weight in weights] for weights in parts]
        fit_method(method, *arguments)
        for weights, initial_weights in zip(parts, initial_parts):
            if weights:
                changes = [(new - old).ravel() for new, old in zip(weights, initial_weights)]
                fingerprint.append(torch.cat(changes).norm().item())
        log_probabilities = method.predict(method.data.target.rows).log()
        fingerprint.append((log_probabilities - log_probabilities.mean(dim=1)).std().item())

    with mock.patch.object(cohort_training, "fit_method", fit_and_measure):
        cohort_training.train_cohort([run], CPU)
    return run.definition, fingerprint


def load_expected_fingerprint(case):
    _, fingerprint = json.loads(REVISIONS_PATH.read_text())[case]
    return pytest.approx(fingerprint, rel=TOLERANCE)


@pytest.mark.parametrize("case", CASES)
def test_results_change_only_with_the_revision(case):
    definition, fingerprint = compute_fingerprint(case)
    records = json.loads(REVISIONS_PATH.read_text())
    if os.environ.get("RECORD_REVISIONS") and records.get(case, [""])[0] != definition:
        records[case] = [definition, [float(f"{value:.6g}") for value in fingerprint]]
        lines = [f"{json.dumps(key)}: {json.dumps(records[key])}" for key in sorted(records)]
        REVISIONS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    assert definition == records[case][0], "a new revision: run with RECORD_REVISIONS=1"
    assert fingerprint == load_expected_fingerprint(case), "raise the recipe's revision"


class Mutation(NamedTuple):
    """Replaces `function` with `wrapper`, which takes the original before its arguments."""

    function: Callable
    wrapper: Callable

    def apply(self, monkeypatch):
        """Patch every reference to the function in wudabench's modules and classes."""
        modules = [module for name, module in sys.modules.items() if name.startswith("wudabench.")]
        classes = [
            value for module in modules for value in vars(module).values() if inspect.isclass(value)
        ]
        references = [
            (owner, name)
            for owner in {*modules, *classes}
            for name, value in vars(owner).items()
            if value is self.function
        ]
        assert references

        def call_wrapper(*arguments, **keywords):
            return self.wrapper(self.function, *arguments, **keywords)

        for owner, name in references:
            monkeypatch.setattr(owner, name, call_wrapper)


def change_result(function, change):
    """Return a mutation that applies `change` to the result of `function`."""
    return Mutation(function, lambda original, *args, **kwargs: change(original(*args, **kwargs)))


def change_argument(function, parameter, change):
    """Return a mutation that applies `change` to the argument for `parameter` of `function`."""
    signature = inspect.signature(function)

    def wrapper(original, *arguments, **keywords):
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        bound.arguments[parameter] = change(bound.arguments[parameter])
        return original(*bound.args, **bound.kwargs)

    return Mutation(function, wrapper)


def replace_operator(function, owner, name, replacement):
    """Return a mutation that sets `owner`'s attribute `name` to `replacement` within `function`."""

    def wrapper(original, *arguments, **keywords):
        with mock.patch.object(owner, name, replacement):
            return original(*arguments, **keywords)

    return Mutation(function, wrapper)


def make_transition_uniform(parameters):
    uniform = np.full_like(parameters.transition, 1 / len(parameters.transition))
    return dataclasses.replace(parameters, transition=uniform)


# For each case, settings or method arguments that each change one term.
CHANGED_HYPERPARAMETERS = [
    ("dan words", "dan.weight", 0),
    ("tcl features", "tcl.entropy_weight", -0.1),
    ("tcl features", "tcl.threshold", 1e9),
    ("tcl features", "tcl.transfer_weight", -0.1),
    ("tcl features", "tcl.warm_up", 0),
    ("atda words", "penalty_weight", 0),
    ("bnet words", "penalty_weight", 0),
    ("bnet words", "tau_t", SETTINGS["tau"]),
    ("bnet words", "bnet.branch_one", "own"),
    ("cdan words", "cdan.by_entropy", False),
    ("mcc words", "mcc.temperature", 1),
    ("elr words", "elr.momentum", 0),
    ("shot words", "shot.label_weight", 0),
    ("gearnet words", "gearnet.agreement_weight", 0),
    ("swallowtail words", "swallowtail.target_weight", 0),
    ("swallowtail words", "swallowtail.relabel_source", False),
    ("swallowtail images", "swallowtail.balance", 0),
    ("swallowtail images", "swallowtail.census", False),
]

# By case and description, changes to terms that no hyperparameter isolates.
MUTATIONS = {
    "source-only words: larger loss": change_result(SingleNetwork.loss, lambda loss: 1.1 * loss),
    "dan words: narrower kernels": replace_operator(
        losses.compute_squared_mmd,
        losses,
        "MMD_BANDWIDTHS",
        [bandwidth / 2 for bandwidth in losses.MMD_BANDWIDTHS],
    ),
    "dann words: half the domain loss": change_result(
        losses.compute_domain_log_probabilities, lambda pair: [values / 2 for values in pair]
    ),
    "dann words: slower ramp": change_argument(
        dann.compute_adversarial_ramp, "progress", lambda progress: progress / 10
    ),
    "dann words: no gradient reversal": change_argument(
        losses.reverse_gradient, "scale", torch.neg
    ),
    "tcl words: no source domain loss": change_argument(
        Curriculum.compute_loss, "log_source", torch.zeros_like
    ),
    "atda words: half the class loss": change_result(losses.cross_entropy, lambda loss: loss / 2),
    "atda words: labels without agreement": Mutation(
        tri_training.assign_pseudo_labels,
        lambda original, first, second, confidence: original(first, first, confidence),
    ),
    "atda words: no pseudo-labels in the mixture": Mutation(
        tri_training.TriTraining.make_pools,
        lambda original, method: (method.data.source, original(method)[1]),
    ),
    "bnet words: wrong samples selected": change_result(
        checking.select_small_loss, lambda mask: mask.roll(1, dims=-1)
    ),
    "bnet-s words: large losses selected": change_argument(
        checking.select_small_loss, "losses", torch.neg
    ),
    "bnet-s words: target samples ranked": change_argument(
        checking.select_small_loss, "is_ranked", lambda mask: None
    ),
    "dcp-m words: large losses selected": change_argument(
        checking.select_small_loss, "losses", torch.neg
    ),
    "dcp-d words: agreements selected": change_result(
        checking.select_disagreements, torch.logical_not
    ),
    "co-atda words: one network relabels": Mutation(
        CoTeaching.forward, lambda original, method, inputs: {"mean": method.first(inputs)}
    ),
    "co-teaching words: half the loss": Mutation(
        Method.descend, lambda original, method, loss: original(method, loss / 2)
    ),
    "cdan words: unnormalised condition": change_argument(
        CDAN.apply_multilinear_map, "probabilities", torch.sqrt
    ),
    "shot words: no diversity term": change_result(shot.compute_marginal_entropy, torch.zeros_like),
    "shot words: hypothesis not frozen": replace_operator(
        shot.SHOT.training_step, torch.nn.Module, "requires_grad_", lambda module, _: module
    ),
    "gearnet words: no backward step": change_result(gearnet.is_backward_step, lambda _: False),
    "linear words: no centring": change_result(linear.compute_mean_shift, np.zeros_like),
    "swallowtail images: no label likelihood": replace_operator(
        Swallowtail.update, torch.Tensor, "log", lambda tensor: torch.zeros_like(tensor)
    ),
    "swallowtail words: labels leak into leave-one-out scores": Mutation(
        BayesianRidgeScorer.predict_leave_one_out,
        lambda original, scorer, soft_labels: original(scorer, soft_labels) + soft_labels,
    ),
    "swallowtail words: half the stacking weights": change_result(
        fit_stacking_weights, lambda fit: dataclasses.replace(fit, weights=fit.weights / 2)
    ),
    "swallowtail words: uniform transition matrix": change_result(
        fit_stacking_weights, make_transition_uniform
    ),
}


@pytest.mark.parametrize(("case", "name", "value"), CHANGED_HYPERPARAMETERS)
def test_fingerprint_detects_a_changed_hyperparameter(case, name, value):
    _, fingerprint = compute_fingerprint(case, {name: value})
    assert fingerprint != load_expected_fingerprint(case)


@pytest.mark.parametrize("description", MUTATIONS)
def test_fingerprint_detects_a_mutated_function(description, monkeypatch):
    case, _ = description.split(":")
    MUTATIONS[description].apply(monkeypatch)
    _, fingerprint = compute_fingerprint(case)
    assert fingerprint != load_expected_fingerprint(case)


def test_fingerprint_ignores_an_override_and_a_mutation_that_change_nothing(monkeypatch):
    change_result(losses.compute_squared_mmd, torch.clone).apply(monkeypatch)
    _, fingerprint = compute_fingerprint("dan words", {"dan.weight": 1.0})
    assert fingerprint == load_expected_fingerprint("dan words")
