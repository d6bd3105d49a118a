"""The rules that end a learner's search, or that choose among candidates which tie."""

from dataclasses import replace

import pytest
import torch
from test_surfaces import error, fitted

from dcgl.estimation.learners import base, oblique, selection
from dcgl.estimation.learners.expansion import BasisFit


@pytest.mark.parametrize(("deficit", "expected"), [(0.5, "simple"), (2.0, "best")])
def test_the_refit_goes_to_the_first_candidate_within_a_standard_error(rng, monkeypatch, deficit, expected):
    """An intercept that is off by d residual deviations loses by d √n / 2 standard errors, on n validation rows."""
    tasks, select = [], selection._select
    monkeypatch.setattr(base, "MAX_SAMPLE", 500)
    monkeypatch.setattr(selection, "_select", lambda task: tasks.append(task) or select(task))
    x = rng.normal(size=(3000, 1))
    assert fitted(x, x[:, 0] + rng.normal(size=3000), "with conditioner = splines")
    task = next(task for task in tasks if task.regression.feature_count)
    (line,) = selection.LEARNERS["linear"].fit_task(replace(task, is_automatic=True)).expansions
    residuals = task.regression.target[task.validation] - line.raw(task.regression.features[task.validation])

    def candidate(name, offset):
        moved = line.coefficients + torch.tensor([residuals.mean() + offset, 0])
        return task.candidate(name, [replace(line, coefficients=moved)])

    task.candidates = [candidate("simple", 2 * deficit * residuals.std() / len(residuals) ** 0.5), candidate("best", 0)]
    refitted = []
    monkeypatch.setattr(BasisFit, "on_more_rows", lambda fit, rows: refitted.append(fit.conditioner) or fit)
    task.refit_best()
    assert refitted == [expected]


@pytest.mark.parametrize(("least_gain", "goes_on"), [(oblique.MIN_ROUND_GAIN, True), (10.0, False)])
def test_planes_are_sought_again_only_after_a_round_that_gains_enough(rng, monkeypatch, least_gain, goes_on):
    """No plane can gain more than about 1 a row. The one that the last round finds is kept all the same."""
    rounds, further = [], oblique._with_further_planes
    monkeypatch.setattr(oblique, "MIN_ROUND_GAIN", least_gain)
    monkeypatch.setattr(oblique, "_with_further_planes", lambda *given: rounds.append(given[-1]) or further(*given))
    x = rng.normal(size=(1000, 2))
    jump = 2.0 * (x.sum(1) > 0)
    fit, _ = fitted(x, jump + 0.5 * rng.normal(size=1000), "with conditioner = oblique")
    assert ([job.search.fit for job in rounds].count(0) > 1) == goes_on
    assert error(fit, x, jump) < 0.3
