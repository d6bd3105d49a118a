"""On tables with many mixed columns, no search is made that could not change the answer."""

import numpy as np
import pytest
import torch
from conftest import fit
from scipy.special import expit

from dcgl.estimation import factors
from dcgl.estimation.learners import refinement, selection
from dcgl.estimation.learners.change_planes import ChangePlaneSearch, WorkingResiduals
from dcgl.estimation.learners.registry import LEARNERS


@pytest.fixture
def searched(monkeypatch):
    """The roles of the regressions that have predictors, in the order of their fits."""
    roles, regress = [], factors.regress

    def recorded(tasks, *rest):
        roles.extend(task.name.rpartition(") ")[2].split()[0] for task in tasks if task.predictors)
        return regress(tasks, *rest)

    monkeypatch.setattr(factors, "regress", recorded)
    return roles


def test_a_mean_needs_no_regression_of_heaps_or_of_a_spread(rng, searched):
    x = rng.normal(size=3000)
    y = 300 * x + 200 * np.exp(0.4 * x) * rng.normal(size=3000)
    y = np.where(rng.random(3000) < 0.4, y.round(-2), y.round())
    fitted = fit("node x\nnode y <- x", x=x, y=y)
    assert fitted.query("E(y | x = 1)").value == pytest.approx(300, abs=40)
    assert searched == ["squared"]
    assert np.mean(fitted.sample(2000).y % 100 == 0) == pytest.approx(0.4, abs=0.05)
    assert searched.count("squared") == 1 and {"spread", "heaps"} < {*searched}


def test_a_long_table_of_amounts_gets_one_full_search_for_its_mean(rng, searched):
    x = rng.normal(size=8000)
    fitted = fit("node x\nnode y <- x", x=x, y=np.exp(0.7 * x) * rng.gamma(2, 0.5, size=8000))
    assert fitted.query("E(y | x = 1)").value == pytest.approx(np.exp(0.7), rel=0.06)
    assert searched == ["rough", "relative"]


def test_the_search_ends_once_two_classes_are_separated(rng, monkeypatch):
    monkeypatch.setattr(LEARNERS["index"], "fit", None)
    plan, age = rng.integers(4, size=3000), rng.normal(size=3000)
    fitted = fit("node plan, age\nnode t <- plan, age", plan=plan, age=age, t=plan % 2)
    assert fitted.query("E(t | plan = 1)").value == pytest.approx(1, abs=0.01)


def test_a_few_exceptions_to_a_rule_cost_no_search_for_effects(rng, monkeypatch):
    monkeypatch.setattr(refinement, "find_crossed_effects", None)
    plan, age = rng.integers(4, size=8000), rng.normal(size=8000)
    t = plan % 2 ^ (np.arange(8000) < 3)
    fitted = fit("node plan, age\nnode t <- plan, age", plan=plan, age=age, t=t)
    assert fitted.query("E(t | plan = 1)").value == pytest.approx(1, abs=0.01)


def test_the_inputs_density_keeps_their_curves_without_the_slow_learners(rng, monkeypatch):
    monkeypatch.setattr(LEARNERS["index"], "fit", None)
    a, b = rng.normal(size=(2, 2000))
    drawn = fit("node a, b, c", a=a, b=b, c=a * b + np.abs(a) + 0.3 * rng.normal(size=2000)).sample(4000)
    assert (drawn.c - drawn.a * drawn.b - drawn.a.abs()).std() == pytest.approx(0.3, rel=0.15)


def test_heaps_get_no_search_for_periods(rng, monkeypatch):
    names, with_periods = [], refinement._with_periods
    monkeypatch.setattr(
        refinement,
        "_with_periods",
        lambda fit, *rest: names.append(fit.regression.task.name) or with_periods(fit, *rest),
    )
    x = rng.normal(size=3000)
    y = 300 * x + 200 * rng.normal(size=3000)
    y = np.where(rng.random(3000) < expit(2 * x), y.round(-2), y.round())
    drawn = fit("node x\nnode y <- x", x=x, y=y).sample(4000, do="x = 1")
    assert np.mean(drawn.y % 100 == 0) == pytest.approx(expit(2), abs=0.05)
    assert names and not any("heaps" in name for name in names)


def test_effects_that_do_not_help_the_residuals_cost_no_refit(rng, monkeypatch):
    monkeypatch.setattr("dcgl.estimation.learners.level_screening.EVIDENCE", -np.inf)
    monkeypatch.setattr(refinement, "_with_effects", None)
    store, x = rng.integers(300, size=3000), rng.normal(size=3000)
    fitted = fit("node store, x\nnode y ~ Normal <- store, x", store=store, x=x, y=x + rng.normal(size=3000))
    assert fitted.query("E(y[x = 1] - y[x = 0])").value == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(("nodes", "searches"), [("node x, t, g", 1), ("node x, g\nnode t <- x", 0)])
def test_the_arm_of_a_mere_covariate_gets_no_search(rng, monkeypatch, nodes, searches):
    tasks = []
    monkeypatch.setattr(selection, "LEARNERS", {})
    monkeypatch.setattr(selection, "_searched", lambda task: tasks.append(task) or task.baseline)
    x, g = rng.normal(size=2000), 1 * (rng.random(2000) < 0.2)
    t = 1 * (rng.random(2000) < expit(0.2 * x))
    assert fit(
        f"{nodes}\nnode y ~ Normal <- x, t, g", x=x, t=t, g=g, y=t + x * (1 - 2 * g) + rng.normal(size=2000)
    ).nodes
    assert len(tasks) == searches


def test_a_plane_beyond_all_the_rows_gains_nothing(rng):
    columns, ones = torch.tensor(rng.uniform(-0.1, 0.1, size=(2, 500))).float(), torch.ones(500)
    working = WorkingResiduals(ones, torch.tensor(rng.normal(size=500)).float(), ones, ones[:, None].double())
    search = ChangePlaneSearch(working, columns, torch.eye(2).double())
    gain, _ = search._annealed(torch.tensor([-6.5, 0.7, 0.7]).double(), may_tilt=True)
    assert gain == 0
