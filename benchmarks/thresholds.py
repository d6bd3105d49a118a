"""Regression discontinuity beside rdrobust: how often 95% intervals hold the truth, their width, and the CPU time."""

import argparse
import warnings
from io import StringIO
from time import process_time

import pandas as pd
from harness import run_peer
from threshold_designs import LEE_EFFECT, lee, random_design

import dcgl

SHARP = "node score\nnode above = score >= 0\nnode y <- above, score\nassume continuous(score)"
FUZZY = """
node score, covariate
node above = score >= 0
node took <- above, score
node y <- took, score, covariate
confounder took <-> y
assume continuous(score)
"""
JUMP = "cate(above, y, score = 0)"


def answer(name, seed):
    """For `speed`, the seed is also the number of rows."""
    model, query, truth, kind = SHARP, JUMP, LEE_EFFECT, {}
    if name == "random":
        table, truth, kind = random_design(seed)
        model = FUZZY + ('data "table.csv" cluster cluster' if kind["noise"] == "clustered" else "")
        query = JUMP if kind["assignment"] == "sharp" else f"{JUMP} / cate(above, took, score = 0)"
    else:
        table = lee(seed) if name == "lee" else lee(seed, seed)
    start = process_time()
    result = dcgl.parse(model).fit(table).query(query)
    low, high = result.interval
    figures = {"value": result.value, "low": low, "high": high, "seconds": process_time() - start}
    return {"seed": seed, "truth": truth, "flags": " ".join(result.flags)} | kind | figures


def figures(results):
    """Over the tables that the method has answered."""
    results = results.dropna(subset="value")
    holds = (results.low <= results.truth) & (results.truth <= results.high)
    width, seconds = results.high - results.low, results.seconds.median()
    return pd.Series({"tables": len(results), "held": holds.mean(), "median width": width.median(), "seconds": seconds})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["lee", "random", "speed"])
    parser.add_argument("first", type=int, help="the first seed; for speed, the number of rows")
    parser.add_argument("count", type=int)
    parser.add_argument("--peers", help="a Python that has rdrobust")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    answer("lee", 0)  # the imports are not timed
    own = pd.DataFrame(answer(given.name, seed) for seed in range(given.first, given.first + given.count))
    methods = {"dcgl": own}
    if given.peers:
        lines = run_peer(given.peers, "thresholds_peers.py", given.name, given.first, given.count)
        methods["rdrobust"] = own.assign(**pd.read_json(StringIO(lines), lines=True))
    results = pd.concat(methods, names=["method"]).reset_index(0)
    for groups in ([], ["assignment"], ["score"], ["noise"], ["rows"]) if given.name == "random" else [[]]:
        print(results.groupby([*groups, "method"]).apply(figures).round(3), end="\n\n")
    print(own["flags"].value_counts())


if __name__ == "__main__":
    main()
