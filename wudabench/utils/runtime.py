"""Process-wide settings: OpenMP, the garbage collector, lazy imports and the allocator."""

import ctypes
import gc
import os
import platform
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# The packages whose imports of image and text metrics `defer_unused_metrics` makes lazy.
TORCHMETRICS_PACKAGES = ("torchmetrics", "torchmetrics.functional")
# `mallopt` parameter (malloc.h): the free heap size above which glibc returns memory.
M_TRIM_THRESHOLD = -1
# `mallopt` parameter (malloc.h): the allocation size from which glibc uses `mmap`.
M_MMAP_THRESHOLD = -3


def limit_openmp_spin() -> None:
    """Shorten OpenMP's busy-waiting. Call this before importing torch.

    With the default, torch's threads starve each other on a loaded machine.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def raise_gc_threshold() -> None:
    """Make full collections rarer, as importing torch and Lightning would trigger several."""
    young_threshold, middle_threshold, _ = gc.get_threshold()
    gc.set_threshold(young_threshold, middle_threshold, 200)


def defer_unused_metrics() -> None:
    """Make torchmetrics' image and text metrics lazy. Call this before importing Lightning.

    Lightning imports torchmetrics, and those metrics import torchvision and transformers if they
    are installed. Without this import hook, every command that trains would start seconds later.
    """
    if _LazyMetricsImporter not in sys.meta_path:
        sys.meta_path.insert(0, _LazyMetricsImporter)


class _LazyMetricsImporter(SourceFileLoader):
    """A finder and loader that sets `__lazy_modules__` in a package before executing it."""

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in TORCHMETRICS_PACKAGES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec:
            spec.loader = cls(name, str(spec.origin))
        return spec

    def exec_module(self, module: ModuleType) -> None:
        lazy_modules = [f"{self.name}.{domain}._deprecated" for domain in ("image", "text")]
        vars(module)["__lazy_modules__"] = lazy_modules
        super().exec_module(module)


def retain_freed_memory() -> None:
    """Make glibc reuse freed memory instead of returning it to the operating system.

    By default each large activation is unmapped when freed, and the next step page-faults on it.
    The setting is irreversible, so call this only in a process that wudabench started.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 256 * 2**20)
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # The maximum that glibc allows.
