"""The key of a class in memory follows the code and values that it uses, and nothing else."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from wudabench.errors import UserError
from wudabench.recipes import loader
from wudabench.recipes.class_checksum import ClassChecksum

NOTEBOOK = """
import dataclasses, enum, functools, math
import numpy as np
import torch
import torch.nn.functional as F

UNUSED = 1
SCALE = 2.0
TABLE = {"names": {"a", "b", "c"}, "array": np.arange(3), "tensor": torch.ones(2)}
TEACHER = torch.nn.Sequential(torch.nn.ReLU())
ACTIVATION = math.sin

class Mode(enum.Enum):
    FAST = 1

@dataclasses.dataclass
class Options:
    margin: float = 0.5

def make_shift(amount):
    return lambda x: x + amount
shift = make_shift(3)

@functools.cache
def count_down(n):
    return count_down(n - 1) if n > 0 else 7

@torch.no_grad()
def compute_loss(x, y, power=2):
    total = F.relu(x) * SCALE
    try:
        total = max(total, y)
        pass
    except ValueError:
        return 0
    return [shift(total) ** power for _ in TABLE]

class Base(torch.nn.Module):
    @property
    def width(self):
        return 16

class Model(Base):
    RATE = 0.1
    def forward(self, x):
        return compute_loss(x, Options()), count_down(2), Mode.FAST, TEACHER, ACTIVATION
"""


def define_class(source, name="Model"):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace[name]


def compute_checksum(source):
    return ClassChecksum(define_class(source)).checksum


def edit_notebook(old, new):
    assert old in NOTEBOOK
    return NOTEBOOK.replace(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2.0", "SCALE = 2.5"),
        ("RATE = 0.1", "RATE = 0.2"),
        ("return 16", "return 17"),
        ("else 7", "else 8"),
        ("n > 0", "n >= 0"),
        ("power=2", "power=3"),
        ("make_shift(3)", "make_shift(4)"),
        ("F.relu", "F.gelu"),
        ("max(total, y)", "max(y, total)"),
        ("math.sin", "math.cos"),
        ("nn.ReLU", "nn.Tanh"),
        ("np.arange(3)", "np.arange(1, 4)"),
        ("torch.ones(2)", "torch.zeros(2)"),
        ('"c"}', '"d"}'),
        ("= 0.5", "= 0.6"),
        ("FAST = 1", "FAST = 2"),
        ("torch.no_grad()", "torch.enable_grad()"),
        ("    total = F.relu(x) * SCALE\n    try:", "    try:\n        total = F.relu(x) * SCALE"),
    ],
)
def test_checksum_changes_with_what_the_class_uses(old, new):
    assert compute_checksum(edit_notebook(old, new)) != compute_checksum(NOTEBOOK)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("UNUSED = 1", "UNUSED = (x for x in [1])\ndef unused(): pass\n\n"),
        ("    RATE", '    """A docstring."""\n    # A comment.\n    RATE'),
        ("power=2):", 'power: int = 2):\n    """A docstring."""'),
        ("max(total, y)", "max(\n            total,\n            y,\n        )"),
        ("        pass\n", ""),
        ("import torch.nn.functional as F", "F = torch.nn.functional"),
    ],
)
def test_checksum_ignores_layout_and_unused_globals(old, new):
    assert compute_checksum(edit_notebook(old, new)) == compute_checksum(NOTEBOOK)


def test_checksum_is_the_same_in_another_process():
    source = (
        "NAMES = set('abcdef')\nclass Model:\n    def f(self, x): return NAMES, x in {'g', 'h'}"
    )
    script = f"{source}\nfrom wudabench.recipes.class_checksum import *\n"
    script += "print(ClassChecksum(Model).checksum)"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == compute_checksum(source)


@pytest.mark.parametrize("statement", ["return helper.get()", "import helper; return helper.get()"])
def test_local_module_counts_and_travels_as_it_is_in_memory(statement, tmp_path, monkeypatch):
    Path(tmp_path / "helper.py").write_text("VALUE = 1\ndef get(): return VALUE")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "helper", raising=False)
    source = f"import helper\nclass Model:\n    def f(self): {statement}"
    checksum = compute_checksum(source)
    sys.modules["helper"].VALUE = 2
    assert compute_checksum(source) != checksum

    reference = loader.snapshot_class(loader.register_class(define_class(source)))
    copy = pickle.loads(pickle.dumps(reference))
    monkeypatch.setattr(loader, "_classes_by_path", {})
    assert copy.identity == reference.identity
    assert copy.load()().f() == 2
    del sys.modules["helper"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("stream = (x for x in [1])\nclass Model:\n    f = lambda self: stream", "`stream`, a gen"),
        ("class Model:\n    f = lambda self, name: globals()[name]", "calls `globals`"),
    ],
)
def test_value_that_a_key_cannot_cover_is_named(source, message):
    with pytest.raises(UserError, match=message):
        compute_checksum(source)
