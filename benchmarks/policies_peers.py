"""The other tools of policies.py, with their defaults and on one core. Usage: policies_peers.py PART FIRST LAST"""

import json
import os
import sys
import time
import warnings

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pandas as pd
from econml.dml import CausalForestDML
from econml.policy import DRPolicyForest, DRPolicyTree
from policy_tables import CUSTOMER, EMAILS, hillstrom_halves, qini, share_of_best_gain, simulated
from sklearn.ensemble import HistGradientBoostingClassifier


def regret(seed):
    table, new, gains = simulated(seed)
    learners = {
        "EconML tree, depth 2": DRPolicyTree(max_depth=2, random_state=0),
        "EconML forest": DRPolicyForest(n_jobs=1, random_state=0),
    }
    for method, learner in learners.items():
        start = time.process_time()
        learner.fit(table.y, table.t, X=table[new.columns])
        share = share_of_best_gain(learner.predict(new), gains)
        yield {"seed": seed, "method": method, "share": share, "seconds": time.process_time() - start}


def hillstrom(seed):
    for email in EMAILS:
        train, test = hillstrom_halves(email, seed)
        x, new = np.split(pd.get_dummies(pd.concat([train, test])[CUSTOMER]).to_numpy(float), [len(train)])
        model = HistGradientBoostingClassifier(random_state=0).fit(np.column_stack([x, train.t]), train.y)
        control, treated = (model.predict_proba(np.column_stack([new, np.full(len(new), arm)])) for arm in (0, 1))
        yield {"email": email, "method": "S-learner, boosted trees", "qini": qini((treated - control)[:, 1], test)}
        forest = CausalForestDML(model_y="linear", model_t="linear", discrete_treatment=True, n_jobs=1, random_state=0)
        effects = forest.fit(train.y, train.t, X=x).effect(new)
        yield {"email": email, "method": "EconML causal forest", "qini": qini(effects, test)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    part = {"regret": regret, "hillstrom": hillstrom}[sys.argv[1]]
    print(json.dumps([row for seed in range(*map(int, sys.argv[2:])) for row in part(seed)]))
