"""The other estimators of effects.py, with their defaults and on one core. Usage: effects_peers.py NAME TABLES LOG"""

import os
import sys
import time
import warnings
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pandas as pd
from doubleml import DoubleMLData, DoubleMLIRM
from econml.dml import CausalForestDML
from effect_tables import numbers, scores, table
from lightgbm import LGBMClassifier, LGBMRegressor
from result_log import ResultLog
from sklearn.ensemble import GradientBoostingRegressor
from surfaces import KINDS


def causal_forest(x, t, y, new):
    return CausalForestDML(discrete_treatment=True, n_jobs=1, random_state=0).fit(y, t, X=x).effect(new)


def boosted_trees(x, t, y, new):
    """One model for each arm."""
    control, treated = (GradientBoostingRegressor(random_state=0).fit(x[t == arm], y[t == arm]) for arm in (0, 1))
    return treated.predict(new) - control.predict(new)


def double_ml(x, t, y, new):
    """With LightGBM. Its unit effects are the best linear predictor in the covariates, whose mean is its average."""
    learners = (kind(n_jobs=1, verbose=-1) for kind in (LGBMRegressor, LGBMClassifier))
    model = DoubleMLIRM(DoubleMLData.from_arrays(x, y, t), *learners).fit()
    seen, asked = (np.column_stack([np.ones(len(rows)), rows]) for rows in (x, new))
    return asked @ model.cate(pd.DataFrame(seen)).summary["coef"].to_numpy()


def dowhy_gcm(x, t, y, new):
    """The outcome's mechanism as `auto` chooses it. The other nodes have no part in the effect."""
    from dowhy import gcm

    gcm.config.disable_progress_bars()
    gcm.config.set_default_n_jobs(1)
    model, _ = gcm.auto.select_model(np.column_stack([x, t]), y, gcm.auto.AssignmentQuality.GOOD)
    model.fit(np.column_stack([x, t]), y)
    control, treated = (model.predict(np.column_stack([new, np.full(len(new), arm)])) for arm in (0, 1))
    return (treated - control).ravel()


METHODS = {"EconML causal forest": causal_forest, "DoubleML": double_ml, "boosted trees": boosted_trees}
BASELINES = {
    "no effect": lambda x, t, y, new: np.zeros(len(new)),
    "treat all": lambda x, t, y, new: np.full(len(new), 1e-9),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, log = sys.argv[1], ResultLog(Path(sys.argv[3]))
    methods = METHODS | ({} if name in KINDS else {"dowhy.gcm": dowhy_gcm}) | (BASELINES if name == "jobs" else {})
    for method, estimate in methods.items():
        for number in log.missing(name, method, numbers(name, int(sys.argv[2]))):
            train, test, truth = table(name, number)
            x = pd.get_dummies(pd.concat([train, test]).drop(columns=["t", "y"])).to_numpy(float)
            np.random.seed(number)
            start = time.process_time()
            effects = estimate(x[: len(train)], train.t.to_numpy(), train.y.to_numpy(), x[len(train) :])
            seconds = time.process_time() - start
            log.add(name, number, method, scores(name, {"effects": effects}, test, truth) | {"seconds": seconds})
