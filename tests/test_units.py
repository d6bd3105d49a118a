"""One suite of laws over every unit, against SciPy."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import integrate, optimize, stats

from dcgl.families import FAMILIES
from dcgl.nn.assembly import Assembly, Frame, starts_of
from dcgl.nn.family import FamilySpec
from dcgl.units import UNITS
from dcgl.units.categorical import gumbel
from dcgl.units.empirical import Empirical, centred
from dcgl.units.flow import Affine, Flow, Spline, Squash
from dcgl.units.mixture import Compound, Mixture
from dcgl.units.rounded import Rounded
from dcgl.units.spiked import Spiked
from dcgl.units.truncated import Truncated


def tensor(values):
    return torch.as_tensor(np.asarray(values, dtype=float))


def unit(family, **parameters):
    return UNITS[family].assemble(None, None, {name: tensor(value) for name, value in parameters.items()})


def table(values, probs):
    return stats.rv_discrete(values=(values, probs / np.sum(probs)))


@dataclass
class ScipyMixture:
    """A mixture of SciPy's continuous distributions, between two bounds."""

    parts: dict
    low: float = -np.inf
    high: float = np.inf

    def _sum(self, method, x):
        return sum(weight * getattr(part, method)(x) for part, weight in self.parts.items())

    def cdf(self, x):
        return (self._sum("cdf", np.clip(x, self.low, self.high)) - self._sum("cdf", self.low)) / self._mass()

    def sf(self, x):
        return (self._sum("sf", np.clip(x, self.low, self.high)) - self._sum("sf", self.high)) / self._mass()

    def _mass(self):
        return self._sum("cdf", self.high) - self._sum("cdf", self.low)

    def logpdf(self, x):
        return np.log(self._sum("pdf", x) / self._mass())

    def ppf(self, shares):
        return np.array([optimize.brentq(lambda x, q=q: self.cdf(x) - q, -1e3, 1e3, xtol=1e-14) for q in shares])

    def rvs(self, size, random_state):
        counts = random_state.multinomial(4 * size, list(self.parts.values()))
        drawn = np.concatenate([part.rvs(n, random_state) for part, n in zip(self.parts, counts, strict=True)])
        return random_state.permutation(drawn[(drawn >= self.low) & (drawn <= self.high)])[:size]

    def mean(self):
        bounds = {"lb": self.low, "ub": self.high}
        return sum(weight * part.expect(**bounds) for part, weight in self.parts.items()) / self._mass()


KNOTS = torch.linspace(-2, 2, 5, dtype=torch.float64)
WHOLE = np.arange(0, 120)
ROUNDED = np.diff(np.r_[0, stats.norm(3, 2).cdf(WHOLE + 0.5)])
STANDARD, GAMMA = unit("Normal", loc=0, scale=1), unit("Gamma", shape=2.5, rate=0.5)
UNLIKE = Mixture(tensor([0.3, 0.7]), (unit("Normal", loc=-4, scale=0.5), GAMMA))
UNLIKE_PARTS = {stats.norm(-4, 0.5): 0.3, stats.gamma(2.5, scale=2): 0.7}
STRAIGHT = Spline.through(tensor([-1, 0, 3]), tensor([-0.5, 0, 1.5]))

CASES = {
    "Normal": (unit("Normal", loc=1, scale=2), stats.norm(1, 2)),
    "LogNormal": (unit("LogNormal", loc=0.5, scale=0.7), stats.lognorm(0.7, scale=np.exp(0.5))),
    "Laplace": (unit("Laplace", loc=1, scale=2), stats.laplace(1, 2)),
    "AsymmetricLaplace": (
        unit("AsymmetricLaplace", loc=1, scale=2, asymmetry=0.4),
        stats.laplace_asymmetric(0.4, 1, 2),
    ),
    "StudentT": (unit("StudentT", df=2.5, loc=1, scale=2), stats.t(2.5, 1, 2)),
    "Exponential": (unit("Exponential", rate=4), stats.expon(scale=0.25)),
    "Gamma": (GAMMA, stats.gamma(2.5, scale=2)),
    "steep Gamma": (unit("Gamma", shape=0.4, rate=3), stats.gamma(0.4, scale=1 / 3)),
    "Beta": (unit("Beta", a=0.7, b=4), stats.beta(0.7, 4)),
    "Uniform": (unit("Uniform", low=-1, high=3), stats.uniform(-1, 4)),
    "Empirical": (Empirical(tensor(1), tensor(2), 7 * KNOTS, 10.5 * KNOTS), stats.norm(1, 3)),
    "Poisson": (unit("Poisson", rate=3), stats.poisson(3)),
    "rare Poisson": (unit("Poisson", rate=0.01), stats.poisson(0.01)),
    "large Poisson": (unit("Poisson", rate=5000), stats.poisson(5000)),
    "NegativeBinomial": (unit("NegativeBinomial", mean=6, dispersion=0.5), stats.nbinom(2, 0.25)),
    "wide NegativeBinomial": (unit("NegativeBinomial", mean=999, dispersion=5), stats.nbinom(0.2, 0.2 / 999.2)),
    "Bernoulli": (unit("Bernoulli", p=0.3), stats.bernoulli(0.3)),
    "Ordinal": (unit("Ordinal", levels=[1, 2, 5], probs=[0.2, 0.5, 0.3]), table([1, 2, 5], [0.2, 0.5, 0.3])),
    "Point": (unit("Point", value=2), table([2], [1])),
    "Rounded": (Rounded(unit("Normal", loc=3, scale=2), 0), table(WHOLE, ROUNDED)),
    "Truncated": (Truncated(STANDARD, tensor(-0.5), tensor(2)), stats.truncnorm(-0.5, 2)),
    "Truncated far out": (Truncated(STANDARD, tensor(50), None), stats.truncnorm(50, np.inf)),
    "Truncated Gamma": (Truncated(GAMMA, None, tensor(6)), ScipyMixture({stats.gamma(2.5, scale=2): 1}, 0, 6)),
    "Truncated Poisson": (
        Truncated(unit("Poisson", rate=3), tensor(1), tensor(6)),
        table(WHOLE[1:7], stats.poisson(3).pmf(WHOLE[1:7])),
    ),
    "Truncated Mixture": (Truncated(UNLIKE, tensor(-4), tensor(9)), ScipyMixture(UNLIKE_PARTS, -4, 9)),
    "Mixture": (UNLIKE, ScipyMixture(UNLIKE_PARTS)),
    "Mixture of counts": (
        Mixture(tensor([0.2, 0.5, 0.3]), (unit("Point", value=0), unit("Poisson", rate=2), unit("Poisson", rate=30))),
        table(WHOLE, 0.2 * (WHOLE == 0) + 0.5 * stats.poisson(2).pmf(WHOLE) + 0.3 * stats.poisson(30).pmf(WHOLE)),
    ),
    "Compound": (
        Compound(tensor([0.5, 0.5]), unit("Laplace", loc=[0, 3], scale=[1, 2])),
        ScipyMixture({stats.laplace(0, 1): 0.5, stats.laplace(3, 2): 0.5}),
    ),
    "Flow": (
        Flow((Affine(tensor(1), tensor(np.log(3))), Squash(), STRAIGHT, Spline.of(torch.zeros(23).double()))),
        stats.johnsonsu(0, 1, 1, 6),
    ),
}
every_unit = pytest.mark.parametrize(("dcu", "reference"), CASES.values(), ids=CASES)
SCORES = np.linspace(-5, 5, 41) + 0.003


def test_every_family_has_a_case():
    assert FAMILIES.keys() - CASES.keys() == {"Input", "Categorical"}


@every_unit
def test_sample_is_the_quantile_function_and_loglk_agrees_with_scipy(dcu, reference):
    values = reference.ppf(stats.norm.cdf(SCORES))
    assert dcu.sample(tensor(SCORES)).numpy() == pytest.approx(values, rel=1e-7)
    expected = reference.logpmf(values) if dcu.is_discrete else reference.logpdf(values)
    assert dcu.loglk(tensor(values)).numpy() == pytest.approx(expected, abs=1e-7)


@every_unit
def test_chances_agree_with_scipy(dcu, reference):
    values = reference.ppf([0.1, 0.5, 0.9])
    for shift in (0, 0.25, -1e3):
        assert dcu.chance("le", tensor(values + shift)).numpy() == pytest.approx(reference.cdf(values + shift))
        assert dcu.chance("gt", tensor(values + shift)).numpy() == pytest.approx(reference.sf(values + shift))


@pytest.mark.parametrize(
    "name",
    ["Normal", "LogNormal", "Laplace", "AsymmetricLaplace", "StudentT", "Exponential", "Gamma", "Mixture", "Flow"],
)
@np.errstate(over="ignore")
def test_far_tails_agree_with_scipy(name):
    dcu, reference = CASES[name]
    scores = np.array([-20.0, -12, -8, 8, 12, 20])
    values = dcu.sample(tensor(scores)).numpy()
    tails = np.where(scores < 0, reference.cdf(values), reference.sf(values))
    assert np.log(tails) == pytest.approx(stats.norm.logsf(abs(scores)), rel=1e-7)
    assert dcu.scores(tensor(values))[0].numpy() == pytest.approx(scores)
    assert dcu.loglk(tensor(values)).numpy() == pytest.approx(reference.logpdf(values))


@every_unit
def test_abduction_gives_back_the_value_far_into_the_tails(dcu, reference):
    values = dcu.sample(tensor(np.linspace(-12, 12, 97)))
    for uniform in (0.001, 0.5, 0.999):
        noise = dcu.abduct(values, torch.full_like(values, uniform)).clamp(-38, 38)
        assert dcu.sample(noise).numpy() == pytest.approx(values.numpy(), rel=1e-9)


@every_unit
def test_abducted_noise_of_true_draws_follows_the_prior(dcu, reference):
    rng = np.random.default_rng(0)
    noise = dcu.abduct(tensor(reference.rvs(size=5000, random_state=rng)), tensor(rng.random(5000)))
    assert stats.kstest(noise.numpy(), "norm").pvalue > 0.001


@pytest.mark.parametrize("name", ["Mixture", "Mixture of counts", "Compound"])
def test_the_cheaper_draw_has_the_same_distribution(name):
    dcu, reference = CASES[name]
    drawn, shares = dcu.draw(tensor(stats.norm.ppf((np.arange(4000) + 0.5) / 4000))).numpy(), [0.1, 0.3, 0.5, 0.99]
    values = reference.ppf(shares)
    assert (drawn[:, None] <= values).mean(0) == pytest.approx(reference.cdf(values), abs=1e-3)


def test_a_compound_of_like_parts_is_inverted_in_three_passes(monkeypatch):
    scales, sizes, newton = np.linspace(0.8, 1.2, 16), [], Compound._newton
    monkeypatch.setattr(Compound, "_newton", lambda dcu, at, noise: sizes.append(len(at)) or newton(dcu, at, noise))
    compound = Compound(tensor([1 / 16] * 16), unit("StudentT", df=4, loc=0, scale=scales))
    values = compound.sample(tensor(SCORES)).numpy()
    assert stats.t.cdf(values[:, None] / scales, 4).mean(1) == pytest.approx(stats.norm.cdf(SCORES), rel=1e-9)
    assert sum(sizes) <= 3 * len(SCORES)


@pytest.mark.parametrize("name", [name for name in CASES if name != "Rounded"])
def test_mean(name):
    dcu, reference = CASES[name]
    assert float(dcu.mean) == pytest.approx(reference.mean())


def family(name, *parts, **settings):
    return FamilySpec(name, parts=tuple(map(family, parts)), settings=tuple(settings.items()))


SIMPLE = ["Normal", "LogNormal", "Laplace", "AsymmetricLaplace", "StudentT", "Exponential", "Gamma", "Beta"]
LEARNED = [
    *(family("Truncated", name, low=0.1, high=0.9) for name in SIMPLE),
    *(family("Truncated", name, low=1.0) for name in ("Poisson", "NegativeBinomial")),
    *map(family, [*SIMPLE, "Poisson", "NegativeBinomial", "Flow"]),
    family("Flow", low=0.0, high=1.0, bins=5, layers=3),
    family("Mixture", "Normal", "Gamma", "StudentT"),
    family("Mixture", "Poisson", "NegativeBinomial"),
    family("Compound", "Beta"),
    family("Compound", "Normal", latents=2),
]


def assembled(candidate):
    """A function from raw numbers to the unit, and some raw numbers away from where they start."""
    start = starts_of(candidate, {})
    raw = start + 0.3 * tensor(np.random.default_rng(0).normal(size=len(start)))
    return lambda numbers: Assembly(Frame(tensor(0.5), 0.2), numbers).unit(candidate, {}), raw


@pytest.mark.parametrize("candidate", LEARNED, ids=lambda each: each.name)
def test_any_raw_numbers_give_a_distribution(candidate):
    build, raw = assembled(candidate)
    dcu, scores = build(raw), np.linspace(-4.5, 4.5, 4001)
    if dcu.is_discrete:
        masses = dcu.loglk(tensor(np.arange(500))).exp().numpy()
        assert masses.cumsum()[:20] == pytest.approx(dcu.chance("le", tensor(np.arange(20))).numpy())
        assert (masses.sum(), masses @ np.arange(500)) == pytest.approx((1, float(dcu.mean)))
        return
    values = dcu.sample(tensor(scores))
    under = integrate.cumulative_trapezoid(dcu.loglk(values).exp().numpy(), values.numpy())
    assert under == pytest.approx(stats.norm.cdf(scores[1:]), abs=1e-3)
    assert dcu.scores(values)[0].numpy() == pytest.approx(scores, abs=1e-6)
    assert float(dcu.mean) == pytest.approx(np.trapezoid(values.numpy() * stats.norm.pdf(scores), scores), rel=2e-3)


@pytest.mark.parametrize("candidate", LEARNED, ids=lambda each: each.name)
def test_gradients_are_right_far_into_the_tails(candidate):
    build, raw = assembled(candidate)
    values = build(raw).sample(tensor([-12, -5, -0.7, 0.3, 2, 5, 12]))
    assert torch.autograd.gradcheck(lambda each: build(each).loglk(values), raw.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("dcu", [unit("Beta", a=3, b=2), unit("Beta", a=0.5, b=0.5), GAMMA])
def test_a_value_on_a_bound_is_possible(dcu):
    assert dcu.loglk(tensor([0, 1])).isfinite().all()
    assert dcu.loglk(tensor(-1e-9)) == -torch.inf


def test_a_mixture_of_masses_and_a_density():
    parts = unit("Point", value=0.5), unit("Poisson", rate=2), STANDARD
    dcu, poisson = Mixture(tensor([0.2, 0.3, 0.5]), parts), stats.poisson(2)
    expected = [0.2, 0.3 * poisson.pmf(1), 0.5 * stats.norm.pdf(1.5)]
    assert dcu.loglk(tensor([0.5, 1, 1.5])).exp().numpy() == pytest.approx(expected)
    drawn = dcu.sample(tensor(stats.norm.ppf((np.arange(2000) + 0.5) / 2000))).numpy()
    assert [np.mean(drawn == value) for value in (0.5, 0, 3)] == pytest.approx(
        [0.2, *0.3 * poisson.pmf([0, 3])], abs=1e-3
    )
    assert np.mean(drawn < 1.5) == pytest.approx(0.2 + 0.3 * poisson.cdf(1) + 0.5 * stats.norm.cdf(1.5), abs=1e-3)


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


def test_two_spikes_are_the_mixture_that_they_stand_for():
    nested = Spiked(2.0, tensor(0.25), Spiked(0.0, tensor(0.4), STANDARD))
    values = tensor([0, 1, 2])
    assert nested.loglk(values).exp().numpy() == pytest.approx([0.3, 0.45 * stats.norm.pdf(1), 0.25])
    assert nested.logmass(values).exp().numpy() == pytest.approx([0.3, 0, 0.25])
    halves = Mixture(tensor([0.5, 0.5]), (nested, STANDARD))
    ranks = [0.725 * 0.5 + 0.1, 0.725 * stats.norm.cdf(1) + 0.15, 0.725 * stats.norm.cdf(2) + 0.2]
    assert halves.sample(tensor(stats.norm.ppf(ranks))).numpy() == pytest.approx([0, 1, 2])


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
