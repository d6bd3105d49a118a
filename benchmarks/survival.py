"""Censored times: the public tables, how often 95% intervals hold in random studies, and the time that an answer takes.

Usage: survival.py tables | survival.py coverage FIRST_SEED STUDIES LOG | survival.py speed ROWS PEER_PYTHON
"""

import sys
import tempfile
import warnings
from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd
from harness import run_peer
from paths import DATA
from result_log import log_studies
from survival_studies import SurvivalStudy

import dcgl

NHEFS = """
node sex, race, age, smokeintensity, smokeyrs, wt71
node education, exercise, active ~ Categorical
group baseline = sex, race, age, smokeintensity, smokeyrs, wt71, education, exercise, active
node quit from qsmk <- baseline
node months from survtime censored death = 0 <- quit, baseline
query alive = P(months > 120 | do(quit = q)) for q in [0, 1]
"""
ROTTERDAM = """
node year, age, meno, size, grade, nodes, pgr, er, hormon
group baseline = year, age, meno, size, grade, nodes, pgr, er, hormon
node chemo <- baseline
node days from min(rtime, dtime) censored recur = 0 and death = 0 <- chemo, baseline
query gain   = ate(chemo, days > 1826)
query linear = ate(chemo, days > 1826) with conditioner = linear
"""
MGUS = """
node sex
node months from ptime censored pstat = 0 and death = 0 <- sex
node progressed from pstat <- months, sex
query risk = P(months <= 120, progressed = p | sex = s) for s in ["F", "M"] for p in [1, 0]
"""


def tables():
    for name, model in {"nhefs_survival": NHEFS, "rotterdam": ROTTERDAM, "mgus2": MGUS}.items():
        for query, answer in dcgl.parse(model).fit(DATA / name / f"{name}.csv").run().items():
            print(name, query, np.round(answer.value, 4), np.round(answer.interval, 3).tolist(), *answer.flags)


def answers(seed):
    study = SurvivalStudy(seed)
    fit = dcgl.parse(study.model).fit(study.table())
    for kind, (query, truth) in study.questions().items():
        answer = fit.query(query)
        about = {"seed": seed, "rows": study.rows, "kind": kind, "flags": " ".join(answer.flags)}
        if answer.verdict == "refused":
            yield about
            continue
        low, high = np.array(answer.band if kind == "band" else answer.interval, dtype=float).T
        score = np.mean((np.array(answer.value) - truth) / (high - low + 1e-12) * 2 * 1.96)
        yield about | {"holds": float(np.all((low <= truth) & (truth <= high))), "z": score}


def coverage(first, studies, log):
    """Each study's answers are added to the log, and the figures are those of the whole log."""
    log_studies(Path(log), range(int(first), int(first) + int(studies)), answers)
    results = pd.read_json(log, lines=True)
    figures = {"answers": ("holds", "count"), "hold": ("holds", "mean"), "mean_z": ("z", "mean"), "sd_z": ("z", "std")}
    print(pd.concat([results, results.assign(kind="all")]).groupby("kind", sort=False).agg(**figures).round(3))
    print(f"refused: {results.holds.isna().sum()}; flagged: {(results['flags'] != '').sum()}")


def speed(rows, peer):
    study = SurvivalStudy(1, int(rows), covariates=5)
    table, (query, truth) = study.table(), study.questions()["difference"]
    dcgl.parse("node t\nnode died <- t").fit(table).query("ate(t, died)")  # Imports are not timed.
    start = process_time()
    answer = dcgl.parse(study.model).fit(table).query(query)
    print(
        f"truth {truth:.4f}; dcgl {answer.value:.4f} {np.round(answer.interval, 4)} in {process_time() - start:.1f} s"
    )
    with tempfile.TemporaryDirectory() as folder:
        table.drop(columns="cause").to_csv(path := Path(folder) / "study.csv", index=False)
        print(run_peer(peer, "survival_peers.py", path), end="")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"tables": tables, "coverage": coverage, "speed": speed}[sys.argv[1]](*sys.argv[2:])
