"""Each conditioner on the kind of surface that it is for, and the correction that takes their bias out."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import dcgl
from dcgl.estimation.learners.stepwise import Pool


def fitted(x, t, y, options=""):
    names = f"x0..x{x.shape[1] - 1}"
    frame = pd.DataFrame(x).add_prefix("x").assign(t=t, y=y)
    return dcgl.parse(f"node {names}\nnode t <- x0\nnode y ~ Normal <- t, {names} {options}").fit(frame)


def unit_error(fit, x, truth):
    effects = fit.query(f"E(y[t = 1] - y[t = 0] | r) for r in rows(x0..x{x.shape[1] - 1})").value
    return np.sqrt(np.mean((effects - truth) ** 2))


def conditioner(fit):
    return fit.nodes[-1].conditioner


def test_steps_among_irrelevant_parents(rng):
    """The best linear guess at these effects is off by 0.7."""
    x, t = rng.normal(size=(1000, 12)), rng.random(1000) < 0.5
    effect = 1 + 2 * (x[:, 0] > 0.4) - 1.5 * (x[:, 1] < -0.5)
    fit = fitted(x, t, 3 * (x[:, 2] > 0) * (x[:, 3] > 0) + t * effect + 0.5 * rng.normal(size=1000))
    assert conditioner(fit) in ("splines", "trees")
    assert unit_error(fit, x, effect) < 0.3


def test_a_small_arm_learns_its_index_from_the_large_one(rng):
    """Least squares in each arm alone, with 15 slopes and 75 rows, would be off by 0.45 even were it linear."""
    x, t = rng.normal(size=(600, 15)), np.arange(600) < 75
    index = x @ rng.choice([-1, 1], 15) / np.sqrt(15)
    control, treated = 4 * np.tanh(index), 2 + 2 * index
    fit = fitted(x, t, np.where(t, treated, control) + rng.normal(size=600))
    assert conditioner(fit) == "index"
    assert unit_error(fit, x, treated - control) < 0.45


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("conditioner = network, heads = t", "heads"),
        ("conditioner = heads", "heads"),
        ("conditioner = shared", "shared"),
        ("conditioner = splines", "splines"),
    ],
)
def test_a_conditioner_that_is_asked_for(rng, options, name):
    x, t = rng.uniform(-2, 2, size=(600, 2)), rng.random(600) < 0.5
    effect = x[:, 0] ** 2
    fit = fitted(x, t, x[:, 1] + t * effect + 0.2 * rng.normal(size=600), f"with {options}")
    assert conditioner(fit) == name
    assert unit_error(fit, x, effect) < effect.std() / 5


def test_a_shared_trunk_is_one_set_of_weights_and_keeps_the_masks(rng):
    a, b = rng.normal(size=(2, 300))
    c, d = a**2 + rng.normal(size=300), np.abs(b) + a + rng.normal(size=300)
    model = "set conditioner = shared\nnode a, b\nnode c ~ Normal <- a\nnode d ~ Normal <- a, b"
    module = dcgl.parse(model).fit(pd.DataFrame({"a": a, "b": b, "c": c, "d": d})).module
    first, second = (module.factor(name).predictors["mean"].terms[0].basis.weights() for name in "cd")
    assert first[2] is second[2]
    assert torch.equal(first[0][0, 0], second[0][0, 0])
    values = {"a": torch.tensor(a), "b": torch.tensor(b)}
    here, there = module(values), module(values | {"b": -values["b"]})
    assert torch.equal(here["c"].mean, there["c"].mean)
    assert not torch.equal(here["d"].mean, there["d"].mean)


def test_hundreds_of_levels_are_shrunk_as_far_as_they_deserve(rng):
    """With five rows to a level, a level's own mean is off by 0.45, and the best possible guess by 0.33."""
    effects, level, x = 0.5 * rng.normal(size=200), np.arange(1000) % 200, rng.normal(size=1000)
    names = np.array([f"shop {each}" for each in range(200)])
    frame = pd.DataFrame({"shop": names[level], "x": x, "y": effects[level] + x + rng.normal(size=1000)})
    fit = dcgl.parse("node shop, x\nnode y ~ Normal <- shop, x").fit(frame)
    found = fit.query("E(y | r) - r.x for r in rows(shop, x)").value
    assert np.sqrt(np.mean((found - effects[level]) ** 2)) < 0.39


def test_a_long_table_shares_one_basis(rng):
    x, t = rng.uniform(-2, 2, size=(8000, 2)), rng.random(8000) < 0.5
    fit = fitted(x, t, np.abs(x[:, 1]) + t * (x[:, 0] > 0) + 0.3 * rng.normal(size=8000), "with conditioner = splines")
    answer = fit.query("ate(t, y)")
    assert abs(answer.value - np.mean(x[:, 0] > 0)) < 0.03
    assert answer.interval[1] - answer.interval[0] < 0.05


def test_a_long_table_is_shared_out_among_the_batches(rng):
    """The mean effect is that of x, whose own sampling error is most of the interval."""
    x, own, noise = rng.normal(size=(3, 40_000))
    t = rng.random(40_000) < 0.5
    frame = pd.DataFrame({"x": x, "t": t, "m": (m := t + own), "y": 4 * m * x + noise})
    model = (
        "set conditioner = linear\nnode x, t\nnode m ~ Normal <- t\nnode y ~ Normal <- m, x with conditioner = splines"
    )
    answer = dcgl.parse(model).fit(frame).query("ate(t, y)")
    assert answer.value == pytest.approx(4 * x.mean(), abs=0.025)
    assert 0.7 < np.diff(answer.interval)[0] / (2 * 1.96 * 4 / 200) < 1.5


def test_many_weak_confounders_are_not_shrunk_into_bias(rng):
    """Each is too weak to be kept on its own, and together they add 0.5 to the plain difference."""
    x = rng.normal(size=(1500, 40))
    t = rng.random(1500) < expit(1.5 * x.sum(1) / np.sqrt(40))
    y = 5 * x[:, 0] + 0.5 * x.sum(1) / np.sqrt(40) + rng.normal(size=1500)
    frame = pd.DataFrame(x).add_prefix("x").assign(t=t, y=y)
    answer = dcgl.parse("node x0..x39\nnode t <- x0..x39\nnode y ~ Normal <- t, x0..x39").fit(frame).query("ate(t, y)")
    assert abs(answer.value) < answer.interval[1] - answer.interval[0] < 0.45


def test_a_subgroup_is_no_surer_than_its_own_rows_allow(rng):
    """Here the effect is the same for all, but a fit that finds so has not shown it of a sixth of the rows."""
    x, t = rng.normal(size=(1200, 2)), rng.random(1200) < 0.5
    fit = fitted(x, t, x[:, 0] + t + rng.normal(size=1200))
    whole, part = (np.diff(fit.query(each).interval)[0] for each in ("ate(t, y)", "cate(t, y, x1 > 1)"))
    assert whole == pytest.approx(2 * 1.96 * 2 / np.sqrt(1200), rel=0.15)
    assert 1.6 * whole < part < 1.3 * np.sqrt(6.3) * whole


def test_the_gain_of_every_move_is_that_of_fitting_again(rng):
    values, target, costs = rng.normal(size=(30, 5)), rng.normal(size=30), rng.random(5)
    chosen, gram = [0, 2], torch.tensor(values.T @ values)

    def cost(columns):
        left = target - values[:, columns] @ np.linalg.lstsq(values[:, columns], target)[0]
        return left @ left + costs[columns].sum()

    least = torch.full((5,), 1e-9, dtype=torch.float64)
    gains, _ = Pool(gram, gram.diagonal(), torch.tensor(target @ values), torch.tensor(costs), least).gains(chosen)
    for added, new in [(1, [1]), (4, [4]), (5, [])]:
        for dropped, kept in enumerate([[2], [0], [0, 2]]):
            assert float(gains[added, dropped]) == pytest.approx(cost(chosen) - cost(kept + new), abs=1e-8)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("node y <- x with heads = t", "must name a parent"),
        ("node y <- t, x with heads = x", "at most 12 levels"),
        ("node y <- t, x\nset heads = tt", "must name a parent"),
        ("node y <- t, x\nquery q = E(y) with heads = x", "at most 12 levels"),
        ("node y <- t, x with heads = 2", "name of a parent"),
    ],
)
def test_heads_must_be_a_parent_with_few_levels(rng, model, words):
    frame = pd.DataFrame({"x": rng.normal(size=60), "t": np.arange(60) % 2, "y": rng.normal(size=60)})
    with pytest.raises(dcgl.DcglError, match=words):
        dcgl.parse(f"node t, x\n{model}").check(frame)
