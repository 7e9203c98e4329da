"""The input and the result of a fit, and the saved model. docs/formats.md describes its files."""

__lazy_modules__ = [
    "safetensors.torch",
    "torch",
    "wudabench.engine.devices",
    "wudabench.preprocessing.backbones",
]

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import save as save_arrays
from safetensors.torch import save as save_tensors

from wudabench import __version__
from wudabench.engine.devices import find_devices, open_device
from wudabench.ensemble.predictor import (
    EnsemblePredictor,
    deserialize_predictor,
    reweight_probabilities,
    serialize_predictor,
)
from wudabench.errors import UserError
from wudabench.estimator.defaults import AUTO
from wudabench.io.images import IntensityRanges
from wudabench.io.parsing import AUTO_DETECT, ParseOptions
from wudabench.methods.model_spec import ModelSpec, extract_run_weights
from wudabench.preprocessing.backbones import use_feature_device
from wudabench.preprocessing.encoder import Encoder, InputType
from wudabench.preprocessing.features import compute_gradient_histograms
from wudabench.preprocessing.schema import TableSchema
from wudabench.recipes.settings import Count
from wudabench.utils.filesystem import resolve_current_file, write_files_atomically
from wudabench.utils.outputs import check_replaceable

if TYPE_CHECKING:
    from wudabench.methods.inference import TrainedNetwork

# The model format that this release writes. It reads every earlier one too.
FORMAT_VERSION = 7
# The file that holds a `ModelMetadata`.
METADATA_FILE = "model.json"
# The file that holds the arrays of the encoder, the ensemble and the network.
TENSOR_FILE = "model.safetensors"
# The prefixes of those three components' names in `TENSOR_FILE`. They are part of the format.
ENCODER_PREFIX = "encoder."
ENSEMBLE_PREFIX = "panel."
NETWORK_PREFIX = "network."
# The number of images that a fine-tuned model decodes at a time.
DECODING_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class EncodedData:
    """Both domains as model inputs, with the `encoder` that produced them.

    `source` and `target` are dense or sparse [sample, feature] matrices, or arrays of images.
    `labels` [source sample] holds the given labels as indices into `classes`.
    `finetune_settings` are the defaults for fine-tuning a backbone, if one is fine-tuned.
    """

    encoder: Encoder
    classes: np.ndarray
    source: Any
    labels: np.ndarray
    target: Any
    finetune_settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class FittedModel:
    """An `encoder`, followed by a `network`, an `ensemble`, or the average of both.

    `classes` has the label of each output, and `spec` describes how to rebuild the network.
    `class_weights` [class] multiply the probabilities, to match a given target prior.
    """

    classes: np.ndarray
    encoder: Encoder
    spec: ModelSpec
    network: "TrainedNetwork | None"
    ensemble: EnsemblePredictor | None = None
    class_weights: np.ndarray | None = None

    def predict_proba(
        self, inputs: Any, parse_options: ParseOptions = AUTO_DETECT, device: str = "auto"
    ) -> np.ndarray:
        """Return [sample, class] probabilities for raw `inputs`, parsed with `parse_options`.

        A frozen backbone or a fine-tuned network runs on `device`. Other models are small, and
        stay on the CPU.
        """
        if self.network and self.network.settings.finetune:
            self.network.module.to(_open_first_device(device))
            return np.concatenate(
                list(map(self.predict_proba_encoded, self._decode_chunks(inputs)))
            )
        with use_encoder_device(device, self.encoder):
            return self.predict_proba_encoded(self.encoder.transform(inputs, parse_options))

    def _decode_chunks(self, images: Any) -> Iterator[np.ndarray]:
        self.encoder.check_input_type(images)
        for start in range(0, len(images), DECODING_CHUNK_SIZE):
            yield self.encoder.transform(images[start : start + DECODING_CHUNK_SIZE])

    def predict_proba_encoded(self, inputs: Any) -> np.ndarray:
        """Return [sample, class] probabilities for `inputs` that are already encoded."""
        probabilities = []
        if self.network:
            probabilities.append(self.network.probabilities(inputs))
        if self.ensemble:
            features = compute_gradient_histograms(inputs) if inputs.ndim == 4 else inputs
            probabilities.append(self.ensemble.probabilities(features))
        average = average_probabilities(*probabilities)
        if self.class_weights is None:
            return average
        return reweight_probabilities(average, self.class_weights)

    def save(self, directory: Path) -> None:
        """Write the model's files to `directory` atomically."""
        files = self.serialize()
        check_replaceable(directory / name for name in files)
        write_files_atomically(directory, files)

    def serialize(self) -> dict[str, bytes]:
        """Return the content of the model's files, by file name."""
        encoder = self.encoder
        arrays = {ENCODER_PREFIX + name: array.copy() for name, array in encoder.arrays.items()}
        ensemble_terms = None
        if self.ensemble:
            ensemble_terms, ensemble_arrays = serialize_predictor(self.ensemble)
            for name, array in ensemble_arrays.items():
                arrays[ENSEMBLE_PREFIX + name] = np.array(array, order="C")
        if self.class_weights is not None:
            arrays["class_weights"] = np.array(self.class_weights, order="C")
        metadata = ModelMetadata(
            **{name: getattr(self.spec, name) for name in ModelSpec.__struct_fields__},
            classes=self.classes.tolist(),
            input_type=encoder.kind,
            columns=encoder.columns,
            width=encoder.width,
            backbone=encoder.backbone,
            backbone_hash=encoder.backbone_hash,
            word_weights=encoder.word_weights,
            ranges=encoder.ranges,
            ensemble_terms=ensemble_terms,
        )
        return {
            METADATA_FILE: msgspec.json.format(msgspec.json.encode(metadata)),
            TENSOR_FILE: _serialize_tensors(self.network, arrays),
        }


@dataclass(frozen=True)
class FitResult:
    """A fitted model, with the by-products of the fit that are not saved with it.

    Attributes:
        model: The model, adapted to the target.
        method_label: The method's name in report.html.
        reasons: The automatic choices of the fit, each with its reason.
        predict_source_proba: Maps encoded source-domain inputs to [sample, class] probabilities.
        compute_source_posteriors: Returns the [source sample, class] posterior of the true class,
            given the sample and its label.
        assumes_source_prior: Whether a network was trained for the source's class prior.
    """

    model: FittedModel
    method_label: str
    reasons: list[str]
    predict_source_proba: Callable[[Any], np.ndarray]
    compute_source_posteriors: Callable[[], np.ndarray]
    assumes_source_prior: bool = False


def average_probabilities(*probabilities: np.ndarray) -> np.ndarray:
    """Return the unweighted mean of several [sample, class] arrays."""
    return np.mean(probabilities, axis=0)


def use_encoder_device(device_name: str, encoder: Encoder) -> AbstractContextManager[None]:
    """Return a context in which the backbone of `encoder` runs on the device `device_name`.

    Without a backbone, no device is probed.
    """
    if not encoder.backbone:
        return nullcontext()
    return use_feature_device(_open_first_device(device_name))


def _open_first_device(device_name: str) -> "torch.device":
    device = find_devices(device_name)[0]
    open_device(device)
    return device


def _serialize_tensors(network: "TrainedNetwork | None", arrays: dict[str, np.ndarray]) -> bytes:
    """Return the content of `TENSOR_FILE`. Without a `network`, torch is not imported."""
    if not network:
        return save_arrays(arrays)
    weights = extract_run_weights(network.module, 0, 1)
    tensors = {NETWORK_PREFIX + name: tensor for name, tensor in weights.items()}
    tensors |= {name: torch.from_numpy(array) for name, array in arrays.items()}
    tensors["channel_means"] = network.channel_means.cpu().contiguous()
    return save_tensors(tensors)


class ModelMetadata(ModelSpec, kw_only=True):
    """The content of model.json: a `ModelSpec`, the classes, and the fields of the `Encoder`."""

    format: int = FORMAT_VERSION
    wudabench: str = __version__
    classes: Annotated[list[str | int | float | bool], msgspec.Meta(min_length=2)]
    input_type: InputType = msgspec.field(name="kind")
    columns: TableSchema | None
    width: Count | None
    backbone: str | None
    backbone_hash: str | None = None
    word_weights: Literal["tfidf", "shared"]
    ranges: IntensityRanges
    # For each linear term of the ensemble, the stored names of its feature maps.
    ensemble_terms: list[list[str]] | None = msgspec.field(default=None, name="votes")

    @property
    def has_network(self) -> bool:
        return self.method != AUTO or self.ensemble_terms is None

    def __post_init__(self) -> None:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError(f"`classes` has duplicates: {self.classes}")
        if (self.input_type == "a table") != (self.columns is not None):
            raise ValueError(
                f"`columns` must be set if and only if `kind` is 'a table', got {self.input_type!r}"
            )
        if not all(low < high for low, high in (self.ranges or {}).values()):
            raise ValueError(f"each of `ranges` requires low < high, got {self.ranges}")


class _FormatHeader(msgspec.Struct):
    format: Count


class _TableSchemaV1(msgspec.Struct):
    numbers: list[str]
    categories: dict[str, list[str]]
    texts: list[str]
    vocabulary: list[str]
    ids: list[str]


def decode_metadata(content: bytes, origin: object) -> ModelMetadata:
    """Decode the `content` of a model.json of any supported format. Errors name `origin`."""
    version = msgspec.json.decode(content, type=_FormatHeader).format
    if version > FORMAT_VERSION:
        raise UserError(
            f"{origin} has format {version}, and this release reads up to format "
            f"{FORMAT_VERSION}; upgrade wudabench"
        )
    fields = msgspec.json.decode(content)
    if version == 1:
        fields = _convert_format_1(fields)
    return msgspec.convert(fields, ModelMetadata)


def _convert_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` in the current format. Cells and images are still parsed as in training."""
    old = msgspec.convert(fields.get("columns"), _TableSchemaV1 | None)
    schema = None
    if old:
        columns: list[dict[str, Any]] = [{"kind": "number1", "name": name} for name in old.numbers]
        for name, levels in old.categories.items():
            columns.append({"kind": "category1", "name": name, "levels": levels})
        columns += [{"kind": "text", "name": name} for name in old.texts]
        columns += [{"kind": "identifier", "name": name} for name in old.ids]
        schema = {"kinds": columns, "vocabulary": old.vocabulary, "spaced_words": True}
    return fields | {"columns": schema, "ranges": None}


def load_model(directory: Path, recipe: str | None = None, trunk: str | None = None) -> FittedModel:
    """Load the model in `directory`.

    A model stores no code, so one that was fitted with a custom method or trunk needs the same
    `recipe` path or `trunk` class path again.
    """
    try:
        content = resolve_current_file(directory / METADATA_FILE).read_bytes()
        metadata = decode_metadata(content, directory)
        framework = "pt" if metadata.has_network else "np"
        with safe_open(resolve_current_file(directory / TENSOR_FILE), framework) as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return _build_model(metadata, tensors, recipe, trunk)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UserError(
            f"{directory} is not a model: it needs {METADATA_FILE} and {TENSOR_FILE}"
        ) from error
    except (UserError, OSError):
        raise
    except Exception as error:  # An edited file can make any part inconsistent with any other.
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"the model in {directory} is corrupt: {cause}") from error


def _build_model(
    metadata: ModelMetadata, tensors: dict[str, Any], recipe: str | None, trunk: str | None
) -> FittedModel:
    class_count = len(metadata.classes)
    if recipe == AUTO:
        recipe = None

    network = None
    if metadata.has_network:
        weights = {name.removeprefix(NETWORK_PREFIX): tensor for name, tensor in tensors.items()}
        setup = metadata.setup(recipe, trunk)
        network = metadata.predictor(setup, class_count, weights, tensors["channel_means"])
    elif recipe or trunk:
        raise UserError(
            f"the model is a stacked ensemble, which was not fitted with {recipe or trunk}; "
            "omit the method and the trunk"
        )

    ensemble = None
    if metadata.ensemble_terms is not None:
        ensemble_arrays = _select_arrays(tensors, ENSEMBLE_PREFIX)
        ensemble = deserialize_predictor(metadata.ensemble_terms, ensemble_arrays)
        if ensemble.bias.shape != (class_count,):
            raise ValueError(
                f"`classes` has {class_count} entries, but the ensemble's bias has shape "
                f"{ensemble.bias.shape}"
            )

    encoder = Encoder(
        kind=metadata.input_type,
        columns=metadata.columns,
        width=metadata.width,
        image_size=network.settings.decoded_image_size if network else Encoder.image_size,
        backbone=metadata.backbone,
        backbone_hash=metadata.backbone_hash,
        word_weights=metadata.word_weights,
        arrays=_select_arrays(tensors, ENCODER_PREFIX),
        ranges=metadata.ranges,
    )
    class_weights = _read_class_weights(tensors, class_count)
    classes = np.array(metadata.classes)
    model = FittedModel(classes, encoder, metadata, network, ensemble, class_weights)
    # A trial prediction detects inconsistent parts now, while the error can name the model.
    blank_input = encoder.make_blank_input()
    if blank_input is not None:
        model.predict_proba(blank_input, device="cpu")
    return model


def _read_class_weights(tensors: dict[str, Any], class_count: int) -> np.ndarray | None:
    if "class_weights" not in tensors:
        return None
    weights = np.asarray(tensors["class_weights"])
    is_valid = weights.shape == (class_count,) and np.isfinite(weights).all()
    if not is_valid or weights.min() < 0 or not weights.any():
        raise ValueError(
            f"`class_weights` must be {class_count} non-negative numbers, got {weights}"
        )
    return weights


def _select_arrays(tensors: dict[str, Any], prefix: str) -> dict[str, np.ndarray]:
    return {
        name.removeprefix(prefix): np.asarray(tensor)
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
