import os
import signal

import pytest
import torch

from wudabench.errors import USER_MODULES
from wudabench.utils.runtime import defer_unused_metrics, raise_gc_threshold

defer_unused_metrics()
raise_gc_threshold()

# No test may reach a real host.
os.environ.update(WUDABENCH_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("WUDABENCH_MIRROR", None)


def pytest_configure(config):
    # A shell's background job inherits an ignored SIGINT, and the tests of Ctrl-C would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Once autograd has seen a GPU, a fork cannot use autograd, and many tests fork.
    if config.option.markexpr != "gpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")


@pytest.fixture(autouse=True, scope="session")
def single_thread():
    from wudabench.engine.trainer import use_single_thread

    with use_single_thread():
        yield


@pytest.fixture(autouse=True)
def empty_user_modules():
    """Start as a sweep's child process does: another test's globals could prevent checkpoints."""
    USER_MODULES.clear()


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Run the test in `tmp_path`."""
    monkeypatch.chdir(tmp_path)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
