"""Treatment effects where the arms hardly overlap: RealCause's LaLonde tables, ACIC 2017 and random tables.

Usage: overlap.py [psid] [cps] [acic2017] [random] [--peers PYTHON] [--tables N | --numbers N ...] [--log FILE]

Results are added to the log as they come, so a run that was stopped goes on where it was. RealCause's ATE error is
relative, and the random tables' errors are in standard deviations of the mean without treatment.
"""

import argparse
import tempfile
import time
from pathlib import Path

import pandas as pd
from harness import adjusted_model, run_peer, use_one_core
from overlap_tables import SIZES, scores, study
from result_log import ResultLog

import dcgl


def with_dcgl(table, folder):
    """The time is that of the fit to all the rows, with its average effect."""
    names = ", ".join(column for column in table.rows if column not in ("t", "y"))
    model, rows = dcgl.parse(adjusted_model(names)), Path(folder, "test.csv")
    table.test.to_csv(rows, index=False)
    start = time.process_time()
    fit = model.fit(table.rows)
    average = fit.query("ate(t, y)")
    estimate = {"average": average.value, "interval": average.interval, "seconds": time.process_time() - start}
    fit = model.fit(table.rows[~table.is_test]) if table.is_held_out else fit
    units = fit.query(f"E(y[t = 1] - y[t = 0] | r) for r in rows('{rows}', {names})")
    return estimate | {"effects": units.value, "intervals": units.interval}


def report(name, results):
    """The means for each method, and dcgl's for each kind of table."""
    results = results.drop(columns=["name", "number"]).dropna(axis=1, how="all")
    by_method = results.groupby("method", sort=False)
    print(f"\n{name}\n{by_method.mean(numeric_only=True).assign(tables=by_method.size()).round(3).to_string()}")
    for kind in results.select_dtypes(exclude="number").columns.drop("method"):
        print(results[results.method == "dcgl"].groupby(kind).mean(numeric_only=True).round(3).to_string())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SIZES))
    parser.add_argument("--peers", help="a Python with doubleml, econml, lightgbm and scikit-learn")
    parser.add_argument("--tables", type=int, default=32, help="at most so many of each")
    parser.add_argument("--numbers", type=int, nargs="+", help="only these tables, counted from 0")
    parser.add_argument("--log", type=Path, default=Path("build/overlap.jsonl"))
    options = parser.parse_args()
    use_one_core()
    log = ResultLog(options.log)
    for name in options.names:
        numbers = [number for number in options.numbers or range(options.tables) if number < SIZES[name]]
        for number in log.missing(name, "dcgl", numbers):
            table = study(name, number)
            with tempfile.TemporaryDirectory() as folder:
                log.add(name, number, "dcgl", table.kinds | scores(with_dcgl(table, folder), table))
        if options.peers:
            run_peer(options.peers, "overlap_peers.py", name, options.log, *numbers)
    results = pd.DataFrame(log.read())
    for name in options.names:
        report(name, results[results.name == name])


if __name__ == "__main__":
    main()
