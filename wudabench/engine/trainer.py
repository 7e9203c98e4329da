"""Fitting one method to one DataModule with a Lightning Trainer."""

import logging
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.environments import LightningEnvironment
from threadpoolctl import threadpool_limits

from wudabench.data.datamodule import WudaDataModule
from wudabench.engine.checkpoint import (
    AtomicCheckpointIO,
    ResumeStateCallback,
    TimedCheckpoint,
    is_valid_checkpoint,
)
from wudabench.engine.cuda_graphs import CudaGraphRunner
from wudabench.engine.devices import GpuAccelerator, enable_tf32, hide_cuda, open_device
from wudabench.methods.adapters import MethodAdapter

log = logging.getLogger("wudabench")


def fit_method(
    method: MethodAdapter,
    data: WudaDataModule,
    device: torch.device,
    callbacks: Sequence[Callback] = (),
    checkpoint_path: Path | None = None,
) -> None:
    """Train `method` on `data`, and leave it on `device`, ready to predict.

    Args:
        callbacks: Additional callbacks for the Trainer.
        checkpoint_path: Where to write periodic checkpoints. Training resumes from it if it exists.
    """
    on_gpu = device.type == "cuda"
    module = method.lightning_module
    callbacks = [*callbacks, _RestoreSigtermHandler()]
    if on_gpu and method.capturable:
        callbacks.append(CudaGraphRunner(device))
    if checkpoint_path:
        resume_state = ResumeStateCallback(method.per_epoch_attributes)
        callbacks += [resume_state, TimedCheckpoint(checkpoint_path, resume_state.can_resume)]
        if checkpoint_path.exists() and not is_valid_checkpoint(checkpoint_path):
            log.warning("the checkpoint %s is corrupt; restarting its runs", checkpoint_path)
            checkpoint_path.unlink()
    open_device(device)
    with (
        _silence_lightning(),
        _propagate_keyboard_interrupt(),
        configure_device(device),
        method.use_training_state(),
    ):
        trainer = Trainer(
            accelerator=GpuAccelerator() if on_gpu else "cpu",
            devices=[device.index or 0] if on_gpu else 1,
            max_epochs=method.epochs,
            callbacks=callbacks,
            # Lightning's Slurm environment would take over signal handling and ranks.
            plugins=[AtomicCheckpointIO(), LightningEnvironment()],
            logger=method.make_logger() or False,
            log_every_n_steps=1,
            enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
            **method.trainer_options,
        )
        resume_path = checkpoint_path if checkpoint_path and checkpoint_path.exists() else None
        trainer.fit(module, datamodule=data, ckpt_path=resume_path, weights_only=True)
        module.to(device)  # Lightning moves it to the CPU, while its data stays on `device`.
        method.prepare_for_prediction(trainer)


class ProgressTimer(Callback):
    """Passes the completed fraction of training to `report`, and sums time across resumptions.

    If `device` is a CPU it measures process time, which other programs do not inflate.
    """

    def __init__(self, device: torch.device, report: Callable[[float], None]) -> None:
        self.get_time = time.process_time if device.type == "cpu" else time.perf_counter
        self.start_time = self.get_time()
        self.report = report

    @property
    def seconds(self) -> float:
        return self.get_time() - self.start_time

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        epoch_fraction = (batch_idx + 1) / trainer.num_training_batches
        self.report((trainer.current_epoch + epoch_fraction) / (trainer.max_epochs or 1))

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.start_time -= state_dict["seconds"]


def configure_device(device: torch.device) -> AbstractContextManager[None]:
    """Return the context of the process-wide settings under which a run computes on `device`."""
    return enable_tf32() if device.type == "cuda" else _configure_cpu_training()


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit torch and BLAS to one thread.

    Small matrix products gain nothing from more, and their rounding would depend on the count.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(thread_count)


class _RestoreSigtermHandler(Callback):
    """Reinstalls the SIGTERM handler that Lightning replaces.

    Lightning's handler exits with status 0, so Slurm would not requeue a pre-empted job.
    """

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.handler)


@contextmanager
def _propagate_keyboard_interrupt() -> Iterator[None]:
    """Undo Lightning's handling of Ctrl-C, which exits with status 1 and then ignores SIGINT."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)
        raise KeyboardInterrupt from None


@contextmanager
def _silence_lightning() -> Iterator[None]:
    """Suppress Lightning's advice on loader workers, loggers and accelerators. None applies."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
            warnings.filterwarnings("ignore", message=".*constructed with capturable=True")
            yield
    finally:
        for logger, level in zip(loggers, levels):
            logger.setLevel(level)


@contextmanager
def _configure_cpu_training() -> Iterator[None]:
    """Hide CUDA, and flush denormals to zero: they are slow, and momentum decays into them."""
    torch.set_flush_denormal(True)
    try:
        with hide_cuda():
            yield
    finally:
        torch.set_flush_denormal(False)
