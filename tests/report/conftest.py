import pytest


@pytest.fixture
def no_figures(monkeypatch):
    """Make `make_report` skip its figures, which take most of its time."""
    for function_name in ("draw_figure", "draw_diagnostics", "draw_ranks"):
        monkeypatch.setattr(f"wudabench.report.builder.{function_name}", lambda *arguments: None)
