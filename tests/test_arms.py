"""Small arms that hardly overlap with the rest, and intervals that hold all the fits which the rows leave open."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import dcgl
from dcgl.estimation.learners import arm_screening, selection
from dcgl.estimation.learners.base import Learner
from dcgl.estimation.learners.empirical_bayes import TrainingSample
from dcgl.nn.bases.basis import Basis
from dcgl.nn.losses import SquaredLoss

INPUTS = "node x, z, t\nnode y <- t, x, z"
TREATMENT = "node x, z\nnode t <- x, z\nnode y <- t, x, z"

OUTCOMES = {
    "normal": (lambda link: link, lambda rng, mean: rng.normal(mean)),
    "binary": (expit, lambda rng, mean: rng.binomial(1, mean)),
    "count": (lambda link: 2 * np.exp(link / 2), lambda rng, mean: rng.poisson(mean)),
    "earnings": (
        lambda link: np.logaddexp(0, 3 + link),
        lambda rng, mean: rng.binomial(1, 0.8, len(mean)) * rng.gamma(4, mean / 0.8 / 4),
    ),
}
"""For each kind: its mean given a linear predictor, and a way to draw it with that mean."""


@pytest.fixture
def only_lines(monkeypatch):
    """The learners that `auto` tries, cut down to the line. So no pooled fit has an interaction."""
    learners = {"linear": selection.LEARNERS["linear"]}
    monkeypatch.setattr(selection, "LEARNERS", learners)
    return learners


def covariates(rng, rows=2000):
    """With a tenth of the rows treated, nearly all of them at a low `x`."""
    x, z = rng.normal(size=(2, rows))
    return pd.DataFrame({"x": x, "z": z, "t": rng.binomial(1, 0.6 * expit(-5 * (x + 1)))})


def baseline(rows):
    return 1.5 * np.tanh(rows.x + 1) + 0.8 * rows.x + 0.5 * np.abs(rows.z)


@pytest.mark.parametrize("kind", OUTCOMES)
def test_a_small_arm_does_not_inherit_the_slopes_of_a_large_one(rng, only_lines, kind):
    mean_of, draw = OUTCOMES[kind]
    rows = covariates(rng)
    rows["y"] = draw(rng, mean_of(np.where(rows.t == 1, -1, baseline(rows))))
    answer = dcgl.parse(INPUTS).fit(rows).query("E(y | do(t = 1, x = 1, z = 0))")
    far = pd.DataFrame({"x": [1.0], "z": [0.0]})
    truth, inherited = mean_of(-1), mean_of(baseline(far)[0] - baseline(rows)[rows.t == 1].mean() - 1)
    assert abs(answer.value - truth) < 0.25 * (inherited - truth)


def test_an_arm_may_be_a_level_of_any_parent_and_is_saved(rng, tmp_path):
    rows = covariates(rng)
    rows["plan"] = np.where(rows.t == 1, "rare", rng.choice(["basic", "full"], len(rows)))
    rows["y"] = rng.normal(np.where(rows.t == 1, -1, baseline(rows) + (rows.plan == "full")))
    model = dcgl.parse("node x, z, plan\nnode y <- plan, x, z")
    fit, query = model.fit(rows.drop(columns="t")), "E(y | do(plan = 'rare', x = 1, z = 0))"
    assert fit.nodes[-1].conditioner.endswith("+ arms")
    assert fit.query(query).value == pytest.approx(-1, abs=0.4)
    fit.save(tmp_path / "plans.fit")
    opened = model.load_fit(tmp_path / "plans.fit", rows.drop(columns="t"))
    assert opened.query(query).interval == pytest.approx(fit.query(query).interval)
    drawn = fit.module.sample(4000, {"plan": "rare", "x": 1, "z": 0}, torch.Generator().manual_seed(0))
    assert drawn["y"].mean().item() == pytest.approx(-1, abs=0.4)


def test_a_small_arm_keeps_the_slopes_that_its_rows_bear_out(rng):
    rows = covariates(rng)
    rows["y"] = rng.normal(baseline(rows) + rows.t, 0.5)
    answer = dcgl.parse(TREATMENT).fit(rows).query("ate(t, y)")
    assert answer.value == pytest.approx(1, abs=0.15)
    assert answer.interval[0] < 1 < answer.interval[1]


@pytest.mark.parametrize("beyond, estimator", [(0.6, "plug-in"), (0.25, "one-step")])
def test_an_interval_holds_both_a_constant_effect_and_a_flat_arm_if_the_rows_fit_both(rng, beyond, estimator):
    """The outcome rises only where no row is treated. So either is the truth, for all that the rows show."""
    x, z = rng.uniform(size=(2, 2000))
    rise = np.maximum(x - 1 + beyond, 0) / beyond**2
    t = rng.binomial(1, 0.2 * (rise == 0))
    rows = pd.DataFrame({"x": x, "z": z, "t": t, "y": rng.normal(rise + t)})
    answer = dcgl.parse(TREATMENT).fit(rows).query("E(y | do(t = 1))")
    low, high = answer.interval
    assert answer.estimator == estimator
    assert low < 1 and 1 + rise.mean() < high


class Hinge(Basis):
    def __init__(self, knot):
        super().__init__()
        self.knot = knot

    def forward(self, features):
        return (features[:, :1] - self.knot).clamp(min=0)


class Bent(Learner):
    """The shrunk line, with its slope 5 steeper from a knot on, in standard deviations, whatever the rows say."""

    def __init__(self, knot):
        super().__init__("bent")
        self.knot = knot

    def is_promising(self, task):
        return task.allows_flexible

    def fit(self, tasks, data, progress):
        for task in tasks:
            bend = torch.tensor([0.0, 0.0, 5.0]).double()
            stiff = [line.with_bases({Hinge(self.knot): 1}, 1e9 * bend[2:]) for line in task.candidates[0].expansions]
            bent = [replace(line, coefficients=line.coefficients + bend, prior=line.prior + bend) for line in stiff]
            yield task.candidate(self.name, bent)


@pytest.mark.parametrize("knot, is_held", [(2, True), (0, False)])
def test_an_interval_holds_a_candidate_if_it_fits_as_well(rng, only_lines, knot, is_held):
    """A uniform parent has no row beyond 1.8 standard deviations, so a bend at 2 changes no row's fit."""
    only_lines["bent"] = Bent(knot)
    x = rng.uniform(-1, 1, 300)
    y = rng.normal(x, 0.3)
    low, high = dcgl.parse("node x\nnode y <- x").fit(pd.DataFrame({"x": x, "y": y})).query("E(y | do(x = 3))").interval
    bent = 3 + 5 * y.std() * ((3 - x.mean()) / x.std() - knot)
    assert low < 3 < high
    assert (high > 0.95 * bent) == is_held


def test_single_rows_intervals_allow_for_interactions_too_weak_to_be_selected(rng, tmp_path):
    """Among 30 covariates, three change the effect, each by about three standard errors."""
    names, holds = [f"x{number}" for number in range(30)], []
    listed = ", ".join(names)
    model = dcgl.parse(f"node t, {listed}\nnode y <- t, {listed}")
    for _ in range(4):
        x, t = pd.DataFrame(rng.normal(size=(600, 30)), columns=names), rng.binomial(1, 0.5, 600)
        effect = 0.24 * (x.x1 + x.x2 + x.x3)
        x[:50].to_csv(tmp_path / "rows.csv", index=False)
        fit = model.fit(x.assign(t=t, y=rng.normal(x.x0 + (t - 0.5) * effect)))
        answer = fit.query(f"E(y[t = 1] - y[t = 0] | r) for r in rows('{tmp_path / 'rows.csv'}', {listed})")
        low, high = np.transpose(answer.interval)
        holds += [*((low < effect[:50]) & (effect[:50] < high))]
    assert np.mean(holds) > 0.9


def test_an_arm_with_no_events_is_not_sure_to_have_none(rng):
    rows = covariates(rng, 700)
    rows["y"] = rng.poisson(np.exp(1 + rows.x)) * (1 - rows.t)
    _, high = dcgl.parse(INPUTS).fit(rows).query("E(y | do(t = 1, x = 1, z = 0))").interval
    assert high > 3 / rows.t.sum()  # The rule of three, even for rows like the arm's own.


def test_an_arm_whose_outcome_never_varies_has_a_narrow_interval(rng):
    """No control spends anything. A line through the 300 treated has a standard error of 0.06 at x = 0.5."""
    x = rng.normal(size=1000)
    t = rng.binomial(1, expit(x - 1))
    table = pd.DataFrame({"x": x, "t": t, "y": t * rng.normal(2 + x)})
    low, high = dcgl.parse("node x\nnode t <- x\nnode y <- t, x").fit(table).query("cate(t, y, x = 0.5)").interval
    assert 2 < low < 2.5 < high < 3


def test_a_line_through_fewer_rows_than_columns_is_not_taken_for_an_exact_fit(rng):
    """Its prior would be all but dropped, and the directions that no row settles would be millions wide."""
    x = torch.tensor(rng.normal(size=(18, 80)))
    target, ones = x[:, :4].sum(1, keepdim=True) / 2, torch.ones(1, 18).double()
    sample = TrainingSample(x, target, ones, ones[0], SquaredLoss(), torch.arange(81).clamp(max=1))
    assert sample.regress(sample.design, sample.groups, rounds=40).ridge[0, 1:].min() > SquaredLoss.ridge


def test_a_randomised_arm_with_a_gentler_response_does_not_lack_overlap(rng, monkeypatch):
    """Its outcomes vary far less than the controls', but its rows are just like theirs."""
    x, t = rng.normal(size=(800, 10)), rng.random(800) < 0.2
    index = 0.3 * x[:, :5].sum(1)
    y = np.where(t, 4 + index, 3 * np.exp(index)) + rng.normal(size=800)
    table = pd.DataFrame(x).add_prefix("x").assign(t=t * 1, y=y)
    ratios, ratio = [], arm_screening._prognostic_distance
    monkeypatch.setattr(arm_screening, "_prognostic_distance", lambda *it: ratios.append(ratio(*it)) or ratios[-1])
    assert dcgl.parse("node x0..x9, t\nnode y ~ Normal <- t, x0..x9").fit(table).nodes
    assert 0 < ratios[0] < arm_screening.POOR_OVERLAP
