"""The varying-coefficient learner, and the correction of a point on a dose curve."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import fit
from scipy.special import expit

import dcgl
from dcgl.estimation.learners.spline_terms import HINGE, Pieces
from dcgl.nn.members import Members

DOSES = np.linspace(0.1, 0.9, 9)


def mean_at(fit, dose, x):
    """The fitted mean of y, [rows] or [rows, classes], at one dose and these covariates."""
    columns = [torch.tensor(column).view(1, 1, -1) for column in (np.full(len(x), dose), *x.T)]
    return fit.store.get(fit.store.own_keys["y"]).predictor("mean")(columns, Members(5)).mean(0)[0].detach().numpy()


def table(t, x, y):
    return pd.DataFrame(x, columns=[f"x{place}" for place in range(x.shape[1])]).assign(t=t, y=y)


def test_slopes_that_turn_with_the_dose_are_found_and_saved(rng, tmp_path):
    def surface(t, x):
        return np.cos(9 * t) * (1 + x.sum(1) / 2)

    t, (x, new) = rng.random(500), rng.normal(size=(2, 500, 6))
    model = dcgl.parse("node t, x0..x5\nnode y ~ Normal <- t, x0..x5")
    fit = model.fit(table(t, x, surface(t, x) + rng.normal(size=500)))
    assert fit.nodes[-1].conditioner == "varying"
    # A fit that knew the form, with six terms for each of seven coefficients, would have an error of 42/500.
    assert np.mean([(mean_at(fit, dose, new) - surface(dose, new)) ** 2 for dose in DOSES]) < 0.1
    fit.save(tmp_path / "dose.fit")
    assert mean_at(model.load_fit(tmp_path / "dose.fit"), 0.3, new) == pytest.approx(mean_at(fit, 0.3, new))


def test_a_risk_varies_with_the_dose_too(rng):
    t, x = rng.random(2000), rng.normal(size=(2000, 2))
    frame = table(t, x, rng.random(2000) < expit(2 * np.sin(6 * t) * x[:, 0]))
    fit = dcgl.parse("node t, x0, x1\nnode y <- t, x0, x1 with conditioner = varying").fit(frame)
    errors = [mean_at(fit, dose, x)[:, 1] - expit(2 * np.sin(6 * dose) * x[:, 0]) for dose in DOSES]
    assert np.sqrt(np.mean(np.square(errors))) < 0.05


@pytest.mark.parametrize(("parents", "conditioner"), [("t", "varying"), ("x0", "linear")])
def test_it_can_be_asked_for_with_a_dose_alone_or_with_none(parents, conditioner, rng):
    t, x = rng.random(200), rng.integers(2, size=(200, 1))
    model = dcgl.parse(f"node t, x0\nnode y ~ Normal <- {parents} with conditioner = varying")
    assert model.fit(table(t, x, np.sin(6 * t) + rng.normal(size=200))).nodes[-1].conditioner == conditioner


def test_a_curve_that_the_model_has_right_does_not_take_on_the_noise_of_its_windows(rng):
    """About two thirds of the corrections lie within their own standard error, and are then left out."""
    t, x = rng.random(1000), rng.normal(size=(1000, 1))
    fit = dcgl.parse("node t, x0\nnode y ~ Normal <- t, x0").fit(table(t, x, t + rng.normal(size=1000)))
    doses = np.linspace(0.02, 0.98, 25)
    answer = fit.query(f"E(y | do(t = dose)) for dose in {doses.tolist()}")
    corrections = answer.value - np.array([mean_at(fit, dose, x).mean() for dose in doses])
    assert answer.estimator == "local one-step"
    assert (abs(corrections) < 0.005).mean() > 0.4


def overtime(rng, hours):
    """Pay that rises by about 0.4 for each hour past 40."""
    x = rng.normal(size=(len(hours), 1))
    return table(hours, x, 0.4 * np.maximum(hours - 40, 0) * np.exp(0.3 * x[:, 0]) + 0.3 * rng.normal(size=len(hours)))


def test_a_kink_is_not_rounded(rng):
    """A parabola from 39 to 41 hours, in place of the corner, would be 0.1 too high."""
    model = dcgl.parse("node t, x0\nnode y ~ Normal <- t, x0")
    fits = [model.fit(overtime(rng, rng.normal(42, 6, 2000))) for _ in range(3)]
    assert np.abs([fit.query("E(y[t = 40])").value for fit in fits]).mean() < 0.1


def test_a_hinge_bends_at_a_whole_number():
    hours = torch.arange(36.0, 45)[:, None]
    assert torch.equal(Pieces(hours).basis([((0, HINGE, 4),)])(hours), (hours - 40).clamp(min=0))


@pytest.mark.parametrize(("features", "is_offered"), [(32, True), (33, False)])
def test_hinges_are_offered_at_many_knots_only_among_few_features(rng, features, is_offered):
    assert bool(Pieces(torch.tensor(rng.normal(size=(100, features)))).hinges(0)) == is_offered


def test_a_rule_that_always_gives_one_dose_agrees_with_that_dose(rng):
    fit = dcgl.parse("node t, x0\nnode y ~ Normal <- t, x0").fit(overtime(rng, rng.normal(42, 6, 1000)))
    fixed, by_rule = (fit.query(f"E(y[t = {dose}])") for dose in ("40", "min(max(t, 40), 40)"))
    assert by_rule.estimator == fixed.estimator == "local one-step"
    assert by_rule.interval == pytest.approx(fixed.interval, abs=np.diff(fixed.interval)[0] / 4)


def test_a_rule_that_rounds_the_dose_allows_for_corners_at_whole_numbers(rng):
    """The outcome is twice the distance from a whole number, whose mean is 0.5."""
    t, x = rng.normal(10, 1.5, 1500), rng.normal(size=(1500, 1))
    frame = table(t, x, 2 * np.abs(t - t.round()) + 0.5 * rng.normal(size=1500))
    answer = dcgl.parse("node t, x0\nnode y ~ Normal <- t, x0").fit(frame).query("E(y[t = round(t)] - y)")
    assert answer.estimator == "local one-step"
    assert answer.value == pytest.approx(-0.5, abs=answer.interval[1] - answer.interval[0])


def test_a_v_is_found_though_no_line_fits_it(rng):
    """The best parabola is 0.4 too high at the corner. A segmented line has a standard error there of about 0.03."""
    model = dcgl.parse("node t, x0\nnode y ~ Normal <- t, x0 with conditioner = splines")
    fits = [
        model.fit(table(t, x[:, None], np.abs(t) + x + 0.4 * noise)) for t, x, noise in rng.normal(size=(4, 3, 1500))
    ]
    assert np.abs([mean_at(fit, 0.0, np.zeros((1, 1))) for fit in fits]).mean() < 2 * 0.03


def test_the_night_shift_in_a_timestamp_is_adjusted_for(rng):
    """The stamp counts days. Without the period the effect would be 0.65, and with it its standard error is 0.04."""
    stamp = 45_000 + rng.uniform(0, 90, 3000)
    is_night = (stamp + 0.15) % 1 < 0.45
    t = rng.random(3000) < 0.3 + 0.35 * is_night
    fit = dcgl.parse("node x0\nnode t <- x0\nnode y <- t, x0").fit(
        table(t, stamp[:, None], 0.3 * t + is_night + rng.normal(size=3000))
    )
    assert fit.query("ate(t, y)").value == pytest.approx(0.3, abs=0.12)


def test_a_dose_with_a_period_is_still_smoothed(rng):
    """Demand falls by 0.6 at each whole price. A line would give 0.24 between these two."""
    price, x = rng.lognormal(2.3, 0.35, 3000), rng.normal(size=(3000, 1))
    fit = dcgl.parse("node t, x0\nnode y <- t, x0").fit(
        table(price, x, 0.5 * rng.normal(size=3000) - 0.6 * (price // 1))
    )
    answer = fit.query("E(y[t = 9.8] - y[t = 10.2])")
    assert answer.estimator == "local one-step"
    assert answer.value == pytest.approx(0.6, abs=0.2)


def test_a_period_in_a_rounded_dose_is_not_taken_for_its_alias(rng):
    """An alias fits every row as well, and has the opposite sign midway between two of their doses."""
    model = dcgl.parse("node t\nnode y ~ Normal <- t")
    for t in (2 * rng.uniform(0, 200, (4, 3000))).round() / 2:
        fit = model.fit(pd.DataFrame({"t": t, "y": 0.5 * np.sin(2 * np.pi * t / 3.3) + rng.normal(size=3000)}))
        assert mean_at(fit, 30.75, np.zeros((1, 0))) == pytest.approx(0.45, abs=0.25)


def test_a_shifted_heap_is_a_point_on_the_curve(rng):
    """Half the rows move from 0. Under 1% of the others lie below 3, and 12% below 10."""
    x = rng.normal(size=3000)
    t = (rng.random(3000) < 0.5) * np.exp(3 + 0.6 * rng.normal(size=3000))
    y = x + 0.5 * np.log1p(t) + 0.7 * rng.normal(size=3000)
    fit = dcgl.parse("node x\nnode t <- x\nnode y <- t, x").fit(pd.DataFrame({"x": x, "t": t, "y": y}))
    assert "poor-overlap" in fit.query("shift(t, y, 3)").flags
    shift = fit.query("shift(t, y, 10)")
    assert (shift.estimator, shift.flags) == ("local one-step", ())
    assert shift.interval[0] < 0.5 * np.mean(np.log1p(t + 10) - np.log1p(t)) < shift.interval[1]


@pytest.mark.parametrize("query", ["E(y | do(t = {}))", "median(y | do(t = {}))", "E(y | t = {})"])
def test_a_dose_at_a_jump_may_belong_to_either_side(rng, query):
    for t in rng.normal(size=(3, 1500)):
        fitted = fit("node t\nnode y <- t", t=t, y=2 * (t >= 0.4) + rng.normal(size=1500))
        low, high = fitted.query(query.format(0.4)).interval
        assert low < 0 and high > 2
        assert fitted.query(query.format(0.7)).interval[0] > 1


def test_a_number_that_equals_the_dose_is_the_cap_that_rows_often_meet(rng):
    stock, demand = rng.normal(10, 2, size=(2, 1500))
    fitted = fit("node stock\nnode sales <- stock", stock=stock, sales=np.minimum(stock, demand))
    answer = fitted.query("P(sales >= 10 | do(stock = 10))")
    assert answer.interval[0] < 0.5 < answer.interval[1]
    assert answer.value == pytest.approx(fitted.query("P(sales >= stock | do(stock = 10))").value)


def test_a_jump_in_the_mean_is_not_taken_for_variance(rng):
    for t, noise in rng.normal(size=(3, 2, 1500)):
        answer = fit("node t\nnode y <- t", t=t, y=3 * (t >= 0.4) + noise).query("var(y | do(t = 0.4))")
        assert answer.value == pytest.approx(1, abs=0.25)
        assert "model-based" in answer.flags
