"""Treatments over time: the `gformula` tables beside pygformula, and intervals in studies that are drawn at random.

Each study's answers are added to the log as they come, so a run that was stopped goes on where it was.
"""

import argparse
import json
import warnings
from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd
from harness import run_peer
from paths import DATA
from result_log import log_studies
from scipy.special import expit

import dcgl

TABLES = DATA / "gformula"
GFORMULA = """
data "{path}" panel id time t0
node L3, t0
node L1 <- lag(A), lag(A, 2), lag(L1), lag(L2), L3, t0
node L2 <- lag(A), L1, lag(L1), lag(L2), L3, t0
node A <- lag(A), L1, L2, lag(L1), lag(L2), L3, t0
{competing}
node Y ~ Event <- {earlier}A, L1, L2, L3, lag(A), lag(L1), lag(L2), t0
query risk = P(Y@6 = 1 | do(A = a)) for a in [0, 1]
"""
STRATEGIES = {
    "drug = 1": lambda month, marker: 1,
    "drug = 0": lambda month, marker: 0,
    "drug = marker > 0.5": lambda month, marker: marker > 0.5,
    "drug@8 = 1": lambda month, marker: 1 if month == 8 else None,
}
"""What each assigns. None leaves the treatment as it comes."""

NOISES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.exponential(size=size) - 1,
    "heavy": lambda rng, size: 0.8 * rng.standard_t(5, size),
}


class Study:
    """A marker that the last treatment moves and the next one follows, with an event or a number as the outcome.

    The strengths, curves, noise, drift, censoring, a competing event and a hidden lasting cause are drawn at random.
    """

    def __init__(self, seed, periods=12, confounded=0.15):
        rng = np.random.default_rng(seed)
        self.seed, self.periods, self.units = seed, periods, int(rng.choice([300, 1000, 3000]))
        self.outcome = rng.choice(["event", "event", "competing", "number"])
        self.noise = rng.choice([*NOISES])
        self.memory, self.response = rng.uniform(0.3, 0.8), rng.uniform(0.3, 1)
        self.selection, self.habit = rng.uniform(0.4, 1.3), rng.uniform(0, 2.5)
        self.effect, self.harm, self.base = rng.uniform(-0.8, 0.3), rng.uniform(0.2, 0.7), rng.uniform(-4, -2.8)
        self.curve, self.interaction, self.drift, self.dropout = rng.uniform(0.2, 0.5, 4) * (rng.random(4) < 0.5)
        self.hidden = rng.uniform(0.3, 0.7) * (rng.random() < confounded)

    @property
    def model(self):
        month = ", month" if self.drift else ""
        outcome = {
            "event": f"node y ~ Event <- drug, marker, age{month}",
            "competing": f"node other ~ Event <- drug, age\nnode y ~ Event <- other, drug, marker, age{month}",
            "number": f"node y <- lag(y), drug, marker, age{month}",
        }
        return f"""
data "table.csv" panel id time month
node age, month
node marker <- lag(marker), lag(drug), age
node drug <- marker, lag(drug), age
{outcome[self.outcome]}
{"confounder marker <-> y" if self.hidden else ""}
"""

    def histories(self, units, rng, strategy=None):
        """The columns in each period, and which units have a row. Under a strategy nobody drops out."""
        age, lasting = rng.normal(size=units), self.hidden * rng.normal(size=units)
        marker, drug, y = rng.normal(size=units), np.zeros(units), np.zeros(units)
        is_seen = np.ones(units, dtype=bool)
        for month in range(self.periods):
            bend = self.curve * np.tanh(2 * marker)
            marker = 0.3 + self.memory * marker - bend - self.response * drug + 0.3 * age + lasting
            marker += 0.8 * NOISES[self.noise](rng, units)
            drug = 1.0 * (rng.random(units) < expit(self.selection * marker + self.habit * (drug - 0.5) - 0.2 * age))
            if strategy and (assigned := strategy(month, marker)) is not None:
                drug = np.ones(units) * assigned
            level = self.harm * marker + drug * (self.effect + self.interaction * np.tanh(marker)) + 0.2 * age + lasting
            level += self.curve * np.abs(marker) + self.drift * np.sin(month / 2)
            other = (rng.random(units) < expit(-3.7 + 0.4 * age + 0.3 * drug)) & (self.outcome == "competing")
            if self.outcome == "number":
                y = 0.4 * y + level + rng.normal(size=units)
            else:
                y = np.where(other, np.nan, rng.random(units) < expit(self.base + level))
            columns = {"age": age, "marker": marker, "drug": drug, "other": 1 * other, "y": y}
            yield {"id": np.arange(units), "month": month} | columns, is_seen
            is_seen = is_seen & ((y == 0) | (self.outcome == "number"))
            is_seen &= rng.random(units) >= (not strategy) * self.dropout * expit(marker - drug - 2)

    def table(self):
        periods = self.histories(self.units, np.random.default_rng([self.seed, 1]))
        return pd.concat(pd.DataFrame(columns)[is_seen] for columns, is_seen in periods)

    def truth(self, strategy, units=150_000):
        periods = self.histories(units, np.random.default_rng([self.seed, 2]), STRATEGIES[strategy])
        totals = [np.nansum(columns["y"][is_seen]) for columns, is_seen in periods]
        return (totals[-1] if self.outcome == "number" else sum(totals)) / units


def answers(seed, confounded):
    study = Study(seed, confounded=confounded)
    fit = dcgl.parse(study.model).fit(study.table())
    truths = {f"E(y@11 | do({strategy}))": study.truth(strategy) for strategy in STRATEGIES}
    always, never, *_ = truths
    truths[f"{always} - {never}"] = truths[always] - truths[never]
    about = {"seed": seed, "units": study.units, "outcome": str(study.outcome), "hidden": bool(study.hidden)}
    for query, truth in truths.items():
        start, answer = process_time(), fit.query(query)
        low, high = answer.interval
        found = {"value": answer.value, "low": low, "high": high, "flags": " ".join(answer.flags)}
        yield about | found | {"query": query, "truth": truth, "seconds": process_time() - start}


def figures(results):
    """`width` is that of the intervals over what their errors warrant: one over the root mean squared z-score."""
    z = (results.value - results.truth) / ((results.high - results.low) / 3.92)
    held = ((results.low <= results.truth) & (results.truth <= results.high)).mean()
    shares = {
        "held": held,
        "mean z": z.mean(),
        "width": (z**2).mean() ** -0.5,
        "flagged": (results["flags"] != "").mean(),
    }
    return pd.Series({"questions": len(results), **shares, "seconds": results.seconds.mean()})


def coverage(first, studies, confounded, log):
    log_studies(log, range(first, first + studies), lambda seed: answers(seed, confounded))
    results = pd.read_json(log, lines=True)
    for by in ("query", "outcome", "units", "hidden"):
        print(results.groupby(by).apply(figures).round(3).to_string(), end="\n\n")
    print(f"{results.seed.nunique()} studies\n{figures(results).round(3).to_string()}")


def public_tables(folder, peers):
    dcgl.parse("node x ~ Normal(0, 1)").fit().query("E(x)")  # neither tool's imports are timed
    for name, competing in (("basicdata_nocomp.csv", ""), ("basicdata.csv", "node D ~ Event <- A, L1, L2, L3, t0")):
        model = GFORMULA.format(path=folder / name, competing=competing, earlier="D, " * bool(competing))
        start = process_time()
        risks = dcgl.parse(model).fit().run()["risk"].to_frame()
        print(f"{name}: dcgl, {process_time() - start:.1f} s\n{risks.round(3).to_string()}")
        if peers:
            peer = json.loads(run_peer(peers, "feedback_peers.py", folder / name))
            print(f"pygformula, {peer['seconds']:.1f} s\n{pd.DataFrame(peer['results']).to_string()}")


def scaling():
    for periods in (6, 12, 30, 60):
        study = Study(0, periods)
        study.units, study.outcome, study.hidden, study.base = 1000, "event", 0, -5
        fit = dcgl.parse(study.model).fit(study.table())
        _, start = fit.nodes, process_time()
        fit.query(f"P(y@m = 1 | do(drug = 1)) for m in 0..{periods - 1}")
        print(f"{periods} periods: the risk curve takes {process_time() - start:.1f} s after the fit")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["tables", "coverage", "scaling"])
    parser.add_argument("--tables", type=Path, default=TABLES)
    parser.add_argument("--peers", help="a Python that has pygformula")
    parser.add_argument("--studies", type=int, default=100)
    parser.add_argument("--first", type=int, default=1000, help="the seed of the first study")
    parser.add_argument("--confounded", type=float, default=0.15, help="the share of studies with a hidden cause")
    parser.add_argument("--log", type=Path, default=Path("build/feedback.jsonl"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", dcgl.DcglWarning)
    if options.part == "tables":
        public_tables(options.tables, options.peers)
    elif options.part == "coverage":
        coverage(options.first, options.studies, options.confounded, options.log)
    else:
        scaling()


if __name__ == "__main__":
    main()
