"""Model selection: rules that choose the epoch at which a run is scored."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from wudabench.errors import UserError, make_unknown_name_error
from wudabench.recipes.loader import resolve_class_path, snapshot_class
from wudabench.results import LABEL_FREE_SCORES, LOGGED_PREFIX, Result

# The class attributes that a custom rule must define.
REQUIRED_ATTRIBUTES = ("name", "curve", "description")


class Rule:
    """Selects an epoch from one per-epoch curve of a run: by default, that of its maximum.

    A subclass sets the attributes below, and may override `epoch`.

    Attributes:
        name: An identifier, which is appended to the names of output files and directories.
        curve: The key, in `Result.curves`, of the only values that the rule receives.
        description: The end of the caption "Each run is scored at …".
    """

    name: str
    curve: str
    description: str

    def epoch(self, values: np.ndarray) -> int:
        """Return the zero-based epoch to score. `values` is [epoch], NaN where not measured."""
        return int(np.nanargmax(values))

    def rescore(self, result: Result) -> Result | None:
        """Return `result` with the accuracy and the other metrics of the selected epoch.

        A metric without a curve is removed. If the rule's own curve is missing, return None for a
        completed run, and a failed run unchanged.
        """
        values = np.array(result.curves.get(self.curve, []), float)
        if np.isnan(values).all():
            return None if result.status == "done" else result
        epoch = self.epoch(values)
        curves = result.curves
        metrics = {name: curves[name][epoch] for name in result.metrics if name in curves}
        return replace(result, accuracy=curves["accuracy"][epoch], metrics=metrics)

    @property
    def caption(self) -> str:
        """A sentence that describes the rule, with a warning if its curve uses true labels."""
        caption = f"Each run is scored at {self.description}"
        if self.curve in LABEL_FREE_SCORES or self.curve.startswith(LOGGED_PREFIX):
            return caption
        return f"{caption}: AN ORACLE, WHICH USES TRUE LABELS"


class SourceAccuracyRule(Rule):
    """Maximises accuracy on held-out source samples with noisy labels."""

    name = "source"
    curve = "noisy_source_accuracy"
    description = "its best epoch on held-out noisy source samples"


class TargetInformationRule(Rule):
    """Maximises the mutual information between target samples and their predicted classes."""

    name = "information"
    curve = "target_information"
    description = "the epoch of its most confident and diverse predictions on the target"


class OracleRule(Rule):
    """Maximises target accuracy: an upper bound, since it uses target labels."""

    name = "oracle"
    curve = "accuracy"
    description = "its best epoch on the target"


# The built-in rules, by name.
RULES = {rule.name: rule for rule in (SourceAccuracyRule, TargetInformationRule, OracleRule)}


def find_rule(name: str) -> Rule | None:
    """Return the rule for `name`, a built-in name or `file.py:Class`. "last" gives None."""
    if ":" in name:
        return _load_custom_rule(name)
    if name == "last":
        return None
    if name not in RULES:
        raise make_unknown_name_error("rule", name, ["last", *RULES])
    return RULES[name]()


def _load_custom_rule(class_path: str) -> Rule:
    rule_class = snapshot_class(resolve_class_path(class_path, Path.cwd())).load()
    if not (
        isinstance(rule_class, type)
        and issubclass(rule_class, Rule)
        and all(hasattr(rule_class, attribute) for attribute in REQUIRED_ATTRIBUTES)
    ):
        raise UserError(
            f"{class_path} must be a subclass of Rule that sets {', '.join(REQUIRED_ATTRIBUTES)}"
        )
    reserved_names = ("last", *RULES)
    if not rule_class.name.isidentifier() or rule_class.name in reserved_names:
        raise UserError(
            f"{class_path}: `name` must be a Python identifier other than "
            f"{', '.join(reserved_names)}, got {rule_class.name!r}"
        )
    return rule_class()


def check_rule_applies(rule: Rule, results: Sequence[Result]) -> None:
    """Raise a `UserError` if none of the completed `results` has the curve that `rule` reads."""
    completed = [result for result in results if result.status == "done"]
    if not completed or any(map(rule.rescore, completed)):
        return
    advice = "select another rule"
    if isinstance(rule, SourceAccuracyRule):
        advice = "a source with no test split needs --set holdout=0.1"
    raise UserError(
        f"the rule {rule.name!r} reads the curve {rule.curve!r}, which no run has; {advice}"
    )
