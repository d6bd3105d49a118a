"""Jumps across curved boundaries, which products of pieces only blur."""

import numpy as np
import pandas as pd
import pytest
from test_surfaces import error, fitted, members_at, model_of

import dcgl

RULES = {
    "two of six": lambda x: (x > 0.7).sum(1) >= 2,
    "ball": lambda x: np.linalg.norm(x[:, :3] - 0.2, axis=1) < 1.4,
    "two zones": lambda x: (np.hypot(x[:, 0] - 0.6, x[:, 1]) < 0.8) | (np.hypot(x[:, 0] + 1, x[:, 1] - 0.7) < 0.6),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_beside_a_curve_is_followed_closely(rng, rule):
    """An error of 0.35 is that of 3% of the rows on the wrong side."""

    def mean(x):
        return 2 * RULES[rule](x) + np.sin(x[:, 5])

    x, fresh = rng.normal(size=(2, 2500, 6))
    fit, _ = fitted(x, mean(x) + 0.5 * rng.normal(size=2500))
    assert error(fit, fresh, mean(fresh)) < 0.35


def test_a_saved_fit_keeps_its_boundary(rng, tmp_path):
    x, option = rng.normal(size=(1000, 6)), "with conditioner = boundary"
    fit, predictor = fitted(x, 2 * RULES["ball"](x) + 0.5 * rng.normal(size=1000), option)
    assert "Transitions" in repr(predictor)
    fit.save(tmp_path / "m.fit")
    assert np.array_equal(members_at(model_of(x, option).load_fit(tmp_path / "m.fit"), x), members_at(fit, x))


@pytest.mark.parametrize("slope", [0, 1])
def test_a_line_needs_no_boundary(rng, slope):
    x = rng.normal(size=(400, 2))
    fit, _ = fitted(x, slope * x[:, 0] + 0.5 * rng.normal(size=400), "with conditioner = boundary")
    assert error(fit, x, slope * x[:, 0]) < 0.15


def test_a_clinical_rule_that_confounds_is_adjusted_for(rng):
    """A fit that blurs the rule leaves a bias of about 0.2. The standard error is 0.035."""
    x = rng.normal(size=(3000, 6))
    is_ill = RULES["two of six"](x)
    t = rng.random(3000) < np.where(is_ill, 0.8, 0.2)
    table = pd.DataFrame(x).add_prefix("x").assign(t=t * 1, y=1.5 * is_ill + 0.2 * t + 0.7 * rng.normal(size=3000))
    answer = dcgl.parse("node x0..x5\nnode t <- x0..x5\nnode y <- t, x0..x5").fit(table).query("ate(t, y)")
    assert answer.value == pytest.approx(0.2, abs=0.1)
