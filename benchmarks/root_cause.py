"""How often a planted delay ranks first, and how long it takes. Usage: root_cause.py [PYTHON_WITH_DOWHY [REQUESTS]]

Both tools learn from examples/latency.csv, and attribute the website's latency in the same requests. Each request is
drawn from examples/latency_truth.dcg, with a delay of 30 to 60 ms added to one service. Times are of whole processes.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import DCGL, measured
from paths import ROOT

import dcgl

EXAMPLES = ROOT / "examples"


def slow_requests(count):
    truth, rng = dcgl.load(EXAMPLES / "latency_truth.dcg").fit(), np.random.default_rng(0)
    services = list(truth.sample(1))
    planted = [services[index % len(services)] for index in range(count)]
    delays = [f"{service} = {service} + {rng.uniform(30, 60)}" for service in planted]
    return planted, pd.concat(truth.sample(1, do=delay, seed=100 + index) for index, delay in enumerate(delays))


def ours(requests):
    query = f"anomaly_due_to(n, website, r) for r in rows('{requests}') for n in ancestors(website)"
    run = measured("dcgl", [*DCGL, "run", EXAMPLES / "latency.dcg", "-q", query, "--json"])
    (answer,) = json.loads("".join(run.output))["queries"]
    results = pd.DataFrame({**result["at"], "value": result["value"]} for result in answer["results"])
    return results.pivot(index="r", columns="n", values="value"), run.seconds


def theirs(peer, requests):
    run = measured("dowhy.gcm", [peer, ROOT / "benchmarks/root_cause_dowhy.py", EXAMPLES / "latency.csv", requests])
    return pd.DataFrame(json.loads("".join(run.output))), run.seconds


def main(peer=None, count=40):
    planted, table = slow_requests(int(count))
    with tempfile.TemporaryDirectory() as scratch:
        table.to_csv(requests := Path(scratch) / "requests.csv", index=False)
        runs = {"dcgl": ours(requests)} | ({"dowhy.gcm": theirs(peer, requests)} if peer else {})
    for name, (shares, seconds) in runs.items():
        first = (shares.idxmax(axis=1) == planted).sum()
        print(f"{name:10} ranks it first in {first} of {len(planted)}, in {seconds:.1f} s")
    if peer:
        print(f"dcgl is {runs['dowhy.gcm'][1] / runs['dcgl'][1]:.1f} times as fast")


if __name__ == "__main__":
    main(*sys.argv[1:])
