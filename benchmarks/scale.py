"""How time and memory grow with rows and nodes. Usage: scale.py [PART...] [--peers PYTHON]"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from harness import DCGL, timed
from scipy.special import expit

import dcgl

PARENTS = {"c": "a, b", "t": "a, c", "m": "t, b", "w": "c, m", "y": "t, m, w, a"}
MODEL = "node a, b\n" + "".join(f"node {child} <- {parents}\n" for child, parents in PARENTS.items())
DOWHY, DOUBLEML = (Path(__file__).with_name(f"scale_{name}.py") for name in ("dowhy", "doubleml"))


def seven_nodes(rows):
    rng = np.random.default_rng(0)
    a, b, *noise = rng.normal(size=(6, rows))
    c = np.tanh(a) + 0.5 * a * b + noise[0]
    t = (rng.random(rows) < expit(0.5 * a + 0.5 * c)).astype(int)
    m = t + 0.5 * b + noise[1]
    w = np.sin(c) + 0.5 * m + 0.5 * noise[2]
    y = t * (1 + 0.5 * a) + m + 0.3 * w**2 + (1 + 0.5 * t) * noise[3]
    return pd.DataFrame({"a": a, "b": b, "c": c, "t": t, "m": m, "w": w, "y": y})


def twenty_covariates(rows):
    """The average effect is 1."""
    rng, names = np.random.default_rng(0), [f"x{place}" for place in range(20)]
    x = rng.normal(size=(20, rows))
    t = (rng.random(rows) < expit(0.6 * x[0] - 0.4 * x[1] + 0.3 * x[2] * x[3])).astype(int)
    baseline = np.sin(1.5 * x[0]) + 0.5 * x[1] * x[2] + 0.5 * np.abs(x[3]) + 0.3 * x[4:8].sum(0)
    table = pd.DataFrame(x.T, columns=names).assign(t=t, y=baseline + t * (1 + 0.5 * x[0]) + rng.normal(size=rows))
    return "group x = x0..x19\nnode x0..x19\nnode t <- x\nnode y <- t, x\n", table


def many_nodes(nodes, rows=2000):
    """Each node has up to three parents among the ten before it, and bends one of them."""
    rng, lines, columns = np.random.default_rng(0), ["node v0"], {}
    columns["v0"] = rng.normal(size=rows)
    for child in range(1, nodes):
        parents = [f"v{each}" for each in np.unique(rng.integers(max(0, child - 10), child, 3))]
        first, *others = (columns[each] for each in parents)
        value = 1.5 * np.tanh(1.5 * first) + sum(rng.normal() * 0.5 * each for each in others) + rng.normal(size=rows)
        columns[f"v{child}"] = value / value.std()
        lines.append(f"node v{child} <- {', '.join(parents)}")
    return "\n".join(lines) + "\n", pd.DataFrame(columns)


def run(folder, model, table, query):
    (folder / "model.dcg").write_text(f'data "table.parquet"\n{model}query asked = {query}\n')
    table.to_parquet(folder / "table.parquet")
    return [*DCGL, "run", folder / "model.dcg"]


def covariates(folder, peers):
    for size in (100_000, 1_000_000):
        ours = timed(f"{size:,} rows, 20 covariates, ate", run(folder, *twenty_covariates(size), "ate(t, y)"))
        if peers:
            theirs = timed("  DoubleML with LightGBM", [peers, DOUBLEML, folder / "table.parquet"])
            print(f"  dcgl is {theirs / ours:.1f} times as fast")


def rows(folder, peers):
    for size in (100_000, 1_000_000, 10_000_000):
        timed(f"{size:,} rows, 7 nodes, ate", run(folder, MODEL, seven_nodes(size), "ate(t, y)"), repeats=1)


def nodes(folder, peers):
    torch = timed("import torch", [sys.executable, "-c", "import torch"])
    for label, query in [("an effect through 100 nodes", "shift(v1, v99)"), ("3 of those nodes", "shift(v1, v2)")]:
        seconds = timed(f"{label}, 5,000 rows", run(folder, *many_nodes(100, 5000), query), repeats=1)
        print(f"  {seconds / torch:.1f} imports of torch")


def units(folder, peers):
    """The median of three fresh fits, each asked once, in turn with the peer."""
    seven_nodes(100_000).to_csv(path := folder / "table.csv", index=False)
    ours, theirs = [], []
    for _ in range(3):
        fit = dcgl.parse(MODEL).fit(path)
        assert fit.nodes  # which fits them, as the peer has done before its clock starts
        start = time.perf_counter()
        fit.query("E(y[t = 1 - t] | r) for r in rows()")
        ours.append(time.perf_counter() - start)
        theirs += [float(subprocess.check_output([peers, DOWHY, path]))] if peers else []
    print(f"unit counterfactuals for 100,000 rows, with intervals: {median(ours):.2f} s")
    if peers:
        print(
            f"  dowhy.gcm, with none: {median(theirs):.2f} s; dcgl is {median(theirs) / median(ours):.2f} times as fast"
        )


def sweeps(folder, peers):
    """One model, fitted to 30,000 rows, is asked about other rows."""
    for size in (1_000, 1_000_000):
        seven_nodes(size).to_parquet(folder / "asked.parquet")
        each = 'E(y[t = 1 - t] | r) for r in rows("asked.parquet")'
        for label, query in [("counterfactuals", each), ("their mean", f"mean({each})")]:
            timed(f"{size:,} rows, {label}", run(folder, MODEL, seven_nodes(30_000), query), repeats=1)


def jobs(folder, peers):
    model, table = many_nodes(100, 5000)
    table.iloc[:, :40].to_csv(columns := folder / "columns.csv", index=False)
    table.iloc[:, :15].to_csv(fewer := folder / "fewer.csv", index=False)
    commands = {
        "an effect through 100 nodes": run(folder, model, table, "shift(v1, v99)"),
        "discovery among 40 of them, 100 resamples": [*DCGL, "discover", columns, "--bootstrap", 100],
        "PC among 15 of them, 10 resamples": [*DCGL, "discover", fewer, "--method", "pc", "--bootstrap", 10],
    }
    for label, command in commands.items():
        one, two = (timed(f"{label}, {jobs} jobs", [*command, "--jobs", jobs], 1, 1) for jobs in (1, 2))
        print(f"  {one / two:.2f} times as fast, with one thread for each job")


def main():
    parts = {each.__name__: each for each in (covariates, rows, nodes, sweeps, jobs, units)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--peers", help="a Python with dowhy, doubleml and lightgbm")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts:
            parts[name](Path(folder), options.peers)


if __name__ == "__main__":
    main()
