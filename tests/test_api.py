"""The Python interface."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import CAUSED, KIDNEY

import dcgl
from dcgl.estimation.families.selection import FamilySelection

COUNTS = pd.read_csv(KIDNEY.with_suffix(".csv")).to_dict("list")
EFFECT = "ate(treatment, recovered, treated = 'A', control = 'B')"


@pytest.fixture(scope="module")
def fit():
    return dcgl.load(KIDNEY).fit()


def test_an_answer_has_a_verdict_a_value_and_an_interval(fit):
    answer = fit.query(EFFECT)
    assert (answer.verdict, answer.value) == ("identified", pytest.approx(CAUSED["A"] - CAUSED["B"], abs=0.002))
    assert answer.interval[0] < 0 < answer.value < answer.interval[1]


def test_a_swept_answer_as_a_frame(fit):
    frame = fit.run()["caused"].to_frame()
    assert frame["t"].tolist() == ["A", "B"]
    assert frame["value"].tolist() == pytest.approx([*CAUSED.values()], abs=0.002)


def test_a_sample_follows_its_intervention(fit):
    rows = fit.sample(4000, do="treatment = 'A'")
    assert (list(rows), set(rows["treatment"])) == (["size", "treatment", "recovered"], {"A"})
    assert rows["recovered"].mean() == pytest.approx(CAUSED["A"], abs=0.03)


FRAMES = {
    "pandas": pd.DataFrame,
    "pandas with other types": lambda columns: pd.DataFrame(columns, index=list("abcdefgh")).astype(
        {"size": "category", "recovered": bool, "patients": "Float64"}
    ),
    "Polars": pl.DataFrame,
    "Arrow": pa.table,
}


@pytest.mark.parametrize("kind", FRAMES)
def test_a_frame_gives_what_its_file_gives(fit, kind):
    assert dcgl.load(KIDNEY).fit(FRAMES[kind](COUNTS)).query(EFFECT).results == fit.query(EFFECT).results


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_null_in_a_frame_is_a_missing_cell(make):
    frame = make({"t": [0, 1] * 5, "y": [1.5, None, 0.2, 3.1, float("nan"), 2.2, 0.4, 2.9, 1.1, 2.5]})
    answer = dcgl.parse("node t\nnode y <- t\nquery q = ate(t, y)").check(frame)["q"]
    assert answer.verdict == "assumed"
    assert "missing at random" in " ".join(answer.assumptions).lower()


def test_an_error_in_a_frame_names_the_position():
    with pytest.raises(dcgl.DcglError, match="<frame>, row 7, column patients"):
        dcgl.load(KIDNEY).check(pd.DataFrame(COUNTS | {"patients": [1] * 7 + [-1]}))


def test_data_of_another_type_is_refused():
    with pytest.raises(TypeError, match="this is a dict"):
        dcgl.load(KIDNEY).check(COUNTS)


def test_a_mistake_in_a_query_leaves_the_fit_usable(fit):
    with pytest.raises(dcgl.DcglError, match="did you mean recovered"):
        fit.query("E(recoverd)")
    assert fit.query("P(size = 'small')").value == pytest.approx(357 / 700)


def test_keywords_replace_the_options_of_the_model():
    text = "node x ~ Normal(0, 1)\nset seed = 1"
    own, same, other = (dcgl.parse(text, **options).fit().sample(5) for options in ({}, {"seed": 1}, {"seed": 2}))
    assert own.equals(same)
    assert not own.equals(other)


def test_a_failed_assertion_is_a_warning():
    with pytest.warns(dcgl.DcglWarning, match="does not hold"):
        assert dcgl.parse("node t ~ Bernoulli(0.25)\nquery p = P(t)\nassert p > 0.5").fit().run()["p"].value == 0.25


def test_a_refused_query_has_no_number():
    model = dcgl.parse("node t\nnode y <- t\nconfounder t <-> y\nquery q = ate(t, y)")
    answer = model.check()["q"]
    assert (answer.verdict, answer.value, answer.interval, len(answer.to_frame())) == ("refused", None, None, 0)


def test_a_table_of_rows_is_read_again_when_it_changes(tmp_path):
    fit, path = dcgl.parse("node x ~ Normal(0, 1)\nnode y ~ Normal(2 * x, 1)").fit(), tmp_path / "new.csv"
    for cells, expected in [("1\n2\n", [2, 4]), ("3\n4\n5\n", [6, 8, 10])]:
        path.write_text(f"x\n{cells}")
        assert fit.query(f"E(y | r) for r in rows('{path}')").value == pytest.approx(expected)


def chain_of_four():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 4)).cumsum(1), columns=[*"abcd"])
    return dcgl.parse("node a\nnode b <- a\nnode c <- b\nnode d <- c\nquery q = shift(a, b)"), table


def test_only_the_nodes_that_a_query_needs_are_fitted(trainings):
    model, table = chain_of_four()
    fit = model.fit(table)
    assert trainings == []
    assert [node.name for node in fit.report().nodes if node.conditioner] == ["b"]
    assert {key.target for keys in trainings for key in keys} <= {"a", "b"}
    assert [node.name for node in fit.nodes if node.conditioner] == ["b", "c", "d"]
    assert [node.name for node in fit.report().nodes if node.conditioner] == ["b"]


def test_a_fit_does_not_follow_later_changes_to_its_frame():
    model, table = chain_of_four()
    fit, mean = model.fit(table), table.d.mean()
    table.loc[:, "d"] = 0.0
    assert fit.query("E(d)").value == pytest.approx(mean)


def test_a_mean_needs_no_flow_and_is_the_same_once_there_is_one(monkeypatch):
    rng = np.random.default_rng(0)
    x, t = rng.normal(size=1500), rng.integers(2, size=1500)
    table = pd.DataFrame({"x": x, "t": t, "y": x + t + rng.choice([-3, 3], 1500) + rng.normal(size=1500) / 2})
    model = dcgl.parse("node x, t\nnode y <- x, t\nquery effect = ate(t, y)")
    with monkeypatch.context() as patched:
        patched.delattr(FamilySelection, "_fit_flexible")
        fit = model.fit(table)
        report = fit.report()
    (effect,), node = report.answers, report.nodes[-1]
    assert effect.interval[0] < 1 < effect.interval[1]
    assert (node.family, node.heldout_loglik, bool(node.conditioner)) == (None, None, True)

    whole_first = model.fit(table)
    assert fit.nodes == whole_first.nodes
    assert fit.nodes[-1].family == "Mixture(Normal, Normal)"
    assert whole_first.report().answers[0].results == effect.results
    assert whole_first.report().nodes == report.nodes
