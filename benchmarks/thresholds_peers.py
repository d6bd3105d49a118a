"""rdrobust, with its defaults, for thresholds.py. Usage: thresholds_peers.py lee|random|speed FIRST COUNT"""

import json
import os
import sys
from contextlib import redirect_stdout
from io import StringIO
from time import process_time

os.environ["OMP_NUM_THREADS"] = "1"
sys.modules["coverage"] = None  # or numba would take the coverage.py beside this file for that package

from rdrobust import rdrobust  # noqa: E402
from threshold_designs import lee, random_design  # noqa: E402


def answer(name, seed):
    options = {}
    if name == "random":
        table, _, kind = random_design(seed)
        options = {
            "covs": table[["covariate"]],
            "fuzzy": None if kind["assignment"] == "sharp" else table.took,
            "cluster": table.cluster if kind["noise"] == "clustered" else None,
        }
    else:
        table = lee(seed) if name == "lee" else lee(seed, seed)
    start = process_time()
    try:
        with redirect_stdout(StringIO()):
            fit = rdrobust(table.y, table.score, **options)
    except Exception:  # it raises a bare one where a discrete score has too few values
        return {"seed": seed}
    low, high = fit.ci.iloc[2]
    return {"seed": seed, "value": fit.coef.iloc[0, 0], "low": low, "high": high, "seconds": process_time() - start}


if __name__ == "__main__":
    first, count = map(int, sys.argv[2:])
    for seed in range(first, first + count):
        print(json.dumps(answer(sys.argv[1], seed)), flush=True)
