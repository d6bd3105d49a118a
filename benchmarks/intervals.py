"""How often 95% intervals hold the truth.

Every table's answers are added to the log as they come, so a run that was stopped goes on where it was. Several
processes may share one log if they are given different kinds or sizes.
"""

import argparse
import json
import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import binom

import dcgl

ADJUSTED = "node a, b, c\nnode t <- a, b, c\nnode y <- t, a, b, c"
DOSE = "node a, b\nnode t <- a, b\nnode y <- t, a, b"
POPULATION = 4_000_000


def coin(rng, logit):
    return (rng.random(len(logit)) < expit(logit)).astype(float)


def effects(t, y0, y1, a):
    """The usual questions on a binary treatment, each with its value in these rows."""
    return {
        "ate(t, y)": np.mean(y1 - y0),
        "att(t, y)": np.mean((y1 - y0)[t == 1]),
        "cate(t, y, a > 0.5)": np.mean((y1 - y0)[a > 0.5]),
        "E(y | do(t = 1)) / E(y | do(t = 0))": y1.mean() / y0.mean(),
    }


def adjusted(rng, rows, chance, outcome, model=ADJUSTED):
    a, b, c = rng.normal(size=(3, rows))
    t, noise = coin(rng, chance(a, b, c)), rng.normal(size=rows)
    y0, y1 = (outcome(arm, a, b, c, noise) for arm in (0, 1))
    return model, {"a": a, "b": b, "c": c, "t": t, "y": np.where(t, y1, y0)}, effects(t, y0, y1, a)


def strong_confounding(rng, rows):
    return adjusted(
        rng, rows, lambda a, b, c: a - 0.7 * b, lambda t, a, b, c, e: 10 + 3 * a - 2 * b + t * (1 + 0.3 * a) + e
    )


def poor_overlap(rng, rows):
    return adjusted(rng, rows, lambda a, b, c: 2.5 * a, lambda t, a, b, c, e: 5 + 2 * np.tanh(a) + 0.5 * b + t + e)


def nonlinear(rng, rows):
    return adjusted(
        rng,
        rows,
        lambda a, b, c: np.sin(2 * a) + 0.5 * (b**2 - 1),
        lambda t, a, b, c, e: 5 + np.sin(2 * a) + 0.5 * b**2 + 0.5 * a * c + t * (1 + np.tanh(a + c)) + e,
    )


def binary_outcome(rng, rows):
    return adjusted(rng, rows, lambda a, b, c: a, lambda t, a, b, c, e: 1.0 * (0.6 * t + 0.7 * a - 0.2 * b**2 > e))


def skewed_outcome(rng, rows):
    return adjusted(rng, rows, lambda a, b, c: a, lambda t, a, b, c, e: np.exp(0.4 * t + 0.4 * a + 0.6 * e) + b**2)


def no_effect(rng, rows):
    return adjusted(rng, rows, lambda a, b, c: a + 0.5 * np.abs(b) - 0.4, lambda t, a, b, c, e: 5 + a + np.abs(b) + e)


def clusters(rng, rows):
    """Whole sites of six are treated, and share much of their noise."""
    site = np.arange(rows) // 6
    own, shared = rng.normal(size=(2, site[-1] + 1))
    a, b, c = 0.7 * own[site] + 0.7 * rng.normal(size=rows), own[site], rng.normal(size=rows)
    t = coin(rng, 0.7 * own)[site]
    y0 = 5 + a + 0.5 * b + 0.7 * shared[site] + 0.7 * rng.normal(size=rows)
    columns = {"site": site, "a": a, "b": b, "c": c, "t": t, "y": y0 + t}
    return f'data "sites.csv" cluster site\n{ADJUSTED}', columns, effects(t, y0, y0 + 1, a)


def survey(rng, rows):
    """Those with a high `a`, who gain more, are three times as likely to be in the table."""
    model, columns, truths = adjusted(
        rng, 2 * rows, lambda a, b, c: 0.7 * b, lambda t, a, b, c, e: 5 + a + b + t * (1 + a) + e
    )
    chance = np.where(columns["a"] > 0, 0.75, 0.25)
    kept = rng.random(2 * rows) < chance
    columns = {name: each[kept] for name, each in (columns | {"w": 1 / chance}).items()}
    return f'data "people.csv" survey w\n{model}', columns, truths


def dose(rng, rows):
    a, b, noise = rng.normal(size=(3, rows))
    t = 0.6 * a + 0.3 * b + rng.normal(size=rows)

    def y(t):
        return 1.5 * np.sin(t) + a + 0.3 * t * b + 0.5 * b**2 + noise

    truths = {f"E(y | do(t = {at}))": y(at).mean() for at in (-1.5, 0, 1)} | {"shift(t, y)": np.mean(y(t + 1) - y(t))}
    return DOSE, {"a": a, "b": b, "t": t, "y": y(t)}, truths


def front_door(rng, rows):
    u, own, noise = rng.normal(size=(3, rows))
    t = coin(rng, 1.5 * u)

    def y(t):
        return 3 + (m := t + own) + 0.2 * m**2 + 1.5 * u + noise

    truths = {
        "ate(t, y)": np.mean(y(1) - y(0)),
        "E(y | do(t = 1))": y(1).mean(),
        "E(y | do(t = 1)) / E(y | do(t = 0))": y(1).mean() / y(0).mean(),
    }
    return "node t\nnode m <- t\nnode y <- m\nconfounder t <-> y", {"t": t, "m": t + own, "y": y(t)}, truths


def mediation(rng, rows):
    a, own, noise = rng.normal(size=(3, rows))
    t = coin(rng, 0.7 * a)

    def y(t, through):
        return t + 0.5 * (m := through + 0.5 * a + own) + 0.25 * m**2 + 0.3 * t * m + a + noise

    total, direct = np.mean(y(1, 1) - y(0, 0)), np.mean(y(1, 0) - y(0, 0))
    truths = {"ate(t, y)": total, "nde(t, m, y)": direct, "nie(t, m, y)": np.mean(y(0, 1) - y(0, 0))}
    model = "node a\nnode t <- a\nnode m <- t, a\nnode y <- t, m, a"
    columns = {"a": a, "t": t, "m": t + 0.5 * a + own, "y": y(t, t)}
    return model, columns, truths | {"nde(t, m, y) / ate(t, y)": direct / total}


KINDS = [
    strong_confounding, poor_overlap, nonlinear, binary_outcome, skewed_outcome, no_effect, clusters, survey, dose,
    front_door, mediation,
]  # fmt: skip


def measure(kind, rows, tables, log):
    done = {(each["kind"], each["rows"], each["table"]) for each in read(log)}
    wanted = [table for table in tables if (kind.__name__, rows, table) not in done]
    truths = kind(np.random.default_rng(0), POPULATION)[2] if wanted else {}
    for table in wanted:
        model, columns, _ = kind(np.random.default_rng([rows, table, KINDS.index(kind)]), rows)
        fit, lines = dcgl.parse(model).fit(pd.DataFrame(columns)), []
        for query, truth in truths.items():
            answer = fit.query(query)
            found = {
                "error": answer.value - truth,
                "low": answer.interval[0] - truth,
                "high": answer.interval[1] - truth,
            }
            lines.append(json.dumps({"kind": kind.__name__, "rows": rows, "table": table, "query": query} | found))
        with log.open("a") as file:
            file.write("".join(f"{line}\n" for line in lines))


def read(log):
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def summarise(log):
    results = pd.DataFrame(read(log))
    results = results.assign(held=(results.low <= 0) & (results.high >= 0), width=results.high - results.low)
    cells = results.groupby(["kind", "rows", "query"], sort=False).agg(
        tables=("held", "size"),
        held=("held", "sum"),
        bias=("error", "mean"),
        rmse=("error", lambda errors: np.sqrt(np.mean(errors**2))),
        width=("width", "mean"),
    )
    cells["width"] /= 2 * 1.96 * cells.rmse
    cells["p"] = binom.cdf(cells.held, cells.tables, 0.95)
    print(cells.round(3).to_string())
    by_kind = cells.groupby(["kind", "rows"], sort=False).agg({"held": "sum", "tables": "sum", "width": "mean"})
    print(by_kind.assign(held=by_kind.held / by_kind.tables).drop(columns="tables").unstack().round(3).to_string())
    print(f"\npooled: {results.held.sum()} of {len(results)} held the truth ({results.held.mean():.1%})")
    print(f"mean width over what the error warrants: {cells.width.mean():.2f}")
    print(f"cells that fail a binomial test at 0.05 / {len(cells)}: {(cells.p < 0.05 / len(cells)).sum()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=40)
    parser.add_argument("--first", type=int, default=0, help="the number of the first table")
    parser.add_argument("--rows", type=int, nargs="+", default=[300, 3000])
    parser.add_argument("--only", nargs="+", choices=[each.__name__ for each in KINDS])
    parser.add_argument("--log", type=Path, default=Path("build/intervals.jsonl"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", dcgl.DcglWarning)
    os.environ["DCGL_CACHE_MB"] = "0"
    options.log.parent.mkdir(exist_ok=True)
    for kind in KINDS:
        for rows in options.rows if kind.__name__ in (options.only or [kind.__name__]) else []:
            measure(kind, rows, range(options.first, options.first + options.tables), options.log)
    summarise(options.log)


if __name__ == "__main__":
    main()
