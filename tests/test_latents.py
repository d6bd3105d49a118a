"""Fitted latents, against closed forms, enumeration and SciPy."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import assert_near, study_of
from scipy import integrate, stats
from scipy.special import expit

import dcgl
from dcgl.diagnostics import DcglError
from dcgl.estimation.dataset import dataset_of
from dcgl.estimation.latent import fitting
from dcgl.estimation.latent.fitting import fit_latents
from dcgl.estimation.latent.quadrature import QuadratureRule
from dcgl.identify.explicit import explicit
from dcgl.nn.members import Members
from dcgl.planner.plan import FactorKey

LINEAR = "set conditioner = linear\n"
EIGHT = ", ".join(f"u{each}" for each in range(8))


def latent_study(text, columns):
    study, _ = study_of(text, pd.DataFrame(columns))
    return explicit(study)


class Fitted:
    def __init__(self, text, **columns):
        study = latent_study(text, columns)
        self.records = dataset_of(study.table, folds=3, seed=0)
        self.fit = fit_latents(study, self.records, study.graph.options, lambda what, share: None)
        self.district = self.fit.districts[0]

    @torch.no_grad()
    def unit(self, node, *predictors, written=None, members=None):
        (factor,) = (factor for key, factor in self.fit.factors.items() if key.target == node)
        columns = [torch.as_tensor(each, dtype=torch.float64).view(1, 1, -1) for each in predictors]
        written = {name: torch.tensor(value, dtype=torch.float64) for name, value in (written or {}).items()}
        return factor(columns, written, members or Members(self.records.members.folds))

    def loading(self, node):
        """Of a node whose only parent is a latent, for every member."""
        return self.unit(node, [0.0, 1.0], members=self.records.members).mean.diff().flatten().numpy()

    def noise(self, node):
        return float(self.unit(node, 0.0).scale.mean())


def one_factor(covariance):
    """The maximum-likelihood loadings and noises of three indicators, whose covariance one factor fits exactly."""
    (_, ab, ac), (_, _, bc), _ = covariance
    loadings = np.sqrt(ab * ac / bc) * np.array([1, bc / ac, bc / ab])
    return loadings, np.sqrt(np.diag(covariance) - loadings**2)


def test_a_confounder_becomes_a_latent_parent(rng):
    text = "node a, b\nnode x <- a\nnode y <- x\nconfounder x <-> y\nconfounder b <-> y\nconfounder a <-> b"
    study = latent_study(text, {name: rng.normal(size=30) for name in "abxy"})
    graph = study.graph
    assert list(graph.nodes) == ["a", "b", "b <-> y", "x <-> y", "x", "y"]
    assert (graph.confounders, graph.inputs) == ((), ("a", "b"))
    assert set(graph.nodes["y"].parents) == {"x", "x <-> y", "b <-> y"}
    assert graph.nodes["x <-> y"].is_written
    assert (graph.nodes["b <-> y"].parents, graph.nodes["b <-> y"].reads_actual) == ((), ("b",))
    assert study.domains["b <-> y"].kind == "continuous"


@pytest.mark.parametrize(("order", "power", "value"), [(5, 1, 2.0), (129, 2, 2.0)])
def test_quadrature_of_sharp_and_of_two_peaked_integrands(order, power, value):
    def integrand(noise, rows=None):
        return torch.distributions.Normal(noise[..., 0] ** power, 0.1).log_prob(torch.tensor(value))

    noise, weights, _ = QuadratureRule(1, order).place(integrand, (1, 1))
    peak = value ** (1 / power)
    exact, _ = integrate.quad(
        lambda u: stats.norm.pdf(u) * stats.norm.pdf(value, u**power, 0.1), -8, 8, points=[-peak, peak]
    )
    assert float((integrand(noise) + weights).logsumexp(-1)) == pytest.approx(np.log(exact), abs=1e-3)


@pytest.mark.parametrize(("noise", "searched"), [(0.7, 1500), (0.1, 1500), (0.7, 300)])
def test_linear_factor_model(rng, noise, searched, monkeypatch):
    monkeypatch.setattr(fitting, "LONG", searched)
    monkeypatch.setattr(fitting, "MAX_ROWS_BY_FOLD", searched)
    data = rng.normal(size=(1500, 1)) * [-1.0, 0.8, -1.5] + noise * rng.normal(size=(1500, 3)) + [1, 2, 3]
    fitted = Fitted(LINEAR + "latent u\nnode a, b, c ~ Normal <- u", **dict(zip("abc", data.T, strict=True)))
    covariance = np.cov(data.T, bias=True)
    loadings, noises = one_factor(covariance)
    assert [fitted.loading(name)[0] for name in "abc"] == pytest.approx(loadings, abs=0.005)
    assert [fitted.noise(name) for name in "abc"] == pytest.approx(noises, rel=0.02)

    # Held out, each of the nine parameters costs about one nat in all.
    loglik = stats.multivariate_normal(data.mean(0), covariance).logpdf(data).mean()
    assert fitted.district.heldout_loglik == pytest.approx(loglik - 9 / 1500, abs=0.01)
    assert (fitted.district.converged, fitted.district.determined, fitted.district.falls_short) == (True, True, False)

    grid = np.linspace(-6, 6, 2001)
    loglk = sum(fitted.unit(x, grid).loglk(torch.tensor(seen)) for x, seen in zip("abc", data[0], strict=True))
    posterior = (loglk[0, 0] + torch.tensor(stats.norm.logpdf(grid))).softmax(0).numpy()
    assert posterior @ grid == pytest.approx(loadings @ np.linalg.solve(covariance, data[0] - data.mean(0)), abs=0.01)

    resampled = [one_factor(np.cov(data[rng.integers(1500, size=1500)].T))[0][0] for _ in range(1000)]
    assert fitted.loading("a")[3:].std() == pytest.approx(np.std(resampled), rel=0.15)


def test_evidence_reweighs_the_latent_and_a_counterfactual_keeps_it(rng):
    t = rng.integers(2, size=600)
    data = rng.normal(size=(600, 1)) * [1.0, 0.8, 1.5] + 0.7 * rng.normal(size=(600, 3)) + np.outer(t, [1, 0, 2])
    fit = dcgl.parse(LINEAR + "node t\nlatent u\nnode a, b, c ~ Normal <- t, u").fit(
        pd.DataFrame(data, columns=list("abc")).assign(t=t)
    )
    means = np.stack([data[t == each].mean(0) for each in (0, 1)])
    covariance = np.cov((data - means[t]).T, bias=True)
    posterior = one_factor(covariance)[0] @ np.linalg.solve(covariance, 1 - means[0])
    seen = "t = 0, a = 1, b = 1, c = 1"
    assert fit.query(f"E(u | {seen}) assuming model").value == pytest.approx(posterior, abs=0.01)
    moved = fit.query(f"E(c[t = 1] | {seen}) assuming model").value
    assert moved == pytest.approx(1 + means[1, 2] - means[0, 2], abs=0.01)


def test_three_sharp_confounders_in_one_district(rng):
    u, v, w = rng.normal(size=(3, 800))
    data = np.stack([u + v, v + w, w + u]) + 0.3 * rng.normal(size=(3, 800))
    text = "node a, b, c ~ Normal(scale = 0.3) <- x\nnode x\nconfounder a <-> b\nconfounder b <-> c\nconfounder a <-> c"
    fitted = Fitted(LINEAR + text, x=rng.normal(size=800), **dict(zip("abc", data, strict=True)))
    loglik = stats.multivariate_normal(data.mean(1), np.cov(data, bias=True)).logpdf(data.T).mean()
    assert fitted.district.heldout_loglik == pytest.approx(loglik - 12 / 800, abs=0.02)
    assert fitted.district.converged


def test_a_discrete_latent_is_summed(rng):
    chances = np.array([[0.1, 0.8], [0.2, 0.9], [0.7, 0.15]])
    cells = np.array(list(np.ndindex(2, 2, 2)))
    mass = np.where(cells[..., None], chances, 1 - chances).prod(1) @ [0.7, 0.3]
    text = LINEAR + 'data "t.csv" weight n\nlatent u ~ Bernoulli\nnode a, b, c <- u'
    fitted = Fitted(text, n=(mass * 1e6).round(), **dict(zip("abc", cells.T, strict=True)))
    assert float(fitted.unit("u").p.mean()) == pytest.approx(0.3, abs=1e-3)
    for name, chance in zip("abc", chances, strict=True):
        assert fitted.unit(name, [0, 1]).p[0, 0].tolist() == pytest.approx(chance, abs=1e-3)
    assert fitted.district.heldout_loglik == pytest.approx(mass @ np.log(mass), abs=1e-4)


def test_a_categorical_latent_finds_the_clusters(rng):
    kind = rng.choice(3, 900, p=[0.2, 0.3, 0.5])
    a, b = np.array([[-3.0, 0, 3], [0, 4, 0]])[:, kind] + 0.5 * rng.normal(size=(2, 900))
    fitted = Fitted(LINEAR + "latent u ~ Categorical([1, 2, 3])\nnode a, b ~ Normal <- u", a=a, b=b)
    means, order = fitted.unit("a", [1, 2, 3]).mean[0, 0].sort()
    assert means.tolist() == pytest.approx([a[kind == each].mean() for each in range(3)], abs=0.01)
    assert fitted.unit("u").probs[0, 0, 0, order].tolist() == pytest.approx(np.bincount(kind) / 900, abs=0.005)


def test_parameters_and_a_latent_with_a_parent(rng):
    x = rng.normal(size=1500)
    u = 5 + 2 * x + 1.5 * rng.normal(size=1500)
    a, b = u + 0.5 * rng.normal(size=1500), 3 * u + rng.normal(size=1500)
    text = """node x
latent u ~ Normal <- x
param slope
node scaled = slope * u
node a ~ Normal(loc = u, scale = 0.5)
node b ~ Normal(loc = scaled, scale = 1)"""
    fitted = Fitted(LINEAR + text, x=x, a=a, b=b)
    assert set(fitted.fit.factors) == {FactorKey("u", ("x",))}
    slope = fitted.fit.params["slope"]
    assert len(slope) == fitted.records.members.size
    assert abs(slope[0] - 3) < 3 * slope[3:].std() < 0.05
    assert fitted.unit("u", [0, 1]).loc[0, 0].tolist() == pytest.approx([5, 7], abs=0.15)
    assert float(fitted.unit("u", 0).scale.mean()) == pytest.approx(1.5, abs=0.1)


def test_children_of_several_families_with_missing_cells(rng):
    u, n = rng.normal(size=2000), 2000
    fitted = Fitted(
        LINEAR + "latent u\nnode a, flag, kind, size <- u\nnode visits ~ Poisson <- u",
        a=np.where(rng.random(n) < 0.3, np.nan, u + 0.5 * rng.normal(size=n)),
        flag=rng.random(n) < expit(1.5 * u),
        kind=np.array(["p", "q", "r"])[(u[:, None] * [-1, 0, 1] + rng.gumbel(size=(n, 3))).argmax(1)],
        size=np.exp(0.5 * u + 0.5 * rng.normal(size=n)),
        visits=rng.poisson(np.exp(1 + 0.7 * u)),
    )
    assert fitted.loading("a")[0] == pytest.approx(1, abs=0.07)
    assert fitted.unit("flag", 1.0).p.mean() == pytest.approx(expit(1.5), abs=0.04)
    assert fitted.unit("kind", 1.0).probs[0].flatten().tolist() == pytest.approx([0.090, 0.245, 0.665], abs=0.05)
    assert fitted.unit("size", 1.0).loc.mean() == pytest.approx(0.5, abs=0.06)
    assert fitted.unit("visits", 1.0).rate.mean() == pytest.approx(np.exp(1.7), rel=0.07)
    assert not fitted.district.falls_short


def test_a_confounder_of_an_input_is_drawn_given_it(rng):
    x = rng.normal(size=1500)
    u = 0.8 * x + rng.normal(size=1500)
    a, b = np.outer([1.0, 2.0], u) + 0.5 * rng.normal(size=(2, 1500))
    fitted = Fitted(LINEAR + "node x, z\nnode a, b ~ Normal <- z\nconfounder x <-> a <-> b", x=x, z=x[::-1], a=a, b=b)
    assert FactorKey("x <-> a <-> b", ("x",)) in fitted.fit.factors
    assert fitted.unit("x <-> a <-> b", [0, 1], written={"scale": 1.0}).loc.diff().mean() == pytest.approx(0.8, abs=0.1)


EXPERIMENT = LINEAR + 'data "t.csv" regime how\n'


def test_an_experiment_settles_a_bow(rng):
    u, is_set = rng.normal(size=3000), rng.random(3000) < 0.4
    x = np.where(is_set, rng.normal(2, 2, size=3000), u + 0.7 * rng.normal(size=3000))
    y = 0.5 * x + 1.5 * u + 0.7 * rng.normal(size=3000)
    text = EXPERIMENT + "latent u\nnode x ~ Normal <- u\nnode y ~ Normal <- x, u"
    fitted = Fitted(text, x=x, y=y, how=np.where(is_set, "x", ""))
    error = np.hypot(1.5, 0.7) / (2 * is_set.sum() ** 0.5)
    assert float(fitted.unit("y", 0.0, [0, 1]).mean.diff().mean()) == pytest.approx(0.5, abs=3 * error)
    assert float(fitted.unit("x", 0.0).mean.mean()) == pytest.approx(x[~is_set].mean(), abs=0.05)
    assert fitted.loading("x")[0] ** 2 + fitted.noise("x") ** 2 == pytest.approx(x[~is_set].var(), rel=0.03)
    assert (fitted.district.converged, fitted.district.falls_short) == (True, False)


def test_a_set_input_says_nothing_of_its_confounder():
    """The table holds the exact frequencies, so the effect on the treated is known: it needs both kinds of row."""
    points, weights = np.polynomial.hermite_e.hermegauss(40)
    chance = np.array([[expit(x + 1.5 * (points + actual) - 1) @ weights for actual in (0, 1)] for x in (0, 1)])
    chance, natural = chance / weights.sum(), np.array([0.7, 0.3])
    kinds = [("", x, natural[x], chance[x, x]) for x in (0, 1)] + [("x", x, 0.5, chance[x] @ natural) for x in (0, 1)]
    rows = [(how, x, y, round(1e6 * share * (p if y else 1 - p))) for how, x, share, p in kinds for y in (0, 1)]
    text = LINEAR + 'data "t.csv" regime how weight n\nnode x\nnode y <- x\nconfounder x <-> y'
    fitted = Fitted(text, **pd.DataFrame(rows, columns=["how", "x", "y", "n"]))
    for x, actual in np.ndindex(2, 2):
        centre = float(fitted.unit("x <-> y", actual, written={"scale": 1.0}).loc.mean())
        found = fitted.unit("y", x, centre + points).p.mean((0, 1)).numpy() @ weights / weights.sum()
        assert found == pytest.approx(chance[x, actual], abs=2e-3)


@pytest.mark.parametrize(("parents", "message"), [("x, z", "may go with z"), ("x", "has many values")])
def test_a_set_input_whose_actual_value_cannot_be_summed_is_an_error(rng, parents, message):
    x, y, z = rng.normal(size=(3, 100))
    with pytest.raises(DcglError, match=message):
        Fitted(EXPERIMENT + f"node x, z\nnode y <- {parents}\nconfounder x <-> y", x=x, y=y, z=z, how=["x", ""] * 50)


def nonlinear_front_door(rng):
    """The fit, and the effect of x on y under each of its members."""
    u = rng.normal(size=3000)
    x = u + 0.7 * rng.normal(size=3000)
    m = np.tanh(x) + 0.5 * rng.normal(size=3000)
    y = m + 0.8 * m**2 + 1.5 * u + 0.5 * rng.normal(size=3000)
    text = "latent u\nnode x ~ Normal <- u\nnode m <- x\nnode y ~ Normal <- m, u"
    fitted = Fitted(text, x=x, m=m, y=y)
    points, weights = np.polynomial.hermite_e.hermegauss(15)
    latent, noise = (each.flatten() for each in np.meshgrid(points, points))
    shares = np.outer(weights, weights).flatten() / weights.sum() ** 2
    units = (fitted.unit("y", latent, np.tanh(t) + 0.5 * noise, members=fitted.records.members) for t in (0, 1))
    low, high = (unit.mean[:, 0].numpy() @ shares for unit in units)
    return fitted, high - low


def test_nonlinear_front_door(rng):
    fitted, effects = nonlinear_front_door(rng)
    assert effects[:3].mean() == pytest.approx(np.tanh(1) + 0.8 * np.tanh(1) ** 2, rel=0.05)
    assert (fitted.district.converged, fitted.district.falls_short) == (True, False)


@pytest.mark.parametrize("columns", [0, fitting.MAX_SPLINE_COLUMNS], ids=["network", "splines"])
def test_on_a_long_table_one_fit_serves_all_the_folds_and_replicates(rng, monkeypatch, columns):
    monkeypatch.setattr(fitting, "MAX_ROWS_BY_FOLD", 1000)
    monkeypatch.setattr(fitting, "LONG", 1500)
    monkeypatch.setattr(fitting, "MAX_SPLINE_COLUMNS", columns)
    fitted, effects = nonlinear_front_door(rng)
    assert effects[1:3] == pytest.approx([effects[0]] * 2)
    assert abs(effects[0] - np.tanh(1) - 0.8 * np.tanh(1) ** 2) < 3 * effects[3:].std() < 0.25
    assert not fitted.district.falls_short


def test_spreads_that_stand_in_for_a_curve_do_not_keep_networks_out(monkeypatch):
    """On this table no network trains from the linear means with varying spreads. The effect is 2 ** 2."""
    monkeypatch.setattr(fitting, "LONG", 500)
    monkeypatch.setattr(fitting, "MAX_ROWS_BY_FOLD", 500)
    monkeypatch.setattr(fitting, "MAX_SPLINE_COLUMNS", 0)
    u, x, *noise = np.random.default_rng(0).normal(size=(6, 1500))
    m = np.sin(1.5 * x) + u + 0.5 * noise[0]
    model = dcgl.parse("node x\nnode m <- x\nnode y <- m\nconfounder m <-> y")
    fit = model.fit(pd.DataFrame({"x": x, "m": m, "y": m**2 + u + noise[1]}))
    assert fit.query("E(y[m = 2] | m = 0, y = 0) assuming model").value == pytest.approx(4, abs=0.6)


@pytest.mark.parametrize("interaction", [0.0, 0.8])
def test_among_several_latents_a_network_reads_them_only_if_that_is_better(rng, monkeypatch, interaction):
    """The slope of y in u is 1 + interaction * tanh(x)."""
    monkeypatch.setattr(fitting, "MAX_ROWS_BY_FOLD", 2900)
    u, v, x, *noise = rng.normal(size=(6, 3000))
    y = np.sin(2 * x) + u * (1 + interaction * np.tanh(x)) + v + 0.5 * noise[0]
    text = "latent u, v\nnode x\nnode a ~ Normal(u, 0.5)\nnode b ~ Normal(v, 0.5)\nnode y ~ Normal <- u, v, x"
    fitted = Fitted(text, x=x, a=u + 0.5 * noise[1], b=v + 0.5 * noise[2], y=y)
    means = fitted.unit("y", [-1, -1, 1, 1], [-1, 1, -1, 1], [0] * 4).mean[0].view(2, 2).numpy()
    assert means.mean(1) == pytest.approx(np.sin([-2, 2]), abs=0.25)
    left, right = np.diff(means)[:, 0] / 2
    assert right - left == pytest.approx(2 * interaction * np.tanh(1), rel=0.25, abs=1e-5)


@pytest.mark.parametrize(("interaction", "leak"), [(0.0, 0.0), (0.4, 0.0), (0.4, 0.8)])
def test_a_curved_fit_of_a_long_table_is_flagged_only_if_its_graph_is_wrong(rng, tmp_path, interaction, leak):
    """With a `leak`, the noise of one indicator also moves y, which the graph leaves out."""
    u, x, *noise = rng.normal(size=(6, 8000))
    t = np.sin(1.5 * x) + u + noise[0]
    y = 2 * np.tanh(t) + np.sin(2 * x) + u * (1 + interaction * np.tanh(x)) + noise[1] + leak * noise[2]
    frame = pd.DataFrame({"x": x, "t": t, "a": u + 0.6 * noise[2], "b": u + 0.6 * noise[3], "y": y})
    model = dcgl.parse("latent u\nnode x\nnode a, b ~ Normal(u, 0.6)\nnode t <- x, u\nnode y <- t, x, u")
    fit, query = model.fit(frame), "E(y[t = 1] - y[t = -1]) assuming model"
    answer = fit.query(query)
    assert ("poor-fit" in answer.flags) == (leak > 0)
    if not leak:
        assert_near(answer, 4 * np.tanh(1), widest=0.5)
        fit.save(tmp_path / "fit")
        assert model.load_fit(tmp_path / "fit").query(query).value == pytest.approx(answer.value, abs=0.01)


def test_a_treatment_of_two_levels_with_a_latent_parent(rng):
    u, x, *noise = rng.normal(size=(5, 1000))
    t = 1 * (rng.random(1000) < expit(x + u))
    frame = pd.DataFrame({"x": x, "t": t, "a": u + noise[0] / 2, "b": u + noise[1] / 2, "y": t + x + u + noise[2]})
    model = dcgl.parse(LINEAR + "latent u\nnode x\nnode a, b <- u\nnode t <- x, u\nnode y <- t, x, u")
    assert_near(model.fit(frame).query("ate(t, y) assuming model"), 1, widest=0.4)


def test_a_fit_that_is_too_simple_falls_short(rng):
    a = rng.normal(size=600)
    fitted = Fitted(LINEAR + "latent u\nnode a, b ~ Normal <- u", a=a, b=a + a**2 + 0.3 * rng.normal(size=600))
    assert fitted.district.falls_short
    assert not fitted.district.determined


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("latent u ~ Poisson\nnode a, b <- u", "Poisson"),
        ("latent u\nnode a, b ~ Empirical <- u", "Empirical"),
        ("node a, b\nlatent u <- a", "no node in the data depends on u"),
        ('data "t.csv" where a > 0\nlatent u\nnode a, b <- u', "where"),
        ("latent u ~ Bernoulli\nnode a, b <- u\nnode c <- u with conditioner = table", "a table cannot count"),
        (f"latent {EIGHT}\nnode a, b <- {EIGHT}", "the limit is 2,187"),
        ("latent u\nparam s, t\nnode a ~ Normal(loc = s * t * u, scale = 0.5)\nnode b <- u", "cannot determine s, t"),
    ],
)
def test_what_cannot_be_fitted_is_an_error(rng, text, message):
    a, b = rng.normal(size=200) + 0.5 * rng.normal(size=(2, 200))
    with pytest.raises(DcglError, match=message):
        Fitted(LINEAR + text, a=a, b=b, c=1 * (a > 0))
