"""A trained method's features: the inputs of the layer that computes its reported logits.

Forward hooks find that layer, so a method needs no code for this.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from wudabench.methods.adapters import MethodAdapter
from wudabench.methods.inference import PREDICTION_CHUNK_SIZE, has_run_axis
from wudabench.networks.layers import Linear

# The type in which features are stored. It has the range of float32 and half its size.
FEATURE_DTYPE = torch.bfloat16
# The lower bound of a probability whose logarithm serves as a feature.
MIN_PROBABILITY = 1e-30
# The linear layers of plain modules and of batched methods.
LINEAR_TYPES = (nn.Linear, Linear)

# By layer name, in call order: the layer's latest input and output, both [run, sample, …].
type LayerCalls = dict[str, tuple[Tensor, Tensor]]


def find_output_layer(method: MethodAdapter) -> str | None:
    """Return the name of the layer that computes the reported logits of `method`.

    If those combine several layers' outputs, it is the first layer with one output per class. It is
    None if there is no such layer, or if that layer reads a sparse input, such as a bag of words.
    """
    indices = method.data.target.rows[:, :1].repeat(1, PREDICTION_CHUNK_SIZE)
    layers = dict(method.lightning_module.named_modules())
    names = [name for name, layer in layers.items() if name and _may_classify(layer)]
    with _record_calls(method, names) as calls:
        probabilities = method.predict(indices).cpu()
    candidates = []
    exact_matches = []
    for name, (inputs, outputs) in calls.items():
        # A normalisation of the logits has parameters too, but it keeps their shape.
        is_projection = isinstance(layers[name], LINEAR_TYPES) or inputs.shape != outputs.shape
        is_per_sample = inputs.ndim > 2 and inputs.shape[:2] == indices.shape
        if outputs.shape == probabilities.shape and is_projection and is_per_sample:
            candidates.append(name)
            if outputs.float().softmax(dim=-1).cpu().allclose(probabilities, equal_nan=True):
                exact_matches.append(name)
    if not candidates:
        return None
    name = exact_matches[-1] if exact_matches else candidates[0]
    samples = method.data.inputs(indices.to(method.lightning_module.device))
    has_input_shape = calls[name][0].shape[2:] == method.data.feature_store.input_shape
    return None if has_input_shape and not isinstance(samples, Tensor) else name


def extract_features(method: MethodAdapter, indices: Tensor, layer_name: str | None) -> Tensor:
    """Return the inputs [run, sample, feature] of the layer `layer_name` for `indices`, on the CPU.

    If `layer_name` is None, return the log-probabilities of `method`.
    """
    if layer_name is None:
        return method.predict(indices).cpu().clamp(min=MIN_PROBABILITY).log().to(FEATURE_DTYPE)
    chunks = []
    with _record_calls(method, [layer_name]) as calls:
        for chunk in indices.split(PREDICTION_CHUNK_SIZE, dim=1):
            method.probabilities(chunk)
            inputs, _ = calls[layer_name]
            chunks.append(inputs[:, : chunk.shape[1]].flatten(2).cpu().to(FEATURE_DTYPE))
    return torch.cat(chunks, dim=1)


def _may_classify(layer: nn.Module) -> bool:
    """Return whether `layer` accepts hooks, and is linear or else a leaf that has parameters."""
    if isinstance(layer, LINEAR_TYPES):
        return True
    is_leaf = not list(layer.children())
    return is_leaf and bool(list(layer.parameters())) and not isinstance(layer, ScriptModule)


@contextmanager
def _record_calls(method: MethodAdapter, layer_names: Iterable[str]) -> Iterator[LayerCalls]:
    """Record the calls of the layers `layer_names` that output one value per class, until exit."""
    module = method.lightning_module
    calls: LayerCalls = {}

    def record_call(name: str, layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if not (arguments and isinstance(arguments[0], Tensor) and isinstance(output, Tensor)):
            return
        inputs = arguments[0]
        if not has_run_axis(module):
            inputs, output = inputs[None], output[None]
        # Holding every layer's activations would exhaust the memory of a large network.
        if output.shape[2:] == (method.data.classes,):
            calls[name] = inputs, output

    with ExitStack() as hooks:
        for name in layer_names:
            layer = module.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(record_call, name)))
        yield calls
