"""Through the fake CUDA device, `check` detects each type of fault that fails on a real GPU."""

import pytest

from wudabench.engine import checks

SOURCE_TEMPLATE = """
import torch
from wudabench.methods.single_network import SingleNetwork

class Injected(SingleNetwork):
    def __init__(self, networks):
        super().__init__(networks)
        self.count = 0
        self.on_host = torch.ones(1)
        torch.injected = 0
        self.register_buffer("mean", torch.zeros(1))

    def loss(self, features, logits, batch):
        loss = super().loss(features, logits, batch)
        {}
        return loss
"""
# A faulty line, and a fragment of the expected message.
FAULTS = {
    "loss = loss * self.on_host": "different devices",
    "loss = loss * torch.ones(1)": "different devices",
    "loss = loss * torch.tensor([2.0], device=loss.device)": "copy between",
    "loss = loss * self.on_host.to(self.device)": "copy between",
    "loss = loss * (loss.sum().item() > 0)": "reading a tensor's value",
    "loss = loss if loss.isfinite().all() else 0 * loss": "reading a tensor's value",
    "loss = loss + 0 * logits[logits > 0].sum()": "by a mask",
    "batch.labels.unique()": "synchronises with the GPU",
    "batch.labels.tolist()": "tolist",
    "batch.labels.numpy()": "NumPy",
    "torch.injected += 1; loss = loss * torch.injected": "different result",
}
VALID_LINES = [
    "self.count += 1; loss = loss * self.count",
    "self.mean = self.mean + 1; loss = loss * self.mean",
    "self.mean += 1; loss = loss * self.mean * torch.tensor(2.0)",
    "loss = loss * torch.nn.functional.one_hot(batch.labels.abs(), 2).sum((1, 2))",
    "loss = loss * torch.ones(1, device=loss.device) * loss.new_ones(1)",
]


def check_line(line, directory, monkeypatch, source=SOURCE_TEMPLATE):
    """Check a method that contains `line`, and return the result of the CUDA check."""
    (directory / "injected.py").write_text(source.format(line))
    (directory / "injected.yaml").write_text("class_path: injected.py:Injected")
    monkeypatch.setattr(checks, "TASK_BY_NETWORK", {"shallow": "books-dvd"})
    monkeypatch.setitem(checks.CHECK_SETTINGS, "epochs", 1)
    *other_results, cuda_result = checks.check_method(str(directory / "injected.yaml"))
    assert all(passed for passed, _ in other_results)
    return cuda_result


@pytest.mark.parametrize("line", FAULTS)
def test_check_reports_the_fault_and_its_line(line, tmp_path, monkeypatch):
    passed, message = check_line(line, tmp_path, monkeypatch)
    assert not passed
    assert FAULTS[line] in message
    assert "different result" in message or "injected.py:15" in message


@pytest.mark.parametrize("line", VALID_LINES)
def test_check_passes_operations_that_cuda_allows(line, tmp_path, monkeypatch):
    assert check_line(line, tmp_path, monkeypatch).passed


def test_non_capturable_method_may_read_tensor_values(tmp_path, monkeypatch):
    source = SOURCE_TEMPLATE + "\n    capturable = False\n"
    assert check_line("self.count += loss.sum().item()", tmp_path, monkeypatch, source).passed
