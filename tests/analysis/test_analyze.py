"""The command `analyze` and its page."""

import base64
import io
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from msgspec.structs import replace
from PIL import Image

import wudabench
from tests.helpers import make_smoke_runs
from wudabench.analysis.page import render_analysis
from wudabench.analysis.samples import make_previews
from wudabench.cli import main
from wudabench.engine.diagnostics import RunDescription, RunDiagnostics
from wudabench.io.images import ImageFiles
from wudabench.sweep.worker import make_crash_result

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork", "error:constrained_layout"),
    pytest.mark.usefixtures("working_directory"),
]
MARKUP = "<script>alert(1)</script>"
COMMAND = ["analyze", "--profile=smoke", "--device=cpu"]


class Page(HTMLParser):
    """The tags, addresses and visible text of the page `html`."""

    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.addresses = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def write_table_task():
    generator = np.random.default_rng(0)
    for name in ("source", "target"):
        labels = generator.choice([MARKUP, "$x^$"], 40)
        columns = {"<b>size": generator.normal(size=40), "label": labels}
        pd.DataFrame(columns | {"count": generator.integers(9, size=40)}).to_csv(
            f"{name}.csv", index=False
        )
    Path("task.yaml").write_text(
        "tasks: {rows: {source: a, target: b}}\n"
        "data: {a: {train: source.csv, label: label}, b: {train: target.csv, label: label}}\n"
        "noise: [S20]\nsettings: {network: shallow, widths: [8], epochs: 2, iterations: 2}\n"
    )


def test_page_explains_a_stored_run_without_changing_its_result(monkeypatch):
    write_table_task()
    assert main(["run", "--tasks=task.yaml", "--methods=dann", "--seed=0", *COMMAND[1:]]) == 0
    (result_path,) = Path("results/store").glob("*.json")
    stored = result_path.read_bytes()
    command = [*COMMAND, "--task=task.yaml", "--method=dann"]
    assert main(command) == 0
    assert result_path.read_bytes() == stored

    page_path = Path("results/analysis/rows_S20_dann_smoke_seed0.html")
    html = page_path.read_text("utf-8")
    page = Page(html)
    assert all(address.startswith("data:") for address in page.addresses)
    assert not re.search(r"url\(|@import", html)
    assert MARKUP in page.text and MARKUP not in html and "<b>size" not in html
    assert f"{wudabench.load_results('results/store').accuracy[0]:.1f}%" in page.text
    assert "second training" not in page.text
    assert "does not expose pseudo-labels" in page.text

    run = wudabench.load_run("results/store", task="rows")
    target = pd.read_csv("target.csv")
    assert [run.class_names[label] for label in run.labels] == target.label.tolist()
    first_error = run.find_confident_errors(1)[0]
    preview = page.text.partition(f"sample {first_error}\n")[2]
    assert f"count: {target['count'][first_error]}" in preview.partition("True:")[0]

    monkeypatch.setattr("wudabench.analysis.training.run_locally", None)
    assert main(command) == 0
    assert page_path.read_text("utf-8") == html


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task=office31"], "must name one task"),
        (["--task=books-dvd", "--out=page.pdf"], "--out must be an .html file"),
        (["--task=books-dvd", "--out=notes.html"], "was not written by wudabench"),
    ],
)
def test_invalid_input_is_rejected_before_training(arguments, message, capsys):
    Path("notes.html").write_text("notes")
    assert main([*COMMAND, "--method=dann", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path("results").exists()


def test_page_of_a_diverged_run_with_many_classes_says_what_is_absent():
    (run,) = make_smoke_runs("dann")
    labels = np.arange(200) % 100
    features = np.full((200, 3), np.nan, np.float32)
    arrays = dict.fromkeys(("labels", "source_labels", "noisy_labels", "source_indices"), labels)
    arrays |= {"features": features, "source_features": features}
    description = RunDescription(tuple(map(str, range(100))), None, {"accuracy": [1.0]})
    diagnostics = RunDiagnostics(np.full((200, 100), np.nan, np.float32), arrays, description)
    result = replace(make_crash_result(run, "", "CPU"), status="diverged", accuracy=1.0)
    page = Page(render_analysis(run, result, diagnostics))
    assert "table" not in page.tags
    for text in ("This run diverged", "features are not finite", "not expose which source"):
        assert text in page.text
    assert not re.search(r"\bnan\b", page.text)


def test_previews_show_the_requested_samples():
    indices = np.array([2, 0])
    pixels = np.arange(3, dtype=np.uint8)[:, None, None] * np.full((3, 300, 600), 100, np.uint8)
    paths = np.array([Path(f"{index}.png") for index in range(3)])
    for image, path in zip(pixels, paths):
        Image.fromarray(image).save(path)
    for images in (pixels, ImageFiles(paths)):
        contents = [preview.image_uri.split(",")[1] for preview in make_previews(images, indices)]
        thumbnails = [Image.open(io.BytesIO(base64.b64decode(content))) for content in contents]
        assert thumbnails[0].size == (224, 112)
        assert [np.mean(image) for image in thumbnails] == pytest.approx([200, 0], abs=2)

    previews = make_previews(np.array(["a", "b", "c" * 1000], object), indices)
    assert [preview.text for preview in previews] == ["c" * 600 + "…", "a"]
    previews = make_previews(scipy.sparse.csr_matrix([[0, 0, 0], [1, 1, 1], [2, 0, 5]]), indices)
    assert [preview.fields for preview in previews] == [[("#2", "5"), ("#0", "2")], []]
