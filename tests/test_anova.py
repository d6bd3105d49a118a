"""Many weak bends and interactions, none of which stands out on its own."""

import numpy as np
import pandas as pd
import pytest
import torch
from test_surfaces import error, fitted, members_at, model_of


def bends(x):
    return 0.12 * (x**2 - 1).sum(1)


def products(x):
    return 0.12 * ((x @ (np.triu(np.ones((10, 10)), 1) * (-1) ** np.arange(10))) * x).sum(1)


@pytest.mark.parametrize(("mean", "parents", "terms"), [(bends, 20, 20), (products, 10, 45)])
def test_many_weak_terms_are_fitted_about_as_well_as_if_their_form_were_known(rng, mean, parents, terms):
    """Least squares on the lines and the right terms has a squared error of their number over the rows."""
    x, fresh = rng.normal(size=(2, 1500, parents))
    fit, _ = fitted(x, mean(x) + rng.normal(size=1500), folds=5)
    assert error(fit, fresh, mean(fresh)) < 1.4 * np.sqrt((parents + terms) / 1500)


def test_a_jump_is_kept_beside_them_and_saved(rng, tmp_path):
    x, fresh = rng.normal(size=(2, 3000, 20))
    fit, _ = fitted(x, bends(x) + 3 * (x[:, 0] > 0.5) + rng.normal(size=3000))
    assert error(fit, fresh, bends(fresh) + 3 * (fresh[:, 0] > 0.5)) < 0.3
    fit.save(tmp_path / "m.fit")
    assert np.array_equal(members_at(model_of(x).load_fit(tmp_path / "m.fit"), fresh), members_at(fit, fresh))


def test_it_can_be_asked_for_with_one_parent(rng):
    x = rng.normal(size=(500, 1))
    fit, predictor = fitted(x, x[:, 0] ** 2 + 0.5 * rng.normal(size=500), "with conditioner = anova")
    assert predictor.conditioner == "anova"
    assert error(fit, x, x[:, 0] ** 2) < 0.3


def test_its_module_runs_in_double_and_in_single_precision(rng):
    x = rng.normal(size=(500, 2))
    fit, _ = fitted(x, x[:, 0] * x[:, 1] + 0.5 * rng.normal(size=500), "with conditioner = anova")
    rows = pd.DataFrame({"x0": [1.0, -1.0], "x1": 1.0, "y": 0.0})
    for dtype in (torch.float64, torch.float32):
        moved = fit.module.to(dtype).counterfactual(rows, {"x1": 0.0})["y"]
        assert moved.tolist() == pytest.approx([-1, 1], abs=0.25)
