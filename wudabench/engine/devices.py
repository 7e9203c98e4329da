"""Finding and initialising devices, detecting their failure, and sizing cohorts for them."""

import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from joblib import cpu_count
from pytorch_lightning.accelerators import CUDAAccelerator

from wudabench.data.splits import load_splits
from wudabench.errors import UserError
from wudabench.methods.building import build_for_shape, is_batched
from wudabench.networks.modes import cpu_has_bf16
from wudabench.recipes.methods import ResolvedMethod
from wudabench.recipes.runs import Run

# The maximum number of runs in a cohort on a GPU.
MAX_GPU_COHORT = 240
# The same for images. Convolutions run once per run, so more runs only delay the first result.
MAX_IMAGE_COHORT = 8
# The same on a CPU, where a cohort only amortises Python's overhead, negligible beyond this size.
MAX_CPU_COHORT = 24
# The memory budget of a cohort on a CPU.
CPU_COHORT_BYTES = 512 * 2**20
# The fraction of a GPU's free memory that a cohort may use.
GPU_MEMORY_FRACTION = 0.7
# Memory per weight: the weight, its gradient, two optimiser states and a temporary, in fp32.
BYTES_PER_PARAMETER = 20
# The default number of workers that train plain LightningModules on one GPU.
WORKERS_PER_GPU = 4


def count_visible_gpus() -> int:
    """Return the number of GPUs from the driver's management library, without a CUDA context."""
    return 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else torch.cuda.device_count()


def find_devices(name: str, worker_count: int | None = None) -> list[torch.device]:
    """Return one device per worker: by default every GPU or, without a GPU, every core.

    Args:
        name: "auto", "cpu", "cuda" or "cuda:INDEX".
        worker_count: The number of CPU workers, or the maximum number of GPUs.
    """
    gpu_count = 0 if name == "cpu" else count_visible_gpus()
    if name == "cpu" or (name == "auto" and not gpu_count):
        return [torch.device("cpu")] * (worker_count or cpu_count())
    all_indices = list(range(gpu_count))
    indices_by_name = {f"cuda:{index}": [index] for index in all_indices}
    if gpu_count:
        indices_by_name |= {"auto": all_indices, "cuda": all_indices}
    if name not in indices_by_name:
        choices = ", ".join(["cpu", *indices_by_name])
        raise UserError(f"no device {name!r} is available; choose from {choices}")
    return [torch.device("cuda", index) for index in indices_by_name[name]][:worker_count]


def assign_gpus(gpus: list[torch.device], worker_count: int | None) -> list[torch.device]:
    """Assign `gpus` round-robin to `worker_count` workers that train plain LightningModules.

    The default count is limited because each worker needs a core, and memory for a CUDA context.
    """
    if not worker_count:
        worker_count = max(len(gpus), min(cpu_count(), WORKERS_PER_GPU * len(gpus)))
    return [gpus[index % len(gpus)] for index in range(worker_count)]


def describe_device(device: torch.device) -> str:
    """Return the `hardware` field of a result trained on `device`. Stored results depend on it."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    model = next(models, platform.machine())
    bf16_suffix = " with bf16" if cpu_has_bf16() else ""
    return f"{model}{bf16_suffix}, one core a cohort"


def open_device(device: torch.device) -> None:
    """If `device` is a GPU, make it current and run a kernel on it.

    Raises `UserError` if that fails, as it does with an old driver or an unsupported GPU.
    """
    if device.type != "cuda":
        return
    # If torch has no kernels for the GPU, it gives that reason only in a warning.
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        try:
            torch.cuda.set_device(device)
            torch.ones(1, device=device).add(1).item()
        except (RuntimeError, AssertionError) as error:
            causes = [str(error).strip().splitlines()[0]]
            causes += [str(warning.message) for warning in caught_warnings]
            reason = " ".join(" ".join(causes).split()).rstrip(".")
            raise UserError(
                f"torch {torch.__version__} cannot use {device}: {reason}. Update the NVIDIA "
                "driver, install a build of torch for this GPU and driver, or pass --device cpu."
            ) from error


def is_device_lost(device: torch.device) -> bool:
    """Return whether `device` is unusable for this process, as after a device-side assert."""
    try:
        open_device(device)
    except UserError as error:
        return not isinstance(error.__cause__, torch.OutOfMemoryError)
    return False


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation, on the host or on a GPU."""
    on_host = isinstance(error, MemoryError) or "allocate memory" in str(error)
    return on_host or isinstance(error, torch.OutOfMemoryError)


@contextmanager
def hide_cuda() -> Iterator[None]:
    """Make `torch.cuda` report no GPU, for the duration of a fit on the CPU.

    Lightning and Adam initialise CUDA whenever it appears to be available, and neither has an
    option against that. Without this patch, `--device cpu` would crash on a machine whose GPU or
    driver is unusable, and would take a CUDA context's memory on any other GPU machine.
    CUDA_VISIBLE_DEVICES is no alternative: its effect is permanent, and the process may be the
    user's.
    """
    with patch.multiple(torch.cuda, is_available=lambda: False, device_count=lambda: 0):
        yield


@contextmanager
def enable_tf32() -> Iterator[None]:
    """Enable TF32 products and cuDNN's autotuner, and restore both settings on exit.

    This uses only `fp32_precision`: torch raises if it is mixed with the legacy TF32 flags.
    """
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    previous_precision = matmul.fp32_precision
    previous_benchmark = cudnn.benchmark
    matmul.fp32_precision = "tf32"
    cudnn.benchmark = True
    try:
        yield
    finally:
        matmul.fp32_precision = previous_precision
        cudnn.benchmark = previous_benchmark


class GpuAccelerator(CUDAAccelerator):
    """Omits Lightning's advice on TF32, which reads the legacy flag."""

    def setup_device(self, device: torch.device) -> None:
        open_device(device)


def has_plain_stage(setup: ResolvedMethod) -> bool:
    """Return whether a stage of `setup` is a plain LightningModule, so that runs train alone."""
    return not all(map(is_batched, setup.stages))


def estimate_cohort_capacity(run: Run, device: torch.device) -> int:
    """Estimate how many runs like `run` fit on `device`. A worker halves it if memory runs out."""
    settings = run.setup.settings
    if has_plain_stage(run.setup):
        return 1
    if settings.cohort_size:
        return settings.cohort_size
    if settings.finetune:  # One backbone saturates a device, so a cohort would only take memory.
        return 1
    splits = load_splits(run)
    input_shape = splits.input_shape
    module = build_for_shape(run.setup, input_shape, splits.classes, [run.random_key])
    bytes_per_run = BYTES_PER_PARAMETER * sum(weight.numel() for weight in module.parameters())
    if device.type == "cpu":
        available_bytes = CPU_COHORT_BYTES
        max_runs = MAX_CPU_COHORT
    else:
        # Updating batch-norm statistics holds these samples twice: as inputs and as activations.
        bytes_per_run += 8 * settings.statistics_rows * torch.Size(input_shape).numel()
        available_bytes = int(GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0])
        max_runs = MAX_GPU_COHORT
    if len(input_shape) == 3:
        max_runs = MAX_IMAGE_COHORT
    return max(1, min(available_bytes // bytes_per_run, max_runs))
