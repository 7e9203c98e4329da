"""The documented commands run, links resolve, and quoted results are the published ones."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from tests.report.test_latex import compile_latex
from wudabench.cli import main
from wudabench.report.builder import make_report
from wudabench.report.plotting import RenderedFigure
from wudabench.report.published import select_cited_files
from wudabench.store import read_results

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "sh")], ids=lambda page: page.name
)
@pytest.mark.slow
def test_documented_commands_succeed(page, tmp_path, monkeypatch):
    """Run the blocks marked `sh`, except `make`, which CI calls. Others are marked `text`."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("data"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WUDABENCH_DATA", "no-data")
    for line in "".join(find_code_blocks(page, "sh")).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            runpy.run_path(arguments[0], run_name="__main__")
        elif program == "wudabench":
            assert main(arguments) == 0, line
        else:
            assert program in ("make", "source"), line
    for code in find_code_blocks(page, "python"):
        if code.startswith("import"):
            exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in anchors


@pytest.mark.parametrize(
    "name", ["README.md", "docs/protocol.md", "docs/results.md", "docs/swallowtail.md"]
)
def test_quoted_numbers_occur_in_their_cited_reports(name):
    """Check each paragraph or table against the `<!-- from FILE… -->` comment above it."""
    quotes = re.findall(
        r"<!-- from (.*?) -->\n+(.*?)(?:\n\n|\Z)", (ROOT / name).read_text(), re.DOTALL
    )
    assert quotes
    for files, text in quotes:
        published = "".join((ROOT / file).read_text() for file in files.split())
        numbers = set(re.findall(r"\d+\.\d+", text))
        assert numbers, files
        assert numbers - set(re.findall(r"\d+\.\d+", published)) == set(), files


@pytest.mark.slow
def test_published_reports_match_a_redraw_and_all_tables_compile(monkeypatch, tmp_path):
    monkeypatch.setattr(RenderedFigure, "_render", lambda *arguments: b"")
    monkeypatch.setattr("wudabench.report.page._encode_png", lambda figure: "")
    directory = ROOT / "reports"
    results = read_results(directory / "runs.jsonl.gz")
    files, used_results = make_report(results, directory)
    assert len(used_results) == len(results), "the recipes no longer define some published runs"
    cited_files = select_cited_files(files, directory, [ROOT / "README.md", ROOT / "docs"])
    expected_paths = {path for path, content in cited_files.items() if content is not None}
    input_paths = {directory / "runs.jsonl.gz", directory / "tuning-trials.csv"}
    actual_paths = {path for path in directory.rglob("[!.]*") if path.is_file()} - input_paths
    assert actual_paths == expected_paths, "run `make publish`"
    for path in expected_paths:
        if path.suffix != ".png":
            actual = re.sub(rb'(?<=;base64,)[^"]+', b"", path.read_bytes())
            assert actual == files[path], "run `make publish`"
    # This comes last, because it skips the test without pdflatex.
    sources = [content for path, content in files.items() if content and path.suffix == ".tex"]
    compile_latex([source.decode() for source in sources if b"{table}" in source], tmp_path)
