"""The simulated tables of thresholds.py and thresholds_peers.py. Each has its threshold at a score of 0."""

import numpy as np
import pandas as pd

LEE_EFFECT = 0.04


def lee(seed, rows=500):
    """The design of Imbens and Kalyanaraman (2012), from quintics fitted to Lee's (2008) elections."""
    rng = np.random.default_rng([seed, 1])
    score = 2 * rng.beta(2, 4, rows) - 1
    below = np.polyval([7.33, 21.54, 20.21, 7.18, 1.27, 0.48], score)
    above = np.polyval([3.56, -9.01, 7.99, -3.00, 0.84, 0.52], score)
    return pd.DataFrame({"score": score, "y": np.where(score < 0, below, above) + rng.normal(0, 0.1295, rows)})


def random_design(seed):
    """A table, the effect of `took` on `y` at the threshold, and what kind of design it is."""
    rng = np.random.default_rng([seed, 2])
    rows = int(np.exp(rng.uniform(np.log(300), np.log(30_000))))
    kind = {
        "assignment": rng.choice(["sharp", "fuzzy", "weak"], p=[0.55, 0.3, 0.15]),
        "score": rng.choice(["continuous", "discrete"], p=[0.65, 0.35]),
        "noise": rng.choice(["even", "uneven", "skewed", "clustered"]),
        "rows": "under 3,000" if rows < 3000 else "over 3,000",
    }
    scores = rng.uniform(-1, 1, rows), rng.normal(0, 0.5, rows), 2 * rng.beta(2, 4, rows) - 0.8
    score = scores[rng.integers(3)]
    if kind["score"] == "discrete":
        steps = rng.choice([10, 20, 50])
        score = np.round(score * steps) / steps
    above, hidden = score >= 0, rng.normal(size=rows)
    took = above
    if kind["assignment"] != "sharp":
        push = rng.uniform(0.8, 2) if kind["assignment"] == "fuzzy" else rng.uniform(0.05, 0.4)
        took = hidden + push * (above - 0.5) + 0.5 * score > 0

    def curve():
        polynomial = np.polyval([*rng.normal(size=3) * rng.choice([0, 1, 2]), 0], score)
        return polynomial + rng.normal() * np.sin(rng.uniform(1, 5) * score + rng.uniform(0, 6))

    cluster = rng.integers(rng.integers(20, 100), size=rows)
    noise = {
        "even": rng.normal(size=rows),
        "uneven": rng.normal(size=rows) * np.exp(rng.normal(0, 0.5) * above + rng.normal(0, 0.7) * score),
        "skewed": rng.exponential(size=rows) - 1,
        "clustered": 0.7 * rng.normal(size=rows) + 0.5 * rng.normal(size=(100, 2))[cluster, 1 * above],
    }[kind["noise"]]
    effect, covariate = rng.normal(), rng.normal(size=rows) + score
    y = curve() + above * score * curve() + effect * took + rng.choice([0, 1]) * covariate
    y = y + rng.choice([0.3, 1]) * (noise + 0.7 * hidden)
    table = pd.DataFrame({"score": score, "took": 1 * took, "y": y, "covariate": covariate, "cluster": cluster})
    return table, effect, kind
