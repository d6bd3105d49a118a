"""Studies of a time to an event, drawn at random. The arms' hazards cross, and censoring depends on the covariates."""

import numpy as np
import pandas as pd
from scipy.special import expit


class SurvivalStudy:
    def __init__(self, seed, rows=None, covariates=None):
        self.rng = rng = np.random.default_rng([seed, 17])
        self.rows = rows or int(rng.choice([500, 1000, 2000, 4000]))
        self.names = [f"x{index}" for index in range(covariates or rng.integers(2, 6))]
        self.slopes = {
            role: rng.normal(size=len(self.names)) * size / np.sqrt(len(self.names))
            for role, size in {"arm": 0.7, "event": 0.6, "effect": 0.3, "loss": 0.6, "cause": 0.8}.items()
        }
        self.bend, self.effect = rng.normal(0, 0.3, 2)
        self.shapes = rng.permutation([rng.uniform(0.6, 1), rng.uniform(1.4, 2.5)])
        self.loss, self.loss_by_arm = rng.uniform(0.3, 0.9), rng.normal(0, 0.4)
        self.step = rng.choice([0, 0, 1, 6])
        """The unit to which times are rounded up, if they are."""
        self.model = f"""
            node {", ".join(self.names)}
            node t <- {", ".join(self.names)}
            node months censored died = 0 <- t, {", ".join(self.names)}
            node cause <- months, t, {", ".join(self.names)}
        """.replace("    ", "")

    def population(self, size):
        """Each row with its true time and cause in both arms."""
        rng, slopes = self.rng, self.slopes
        x = rng.normal(size=(size, len(self.names)))
        x[:, 1] = np.sign(x[:, 1])
        rows = pd.DataFrame(x, columns=self.names)
        rows["t"] = (rng.random(size) < expit(x @ slopes["arm"])) * 1
        for arm, shape in enumerate(self.shapes):
            risk = x @ slopes["event"] + self.bend * abs(x[:, 0]) + arm * (self.effect + x @ slopes["effect"])
            time = 36 * (rng.exponential(size=size) * np.exp(-risk)) ** (1 / shape)
            rows[f"months{arm}"] = self._rounded(time)
            rows[f"heart{arm}"] = rng.random(size) < expit(x @ slopes["cause"] + arm / 2 - np.minimum(time, 60) / 60)
        rate = self.loss / 60 * np.exp(x @ slopes["loss"] + self.loss_by_arm * rows.t)
        return rows.assign(end=self._rounded(np.minimum(rng.exponential(1 / rate), rng.uniform(48, 96, size))))

    def table(self):
        rows = self.population(self.rows)
        time, heart = (np.where(rows.t, rows[f"{name}1"], rows[f"{name}0"]) for name in ("months", "heart"))
        died = time <= rows.end
        cause = np.where(died, np.where(heart, "heart", "other"), "alive")
        return rows[[*self.names, "t"]].assign(months=np.minimum(time, rows.end), died=died * 1, cause=cause)

    def questions(self):
        """By kind, a query and its true value or values."""
        rows = self.population(500_000)
        y0, y1 = rows.months0, rows.months1
        gain = (y1 > 24) * 1 - (y0 > 24)
        months = range(6, 55, 6)
        return {
            "survival, early": ("P(months > 12 | do(t = 0))", (y0 > 12).mean()),
            "survival, late": ("P(months > 54 | do(t = 1))", (y1 > 54).mean()),
            "difference": ("ate(t, months > 24)", gain.mean()),
            "risk ratio": ("risk_ratio(t, months <= 36)", (y1 <= 36).mean() / (y0 <= 36).mean()),
            "rmst": ("rmst(t, months, 48)", (y1.clip(upper=48) - y0.clip(upper=48)).mean()),
            "quantile": ("quantile(months, 0.3 | do(t = 1))", np.quantile(y1, 0.3, method="inverted_cdf")),
            "att": ("att(t, months > 24)", gain[rows.t == 1].mean()),
            "subgroup": ("cate(t, months > 24, x0 > 0.5)", gain[rows.x0 > 0.5].mean()),
            "given survival": ("P(months > 42 | months > 18, do(t = 0))", (y0 > 42).mean() / (y0 > 18).mean()),
            "competing risk": ("P(months <= 42, cause = 'heart' | do(t = 1))", ((y1 <= 42) & rows.heart1).mean()),
            "band": (f"P(months > m | do(t = 0)) for m in {list(months)}", [(y0 > m).mean() for m in months]),
        }

    def _rounded(self, times):
        return np.ceil(times / self.step) * self.step if self.step else times
