"""Default settings for a user's data, and validation of the user's overrides.

The defaults depend on the size of the data, and need no noise rate. An override that would have
no effect is rejected, not ignored.
"""

__lazy_modules__ = [
    "numpy",
    "scipy.stats",
    "sklearn.metrics",
    "sklearn.model_selection",
    "sklearn.neighbors",
    "sklearn.preprocessing",
    "wudabench.preprocessing.features",
]

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.stats
from sklearn.metrics import cohen_kappa_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale

from wudabench.errors import UserError
from wudabench.preprocessing.features import subsample
from wudabench.recipes.methods import (
    MethodRecipe,
    ResolvedMethod,
    check_overrides,
    load_method,
    select_overrides,
)
from wudabench.recipes.settings import Settings, make_settings

if TYPE_CHECKING:
    from wudabench.preprocessing.encoder import Encoder

# The name of the default method.
AUTO = "auto"
# The settings that control how inputs are encoded, with their defaults.
ENCODING_DEFAULTS = {"image_size": 32, "word_weights": "shared"}
# The settings that apply only to benchmark tasks, each with the hint for its error message.
BENCHMARK_ONLY_SETTINGS = {
    "max_rows": "every sample is used, so pass a smaller input",
    "holdout": "use `compare`, which holds samples out and prints their accuracy",
    "backbone": "use --backbone",
    "cohort_size": "one run is trained at a time, so omit it",
}
# The settings that apply only to images without a backbone.
PIXEL_ONLY_SETTINGS = ("image_size", "augment", "kernel_size", "cpu_bf16")

# The number of epochs into which the training steps are divided.
EPOCH_COUNT = 12
# Passes over the source, before the number of steps is clipped to its bounds.
SOURCE_PASS_COUNT = 40
# The passes to which a small image source is raised. With many more, a network memorises the
# wrong labels of a few hundred images.
SMALL_IMAGE_SOURCE_PASS_COUNT = 65
# The largest number of target samples that are candidates for pseudo-labels.
MAX_CANDIDATE_COUNT = 100_000
# Significance level of the test that tint or brightness differs between classes.
COLOUR_P_VALUE = 1e-3
# The number of images on which that test is run.
COLOUR_SAMPLE_COUNT = 3000


def load_fit_recipe(method: str) -> MethodRecipe:
    """Return the recipe of `method`. `AUTO` takes its encoding and network from Swallowtail's."""
    return load_method(_get_recipe_name(method))


def _get_recipe_name(method: str) -> str:
    return "swallowtail" if method == AUTO else method


def strip_method_prefix(key: str) -> str:
    """Return the setting's name in an override `key` of the form `NAME` or `METHOD.NAME`."""
    return key.rpartition(".")[2]


def requests_network(setup: ResolvedMethod) -> bool:
    """Return whether `setup` overrides anything but the encoding settings."""
    return any(strip_method_prefix(key) not in ENCODING_DEFAULTS for key in setup.overrides)


def check_fit_choices(methods: Sequence[str], overrides: Mapping[str, Any]) -> None:
    """Validate `methods` and `overrides` as far as possible before any data is read."""
    if not methods:
        raise UserError("--methods is empty; name at least one method")
    check_overrides(map(_get_recipe_name, methods), overrides)
    for recipe in map(load_fit_recipe, methods):
        if recipe.trains_on != "noisy-source":
            raise UserError(
                f"method {recipe.name!r} needs clean labels, which only a benchmark task has; "
                "choose another method"
            )
        for name, hint in BENCHMARK_ONLY_SETTINGS.items():
            for is_pixel_input in (False, True):
                value = merge_settings(recipe, overrides, is_pixel_input).get(name)
                if value:
                    raise UserError(f"{name}={value!r} applies only to benchmark tasks: {hint}")


def get_encoding_settings(
    method: str, overrides: Mapping[str, Any], is_pixel_input: bool
) -> Settings:
    """Return the encoding settings of `method` with `overrides`.

    `is_pixel_input` is whether the inputs are images without a backbone.
    """
    merged = merge_settings(load_fit_recipe(method), overrides, is_pixel_input)
    return make_settings(
        {name: merged.get(name, default) for name, default in ENCODING_DEFAULTS.items()}
    )


def check_settings_apply(setup: ResolvedMethod, encoder: "Encoder") -> None:
    """Raise a `UserError` if an override in `setup` has no effect on the inputs of `encoder`."""
    overridden = {strip_method_prefix(key) for key, value in setup.overrides.items() if value}
    if "word_weights" in overridden and "word_weights" not in encoder.arrays:
        raise UserError(
            "'word_weights' has no effect, as the input has no text or token counts; omit it"
        )
    for name in ("backbone_lr_scale", "freeze_batch_norm"):
        if name in overridden and not setup.settings.finetune:
            raise UserError(f"{name!r} has no effect without finetune=true; omit it")
    is_pixel_input = encoder.kind == "images" and not encoder.backbone
    pixel_settings = overridden & set(PIXEL_ONLY_SETTINGS)
    if pixel_settings and not is_pixel_input:
        raise UserError(
            f"{min(pixel_settings)!r} has no effect, as it applies only to images without a "
            "backbone; omit it"
        )


def merge_settings(
    recipe: MethodRecipe, overrides: Mapping[str, Any], is_pixel_input: bool
) -> dict[str, Any]:
    """Return the settings in `recipe`, updated with the `overrides` that apply to it."""
    selected = select_overrides(recipe, overrides)
    changes = {strip_method_prefix(key): value for key, value in selected.items()}
    return recipe.get_settings(is_pixel_input) | changes


def make_default_settings(source: Any, target_count: int, class_count: int) -> dict[str, Any]:
    """Return network and training settings that suit the size of the data.

    Args:
        source: The encoded source: a matrix, or a 4-dimensional array of images.
        target_count: The number of target samples.
        class_count: The number of classes.
    """
    source_count = source.shape[0]
    width = int(np.clip(4 * class_count, 128, 1024))
    network: dict[str, Any]
    if source.ndim == 4:
        network = {
            "network": "convolutional",
            "widths": [16, 24, 32, width, width],
            "kernel_size": 3,
            "dropout": 0,
        }
        learning_rate = 0.003
        batch_size = 2 * int(np.clip(source_count // 36, 16, 48))
        small_source_steps = SMALL_IMAGE_SOURCE_PASS_COUNT * source_count // batch_size
        min_steps = int(np.clip(small_source_steps, 120, 1200))
    else:
        network = {"network": "shallow", "widths": [width], "dropout": 0.25}
        learning_rate = 0.002
        batch_size = 128 if source_count < 20_000 else 512
        min_steps = 600
    step_count = np.clip(SOURCE_PASS_COUNT * source_count // batch_size, min_steps, 6000)
    candidate_count = min(target_count, MAX_CANDIDATE_COUNT)
    return network | {
        "optimiser": "adam",
        "learning_rate": learning_rate,
        "epochs": EPOCH_COUNT,
        "iterations": int(step_count) // EPOCH_COUNT,
        "batch_size": batch_size,
        "branch_one_batch": batch_size,
        "branch_two_batch": batch_size // 2,
        "ramp_epochs": 3,
        "penalty_weight": 0.001,
        "discriminator_width": 64,
        "first_candidates": candidate_count,
        "min_candidates": candidate_count,
        "max_candidates": candidate_count,
    }


def is_colour_informative(images: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether the colour of `images` [sample, height, width, channel] predicts `labels`.

    If so, augmentation that standardises or inverts the channels would destroy the signal. Any
    significant difference in tint is enough. Brightness often only reflects shape (an 8 has more
    ink than a 1), so it counts only if it also predicts more than half as well as shape does.
    """
    images = subsample(images, COLOUR_SAMPLE_COUNT).astype(np.float32)
    labels = subsample(labels, COLOUR_SAMPLE_COUNT)
    channel_means = images.mean(axis=(1, 2))
    brightness = channel_means.mean(axis=1, keepdims=True)

    def differs_by_class(values: np.ndarray) -> bool:
        groups = (values[labels == label] for label in np.unique(labels))
        return np.ptp(values) > 1 and scipy.stats.kruskal(*groups).pvalue < COLOUR_P_VALUE

    def compute_knn_kappa(features: np.ndarray) -> float:
        folds = KFold(3, shuffle=True, random_state=0)
        predictions = cross_val_predict(KNeighborsClassifier(), features, labels, cv=folds)
        return cohen_kappa_score(predictions, labels)

    tints = channel_means - brightness
    if any(map(differs_by_class, tints.T)):
        return True
    if not differs_by_class(brightness[:, 0]):
        return False
    shapes = scale(images.mean(axis=3, dtype=float).reshape(len(images), -1), axis=1)
    return compute_knn_kappa(brightness) > compute_knn_kappa(shapes) / 2
