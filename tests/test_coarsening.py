"""Floors, caps, heaps and decimals: found in the data, kept in draws, and not found where there are none."""

from math import inf

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import fit
from scipy import stats
from scipy.special import expit

import dcgl
from dcgl.estimation.families.coarsening import Coarsening
from dcgl.units.censored import Censored
from dcgl.units.coarsened import Coarsened, grid_weights
from dcgl.units.normal import Normal

MODEL = "set conditioner = linear\nnode t\nnode y <- t"
ROWS, DRAWS = 2000, 10_000


def tensor(value):
    return torch.tensor(value, dtype=torch.float64)


def screen(values):
    return Coarsening.of(tensor(values), torch.ones(len(values), dtype=torch.float64), may_pile=True)


def heaped(rng, values, chance, step=5, decimals=0):
    return np.where(rng.random(len(values)) < chance, step * np.round(values / step), values.round(decimals))


def assert_share(hits, truth, rows=ROWS / 2):
    """Within three standard errors of counting in one arm, and in the draws."""
    assert abs(np.mean(hits) - truth) <= 3 * np.sqrt(truth * (1 - truth) * (1 / rows + 1 / len(hits)))


def test_a_heaped_and_censored_unit_against_enumeration():
    values, below = np.arange(20.0, 56), stats.norm(38, 8).cdf
    grids = {1: 0.5, 5: 0.3, 10: 0.2}
    up_to = sum(weight * below((values // step + 0.5) * step) for step, weight in grids.items())
    masses = np.diff(np.r_[0, up_to[:-1], 1])
    unit = Censored(Coarsened(Normal(tensor(38), tensor(8)), (1.0, 5.0, 10.0), tensor([*grids.values()])), 20, 55)
    assert unit.loglk(tensor(values)).exp().numpy() == pytest.approx(masses)
    assert unit.chance("le", tensor(values)).numpy() == pytest.approx(masses.cumsum())
    assert unit.loglk(tensor([19, 56])).tolist() == [-inf, -inf]
    ranks = (np.arange(100_000) + 0.5) / 100_000
    noise = tensor(stats.norm.ppf(ranks))
    assert (unit.sample(noise).numpy() == values[np.searchsorted(masses.cumsum(), ranks)]).all()
    assert np.bincount(unit.draw(noise).long() - 20) / len(noise) == pytest.approx(masses, abs=0.002)


def test_the_weights_of_grids_leave_out_what_falls_on_them_by_chance():
    on_tens, on_fives = 0.2 + 0.3 / 2 + 0.5 / 10, 0.2 + 0.3 + 0.5 / 5
    shares = tensor([1 - on_fives, on_fives - on_tens, on_tens])
    assert grid_weights((1.0, 5.0, 10.0), shares).tolist() == pytest.approx([0.5, 0.3, 0.2])


@pytest.mark.parametrize("rows", [300, 20_000])
def test_the_screens_pass_healthy_columns(rows, rng):
    noise = rng.normal(size=rows)
    assert screen(noise) == Coarsening()
    assert screen(np.repeat(noise[:30], rng.integers(10, 60, 30))) == Coarsening()
    assert screen(noise.round(2)) == Coarsening(grids=(0.01,))
    for whole in (
        (40 + 9 * noise).round(),
        (40 + 2 * noise).round(),
        rng.laplace(60, 6, rows).round(),
        np.exp(10 + noise).round(),
        rng.integers(18, 80, rows),
        rng.poisson(12, rows),
        np.repeat(rng.integers(100, 200, 30), 40),
    ):
        assert screen(whole) == Coarsening(grids=(1.0,))


def test_the_screens_find_nested_heaps_steps_and_both_bounds(rng):
    smooth = rng.normal(100, 30, 4000)
    assert screen(np.where(rng.random(4000) < 0.3, smooth.round(-1), heaped(rng, smooth, 0.4))).grids == (1, 5, 10)
    assert screen(heaped(rng, smooth, 0.3, step=1, decimals=2)).grids == (0.01, 1)
    assert screen((smooth / 2.5).round() / 4).grids == (0.25,)
    assert screen(smooth.clip(30, 170)) == Coarsening(bounds=(30, 170))
    assert screen(heaped(rng, smooth[:600] / 3, 0.6).clip(max=47)).bounds == (-inf, 47)


def test_a_top_code_bounds_draws_and_its_mass_follows_the_parent(rng, tmp_path):
    t = rng.integers(2, size=ROWS)
    fitted = fit(MODEL, t=t, y=np.exp(10.5 + 0.4 * t + 0.5 * rng.normal(size=ROWS)).round().clip(max=120_000))
    family = fitted.nodes[-1].family
    assert family == "Mixture(Point(120000), Truncated(LogNormal, high = 120000))"
    dcgl.parse(f"node t\nnode y ~ {family} <- t")
    fitted.save(tmp_path / "capped.fit")
    saved = dcgl.parse(MODEL).load_fit(tmp_path / "capped.fit")
    for arm in (0, 1):
        y = saved.sample(DRAWS, do=f"t = {arm}")["y"]
        assert y.max() == 120_000 and (y == y.round()).all()
        assert_share(y == 120_000, stats.norm(10.5 + 0.4 * arm, 0.5).sf(np.log(120_000)))


def test_heaps_follow_the_parent(rng):
    t = rng.integers(2, size=ROWS)
    fitted = fit(MODEL, t=t, y=heaped(rng, rng.normal(38, 8, ROWS), 0.2 + 0.6 * t))
    below = stats.norm(38, 8).cdf
    for arm, chance in ((0, 0.2), (1, 0.8)):
        y = fitted.sample(DRAWS, do=f"t = {arm}")["y"]
        assert_share(y % 5 == 0, chance + (1 - chance) / 5)
        assert_share(y == 40, chance * (below(42.5) - below(37.5)) + (1 - chance) * (below(40.5) - below(39.5)))


def test_zero_inflation_beside_a_cap_in_cents(rng):
    t = rng.integers(2, size=ROWS)
    spent = np.exp(3 + 0.4 * t + 0.6 * rng.normal(size=ROWS)).round(2).clip(max=50)
    y = fit(MODEL, t=t, y=spent * (rng.random(ROWS) < expit(2 - t))).sample(DRAWS, do="t = 1")["y"]
    assert y.between(0, 50).all() and (y == y.round(2)).all()
    assert_share(y == 0, expit(-1))
    assert_share(y == 50, expit(1) * stats.norm(3.4, 0.6).sf(np.log(50)))


def test_a_row_on_a_rare_floor_has_the_counterfactual_of_a_tobit_model(rng):
    t = rng.integers(2, size=ROWS)
    fitted = fit(MODEL, t=t, y=(t + rng.normal(size=ROWS)).clip(min=-1.7))
    truth = stats.truncnorm(-inf, -1.7).expect(lambda noise: max(1 + noise, -1.7))
    # The effect's standard error is 0.045.
    assert fitted.query("E(y[t = 1] | t = 0, y = -1.7)").value == pytest.approx(truth, abs=0.14)


def test_tenths_are_in_draws_and_not_in_the_counterfactual_of_a_row(rng):
    t = rng.integers(2, size=ROWS)
    y = (0.03 * t + 0.3 * rng.normal(size=ROWS)).round(1)
    fitted = fit(MODEL, t=t, y=y)
    tables = fitted.sample(500), fitted.query("sample(y, y[t = 1] | y > 0.2)").to_frame()
    for table in (*tables, pd.DataFrame({"y": fitted.module.sample(500)["y"].detach().double().numpy().round(6)})):
        assert (table == table.round(1)).all(axis=None)
    assert tables[1]["y"].min() == 0.3
    effect = y[t == 1].mean() - y[t == 0].mean()
    assert fitted.query("E(y[t = 1] | t = 0, y = 0.2)").value == pytest.approx(0.2 + effect, abs=0.002)


def test_inputs_are_drawn_with_their_caps_and_heaps(rng):
    age = heaped(rng, rng.normal(55, 15, ROWS), 0.5).clip(max=80)
    drawn = fit("set conditioner = linear\nnode age\nnode y <- age", age=age, y=rng.normal(age)).sample(DRAWS)["age"]
    assert drawn.max() == 80
    assert_share(drawn == 80, np.mean(age == 80), ROWS)
    assert_share(drawn % 5 == 0, np.mean(age % 5 == 0), ROWS)


def test_a_declared_family_is_left_as_it_is(rng):
    y = fit("node y ~ Normal", y=rng.normal(size=ROWS).round(1).clip(max=1.9)).sample(1000)["y"]
    assert y.max() > 1.9 and (y != y.round(1)).all()


def test_a_few_whole_numbers_among_fine_decimals_are_no_heap(rng):
    values = rng.uniform(0, 20_000, size=5000).round(6)
    values[:5] = 2 * rng.integers(10_000, size=5)
    assert screen(values).grids == (1e-6,)


@pytest.mark.parametrize("steps", [(1.0, 5.0), (1.0, 10.0, 100.0, 1000.0), (0.1, 0.5, 1.0, 5.0, 10.0)])
def test_a_heaped_quantile_has_the_rank_that_it_was_asked_for(rng, steps):
    """Whether the spread is far under the steps or far over them, and in the tails too."""
    loc, scale = torch.tensor(rng.uniform(0, 100, 5000)), torch.tensor(rng.uniform(-2, 6, 5000)).exp()
    noise = torch.tensor(3 * rng.normal(size=5000))
    unit = Coarsened(Normal(loc, scale), steps, torch.tensor(3 * rng.normal(size=(5000, len(steps)))).softmax(1))
    low, high = unit.scores(unit.sample(noise))
    assert ((low - 1e-7 <= noise) & (noise <= high + 1e-7)).all()
