"""`make bench-scale`: wall time and peak memory of complete commands on large generated inputs.

Heavy imports are local to the functions that run in child processes, so that the parent stays
small.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

import numpy as np

# The number of runs that Table 5 has for each seed.
TABLE5_RUNS_PER_SEED = 120


def time_command(name, *arguments):
    """Run `wudabench` with `arguments`, and print the table row `name`."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "wudabench", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, name
    seconds = time.perf_counter() - start
    print(f"| {name} | {seconds:.1f} | {usage.ru_maxrss / 1024:.0f} |", flush=True)


def run_in_child_process(function, *arguments):
    """Keep the memory of `function` out of this process, whose peak later children inherit."""
    process = get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()


def write_tables(row_count):
    """Write source.csv and target.csv, with 100 features and 5 noisily labelled classes."""
    import pyarrow as pa
    import pyarrow.csv

    generator = np.random.default_rng(0)
    centres = generator.normal(size=(5, 100)) / 4
    for name in ("source", "target"):
        labels = generator.integers(5, size=row_count)
        values = (centres[labels] + generator.normal(size=(row_count, 100))).round(4)
        is_redrawn = generator.random(row_count) < 0.3
        labels = np.where(is_redrawn, generator.integers(5, size=row_count), labels)
        columns = {f"x{index}": column for index, column in enumerate(values.T)}
        pyarrow.csv.write_csv(pa.table(columns | {"y": labels}), f"{name}.csv")


def write_store(result_count):
    """Write a store of `result_count` random results for the runs of Table 5."""
    import msgspec

    from wudabench.recipes.tables import get_built_in_table
    from wudabench.sweep.worker import make_crash_result

    generator = np.random.default_rng(0)
    curves = {f"curve{index}": (100 * generator.random(30)).round(4).tolist() for index in range(8)}
    seeds = range(math.ceil(result_count / TABLE5_RUNS_PER_SEED))
    Path("store").mkdir()
    for run in get_built_in_table("table5").runs("paper", seeds, {})[:result_count]:
        # The record of a crash is a complete result that needs no training.
        template = make_crash_result(run, "", "none")
        accuracy = 100 * generator.random()
        result = msgspec.structs.replace(template, status="done", accuracy=accuracy, curves=curves)
        Path("store", f"{run.key}.json").write_bytes(msgspec.json.encode(result))


def time_table_building():
    start = time.perf_counter()  # The imports are part of the measured time.
    from wudabench.recipes.tables import get_built_in_table
    from wudabench.report.query import ResultIndex
    from wudabench.report.tables import TableBuilder
    from wudabench.store import read_results

    table = get_built_in_table("table5")
    index = ResultIndex(read_results(Path("store")), "paper")
    TableBuilder(table, index).build_tables()
    print(f"| 50,000 results, read and made into Table 5 | {time.perf_counter() - start:.1f} | |")


def write_digits():
    """Write train.mat and test.mat: random images, as many as SYN-DIGITS has."""
    import scipy.io

    generator = np.random.default_rng(0)
    for split, image_count in (("train", 479_400), ("test", 9553)):
        images = generator.integers(256, size=(image_count, 3, 32, 32), dtype=np.uint8).T
        labels = generator.integers(10, size=(image_count, 1))
        scipy.io.savemat(f"{split}.mat", {"X": images, "y": labels})


def time_training_on_digits():
    """Train briefly on the files of `write_digits`, which are registered without a checksum."""
    import resource

    import torch

    from wudabench.data.download import DataFile
    from wudabench.data.registry import DATASETS, DatasetSpec
    from wudabench.engine.cohort_training import train_cohort
    from wudabench.recipes.runs import expand_grid

    start = time.perf_counter()
    files = tuple(DataFile(str(Path(f"{split}.mat").resolve())) for split in ("train", "test"))
    DATASETS["synd-rendered-10k"] = DatasetSpec("synd-rendered-10k", "image_mat", files)
    overrides = {"epochs": 1, "iterations": 5, "image_size": 32}
    runs = expand_grid(["synd-mnist"], ["bnet"], "quick", None, [0, 1], overrides)
    train_cohort(runs, torch.device("cpu"))
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    name = "479,400 images loaded for a cohort of 8, and 5 iterations"
    print(f"| {name} | {time.perf_counter() - start:.1f} | {peak_megabytes:.0f} |")


def time_fit_and_predict(row_count):
    run_in_child_process(write_tables, row_count)
    shape = f"{row_count:,} × 100"
    data_options = ["--source=source.csv", "--label=y", "--target=target.csv"]
    time_command(f"`fit`, two CSVs of {shape}", "fit", *data_options, f"--out={row_count}")
    time_command(f"`predict`, {shape}", "predict", f"--model={row_count}", "--input=target.csv")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default="fit,store,digits")
    parts = parser.parse_args().parts.split(",")
    print("| Work | Seconds | Peak MB |\n|---|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        time_command("`--help`", "--help")
        if "fit" in parts:
            for row_count in (2000, 20_000, 200_000):
                time_fit_and_predict(row_count)
        if "store" in parts:
            run_in_child_process(write_store, 50_000)
            time_command("`results`, 50,000 results", "results", "--store=store")
            run_in_child_process(time_table_building)
        if "digits" in parts:
            run_in_child_process(write_digits)
            run_in_child_process(time_training_on_digits)


if __name__ == "__main__":
    main()
