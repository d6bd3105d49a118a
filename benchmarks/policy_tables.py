"""The tables of policies.py. This needs only NumPy and pandas, so that the other tools can read them too."""

import numpy as np
import pandas as pd
from paths import DATA

HILLSTROM = DATA / "hillstrom/hillstrom.csv.gz"
CUSTOMER = ["recency", "history", "mens", "womens", "zip_code", "newbie", "channel"]
EMAILS = ["Mens E-Mail", "Womens E-Mail"]
SHAPES = ("steps", "linear", "curved")


def surface(shape, columns, rng):
    """A random function of the covariates, with a standard deviation of about 1."""
    a, b, c = rng.choice(columns, 3, replace=False)
    if shape == "steps":
        cuts, heights = rng.uniform(-0.7, 0.7, 3), rng.uniform(0.5, 1.5, 4) * [1, -1, 1, -1]
        return lambda x: np.where(
            x[:, a] < cuts[0], np.where(x[:, b] < cuts[1], *heights[:2]), np.where(x[:, c] < cuts[2], *heights[2:])
        )
    slopes = rng.normal(size=3)
    slopes /= np.linalg.norm(slopes)
    if shape == "linear":
        return lambda x: x[:, [a, b, c]] @ slopes
    return lambda x: np.column_stack([1.4 * np.sin(2 * x[:, a]), x[:, b] * x[:, c], x[:, b] ** 2 - 1]) @ slopes


def simulated(seed, rows=6000, effect=0.7, columns=None, is_constant=False):
    """A confounded study with two or three arms; new rows; and their true gains from each arm, [new rows, arms]."""
    rng = np.random.default_rng([seed, 18])
    columns, arms = columns or int(rng.integers(4, 11)), int(rng.choice([2, 2, 3]))
    x, new = rng.normal(size=(rows, columns)), rng.normal(size=(20_000, columns))
    effects = [(surface(SHAPES[seed % 3], columns, rng), rng.uniform(-0.3, 0.3)) for _ in range(1, arms)]

    def gains(x):
        by_arm = [np.full(len(x), 1.0) if is_constant else varying(x) + mean for varying, mean in effects]
        return effect * np.column_stack([np.zeros(len(x)), *by_arm])

    logits = np.column_stack([0.4 * surface("linear", columns, rng)(x) for _ in range(arms)])
    t = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    baseline = logits[:, 1] + surface("linear", columns, rng)(x) + 0.5 * surface("curved", columns, rng)(x)
    y = baseline + gains(x)[np.arange(rows), t] + rng.normal(size=rows)
    names = [f"x{number + 1}" for number in range(columns)]
    return pd.DataFrame(x, columns=names).assign(t=t, y=y), pd.DataFrame(new, columns=names), gains(new)


def share_of_best_gain(chosen, gains):
    return float(gains[np.arange(len(gains)), np.asarray(chosen, dtype=int)].mean() / gains.max(1).mean())


def hillstrom_halves(email, seed):
    """One e-mail against none, with visits as the outcome, cut at random into rows to learn from and to test on."""
    table = pd.read_csv(HILLSTROM)
    table = table[table.segment.isin([email, "No E-Mail"])].sample(frac=1, random_state=seed)
    table = table[CUSTOMER].assign(t=(table.segment == email).astype(int), y=table.visit)
    return table[: len(table) // 2], table[len(table) // 2 :]


def qini(priority, test):
    """Extra visits for each 1,000 customers over mailing at random, averaged over the share that is mailed."""
    treated, y = test.t.to_numpy() == 1, test.y.to_numpy()
    scores = np.where(treated, (y - y[treated].mean()) / treated.mean(), (y[~treated].mean() - y) / (~treated).mean())
    return 1000 * float(np.mean(scores * (pd.Series(priority).rank().to_numpy() / len(y) - 0.5)))
