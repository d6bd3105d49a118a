"""Models with nothing to learn, against closed forms."""

from functools import cache
from math import exp, log, sqrt

import numpy as np
import pytest
from scipy import integrate, stats

import dcgl

norm = stats.norm

LINEAR = """
node z ~ Normal(0, 1)
node t ~ Bernoulli(sigmoid(z))
node x ~ Normal(z, 1)
node m ~ Normal(2 * x, 1)
node y ~ Normal(3 * m + x + z, 1)
"""
TREATED = """
node t ~ Bernoulli(0.5)
node m ~ Normal(2 * t, 1)
node y ~ Normal(3 * m, 1)
node w ~ Normal(t, 1 + t)
node k ~ Poisson(3 + 3 * t)
node e ~ Exponential(1 + t)
node l ~ LogNormal(t, 0.5)
node b ~ Bernoulli(0.2 + 0.5 * t)
"""
SPRINKLER = """
node c ~ Bernoulli(0.5)
node s ~ Bernoulli(0.6 - 0.4 * c)
node r ~ Bernoulli(0.1 + 0.6 * c)
node w ~ Bernoulli(0.1 + 0.3 * s + 0.5 * r)
node either = s or r
"""
NAMES = """
node t ~ Bernoulli(0.5)
node c ~ Categorical(["a", "b"], [0.2 + 0.4 * t, 0.8 - 0.4 * t])
node g ~ Categorical(["a", "b", "c"], if t = 1 then [0.1, 0.3, 0.6] else [0.5, 0.3, 0.2])
"""
INTERACTION = """
node u ~ Normal(0, 1)
node x ~ Normal(u, 0.5)
node y ~ Normal(x * u, 1)
"""
EQUATIONS = """
latent u, e1, e2
node x = u + 0.5 * e1
node y = x * u + e2
node big = exp(2 * u)
"""
PRICES = """
node price ~ LogNormal(0, 0.2)
node units ~ Poisson(100 * exp(-price / 2))
"""
SEQUENCE = """
node a1 ~ Bernoulli(0.5)
node lab ~ Normal(a1, 1)
node a2 ~ Bernoulli(0.5)
node y ~ Normal(a1 + 2 * a2 + lab, 1)
"""

CASES = [
    # Observation. In LINEAR, y = 8 z + 7 e_x + 3 e_m + e_y.
    (LINEAR, "E(y)", 0),
    (LINEAR, "var(y)", 123),
    (LINEAR, "sd(y | x = 1)", sqrt(10.5)),
    (LINEAR, "E(y | x = 1)", 7.5),
    (LINEAR, "E(z | y = 5)", 5 * 8 / 123),
    (LINEAR, "E(z | m = 2, y = 5)", np.array([2, 8]) @ np.linalg.solve([[9, 33], [33, 123]], [2, 5])),
    (LINEAR, "P(y > 10)", norm.sf(10 / sqrt(123))),
    (LINEAR, "P(0 < x <= 1)", norm.cdf(1 / sqrt(2)) - 0.5),
    (LINEAR, "P(x > 0, z > 0)", 3 / 8),
    (LINEAR, "E(z | z > 6)", norm.pdf(6) / norm.sf(6)),
    (LINEAR, "E(z | x + z > 1)", 2 / sqrt(5) * norm.pdf(1 / sqrt(5)) / norm.sf(1 / sqrt(5))),
    (LINEAR, "E(z | t = 1)", 2 * norm.expect(lambda z: z / (1 + np.exp(-np.clip(z, -50, 50))))),
    (LINEAR, "quantile(y, 0.9)", norm.ppf(0.9) * sqrt(123)),
    (LINEAR, "median(y | x = 1)", 7.5),
    (LINEAR, "density(x = 1)", norm.pdf(1, 0, sqrt(2))),
    (LINEAR, "density(x = 1, z = 0.5)", norm.pdf(0.5) ** 2),
    (LINEAR, "density(z = 0.2 | x = 1)", norm.pdf(0.2, 0.5, sqrt(0.5))),
    (LINEAR, "logdensity(m = 1 | x = 1)", norm.logpdf(1, 2)),
    (LINEAR, "E((y - E(y | x = 1))^2 | x = 1)", 10.5),
    # Intervention.
    (LINEAR, "E(y | do(x = 1))", 7),
    (LINEAR, "var(y | do(x = 1))", 11),
    (LINEAR, "density(y = 6 | do(x = 1))", norm.pdf(6, 7, sqrt(11))),
    (LINEAR, "quantile(y, 0.25 | do(x = 1))", norm.ppf(0.25, 7, sqrt(11))),
    (LINEAR, "E(y | do(x = 1), m = 3)", 10),
    (LINEAR, "shift(x, y, by = 2)", 14),
    (LINEAR, "var(y | do(x = z))", 74),
    (LINEAR, "var(y | do(x ~ Normal(0, 2)))", 49 * 4 + 11),
    (LINEAR, "var(y[x ~ Normal(0, 2)] - y[x ~ Normal(0, 2)])", 0),
    (LINEAR, "cde(x, m, y, at = 5)", 1),
    (LINEAR, "qte(x, y, 0.8)", 7),
    (SEQUENCE, "E(y | do(a1 = 1, a2 = lab > 0))", 2 + 2 * norm.cdf(1)),
    (SEQUENCE, "E(y | do(a1 ~ Bernoulli(0.3)))", 0.6 + 1),
    (PRICES, "argmax(E(price * units | do(price = p)) for p in linspace(0.5, 4, 36))", 2),
    (PRICES, "max(E(price * units | do(price = p)) for p in 1..3)", 200 / exp(1)),
    (PRICES, "sum(P(units = n | do(price = 8)) for n in 0..2)", stats.poisson.cdf(2, 100 * exp(-4))),
    (PRICES, "max(p for p in grid(price, 5))", exp(0.2 * norm.ppf(0.99))),
    (PRICES, "E(log(price[price = 1.1 * price] / price))", log(1.1)),
    # Before and after.
    (TREATED, "E(y | do(t = 1), m > 0)", 3 * (2 + norm.pdf(2) / norm.cdf(2))),
    (TREATED, "E(y[t = 1] | t = 0, m > 0)", 3 * (2 + 2 * norm.pdf(0))),
    (SPRINKLER, "P(w = 1 | do(s = 1), r = 1)", 0.9),
    (SPRINKLER, "P(w = 1 | do(c = 1, s = 1))", 0.75),
    (SPRINKLER, "P(c = 1 | either = 0)", 0.24 / (0.24 + 0.36)),
    # Counterfactuals.
    (LINEAR, "E(y[x = 0] | x = 1, y = 3.2)", 3.2 - 7),
    (LINEAR, "E(y[x = 0] | y = 5)", 5 * (8 + 9 + 1) / 123),
    (LINEAR, "E(y[x = x[] + 1] | y = 5)", 12),
    (INTERACTION, "E(y[x = 3] | x = 1, y = 0)", 4 / 3),
    (EQUATIONS, "E(y[x = 3] | x = 1, y = 0)", 4 / 3),
    (EQUATIONS, "density(big = 2)", stats.lognorm(2).pdf(2)),
    (EQUATIONS, "density(x = 1)", norm.pdf(1, 0, sqrt(1.25))),
    # Given t = 0, l * (1 + b) = 2 is l = 2 with b = 0, or l = 1, at half the density, with b = 1.
    (TREATED, "P(b = 1 | t = 0, l * (1 + b) = 2)", 1 / (1 + 8 * stats.lognorm(0.5).pdf(2) / stats.lognorm(0.5).pdf(1))),
    (TREATED, "nde(t, m, y)", 0),
    (TREATED, "nie(t, m, y)", 6),
    (TREATED, "E(w[t = 1] | t = 0, w = 1.5)", 4),
    (TREATED, "E(e[t = 1] | t = 0, e = 3)", 1.5),
    (TREATED, "E(l[t = 1] | t = 0, l = 2)", 2 * exp(1)),
    (TREATED, "P(w[t = 1] > w[t = 0])", norm.cdf(1)),
    (TREATED, "P(w[t = v] > w | t = 1, w = 0.3) for v in [1]", [0]),
    (TREATED, "E(k[t = 1] | t = 0)", 6),
    (TREATED, "sum(E(k[t = 1] | t = 0, k = n) * P(k = n | t = 0) for n in 0..20)", 6),
    (
        TREATED,
        "E(k[t = 1] | t = 0, k = 2)",
        integrate.quad(stats.poisson(6).ppf, *stats.poisson(3).cdf([1, 2]), limit=200)[0] / stats.poisson(3).pmf(2),
    ),
    (TREATED, "quantile(k, 0.5 | t = 1)", 6),
    (TREATED, "pns(t, b)", 0.5),
    (TREATED, "pn(t, b)", 0.5 / 0.7),
    (TREATED, "ps(t, b)", 0.5 / 0.8),
    (TREATED, "risk_ratio(t, b)", 3.5),
    (TREATED, "odds_ratio(t, b)", (0.7 / 0.3) / (0.2 / 0.8)),
    (NAMES, 'P(c[t = 1] = "a" | t = 0, c = "b")', 0.5),
    (NAMES, 'P(c[t = 1] = "a" | t = 0, c = "a")', 1),
    # Gumbel draws keep level i with probability 1 / sum_k max(p_k / p_i, q_k / q_i).
    (NAMES, 'P(g[t = 1] = "b" | t = 0, g = "b")', 1 / (0.5 / 0.3 + 1 + 0.6 / 0.3) / 0.3),
    (NAMES, 'P(g[t = 0] = "a", g[t = 1] = "a")', 1 / (1 + 3 + 6)),
    (NAMES, 'P(g in ["a", "c"] | do(t = 1))', 0.7),
]


@cache
def fitted(model):
    return dcgl.parse(model).fit()


@pytest.mark.parametrize(("model", "query", "expected"), CASES, ids=[case[1] for case in CASES])
def test_matches_its_closed_form(model, query, expected):
    answer = fitted(model).query(query)
    assert answer.value == pytest.approx(expected, rel=2e-3, abs=2e-3)
    assert answer.verdict in ("specified", "assumed")
    assert all(result.interval is None and not result.flags for result in answer.results)


def test_the_monte_carlo_error_is_the_size_of_the_actual_error():
    answers = [fitted(LINEAR).query(f"E(z | x + z > 1) with seed = {seed}, draws = 2000") for seed in range(30)]
    truth = 2 / sqrt(5) * norm.pdf(1 / sqrt(5)) / norm.sf(1 / sqrt(5))
    actual = np.sqrt(np.mean([(answer.value - truth) ** 2 for answer in answers]))
    assert 0.5 < np.mean([answer.mc_error for answer in answers]) / actual < 2


def test_a_rare_event_is_not_taken_for_an_impossible_one():
    assert fitted(LINEAR).query("P(x + z > 8.5)").value == pytest.approx(norm.sf(8.5 / sqrt(5)), rel=0.25)


@pytest.mark.parametrize(
    ("model", "query", "method"),
    [
        (SPRINKLER, "P(c = 1 | w = 1)", "enumeration"),
        (LINEAR, "var(y)", "sampling"),
        (LINEAR, "E(z | y = 5)", "likelihood weighting"),
        (LINEAR, "E(y[x = 0] | y = 5)", "abduction"),
    ],
)
def test_an_answer_names_its_method_and_only_enumeration_is_exact(model, query, method):
    answer = fitted(model).query(query)
    assert answer.method == method
    assert (answer.mc_error == 0) == (method == "enumeration")


@pytest.mark.parametrize(
    ("model", "query", "reference"),
    [
        (LINEAR, "sample(y)", norm(0, sqrt(123))),
        (LINEAR, "sample(y | do(x = 1))", norm(7, sqrt(11))),
        (LINEAR, "sample(z | x = 1)", norm(0.5, sqrt(0.5))),
        (LINEAR, "sample(z | z > 3)", stats.truncnorm(3, np.inf)),
        (INTERACTION, "sample(y[x = 3] | x = 1, y = 0)", norm(4 / 3, 2 / sqrt(6))),
    ],
)
def test_samples_follow_their_distribution(model, query, reference):
    (draws,) = fitted(model).query(f"{query} with draws = 2000").samples.values()
    assert len(draws) == 2000
    assert stats.kstest(draws, reference.cdf).pvalue > 0.001


def test_the_columns_of_a_sample_are_drawn_together():
    table = fitted(TREATED).query("sample(y[t = 1], y[t = 0], k) with draws = 50").to_frame()
    assert list(table) == ["y[t = 1]", "y[t = 0]", "k"]
    assert (table["y[t = 1]"] - table["y[t = 0]"]).to_numpy() == pytest.approx(6)


@pytest.mark.parametrize(
    ("model", "query", "code", "words"),
    [
        (SPRINKLER, "P(c = 1 | either = 1, s = 0, r = 0)", "impossible-evidence", "either = 1, s = 0, r = 0"),
        (SPRINKLER, "sample(c | either = 1, s = 0, r = 0)", "impossible-evidence", "either = 1"),
        (LINEAR, "E(y | t = 1, t = 0)", "impossible-evidence", "t = 1, t = 0` cannot happen"),
        (TREATED, "E(t | k = 2.5)", "impossible-evidence", "k = 2.5"),
        (TREATED, "E(m | t = 1, e = -1)", "impossible-evidence", "e = -1"),
        (TREATED, "E(t | k = n) for n in [1, -1]", "impossible-evidence", "n = -1"),
        (LINEAR, "E(z | x > 1, x < 0)", "impossible-evidence", "x > 1, x < 0"),
        (LINEAR, "E(z | x^2 = 1)", "exact-evidence", "x ^ 2 = 1"),
        ("node x ~ Normal(0, 1)\nnode b ~ Bernoulli(0.5 + x)", "E(b)", "parameter", "between 0 and 1"),
    ],
)
def test_a_query_with_no_answer_is_an_error(model, query, code, words):
    with pytest.raises(dcgl.DcglError) as caught:
        fitted(model).query(query)
    (diagnostic,) = caught.value.diagnostics
    assert diagnostic.code == code
    assert words in diagnostic.message


def test_a_value_that_is_not_finite_is_not_given():
    answer = fitted(LINEAR).query("E(log(x))")
    assert answer.value is None
    assert [diagnostic.code for diagnostic in answer.diagnostics] == ["not-finite"]
