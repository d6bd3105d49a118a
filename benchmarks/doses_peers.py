"""The other estimators of doses.py, on one core. Usage: doses_peers.py NAME TABLES SEED"""

import os
import sys
import time
import warnings

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pandas as pd
from dose_tables import tables
from econml.dml import LinearDML
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer


def boosted_trees(x, t, y, doses):
    """One model of the outcome with its defaults, averaged over the rows at each dose."""
    model = GradientBoostingRegressor(random_state=0).fit(np.column_stack([x, t]), y)
    return np.array([model.predict(np.column_stack([x, np.full(len(x), dose)])).mean() for dose in doses])


def spline_dml(x, t, y, doses):
    """Partially linear DML in a cubic spline of the dose. It gives contrasts, so the outcome's mean sets the level."""
    spline = SplineTransformer(knots="quantile", include_bias=False).fit(t[:, None])
    nuisance = make_pipeline(SplineTransformer(), RidgeCV(np.logspace(-2, 3, 11)))
    model = LinearDML(model_y=nuisance, model_t=nuisance, cv=5, random_state=0)
    columns = spline.transform(t[:, None])
    slopes = model.fit(y, columns, W=x, inference=None).const_marginal_effect().ravel()
    return y.mean() + (spline.transform(doses[:, None]) - columns.mean(0)) @ slopes


METHODS = {"boosted trees": boosted_trees, "EconML LinearDML, splines": spline_dml}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    results = []
    for table in tables(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])):
        frame = table.frame
        for method, estimate in METHODS.items():
            start = time.process_time()
            curve = estimate(
                frame.drop(columns=["t", "y"]).to_numpy(), frame.t.to_numpy(), frame.y.to_numpy(), table.doses
            )
            error = np.mean((curve - table.curve) ** 2)
            results.append((method, table.kind, error, time.process_time() - start))
    results = pd.DataFrame(results, columns=["method", "kind", "squared error", "seconds"])
    both = pd.concat([results, results.assign(kind="all")])
    print(both.groupby(["method", "kind"], sort=False).mean().round(4).sort_index().to_string())
