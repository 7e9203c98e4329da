"""The values that the paper reports, which are always labelled as the paper's.

paper_tables.csv holds Tables 1-7 of "Wildly Unsupervised Domain Adaptation and Its Powerful and
Efficient Solution", the anonymous review copy of Butterfly (Liu et al.).
"""

import csv
from functools import cache
from importlib.resources import files


def get_paper_value(table: str, row_label: str, method_label: str) -> float | None:
    """Return the paper's value at `row_label` and `method_label` in `table`, such as "table1"."""
    return _read_paper_values().get((table, row_label.lower(), method_label))


@cache
def _read_paper_values() -> dict[tuple[str, str, str], float]:
    text = files("wudabench.report").joinpath("paper_tables.csv").read_text()
    values = {}
    for record in csv.DictReader(text.splitlines()):
        table = f"table{record['table']}"
        row_label = record["row"]
        value = float(record["value"])
        if table == "table1" and row_label != "Average":
            row_label += f" {record['noise']}"
        if table == "table7":  # The paper gives the minutes of a single run.
            row_label = "Alone"
            value = 60 * value
        values[table, row_label.replace("->", "→").lower(), record["method"]] = value
    return values
