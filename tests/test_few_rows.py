"""Intervals for `param`s and linear fits that few rows or clusters decide, against the textbook's."""

import numpy as np
import pytest
from conftest import fit, half_width
from scipy import stats

import dcgl

USERS = np.array([9000, 2000, 30_000] * 2)
SITE, ARM = np.tile(np.arange(3), 2), np.repeat([0, 1], 3)
COUNTS = """param a, b, c, d
node site, t, users
node sales ~ Poisson(users * exp(a + b * t + c * (site = 1) + d * (site = 2)))"""
LINE = "param a, b\nnode t\nnode y ~ Normal(loc = a + b * t) with conditioner = linear"
REGRESSION = "node t\nnode y ~ Normal <- t with conditioner = linear"


def fitted_half_width(model, query="b", **columns):
    return half_width(fit(model, **columns).query(query))


def test_counts_that_fit_perfectly_are_still_as_unsure_as_poisson_counts():
    sales = USERS // 20
    error = np.sqrt(1 / sales[:3].sum() + 1 / sales[3:].sum())
    assert 1 < fitted_half_width(COUNTS, site=SITE, t=ARM, users=USERS, sales=sales) / (1.96 * error) < 1.5


def test_overdispersed_counts_get_about_the_quasi_poisson_interval():
    sales = USERS // 20 + np.array([90, 40, -130, -90, -40, 130])
    dispersion = ((sales - USERS / 20) ** 2 / (USERS / 20)).sum() / 2
    error = np.sqrt(dispersion * (1 / sales[:3].sum() + 1 / sales[3:].sum()))
    ratio = fitted_half_width(COUNTS, site=SITE, t=ARM, users=USERS, sales=sales) / (stats.t.ppf(0.975, 2) * error)
    assert 0.7 < ratio < 1.5


@pytest.mark.parametrize(("model", "query"), [(LINE, "b"), (REGRESSION, "ate(t, y)")])
@pytest.mark.filterwarnings("ignore:.*poor-overlap")
def test_one_treated_row_is_as_unsure_as_a_new_row(model, query):
    y = np.random.default_rng(0).normal(size=30)
    exact = stats.t.ppf(0.975, 28) * y[1:].std(ddof=1) * np.sqrt(1 + 1 / 29)
    assert fitted_half_width(model, query, t=(np.arange(30) == 0) * 1, y=y) == pytest.approx(exact, rel=0.2)


def test_the_mean_of_five_clusters_gets_the_t_interval_of_their_means():
    rng, town = np.random.default_rng(0), np.arange(100) % 5
    y = rng.normal(size=5)[town] + rng.normal(size=100)
    exact = stats.t.ppf(0.975, 4) * stats.sem(y.reshape(20, 5).mean(0))
    model = 'data "t.csv" cluster town\nparam b\nnode y ~ Normal(b, 1)'
    assert fitted_half_width(model, town=town, y=y) == pytest.approx(exact, rel=0.07)


def test_two_treated_rows_that_happen_to_agree_beside_a_latent():
    t, y = (np.arange(30) < 2) * 1, np.sqrt(2) * np.random.default_rng(0).normal(size=30)
    y[:2] = 0.9, 1.1
    model = "param a, b\nlatent u ~ Normal(0, 1)\nnode t\nnode y ~ Normal(a + b * t + u, 1)"
    exact = 1.96 * np.sqrt(2 * (1 / 2 + 1 / 28))
    assert fitted_half_width(model, "b assuming model", t=t, y=y) == pytest.approx(exact, rel=0.25)


def test_params_that_do_not_converge_are_an_error(monkeypatch):
    monkeypatch.setattr("dcgl.estimation.parameters.MAX_STEPS", 1)
    with pytest.raises(dcgl.DcglError, match="did not converge"):
        fitted_half_width(COUNTS, site=SITE, t=ARM, users=USERS, sales=USERS // 20)


def test_the_means_of_skewed_subgroups_are_held(rng):
    """Student's interval holds the mean of 100 such values 86% of the time. Here chance moves that by 1.5 points."""
    held = []
    for y in np.exp(1.5 * rng.normal(size=(12, 4000))):
        answer = fit("node g\nnode y ~ LogNormal", g=np.arange(4000) % 40, y=y).query("E(y | g = k) for k in 0..39")
        held += [low < np.exp(1.5**2 / 2) < high for low, high in (result.interval for result in answer.results)]
    assert np.mean(held) > 0.9


def test_the_deviations_of_skewed_subgroups_are_held(rng):
    """On the scale of the logarithm alone, the interval holds that of 200 such values 83% of the time, within 1."""
    held, truth = [], stats.lognorm(0.8).std()
    for y in np.exp(0.8 * rng.normal(size=(40, 4000))):
        answer = fit("node g\nnode y ~ LogNormal", g=np.arange(4000) % 20, y=y).query("sd(y | g = k) for k in 0..19")
        held += [low < truth < high for low, high in (result.interval for result in answer.results)]
    assert np.mean(held) > 0.925


def test_no_event_in_20_clusters_says_little_if_events_come_by_the_cluster():
    """Three of 20 untreated herds fall ill whole. Clopper and Pearson's interval for none of 20 ends at 0.17."""
    herd = np.arange(800) // 20
    fitted = fit('data "t.csv" cluster herd\nnode t\nnode y <- t', herd=herd, t=(herd >= 20) * 1, y=(herd < 3) * 1)
    assert 0.08 < fitted.query("P(y = 1 | do(t = 1))").interval[1] < 0.25


def test_no_event_among_a_few_heavy_rows_says_little_of_those_they_stand_for():
    """Ten of 150 frail patients are treated. A risk of 0.15, which is 0.0225 in all, often gives no event."""
    row = np.arange(1000)
    frail = row < 150
    t = np.where(frail, row < 10, row % 2)
    y = np.where(frail, (t == 0) & (row % 4 == 0), row % 200 < 2)
    answer = fit("node frail\nnode t <- frail\nnode y <- t, frail", frail=frail * 1, t=t, y=y * 1).query("E(y[t = 1])")
    assert answer.interval[1] > answer.value + 0.0225


def test_a_quantile_whose_interval_passes_every_row_is_left_to_the_model(rng):
    """The top hundredth lies among 20 treated rows that stand for 400, and so most likely beyond them all."""
    slow = np.arange(1000) < 400
    t = np.where(slow, np.arange(1000) % 20 == 0, np.arange(1000) % 20 > 0)
    y = rng.exponential(1 + 4 * slow)
    fitted = fit("node slow\nnode t <- slow\nnode y <- t, slow", slow=slow * 1, t=t * 1, y=y)
    with pytest.warns(dcgl.DcglWarning):
        assert "model-based" in fitted.query("quantile(y[t = 1], 0.97)").flags


def test_a_case_control_study_is_as_sure_as_woolf_says():
    counts = np.array([300, 200, 200, 400])
    t, y = np.repeat([1, 0, 1, 0], counts), np.repeat([1, 1, 0, 0], counts)
    fitted = fit('data "t.csv" survey w\nnode t\nnode y <- t', t=t, y=y, w=np.where(y, 1, 200))
    low, high = np.log(fitted.query("odds_ratio(t, y)").interval)
    assert (high - low) / 3.92 == pytest.approx(np.sqrt((1 / counts).sum()), rel=0.15)


def test_no_event_in_a_stratum_that_is_seldom_sampled_says_little_of_it():
    """Clopper and Pearson's interval for none of its 200 rows ends at 0.018."""
    row = np.arange(1000)
    answer = fit('data "t.csv" survey w\nnode y', y=(row < 200) * 1, w=np.where(row < 800, 1, 200)).query("E(y)")
    assert answer.interval[1] > answer.value + 0.009


def test_the_deviation_under_uneven_weights_is_held(rng):
    """Rows are sampled 16 times as often at one end. On the log scale alone the interval holds 89%, within 1."""
    held = []
    for x in rng.normal(size=(30, 30_000)):
        chance = 0.12 * np.exp(0.7 * x.clip(-2, 2))
        kept = rng.random(len(x)) < chance
        table = {"g": np.arange(kept.sum()) % 24, "y": x[kept], "w": 1 / chance[kept]}
        answer = fit('data "t.csv" survey w\nnode g\nnode y ~ Normal', **table).query("sd(y | g = k) for k in 0..23")
        held += [low < 1 < high for low, high in (result.interval for result in answer.results)]
    assert np.mean(held) > 0.925


@pytest.mark.parametrize("is_chance", [True, False])
def test_a_subgroup_without_huge_claims_allows_for_them_if_it_may_be_chance(rng, is_chance):
    """Claims of 100 come to 1 row in 100: to any row, or only to those with the least x."""
    x, row = np.sort(rng.normal(size=3000)), np.arange(3000)
    has_claim = (row % 100 == 0) & (x < 1.7) if is_chance else row < 30
    y = rng.normal(5, 1, 3000) + 100 * has_claim
    answer = fit("node x\nnode y <- x", x=x, y=y).query("E(y | x > 1.7)")
    assert answer.interval[1] > 6 if is_chance else half_width(answer) < 0.3


def test_one_heavy_row_is_no_sign_of_a_long_tail(rng):
    """It has a tenth of the weight, and a value of 2. Its greatest likely bootstrap weight moves the mean by 0.6."""
    y, w = np.r_[2, rng.normal(size=900)], np.r_[100, np.ones(900)]
    answer = fit('data "t.csv" survey w\nnode y', y=y, w=w).query("E(y)")
    assert answer.interval[1] - answer.value < 0.8


def test_outliers_that_the_evidence_rules_out_are_not_allowed_for(rng):
    x, y = rng.normal(size=600), np.floor(np.exp(1.2 * rng.normal(size=600)))
    among = y[(x > 0.5) & (y < 2)]
    answer = fit("node x\nnode y <- x", x=x, y=y).query("E(y | x > 0.5, y < 2)")
    assert half_width(answer) == pytest.approx(1.96 * stats.sem(among), rel=0.1)


@pytest.mark.parametrize(("events", "is_bounded"), [(215, False), (300, True)])
def test_the_number_needed_to_treat_has_no_limit_if_the_effect_may_be_zero(events, is_bounded):
    row = np.arange(1000)
    fitted = fit("node t\nnode y <- t", t=np.repeat([0, 1], 1000), y=np.r_[row < 200, row < events] * 1)
    assert np.isfinite(fitted.query("1 / ate(t, y)").interval).all() == is_bounded
