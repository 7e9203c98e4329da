"""Table readers, column type inference and cell parsing."""

import datetime
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from wudabench.ensemble.stacking import fit_embeddings
from wudabench.errors import UserError
from wudabench.io.loader import ReadOptions, load_data, read_labels
from wudabench.io.parsing import AUTO_DETECT, SAMPLE_ROW_COUNT, Numerals, ParseOptions
from wudabench.preprocessing.encoder import Encoder
from wudabench.preprocessing.schema import infer_schema


def make_sample_values():
    rng = np.random.default_rng(0)
    amounts = rng.normal(0, 3000, 60).round(2)
    seconds = rng.integers(1, 9000, 60)
    offsets = pd.to_timedelta(rng.integers(10**6, size=60), "min")
    return amounts, seconds, pd.Timestamp("2024-01-01") + offsets


AMOUNTS, SECONDS, TIMESTAMPS = make_sample_values()
CLEAN_TABLE = pd.DataFrame({"a": AMOUNTS, "b": SECONDS / 4, "town": ["Oslo", "Bonn", "Rome"] * 20})


def parse_column(cells, fitted_on=None, options=AUTO_DETECT):
    """Encode `cells` as [row, feature], with a schema inferred from `fitted_on` or from `cells`."""
    table = pd.DataFrame({"v": cells})
    training_table = table if fitted_on is None else pd.DataFrame({"v": fitted_on})
    schema = infer_schema(training_table, training_table, (), ())
    numbers, levels, _ = schema.resolve_format(training_table, options).read(table, options)
    return np.hstack([numbers, levels])


def infer_block(source, target):
    """Return the input block inferred for a column with the cells `source` and `target`."""
    tables = (pd.DataFrame({"v": cells, "w": 1.5}) for cells in (source, target))
    return infer_schema(*tables, (), ()).column_specs[0].block


def format_decimal_comma(number):
    return f"{number:,.2f}".translate(str.maketrans(".,", ",."))


NUMBER_FORMATS = {
    "dollars": lambda v: f"{'-' * int(v < 0)}${abs(v):,.2f}",
    "sign inside": lambda v: f"£{v:,.2f}",
    "code": lambda v: f"CHF {v:,.2f}".replace(",", "'"),
    "euros": lambda v: f"{format_decimal_comma(v)}\u00a0€",
    "spaces": lambda v: f"{v:,.2f}".replace(",", " ").replace(".", ","),
    "brackets": lambda v: f"${v:,.2f}" if v > 0 else f"(${-v:,.2f})",
    "minus last": lambda v: f"{abs(v):.2f}{'-' * int(v < 0)}",
    "Unicode minus": lambda v: f"{v}".replace("-", "−"),
    "percent": lambda v: f"{v} %",
    "unit": lambda v: f"{v}kg",
    "two units": lambda v: f"{v * 1000:.0f} g" if abs(v) < 1000 else f"{v} kg",
    "degrees": lambda v: f"{v} °C",
    "Arabic": lambda v: f"{v}".translate(str.maketrans("0123456789.", "٠١٢٣٤٥٦٧٨٩٫")),
    "full width": lambda v: f"{v}円".translate(
        str.maketrans("0123456789.-", "０１２３４５６７８９．－")
    ),
    "a spreadsheet's text": lambda v: f'="{v}"',
    "NumPy's repr": repr,
    "thousands": lambda v: f"${v / 1000:.5f}k",
}


@pytest.mark.parametrize("variant", NUMBER_FORMATS)
def test_formatted_number_parses_to_its_value(variant):
    cells = [NUMBER_FORMATS[variant](amount) for amount in AMOUNTS]
    np.testing.assert_allclose(parse_column([*cells, "n/a", ""])[:, 0], [*AMOUNTS, np.nan, np.nan])


def test_ascii_and_unicode_numeral_patterns_agree():
    written = [formatter(amount) for formatter in NUMBER_FORMATS.values() for amount in AMOUNTS[:5]]
    cells = [cell for cell in [*written, "US$ 5", "3 km/h", "12 m2", "x1"] if cell.isascii()]
    ascii_only = Numerals(pd.Series(cells))
    with_unicode = Numerals(pd.Series([*cells, "5 €"]))
    np.testing.assert_array_equal(ascii_only.get_values("."), with_unicode.get_values(".")[:-1])
    assert ascii_only.units.tolist() == with_unicode.units.tolist()[:-1]


def test_sentence_after_a_number_is_not_a_unit():
    cells = pd.Series(["12 kilometres", "12 angry men in a room"])
    assert Numerals(cells).valid.tolist() == [True, False]


@pytest.mark.parametrize(
    "formatter",
    [
        lambda s: f"{s // 3600}:{s // 60 % 60:02}:{s % 60:02}",
        lambda s: f"0:{s // 60:02}:{s % 60:02}" if s < 6000 else f"{s // 60}m {s % 60}s",
        lambda s: f"{s // 3600}h {s // 60 % 60}min {s % 60}s",
        lambda s: f"PT{s // 60}M{s % 60}S",
        lambda s: pd.Timedelta(seconds=s),
        lambda s: datetime.timedelta(seconds=int(s)),
    ],
)
def test_duration_parses_to_seconds(formatter):
    assert parse_column([formatter(s) for s in SECONDS])[:, 0].tolist() == SECONDS.tolist()


@pytest.mark.parametrize(
    "variant",
    [
        "%Y-%m-%dT%H:%M:%S+02:00",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%Y/%m/%d %H:%M",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%B %d, %Y %H:%M",
        "%B %d, %Y at %I:%M %p",
        "%A, %d %B %Y, %H:%M",
        "%d-%b-%y %H:%M:%S.000",
        "%Y年%m月%d日 %H:%M",
    ],
)
def test_timestamp_features_are_independent_of_format(variant):
    actual = parse_column(TIMESTAMPS.strftime(variant))
    np.testing.assert_allclose(actual, parse_column(TIMESTAMPS), atol=1e-8)
    assert actual[:, 5].tolist() == (TIMESTAMPS.day_of_week > 4).tolist()
    angle = np.arctan2(actual[:, 7], actual[:, 6]) % (2 * np.pi)
    np.testing.assert_allclose(
        angle * 720 / np.pi, 60 * TIMESTAMPS.hour + TIMESTAMPS.minute, atol=1e-3
    )


def test_yyyymmdd_integers_and_unix_times_parse_as_dates():
    days = TIMESTAMPS.normalize()
    seconds = TIMESTAMPS.as_unit("s").astype(int)
    np.testing.assert_allclose(
        parse_column(days.strftime("%Y%m%d").astype(int)), parse_column(days)
    )
    for column in (seconds, 1000 * seconds):
        table = pd.DataFrame({"created_at": column})
        actual, *_ = infer_schema(table, table, (), ()).read(table, AUTO_DETECT)
        np.testing.assert_allclose(actual, parse_column(TIMESTAMPS), atol=1e-8)


def test_fitted_format_resolves_ambiguous_cells():
    dates = ["03/04/2024"]
    day_first = TIMESTAMPS.strftime("%d/%m/%Y")
    assert np.array_equal(parse_column(dates, day_first), parse_column(["2024-04-03"], day_first))
    assert parse_column(["1.234"], list(map(format_decimal_comma, AMOUNTS))).item() == 1234
    assert parse_column(["1.234"], list(map(str, AMOUNTS))).item() == 1.234


def test_ambiguous_date_or_incompatible_unit_raises_with_remedy():
    dates = [f"0{day}/0{month}/2024" for day in range(1, 10) for month in range(1, 10)]
    with pytest.raises(UserError, match=r"column 'v'.*--dates"):
        parse_column(dates)
    assert np.diff(parse_column(dates, options=ParseOptions(date_order="day-first"))[:2, 0]) == 31
    with pytest.raises(UserError, match=r"column 'v': '5 m'.*in 'kg'"):
        parse_column(["5 m"], [f"{amount} kg" for amount in AMOUNTS])


def test_boolean_spellings_parse_to_the_same_value():
    assert parse_column(["1", "yes", "True", "0", "no"], ["TRUE", "FALSE"]).T.tolist() == [
        [1, 1, 1, 0, 0]
    ]


def test_workbook_and_its_csv_export_encode_equally(tmp_path):
    fractions = np.random.default_rng(6).integers(1000, size=60) / 1000
    days = TIMESTAMPS.normalize()
    workbook = openpyxl.Workbook()
    names = ["fraction", "price", "day", "clock", "paid"]
    workbook.active.append(names)
    displayed = []
    for fraction, price, day, timestamp in zip(fractions, AMOUNTS, days, TIMESTAMPS):
        workbook.active.append([fraction, price, day, timestamp.time(), bool(price > 0)])
        workbook.active.cell(workbook.active.max_row, 1).number_format = "0.0%"
        paid = str(price > 0).upper()
        displayed.append(
            [f"{fraction:.1%}", f"${price:,.2f}", f"{day:%m/%d/%Y}", f"{timestamp:%I:%M %p}", paid]
        )
    workbook.save(tmp_path / "workbook.xlsx")
    pd.DataFrame(displayed, columns=names).to_csv(tmp_path / "displayed.csv", index=False)
    tables = [
        load_data(tmp_path / name, labelled=False).x for name in ("workbook.xlsx", "displayed.csv")
    ]
    for first, second in (tables, tables[::-1]):
        np.testing.assert_allclose(*Encoder("a table").fit_transform(first, second), atol=1e-5)


def test_parquet_lists_parse_as_vectors(tmp_path):
    vectors = np.random.default_rng(7).normal(size=(30, 7))
    pd.DataFrame({"v": [*vectors, None]}).to_parquet(tmp_path / "rows.parquet")
    actual = parse_column(load_data(tmp_path / "rows.parquet", labelled=False).x["v"])
    np.testing.assert_array_equal(actual, [*vectors, [np.nan] * 7])


PATTERNS = [
    "{} ± {}",
    "{}, {}",
    "POINT ({} {})",
    "{}cm x {}cm",
    '{{"depth": {}, "rain": {}}}',
    "from {}–{} (est.)",
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_pattern_column_extracts_its_numbers(pattern):
    pairs = np.c_[AMOUNTS, SECONDS / 8e7]
    cells = [pattern.format(*pair) for pair in pairs]
    np.testing.assert_array_equal(parse_column(cells), pairs)
    reformatted = cells[0].upper().replace(" ", "\u00a0 ")
    np.testing.assert_array_equal(
        parse_column([reformatted, "", "unknown"], cells), [pairs[0], *[[np.nan] * 2] * 2]
    )
    with pytest.raises(UserError, match=r"row 1, column 'v'.*does not match the source's pattern"):
        parse_column([f"{first} to {second}" for first, second in pairs], cells)


@pytest.mark.parametrize("pattern", ["{}/{}", "{} / {} mmHg", "{}x{}", "{}'{}\"", "{} of {}"])
def test_integers_with_measurement_separators_form_a_pattern(pattern):
    pairs = np.random.default_rng(2).normal([120, 80], 10, (200, 2)).round().astype(int)
    np.testing.assert_array_equal(parse_column([pattern.format(*pair) for pair in pairs]), pairs)


def test_pattern_column_omits_record_numbers():
    cells = [f'{{"id": {row}, "paid": {amount}}}' for row, amount in enumerate(AMOUNTS)]
    np.testing.assert_array_equal(parse_column(cells)[:, 0], AMOUNTS)


def test_frequent_values_get_extra_levels_within_the_budget():
    codes = [f"P{row % 300}" for row in range(1500)] + [f"R{row}" for row in range(200)]
    np.testing.assert_array_equal(
        parse_column(codes),
        pd.get_dummies(pd.Series(codes[:1500])).reindex(range(1700), fill_value=False),
    )
    table = pd.DataFrame(dict.fromkeys("abcdefghi", codes))
    assert [column.width for column in infer_schema(table, table, (), ()).column_specs] == [200] * 9


def test_one_or_two_token_phrases_are_text():
    rng = np.random.default_rng(5)
    words = [a + b for a in "bcdfghjklm" for b in "aeiou"]
    cells = [" ".join(rng.choice(words, 1 + row % 2)) for row in range(200)]
    assert infer_block(cells, cells) == "text"


def test_tags_are_counted_as_tokens():
    rng = np.random.default_rng(3)
    names = [a + b for a in "bcdfgh" for b in "aeiou"]
    table = pd.DataFrame({"v": ["|".join(rng.choice(names, 3, False)) for _ in range(200)]})
    schema = infer_schema(table, table, (), ()).with_vocabulary(table, table)
    counts = schema.count_tokens(table.v).toarray()
    actual = counts[:, [schema.vocabulary.index(name) for name in names]]
    np.testing.assert_array_equal(actual, table.v.str.get_dummies()[names])


@pytest.mark.parametrize("seed", range(5))
def test_record_numbers_are_ids_and_counts_are_not(seed):
    rng = np.random.default_rng(seed)
    numbers = 5000 + np.cumsum(rng.integers(1, 9, size=600))
    assert infer_block(numbers[:300], numbers[300:]) == "ids"
    assert infer_block(rng.permutation(numbers[:300]), numbers[300:]) == "ids"
    assert (
        infer_block([f"{n:,}" for n in numbers[:300]], [f"{n:,}" for n in numbers[300:]]) == "ids"
    )
    assert (
        infer_block([f"A-{n}" for n in numbers[:300]], [f"A-{n}" for n in numbers[300:]]) == "ids"
    )
    for measurements in (rng.poisson(40, 600), rng.lognormal(10, 1, 600).astype(int)):
        assert infer_block(measurements[:300], measurements[300:]) == "numbers"
        assert infer_block(np.sort(measurements[:300]), measurements[300:]) == "numbers"


def test_decimal_index_column_is_numeric_unless_sorted():
    measurements = pd.DataFrame({"index": np.random.default_rng(0).normal(1.5, 0.1, 90), "w": 1.5})
    numbered = measurements.assign(index=[f"{row // 9}.{row % 9 + 1}" for row in range(90)])
    blocks = [
        infer_schema(table, table, (), ()).column_specs[0].block
        for table in (measurements, numbered)
    ]
    assert blocks == ["numbers", "ids"]


@pytest.mark.parametrize(
    "formatter",
    [
        lambda row, draw: f"2024/{row + 7}",
        lambda row, draw: f"{draw % 40}/{draw:06}",
        lambda row, draw: f"{draw % 900 + 100}-{draw % 9000 + 1000}",
        lambda row, draw: f"10.0.{draw % 250}.{draw // 250 % 250}",
        lambda row, draw: f"scan_{row}.5.png",
        lambda row, draw: f"{draw:x},{draw * 7:x}",
    ],
)
def test_codes_containing_numbers_are_ids(formatter):
    cells = list(map(formatter, range(400), np.random.default_rng(4).integers(10**6, size=400)))
    assert infer_block(cells[:200], cells[200:]) == "ids"


@pytest.mark.parametrize("letters", ["好坏快慢美丑冷热", "あいうえおかきく", "กขคงจฉชซ"])
def test_unspaced_scripts_are_tokenised_by_character(letters):
    rng = np.random.default_rng(8)
    texts = pd.DataFrame({"v": ["".join(rng.choice(list(letters), 14)) for _ in range(50)]})
    schema = infer_schema(texts, texts, (), ()).with_vocabulary(texts, texts)
    counts = schema.count_tokens(texts.v)[:, schema.vocabulary.index(letters[0])]
    assert counts.toarray()[:, 0].tolist() == texts.v.str.count(letters[0]).tolist()


@pytest.mark.parametrize(
    "marker", ["NA", "N/A", "#N/A", "#DIV/0!", "null", "?", "-", "NaN", "None"]
)
def test_missing_value_marker_is_a_blank_label(marker):
    assert read_labels(pd.Series(["cat", marker, "dog"])).tolist() == ["cat", "", "dog"]


@pytest.mark.parametrize("classes", [["none", "mild", "severe"], ["NA", "EU", "AS"], ["+", "-"]])
def test_missing_value_marker_is_kept_when_it_resembles_other_labels(classes):
    assert read_labels(pd.Series(classes)).tolist() == classes


CSV_TEXT = CLEAN_TABLE.to_csv(index=False)
CSV_WITH_RULE = CSV_TEXT.replace("\n", "\n---,---,---\n", 1)
SUMS = f"{AMOUNTS.sum():.2f},{SECONDS.sum() / 4}"
FILE_VARIANTS = {
    "footer": f"{CSV_TEXT}\nSource: our survey\nExported 3 May 2026, by the lab\n",
    "row count": f"{CSV_TEXT}(60 rows)\n",
    "named total": f"{CSV_TEXT}{SUMS},Total\n",
    "total without caption": f"{CSV_TEXT}{SUMS},\n",
    "separator after rows": CSV_TEXT.replace("\n", ",\n").replace(",\n", "\n", 1),
    "separator after all": CSV_TEXT.replace("\n", ",\n"),
    "R's row names": CLEAN_TABLE.to_csv(index_label=False, quoting=2),
    "R's formatter.table": CLEAN_TABLE.to_csv(index_label=False, quoting=2, sep=" "),
    "spaces": CLEAN_TABLE.to_csv(index=False, sep=" "),
    "aligned": f"Sales by town\n\n{CLEAN_TABLE.to_string(index=False)}",
    "aligned, with row names": CLEAN_TABLE.to_string(),
    "a space before each quotation": CLEAN_TABLE.to_csv(index=False, quoting=2).replace(",", ", "),
    "Markdown": "".join(f"|{line}|\n" for line in CSV_WITH_RULE.replace(",", "|").splitlines()),
    "a database's shell": CSV_WITH_RULE.replace("-,-", "-+-").replace(",", " | ") + "+---+---+\n",
    "title with a quotation marker": f'The "big survey\n\n{CSV_TEXT}',
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_titles_footers_and_dialects_do_not_change_the_table(variant, tmp_path):
    (tmp_path / "rows.csv").write_text(FILE_VARIANTS[variant])
    table = load_data(tmp_path / "rows.csv", labelled=False, expected=ReadOptions(["town"])).x
    np.testing.assert_array_equal(*Encoder("a table").fit_transform(table, CLEAN_TABLE))


def test_json_lines_load_and_an_invalid_line_is_reported(tmp_path):
    path = tmp_path / "rows.jsonl"
    text = CLEAN_TABLE.to_json(orient="records", lines=True)
    path.write_text(text)
    np.testing.assert_array_equal(
        *Encoder("a table").fit_transform(load_data(path, labelled=False).x, CLEAN_TABLE)
    )
    for invalid_line in ("[1, 2]", '{"a": 1'):
        path.write_text(f"{text}\n{invalid_line}")
        with pytest.raises(UserError, match="line 62 is not one JSON object"):
            load_data(path, labelled=False)


@pytest.mark.parametrize("formatter", ["{:.2f}".format, "${:,.2f}".format, format_decimal_comma])
@pytest.mark.parametrize("is_total", [True, False])
def test_total_is_compared_with_all_rows_of_a_long_table(formatter, is_total, tmp_path):
    amounts = np.random.default_rng(1).uniform(1, 3000, SAMPLE_ROW_COUNT + 500).round(2)
    last = amounts.sum() if is_total else amounts[:SAMPLE_ROW_COUNT].sum()
    lines = [f"{formatter(amount)};Oslo" for amount in amounts]
    (tmp_path / "rows.csv").write_text("\n".join(["paid;town", *lines, f"{formatter(last)};"]))
    table = load_data(tmp_path / "rows.csv", labelled=False, expected=ReadOptions(["town"])).x
    assert len(table) == len(amounts) + (not is_total)


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("seed", range(4))
def test_unmatched_quotes_do_not_merge_rows(separator, seed, tmp_path):
    rng = np.random.default_rng(seed)
    templates = ["so it {}", "so it {}", '"so it {}', 'so it {}"', 'a 5" {}', '"so" it {}']
    texts = [rng.choice(templates).format(row) for row in range(80)]
    lines = (f"{text}{separator}{row % 2}\n" for row, text in enumerate(texts))
    path = tmp_path / "rows.csv"
    path.write_text(f"text{separator}label\n{''.join(lines)}")
    data = load_data(path, labelled=True, label="label")
    assert data.x.text.tolist() == texts
    assert data.labels.tolist() == ["0", "1"] * 40


@pytest.mark.parametrize("separator", ",\t")
def test_quoted_cell_keeps_separators_quotes_and_newlines(separator, tmp_path):
    texts = ["one,\ntwo", 'he said "no"\n\nand left', "a\tb", '"', "plain"] * 4
    table = pd.DataFrame({"n": np.arange(20) / 2, "text": texts})
    table.to_csv(tmp_path / "rows.csv", index=False, sep=separator)
    assert load_data(tmp_path / "rows.csv", labelled=False).x.text.tolist() == texts


def test_oversized_array_is_rejected_from_its_header(tmp_path):
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive, archive.open("X.npy", "w") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**5)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(UserError, match="100,000,000,000 cells"):
        load_data(tmp_path / "huge.npz", labelled=False)


@pytest.mark.slow
def test_wide_categorical_table_stays_within_memory_limit():
    levels = [f"v{level}x" for level in range(50)]
    table = pd.DataFrame(np.random.default_rng(9).choice(levels, (200, 150)))
    tracemalloc.start()
    fit_embeddings(*Encoder("a table").fit_transform(table, table))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 300 * 2**20
