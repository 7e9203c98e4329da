"""Figures stay readable with many methods, and keep their provenance outside the image."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.text import Text
from msgspec import structs
from PIL import Image

from tests.report.test_latex import write_method_recipes
from tests.report.test_report import make_results
from wudabench.recipes.tables import Row, TableConfig
from wudabench.report.figures import draw_figure
from wudabench.report.query import ResultIndex
from wudabench.report.writers import make_figure_files
from wudabench.utils.outputs import is_generated_file, write_outputs

ROW = Row("Books", ("books-dvd",), ("S20", "S45"))
CONFIG = TableConfig("plot", "Mean accuracy", (ROW,), ("dan", "bnet"), kind="by-noise")


def make_scored_results(config):
    """Return results whose accuracy rises with the method's index, and whose ECE is its tenth."""
    names = [Path(method).stem for method in config.columns]

    def get_accuracy(run):
        return 90.0 - run.noise.percent + names.index(run.setup.method.name) + run.seed

    return [
        structs.replace(
            result,
            metrics={"ece": result.accuracy / 10},
            curves={"accuracy": [0, result.accuracy], "ece": [0, result.accuracy / 10]},
        )
        for result in make_results(config, get_accuracy)
    ]


@pytest.fixture
def large_config(tmp_path):
    methods = write_method_recipes(tmp_path, [f"M{index}" for index in range(21)])
    return replace(CONFIG, methods=methods)


def test_provenance_is_in_the_metadata_and_caption_and_is_not_drawn(tmp_path):
    results = make_scored_results(CONFIG)
    figure = draw_figure(CONFIG, ResultIndex(results, "paper"))
    files = make_figure_files(figure, tmp_path)
    png, pdf, latex = files.values()
    provenance = "Profile paper. Data: books, dvd. Seeds: 2. Hardware: a machine."
    assert Image.open(io.BytesIO(png)).info["Description"] == provenance
    assert f"/Subject ({provenance})".encode() in pdf
    assert provenance in latex.decode().partition(r"\caption")[2]
    assert not any("Profile" in text.get_text() for text in figure.figure.findobj(Text))
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
    write_outputs(files)
    assert all(map(is_generated_file, files))
    redrawn = draw_figure(CONFIG, ResultIndex(results[::-1], "paper"))
    assert make_figure_files(redrawn, tmp_path) == files


@pytest.mark.parametrize(
    ("metric", "scale", "order"), [("accuracy", 1, range(20, -1, -1)), ("ece", 0.1, range(21))]
)
def test_many_methods_by_noise_become_a_ranked_dot_plot(metric, scale, order, large_config):
    index = ResultIndex(make_scored_results(large_config), "paper", metric=metric)
    (panel,) = draw_figure(large_config, index).figure.axes
    assert [label.get_text() for label in panel.get_yticklabels()] == [f"M{i}" for i in order]
    assert [line.get_label() for line in panel.lines] == ["S20", "S45"]
    assert panel.lines[0].get_xdata() == pytest.approx(scale * (70.5 + np.array(order)))


def test_many_methods_by_epoch_have_distinct_colours_in_each_panel(large_config):
    config = replace(large_config, kind="by-epoch")
    index = ResultIndex(make_scored_results(config), "paper", metric="ece")
    figure = draw_figure(config, index)
    assert figure.title == "Mean expected calibration error"
    panels = figure.figure.axes
    assert [len({line.get_color() for line in panel.lines}) for panel in panels] == [7, 7, 7]
    assert panels[0].lines[0].get_ydata() == pytest.approx([0, 5.8])


def test_caption_names_what_is_missing_and_the_rest_is_drawn():
    config = replace(CONFIG, methods=("dan", "bnet", "tcl", "atda"))
    results = [
        structs.replace(result, metrics={}) if result.method == "atda" else result
        for result in make_scored_results(config)
        if result.method != "tcl" and (result.method, result.noise) != ("dan", "S45")
    ]
    figure = draw_figure(config, ResultIndex(results, "paper", metric="ece"))
    assert "Partly not run: DAN. Not run: TCL. Not recorded: ATDA." in figure.caption
    dan, bnet = (line.get_ydata() for line in figure.figure.axes[0].lines)
    assert dan == pytest.approx([7.05, np.nan], nan_ok=True)
    assert bnet == pytest.approx([7.15, 4.65])
