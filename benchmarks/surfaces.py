"""Random studies with known unit effects, on response surfaces of three kinds. It needs numpy and pandas alone.

A study's size, noise, confounding and heterogeneity are drawn too. In each arm the outcome's mean is a baseline plus
that arm's effect, and the treatment depends on a part of the baseline.
"""

import numpy as np
import pandas as pd

ROWS = (500, 1000, 2000, 4000)
KINDS = ("smooth", "boxes", "terms")


def study(kind, seed, covariates=None, rows=None):
    """The table, with columns `t` and `y`, and each row's true effect. `covariates` are simulated unless given."""
    rng = np.random.default_rng([KINDS.index(kind), seed])
    if covariates is None:
        covariates = _covariates(rng, rows or ROWS[seed % len(ROWS)])
    x = pd.get_dummies(covariates).to_numpy(float)
    x = _standardised(x[:, x.std(0) > 0])
    baseline, effect, score, noise = {"smooth": _smooth, "boxes": _boxes, "terms": _terms}[kind](rng, x)
    t = rng.random(len(x)) < 1 / (1 + np.exp(-score))
    return covariates.assign(t=t * 1, y=baseline + t * effect + noise), effect


def _covariates(rng, rows):
    """Correlated Normals, of which some are made uniform, skewed, whole or binary."""
    count = rng.choice([5, 10, 20])
    loadings = rng.normal(size=(2, count)) * rng.uniform(0, 0.6)
    normals = _standardised(rng.normal(size=(rows, count)) + rng.normal(size=(rows, 2)) @ loadings)
    margins = [
        lambda z: z,
        lambda z: z.argsort().argsort() / rows,
        lambda z: np.exp(z / 2),
        lambda z: (2 * z).round(),
        lambda z: 1.0 * (z > rng.uniform(-1, 1)),
    ]
    chances = [1, 0, 0, 0, 0] if rng.random() < 0.4 else [0.35, 0.25, 0.1, 0.1, 0.2]
    return pd.DataFrame({f"x{at}": rng.choice(margins, p=chances)(z) for at, z in enumerate(normals.T)})


def _smooth(rng, x):
    """Draws from a Gaussian process, sums of such draws in few covariates, Gaussian bumps, or a random network."""

    def process(most):
        inputs = _some(rng, x, rng.integers((most + 1) // 2, most + 1))
        frequencies = rng.normal(size=(inputs.shape[1], 64)) * rng.uniform(1, 2) / np.sqrt(inputs.shape[1])
        return np.cos(inputs @ frequencies + rng.uniform(0, 2 * np.pi, 64)) @ rng.normal(size=64)

    def additive(size):
        return sum(rng.normal() * _standardised(process(3)) for _ in range(size))

    def bump():
        inputs = _some(rng, x, int(1.5 + rng.exponential(2)))
        rotation = np.linalg.qr(rng.normal(size=(inputs.shape[1],) * 2))[0]
        distances = (inputs - rng.normal(size=inputs.shape[1])) @ rotation * rng.uniform(0.1, 1.5, inputs.shape[1])
        return rng.uniform(-1, 1) * np.exp(-0.5 * (distances**2).sum(1))

    def network(size):
        inputs = _some(rng, x, 2 * size)
        sums = inputs @ rng.normal(size=(inputs.shape[1], size)) * 1.5 / np.sqrt(inputs.shape[1])
        return rng.choice([np.tanh, np.sin])(sums + rng.normal(size=size)) @ rng.normal(size=size)

    surface = rng.choice([process, additive, lambda size: sum(bump() for _ in range(3 * size)), network])
    return _scaled(rng, surface(8), surface(rng.choice([3, 6])), surface(3))


def _boxes(rng, x):
    """Sums of the indicators of boxes in one to four covariates. A side is bounded at one end or at both."""

    def side(column):
        low, high = np.quantile(column, np.sort(rng.uniform(0.1, 0.9, 2)))
        if rng.random() < 0.25 and (inside := (low < column) & (column <= high)).mean() > 0.2:
            return inside
        return (column > rng.choice([low, high])) == (rng.random() < 0.5)

    def surface(count):
        boxes = [np.prod([*map(side, _some(rng, x, rng.integers(fewest, most + 1)).T)], 0) for _ in range(count)]
        return rng.normal(size=count) @ boxes

    fewest, most = rng.choice([(1, 2), (1, 4), (2, 3), (3, 3), (3, 4)])
    count = rng.choice([6, 12, 24, 60])
    return _scaled(rng, surface(count), surface(count // rng.choice([1, 3])), surface(3))


def _terms(rng, x):
    """In the manner of the 2016 Atlantic Causal Inference Conference challenge (Dorie et al. 2019).

    Polynomials, steps and kinks of single covariates are added up, with products of two and three of them, and perhaps
    the exponential of a further sum. The treatment multiplies some of the terms, and some rows may never be treated.
    """
    chances = np.where([len(np.unique(column)) > 2 for column in x.T], 3.0, 1.0)
    causes = x[:, rng.choice(len(chances), min(len(chances), rng.integers(6, 16)), False, chances / chances.sum())]
    steps = rng.choice([0.15, 0.7])

    def piece(column):
        cut = np.quantile(column, rng.uniform(0.15, 0.85))
        beyond = (column > cut if (column > cut).any() else column >= cut) == (rng.random() < 0.5)
        if rng.random() < steps:
            return beyond * 1.0 if rng.random() < 0.6 else beyond * (column - cut + rng.choice([0, 1]))
        powers = np.arange(1, rng.integers(1, 4) + 1)
        return _standardised(np.clip(column, -5, 5)[:, None] ** powers @ (rng.normal(size=len(powers)) / powers**2))

    def term(order):
        values = np.prod([piece(column) for column in _some(rng, causes, order).T], 0)
        return rng.standard_t(4) * (values / max(values.std(), 0.4)).clip(-10, 10) / np.sqrt(order)

    terms = [rng.standard_t(4) * piece(column) for column in causes.T]
    terms += [term(order) for order in (2, 3) for _ in range(rng.integers(1, 12 // order + 1))]
    if rng.random() < 0.6:
        exponent = _standardised(sum(term(rng.choice([1, 1, 2])) for _ in range(rng.integers(2, 6))))
        terms.append(rng.choice([-1, 1]) * rng.uniform(1, 4) * _standardised(np.exp(0.8 * exponent.clip(max=3.5))))
    terms = np.array(terms) * rng.uniform(3, 7) / sum(terms).std()
    modifiers = rng.choice(len(terms), rng.choice([0, 3, 6], p=[0.1, 0.4, 0.5]), replace=False)
    if len(modifiers) and rng.random() < 0.5:
        modifiers[0] = len(terms) - 1
    effect = rng.normal(3, 1) + rng.normal(0, 1.3, len(modifiers)) @ terms[modifiers]
    score = _standardised((rng.random(len(terms)) < 0.5) * rng.normal(size=len(terms)) @ terms + term(1))
    score = (rng.uniform(0.7, 1.5) * score).clip(-2.5, 2.5) + rng.choice([-0.8, 0.6])
    if rng.random() < 0.5:
        corner = np.all([column > np.quantile(column, 0.6) for column in _some(rng, causes, 2).T], 0)
        score[corner] = -30
    return terms.sum(0), effect, score, rng.standard_t(10, len(x))


def _scaled(rng, baseline, effect, score):
    """With a baseline of variance 1, and the other parts at random sizes beside it."""
    baseline = _standardised(baseline)
    effect = 1 + rng.uniform(0.5, 1.2) * _standardised(effect)
    score = rng.uniform(0.3, 1.2) * _standardised(baseline + _standardised(score)) + rng.uniform(-0.7, 0.3)
    return baseline, effect, score.clip(-3, 3), rng.choice([0.15, 0.3, 0.5, 1]) * rng.normal(size=len(baseline))


def _some(rng, x, count):
    return x[:, rng.permutation(x.shape[1])[:count]]


def _standardised(values):
    return (values - values.mean(0)) / (values.std(0) + 1e-12)
