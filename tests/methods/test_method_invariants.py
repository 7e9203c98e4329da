"""MDD, RDA, CPC, DivideMix and AdaMatch in cohorts, on a GPU and in `fit`."""

import numpy as np
import pytest
import scipy.sparse
import torch

from tests.gpu.conftest import gpu  # noqa: F401
from tests.helpers import CPU, make_smoke_runs, train_module
from wudabench import WudaClassifier

METHODS = ["mdd", "rda", "cpc", "dividemix", "adamatch"]
SETTINGS = {"iterations": 3, "max_rows": 75}


@pytest.mark.parametrize("task", ["books-dvd", "office31-amazon-webcam", "synd-mnist"])
@pytest.mark.parametrize("name", METHODS)
def test_run_is_bitwise_identical_alone_and_in_a_cohort(name, task):
    runs = make_smoke_runs(name, task, seeds=(0, 1), **SETTINGS)
    in_cohort, alone = (
        method.predict(method.data.target.rows) for method in map(train_module, (runs, runs[1:]))
    )
    assert torch.equal(in_cohort[1], alone[0])
    assert not torch.equal(in_cohort[1], in_cohort[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpc", "dividemix", "adamatch"])
def test_graph_replay_on_images_matches_the_cpu(name, gpu, caplog):  # noqa: F811
    runs = make_smoke_runs(name, "synd-mnist", seeds=(0, 1), epochs=2, iterations=4, max_rows=75)
    on_gpu, on_cpu = (train_module(runs, device) for device in (gpu, CPU))
    indices = on_cpu.data.target.rows
    torch.testing.assert_close(
        on_gpu.predict(indices).cpu(), on_cpu.predict(indices), rtol=0, atol=0.05
    )
    assert "without a CUDA graph" not in caplog.text


@pytest.mark.parametrize(
    ("name", "input_type"),
    [
        ("mdd", "dense"),
        ("rda", "images"),
        ("cpc", "sparse"),
        ("dividemix", "images"),
        ("adamatch", "sparse"),
    ],
)
def test_fit_on_few_samples_saves_a_model_with_the_same_predictions(name, input_type, tmp_path):
    generator = np.random.default_rng(0)
    labels = np.array([0, 1] * 6 + [2])
    inputs = generator.integers(0, 255, (23, 8, 8, 3), dtype=np.uint8)
    if input_type != "images":
        inputs = inputs.reshape(23, -1).astype(float)
    if input_type == "sparse":
        inputs = scipy.sparse.csr_matrix(inputs // 200)
    classifier = WudaClassifier(method=name, settings={"epochs": 2, "iterations": 2}, device="cpu")
    expected = classifier.fit(inputs[:13], labels, inputs[13:]).predict_proba(inputs)
    classifier.save(tmp_path / "model")
    actual = WudaClassifier.load(tmp_path / "model").predict_proba(inputs)
    np.testing.assert_allclose(actual.sum(axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
