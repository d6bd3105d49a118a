"""The other estimators of effects.py, with their defaults and on one core. Usage: effects_peers.py NAME TABLES LOG"""

import os
import sys
import time
import warnings
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pandas as pd
from dowhy import gcm
from econml.dml import CausalForestDML
from effect_tables import Log, table
from sklearn.ensemble import GradientBoostingRegressor


def causal_forest(x, t, y, new):
    return CausalForestDML(discrete_treatment=True, n_jobs=1, random_state=0).fit(y, t, X=x).effect(new)


def boosted_trees(x, t, y, new):
    """One model for each arm."""
    control, treated = (GradientBoostingRegressor(random_state=0).fit(x[t == arm], y[t == arm]) for arm in (0, 1))
    return treated.predict(new) - control.predict(new)


def dowhy_gcm(x, t, y, new):
    """The outcome's mechanism as `auto` chooses it. The other nodes have no part in the effect."""
    model, _ = gcm.auto.select_model(np.column_stack([x, t]), y, gcm.auto.AssignmentQuality.GOOD)
    model.fit(np.column_stack([x, t]), y)
    control, treated = (model.predict(np.column_stack([new, np.full(len(new), arm)])) for arm in (0, 1))
    return (treated - control).ravel()


METHODS = {"EconML causal forest": causal_forest, "boosted trees": boosted_trees, "dowhy.gcm": dowhy_gcm}
BASELINES = {
    "no effect": lambda x, t, y, new: np.zeros(len(new)),
    "treat all": lambda x, t, y, new: np.full(len(new), 1e-9),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gcm.config.disable_progress_bars()
    gcm.config.set_default_n_jobs(1)
    name, log = sys.argv[1], Log(Path(sys.argv[3]))
    for method, estimate in (METHODS | (BASELINES if name == "jobs" else {})).items():
        for number in log.to_do(name, method, int(sys.argv[2])):
            train, test, truth = table(name, number)
            x = pd.get_dummies(pd.concat([train, test]).drop(columns=["t", "y"])).to_numpy(float)
            gcm.util.general.set_random_seed(number)
            start = time.process_time()
            effects = estimate(x[: len(train)], train.t.to_numpy(), train.y.to_numpy(), x[len(train) :])
            log.add(name, number, {method: {"effects": effects, "seconds": time.process_time() - start}}, test, truth)
