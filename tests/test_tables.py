"""Tables as people save them, the data clauses, and errors that name a cell."""

import bz2
import gzip
import lzma
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import program_of, study_of

import dcgl
from dcgl.data.study import join
from dcgl.data.whole import read_whole
from dcgl.diagnostics import Cell, Log
from dcgl.model.arithmetic import decode
from dcgl.model.printer import roundest

pytestmark = pytest.mark.usefixtures("in_a_folder")
CLEAN = """\
city,dose,income,smoker,n
Zürich,1.5,1200.5,1,2
Köln,0.25,23000.75,0,1
New York,-2.125,980.1,1,3
Zürich,3.75,45000,0,0
Köln,0.5,1500.25,0,4
New York,10,760.4,1,5
"""
COLUMNS = {
    "city": ["Zürich", "Köln", "New York"] * 2,
    "dose": [1.5, 0.25, -2.125, 3.75, 0.5, 10],
    "income": [1200.5, 23000.75, 980.1, 45000, 1500.25, 760.4],
    "smoker": [1, 0, 1, 0, 0, 1],
}
NODES = "node city, dose, income\nnode smoker ~ Bernoulli"


def read(content, nodes=NODES, clauses=""):
    """The table and the warnings."""
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    study, warnings = study_of(f'data "t.csv" {clauses}\n{nodes}')
    return study.table, warnings


def columns(*arguments, **options):
    return {name: decode(values) for name, values in read(*arguments, **options)[0].values.items()}


def errors(*arguments, **options):
    with pytest.raises(dcgl.DcglError) as caught:
        read(*arguments, **options)
    return [diagnostic for diagnostic in caught.value.diagnostics if diagnostic.severity == "error"]


def each_line(change):
    return "".join(f"{change(line)}\n" for line in CLEAN.splitlines())


SEMICOLONS = CLEAN.replace(",", ";")
R_TABLE = each_line(lambda line: line if "city" in line else f'"{CLEAN.index(line)}",{line}')
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands": CLEAN.replace("45000", '"45,000"').replace("23000.75", '"23,000.75"'),
    "thousands with decimal commas": SEMICOLONS.replace(".", ",").replace("45000", "45.000"),
    "minus sign": CLEAN.replace("-", "−"),
    "full-width digits": CLEAN.replace("-2.125", "－２．１２５"),
    "padding with NUL": CLEAN.replace("Köln", "Köln\0\0", 1),
    "a mark of its own in one column": SEMICOLONS.replace(";1.5;", ";1,5;")
    .replace(";0.25", ";0,25")
    .replace("-2.", "-2,")
    .replace("3.75", "3,75")
    .replace(";0.5", ";0,5"),
    "a cell of two lines": CLEAN.replace(",3\n", ',"a, b, c\nd, e, f"\n'),
    "a space before a quote": CLEAN.replace(",0.25", ', "0.25"'),
    "a header of two lines": CLEAN.replace(",dose,", ',"dose\n",'),
    "exponent": CLEAN.replace("45000", "4.5E+04"),
    "title": "Survey of doses, by city\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\nKöln", "\n\n,,,,\nKöln"),
    "index column": each_line(lambda line: f"{'' if 'city' in line else len(line)},{line}"),
    "trailing delimiter": each_line(lambda line: line + ","),
    "quotes": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "spaces": CLEAN.replace(",", " , "),
    "header case": CLEAN.replace("city,dose", "City,DOSE"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "TRUE and FALSE": CLEAN.replace(",1,", ",TRUE,").replace(",0,", ",FALSE,"),
    "comments": "# exported, by a tool, today, in full, at last\n" + CLEAN + "# the end\n",
    "notes above and below": "Doses,,,,\nSource:,a survey,2020,,\n,,,,\n" + CLEAN + "\nNotes\nDoses are daily, in mg\n",
    "trailing delimiter in the rows alone": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "R's row names": R_TABLE,
    "R's row names between tabs": R_TABLE.replace(",", "\t"),
    "titles with as many commas as the rows": "Doses, by city, daily\nA, b, c\n" + SEMICOLONS.replace(".", ","),
    "notes as wide as the table": "a,b,c,d,e\nYear,2020,f,g,h\n\n" + CLEAN,
    "a negative in brackets": CLEAN.replace("-2.125", "(2.125)"),
    "a minus after the number": CLEAN.replace("-2.125", "2.125-"),
    "dollars": CLEAN.replace("1200.5", '"$1,200.50"').replace("45000", '"$45,000"').replace("-2.125", "($2.125)"),
    "euros": SEMICOLONS.replace(".", ",").replace("1200,5", "1.200,50 €").replace("45000", "45.000\u00a0€"),
    "yes and no": CLEAN.replace(",1,", ",Yes,").replace(",0,", ",no,"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_is_saved(form):
    assert columns(SAVED[form]) == COLUMNS
    whole = {name.lower(): decode(values) for name, values in read_whole("t.csv", Log()).table.values.items()}
    assert [whole[name] for name in ("city", "dose", "income")] == [*COLUMNS.values()][:3]


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_table(suffix, library):
    path = Path(f"t.csv.{suffix}")
    path.write_bytes(library.compress(CLEAN.encode()))
    assert read_whole(path, Log()).table.values["dose"].tolist() == COLUMNS["dose"]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(dcgl.DcglError, match="cannot read"):
        read_whole(path, Log())


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(encoding):
    assert "encoding" in errors(CLEAN.encode(encoding))[0].hint
    assert columns(CLEAN.encode(encoding), clauses=f'encoding "{encoding}"') == COLUMNS


@pytest.mark.parametrize(
    ("content", "code", "line", "row", "column"),
    [
        (CLEAN.replace("0.25,", "n/a,", 1), "not-a-number", 2, 3, "dose"),
        (CLEAN.replace("3.75", "TRUE"), "not-a-number", 2, 5, "dose"),
        (CLEAN.replace("3.75", '"3,75"'), "not-a-number", 2, 5, "dose"),
        (CLEAN.replace("Köln", '"Köln', 1).replace("New", '"New', 1), "table", 1, 3, None),
        (CLEAN + "Source: a survey,,,,\n", "table", 1, 8, None),
        (CLEAN.replace("3.75", "inf"), "not-a-number", 2, 5, "dose"),
        ("A title\n\n" + CLEAN.replace("3.75", "#DIV/0!"), "not-a-number", 2, 7, "dose"),
        (CLEAN.replace("980.1,1", "980.1,2"), "outside-support", 3, 4, "smoker"),
        (CLEAN.replace("dose", "dosage"), "unknown-column", 2, None, "dose"),
        (CLEAN.replace(",n\n", ",dose\n"), "header", 1, 1, None),
        (CLEAN.replace("45000", "45,000"), "table", 1, 5, None),
        (CLEAN.replace("Köln", '"Köln', 1), "table", 1, 3, None),
        (CLEAN + "Total,13.875,72442,3,15\n", "table", 1, 8, None),
        (CLEAN.replace("Köln", "Total care") + "Total,13.875,72442,3,15\n", "table", 1, 8, None),
        (CLEAN + "All,2.3125,12073.7,0.5,2.5\n", "table", 1, 8, None),
        (CLEAN + "Source: a survey\n", "table", 1, 8, None),
        (CLEAN + "Notes,,,,\nSource: a survey,,,,\n", "table", 1, 8, None),
        (CLEAN.replace(",3\n", ',"a\nb"\n').replace("3.75", "?"), "not-a-number", 2, 6, "dose"),
        (CLEAN.replace("3.75", "$3").replace("0.25", "€1", 1), "not-a-number", 2, 5, "dose"),
        (CLEAN.replace("3.75", "3%"), "not-a-number", 2, 5, "dose"),
        (CLEAN.splitlines()[0], "no-rows", 1, None, None),
        ("", "table", 1, None, None),
    ],
)
def test_an_error_names_the_cell_and_the_line_of_the_model(content, code, line, row, column):
    (found,) = errors(content)
    assert (found.code, found.span.line, found.cell) == (code, line, Cell("t.csv", row, column))


def test_every_faulty_column_is_reported():
    found = errors(CLEAN.replace("3.75", "?").replace("980.1", "?"), clauses="weight count")
    assert [each.cell.column for each in found] == ["count", "dose", "income"]


def test_a_number_with_two_readings_is_not_guessed():
    (found,) = errors("a;b\n" + "1,250;2\n" * 6, "node a, b")
    assert (found.code, found.cell.row) == ("ambiguous-number", 2)


@pytest.mark.parametrize("form", ["decimal commas", "thousands", "gaps", "late decimals"])
def test_a_long_column_reads_exactly(form):
    values = np.round(np.random.default_rng(0).normal(size=1500) * 3000, 2)
    if form == "late decimals":
        values[:-1] = np.round(values[:-1])
    cells = [f"{value:,.2f}" if form == "thousands" else f"{value:.10g}" for value in values]
    if form == "gaps":
        cells[::7], values[::7] = ["NA"] * len(cells[::7]), np.nan
    content = "x;y\n" + "".join(f" {cell};1\n" for cell in cells)
    found = read(content.replace(".", ",") if "decimal" in form else content, "node x")[0]
    np.testing.assert_array_equal(found.values["x"], values)


@pytest.mark.parametrize(
    ("content", "nodes", "clause", "code"),
    [
        ("v\n" + "1.1\n1.10\n2\n" * 2, "node v ~ Categorical", "", "similar-levels"),
        (CLEAN.replace("Köln", "", 1), "node city", "missing [-99]", "odd-level"),
        ("a,b\n" + "x,y\nz,w\n" * 3 + "a,b\nx,w\n", "node a, b", "", "odd-level"),
    ],
)
def test_a_level_that_is_likely_a_slip_gets_a_warning(content, nodes, clause, code):
    assert {each.code for each in read(content, nodes, clause)[1]} == {code}


def test_a_column_that_is_compared_with_text_is_read_as_text():
    assert columns("zip,x\n" + "02134,1\n2134,2\n" * 5, "node x", 'where zip = "02134"') == {"x": [1] * 5}


@pytest.mark.parametrize(("spelling", "scale"), [("${:,.2f}", 1), ("{:.1f} EUR", 1), ("{:.1f}%", 100)])
def test_money_and_percents_are_numbers_with_one_note(spelling, scale):
    amounts = np.arange(-600, 600) * 12.5
    table, warnings = read("a,b\n" + "".join(f'"{spelling.format(amount)}",1\n' for amount in amounts), "node a")
    assert (table.values["a"].tolist(), [note.code for note in warnings]) == ((amounts / scale).tolist(), ["units"])


@pytest.mark.parametrize("cells", [(" $1,200.50 ", " $-   ", " $(3.00)"), ("1.200,50 €", " -   € ", "-3,00 €")])
def test_accounts_write_zero_as_a_dash(cells):
    assert columns("cost\n" + "".join(f'"{cell}"\n' for cell in cells * 2), "node cost")["cost"] == [1200.5, 0, -3] * 2


def test_pesos_between_semicolons_are_not_taken_for_dollars():
    (found,) = errors("cost;x\n" + "$1.250;1\n$990;2\n" * 3, "node cost")
    assert found.code == "ambiguous-number"


def test_a_row_of_totals_with_no_label_gets_a_warning():
    (warning,) = read(CLEAN + ",,72441.95,,\n")[1]
    assert (warning.code, warning.cell) == ("total-row", Cell("t.csv", 8, "income"))


def test_a_subtotal_gets_a_warning():
    (warning,) = read(CLEAN.replace("Zürich,3", "Subtotal,,25181.35,,\nZürich,3"), "node income")[1]
    assert (warning.code, warning.cell.row) == ("total-row", 5)


def test_points_that_may_part_thousands_are_not_taken_for_decimals():
    assert errors("x\ty\n" + "1.250\t1\n990\t2\n" * 3, "node x")[0].code == "ambiguous-number"
    assert columns("x\ty\n" + "1.250\t1\n990.000\t2\n" * 3, "node x")["x"] == [1.25, 990] * 3
    assert columns("x\ty\n" + "1.251\t1\n990\t2\n" * 3, "node x")["x"] == [1.251, 990] * 3


def test_init_names_two_more_rows_of_headings():
    Path("t.csv").write_text("a,b\nHow old?,How tall?\nQID1,QID2\n" + "20,170\n30,180\n" * 3)
    with pytest.raises(dcgl.DcglError, match="under the header"):
        read_whole("t.csv", Log())


def test_a_table_in_a_markdown_fence():
    assert columns(f"```csv\n{CLEAN}```\n") == COLUMNS


@pytest.mark.parametrize("mark", ["#NULL!", "<NA>", ".a", "\\N"])
def test_init_knows_the_missing_marks_of_other_programs(mark):
    Path("t.csv").write_text(CLEAN.replace("3.75", mark), encoding="utf-8")
    assert np.isnan(read_whole("t.csv", Log()).table.values["dose"]).nonzero()[0].tolist() == [3]


def test_a_fit_of_0_1_reads_percents_as_levels():
    Path("t.csv").write_text("dose\n" + "10%\n20%\n" * 3)
    graph = program_of('data "t.csv"\nnode dose').graph
    study = join(replace(graph, data=replace(graph.data, as_in_0_1=True)), None, Log())
    assert study.domains["dose"].levels == ("10%", "20%")


def test_a_decimal_comma_is_not_taken_for_the_end_of_a_row_name():
    assert errors("x\n" + "".join(f"{row},5\n" for row in range(1, 9)), "node x")[0].code == "table"


@pytest.mark.parametrize("gap", [" ", "    "])
def test_cells_between_spaces(gap):
    Path("t.txt").write_text(R_TABLE.replace(",", gap).replace("New York", '"New York"'), encoding="utf-8")
    assert {name: decode(read_whole("t.txt", Log()).table.values[name]) for name in COLUMNS} == COLUMNS


def test_a_single_column_is_not_split_at_its_spaces():
    read("first name\n" + "Ann Lee\nBo Li\n" * 3, "node `first name`")
    assert list(read_whole("t.csv", Log()).table.values) == ["first name"]


def test_a_row_may_go_beyond_an_input_that_was_only_0_or_1():
    read(CLEAN)
    Path("new.csv").write_text("smoker\n2\n")
    fit = dcgl.parse("set conditioner = linear\nnode smoker\nnode n ~ Normal <- smoker").fit("t.csv")
    assert "extrapolation" in fit.query('E(n | r) for r in rows("new.csv")').flags


@pytest.mark.parametrize("slip", ["köln", "Köln.", "Ｋöln", "Köln\u200b"])
def test_levels_that_differ_by_a_slip_get_a_warning(slip):
    assert [each.code for each in read(CLEAN.replace("Köln", slip, 1))[1]] == ["similar-levels"]


@pytest.mark.parametrize(
    ("mark", "clause"),
    [("", ""), ("NA", ""), ("NaN", ""), ("null", ""), ("n/a", 'missing ["n/a"]'), ("-99.0", "missing [-99]")],
)
def test_missing_cells(mark, clause):
    found = columns(CLEAN.replace("3.75", mark), clauses=clause)["dose"]
    np.testing.assert_array_equal(found, [1.5, 0.25, -2.125, np.nan, 0.5, 10])


@pytest.mark.parametrize(("family", "clause"), [('~ Categorical(["EU", "NA"])', ""), ("", "missing []")])
def test_na_can_be_a_level(family, clause):
    assert columns("region\n" + "EU\nNA\n" * 3, f"node region {family}", clause) == {"region": ["EU", "NA"] * 3}


def test_weight_counts_rows():
    table, _ = read(CLEAN, clauses="weight n")
    assert (table.size, table.positions.tolist()) == (15, [0, 1, 2, 4, 5])


def test_survey_weights_add_no_rows():
    table, _ = read(CLEAN, clauses="survey income")
    assert (table.size, table.survey.tolist()) == (6, COLUMNS["income"])


def test_a_fractional_count_points_to_survey():
    (found,) = errors(CLEAN, clauses="weight income")
    assert (found.cell, "survey income" in found.hint) == (Cell("t.csv", 2, "income"), True)


def test_clusters_are_what_is_counted():
    assert "3 clusters" in errors(CLEAN, "node dose", "cluster city")[0].message


def test_where_keeps_rows_before_they_are_checked():
    content = CLEAN.replace("0.25,", "spoilt,", 1)
    assert columns(content, clauses='weight n where city != "Köln" and income < 2000')["dose"] == [1.5, -2.125, 10]


def test_where_may_read_a_column_with_the_name_of_a_definition():
    assert columns(CLEAN.replace(",n\n", ",shift\n"), clauses="where shift > 0")["smoker"] == [1, 0, 1, 0, 1]


def test_from_computes_a_node():
    found = columns(CLEAN, 'node wealth from log(income)\nnode swiss from city = "Zürich"')
    assert found["wealth"] == pytest.approx([math.log(each) for each in COLUMNS["income"]])
    assert found["swiss"] == [1, 0, 0, 1, 0, 0]


def test_from_may_not_make_a_cell_infinite():
    (found,) = errors(CLEAN, "node size from log(n)")
    assert (found.code, found.cell) == ("not-finite", Cell("t.csv", 5, "n"))


@pytest.mark.parametrize(
    ("node", "row"),
    [("dose ~ LogNormal", 4), ("income ~ Poisson", 2), ('city ~ Categorical(["Zürich", "New York"])', 3)],
)
def test_a_value_outside_the_family_names_its_row(node, row):
    (found,) = errors(CLEAN, f"node {node}")
    assert (found.code, found.cell.row) == ("outside-support", row)


def test_a_column_that_is_a_sum_of_its_parents_is_offered_as_a_formula():
    content = "a,b,total\n" + "".join(f"{a},{a * a % 7},{a + a * a % 7}\n" for a in range(12))
    (warning,) = read(content, "node a, b\nnode total <- a, b")[1]
    assert warning.hint == "write: node total = a + b"


def test_a_short_table_is_one_error():
    (found,) = errors(CLEAN, clauses="where smoker = 1")
    assert (found.code, "3 rows" in found.message) == ("too-few-rows", True)


def test_an_empty_column_is_one_error():
    assert [diagnostic.code for diagnostic in errors("a,b\n" + ",1\n,2\n" * 3, "node a\nnode b <- a")] == [
        "too-few-rows"
    ]


@pytest.mark.parametrize(
    ("low", "high", "cut"),
    [(0.29, 0.3, 0.3), (49.97, 50.4, 50), (-3, 2, 0), (-0.52, -0.43, -0.5), (1.7e12, 1.7e12 + 1, 1.7e12 + 1)],
)
def test_a_cut_between_two_values_has_the_fewest_digits(low, high, cut):
    assert roundest(low, high) == cut
