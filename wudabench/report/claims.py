"""The paper's claims, each evaluated as a set of paired tests on stored results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from wudabench.recipes.tables import (
    LEADERBOARD_PREFIX,
    Row,
    RowRecipe,
    get_built_in_table,
    list_built_in_tables,
    make_rows,
)
from wudabench.report.labels import get_method_label
from wudabench.report.query import ResultIndex
from wudabench.report.statistics import (
    PairedTest,
    Question,
    apply_holm_correction,
    compare_to_reference,
    compute_contrast,
    run_paired_test,
)


@dataclass(frozen=True, kw_only=True)
class Scope(Row):
    """The tasks and noises on which claims are tested. Chance accuracy is 1 / `class_count`."""

    class_count: int


def _make_scope(
    label: str, class_count: int, *tasks: str, noise: tuple[str, ...] | None = None
) -> Scope:
    (row,) = make_rows(RowRecipe(label=label, tasks=tasks, noise=noise))
    return Scope(**vars(row), class_count=class_count)


# Each has a column of verdicts, and a diagnostics figure that is named after its key. `list_scopes`
# adds one for each leaderboard of other tasks.
SCOPES = {
    "digits": _make_scope("digits", 10, "digits"),
    "rendered": _make_scope("digits, rendered", 10, "rendered-mnist", "mnist-rendered"),
    "svhn": _make_scope("SVHN → MNIST", 10, "recropped-mnist-noisy"),
    "sentiment": _make_scope("sentiment", 2, "sentiment"),
    "objects": _make_scope("web images", 40, "objects", noise=("none",)),
    "office": _make_scope(
        "Office-Caltech", 10, "amazon-dslr", "amazon-webcam", "webcam-amazon", noise=("S20", "S45")
    ),
    "office31": _make_scope("Office-31", 31, "office31", noise=("S20", "S40", "P20", "P40")),
    "crowd": _make_scope("crowd labels", 2, "crowd", noise=("majority", "vote", "worst-voter")),
}
# Every method loses accuracy as noise increases, so the claim needs a stronger criterion than that.
SEVERE_NOISE_CLAIM = "Severe noise halves UDA methods' lead over chance"
# The name suffixes of the (mild, severe) pairs of noises that this claim compares.
NOISE_SUFFIX_PAIRS = (("20", "45"), ("20", "40"), ("majority", "worst-voter"))
# The methods that this claim is about.
UDA_METHODS = ("dan", "dann", "atda", "tcl")
MAIN_CLAIM = "B-Net beats every baseline"
# Each claim but `SEVERE_NOISE_CLAIM` states that B-Net is more accurate than these methods.
BASELINES_BY_CLAIM = {
    MAIN_CLAIM: get_built_in_table("table1").methods[:-1],
    "One step beats two": ("co-tcl", "co-atda"),
    "The penalty helps": ("bnet-no-c",),
    "The exchange helps": ("dcp-m",),
    "Small losses beat disagreement": ("dcp-d",),
    "Branch I's check helps": ("bnet-t",),
    "Branch II's check helps": ("bnet-m",),
    "Checking pseudo-labels in Branch I helps": ("bnet-st",),
}
# Claims use the same Holm families as these tables, so that their p-values are identical.
CLAIM_TABLES = [get_built_in_table(name) for name in ("table1", "table4")]
# A gain is ruled out if the upper bound of its interval is below this many percentage points.
NEGLIGIBLE_GAIN = 1.0


@dataclass(frozen=True)
class Finding:
    """The evidence on one claim.

    Attributes:
        claim: The claim's text.
        tests: By the name of the comparison, with None where runs are missing or failed.
            The claim predicts that every difference is positive.
    """

    claim: str
    tests: dict[str, PairedTest | None]

    @property
    def verdict(self) -> str:
        """One of "contradicted", "not tested", "supported", "no gain" and "no evidence"."""
        available = [test for test in self.tests.values() if test]
        if any(test.is_significant and test.difference < 0 for test in available):
            return "contradicted"
        if not available or len(available) < len(self.tests):
            return "not tested"
        insignificant = [test for test in available if not test.is_significant]
        if not insignificant:
            return "supported"
        if any(test.interval[1] < NEGLIGIBLE_GAIN for test in insignificant):
            return "no gain"
        return "no evidence"


def list_scopes(index: ResultIndex) -> dict[str, Scope]:
    """Return the scopes by name, each restricted to the noises at which `index` has B-Net's runs.

    A scope that has lost noises names the others in its label.
    """
    scopes = dict(SCOPES)
    known_tasks = {task for scope in SCOPES.values() for task in scope.tasks}
    for config in list_built_in_tables(index.profile):
        tasks = tuple(dict.fromkeys(task for row in config.rows for task in row.tasks))
        if not config.name.startswith(LEADERBOARD_PREFIX) or known_tasks.intersection(tasks):
            continue
        name = config.name.removeprefix(LEADERBOARD_PREFIX)
        noises = dict.fromkeys(noise for row in config.rows for noise in row.noises)
        row = Row(name, tasks, tuple(noise for noise in noises if noise != "none"))
        results = [series[0] for series in index.get_cell(row, "bnet").series if series]
        class_counts = [result.class_counts for result in results if result.class_counts]
        if class_counts:
            scopes[name] = Scope(**vars(row), class_count=len(class_counts[0].support))
    available_scopes = {}
    for name, scope in scopes.items():
        available_noises = tuple(
            noise
            for noise in scope.noises
            if index.get_cell(replace(scope, noises=(noise,)), "bnet").seed_count
        )
        if available_noises and available_noises != scope.noises:
            label = f"{scope.label} at {', '.join(available_noises)}"
            scope = replace(scope, label=label, noises=available_noises)
        available_scopes[name] = scope
    return available_scopes


def evaluate_claims(
    scope: Scope, index: ResultIndex, question: Question, extra_methods: Sequence[str] = ()
) -> list[Finding]:
    """Return the answer to `question` for each claim, from the results of `index` on `scope`.

    `extra_methods` are columns that were added to the tables. They enlarge the Holm families.
    """
    tests: dict[str, PairedTest | None] = {}
    for config in CLAIM_TABLES:
        methods = config.with_methods(extra_methods).methods
        family = compare_to_reference(index, [scope], "bnet", methods, question)
        tests |= {method: family[method] for method in config.methods if method != "bnet"}
    findings = [Finding(SEVERE_NOISE_CLAIM, _run_severe_noise_tests(scope, index, question))]
    for claim, baselines in BASELINES_BY_CLAIM.items():
        comparisons = {f"B-Net minus {get_method_label(name)}": tests[name] for name in baselines}
        findings.append(Finding(claim, comparisons))
    return findings


def _run_severe_noise_tests(
    scope: Scope, index: ResultIndex, question: Question
) -> dict[str, PairedTest | None]:
    """Test (mild - chance) / 2 - (severe - chance) for each UDA method and pair of noises."""
    chance = 100 / scope.class_count
    tests = {}
    for suffixes in NOISE_SUFFIX_PAIRS:
        mild_suffix, severe_suffix = suffixes
        noise_pairs = [
            (noise, noise.removesuffix(mild_suffix) + severe_suffix)
            for noise in scope.noises
            if noise.endswith(mild_suffix)
        ]
        noise_pairs = [pair for pair in noise_pairs if pair[1] in scope.noises]
        if not noise_pairs:
            continue
        mild, severe = (replace(scope, noises=noises) for noises in zip(*noise_pairs))
        mild_label, severe_label = (f"{text}%" if text.isdigit() else text for text in suffixes)
        for method in UDA_METHODS:
            name = (
                f"{get_method_label(method)}: half its lead at {mild_label}, "
                f"minus its lead at {severe_label}"
            )
            contrast = compute_contrast(
                index, (0.5, [mild], method), (-1, [severe], method), offset=chance / 2
            )
            tests[name] = run_paired_test(contrast, question)
    return dict(zip(tests, apply_holm_correction(list(tests.values()))))
