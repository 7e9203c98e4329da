"""The API reference builds, and the tutorial runs and uses only names that the reference has."""

import os
import re
import runpy
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import wudabench

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("working_directory")]


def read_tutorial():
    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", as_version=4)
    return notebook, [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_reference_documents_every_export_and_every_name_in_the_tutorial(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["build_reference.py", "reference"])
    runpy.run_path(str(ROOT / "docs/build_reference.py"), run_name="__main__")
    index = Path("reference/wudabench.html").read_text()
    for name in wudabench.__all__:
        section = re.search(rf'<section id="{name}">.*?</section>', index, re.S)[0]
        assert 'class="docstring"' in section, name
    pages = "".join(path.read_text() for path in Path("reference").rglob("*.html"))
    code = "\n".join(cell.source for cell in read_tutorial()[1])
    assert "from wudabench" not in code
    assert set(re.findall(r"wudabench\.(\w+)", code)) <= set(wudabench.__all__)
    attributes = re.findall(r"\b(?:networks|table|batch|source|target|datamodule)\.(\w+)", code)
    assert set(attributes) <= set(re.findall(r'id="\w+\.(\w+)"', pages))


def test_tutorial_writes_a_latex_table():
    notebook, cells = read_tutorial()
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    checks = "assert set(frame.status) == {'done'}\n"
    checks += (
        "assert scores['ece'] == frame.query('method == \"RobustInfo\" and seed == 0').ece.item()"
    )
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    environment = os.environ | {"PROFILE": "smoke", "PYTHONPATH": str(ROOT), "IPYTHONDIR": "."}
    NotebookClient(notebook, timeout=300).execute(env=environment)
    latex = Path("results/robust-info.tex").read_text()
    assert all(name in latex for name in (r"\begin{table}", "B-Net", "RobustInfo", "RobustOnly"))
    outputs = [output.get("text", "") for cell in cells for output in cell.outputs]
    assert "of 4 runs |" in "".join(outputs)
