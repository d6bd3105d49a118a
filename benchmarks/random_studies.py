"""Studies and questions drawn at random, each question with its true value by simulation.

A study has one to six covariates of mixed kinds, a treatment of two levels, many levels or a dose, and an outcome.
It may have an instrument, a second treatment, a mediator, a hidden cause, clusters, survey weights or missing outcomes.
Its outcome may be rounded, heaped, capped or bunched at a threshold, and its effect may differ in a narrow subgroup.
"""

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

# On both sides of each size at which the algorithm changes: 1,024, 4,096, 6,000, 16,384, 20,000 and 32,768.
SIZES = {300: 6, 600: 6, 1000: 5, 2000: 6, 4000: 4, 5500: 2, 7000: 2, 15_000: 1, 18_000: 0.5, 25_000: 0.5, 40_000: 0.5}
SIZES |= {100_000: 0.3}
COVARIATES = {
    "normal": lambda score: score,
    "uniform": lambda score: 10 * ndtr(score),
    "skewed": lambda score: np.exp(0.8 * score),
    "binary": lambda score: (score > 0.3) * 1.0,
    "age": lambda score: np.floor(18 + 62 * ndtr(score)),
    "rounded": lambda score: np.round(score, 1),
    "region": lambda score: np.floor(8 * ndtr(score)),
}
BENDS = (
    lambda x: x,
    lambda x: x,
    lambda x: np.tanh(2 * x),
    lambda x: np.abs(x) - 0.8,
    lambda x: np.sin(2 * x),
    lambda x: (x > 0.5) - 0.3,
    lambda x: 0.5 * np.minimum(x**2, 6) - 0.5,
)
OUTCOMES = ("plain", "uneven", "heavy", "skewed", "binary", "count", "zeros", "rounded", "heaped", "capped", "bunched")


def pick(rng, weights):
    return list(weights)[rng.choice(len(weights), p=np.array([*weights.values()]) / sum(weights.values()))]


class Study:
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.rows = pick(rng, SIZES)
        self.kinds = {"x0": "normal"} | {f"x{j}": rng.choice(list(COVARIATES)) for j in range(1, rng.integers(1, 7))}
        self.treatment = pick(rng, {"binary": 6, "arms": 1.5, "dose": 2.5})
        self.arms = int(rng.integers(3, 9 if self.rows < 2000 else 30)) if self.treatment == "arms" else 2
        self.graph = pick(rng, {"plain": 4, "instrument": 1, "mediator": 2.5, "sequence": 1.5, "front door": 1})
        self.graph = self.graph if self.treatment == "binary" or self.graph != "sequence" else "plain"
        self.design = pick(rng, {"simple": 7, "clusters": 1, "survey": 1, "missing": 1})
        self.outcome, self.confounding = rng.choice(OUTCOMES), rng.choice([0, 0.4, 0.7, 0.9])
        self.surfaces = {name: self._surface() for name in ("t", "m", "s", "y", "effect")}
        self.arm_effects, self.arm_slopes = rng.normal(size=(2, self.arms)) * 0.5
        self.effect, self.variation, self.noise = (
            rng.choice([0, 0.3, 1]),
            rng.choice([0, 0.3, 0.6]),
            rng.uniform(0.4, 1.5),
        )
        self.pocket, self.bump = rng.uniform(-1, 0.7), rng.choice([0, 0.3, 0.6])
        self.dose_bend = BENDS[rng.integers(len(BENDS))]

    def _surface(self):
        rng, names = self.rng, list(self.kinds)
        bends, slopes = rng.integers(len(BENDS), size=len(names)), rng.normal(size=len(names))
        slopes, regions = slopes / np.linalg.norm(slopes), rng.normal(size=8)
        first, second = rng.choice(names, 2)
        interaction = rng.choice([0, 0.4]) * (first != second)

        def surface(noise):
            total = interaction * np.tanh(noise[first]) * np.tanh(noise[second]) * 2 * self._are_smooth(first, second)
            for name, bend, slope in zip(names, bends, slopes, strict=True):
                total = total + slope * self._part(name, noise[name], BENDS[bend], regions)
            return total

        return surface

    def _are_smooth(self, *names):
        return all(self.kinds[name] in ("normal", "uniform", "skewed") for name in names)

    def _part(self, name, score, bend, regions):
        """A function of the covariate as it is recorded."""
        value = COVARIATES[self.kinds[name]](score)
        match self.kinds[name]:
            case "region":
                return regions[value.astype(int)]
            case "binary":
                return 2 * value - 0.8
            case "age":
                return bend((value - 48) / 18)
        return bend(value if self.kinds[name] == "rounded" else score)

    def draw_noise(self, rng, rows, clusters=None):
        noise = {name: rng.normal(size=rows) for name in ("z", "u", "t", "m", "s", "y", "coin", "tail", *self.kinds)}
        for name in list(self.kinds)[1:]:
            noise[f"own {name}"] = noise[name]
        if clusters is not None:
            for name, share in (("y", 0.3), ("t", 0.3)):
                noise[name] = (
                    share**0.5 * rng.normal(size=clusters.max() + 1)[clusters] + (1 - share) ** 0.5 * noise[name]
                )
        return self.given(noise, noise["x0"])

    def given(self, noise, x0):
        """The same units with this first covariate, on which the others depend."""
        others = {name: 0.4 * x0 + 0.84**0.5 * noise[f"own {name}"] for name in list(self.kinds)[1:]}
        noise = noise | others | {"x0": x0 + 0 * noise["x0"]}
        return noise | {"surfaces": {name: surface(noise) for name, surface in self.surfaces.items()}}

    def world(self, noise, t=None, m=None, s=None):
        """Every node's value. An assignment to t is a value, or a function of the world so far."""
        world = {name: COVARIATES[kind](noise[name]) for name, kind in self.kinds.items()}
        surfaces = noise["surfaces"]
        hidden = noise["u"] * (self.graph == "front door")
        world["z"] = noise["z"]
        index = self.confounding * surfaces["t"] + 0.7 * noise["z"] * (self.graph == "instrument") + 0.6 * hidden
        if self.treatment == "dose":
            world["t"] = 0.6 * index + noise["t"]
        elif self.treatment == "arms":
            chances = np.exp(index[:, None].astype(np.float32) * self.arm_slopes.astype(np.float32)).cumsum(1)
            world["t"] = (ndtr(noise["t"])[:, None] * chances[:, -1:] > chances[:, :-1]).sum(1) * 1.0
        else:
            world["t"] = (ndtr(noise["t"]) < expit(index - 0.2)) * 1.0
        if t is not None:
            world["t"] = t(world) if callable(t) else t + 0 * index
        dose = world["t"]
        if self.treatment != "binary":
            dose = self.dose_bend(dose) if self.treatment == "dose" else self.arm_effects[dose.astype(int)]
        world["m"] = 0.6 * dose + 0.5 * surfaces["m"] + noise["m"] * (1 + 0.2 * np.tanh(dose)) if m is None else m
        world["s"] = (ndtr(noise["s"]) < expit(0.5 * world["m"] + 0.4 * surfaces["s"] - 0.4 * dose)) * 1.0
        world["s"] = world["s"] if s is None else s + 0 * index

        in_pocket = (world["x0"] > self.pocket) & (world["x0"] < self.pocket + 0.3)
        effect = self.effect + self.variation * surfaces["effect"] + self.bump * in_pocket
        mean = surfaces["y"] + hidden + effect * dose * (self.graph != "front door")
        if self.graph in ("mediator", "sequence", "front door"):
            mean = mean + 0.5 * world["m"] + 0.2 * np.abs(world["m"])
        mean = mean + (0.5 + 0.3 * dose) * world["s"] * (self.graph == "sequence")
        world["y"] = self._outcome(mean, noise, (dose > 0.2) * (self.graph != "front door"))
        return world

    def _outcome(self, mean, noise, is_treated):
        y, coin = mean + self.noise * noise["y"], ndtr(noise["coin"])
        match self.outcome:
            case "uneven":
                return mean + self.noise * noise["y"] * np.exp(0.3 * np.tanh(mean))
            case "heavy":
                return mean + self.noise * noise["y"] * np.exp(0.4 * noise["tail"])
            case "skewed":
                return np.exp(0.4 * y)
            case "binary":
                return (y > 0.8) * 1.0
            case "count":
                return np.floor(np.exp(0.4 * y + 0.5))
            case "zeros":
                return np.maximum(y, 0)
            case "rounded":
                return np.round(y)
            case "heaped":
                return np.where(coin < 0.6, 5 * np.round((40 + 5 * y) / 5), np.round(40 + 5 * y))
            case "capped":
                return np.minimum(y, 1.5)
            case "bunched":
                return np.where(is_treated * (y > 0.4) * (y < 1) * (coin < 0.6), 1 + 0.3 * coin, y)
        return y

    def table(self):
        rng, rows = self.rng, self.rows
        clusters = rng.integers(rng.integers(20, 200), size=rows) if self.design == "clusters" else None
        if self.design == "survey":
            noise = self.draw_noise(rng, 4 * rows)
            chance = 0.15 + 0.5 * expit(2 * noise["x0"] + noise["y"])
            kept = np.flatnonzero(rng.random(4 * rows) < chance)[:rows]
            table = pd.DataFrame(self.world(noise)).assign(w=1 / chance).iloc[kept]
        else:
            table = pd.DataFrame(self.world(self.draw_noise(rng, rows, clusters))).assign(site=clusters)
        if self.design == "missing":
            table.loc[rng.random(rows) < expit(table.x0 - 1.5), "y"] = np.nan
        names = [name for name, kind in self.kinds.items() if kind == "region"] + ["t"] * (self.treatment == "arms")
        return table.assign(**{name: "v" + table[name].astype(int).astype(str) for name in names})

    @property
    def model(self):
        covariates = ", ".join(self.kinds)
        clause = {"clusters": "cluster site", "survey": "survey w"}.get(self.design, "")
        lines = {
            "plain": ["t <- x", "y <- t, x"],
            "instrument": ["z", "t <- x, z", "y <- t, x"],
            "mediator": ["t <- x", "m <- t, x", "y <- t, m, x"],
            "sequence": ["t <- x", "m <- t, x", "s <- t, m, x", "y <- t, m, s, x"],
            "front door": ["t <- x", "m <- t, x", "y <- m, x\nconfounder t <-> y"],
        }[self.graph]
        return f'data "study.csv" {clause}\ngroup x = {covariates}\n' + "".join(
            f"node {x}\n" for x in [covariates, *lines]
        )

    def questions(self):
        """Each question that suits the study, with its text and a function that gives its true value.

        Its key is its kind, or `kind/variant` where a kind has several.
        """
        rng = self.rng
        noise = self.draw_noise(rng, int(np.clip(60 * self.rows, 200_000, 2_000_000)))
        if self.treatment == "arms":
            one, zero = rng.choice(self.arms, 2, replace=False) * 1.0
            a, b = f'"v{one:.0f}"', f'"v{zero:.0f}"'
        else:
            one, zero = (1.0, 0.0) if self.treatment == "binary" else rng.uniform(-1.2, 1.2, 2).round(2)
            a, b = one, zero
        actual, treated, control = self.world(noise), self.world(noise, one), self.world(noise, zero)
        y, y1, y0, x0 = actual["y"], treated["y"], control["y"], actual["x0"]
        effect, at = y1 - y0, round(rng.uniform(-1.5, 1.5), 2)
        bar = 1.0 if self.outcome in ("bunched", "binary") else float(np.quantile(y, rng.uniform(0.6, 0.95)).round(2))
        bar, level, low = min(bar, 1.5) if self.outcome == "capped" else bar, rng.choice([0.25, 0.5, 0.8]), self.pocket

        def at_point():
            there = self.given(noise, at)
            return np.mean(self.world(there, one)["y"] - self.world(there, zero)["y"])

        pocket, prefix = (x0 > low) & (x0 < low + 0.3), "dose: " * (self.treatment == "dose")
        questions = {
            prefix + "average effect": (f"ate(t, y, {a}, {b})", effect.mean),
            prefix + "mean under do": (f"E(y | do(t = {a}))", y1.mean),
            prefix + "subgroup": (f"cate(t, y, x0 > {at}, {a}, {b})", effect[x0 > at].mean),
            prefix + "narrow subgroup": (f"cate(t, y, {low} < x0 < {low + 0.3}, {a}, {b})", effect[pocket].mean),
            prefix + "threshold": (
                f"P(y >= {bar} | do(t = {a})) - P(y >= {bar} | do(t = {b}))",
                lambda: np.mean(y1 >= bar) - np.mean(y0 >= bar),
            ),
            prefix + "variance": (f"sd(y | do(t = {a}))", y1.std),
            "effect at a point": (f"cate(t, y, x0 = {at}, {a}, {b})", at_point),
            "observational": (f"E(y | x0 > {at}, y < {bar})", y[(x0 > at) & (y < bar)].mean),
            "evidence after do": (f"E(x0 | do(t = {a}), y >= {bar})", x0[y1 >= bar].mean),
        }
        if self.outcome != "binary":
            truth = np.quantile(y1, level, method="inverted_cdf")
            questions[prefix + "quantile"] = f"quantile(y[t = {a}], {level})", lambda: truth
        if self.outcome in ("skewed", "count", "heaped", "zeros", "binary"):
            questions["ratio"] = f"risk_ratio(t, y, {a}, {b})", lambda: y1.mean() / y0.mean()
        if self.outcome in ("heaped", "capped", "rounded", "zeros"):
            value = {"heaped": 40, "capped": 1.5}.get(self.outcome, 0)
            questions["point mass"] = f"P(y = {value} | do(t = {a}))", lambda: np.mean(y1 == value)
        return questions | self._designed(noise, actual, control, effect, (a, b), (one, zero))

    def _designed(self, noise, actual, control, effect, texts, values):
        """The questions that need a certain kind of treatment or graph."""
        (a, b), (one, zero), questions = texts, values, {}

        def mean(*assignments, **named):
            return self.world(noise, *assignments, **named)["y"].mean()

        if self.treatment == "dose":
            questions["shift/added"] = (
                "shift(t, y, 0.2)",
                lambda: mean(lambda world: world["t"] + 0.2) - actual["y"].mean(),
            )
            questions["shift/scaled"] = "E(y | do(t = 0.7 * t))", lambda: mean(lambda world: 0.7 * world["t"])
        else:
            questions["on the treated"] = f"att(t, y, {a}, {b})", effect[actual["t"] == one].mean
            rule = f"E(y | do(t = if x0 > 0 then {a} else {b}))"
            questions["policy/rule"] = rule, lambda: mean(lambda world: np.where(world["x0"] > 0, one, zero))
        if self.treatment == "binary":
            questions["policy/stochastic"] = (
                "E(y | do(t ~ Bernoulli(0.3)))",
                lambda: control["y"].mean() + 0.3 * effect.mean(),
            )
        if self.graph == "mediator":
            questions["mediation/direct"] = (
                f"nde(t, m, y, {a}, {b})",
                lambda: mean(one, control["m"]) - control["y"].mean(),
            )
            indirect = self.world(noise, one)["m"]
            questions["mediation/indirect"] = (
                f"nie(t, m, y, {a}, {b})",
                lambda: mean(zero, indirect) - control["y"].mean(),
            )
        if self.graph == "sequence":
            text = "E(y[t = 1, s = 1] - y[t = 0, s = 0])"
            questions["two treatments/contrast"] = text, lambda: mean(1.0, s=1.0) - mean(0.0, s=0.0)
            questions["two treatments/mean"] = "E(y | do(t = 1, s = 0))", lambda: mean(1.0, s=0.0)
        return questions
