"""The other estimators of overlap.py, with their defaults, on one core. Usage: overlap_peers.py NAME LOG NUMBER..."""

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
from lightgbm import LGBMClassifier, LGBMRegressor
from overlap_tables import scores, study
from result_log import ResultLog
from sklearn.ensemble import GradientBoostingRegressor


def double_ml(x, t, y, new):
    """The interactive regression model, on LightGBM. It gives no unit's effect."""
    np.random.seed(0)  # It deals its folds by the global generator.
    model = DoubleMLIRM(DoubleMLData.from_arrays(x, y, t), LGBMRegressor(verbose=-1), LGBMClassifier(verbose=-1)).fit()
    return {"average": model.coef[0], "interval": model.confint().to_numpy()[0]}


def causal_forest(x, t, y, new):
    model = CausalForestDML(discrete_treatment=True, n_jobs=1, random_state=0).fit(y, t, X=x)
    average, units = model.ate__inference(), model.effect_inference(new)
    estimate = {"average": average.point_estimate.item(), "interval": np.ravel(average.conf_int())}
    return estimate | {"effects": units.point_estimate, "intervals": np.transpose(units.conf_int())}


def boosted_trees(x, t, y, new):
    """One model for each arm."""
    control, treated = (GradientBoostingRegressor(random_state=0).fit(x[t == arm], y[t == arm]) for arm in (0, 1))
    average = np.mean(treated.predict(x) - control.predict(x))
    return {"average": average, "effects": treated.predict(new) - control.predict(new)}


METHODS = {"DoubleML": double_ml, "EconML causal forest": causal_forest, "boosted trees": boosted_trees}


def estimated(method, table):
    x = pd.get_dummies(table.rows.drop(columns=["t", "y"])).to_numpy(float)
    t, y, new = table.rows.t.to_numpy(int), table.rows.y.to_numpy(float), x[table.is_test]
    start = time.process_time()
    estimate = method(x, t, y, new)
    estimate["seconds"] = time.process_time() - start
    if table.is_held_out and "effects" in estimate:
        estimate["effects"] = method(x[~table.is_test], t[~table.is_test], y[~table.is_test], new)["effects"]
    return estimate


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, log = sys.argv[1], ResultLog(Path(sys.argv[2]))
    for label, method in METHODS.items():
        for number in log.missing(name, label, map(int, sys.argv[3:])):
            table = study(name, number)
            log.add(name, number, label, table.kinds | scores(estimated(method, table), table))
