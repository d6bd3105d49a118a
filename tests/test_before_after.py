"""`parallel`, `synthetic`, `since` and `event_study`, and fixed effects."""

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, fit, half_width
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import norm

import dcgl
from dcgl.stats.convex_weights import convex_weights

CLAUSES = 'data "d.csv" panel id time year\n'
PLAIN = f"{CLAUSES}node id, t\nnode y <- t\nassume parallel(t -> y)"
SYNTHETIC = PLAIN.replace("parallel", "synthetic")
NEVER = np.inf


def panel(rng, first, periods=8, noise=1.0, trend=0.0):
    """Units with these first treated periods. The effect is 1 + since, and `trend` is each unit's own slope."""
    first = np.asarray(first, dtype=float)
    unit, year = np.indices((len(first), periods))
    since = year - first[:, None]
    untreated = 3 * np.isfinite(first)[:, None] + rng.normal(size=(len(first), 1)) + rng.normal(size=periods)
    untreated = untreated + np.reshape(trend, (-1, 1)) * year + noise * rng.normal(size=unit.shape)
    columns = {"id": unit, "year": 2000 + year, "since": since, "t": 1 * (since >= 0), "untreated": untreated}
    table = pd.DataFrame({name: column.ravel() for name, column in columns.items()})
    return table.assign(y=table.untreated + (1 + table.since).clip(lower=0))


def codes(answer):
    return {diagnostic.code for diagnostic in answer.diagnostics}


@pytest.mark.parametrize("model", [PLAIN, SYNTHETIC])
def test_growing_effects_in_an_unbalanced_panel_are_exact_without_noise(rng, model):
    table = panel(rng, [3, 3, 4, 6, 6, 0, *[NEVER] * 6], noise=0).drop([1, 14, 17, 25, 50, 59, 68, 79])
    fitted, treated = fit(model, **table.sample(frac=1, random_state=0)), table.query("t == 1 and id != 5")
    effect = fitted.query("att(t, y)")
    assert effect.value == pytest.approx((treated.y - treated.untreated).mean(), abs=1e-5)
    assert (effect.verdict, codes(effect)) == ("assumed", {"always-treated"})
    assert fitted.query("event_study(t, y, k) for k in -1..2").value == pytest.approx([0, 1, 2, 3], abs=1e-5)
    assert fitted.query("cate(t, y, id = 3 and t = 1)").value == pytest.approx(1.5, abs=1e-5)
    ratio = fitted.query("E(y | t = 1) / E(y[t = 0] | t = 1)").value
    assert ratio == pytest.approx(treated.y.mean() / treated.untreated.mean(), abs=1e-5)
    assert fitted.query("E(y | t = 1)").value == pytest.approx(table.query("t == 1").y.mean())


def test_two_periods_give_the_difference_of_mean_changes_and_its_error(rng):
    table = panel(rng, [1] * 150 + [NEVER] * 250, periods=2)
    changes = table.y.to_numpy().reshape(-1, 2) @ [-1, 1]
    answer = fit(PLAIN, **table).query("att(t, y)")
    assert answer.value == pytest.approx(changes[:150].mean() - changes[150:].mean())
    error = np.sqrt(changes[:150].var() / 150 + changes[150:].var() / 250)
    assert half_width(answer) == pytest.approx(1.96 * error, rel=0.1)


def test_repeated_cross_sections_compare_four_means(rng):
    state, wave = rng.integers(2, size=(2, 1200))
    y = 2 * state + wave + state * wave + rng.normal(size=1200)
    model = 'data "d.csv" time wave\nnode state, wave\nnode t = state * wave\nnode y <- t, state, wave\n'
    answer = fit(model + "assume parallel(t -> y)", state=state, wave=wave, y=y).query("att(t, y)")
    assert answer.value == pytest.approx(pd.Series(y).groupby([state, wave]).mean() @ np.array([1, -1, -1, 1]))
    assert half_width(answer) == pytest.approx(1.96 * np.sqrt(4 / 300), rel=0.12)


def test_one_treated_unit_is_judged_as_a_new_observation(rng):
    table = panel(rng, [1] + [NEVER] * 40, periods=2)
    changes = (table.y.to_numpy().reshape(-1, 2) @ [-1, 1])[1:]
    answer = fit(PLAIN, **table).query("att(t, y)")
    assert half_width(answer) == pytest.approx(2.02 * changes.std(ddof=1) * np.sqrt(1 + 1 / 40), rel=0.1)
    assert any(assumption.startswith("like noise") for assumption in answer.assumptions)


def test_a_trend_that_bends_with_a_covariate_is_learned(rng):
    x = rng.uniform(-2, 2, 600)
    table = panel(rng, np.where(rng.random(600) < expit(x**2 - 2), 2, NEVER), 4, noise=0.3, trend=x**2)
    model = f"{CLAUSES}node x\nnode t <- x\nnode y <- t, x\nassume parallel(t -> y)"
    assert fit(model, x=x.repeat(4), **table).query("att(t, y)").value == pytest.approx(1.5, abs=0.12)
    assert fit(PLAIN, **table).query("att(t, y)").verdict == "refused"


@pytest.mark.parametrize(("model", "treated", "slope"), [(PLAIN, 1, 2), (PLAIN, 30, 0.2), (SYNTHETIC, 1, 3)])
def test_trends_that_differ_are_rejected(rng, model, treated, slope):
    first = np.array([10] * treated + [NEVER] * 30)
    true, false = (panel(rng, first, 13, trend=trend * np.isfinite(first)) for trend in (0, slope))
    assert fit(model, **true).query("att(t, y)").verdict == "assumed"
    answer = fit(model, **false).query("att(t, y)")
    assert (answer.verdict, "rejects" in answer.reason, answer.design.tests[0].rejected) == ("refused", True, True)


def test_a_placebo_reads_only_earlier_periods(rng):
    table = panel(rng, [5] * 4 + [NEVER] * 4, noise=0)
    table["y"] += 0.001 * rng.normal(size=64) + 0.003 * (table.since == -1)
    moved = table.assign(y=table.y + 0.002 * (table.since == -1))
    before, after = (fit(PLAIN, **rows).query("event_study(t, y, k) for k in -2..-1").value for rows in (table, moved))
    assert np.subtract(after, before) == pytest.approx([0, 0.002], abs=2e-4)


def test_since_counts_periods_and_leaves_out_a_start_in_a_gap(rng):
    table = panel(rng, [2, 2, 4, *[NEVER] * 4], noise=0).query("year != 2005 and not (id == 0 and year == 2002)")
    answer = fit(PLAIN, **table).query("event_study(t, y, k) for k in [0, 2, 4, 9]")
    assert answer.value == [pytest.approx(1), pytest.approx(3), pytest.approx(5), None]
    assert {"unknown-start", "no-rows"} <= codes(answer)


@pytest.mark.parametrize(
    "query",
    [
        "ate(t, y)",
        "ate(t, y) assuming model",
        "atc(t, y)",
        "E(d | do(t = 1))",
        "E(d[t = 0] | t = 1)",
        "P(y[t = 0] > 1 | t = 1)",
        "E(y * y[t = 0] | t = 1)",
        "E(y[t = 0] | t = 1, y > 0)",
        "E(y[t = 0] | t = 1, m > 0)",
        "median(y[t = 0] | t = 1)",
        "E(y[t = 0, m = 1] | t = 1)",
        "E(y[t = 0] | since(t) = 0 or x > 0)",
    ],
)
def test_what_it_does_not_settle_is_refused(query):
    model = f"{CLAUSES}node x, t\nnode m <- t\nnode y <- t, m, x\nnode d <- y\nassume parallel(t -> y)\n"
    answers = dcgl.parse(f"{model.replace(CLAUSES, '')}query a = {query}\nquery b = att(t, y)").check()
    assert (answers["a"].verdict, answers["b"].verdict) == ("refused", "assumed")


def test_any_function_of_a_two_level_outcome_is_settled(rng):
    table = panel(rng, [1] * 50 + [NEVER] * 50, periods=2)
    high = (table.y > table.y.median()).to_numpy().reshape(-1, 2)
    fitted = fit(PLAIN, **table.assign(y=np.where(high.ravel(), "high", "low")))
    expected = high[:50, 0].mean() + high[50:, 1].mean() - high[50:, 0].mean()
    assert fitted.query('P(y[t = 0] = "high" | t = 1)').value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("change", "model", "message"),
    [
        (lambda rows: rows.assign(t=rows.t * (rows.year < 2007)), PLAIN, "t switches off"),
        (lambda rows: rows.assign(t=1), PLAIN, "no untreated row"),
        (lambda rows: rows.assign(t=1 * (rows.year > 2003)), PLAIN, "no untreated row to compare with"),
        (lambda rows: rows.assign(t=rows.id % 2), PLAIN, "treated throughout"),
        (lambda rows: rows.assign(t=rows.t * (rows.id + 1)), PLAIN, "a treatment of two levels"),
        (lambda rows: rows, PLAIN.replace(" <- t", ""), "the graph rules out"),
        (lambda rows: rows, PLAIN.replace(" time year", ""), "the rows have no time"),
        (lambda rows: rows, PLAIN.replace(" panel id", ""), "compares units"),
        (lambda rows: rows, f"{PLAIN}\nassume synthetic(t -> y)", "two designs"),
    ],
)
def test_a_table_without_a_comparison_is_an_error(rng, change, model, message):
    with pytest.raises(dcgl.DcglError, match=message):
        fit(model, **change(panel(rng, [3, 4, *[NEVER] * 4]))).query("E(y - y[t = 0] | t = 1)")


def test_a_refusal_names_the_design():
    model = "node t\nnode y <- t\nconfounder t <-> y\nquery a = att(t, y)\nquery b = event_study(t, y, 1)"
    table = panel(np.random.default_rng(0), [3, 4, *[NEVER] * 4])
    answers = fit(CLAUSES + model, **table).run()
    assert all("parallel(t -> y)" in answer.hint for answer in answers.values())


@pytest.mark.parametrize("limit", [0, 100])
def test_convex_weights_are_those_of_a_general_solver(rng, monkeypatch, limit):
    monkeypatch.setattr("dcgl.stats.convex_weights.MAX_ACTIVE_SET", limit)
    columns, target = rng.normal(size=(9, 14)), rng.normal(size=9)

    def loss(weights):
        return 9 * np.var(columns @ weights - target) + 0.1 * weights @ weights

    total = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    expected = minimize(loss, np.full(14, 1 / 14), bounds=[(0, 1)] * 14, constraints=total, tol=1e-13).x
    assert convex_weights(columns, target, 0.1) == pytest.approx(expected, abs=1e-5)


def test_many_weights_under_a_slight_ridge_meet_the_conditions_of_an_optimum(rng):
    """The gradient is the same for each positive weight, and no less for any other (Karush, Kuhn and Tucker)."""
    columns, target = rng.normal(size=(100, 200)), 0.2 * rng.normal(size=100)
    weights = convex_weights(columns, target, 1e-4)
    residuals = columns @ weights - target
    gradient = (residuals - residuals.mean()) @ columns + 1e-4 * weights
    assert gradient[weights > 0] == pytest.approx(gradient.min(), abs=1e-4)


def test_the_public_studies(shared):
    model = 'data "d.csv" panel countyreal time year\nnode lpop\nnode t from 0 < first_treat <= year\n'
    counties = dcgl.parse(model + "node lemp <- t, lpop\nassume parallel(t -> lemp)").fit(
        shared("data/mpdta/mpdta.csv")
    )
    assert -0.048 < counties.query("att(t, lemp)").value < -0.040
    path = counties.query("event_study(t, lemp, k) for k in 0..3").value
    assert path == pytest.approx([-0.025, -0.052, -0.137, -0.103], abs=0.005)
    model = 'data "d.csv" panel State time Year\nnode treated\nnode y from PacksPerCapita <- treated\n'
    states = dcgl.parse(model + "assume synthetic(treated -> y)").fit(shared("data/prop99/prop99.csv"))
    assert states.query("att(treated, y)").value == pytest.approx(-15.604, abs=0.01)


@pytest.mark.parametrize("design", ["parallel", "synthetic"])
def test_a_saved_fit_answers_without_its_data_and_names_no_unit(rng, cli, tmp_path, design):
    table = panel(rng, [5, *[NEVER] * 9])
    table.assign(id="unit" + table.id.astype(str)).to_csv(tmp_path / "d.csv", index=False)
    model = f"{CLAUSES}node t\nnode y ~ Normal <- t\nassume {design}(t -> y)\nquery a = att(t, y)\n"
    (tmp_path / "m.dcg").write_text(model)
    (fresh,) = cli("run", "m.dcg", "--json").json["queries"]
    assert cli("fit", "m.dcg", "-o", "m.fit").exit_code == 0
    (tmp_path / "d.csv").unlink()
    (saved,) = cli("run", "m.dcg", "--fit", "m.fit", "--json").json["queries"]
    assert saved["results"] == fresh["results"]
    assert fresh["design"]["pictures"] and "unit1" not in str(saved["design"])


def test_the_panel_column_is_a_fixed_effect(rng):
    unit, year = np.indices((300, 3))
    level, shock = 2 * rng.normal(size=(300, 1)), np.array([0, 2, -1])
    t = 1 * (rng.random(unit.shape) < expit((level + shock) / 2))
    columns = {"id": 7 * unit, "year": year, "t": t, "y": level + shock + t + 0.3 * rng.normal(size=unit.shape)}
    model = f"{CLAUSES}node id, year, t\nnode y ~ Normal <- t, id, year with conditioner = linear"
    answer = fit(model, **{name: column.ravel() for name, column in columns.items()}).query("ate(t, y)")
    within = [each - each.mean(0) - each.mean(1, keepdims=True) + each.mean() for each in (t, columns["y"])]
    assert answer.value == pytest.approx((within[0] * within[1]).sum() / (within[0] ** 2).sum(), abs=0.01)
    assert "staggered-adoption" not in answer.flags


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows,
        lambda rows: rows.assign(t=rows.t * (rows.index != 7)),
        lambda rows: rows.assign(t=rows.t * (1 + rows.id % 2)),
    ],
    ids=["for good", "one unit switches off", "doses"],
)
def test_two_way_effects_under_staggered_adoption_are_flagged(rng, change):
    model = f"{CLAUSES}node id, wave, t\nnode y ~ Normal <- t, id, wave with conditioner = linear"
    table = change(panel(rng, [2, 4, 6] * 5))
    answer = fit(model, wave=table.year - 2000, **table).query("ate(t, y)")
    assert (answer.verdict, "staggered-adoption" in answer.flags) == ("assumed", True)


def test_fixed_effects_are_calibrated_on_other_rows_of_the_same_units(rng):
    table = panel(rng, [NEVER] * 40, periods=15).assign(y=lambda rows: rows.y + 5 * (rows.id % 7))
    (calibration,) = fit(f"{CLAUSES}node id, year\nnode y ~ Normal <- id, year", **table).diagnose().calibration
    assert not calibration.rejected and calibration.gap < 0.2


def test_init_suggests_the_clauses(cli):
    text = cli("init", ROOT / "examples/counties.csv", "--treatment", "post", "--outcome", "employment").stdout
    assert "panel county time year" in text and "assume parallel(post -> employment)" in text
    assert "look like" not in cli("init", ROOT / "examples/scholarship.csv").stdout


@pytest.mark.parametrize(("treated", "control"), [("law", "none"), ("yes", "no"), (1, 2)])
def test_of_two_levels_the_treated_one_is_that_which_units_move_to(rng, treated, control):
    table = panel(rng, [5, 6, *[NEVER] * 4], noise=0)
    fitted, levels = fit(PLAIN, **table.assign(t=np.where(table.t, treated, control))), f"{treated!r}, {control!r}"
    assert fitted.query(f"att(t, y, {levels})").value == pytest.approx(9 / 5)
    path = fitted.query(f"event_study(t, 2 * y, k, {levels}) for k in -1..1")
    assert path.value == pytest.approx([0, 2, 4], abs=1e-5)
    assert fitted.query(f"atc(t, y, {levels})").verdict == "refused"
    assert fitted.query(f"P(y[t = {control!r}] > 0 | t = {treated!r})").verdict == "refused"


def test_treated_rows_without_an_outcome_are_stood_for_by_their_cohort_and_period(rng):
    table = panel(rng, [4] * 4 + [NEVER] * 4, noise=0)
    thinned = fit(PLAIN, **table.assign(y=table.y.mask((table.id < 3) & (table.since > 1)))).query("att(t, y)")
    assert (thinned.value, codes(thinned)) == (pytest.approx(2.5), set())
    ended = fit(PLAIN, **table.assign(y=table.y.mask(table.since > 1))).query("att(t, y)")
    assert (ended.value, list(ended.flags)) == (pytest.approx(1.5), ["no-outcome"])


def test_attrition_that_follows_a_covariate_is_weighted_for(rng):
    table = panel(rng, [1] * 600 + [NEVER] * 200, periods=2, noise=0.1)
    x = table.id % 2
    y = (table.y + 2 * x * table.t).mask(rng.random(len(x)) < 0.7 * x * table.t)
    model = f"{CLAUSES}node x, t\nnode y <- t, x\nassume parallel(t -> y)"
    assert fit(model, **table.assign(x=x, y=y)).query("att(t, y)").value == pytest.approx(2, abs=0.1)  # Else 1.46.


def test_an_answer_about_fewer_rows_than_were_asked_about_says_so(rng):
    table = panel(rng, [2, 2, 4, 4, 4, NEVER], noise=0)
    answer = fit(PLAIN, **table.assign(t=table.t.mask(table.id == 5))).query("att(t, y)")
    assert (answer.value, "no-comparison" in answer.flags) == (pytest.approx(1.5), True)
    assert "unknown-treatment" in codes(answer)
    assert "unknown-start" in codes(fit(PLAIN, **table.query("year != 2002")).query("event_study(t, y, 0)"))


@pytest.mark.parametrize(
    "times",
    [
        np.r_[20191:20195, 20201:20205],
        np.r_[20191:20195, 20201:20205] / 10,
        np.r_[201901:201953, 202001:202013],
    ],
)
def test_a_new_year_is_no_gap_in_numbered_quarters_or_weeks(rng, times):
    last = int(np.diff(times).argmax())
    table = panel(rng, [last] * 2 + [NEVER] * 4, periods=len(times), noise=0)
    answer = fit(PLAIN, **table.assign(year=times[table.year - 2000])).query("event_study(t, y, 1)")
    assert answer.value == pytest.approx(2, abs=1e-5)


def test_an_outcome_that_is_constant_until_the_treatment_rejects_nothing(rng):
    table = panel(rng, [3, 5, NEVER] * 70)
    table["y"] = 5 + (1 + table.since).clip(lower=0)
    assert fit(PLAIN, **table).query("att(t, y)").value == pytest.approx((15 + 6) / 8)


def test_evidence_may_be_on_a_node_that_has_a_parameters_name(rng):
    table = panel(rng, [5, 6, *[NEVER] * 4], noise=0)
    assert fit(PLAIN, **table).query("cate(t, y, t = 1 and id = 0)").value == pytest.approx(2)
    fitted = fit(
        PLAIN.replace("id, t", "treated from t").replace("- t", "- treated").replace("(t", "(treated"), **table
    )
    for query in ("cate(treated, y, treated = 1)", "att(treated, y, treated = 1)", "cate(y, treated, t = treated)"):
        assert fitted.query(query).value == pytest.approx(9 / 5)


@pytest.mark.parametrize("model", [PLAIN, SYNTHETIC])
def test_a_simulated_panel_gives_its_model_the_same_effects(rng, model):
    table = panel(rng, [3] * 8 + [5] * 8 + [NEVER] * 16, noise=0.2).drop([1, 14, 50])
    simulated = fit(model, **table).sample(80)
    assert list(simulated.columns) == ["id", "year", "t", "y"]
    assert (simulated.id.nunique(), simulated.y.isin(table.y).any()) == (80, False)
    assert simulated.groupby("id").t.max().sum() == 40
    path = fit(model, **simulated).query("event_study(t, y, k) for k in -1..2")
    assert path.value == pytest.approx([0, 1, 2, 3], abs=0.2)


def test_a_simulated_panel_keeps_fixed_effects_and_takes_an_intervention(rng):
    table = panel(rng, [NEVER] * 30, noise=0.1).assign(t=rng.integers(2, size=240), state=lambda rows: rows.id // 3)
    table["y"] += 2 * table.t
    model = f"{CLAUSES[:-1]} cluster state\nnode id, year, t\nnode y ~ Normal <- t, id, year"
    simulated = fit(model, **table).sample(30, do="t = 1")
    assert (simulated.groupby("state").id.nunique() == 3).all() and (simulated.t == 1).all()
    expected = (table.untreated + 2).groupby(table.id).mean()
    assert np.sort(simulated.groupby("id").y.mean()) == pytest.approx(np.sort(expected), abs=0.25)


def test_units_that_a_formula_names_are_simulated_once_each(rng):
    table = (
        panel(rng, [5] + [NEVER] * 9, noise=0.05).drop(columns="t").assign(id=lambda rows: "u" + rows.id.astype(str))
    )
    model = SYNTHETIC.replace("node id, t", 'node id, year\nnode t = id = "u0" and year >= 2005')
    simulated = fit(model, **table).sample(1000)
    assert sorted(simulated.id) == sorted(table.id)
    assert fit(model, **simulated).query("att(t, y)").value == pytest.approx(2, abs=0.2)


def test_trends_that_follow_a_covariate_are_not_taken_for_autocorrelation(rng):
    """With independent noise, the baseline is the mean of 6 periods, so the variance is 1 + 1/6 and not 2."""
    x = rng.normal(size=400)
    table = panel(rng, [6] * 200 + [NEVER] * 200, 7, trend=2 * x).assign(x=x.repeat(7))
    model = f"{CLAUSES}node t, x\nnode y <- t, x with conditioner = linear\nassume parallel(t -> y)"
    assert half_width(fit(model, **table).query("att(t, y)")) == pytest.approx(1.96 * np.sqrt(7 / 6 / 100), rel=0.12)


def test_a_bend_in_a_covariate_is_learned_where_cross_sections_change_their_mix(rng):
    state, wave = rng.integers(2, size=(2, 2000))
    x = rng.uniform(-2, 2, 2000) * np.where(state * wave, 0.5, 1)
    y = state + wave + state * wave + x**2 + 0.2 * rng.normal(size=2000)
    model = 'data "d.csv" time wave\nnode state, wave, x\nnode t = state * wave\nnode y <- t, state, wave, x\n'
    answer = fit(model + "assume parallel(t -> y)", state=state, wave=wave, x=x, y=y).query("att(t, y)")
    assert answer.value == pytest.approx(1, abs=0.1)  # A line in x gives 0.


def test_a_covariate_may_be_recorded_once_and_given_an_exact_value(rng):
    x = rng.uniform(-2, 2, 120)
    table = panel(rng, [2, NEVER] * 60, periods=3, noise=0, trend=x)
    table = table.assign(x=np.where(table.year == 2000, x.repeat(3), np.nan), y=table.y + table.t * x.repeat(3))
    model = f"{CLAUSES}node x, t\nnode y <- t, x with conditioner = linear\nassume parallel(t -> y)"
    answer = fit(model, **table).query("cate(t, y, t = 1 and x = v) for v in [-1, 0.5, 3]")
    assert answer.value == [pytest.approx(0, abs=1e-3), pytest.approx(1.5, abs=1e-3), None]


@pytest.mark.parametrize(
    ("nodes", "words"),
    [("node y <- t, before\nassume parallel(t -> y)", "follows the treatment"), ("node y <- t, before, id", "Nickell")],
)
def test_a_column_that_holds_the_outcomes_lag_is_recognised(rng, nodes, words):
    table = panel(rng, [3] * 10 + [NEVER] * 10)
    table = table.assign(before=table.groupby("id").y.shift()).dropna().sample(frac=1, random_state=0)
    model = dcgl.parse(f"{CLAUSES}node id, t, before\n{nodes}\nquery q = att(t, y)")
    assert words in model.check(table)["q"].reason
    assert model.check(table.assign(before=rng.normal(size=len(table))))["q"].verdict != "refused"


def test_many_periods_do_not_hide_the_noise_of_few_donors(rng):
    """The period weights can fit every donor's later mean exactly, and yet the donors' mix is noisy."""
    treated, donors, later = 100, 12, 10
    widths = []
    for _ in range(8):
        table = panel(rng, [90] * treated + [NEVER] * donors, 90 + later)
        widths.append(half_width(fit(SYNTHETIC, **table).query("att(t, y)")))
    least = 1.96 * np.sqrt((1 / treated + 1 / donors) / later)  # as if each unit's baseline were known
    assert least < np.mean(widths) < 2 * least


def test_units_with_times_of_their_own_are_no_donors(rng):
    table = panel(rng, [4] * 3 + [NEVER] * 9)
    with pytest.raises(dcgl.DcglError, match="round them to periods"):
        fit(SYNTHETIC, **table.assign(year=20 * table.year + table.id)).query("att(t, y)")


@pytest.mark.parametrize(
    ("clauses", "nodes", "warnings"),
    [
        ("panel id", "node state, t\nnode y <- t, state", {"group-label"}),
        ("", "node state, year, t\nnode y <- t, state, year", {"group-label"}),
        ("", "node law, post\nnode t = law * post\nnode y <- t, law, post", {"group-label"}),
        ("", "node coast, year\nnode t <- coast, year\nnode y <- t", set()),
        ("", "node untreated, year\nnode t <- untreated, year\nnode y <- t", set()),
    ],
)
def test_every_way_to_name_the_groups_compares_the_same_means(rng, clauses, nodes, warnings):
    table = panel(rng, [2] * 50 + [NEVER] * 100, periods=3).query("year > 2000")
    state = table.id // 10
    table = table.assign(state=state.map("s{}".format), coast=state % 2, law=1 * (state < 5), post=table.year - 2001)
    model = f'data "d.csv" {clauses} time year cluster state\n{nodes}\nassume parallel(t -> y)'
    answer = fit(model, **table).query("att(t, y)")
    assert answer.value == pytest.approx(table.groupby(["law", "post"]).y.mean() @ np.array([1, -1, -1, 1]))
    assert (codes(answer), answer.flags) == (warnings, ())


@pytest.mark.parametrize(("start", "rise", "is_flagged"), [(0.9, 0.4, True), (0.1, -0.4, True), (0.4, 0.4, False)])
def test_a_trend_that_carries_a_share_past_its_limits_is_flagged(rng, start, rise, is_flagged):
    table = panel(rng, [1] * 200 + [NEVER] * 200, periods=2)
    chance = np.where(table.id < 200, start, 0.5 + rise * (table.year - 2000))
    answer = fit(PLAIN, **table.assign(y=1 * (rng.random(800) < chance))).query("att(t, y)")
    assert answer.flags == (("extrapolation",) if is_flagged else ())


@pytest.mark.parametrize("clauses", ["panel id time year cluster state", "time year cluster state"])
def test_a_small_treated_cluster_is_noisier_than_the_large_untreated_ones(rng, clauses):
    table = panel(rng, [1] * 4 + [NEVER] * 3000, periods=2)
    table = table.assign(state=(table.id + 96) // 100, y=rng.normal(size=len(table)))
    answer = fit(PLAIN.replace("panel id time year", clauses).replace("id, t", "t"), **table).query("att(t, y)")
    assert half_width(answer) == pytest.approx(2.05 * np.sqrt(2 / 4 + 2 / 3000), rel=0.15)


def test_three_untreated_units_that_happen_to_agree_do_not_reject_the_trends(rng):
    """Their common slope is 0.8 from that of the treated, whose slopes have a standard deviation of 1."""
    slopes = np.r_[rng.normal(size=60), 0.79, 0.8, 0.81]
    table = panel(rng, [2] * 60 + [NEVER] * 3, periods=3, noise=0, trend=slopes)
    (test,) = fit(PLAIN, **table).query("att(t, y)").design.tests
    statistic = (0.8 - slopes[:60].mean()) / (slopes[:60].std() * np.sqrt(1 / 3 + 1 / 60))
    assert test.p_value == pytest.approx(1 - (1 - 2 * norm.sf(statistic)) ** 2, abs=0.03)


def test_a_simulated_outcome_has_the_decimals_of_the_tables(rng):
    drawn = fit(PLAIN, **panel(rng, [3] * 10 + [NEVER] * 10).round(1)).sample(5).y
    assert (drawn == drawn.round(1)).all() and (drawn != drawn.round()).any()
