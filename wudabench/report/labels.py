"""The labels of methods, and of rows whose data a profile replaces with a stand-in."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from wudabench.recipes.methods import load_method
from wudabench.recipes.tables import Row, TableConfig
from wudabench.recipes.tasks import UNBALANCED_SUFFIX, load_tasks
from wudabench.report.layout import REFERENCE_MARK
from wudabench.results import METRICS

# The suffix of a row's label that cannot name the row's stand-in data.
STAND_IN_SUFFIX = " (stand-in)"


def get_method_label(method: str) -> str:
    """Return the display name of `method`, a built-in name or the path of a recipe."""
    return load_method(method).label


def get_column_label(config: TableConfig, method: str) -> str:
    """Return the display name of `method` in `config`, with a mark if it is a reference."""
    mark = REFERENCE_MARK if method in config.references else ""
    return get_method_label(method) + mark


def get_latex_labels(config: TableConfig) -> dict[str, str]:
    """Return the `latex_label` of each row and method of `config` that has one, by its label."""
    latex_labels = {row.label: row.latex_label for row in config.rows if row.latex_label}
    for method in config.columns:
        recipe = load_method(method)
        if recipe.latex_label:
            latex_labels[recipe.label] = recipe.latex_label
            latex_labels[recipe.label + REFERENCE_MARK] = recipe.latex_label + r"$^\dagger$"
    return latex_labels


def rename_metric(title: str, metric: str) -> str:
    """Return `title` with the label of `metric`, one of `METRICS`, in place of "accuracy"."""
    label = METRICS[metric].label
    if label in title.lower():
        return title
    return title.replace("accuracy", label).replace("Accuracy", label[0].upper() + label[1:])


def label_stand_ins(config: TableConfig, profile: str) -> TableConfig:
    """Return `config` with a title and row labels that disclose the stand-ins of `profile`.

    "S→M P20" becomes "synd-rendered→M P20". A label that names no task, or that would become
    another row's, gets `STAND_IN_SUFFIX` instead.
    """
    renames_by_row = [_find_task_renames(row.tasks, profile) for row in config.rows]
    labels = [_rename(row.label, renames) for row, renames in zip(config.rows, renames_by_row)]
    has_collision = len(set(labels)) < len({row.label for row in config.rows})
    title = config.title
    rows: list[Row] = []
    for row, renames, label in zip(config.rows, renames_by_row, labels):
        if renames:
            if has_collision or label == row.label:
                label = row.label + STAND_IN_SUFFIX
            latex_label = row.latex_label and row.latex_label + STAND_IN_SUFFIX
            row = replace(row, label=label, latex_label=latex_label)
        rows.append(row)
    all_renames = {old: new for renames in renames_by_row for old, new in renames.items()}
    return replace(config, title=_rename(title, all_renames), rows=tuple(rows))


def _find_task_renames(addresses: Sequence[str], profile: str) -> dict[str, str]:
    """Return a new label, by the old one, for each task whose data `profile` replaces."""
    renames = {}
    for address in addresses:
        selector = address.removesuffix(UNBALANCED_SUFFIX)
        for original, task in zip(load_tasks(selector, "paper"), load_tasks(selector, profile)):
            keeps_source = task.source.name == original.source.name
            keeps_target = task.target.name == original.target.name
            if keeps_source and keeps_target:
                continue
            source_label, arrow, target_label = task.label.partition("→")
            if not keeps_source:
                source_label = task.source.name
            if not keeps_target:
                target_label = task.target.name
            renames[task.label] = f"{source_label}→{target_label}" if arrow else task.label
    return renames


def _rename(text: str, renames: Mapping[str, str]) -> str:
    """Replace each key of `renames` that occurs in `text` as a whole word with its value."""
    if not renames:
        return text
    pattern = "|".join(map(re.escape, renames))
    return re.sub(rf"(?<![\w-])({pattern})(?![\w-])", lambda match: renames[match[0]], text)
