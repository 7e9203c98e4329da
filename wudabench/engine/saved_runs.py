"""Saving and loading what `--keep` stores of a run: weights, predictions and features."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
from torch import Tensor

from wudabench.data.cohorts import GroundTruth
from wudabench.data.pools import UNLABELLED
from wudabench.engine.diagnostics import DISTANCE_SAMPLE_COUNT, RunDescription, RunDiagnostics
from wudabench.engine.features import extract_features, find_output_layer
from wudabench.errors import UserError, make_unknown_name_error
from wudabench.methods.adapters import MethodAdapter
from wudabench.methods.inference import TrainedNetwork
from wudabench.methods.model_spec import ModelSpec, extract_run_weights, make_model_spec
from wudabench.recipes.methods import ResolvedMethod
from wudabench.results import LEADING_COLUMNS
from wudabench.store import ResultStore, read_current_results
from wudabench.utils.filesystem import write_atomically

# The version of the file format. Files with a higher one are rejected.
FORMAT_VERSION = 1
# The header key of the `ModelSpec`.
SPEC_KEY = "blueprint"
# The header key of the `RunDescription`.
DESCRIPTION_KEY = "description"
# The prefix of the names of the network's tensors.
WEIGHT_PREFIX = "network."
# What reading a corrupt file raises.
CORRUPTION_ERRORS = (safetensors.SafetensorError, msgspec.DecodeError, KeyError)


@dataclass(frozen=True)
class RunRecord:
    """What is saved of one run that its trained method does not hold, and the file's `path`."""

    path: Path
    class_names: tuple[str, ...]
    # [sample, class], from which the final accuracy was computed.
    probabilities: Tensor
    # [source sample], before any first stage replaced them.
    noisy_labels: Tensor
    curves: dict[str, list[float | None]]


@dataclass(frozen=True)
class SavedRun(RunDiagnostics):
    """A run that was trained with `--keep` or by `wudabench analyze`."""

    weights: dict[str, Tensor] = field(repr=False)
    spec: ModelSpec = field(repr=False)
    channel_means: Tensor = field(repr=False)

    def network(self, method: str | type | None = None, trunk: str | None = None) -> TrainedNetwork:
        """Rebuild the trained network.

        Loading a file never imports user code. Custom code must be passed again.

        Args:
            method: For a custom method, its recipe or its class.
            trunk: For a custom trunk, its class path.
        """
        setup = self.spec.setup(method, trunk)
        class_count = self.probabilities.shape[1]
        return self.spec.network(setup, class_count, self.weights, self.channel_means)


def save_runs(
    method: MethodAdapter,
    setup: ResolvedMethod,
    ground_truth: GroundTruth,
    records: Sequence[RunRecord],
) -> None:
    """Write each run of the trained `method` to the file that its entry of `records` names."""
    source = method.data.source
    source_indices = method.sample_indices(source, DISTANCE_SAMPLE_COUNT, "features")
    layer_name = find_output_layer(method)
    source_features = extract_features(method, source_indices, layer_name)
    features = extract_features(method, ground_truth.test_indices, layer_name)
    spec_json = msgspec.json.encode(make_model_spec(setup, method.data)).decode()
    for index, record in enumerate(records):
        weights = extract_run_weights(method.lightning_module, index, len(records))
        tensors = {WEIGHT_PREFIX + name: value for name, value in weights.items()}
        is_labelled = ground_truth.test_labels[index] != UNLABELLED
        tensors |= {
            "probabilities": record.probabilities[is_labelled],
            "channel_means": method.data.channel_means[index : index + 1].cpu(),
            "labels": ground_truth.test_labels[index, is_labelled],
            "features": features[index, is_labelled],
            "source_labels": ground_truth.source_labels[index].clone(),
            "noisy_labels": record.noisy_labels.clone(),
            "source_features": source_features[index].contiguous(),
            "source_indices": source_indices[index] - source.rows[index, 0],
        }
        description = RunDescription(record.class_names, layer_name, record.curves)
        header = {
            "format": str(FORMAT_VERSION),
            SPEC_KEY: spec_json,
            DESCRIPTION_KEY: msgspec.json.encode(description).decode(),
        }
        write_atomically(record.path, safetensors.torch.save(tensors, header))


def has_diagnostics(path: Path) -> bool:
    """Return whether `path` is a readable saved run that has labels and features."""
    try:
        return DESCRIPTION_KEY in _read_header(path)
    except (FileNotFoundError, *CORRUPTION_ERRORS):
        return False


def _read_header(path: Path) -> dict[str, str]:
    with safetensors.safe_open(path, "pt") as file:
        header = file.metadata() or {}
    if int(header["format"]) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {header['format']}, but this version reads formats up to "
            f"{FORMAT_VERSION}; upgrade wudabench"
        )
    return header


def load_saved_run(path: Path) -> SavedRun:
    """Load the file `path`. Raises `UserError` if it is missing, corrupt or of a newer format."""
    try:
        header = _read_header(path)
        spec = msgspec.json.decode(header[SPEC_KEY], type=ModelSpec)
        description = msgspec.json.decode(
            header.get(DESCRIPTION_KEY, "null"), type=RunDescription | None
        )
        tensors = safetensors.torch.load_file(path)
        probabilities = tensors.pop("probabilities")
        channel_means = tensors.pop("channel_means")
    except FileNotFoundError as error:
        raise UserError(f"{path} does not exist; train that run with --keep") from error
    except CORRUPTION_ERRORS as error:
        raise UserError(
            f"{path} is corrupt ({error}); delete it, and run with --keep again"
        ) from error
    weights = {}
    arrays = {}
    for name, tensor in tensors.items():
        if name.startswith(WEIGHT_PREFIX):
            weights[name.removeprefix(WEIGHT_PREFIX)] = tensor
        else:
            arrays[name] = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    return SavedRun(probabilities.numpy(), arrays, description, weights, spec, channel_means)


def load_run(
    store: str | Path = "results/store", key: str | None = None, **fields: Any
) -> SavedRun:
    """Load a run that was trained with `--keep` or by `wudabench analyze`.

    It has the weights, the target predictions, the class names, the true labels and the features.

    Args:
        store: The directory of the result store.
        key: The result's key.
        fields: Without `key`, values of `task`, `noise`, `method`, `seed` and so on that match
            exactly one current saved run.
    """
    result_store = ResultStore(Path(store))
    if key:
        return load_saved_run(result_store.get_weights_path(key))
    for name in fields.keys() - LEADING_COLUMNS:
        raise make_unknown_name_error("field", name, LEADING_COLUMNS)
    results = (
        read_current_results(result_store.directory) if result_store.directory.is_dir() else []
    )
    matches = [
        result
        for result in results
        if all(getattr(result, name) == value for name, value in fields.items())
    ]
    keys = [result.key for result in matches if result_store.get_weights_path(result.key).exists()]
    if len(keys) != 1:
        advice = "pass more fields, or `key`" if keys else "train it with --keep"
        raise UserError(f"{store} has {len(keys)} saved runs that match {fields}; {advice}")
    return load_saved_run(result_store.get_weights_path(keys[0]))
