"""`make bench-agreement`: compare the accuracy of batched training with the plain fp32 loop's.

Both get the same noisy labels, but independent initial weights, batches and dropout masks.
The workload `batching` instead compares the batched DANN with a plain LightningModule, which
differs only in its dropout masks.
"""

import argparse
from pathlib import Path

import numpy as np
import scipy.stats
import torch
from joblib import Parallel, delayed

from benchmarks import plain
from benchmarks.speed import UNBATCHED_METHODS, load_tensors
from wudabench.data.registry import attach_fingerprints
from wudabench.engine.devices import find_devices
from wudabench.recipes.runs import expand_grid
from wudabench.store import ResultStore
from wudabench.sweep.runner import run_locally
from wudabench.utils.seeding import derive_seed

# By name: the task, method, profile, noises and seeds.
WORKLOADS = {
    "sentiment": ("sentiment", "bnet", "paper", ["S20"], [0]),
    "digits": ("synd-mnist", "bnet", "standard", ["S20", "P20"], [0]),
    "batching": ("books-dvd", "dann", "paper", ["S20"], range(10)),
}


def train_plain(run):
    """Return the accuracy of `run` with the plain loop."""
    torch.manual_seed(derive_seed(run.random_key, str(run.noise)))
    tensors = load_tensors(run, find_devices("auto")[0])
    return plain.run_method(run.setup.method, run.setup.settings, *tensors)


def train_grid(store_directory, task, method, profile, noises, seeds):
    """Train the runs of a grid that `store_directory` lacks. Return the runs and accuracies."""
    runs, _ = attach_fingerprints(expand_grid([task], [method], profile, noises, seeds))
    store = ResultStore(store_directory)
    run_locally(runs, store)
    return runs, [store.get(run.key).accuracy for run in runs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", type=Path, default=Path("results/store"))
    parser.add_argument("--jobs", type=int, default=2, help="the number of parallel plain runs")
    parser.add_argument("--only", default=",".join(WORKLOADS), help="the workloads to run")
    options = parser.parse_args()

    print("| Workload | Runs | Batched | Reference | Difference, 95% interval |")
    print("|---|--:|--:|--:|--:|")
    for name in options.only.split(","):
        task, method, *grid_arguments = WORKLOADS[name]
        runs, batched = train_grid(options.store, task, method, *grid_arguments)
        if name == "batching":
            recipe, _ = UNBATCHED_METHODS["dann-unbatched"]
            _, reference = train_grid(options.store, task, recipe, *grid_arguments)
        else:
            reference = Parallel(options.jobs)(delayed(train_plain)(run) for run in runs)
        low, high = scipy.stats.ttest_rel(batched, reference).confidence_interval()
        means = f"{np.mean(batched):.2f} | {np.mean(reference):.2f}"
        print(f"| {name} | {len(runs)} | {means} | {low:+.2f} to {high:+.2f} |", flush=True)


if __name__ == "__main__":
    main()
