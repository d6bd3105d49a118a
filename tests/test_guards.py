"""Each flag is raised where the data lacks what an answer needs, says what to do, and is not raised elsewhere."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import dcgl
from dcgl.engine.execution import Execution

LINEAR = "set conditioner = linear\n"
DOSE = LINEAR + "node x\nnode t ~ Normal <- x\nnode y ~ Normal <- t, x\n"


@pytest.fixture(scope="module")
def dose():
    x, *noise = np.random.default_rng(0).normal(size=(3, 600))
    t = x + noise[0]
    return dcgl.parse(DOSE).fit(pd.DataFrame({"x": x, "t": t, "y": t + x + noise[1]}))


def assert_flags(answer, *flags):
    assert answer.results[0].flags == flags
    assert {diagnostic.code for diagnostic in answer.diagnostics if diagnostic.hint} == set(flags)


@pytest.mark.parametrize(
    ("query", "verdict", "flags"),
    [
        ("E(y | do(t = x))", "identified", []),
        ("E(y | x > 1)", "identified", []),
        ("E(y | x = 1, t = 2)", "identified", []),
        ("E(y | do(t = 0))", "identified", []),
        ("E(y | do(t = 1.4))", "identified", ["poor-overlap"]),
        ("E(y | do(t = 2.3))", "assumed", ["poor-overlap"]),
        ("E(y | do(t = 2), x > 1)", "identified", []),
        ("E(y | do(t = 9))", "assumed", ["extrapolation", "poor-overlap"]),
        ("E(y | x = 6)", "identified", ["extrapolation"]),
        ("E(y | x = 2, t = -2.5)", "identified", ["extrapolation"]),
        ("E(y | t > 7)", "identified", ["extrapolation", "few-effective-draws"]),
        ("E(y | x > 2.6)", "identified", ["few-effective-draws"]),
        ("sd(y | x > 2.6)", "identified", ["few-effective-draws"]),
    ],
)
def test_flags_and_verdicts(dose, query, verdict, flags):
    answer = dose.query(f"{query} with draws = 4096")
    assert answer.verdict == verdict
    assert_flags(answer, *flags)


@pytest.mark.parametrize(
    ("assigned", "is_flagged"), [("t + 0.1", False), ("t + 1", True), ("if t > 9.9 then 20 else t", True)]
)
def test_a_few_values_just_past_the_data_are_no_extrapolation(assigned, is_flagged):
    """They take 1%, 10% and 1% of the rows past the greatest dose, and 0.5 / √n is 2%."""
    t, noise = np.linspace(0, 10, 600), np.random.default_rng(0).normal(size=600)
    fit = dcgl.parse(LINEAR + "node t\nnode y ~ Normal <- t").fit(pd.DataFrame({"t": t, "y": t + noise}))
    assert ("extrapolation" in fit.query(f"E(y | do(t = {assigned}))").flags) == is_flagged


def test_a_gap_in_the_doses_is_beyond_the_data():
    """Doses lie from 0 to 2 and from 8 to 10."""
    t, noise = np.r_[np.linspace(0, 2, 300), np.linspace(8, 10, 300)], np.random.default_rng(0).normal(size=600)
    fit = dcgl.parse(LINEAR + "node t\nnode y ~ Normal <- t").fit(pd.DataFrame({"t": t, "y": t**0.5 + noise}))
    flagged = {"1": False, "2": False, "8": False, "10 - t": False, "2.5": True, "5": True, "min(t + 3, 10)": True}
    assert {dose: "extrapolation" in fit.query(f"E(y | do(t = {dose}))").flags for dose in flagged} == flagged


def test_a_profile_that_no_rows_are_like_is_model_based(rng):
    a, b, c, d, noise = rng.normal(size=(5, 600))
    frame = pd.DataFrame({"a": a, "b": b, "c": c, "d": d, "y": a + b + c + d + noise})
    fitted, profile = dcgl.parse("node a, b, c, d\nnode y <- a, b, c, d").fit(frame), "a = 0, b = 0, c = 0"
    assert_flags(fitted.query(f"E(y | {profile})"))
    assert_flags(fitted.query(f"E(y | {profile}, d = 0)"), "model-based")
    assert_flags(fitted.query(f"E(y | {profile}, d = 0) with conditioner = linear"))


@pytest.mark.parametrize(("family", "flags"), [("~ Normal", ["poor-fit"]), ("", [])])
def test_a_wrong_shape_is_flagged_where_the_answer_rests_on_it(family, flags):
    rng = np.random.default_rng(0)
    t = rng.integers(2, size=800)
    fitted = dcgl.parse(f"node t\nnode y {family} <- t").fit(pd.DataFrame({"t": t, "y": rng.lognormal(t, 1)}))
    assert_flags(fitted.query("P(y > 3 | do(t = 1))"), *flags)
    assert_flags(fitted.query("ate(t, y)"))


def test_an_outcome_that_is_never_recorded_for_some_is_flagged_for_them():
    rng = np.random.default_rng(0)
    x = rng.normal(size=800)
    t = rng.random(800) < expit(x)
    frame = pd.DataFrame({"x": x, "t": t, "y": np.where(x > 0.8, np.nan, t + x + rng.normal(size=800))})
    fitted = dcgl.parse(LINEAR + "node x\nnode t <- x\nnode y <- t, x").fit(frame)
    assert_flags(fitted.query("ate(t, y)"), "poor-overlap")
    assert_flags(fitted.query("cate(t, y, x < 0.5)"))


def test_a_confounder_that_is_never_recorded_for_the_treated_is_flagged():
    rng = np.random.default_rng(0)
    x = rng.random(600) < 0.5
    t = rng.random(600) < 0.3 + 0.4 * x
    frame = pd.DataFrame({"x": np.where(t, np.nan, x), "t": t, "y": 1.0 * t + x + rng.normal(size=600)})
    fitted = dcgl.parse(LINEAR + "node x\nnode t <- x\nnode y ~ Normal <- t, x").fit(frame)
    assert "poor-overlap" in fitted.query("ate(t, y)").results[0].flags


def test_the_lalonde_controls_match_the_treated_and_not_everyone(shared):
    treated = pd.read_csv(shared("data/lalonde/nsw_dw.csv")).query("treat == 1")
    frame = pd.concat([treated, pd.read_csv(shared("data/lalonde/cps1.csv"))])
    inputs = "age, education, black, hispanic, married, nodegree, re74, re75"
    model = f"node {inputs}\nnode treat <- {inputs}\nnode re78 ~ Normal <- treat, {inputs}"
    fitted = dcgl.parse(LINEAR + model).fit(frame)
    everyone, the_treated = (fitted.query(f"{each}(treat, re78)") for each in ("ate", "att"))
    assert (everyone.verdict, the_treated.verdict) == ("assumed", "identified")
    assert_flags(everyone, "poor-overlap")
    assert_flags(the_treated)


@pytest.mark.parametrize(("slope", "flags"), [(1, ()), (2.2, ("poor-overlap",))])
def test_a_few_rows_that_lack_an_arm_are_flagged_once_they_could_outweigh_the_interval(rng, slope, flags):
    """With the steeper slope, 1.8% of the rows have under a 1% chance of each arm, and 2 / (4√n) is 0.9%."""
    x = rng.normal(size=3000)
    t = 1 * (rng.logistic(size=3000) < slope * x)
    table = pd.DataFrame({"x": x, "t": t, "y": x + t + rng.normal(size=3000)})
    answer = dcgl.parse("node x\nnode t <- x\nnode y <- t, x").fit(table).query("ate(t, y)")
    assert (answer.verdict, answer.flags) == ("identified", flags)


def test_overlap_at_each_row_is_checked_without_pairing_all_the_rows(rng, monkeypatch):
    x, z, noise = rng.normal(size=(3, 6000))
    t = 1 * (rng.random(6000) < expit(2 * x + z))
    model = dcgl.parse(LINEAR + "node x, z\nnode t <- x, z\nnode y ~ Normal <- t, x")
    fit, pairs, run = model.fit(pd.DataFrame({"x": x, "z": z, "t": t, "y": t + x + noise})), [], Execution.run

    def counted(execution):
        outcome = run(execution)
        pairs.append(outcome.log_weight[0].numel())
        return outcome

    monkeypatch.setattr(Execution, "run", counted)
    answer = fit.query("E(y[t = 1] | r) for r in rows(x)")
    is_flagged = np.array(["poor-overlap" in result.flags for result in answer.results])
    # The propensity is under 1% where z < -4.6 - 2x: for 21% of z at x = -1.9, and next to none at x = -0.5.
    assert is_flagged[x < -1.9].all()
    assert not is_flagged[x > -0.5].any()
    assert sum(pairs) < 6000**2 / 10


def test_a_funnel_has_rows_for_all_that_its_spending_needs(rng):
    """Those who do not buy spend 0, so the amount of a purchase is never asked of them."""
    t = np.arange(800) % 2
    buys = rng.random(800) < 0.1 + 0.1 * t
    table = pd.DataFrame({"t": t, "buys": buys * 1, "y": buys * rng.lognormal(3, 1, 800)})
    answer = dcgl.parse("node t\nnode buys <- t\nnode y <- t, buys").fit(table).query("ate(t, y)")
    assert (answer.verdict, answer.flags) == ("identified", ())
