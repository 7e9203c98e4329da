"""`make gpu-check`: the GPU tests, then B-Net's speed and accuracy against plain PyTorch.

It runs from the source tree and downloads nothing. Each check runs in subprocesses, so the others
still report if one fails or hangs.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.speed import measure_in_subprocess
from wudabench.data.registry import DATASETS

BENCHMARK_DIRECTORY = Path(__file__).parent
# The timeout of the device query, in seconds.
DEVICE_TIMEOUT = 60
# The timeouts of the other checks, in seconds. They sum to less than ten minutes.
TESTS_TIMEOUT = 150
REVIEWS_TIMEOUT = 250
DIGITS_TIMEOUT = 170
# The number of seeds that the plain loop trains.
PLAIN_RUN_COUNT = 2
# Mean accuracies agree if they are within this many standard errors,
MAX_STANDARD_ERRORS = 4
# or within this many percentage points.
MAX_ACCURACY_DIFFERENCE = 1
# Prints the name of the device that its argument selects, and the versions.
DESCRIBE_DEVICE_SCRIPT = """
import platform, sys, torch
from wudabench.engine.devices import describe_device, find_devices, open_device
device = find_devices(sys.argv[1])[0]
open_device(device)
print(f"{describe_device(device)}; Python {platform.python_version()}, torch {torch.__version__}")
"""


def run_python(*arguments, timeout):
    """Run Python with `arguments` for at most `timeout` seconds, and return its last output line.

    If it fails, raise a `RuntimeError` with the end of its output.
    """
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=BENCHMARK_DIRECTORY.parent,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if process.returncode:
        raise RuntimeError((process.stdout + process.stderr)[-3000:])
    return process.stdout.splitlines()[-1]


def describe_machine(device):
    """Return (True, a description of `device` and the library versions)."""
    return True, run_python("-c", DESCRIBE_DEVICE_SCRIPT, device, timeout=DEVICE_TIMEOUT)


def run_tests(tiny):
    """Run the GPU tests, or with `tiny` one that needs no GPU. Return (passed, summary)."""
    selection = ["-k", "replay and co-teaching and books"] if tiny else ["-m", "gpu"]
    summary = run_python(
        "-m", "pytest", "-q", "--tb=short", "tests/gpu", *selection, timeout=TESTS_TIMEOUT
    )
    return "passed" in summary and "skipped" not in summary, summary


def compare_with_plain(case, run_count, target_speedup, timeout):
    """Train `run_count` seeds of `case`, then the plain loop, within `timeout` seconds in total.

    Return (whether the accuracies agree, summary). Missing `target_speedup` is not a failure.
    """
    deadline = time.monotonic() + timeout
    batched = measure_in_subprocess("wudabench", timeout, run_count=run_count, **case)
    remaining = deadline - time.monotonic()
    plain = measure_in_subprocess("plain", remaining, run_count=PLAIN_RUN_COUNT, **case)
    speedup = plain["seconds"] / batched["seconds"]
    batched_mean = fmean(batched["accuracies"])
    plain_mean = fmean(plain["accuracies"])
    std = stdev(batched["accuracies"])
    standard_error = std * (1 / run_count + 1 / PLAIN_RUN_COUNT) ** 0.5
    tolerance = max(MAX_STANDARD_ERRORS * standard_error, MAX_ACCURACY_DIFFERENCE)
    summary = (
        f"{speedup:.1f}× plain (the target on a GPU is {target_speedup}×): "
        f"{batched['seconds']:.3f} s per run against {plain['seconds']:.2f} s. "
        f"Accuracy {batched_mean:.2f} ± {std:.2f} over {run_count} seeds, "
        f"against {plain_mean:.2f} over {PLAIN_RUN_COUNT}. Profile {case['profile']}, S20, "
        f"{batched['epochs']} epochs, on {batched['data']}."
    )
    return abs(batched_mean - plain_mean) <= tolerance, summary


def make_checks(device, tiny):
    """Return, by name, functions that check `device` and return (passed, summary).

    `tiny` selects the `smoke` profile and fewer runs.
    """
    has_reviews = all(path.exists() for name in ("books", "dvd") for path in DATASETS[name].paths)
    reviews_task = "books-dvd" if has_reviews else str(BENCHMARK_DIRECTORY / "gpu-reviews.yaml")
    digits_task = str(BENCHMARK_DIRECTORY / "gpu-digits.yaml")
    common = {"method": "bnet", "device": device, "profile": "smoke" if tiny else "paper"}
    reviews = common | {"task": reviews_task, "settings": {}}
    digits = common | {"task": digits_task, "settings": {"epochs": 3}}
    return {
        "Machine": lambda: describe_machine(device),
        "Tests": lambda: run_tests(tiny),
        "Reviews": lambda: compare_with_plain(
            reviews, run_count=8 if tiny else 240, target_speedup=500, timeout=REVIEWS_TIMEOUT
        ),
        "Digits": lambda: compare_with_plain(
            digits, run_count=4, target_speedup=6, timeout=DIGITS_TIMEOUT
        ),
    }


def run_checks(checks, title, output_path):
    """Run `checks`, write their summaries under `title` to `output_path`, and return 1 on failure.

    The file is rewritten after each check, so termination loses only the check in progress.
    """
    lines = [f"# {title}", ""]
    has_failure = False
    output_path.parent.mkdir(parents=True, exist_ok=True)
    for name, check in checks.items():
        try:
            passed, summary = check()
        except Exception as error:
            print(error, file=sys.stderr)
            passed = False
            summary = (str(error).strip() or repr(error)).splitlines()[-1]
        has_failure |= not passed
        lines.append(f"- **{name}**, {'passed' if passed else 'FAILED'}: {summary}")
        print(lines[-1], flush=True)
        output_path.write_text("\n".join([*lines, ""]), encoding="utf-8")
    return int(has_failure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/gpu-check.md"))
    parser.add_argument("--tiny", action="store_true", help="test this script itself, on the CPU")
    options = parser.parse_args()
    os.environ["WUDABENCH_OFFLINE"] = "1"
    title = "Self-test of gpu-check on a CPU: not a GPU run" if options.tiny else "GPU check"
    device = "cpu" if options.tiny else "cuda:0"
    return run_checks(make_checks(device, options.tiny), title, options.out)


if __name__ == "__main__":
    sys.exit(main())
