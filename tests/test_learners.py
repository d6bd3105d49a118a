"""The learners' out-of-fold fits, effects for repeated numbers, hidden periods, rich fits and a user's own learner."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from conftest import fit as fitted
from scipy.special import expit

import dcgl
from dcgl.estimation.glm import GlmProblem
from dcgl.estimation.learners.mixed_model import EffectsDesign, MixedModel
from dcgl.estimation.learners.registry import LEARNERS
from dcgl.model.arithmetic import encode
from dcgl.model.options import CONDITIONERS, LEARNER_CLASSES
from dcgl.nn.losses import BINOMIAL_LOSS
from dcgl.nn.members import Members


def cross_fit(model, columns):
    """The factor of y with its out-of-fold fits, and the dataset."""
    store = fitted(model, **columns).store
    return store.cross_fit(next(key for key in store.own_factors() if key.target == "y")), store.dataset


def mean_at(factor, *columns, members=None):
    """The first member's mean at these values of the predictors, sorted by name; or those of all the `members`."""
    values = [torch.as_tensor(column, dtype=torch.float64).view(1, 1, -1) for column in columns]
    means = factor.predictors["mean"](values, members or Members())[:, 0].detach().numpy()
    return means if members else means[0]


def root_mean_square(errors):
    return np.sqrt(np.mean(errors**2))


def test_a_long_line_without_a_fold_is_least_squares_on_the_other_folds(rng):
    x, noise = rng.normal(size=(2, 40_000))
    fit, dataset = cross_fit("node x\nnode y ~ Normal <- x with conditioner = linear", {"x": x, "y": x + noise})
    for fold in range(5):
        x, y = (dataset.values[name][dataset.fold != fold].numpy() for name in "xy")
        assert mean_at(fit.without(fold), [0, 2]) == pytest.approx(np.polyval(np.polyfit(x, y, 1), [0, 2]), abs=1e-6)


def test_a_long_table_refits_its_shared_basis_without_each_fold(rng):
    """With an intercept, a logistic fit's residuals sum to 0 on the rows that it has seen, and on no others."""
    x = rng.normal(size=8000)
    columns = {"x": x, "y": rng.random(8000) < 0.2 + 0.6 * (x > 0)}
    fit, dataset = cross_fit("node x\nnode y <- x with conditioner = splines", columns)
    x, y = (dataset.values[name].numpy() for name in "xy")
    for fold in range(5):
        residuals = y - mean_at(fit.without(fold), x)[:, 1]
        assert abs(residuals[dataset.fold != fold].sum()) < 0.5


@pytest.mark.parametrize(("rows", "is_crossed"), [(200, True), (2000, False)])
def test_a_table_is_crossed_unless_it_is_filled(rng, rows, is_crossed):
    a, b = np.arange(rows) % 4, np.arange(rows) // 4 % 5
    columns = {"a": a, "b": b, "y": (a * b) % 3 + rng.normal(size=rows)}
    fit, dataset = cross_fit("node a, b\nnode y ~ Normal <- a, b with conditioner = table", columns)
    a, b, y = (dataset.values[name] for name in "aby")
    for fold in range(5):
        seen = (a == 2) & (b == 1) & ((dataset.fold != fold) | (not is_crossed))
        assert mean_at(fit.without(fold), [2], [1])[0] == pytest.approx(float(y[seen].mean()))


def test_cells_with_no_events_are_no_surer_than_wilson_and_newcombe():
    fit, dataset = cross_fit("node t\nnode y ~ Bernoulli <- t", {"t": np.arange(160) % 2, "y": np.zeros(160)})
    risks, wilson = mean_at(fit.whole, [0, 1], members=dataset.members)[..., 1], 1.96**2 / (80 + 1.96**2)
    assert risks[0] == pytest.approx(0, abs=1e-12)
    assert wilson < np.quantile(risks, 0.975) < 2 * wilson
    assert wilson < 1.96 * np.diff(risks).std() < 1.5 * wilson


def test_crossed_random_effects_are_the_ridge_fit_on_their_indicators(rng):
    design, target = torch.tensor(rng.normal(size=(200, 3))), torch.tensor(rng.random((200, 1)) < 0.4).double()
    columns = torch.tensor(np.stack([rng.integers(12, size=200), rng.integers(12, 21, size=200)]))
    values = torch.stack([torch.ones(200).double(), design[:, 0]])  # The second set of effects are slopes.
    indicators = (torch.nn.functional.one_hot(columns, 21) * values[..., None]).sum(0)[:, :20]
    weight, ridge = torch.tensor(rng.random(200)), torch.tensor(0.5 + rng.random(25))
    means, zeros = torch.tensor(rng.normal(size=(20, 2))), torch.zeros(1, 25).double()
    whole = GlmProblem(torch.cat([design, indicators @ means, indicators], 1), target, BINOMIAL_LOSS, ridge, zeros)
    fixed = GlmProblem(design, target, BINOMIAL_LOSS, ridge[:3], zeros[:, :3])
    mixed = MixedModel(fixed, EffectsDesign(columns, 20, values), means)
    expected = whole.solve(weight[None], zeros[None]).coefficients[0]
    assert torch.allclose(mixed.solve(weight, zeros, ridge), expected, atol=1e-4)
    information = whole.design.T * weight @ whole.design + ridge.diag()
    step = mixed.solver(weight[:, None], ridge)(torch.ones(1, 1, 25).double())[0, 0]
    assert information @ step == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("clause", ["", 'data "stores.csv" cluster store'])
def test_numbered_stores_get_an_effect_each(rng, clause):
    """The best guess at a level from 10 rows is off by 0.3. A smooth function of the number would be off by about 1."""
    levels, numbers, store = rng.normal(size=150), 2 * np.arange(150) + 1000, np.arange(1500) % 150
    t = rng.random(1500) < expit(1.5 * levels[store])
    model = f"{clause}\nnode store\nnode t <- store\nnode y ~ Normal <- t, store"
    fit = fitted(model, store=numbers[store], t=t, y=t + levels[store] + rng.normal(size=1500)).store
    treatment, outcome = fit.own_factors().values()
    assert root_mean_square(mean_at(outcome, numbers, [0]) - levels) < 0.4
    assert root_mean_square(mean_at(treatment, numbers)[:, 1] - expit(1.5 * levels)) < 0.16
    unseen = mean_at(outcome, numbers + 1, [0], members=fit.dataset.members)
    assert root_mean_square(unseen[0]) < 0.4
    assert unseen.std(0).mean() == pytest.approx(1, abs=0.2)


def test_a_whole_dose_and_an_age_stay_smooth(rng):
    dose, age = 2 * rng.integers(40, size=800), rng.integers(18, 80, size=800)
    columns = {"dose": dose, "age": age, "y": np.sqrt(dose + 4) + (age / 40) ** 2 + 0.2 * rng.normal(size=800)}
    fit, _ = cross_fit("node dose, age\nnode y ~ Normal <- dose, age", columns)
    between = np.array([11, 30.5, 61])
    assert "+" not in fit.whole.conditioner
    assert mean_at(fit.whole, [40], between) == pytest.approx(np.sqrt(between + 4) + 1, abs=0.1)


def test_periods_are_found_in_a_count_of_days(rng):
    day = np.arange(1100)
    chance, season = 0.25 + 0.5 * (day % 7 >= 5), 2 * (day % 7 >= 5) + np.sin(2 * np.pi * day / 29.53)
    t = rng.random(1100) < chance
    model = "node day\nnode t <- day\nnode y ~ Normal <- t, day"
    treatment, outcome = fitted(model, day=day, t=t, y=t + season + rng.normal(size=1100)).store.own_factors().values()
    assert root_mean_square(mean_at(treatment, day)[:, 1] - chance) < 0.06
    assert root_mean_square(mean_at(outcome, day, [0]) - season) < 0.2


def test_effects_and_periods_are_saved(rng, tmp_path):
    day = np.arange(900) // 3
    model = "node day\nnode y ~ Normal <- day"
    with torch.device("meta"):  # A tensor that does not take its device from the data has no values, and fails.
        fit = fitted(model, day=day, y=3 * (day % 7 >= 5) + rng.normal(size=300)[day] + 0.5 * rng.normal(size=900))
        fit.save(tmp_path / "days.fit")
    factors = [each.store.own_factors().values() for each in (fit, dcgl.parse(model).load_fit(tmp_path / "days.fit"))]
    (before,), (after,) = factors
    assert after.conditioner.endswith("+ periods + levels")
    assert np.array_equal(mean_at(before, day), mean_at(after, day))


class Polynomial:
    """Least squares on the features' powers, with scikit-learn's interface."""

    def __init__(self, degree):
        self.degree = degree

    def _design(self, features):
        return np.column_stack([features**power for power in range(self.degree + 1)])

    def fit(self, features, target):
        self.slopes = np.linalg.lstsq(self._design(features), target)[0]

    def predict(self, features):
        return self._design(features) @ self.slopes


@pytest.fixture
def polynomial():
    dcgl.register_learner("polynomial", Polynomial(2))
    yield "node x\nnode y ~ Normal <- x with conditioner = polynomial"
    for name in set(CONDITIONERS) - {"auto", *LEARNER_CLASSES}:
        CONDITIONERS.remove(name)
        del LEARNERS[name]


def test_the_manuals_learner_runs(polynomial, monkeypatch, capsys):
    """The table's own model sells exp(-price / 5) times a constant, so half a unit more loses 9.5% of the sales."""
    ensemble = SimpleNamespace(GradientBoostingRegressor=lambda random_state: Polynomial(2))
    monkeypatch.setitem(sys.modules, "sklearn.ensemble", ensemble)
    monkeypatch.chdir(ROOT)
    exec((ROOT / "docs/learners.md").read_text("utf-8").split("```python")[1].split("```")[0], {})
    sales = pd.read_csv("examples/pricing.csv").units.mean()
    assert float(capsys.readouterr().out) == pytest.approx(-0.095 * sales, rel=0.3)


def test_a_learner_of_ones_own_is_cross_fitted(rng, polynomial):
    x = rng.normal(size=300)
    fit, dataset = cross_fit(polynomial, {"x": x, "y": x**2 + rng.normal(size=300)})
    for fold in range(5):
        x, y = (dataset.values[name][dataset.fold != fold].numpy() for name in "xy")
        assert mean_at(fit.without(fold), [0, 2]) == pytest.approx(np.polyval(np.polyfit(x, y, 2), [0, 2]), abs=1e-4)


def test_the_replicates_of_ones_own_learner_follow_its_sampling_error(rng, polynomial):
    """The intercept's variance is 1.5 / n. Replicates are wider by t(4) / z, since five folds give the jackknife."""
    variances = []
    for x, noise in rng.normal(size=(20, 2, 300)):
        fit, dataset = cross_fit(polynomial, {"x": x, "y": x**2 + noise})
        variances.append(mean_at(fit.whole, [0], members=dataset.members).var())
    assert np.mean(variances) == pytest.approx(1.5 / 300 * (2.776 / 1.96) ** 2, rel=0.4)


def test_ones_own_learner_gives_the_chances_of_classes(rng, polynomial):
    x = rng.uniform(-1, 1, size=3000)
    y = np.where(rng.random(3000) < 0.1 + 0.6 * x**2, "a", rng.choice(["b", "c"], 3000))
    fit = fitted("set conditioner = polynomial\nnode x\nnode y <- x\nnode a <- x", x=x, y=y, a=y == "a")
    for key, factor in fit.store.own_factors().items():
        chances = mean_at(factor, [0, 0.8])[:, factor.levels.tolist().index(encode("a")) if key.target == "y" else 1]
        assert chances == pytest.approx([0.1, 0.484], abs=0.04)


def test_ones_own_learner_is_neither_cached_nor_sent_nor_saved(rng, polynomial, tmp_path):
    x = rng.normal(size=200)
    model = f"{polynomial}\nquery a = E(y | do(x = 0))\nquery b = E(y | do(x = 1))"
    columns = {"x": x, "y": x**2 + 0.01 * rng.normal(size=200)}
    with dcgl.workers(2):
        assert fitted(model, **columns).run()["a"].value == pytest.approx(0, abs=0.01)
    dcgl.register_learner("polynomial", Polynomial(0))
    fit = fitted(model, **columns)
    assert mean_at(fit.store.get(fit.store.own_keys["y"]), [0]) == pytest.approx(np.mean(x**2), abs=0.01)
    with pytest.raises(dcgl.DcglError, match="cannot be saved"):
        fit.save(tmp_path / "own.fit")


def test_a_learner_that_cannot_serve_is_an_error(rng, polynomial):
    with pytest.raises(ValueError, match="a conditioner already"):
        dcgl.register_learner("linear", Polynomial(1))
    with pytest.raises(TypeError, match="not a class"):
        dcgl.register_learner("other", Polynomial)
    x, y, w = rng.random((3, 100))
    with pytest.raises(TypeError, match="sample_weight"):
        fitted(f'data "t.csv" survey w\n{polynomial}', x=x, y=y, w=w).query("E(y)")


def test_a_rich_fit_follows_a_rough_surface_more_closely(rng):
    x, z = rng.uniform(-2, 2, size=(2, 500))
    store = fitted(
        "set folds = 2\nnode x, z\nnode y ~ Normal <- x, z with conditioner = network, width = 2, depth = 1",
        x=x,
        z=z,
        y=np.sin(2 * x * z) + 0.1 * rng.normal(size=500),
    ).store
    (key,), (x, z) = store.own_factors(), rng.uniform(-2, 2, size=(2, 500))
    ordinary, rich = (store.get(replace(key, high_capacity=more)) for more in (False, True))
    errors = [root_mean_square(mean_at(factor, x, z) - np.sin(2 * x * z)) for factor in (ordinary, rich)]
    assert errors[1] < 0.2 < errors[0]


def test_values_with_two_rows_each_leave_no_confounding_to_the_treatment(rng):
    """Plain random effects would give 1.74, and comparisons within a value have a standard error of 0.07."""
    levels = rng.normal(size=1000).repeat(2)
    t = rng.random(2000) < expit(1.5 * levels)
    columns = {"pair": np.arange(2000) // 2, "t": t, "y": t + levels + rng.normal(size=2000)}
    fit, _ = cross_fit("node pair, t\nnode y ~ Normal <- pair, t", columns)
    assert np.mean(mean_at(fit.whole, range(1000), [1]) - mean_at(fit.whole, range(1000), [0])) == pytest.approx(
        1, abs=0.2
    )


def test_named_stores_leave_no_confounding_to_the_treatment_either(rng):
    """Plain random effects would give about 1.8, and comparisons within a store have a standard error of 0.12."""
    levels, store = rng.normal(size=100).repeat(4), [f"s{row // 4}" for row in range(400)]
    t = levels + 0.5 * rng.normal(size=400)
    fit, dataset = cross_fit(
        "set folds = 2\nnode store, t\nnode y ~ Normal <- store, t",
        {"store": store, "t": t, "y": t + levels + rng.normal(size=400)},
    )
    stores = dataset.values["store"]
    assert np.mean(mean_at(fit.whole, stores, [1]) - mean_at(fit.whole, stores, [0])) == pytest.approx(1, abs=0.3)


def test_repeated_decimals_get_an_effect_each(rng):
    """The best guess at a level from 10 rows is off by 0.3. Some values lie very close, and share nothing."""
    levels, prices, item = rng.normal(size=100), rng.uniform(0, 20, size=100), np.arange(1000) % 100
    fit, _ = cross_fit("node x\nnode y ~ Normal <- x", {"x": prices[item], "y": levels[item] + rng.normal(size=1000)})
    assert root_mean_square(mean_at(fit.whole, prices) - levels) < 0.4


@pytest.mark.parametrize("scale", [1e3, 1e6])
def test_a_linear_fit_is_least_squares_on_nearly_collinear_columns(rng, scale):
    """The column c is a multiple of a, and so adds nothing."""
    a, gap, t, noise = rng.normal(size=(4, 300)) * [[scale], [1], [1], [1]]
    columns = {"a": a, "b": a + gap, "c": 1.8 * a + 32, "t": t + gap}
    y = columns["t"] + 2 * gap + noise
    fit, _ = cross_fit("node a, b, c, t\nnode y ~ Normal <- a, b, c, t with conditioner = linear", columns | {"y": y})
    design = np.column_stack([np.ones(300), a, gap, t])
    assert mean_at(fit.whole, *columns.values()) == pytest.approx(design @ np.linalg.lstsq(design, y)[0], abs=1e-3)


def test_a_fit_bends_in_the_days_between_two_dates_and_is_saved(rng, tmp_path):
    """The best line in the length of stay would be off by 0.45."""
    admitted = pd.Timestamp("2015-01-01") + pd.to_timedelta(rng.integers(3650, size=400), "D")
    stay, model = rng.integers(9, size=400), "set folds = 2\nnode a, b\nnode y ~ Normal <- a, b"
    y = np.maximum(stay - 4, 0) * 2 / 3 + 0.1 * rng.normal(size=400)
    fit = fitted(model, a=admitted, b=admitted + pd.to_timedelta(stay, "D"), y=y)
    fit.save(tmp_path / "stays.fit")
    (factor,) = dcgl.parse(model).load_fit(tmp_path / "stays.fit").store.own_factors().values()
    a, b = (fit.store.dataset.values[name].numpy() for name in "ab")
    assert root_mean_square(mean_at(factor, a, b) - np.maximum(b - a - 4, 0) * 2 / 3) < 0.1


def test_stores_whose_effects_go_with_their_share_treated_give_the_average_effect(rng, tmp_path):
    """With one treatment effect for all the stores, the answer would be 0.4 too high. Its standard error is 0.07."""
    levels = rng.normal(size=300).repeat(6)
    t = rng.random(1800) < expit(levels - 1)
    model, y = "node store\nnode t <- store\nnode y ~ Normal <- t, store", 2 * t * levels + 0.5 * rng.normal(size=1800)
    fit = fitted(model, store=np.arange(1800) // 6, t=t * 1, y=y)
    assert fit.query("ate(t, y)").value == pytest.approx(2 * levels.mean(), abs=0.2)
    fit.save(tmp_path / "stores.fit")
    before, after = (
        list(one.store.own_factors().values())[-1] for one in (fit, dcgl.parse(model).load_fit(tmp_path / "stores.fit"))
    )
    assert np.array_equal(mean_at(before, range(300), [1]), mean_at(after, range(300), [1]))


def test_idle_covariates_cost_a_trial_of_three_arms_next_to_nothing(rng):
    """Unshrunk, 60 slopes would lose 30 nats on 600 new rows."""
    columns = {f"x{place}": rng.normal(size=600) for place in range(30)}
    frame = pd.DataFrame(columns).assign(t=rng.choice(list("abc"), 600))
    *_, arm = dcgl.parse("group x = x0..x29\nnode x0..x29\nnode t <- x").fit(frame).nodes
    assert arm.heldout_loglik == pytest.approx(-np.log(3), abs=0.01)
