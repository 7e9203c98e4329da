"""Random hyperparameter search, with equally many trials per method and no target labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from wudabench.errors import UserError
from wudabench.recipes.loader import is_recipe_path
from wudabench.recipes.methods import load_method
from wudabench.recipes.runs import Run
from wudabench.recipes.settings import SETTINGS
from wudabench.results import Result

# Disjoint from the tables' seeds, so that no table is scored on the label noise used for tuning.
FIRST_TUNING_SEED = 1_000_000


@dataclass(frozen=True)
class Trial:
    """One draw of hyperparameter `values`, and the `runs` that evaluate it."""

    values: dict[str, Any]
    runs: list[Run]

    def compute_mean_score(self, results: Mapping[str, Result], score_name: str) -> float | None:
        """Return the runs' mean of `score_name`, or None if a run failed or lacks that score.

        `results` is keyed by `Run.definition`.
        """
        scores = [results[run.definition].scores.get(score_name) for run in self.runs]
        valid_scores = [score for score in scores if score is not None]
        return fmean(valid_scores) if len(valid_scores) == len(scores) else None


def draw_trial_values(method: str, trial_count: int) -> list[dict[str, Any]]:
    """Return the overrides of `trial_count` trials, drawn from the search spaces of `method`.

    The first trial has no overrides. A larger `trial_count` extends the same sequence.
    """
    search_spaces = load_method(method).search
    if not search_spaces:
        raise UserError(f"{method} has nothing to tune: its recipe needs a `search`")
    return [{}] + [
        {name: space.draw(f"{name}/{trial_index}") for name, space in search_spaces.items()}
        for trial_index in range(1, trial_count)
    ]


def get_tuned_name(method: str) -> str:
    """Return the name of the recipe that tuning `method` writes."""
    return f"tuned-{load_method(method).name}"


def format_tuned_recipe(
    method: str, values: Mapping[str, Any], notes: Sequence[str], path: Path
) -> str:
    """Return the YAML of a recipe at `path` that sets `values`, with `notes` as comments.

    The recipe extends `method`, so a task's arguments for `method` apply to it too.
    """
    recipe = load_method(method)
    fields: dict[str, Any] = {"extends": recipe.name}
    if is_recipe_path(method):
        relative_path = Path(method).resolve().relative_to(path.parent.resolve(), walk_up=True)
        fields["extends"] = relative_path.as_posix()
    fields |= {"name": get_tuned_name(method), "label": f"{recipe.label}, tuned"}
    for name, value in values.items():
        is_argument = name in recipe.init_args or name not in SETTINGS
        section = "init_args" if is_argument else "settings"
        fields.setdefault(section, {})[name] = value
        # An inherited `settings_for` entry would otherwise override the tuned value.
        for data_type, settings in recipe.settings_for.items():
            if name in settings:
                fields.setdefault("settings_for", {}).setdefault(data_type, {})[name] = value
    comments = "".join(f"# {' '.join(note.split())}\n" for note in ("Tuned by wudabench.", *notes))
    return comments + yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)
