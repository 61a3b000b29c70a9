"""CSV and TSV files as people save them: the fit of the clean data, or a message with the column, row and cause."""

import gzip
import re
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxglm
from jaxglm.errors import InputError
from jaxglm.inputs.files.totals import row_of_totals

FORMULA = "y ~ région + income + count"


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 60
    columns = {"région": rng.choice(["Île de France", "Nord, Est", "Sud"], n), "y": rng.normal(size=n).round(4)}
    return pd.DataFrame(columns | {"income": rng.uniform(900, 9000, n).round(2), "count": rng.integers(4, size=n)})


@pytest.fixture
def write(tmp_path):
    def write(text, name="data.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write


def csv(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def with_cell(frame, column, rows, value):
    frame = frame.astype({column: object})
    frame.loc[rows, column] = value
    return frame


def assert_fit_of(data, path):
    model, expected = jaxglm.fit(FORMULA, path, family="gaussian"), smf.ols(FORMULA, data).fit()
    assert list(model.terms) == list(expected.params.index)
    assert_allclose(model.coef, expected.params, rtol=1e-9)


SAME = {
    "clean": csv,
    "semicolons": lambda d: csv(d, sep=";"),
    "tabs": lambda d: csv(d, sep="\t"),
    "bars": lambda d: csv(d, sep="|"),
    "byte-order mark": lambda d: "\ufeff" + csv(d),
    "Windows line ends": lambda d: csv(d, lineterminator="\r\n"),
    "old Mac line ends": lambda d: csv(d, lineterminator="\r"),
    "blank rows": lambda d: "\n" + csv(d).replace("\n", "\n\n\r\n", 5) + ",,,\n \n",
    "blank rows with old Mac line ends": lambda d: csv(d, lineterminator="\r\r"),
    "Windows line ends, translated twice": lambda d: csv(d, lineterminator="\r\r\n"),
    "notes beside the table": lambda d: csv(d).replace("\n", ",,,,,,\n").replace(",0,,,,,,", ",0,,n,60,mean,3,m", 1),
    "decimal commas": lambda d: csv(d, sep=";", decimal=","),
    "quoted decimal commas": lambda d: csv(d, decimal=","),
    "thousands": lambda d: csv(d.assign(income=d.income.map("{:,.2f}".format))),
    "title": lambda d: "Survey of 2024, final\n\n" + csv(d),
    "padded title": lambda d: "Survey of 2024;;;\n;;;\n" + csv(d, sep=";"),
    "Excel's sep line": lambda d: "sep=;\n" + csv(d, sep=";"),
    "all quoted": lambda d: csv(d, quoting=1),
    "row labels": lambda d: csv(d, index=True),
    "trailing delimiter": lambda d: csv(d).replace("\n", ",\n"),
    "padding": lambda d: csv(d, sep=";").replace(";", " ; "),
    "decomposed accents": lambda d: unicodedata.normalize("NFD", csv(d)[:500]) + csv(d)[500:],
    "a very long cell": lambda d: csv(with_cell(d.assign(note="x"), "note", [0, 40], 'long, "and"\n' * 120_000)),
    "DOS's end of file": lambda d: csv(d) + "\x1a",
    "a column without a name that no term uses": lambda d: csv(d.assign(**{"": d.y})),
    "line break in a cell": lambda d: csv(d.assign(note='a "b"\nc')),
}


@pytest.mark.parametrize("form", SAME)
def test_the_same_fit_as_the_clean_file(data, write, form):
    assert_fit_of(data, write(SAME[form](data)))


def test_a_compressed_file(data, write):
    assert_fit_of(data, write(gzip.compress(csv(data, sep="\t").encode()), "data.tsv.gz"))


@pytest.mark.parametrize("gap", ["", "NA", "n/a", "#N/A", "NULL", "NaN", "-", "?", "."])
def test_missing_cells(data, write, gap):
    with pytest.warns(jaxglm.FitWarning, match="Dropped 2 of 60 rows .* 2 in 'income'"):
        assert_fit_of(data.drop([3, 9]), write(csv(with_cell(data, "income", [3, 9], gap))))


REFUSED = {
    "'income' has 'unknown' at row 12 of data.csv": lambda d: csv(with_cell(d, "income", 10, "unknown")),
    "'income' has 'unknown' at row 14 of data.csv": lambda d: "Title\n\n" + csv(with_cell(d, "income", 10, "unknown")),
    "'income' has 'refused' at row 2 ": lambda d: csv(with_cell(d, "income", range(45), "refused")),
    "'count' has 'two' at row 5 ": lambda d: csv(with_cell(d, "count", 3, "two")),
    "'y' has '#DIV/0!' at row 5 ": lambda d: csv(with_cell(d, "y", 3, "#DIV/0!")),
    "'income' has '0x1F' at row 102 ": lambda d: csv(
        with_cell(pd.concat([d, d], ignore_index=True), "income", 100, "0x1F")
    ),
    "'income' has '1,5' at row 5 ": lambda d: csv(with_cell(d, "income", 3, "1,5")),
    "at row 2 of data.csv, a number written with a symbol": lambda d: csv(d.assign(income=d.income.map("${}".format))),
    "at row 2 of data.csv, a number written with a": lambda d: csv(d.assign(income=d.income.map("{} EUR".format))),
    "'income' has 'EUR' at row 2 ": lambda d: csv(d).replace("\n", "\n,,EUR,\n", 1),
    "at row 62 of data.csv, which is the sum": lambda d: csv(d) + f"Total,{d.y.sum():.4f},{d.income.sum():.2f},0\n",
    "'income' has 'x' at row 9 of data.csv": lambda d: csv(with_cell(d, "income", 3, "x")).replace("\n", "\n\n", 4),
    "Row 5 of": lambda d: csv(d).replace("\n", "\n\n \n\nSud,1\n", 1),
    "'income' is inf at row 5 ": lambda d: csv(with_cell(d, "income", 3, "Inf")),
    "has 2 cells, but the others have 4": lambda d: csv(d) + "Sud,0.1",
    "has a quote that does not close": lambda d: csv(d.assign(note="x"), sep=";").replace(";x", ';"x', 1),
    "Row 1 of": lambda d: csv(d[["y", "income"]], header=False),
    "2 columns named 'income'": lambda d: csv(d[[*d.columns, "income"]]),
    "is not UTF-8 text: see line 1": lambda d: csv(d).encode("cp1252"),
    "no rows": lambda d: csv(d[:0]),
    "is empty": lambda d: "",
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_with_the_place_and_the_cause(data, write, message):
    with pytest.raises(InputError, match=re.escape(message)):
        jaxglm.fit(FORMULA, write(REFUSED[message](data)), family="gaussian")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: with_cell(d, "count", range(20), "many"), "'count' holds 4 different numbers as text"),
        (lambda d: d.assign(count=d["count"].map("{:02}".format)), "'count' holds 4 different numbers as text"),
        (lambda d: with_cell(d, "région", 0, "SUD"), "both 'SUD' and 'Sud'"),
        (lambda d: with_cell(d, "région", 0, "Nord,\xa0Est"), r"'Nord,\\xa0Est'"),
    ],
)
def test_levels_that_may_be_a_mistake_are_named_unless_marked(data, write, spoil, message):
    path = write(csv(spoil(data)))
    with pytest.warns(jaxglm.FitWarning, match=message):
        guessed = jaxglm.fit("y ~ count + région", path, family="gaussian")
    count = "count" if "count" in guessed.terms else "C(count)"
    assert_allclose(jaxglm.fit(f"y ~ {count} + C(région)", path, family="gaussian").coef, guessed.coef)


@pytest.mark.parametrize(
    ("above", "below", "row"),
    [
        (["Total"], [], 2),
        (["Mean", "Total"], [], 3),
        (["Total"], ["Mean"], 2),
        ([], ["Total", "Mean"], 62),
        ([], ["Mean", "Total", "Source"], 63),
        ([], ["Total", "blank", "Source"], 62),
    ],
)
@pytest.mark.parametrize("column", ["y", "count"])
def test_totals_wherever_they_are(data, write, above, below, row, column):
    x = data[column]
    summaries = {"Total": f"Total,{x.sum():.4f}", "Mean": f"Mean,{x.mean():.4f}", "Source": "Source: us,", "blank": ","}
    lines = [f"shop {i},{value}" for i, value in enumerate(x)]
    text = "\n".join(["shop,x", *map(summaries.get, above), *lines, *map(summaries.get, below)])
    with pytest.raises(InputError, match=f"at row {row} of data.csv, which is the sum"):
        jaxglm.read_table(write(text))
    with pytest.raises(InputError, match=r"at row 32 of data\.csv, which is the sum"):
        jaxglm.read_table(write("\n".join(["shop,x", *lines[:30], summaries["Total"], *lines[30:]])))


@pytest.mark.parametrize("below", [",\n,31", ",31\n,5.17", ",\n,31\n,\nSource: us,"])
def test_totals_without_a_label_beside_other_such_rows(write, below):
    with pytest.raises(InputError, match="which is the sum"):
        jaxglm.read_table(write("shop,x\na,9\nb,8\nc,6\nd,4\ne,3\nf,1\n" + below))


@pytest.mark.parametrize(
    ("rows", "row"),
    [
        ("a,9\nb,8\nTotal,17", 4),
        ("Grand total,23\na,9\nb,8\nc,6", 2),
        ("a,9\nb,8\nc,6\nd,4\ne,3\nf,6\nMin,3\nMax,9\nSUM,36\nMean,6\nCount,6", 10),
        ("a,9.25\nb,8.5\nc,6\nSumme,23.75", 5),
        ("Gesamt,2375\nMittel,791.7\na,925\nb,850\nc,600", 2),
        ("a,9\nb,8\nc,6\nd,4\ne,3\nf,7\nkleinster,3\ngrößter,9\nSumme,37\nMittel,6.17\nAnzahl,6", 10),
    ],
)
def test_a_total_of_few_rows_or_among_many_summaries(write, rows, row):
    with pytest.raises(InputError, match=f"at row {row} of data.csv, which is the sum"):
        jaxglm.read_table(write("shop,x\n" + rows))


def test_a_row_of_units_is_named_though_only_an_expression_reads_its_column(data, write):
    with pytest.raises(InputError, match="'income' has 'EUR' at row 2 "):
        jaxglm.fit("y ~ log(income)", write(csv(data).replace("\n", "\n,,EUR,\n", 1)), family="gaussian")


def test_a_firm_named_total_is_data(write):
    assert jaxglm.read_table(write("firm,x\nShell,9\nBP,8\nTotal,17\nEni,5")).x.tolist() == [9, 8, 17, 5]


@pytest.mark.parametrize(
    "values",
    [
        [9, 8, 6, 23],
        [1024, 2048, 3072, 4096],
        [1, 1, 1, 1, 2, 6, 9, 14, 30, 70],
        [56, 1, 7, 26, 11, 0, 7, 0, 4, 1],  # `match` in DAAG's cuckoohosts
        [1, 1, 1, 1, 1, 1, 1, 1, 5, 1],  # `geoErr` in DAAG's hotspots2006
        [0.9, 0.5, -0.7, -0.3, 0.1, -0.3, 5.3 - 5.1, -0.1, -0.1],
    ],
)
def test_a_sum_that_may_be_chance_is_data(write, values):
    text = "".join(f"shop {i},{value}\n" for i, value in enumerate(values))
    assert jaxglm.read_table(write("shop,x\n" + text)).x.tolist() == values


def test_a_last_row_of_missing_decimals_is_a_row(write):
    assert_allclose(jaxglm.read_table(write("x,y\n0.5,1.5\nNA,NA\n,\n")), [[0.5, 1.5], [np.nan, np.nan]])


def test_small_whole_numbers_are_seldom_taken_for_totals(rng):
    tables = [*rng.integers(-3, 4, (500, 12)), *rng.poisson(2, (500, 12))]
    labels = pa.chunked_array([list("abcdefghijkl")])
    found = [row_of_totals(1.0 * values, labels) for values in tables]
    assert sum(row not in (None, 11) for row in found) <= 10


@pytest.mark.parametrize("values", [[1.5, 2.5, 4.0], ["u", "v", "u"], [None, 2.5, 4.0], [None, "v", "u"]])
@pytest.mark.parametrize("index", [None, list("abc"), [[1, 1, 2], list("aba")]])
def test_one_column_beside_row_labels(write, values, index):
    table = jaxglm.read_table(write(pd.DataFrame({"x": values}, index).to_csv()))
    assert table.astype(object).where(table.notna(), None).to_dict("list") == {"x": values}


def test_a_column_without_a_name_does_not_vanish(write):
    with pytest.raises(InputError, match=r"Column 2 of .* has values but no name"):
        jaxglm.fit("y ~ .", write("y,,x\n1,5,2\n2,3,4\n4,4,4\n"), family="gaussian")


def test_a_mark_that_reads_both_ways_is_not_guessed(write):
    path = write("y;x\n1;1.234\n2;2.500\n4;3.125\n")
    with pytest.raises(InputError, match=r"'x' has '1\.234' at row 2 .* decimal=','"):
        jaxglm.read_table(path)
    assert jaxglm.read_table(path, decimal=",").x.tolist() == [1234, 2500, 3125]
    assert jaxglm.read_table(path, decimal=".").x.tolist() == [1.234, 2.5, 3.125]
    assert jaxglm.read_table(write("y;x\n1,5;1.234\n2;2.500\n")).x.tolist() == [1234, 2500]


def test_what_each_column_becomes(write):
    path = write("zip,id,flag,code,n\n02139,9007199254740993,TRUE,None,1\n10001,,false,NA,\n1,2,true,x,3\n")
    table = jaxglm.read_table(path)
    assert table.iloc[0].tolist() == ["02139", 9007199254740993, True, "None", 1]
    assert table.iloc[1].isna().tolist() == [False, True, False, True, True]
    assert jaxglm.read_table(path, text={"code": ["NA"]}, columns=["code"]).code.tolist() == ["None", "NA", "x"]


def test_columns_kept_as_text(write):
    path = write("code,n\n1.10,NA\n1.1,2\n")
    assert jaxglm.read_table(path, text=["code"], columns="code").to_dict("list") == {"code": ["1.10", "1.1"]}
    assert jaxglm.read_table(path, text={"n": "NA"}).n.tolist() == ["NA", "2"]
    with pytest.raises(InputError, match="Did you mean 'code'"):
        jaxglm.read_table(path, text=["cod"])


def test_one_column_with_decimal_commas(write):
    assert jaxglm.read_table(write("x\n1,5\n2,25\n3\n")).x.tolist() == [1.5, 2.25, 3]


def test_a_blank_line_inside_a_cell_is_kept(write):
    assert jaxglm.read_table(write('x,note\n1,"a\n\nb"\n\n2,c\n')).note.tolist() == ["a\n\nb", "c"]


def test_another_encoding_by_name(data, write):
    table = jaxglm.read_table(write(csv(data).encode("utf-16")), encoding="utf-16")
    pd.testing.assert_frame_equal(table, data)


def test_predictions_read_a_file_as_the_model_knows_its_columns(write):
    """Alone, 007 would be a number to some readers, and NA (Namibia) a gap."""
    model = jaxglm.fit("y ~ g", {"y": [1, 1, 2, 2, 4, 4], "g": ["007", "007", "NA", "NA", "x", "x"]}, family="poisson")
    assert_allclose(model.predict(write("other,g\n1,NA\n2,\n3,007\n")), [2, np.nan, 1])


@pytest.mark.parametrize("columns", [["income"], ["income", "count"]])
def test_a_row_of_empty_cells_keeps_its_place_among_predictions(data, write, columns):
    model = jaxglm.fit(data[columns], data.y, family="gaussian")
    new = data[columns].reindex([-1, 0, -2, 1])
    for text in (csv(new), csv(new).replace('""', "")):
        assert_allclose(model.predict(write(text)), model.predict(new))


def test_a_spreadsheet_is_refused(write):
    with pytest.raises(InputError, match="only CSV, TSV and Parquet"):
        jaxglm.read_table(write(b"PK", "data.xlsx"))
