"""Tables with a continuous dose `t`, covariates `x1`, `x2` ... and an outcome `y`, each with its true dose curve."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from paths import DATA
from scipy.special import expit

KINDS = ("additive", "varying", "product", "moving peak", "threshold", "linear")
POINTS = 25

Curve = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class DoseTable:
    kind: str
    frame: pd.DataFrame
    doses: np.ndarray
    curve: np.ndarray
    """The true E(y | do(t = dose)) at each."""


def tables(name: str, count: int, seed: int) -> Iterator[DoseTable]:
    """At most `count` tables of `vcnet`, or of `random` surfaces of each kind in turn."""
    if name == "vcnet":
        return islice(vcnet(DATA / "vcnet" / "simulation.npz"), count)
    return (random_table(KINDS[number % len(KINDS)], seed + number) for number in range(count))


def vcnet(path: Path) -> Iterator[DoseTable]:
    """The simulation of Nie, Ye, Liu and Nicolae (2021): 500 rows to fit, and the curve at 200 other rows' doses."""
    arrays = np.load(path)
    for x, t, y, curve in zip(*(arrays[name] for name in ("x", "t", "y", "curve")), strict=True):
        yield DoseTable("vcnet", _frame(x[:500], t[:500], y[:500]), t[500:], curve)


def random_table(kind: str, seed: int) -> DoseTable:
    """A random surface of one of the `KINDS`, with 400 to 2,000 rows and 4 to 10 covariates. The outcome's noise has a
    variance of 1. The dose is confounded, and may be bounded, Normal or skewed."""
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    rows, width = int(rng.choice([400, 1000, 2000])), int(rng.integers(4, 11))
    x = rng.normal(size=(rows + 20_000, width))
    confounder = _covariate_function(rng, x)
    latent = (0.7 * confounder + rng.normal(size=len(x))) / 1.22
    t = [expit(1.5 * latent), latent, np.exp(0.5 * latent)][rng.integers(3)]
    low, high = np.quantile(t, [0.025, 0.975])
    baseline, modifier = confounder + _covariate_function(rng, x), _covariate_function(rng, x)
    main, *slopes = (_wave(rng) for _ in range(4))
    cut = rng.uniform(0.3, 0.7)

    def mean(dose: np.ndarray) -> np.ndarray:
        place = (dose - low) / (high - low) + np.zeros(len(x))
        match kind:
            case "additive":
                return baseline + main(place)
            case "varying":
                return baseline + main(place) + 0.6 * sum(slope(place) * x[:, j] for j, slope in enumerate(slopes))
            case "product":
                return 0.5 * baseline + main(place) * (1 + 0.7 * modifier + 0.3 * confounder)
            case "moving peak":
                return baseline + 3 * np.exp(-(((place - cut - 0.15 * modifier) / 0.25) ** 2))
            case "threshold":
                return baseline + 4 * np.maximum(place - cut, 0) * (1 + 0.5 * modifier)
        return baseline + 2 * place

    y = mean(t) + rng.normal(size=len(x))
    doses = np.quantile(t, (np.arange(POINTS) + 0.5) / POINTS)
    return DoseTable(kind, _frame(x[:rows], t[:rows], y[:rows]), doses, np.array([mean(dose).mean() for dose in doses]))


def _covariate_function(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
    """A standardised function of four covariates: a line, a bend and a product."""
    first, second, third, fourth = x.T[rng.permutation(x.shape[1])[:4]]
    terms = np.array([first, second, np.tanh(2 * third), np.abs(fourth), 0.5 * first * third])
    values = rng.normal(size=len(terms)) @ terms
    return (values - values.mean()) / values.std()


def _wave(rng: np.random.Generator) -> Curve:
    """A smooth random function with a variance of about 1, which turns up to three times between 0 and 1."""
    frequencies, phases = rng.uniform(1, 9, size=3), rng.uniform(0, 2 * np.pi, size=3)
    return lambda place: 0.8 * np.cos(place[:, None] * frequencies + phases).sum(1)


def _frame(x: np.ndarray, t: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(x.shape[1])]).assign(t=t, y=y)
