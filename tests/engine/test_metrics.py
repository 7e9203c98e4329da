"""Balanced accuracy, macro-F1, calibration error and per-class counts, and their storage."""

import math
from unittest.mock import MagicMock, Mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, f1_score

from tests.helpers import make_smoke_runs, parse_csv_rows
from wudabench.data.pools import UNLABELLED
from wudabench.data.registry import attach_fingerprints
from wudabench.data.splits import load_splits
from wudabench.engine.metrics import compute_metrics
from wudabench.engine.saved_runs import load_saved_run
from wudabench.engine.scoring import compute_label_free_scores, compute_mutual_information
from wudabench.errors import UserError
from wudabench.results import format_results_csv
from wudabench.store import ResultStore, add_to_archive, get_status, load_results
from wudabench.sweep.runner import run_locally

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork", "ignore:y_pred contains classes", "ignore:A single label"
)


def compute_expected_metrics(probabilities, labels):
    predicted = probabilities.argmax(axis=1)
    confidences = probabilities.max(axis=1).astype(float)
    gaps = (predicted == labels) - confidences
    bins = np.floor(15 * confidences)
    ece = sum(abs(gaps[bins == index].sum()) for index in set(bins)) / len(labels)
    return {
        "balanced_accuracy": 100 * balanced_accuracy_score(labels, predicted),
        "macro_f1": 100 * f1_score(labels, predicted, average="macro"),
        "ece": 100 * ece,
    }


@pytest.mark.parametrize("seed", range(20))
def test_metrics_equal_scikit_learn_with_absent_classes(seed):
    generator = np.random.default_rng(seed)
    class_count = int(generator.choice([2, 3, 10, 31]))
    sample_count = int(generator.choice([1, 7, 300]))
    labels = generator.choice(generator.integers(class_count, size=class_count), sample_count)
    logits = 3 * generator.normal(size=(sample_count + 4, class_count))
    logits[:, generator.integers(class_count)] = -50
    probabilities = torch.tensor(logits).float().softmax(dim=1)

    metrics, counts = compute_metrics(probabilities, torch.tensor([*labels, *[UNLABELLED] * 4]))

    scored = probabilities[:sample_count].numpy()
    assert metrics == pytest.approx(compute_expected_metrics(scored, labels), abs=1e-4)
    matrix = confusion_matrix(labels, scored.argmax(axis=1), labels=range(class_count))
    assert counts.support == tuple(matrix.sum(axis=1))
    assert counts.predicted == tuple(matrix.sum(axis=0))
    assert counts.correct == tuple(matrix.diagonal())


def test_calibration_error_is_exact_for_many_confident_samples():
    probabilities = torch.tensor([[0.999, 0.001]]).expand(100_000, 2)
    metrics, _ = compute_metrics(probabilities, torch.zeros(100_000, dtype=torch.long))
    assert metrics["ece"] == pytest.approx(0.1, abs=1e-4)


def test_diverged_predictions_have_no_calibration_error():
    metrics, _ = compute_metrics(torch.full((4, 2), torch.nan), torch.tensor([0, 0, 0, 1]))
    assert metrics["balanced_accuracy"] == 50
    assert math.isnan(metrics["ece"])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    store = ResultStore(tmp_path_factory.mktemp("store"), saves_weights=True)
    runs, _ = attach_fingerprints(make_smoke_runs("source-only"))
    (result,) = run_locally(runs, store, "cpu", workers=1).done
    return runs[0], store, result


def test_result_has_the_metrics_of_its_predictions(trained):
    run, store, result = trained
    probabilities = load_saved_run(store.get_weights_path(run.key)).probabilities
    expected = compute_expected_metrics(probabilities, load_splits(run).test.y)
    frame = load_results(store.directory)
    (row,) = parse_csv_rows(format_results_csv([result]))
    for name, value in expected.items():
        assert result.get_metric(name) == frame[name][0] == float(row[name])
        assert result.get_metric(name) == result.curves[name][-1]
        assert result.get_metric(name) == pytest.approx(value, abs=1e-3)
    accuracy = 100 * sum(frame.class_correct[0]) / sum(map(int, row["class_support"].split()))
    assert result.get_metric("accuracy") == pytest.approx(accuracy, abs=1e-3)


def test_older_result_is_trained_again_only_for_a_metric_that_it_lacks(trained, tmp_path):
    run, _, result = trained
    older = replace(result, metrics={}, class_counts=None)
    store = ResultStore(tmp_path)
    store.put(older)
    assert load_results(tmp_path).ece.isna().all()
    assert run_locally([run], store, "cpu", workers=1).done == [older]
    (retrained,) = run_locally([run], store, "cpu", workers=1, metric="ece").done
    assert retrained.metrics == result.metrics
    assert not get_status([run], store, "ece").to_run
    with pytest.raises(UserError, match="did you mean 'macro_f1'"):
        get_status([run], store, "macro-f1")


@pytest.mark.parametrize("step", [1, -1])
def test_result_with_metrics_wins_a_merge(trained, tmp_path, step):
    *_, result = trained
    store = ResultStore(tmp_path / "store")
    for version in [replace(result, metrics={}, class_counts=None), result][::step]:
        store.merge([version])
        archived = add_to_archive([version], tmp_path / "runs.jsonl.gz")
    assert store.list_results() == archived == [result]


def test_fine_tuned_run_reuses_its_test_probabilities():
    probabilities = torch.rand(2, 3000, 5, generator=torch.Generator().manual_seed(0)).softmax(-1)
    rows = torch.arange(3000) + torch.tensor([[10], [5000]])
    positions = torch.arange(0, 3000, 2)
    method = MagicMock()
    method.data.target.rows = rows
    method.sample_indices.return_value = rows[:, positions]
    ground_truth = Mock(test_indices=rows, held_out_indices=rows[:, :0])
    scores = compute_label_free_scores(method, ground_truth, 1500, probabilities)
    method.predict.assert_not_called()
    expected = compute_mutual_information(probabilities[:, positions])
    assert scores["target_information"].equal(expected)
