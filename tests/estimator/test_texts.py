"""Text beside other columns or other text, compared with a fit on the informative columns only."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from wudabench import WudaClassifier

# The first this many samples of each table are the source, and the rest are the target.
SOURCE_SIZE = 600
VOCABULARY = np.array([f"w{index}" for index in range(1000)])


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def make_texts(generator, topics, keyword_count=1, filler_count=8):
    """Return one text per topic index. Each topic has four keywords; fillers follow Zipf's law."""
    keywords = 4 * topics[:, None] + generator.integers(4, size=(len(topics), keyword_count))
    fillers = 100 + generator.zipf(1.2, (len(topics), filler_count)) % 900
    texts = VOCABULARY[np.c_[keywords, fillers]]
    return [" ".join(generator.permutation(tokens)) for tokens in texts]


def add_label_noise(labels):
    """Return `labels` with 20% symmetric noise, the same on every call."""
    generator = np.random.default_rng(1)
    class_count = labels.max() + 1
    offsets = generator.integers(1, class_count, len(labels))
    is_flipped = generator.random(len(labels)) < 0.2
    return (labels + offsets * is_flipped) % class_count


def fit_and_score(labels, target_mask=slice(None), **columns):
    """Return the model and its accuracy, with the target restricted to `target_mask`."""
    table = pd.DataFrame(columns)
    target = table[SOURCE_SIZE:][target_mask]
    noisy_labels = add_label_noise(labels)[:SOURCE_SIZE]
    model = WudaClassifier().fit(table[:SOURCE_SIZE], noisy_labels, X_target=target)
    return model, model.score(target, labels[SOURCE_SIZE:][target_mask])


def measure_accuracy(labels, target_mask=slice(None), **columns):
    return fit_and_score(labels, target_mask, **columns)[1]


def test_uninformative_number_does_not_reduce_accuracy_of_text(generator):
    labels = generator.integers(12, size=900)
    text = make_texts(generator, labels)
    # Short texts get a forest only where there are no other columns.
    threshold = measure_accuracy(labels, text=text) - 0.05
    assert threshold > 0.9
    assert measure_accuracy(labels, text=text, noise=generator.normal(size=900)) > threshold


def test_uninformative_text_does_not_reduce_accuracy_of_numbers(generator):
    numbers = dict(zip("abcd", generator.normal(size=(4, 900))))
    labels = np.digitize(sum(numbers.values()), [-1, 1])
    text = make_texts(generator, generator.integers(20, size=900), filler_count=20)
    baseline = measure_accuracy(labels, **numbers)
    assert measure_accuracy(labels, text=text, **numbers) > baseline - 0.03


@pytest.mark.parametrize("placeholder", ["", "pending"])
def test_text_missing_from_the_target_does_not_reduce_accuracy(placeholder, generator):
    labels = generator.integers(3, size=900)
    size = generator.normal(labels, 0.4)
    text = make_texts(generator, labels[:SOURCE_SIZE], 3) + 300 * [placeholder]
    baseline = measure_accuracy(labels, size=size)
    assert measure_accuracy(labels, size=size, text=text) > baseline - 0.03


def test_duplicate_texts_do_not_leak_the_given_label(generator):
    topics = np.arange(12) % 2
    text_indices = generator.integers(12, size=900)
    labels = topics[text_indices]
    text = np.array(make_texts(generator, topics))[text_indices]
    model, accuracy = fit_and_score(labels, text=text, noise=generator.normal(size=900))
    is_mislabelled = (add_label_noise(labels) != labels)[:SOURCE_SIZE]
    assert accuracy > 0.97
    assert roc_auc_score(is_mislabelled, model.label_doubt_) > 0.97


def test_classes_missing_from_the_target_do_not_reduce_accuracy(generator):
    labels = generator.integers(12, size=1500)
    text = np.array(make_texts(generator, labels, filler_count=14))
    target_mask = labels[SOURCE_SIZE:] < 4
    full_target_model, _ = fit_and_score(labels, text=text)
    partial_target = pd.DataFrame({"text": text[SOURCE_SIZE:][target_mask]})
    baseline = full_target_model.score(partial_target, labels[SOURCE_SIZE:][target_mask])
    assert measure_accuracy(labels, target_mask, text=text) >= baseline


def test_long_uninformative_text_column_is_dropped(generator, caplog):
    labels = generator.integers(3, size=900)
    subject = make_texts(generator, labels)
    body = make_texts(generator, generator.integers(3, size=900), 6, 40)
    expected = measure_accuracy(labels, subject=subject)
    assert measure_accuracy(labels, subject=subject, body=body) == expected
    assert "'body'" in caplog.text


def test_columns_in_which_a_token_has_opposite_meanings_are_kept_separate(generator, tmp_path):
    labels = generator.integers(2, size=900)
    table = pd.DataFrame(
        {"liked": make_texts(generator, labels, 2), "hated": make_texts(generator, 1 - labels, 2)}
    )
    model, accuracy = fit_and_score(labels, **table)
    model.save(tmp_path)
    assert accuracy > 0.95
    assert (WudaClassifier.load(tmp_path).predict_proba(table) == model.predict_proba(table)).all()
