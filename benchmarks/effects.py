"""Errors of treatment effects on IHDP, Jobs, ACIC 2016 and random surfaces, with defaults, beside other estimators.

Usage: effects.py [ihdp] [jobs] [acic] [smooth] [boxes] [terms] [--peers PYTHON] [--tables N] [--log FILE]

Results are added to the log as they come, so a run that was stopped goes on where it was.
"""

import argparse
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from effect_tables import SIZES, numbers, scores, table
from harness import adjusted_model, run_peer, use_one_core
from result_log import ResultLog

import dcgl
from dcgl.nn.members import Members


def with_dcgl(name, train, test, folder):
    """Each way of estimating the test rows' effects, and the time of a fit with the first of them."""
    names = ", ".join(column for column in train if column not in ("t", "y"))
    model, rows = Path(folder, "model.dcg"), Path(folder, "test.csv")
    model.write_text(adjusted_model(names))
    test.to_csv(rows, index=False)
    start = time.process_time()
    fit = dcgl.load(model).fit(train)
    units = fit.query(f"E(y[t = 1] - y[t = 0] | r) for r in rows('{rows}', {names})")
    estimates = {"dcgl": {"effects": units.value, "seconds": time.process_time() - start, "intervals": units.interval}}
    if name not in ("ihdp", "jobs"):
        average = fit.query("ate(t, y)")
        estimates["dcgl"] |= {"average": average.value, "interval": average.interval}
        return estimates
    estimates["dcgl, with the factual outcome"] = {
        "effects": fit.query(f"E(y[t = 1] - y[t = 0] | r) for r in rows('{rows}')").value
    }
    columns = {column: torch.tensor(test[column].to_numpy(float)).view(1, 1, -1) for column in test}
    key = fit.store.own_keys["y"]
    factor = fit.store.get(key)
    worlds = [columns | {"t": 0 * columns["t"] + arm} for arm in (0, 1)]
    with torch.no_grad():
        control, treated = (factor([world[name] for name in key.predictors], {}, Members()).mean for world in worlds)
    estimates["dcgl, one member"] = {"effects": (treated - control)[0, 0].numpy()}
    return estimates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SIZES))
    parser.add_argument("--peers", help="a Python with dowhy, econml, doubleml and lightgbm")
    parser.add_argument("--tables", type=int, default=0, help="how many of each")
    parser.add_argument("--log", type=Path, default=Path("build/effects.jsonl"))
    options = parser.parse_args()
    use_one_core()
    log = ResultLog(options.log)
    for name in options.names:
        for number in log.missing(name, "dcgl", numbers(name, options.tables)):
            train, test, truth = table(name, number)
            with tempfile.TemporaryDirectory() as folder:
                estimates = with_dcgl(name, train, test, folder)
            for method, estimate in estimates.items():
                figures = scores(name, estimate, test, truth) | {"seconds": estimate.get("seconds")}
                log.add(name, number, method, figures)
        if options.peers:
            run_peer(options.peers, "effects_peers.py", name, options.tables, options.log)
    results = pd.DataFrame(log.read())
    for name in options.names:
        lines = results[results.name == name].drop(columns="name").dropna(axis=1, how="all")
        if len(trees := lines[lines.method == "boosted trees"]) and name != "jobs":
            lines["over boosted trees"] = lines["root PEHE"] / lines.number.map(trees.set_index("number")["root PEHE"])
        groups = lines.drop(columns="number").groupby("method", sort=False)
        metric = "ATT error" if name == "jobs" else "root PEHE"
        means = groups.mean().assign(tables=groups.size(), **{f"its standard error ({metric})": groups[metric].sem()})
        print(f"\n{name}\n{means.round(3).to_string()}")


if __name__ == "__main__":
    main()
