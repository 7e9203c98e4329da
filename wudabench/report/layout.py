"""The format-independent content of a table, and the options that control its layout."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

# The suffix of a reference method's label.
REFERENCE_MARK = "†"


class Layout(NamedTuple):
    """How outputs are presented.

    Attributes:
        transpose: Whether a table has a row for each method, instead of a column.
        short_caption: Whether a caption's provenance has only the profile, data and seeds.
    """

    transpose: bool = False
    short_caption: bool = False


DEFAULT_LAYOUT = Layout()


class Entry(NamedTuple):
    """One displayed cell: its unescaped `text`, and whether it is `bold`."""

    text: str
    bold: bool = False


@dataclass(frozen=True)
class Table:
    """A table that `writers` can format. All text is unescaped.

    Attributes:
        name: The stem of its file names.
        title: The heading above it.
        caption: The text below it.
        header: The column headings.
        rows: The displayed cells.
        records: The same content for CSV, with numbers unformatted. The first is the header.
        footer_row_count: The number of final rows, such as an average, that a line sets off.
        label_column_count: The number of leading columns that hold labels.
        latex_labels: By displayed text, the LaTeX source that replaces it in a .tex file.
        provenance: The full provenance text, of which `caption` may have only a part.
    """

    name: str
    title: str
    caption: str
    header: list[str]
    rows: list[list[Entry]]
    records: list[list[Any]]
    footer_row_count: int = 0
    label_column_count: int = 1
    latex_labels: Mapping[str, str] = field(default_factory=dict)
    provenance: str = ""

    def transpose(self, footer_row_count: int) -> "Table":
        """Return the table with its rows as columns, and the given `footer_row_count`."""
        header, *rows = zip(map(Entry, self.header), *self.rows)
        return replace(
            self,
            header=[entry.text for entry in header],
            rows=[list(row) for row in rows],
            footer_row_count=footer_row_count,
        )
