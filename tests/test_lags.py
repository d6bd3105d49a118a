"""Feedback over time: lags, times, events and censoring. Expected values come from recursions in closed form."""

import numpy as np
import pandas as pd
import pytest
from conftest import assert_covers, checked, errors_of
from scipy.special import expit

import dcgl
from dcgl.syntax.formatter import format_text

LINEAR = """
data "t.csv" panel id time t
node w
node x <- lag(x), lag(a), w
node a <- x
node y <- x, a
"""
EVENTS = """
data "t.csv" panel id time t
node sick <- lag(drug)
node drug <- sick
node other ~ Event <- drug
node died ~ Event <- other, sick, drug
"""
OTHER = 0.08


def linear_panel(units=500, periods=4, hidden=0.0):
    """x halves, and falls by 1 after a treatment; y is x + 2a."""
    rng, rows = np.random.default_rng(0), []
    w, lasting, x, a = rng.normal(size=units), hidden * rng.normal(size=units), 0, 0
    for period in range(periods):
        x = 0.5 * x - a + 0.5 * w + lasting + rng.normal(size=units)
        a = 1 * (rng.random(units) < expit(0.7 * x))
        y = x + 2 * a + lasting + rng.normal(size=units)
        rows.append(pd.DataFrame({"id": np.arange(units), "t": period, "w": w, "x": x, "a": a, "y": y}))
    return pd.concat(rows, ignore_index=True)


def always_less_never(period):
    return 2 - sum(0.5**back for back in range(period))


def hazard(sick, drug):
    return 0.08 + 0.3 * sick - 0.05 * drug


def cohort(units=2000, periods=4):
    """The drug makes sickness rarer, the sick get it more often, and they drop out more often."""
    rng, rows = np.random.default_rng(0), []
    drug, is_seen = np.zeros(units), np.ones(units, dtype=bool)
    for period in range(periods):
        sick = 1 * (rng.random(units) < 0.5 - 0.3 * drug)
        drug = 1 * (rng.random(units) < 0.3 + 0.4 * sick)
        other = 1 * (rng.random(units) < OTHER)
        died = np.where(other, np.nan, rng.random(units) < hazard(sick, drug))
        columns = {"id": np.arange(units), "t": period, "sick": sick, "drug": drug, "other": other, "died": died}
        rows.append(pd.DataFrame(columns)[is_seen])
        is_seen = is_seen & (died == 0) & (rng.random(units) > 0.3 * sick)
    return pd.concat(rows, ignore_index=True)


def risk(rule, period, other=OTHER):
    """The cumulative risk under a rule from sickness to the drug."""
    alive, total = {0: 1.0, 1: 0.0}, 0.0
    for _ in range(period + 1):
        chance = sum(mass * (0.5 - 0.3 * drug) for drug, mass in alive.items())
        states, alive = {0: sum(alive.values()) - chance, 1: chance}, {0: 0.0, 1: 0.0}
        for sick, mass in states.items():
            total += mass * (1 - other) * hazard(sick, rule(sick))
            alive[rule(sick)] += mass * (1 - other) * (1 - hazard(sick, rule(sick)))
    return total


@pytest.fixture(scope="module")
def linear():
    return dcgl.parse(LINEAR).fit(linear_panel())


@pytest.fixture(scope="module")
def events():
    return dcgl.parse(EVENTS).fit(cohort())


@pytest.mark.parametrize(
    ("query", "truth", "widest"),
    [
        ("ate(a, y@3)", always_less_never(3), 0.8),
        ("ate(a@2, x@3)", -1, 0.4),
        ("att(a@3, y@3)", 2, 0.4),
        ("E(y@3 | do(a = 0, a@2 = 1))", -1, 0.6),
        ("E(x@3 | x@2 = 1, w = 0, do(a = 0))", 0.5, 0.4),
        ("E(y@3 | do(a ~ Bernoulli(0.5)))", always_less_never(3) / 2, 0.6),
        ("var(x@1 | do(a = 1))", 0.75**2 + 1.25, 0.9),
        ("median(x@1 | do(a = 1))", -1, 0.6),
    ],
)
def test_measures_over_time_follow_the_recursion(linear, query, truth, widest):
    assert_covers(linear.query(query), truth, widest)


def test_a_period_that_nothing_assigns_has_the_rows_own_mean(linear):
    table = linear_panel()
    assert linear.query("E(y@2)").value == pytest.approx(table.y[table.t == 2].mean())


def test_risks_compete_and_allow_for_censoring(events):
    curve = events.query("P(died@m = 1 | do(drug = sick)) for m in 0..3")
    for period, result in enumerate(curve.results):
        assert_covers(result, risk(lambda sick: sick, period), 0.08)
    assert curve.verdict == "assumed"
    assert [claim.split(":")[0] for claim in curve.assumptions] == ["censoring"]
    assert_covers(events.query("P(died@3 = 1 | do(drug = 0, other = 0))"), risk(lambda _: 0, 3, other=0), 0.11)
    assert_covers(events.query("P(sick@2 | do(drug@1 = 1), died@1 = 0, other@1 = 0)"), 0.2, 0.08)


def test_the_first_period_has_mechanisms_of_its_own():
    baseline = pd.DataFrame({"id": range(2000), "t": -1, "sick": 0, "drug": 0, "other": 0, "died": 0})
    fit = dcgl.parse(EVENTS).fit(pd.concat([baseline, cohort()]))
    start, first = fit.query("P(died@m = 1 | do(drug = 0)) for m in [-1, 0]").results
    assert start.value == pytest.approx(0, abs=0.002)
    assert start.interval[1] > 3 / 2000  # the rule of three
    assert_covers(first, risk(lambda _: 0, 0), 0.06)


def test_an_effect_shows_the_risk_curve_of_each_strategy(events):
    (picture,) = events.query("ate(drug, died@3)").design.pictures
    assert [series.label for series in picture.series] == ["do(drug = 1)", "do(drug = 0)"]
    assert picture.series[0].y == pytest.approx([risk(lambda _: 1, period) for period in range(4)], abs=0.04)


def test_the_correction_mends_a_mechanism_that_is_fitted_badly(monkeypatch):
    from dcgl.nn.predictor import Predictor

    raw = Predictor.raw
    fit = dcgl.parse(LINEAR).fit(linear_panel())
    assert fit.nodes
    monkeypatch.setattr(Predictor, "raw", lambda *arguments: 0.8 * raw(*arguments))
    assert_covers(fit.query("ate(a@3, y@3)"), 2, 0.4)


def test_a_confounder_acts_at_all_times():
    table = linear_panel(3000, 3, hidden=1.0)
    table["y"] = table.y.where(table.t == 2)
    assert_covers(dcgl.parse(LINEAR + "confounder x <-> y").fit(table).query("ate(a, y@2)"), always_less_never(2), 0.7)


def test_a_confounded_event_stays_an_event():
    assert checked(EVENTS + "confounder sick <-> died", "P(died@3 | do(drug = 1))", cohort(200)).verdict == "assumed"


def test_a_run_of_likely_steps_that_leads_past_the_rows_is_flagged(rng):
    """x is a random walk that a fair coin steers. Always heads takes it to 9, which is 2.7 standard deviations."""
    a = rng.integers(2, size=(300, 10))
    x = (2 * a - 1 + 0.3 * rng.normal(size=a.shape)).cumsum(1)
    table = pd.DataFrame({"id": np.arange(3000) // 10, "t": np.arange(3000) % 10, "a": a.ravel(), "x": x.ravel()})
    fit = dcgl.parse('data "walk.csv" panel id time t\nnode a\nnode x <- a, lag(x)').fit(table)
    assert fit.query("E(x@3 | do(a = 1))").flags == ()
    with pytest.warns(dcgl.DcglWarning, match="hardly any row"):
        assert fit.query("E(x@9 | do(a = 1))").verdict == "assumed"


def test_a_strategy_that_no_history_follows_is_flagged():
    table = linear_panel(300)
    with pytest.warns(dcgl.DcglWarning, match="poor-overlap"):
        answer = dcgl.parse(LINEAR).fit(table.assign(a=1 * (table.x > 0))).query("E(y@2 | do(a = 1))")
    assert answer.verdict == "assumed"


def test_gaps_late_entry_and_missing_cells_are_listed(rng):
    table = linear_panel(800)
    table = table[rng.random(len(table)) > 0.1]
    table = table.assign(x=table.x.where(rng.random(len(table)) > 0.05), t=[f"2024-0{t + 1}-01" for t in table.t])
    with pytest.warns(dcgl.DcglWarning, match="late-entry"):
        answer = dcgl.parse(LINEAR).fit(table).query('ate(a, y@"2024-04")')
    assert_covers(answer, always_less_never(3), 0.8)
    kinds = {claim.split(":")[0] for claim in answer.assumptions}
    assert kinds == {"censoring", "late entry", "gaps in time", "missing at random"}


@pytest.mark.parametrize(
    ("chance", "flags"),
    [
        (lambda rows: 0.5 * (rows.died == 1), ["informative-missingness"]),
        (lambda rows: 0.5 * rows.drug, ["informative-missingness"]),
        (lambda rows: 0.7 * rows.groupby("id").drug.shift(fill_value=0), []),
    ],
)
def test_cells_whose_being_missing_depends_on_more_than_the_past_are_flagged(rng, chance, flags):
    table = cohort(8000)
    table["sick"] = table.sick.mask(rng.random(len(table)) < chance(table))
    assert list(dcgl.parse(EVENTS).fit(table).query("P(died@2 = 1 | do(drug = 1))").flags) == flags


@pytest.mark.parametrize(("rise", "parents", "is_flagged"), [(0.03, "", True), (0.03, "<- t", False), (0, "", False)])
def test_a_hazard_that_rises_with_time_is_flagged_unless_the_time_is_a_parent(rng, rise, parents, is_flagged):
    happens = rng.random((1000, 8)) < 0.04 + rise * np.arange(8)
    unit, period = (happens.cumsum(1) <= happens).nonzero()
    table = pd.DataFrame({"id": unit, "t": period, "died": 1 * happens[unit, period]})
    model = f'data "t.csv" panel id time t\n{"node t" if parents else ""}\nnode died ~ Event {parents}'
    answer = dcgl.parse(model).fit(table).query("P(died@2 = 1)")
    assert ("changes-over-time" in answer.flags) == is_flagged
    if not is_flagged:
        assert_covers(answer, 1 - np.prod(0.96 - rise * np.arange(3)), 0.06)


def test_a_cause_that_is_empty_wherever_its_event_happens_is_an_error():
    table = cohort(100)
    emptied = table.assign(sick=table.sick.mask(table.died == 1))
    assert "sick is empty wherever died" in errors_of(EVENTS, emptied)[0].message


def test_formulas_and_params_read_lags():
    written = "param r, b\nnode total = lag(total) + a\nnode x ~ Normal(r * lag(x) + b * lag(a) + w / 2)"
    fit = dcgl.parse(LINEAR.replace("node x <- lag(x), lag(a), w", written)).fit(linear_panel())
    assert_covers(fit.query("r"), 0.5, 0.1)
    assert_covers(fit.query("E(x@2[a = 1] - x@2[a = 0])"), -1.5, 0.4)
    assert fit.query("E(total@3 | do(a = 1))").value == pytest.approx(4)


def test_one_series_has_an_impulse_response(rng):
    a, y = rng.normal(size=500), np.zeros(500)
    for period in range(1, 500):
        y[period] = 0.6 * y[period - 1] + a[period] + rng.normal()
    model = dcgl.parse('data "t.csv" time t\nnode a\nnode y <- lag(y), a')
    fit = model.fit(pd.DataFrame({"t": range(500), "a": a, "y": y}))
    assert_covers(fit.query("ate(a@490, y@492)"), 0.36, 0.35)
    a[480] = np.nan
    assert "a@480 is an input" in model.fit(pd.DataFrame({"t": range(500), "a": a, "y": y})).query("E(y@492)").reason
    assert "only once" in fit.query("ate(a, y@0)").reason


def test_a_fixed_effect_beside_another_nodes_lag_is_absorbed(rng):
    level = np.repeat(rng.normal(size=300), 5)
    table = pd.DataFrame({"id": np.repeat(range(300), 5), "t": np.tile(range(5), 300)})
    table["a"] = 1 * (rng.random(1500) < expit(level))
    table["y"] = 2 * level + table.a + 0.5 * table.groupby("id").a.shift().fillna(0) + rng.normal(size=1500)
    model = dcgl.parse('data "t.csv" panel id time t\nnode id\nnode a <- id\nnode y <- a, lag(a), id')
    assert_covers(model.fit(table).query("ate(a, y@3)"), 1.5, 0.7)


def test_without_lags_a_time_picks_rows():
    table = linear_panel()
    answer = dcgl.parse('data "t.csv" panel id time t\nnode y\nquery q = E(y@3 - y@0)').fit(table).run()["q"]
    assert answer.value == pytest.approx(table.y[table.t == 3].mean() - table.y[table.t == 0].mean())


@pytest.mark.parametrize(
    ("model", "query", "words"),
    [
        (LINEAR, "E(y | do(a = 1))", "does not say when"),
        (LINEAR + "confounder a <-> y", "ate(a, y@2)", "a@2 <-> y@2"),
        (LINEAR.replace("lag(a), w", "lag(a), id") + "node id", "ate(a, y@2)", "fixed effect"),
        (LINEAR, "E(y@3[a = 0] | a@2 = 1)", "more than one world"),
        (LINEAR, "E(y@3 | do(w@2 = 1))", "never changes"),
        (LINEAR + "assume parallel(a -> y)", "ate(a, y@2)", "cannot be combined"),
        (EVENTS, "E(sick@2)", "sick@2 has no value after"),
        (EVENTS, "E(sick@2 | died@1 = 0)", "after other@1"),
        (EVENTS, "cate(drug, sick@2, died@1 + other@1 = 0)", "sick@2 has no value after"),
        (EVENTS, "P(died@2 | do(other@1 = 0))", "at all times"),
    ],
)
def test_refusals_name_their_cause(model, query, words):
    answer = checked(model, query, cohort(100) if "Event" in model else linear_panel(50))
    assert answer.verdict == "refused"
    assert words in answer.reason


@pytest.mark.parametrize(
    ("model", "change", "words"),
    [
        (LINEAR.replace(" time t", ""), None, "which rows follow one another"),
        (LINEAR.replace("panel id ", ""), None, "both at time 0"),
        (LINEAR, lambda table: table.assign(t=table.t.replace(3, 4)), "gap in time"),
        (LINEAR + "query q = E(y@7)", None, "no period is at time 7"),
        (LINEAR + "query q = E(y@3 | do(a@1 = x@2 > 0))", None, "cycle"),
        (LINEAR.replace("a <- x", "a ~ Event <- x"), None, "0 again"),
        (LINEAR + "node z = x@1", None, "only in a measure"),
        ('data "t.csv" panel id time t\nnode y\nquery q = E(y@1 | y@0 > 0)', None, "does not relate them"),
    ],
)
def test_errors_name_their_cause(model, change, words):
    table = linear_panel(50)
    assert words in errors_of(model, change(table) if change else table)[0].message


def test_an_event_whose_other_cells_are_empty_is_an_error():
    table = cohort(100)
    assert "no cell of it is 0" in errors_of(EVENTS, table.assign(died=table.died.where(table.died == 1)))[0].message


def test_units_with_times_of_their_own_are_an_error(rng):
    table = linear_panel(100)
    visits = table.assign(t=30 * table.t + rng.integers(3, size=len(table)))
    assert "times of their own" in errors_of(LINEAR, visits)[0].message


def test_a_risk_ratio_is_never_below_0():
    assert dcgl.parse(EVENTS).fit(cohort(25)).query("risk_ratio(drug, other@1)").interval[0] == 0


def test_the_new_words_are_not_reserved():
    model = "def Event = Bernoulli(0.25)\ndef lag(x) = 2 * x\nnode time ~ Event\nnode y = lag(time)"
    assert dcgl.parse(model).fit().query("E(y)").value == pytest.approx(0.5)
    assert format_text("query q=E(y @ (m-1)[a @ 2=1])\n") == "query q = E(y@(m - 1)[a@2 = 1])\n"


def test_simulated_histories_end_with_an_event(events):
    table = events.sample(3000, do="drug = 1")
    assert list(table.columns) == ["id", "t", "sick", "drug", "other", "died"]
    assert (table.died.isna() == (table.other == 1)).all()
    is_last = ~table.duplicated("id", keep="last")
    assert (is_last == ((table.died != 0) | (table.t == 3))).all()
    assert table.died.sum() / 3000 == pytest.approx(risk(lambda _: 1, 3), abs=0.04)


def test_a_saved_fit_answers_its_queries_without_the_data(cli, tmp_path):
    cohort(300).to_csv("t.csv", index=False)
    (tmp_path / "m.dcg").write_text(EVENTS + "query q = P(died@m | do(drug = 1)) for m in 1..2\n")
    assert cli("fit", "m.dcg", "-o", "m.fit").exit_code == 0
    fresh = cli("run", "m.dcg", "--json").json["queries"][0]["results"][1]
    (tmp_path / "t.csv").unlink()
    saved = cli("run", "m.dcg", "--fit", "m.fit", "--json").json["queries"][0]["results"][1]
    assert [saved["value"], *saved["interval"]] == pytest.approx([fresh["value"], *fresh["interval"]], abs=1e-3)
    assert "no-data" in cli("run", "m.dcg", "--fit", "m.fit", "-q", "P(died@0)").output
    assert '"drug" -> "sick" [' in cli("graph", "m.dcg").output


def test_a_saved_fit_simulates_without_the_data(cli, tmp_path, rng):
    table = linear_panel(400, 3)
    table["rain"] = table.w + table.t + 0.5 * rng.normal(size=len(table))
    table.to_csv("t.csv", index=False)
    (tmp_path / "m.dcg").write_text(LINEAR.replace("node w", "node w, rain, t") + "set conditioner = linear\n")
    assert cli("fit", "m.dcg", "-o", "m.fit").exit_code == 0
    (tmp_path / "t.csv").unlink()
    assert cli("simulate", "m.dcg", "--fit", "m.fit", "-n", 2000, "--do", "a = 1", "-o", "new.csv").exit_code == 0
    new = pd.read_csv("new.csv")
    assert (new.groupby("id").w.nunique() == 1).all() and new.w.std() == pytest.approx(1, abs=0.15)
    assert (new.rain - new.w).groupby(new.t).mean().tolist() == pytest.approx([0, 1, 2], abs=0.15)
    assert (new.rain - new.w - new.t).std() == pytest.approx(0.5, abs=0.1)
    assert new.groupby("t").y.mean().tolist() == pytest.approx([2, 1, 0.5], abs=0.3)


def test_init_suggests_lags_and_events_that_can_be_pasted(cli):
    table = cohort(300).rename(columns={"t": "month"})
    table.to_csv("t.csv", index=False)
    assert "node died ~ Event" in cli("init", "t.csv").stdout
    lines = cli("init", "t.csv", "--treatment", "drug", "--outcome", "died").stdout.splitlines()
    suggested = "\n".join(line[2:] for line in lines if line.startswith(("# node", "# query")))
    assert "node drug <- month, sick, lag(sick), lag(drug)" in suggested and "node other ~ Event" in suggested
    answers = dcgl.parse(f'data "t.csv" panel id time month\nnode month\n{suggested}').check(table)
    assert "the g-formula gives it" in answers["effect"].reason


def test_init_keeps_its_suggestion_short_for_many_columns(cli, rng):
    table = cohort(300).rename(columns={"t": "month"})
    table = table.assign(**{f"measure_{index}": rng.normal(size=len(table)) for index in range(30)})
    table.to_csv("t.csv", index=False)
    header = cli("init", "t.csv", "--treatment", "drug", "--outcome", "died").stdout.split("\n\n")[0]
    assert len(header) < 1500 and "# ... and so on for the rest of changing" in header
    suggested = "\n".join(line[2:] for line in header.splitlines()[3:] if not line.startswith("# ..."))
    rest = ", ".join(table.columns[-28:])
    answers = dcgl.parse(f'data "t.csv" panel id time month\nnode month, {rest}\n{suggested}').check(table)
    assert "the g-formula gives it" in answers["effect"].reason


def test_diagnose_finds_a_lag_that_is_left_out():
    with pytest.warns(dcgl.DcglWarning):
        diagnosis = dcgl.parse(LINEAR.replace("lag(a), ", "")).fit(linear_panel(300)).diagnose()
    assert (diagnosis.suggestions[0].a, diagnosis.suggestions[0].b) == ("lag(a)", "x")


def test_the_gformula_table_gives_the_published_risks(shared):
    model = """
data "t.csv" panel id time t0
node L3, t0
node L1 <- lag(A), lag(L1), L3, t0
node L2 <- lag(A), L1, lag(L2), L3, t0
node A <- lag(A), L1, L2, L3, t0
node D ~ Event <- A, L1, L2, L3, t0
node Y ~ Event <- D, A, L1, L2, L3, lag(A), lag(L1), lag(L2)
"""
    fit = dcgl.parse(model).fit(shared("data/gformula/basicdata.csv"))
    risks = [result.value for result in fit.query("P(Y@6 = 1 | do(A = a)) for a in [0, 1]").results]
    assert risks == pytest.approx([0.589, 0.214], abs=0.03)
