"""Confidence intervals, paired t-tests with Holm's correction, and Nemenyi's test on mean ranks.

The ranking procedure follows Demšar (2006).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
import scipy.stats

from wudabench.recipes.tables import Row
from wudabench.report.query import ResultIndex, count_shared_seeds
from wudabench.results import METRICS

# The significance level of every test, and 1 - the coverage of every interval.
ALPHA = 0.05
# The number of source domains that `Question.NEW_SOURCE` needs.
MIN_SOURCE_COUNT = 3
# With fewer methods than this, no ranking is computed.
MIN_RANKED_METHODS = 3
# A mean difference or a range below this, in percentage points, is rounding error.
ZERO_TOLERANCE = 1e-9
# The caption text of every table of paired tests.
TEST_DESCRIPTION = (
    "Methods are paired by task, noise and seed. Each test answers one of two questions: whether "
    "the difference holds on these tasks, with seeds as the units, or on a new source domain, with "
    f"source domains as the units. The second needs {MIN_SOURCE_COUNT} sources that share no data. "
    "Two-sided t-tests; p-values are Holm-corrected over the table's methods, and the 95% "
    f"intervals in brackets are uncorrected. Bold: p < {ALPHA}."
)
SHORT_TEST_DESCRIPTION = (
    f"Paired t-tests over seeds or sources, with 95% intervals. Bold: Holm's p < {ALPHA}."
)

# One term of a contrast: the weight, the rows and the method.
type ContrastTerm = tuple[float, Sequence[Row], str]


class Question(StrEnum):
    """The population that a test generalises to, which decides its unit of replication."""

    # The unit is the seed, averaged over the tasks.
    THESE_TASKS = "on these tasks"
    # The unit is the source domain, as tasks that share a source are not independent.
    NEW_SOURCE = "on a new source domain"

    @property
    def unit_name(self) -> str:
        """The plural name of the unit of replication."""
        return "seeds" if self is Question.THESE_TASKS else "sources"


@dataclass(frozen=True)
class Observations:
    """Scores, differences between scores, or ranks.

    Attributes:
        values: [task, seed].
        sources: [task], the name of each task's source domain.
    """

    values: np.ndarray
    sources: np.ndarray

    @property
    def seed_count(self) -> int:
        return self.values.shape[1]

    @property
    def has_independent_sources(self) -> bool:
        """Whether there are `MIN_SOURCE_COUNT` sources, and no data set is pooled into two."""
        sources = set(self.sources)
        members = [member for source in sources for member in str(source).split("+")]
        return len(sources) >= MIN_SOURCE_COUNT and len(set(members)) == len(members)

    def compute_unit_means(self, question: Question) -> np.ndarray:
        """Return the mean of each unit of replication of `question`. There may be none."""
        if question is Question.THESE_TASKS:
            return self.values.mean(axis=0)
        sources = sorted(set(self.sources)) if self.has_independent_sources else []
        return np.array([self.values[self.sources == source].mean() for source in sources])


@dataclass(frozen=True)
class PairedTest:
    """A two-sided t-test of paired differences against zero.

    Attributes:
        difference: The mean difference, in percentage points.
        interval: Its 95% confidence interval.
        units: The units of replication, such as "4 sources" or "10 seeds".
        seed_count: The number of seeds that were compared.
        p_value: The p-value, which `apply_holm_correction` may have adjusted.
    """

    difference: float
    interval: tuple[float, float]
    units: str
    seed_count: int
    p_value: float

    @property
    def is_significant(self) -> bool:
        return self.p_value < ALPHA


@dataclass(frozen=True)
class Ranking:
    """The mean ranks of methods, where rank 1 is the best.

    Attributes:
        mean_ranks: By method, best first.
        critical_difference: Mean ranks that are further apart differ significantly (Nemenyi).
        units: The units of replication, such as "4 sources" or "10 seeds".
        question: The question that the critical difference answers.
    """

    mean_ranks: dict[str, float]
    critical_difference: float
    units: str
    question: Question = Question.THESE_TASKS

    @property
    def description(self) -> str:
        """The caption text of the rank table and plot."""
        return (
            "Methods are ranked on each task and seed; 1 is the best. Mean ranks differ "
            f"{self.question} at p < {ALPHA} if more than {self.critical_difference:.2f} apart "
            f"(Nemenyi, on {self.units}). Verdicts use the paired tests, not the ranks."
        )

    def find_cliques(self) -> list[tuple[float, float]]:
        """Return the first and last rank of each maximal group within the critical difference."""
        ranks = list(self.mean_ranks.values())
        first_by_last: dict[float, float] = {}
        for first in ranks:
            last = max(rank for rank in ranks if rank - first <= self.critical_difference)
            first_by_last.setdefault(last, first)
        return [(first, last) for last, first in first_by_last.items() if first < last]


def compute_confidence_interval(values: np.ndarray) -> tuple[float, float] | None:
    """Return Student's 95% interval for the mean of `values`, or None for fewer than two."""
    if len(values) < 2:
        return None
    half_width = scipy.stats.t.ppf(1 - ALPHA / 2, len(values) - 1) * scipy.stats.sem(values)
    return values.mean() - half_width, values.mean() + half_width


def compute_contrast(
    index: ResultIndex, *terms: ContrastTerm, offset: float = 0
) -> Observations | None:
    """Return `offset` plus the weighted sum of the scores that `terms` select from `index`.

    Only the seeds that all terms have are used. The noises of one task share their random draws,
    so they are averaged. Return None if a run is missing or failed.
    """
    cells_by_term = [[index.get_cell(row, method) for row in rows] for _, rows, method in terms]
    seed_count = min(cell.seed_count for cells in cells_by_term for cell in cells)
    total = np.array(offset)
    for (weight, _, _), cells in zip(terms, cells_by_term):
        by_task: dict[tuple[str, str], list[np.ndarray]] = {}
        for cell in cells:
            values = cell.get_values(seed_count, index.metric)
            if values is None:
                return None
            for (result, *_), scores in zip(cell.series, values):
                by_task.setdefault((result.task, result.data[0]), []).append(scores)
        task_means = np.array([np.mean(by_noise, axis=0) for by_noise in by_task.values()])
        total = total + weight * task_means
    return Observations(total, np.array([source for _, source in by_task]))


def run_paired_test(differences: Observations | None, question: Question) -> PairedTest | None:
    """Test whether the mean of `differences` is zero. Return None if `question` lacks units."""
    if not differences:
        return None
    unit_means = differences.compute_unit_means(question)
    interval = compute_confidence_interval(unit_means)
    if not interval:
        return None
    if np.ptp(unit_means) < ZERO_TOLERANCE:  # The t statistic is undefined without variance.
        p_value = float(abs(unit_means[0]) < ZERO_TOLERANCE)
    else:
        p_value = float(scipy.stats.ttest_1samp(unit_means, 0).pvalue)
    units = f"{len(unit_means)} {question.unit_name}"
    return PairedTest(float(unit_means.mean()), interval, units, differences.seed_count, p_value)


def apply_holm_correction(tests: Sequence[PairedTest | None]) -> list[PairedTest | None]:
    """Return `tests` with Holm's step-down p-values, which are valid under any dependence.

    An entry that is None is kept, and does not count towards the size of the family.
    """
    p_values = np.sort([test.p_value for test in tests if test])
    adjusted = np.maximum.accumulate(p_values * np.arange(len(p_values), 0, -1)).clip(max=1)
    return [
        test and replace(test, p_value=float(adjusted[p_values.searchsorted(test.p_value)]))
        for test in tests
    ]


def compare_to_reference(
    index: ResultIndex,
    rows: Sequence[Row],
    reference: str,
    methods: Sequence[str],
    question: Question,
) -> dict[str, PairedTest | None]:
    """Return Holm-corrected tests of `reference` minus each other of `methods` on `rows`.

    A method maps to None if `index` has too few of its results.
    """
    others = [method for method in methods if method != reference]
    tests = [
        run_paired_test(compute_contrast(index, (1, rows, reference), (-1, rows, other)), question)
        for other in others
    ]
    return dict(zip(others, apply_holm_correction(tests)))


def compute_ranking(
    index: ResultIndex, rows: Sequence[Row], methods: Sequence[str]
) -> Ranking | None:
    """Rank those of `methods` that have results in `index` on all `rows`.

    The critical difference answers `Question.NEW_SOURCE` if there are enough sources. Return None
    for fewer than `MIN_RANKED_METHODS` methods or two units of replication.
    """
    cells = (index.get_cell(row, method) for row in rows for method in methods)
    min_seed_count = min(count_shared_seeds(cells), 2)
    scores: dict[str, Observations] = {}
    for method in methods:
        observations = compute_contrast(index, (1, rows, method))
        if observations and observations.seed_count >= min_seed_count:
            scores[method] = observations
    method_count = len(scores)
    if method_count < MIN_RANKED_METHODS:
        return None
    seed_count = min(observations.seed_count for observations in scores.values())
    sign = 1 if METRICS[index.metric].lower_is_better else -1
    # Rounding makes scores tie if they differ only by floating-point error.
    losses = [sign * entry.values[:, :seed_count].round(9) for entry in scores.values()]
    ranks = scipy.stats.rankdata(losses, axis=0)  # [method, task, seed]
    first = next(iter(scores.values()))  # Every method has the same tasks.
    question = Question.NEW_SOURCE if first.has_independent_sources else Question.THESE_TASKS
    unit_means = np.array(
        [Observations(values, first.sources).compute_unit_means(question) for values in ranks]
    )
    unit_count = unit_means.shape[1]
    if unit_count < 2:
        return None
    standard_error = np.sqrt(method_count * (method_count + 1) / (12 * unit_count))
    quantile = scipy.stats.studentized_range.ppf(1 - ALPHA, method_count, np.inf)
    mean_ranks = zip(scores, unit_means.mean(axis=1).tolist())
    best_first = dict(sorted(mean_ranks, key=lambda item: item[1]))
    units = f"{unit_count} {question.unit_name}"
    return Ranking(best_first, float(quantile * standard_error), units, question)
