"""Prints the seconds that dowhy.gcm takes for the unit counterfactuals of scale.py. Usage: scale_dowhy.py TABLE"""

import sys
import time

import networkx as nx
import pandas as pd
from dowhy import gcm

PARENTS = {"c": "ab", "t": "ac", "m": "tb", "w": "cm", "y": "tmwa"}

if __name__ == "__main__":
    gcm.config.disable_progress_bars()
    table = pd.read_csv(sys.argv[1])
    graph = nx.DiGraph((parent, child) for child, parents in PARENTS.items() for parent in parents)
    model = gcm.InvertibleStructuralCausalModel(graph)
    gcm.auto.assign_causal_mechanisms(model, table)
    gcm.fit(model, table)
    start = time.perf_counter()
    gcm.counterfactual_samples(model, {"t": lambda t: 1 - t}, observed_data=table)
    print(time.perf_counter() - start)
