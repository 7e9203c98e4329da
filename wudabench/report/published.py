"""The seeds that `--published` uses, and the outputs that `--cited-by` selects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from wudabench.recipes.tables import TableConfig
from wudabench.report.query import ResultIndex, count_shared_seeds

# The files of a directory in which citations are searched.
DOCUMENT_SUFFIXES = (".md", ".tex")


def limit_to_published_seeds(config: TableConfig, index: ResultIndex) -> TableConfig | None:
    """Return `config` with each row limited to the seeds that its cells in `index` share.

    A row without results gets the fewest seeds of the other rows. Return None if no row has any.
    """
    seed_counts = [
        count_shared_seeds(index.get_cell(row, method) for method in config.methods)
        or count_shared_seeds(index.get_cell(row, method) for method in config.references)
        for row in config.rows
    ]
    if not any(seed_counts):
        return None
    fewest = min(filter(None, seed_counts))
    rows = [
        replace(row, seeds=seed_count or min(fewest, row.seeds or fewest))
        for row, seed_count in zip(config.rows, seed_counts)
    ]
    return replace(config, rows=tuple(rows))


def select_cited_files(
    files: Mapping[Path, bytes | None], output_directory: Path, document_paths: Sequence[Path]
) -> dict[Path, bytes | None]:
    """Return `files` with None, which deletes it, for each one that is not the page or cited.

    A document, or one in a directory of `document_paths`, cites a file if it contains its path
    from the name of `output_directory` on, as in reports/paper/table5.md.
    """
    documents = [path for path in document_paths if path.is_file()]
    for path in document_paths:
        documents += [file for suffix in DOCUMENT_SUFFIXES for file in path.rglob(f"*{suffix}")]
    text = "\n".join(document.read_text("utf-8", errors="replace") for document in documents)
    selected_files = {}
    for path, content in files.items():
        citation = Path(output_directory.resolve().name, path.relative_to(output_directory))
        is_selected = path.suffix == ".html" or citation.as_posix() in text
        selected_files[path] = content if is_selected else None
    return selected_files
