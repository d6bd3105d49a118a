"""What a typed file says of its labels, their order and its nulls is believed."""

import json
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
from conftest import study_of
from test_table_formats import fault, read, saved

import dcgl
from dcgl.data.whole import read_whole
from dcgl.diagnostics import Log

pytestmark = pytest.mark.usefixtures("in_a_folder")
ARM, SAT = np.tile([0, 1], 60), np.tile([1, 2, 2, 5, 5, 5], 20)
TRIAL = pd.DataFrame({"arm": ARM, "sat": SAT, "died": np.tile([0, 0, 1, 1, 1, 0, 1, 0], 15)})
TRIAL["y"] = 2 * ARM + np.repeat([-1.5, 1.5], 60)
LABELS = {"arm": {0: "Usual", 1: "Drug"}, "died": {0: "Survived", 1: "Died"}, "sat": {1: "low", 2: "mid", 5: "high"}}
NAMED = TRIAL.assign(**{name: TRIAL[name].map(labels) for name, labels in LABELS.items()})
ORDERED = NAMED.astype({name: pd.CategoricalDtype([*labels.values()], True) for name, labels in LABELS.items()})
ENUMS = pl.from_pandas(NAMED).cast({name: pl.Enum([*labels.values()]) for name, labels in LABELS.items()})
FILES = {
    "stata.dta": lambda path: TRIAL.to_stata(path, write_index=False, value_labels=LABELS),
    "spss.sav": lambda path: pyreadstat.write_sav(TRIAL, path, variable_value_labels=LABELS),
    "pandas.parquet": lambda path: ORDERED.to_parquet(path, row_group_size=1),
    "polars.parquet": ENUMS.write_parquet,
}


@pytest.mark.parametrize("name", FILES)
def test_init_takes_the_last_level_in_the_files_order(cli, name):
    FILES[name](name)
    result = cli("init", name, "--treatment", "arm", "--outcome", "died")
    assert 'ate(arm, died == "Died", treated = "Drug", control = "Usual")' in result.stdout
    assert not result.stderr


@pytest.mark.parametrize("frame", [ORDERED, ENUMS, pa.Table.from_pandas(ORDERED)])
def test_a_frames_categories_keep_their_order(frame):
    assert read_whole(frame, Log()).table.domains["sat"].levels == ("low", "mid", "high")
    assert read(frame, "node sat ~ Ordinal", 'where sat >= "mid"')[0]["sat"] == [*NAMED.sat[SAT >= 2]]


@pytest.mark.parametrize(("control", "treated"), [("Drug", "Usual"), ("Placebo", "Drug")])
def test_init_names_its_choice_among_plain_texts(cli, control, treated):
    TRIAL.assign(arm=np.where(ARM, treated, control)).to_csv("t.csv", index=False)
    result = cli("init", "t.csv", "--treatment", "arm", "--outcome", "y")
    assert f'treated = "{treated}", control = "{control}"' in result.stdout
    assert f'"{treated}" is taken as the treated one' in result.stderr


def test_a_labelled_node_serves_as_its_labels_and_as_its_codes():
    FILES["stata.dta"]("t.dta")
    fit = dcgl.parse("node arm, sat\nnode y ~ Normal <- arm\nnode twice = 2 * sat").fit("t.dta")
    expected = {
        "ate(arm, y)": 2,
        'ate(arm, y, treated = "Drug", control = "Usual")': 2,
        "E(y | do(arm = a)) for a in [0, 1]": [0, 2],
        "E(y | do(arm = sat > 2))": 1,
        "E(y | do(arm ~ Bernoulli(0.25)))": 0.5,
        "E(y | arm)": 2,
        "E(sat)": SAT.mean(),
        "E(twice)": 2 * SAT.mean(),
        "P(sat = 2)": 1 / 3,
        'P(sat >= "mid")': 5 / 6,
    }
    for query, value in expected.items():
        assert fit.query(query).value == pytest.approx(value, abs=0.01), query
    assert fit.query("P(sat = s) for s in levels(sat)").results.at == {"s": ["low", "mid", "high"]}
    with pytest.raises(dcgl.DcglError, match="no level 3"):
        fit.query("P(sat = 3)")


@pytest.mark.parametrize("form", ["parquet", "dta", "labels", "frame"])
def test_na_is_a_level_where_there_are_nulls(form):
    frame = pd.DataFrame({"region": ["EU", "NA", "null", None] * 3, "x": ["1.5", "NA"] + ["2.5"] * 10})
    frame.to_parquet("t.parquet")
    saved(frame.astype({"region": "category"}) if form == "labels" else frame.fillna(""), "t.dta")
    source = frame if form == "frame" else "t.parquet" if form == "parquet" else "t.dta"
    columns = read(source, "node region, x")[0]
    assert json.dumps([columns["region"][:4], columns["x"][:2]]) == '[["EU", "NA", "null", NaN], [1.5, NaN]]'
    assert json.dumps(read(source, "node region", 'missing ["", "null"]')[0]["region"][:3]) == '["EU", "NA", NaN]'


@pytest.mark.parametrize(
    ("display", "moment"),
    [("tc", "2018-07-02 13:45"), ("td", "2018-07-31"), ("tw", "2018-01-15"), ("tm", "2018-08-01"), ("tq", "2018-04-01"),
     ("th", "2018-07-01")],
)  # fmt: skip
def test_statas_dates(display, moment):
    frame = pd.DataFrame({"d": pd.to_datetime([moment] * 5 + [None]), "year": pd.to_datetime(["2018"] * 6)})
    columns = read(saved(frame, "t.dta", convert_dates={"d": display, "year": "ty"}), "node d, year")[0]
    np.testing.assert_allclose(columns["d"], [pd.Timestamp(moment).timestamp() / 86_400] * 5 + [np.nan], rtol=1e-14)
    assert columns["year"] == [2018] * 6


@pytest.mark.parametrize("name", ["t.sav", "t.xpt"])
def test_spss_and_sas_files(name):
    frame = pd.DataFrame({"day": [date(1970, 1, 11)] * 6, "at": [datetime(1970, 1, 2, 6)] * 6})
    frame = frame.assign(x=[0.5, 1, 2, 3, 4, np.nan], city=["a", "b"] * 3)
    (pyreadstat.write_sav if name == "t.sav" else pyreadstat.write_xport)(frame, name)
    columns = read(name, "node day, at, x, city")[0]
    np.testing.assert_array_equal(columns.pop("x"), frame.x)
    assert columns == {"day": [10] * 6, "at": [1.25] * 6, "city": ["a", "b"] * 3}
    Path(name).write_bytes(Path(name).read_bytes()[:150])
    assert fault(name, "node x").code == "file"


def test_what_spss_declares_missing_is_missing():
    pyreadstat.write_sav(pd.DataFrame({"age": [31, 99, 45, 52, 18, 60]}), "t.sav", missing_ranges={"age": [99]})
    np.testing.assert_array_equal(read("t.sav", "node age")[0]["age"], [31, np.nan, 45, 52, 18, 60])


def test_labels_that_are_other_numbers_than_their_codes_are_pointed_out():
    frame = pd.DataFrame({"dose": [1, 2, 3] * 4})
    pyreadstat.write_dta(frame, "t.dta", variable_value_labels={"dose": {1: "10", 2: "20", 3: "5"}})
    _, log = study_of('data "t.dta" where dose > 1\nnode dose')
    assert [warning.code for warning in log] == ["value-labels"]


def test_init_shortens_a_long_level_and_closes_its_quote(cli):
    pd.DataFrame({"reply": ["neither agree nor disagree", "agree"] * 5, "x": range(10)}).to_csv("t.csv", index=False)
    assert '# "agree", "neither agree nor…"\n' in cli("init", "t.csv").stdout
