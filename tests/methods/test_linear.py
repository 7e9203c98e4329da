import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression

from tests.helpers import make_smoke_runs, train_module
from wudabench.methods.linear import select_inverse_strength


def fit_reference(inputs, labels, inverse_strength):
    """Scaling the inputs by √C is equivalent to dividing the penalty by C."""
    scale = np.sqrt(inverse_strength)
    model = LogisticRegression(max_iter=10_000, tol=1e-8).fit(scale * inputs, labels)
    return lambda samples: model.predict_proba(scale * samples)


def make_noisy_problem(seed, noise_rate):
    """Return 300 training samples with noisy labels, and 1,000 test samples with true ones."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(5, size=1300)
    inputs = 0.3 * generator.normal(size=(5, 200))[labels] + generator.normal(size=(1300, 200))
    is_noisy = generator.random(300) < noise_rate
    noisy_labels = np.where(is_noisy, generator.integers(5, size=300), labels[:300])
    return inputs[:300], noisy_labels, inputs[300:], labels[300:]


@pytest.mark.parametrize("task", ["books-dvd", "bing-sun"])
def test_linear_control_equals_logistic_regression_on_centred_inputs(task):
    method = train_module(make_smoke_runs("linear", task))
    source, target = (scipy.sparse.csr_array(x).toarray() for x in method.data.host_rows(0))
    labels = method.data.source.labels[0].numpy()
    source, target = source - source.mean(axis=0), target - target.mean(axis=0)
    expected = fit_reference(source, labels, select_inverse_strength(source, labels))(target)
    np.testing.assert_allclose(method.predict(method.data.target.rows)[0], expected, atol=5e-3)


@pytest.mark.parametrize("seed", range(3))
def test_selected_strength_beats_the_default_under_label_noise(seed):
    inputs, labels, test_inputs, test_labels = make_noisy_problem(seed, noise_rate=0.4)
    default, selected = (
        np.mean(fit_reference(inputs, labels, strength)(test_inputs).argmax(axis=1) == test_labels)
        for strength in (1, select_inverse_strength(inputs, labels))
    )
    assert selected > default + 0.05


def test_selected_strength_follows_the_scale_of_the_inputs():
    inputs, labels = make_classification(200, flip_y=0.3, random_state=0)
    expected = select_inverse_strength(inputs, labels) / 100
    assert select_inverse_strength(10 * inputs, labels) == pytest.approx(expected)


def test_strength_is_selected_with_one_sample_of_each_class():
    assert select_inverse_strength(np.eye(2), np.arange(2)) > 0
