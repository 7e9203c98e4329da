"""Part of `make bench`: fine-tuning and frozen features against TLlib's loop, and peak memory.

Each measurement runs in a new process. The backbones have random weights, so nothing is downloaded.
On a CPU each contender has one thread, and a time is CPU time, with that of any DataLoader workers.
On a GPU it is wall time.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from wudabench.utils.runtime import defer_unused_metrics, retain_freed_memory

TASK = "office31-finetune-amazon-webcam"
CLASS_COUNT = 31
# The architecture of each profile's backbone.
ARCHITECTURES = {"standard": "resnet18", "paper": "resnet50"}
# By device type, the timed iterations and the images whose frozen features are timed.
ITERATION_COUNTS = {"cpu": 6, "cuda": 200}
FEATURE_IMAGE_COUNTS = {"cpu": 64, "cuda": 2048}
# The iterations before the timed ones. On a GPU they let cuDNN choose its kernels.
WARM_UP_ITERATIONS = {"cpu": 1, "cuda": 10}
# The generated images: their number, and the sizes of most of Amazon's and of Webcam's.
IMAGE_COUNT = 992
IMAGE_SIZES = {"source": 300, "target": 480}
# For the peak memory: ten times Office-31's image count, and the target's share of it.
LARGE_IMAGE_COUNT = 41_100
LARGE_TARGET_COUNT = 124
# A user's task on the generated directories, with the settings of `TASK`.
TASK_RECIPE = """
extends: office31-finetune
tasks: {generated: {source: source, target: target}}
data: {source: {train: source}, target: {train: target}}
"""


def write_images(directory, count, size):
    """Write `count` JPEGs of `size` pixels into class subdirectories, one picture a class."""
    generator = np.random.default_rng(size)
    for index in range(count):
        path = directory / f"class{index % CLASS_COUNT}" / f"{index}.jpg"
        if index < CLASS_COUNT:
            path.parent.mkdir(parents=True)
            pixels = generator.integers(256, size=(16, 16, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((size, size)).save(path, quality=90)
        else:
            # Decoders ignore trailing bytes, which make the file unique for the caches.
            first_path = path.with_stem(str(index % CLASS_COUNT))
            path.write_bytes(first_path.read_bytes() + str(index).encode())


def write_task(directory, counts, sizes):
    """Write `TASK_RECIPE` and its images, whose `counts` and `sizes` are by domain."""
    for domain in ("source", "target"):
        write_images(directory / domain, counts[domain], sizes[domain])
    (directory / "task.yaml").write_text(TASK_RECIPE)
    return str(directory / "task.yaml")


def make_run(case, **overrides):
    """Return the DANN run of `case`, with a backbone of random weights."""
    import timm

    from wudabench.recipes.runs import expand_grid

    backbone = Path(case["directory"], case["architecture"])
    if not backbone.exists():
        model = timm.create_model(case["architecture"], zero_init_last=False)
        timm.models.save_for_hf(model, backbone, safe_serialization=True)
    overrides = {"backbone": str(backbone)} | overrides
    return expand_grid([case["task"]], ["dann"], case["profile"], ["none"], [0], overrides)[0]


def read_clock(device):
    """Return a time in seconds. A child process's CPU time counts once it has exited."""
    import torch

    if device.type == "cuda":
        torch.cuda.synchronize()
        return time.perf_counter()
    return sum(os.times()[:4])


def time_plain_training(case, device):
    """Return the seconds of an iteration of benchmarks/plain_finetune.py."""
    from benchmarks import plain_finetune
    from wudabench.data.splits import load_raw_splits

    run = make_run(case)
    settings, splits = run.setup.settings, load_raw_splits(run)
    batch_size = settings.batch_size // 2
    source, target = (
        plain_finetune.make_loader(x.paths, y, settings.image_size, batch_size, training=True)
        for x, y in (splits.source, splits.target)
    )
    losses = plain_finetune.iterate_training(settings.backbone, CLASS_COUNT, source, target, device)
    list(islice(losses, WARM_UP_ITERATIONS[device.type]))
    count = case["iterations"]
    start = read_clock(device)
    list(islice(losses, count))
    seconds = (read_clock(device) - start) / count
    if device.type == "cuda":
        return seconds
    # The workers are still running and have read ahead, so time their share separately.
    start = read_clock(device)
    for loader in (source, target):
        indices = np.random.default_rng(0).permutation(len(loader.dataset))[: 2 * batch_size]
        loader.collate_fn([loader.dataset[index] for index in indices])
    return seconds + (read_clock(device) - start) / 2


def time_wudabench_training(case, device):
    """Return the seconds of an iteration of an epoch, in the loop that a sweep's worker runs."""
    from wudabench.data.cohorts import load_cohort
    from wudabench.engine.trainer import fit_method
    from wudabench.methods.building import build_adapter

    warm_up_count = WARM_UP_ITERATIONS[device.type]
    run = make_run(case, epochs=1, iterations=warm_up_count + case["iterations"], statistics_rows=2)
    data, _ = load_cohort([run])
    method = build_adapter(run.setup, data)
    run_iterations = type(method).run_iterations
    end_times = []

    def run_timed_iterations(self, iteration, count):
        if not end_times:
            run_iterations(self, iteration, warm_up_count)
            end_times.append(read_clock(device))
            count -= warm_up_count
        run_iterations(self, iteration, count)
        end_times.append(read_clock(device))

    retain_freed_memory()
    with patch.object(type(method), "run_iterations", run_timed_iterations):
        fit_method(method, data, device)
    return (end_times[-1] - end_times[0]) / case["iterations"]


def time_features(case, device, is_plain):
    """Return the seconds for the frozen features of an image, without the cache."""
    from benchmarks import plain_finetune
    from wudabench.data.splits import load_raw_splits
    from wudabench.preprocessing.backbone_files import find_backbone
    from wudabench.preprocessing.backbones import extract_features, use_feature_device

    run = make_run(case)
    images = load_raw_splits(run).source.x[: FEATURE_IMAGE_COUNTS[device.type]]
    backbone = find_backbone(run.setup.settings.backbone)
    if is_plain:
        model = plain_finetune.load_backbone(backbone.directory).to(device).eval()
    else:
        retain_freed_memory()
    for batch in (images[: len(images) // 16], images):  # The first is a warm-up.
        start = read_clock(device)
        if is_plain:
            loader = plain_finetune.make_loader(batch.paths, range(len(batch)), 224, 32, False)
            plain_finetune.compute_features(model, loader, device)
        else:
            with use_feature_device(device):
                extract_features(batch, backbone, {})
    return (read_clock(device) - start) / len(images)


def measure_peak_megabytes(case, device):
    """Return the peak memory of a short run of `case`, from decoding to scoring."""
    from wudabench.engine.cohort_training import train_cohort

    retain_freed_memory()
    with patch("wudabench.engine.scoring.SOURCE_CHECK_SAMPLE_COUNT", 64):
        overrides = {"epochs": 1, "iterations": 2, "statistics_rows": 64} | case["settings"]
        train_cohort([make_run(case, **overrides)], device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


MEASUREMENTS = {
    "plain training": time_plain_training,
    "wudabench training": time_wudabench_training,
    "plain features": lambda case, device: time_features(case, device, is_plain=True),
    "wudabench features": lambda case, device: time_features(case, device, is_plain=False),
    "memory": measure_peak_megabytes,
}


def measure_in_subprocess(name, case):
    """Return `MEASUREMENTS[name]` for `case`, from a new process with a temporary cache."""
    command = [sys.executable, "-m", "benchmarks.finetune", "--child", name, json.dumps(case)]
    environment = os.environ | {"WUDABENCH_CACHE": f"{case['directory']}/cache"}
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment).stdout
    return float(output.splitlines()[-1])


def run_child(name, case):
    defer_unused_metrics()
    import torch

    device = torch.device(case["device"])
    if device.type == "cpu":
        torch.set_num_threads(1)
    print(MEASUREMENTS[name](case, device))


def print_speed_row(label, work, case):
    plain, ours = (measure_in_subprocess(f"{name} {work}", case) for name in ("plain", "wudabench"))
    print(f"| {label} | {1000 * ours:.1f} | {1000 * plain:.1f} | {plain / ours:.2f} |", flush=True)


def run_benchmark(parts=("standard", "paper", "features", "memory"), iteration_count=None):
    """Print the rows of `parts`. `iteration_count` replaces that of `ITERATION_COUNTS`."""
    from wudabench.data.registry import DATASETS
    from wudabench.engine.devices import describe_device, find_devices

    device = find_devices("auto")[0]
    with tempfile.TemporaryDirectory() as directory:
        task, data_name = TASK, "Office-31 A→W"
        paths = [*DATASETS["office31-amazon"].paths, *DATASETS["office31-webcam"].paths]
        if not all(path.exists() for path in paths):
            counts = dict.fromkeys(IMAGE_SIZES, IMAGE_COUNT)
            task, data_name = write_task(Path(directory), counts, IMAGE_SIZES), "generated JPEGs"
        common = {"directory": directory, "task": task, "device": str(device)}
        common["iterations"] = iteration_count or ITERATION_COUNTS[device.type]
        cases = {
            profile: common | {"profile": profile, "architecture": architecture}
            for profile, architecture in ARCHITECTURES.items()
        }
        print(f"\n{describe_device(device)}; {data_name}\n")
        print("| Work | wudabench, ms | TLlib's loop, ms | × TLlib's |\n|---|--:|--:|--:|")
        for profile, case in cases.items():
            if profile in parts:
                print_speed_row(f"an iteration of DANN at `{profile}`", "training", case)
        if "features" in parts:
            print_speed_row("an image's frozen ResNet-50 features", "features", cases["paper"])
        if "memory" in parts:
            counts = {
                "source": LARGE_IMAGE_COUNT - LARGE_TARGET_COUNT,
                "target": LARGE_TARGET_COUNT,
            }
            task = write_task(Path(directory, "large"), counts, dict.fromkeys(counts, 32))
            changes = {"task": task, "device": "cpu", "settings": {"image_size": 224}}
            megabytes = measure_in_subprocess("memory", cases["standard"] | changes)
            print(
                f"\nPeak memory on a CPU, for {LARGE_IMAGE_COUNT:,} generated images at "
                f"`standard` with image_size=224: {megabytes:.0f} MB"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default="standard,paper,features,memory")
    parser.add_argument("--iterations", type=int)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        name, case_json = options.child
        run_child(name, json.loads(case_json))
    else:
        run_benchmark(options.parts.split(","), options.iterations)


if __name__ == "__main__":
    main()
