"""Log-likelihoods of rows that the fit has not seen. Usage: densities.py [shapes] [bike] [hours] [--tables N]

`bike` and `hours` read ../shared. `hours` also trains a spline flow with zuko, which must be installed.
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from harness import use_one_core
from paths import DATA, ROOT
from scipy import stats
from scipy.special import expit

import dcgl

BIKE = DATA / "bike"
ROWS = 5000

SHAPES = {
    "two modes": lambda x, z: (0.5, stats.norm(x - 2, 0.5), stats.norm(x + 2, 0.5)),
    "two modes that move": lambda x, z: (expit(x + z), stats.norm(2 + np.sin(x), 0.4), stats.norm(z / 2 - 1, 0.7)),
    "heavy tails": lambda x, z: (1, stats.t(2.5, np.sin(2 * x) + z, 0.5)),
    "heavy and uneven": lambda x, z: (1, stats.t(3, x * z, 0.5 * np.exp(0.4 * x))),
    "skew that turns": lambda x, z: (1, stats.skewnorm(5 * np.tanh(2 * x), z, 1)),
}
"""The weight of the first part, and the one or two parts."""
PARENTS = {
    "temp": ["season"],
    "hum": ["weathersit"],
    "windspeed": ["weathersit"],
    "atemp": ["temp", "hum", "windspeed"],
    "cnt": ["workingday", "weathersit", "windspeed", "atemp"],
}
GRIDS = {"temp": 0.02, "atemp": 0.0152, "hum": 0.01, "windspeed": 0.0299, "casual": 1, "registered": 1}
"""The columns of hour.csv, and the steps to which they are rounded."""


def scored(model, train, test, targets, given=()):
    """The mean log-density of the targets in the test rows, the families, and the CPU seconds of the fit."""
    start = time.process_time()
    fit = dcgl.parse(model).fit(train)
    families = [node.family for node in fit.nodes if node.name in targets]  # Reading the nodes fits them.
    seconds = time.process_time() - start
    events = [", ".join(f"{name} = r.{name}" for name in names) for names in (targets, given) if names]
    with tempfile.TemporaryDirectory() as folder:
        test.to_csv(path := Path(folder, "test.csv"), index=False)
        values = fit.query(f'logdensity({" | ".join(events)}) for r in rows("{path.as_posix()}")').value
    return np.mean(values), families, seconds


def drawn(shape, rng, rows):
    x, z = rng.normal(size=(2, rows))
    weight, *parts = shape(x, z)
    first, last = parts[0], parts[-1]
    y = np.where(rng.random(rows) < weight, *(part.rvs(size=rows, random_state=rng) for part in (first, last)))
    return pd.DataFrame({"x": x, "z": z, "y": y}), np.log(weight * first.pdf(y) + (1 - weight) * last.pdf(y)).mean()


def shapes(tables):
    print(f"nats a row under the truth: {ROWS:,} rows, mean and worst of {tables}")
    for name, shape in SHAPES.items():
        results = []
        for seed in range(tables):
            rng = np.random.default_rng([4, seed])
            (train, _), (test, truth) = drawn(shape, rng, ROWS), drawn(shape, rng, 3000)
            loglk, (family,), seconds = scored("node x, z\nnode y <- x, z", train, test, ["y"], ["x", "z"])
            results.append((truth - loglk, seconds, family))
        gaps, seconds, families = zip(*results, strict=True)
        print(f"{name:22}{np.mean(gaps):7.3f}{max(gaps):7.3f}{np.mean(seconds):6.1f} s  {', '.join(set(families))}")


def linear_gaussian(days, held):
    total = 0
    for name, parents in PARENTS.items():
        nominal = [each for each in parents if each in ("season", "weathersit")]
        design = pd.get_dummies(days[parents], columns=nominal, drop_first=True).assign(one=1).to_numpy(float)
        residuals = days[name].to_numpy() - design @ np.linalg.lstsq(design[~held], days[name][~held])[0]
        total += stats.norm(0, residuals[~held].std()).logpdf(residuals[held]).mean()
    return total


def bike(tables):
    days = pd.read_csv(BIKE / "day.csv").query("hum > 0 and atemp > temp - 0.3")
    model, fold = (ROOT / "examples/bike.dcg").read_text("utf-8"), np.random.default_rng(0).permutation(len(days)) % 5
    print(f"bike, {len(days)} days: nats a row of the five continuous nodes, in each fifth that is held out")
    gains = []
    for held in (fold == index for index in range(5)):
        ours, families, _ = scored(model, days[~held], days[held], [*PARENTS], ["season", "workingday", "weathersit"])
        gains.append(ours - (plain := linear_gaussian(days, held)))
        print(f"dcgl {ours:7.3f}  linear-Gaussian {plain:7.3f}  gain {gains[-1]:6.3f}  {', '.join(families)}")
    print(f"mean gain {np.mean(gains):.3f}")


def spline_flow(train, test, epochs=60):
    """An autoregressive neural spline flow, stopped on a tenth of the training rows."""
    import zuko

    torch.manual_seed(0)
    start, centre, scale = time.process_time(), train.mean(), train.std()
    train, test = (torch.tensor(((each - centre) / scale).to_numpy(), dtype=torch.float32) for each in (train, test))
    check, train = train.tensor_split([len(train) // 10])
    flow = zuko.flows.NSF(train.shape[1], transforms=3, hidden_features=(64, 64))
    optimiser, best = torch.optim.Adam(flow.parameters(), 3e-3), (-np.inf, flow)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for _ in range(epochs):
        for batch in train[torch.randperm(len(train))].split(256):
            optimiser.zero_grad()
            (-flow().log_prob(batch).mean()).backward()
            optimiser.step()
        schedule.step()
        if (score := flow().log_prob(check).mean().item()) > best[0]:
            best = score, copy.deepcopy(flow)
    return best[1]().log_prob(test).mean().item() - np.log(scale).sum(), time.process_time() - start


def hours(tables):
    """As the paper does with POWER: rounded columns are spread over their steps, and the graph is complete."""
    rng, table = np.random.default_rng(0), pd.read_csv(BIKE / "hour.csv")[[*GRIDS]]
    table = (table + rng.random(table.shape) * [*GRIDS.values()]).sample(frac=1, random_state=0)
    test, train, names = table[: len(table) // 10], table[len(table) // 10 :], [*GRIDS]
    print(f"hour.csv, six columns: nats a row in {len(test):,} held-out rows, and CPU seconds")
    lines = [f"node {name} {'<- ' * bool(at)}{', '.join(names[:at])}" for at, name in enumerate(names)]
    loglk, families, seconds = scored("\n".join(lines), train, test, names)
    print(f"{'dcgl':18}{loglk:8.3f}{seconds:7.0f}  {', '.join(families)}", flush=True)
    print("{:18}{:8.3f}{:7.0f}".format("zuko NSF", *spline_flow(train, test)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["shapes", "bike", "hours"])
    parser.add_argument("--tables", type=int, default=3)
    arguments = parser.parse_args()
    use_one_core()
    for part in arguments.parts:
        {"shapes": shapes, "bike": bike, "hours": hours}[part](arguments.tables)
