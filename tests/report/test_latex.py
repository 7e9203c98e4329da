"""LaTeX output compiles with pdflatex and fits the page, whatever its labels and size."""

import random
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import yaml

from tests.report.test_report import SMALL_TABLE, UNSAFE_LABEL, make_results
from wudabench.errors import UserError
from wudabench.recipes.tables import check_latex_label, get_built_in_table, read_table_config
from wudabench.report.figures import draw_figure
from wudabench.report.latex import format_latex
from wudabench.report.latex_text import COMMANDS, escape_latex
from wudabench.report.layout import Entry, Layout, Table
from wudabench.report.query import ResultIndex
from wudabench.report.tables import TableBuilder
from wudabench.report.writers import make_figure_files
from wudabench.utils.outputs import write_outputs

LABELS = [
    UNSAFE_LABEL,
    "λ=0 → τ≥½",
    "[Müller] ~x^2 “é” ệ ά",
    "*注意 й 🦋",
    "a\nb\n\nc\t^^M\x00\x7f",
    "W" * 120,
    "a long label " * 20,
]


def compile_latex(sources, directory):
    """Compile `sources` in one document, and assert that nothing is missing or overflows."""
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    document = "\n\\clearpage\n".join([preamble, *sources, r"\end{document}"])
    (directory / "all.tex").write_text(document, "utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "-draftmode", "all.tex"]
    process = subprocess.run(command, cwd=directory, capture_output=True)
    log = (directory / "all.log").read_text("latin-1")
    assert process.returncode == 0, log[-1000:]
    assert re.findall("(?:Overfull|.*Float too large|Missing character).*", log) == []


def write_method_recipes(directory, labels):
    paths = [directory / f"method{index}.yaml" for index in range(len(labels))]
    for path, label in zip(paths, labels):
        path.write_text(yaml.safe_dump({"extends": "dan", "label": label}))
    return tuple(map(str, paths))


def test_wide_long_and_oddly_labelled_outputs_compile_and_fit(tmp_path):
    generator = random.Random(0)
    labels = [*LABELS, *(f"Method {index}" for index in range(21 - len(LABELS)))]
    methods = write_method_recipes(tmp_path, labels)
    rows = get_built_in_table("table5").rows[::3]
    rows = tuple(replace(row, label=label) for row, label in zip(rows, LABELS))
    config = replace(SMALL_TABLE, title=LABELS[1], rows=rows, methods=methods, champion=methods[0])
    index = ResultIndex(make_results(config, lambda run: generator.uniform(0, 100)), "paper")
    tables = TableBuilder(config, index).build_tables()
    tables.append(TableBuilder(config, index, Layout(transpose=True)).build_main_table())
    assert len(tables) == 4

    characters = [*COMMANDS, *map(chr, range(0x250)), *map(chr, range(0x2000, 0x2200, 3))]
    generator.shuffle(characters)
    texts = ["".join(characters[start : start + 5]) for start in range(0, len(characters), 5)]
    text_rows = [[Entry(text), Entry(text, bold=True)] for text in texts]
    caption = " ".join(texts[:40])
    tables.append(Table("all", "", caption, ["", ""], text_rows, [], provenance="".join(texts)))
    sources = list(map(format_latex, tables))
    assert sources[-1].count(r"\begin{table}") > 1

    figure_config = replace(config, kind="by-noise", rows=rows[:1], methods=methods[:2])
    write_outputs(make_figure_files(draw_figure(figure_config, index), tmp_path / "figures"))
    compile_latex([*sources, r"\input{figures/small}"], tmp_path)
    assert r"\newlabel{tab:small-tests}{{2}" in (tmp_path / "all.aux").read_text()


def test_wide_table_is_split_into_blocks_that_keep_every_cell():
    values = [[f"{10 * row + column}.00 ± 1.00" for column in range(21)] for row in (1, 5)]
    rows = [[Entry("Row"), *map(Entry, row)] for row in values]
    source = format_latex(Table("wide", "Table 5: wide", "", ["", *"m" * 21], rows, []))
    assert re.findall(r"\\begin\{tabular\}\{(lr+)\}", source) == ["l" + "r" * 7] * 3
    actual = re.findall(r"(\d+\.00)\{\\scriptsize", source)
    assert sorted(actual) == sorted(text.split()[0] for row in values for text in row)
    assert r"\caption{Wide." in source


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("λ=0", r"$\lambda$=0"),
        ("$x_1$", r"\$x\_1\$"),
        ("Mu\u0308ller²", r"M\"{u}ller\textsuperscript{2}"),
        ("B-Net-2 (-0.5) a--b", "B-Net-2 ($-$0.5) a-{}-b"),
        ("蝶", "{[}U+8776]"),
    ],
)
def test_text_is_escaped_literally(text, expected):
    assert escape_latex(text) == expected


@pytest.mark.parametrize("transpose", [False, True])
def test_latex_label_replaces_the_label_only_in_latex(transpose, tmp_path):
    (tmp_path / "zero.yaml").write_text("extends: dan\nlabel: λ=0\nlatex_label: $\\lambda_t=0$")
    (tmp_path / "table.yaml").write_text(
        "methods: [dan]\nreferences: [zero.yaml]\n"
        "rows: [{tasks: [books-dvd], label: rho, latex_label: $\\rho$}]"
    )
    config = read_table_config(tmp_path / "table.yaml")
    index = ResultIndex(make_results(config, lambda run: 70.0), "paper")
    table = TableBuilder(config, index, Layout(transpose)).build_main_table()
    assert r"{$\lambda_t=0$$^\dagger$}" in format_latex(table)
    assert r"{$\rho$}" in format_latex(table)
    assert {"λ=0†", "rho"} <= {*table.header, *(row[0].text for row in table.rows)}


def test_latex_label_is_rejected_only_if_it_cannot_compile():
    for source in (r"$a_{1}^2$", r"\(a_1\)", r"50\% \& \{", r"\ensuremath{a_1}", ""):
        check_latex_label(source)
    for source in ("{a", "}a{", "$a", "50%", "a & b", "a_1"):
        with pytest.raises(UserError, match="`latex_label`"):
            check_latex_label(source)
