"""Rejecting a Trainer whose options a method cannot use."""

from pytorch_lightning import LightningModule, Trainer

from wudabench.errors import UserError
from wudabench.methods.inference import has_run_axis

# The values of `Trainer(precision=…)` that keep weights and inputs in float32.
PLAIN_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")


def check_trainer(trainer: Trainer, module: LightningModule) -> None:
    """Raise a `UserError` if `module` cannot use the precision or the devices of `trainer`."""
    name = type(module).__name__
    if has_run_axis(module) and trainer.precision != "32-true":
        raise UserError(
            f"{name} cannot use the Trainer's precision={trainer.precision!r}; keep the default, "
            "'32-true'. It selects bf16 itself for images: on a GPU that supports it, and on a CPU "
            "with the setting `cpu_bf16`"
        )
    if trainer.precision not in PLAIN_PRECISIONS:
        raise UserError(
            f"{name} cannot use the Trainer's precision={trainer.precision!r}, because its inputs "
            f"are float32; choose from {', '.join(PLAIN_PRECISIONS)}"
        )
    if trainer.world_size > 1:
        raise UserError(
            f"{name} trains on one device, but the Trainer has {trainer.world_size}; pass "
            "devices=1, or use wudabench.run to train different runs on each"
        )
    device = trainer.strategy.root_device
    if has_run_axis(module) and device.type not in ("cpu", "cuda"):
        raise UserError(f"{name} cannot use the device {device}; pass accelerator='cpu'")
