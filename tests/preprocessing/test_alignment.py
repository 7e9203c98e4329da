"""Robustness of the encoder to outliers, missing target columns and changes of unit."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

from wudabench import WudaClassifier
from wudabench.errors import UserError
from wudabench.io.loader import load_data
from wudabench.preprocessing.encoder import Encoder


def make_domain(seed, sample_count=200):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=sample_count)
    size = 10 + 3 * labels + rng.normal(0, 0.6, sample_count)
    return pd.DataFrame({"size": size, "noise": rng.random(sample_count)}), labels


SOURCE, SOURCE_LABELS = make_domain(0)
TARGET, TARGET_LABELS = make_domain(1)


def encode_domains(source, target):
    input_type = "a table" if hasattr(source, "columns") else "a matrix"
    return Encoder(input_type).fit_transform(source, target)


def compute_target_accuracy(source, target):
    return WudaClassifier().fit(source, SOURCE_LABELS, X_target=target).score(target, TARGET_LABELS)


@pytest.mark.parametrize("outlier", [999_999, -1e12, 3.4e38, 1.7e308])
@pytest.mark.parametrize("count", [1, 60])
@pytest.mark.parametrize("domain_index", [0, 1])
def test_outliers_do_not_change_the_scaling_of_other_values(outlier, count, domain_index):
    tables = [SOURCE.copy(), TARGET.copy()]
    tables[domain_index].loc[: count - 1, "size"] = outlier
    actual = encode_domains(*tables)[domain_index]
    expected = encode_domains(SOURCE, TARGET)[domain_index]
    np.testing.assert_allclose(actual[count:, -2:], expected[count:], atol=0.1)
    # In the target alone, a conventional or frequent outlier is a code for a missing value.
    is_code = domain_index and (outlier == 999_999 or count == 60)
    assert (actual[:count, -1] == (0 if is_code else 5 * np.sign(outlier))).all()


@pytest.mark.parametrize("seed", range(5))
def test_columns_without_outliers_use_plain_standardisation(seed, caplog):
    rng = np.random.default_rng(seed)
    columns = [
        rng.lognormal(0, 1, 330),
        rng.lognormal(5, 1, 330) * (rng.random(330) < 0.1),
        rng.poisson(0.1, 330),
        rng.normal(37, 0.5, 330) + 273 * (np.arange(330) >= 300),
    ]
    matrix = np.column_stack(columns)
    expected = ((matrix - matrix.mean(axis=0)) / matrix.std(axis=0)).clip(-5, 5)
    np.testing.assert_allclose(
        np.vstack(encode_domains(matrix[:300], matrix[300:])), expected, atol=1e-5
    )
    assert not caplog.records


@pytest.mark.parametrize(
    ("source_cells", "target_cells"),
    [
        (SOURCE_LABELS + 1, np.nan),
        (SOURCE_LABELS + 1, 0),
        (SOURCE_LABELS + 1, np.where(np.arange(200) % 10, np.nan, TARGET_LABELS + 1)),
        (np.array(["x", "y", "z"])[SOURCE_LABELS], ""),
        (np.array(["x", "y", "z"])[SOURCE_LABELS], ["north", "south"] * 100),
    ],
)
def test_informative_column_unusable_in_target_is_masked(source_cells, target_cells, caplog):
    source = SOURCE.assign(outcome=source_cells)
    target = TARGET.assign(outcome=target_cells)
    assert compute_target_accuracy(source, target) > 0.9
    assert "'outcome' is missing or has unknown values" in caplog.text


def test_column_is_kept_when_target_has_one_source_level(caplog):
    source = SOURCE.assign(site=["x", "y"] * 100)
    target = TARGET.assign(site="y")
    assert encode_domains(source, target)[0][:, 2:].tolist() == [[1, 0], [0, 1]] * 100
    assert not caplog.records


def test_fit_transform_does_not_modify_its_input():
    source = SOURCE.to_numpy().copy()
    target = TARGET.to_numpy() * [1000, np.nan]
    Encoder("a matrix").fit_transform(source, target, scale={1: 1000})
    np.testing.assert_array_equal(source, SOURCE)


def test_id_column_with_few_shared_values_is_categorical():
    source, target = (
        pd.DataFrame({"store_id": labels + 7}) for labels in (SOURCE_LABELS, TARGET_LABELS)
    )
    assert compute_target_accuracy(source, target) == 1
    encoder = Encoder("a table")
    encoder.fit_transform(SOURCE.join(source), TARGET.join(target + 3))
    assert "store_id" not in encoder.columns.feature_names


def test_merged_excel_cell_fills_all_its_rows(tmp_path):
    table = SOURCE.assign(label=np.array(["a", "b", "c"])[SOURCE_LABELS]).sort_values("label")
    path = tmp_path / "rows.xlsx"
    table.set_index(["label", "noise"]).to_excel(path, startrow=2)
    assert openpyxl.load_workbook(path).active.merged_cells.ranges
    assert load_data(path, labelled=True, label="label").labels.tolist() == table.label.tolist()


def test_empty_target_raises_with_its_row_count():
    source = SOURCE.assign(site=["x", "y"] * 100)
    with pytest.raises(UserError, match="there are 0 target samples"):
        compute_target_accuracy(source, source[:0])
