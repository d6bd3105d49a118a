"""The difference in survival at 24 months by a Cox model of lifelines, standardised. Usage: survival_peers.py TABLE

It has no interval: that takes a bootstrap, each replicate of which costs as much again.
"""

import sys
from time import process_time

import pandas as pd
from lifelines import CoxPHFitter

if __name__ == "__main__":
    table = pd.read_csv(sys.argv[1])
    start = process_time()
    model = CoxPHFitter().fit(table, "months", "died")
    control, treated = (model.predict_survival_function(table.assign(t=arm), [24]).to_numpy().mean() for arm in (0, 1))
    print(f"lifelines {treated - control:.4f} in {process_time() - start:.2f} s")
