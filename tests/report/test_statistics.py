"""Paired tests, verdicts and rankings, checked against SciPy and direct computation."""

import numpy as np
import pytest
import scipy.stats

from tests.helpers import parse_csv_rows
from tests.report.test_report import make_results
from wudabench.recipes.tables import Row, TableConfig, get_built_in_table
from wudabench.report.claims import CLAIM_TABLES, SCOPES, SEVERE_NOISE_CLAIM, evaluate_claims
from wudabench.report.query import ResultIndex
from wudabench.report.statistics import (
    Observations,
    PairedTest,
    Question,
    Ranking,
    apply_holm_correction,
    compare_to_reference,
    compute_ranking,
    run_paired_test,
)
from wudabench.report.tables import TableBuilder
from wudabench.report.verdicts import build_claim_report
from wudabench.results import format_csv

SENTIMENT = SCOPES["sentiment"]
CLAIM_METHODS = tuple(sorted({method for config in CLAIM_TABLES for method in config.methods}))
CLAIM_CONFIG = TableConfig("", "", (SENTIMENT,), CLAIM_METHODS)


@pytest.mark.parametrize(
    ("tasks", "question", "units", "averaged_axes"),
    [
        (
            ("books-dvd", "books-kitchen", "dvd-books", "dvd-kitchen"),
            Question.THESE_TASKS,
            "5 seeds",
            (0, 1, 2),
        ),
        (SENTIMENT.tasks, Question.THESE_TASKS, "5 seeds", (0, 1, 2)),
        (SENTIMENT.tasks, Question.NEW_SOURCE, "4 sources", (1, 2, 3)),
    ],
)
def test_paired_test_matches_scipy_on_unit_means(tasks, question, units, averaged_axes):
    rng = np.random.default_rng(0)
    row = Row("", tasks, ("S20", "S45"))
    config = TableConfig("", "", (row,), ("bnet", "dan"))
    results = make_results(config, lambda run: rng.normal(70), seed_count=5)
    results.sort(key=lambda result: (result.method, result.task, result.noise, result.seed))
    source_count = len({result.data[0] for result in results})
    # [method, source, target, noise, seed]
    bnet, dan = np.reshape([result.accuracy for result in results], (2, source_count, -1, 2, 5))
    expected = scipy.stats.ttest_rel(bnet.mean(axis=averaged_axes), dan.mean(axis=averaged_axes))
    index = ResultIndex(results, "paper")
    actual = compare_to_reference(index, [row], "bnet", ["dan"], question)["dan"]
    assert actual.units == units
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert actual.interval == pytest.approx(expected.confidence_interval())


@pytest.mark.parametrize(
    ("sources", "is_tested"),
    [("a b c", True), ("a a b", False), ("a+b c+d e", True), ("a+b a+c b+c", False)],
)
def test_new_source_test_needs_three_sources_that_share_no_data(sources, is_tested):
    differences = Observations(np.arange(6.0).reshape(3, 2), np.array(sources.split()))
    assert bool(run_paired_test(differences, Question.NEW_SOURCE)) == is_tested
    assert run_paired_test(differences, Question.THESE_TASKS).units == "2 seeds"


def test_gain_that_varies_by_source_is_significant_only_on_these_tasks():
    def get_accuracy(run):
        if run.setup.method.name == "dan":
            return 40.0
        gains = {"office31-amazon": 50, "office31-dslr": 10, "office31-webcam": 20}
        return 40.0 + gains[run.task.source.name] + run.seed

    config = TableConfig("", "", (Row("S40", SCOPES["office31"].tasks, ("S40",)),), ("dan", "bnet"))
    index = ResultIndex(make_results(config, get_accuracy, seed_count=3), "paper")
    table = TableBuilder(config, index).build_tests_table()
    assert table.header[2::3] == ["On these tasks", "On a new source domain"]
    assert [entry.bold for entry in table.rows[0][2::3]] == [True, False]
    records = parse_csv_rows(format_csv(table.records))
    expected = {
        "on these tasks": scipy.stats.ttest_1samp(80 / 3 + np.arange(3), 0).pvalue,
        "on a new source domain": scipy.stats.ttest_1samp([51, 11, 21], 0).pvalue,
    }
    actual = {record["question"]: float(record["p"]) for record in records}
    assert actual == pytest.approx(expected, rel=0.01)


def test_holm_correction_handles_ties_and_missing_tests():
    tests = [p and PairedTest(0, (0, 0), "", 1, p) for p in (0.04, None, 0.01, 0.03, 0.6, 0.01)]
    adjusted = [test and test.p_value for test in apply_holm_correction(tests)]
    assert adjusted == pytest.approx([0.09, None, 0.05, 0.09, 0.6, 0.05])


def test_false_positive_rate_is_alpha_when_tasks_share_source_effects():
    rng = np.random.default_rng(0)
    sources = np.arange(12) // 3
    rejections = []
    for _ in range(1000):
        task_effects = 2 * rng.normal(size=4)[sources] + rng.normal(size=12)
        differences = task_effects[:, None] + rng.normal(size=(12, 10))
        test = run_paired_test(Observations(differences, sources), Question.NEW_SOURCE)
        rejections.append(test.is_significant)
    assert 0.03 < np.mean(rejections) < 0.07


def compute_verdicts(get_accuracy, missing_method=""):
    results = [r for r in make_results(CLAIM_CONFIG, get_accuracy) if r.method != missing_method]
    findings = evaluate_claims(SENTIMENT, ResultIndex(results, "paper"), Question.NEW_SOURCE)
    return {finding.claim: finding.verdict for finding in findings}


def test_verdict_follows_the_sign_and_significance_of_differences():
    def get_accuracy(run):
        source_index = ("books", "dvd", "electronics", "kitchen").index(run.task.source.name)
        offsets = {"bnet": 0, "bnet-no-c": 5, "dcp-m": 0, "dcp-d": 9 * (-1) ** source_index}
        return 90 - run.noise.percent + offsets.get(run.setup.method.name, -5)

    verdicts = compute_verdicts(get_accuracy, missing_method="bnet-t")
    assert verdicts["B-Net beats every baseline"] == "supported"
    assert verdicts["The penalty helps"] == "contradicted"
    assert verdicts["The exchange helps"] == "no gain"
    assert verdicts["Small losses beat disagreement"] == "no evidence"
    assert verdicts["Branch I's check helps"] == "not tested"


@pytest.mark.parametrize(("severe_accuracy", "expected"), [(64, "supported"), (66, "contradicted")])
def test_severe_noise_verdict_changes_at_half_the_lead_over_chance(severe_accuracy, expected):
    verdicts = compute_verdicts(lambda run: 80 if run.noise.percent == 20 else severe_accuracy)
    assert verdicts[SEVERE_NOISE_CLAIM] == expected


@pytest.mark.parametrize("extra_methods", [(), ("dan", "dann")])
def test_claims_and_tables_report_identical_tests(extra_methods):
    rng = np.random.default_rng(0)
    results = make_results(
        CLAIM_CONFIG, lambda run: rng.normal(71 if run.setup.method.name == "bnet" else 70)
    )
    index = ResultIndex(results, "paper")
    config = get_built_in_table("table4").with_methods(extra_methods)
    claim_rows = build_claim_report(SENTIMENT, index, extra_methods).build_tests_table().rows
    claim_tests = {comparison.text: entries for _, comparison, *entries in claim_rows}
    compared_count = 0
    for _, method, *entries in TableBuilder(config, index).build_tests_table().rows:
        comparison = f"B-Net minus {method.text}"
        # The claims take their tests of DAN and DANN from Table 1.
        if comparison in claim_tests and method.text not in ("DAN", "DANN"):
            assert entries == claim_tests[comparison]
            compared_count += 1
    assert compared_count == 6


def test_ranking_matches_direct_computation_and_demsars_table():
    rng = np.random.default_rng(0)
    config = get_built_in_table("table5")
    results = make_results(config, lambda run: float(rng.integers(5)))
    ranking = compute_ranking(ResultIndex(results, "paper"), config.rows, config.methods)
    ranked_results = [result for result in results if result.method in config.methods]

    def compute_rank(result):
        return 0.5 + sum(
            (other.accuracy > result.accuracy) + (other.accuracy == result.accuracy) / 2
            for other in ranked_results
            if (other.task, other.seed) == (result.task, result.seed)
        )

    for method in config.methods:
        ranks = [compute_rank(result) for result in ranked_results if result.method == method]
        assert ranking.mean_ranks[method] == pytest.approx(np.mean(ranks))
    # Demšar (2006) gives q = 2.949 for seven methods. There are four sources.
    expected = 2.949 * (7 * 8 / (6 * 4)) ** 0.5
    assert ranking.critical_difference == pytest.approx(expected, abs=2e-3)


def test_cliques_are_maximal_groups_within_the_critical_difference():
    ranking = Ranking(dict(zip("abcde", (1.0, 1.5, 2.0, 2.4, 5.0))), 1.0, "")
    assert ranking.find_cliques() == [(1.0, 2.0), (1.5, 2.4)]
