"""Encoding a user's source and target, and fitting one method on them."""

__lazy_modules__ = ["wudabench.engine.devices", "wudabench.estimator.network_fit"]

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import issparse

from wudabench.engine.devices import find_devices
from wudabench.errors import UserError
from wudabench.estimator.ambiguities import resolve_units
from wudabench.estimator.defaults import (
    AUTO,
    check_settings_apply,
    get_encoding_settings,
    is_colour_informative,
    load_fit_recipe,
    make_default_settings,
    merge_settings,
    requests_network,
)
from wudabench.estimator.ensemble_fit import add_histogram_ensemble, fit_ensemble_model
from wudabench.estimator.finetuning import make_finetune_settings
from wudabench.estimator.model import EncodedData, FitResult, use_encoder_device
from wudabench.estimator.network_fit import fit_network
from wudabench.estimator.target_prior import apply_target_prior, describe_assumed_prior
from wudabench.estimator.text import SupervisedTextEncoder
from wudabench.io.parsing import AUTO_DETECT, ParseOptions, check_size_limit
from wudabench.preprocessing.encoder import Encoder, get_input_type
from wudabench.recipes.methods import ResolvedMethod, resolve_method
from wudabench.recipes.settings import make_settings

# The smallest number of samples that each domain must have.
MIN_DOMAIN_SIZE = 10


def encode_data(
    source: Any,
    labels: np.ndarray,
    target: Any,
    method_name: str,
    overrides: Mapping[str, Any],
    backbone: str | None = None,
    id_columns: Sequence[str] = (),
    ignored_columns: Sequence[str] = (),
    parse_options: ParseOptions = AUTO_DETECT,
    device: str = "auto",
    scale: Mapping[str, float] | None = None,
) -> EncodedData:
    """Fit an `Encoder` on both domains, and return it with the encoded data.

    Args:
        source: Raw source inputs: a table, a matrix or images.
        labels: [source sample], the given class labels.
        target: Raw target inputs, of the same type as `source`.
        method_name: The method whose recipe gives the encoding settings.
        overrides: The user's settings, which take precedence over the recipe's.
        backbone: A pretrained model's name or directory.
        id_columns: Columns that are copied to the outputs and are not features.
        ignored_columns: Columns to drop.
        parse_options: The decimal mark and date order, where the user gave them.
        device: The name of the backbone's device.
        scale: By column, the factor that converts the source's unit to the target's.
    """
    target_count = target.shape[0] if issparse(target) else len(target)
    _check_sizes(np.unique(labels), len(labels), target_count)
    if backbone and Path(backbone).is_dir():
        backbone = str(Path(backbone).resolve())
    is_pixel_input = get_input_type(source) == "images" and not backbone
    settings = get_encoding_settings(method_name, overrides, is_pixel_input)
    user_settings = merge_settings(load_fit_recipe(method_name), overrides, is_pixel_input=False)
    finetune_settings = make_finetune_settings(user_settings, backbone, len(labels))
    if finetune_settings:  # The backbone is the network's trunk, so the encoder gives pixels.
        settings = make_settings(finetune_settings)
        backbone = None

    def encode_domains(
        source: Any, labels: np.ndarray, target: Any, scale: Mapping[str, float]
    ) -> EncodedData:
        classes, class_indices = np.unique(labels, return_inverse=True)
        encoder = Encoder(
            get_input_type(source),
            image_size=settings.decoded_image_size,
            finetune=settings.finetune,
            backbone=backbone,
            word_weights=settings.word_weights or "shared",
        )
        text_strategy = SupervisedTextEncoder(class_indices, len(classes))
        with use_encoder_device(device, encoder):
            encoded_source, encoded_target = encoder.fit_transform(
                source, target, id_columns, ignored_columns, parse_options, text_strategy, scale
            )
        return EncodedData(
            encoder, classes, encoded_source, class_indices, encoded_target, finetune_settings
        )

    encoded = encode_domains(source, labels, target, scale or {})
    return resolve_units(encoded, source, target, scale or {}, encode_domains)


def _check_sizes(classes: np.ndarray, source_count: int, target_count: int) -> None:
    if len(classes) < 2:
        found = f"only one class, {str(classes[0])!r}" if len(classes) else "no labels"
        raise UserError(f"the source has {found}; at least two classes are needed")
    check_size_limit("the source", "classes", len(classes))
    for domain, count in (("labelled source", source_count), ("target", target_count)):
        if count < MIN_DOMAIN_SIZE:
            raise UserError(
                f"there are {count} {domain} samples; at least {MIN_DOMAIN_SIZE} are needed"
            )
    check_size_limit("the data", "rows × classes", (source_count + target_count) * len(classes))


def fit_model(
    encoded: EncodedData,
    method_name: str,
    overrides: Mapping[str, Any],
    seed: int = 0,
    device_name: str = "auto",
    on_progress: Callable[[float], None] = lambda fraction_done: None,
    strict_overrides: bool = True,
    target_prior: np.ndarray | None = None,
) -> FitResult:
    """Fit one method: the ensemble, a network, or for `AUTO` on images possibly both.

    Args:
        encoded: The result of `encode_data`.
        method_name: A method's name or recipe path, or `AUTO`.
        overrides: The user's settings and method arguments.
        seed: The seed of the fit.
        device_name: The device on which a network is trained.
        on_progress: Called with the fraction of a network's training that is done.
        strict_overrides: Whether every override is meant for this method. If so, an unused
            argument is an error, and a network setting makes `AUTO` train a network.
        target_prior: The target's class prior [class], if it is known.
    """
    is_auto = method_name == AUTO
    has_images = encoded.source.ndim == 4
    setup = make_method_setup(encoded, method_name, overrides)
    needs_network = not is_auto or has_images or (strict_overrides and requests_network(setup))
    if not needs_network:
        if device_name not in ("auto", "cpu"):
            find_devices(device_name)  # The ensemble uses no device, but a missing one is an error.
        result = fit_ensemble_model(encoded, seed, target_prior)
    else:
        result = fit_network(encoded, setup, seed, device_name, on_progress, strict_overrides)
    if is_auto and has_images and not setup.settings.finetune:
        result = add_histogram_ensemble(result, encoded, seed)
    if target_prior is not None:
        return apply_target_prior(result, encoded.target, target_prior)
    if result.assumes_source_prior:
        label_frequencies = np.bincount(encoded.labels) / len(encoded.labels)
        result.reasons.append(describe_assumed_prior(encoded.classes, label_frequencies))
    return result


def make_method_setup(
    encoded: EncodedData, method_name: str, overrides: Mapping[str, Any]
) -> ResolvedMethod:
    """Resolve `method_name` with the default settings for `encoded` and the user's `overrides`."""
    recipe = load_fit_recipe(method_name)
    source = encoded.source
    defaults = make_default_settings(source, encoded.target.shape[0], len(encoded.classes))
    defaults["image_size"] = encoded.encoder.image_size
    setup = resolve_method(recipe, defaults | encoded.finetune_settings, overrides)
    check_settings_apply(setup, encoded.encoder)
    augments_images = source.ndim == 4 and setup.settings.augment and not setup.settings.finetune
    if augments_images and is_colour_informative(source, encoded.labels):
        return resolve_method(recipe, defaults, {"augment": ["jitter"], **overrides})
    return setup
