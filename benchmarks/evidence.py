"""What the evidence costs, and how often p-values reject an effect that is not there.

./dev python benchmarks/evidence.py cost
./dev python benchmarks/evidence.py size 200
"""

import sys
import time

import numpy as np
import pandas as pd
from harness import use_one_core
from paths import DATA, ROOT
from scipy.special import expit

import dcgl

MODEL = "node x0..x19\nnode t <- x0..x19\nnode y <- t, x0..x19\nquery effect = ate(t, y)\n"
MORE = "query treated = att(t, y)\nquery groups = cate(t, y, x0 > c) for c in [-1, 0, 1]\n"


def simulated(rows, rng):
    x = rng.normal(size=(rows, 20))
    t = rng.random(rows) < expit(0.6 * x[:, 0] - 0.4 * x[:, 1] + 0.3 * x[:, 2] * x[:, 3])
    y = t * (1 + 0.5 * x[:, 0]) + np.sin(1.5 * x[:, 0]) + 0.5 * x[:, 1] * x[:, 2] + rng.normal(size=rows)
    return pd.DataFrame(x).add_prefix("x").assign(t=t * 1, y=y)


def cost():
    """CPU seconds to fit and answer, and then for the evidence. Imports are left out."""
    rng = np.random.default_rng(0)
    dcgl.parse(MODEL).fit(simulated(200, rng)).evidence()
    cases = {
        "NHEFS, 3 queries": (dcgl.load(ROOT / "examples/nhefs.dcg"), DATA / "nhefs/NHEFS.csv"),
        "1,000 rows, ate": (dcgl.parse(MODEL), simulated(1000, rng)),
        "100,000 rows, ate, att and 3 subgroups": (dcgl.parse(MODEL + MORE), simulated(100_000, rng)),
    }
    for name, (model, table) in cases.items():
        start = time.process_time()
        fit = model.fit(table)
        report = fit.report()
        answered = time.process_time()
        fit.with_evidence(report)
        added = time.process_time() - answered
        print(f"| {name} | {answered - start:.1f} | {added:.2f} | {added / (answered - start):.0%} |", flush=True)


def size(tables):
    model = dcgl.parse("node x\nnode t <- x\nnode y <- t, x\nquery ate_ = ate(t, y)\nquery ratio = risk_ratio(t, y)")
    p_values = []
    for seed in range(tables):
        rng = np.random.default_rng(seed)
        x = rng.integers(3, size=600)
        table = pd.DataFrame({"x": x, "t": rng.binomial(1, expit(x - 1)), "y": rng.binomial(1, expit(x - 2))})
        p_values.append([answer.p_value for answer in model.fit(table).run().values()])
    for level in (0.01, 0.05, 0.5):
        print(f"under {level}, of ate and risk_ratio:", (np.array(p_values) < level).mean(0))


if __name__ == "__main__":
    use_one_core()
    if sys.argv[1] == "cost":
        cost()
    else:
        size(int(sys.argv[2]))
