"""The bike curve with dowhy.gcm: automatic mechanisms, and its default bootstrap. Usage: bike_dowhy.py DAY_CSV"""

import sys

import networkx as nx
import numpy as np
import pandas as pd
from dowhy import gcm

PARENTS = {
    "weathersit": ["season"],
    "temp": ["season"],
    "hum": ["weathersit"],
    "windspeed": ["weathersit"],
    "atemp": ["temp", "hum", "windspeed"],
    "cnt": ["workingday", "weathersit", "windspeed", "atemp"],
}


def curve(model, temperatures):
    draws = (
        gcm.interventional_samples(model, {"temp": lambda _, t=t: t}, num_samples_to_draw=1000) for t in temperatures
    )
    return np.array([each["cnt"].mean() for each in draws])


if __name__ == "__main__":
    gcm.config.disable_progress_bars()
    graph = nx.DiGraph((parent, child) for child, parents in PARENTS.items() for parent in parents)
    days = pd.read_csv(sys.argv[1])[list(graph)].astype({"season": str, "workingday": str, "weathersit": str})
    model = gcm.StructuralCausalModel(graph)
    gcm.auto.assign_causal_mechanisms(model, days)
    grid = np.linspace(*days.temp.quantile([0.01, 0.99]), 20)
    print(gcm.confidence_intervals(gcm.fit_and_compute(curve, model, days, temperatures=grid)))
