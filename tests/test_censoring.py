"""Censored nodes. Expected values come from the product-limit formulas written out here, or from closed forms."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm

import dcgl
from dcgl.nn.bases.levels import LevelEffects
from dcgl.units.hazard import PiecewiseHazard

TRIAL = "node t\nnode y censored died = 0 <- t\nnode cause <- y, t"
STUDY = "node x, z\nnode t <- x\nnode y censored not died <- t, x\nquery gain = rmst(t, y, 1)"


def product_limit(rows, horizon, cause=None):
    """Survival past the horizon, the area under the curve up to it, and a cause's cumulative incidence."""
    survival, area, incidence, last = 1.0, 0.0, 0.0, 0.0
    for time in sorted(set(rows.y[(rows.died == 1) & (rows.y <= horizon)])):
        events, at_risk = rows[(rows.y == time) & (rows.died == 1)], (rows.y >= time).sum()
        area, last = area + survival * (time - last), time
        incidence += survival * (events.cause == cause).sum() / at_risk
        survival *= 1 - len(events) / at_risk
    return survival, area + survival * (horizon - last), incidence


@pytest.fixture(scope="module")
def trial():
    """Whole months with many ties, and follow-up that ends at 24, or at 12 in the treated arm."""
    rng = np.random.default_rng(0)
    t = rng.integers(2, size=600)
    true, end = rng.geometric(0.04 + 0.04 * t), np.minimum(rng.geometric(0.04, 600), 24 - 12 * t)
    cause = np.where(true <= end, rng.choice(["heart", "other"], 600), "alive")
    rows = pd.DataFrame({"t": t, "y": np.minimum(true, end), "died": (true <= end) * 1, "cause": cause})
    return rows, dcgl.parse(TRIAL).fit(rows)


@pytest.fixture(scope="module")
def study():
    """The hazard is 1 + 2 |x| under treatment and twice that without. Censoring rises with x, and with z."""
    rng = np.random.default_rng(0)
    x, z = rng.uniform(-1, 1, (2, 2000))
    t = (rng.random(2000) < 0.5 + 0.3 * x) * 1
    true = rng.exponential(1 / ((1 + 2 * abs(x)) * (2 - t)))
    end = np.minimum(rng.exponential(np.exp(-x - z)), 1.0)
    rows = pd.DataFrame({"x": x, "z": z, "t": t, "y": np.minimum(true, end), "died": (true <= end) * 1})

    def survival(time, arm):
        """What the same rows would have shown with no censoring, weighted by their true propensities."""
        return np.average(true > time, weights=(t == arm) / (0.5 + 0.3 * x * (2 * arm - 1)))

    return rows, dcgl.parse(STUDY).fit(rows), survival


def test_without_covariates_the_answers_are_kaplan_meiers_and_aalen_johansens(trial):
    rows, fit = trial
    for arm in (0, 1):
        lasting, area, incidence = product_limit(rows[rows.t == arm], 10, "heart")
        assert fit.query(f"P(y > 10 | do(t = {arm}))").value == pytest.approx(lasting, abs=1e-9)
        assert fit.query(f"E(min(y, 10) | t = {arm})").value == pytest.approx(area, abs=1e-9)
        assert fit.query(f"P(y <= 10, cause = 'heart' | t = {arm})").value == pytest.approx(incidence, abs=1e-3)
    treated = rows[rows.t == 1]
    median = next(time for time in range(1, 13) if product_limit(treated, time)[0] <= 0.5)
    assert fit.query("median(y | t = 1)").value == median


def test_the_interval_is_greenwoods(trial):
    rows, fit = trial
    rows = rows[rows.t == 0]
    events, at_risk = np.array(
        [[((rows.y == k) & (rows.died == 1)).sum(), (rows.y >= k).sum()] for k in range(1, 16)]
    ).T
    error = product_limit(rows, 15)[0] * np.sqrt((events / at_risk / (at_risk - events)).sum())
    low, high = fit.query("P(y > 15 | t = 0)").interval
    assert (high - low) / 2 == pytest.approx(1.96 * error, rel=0.12)


def test_the_assumption_is_listed_and_hidden_children_are_not_missing(trial):
    rows, _ = trial
    for data in (None, rows):
        answer = dcgl.parse(f"{TRIAL}\nquery q = P(y <= 10, cause = 'heart')").check(data)["q"]
        assert answer.verdict == "assumed"
        assert [text.partition(":")[0] for text in answer.assumptions] == ["independent censoring"]


@pytest.mark.parametrize(
    ("query", "verdict"),
    [
        ("P(y > m) for m in levels(y)", "assumed"),
        ("E((y <= 12) * y * (cause = 'heart'))", "assumed"),
        ("P(cause = 'heart' | y < 9)", "assumed"),
        ("P(y > m) for m in [3, 25]", "assumed"),
        ("P(y > m) for m in [25, 30]", "bounded"),
        ("P(cause = 'heart')", "bounded"),
        ("P(30 < y < 32)", "bounded"),
        ("E(y)", "bounded"),
        ("ate(t, y)", "refused"),
        ("sd(y)", "refused"),
        ("P(t = 1 | y > 30)", "refused"),
        ("variance_due_to(t, y)", "refused"),
        ("E(y) assuming model", "assumed"),
    ],
)
def test_what_reads_past_the_last_follow_up_has_no_value(trial, query, verdict):
    assert dcgl.parse(f"{TRIAL}\nquery q = {query}").check(trial[0])["q"].verdict == verdict


def test_bounds_past_the_follow_up_are_the_curves_last_height_and_zero(trial):
    rows, fit = trial
    lasting, area, _ = product_limit(rows[rows.t == 0], 24)
    assert fit.query("P(y > 40 | t = 0)").bounds == pytest.approx((0, lasting), abs=1e-9)
    assert fit.query("E(y | t = 0)").bounds == pytest.approx((area + lasting, np.inf))


def test_a_sweep_keeps_the_values_of_the_points_within_follow_up(trial):
    rows, fit = trial
    lasting = [product_limit(rows[rows.t == 0], time)[0] for time in (3, 24)]
    for estimator in ("", "with conditioner = linear"):
        answer = fit.query(f"P(y > m | do(t = 0)) for m in [3, 24, 25] {estimator}")
        assert answer.value[:2] == pytest.approx(lasting, abs=0.03 if estimator else 1e-9)
        assert (answer.value[2], answer.interval[2], answer.results[2].flags) == (None, None, ("past-follow-up",))
    bounds = fit.query("P(y > m | t = 0) for m in [25, 30]").bounds
    assert np.array(bounds) == pytest.approx(np.array([[0, lasting[1]]] * 2), abs=1e-9)


def test_exact_evidence_does_not_hide_that_a_measure_reads_past_follow_up(study):
    model = dcgl.parse(STUDY + "\nquery q = E(y | x = 0.123)")
    assert model.check(study[0])["q"].verdict == "bounded"


def test_an_arms_own_follow_up_and_a_quantile_are_judged_by_the_estimate(trial):
    _, fit = trial
    assert fit.query("P(y > 20 | do(t = 1))").verdict == fit.query("quantile(y, 0.9)").verdict == "refused"
    answer = fit.query("P(y > m | do(t = 1)) for m in [12, 20]")
    assert [value is None for value in answer.value] == [False, True]
    assert "past-follow-up" in answer.flags


def test_a_part_of_the_population_that_is_never_followed_so_long_gives_no_value(rng):
    x = rng.normal(size=400)
    true, end = rng.exponential(5, 400), np.where(x > 0, 3, 8)
    rows = pd.DataFrame({"x": x, "y": np.minimum(true, end), "lost": true > end})
    fit = dcgl.parse("node x\nnode y censored lost <- x").fit(rows)
    answer = fit.query("P(y > m) for m in [3, 6]")
    assert answer.interval[0][0] < np.exp(-3 / 5) < answer.interval[0][1]
    assert [result.flags for result in answer.results] == [(), ("past-follow-up",)]
    assert answer.value[1] is None
    extrapolated = fit.query("P(y > 6) assuming model")
    assert extrapolated.interval[0] < np.exp(-6 / 5) < extrapolated.interval[1]


@pytest.mark.parametrize(("share", "verdict"), [(0.12, "assumed"), (0.3, "refused")])
def test_a_level_that_is_never_followed_so_long_is_flagged_if_it_is_small(rng, share, verdict):
    """Its rows are 61% alive when their follow-up ends, so 7% or 18% of the population is unseen."""
    x, site = rng.normal(size=600), rng.random(600) < share
    true, end = rng.exponential(4, 600), rng.uniform(0, np.where(site, 2, 10))
    rows = pd.DataFrame({"x": x, "site": site, "y": np.minimum(true, end), "lost": true > end})
    answer = dcgl.parse("node x, site\nnode y censored lost <- x, site").fit(rows).query("P(y > 4)")
    assert answer.verdict == verdict
    assert verdict == "refused" or "poor-overlap" in answer.flags


def test_an_effect_that_is_mostly_extrapolated_is_no_surer_than_the_share_in_its_small_arm(rng):
    z, site, true = rng.normal(size=1500), rng.random(1500) < 0.4, rng.exponential(1, 1500)
    t = site & (rng.logistic(size=1500) < 2 * z - 1)
    rows = pd.DataFrame({"site": site, "z": z, "t": t, "y": true.clip(max=1), "lost": true > 1})
    fit = dcgl.parse("node site, z\nnode t <- site, z\nnode y censored lost <- t, site, z").fit(rows)
    answer = fit.query("ate(t, y > 0.7)")
    low, high = answer.interval
    assert answer.estimator == "plug-in" and low < 0 < high
    assert (high - low) / 2 > 1.96 * 0.5 / np.sqrt(t.sum())


def test_a_condition_that_never_holds_gets_a_warning(trial):
    with pytest.warns(dcgl.DcglWarning, match="never-censored"):
        dcgl.parse("node t\nnode y censored died = 2 <- t").fit(trial[0])


def test_an_arm_with_no_events_survives_with_an_interval(trial):
    rows = trial[0].assign(died=lambda rows: rows.died * (1 - rows.t))
    answer = dcgl.parse(TRIAL).fit(rows).query("P(y > 10 | do(t = 1))")
    assert answer.value == 1
    assert 0.95 < answer.interval[0] < 0.995


def test_a_restricted_mean_with_no_events_allows_for_some(trial):
    """With none in 300 rows, the risk may be 1% (the rule of three), and each event may lose all of the 10 months."""
    rows = trial[0].assign(y=lambda rows: rows.y + 10)
    answer = dcgl.parse(TRIAL).fit(rows).query("rmst(t, y, 10)")
    assert answer.value == 0
    assert np.abs(answer.interval) == pytest.approx([0.1, 0.1], abs=0.05)


def test_no_events_among_the_few_who_are_followed_leave_a_wide_interval(rng):
    """One in 25 is followed, so the rule of three gives a risk of up to 3 in 40."""
    t, stays = np.arange(2000) % 2, np.arange(2000) % 50 < 2
    true = np.where(t, 100, rng.uniform(2, 12, 2000))
    end = np.where(stays, 10, rng.uniform(0, 1, 2000))
    rows = pd.DataFrame({"t": t, "y": np.minimum(true, end), "lost": true > end})
    answer = dcgl.parse("node t\nnode y censored lost <- t").fit(rows).query("P(y <= 9 | do(t = 1))")
    assert answer.value == 0
    assert answer.interval[1] == pytest.approx(3 / 40, abs=0.02)


def test_a_small_arm_whose_follow_up_ends_at_one_time_gets_kaplan_meiers_curve(rng):
    """Nobody in it is seen to outlast a period that goes on past that time."""
    t, true = np.arange(1500) % 5 == 0, rng.exponential(1, 1500)
    end = np.where(t, 0.66, 3)
    rows = pd.DataFrame({"t": t, "y": np.minimum(true, end), "lost": true > end})
    answer = dcgl.parse("node t\nnode y censored lost <- t").fit(rows).query("P(y > 0.65 | do(t = 1))")
    assert answer.value == pytest.approx((true[t] > 0.65).mean(), abs=1e-9)


def test_a_long_table_is_sampled_without_bias(monkeypatch, study):
    monkeypatch.setattr("dcgl.estimation.hazards.MAX_PERSON_PERIODS", 3000)
    rows, _, survival = study
    answer = dcgl.parse(STUDY).fit(rows).query("P(y > 0.3 | do(t = 1)) assuming model")
    assert answer.value == pytest.approx(survival(0.3, 1), abs=0.04)


def test_the_fitted_hazard_keeps_a_small_effect_among_idle_covariates(rng):
    """Each row has a near twin in the other arm, with the same luck, so the effect has little sampling error."""
    x, luck = np.tile(rng.normal(size=(600, 12)), (2, 1)), np.tile(rng.exponential(size=600), 2)
    rows = pd.DataFrame(x + rng.normal(0, 0.01, x.shape)).add_prefix("x").assign(t=np.arange(1200) // 600)
    mean = np.exp(rows.x0 / 2)
    true = luck * mean * 1.1**rows.t
    rows = rows.assign(y=true.clip(upper=1), lost=true > 1)
    covariates = ", ".join(rows.columns[:13])
    model = dcgl.parse(f"node {covariates}\nnode y censored lost <- {covariates}")
    effect = (np.exp(-1 / mean / 1.1) - np.exp(-1 / mean)).mean()
    assert model.fit(rows).query("ate(t, y > 1) assuming model").value == pytest.approx(effect, abs=0.01)


def test_the_covariates_that_a_pair_of_rows_shares_get_one_frailty_among_them(rng):
    rows = pd.DataFrame(np.tile(rng.normal(size=(100, 2)), (2, 1)), columns=[*"ab"])
    true = np.tile(rng.exponential(size=100), 2) * rng.uniform(0.9, 1.1, 200)
    model = dcgl.parse("node a, b\nnode y censored lost <- a, b")
    module = model.fit(rows.assign(y=true.clip(max=0.3), lost=true > 0.3)).module
    assert len({basis.feature for basis in module.modules() if isinstance(basis, LevelEffects)}) == 1


def test_a_heap_of_censorings_that_no_one_parent_marks_ends_a_period(rng):
    t, z, true = *rng.integers(2, size=(2, 2000)), rng.exponential(1, 2000)
    end = np.where(t * z, 0.73, 3)
    rows = pd.DataFrame({"t": t, "z": z, "y": np.minimum(true, end), "lost": true > end})
    answer = dcgl.parse("node t, z\nnode y censored lost <- t, z").fit(rows).query("P(y > 0.72 | t = 1, z = 1)")
    assert answer.value == pytest.approx((true[t * z == 1] > 0.72).mean(), abs=1e-9)


def test_the_logarithm_of_a_positive_time_has_its_mean(study):
    rows = study[0].assign(died=lambda rows: rows.y < 0.5, y=lambda rows: rows.y.clip(upper=0.5))
    answer = dcgl.parse("node y censored not died").fit(rows).query("E(log(min(y, 0.5)))")
    assert answer.value == pytest.approx(np.log(rows.y).mean(), abs=1e-9)


def test_confounded_and_informatively_censored_rows_give_the_true_curve(study):
    _, fit, survival = study
    answer = fit.query("P(y > m | do(t = a)) for a in [0, 1] for m in [0.2, 0.6]")
    truths = [survival(time, arm) for arm in (0, 1) for time in (0.2, 0.6)]
    assert answer.value == pytest.approx(truths, abs=0.04)
    assert all(low < truth < high for truth, (low, high) in zip(truths, answer.band, strict=True))
    assert answer.estimator == "one-step"
    assert [series.label for series in answer.design.pictures[0].series] == ["t = 0", "t = 1"]


def test_the_censoring_weights_make_up_for_a_wrong_family():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=4000)
    true = np.where(rng.random(4000) < 0.3 + 0.4 * x, rng.uniform(0, 0.2, 4000), rng.uniform(2, 3, 4000))
    end = rng.exponential(3 - 2 * x)
    rows = pd.DataFrame({"x": x, "y": np.minimum(true, end), "lost": end < true})
    answer = dcgl.parse("node x\nnode y censored lost ~ Exponential <- x").fit(rows).query("P(y > 2.5)")
    assert answer.value == pytest.approx(0.25, abs=0.04)


def test_the_models_own_draws_and_single_rows_are_of_true_values(study):
    rows, fit, survival = study
    truth = survival(0.6, 1)
    assert (fit.sample(4000, do="t = 1").y > 0.6).mean() == pytest.approx(truth, abs=0.045)
    rng = torch.Generator().manual_seed(0)
    drawn = fit.module.counterfactual(rows, do={"t": 1}, generator=rng)["y"]
    assert float((drawn > 0.6).double().mean()) == pytest.approx(truth, abs=0.045)
    assert "extrapolation" in [note.code for note in fit.simulate(5).diagnostics]


def test_a_censored_row_is_evidence_of_a_greater_value(trial, tmp_path):
    """The hazard of the untreated is 0.04 in every month."""
    pd.DataFrame({"t": 0, "y": 5, "died": [1, 0]}).to_csv(path := tmp_path / "new.csv", index=False)
    chances = trial[1].query(f"P(y > 15 | r) for r in rows('{path}')").value
    assert chances == pytest.approx([0, 0.96**10], abs=0.1)


def test_a_diagnosis_does_not_blame_the_graph_for_the_censoring(study):
    diagnosis = study[1].diagnose()
    assert not any(test.rejected for test in (*diagnosis.independences, *diagnosis.calibration))
    assert "y" in [test.node for test in diagnosis.calibration]
    assert not diagnosis.heterogeneity, "the effect on y itself lies partly past the last follow-up"


def test_the_evidence_of_an_early_time_has_the_true_chance_by_both_estimators(study):
    """The horizon lies inside a period, and the estimates are not to round it."""
    rows, _, survival = study
    evidence = dcgl.parse(STUDY + "\nquery early = P(y > 0.015 | do(t = 0))").fit(rows).evidence()["early"]
    estimates = {estimate.estimator: estimate.value for estimate in evidence.comparisons[0].estimates}
    assert estimates == pytest.approx(dict.fromkeys(["regression", "debiased"], survival(0.015, 0)), abs=0.012)


def test_a_saved_fit_answers_without_its_data(study, tmp_path):
    _, fit, survival = study
    fit.save(tmp_path / "study.fit")
    loaded = dcgl.parse(STUDY).load_fit(tmp_path / "study.fit")
    assert loaded.run()["gain"].value == fit.run()["gain"].value
    assert loaded.query("P(y > 0.3 | do(t = 1))").value == pytest.approx(survival(0.3, 1), abs=0.05)
    assert loaded.query("ate(t, y)").verdict == "refused"


def test_top_coded_amounts_are_fitted_by_their_censored_likelihood(rng):
    x = rng.normal(size=1500)
    rows = pd.DataFrame({"x": x, "y": np.minimum(1 + 2 * x + rng.normal(size=1500), 1.5)})
    model = "node x\nnode y censored y >= 1.5 ~ Normal{} <- x"
    learned = dcgl.parse(model.format("") + " with conditioner = linear").fit(rows)
    assert learned.query("E(y | do(x = 1)) assuming model").value == pytest.approx(3, abs=0.2)
    written = dcgl.parse("param a, b, s\n" + model.format("(a + b * x, s)")).fit(rows)
    assert written.query("b").value == pytest.approx(2, abs=0.15)
    assert written.query("P(y > 4 | x = 1)").value == pytest.approx(norm.sf(1), abs=0.05)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"died": 0}, "censored in every row"),
        ({"died": lambda rows: rows.died.mask(rows.index == 3)}, "not known whether y is censored"),
        ({"y": lambda rows: rows.y.where(rows.died == 1)}, "empty in every censored row"),
        ({"y": lambda rows: rows.y.map("day {}".format)}, "must be a number"),
    ],
)
def test_a_table_that_cannot_be_censored_is_an_error_that_says_why(trial, change, words):
    with pytest.raises(dcgl.DcglError, match=words):
        dcgl.parse(TRIAL).check(trial[0].assign(**change))


def test_init_finds_a_status_that_is_written_in_words(trial, cli, tmp_path):
    trial[0][["t", "y", "cause"]].rename(columns={"y": "months"}).to_csv(tmp_path / "trial.csv", index=False)
    assert 'node months censored cause = "alive"' in cli("init", tmp_path / "trial.csv").stdout


def test_a_table_that_is_sorted_by_how_follow_up_ended_is_not_serially_dependent(rng):
    true, end = rng.exponential(size=(2, 3000))
    cause = (true <= end) * np.digitize(true * rng.exponential(size=3000), [0, 0.2, 0.6])
    rows = pd.DataFrame({"y": np.minimum(true, end), "cause": cause}).sort_values("cause")
    assert not dcgl.parse("node y censored cause = 0").fit(rows).query("P(y > 1)").flags


def test_centres_that_close_at_their_own_times_leave_a_narrow_interval(rng):
    """Their closing has nothing to do with their size, on which a search could fit each centre's."""
    centre = np.arange(2000) // 50
    model = dcgl.parse('data "t.csv" cluster centre\nnode size\nnode y censored died = 0 <- size')
    for _ in range(4):
        size, closing = rng.normal(size=40)[centre], rng.uniform(0.3, 2, 40)[centre]
        true, end = rng.exponential(size=2000), closing * rng.uniform(0.8, 1, 2000)
        rows = pd.DataFrame({"centre": centre, "size": size, "y": np.minimum(true, end), "died": (true <= end) * 1})
        answer = model.fit(rows).query("P(y > 1)")
        assert answer.interval[1] - answer.interval[0] < 0.08
        assert answer.value == pytest.approx(np.exp(-1), abs=0.04)


def test_a_censored_time_may_follow_another(rng):
    """They are independent here, and the same follow-up ends both."""
    first, second, end = rng.exponential(size=1500), rng.exponential(size=1500), rng.uniform(0.3, 3, 1500)
    rows = pd.DataFrame({"y": np.minimum(first, end), "w": np.minimum(second, end), "end": end})
    fit = dcgl.parse("node y censored y >= end\nnode w censored w >= end <- y").fit(rows)
    assert fit.query("P(y <= 1, w > 1)").value == pytest.approx(np.exp(-1) - np.exp(-2), abs=0.035)


def test_the_risk_ratio_of_an_arm_with_no_event_is_not_below_0(trial):
    rows = trial[0].assign(died=lambda rows: rows.died * (rows.t == 0))
    assert dcgl.parse(TRIAL).fit(rows).query("risk_ratio(t, y <= 1)").interval[0] == 0


def test_a_negative_duration_is_an_error_and_a_negative_amount_is_not(trial):
    rows = trial[0].assign(y=lambda rows: rows.y.mask(rows.index == 3, -2))
    with pytest.raises(dcgl.DcglError, match="y is negative in 1 of 600 rows"):
        dcgl.parse(TRIAL).check(rows)
    for node in ("y censored y >= 24", "y censored died = 0 ~ Empirical"):
        assert dcgl.parse(f"node {node}\nquery q = P(y < 0)").check(rows)["q"].verdict == "assumed"


@pytest.mark.parametrize(("parents", "is_warned"), [("t", True), ("y, t", False)])
def test_a_status_that_is_not_downstream_of_its_time_gets_a_warning(trial, parents, is_warned):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dcgl.parse(TRIAL.replace("cause <- y, t", f"cause <- {parents}")).check(trial[0])
    assert any("censoring-status" in str(warning.message) for warning in caught) == is_warned


def test_censored_is_no_reserved_word(trial):
    rows = trial[0].assign(censored=lambda rows: 1 - rows.died, rmst=lambda rows: rows.t)
    model = "node rmst\nnode censored <- rmst\nnode y censored censored <- rmst\nquery q = ate(rmst, censored)"
    assert dcgl.parse(model).check(rows)["q"].verdict == "identified"


def test_a_piecewise_hazard_has_its_closed_form():
    """The baseline hazard is 1, with a jump of 0.5 at 1. The relative risk is 2 until then, and 3 after."""
    risks, starts, knots, baseline = (
        torch.tensor(row).double() for row in ([2, 3], [0, 1.5], [0, 1, 1, 2], [0, 1, 1.5, 2.5])
    )
    unit, values = PiecewiseHazard(risks, starts, knots, baseline), torch.tensor([0.5, 1, 4]).double()
    assert unit.chance("gt", values).log().tolist() == pytest.approx([-1, -3, -12])
    assert unit.loglk(values).tolist() == pytest.approx(
        [np.log(2) - 1, np.log(np.exp(-2) - np.exp(-3)), np.log(3) - 12]
    )
    assert unit.sample(sum(unit.scores(values)) / 2).tolist() == pytest.approx(values.tolist())
