"""Errors of effects under hidden confounding. Usage: accuracy.py [TABLES]"""

import sys

import numpy as np
import pandas as pd
from harness import use_one_core
from scipy.special import expit

import dcgl

ROWS = 10_000
FRONT_DOOR = "node t\nnode m <- t\nnode y <- m\nconfounder t <-> y"
NAPKIN = "node w\nnode z <- w\nnode t <- z\nnode y <- t\nconfounder w <-> t\nconfounder w <-> y"


def front_door(rng, rows, t=None):
    u = rng.exponential(size=rows) - 1
    t = u + rng.normal(size=rows) if t is None else t
    m = np.tanh(t) + 0.7 * rng.normal(size=rows)
    return FRONT_DOOR, {"t": t, "m": m, "y": 2 * m + 0.3 * m**2 + 2 * u + 0.5 * u * m + rng.normal(size=rows)}


def discrete_napkin(rng, rows, t=None):
    def coin(logit):
        return (rng.random(rows) < expit(logit)).astype(int)

    a, b = coin(0), coin(0)
    w = coin(4 * a + 4 * b - 4)
    z = coin(3 * w - 1.5)
    t = coin(3 * z + a - 2) if t is None else t
    return NAPKIN, {"w": w, "z": z, "t": t, "y": coin(1.5 * t + 4 * b - 2.75)}


def continuous_napkin(rng, rows, t=None):
    a, b, *noise = rng.normal(size=(6, rows))
    w = a + b + 0.5 * noise[0]
    z = 2 * np.tanh(0.5 * w) + noise[1]
    t = z + 0.5 * a + 0.7 * noise[2] if t is None else t
    return NAPKIN, {"w": w, "z": z, "t": t, "y": t + 0.5 * np.sin(t) + 2 * b + noise[3]}


def hidden_confounding(tables):
    print(f"ate(t, y), {tables} tables of {ROWS:,} rows")
    print(
        f"{'model':20}{'truth':>8}{'mean':>8}{'mean |error|':>14}"
        f"{'rmse':>8}{'width':>8}{'covered':>9}{'conditioning':>14}"
    )
    for model in (front_door, discrete_napkin, continuous_napkin):
        treated, control = (model(np.random.default_rng(0), 4_000_000, arm)[1]["y"] for arm in (1, 0))
        truth, results = np.mean(treated - control), []
        for seed in range(tables):
            text, columns = model(np.random.default_rng([1, seed]), ROWS)
            fit = dcgl.parse(text).fit(pd.DataFrame(columns))
            answer, seen = fit.query("ate(t, y)"), fit.query("E(y | t = 1) - E(y | t = 0) with draws = 4096")
            results.append([answer.value, *answer.interval, seen.value])
        values, lows, highs, plain = np.transpose(results)
        errors, covered = values - truth, f"{np.sum((lows <= truth) & (truth <= highs))}/{tables}"
        print(
            f"{model.__name__:20}{truth:8.3f}{values.mean():8.3f}{np.abs(errors).mean() / truth:14.1%}"
            f"{np.sqrt(np.mean(errors**2)):8.3f}{np.mean(highs - lows):8.3f}{covered:>9}{plain.mean():14.3f}",
            flush=True,
        )


def main(tables=10):
    use_one_core()
    hidden_confounding(tables)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
