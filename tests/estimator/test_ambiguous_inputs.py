"""Units, missing-value codes, letter case, numeric labels, and the content of a model file."""

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from safetensors.numpy import load_file
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, load_wine
from sklearn.ensemble import VotingClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from wudabench import WudaClassifier
from wudabench.cli import main
from wudabench.data.splits import read_user_task
from wudabench.errors import UserError
from wudabench.estimator.ensemble_fit import fit_ensemble_classifier
from wudabench.estimator.fit import encode_data
from wudabench.io.loader import read_labels
from wudabench.preprocessing.encoder import Encoder
from wudabench.recipes.tasks import Domain

pytestmark = pytest.mark.usefixtures("working_directory")


def make_domain(seed, row_count=200):
    generator = np.random.default_rng(seed)
    labels = generator.integers(3, size=row_count)
    table = pd.DataFrame({"size": 10 + 3 * labels + generator.normal(0, 0.6, row_count)})
    table["unrelated"] = generator.uniform(20, 30, row_count)
    table["count"] = generator.integers(4, size=row_count)
    return table, labels


SOURCE, SOURCE_LABELS = make_domain(0)
TARGET, TARGET_LABELS = make_domain(1)


def encode_tables(source, target):
    return Encoder("a table").fit_transform(source, target)


def run_fit(source, target, *options):
    source.to_csv("source.csv", index=False)
    target.to_csv("target.csv", index=False)
    files = ["--source=source.csv", "--target=target.csv", "--out=model", "--overwrite"]
    return main(["fit", *files, "--label=label", *options])


@pytest.mark.parametrize("factor", [1000, 2.2046, 1 / 25.4])
def test_possible_unit_change_is_an_error_until_its_factor_is_given(factor, capfd):
    source = SOURCE.assign(label=SOURCE_LABELS)
    target = TARGET.assign(size=TARGET["size"] * factor)
    assert run_fit(source, target) == 2
    assert "--scale size=" in capfd.readouterr().err
    assert run_fit(source, target, f"--scale=SIZE={factor}") == 0
    assert np.mean(pd.read_csv("model/predictions.csv").prediction == TARGET_LABELS) > 0.95


def test_real_shift_is_kept_with_a_factor_of_one():
    target = TARGET.assign(size=TARGET["size"] * 10)
    encoded = encode_data(SOURCE, SOURCE_LABELS, target, "auto", {}, scale={"size": 1})
    assert encoded.source[:, 1].max() < encoded.target[:, 1].min()


def test_unit_change_in_an_uninformative_column_needs_no_scale():
    target = TARGET.assign(unrelated=TARGET.unrelated * 3)
    model = WudaClassifier().fit(SOURCE, SOURCE_LABELS, X_target=target)
    assert model.score(target, TARGET_LABELS) > 0.95


@pytest.mark.parametrize("factor", [2, 10, 1000])
def test_gain_on_every_column_is_corrected_as_covariate_shift(factor):
    inputs, labels = load_wine(return_X_y=True)
    target = factor * inputs[1::2]
    model = WudaClassifier().fit(inputs[::2], labels[::2], X_target=target)
    assert model.score(target, labels[1::2]) > 0.9


def test_dimensions_of_an_embedding_have_no_unit():
    source, target = np.random.default_rng(0).uniform(1, 2, size=(2, 200, 48))
    target[:, 0] *= 20
    encoder = Encoder("a matrix")
    encoded_source, encoded_target = encoder.fit_transform(source, target)
    assert not encoder.unit_candidates
    assert encoded_source[:, 0].max() < encoded_target[:, 0].min()


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("szie=2", "did you mean 'size'"),
        ("size=-1", "positive"),
        ("size", "COLUMN=FACTOR"),
        ("size=0.1", "did you mean 10"),
    ],
)
def test_invalid_scale_is_rejected_with_its_cause(option, cause, capfd):
    target = TARGET.assign(size=TARGET["size"] * 10)
    assert run_fit(SOURCE.assign(label=SOURCE_LABELS), target, f"--scale={option}") == 2
    assert cause in capfd.readouterr().err


@pytest.mark.parametrize("code", [-9, -1, -999, 99, 9999, -99.9])
@pytest.mark.parametrize("step", [3, 100])
def test_missing_value_code_in_the_target_equals_empty_cells(code, step):
    is_missing = np.zeros(TARGET.shape, bool)
    is_missing[::step, 0] = True
    is_missing[1::4, 2] = True
    actual = encode_tables(SOURCE, TARGET.mask(is_missing, code))
    np.testing.assert_array_equal(actual, encode_tables(SOURCE, TARGET.mask(is_missing)))


def test_saved_model_reads_the_missing_value_code():
    is_missing = TARGET.index % 3 == 0
    coded = TARGET.assign(size=TARGET["size"].mask(is_missing, -9))
    empty = TARGET.assign(size=TARGET["size"].mask(is_missing, np.nan))
    WudaClassifier().fit(SOURCE, SOURCE_LABELS, X_target=coded).save("model")
    model = WudaClassifier.load("model")
    np.testing.assert_array_equal(model.predict_proba(coded), model.predict_proba(empty))


@pytest.mark.parametrize("shift", [-12, -2, 6, 90])
def test_shifted_values_are_not_detected_as_missing_value_codes(shift):
    encoder = Encoder("a table")
    encoder.fit_transform(SOURCE.round(), (TARGET + shift).round())
    assert "missing_codes" not in encoder.arrays


def test_categories_that_differ_only_in_case_stay_distinct():
    genotypes = np.array(["AA", "Aa", "aa"])
    source = pd.DataFrame({"gene": genotypes[SOURCE_LABELS]})
    target = pd.DataFrame({"gene": genotypes[TARGET_LABELS]})
    WudaClassifier().fit(source, SOURCE_LABELS, X_target=target).save("model")
    assert WudaClassifier.load("model").score(target, TARGET_LABELS) == 1


def test_categories_match_in_any_case_where_the_source_has_one_spelling():
    colours = np.array(["red", "Green", "blue"])
    source = pd.DataFrame({"colour": colours[SOURCE_LABELS]})
    target = pd.DataFrame({"colour": colours[TARGET_LABELS]})
    uppercase = pd.DataFrame({"colour": target.colour.str.upper()})
    np.testing.assert_array_equal(encode_tables(source, uppercase), encode_tables(source, target))


def test_labels_keep_their_case_only_when_it_distinguishes_classes():
    assert read_labels(pd.Series(["AA", "Aa", "aa", "AB"])).tolist() == ["AA", "Aa", "aa", "AB"]
    assert read_labels(pd.Series(["no", "No", "no", "yes"])).tolist() == ["no", "no", "no", "yes"]


@pytest.mark.parametrize("template", ["{:.0f}", "{:.1f}", "${:.0f}", "{:.0f} kg"])
def test_quantity_as_the_label_is_an_error_that_names_the_override(template, capfd):
    table, _ = make_domain(0, 900)
    quantity = 3 * table["size"] + np.random.default_rng(0).normal(0, 4, len(table))
    source = table.assign(label=quantity.map(template.format))
    assert run_fit(source, TARGET) == 2
    assert "--categorical-label" in capfd.readouterr().err


def test_many_numbered_classes_are_not_detected_as_a_quantity():
    generator = np.random.default_rng(0)
    labels = generator.integers(30, size=600)
    source = pd.DataFrame(
        4 * generator.normal(size=(30, 4))[labels] + generator.normal(size=(600, 4))
    )
    assert run_fit(source.assign(label=labels), source) == 0


def test_categorical_label_overrides_the_check():
    source = SOURCE.assign(label=np.arange(len(SOURCE)) % 20 / 3)
    assert run_fit(source, TARGET, "--categorical-label") == 0


def test_model_file_holds_no_training_sample_and_agrees_with_the_full_ensemble():
    inputs, labels = load_digits(return_X_y=True)
    source, target = inputs[:500], inputs[500:900]
    model = WudaClassifier().fit(source, labels[:500], X_target=target)
    model.save("model")
    encoded = encode_data(source, labels[:500], target, "auto", {})
    samples = np.concatenate([encoded.source, encoded.target])
    representations = [samples]
    for term in model.model_.ensemble.terms:
        for end in range(1, len(term.feature_maps)):
            transformed = samples
            for feature_map in term.feature_maps[:end]:
                transformed = feature_map(transformed)
            representations.append(transformed)
    distances = [
        cdist(array, features).min() / features.std(axis=0).sum() * features.shape[1] ** 0.5
        for array in load_file("model/model.safetensors").values()
        for features in representations
        if array.ndim == 2 and array.shape[1] == features.shape[1]
    ]
    assert min(distances) > 0.1
    expected = fit_ensemble_classifier(encoded, 0).logits(encoded.target).argmax(axis=1)
    assert np.mean(model.predict(target) == expected) > 0.97


def test_source_test_file_is_converted_as_its_training_file():
    """The source has decimal commas and a column that the target leaves empty."""
    source = SOURCE.assign(label=SOURCE_LABELS, size=(SOURCE["size"] / 10).round(3))
    source.loc[0, "size"] = 1.5
    source.to_csv("train.csv", sep=";", decimal=",", index=False)
    source.to_csv("test.csv", sep=";", decimal=",", index=False)
    TARGET.assign(label=TARGET_LABELS, unrelated=np.nan).to_csv("target.csv", index=False)
    domains = (
        Domain(name="a", train="train.csv", test="test.csv", label="label"),
        Domain(name="b", train="target.csv", label="label"),
    )
    (train, test), _, _ = read_user_task(*domains, None, 32, None)
    np.testing.assert_array_equal(test.x, train.x)


def test_source_test_images_keep_the_intensity_range_of_the_source():
    images = np.random.default_rng(0).integers(256, size=(20, 8, 8)).astype(np.float32)
    for name, scale in (("source", 1), ("target", 1 / 255)):
        np.savez(f"{name}.npz", X=scale * images, y=np.arange(20) % 2)
    domains = (
        Domain(name="a", train="source.npz", test="source.npz"),
        Domain(name="b", train="target.npz"),
    )
    (train, test), _, _ = read_user_task(*domains, None, 8, None)
    np.testing.assert_array_equal(test.x, train.x)


def test_parallel_ensemble_in_a_pipeline_is_rejected_unless_the_target_is_transformed():
    def make_pipeline(job_count, **options):
        ensemble = VotingClassifier([("a", WudaClassifier())], voting="soft", n_jobs=job_count)
        return Pipeline([("scale", StandardScaler()), ("ensemble", ensemble)], **options)

    with sklearn.config_context(enable_metadata_routing=True):
        with pytest.raises(UserError, match="transform_input"):
            make_pipeline(2).fit(SOURCE, SOURCE_LABELS, X_target=TARGET)
        with joblib.parallel_config("threading"):
            for pipeline in (make_pipeline(1), make_pipeline(2, transform_input=["X_target"])):
                pipeline.fit(SOURCE, SOURCE_LABELS, X_target=TARGET)
                assert pipeline.score(TARGET, TARGET_LABELS) > 0.95


def test_parallel_search_in_a_pipeline_is_rejected_without_metadata_routing():
    search = GridSearchCV(WudaClassifier(), {"random_state": [0]}, n_jobs=2)
    pipeline = Pipeline([("scale", StandardScaler()), ("search", search)])
    with pytest.raises(UserError, match="n_jobs=1"):
        pipeline.fit(SOURCE, SOURCE_LABELS, search__X_target=TARGET)
