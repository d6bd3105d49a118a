"""Bias, coverage and time where cells go missing by the outcome. Usage: missing.py [TABLES] [ROWS]"""

import sys
import time

import numpy as np
import pandas as pd
from harness import use_one_core
from scipy.special import expit

import dcgl

ADJUSTED = "node x\nnode t <- x\nnode y <- t, x"


def treated(rng, rows):
    x = rng.normal(size=rows)
    return x, 1.0 * (rng.random(rows) < expit(x))


def confounder(rng, rows):
    x, t = treated(rng, rows)
    return ADJUSTED, {"x": x, "t": t, "y": 2 * t + x + rng.normal(size=rows)}, "x", "ate(t, y)", 2


def treatment(rng, rows):
    x, t = treated(rng, rows)
    scores, weights = np.polynomial.hermite_e.hermegauss(40)
    truth = weights @ (expit(scores - 0.5) - expit(scores - 2)) / weights.sum()
    return ADJUSTED, {"x": x, "t": t, "y": 1.0 * (rng.random(rows) < expit(1.5 * t + x - 2))}, "t", "ate(t, y)", truth


def mediation(rng, rows):
    x, t = treated(rng, rows)
    m = t + 0.5 * x + rng.normal(size=rows)
    columns = {"x": x, "t": t, "m": m, "y": t + m + x + rng.normal(size=rows)}
    return "node x\nnode t <- x\nnode m <- t, x\nnode y <- t, m, x", columns, "xtm", "nie(t, m, y)", 1


def nonlinear(rng, rows):
    x, t = treated(rng, rows)
    return ADJUSTED, {"x": x, "t": t, "y": t * (2 + x) + 0.5 * x**2 + rng.normal(size=rows)}, "x", "ate(t, y)", 2


def attempt(model, seed, rows):
    """For the table with gaps, and for its whole rows alone: the errors of the value and interval, and the seconds."""
    rng = np.random.default_rng(seed)
    text, columns, incomplete, query, truth = model(rng, rows)
    frame = pd.DataFrame(columns)
    chances = 0.8 * expit(3 * (frame["y"] - frame["y"].mean()) / frame["y"].std() - 0.5) / len(incomplete) ** 0.5
    frame = frame.assign(**{name: frame[name].mask(rng.random(rows) < chances) for name in incomplete})
    for table in (frame, frame.dropna()):
        start = time.process_time()
        answer = dcgl.parse(text).fit(table).query(query)
        yield [*(np.array([answer.value, *answer.interval]) - truth), time.process_time() - start]


def main(tables=40, rows=1000):
    use_one_core()
    print(f"{tables} tables of {rows:,} rows")
    print(f"{'model':12}{'gaps':12}{'covered':>9}{'bias':>9}{'rmse':>9}{'width / 3.92 rmse':>19}{'seconds':>9}")
    for model in (confounder, treatment, mediation, nonlinear):
        results = np.array([list(attempt(model, seed, rows)) for seed in range(tables)])
        for way, (errors, lows, highs, seconds) in zip(("imputed", "dropped"), results.transpose(1, 2, 0), strict=True):
            rmse, covered = np.sqrt(np.mean(errors**2)), f"{np.sum((lows <= 0) & (highs >= 0))}/{tables}"
            figures = f"{errors.mean():9.3f}{rmse:9.3f}{np.mean(highs - lows) / 3.92 / rmse:19.2f}"
            print(f"{model.__name__:12}{way:12}{covered:>9}{figures}{np.median(seconds):9.1f}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
