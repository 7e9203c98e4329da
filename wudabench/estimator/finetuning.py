"""Default settings for fine-tuning a backbone on a user's images."""

from collections.abc import Mapping
from typing import Any

from wudabench.errors import UserError
from wudabench.recipes.settings import FINETUNE_IMAGE_SIZE, convert

# Passes over the source, before the number of steps is clipped to its bounds.
SOURCE_PASS_COUNT = 8
MIN_STEP_COUNT = 120
MAX_STEP_COUNT = 6000
EPOCH_COUNT = 6
# Source and target samples in a batch, together.
BATCH_SIZE = 32
# The settings that determine how images are decoded, or which trunk takes them.
INPUT_SETTINGS = ("image_size", "augment", "trunk")
# AdamW suits transformers as well as convolutional networks, and needs fewer steps than SGD.
FINETUNE_DEFAULTS = {
    "finetune": True,
    "image_size": FINETUNE_IMAGE_SIZE,
    "augment": ["crop", "flip"],
    "network": "shallow",
    "widths": [256],
    "dropout": 0,
    "optimiser": "adamw",
    "learning_rate": 0.001,
    "weight_decay": 0.01,
    "schedule": "cosine",
    "epochs": EPOCH_COUNT,
    "batch_size": BATCH_SIZE,
    "branch_one_batch": BATCH_SIZE,
    "branch_two_batch": BATCH_SIZE,
    "ramp_epochs": 2,
    "statistics_rows": 512,
    "cpu_bf16": True,
}


def make_finetune_settings(
    user_settings: Mapping[str, Any], backbone: str | None, source_count: int
) -> dict[str, Any]:
    """Return the default settings for fine-tuning, or {} unless `user_settings` set `finetune`.

    Args:
        user_settings: The settings of the method's recipe, with the user's overrides.
        backbone: The pretrained model's name or directory.
        source_count: The number of source samples.
    """
    if not convert(user_settings.get("finetune", False), bool, "invalid setting `finetune`"):
        return {}
    if not (backbone or user_settings.get("trunk")):
        raise UserError(
            "finetune=true needs a pretrained model; pass one, such as "
            "--backbone timm/resnet18.a1_in1k"
        )
    step_count = SOURCE_PASS_COUNT * source_count // (BATCH_SIZE // 2)
    step_count = min(max(step_count, MIN_STEP_COUNT), MAX_STEP_COUNT)
    inputs = {name: user_settings[name] for name in INPUT_SETTINGS if name in user_settings}
    iterations = step_count // EPOCH_COUNT
    settings = FINETUNE_DEFAULTS | inputs | {"backbone": backbone, "iterations": iterations}
    # On smaller images than it was trained on, batch statistics degrade a backbone's features.
    image_size = convert(settings["image_size"], int, "invalid setting `image_size`")
    return settings | {"freeze_batch_norm": image_size < FINETUNE_IMAGE_SIZE}
