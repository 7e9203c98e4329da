"""Tables of the verdicts on the paper's claims, and of the paired tests behind them."""

from collections.abc import Sequence
from dataclasses import dataclass

from wudabench.report.claims import NEGLIGIBLE_GAIN, Finding, Scope, evaluate_claims
from wudabench.report.layout import Entry, Table
from wudabench.report.query import ResultIndex
from wudabench.report.significance import Comparison, format_comparisons
from wudabench.report.statistics import ALPHA, TEST_DESCRIPTION, Question

# `utils.outputs` recognises claims.md by the first three words of this text.
VERDICT_RULES = (
    f"Supported: every comparison agrees with the paper at p < {ALPHA}. Contradicted: at least one "
    "is significant in the opposite direction. No gain: an interval rules out a gain of "
    f"{NEGLIGIBLE_GAIN:g} percentage point or more. No evidence: none of these, for example with "
    "too few units. Not tested: runs are missing or failed."
)
# The start of the caption of each question's verdicts.
QUESTION_DESCRIPTIONS = {
    Question.THESE_TASKS: "Would another draw of noise and initialisation on the same tasks give "
    "the same answer? Seeds are the units.",
    Question.NEW_SOURCE: "Would another source domain give the same answer? Source domains are the "
    "units, and there are few, so only a consistent gap is significant.",
}


@dataclass(frozen=True)
class ClaimReport:
    """The `findings` on one scope and profile, with their `heading` and `provenance` text."""

    heading: str
    provenance: str
    findings: dict[Question, list[Finding]]

    def answers(self, question: Question) -> bool:
        """Return whether at least one test answers `question`."""
        return any(any(finding.tests.values()) for finding in self.findings[question])

    def build_tests_table(self) -> Table:
        """Return a table of the paired tests behind the findings."""
        comparisons = []
        for findings in zip(*self.findings.values()):
            for name in findings[0].tests:
                tests = [finding.tests[name] for finding in findings]
                labels = (findings[0].claim, name)
                comparisons.append(Comparison(labels, dict(zip(self.findings, tests))))
        header, rows = format_comparisons(comparisons)
        caption = f"{TEST_DESCRIPTION} {self.provenance}"
        header = ["Claim", "Difference", *header]
        return Table("", self.heading, caption, header, rows, [], label_column_count=2)


def build_claim_report(
    scope: Scope, index: ResultIndex, extra_methods: Sequence[str]
) -> ClaimReport | None:
    """Return the findings on `scope`, or None if `index` has results for none of its tests."""
    findings = {
        question: evaluate_claims(scope, index, question, extra_methods) for question in Question
    }
    bnet_cell = index.get_cell(scope, "bnet")
    is_stand_in = any(result.stand_in for result in bnet_cell.get_results(1))
    data_note = ", stand-in data" if is_stand_in else ""
    heading = f"{scope.label} ({index.profile}{data_note})"
    provenance = index.describe_provenance([bnet_cell]).replace("Seeds:", "B-Net's seeds:")
    report = ClaimReport(heading, provenance, findings)
    return report if any(map(report.answers, Question)) else None


def build_verdicts_table(reports: Sequence[ClaimReport], question: Question) -> Table:
    """Return the verdicts on `question`, with a column for each of `reports` that answers it."""
    reports = [report for report in reports if report.answers(question)]
    rows = [
        [Entry(findings[0].claim), *(Entry(finding.verdict) for finding in findings)]
        for findings in zip(*(report.findings[question] for report in reports))
    ]
    caption = (
        f"{VERDICT_RULES} {QUESTION_DESCRIPTIONS[question]} Data sets without a column have not "
        "been tested."
    )
    header = ["Claim", *(report.heading for report in reports)]
    return Table("", f"The paper's claims, {question}", caption, header, rows, [])
