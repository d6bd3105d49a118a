"""A diagnosis finds the faults that are planted, and no others."""

import numpy as np
import pandas as pd
import pytest
from conftest import study_of
from scipy.special import expit

import dcgl
from dcgl.diagnose.independences import Independences
from dcgl.identify.projection import project

LINEAR = "set conditioner = linear\nset level = 0.999\n"


def observed_study(model, **columns):
    study, _ = study_of(model, pd.DataFrame(columns))
    return project(study)


def checked(model, **columns):
    return Independences(observed_study(model, **columns), 0.001, lambda what, share: None).run()


def noise(count, size=800):
    return np.random.default_rng(0).normal(size=(count, size))


def test_a_removed_arrow_is_suggested_once_and_the_right_way_round():
    e = noise(5)
    a, b = e[0], e[0] + e[1]
    c, d = np.tanh(b) + e[2], a + e[3]
    columns = {"a": a, "b": b, "c": c, "d": d, "y": d + 0.4 * c**2 + e[4]}
    model = "node a\nnode b <- a\nnode c <- b\nnode d <- a\nnode y <- d"
    tests, suggestions = checked(model + ", c", **columns)
    assert (len(tests), suggestions, any(test.rejected for test in tests)) == (5, [], False)
    assert [str(each) for each in checked(model, **columns)[1]] == ["c -> y"]


def test_only_what_the_graph_implies_is_tested():
    u, z, e, f, g = noise(5)
    columns = {"z": z, "w": z + g, "t": z + u + e, "y": z + 2 * u + e + f, "m": z + e}

    def claims(model):
        return {(each.a, each.b, each.given) for each in checked(model, **columns)[0]}

    assert claims("node z, w\nnode t <- z") == {("w", "t", ("z",))}
    assert claims("node z\nnode t <- z\nnode y <- t\nconfounder t <-> y") == set()
    assert claims("node z\nlatent u\nnode t <- z, u\nnode y <- u") == {("z", "y", ())}
    assert claims("node z, w\nnode s = z + w\nnode t <- s") == {("z", "t", ("s",)), ("w", "t", ("s",))}
    assert claims("data 'x' where y > 0\nnode z\nnode t <- z\nnode m <- z\nnode y <- t, m") == set()


def test_rows_in_which_a_node_was_set_do_not_count_against_its_parents():
    z, e, f = noise(3)
    x, is_set = z + e, np.arange(800) % 2 == 0
    columns = {"z": z, "x": x, "y": np.where(is_set, z, x) + f, "regime": np.where(is_set, "y", "")}
    model = "node z\nnode x <- z\nnode y <- x"
    assert checked(model, **columns)[0][0].rejected
    assert not checked("data 'x' regime regime\n" + model, **columns)[0][0].rejected


def test_a_line_through_a_curve_fails_calibration_and_its_placebo():
    x, e, u = noise(3, 1500)
    treated = np.random.default_rng(1).random(1500) < expit(2 * x)
    table = pd.DataFrame({"x": x, "t": treated * 1, "y": x**3 + e, "fine": x + u})
    model = dcgl.parse(LINEAR + "node x\nnode t <- x\nnode y ~ Normal <- t, x\nnode fine <- x\nquery q = ate(t, y)")
    diagnosis = model.fit(table).diagnose()
    assert [check.node for check in diagnosis.calibration if check.rejected] == ["y"]
    fine = next(check for check in diagnosis.calibration if check.node == "fine")
    assert (fine.coverage_50, fine.coverage_90) == pytest.approx((0.5, 0.9), abs=0.07)
    assert [(placebo.kind, placebo.failed) for placebo in diagnosis.placebos] == [
        ("treatment", True),
        ("outcome", False),
    ]
    assert diagnosis.overlap[0].unsupported == pytest.approx((expit(2 * x) < 0.01).mean(), abs=0.012)
    assert {diagnostic.code for diagnostic in diagnosis.diagnostics} == {"poor-fit", "placebo"}


@pytest.mark.parametrize(
    ("hidden", "query", "poor"),
    [
        ("confounder t <-> y", "late(z, t, y) assuming monotone(z -> t)", False),
        ("confounder t <-> y", "ate(t, y) assuming linear(t -> y)", False),
        ("confounder t <-> y", "ate(t, y)", False),
        ("node m <- t\nconfounder t <-> y", "ate(t, y)", True),
    ],
    ids=["compliers", "slope", "bounds", "front door"],
)
def test_overlap_is_not_asked_of_a_treatment_that_an_instrument_or_bounds_stand_in_for(rng, hidden, query, poor):
    """No one is treated without an offer."""
    z, complies = rng.integers(2, size=(2, 600))
    m = rng.binomial(1, 0.3 + 0.4 * z * complies)
    table = pd.DataFrame({"z": z, "t": z * complies, "m": m, "y": rng.binomial(1, 0.3 + 0.3 * m)})
    model = f"node z\nnode t <- z\nnode y <- {'m, z' if poor else 't'}\n{hidden}\nquery q = {query}"
    assert any(overlap.poor for overlap in dcgl.parse(model).fit(table).diagnose().overlap) == poor


def test_the_command_names_exact_columns_and_the_missing_arrow(cli):
    a, b, e, f = noise(4, 300).round(4)
    table = {"a": a, "b": b, "total": a + b, "twice": 2 * a, "m": a + e, "y": 2 * a + e + f}
    pd.DataFrame(table).to_csv("table.csv", index=False)
    with open("model.dcg", "w") as file:
        file.write(LINEAR + "node a, b, twice\nnode total <- a, b\nnode m <- a\nnode y <- m")
    result = cli("diagnose", "model.dcg", "--data", "table.csv", "--json")
    assert result.exit_code == 0
    assert result.json["relations"] == [{"node": "total", "formula": "a + b"}, {"node": "twice", "formula": "2 * a"}]
    rejected = [(test["a"], test["b"], test["given"]) for test in result.json["independences"] if test["rejected"]]
    assert rejected == [("a", "y", ["m"]), ("twice", "y", ["m"])]
    assert "write: node y <- m, a" in [
        diagnostic.get("hint", "").split(";")[0] for diagnostic in result.json["diagnostics"]
    ]
    assert "a -> y" in cli("diagnose", "model.dcg", "--data", "table.csv").stdout
    assert cli("diagnose", "model.dcg", "--json").json["diagnostics"][0]["code"] == "no-data"
