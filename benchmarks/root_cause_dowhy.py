"""The latency attribution with dowhy.gcm's defaults. Usage: root_cause_dowhy.py TABLE_CSV REQUESTS_CSV"""

import json
import sys

import networkx as nx
import pandas as pd
from dowhy import gcm

PARENTS = {
    "cache": ["product_db"],
    "auth": ["customer_db"],
    "orders": ["order_db"],
    "catalog": ["shipping", "cache"],
    "api": ["auth", "orders", "catalog"],
    "website": ["api", "auth"],
}

if __name__ == "__main__":
    gcm.config.disable_progress_bars()
    gcm.util.general.set_random_seed(0)
    table, requests = map(pd.read_csv, sys.argv[1:])
    graph = nx.DiGraph((parent, child) for child, parents in PARENTS.items() for parent in parents)
    model = gcm.InvertibleStructuralCausalModel(graph)
    gcm.auto.assign_causal_mechanisms(model, table)
    gcm.fit(model, table)
    shares = gcm.attribute_anomalies(model, "website", requests)
    print(json.dumps({node: each.tolist() for node, each in shares.items()}))
