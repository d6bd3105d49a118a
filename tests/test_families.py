"""The families in models: written out, partly written, learned and chosen."""

import re

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, assert_covers, fit, node_of
from scipy import stats
from scipy.special import expit

import dcgl
from dcgl import families, units
from dcgl.estimation.families.selection import FamilySelection

LINEAR = "set conditioner = linear\n"


@pytest.mark.parametrize(
    ("family", "reference"),
    [
        ("Laplace(1, 2)", stats.laplace(1, 2)),
        ("StudentT(3, 1, 2)", stats.t(3, 1, 2)),
        ("AsymmetricLaplace(1, 2, 0.5)", stats.laplace_asymmetric(0.5, 1, 2)),
        ("Gamma(2, 4)", stats.gamma(2, scale=0.25)),
        ("Beta(2, 3)", stats.beta(2, 3)),
        ("Uniform(-1, x)", stats.uniform(-1, 3)),
        ("NegativeBinomial(6, 0.5)", stats.nbinom(2, 0.25)),
        ("Truncated(Normal(0, 1), -1, x)", stats.truncnorm(-1, 2)),
        ("Truncated(Exponential(1), high = 3)", stats.truncexpon(3)),
        ("Mixture(Point(0), Point(x - 1), weights = [0.7, 0.3])", stats.bernoulli(0.3)),
    ],
)
def test_a_written_family_needs_no_data(family, reference):
    fitted = fit(f"node x ~ Point(2)\nnode y ~ {family}")
    assert fitted.query("E(y)").value == pytest.approx(reference.mean())
    assert fitted.query("P(y <= 0.5)").value == pytest.approx(reference.cdf(0.5))
    assert fitted.query("P(0.2 < y <= 1)").value == pytest.approx(reference.cdf(1) - reference.cdf(0.2), abs=1e-3)


def test_a_mixture_keeps_its_rank_in_the_whole():
    model = "node t ~ Bernoulli(0.5)\nnode y ~ Mixture(Normal(-3, 1), Normal(3 + 2 * t, 1), weights = [0.5, 0.5])"
    fitted = fit(model)
    assert fitted.query("E(y[t = 1] | t = 0, y = 3)").value == pytest.approx(5, abs=1e-6)
    assert fitted.query("E(y | do(y ~ Mixture(Point(0), Gamma(2, 1), weights = [0.5, 0.5])))").value == pytest.approx(1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("node y ~ Mixture(Normal)", "two or more families"),
        ("node y ~ Mixture(Normal, Normal, weights = [1])", "1 weights for 2 families"),
        ("node y ~ Mixture(Normal, Categorical)", "a family of numbers"),
        ("node y ~ Mixture(Point, Normal)", "needs its value"),
        ("node y ~ Mixture(Normal, Empirical)", "write Flow"),
        ("node y ~ Truncated(Normal, 1, 0)", "above low"),
        ("node y ~ Truncated(Gamma, -2, -1)", "no values between"),
        ("node y ~ Compound(Normal(0, 1))", "a parameter left"),
        ("node y ~ Flow(bins = 1)", "from 2 to 64"),
        ("node x\nnode y ~ Flow(low = x)", "fixed number"),
        ("node (a, b) ~ Normal(0, 1)", "all learned"),
        ("def M(f) = Mixture(f, f, f, f)\nnode y ~ M(M(M(Normal)))", "at most 32"),
        ("node y ~ Normal(0, 1)\nquery q = E(y | do(y ~ Truncated(Normal, 0)))", "must be written out"),
    ],
)
def test_a_mistake_in_a_family(text, words):
    with pytest.raises(dcgl.DcglError) as caught:
        dcgl.parse(text)
    assert any(words in f"{each.message} {each.hint}" for each in caught.value.diagnostics)


def test_a_formula_that_leaves_its_range_inside_a_mixture():
    model = "node x ~ Normal(0, 1)\nnode y ~ Mixture(Normal(0, 1), Uniform(0, x), weights = [0.5, 0.5])"
    with pytest.raises(dcgl.DcglError, match="low of part 2 of y must be below high"):
        fit(model).query("E(y)")


@pytest.mark.parametrize("family", ["Beta", "Flow(0, 1)", "Truncated(Normal, 0, 1)"])
def test_a_value_on_a_bound_is_data_and_one_beyond_is_an_error(family, rng):
    t, y = np.arange(200) % 2, np.r_[0, 1, rng.beta(3, 3, 198)]
    model = f"{LINEAR}node t\nnode y ~ {family} <- t"
    fitted = fit(model, t=t, y=y)
    assert node_of(fitted, "y").heldout_loglik > 0
    assert fitted.query("E(y)").value == pytest.approx(y.mean(), abs=0.005)
    assert 0 <= fitted.query("P(t = 1 | y = 0)").value <= 1
    with pytest.raises(dcgl.DcglError, match="between 0 and 1") as caught:
        fit(model, t=t, y=np.r_[y[:-1], 1.5])
    assert caught.value.diagnostics[0].cell.column == "y"


TRUTHS = {
    "Laplace": lambda x: stats.laplace(x),
    "StudentT": lambda x: stats.t(3, x),
    "StudentT(df = 3)": lambda x: stats.t(3, x),
    "AsymmetricLaplace": lambda x: stats.laplace_asymmetric(0.5, x),
    "Gamma": lambda x: stats.gamma(2, scale=np.exp(x / 2)),
    "Gamma(rate = 2)": lambda x: stats.gamma(np.exp(1 + x / 2), scale=0.5),
    "Beta": lambda x: stats.beta(5 * expit(x), 5 * expit(-x)),
    "Uniform(low = 0)": lambda x: stats.uniform(0, 2 + 0 * x),
    "NegativeBinomial": lambda x: stats.nbinom(2, expit(-x / 2 - 0.3)),
    "Truncated(Normal, low = 0, high = 3)": lambda x: stats.truncnorm(-x, 3 - x, x),
}


@pytest.mark.parametrize("family", TRUTHS)
def test_a_learned_family_comes_near_the_truth(family, rng):
    truth = TRUTHS[family](x := rng.normal(size=1500))
    y = truth.rvs(random_state=rng)
    fitted = fit(f"{LINEAR}node x\nnode y ~ {family} <- x", x=x, y=y)
    best = (truth.logpmf if family == "NegativeBinomial" else truth.logpdf)(y).mean()
    assert node_of(fitted, "y").heldout_loglik == pytest.approx(best, abs=0.05 if "Uniform" in family else 0.015)
    there = TRUTHS[family](1)
    assert_covers(fitted.query(f"P(y > {there.ppf(0.7)} | x = 1)"), there.sf(there.ppf(0.7)), widest=0.12)


@pytest.mark.parametrize("family", ["StudentT", "AsymmetricLaplace", "Gamma", "Beta", "NegativeBinomial"])
def test_a_simple_family_is_chosen_unasked(family, rng):
    x = rng.normal(size=1500)
    assert (
        node_of(fit(f"{LINEAR}node x\nnode y <- x", x=x, y=TRUTHS[family](x).rvs(random_state=rng)), "y").family
        == family
    )


@pytest.mark.parametrize("family", ["StudentT", "Laplace", "Flow", "Mixture(Normal, Normal)"])
def test_a_mean_is_right_under_a_family_that_follows_the_bulk(family, rng):
    t = rng.integers(2, size=600)
    y = rng.lognormal(0, 0.5 + t)
    fitted = fit(f"{LINEAR}node t\nnode y ~ {family} <- t", t=t, y=y)
    assert fitted.query("ate(t, y)").value == pytest.approx(y[t == 1].mean() - y[t == 0].mean(), rel=1e-3)


def test_a_mediator_under_the_wrong_mixture_keeps_its_mean(rng):
    t = rng.integers(2, size=2000)
    m = rng.lognormal(0, 0.5 + 0.7 * t)
    model = f"{LINEAR}node t\nnode m ~ Mixture(Normal, Laplace) <- t\nnode y ~ Normal(m, 1)"
    answer = fit(model, t=t, m=m).query("ate(t, y) with draws = 4096")
    assert answer.value == pytest.approx(m[t == 1].mean() - m[t == 0].mean(), abs=0.03)


def test_modes_whose_weights_follow_the_parents(rng):
    x = rng.normal(size=1500)
    y = np.where(rng.random(1500) < expit(2 * x), 2, -2) + 0.5 * rng.normal(size=1500)
    fitted = fit("node x\nnode y <- x", x=x, y=y)
    assert node_of(fitted, "y").family == "Mixture(Normal, Normal)"
    assert_covers(fitted.query("P(y > 0 | do(x = 0.5))"), expit(1), widest=0.12)
    assert fitted.query("P(y < 0.5) - P(y < -0.5)").value < 0.01


def test_a_capped_value_and_a_zero_both_keep_their_mass(rng):
    t = rng.integers(2, size=1000)
    y = (rng.normal(1, 1, 1000) + t).clip(0, 2)
    fitted = fit("node t\nnode y <- t", t=t, y=y)
    for value in (0, 2):
        assert_covers(fitted.query(f"P(y = {value})"), np.mean(y == value), widest=0.08)
    assert fitted.query("P(0 <= y <= 2)").value == pytest.approx(1)
    same_rank = np.quantile(y[t == 1], np.mean(y[t == 0] <= 0.5))
    assert_covers(fitted.query("E(y[t = 1] | t = 0, y = 0.5)"), same_rank, widest=0.7)
    dcgl.parse(f"node t\nnode y ~ {node_of(fitted, 'y').family} <- t")


def test_declared_points_with_learned_weights(rng):
    y = np.r_[np.zeros(100), np.ones(200), rng.exponential(size=100)]
    fitted = fit("node y ~ Mixture(Point(0), Exponential, Point(1))", y=y)
    assert fitted.query("P(y = v) for v in [0, 1]").value == pytest.approx([0.25, 0.5], abs=0.01)
    assert fit("node y ~ Mixture(Point(0), Point(1))", y=y[:300]).query("E(y)").value == pytest.approx(2 / 3, abs=0.01)


def test_zero_inflated_counts(rng):
    t = rng.integers(2, size=2000)
    y = rng.poisson(2 + t) * (rng.random(2000) < 0.7)
    fitted = fit(f"{LINEAR}node t\nnode y ~ Mixture(Point(0), Poisson) <- t", t=t, y=y)
    assert_covers(fitted.query("P(y = 0 | do(t = 1))"), 0.3 + 0.7 * np.exp(-3), widest=0.07)
    assert_covers(fitted.query("P(y = 3 | do(t = 1))"), 0.7 * stats.poisson(3).pmf(3), widest=0.03)


def test_a_compound_follows_a_shape_that_its_family_lacks(rng):
    y = np.r_[rng.normal(-2, 0.6, 300), rng.normal(2, 0.6, 300)]
    density = fit("node y ~ Compound(Normal)", y=y).query("density(y = v) for v in [-2, 0]").value
    assert density == pytest.approx([stats.norm(0, 0.6).pdf(0) / 2, 0], abs=0.06)


def test_parameters_of_kinked_bounded_and_mixed_families(rng):
    x = rng.normal(size=600)
    columns = {"x": x, "a": rng.laplace(2 * x), "b": rng.uniform(0, 40, 600), "c": 3 * x + rng.standard_t(3, 600)}
    model = "param slope, top, other\nnode x\nnode a ~ Laplace(slope * x, 1)\nnode b ~ Uniform(0, top)\n"
    fitted = fit(f"{LINEAR}{model}node c ~ StudentT(loc = other * x)", **columns)
    assert_covers(fitted.query("slope"), 2, widest=0.25)
    assert_covers(fitted.query("other"), 3, widest=0.3)
    assert columns["b"].max() < fitted.query("top").value < 40.5


def test_a_joint_unit_keeps_its_noise_and_has_no_arrow(rng):
    x, shared, own, last = rng.normal(size=(4, 800))
    columns = {"x": x, "b": x + shared, "a": -x + shared + 0.5 * own}
    model = f"{LINEAR}node x\nnode (b, a) ~ Normal <- x\nnode y <- a, b"
    fitted = fit(model, **columns, y=columns["a"] + 2 * columns["b"] + last)
    assert_covers(fitted.query("E(a | x = 0, b = 1)"), 1, widest=0.15)
    assert fitted.query("ate(b, a)").value == pytest.approx(0, abs=1e-9)
    assert_covers(fitted.query("ate(b, y)"), 2, widest=0.3)
    moved = fitted.query("E(a[x = 1] | x = 0, b = 1, a = 2)")
    assert_covers(moved, 1, widest=0.3)
    assert (moved.verdict, "kept noise: a keeps its rank across worlds" in moved.assumptions) == ("assumed", True)


def test_a_joint_unit_with_a_confounder_cannot_keep_its_noise():
    model = "node x\nnode (a, b) <- x\nnode c\nconfounder b <-> c\nquery q = E(b[x = 1] | x = 0, b = 1)"
    assert dcgl.parse(model).check()["q"].verdict == "refused"


def test_new_families_under_a_latent(rng):
    u = rng.normal(size=500)
    columns = {"a": u + 0.5 * rng.normal(size=500), "b": rng.negative_binomial(4, 4 / (4 + np.exp(1 + 0.7 * u)))}
    fitted = fit(f"{LINEAR}latent u\nnode a ~ Normal(u, 0.5)\nnode b ~ NegativeBinomial <- u", **columns)
    assert_covers(fitted.query("E(b | do(u = 1)) assuming model"), np.exp(1.7), widest=1.5)


def test_the_unit_in_the_manual(rng, monkeypatch):
    for table in (families.FAMILIES, units.UNITS):
        monkeypatch.setitem(table, "Logistic", None)
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/families.md").read_text("utf-8"), re.S)
    exec(code, {})
    assert fit("node y ~ Logistic(1, 2)").query("P(y < 3)").value == pytest.approx(expit(1))
    x = rng.normal(size=1000)
    fitted = fit(f"{LINEAR}node x\nnode y ~ Logistic <- x", x=x, y=rng.logistic(5000 + 100 * x, 50))
    assert_covers(fitted.query("P(y < 5150 | x = 1)"), expit(1), widest=0.1)
    with pytest.raises(ValueError, match="a family already"):
        units.register("real", loc="real", scale="positive")(units.UNITS["Normal"])


def test_a_saved_flow_gives_the_same_answer(rng, tmp_path):
    model = dcgl.parse("node t\nnode y ~ Flow <- t")
    table = pd.DataFrame({"t": np.arange(200) % 2, "y": rng.exponential(size=200)})
    (fitted := model.fit(table)).save(tmp_path / "fit")
    question = "P(y < 1 | do(t = 1))"
    assert model.load_fit(tmp_path / "fit", table).query(question).interval == fitted.query(question).interval


def test_noise_in_proportion_to_a_mean_that_falls_twentyfold_is_found_in_few_rows(rng):
    """Least squares follows the large means, and misses the small ones by several times their noise."""
    for _ in range(3):
        x, t = rng.normal(size=250), rng.choice([0, 0.1, 0.3, 1, 3, 10, 30, 100], 250)
        y = (5 + 95 / (1 + (t / 2) ** 1.3)) * np.exp(0.1 * x + 0.12 * rng.normal(size=250))
        assert node_of(fit("node x, t\nnode y <- x, t", x=x, t=t, y=y), "y").family in ("LogNormal", "Gamma")


def test_a_power_law_is_a_line_under_a_log_link_and_stops_near_the_greatest_value(rng):
    """With noise of 5%, a line in the logarithm has a standard error of about 2% at half the least value of x."""
    x = np.exp(0.4 * rng.normal(size=2000))
    y = x**2 * rng.gamma(400, 1 / 400, 2000)
    fitted = fit("node x\nnode y ~ Gamma <- x", x=x, y=y)
    assert fitted.query("E(y | do(x = 0.12))").value == pytest.approx(0.12**2, rel=0.08)
    assert fitted.query("E(y | do(x = 1000))").value < 1.66 * y.max()


def test_values_with_a_gap_get_a_flow_although_the_ranks_show_nothing_more_to_gain(rng, monkeypatch):
    is_poor = FamilySelection._is_poor
    monkeypatch.setattr(FamilySelection, "_is_poor", lambda own, fit, nats: nats < 50 and is_poor(own, fit, nats))
    x = rng.normal(size=1500)
    wind = 3 + 0.3 * x + rng.gamma(2, 0.6, 1500)
    assert node_of(fit("node x\nnode y <- x", x=x, y=wind + (wind > 4)), "y").family == "Flow"
