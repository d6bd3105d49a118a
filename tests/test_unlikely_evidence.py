"""Evidence and events that plain draws would never meet, against closed forms."""

import numpy as np
import pytest
from conftest import assert_near, fit
from scipy import integrate, stats

CHAIN = "node a ~ Normal(0, 1)\nnode b ~ Normal(a, 1)\nnode c ~ Normal(b, 1)\nnode d ~ Normal(c, 1)\n"
SHARP = "latent u\nnode v ~ Normal(0, 2)\nnode y ~ Normal(u + v, 0.0001)\nnode z ~ Normal(u, 1)\n"
LONG = "node x0 ~ Normal(0, 1)\n" + "".join(f"node x{i} ~ Normal(x{i - 1}, 1)\n" for i in range(1, 25))
COINS = "".join(f"node c{i} ~ Bernoulli(0.1)\n" for i in range(12)) + "node u ~ Normal(c0, 1)\n"
HEADS = " + ".join(f"c{i}" for i in range(12))


def tail_mean(cut):
    """That of a standard Normal above the cut."""
    return np.exp(stats.norm.logpdf(cut) - stats.norm.logsf(cut))


def ask(model, query):
    return fit(model).query(query)


def coins():
    """The chance that the first coin is heads, given that the heads and u add up to over 14."""
    heads = np.arange(12)
    odds = [stats.binom.pmf(heads, 11, 0.1) @ stats.norm.sf(14 - heads - 2 * first) for first in (0, 1)]
    return 0.1 * odds[1] / (0.9 * odds[0] + 0.1 * odds[1])


@pytest.mark.parametrize(
    ("model", "query", "expected"),
    [
        (CHAIN, "E(a | d = 24)", 6),
        (CHAIN, "var(b | d = -24)", 1),
        (CHAIN, "E(a | d > 20)", tail_mean(10) / 2),
        (CHAIN, "median(a | d = 16)", 4),
        (CHAIN, "E(a | a + d > 25)", 2 / 7**0.5 * tail_mean(25 / 7**0.5)),
        (CHAIN, "P(d > 20)", stats.norm.sf(10)),
        (CHAIN, "P(c + d > 30)", stats.norm.sf(30 / 13**0.5)),
        (CHAIN, "P(abs(d) > 14)", 2 * stats.norm.sf(7)),
        (CHAIN, "P(a < 0 | d = 24)", stats.norm.cdf(-6 / 0.75**0.5)),
        (CHAIN, "logdensity(d = 30)", stats.norm.logpdf(30, 0, 2)),
        (CHAIN, "E(d[b = 0] | d = 20)", 10),
        (SHARP, "E(z | y = 5)", 1),
        (SHARP, "density(y = 5)", stats.norm.pdf(5, 0, 5**0.5)),
        (LONG, "E(x9 | x24 = 40)", 16),
    ],
)
def test_closed_forms(model, query, expected):
    answer = ask(model, f"{query} with draws = 65536")
    assert answer.results[0].flags == ()
    assert answer.value == pytest.approx(expected, rel=0.02, abs=0)
    assert abs(answer.value - expected) <= 6 * answer.results[0].mc_error + 1e-4 * abs(expected)


def test_importance_sampling_works_beside_branches_that_are_summed():
    """The draws are not fixed, since each of the 4,096 branches takes an equal part and a dozen carry the weight."""
    answer = ask(COINS, f"P(c0 = 1 | {HEADS} + u > 14)")
    assert answer.results[0].flags == ()
    assert answer.value == pytest.approx(coins(), abs=0.001)


def test_both_modes_keep_their_weight():
    model = "node x ~ Normal(0.2, 1)\nnode y ~ Normal(x^2, 0.01)\n"

    def mass(centre):
        return integrate.quad(
            lambda x: stats.norm.pdf(x, 0.2) * stats.norm.pdf(9, x**2, 0.01), centre - 0.02, centre + 0.02
        )[0]

    assert ask(model, "P(x > 0 | y = 9)").value == pytest.approx(mass(3) / (mass(3) + mass(-3)), abs=0.002)


def test_a_sweep_gets_importance_sampling_at_the_points_that_need_it():
    answer = ask(CHAIN, "E(a | d = v) for v in [0, 30, 2, -20] with draws = 32768")
    assert [result.value for result in answer.results] == pytest.approx([0, 7.5, 0.5, -5], abs=0.02)
    assert not any(result.flags for result in answer.results)


def test_draws_follow_the_posterior():
    answer = ask(CHAIN, "sample(a, c | d = 24) with draws = 2000")
    frame = answer.to_frame()
    assert answer.results[0].flags == ()
    assert stats.kstest(frame["a"], stats.norm(6, 0.75**0.5).cdf).pvalue > 0.001
    assert stats.kstest(frame["c"], stats.norm(18, 0.75**0.5).cdf).pvalue > 0.001


def test_an_event_that_cannot_happen_stays_at_zero():
    assert ask(CHAIN, "P(a^2 + d^2 < -1) with draws = 4096").value == 0


def test_sharp_evidence_on_learned_nodes():
    t, *noise = np.random.default_rng(0).normal(size=(3, 1000))
    m = np.sign(t) + noise[0]
    model = "set conditioner = linear\nnode t\nnode m ~ Normal <- t\nnode y ~ Normal <- m"
    answer = fit(model, t=1.0 * (t > 0), m=m, y=2 * m + 0.002 * noise[1]).query("E(m | y = 3)")
    assert answer.results[0].flags == ()
    assert_near(answer, 1.5, widest=0.001)
