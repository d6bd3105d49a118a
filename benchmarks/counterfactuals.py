"""Unit counterfactuals in nonlinear models, beside dowhy.gcm. Usage: counterfactuals.py [PEER_PYTHON] [TABLES]

For each unit, what y would have been had t been 1 higher. The graph is x -> t -> m -> y, and x and t also cause y.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import run_peer, use_one_core
from scipy import stats

import dcgl

ROWS, UNITS = 2000, 300
MODEL = "node x\nnode t <- x\nnode m <- t\nnode y <- x, t, m"

MECHANISMS = {
    "additive": (lambda t, e: np.tanh(t) + 0.5 * e, lambda x, t, m, e: np.sin(2 * x) + t * m / 2 + m + 0.5 * e),
    "uneven noise": (
        lambda t, e: t / 2 + 0.4 * np.exp(0.3 * t) * e,
        lambda x, t, m, e: x + np.sin(m) + (0.3 + np.log1p(np.exp(t)) / 2) * e,
    ),
    "multiplicative": (
        lambda t, e: np.exp(0.3 * t + 0.4 * e),
        lambda x, t, m, e: m * np.exp(0.3 * np.sin(x) + 0.4 * e),
    ),
    "heavy tails": (
        lambda t, e: np.tanh(t) + 0.3 * stats.t(3).ppf(stats.norm.cdf(e)),
        lambda x, t, m, e: x**2 / 2 + t + np.tanh(m) + 0.5 * stats.t(3).ppf(stats.norm.cdf(e)),
    ),
    "modes that part": (
        lambda t, e: t / 2 + 0.5 * e,
        lambda x, t, m, e: x / 2 + m + (1.5 + np.tanh(t)) * np.tanh(4 * e) + 0.3 * e,
    ),
}
"""The mechanisms of m and of y. Each rises with its noise, so the counterfactual is determined by kept ranks."""


def simulated(mediator, outcome, rng):
    x, *noise = rng.normal(size=(4, ROWS))
    t = np.sin(x) + noise[0]
    m, moved = mediator(t, noise[1]), mediator(t + 1, noise[1])
    table = pd.DataFrame({"x": x, "t": t, "m": m, "y": outcome(x, t, m, noise[2])})
    return table, outcome(x, t + 1, moved, noise[2])[:UNITS]


def errors(mechanisms, seed, peer, folder):
    table, truth = simulated(*mechanisms, np.random.default_rng([5, seed]))
    table.to_csv(whole := Path(folder, "table.csv"), index=False)
    table[:UNITS].to_csv(units := Path(folder, "units.csv"), index=False)
    query = f'E(y[t = t + 1] | r) for r in rows("{units.as_posix()}")'
    predictions = [table.y[:UNITS], dcgl.parse(MODEL).fit(table).query(query).value]
    if peer:
        predictions.append(np.loadtxt(run_peer(peer, "counterfactuals_dowhy.py", whole, units).splitlines()))
    return [np.sqrt(np.mean((prediction - truth) ** 2)) for prediction in predictions]


if __name__ == "__main__":
    use_one_core()
    peer, tables = (sys.argv[1:] or [""])[0], int((sys.argv[2:] or [3])[0])
    print(f"root mean squared error over {UNITS} units, {ROWS:,} rows, mean of {tables} tables")
    print(f"{'':18}{'no change':>10}{'dcgl':>10}{'dowhy.gcm':>10}")
    for name, mechanisms in MECHANISMS.items():
        with tempfile.TemporaryDirectory() as folder:
            means = np.mean([errors(mechanisms, seed, peer, folder) for seed in range(tables)], 0)
        print(f"{name:18}" + "".join(f"{mean:10.3f}" for mean in means), flush=True)
