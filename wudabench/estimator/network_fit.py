"""Training one method's network on a user's encoded data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from wudabench.data.datamodule import WudaDataModule
from wudabench.data.feature_store import FeatureStore, compute_channel_means
from wudabench.engine.cohort_training import train_first_stage
from wudabench.engine.devices import find_devices
from wudabench.engine.scoring import find_finite_runs
from wudabench.engine.trainer import ProgressTimer, fit_method
from wudabench.ensemble.stacking import fit_stacking_weights
from wudabench.errors import UserError
from wudabench.estimator.defaults import strip_method_prefix
from wudabench.estimator.ensemble_fit import fit_encoded_ensemble
from wudabench.estimator.model import EncodedData, FitResult, FittedModel
from wudabench.methods.adapters import MethodAdapter
from wudabench.methods.building import build_adapter
from wudabench.methods.inference import TrainedNetwork
from wudabench.methods.model_spec import extract_run_weights, make_model_spec
from wudabench.methods.swallowtail import Swallowtail
from wudabench.recipes.methods import ResolvedMethod
from wudabench.recipes.settings import PARAM_TYPES, MethodParams

# The mean absolute difference in probability that rounding on a GPU and a CPU can explain.
PROBABILITY_TOLERANCE = 0.01
# The number of target samples on which a rebuilt custom network is compared with the trained one.
REBUILD_CHECK_SAMPLE_COUNT = 100


def fit_network(
    encoded: EncodedData,
    setup: ResolvedMethod,
    seed: int,
    device_name: str,
    on_progress: Callable[[float], None],
    strict_overrides: bool,
) -> FitResult:
    """Train the method `setup` on `encoded`. The other parameters are those of `fit_model`."""
    device = find_devices(device_name)[0]
    source, target = encoded.source, encoded.target
    if target is source:
        # The store would otherwise give both domains the same indices.
        target = target.copy()
    store = FeatureStore([source, target])
    # The leading axis of these tensors is the run: this is a cohort of one.
    channel_means = compute_channel_means(source, target)[None]
    given_labels = torch.from_numpy(encoded.labels)[None]
    data = WudaDataModule(
        store,
        store.get_indices(source)[None],
        given_labels,
        store.get_indices(target)[None],
        channel_means,
        len(encoded.classes),
        [f"own/{seed}"],
        setup.settings,
    )
    if strict_overrides:
        _check_arguments_apply(setup, data)

    if setup.first_stage:
        first_stage = train_first_stage(setup.first_stage, data, device, on_progress)
        data.relabel_source(first_stage.labels.long())
    adapter = build_adapter(setup, data)
    fit_method(adapter, data, device, [ProgressTimer(device, on_progress)])
    if not find_finite_runs(adapter).all():
        raise UserError(
            f"{setup.method.name} diverged with learning_rate={setup.settings.learning_rate}; "
            "try a lower one"
        )
    data.relabel_source(given_labels)

    spec = make_model_spec(setup, data)
    weights = extract_run_weights(adapter.lightning_module, 0, 1)
    network = spec.network(setup, data.classes, weights, channel_means)
    if setup.settings.finetune:
        network.module.to(device)
    if setup.user_class_identities:
        _check_rebuilt_network(network, adapter, target[:REBUILD_CHECK_SAMPLE_COUNT])
    return FitResult(
        FittedModel(encoded.classes, encoded.encoder, spec, network),
        setup.method.label,
        [],
        partial(_predict_source_proba, adapter),
        partial(_compute_source_posteriors, adapter, encoded, seed),
        # Of the built-in methods, only Swallowtail estimates the class prior.
        adapter.assumes_source_prior
        if isinstance(adapter, Swallowtail)
        else not setup.has_user_code,
    )


def _predict_source_proba(adapter: MethodAdapter, inputs: Any) -> np.ndarray:
    """Return [sample, class] probabilities under the source's batch-norm statistics."""
    with adapter.preserve_buffers():
        adapter.update_bn_statistics(adapter.data.source)
        return adapter.to_trained_network().probabilities(inputs)


def _compute_source_posteriors(
    adapter: MethodAdapter, encoded: EncodedData, seed: int
) -> np.ndarray:
    """Return the [source sample, class] posterior of the true class."""
    if isinstance(adapter, Swallowtail) and adapter.has_ensemble_teacher:
        return adapter.ensemble_soft_labels[0, adapter.data.source.rows[0]].cpu().numpy()
    if encoded.source.ndim != 4:
        # A network memorises feature vectors with their wrong labels, so the ensemble is used.
        return fit_encoded_ensemble(encoded, seed).compute_source_posteriors()
    # The network's log-probabilities are stacked as the scores of a single base estimator.
    scores = np.log(_predict_source_proba(adapter, encoded.source) + 1e-4)[None]
    parameters = fit_stacking_weights(scores, encoded.labels)
    parameters = fit_stacking_weights(scores, encoded.labels, parameters.transition)
    return parameters.compute_posteriors(parameters.logits(scores), encoded.labels)


def _check_arguments_apply(setup: ResolvedMethod, data: WudaDataModule) -> None:
    """Raise a `UserError` if `setup` overrides an argument that its method does not take.

    A built-in method stores its arguments in `MethodParams` attributes. A custom method may read
    any argument, so it is not checked.
    """
    overridden = {strip_method_prefix(key) for key in setup.overrides} & PARAM_TYPES.keys()
    if not overridden or not all(stage.code.is_built_in for stage in setup.stages):
        return
    accepted: set[str] = set()
    for stage in setup.stages:
        for attribute in vars(build_adapter(stage, data)).values():
            if isinstance(attribute, MethodParams):
                accepted.update(attribute.__struct_fields__)
    unused = overridden - accepted
    if unused:
        raise UserError(
            f"{min(unused)!r} has no effect, as {setup.method.name} does not take it; omit it"
        )


def _check_rebuilt_network(rebuilt: TrainedNetwork, adapter: MethodAdapter, inputs: Any) -> None:
    """Raise a `UserError` if `rebuilt` and the trained `adapter` disagree on `inputs`."""
    actual = rebuilt.probabilities(inputs)
    expected = adapter.to_trained_network().probabilities(inputs)
    if np.abs(actual - expected).mean() > PROBABILITY_TOLERANCE:
        raise UserError(
            f"{type(rebuilt.module).__name__} predicts differently once it is saved: `forward` may "
            "use only parameters and buffers that `__init__` creates"
        )
