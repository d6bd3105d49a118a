"""Trees, Gaussian processes, and capacity that grows with the rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import fit
from scipy.special import expit

import dcgl
from dcgl.engine.debiasing import remainder
from dcgl.estimation.learners import base, gaussian_process, mars, network, selection, term_search
from dcgl.estimation.learners.derived_features import often_equal
from dcgl.estimation.learners.histograms import Histograms
from dcgl.estimation.learners.registry import LEARNERS
from dcgl.estimation.learners.spline_terms import STEP, Pieces
from dcgl.nn.bases.kernels import gaussian_kernels
from dcgl.nn.bases.splines import Splines


def model_of(x, options="", family="~ Normal", folds=2):
    names = f"x0..x{x.shape[1] - 1}"
    return dcgl.parse(f"set folds = {folds}\nnode {names}\nnode y {family} <- {names} {options}")


def fitted(x, y, *settings, **named):
    """The fit, and the predictor of y's mean."""
    fit = model_of(x, *settings, **named).fit(pd.DataFrame(x).add_prefix("x").assign(y=y))
    return fit, mean_of(fit)


def mean_of(fit):
    return fit.store.get(fit.store.own_keys["y"]).predictors["mean"]


def members_at(fit, x):
    """[members, rows, ...]"""
    columns = [torch.tensor(column).view(1, 1, -1) for column in x.T]
    return mean_of(fit)(columns, fit.store.dataset.members)[:, 0].detach().numpy()


def error(fit, x, truth):
    return np.sqrt(np.mean((members_at(fit, x)[: fit.store.dataset.members.folds].mean(0) - truth) ** 2))


def box(x):
    return 2.0 * (x[:, :5] > -0.9).all(1)


def waves(x):
    return np.sin(1.5 * x[:, 0]) * np.cos(x[:, 1] + x[:, 2]) + np.sin(x[:, 3]) * np.cos(1.5 * x[:, 4])


@pytest.fixture
def tried(monkeypatch):
    """The names of the learners that are run, in order."""
    names = []
    for name, learner in LEARNERS.items():
        monkeypatch.setattr(
            learner, "fit", lambda *given, name=name, fit=learner.fit: names.append(name) or fit(*given)
        )
    return names


def test_trees_find_many_steps(rng):
    """A line is off by 0.35. Misplacing each of the 20 steps by one of a fold's 800 rows would give 0.08."""
    x = rng.uniform(size=(1600, 2))
    surface = (np.floor(11 * x) % 2).sum(1) / 2
    fit, mean = fitted(x, surface + 0.1 * rng.normal(size=1600))
    assert mean.conditioner == "trees"
    assert error(fit, x, surface) < 0.08


def test_splines_find_a_box_of_five_sides(rng):
    """Misplacing each side by one of the 1,500 rows that a fold sees would give 0.12."""
    x, new = rng.normal(size=(2, 3000, 6))
    fit, _ = fitted(x, box(x) + 0.3 * rng.normal(size=3000), "with conditioner = splines")
    assert error(fit, new, box(new)) < 0.2


def test_a_process_follows_a_smooth_surface_on_few_rows(rng, tried):
    """The surface has a standard deviation of 0.7, and no line explains a tenth of its variance."""
    x, new = rng.uniform(-2, 2, size=(2, 600, 8))
    fit, mean = fitted(x, waves(x) + 0.1 * rng.normal(size=600))
    assert mean.conditioner == "kernel"
    assert "trees" not in tried
    assert error(fit, new, waves(new)) < 0.25
    members = members_at(fit, new)
    assert np.mean(np.abs(members[:2].mean(0) - waves(new)) < 1.96 * members.std(0)) > 0.88


def test_no_process_is_tried_on_a_long_table(rng, tried, monkeypatch):
    monkeypatch.setattr(gaussian_process, "LONG", 599)
    x = rng.uniform(-2, 2, size=(600, 8))
    fitted(x, waves(x) + 0.1 * rng.normal(size=600))
    assert "kernel" not in tried


def test_a_simple_curve_tries_neither(rng, tried):
    x = rng.normal(size=(800, 4))
    fitted(x, np.tanh(2 * x[:, 0]) + x[:, 1] ** 2 + x[:, 2] * x[:, 3] + 0.5 * rng.normal(size=800))
    assert "splines" in tried
    assert not {"trees", "kernel"} & set(tried)


@pytest.mark.parametrize(("name", "surface"), [("trees", lambda x: 3 * (x > 0.3) - 2), ("kernel", lambda x: x**2 - 2)])
def test_chances_are_fitted_on_the_datas_device_and_saved(rng, tmp_path, name, surface):
    """A constant would be off by 0.25."""
    x = rng.uniform(-2, 2, size=(2000, 2))
    chance, settings = expit(surface(x[:, 0])), (f"with conditioner = {name}", "")
    with torch.device("meta"):  # A tensor that does not take its device from the data has no values, and fails.
        fit, mean = fitted(x, rng.random(2000) < chance, *settings)
        fit.save(tmp_path / "saved.fit")
    assert mean.conditioner == name
    assert error(fit, x, np.column_stack([1 - chance, chance])) < 0.07
    assert np.array_equal(members_at(model_of(x, *settings).load_fit(tmp_path / "saved.fit"), x), members_at(fit, x))


def test_the_written_gradient_of_the_marginal_likelihood_is_that_of_autograd(rng, monkeypatch):
    likelihoods = []
    monkeypatch.setattr(gaussian_process, "SPARSITY", 0)
    monkeypatch.setattr(
        gaussian_process._MarginalLikelihood, "maximiser", lambda self, _: likelihoods.append(self) or start
    )
    x, start = rng.normal(size=(80, 3)), torch.tensor(0.5 * rng.normal(size=17), dtype=torch.float32)
    fitted(x, np.sin(x[:, 0]) + 0.3 * rng.normal(size=80), "with conditioner = kernel")
    likelihood, parameters = likelihoods[0], start.clone().requires_grad_()
    scales, variances, noise = likelihood.unpack(parameters)
    linear = likelihood.sample.design * likelihood.linear_deviations
    covariance = gaussian_kernels(likelihood.inputs, likelihood.inputs, scales, variances).sum(0) + linear @ linear.T
    covariance = covariance + torch.diag(noise / likelihood.weights)
    (covariance.logdet() + likelihood.target @ torch.linalg.solve(covariance, likelihood.target)).backward()
    assert torch.allclose(likelihood.gradient(start, torch.arange(40)), parameters.grad, atol=1e-2)


def test_histograms_give_the_gains_of_products_and_of_other_cuts(rng):
    """With so few values, each has a bin of its own, and the gains are exact."""
    x = torch.tensor(rng.integers(6, size=(300, 2))).float()
    weights, residuals = (torch.tensor(draws).float() for draws in (rng.random(300), rng.normal(size=300)))
    pieces, parent = Pieces(x), ((0, STEP, 1),)
    histograms = Histograms(pieces, x.T.contiguous())

    def squares(*terms):
        columns = pieces.basis(terms)(x) * weights.sqrt()[:, None]
        return np.linalg.lstsq(columns.numpy(), (residuals * weights.sqrt()).numpy())[1][0]

    (gains,) = histograms.product_gains([parent], weights, residuals)
    for piece, gain in zip(pieces.coarse, gains.tolist(), strict=True):
        if piece[0] == 1:
            assert gain == pytest.approx(squares(parent) - squares(parent, (*parent, piece)), abs=1e-3)
    (gains,) = histograms.cut_gains([parent], [(1, STEP + 1, 2)], torch.tensor([0.7]), weights, residuals)
    moved = 0.7 * pieces.basis([(*parent, (1, STEP + 1, cut)) for cut in range(5)])(x)
    left = weights @ (residuals[:, None] + moved[:, 2:3] - moved) ** 2
    assert torch.allclose(gains - gains[2], left[2] - left, atol=1e-3)


def test_a_measurement_that_is_heaped_at_round_numbers_gets_spline_terms(rng):
    """Taken for a label, it could have no step that goes with the other covariate, and the error would be 0.5."""
    pressure = rng.uniform(80, 180, size=1200)
    x = np.column_stack([np.where(rng.random(1200) < 0.7, 5 * (pressure / 5).round(), pressure.round())] * 2)
    x[:, 1] = rng.normal(size=1200)
    surface = np.abs(x[:, 0] - 130) / 10 + (x[:, 0] > 142) * x[:, 1] * 2
    fit, mean = fitted(x, surface + 0.3 * rng.normal(size=1200))
    assert mean.conditioner == "splines"
    assert error(fit, x, surface) < 0.15


@pytest.mark.parametrize(("rows", "steps", "searched"), [(1598, 20, 799), (2400, 3, 800), (2400, 20, 1200)])
def test_the_search_goes_on_to_more_rows_only_with_many_terms(rng, monkeypatch, rows, steps, searched):
    """The limits are scaled down. Half the rows are held out."""
    for module in (base, mars, term_search):
        monkeypatch.setattr(module, "MAX_SAMPLE", 800)
    for module in (base, term_search):
        monkeypatch.setattr(module, "MAX_ROWS_BY_FOLD", 1000)
    monkeypatch.setattr(term_search, "STAGES", (400, 800, 3200))
    sizes, run = [], term_search._TermSearch.run
    monkeypatch.setattr(
        term_search._TermSearch,
        "run",
        lambda self, sample, rounds: sizes.append(len(sample.target)) or run(self, sample, rounds),
    )
    x = rng.uniform(size=(rows, 2))
    surface = np.floor(x * (steps // 2 + 1)).sum(1)
    fitted(x, surface + 0.1 * rng.normal(size=rows), "with conditioner = splines")
    assert max(sizes) == searched


@pytest.mark.parametrize(("rows", "frequency", "width"), [(2000, 4, 32), (2001, 0.1, 32), (2001, 4, 96)])
def test_a_network_grows_only_on_a_long_table_that_it_learns_slowly(rng, monkeypatch, rows, frequency, width):
    monkeypatch.setattr(network, "MAX_NETWORK_ROWS_BY_FOLD", 2000)
    monkeypatch.setattr(network, "MAX_RECORDS", 1500)
    widths, train = [], network.train
    monkeypatch.setattr(network, "train", lambda tasks, *rest: widths.append(tasks[0].width) or train(tasks, *rest))
    x = rng.uniform(-1.2, 1.2, size=(rows, 2))
    surface = np.sin(frequency * x[:, 0] * x[:, 1])
    fit, _ = fitted(x, surface + 0.2 * rng.normal(size=rows), "with conditioner = network")
    assert max(widths) == width
    assert error(fit, x, surface) < 0.12


def test_an_interval_allows_for_the_bias_that_added_capacity_takes_out(rng, monkeypatch):
    """The test of the remainder is switched off, since it is blind to a pattern finer than the rows' spacing."""
    monkeypatch.setattr(network, "MAX_NETWORK_ROWS_BY_FOLD", 2000)
    monkeypatch.setattr(remainder, "MATERIAL", np.inf)
    x = rng.uniform(-1.2, 1.2, size=(6000, 2))
    surface = np.sin(8 * x[:, 0] * x[:, 1])
    t = rng.random(len(x)) < expit(2 * surface)
    table = pd.DataFrame(x, columns=["a", "b"]).assign(t=1 * t, y=t + 2 * surface + 0.2 * rng.normal(size=len(x)))
    model = "set conditioner = network\nset folds = 2\nnode a, b\nnode t <- a, b\nnode y ~ Normal <- t, a, b"
    answer = dcgl.parse(model).fit(table).query("ate(t, y)")
    monkeypatch.setattr(network, "MIN_LATE_GAIN", np.inf)
    without_growth = dcgl.parse(model).fit(table).query("ate(t, y)")
    assert answer.interval[0] < 1 < answer.interval[1]
    assert np.ptp(answer.interval) / 2 > abs(answer.value - without_growth.value)


@pytest.mark.parametrize(("ripple", "is_trained"), [(0, False), (1, True)])
def test_no_network_is_trained_where_curves_that_add_up_leave_no_pattern(rng, monkeypatch, ripple, is_trained):
    monkeypatch.setattr(Splines, "is_interaction", property(lambda basis: basis.terms[:, 0] < 0))
    trained, train = [], network.train
    monkeypatch.setattr(network, "train", lambda tasks, *rest: trained.extend(tasks) or train(tasks, *rest))
    x = rng.uniform(-2, 2, size=(800, 2))
    fitted(x, 3 * np.tanh(2 * x[:, 0]) + ripple * np.sin(4 * x.prod(1)) + 0.5 * rng.normal(size=800))
    assert bool(trained) == is_trained


@pytest.mark.parametrize(("rows", "searches"), [(2000, 2), (2001, 1)])
def test_one_basis_serves_all_folds_where_each_column_has_many_rows(rng, monkeypatch, rows, searches):
    runs, run = [], term_search._TermSearch.run
    monkeypatch.setattr(term_search._TermSearch, "run", lambda *arguments: runs.append(1) or run(*arguments))
    x = rng.uniform(-2, 2, size=(rows, 1))
    fit, _ = fitted(x, np.abs(x[:, 0]) + 0.1 * rng.normal(size=rows), "with conditioner = splines")
    assert len(runs) == searches
    assert error(fit, x, np.abs(x[:, 0])) < 0.02


def test_the_best_candidate_is_judged_with_a_last_layer_from_more_rows_than_its_search(rng, monkeypatch):
    monkeypatch.setattr(base, "MAX_SAMPLE", 300)
    x = rng.normal(size=(20_000, 30))
    truth = x @ rng.normal(size=30) + 2 * np.abs(x[:, 0])
    leaders, stack = [], selection.stack
    monkeypatch.setattr(selection, "stack", lambda candidates, _: leaders.extend(candidates) or stack(candidates))
    monkeypatch.setattr(LEARNERS["network"], "is_promising", lambda task: False)
    monkeypatch.setattr(LEARNERS["splines"], "needs_more_rows", lambda task: False)
    fitted(x, y := truth + rng.normal(size=len(x)))
    # 31 coefficients from 300 rows would add a tenth to the noise's variance of 1.
    assert 2 * min(candidate.validation_deviance for candidate in leaders) * y.var() < 1.06


@pytest.mark.parametrize(
    "passes",
    [
        lambda x: x[:, 0] / x[:, 1] > 1.5,
        lambda x: np.log(x[:, :4]) @ [1, 0.7, -1, 0.5] > 0.5,
        lambda x: x[:, 0] < x[:, 1:3].min(1),
    ],
    ids=["ratio", "score", "least"],
)
def test_a_threshold_on_several_columns_is_followed_exactly(rng, passes, tmp_path):
    """An error of 0.2 is that of 1% of the rows on the wrong side. The other learners leave more."""
    x, fresh = np.exp(rng.normal(size=(2, 3000, 6)))
    fit, _ = fitted(x, 2 * passes(x) + 0.5 * rng.normal(size=3000))
    assert error(fit, fresh, 2 * passes(fresh)) < 0.2
    fit.save(tmp_path / "m.fit")
    assert np.array_equal(members_at(model_of(x).load_fit(tmp_path / "m.fit"), fresh), members_at(fit, fresh))


def test_oblique_is_plain_splines_where_all_the_parents_are_names(rng):
    """Each of the 5 levels has about 80 rows, so its mean has a standard error of 0.06."""
    x = rng.integers(5, size=(400, 1))
    names = np.array([*"abcde"])[x]
    fit, _ = fitted(names, x[:, 0] + 0.5 * rng.normal(size=400), "with conditioner = oblique")
    assert fit.query('E(y[x0 = "d"])').value == pytest.approx(3, abs=0.2)


def test_paying_exactly_what_is_due_is_a_state_of_its_own(rng):
    """An error of 0.1 is that of 1 row in 400 on the wrong side."""
    due = rng.lognormal(5, 0.7, 4000).round(2)
    x = np.column_stack([due, np.where(rng.random(4000) < 0.5, due, (due * rng.beta(6, 1, 4000)).round(2))])
    truth = 2.0 * (x[:, 0] == x[:, 1])
    fit, _ = fitted(x[:2000], truth[:2000] + 0.5 * rng.normal(size=2000))
    assert error(fit, x[2000:], truth[2000:]) < 0.1


def test_a_policy_that_aims_at_a_kink_between_two_amounts(rng):
    """Stocking exactly the demand x earns 2 x."""
    x = rng.lognormal(4, 0.5, 2000)
    t = x * rng.lognormal(0, 0.2, 2000)
    y = 5 * np.minimum(t, x) - 3 * t + 5 * rng.normal(size=2000)
    fit = dcgl.parse("node x\nnode t <- x\nnode y ~ Normal <- t, x").fit(pd.DataFrame({"x": x, "t": t, "y": y}))
    assert fit.query("E(y[t = x])").value == pytest.approx(2 * x.mean(), abs=1)


def test_amounts_that_share_only_a_floor_are_not_taken_to_be_often_equal(rng):
    works = rng.random(1000) < 0.85
    first, second = torch.tensor(works * rng.lognormal(size=(2, 1000)))
    assert often_equal(first, torch.stack([second, second.where(second > 1, first)])).tolist() == [False, True]


@pytest.mark.parametrize(("ripple", "conditioner"), [(0.3, "splines + curves"), (0, "splines")])
def test_a_long_table_shows_a_ripple_too_fine_for_splines(rng, ripple, conditioner):
    """The error of 100 free coefficients would be 100 / rows. The ripple's own mean square is 2,250 / rows."""
    x, other, noise = rng.normal(size=(3, 50_000))

    def curve(x):
        return np.abs(x) + ripple * np.sin(9 * x)

    fitted = fit("node x, other\nnode y ~ Normal <- x, other", x=x, other=other, y=curve(x) + other + noise)
    at = torch.tensor(np.quantile(x, np.linspace(0.001, 0.999, 500)))
    mean = fitted.module({"x": at, "other": 0 * at})["y"].mean.detach().mean(0)[0].numpy()
    assert np.mean((mean - curve(at.numpy())) ** 2) < 100 / len(x)
    assert fitted.nodes[-1].conditioner == conditioner
