import csv
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from wudabench.data.cohorts import load_cohort
from wudabench.data.registry import DATASETS
from wudabench.engine.trainer import fit_method
from wudabench.methods.building import build_adapter
from wudabench.recipes.runs import expand_grid

CPU = torch.device("cpu")
COMMAND = [sys.executable, "-m", "wudabench"]


def make_smoke_runs(method, task="books-dvd", seeds=(0,), noise="S20", **overrides):
    """Return `method`'s runs at the `smoke` profile. `task` and `noise` are comma-separated."""
    return expand_grid(task.split(","), [method], "smoke", noise.split(","), seeds, overrides)


def train_module(runs, device=CPU, callbacks=()):
    """Train `runs` as one cohort on `device`, and return the LightningModule."""
    data, _ = load_cohort(runs)
    method = build_adapter(runs[0].setup, data)
    fit_method(method, data, device, callbacks)
    return method.lightning_module


def require_data(*names):
    absent = [name for name in names if not all(path.exists() for path in DATASETS[name].paths)]
    return pytest.mark.skipif(bool(absent), reason=f"WUDABENCH_DATA lacks {', '.join(absent)}")


def run_wudabench(*arguments, **options):
    """Run the command with `arguments` in a subprocess. `options` go to `subprocess.run`."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def parse_csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def write_class_recipe(module_path, class_name, extra_yaml=""):
    """Write a recipe for `class_name` in `module_path`, and return the recipe's relative path."""
    Path(f"{class_name}.yaml").write_text(f"class_path: {module_path}:{class_name}\n{extra_yaml}")
    return f"{class_name}.yaml"
