"""A benchmark for learning from a noisily labelled source and an unlabelled target.

- `run` trains a grid and returns a DataFrame, and `make_table` sets it beside published results.
- `make_datamodule` and `make_method` give the Lightning objects of one run, for your own Trainer.
- `load_results` and `load_run` read a result store.
- `WudaClassifier` trains on your own data.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wudabench.errors import UserError
from wudabench.utils.runtime import defer_unused_metrics, limit_openmp_spin

if TYPE_CHECKING:
    from wudabench.api.grid import run
    from wudabench.api.single_run import make_datamodule, make_method
    from wudabench.api.tables import make_table
    from wudabench.engine.saved_runs import load_run
    from wudabench.estimator.classifier import WudaClassifier
    from wudabench.networks.views import Views
    from wudabench.store import load_results

__version__ = "0.2.0"
__all__ = [
    "UserError",
    "Views",
    "WudaClassifier",
    "load_results",
    "load_run",
    "make_datamodule",
    "make_method",
    "make_table",
    "run",
]
# The submodule that defines each public name.
_MODULES_BY_NAME = {
    "Views": "networks.views",
    "WudaClassifier": "estimator.classifier",
    "load_results": "store",
    "load_run": "engine.saved_runs",
    "make_datamodule": "api.single_run",
    "make_method": "api.single_run",
    "make_table": "api.tables",
    "run": "api.grid",
}


def __getattr__(name: str) -> Any:
    """Import the public `name` on first use, so that `import wudabench` does not import torch."""
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'wudabench' has no attribute {name!r}")
    limit_openmp_spin()
    defer_unused_metrics()
    return getattr(import_module(f"wudabench.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
