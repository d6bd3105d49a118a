"""Confounders of many levels: whole processes beside pyfixest, and coverage over seeds.

Usage: many_levels.py [speed] [long] [coverage] [--peers PYTHON] [--seeds N]
"""

import argparse
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from harness import DCGL, adjusted_model, measured
from scipy.special import expit, ndtr

import dcgl

FIRST_SEED = 1000
DESIGNS = {
    "200 levels of 5 rows, strong confounding": {"levels": [200], "rows": 1000, "confounding": 2},
    "300 of 6 rows, effects that vary widely": {"levels": [300], "rows": 1800, "variation": 2, "log_odds": -1},
    "4,000 of 5 rows, a risk difference": {"levels": [4000], "rows": 20_000, "confounding": 1.5, "outcome": "risk"},
    "4,000 of 5 rows, an odds ratio": {"levels": [4000], "rows": 20_000, "confounding": 1.5, "outcome": "odds"},
    "three crossed names, 3,000 rows": {"levels": [500, 100, 70], "rows": 3000},
}
PEER = """
import sys, pandas, pyfixest
table = pandas.read_csv(sys.argv[1])
fit = pyfixest.feols("y ~ t + x | " + " + ".join(table.columns[3:]), table, vcov="hetero")
print(fit.coef()["t"].round(3), fit.confint().loc["t"].round(3).tolist())
"""


def simulated(seed, levels, rows, confounding=1, variation=0, log_odds=0, outcome="number"):
    """A table, its model and its average effect. The levels' effects confound, and may change the treatment's too.

    A 0/1 outcome has the same effect in every level, on its `risk` or on its `odds`.
    """
    rng = np.random.default_rng(seed)
    indices = [rng.permutation(rows) % count for count in levels]
    effect = sum(rng.normal(size=count)[index] for count, index in zip(levels, indices, strict=True))
    x, gain = rng.normal(size=rows), 1 + variation * effect
    t = rng.random(rows) < expit(log_odds + confounding * effect + 0.5 * x)
    names = {f"name{place}": np.char.add("s", index.astype(str)) for place, index in enumerate(indices)}
    untreated, treated = {
        "number": (2 * effect + x, 2 * effect + x + gain),
        "risk": (0.05 + 0.4 * ndtr(effect), 0.55 + 0.4 * ndtr(effect)),
        "odds": (expit(2 * effect + x / 2 - 0.5), expit(2 * effect + x / 2 + 0.5)),
    }[outcome]
    mean = np.where(t, treated, untreated)
    y = mean + rng.normal(size=rows) if outcome == "number" else 1 * (rng.random(rows) < mean)
    table = pd.DataFrame({"t": t * 1, "x": x, "y": y, **names})
    inputs = ", ".join(["x", *names])
    return table, adjusted_model(inputs), np.mean(treated - untreated)


def whole_process(name, command):
    """Prints its CPU time, its peak memory and the line of its estimate."""
    run = measured(name, command, threads=1)
    estimate = next(line for line in reversed(run.output) if "[" in line)
    print(f"  {name:10}{run.cpu_seconds:6.1f} s {run.megabytes:6,.0f} MB  {estimate}", flush=True)


def compare(levels, rows, peers, repeats):
    print(f"{' and '.join(f'{count:,}' for count in levels)} levels, {rows:,} rows")
    table, model, _ = simulated(FIRST_SEED, levels, rows)
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "table.csv"), index=False)
        Path(folder, "model.dcg").write_text(f'data "table.csv"\n{model}query effect = ate(t, y)\n')
        for _ in range(repeats):
            whole_process("dcgl", [*DCGL, "run", Path(folder, "model.dcg")])
            if peers:
                whole_process("pyfixest", [peers, "-c", PEER, Path(folder, "table.csv")])


def coverage(seeds):
    for name, design in DESIGNS.items():
        results = []
        for seed in range(FIRST_SEED, FIRST_SEED + seeds):
            table, model, truth = simulated(seed, **design)
            answer = dcgl.parse(model).fit(table).query("ate(t, y)")
            low, high = answer.interval
            results.append((answer.value - truth, (high - low) / 3.92, low <= truth <= high))
        errors, standard_errors, held = np.transpose(results)
        print(f"{name:45}held {held.sum():.0f} of {seeds}, bias {errors.mean():.3f}, ", end="")
        print(f"standard deviation {errors.std():.3f}, standard error {standard_errors.mean():.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "long", "coverage"])
    parser.add_argument("--peers", help="a Python with pyfixest")
    parser.add_argument("--seeds", type=int, default=24)
    options = parser.parse_args()
    warnings.simplefilter("ignore", dcgl.DcglWarning)
    os.environ["OMP_NUM_THREADS"] = "1"
    if "speed" in options.parts:
        compare([900], 20_000, options.peers, repeats=3)
    if "long" in options.parts:
        compare([100_000], 1_000_000, options.peers, repeats=1)
    if "coverage" in options.parts:
        coverage(options.seeds)


if __name__ == "__main__":
    main()
