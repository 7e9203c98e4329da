"""The settings that all methods share on a task family, and the search spaces of `tune`.

docs/protocol.md gives the settings' values.
"""

import math
import random
import re
import reprlib
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta, Struct

from wudabench.errors import UserError, make_unknown_name_error

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
BatchSize = Annotated[int, Meta(ge=2, le=65_536)]
UnitFraction = Annotated[float, Meta(ge=0, lt=1)]
Weight = Annotated[float, Meta(ge=0)]

# Co-teaching trains for `epochs // CO_TEACHING_EPOCH_DIVISOR` epochs.
CO_TEACHING_EPOCH_DIVISOR = 3
# The default of `image_size` with `finetune`.
FINETUNE_IMAGE_SIZE = 224
# With `finetune` and `crop`, the side of the centre crop as a fraction of the decoded image's.
CENTRE_CROP_FRACTION = 224 / 256
# The settings that a key omits while they have their default value.
OPTIONAL_SETTINGS = (
    "nesterov",
    "weight_decay",
    "schedule",
    "discriminator_batch_norm",
    "finetune",
    "backbone_lr_scale",
    "freeze_batch_norm",
)

AugmentationStep = Literal["crop", "flip", "clutter", "standardise", "invert", "jitter"]


class MethodParams(Struct, frozen=True):
    """Hyperparameters of the paper's methods, which the paper and tasks/ set for each family.

    They are part of every stored key, so no field can be added. A new method declares its arguments
    in its `__init__`, and a task sets them under `init_args`.
    """


class CoTeachingParams(MethodParams, frozen=True):
    """Co-teaching and B-Net: the forget rate rises to `tau` over `ramp_epochs` epochs."""

    tau: UnitFraction = 0.2
    ramp_epochs: Count = 5


class BNetParams(CoTeachingParams, frozen=True):
    """B-Net: `tau_t` is Branch II's forget rate, and `ramp_delay` postpones Branch I's ramp."""

    tau_t: UnitFraction = 0.02
    ramp_delay: Annotated[int, Meta(ge=0)] = 0


class TriTrainingParams(MethodParams, frozen=True):
    """ATDA and B-Net: the branches' batch sizes, the weight penalty and pseudo-labelling.

    `confidence` is the probability that a pseudo-label requires. The `*_candidates` fields bound
    the number of target samples that are considered for one in an epoch.
    """

    branch_one_batch: BatchSize = 64
    branch_two_batch: BatchSize = 128
    penalty_weight: Weight = 0.01
    confidence: Annotated[float, Meta(ge=0, le=1)] = 0.8
    first_candidates: Count = 3000
    min_candidates: Count = 3000
    max_candidates: Count = 4000


class AdversarialParams(MethodParams, frozen=True):
    """DANN and TCL: `adversarial_weight` scales the domain-adversarial term."""

    adversarial_weight: Weight = 1.0


# The struct that declares each method hyperparameter.
PARAM_TYPES = {
    name: params_type
    for params_type in (BNetParams, TriTrainingParams, AdversarialParams)
    for name in params_type.__struct_fields__
}


class SearchSpace(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One hyperparameter's distribution: `uniform` or `log`-uniform bounds, or a `choice`."""

    uniform: tuple[float, float] | None = None
    log: tuple[Annotated[float, Meta(gt=0)], float] | None = None
    choice: Annotated[tuple[Any, ...], Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        names = [name for name in self.__struct_fields__ if getattr(self, name)]
        if len(names) != 1:
            raise ValueError(
                f"expected exactly one of `uniform`, `log` and `choice`, got {names or 'none'}"
            )
        bounds = self.uniform or self.log
        if bounds and not bounds[0] < bounds[1]:
            raise ValueError(f"`{names[0]}` requires low < high, got {list(bounds)}")

    def draw(self, seed: str) -> Any:
        """Return the sample for `seed`. A number is rounded to three significant digits."""
        # Only `random()` is guaranteed to give the same values in every Python release.
        uniform_draw = random.Random(seed).random()
        if self.choice:
            return self.choice[int(uniform_draw * len(self.choice))]
        low, high = self.uniform or map(math.log, self.log or ())
        value = low + uniform_draw * (high - low)
        return float(f"{value if self.uniform else math.exp(value):.3g}")


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The training, network and data settings of a run. docs/protocol.md describes each.

    A new setting must default to None or be one of `OPTIONAL_SETTINGS`. The key then omits it by
    default, which keeps stored results valid.
    """

    epochs: Count = 30
    iterations: Count = 200
    batch_size: Annotated[int, Meta(ge=4, le=65_536)] = 128
    optimiser: Literal["sgd", "adagrad", "adam", "adamw"] = "sgd"
    learning_rate: Annotated[float, Meta(gt=0)] = 0.01
    # Whether SGD's momentum is Nesterov's. The other optimisers ignore it.
    nesterov: bool = False
    weight_decay: Annotated[float, Meta(ge=0, le=1000)] = 0.0
    schedule: Literal["constant", "inverse", "cosine"] = "constant"

    network: Literal["convolutional", "shallow", "deep"] = "deep"
    widths: Annotated[tuple[Count, ...], Meta(min_length=1)] = (256, 64)
    kernel_size: Count = 5
    dropout: Annotated[float, Meta(ge=0, le=0.99)] = 0.5
    initialisation: Literal["paper", "torch"] = "torch"
    # Whether the heads Ft1 and Ft2 have batch norm. By default, all but convolutional ones do.
    target_batch_norm: bool | None = None
    trunk: str | None = None
    discriminator_width: Annotated[int, Meta(ge=0)] = 1024
    discriminator_batch_norm: bool = False

    backbone: str | None = None
    # Whether `backbone`, or a pretrained `trunk`, is trained. A frozen backbone gives the inputs.
    finetune: bool = False
    # The learning rate of a fine-tuned backbone, as a multiple of `learning_rate`.
    backbone_lr_scale: Annotated[float, Meta(ge=0, le=1000)] = 0.1
    # Whether a fine-tuned backbone keeps its pretrained batch-norm statistics.
    freeze_batch_norm: bool = False
    image_size: Annotated[int, Meta(ge=8, le=512)] = 32
    augment: tuple[AugmentationStep, ...] | None = None
    word_weights: Literal["tfidf", "shared"] | None = None
    statistics_rows: BatchSize = 2000
    max_rows: BatchSize | None = None
    holdout: Annotated[float, Meta(gt=0, le=0.5)] | None = None
    cohort_size: Count | None = None
    cpu_bf16: bool | None = None

    # The values of every `MethodParams` field, by name.
    arguments: dict[str, Any] = {}

    def __post_init__(self) -> None:
        width_count = {"convolutional": 5, "shallow": 1, "deep": 2}[self.network]
        if len(self.widths) != width_count:
            raise ValueError(
                f"a {self.network} network takes {width_count} `widths`, got {list(self.widths)}"
            )
        if self.finetune and bool(self.backbone) == bool(self.trunk):
            raise ValueError(
                "`finetune: true` requires exactly one of `backbone`, such as "
                f"timm/resnet18.a1_in1k, and `trunk`; got backbone={self.backbone} and "
                f"trunk={self.trunk}"
            )

    @property
    def frozen_backbone(self) -> str | None:
        """The backbone whose features are the network's inputs. A fine-tuned one takes pixels."""
        return None if self.finetune else self.backbone

    @property
    def decoded_image_size(self) -> int:
        """The side of the stored images. A fine-tuned trunk crops them to `image_size`."""
        if self.finetune and "crop" in (self.augment or ()):
            return round(self.image_size / CENTRE_CROP_FRACTION)
        return self.image_size

    def get_params[Params: MethodParams](self, params_type: type[Params]) -> Params:
        """Return the hyperparameters that `params_type` declares."""
        return params_type(**{name: self.arguments[name] for name in params_type.__struct_fields__})

    def as_dict(self) -> dict[str, Any]:
        """Return the settings that a key covers, with `arguments` flattened into them."""
        fields = msgspec.to_builtins(self)
        arguments = fields.pop("arguments")
        for name in OPTIONAL_SETTINGS:
            if fields[name] == getattr(DEFAULT_SETTINGS, name):
                del fields[name]
        return {name: value for name, value in fields.items() if value is not None} | arguments

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Expose `arguments` as attributes, so that a custom method can read `settings.tau`."""
            if name not in PARAM_TYPES:
                raise AttributeError(f"there is no setting {name!r}")
            return self.arguments[name]


DEFAULT_SETTINGS = Settings()
# The name of every setting that a recipe or `--set` can give.
SETTINGS = (*(name for name in Settings.__struct_fields__ if name != "arguments"), *PARAM_TYPES)


def make_settings(values: Mapping[str, Any]) -> Settings:
    """Validate the flat mapping `values`, and fill in the defaults."""
    for name in values:
        if name not in SETTINGS:
            raise make_unknown_name_error("setting", name, SETTINGS)
    arguments: dict[str, Any] = {}
    for params_type in dict.fromkeys(PARAM_TYPES.values()):
        arguments |= msgspec.structs.asdict(convert(values, params_type, "invalid setting"))
    settings = convert({**values, "arguments": arguments}, Settings, "invalid setting")
    if settings.finetune and "image_size" not in values:
        return msgspec.structs.replace(settings, image_size=FINETUNE_IMAGE_SIZE)
    return settings


def to_builtins(name: str, value: Any) -> Any:
    """Convert NumPy objects and paths in `value`, the setting `name`, to built-in types."""

    def convert_item(item: Any) -> Any:
        if isinstance(item, PathLike):
            return str(item)
        if not hasattr(item, "tolist"):
            raise UserError(f"the setting {name!r} cannot be a {type(item).__name__}, got {item!r}")
        return item.tolist()

    return msgspec.to_builtins(value, enc_hook=convert_item)


def convert(value: Any, schema: Any, context: str) -> Any:
    """Convert `value` to the type `schema`, or raise a `UserError` that starts with `context`.

    The conversion is not strict, because YAML reads 1e-3 as a string.
    """
    try:
        return msgspec.convert(value, schema, strict=False)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", "`")
        raise UserError(f"{context}: {message}{_format_invalid_value(value, error)}") from error


def _format_invalid_value(document: Any, error: msgspec.ValidationError) -> str:
    """Return " (value: …)" for the field of `document` that `error` names, if that is known.

    msgspec reports a field's path but not its value. It omits dictionary keys from the path.
    """
    path = str(error).partition(" - at ")[2].strip("`")
    if path and not re.fullmatch(r"\$(\.\w+|\[\d+\])+", path):
        return ""
    value = document
    try:
        for field_name, index in re.findall(r"\.(\w+)|\[(\d+)\]", path):
            value = value[field_name or int(index)]
    except (LookupError, TypeError):
        return ""
    return "" if isinstance(value, Mapping) else f" (value: {reprlib.repr(value)})"


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `assignments` of the form `name=value`. A value is YAML, or Python's `None`."""
    overrides = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"expected a setting as name=value, got {assignment!r}")
        try:
            overrides[name.strip()] = None if text == "None" else yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise UserError(f"the value in {assignment!r} is not valid YAML") from error
    return overrides
