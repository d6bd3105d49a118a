"""How time and memory grow with rows and nodes. Usage: scale.py [rows] [nodes] [units] [products] [--peers PYTHON]"""

import argparse
import os
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from speed import DCGL, timed

PARENTS = {"c": "a, b", "t": "a, c", "m": "t, b", "w": "c, m", "y": "t, m, w, a"}
MODEL = "node a, b\n" + "".join(f"node {child} <- {parents}\n" for child, parents in PARENTS.items())
PEER = Path(__file__).with_name("scale_dowhy.py")


def seven_nodes(rows):
    rng = np.random.default_rng(0)
    a, b, *noise = rng.normal(size=(6, rows))
    c = np.tanh(a) + 0.5 * a * b + noise[0]
    t = (rng.random(rows) < expit(0.5 * a + 0.5 * c)).astype(int)
    m = t + 0.5 * b + noise[1]
    w = np.sin(c) + 0.5 * m + 0.5 * noise[2]
    y = t * (1 + 0.5 * a) + m + 0.3 * w**2 + (1 + 0.5 * t) * noise[3]
    return pd.DataFrame({"a": a, "b": b, "c": c, "t": t, "m": m, "w": w, "y": y})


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


def rows(folder, peers):
    short, long = (
        timed(f"{size:,} rows, 7 nodes, ate", run(folder, MODEL, seven_nodes(size), "ate(t, y)"), repeats=1)
        for size in (100_000, 1_000_000)
    )
    print(f"  {long / short:.1f} times as long")
    if peers:
        seven_nodes(1_000_000).to_csv(folder / "table.csv", index=False)
        seconds = float(subprocess.run([peers, PEER, "fit", folder / "table.csv"], capture_output=True).stdout)
        print(
            f"  dowhy.gcm's choice of mechanisms and fit: {seconds:.1f} s; dcgl is {seconds / long:.1f} times as fast"
        )


def nodes(folder, peers):
    few, many = (
        timed(f"{size} nodes, 2,000 rows", run(folder, *many_nodes(size), f"shift(v1, v{size - 1})"), repeats=1)
        for size in (20, 200)
    )
    print(f"  {many / few:.1f} times as long")


def units(folder, peers):
    import dcgl

    seven_nodes(100_000).to_csv(path := folder / "table.csv", index=False)
    fit = dcgl.parse(MODEL).fit(path)
    start = time.perf_counter()
    fit.query("E(y[t = 1 - t] | r) for r in rows()")
    print(f"unit counterfactuals for 100,000 rows, with intervals: {(ours := time.perf_counter() - start):.2f} s")
    if peers:
        seconds = float(subprocess.run([peers, PEER, "units", path], capture_output=True).stdout)
        print(f"  dowhy.gcm, with none: {seconds:.2f} s; dcgl is {seconds / ours:.2f} times as fast")


def products(folder, peers):
    from torch.profiler import ProfilerActivity, profile

    import dcgl

    table, start = seven_nodes(1_000_000), time.perf_counter()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        dcgl.parse(MODEL).fit(table)
        seconds = time.perf_counter() - start
    names = {f"aten::{name}" for name in ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "addmv_", "dot")}
    inside = sum(each.self_cpu_time_total for each in profiler.key_averages() if each.key in names) / 1e6
    print(f"a fit of 1,000,000 rows spends {inside:.1f} of {seconds:.1f} s ({inside / seconds:.0%}) in matrix products")


def main():
    parts = {each.__name__: each for each in (rows, nodes, units, products)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--peers", help="a Python with dowhy")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["DCGL_CACHE_MB"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts:
            parts[name](Path(folder), options.peers)


if __name__ == "__main__":
    main()
