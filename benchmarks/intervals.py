"""How often the 95% intervals hold the truth, on simulated tables. Usage: intervals.py [TABLES] [ROWS]"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import dcgl

ADJUSTED = "node x1..x5\nnode t <- x1..x5\nnode y <- t, x1..x5"


def covariates(rng, rows):
    x = rng.normal(size=(5, rows))
    return x, {f"x{index}": column for index, column in enumerate(x, 1)}


def linear(rng, rows):
    x, columns = covariates(rng, rows)
    t = rng.random(rows) < expit(x[0] - 0.5 * x[1])
    return ADJUSTED, columns | {"t": t, "y": t + 2 * x[0] - x[1] + rng.normal(size=rows)}, "ate(t, y)", 1


def nonlinear(rng, rows):
    x, columns = covariates(rng, rows)
    t = rng.random(rows) < expit(np.abs(x[0]) - 0.8 + 0.5 * x[1] * x[2])
    y = t * (1 + x[1]) + 2 * np.abs(x[0]) + x[1] * x[2] + rng.normal(size=rows)
    return ADJUSTED, columns | {"t": t, "y": y}, "ate(t, y)", 1


def binary_outcome(rng, rows):
    x, columns = covariates(rng, rows)
    t = rng.random(rows) < expit(x[0])
    scores, weights = np.polynomial.hermite_e.hermegauss(40)
    truth = weights @ (expit(scores) - expit(scores - 1)) / weights.sum()
    return ADJUSTED, columns | {"t": t, "y": rng.random(rows) < expit(t + x[0] - 1)}, "ate(t, y)", truth


def skewed_outcome(rng, rows):
    x, columns = covariates(rng, rows)
    t = rng.random(rows) < expit(x[0])
    y = rng.gamma(2, np.exp(0.4 * t + 0.5 * x[0]))
    return ADJUSTED, columns | {"t": t, "y": y}, "ate(t, y)", 2 * np.exp(0.125) * np.expm1(0.4)


def curve_point(rng, rows):
    x = rng.normal(size=rows)
    t = 0.7 * x + rng.normal(size=rows)
    y = 2 * np.sin(t) + x + rng.normal(size=rows)
    return "node x\nnode t <- x\nnode y <- t, x", {"x": x, "t": t, "y": y}, "E(y | do(t = 1))", 2 * np.sin(1)


def mediation(rng, rows):
    t = rng.random(rows) < 0.5
    m = t + rng.normal(size=rows)
    y = t + 0.5 * m**2 + rng.normal(size=rows)
    return "node t\nnode m <- t\nnode y <- t, m", {"t": t, "m": m, "y": y}, "nie(t, m, y)", 0.5


def main(tables=40, rows=1000):
    warnings.simplefilter("ignore", dcgl.DcglWarning)
    print(
        f"{tables} tables of {rows:,} rows\n{'model':16}{'covered':>9}{'bias':>9}{'rmse':>9}{'width / 3.92 rmse':>19}"
    )
    for model in (linear, nonlinear, binary_outcome, skewed_outcome, curve_point, mediation):
        found = []
        for seed in range(tables):
            text, columns, query, truth = model(np.random.default_rng(seed), rows)
            answer = dcgl.parse(text).fit(pd.DataFrame(columns)).query(query)
            found.append(np.array([answer.value, *answer.interval]) - truth)
        errors, lows, highs = np.transpose(found)
        rmse = np.sqrt(np.mean(errors**2))
        covered = f"{np.sum((lows <= 0) & (highs >= 0))}/{tables}"
        width = np.mean(highs - lows) / 3.92 / rmse
        print(f"{model.__name__:16}{covered:>9}{errors.mean():9.3f}{rmse:9.3f}{width:19.2f}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
