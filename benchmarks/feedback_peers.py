"""pygformula on a `gformula` table, with the models and the 20 resamples of its manual, on one core.

Usage: feedback_peers.py TABLE. It prints the two risks with their intervals, and its CPU seconds, as JSON.
"""

import contextlib
import json
import os
import sys
import time
import warnings

os.environ["OMP_NUM_THREADS"] = "1"

import matplotlib
import numpy as np
import pandas as pd

HISTORY = "lag_cumavg1_L1 + lag_cumavg1_L2 + L3 + t0"
OUTCOME = "Y ~ L1 + L2 + L3 + A + lag1_A + lag1_L1 + lag1_L2"


def risks(table):
    matplotlib.use = lambda *_: None  # pygformula asks for a window on import
    from pygformula import ParametricGformula
    from pygformula.interventions import static

    start = time.process_time()
    competing = {"compevent_name": "D", "compevent_model": "D ~ A + L1 + L2 + L3 + t0"} if "D" in table else {}
    periods = table.t0.max() + 1
    model = ParametricGformula(
        obs_data=table,
        id="id",
        time_name="t0",
        time_points=periods,
        covnames=["L1", "L2", "A"],
        covtypes=["binary", "bounded normal", "binary"],
        covmodels=[
            f"L1 ~ lag1_A + lag2_A + {HISTORY}",
            f"L2 ~ lag1_A + L1 + {HISTORY}",
            f"A ~ lag1_A + L1 + L2 + {HISTORY}",
        ],
        basecovs=["L3"],
        outcome_name="Y",
        outcome_type="survival",
        ymodel=OUTCOME if competing else f"{OUTCOME} + t0",
        int_descript=["never", "always"],
        Intervention1_A=[static, np.zeros(periods)],
        Intervention2_A=[static, np.ones(periods)],
        nsamples=20,
        **competing,
    )
    model.fit()
    results = model.summary_dict["gformula_results"]
    return time.process_time() - start, results[results.t0 == periods - 1].iloc[1:, [1, 3, 5, 6]]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(sys.stderr):
        seconds, results = risks(pd.read_csv(sys.argv[1]))
    print(json.dumps({"seconds": seconds, "results": results.astype(str).to_dict("records")}))
