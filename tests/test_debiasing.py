"""What the rows of an arm or a subgroup show is not lost to a fit that is simpler than the truth."""

from copy import deepcopy

import numpy as np
import pytest
from conftest import assert_near, fit, half_width
from scipy import stats
from scipy.special import expit

from dcgl.engine.debiasing.nuisances import Nuisances
from dcgl.engine.debiasing.support import Support

TRIAL = "node x, t\nnode y <- t, x"
ADJUSTED = "node x\nnode t <- x\nnode y <- t, x"


def trial(rng, rows):
    return *rng.normal(size=(2, rows)), rng.random(rows) < 0.5


def difference(y, t):
    """That of the arms' means, and its standard error."""
    return y[t].mean() - y[~t].mean(), np.hypot(stats.sem(y[t]), stats.sem(y[~t]))


def test_a_rare_subgroup_and_a_tail_get_their_own_effect(rng):
    x, noise, t = trial(rng, 1000)
    group = rng.random(1000) < 0.04
    gain = t * (1 + 0.7 * group + 0.7 * (x > 1.75)) + noise
    fitted = fit("node x, g, t\nnode y <- t, x, g", x=x, g=group, t=t, y=x + gain)
    for given, rows in [("g = 1", group), ("x > 1.75", x > 1.75)]:
        answer, (seen, error) = fitted.query(f"cate(t, y, {given})"), difference(gain[rows], t[rows])
        assert answer.value == pytest.approx(seen, abs=0.6 * error)
        assert np.diff(answer.interval)[0] == pytest.approx(2 * 1.96 * error, rel=0.35)


def test_a_subgroup_with_little_weight_keeps_its_own_effect(rng):
    x, noise, t = trial(rng, 500)
    group = rng.random(500) < 0.5
    columns = {"x": x, "g": group, "t": t, "y": x + t * (1 + group) + noise, "w": np.where(group, 1, 30)}
    answer = fit('data "d.csv" survey w\nnode x, g, t\nnode y <- t, x, g', **columns).query("cate(t, y, g = 1)")
    assert answer.interval[0] < 2 < answer.interval[1] < 2.7


def test_the_effect_on_a_quantile_follows_each_arm(rng):
    """The spreads differ by too little for a test to be sure of it."""
    noise, t = stats.norm.ppf((np.arange(200) + 0.5) / 200), np.arange(400) < 200
    y = np.concatenate([1.2 * noise, noise])
    answer = fit("node t\nnode y <- t", t=t, y=y).query("qte(t, y, 0.9)")
    error = np.hypot(1, 1.2) * np.sqrt(0.09 / 200) / stats.norm.pdf(stats.norm.ppf(0.9))
    assert answer.value == pytest.approx(0.2 * stats.norm.ppf(0.9), abs=0.06)
    assert np.diff(answer.interval)[0] == pytest.approx(2 * 1.96 * error, rel=0.35)


def test_a_linear_fit_with_next_to_no_noise_is_least_squares(rng):
    x, noise = rng.normal(size=(2, 500))
    t = rng.random(500) < expit(x)
    y = 1e6 * x + 2 * t + noise
    slope = np.linalg.lstsq(np.column_stack([t, x, np.ones(500)]), y)[0][0]
    answer = fit(f"set conditioner = linear\n{TRIAL}", x=x, t=t, y=y).query("ate(t, y)")
    assert answer.value == pytest.approx(slope, abs=0.01)


def test_a_parent_that_names_the_cluster_is_no_part_of_the_noise(rng):
    site, noise, t = np.arange(600) % 20, *trial(rng, 600)[1:]
    y = 3 * rng.normal(size=20)[site] + t + noise
    model = 'data "d.csv" cluster site\nnode site ~ Categorical\nnode t\nnode y <- t, site'
    assert_near(fit(model, site=site, t=t, y=y).query("sd(y | t = 0, site = 0)"), 1, widest=0.4)


def test_the_chance_of_a_point_mass_follows_each_arm(rng):
    x, noise, t = trial(rng, 4000)
    y = np.where(rng.random(4000) < 0.3 - 0.1 * t, 0, np.exp(0.3 * x + 0.5 * noise))
    fitted = fit(TRIAL, x=x, t=t, y=y)
    for arm in (0, 1):
        assert fitted.query(f"P(y <= 0 | do(t = {arm}))").value == pytest.approx(np.mean(y[t == arm] == 0), abs=0.015)


def confounded(rng, rows=4000):
    x = rng.normal(size=rows)
    t = rng.random(rows) < expit(x)
    return {"x": x, "t": t, "y": t + 2 * x + rng.normal(size=rows)}


def blind(monkeypatch, *names):
    """Makes the out-of-fold models of these nodes see every row as if its x were 0."""
    factor = Nuisances.factor

    def wrong(nuisances, key, fold):
        right = factor(nuisances, key, fold)
        if key.target not in names:
            return right
        predictors = {role: deepcopy(predictor) for role, predictor in right.predictors.items()}
        for predictor in predictors.values():
            predictor.register_forward_pre_hook(
                lambda _, args: (
                    [values * (name != "x") for name, values in zip(key.predictors, args[0], strict=True)],
                    args[1],
                )
            )
        return right.with_predictors(predictors)

    monkeypatch.setattr(Nuisances, "factor", wrong)


@pytest.mark.parametrize("query", ["ate(t, y)", "att(t, y)", "E(y | do(t = 1))", "quantile(y[t = 1], 0.5)"])
@pytest.mark.parametrize("wrong", ["y", "t"])
def test_either_fit_may_be_wrong(rng, monkeypatch, wrong, query):
    blind(monkeypatch, wrong)
    assert_near(fit(ADJUSTED, **confounded(rng)).query(query), 1, widest=0.5)


def test_bias_that_both_fits_leave_lowers_the_verdict(rng, monkeypatch):
    blind(monkeypatch, "y", "t")
    answer = fit(ADJUSTED, **confounded(rng)).query("ate(t, y)")
    assert answer.value > 2
    assert (answer.verdict, answer.flags) == ("assumed", ("residual-bias",))


@pytest.mark.filterwarnings("ignore::dcgl.DcglWarning")
def test_a_fine_patchwork_of_confounding_is_found_in_subgroups_too(rng, monkeypatch):
    """Each of 225 blocks has 13 rows, under 3 to a fold, and its own level. The effect is 1, and the bias about 0.5."""
    monkeypatch.setattr(Nuisances, "_fitted", lambda self, key: key)  # Richer fits would only take time.
    x, v = rng.random((2, 3000))
    level = 0.8 * rng.normal(size=(15, 15))[(15 * x).astype(int), (15 * v).astype(int)]
    t = rng.random(3000) < expit(level)
    model = "node x, v\nnode t <- x, v\nnode y ~ Normal <- t, x, v"
    fitted = fit(model, x=x, v=v, t=t * 1, y=t + level + rng.normal(size=3000))
    assert fitted.query("ate(t, y)").flags == ("residual-bias",)
    flags = [fitted.query(f"cate(t, y, {k / 5} < x < {(k + 1) / 5})").flags for k in range(5)]
    assert flags == [("residual-bias",)] * 5


def test_richer_fits_remove_a_bias_and_allow_for_as_much_again(rng, monkeypatch):
    sighted, columns = Nuisances.factor, confounded(rng)
    blind(monkeypatch, "y", "t")
    blinded, biased = Nuisances.factor, fit(ADJUSTED, **columns).query("ate(t, y)")
    monkeypatch.setattr(Nuisances, "factor", lambda self, *at: (sighted if self.high_capacity else blinded)(self, *at))
    answer = fit(ADJUSTED, **columns).query("ate(t, y)")
    assert (answer.value, answer.flags) == (pytest.approx(1, abs=0.2), ())
    assert answer.interval[1] - answer.value > 0.9 * (biased.value - answer.value)


@pytest.mark.parametrize("wrong", ["y", "t"])
def test_a_shift_and_a_dose_survive_a_wrong_fit(rng, monkeypatch, wrong):
    blind(monkeypatch, wrong)
    x, *noise = rng.normal(size=(3, 4000))
    t = 0.5 * x + noise[0]
    fitted = fit(ADJUSTED, x=x, t=t, y=t + x + noise[1])
    assert_near(fitted.query("shift(t, y, 0.3)"), 0.3, widest=0.06)
    assert_near(fitted.query("E(y | do(t = 1))"), 1, widest=0.4)


def test_each_of_two_treatments_has_its_propensity(rng, monkeypatch):
    blind(monkeypatch, "y", "m")
    x, *noise = rng.normal(size=(3, 6000))
    a = rng.random(6000) < expit(0.7 * x)
    m = a + x + noise[0]
    b = rng.random(6000) < expit(0.5 * m)
    fitted = fit(
        "node x\nnode a <- x\nnode m <- a, x\nnode b <- m\nnode y <- b, m, x",
        x=x,
        a=a,
        m=m,
        b=b,
        y=b + m + x + noise[1],
    )
    assert_near(fitted.query("E(y[a = 1, b = 1] - y[a = 0, b = 0])"), 2, widest=0.8)


def test_nested_worlds_survive_a_wrong_outcome_fit(rng, monkeypatch):
    blind(monkeypatch, "y")
    x, *noise = rng.normal(size=(3, 6000))
    t = rng.random(6000) < expit(0.7 * x)
    m = 0.5 * t + 0.5 * x + noise[0]
    fitted = fit("node x\nnode t <- x\nnode m <- t, x\nnode y <- t, m, x", x=x, t=t, m=m, y=t + m + 2 * x + noise[1])
    assert_near(fitted.query("nde(t, m, y)"), 1, widest=0.4)
    assert_near(fitted.query("nie(t, m, y)"), 0.5, widest=0.3)


def test_a_missing_outcome_is_weighted_by_its_chance_of_being_recorded(rng, monkeypatch):
    blind(monkeypatch, "y")
    x, noise = rng.normal(size=(2, 4000))
    y = np.where(rng.random(4000) < expit(x - 1), np.nan, 2 * x + noise)
    assert_near(fit("node x\nnode y <- x", x=x, y=y).query("E(y)"), 0, widest=0.3)


def test_what_the_rows_answer_directly_agrees_with_them(rng):
    x, noise, t = trial(rng, 3000)
    y = np.minimum(np.where(rng.random(3000) < 0.6, 5 * np.round(x + noise), np.round(5 * (x + noise))), 10)
    fitted = fit(TRIAL, x=x, t=t, y=y)
    for query, expected in {
        "P(y = 5)": np.mean(y == 5),
        "P(y > 10)": 0,
        "E(y^2 | x > 1, t = 0)": np.mean(y[(x > 1) & ~t] ** 2),
        "sd(y | t = 1)": y[t].std(),
        "quantile(y, 0.7)": np.quantile(y, 0.7, method="inverted_cdf"),
    }.items():
        answer = fitted.query(query)
        assert (answer.value, answer.estimator) == (pytest.approx(expected, abs=1e-9), "sample")


def test_bunching_in_one_arm_is_not_smoothed_away(rng):
    t, basket = rng.random(8000) < 0.5, np.exp(3.6 + 0.6 * rng.normal(size=8000))
    basket = np.where(t & (basket > 42) & (basket < 50), 52, basket) + rng.random(8000)
    answer = fit("node t\nnode y <- t", t=t, y=basket).query("P(y >= 50 | do(t = 1)) - P(y >= 50 | do(t = 0))")
    seen, error = difference(1.0 * (basket >= 50), t)
    assert answer.value == pytest.approx(seen, abs=0.1 * error)
    assert np.diff(answer.interval)[0] == pytest.approx(2 * 1.96 * error, rel=0.15)


def test_no_events_in_either_arm_is_as_uncertain_as_newcombe_says():
    fitted = fit("node t\nnode y ~ Bernoulli <- t", t=np.arange(160) % 2, y=np.zeros(160))
    low, high = fitted.query("ate(t, y)").interval
    assert -0.06 < low <= -0.0458 and 0.0458 <= high < 0.06
    assert fitted.query("P(y = 1 | do(t = 1))").value == 0


def test_a_threshold_that_is_itself_estimated_brings_its_own_error(rng):
    """Half of the rows lie over their own median, whatever the sample. Each arm's share is as sure as a difference."""
    x, noise, t = trial(rng, 2000)
    fitted = fit(TRIAL, x=x, t=t, y=noise)
    assert np.diff(fitted.query("P(y > median(y))").interval)[0] < 0.4 * 2 * 1.96 * np.sqrt(0.25 / 2000)


def test_evidence_that_the_graph_calls_irrelevant_follows_the_rows(rng):
    week, channel = rng.integers(2, size=(2, 2000))
    y = week + channel + rng.normal(size=2000)
    answer = fit("node week\nnode channel ~ Bernoulli\nnode y <- channel", week=week, channel=channel, y=y).query(
        "E(y | week = 1) - E(y | week = 0)"
    )
    assert answer.value == pytest.approx(y[week == 1].mean() - y[week == 0].mean())
    assert [each.code for each in answer.diagnostics] == ["graph-disagrees"]


def test_an_answer_that_no_rows_support_says_so(rng):
    x, noise, t = trial(rng, 300)
    fitted = fit(TRIAL, x=x, t=t, y=t + noise)
    assert fitted.query("P(y > 8 | do(t = 1))").flags == ("extrapolation",)
    answer = fitted.query("quantile(y[t = 1], 0.9999)")
    assert (answer.flags, answer.estimator) == (("model-based",), "plug-in")


def test_a_declared_family_keeps_its_shape(rng):
    t, y = rng.random(3000) < 0.5, rng.exponential(size=3000)
    answer = fit("node t\nnode y ~ Normal <- t", t=t, y=y).query("P(y < 0 | do(t = 1))")
    assert (answer.value, answer.estimator) == (pytest.approx(stats.norm.cdf(-1), abs=0.03), "plug-in")


def test_a_formula_with_a_denominator_is_debiased(rng, monkeypatch):
    """The napkin, beside a covariate that its outcome fit is blind to."""
    blind(monkeypatch, "y")
    x, (a, b) = rng.normal(size=5000), rng.integers(2, size=(2, 5000))
    w = rng.random(5000) < 0.2 + 0.3 * a + 0.3 * b
    z = rng.random(5000) < 0.3 + 0.4 * w
    t = rng.random(5000) < expit(z + a - 1 + 0.7 * x)
    model = "node x\nnode w\nnode z <- w\nnode t <- z, x\nnode y <- t, x\nconfounder w <-> t\nconfounder w <-> y"
    answer = fit(model, x=x, w=w, z=z, t=t, y=t + 2 * b + x + rng.normal(size=5000)).query("ate(t, y)")
    assert answer.estimator == "one-step"
    assert_near(answer, 1, widest=0.5)


def test_a_narrow_peak_of_a_dose_curve_is_found_or_allowed_for(rng):
    t, noise = rng.normal(size=(2, 6000))
    y = np.exp(-((t / 0.08) ** 2)) + 0.5 * noise
    answer = fit("node t\nnode y <- t with conditioner = network, width = 2", t=t, y=y).query("E(y | do(t = 0))")
    assert answer.estimator == "local one-step"
    assert 0.5 < answer.interval[0] < 1 < answer.interval[1] < 1.5


def test_a_kernel_does_not_blur_what_follows_the_evidence_closely(rng):
    """Given y = 3x + 0.1e, x is Normal with precision 901."""
    x, noise = rng.normal(size=(2, 2000))
    fitted = fit("node x\nnode y <- x", x=x, y=3 * x + 0.1 * noise)
    mean, deviation = 900 / 901, 901**-0.5
    truths = {"E(x | y = 3)": mean, "sd(x | y = 3)": deviation, f"P(x > {mean + deviation} | y = 3)": 0.1587}
    for query, truth in truths.items():
        answer = fitted.query(query)
        assert abs(answer.value - truth) < np.diff(answer.interval)[0] < truth, query


def test_a_store_does_not_take_after_those_with_near_numbers(rng):
    effects, store = rng.normal(size=150), np.arange(1500) % 150
    fitted = fit("node store\nnode y ~ Normal <- store", store=2 * store, y=effects[store] + rng.normal(size=1500))
    low, high = np.transpose(fitted.query(f"E(y | store = s) for s in {list(range(0, 300, 2))}").interval)
    assert np.mean((low < effects) & (effects < high)) > 0.88
    unseen = fitted.query("E(y | do(store = 11))")
    assert unseen.flags and np.diff(unseen.interval)[0] > 3


def test_a_density_narrower_than_the_kernel_keeps_the_error_of_its_fit(rng):
    """No estimate of a Normal's height at its mean has a relative error under 1 / sqrt(2n)."""
    x, noise = rng.normal(size=(2, 2000))
    answer = fit("node x\nnode y <- x", x=x, y=3 * x + 0.1 * noise).query("density(y = 3 | x = 1)")
    assert_near(answer, stats.norm.pdf(0, scale=0.1), widest=1)
    assert np.diff(answer.interval)[0] / answer.value > 0.8 * 2 * 1.96 / 4000**0.5


def test_an_instrument_does_not_widen_a_shift_or_an_effect_on_the_treated(rng):
    """The bounds are twice the errors of the estimators that never read z."""
    x, z, own, noise = rng.normal(size=(4, 3000))
    model, dose = "node x, z\nnode t <- x, z\nnode y <- t, x", 0.3 * x + z + 0.2 * own
    shift = fit(model, x=x, z=z, t=dose, y=dose + x + noise).query("shift(t, y, 0.5)")
    assert_near(shift, 0.5, widest=2 * 3.92 * (np.expm1(0.25) / 3000) ** 0.5)
    on_treated = fit(model, x=x, z=z, t=dose > 0, y=(dose > 0) + x + noise).query("att(t, y)")
    assert_near(on_treated, 1, widest=2 * 3.92 * (4 / 3000) ** 0.5)


def test_an_assignment_that_a_threshold_implies_changes_nothing(rng):
    x = rng.normal(size=3000)
    fitted = fit("node x\nnode t = x < 0\nnode y <- t, x", x=x, y=rng.random(3000) < expit(x + 1.5 * (x < 0)))
    assigned, observed = (fitted.query(f"E({y} | x = -0.000001)") for y in ("y[t = 1]", "y"))
    assert assigned.value == pytest.approx(observed.value, abs=1e-9)
    assert_near(observed, expit(1.5), widest=0.2)


@pytest.mark.filterwarnings("ignore::dcgl.DcglWarning")
def test_visits_that_the_dead_lack_are_no_failure_of_overlap(rng):
    x, noise, t = trial(rng, 3000)
    dead = rng.random(3000) < 0.3 + 0.2 * t
    model = "node x, t\nnode dead <- t, x\nnode visit <- t, x, dead"
    fitted = fit(model, x=x, t=t, dead=dead, visit=np.where(dead, np.nan, t + x + noise))
    answer = fitted.query("E(visit | do(t = 1), dead = 0)")
    assert "poor-overlap" not in answer.flags
    assert_near(answer, 1, widest=0.4)


@pytest.mark.filterwarnings("ignore::dcgl.DcglWarning")
def test_confounding_by_ids_that_seldom_repeat_is_found(rng):
    person = rng.integers(5000, size=4000)
    hidden = rng.normal(size=5000)[person]
    t = rng.random(4000) < expit(hidden)
    answer = fit(ADJUSTED, x=person, t=t, y=t + 2 * hidden + rng.normal(size=4000)).query("ate(t, y)")
    assert (answer.verdict, answer.flags) == ("assumed", ("residual-bias",))


@pytest.mark.filterwarnings("ignore::dcgl.DcglWarning")
def test_a_few_who_are_never_treated_matter_in_a_long_table(rng):
    x, noise, t = trial(rng, 20_000)
    t &= x < stats.norm.ppf(0.96)
    assert "poor-overlap" in fit(ADJUSTED, x=x, t=t, y=x + t + noise).query("ate(t, y)").flags


@pytest.mark.filterwarnings("ignore::dcgl.DcglWarning")
def test_solved_evidence_is_debiased_or_flagged(rng):
    x, noise, t = trial(rng, 1000)
    fitted = fit(TRIAL, x=x, t=t, y=x + t + noise)
    plain, scaled, summed = (fitted.query(f"E(y | {given})") for given in ("x = 0.5", "2 * x = 1", "x + y = 1"))
    assert (scaled.value, scaled.flags) == (pytest.approx(plain.value, abs=np.diff(plain.interval)[0] / 80), ())
    assert summed.flags == ("model-based",)


def test_the_interval_of_a_count_s_median_reaches_the_next_count():
    """Just over half the rows are at most 3, so that the median may well be 4."""
    answer = fit("node t\nnode y <- t", t=[0, 1] * 1000, y=[2] * 400 + [3] * 602 + [4] * 598 + [7] * 400)
    low, high = answer.query("median(y | t = 1)").interval
    assert low <= 3 and high >= 4


@pytest.mark.filterwarnings("ignore::dcgl.DcglWarning")
def test_an_arm_with_no_events_leaves_its_spread_and_its_risk_ratio_open(rng):
    x, _, t = trial(rng, 400)
    fitted = fit(TRIAL, x=x, t=t, y=~t & (rng.random(400) < 0.3))
    assert fitted.query("sd(y | do(t = 1))").interval[1] > (1 / 400) ** 0.5
    assert fitted.query("risk_ratio(t, y)").interval[0] == 0


def test_exact_evidence_on_a_mediator_is_read_before_what_it_causes(rng):
    """Given do(t = 1), b is 1 with chance 0.45 if x is 0, and with 0.6 if it is 1."""
    x, t = rng.integers(2, size=(2, 2000))
    a = rng.random(2000) < 0.2 + 0.3 * x + 0.3 * t
    b = rng.random(2000) < 0.2 + 0.5 * a
    model = "node x, t\nnode a <- x, t\nnode b <- a\nnode y <- x, b"
    fitted = fit(model, x=x, t=t, a=a, b=b, y=x + 3 * b + rng.normal(size=2000))
    assert_near(fitted.query("E(y | do(t = 1), b = 1)"), 3 + 0.6 / 1.05, widest=0.4)


@pytest.mark.filterwarnings("ignore::dcgl.DcglWarning")
def test_the_chance_of_a_disease_given_an_exact_result_allows_for_the_kernel(rng):
    ill = rng.random(2000) < 0.5
    fitted = fit("node ill\nnode result <- ill", ill=ill, result=4 * ill + 0.7 * rng.normal(size=2000))
    for result in (1, 1.5):
        assert_near(fitted.query(f"P(ill = 1 | result = {result})"), expit((4 * result - 8) / 0.49), widest=0.5)


def test_rounding_does_not_turn_a_density_into_a_mass(rng):
    fitted = fit("node x\nnode v <- x", x=rng.normal(size=2000), v=rng.normal(size=2000).round(1))
    assert_near(fitted.query("density(v = 0.5)"), stats.norm.pdf(0.5), widest=0.2)


def test_an_estimated_level_in_an_assignment_keeps_its_uncertainty(rng):
    t = np.repeat([0, 1, 2], [248, 126, 126])
    low, high = (
        fit("node t\nnode y <- t", t=t, y=3 * t + rng.normal(size=500)).query("E(y | do(t = median(t)))").interval
    )
    assert low < 0.5 and high > 2.5


@pytest.fixture(scope="module")
def two_branches():
    """Under do(t = 1, s = 1), y is 1 with chance 0.7, and m independently with chance 0.9."""
    rng = np.random.default_rng(0)
    t, s, x = rng.integers(2, size=(3, 3000))
    m, y = rng.random((2, 3000)) < [0.4 + 0.4 * t + 0.2 * x, 0.2 + 0.3 * s + 0.2 * t]
    return fit("node t, s, x\nnode m <- t, x\nnode y <- t, s", t=t, s=s, x=x, m=m, y=y)


def test_an_outcome_keeps_its_error_when_the_evidence_is_corrected_after_it(two_branches):
    answer = two_branches.query("E(y | do(t = 1, s = 1), m + x > 0)")
    assert_near(answer, 0.7, widest=0.1)
    assert np.diff(answer.interval)[0] > 0.8 * 3.92 * (0.21 / 750) ** 0.5


def test_a_quantile_may_be_a_sum_that_no_one_stage_shows(two_branches):
    assert two_branches.query("median(y + m | do(t = 1, s = 1))").value == 2


@pytest.mark.filterwarnings("ignore::dcgl.DcglWarning")
def test_a_quantile_that_no_row_bears_on_is_left_to_the_model(rng):
    arm = rng.integers(3, size=600)
    fitted = fit("node a, b\nnode y <- a, b", a=arm == 1, b=arm == 2, y=arm + rng.normal(size=600))
    assert fitted.query("median(y | do(a = 1, b = 1))").verdict == "assumed"


def test_one_outlier_with_a_great_weight_does_not_decide_an_effect(rng):
    """The row has a propensity of 0.002. At its truncated weight it would add over 0.6 to an effect of 1."""
    x, noise = rng.normal(size=(2, 2000))
    x[0], noise[0] = -4, 15
    t = rng.random(2000) < expit(1.5 * x)
    t[0] = True
    answer = fit(ADJUSTED, x=x, t=t * 1, y=t + x + noise).query("ate(t, y)")
    assert answer.value == pytest.approx(1, abs=0.3)
    assert half_width(answer) > 1


def test_a_far_outlier_in_a_covariate_is_flagged_where_it_decides_the_answer(rng):
    """One customer is 2,000 times the usual size, so the least error in a slope moves the mean."""
    x, noise = rng.normal(size=(2, 600))
    x, t = np.exp(x / 2), rng.random(600) < 0.5
    x[0] = 2000
    fitted = fit(ADJUSTED, x=x, t=t * 1, y=x + t + noise)
    assert fitted.query("ate(t, y)").flags == ("extrapolation",)
    assert fitted.query("cate(t, y, x < 100)").flags == fitted.query("qte(t, y, 0.5)").flags == ()


def test_a_variance_that_one_fitted_value_decides_is_flagged_and_is_not_zero(rng):
    """The fit overshoots at one far row. In its own arm, that row's residual outweighs the variance."""
    x, t = np.exp(rng.normal(size=600) / 2), rng.random(600) < 0.5
    y = x + t + rng.normal(size=600) / 2
    x[0], t[0], y[0] = 200, True, 100
    fitted = fit(ADJUSTED, x=x, t=t * 1, y=y)
    treated, untreated = (fitted.query(f"sd(y | do(t = {arm}))") for arm in (1, 0))
    assert treated.value > 0 and treated.flags and untreated.flags
    rest, lognormal_variance = fitted.query("var(y | do(t = 1), x < 100)"), np.expm1(0.25) * np.exp(0.25)
    assert rest.flags == () and rest.value == pytest.approx(lognormal_variance + 0.25, abs=0.2)


def test_the_subgroups_of_a_trial_are_seldom_taken_to_lack_overlap(rng, monkeypatch):
    """An arm falls two standard errors short in 2.3% of them, and half of one in 31%. That widens the interval."""
    seen, traits = [], Support.traits
    monkeypatch.setattr(Support, "traits", lambda support: seen.append(traits(support)) or seen[-1])
    state, t, (x, noise) = rng.integers(50, size=4000), rng.integers(2, size=4000), rng.normal(size=(2, 4000))
    fitted = fit("node g, x, t\nnode y <- t, g, x", g=[f"s{number}" for number in state], x=x, t=t, y=t + x + noise)
    fitted.query("cate(t, y, g = s) for s in levels(g)")
    assert np.concatenate([own["partial"] for own in seen]).mean() < 0.1
