"""Tables and figures as LaTeX floats that fit the page, using only booktabs and graphicx.

A wide table is split into blocks of columns, and a long one into several floats. Sizes are
estimated in characters and lines; each float is then scaled down to the line width if necessary.
"""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wudabench.report.latex_text import escape_latex, escape_paragraph
from wudabench.report.layout import Entry, Table

# `utils.outputs` recognises a generated file by this first line.
FIRST_LINE = r"% Needs \usepackage{booktabs,graphicx}"
# The width, in characters, above which a table is split. It scales to 6 pt type in `article`.
MAX_TABLE_WIDTH = 125
# The width that each block of a split table aims for, in characters.
BLOCK_WIDTH = 100
# A table with at most this many columns of values is never split by column.
MAX_UNSPLIT_COLUMNS = 6
# The space between two columns, in characters.
COLUMN_GAP = 2
# The lengths at which the text of a heading, and of any other cell, is wrapped.
HEADING_WIDTH = 14
CELL_WIDTH = 32
# The number of lines that a float may take, including its caption.
PAGE_LINES = 38
# The lines that remain for the body however long the caption is.
MIN_BODY_LINES = 8
# The length of a line of a caption, in characters.
CAPTION_WIDTH = 65
# A mean, followed by its standard deviation, which is set in smaller type.
DEVIATION_PATTERN = re.compile(r"(\d+\.\d+) ± (\d+\.\d+)")


class Box(NamedTuple):
    """LaTeX `source`, with its estimated `width` in characters and `height` in lines."""

    source: str
    width: int
    height: int


def format_latex(table: Table) -> str:
    """Return `table` as one or more LaTeX floats, of which the first has the caption."""
    caption = _format_caption(table.title, table.caption)
    caption_lines = math.ceil(len(table.title + table.caption) / CAPTION_WIDTH) + 1
    line_limit = max(PAGE_LINES - caption_lines, MIN_BODY_LINES)
    lines = [FIRST_LINE, *_format_comment(table.provenance)]
    for index, blocks in enumerate(_paginate(_make_blocks(table, line_limit), line_limit)):
        lines += [r"\begin{table}", r"\centering"]
        if index == 0:
            lines += [caption, _format_label("tab", table.name)]
        else:
            lines.append(r"\tablename~\thetable\ (continued)\par")
        lines += [
            r"\smallskip\small\setlength{\tabcolsep}{4pt}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            _stack_lines([block.source for block in blocks], "l", r" \\ \addlinespace" + "\n")
            + "}",
            r"\end{table}",
        ]
    return "\n".join([*lines, ""])


def format_latex_figure(name: str, title: str, caption: str, provenance: str) -> str:
    """Return a float with the image `name`.pdf, which may be in the directory of the .tex file."""
    return "\n".join(
        [
            FIRST_LINE,
            *_format_comment(provenance),
            r"\begin{figure}",
            r"\centering",
            rf"\IfFileExists{{\CurrentFilePath/{name}.pdf}}"
            r"{\graphicspath{{\CurrentFilePath/}}}{}",
            r"\includegraphics[width=\linewidth,height=0.6\textheight,keepaspectratio]"
            f"{{{name}.pdf}}",
            _format_caption(title, caption),
            _format_label("fig", name),
            r"\end{figure}",
            "",
        ]
    )


def _format_caption(title: str, caption: str) -> str:
    # Remove a prefix such as "Table 1: ", because LaTeX numbers floats itself.
    title = re.sub(r"^(?:Table|Figure) \d+: (.)", lambda match: match[1].upper(), title)
    return rf"\caption{{{escape_paragraph(f'{title}. {caption}')}}}"


def _format_label(prefix: str, name: str) -> str:
    return rf"\label{{{prefix}:{re.sub('[^A-Za-z0-9]+', '-', name)}}}"


def _format_comment(text: str) -> list[str]:
    # TeX reads ^^M as the end of a line, and rejects control characters.
    printable = "".join(filter(str.isprintable, text)).replace("^", "^ ").replace("\\", "/")
    return [f"% {line}" for line in textwrap.wrap(printable, 98)]


def _make_blocks(table: Table, line_limit: int) -> list[Box]:
    """Return the tabulars of `table`, each of which has the header and the label columns."""
    label_count = table.label_column_count
    alignments = "l" * label_count + "r" * (len(table.header) - label_count)
    header = [
        _format_cell(Entry(text), table.latex_labels, alignment, HEADING_WIDTH)
        for text, alignment in zip(table.header, alignments)
    ]
    rows = [
        [_format_cell(entry, table.latex_labels, "l", CELL_WIDTH) for entry in row[:label_count]]
        + [_format_cell(entry, {}, "r", CELL_WIDTH) for entry in row[label_count:]]
        for row in table.rows
    ]
    widths = [max(cell.width for cell in column) + COLUMN_GAP for column in zip(header, *rows)]
    blocks = []
    for columns in _split_columns(widths, label_count):
        heading = _join_cells([header[column] for column in columns])
        body = [_join_cells([row[column] for column in columns]) for row in rows]
        if 0 < table.footer_row_count < len(body):
            footer = body[-table.footer_row_count]
            body[-table.footer_row_count] = footer._replace(source=f"\\midrule\n{footer.source}")
        frame_height = heading.height + 1  # The rules take about one line.
        for page_rows in _paginate(body, line_limit - frame_height):
            lines = [
                rf"\begin{{tabular}}{{{alignments[: len(columns)]}}}",
                r"\toprule",
                heading.source,
                r"\midrule",
                *(row.source for row in page_rows),
                r"\bottomrule",
                r"\end{tabular}",
            ]
            height = frame_height + sum(row.height for row in page_rows)
            blocks.append(Box("\n".join(lines), heading.width, height))
    return blocks


def _split_columns(widths: Sequence[int], label_count: int) -> list[list[int]]:
    """Return the column indices of each block, given the `widths` of all columns."""
    value_columns = np.arange(label_count, len(widths))
    block_count = 1
    if sum(widths) > MAX_TABLE_WIDTH and len(value_columns) > MAX_UNSPLIT_COLUMNS:
        available_width = max(BLOCK_WIDTH - sum(widths[:label_count]), BLOCK_WIDTH / 2)
        block_count = math.ceil(sum(widths[label_count:]) / available_width)
    groups = np.array_split(value_columns, min(block_count, max(len(value_columns), 1)))
    return [[*range(label_count), *group] for group in groups]


def _paginate(boxes: Sequence[Box], line_limit: int) -> list[list[Box]]:
    """Split `boxes` into consecutive groups whose total height is within `line_limit`."""
    pages: list[list[Box]] = [[]]
    for box in boxes:
        if pages[-1] and sum(other.height for other in pages[-1]) + box.height > line_limit:
            pages.append([])
        pages[-1].append(box)
    return pages


def _format_cell(
    entry: Entry, latex_labels: Mapping[str, str], alignment: str, wrap_width: int
) -> Box:
    if entry.text in latex_labels:
        return Box(f"{{{latex_labels[entry.text]}}}", len(entry.text), 1)
    # Very long text gets wider lines, so that its row stays short.
    lines = textwrap.wrap(entry.text, max(wrap_width, len(entry.text) // 3)) or [""]
    sources = []
    widths = []
    for line in lines:
        match = DEVIATION_PATTERN.match(line)
        if match:
            source = rf"{match[1]}{{\scriptsize$\pm${match[2]}}}{escape_latex(line[match.end() :])}"
            widths.append(len(line) - 3)
        else:
            source = escape_latex(line)
            widths.append(len(line))
        sources.append(rf"\textbf{{{source}}}" if entry.bold else source)
    return Box(_stack_lines(sources, alignment, r"\\"), max(widths), len(lines))


def _stack_lines(sources: Sequence[str], alignment: str, separator: str) -> str:
    if len(sources) == 1:
        return sources[0]
    return rf"\begin{{tabular}}[t]{{@{{}}{alignment}@{{}}}}{separator.join(sources)}\end{{tabular}}"


def _join_cells(cells: Sequence[Box]) -> Box:
    source = " & ".join(cell.source for cell in cells) + r" \\"
    return Box(source, sum(cell.width for cell in cells), max(cell.height for cell in cells))
