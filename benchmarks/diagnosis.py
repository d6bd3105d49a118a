"""How often the independence tests of `dcgl diagnose` reject a true graph, and whether they find a removed arrow.

Usage: diagnosis.py [GRAPHS [ROWS...]]. Each graph is random, with 7 nodes and 9 arrows.
"""

import sys
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import expit

from dcgl.data.study import join
from dcgl.diagnose.independences import Independences
from dcgl.diagnostics import Log, Source
from dcgl.model.build import build

NODES, ARROWS, LEVEL = 7, 9, 0.05
KINDS = ("linear", "nonlinear", "mixed")
CURVES = (lambda x: x, lambda x: np.tanh(2 * x), lambda x: np.sin(2 * x), np.square, np.abs)


def standard(values):
    return (values - values.mean()) / values.std()


def simulate(kind, arrows, rows, rng):
    """`nonlinear` has curves, a product and uneven noise. `mixed` has those, and binary, named and counted nodes."""
    table, numbers = {}, {}
    for node in range(NODES):
        parents = [numbers[cause] for cause, effect in arrows if effect == node]
        curves = [CURVES[rng.integers(len(CURVES)) * (kind != "linear")] for _ in parents]
        parts = [standard(curve(parent) + 0.1 * parent) for curve, parent in zip(curves, parents, strict=True)]
        value, noise = sum(rng.choice([-1, 1]) * rng.uniform(0.5, 1) * part for part in parts), rng.normal(size=rows)
        if kind != "linear" and parents:
            value = value + 0.4 * np.tanh(parents[0]) * np.tanh(parents[-1])
            noise = noise * (0.6 + 0.8 * expit(parents[0]))
        value, form = standard(value + noise), rng.integers(4) if kind == "mixed" else 0
        value = [value, (value > 0.3) * 1, np.digitize(value, [-0.5, 0.5]), rng.poisson(1 + 6 * expit(2 * value))][form]
        numbers[node], table[f"v{node}"] = standard(value), np.array(["b", "c", "a"])[value] if form == 2 else value
    return pd.DataFrame(table)


def diagnose(arrows, table):
    parents = {node: [f"v{cause}" for cause, effect in arrows if effect == node] for node in range(NODES)}
    text = "\n".join(f"node v{node}{' <- ' * bool(names)}{', '.join(names)}" for node, names in parents.items())
    study = join(build(Source("model", text), Log(), []).graph, table, Log())
    return Independences(study, LEVEL, lambda what, share: None).run()


def trial(kind, rows, rng):
    pairs = list(combinations(range(NODES), 2))
    arrows = [pairs[index] for index in rng.permutation(len(pairs))[:ARROWS]]
    table = simulate(kind, arrows, rows, rng)
    tests, _ = diagnose(arrows, table)
    # Inputs may depend on one another, so a node is left at least one parent.
    cause, effect = next(arrow for arrow in arrows if sum(other[1] == arrow[1] for other in arrows) > 1)
    fewer, suggestions = diagnose([other for other in arrows if other != (cause, effect)], table)
    return (
        np.mean([test.p_value < LEVEL for test in tests]),
        any(test.rejected for test in tests),
        any(test.rejected for test in fewer),
        any(f"v{cause} -> v{effect}" in (str(first), *first.alternatives) for first in suggestions[:1]),
    )


def main(graphs=200, *sizes):
    print(f"{'':18}{'single tests':>14}{'true graph':>14}{'arrow removed':>15}{'it is first':>14}   ({graphs} graphs)")
    for rows in sizes or (300, 3000):
        for kind in KINDS:
            rng = np.random.default_rng([rows, KINDS.index(kind)])
            shares = np.mean([trial(kind, rows, rng) for _ in range(graphs)], axis=0)
            print(f"{kind:10}{rows:7}", *(f"{share:14.1%}" for share in shares), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
