"""Prints the seconds that dowhy.gcm takes over a task of scale.py. Usage: scale_dowhy.py fit|units TABLE"""

import sys
import time

import networkx as nx
import pandas as pd
from dowhy import gcm

PARENTS = {"c": "ab", "t": "ac", "m": "tb", "w": "cm", "y": "tmwa"}

if __name__ == "__main__":
    gcm.config.disable_progress_bars()
    task, table = sys.argv[1], pd.read_csv(sys.argv[2])
    graph = nx.DiGraph((parent, child) for child, parents in PARENTS.items() for parent in parents)
    model = gcm.InvertibleStructuralCausalModel(graph)
    start = time.perf_counter()
    gcm.auto.assign_causal_mechanisms(model, table)
    gcm.fit(model, table)
    if task == "units":
        start = time.perf_counter()
        gcm.counterfactual_samples(model, {"t": lambda t: 1 - t}, observed_data=table)
    print(time.perf_counter() - start)
