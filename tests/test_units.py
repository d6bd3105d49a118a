"""One suite of laws over every unit, against SciPy."""

import numpy as np
import pytest
import torch
from scipy import stats

from dcgl.units import UNITS
from dcgl.units.categorical import gumbel
from dcgl.units.empirical import Empirical, centred
from dcgl.units.rounded import Rounded
from dcgl.units.spiked import Spiked


def tensor(values):
    return torch.as_tensor(np.asarray(values, dtype=float))


def unit(family, **parameters):
    return UNITS[family](**{name: tensor(value) for name, value in parameters.items()})


def table(values, probs):
    return stats.rv_discrete(values=(values, probs))


KNOTS = torch.linspace(-2, 2, 5, dtype=torch.float64)
WHOLE = np.arange(0, 40)
ROUNDED = np.diff(np.r_[0, stats.norm(3, 2).cdf(WHOLE + 0.5)])

CASES = {
    "Normal": (unit("Normal", loc=1, scale=2), stats.norm(1, 2)),
    "LogNormal": (unit("LogNormal", loc=0.5, scale=0.7), stats.lognorm(0.7, scale=np.exp(0.5))),
    "Exponential": (unit("Exponential", rate=4), stats.expon(scale=0.25)),
    "Empirical": (Empirical(tensor(1), tensor(2), 7 * KNOTS, 10.5 * KNOTS), stats.norm(1, 3)),
    "Poisson": (unit("Poisson", rate=3), stats.poisson(3)),
    "rare Poisson": (unit("Poisson", rate=0.01), stats.poisson(0.01)),
    "large Poisson": (unit("Poisson", rate=5000), stats.poisson(5000)),
    "Bernoulli": (unit("Bernoulli", p=0.3), stats.bernoulli(0.3)),
    "Ordinal": (unit("Ordinal", levels=[1, 2, 5], probs=[0.2, 0.5, 0.3]), table([1, 2, 5], [0.2, 0.5, 0.3])),
    "Rounded": (Rounded(unit("Normal", loc=3, scale=2), 0), table(WHOLE, ROUNDED)),
}
every_unit = pytest.mark.parametrize(("dcu", "reference"), CASES.values(), ids=CASES)
SCORES = np.linspace(-5, 5, 101) + 0.003


@every_unit
def test_sample_is_the_quantile_function(dcu, reference):
    assert dcu.sample(tensor(SCORES)).numpy() == pytest.approx(reference.ppf(stats.norm.cdf(SCORES)), rel=1e-7)


@every_unit
def test_loglk_agrees_with_scipy(dcu, reference):
    values = reference.ppf(stats.norm.cdf(SCORES))
    expected = reference.logpmf(values) if dcu.is_discrete else reference.logpdf(values)
    assert dcu.loglk(tensor(values)).numpy() == pytest.approx(expected, abs=1e-7)


@every_unit
def test_chances_agree_with_scipy(dcu, reference):
    values = reference.ppf([0.1, 0.5, 0.9])
    for shift in (0, 0.25):
        assert dcu.chance("le", tensor(values + shift)).numpy() == pytest.approx(reference.cdf(values + shift))
        assert dcu.chance("gt", tensor(values + shift)).numpy() == pytest.approx(reference.sf(values + shift))


@every_unit
def test_abduction_gives_back_the_value_far_into_the_tails(dcu, reference):
    values = dcu.sample(tensor(np.linspace(-12, 12, 97)))
    for uniform in (0.001, 0.5, 0.999):
        noise = dcu.abduct(values, torch.full_like(values, uniform))
        assert dcu.sample(noise).numpy() == pytest.approx(values.numpy(), rel=1e-9)


@every_unit
def test_abducted_noise_of_true_draws_follows_the_prior(dcu, reference):
    rng = np.random.default_rng(0)
    noise = dcu.abduct(tensor(reference.rvs(size=5000, random_state=rng)), tensor(rng.random(5000)))
    assert stats.kstest(noise.numpy(), "norm").pvalue > 0.001


@pytest.mark.parametrize("name", [name for name in CASES if name != "Rounded"])
def test_mean(name):
    dcu, reference = CASES[name]
    assert float(dcu.mean) == pytest.approx(reference.mean())


def test_a_bent_shape_with_its_tails_is_a_distribution_with_mean_zero():
    heights = centred(KNOTS, tensor([0, 0.1, 0.5, 2, 9]))
    dcu = Empirical(tensor(0), tensor(1), KNOTS, heights)
    scores = np.linspace(-10, 10, 200_001)
    values = dcu.sample(tensor(scores))
    assert np.trapezoid(values.numpy() * stats.norm.pdf(scores), scores) == pytest.approx(0, abs=1e-6)
    assert np.trapezoid(dcu.loglk(values).exp().numpy(), values.numpy()) == pytest.approx(1, abs=1e-3)
    assert dcu.scores(values)[0].numpy() == pytest.approx(scores)


def test_a_spike_keeps_the_rank_in_the_whole_mixture():
    dcu = Spiked(0.0, tensor(0.4), unit("Normal", loc=1, scale=1))
    under = 0.6 * stats.norm.cdf(-1)
    ranks = np.array([under / 2, under + 0.01, under + 0.39, 0.9])
    expected = [1 + stats.norm.ppf(ranks[0] / 0.6), 0, 0, 1 + stats.norm.ppf(0.5 / 0.6)]
    assert dcu.sample(tensor(stats.norm.ppf(ranks))).numpy() == pytest.approx(expected)
    assert dcu.loglk(tensor([0, 2])).exp().numpy() == pytest.approx([0.4, 0.6 * stats.norm.pdf(1)])
    assert float(dcu.chance("le", tensor(0))) == pytest.approx(under + 0.4)


def test_gumbel_abduction_agrees_with_rejection_sampling():
    before, after = np.array([0.5, 0.3, 0.2]), np.array([0.1, 0.3, 0.6])
    rng = np.random.default_rng(0)
    prior = rng.gumbel(size=(400_000, 3))
    kept = prior[(np.log(before) + prior).argmax(1) == 0]
    expected = np.bincount((np.log(after) + kept).argmax(1)) / len(kept)

    seen, moved = (unit("Categorical", levels=[0, 1, 2], probs=probs) for probs in (before, after))
    noise = seen.abduct(torch.zeros(200_000, dtype=torch.float64), tensor(rng.random((200_000, 3))))
    assert (seen.sample(noise) == 0).all()
    assert np.bincount(moved.sample(noise).long()) / 200_000 == pytest.approx(expected, abs=0.006)
    assert np.bincount(seen.sample(gumbel(tensor(rng.random((200_000, 3))))).long()) / 200_000 == pytest.approx(
        before, abs=0.005
    )
