"""Before and after, and series: the public studies, coverage and tests in random tables, and speed beside the peers.

Usage: panels.py [PART...] [--studies N] [--seed N] [--peers PYTHON]
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from harness import DCGL, measured
from paths import DATA
from scipy import signal
from scipy.special import expit

import dcgl

PEER = Path(__file__).with_name("panels_peers.py")
PEERS = ("csdid", "csdid, without its bootstrap", "pyfixest")
PANEL = 'data "table.csv" panel id time period\n'
SERIES = 'data "table.csv" time period\n'


def noise(rng, shape, correlation):
    """AR(1) along the last axis, with Normal or t innovations, and a variance of 1."""
    size = (*shape[:-1], shape[-1] + 300)
    shocks = rng.normal(size=size) if rng.random() < 0.5 else rng.standard_t(5, size) * np.sqrt(3 / 5)
    return signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], shocks)[..., 300:]


def long_table(first, untreated, effects, **covariates):
    """From each unit's first treated period, and outcomes and effects as [units, periods]."""
    units, periods = np.indices(untreated.shape)
    since = periods - first[:, None]
    columns = {"id": units, "period": periods, "since": since, "t": 1 * (since >= 0), "effect": effects * (since >= 0)}
    columns |= {name: np.broadcast_to(values, untreated.shape) for name, values in covariates.items()}
    table = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
    return table.assign(y=untreated.ravel() + table.effect)


def effects_of(table, *more):
    """Queries, each with the mean effect in the rows that it asks about."""
    subsets = {"att(t, y)": "t == 1", "event_study(t, y, 1)": "since == 1", "event_study(t, y, -1)": "since == -1"}
    return {query: table.query(rows).effect.mean() for query, rows in (subsets | dict(more)).items()}


def staggered(rng, drift=0.0):
    """Effects differ by unit and grow, units enter late and lack rows, and larger ones are treated first."""
    units, periods = int(rng.choice([25, 60, 200, 600])), int(rng.integers(6, 13))
    level = rng.normal(size=(units, 1))
    first = rng.integers(2, periods, units).astype(float)
    first[rng.random(units) < expit(-0.5 - level[:, 0])] = np.inf
    scale = np.exp(rng.normal(0, 0.3, (units, 1)))
    untreated = (
        2 * level + rng.normal(size=periods).cumsum() + scale * noise(rng, (units, periods), rng.uniform(0, 0.95))
    )
    untreated += drift * np.isfinite(first)[:, None] * np.arange(periods)
    effects = rng.normal(1, 0.3, (units, 1)) * (1 + 0.5 * (np.arange(periods) - first.clip(max=99)[:, None]))
    table = long_table(first, untreated, effects)
    is_kept = (rng.random(len(table)) > rng.uniform(0, 0.25)) & (table.period >= rng.choice([0, 0, 1], units)[table.id])
    table = table[is_kept]
    shown = table[table.groupby("id").t.transform("min") == 0]
    return f"{PANEL}node t\nnode y <- t\nassume parallel(t -> y)", table, effects_of(shown)


def covariates(rng):
    """The trend and the chance of treatment both bend with one covariate, and another changes in time."""
    units, periods = int(rng.choice([300, 1000])), int(rng.integers(3, 7))
    x, z = rng.normal(size=(units, 1)), noise(rng, (units, periods), 0.7)
    bend = [x**2 - 1, 2 * np.abs(x) - 1.6, 2 * np.sin(2 * x)][rng.integers(3)]
    first = rng.integers(periods // 2, periods, units).astype(float)
    first[rng.random(units) > expit(-0.5 + 0.5 * x + 0.4 * bend.clip(max=3))[:, 0]] = np.inf
    untreated = 3 * x + z + (x + bend) * np.arange(periods) / 2 + noise(rng, z.shape, rng.uniform(0, 0.9))
    table = long_table(first, untreated, 1 + 0.5 * x + 0 * z, x=x, z=z)
    truths = effects_of(table, ("cate(t, y, x > 0.5 and t = 1)", "t == 1 and x > 0.5"))
    return f"{PANEL}node x, z\nnode t <- x\nnode y <- t, x, z\nassume parallel(t -> y)", table, truths


def few_treated(rng, treated=1, drift=0.0, design="parallel"):
    """Under `synthetic`, the units load on two drifting factors, and a treated one is a mix of three others."""
    units, periods = int(rng.integers(12, 50)) + treated, int(rng.integers(12, 36))
    first = np.where(np.arange(units) < treated, rng.integers(periods // 2, periods - 2), np.inf)
    untreated = rng.normal(size=(units, 1)) + rng.normal(size=periods).cumsum()
    if design == "synthetic":
        loadings = rng.normal(size=(units, 2))
        loadings[:treated] = rng.dirichlet(np.ones(3), treated) @ loadings[-3:]
        untreated += loadings @ rng.normal(0, 0.5, (2, periods)).cumsum(1)
    untreated += np.exp(rng.normal(0, 0.2, (units, 1))) * noise(rng, untreated.shape, rng.uniform(0, 0.9))
    untreated[:treated] += drift * np.arange(periods)
    table = long_table(first, untreated, 2 + 0.2 * np.arange(periods) + 0 * untreated)
    return f"{PANEL}node t\nnode y <- t\nassume {design}(t -> y)", table, effects_of(table)


def fixed_effects(rng):
    """A treatment that comes and goes, and is likelier in units and periods whose outcome is high anyway."""
    units, periods = np.indices((rng.choice([30, 60, 300]), rng.integers(3, 9)))
    level = 2 * rng.normal(size=(len(units), 1)) + rng.normal(size=units.shape[1])
    t = 1 * (rng.random(units.shape) < expit(level / 2))
    columns = {"id": units, "period": periods, "t": t, "y": level + t + noise(rng, units.shape, rng.uniform(0, 0.6))}
    table = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
    return f"{PANEL}node id, period, t\nnode y ~ Normal <- t, id, period", table, {"ate(t, y)": 1}


def switchback(rng):
    rows, run = int(rng.choice([600, 2000])), int(rng.choice([10, 25, 50, 100]))
    t = np.arange(rows) // run % 2 if rng.random() < 0.5 else rng.permutation(np.arange(rows // run) % 2).repeat(run)
    y = t + noise(rng, (rows,), rng.choice([0.5, 0.8, 0.95, 0.98])) + rng.choice([0, 1]) * rng.normal(size=rows)
    table = pd.DataFrame({"period": np.arange(rows), "t": t, "y": y}).sample(frac=1, random_state=rng)
    return f"{SERIES}node t\nnode y ~ Normal <- t", table, {"ate(t, y)": 1}


def one_series(rng):
    """A step in one series, beside a control series that drifts."""
    rows = int(rng.integers(100, 400))
    t, x = 1 * (np.arange(rows) >= 0.7 * rows), 2 * noise(rng, (rows,), 0.9)
    y = 2 * t + x + noise(rng, (rows,), rng.uniform(0, 0.8))
    table = pd.DataFrame({"period": np.arange(rows), "t": t, "x": x, "y": y})
    return f"{SERIES}node t, x\nnode y ~ Normal <- t, x", table, {"att(t, y)": 2, "E(x)": 0}


SIMULATIONS = {
    "staggered": staggered,
    "covariates": covariates,
    "one-treated": few_treated,
    "few-treated": lambda rng: few_treated(rng, int(rng.integers(2, 6))),
    "one-synthetic": lambda rng: few_treated(rng, design="synthetic"),
    "several-synthetic": lambda rng: few_treated(rng, int(rng.integers(2, 12)), design="synthetic"),
    "fixed-effects": fixed_effects,
    "switchback": switchback,
    "one-series": one_series,
    "false-parallel": lambda rng: staggered(rng, drift=0.5),
    "false-parallel-of-one": lambda rng: few_treated(rng, drift=1.0),
    "false-synthetic": lambda rng: few_treated(rng, drift=3.0, design="synthetic"),
}


def simulate(name, studies, seed):
    """`width` is the median of an interval's half over 1.96, against the root mean squared error."""
    results = []
    for study in range(studies):
        model, table, truths = SIMULATIONS[name](np.random.default_rng([seed, study]))
        fit = dcgl.parse(model).fit(table)
        for query, truth in truths.items():
            if np.isnan(truth):  # No row is asked about.
                continue
            answer = fit.query(query)
            low, high = answer.interval or (np.nan, np.nan)
            value = np.nan if answer.value is None else answer.value
            results.append((query, answer.verdict == "refused", value - truth, low - truth, high - truth))
    for query, rows in pd.DataFrame(results, columns=["query", "rejected", "error", "low", "high"]).groupby("query"):
        answered = rows.dropna()
        held, error = ((answered.low <= 0) & (answered.high >= 0)).mean(), np.sqrt((answered.error**2).mean())
        width = (answered.high - answered.low).median() / 3.92 / error
        figures = f"held {held:.3f}  bias {answered.error.mean():+.3f}  error {error:.3f}  width {width:.2f}"
        print(f"{name:22} {query:30} rejected {rows.rejected.sum()} of {len(rows)}  {figures}", flush=True)


def public(_):
    stores = pd.read_csv(DATA / "card_krueger/card_krueger.csv").reset_index()
    waves = pd.concat([stores.assign(wave=1, y=stores.fte), stores.assign(wave=2, y=stores.fte2)])
    counties = "panel countyreal time year\nnode lpop\nnode t from first_treat > 0 and year >= first_treat\n"
    studies = {
        "mpdta/mpdta": f"{counties}node y from lemp <- t\nassume parallel(t -> y)",
        "mpdta/mpdta, by population": f"{counties}node y from lemp <- t, lpop\nassume parallel(t -> y)",
        "card_krueger": "panel index time wave\nnode t from state * (wave = 2)\nnode y <- t\nassume parallel(t -> y)",
        "prop99/prop99": "panel State time Year\nnode t from treated\nnode y from PacksPerCapita <- t\n"
        "assume synthetic(t -> y)",
        "germany/germany": 'panel country time year\nnode t from country = "West Germany" and year >= 1990\n'
        "node y from gdp <- t\nassume synthetic(t -> y)",
        "causalimpact/arma": "time time\nnode X\nnode t from time >= 70\nnode y <- t, X",
    }
    for name, model in studies.items():
        table = waves if name == "card_krueger" else DATA / f"{name.partition(',')[0]}.csv"
        fit = dcgl.parse(f'data "table.csv" {model}').fit(table)
        effect = fit.query("att(t, y)")
        path = fit.query("event_study(t, y, k) for k in 0..3").value if "mpdta" in name else []
        print(f"{name:28} {effect.value:.4f} {np.round(effect.interval, 4)} {np.round(path, 3)}")


def speed(peers):
    rng = np.random.default_rng(0)
    first = rng.choice([3, 4, 5, 6, 7, 8, np.inf, np.inf, np.inf], 100_000)
    untreated = rng.normal(size=(len(first), 1)) + np.arange(10) / 5 + rng.normal(size=(len(first), 10))
    table = long_table(first, untreated, 1 + 0.2 * (np.arange(10) - first.clip(max=99)[:, None]))
    table["first"] = np.nan_to_num(first, posinf=0).astype(int)[table.id]
    with tempfile.TemporaryDirectory() as folder:
        path, model = Path(folder, "table.csv"), Path(folder, "model.dcg")
        table[["id", "period", "first", "t", "y"]].to_csv(path, index=False)
        model.write_text(f"{PANEL}node t\nnode y <- t\nassume parallel(t -> y)\nquery effect = att(t, y)\n")
        commands = {"dcgl": [*DCGL, "run", model]}
        commands |= {peer: [peers, PEER, peer, path] for peer in PEERS} if peers else {}
        for label, command in commands.items():
            runs = [measured(label, command, threads=1) for _ in range(1 if label == "pyfixest" else 3)]
            seconds, megabytes = np.median([run.cpu_seconds for run in runs]), max(run.megabytes for run in runs)
            print(f"{label:30}{seconds:6.1f} CPU seconds{megabytes:7.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of: public, speed, {', '.join(SIMULATIONS)}")
    parser.add_argument("--studies", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peers", help="a Python that has csdid and pyfixest")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", dcgl.DcglWarning)
    for part in arguments.parts or ["public", *SIMULATIONS, "speed"]:
        if part in SIMULATIONS:
            simulate(part, arguments.studies, arguments.seed)
        else:
            {"public": public, "speed": speed}[part](arguments.peers)
