"""The tables of effects.py, and how an estimate is scored on them. It needs numpy and pandas alone."""

import sys
from functools import cache

import numpy as np
import pandas as pd
from paths import DATA
from surfaces import KINDS, study

SIZES = {"ihdp": 100, "jobs": 10, "acic": 5, "smooth": 12, "boxes": 12, "terms": 4}
FIRST_SEED = 1000
"""The random surfaces of lower seeds were looked at while the learners were written."""


def table(name, number):
    """The training rows, the test rows, and for each test row its true effect or whether it was randomised."""
    if name in ("smooth", "boxes"):
        rows, effects = study(name, FIRST_SEED + number)
        return rows, rows, effects
    if not DATA.exists():
        sys.exit(f"there is no {DATA}")
    if name == "terms":
        rows, effects = study(name, FIRST_SEED + number, pd.read_csv(DATA / "acic2016/x.csv"))
        return rows, rows, effects
    if name == "acic":
        x, rest = pd.read_csv(DATA / "acic2016/x.csv"), pd.read_csv(DATA / f"acic2016/zymu_{number + 1}.csv")
        rows = x.assign(t=rest.z, y=rest.y1.where(rest.z == 1, rest.y0))
        return rows, rows, (rest.mu1 - rest.mu0).to_numpy()
    train, test = (_arrays(name, part) for part in ("train", "test"))
    frames = [
        pd.DataFrame(arrays["x"][:, :, number])
        .add_prefix("x")
        .assign(t=arrays["t"][:, number], y=arrays["yf"][:, number])
        for arrays in (train, test)
    ]
    return *frames, test["e"][:, number] == 1 if name == "jobs" else (test["mu1"] - test["mu0"])[:, number]


def numbers(name, most):
    """The numbers of the tables to use: all by default. There is no end to the random ones."""
    return range((most or SIZES[name]) if name in KINDS else min(most or SIZES[name], SIZES[name]))


@cache
def _arrays(name, part):
    return dict(np.load(DATA / name / f"{part}.npz"))


def scores(name, estimate, test, truth):
    effects = np.asarray(estimate["effects"])
    if name == "jobs":
        t, y, treat = test.t.to_numpy()[truth] == 1, test.y.to_numpy()[truth], effects[truth] > 0
        groups = [(treat.mean(), treat & t), (1 - treat.mean(), ~treat & ~t)]
        risk = 1 - sum(share * y[rows].mean() for share, rows in groups if rows.any())
        return {"ATT error": abs(effects[truth][t].mean() - y[t].mean() + y[~t].mean()), "policy risk": risk}
    average = estimate.get("average", effects.mean())
    result = {"root PEHE": np.sqrt(np.mean((effects - truth) ** 2)), "ATE error": abs(average - truth.mean())}
    if "interval" in estimate:
        result["ATE intervals that hold"] = float(estimate["interval"][0] <= truth.mean() <= estimate["interval"][1])
    if "intervals" in estimate:
        low, high = np.transpose(estimate["intervals"])
        result["unit intervals that hold"] = np.mean((low <= truth) & (truth <= high))
    return result
