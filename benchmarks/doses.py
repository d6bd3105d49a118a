"""Errors of dose curves, with default settings, on VCNet's simulation and on random surfaces.

Usage: doses.py [vcnet] [random] [--peers PYTHON] [--tables N] [--seed N]
"""

import argparse
import time

import numpy as np
import pandas as pd
from dose_tables import tables
from harness import adjusted_model, run_peer, use_one_core

import dcgl


def scored(table):
    """The curve's mean squared error, the share of its pointwise intervals that hold, and the CPU time."""
    names = ", ".join(column for column in table.frame if column not in ("t", "y"))
    start = time.process_time()
    fit = dcgl.parse(adjusted_model(names)).fit(table.frame)
    answer = fit.query(f"E(y | do(t = dose)) for dose in {table.doses.tolist()}")
    low, high = np.transpose(answer.interval)
    return {
        "squared error": np.mean((answer.value - table.curve) ** 2),
        "held": np.mean((low <= table.curve) & (table.curve <= high)),
        "width": np.median(high - low),
        "seconds": time.process_time() - start,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["vcnet", "random"])
    parser.add_argument("--peers", help="a Python with econml and scikit-learn")
    parser.add_argument("--tables", type=int, default=24, help="at most so many of each")
    parser.add_argument("--seed", type=int, default=1000, help="the first of the random surfaces")
    options = parser.parse_args()
    use_one_core()
    for name in options.names:
        arguments = name, options.tables, options.seed
        results = pd.DataFrame({"kind": table.kind, **scored(table)} for table in tables(*arguments))
        means = results.groupby("kind", sort=False).mean()
        means.loc["all"] = results.mean(numeric_only=True)
        print(f"\n{name}: dcgl\n{means.round(4).to_string()}", flush=True)
        if options.peers:
            print(run_peer(options.peers, "doses_peers.py", *arguments), end="")


if __name__ == "__main__":
    main()
