"""Workbooks, Parquet, Stata, frames and long text files give what the clean CSV gives. And `init`."""

import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import study_of
from pyarrow import parquet

from dcgl.data import sheet, workbook
from dcgl.data.whole import read_whole
from dcgl.diagnostics import Cell, DcglError, Log
from dcgl.model.arithmetic import decode

pytestmark = pytest.mark.usefixtures("in_a_folder")
COLUMNS = {
    "city": ["Zürich", "Köln", "New York"] * 2,
    "dose": [1.5, 0.1, -2.125, 3.75, 0.5, 10],
    "smoker": [1, 0, 1, 0, 0, 1],
    "day": ["2020-01-31", "2021-06-01"] * 3,
}
READ = COLUMNS | {"day": [18292, 18779] * 3}
ROWS = [list(COLUMNS), *map(list, zip(*COLUMNS.values(), strict=True))]
NODES = "node city, dose, smoker, day"


def read(source, nodes=NODES, clauses=""):
    """The columns and the codes of the warnings."""
    path, frame = (source, None) if isinstance(source, str) else ("", source)
    study, warnings = study_of(f'data "{path}" {clauses}\n{nodes}', frame)
    columns = {name: decode(values) for name, values in study.table.values.items()}
    return columns, [warning.code for warning in warnings]


def fault(*arguments, **options):
    with pytest.raises(DcglError) as caught:
        read(*arguments, **options)
    return next(diagnostic for diagnostic in caught.value.diagnostics if diagnostic.severity == "error")


def book(change=lambda first: None, **sheets):
    made = openpyxl.Workbook()
    made.remove(made.active)
    for title, rows in sheets.items():
        tab = made.create_sheet(title)
        for row in rows:
            tab.append(row)
    change(made.worksheets[0])
    made.save("t.xlsx")
    return "t.xlsx"


def saved(table, name="t.parquet", **options):
    parquet.write_table(table, name) if name.endswith("parquet") else table.to_stata(name, version=118, **options)
    return name


DAYS = [date(2020, 1, 31), date(2021, 6, 1)] * 3
TYPED = pa.table(
    {
        "City ": pa.array(COLUMNS["city"]).dictionary_encode(),
        "dose": pa.array(COLUMNS["dose"], pa.float32()),
        "smoker": list(map(bool, COLUMNS["smoker"])),
        "day": DAYS,
        "unread": [[1, 2]] * 6,
    }
)
FORMS = {
    "workbook": lambda: book(a=ROWS),
    "workbook with a title, a margin and gaps": lambda: book(
        a=[["Doses, by city"], [], *([None, *row] for row in ROWS[:3]), [], *([None, *row] for row in ROWS[3:])]
    ),
    "workbook with typed cells": lambda: book(
        a=[ROWS[0], *([c, d, bool(s), datetime.fromisoformat(day)] for c, d, s, day in ROWS[1:])]
    ),
    "workbook with numbers as text": lambda: book(a=[*ROWS[:2], *(list(map(str, row)) for row in ROWS[2:])]),
    "workbook with notes first": lambda: book(notes=[["About the city"]], a=ROWS),
    "Parquet": lambda: saved(pa.table(COLUMNS)),
    "Parquet with other types": lambda: saved(TYPED),
    "Parquet with decimals": lambda: saved(pa.table(COLUMNS | {"dose": [Decimal(str(x)) for x in COLUMNS["dose"]]})),
    "Parquet of text": lambda: saved(pa.table({name: list(map(str, cells)) for name, cells in COLUMNS.items()})),
    "Stata": lambda: saved(pd.DataFrame(COLUMNS), "t.dta"),
    "Stata with other types": lambda: saved(
        pd.DataFrame(COLUMNS).astype({"city": "category", "dose": "float32", "day": "datetime64[s]"}),
        "t.dta",
        convert_dates={"day": "td"},
    ),
    "Arrow": lambda: TYPED,
    "Arrow in slices": lambda: pa.concat_tables([TYPED[:1], TYPED[1:1], TYPED[1:]]),
    "Polars": lambda: pl.from_arrow(TYPED),
    "pandas": lambda: TYPED.to_pandas(),
    "pandas with an index": lambda: pd.DataFrame(COLUMNS).set_index(["city", "day"]),
    "pandas with mixed cells": lambda: pd.DataFrame(COLUMNS | {"dose": ["1.5", *COLUMNS["dose"][1:]]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_values(form):
    assert read(FORMS[form]()) == (READ, [])


def test_the_sheet_must_be_named_if_two_would_do():
    name = book(first=[ROWS[0], *ROWS[:0:-1]], Second=ROWS)
    assert "2 sheets: first, Second" in fault(name).message
    assert read(name, clauses='sheet "second"') == (READ, [])
    assert fault(name, clauses='sheet "secnod"').hint == "did you mean Second?"


@pytest.mark.parametrize(("value", "message"), [("#DIV/0!", "must be a number"), ("=1+1", "no saved value")])
def test_a_bad_cell_of_a_workbook_is_named(value, message):
    found = fault(book(lambda first: first.cell(5, 2, value), a=[["Title"], *ROWS]))
    assert (message in found.message, found.cell) == (True, Cell("t.xlsx", 5, "dose"))


@pytest.mark.parametrize("last", [["Total", 13.725, 3], ["Source: a survey"]])
def test_a_row_under_a_sheets_table_is_not_read_as_data(last):
    assert fault(book(a=[*ROWS, last]), "node dose").cell == Cell("t.xlsx", 8)


def test_notes_above_and_below_a_sheets_table():
    notes = [["Doses by city"], ["Source", "a survey", 2020], ["Contact", "the office"], ["Units:", "mg"], []]
    name = book(a=[*notes, *ROWS, [], ["Notes"], ["Doses are daily."], ["Source:", "a survey"]])
    assert read(name) == (READ, ["notes"])
    assert {name: decode(values) for name, values in read_whole(name, Log()).table.values.items()} == READ


def test_merged_cells_and_hidden_rows_are_read_and_reported():
    def change(first):
        first.merge_cells("A2:A4")
        first.row_dimensions[6].hidden = True

    columns, warnings = read(book(change, a=ROWS))
    assert (columns["city"], sorted(warnings)) == (
        ["Zürich"] * 4 + COLUMNS["city"][4:],
        ["hidden-rows", "merged-cells"],
    )


def test_a_workbook_that_unpacks_to_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(workbook, "MAX_UNPACKED", 10**6)
    with ZipFile(book(a=ROWS), "a", ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", " " * 2 * 10**6)
    assert "unpacks to 2 MB; the limit is 1 MB" in fault("t.xlsx").message


@pytest.mark.parametrize("form", ["workbook", "Parquet", "Stata"])
def test_too_many_cells_are_refused(form, monkeypatch):
    monkeypatch.setattr(sheet, "MAX_CELLS", 20)
    assert fault(FORMS[form]()).code == "limit"
    assert read(FORMS[form](), "node dose")[0] == {"dose": COLUMNS["dose"]}


@pytest.mark.parametrize("form", ["workbook", "Parquet", "Stata"])
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.97])
def test_a_cut_file_is_an_error(form, share):
    path = Path(FORMS[form]())
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert fault(str(path)).code == "file"


def test_stata_labels_are_levels_unless_numbers_are_asked_for():
    frame = pd.DataFrame({"arm": [1, 2] * 4, "ill": [1, 1, 2, 2] * 2})
    name = saved(frame, "t.dta", value_labels={"arm": {1: "placebo", 2: "drug"}, "ill": {1: "Yes", 2: "No"}})
    nodes = 'node arm\nnode ill ~ Bernoulli\nnode code ~ Poisson\nnode a from arm = 2\nnode b from arm = "drug"'
    columns, warnings = read(name, nodes.replace("code", "code from arm"))
    assert (columns.pop("arm"), columns.pop("ill"), warnings) == (["placebo", "drug"] * 4, [1, 1, 0, 0] * 2, [])
    assert columns == {"code": [1, 2] * 4, "a": [0, 1] * 4, "b": [0, 1] * 4}


def test_a_stata_code_among_numbers_is_pointed_out():
    name = saved(pd.DataFrame({"age": [31, 99, 45, 52, 18, 60]}), "t.dta", value_labels={"age": {99: "refused"}})
    assert read(name, "node age") == ({"age": [31, 99, 45, 52, 18, 60]}, ["value-labels"])
    columns, warnings = read(name, "node age", 'missing ["refused"]')
    np.testing.assert_array_equal(columns["age"], [31, np.nan, 45, 52, 18, 60])
    assert "value-labels" not in warnings


def test_statas_lettered_missing_codes_are_missing():
    path = Path(saved(pd.DataFrame({"x": np.int8([11, 12, 13, 14, 15, 16, 17])}), "t.dta", write_index=False))
    dot_a, dot_z = 102, 127  # in a byte, 101 is `.`, and the letters follow
    path.write_bytes(path.read_bytes().replace(bytes([11, 12, 13]), bytes([11, dot_a, dot_z])))
    np.testing.assert_array_equal(read("t.dta", "node x")[0]["x"], [11, np.nan, np.nan, 14, 15, 16, 17])


def test_binned_columns_of_pandas_are_levels():
    frame = pd.DataFrame({"band": pd.cut([1, 2, 7, 8, 3], [0, 5, 10])})
    assert read(frame, "node band")[0] == {"band": ["(0, 5]", "(0, 5]", "(5, 10]", "(5, 10]", "(0, 5]"]}


def test_long_identifiers_stay_apart_as_clusters():
    frame = pa.table({"id": [2**60 + n for n in range(6)], "dose": COLUMNS["dose"]})
    assert read(frame, "node dose", "cluster id")[0] == {"dose": COLUMNS["dose"]}


def test_an_infinite_cell_is_an_error():
    assert fault(saved(pa.table(COLUMNS | {"dose": [1, 2, np.inf, 4, 5, 6]}))).cell == Cell("t.parquet", 3, "dose")


def test_a_text_file_needs_no_library_but_arrow():
    Path("t.csv").write_text("x\n1\n2\n3\n4\n5\n")
    code = "import sys, dcgl; dcgl.parse('node x').check('t.csv'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"pandas", "openpyxl", "narwhals"}.isdisjoint(loaded)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet", "dta"])
def test_drawn_rows_read_back(cli, suffix):
    model = 'node c ~ Categorical(["=1+1", "#N/A", "é, b"], [0.3, 0.3, 0.4])\nnode x ~ Normal(0, 1)'
    Path("m.dcg").write_text(model, encoding="utf-8")
    drawn = cli("simulate", "m.dcg", "-n", 20).stdout.splitlines()[1:]
    assert cli("simulate", "m.dcg", "-n", 20, "-o", f"t.{suffix}").exit_code == 0
    columns = read(f"t.{suffix}", "node c, x")[0]
    assert columns["c"] == [line.rpartition(",")[0].strip(' "') for line in drawn]
    assert columns["x"] == pytest.approx([float(line.rpartition(",")[2]) for line in drawn], rel=1e-15)
    if suffix == "xlsx":
        assert {cell.data_type for cell in openpyxl.load_workbook("t.xlsx").active["A"]} == {"s"}


def test_stata_does_not_rename_a_column_in_silence(cli):
    Path("m.dcg").write_text("node `a b` ~ Normal(0, 1)")
    result = cli("simulate", "m.dcg", "-o", "t.dta")
    assert (result.exit_code, "called a b" in result.stderr, Path("t.dta").exists()) == (1, True, False)


SURVEY = "A survey;;;;;;\n;Patient ID;Site;Größe (m);Smoker;Dose;Remark\n" + "".join(
    f"{n};{1000 + 7 * n};north;1,{50 + n * n % 41};{'yes' if n % 3 else 'no'};{n % 7 or 'n/a'};case {n}\n"
    for n in range(60)
)


def test_a_whole_table_says_what_it_leaves_out():
    Path("t.csv").write_text(SURVEY, encoding="utf-8")
    log = Log()
    whole = read_whole("t.csv", log)
    assert (list(whole.table.values), list(whole.skipped)) == (
        ["Größe (m)", "Smoker", "Dose"],
        ["Patient ID", "Site", "Remark", "column 1"],
    )
    assert sorted(diagnostic.code for diagnostic in log) == ["column-left-out"] * 4 + ["missing-marks"]
    assert whole.table.values["Größe (m)"][:3].tolist() == [1.5, 1.51, 1.54]
    assert np.isnan(whole.table.values["Dose"]).sum() == 9


def test_a_row_of_units_is_not_taken_for_data():
    with pytest.raises(DcglError, match="row under the header"):
        read_whole(book(a=[ROWS[0], ["", "mg", "-", ""], *ROWS[1:]]), Log())


def test_a_starter_model_runs(cli):
    Path("t.csv").write_text(SURVEY.replace("n/a", "0"), encoding="utf-8")
    Path("models").mkdir()
    assert cli("init", "t.csv", "-o", "models/m.dcg").exit_code == 0
    (query,) = cli("run", "models/m.dcg", "--json").json["queries"]
    assert query["results"][0]["value"] == pytest.approx(np.mean(np.arange(60) % 7))
    assert cli("init", "t.csv", "-o", "models/m.dcg").exit_code == 2


def test_a_starter_model_asks_for_an_effect(cli):
    Path("t.csv").write_text(SURVEY, encoding="utf-8")
    assert cli("init", "t.csv", "-o", "m.dcg", "--treatment", "smoker", "--outcome", "dose").exit_code == 0
    (query,) = cli("check", "m.dcg", "--json").json["queries"]
    assert "adjust for `Größe (m)`" in query["reason"]
