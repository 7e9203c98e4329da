"""The display of paired tests, with one group of columns for each question."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from wudabench.report.layout import Entry
from wudabench.report.statistics import PairedTest, Question

# The CSV header of a table of paired tests.
TEST_FIELDS = [
    *("rows", "method", "difference", "ci95_low", "ci95_high"),
    *("units", "seeds", "p", "question"),
]
# The smallest p-value that is displayed as a number.
MIN_DISPLAYED_P_VALUE = 0.001


class Comparison(NamedTuple):
    """The `labels` of one difference, and its `tests`, with None where units are too few."""

    labels: tuple[str, ...]
    tests: Mapping[Question, PairedTest | None]


def format_p_value(p_value: float) -> str:
    """Return `p_value` with three decimals, or as an upper bound."""
    if p_value < MIN_DISPLAYED_P_VALUE:
        return f"< {MIN_DISPLAYED_P_VALUE}"
    return f"{p_value:.3f}"


def format_comparisons(
    comparisons: Sequence[Comparison], shows_p_values: bool = True
) -> tuple[list[str], list[list[Entry]]]:
    """Return the headings of the value columns, and a row for each tested one of `comparisons`.

    A question that no comparison answers has no columns.
    """
    questions = [
        question
        for question in Question
        if any(comparison.tests[question] for comparison in comparisons)
    ]
    header = []
    for question in questions:
        header += [question.capitalize(), question.unit_name.capitalize()]
        if shows_p_values:
            header.append("p")
    rows = []
    for labels, tests in comparisons:
        if any(tests.values()):
            groups = [_format_test(tests[question], shows_p_values) for question in questions]
            rows.append([*map(Entry, labels), *(entry for group in groups for entry in group)])
    return header, rows


def list_test_records(comparisons: Sequence[Comparison]) -> list[list[Any]]:
    """Return the values under `TEST_FIELDS` of each test of `comparisons`, which have 2 labels."""
    return [
        [
            *labels,
            *(round(float(number), 3) for number in (test.difference, *test.interval)),
            test.units,
            test.seed_count,
            f"{test.p_value:.3g}",
            str(question),
        ]
        for labels, tests in comparisons
        for question, test in tests.items()
        if test
    ]


def _format_test(test: PairedTest | None, shows_p_value: bool) -> list[Entry]:
    if not test:
        return [Entry("–")] * (3 if shows_p_value else 2)
    low, high = test.interval
    difference = f"{test.difference:+.2f} ({low:+.2f} to {high:+.2f})"
    unit_count = Entry(test.units.split()[0])
    if not shows_p_value:
        return [Entry(difference), unit_count]
    return [Entry(difference, test.is_significant), unit_count, Entry(format_p_value(test.p_value))]
