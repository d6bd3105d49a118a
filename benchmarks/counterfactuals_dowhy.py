"""The units of counterfactuals.py with dowhy.gcm's automatic mechanisms. Usage: counterfactuals_dowhy.py TABLE UNITS"""

import sys

import networkx as nx
import pandas as pd
from dowhy import gcm

if __name__ == "__main__":
    gcm.config.disable_progress_bars()
    gcm.config.set_default_n_jobs(1)
    gcm.util.general.set_random_seed(0)
    table, units = map(pd.read_csv, sys.argv[1:])
    model = gcm.InvertibleStructuralCausalModel(
        nx.DiGraph([("x", "t"), ("t", "m"), ("x", "y"), ("t", "y"), ("m", "y")])
    )
    gcm.auto.assign_causal_mechanisms(model, table)
    gcm.fit(model, table)
    print(*gcm.counterfactual_samples(model, {"t": lambda t: t + 1}, observed_data=units)["y"], sep="\n")
