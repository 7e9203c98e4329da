"""Which libraries the command imports, and when."""

import subprocess
import sys

import pytest

PROGRAM = """
import shlex, sys
from wudabench.cli import main
for line in sys.argv[1:]:
    assert main(shlex.split(line)) == 2, line
    assert not {"torch", "pandas", "sklearn", "matplotlib"} & sys.modules.keys(), line
"""
INVALID_COMMANDS = [
    "table 9",
    "table 1 --methods nope",
    "table 1 --set tau=abc",
    "table 1 --device nope",
    "table grid --tasks nope --methods dann",
    "all --methods nope",
    "run --tasks books-dvd --methods dann --noise X9",
    "tune --tasks books-dvd --methods linear",
    "check nope",
    "fit --source . --target nope.csv --out model",
    "fit --source . --target . --out model --backbone ./nope",
    "predict --model nope --input .",
]


def test_invalid_command_is_rejected_without_importing_large_libraries(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM, *INVALID_COMMANDS],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("wudabench: ") == len(INVALID_COMMANDS)


@pytest.mark.parametrize("arguments", [["--help"], ["results", "--store=."]])
def test_help_and_results_import_neither_torch_nor_pandas(arguments, tmp_path):
    program = (
        "import atexit, sys; from wudabench.cli import main;"
        "atexit.register(lambda: print(sorted({'torch', 'pandas'} & sys.modules.keys())));"
        "sys.exit(main())"
    )
    command = [sys.executable, "-c", program, *arguments]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.splitlines()[-1] == "[]"


@pytest.mark.slow
def test_cli_imports_without_lazy_imports_or_optional_libraries():
    """These are the conditions of `make gpu-check` on a machine with Python 3.12."""
    blocked_modules = "wandb submitit timm pint imagecodecs pooch openpyxl"
    program = (
        "import sys; sys.set_lazy_imports_filter(lambda *_: False);"
        f"sys.modules.update(dict.fromkeys({blocked_modules!r}.split()));"
        "import wudabench.cli; assert 'torch' in sys.modules"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
def test_lightning_import_defers_backbone_libraries_and_keeps_all_metrics():
    program = (
        "import sys; from wudabench.cli import main; main(['table', '9']);"
        "import pytorch_lightning, torchmetrics;"
        "assert not {'torchvision', 'transformers'} & sys.modules.keys();"
        "assert issubclass(torchmetrics.image.TotalVariation, torchmetrics.Metric)"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
