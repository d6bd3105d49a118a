"""How often 95% intervals hold the truth, on studies and questions that are drawn at random.

Each study's answers are added to the log as they come, so a run that was stopped goes on where it was.
"""

import argparse
import warnings
from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd
from random_studies import Study
from result_log import log_studies

import dcgl


def answers(seed):
    study, start = Study(seed), process_time()
    fit = dcgl.parse(study.model).fit(study.table())
    about = {name: str(getattr(study, name)) for name in ("treatment", "graph", "design", "outcome")}
    about |= {"seed": seed, "rows": study.rows, "fit seconds": process_time() - start}
    for key, (query, truth) in study.questions().items():
        kind = key.partition("/")[0]
        start = process_time()
        try:
            answer = fit.query(query)
        except dcgl.DcglError as error:
            yield about | {"kind": kind, "query": query, "verdict": "error", "flags": str(error)}
            continue
        low, high = answer.interval or (np.nan, np.nan)
        yield about | {
            "kind": kind,
            "query": query,
            "verdict": answer.verdict,
            "flags": " ".join(answer.flags),
            "seconds": process_time() - start,
            "value": answer.value,
            "low": low,
            "high": high,
            "truth": float(truth()),
        }


def figures(results):
    """`width` is that of the intervals over what their errors warrant: one over the root mean squared z-score."""
    plain = results[results.is_plain]
    return pd.Series(
        {
            "questions": len(results),
            "unflagged": results.is_plain.mean(),
            "held": plain.holds.mean(),
            "beyond 4 s.e.": (plain.z.abs() > 4).mean(),
            "width": 1 / np.sqrt((plain.z[plain.is_smooth] ** 2).mean()),
            "held if flagged": results.holds[~results.is_plain].mean(),
        }
    )


def read(log):
    results = pd.read_json(log, lines=True)
    results = results[results.verdict.isin(["identified", "assumed"]) & results.value.notna()]
    error = results.value - results.truth
    # An interval that is not symmetric has a standard error for each side.
    reach = np.where(error > 0, results.value - results.low, results.high - results.value)
    return results.assign(
        holds=(results.low <= results.truth + 1e-9) & (results.truth <= results.high + 1e-9),
        z=np.where(error.abs() < 1e-9, 0, error / np.maximum(reach / 1.96, 1e-12)),
        is_smooth=(error.abs() >= 1e-9) & (reach > 0),
        # Missing cells make a verdict `assumed` whatever the estimator does.
        is_plain=(results["flags"] == "") & ((results.verdict == "identified") | (results.design == "missing")),
    )


def summarise(log):
    results = read(log)
    results["size"] = pd.cut(results.rows, [0, 600, 2000, 7000, 25_000, 100_000])
    for by in ("kind", "graph", "treatment", "design", "outcome", "size"):
        print(results.groupby(by, observed=True).apply(figures).round(3).to_string(), end="\n\n")
    print(f"{results.seed.nunique()} studies\n{figures(results).round(4).to_string()}")
    print(f"flags:\n{results['flags'].value_counts().to_string()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=300)
    parser.add_argument("--first", type=int, default=10_000, help="the seed of the first study")
    parser.add_argument("--most-rows", type=int, default=100_000, help="leave out longer studies")
    parser.add_argument("--log", type=Path, default=Path("build/coverage.jsonl"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", dcgl.DcglWarning)
    seeds = range(options.first, options.first + options.studies)
    log_studies(options.log, [seed for seed in seeds if Study(seed).rows <= options.most_rows], answers)
    summarise(options.log)


if __name__ == "__main__":
    main()
