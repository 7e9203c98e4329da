"""`make bench`: the speed of wudabench, a plain PyTorch loop and skada on the same workload.

Each implementation runs alone, in a new process. Runs are shortened to a few epochs, each with its
pseudo-labelling and scoring. Times are per run, so ratios compare throughput.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from benchmarks import finetune
from wudabench.recipes.settings import parse_overrides
from wudabench.recipes.tables import get_built_in_table
from wudabench.utils.runtime import defer_unused_metrics

# By name: the recipe of a plain LightningModule, and the equivalent built-in method.
UNBATCHED_METHODS = {
    "dann-unbatched": (str(Path(__file__).parents[1] / "examples/ordinary_dann.yaml"), "dann")
}
# The largest run count for digits and for unbatched methods, which form no larger cohorts.
MAX_SMALL_COHORT_RUNS = 10

# A `case` is a JSON-serialisable dict with the keys "task", "method", "profile", "settings",
# "device" and optionally "run_count". Each `time_*` function returns the "seconds" per run of one.


def make_runs(case, seed_count):
    """Return the runs of `case` at S20 for `seed_count` seeds. Exit if data is missing."""
    from wudabench.data.registry import attach_fingerprints
    from wudabench.recipes.runs import expand_grid

    seeds = range(seed_count)
    grid = expand_grid(
        [case["task"]], [case["method"]], case["profile"], ["S20"], seeds, case["settings"]
    )
    runs, missing = attach_fingerprints(grid)
    if missing:
        sys.exit(str(missing[0]))
    return runs


def load_tensors(run, device):
    """Return (class_count, source_x, source_y, target_x, test_x, test_y) of `run` on `device`."""
    from wudabench.data.cohorts import load_cohort
    from wudabench.sparse_rows import densify

    data, ground_truth = load_cohort([run])
    data.move_to(device)
    source_x, target_x, test_x = (
        densify(data.inputs(indices))[0].contiguous()
        for indices in (data.source.rows, data.target.rows, ground_truth.test_indices)
    )
    source_y = data.source.labels[0].to(device)
    test_y = ground_truth.test_labels[0].to(device)
    return data.classes, source_x, source_y, target_x, test_x, test_y


def time_plain(case):
    """Time `case` in eager fp32, one run at a time on all cores, with the data on the device."""
    import msgspec
    import torch

    from benchmarks import plain

    device = torch.device(case["device"])
    durations = []
    accuracies = []
    for run in make_runs(case, case.get("run_count", 1)):
        *training_data, test_x, test_y = load_tensors(run, device)
        recipe, settings = run.setup.method, run.setup.settings
        warm_up = msgspec.structs.replace(settings, epochs=1, iterations=5)
        plain.run_method(recipe, warm_up, *training_data, test_x[:512], test_y[:512])
        torch.manual_seed(run.seed)
        start = time.perf_counter()
        accuracies.append(plain.run_method(recipe, settings, *training_data, test_x, test_y))
        durations.append(time.perf_counter() - start)
    return {"seconds": min(durations), "accuracies": accuracies}


def time_skada(case):
    """Time `case` with the same network, batch size, optimiser and iterations, but no scoring."""
    import numpy as np
    import skada.deep
    import torch

    from benchmarks import plain

    (run,) = make_runs(case, 1)
    class_count, source_x, source_y, target_x, *_ = load_tensors(run, torch.device("cpu"))
    settings = run.setup.settings
    model_arguments = (settings, source_x.shape[1:], class_count)
    # Repeat the samples so that one of skada's epochs has `settings.iterations` batches.
    indices = np.arange(settings.iterations * (settings.batch_size // 2))
    x = torch.cat([source_x[indices % len(source_x)], target_x[indices % len(target_x)]]).numpy()
    y = np.r_[source_y[indices % len(source_x)], np.full(len(indices), -1)]

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            model = plain.SingleNetworkModel(*model_arguments, "source-only")
            self.encoder = model.encoder
            self.classifier = model.classifier

        def forward(self, x, sample_weight=None):
            return self.classifier(self.encoder(x))

    def time_fit(epochs):
        options = {"optimizer": torch.optim.SGD, "optimizer__momentum": 0.9}
        if settings.optimiser == "adagrad":
            options = {
                "optimizer": torch.optim.Adagrad,
                "optimizer__initial_accumulator_value": 0.1,
            }
        if case["method"] == "dann":
            discriminator = plain.SingleNetworkModel(*model_arguments, "dann").discriminator
            options["domain_classifier"] = torch.nn.Sequential(
                discriminator, torch.nn.Sigmoid(), torch.nn.Flatten(0)
            )
        model = getattr(skada.deep, case["method"].upper())(
            Network(),
            layer_name="encoder",
            batch_size=settings.batch_size // 2,
            max_epochs=epochs,
            lr=settings.learning_rate,
            train_split=None,
            verbose=0,
            device=case["device"],
            **options,
        )
        start = time.perf_counter()
        model.fit(x, y, sample_domain=np.repeat([1, -2], len(indices)))
        return time.perf_counter() - start

    time_fit(1)  # Warm-up.
    return {"seconds": time_fit(settings.epochs)}


def time_wudabench(case):
    """Time `case` through the store and the workers, as in `wudabench run`.

    "seconds" excludes imports and the warm-up, and "total_seconds" includes them.
    """
    import_start = time.perf_counter()
    import torch

    import wudabench.sweep.processes  # noqa: F401
    from wudabench.engine.cohort_training import train_cohort
    from wudabench.engine.trainer import use_single_thread
    from wudabench.store import ResultStore
    from wudabench.sweep.runner import run_locally

    runs = make_runs(case, case["run_count"])
    is_cpu = case["device"] == "cpu"
    if is_cpu:  # Workers are forked, so they inherit the warm-up.
        warm_up = case | {"settings": {"epochs": 1, "iterations": 2}}
        with use_single_thread():
            train_cohort(make_runs(warm_up, 1), torch.device("cpu"))
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        status = run_locally(runs, ResultStore(Path(directory)), case["device"])
        end = time.perf_counter()
    if status.failed:
        sys.exit(status.failed[0].error)
    # A GPU worker starts a new interpreter, so the runs' recorded times are the steady state.
    training_seconds = end - start if is_cpu else sum(result.seconds for result in status.done)
    first = status.done[0]
    return {
        "seconds": training_seconds / len(runs),
        "total_seconds": end - import_start,
        "accuracies": [result.accuracy for result in status.done],
        "epochs": first.settings["epochs"],
        "data": " → ".join(first.data) + (" (stand-in data)" if first.stand_in else ""),
    }


# The timing function of each implementation.
TIMERS = {"plain": time_plain, "skada": time_skada, "wudabench": time_wudabench}


def measure_in_subprocess(implementation, timeout=None, **case):
    """Run `TIMERS[implementation]` on `case` in a new process, for at most `timeout` seconds."""
    arguments = ["-m", "benchmarks.speed", "--child", implementation, json.dumps(case)]
    process = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=timeout
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    return json.loads(process.stdout.splitlines()[-1])


def run_child(implementation, case):
    """Print the measurement of `implementation` on `case` as JSON, with the peak memory."""
    defer_unused_metrics()
    measurement = TIMERS[implementation](case)
    peak_kilobytes = max(
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    print(json.dumps(measurement | {"megabytes": peak_kilobytes / 1024}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", default="sentiment,digits,finetune")
    default_methods = [*get_built_in_table("table1").methods, *UNBATCHED_METHODS]
    parser.add_argument("--methods", default=",".join(default_methods))
    parser.add_argument("--runs", default="1,10,240", help="the numbers of runs to train at once")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        implementation, case_json = options.child
        run_child(implementation, json.loads(case_json))
        return

    families = options.families.split(",")
    network_families = [family for family in families if family != "finetune"]
    if network_families:
        print_family_table(network_families, options)
    if "finetune" in families:
        finetune.run_benchmark()


def print_family_table(families, options):
    """Print a row for each of `families`, and each method and run count in `options`."""
    from wudabench.engine.devices import describe_device, find_devices

    devices = find_devices("auto")
    device = devices[0].type
    hardware = describe_device(devices[0])
    print(f"{hardware}; {len(devices)} workers; {options.epochs} epochs per run\n")
    print(
        "| Workload | Method | Runs | wudabench, s per run | Plain, s | × plain | "
        "skada, s | × skada | Total, s | Peak MB per process |"
    )
    print("|---|---|" + "--:|" * 8)
    skada_methods = ("dan", "dann") if find_spec("skada") else ()
    workloads = {
        "sentiment": ("books-dvd", "paper"),
        "digits": ("synd-mnist", "standard") if device == "cpu" else ("rendered-mnist", "paper"),
    }
    for family in families:
        task, profile = workloads[family]
        for method in options.methods.split(","):
            recipe, built_in = UNBATCHED_METHODS.get(method, (method, method))
            case = {"task": task, "profile": profile, "method": built_in, "device": device}
            case["settings"] = {"epochs": options.epochs} | parse_overrides(options.set)
            plain_seconds = measure_in_subprocess("plain", **case)["seconds"]
            skada_seconds = None
            if built_in in skada_methods:
                skada_seconds = measure_in_subprocess("skada", **case)["seconds"]
            has_small_cohorts = family == "digits" or method in UNBATCHED_METHODS
            for run_count in map(int, options.runs.split(",")):
                if has_small_cohorts and run_count > MAX_SMALL_COHORT_RUNS:
                    continue
                measurement = measure_in_subprocess(
                    "wudabench", run_count=run_count, **case | {"method": recipe}
                )
                seconds = measurement["seconds"]
                skada_columns = " | "
                if skada_seconds:
                    skada_columns = f"{skada_seconds:.2f} | {skada_seconds / seconds:.1f}"
                print(
                    f"| {family}, {profile} | {method} | {run_count} | {seconds:.3f} | "
                    f"{plain_seconds:.2f} | {plain_seconds / seconds:.1f} | {skada_columns} | "
                    f"{measurement['total_seconds']:.1f} | {measurement['megabytes']:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
