"""The tables of overlap.py, and how an estimate is scored on them. It needs numpy, scipy and pandas alone."""

import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
from paths import DATA
from scipy.optimize import brentq
from scipy.special import expit

SIZES = {"psid": 10, "cps": 10, "acic2017": 32, "random": 1000}
OUTCOMES = ("normal", "earnings", "binary", "count")
ARMS = ("constant effect", "linear effect", "unrelated", "nearly flat")
"""How a random table's treated mean follows from the controls', on the scale of a link."""
TEST_ROWS = 500


@dataclass(frozen=True)
class Study:
    kinds: dict[str, str]
    """What its results are grouped by."""
    rows: pd.DataFrame
    effects: np.ndarray
    """Each row's true effect. In RealCause it has the noise of both outcomes."""
    is_test: np.ndarray
    is_held_out: bool = False
    """Whether the test rows' effects are to come from a fit without them."""
    means: np.ndarray | None = None
    """Each row's expected effect, if that is not `effects`."""
    unit: float = 1.0
    """What errors are divided by."""

    @property
    def test(self):
        return self.rows[self.is_test]


def study(name, number):
    if name == "random":
        return _random(number)
    if not DATA.exists():
        sys.exit(f"there is no {DATA}")
    return _acic(number) if name == "acic2017" else _realcause(name, number)


def _realcause(name, number):
    x, draws = pd.read_csv(DATA / f"realcause/{name}_x.csv.gz"), np.load(DATA / f"realcause/{name}.npz")
    t, control, treated, is_test = (draws[part][:, number] for part in ("t", "y0", "y1", "test"))
    rows = x.assign(t=t, y=np.where(t == 1, treated, control))
    return Study({}, rows, (treated - control).astype(float), is_test.astype(bool), True, draws["cate"].ravel())


def _acic(number):
    x, draws = pd.read_csv(DATA / "acic2017/x.csv.gz"), np.load(DATA / "acic2017/sims.npz")
    setting = pd.read_csv(DATA / "acic2017/settings.csv").iloc[number]
    rows = x.assign(t=draws["z"][:, number], y=draws["y"][:, number])
    kinds = {kind: str(value) for kind, value in setting.items()}
    return Study(kinds, rows, draws["alpha"][:, number].astype(float), np.arange(len(rows)) < TEST_ROWS)


def _random(number):
    """80 to 400 treated rows among thousands, chosen largely by their outcome without treatment."""
    rng = np.random.default_rng([1, number])
    outcome, arms = OUTCOMES[number % 4], ARMS[number // 4 % 4]
    x = _covariates(rng, rng.choice([1500, 3000, 5000]), rng.integers(5, 13))
    z = _standardised(x)
    control = _surface(rng, z)
    selection = rng.choice([-1, 1]) * control + rng.uniform(0.3, 1) * _surface(rng, z)
    selection, wanted = _standardised(selection) * rng.uniform(0.5, 3), rng.uniform(80, 400)
    shift = brentq(lambda shift: 0.7 * expit(selection + shift).sum() - wanted, -50, 50)
    t = rng.binomial(1, 0.7 * expit(selection + shift))
    linear = control + 0.4 * z @ rng.normal(size=z.shape[1]) / z.shape[1] ** 0.5
    treated = dict(zip(ARMS, [control, linear, rng.uniform(0.3, 1) * _surface(rng, z), 0.15 * control], strict=True))
    links = np.stack([control, treated[arms] + (control - treated[arms])[t == 1].mean() + rng.normal(0, 0.4)])
    means, draws = _outcomes(rng, outcome, rng.uniform(0.6, 1.5) * links)
    rows = pd.DataFrame(x).add_prefix("x").assign(t=t, y=np.where(t == 1, draws[1], draws[0]))
    is_test = np.arange(len(rows)) < TEST_ROWS
    return Study({"arms": arms, "outcome": outcome}, rows, means[1] - means[0], is_test, unit=means[0].std())


def _covariates(rng, rows, width):
    """Correlated. A quarter are 0 or 1, and a quarter skewed with a mass at 0."""
    x = _standardised(rng.normal(size=(rows, width)) + rng.normal(size=(rows, 1)) * rng.uniform(size=width))
    kind = rng.integers(4, size=width)
    return np.select([kind == 0, kind == 1], [x > rng.normal(0, 0.7, width), np.maximum(np.exp(x / 2) - 0.5, 0)], x)


def _surface(rng, z):
    """A sum of lines, bends, hinges and steps in up to five covariates, and perhaps an interaction."""
    read = z[:, rng.permutation(z.shape[1])[: rng.integers(2, 6)]].T
    total = 0.4 * rng.normal() * rng.integers(2) * read[0] * np.tanh(read[1])
    for column in read:
        beyond = column - rng.normal(0, 0.7)
        shapes = [column, column, np.tanh(2 * beyond), np.maximum(beyond, 0), beyond > 0]
        total = total + rng.normal() * shapes[rng.integers(len(shapes))]
    return _standardised(total)


def _outcomes(rng, outcome, links):
    """The means at these linear predictors, and a draw around each."""
    if outcome == "normal":
        return links, rng.normal(links)
    if outcome == "binary":
        return expit(links), rng.binomial(1, expit(links))
    if outcome == "count":
        means = 2 * np.exp(np.clip(0.4 * links, -2, 2))
        return means, rng.poisson(rng.gamma(4, means / 4))
    chance, amount = expit(1 + 0.8 * links), np.logaddexp(0, 1 + 1.2 * links)
    return chance * amount, rng.binomial(1, chance) * rng.gamma(2, amount / 2)


def _standardised(values):
    return (values - values.mean(0)) / (values.std(0) + 1e-9)


def scores(estimate, study):
    """From any of the test rows' `effects` and `intervals`, and the `average` effect with its `interval`."""
    truth, result = study.effects.mean(), {}
    means = (study.effects if study.means is None else study.means)[study.is_test]
    if "effects" in estimate:
        effects = np.asarray(estimate["effects"])
        result["root PEHE"] = np.sqrt(np.mean((effects - study.effects[study.is_test]) ** 2)) / study.unit
        if study.means is not None:
            result["against the expected effects"] = np.sqrt(np.mean((effects - means) ** 2))
    if "intervals" in estimate and study.means is None:
        low, high = np.transpose(estimate["intervals"])
        result["unit intervals that hold"] = np.mean((low <= means) & (means <= high))
        result["their width"] = np.mean(high - low) / study.unit
    result["ATE error"] = abs(estimate["average"] - truth) / (study.unit if study.means is None else abs(truth))
    if "interval" in estimate:
        result["ATE intervals that hold"] = float(estimate["interval"][0] <= truth <= estimate["interval"][1])
    return result | {"seconds": estimate["seconds"]}
