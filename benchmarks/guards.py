"""How often healthy tables are flagged, and what the guards add to a run. Usage: guards.py [TABLES] [ROWS]"""

import sys
import time

import numpy as np
import pandas as pd
from harness import use_one_core
from scipy.special import expit

import dcgl
from dcgl.engine.evaluation import Evaluation

ADJUSTED = "node x1..x5\nnode t <- x1..x5\nnode y <- t, x1..x5"
RANDOMISED = "node t, x1..x5\nnode y <- t, x1..x5"
CASES = {
    "0/1": (ADJUSTED, lambda rng, x: rng.random(len(x)) < expit(x), "qte(t, y, 0.5)"),
    "0/1 input": (RANDOMISED, lambda rng, x: rng.random(len(x)) < 0.5, "ate(t, y)"),
    "dose": (ADJUSTED, lambda rng, x: 0.5 * x + rng.normal(size=len(x)), "cate(t, y, x2 > 0)"),
    "dose input": (RANDOMISED, lambda rng, x: rng.normal(size=len(x)), "ate(t, y)"),
}


def main(tables=20, rows=1000):
    use_one_core()
    guarded, spent = Evaluation.guarded, []

    def timed(*arguments):
        start = time.process_time()
        shares = guarded(*arguments)
        spent.append(time.process_time() - start)
        return shares

    Evaluation.guarded = timed
    print(f"{tables} tables of {rows:,} rows\n{'treatment':12}{'flagged':>9}{'guards add':>12}")
    for name, (text, treatment, query) in CASES.items():
        flagged, start = 0, time.process_time()
        spent.clear()
        for rng in map(np.random.default_rng, range(tables)):
            frame = pd.DataFrame(rng.normal(size=(rows, 5)), columns=[f"x{index}" for index in range(1, 6)])
            frame["t"] = 1.0 * treatment(rng, frame["x1"])
            frame["y"] = frame["t"] + frame["x1"] + np.abs(frame["x2"]) + rng.normal(size=rows)
            flagged += bool(dcgl.parse(text).fit(frame).query(query).results[0].flags)
        share = sum(spent) / (time.process_time() - start - sum(spent))
        print(f"{name:12}{f'{flagged}/{tables}':>9}{share:12.0%}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
